/*
 * delegation.h
 *		Runs a user's code with that user's rights, in one tenant.
 */
#ifndef EVENTLOOM_DELEGATION_H
#define EVENTLOOM_DELEGATION_H

typedef struct Delegation
{
	Oid caller;
	int context;
	int setting_level;
} Delegation;

/* An error in between restores the caller, with the transaction or subtransaction. */
extern Delegation delegation_begin(Oid role, const text *tenant, const char *search_path);
extern void delegation_end(Delegation delegation);

/* Runs a statement, whose $1 is the tenant, as a table's owner and past its policies. */
extern uint64 delegation_execute_as_owner(Oid table, const text *tenant, const char *statement);

#endif
