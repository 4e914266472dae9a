/*
 * fence.h
 *		Closes the protected tables of a copy in the state "moved" to deletes and reads.
 */
#ifndef EVENTLOOM_FENCE_H
#define EVENTLOOM_FENCE_H

/* Whether a moved tenant's rows here are a mere copy, and so must not be read. */
extern bool (*fence_rows_travel_hook)(const text *tenant);

extern void fence_init(void);

#endif
