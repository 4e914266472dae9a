/*
 * as_owner.h
 *		Statements on an application's table, run as its owner.
 */
#ifndef EVENTLOOM_AS_OWNER_H
#define EVENTLOOM_AS_OWNER_H

#include "executor/spi.h"
#include "tenancy/run_as.h"

/* run_as_begin for the table's owner, with the search_path that its triggers expect. */
extern RunAs as_owner_begin(Relation table, const text *tenant);

/*
 * Prepares a query that no policy of the current role's own tables applies to.
 * Policies still bind the code that it sets off. With a tenant, $1 is a text.
 */
extern SPIPlanPtr as_owner_prepare(const char *query, bool has_tenant);

#endif
