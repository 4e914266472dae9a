/*
 * run_as.h
 *		Runs a user's code with that user's rights, in one tenant.
 */
#ifndef EVENTLOOM_RUN_AS_H
#define EVENTLOOM_RUN_AS_H

typedef struct RunAs
{
	Oid caller;
	int context;
	int setting_level;
} RunAs;

/* An error in between restores the caller, with the transaction or subtransaction. */
extern RunAs run_as_begin(Oid role, const text *tenant, const char *search_path);
extern void run_as_end(RunAs previous);

/* Runs a statement, whose $1 is the tenant, as a table's owner and past its policies. */
extern uint64 run_as_table_owner(Oid table, const text *tenant, const char *statement);

#endif
