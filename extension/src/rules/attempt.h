/*
 * attempt.h
 *		Runs work that may fail without failing the transaction.
 */
#ifndef EVENTLOOM_ATTEMPT_H
#define EVENTLOOM_ATTEMPT_H

/* Returns the work's error, a cancel too, having undone all of it; or NULL. */
extern ErrorData *attempt_run(void (*work)(void *state), void *state);

#endif
