/*
 * run_as.h
 *		The one way to run other people's code: with their rights, and in one tenant.
 */
#ifndef EVENTLOOM_RUN_AS_H
#define EVENTLOOM_RUN_AS_H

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

/*
 * SET CONSTRAINTS ALL IMMEDIATE, for code that is about to be run: a trigger
 * that it deferred would otherwise be an error. Raises 55006 instead of firing
 * a trigger that the caller has pending.
 */
extern void run_as_make_constraints_immediate(void);

#endif
