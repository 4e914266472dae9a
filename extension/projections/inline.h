/*
 * inline.h
 *		Projections that run inside the append. The caller holds the tenant's lock.
 */
#ifndef EVENTLOOM_INLINE_H
#define EVENTLOOM_INLINE_H

#include "projections/projections.h"

/* Runs `work`, then the inline projections on every event that the log has after `head`. */
extern void inline_project(const text *tenant, int64 head, void (*work)(void *state), void *state);

/* Runs one of them over the tenant's log, from the event that follows `after`. */
extern void inline_build(const text *tenant, const Projection *projection, int64 after);

#endif
