/*
 * turn.h
 *		A runner's transactions, and one turn of a projection or of the timers in a tenant.
 *
 * A procedure must have a non-atomic SPI connection; a background worker must be
 * outside any transaction.
 */
#ifndef EVENTLOOM_TURN_H
#define EVENTLOOM_TURN_H

#include "fmgr.h"

#include "projections/batch.h"

/* These enclose a READ COMMITTED transaction, after which the memory context is the caller's again.
 */
extern void turn_begin(void);
extern void turn_commit(void);

/* Keeps the extension from being dropped in this transaction. False if it is gone. */
extern bool turn_lock_extension(void);

/* Takes a turn, in a transaction of its own. A NULL projection stands for the timers. */
extern VisitResult turn_take(Visit *visit, const Projection *projection, Outlook *outlook);

/* When to ask again about one of so many tenants that is busy, or waits for someone. */
extern TimestampTz turn_next_probe(int64 tenants);

/* For a procedure that takes turns: checks the role, and that it may commit. */
extern void turn_require_procedure(FunctionCallInfo fcinfo, const char *procedure);

#endif
