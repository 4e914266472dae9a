/*
 * trigger_guard.h
 *		Keeps the triggers that an owner's statement fires from going further than the statement.
 */
#ifndef EVENTLOOM_TRIGGER_GUARD_H
#define EVENTLOOM_TRIGGER_GUARD_H

#include "nodes/pg_list.h"

typedef struct TriggerGuard
{
	/* Set for a deletion: the tenant, and the tables in which it may still have rows. */
	const text *tenant;
	List *unfinished_tables;
	bool knows_tables;

	/* The guard's own. */
	Oid owner;
	int trigger_depth;
} TriggerGuard;

/* Does the work, as the current role, and raises an error where the guard objects. */
extern void trigger_guard_run(TriggerGuard *guard, void (*work)(void *state), void *state);

extern bool trigger_guard_is_active(void);

/* Whether the tenant's rows are being deleted here, so that its triggers may change them. */
extern bool trigger_guard_is_deleting(const text *tenant);

#endif
