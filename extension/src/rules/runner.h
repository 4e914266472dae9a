/*
 * runner.h
 *		Finds the tenants whose async projections lag, and gives each its turn.
 *
 * A runner makes its own transactions. A procedure must have a non-atomic SPI
 * connection; a background worker must be outside any transaction.
 */
#ifndef EVENTLOOM_RUNNER_H
#define EVENTLOOM_RUNNER_H

typedef struct Runner Runner;

/* It lives in the current memory context, which must outlast commits. */
extern Runner *runner_create(void);

/* Looks for work, then gives each lagging tenant one batch of each projection. */
extern void runner_round(Runner *runner);

extern bool runner_is_idle(const Runner *runner);

/* Returns when every event committed before the call is handled, or its projection paused. */
extern void runner_catch_up(Runner *runner);

/* Encloses other work in a READ COMMITTED transaction of the runner's. */
extern void runner_begin_transaction(void);
extern void runner_commit(void);

#endif
