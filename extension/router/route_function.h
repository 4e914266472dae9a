/*
 * route_function.h
 *		Calls a function of eventloom's in another database.
 */
#ifndef EVENTLOOM_ROUTE_FUNCTION_H
#define EVENTLOOM_ROUTE_FUNCTION_H

#include "fmgr.h"

#include "router/route_exchange.h"
#include "store/privileged.h"

#define MAX_ROUTED_ARGUMENTS 16

/* Names of a last argument that is no argument there, but a setting of the transaction. */
#define METADATA_ARGUMENT "$metadata" /* the text for set_metadata */
#define ROLES_ARGUMENT "$roles"		  /* what consumer_roles_of_caller returns */

typedef struct RemoteFunction RemoteFunction;

/*
 * Describes eventloom.name, with the result of a local function, for the rest of
 * the session. An argument called "tenant" sets the scope there as well.
 */
extern RemoteFunction *route_function_describe(const char *name, int count, char *const *names,
											   const Oid *types, Oid same_result_as);

extern int route_function_columns(const RemoteFunction *function);

/* NULL, once the callback has had every row; or what went wrong. */
extern Failure *route_function_call(RemoteFunction *function, const char *cluster,
									const Argument *arguments, long milliseconds,
									RowCallback callback, void *state);

#endif
