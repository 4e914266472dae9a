/*
 * wakeup.h
 *		Wakes the sessions that wait for a tenant's events.
 */
#ifndef EVENTLOOM_WAKEUP_H
#define EVENTLOOM_WAKEUP_H

extern void wakeup_init(void);

/* Wakes the tenant's waiters when this transaction has committed. */
extern void wakeup_at_commit(const text *tenant);

#endif
