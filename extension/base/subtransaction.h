/*
 * subtransaction.h
 *		Runs work that may fail without failing the transaction.
 */
#ifndef EVENTLOOM_SUBTRANSACTION_H
#define EVENTLOOM_SUBTRANSACTION_H

/* Returns the work's error, a cancel too, having undone all of it; or NULL. */
extern ErrorData *subtransaction_try(void (*work)(void *state), void *state);

#endif
