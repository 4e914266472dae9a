/*
 * runner.h
 *		Gives turns to the tenants on the agenda's lists for async projections and timers.
 */
#ifndef EVENTLOOM_RUNNER_H
#define EVENTLOOM_RUNNER_H

#include "datatype/timestamp.h"

/*
 * Looks for work, then takes as many turns as a moment allows. Returns when there is next
 * something to do, unless a commit brings it sooner. It makes its own transactions (turn.h).
 */
extern TimestampTz runner_round(void);

/* The async projections, and a NULL for the timers, in the current memory context. */
extern struct List *runner_sources(void);

#endif
