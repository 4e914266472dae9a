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

/* From now on it runs only this projection. The name must last as long as the runner. */
extern void runner_restrict(Runner *runner, const text *name, int32 version);

/* Looks for work, then gives the lagging tenants a turn each, or as many as a moment allows. */
extern void runner_round(Runner *runner);

extern bool runner_is_idle(const Runner *runner);

/* Returns when every event committed before the call is handled, or its projection paused. */
extern void runner_catch_up(Runner *runner);

/* Encloses other work in a READ COMMITTED transaction of the runner's. */
extern void runner_begin_transaction(void);
extern void runner_commit(void);

/* Keeps the extension from being dropped in this transaction. False if it is gone. */
extern bool runner_lock_extension(void);

#endif
