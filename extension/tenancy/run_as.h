/*
 * run_as.h
 *		The one way to run other people's code: with their rights, and in one tenant.
 */
#ifndef EVENTLOOM_RUN_AS_H
#define EVENTLOOM_RUN_AS_H

#include "nodes/pg_list.h"

typedef struct RunAs
{
	Oid caller;
	int context;
	int setting_level;
} RunAs;

/*
 * Encloses the code. A NULL tenant means no scope at all. An error in between
 * restores the caller, with the transaction or subtransaction.
 */
extern RunAs run_as_begin(Oid role, const text *tenant, const char *search_path);
extern void run_as_end(RunAs previous);

/* A function's name as a caller gives it, perhaps with its arguments; and as it is kept. */
extern List *run_as_parse_name(text *name);
extern text *run_as_function_name(Oid function);

/* The search_path to keep for code that the caller registers now; and a kept one as it is used. */
extern text *run_as_search_path(void);
extern char *run_as_usable_path(char *path);

/*
 * SET CONSTRAINTS ALL IMMEDIATE, for code that is about to be run: a trigger
 * that it deferred would otherwise be an error. Raises 55006 instead of firing
 * a trigger that the caller has pending.
 */
extern void run_as_make_constraints_immediate(void);

#endif
