/*
 * subtransaction.h
 *		Runs work that may fail without failing the transaction.
 */
#ifndef EVENTLOOM_SUBTRANSACTION_H
#define EVENTLOOM_SUBTRANSACTION_H

/* Returns the work's error, a cancel too, having undone all of it; or NULL. */
extern ErrorData *subtransaction_try(void (*work)(void *state), void *state);

/* Undoes the work if it returns false. Its errors are raised. */
extern void subtransaction_keep_if(bool (*work)(void *state), void *state);

#endif
