/*
 * routed_functions.c
 *		SQL: the data functions of eventloom_router.
 *
 * They differ only in their signatures, so a few entry points serve them all.
 * Each checks what the function in eventloom would check of the caller, and
 * passes the arguments on; the tenant's database checks the rest.
 */
#include "postgres.h"

#include "access/xact.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "base/call.h"
#include "projections/wait.h"
#include "router/route.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_route_read);
PG_FUNCTION_INFO_V1(eventloom_route_checkpoint);
PG_FUNCTION_INFO_V1(eventloom_route_write);
PG_FUNCTION_INFO_V1(eventloom_route_append);

#define MAX_ARGUMENTS 16

/* What is known of a routed function. Its arguments are recognized by their names. */
typedef struct Proxy
{
	Oid function;
	Oid types[MAX_ARGUMENTS];
	int tenant_position;
	int timeout_position; /* -1 unless it waits on purpose */
	Statement statement;  /* calls the internal function behind it */
} Proxy;

static Proxy
describe_function(Oid function)
{
	HeapTuple definition = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	Proxy proxy = {function, .tenant_position = NO_TENANT_ARGUMENT, .timeout_position = -1};
	int count = get_func_nargs(function);
	int passed = 2; /* the cluster and the tenant */
	StringInfoData query;
	Oid *types;
	char **names;
	char *modes;

	(void) get_func_arg_info(definition, &types, &names, &modes);
	ReleaseSysCache(definition);
	if (names == NULL || count > MAX_ARGUMENTS)
		ereport(ERROR, (errcode(ERRCODE_INVALID_FUNCTION_DEFINITION),
						errmsg("a routed function needs 1 to %d named arguments", MAX_ARGUMENTS)));

	initStringInfo(&query);
	appendStringInfo(&query, "SELECT * FROM eventloom_router.%s($1, $2",
					 quote_identifier(psprintf("_%s", get_func_name(function))));
	for (int i = 0; i < count; i++)
	{
		proxy.types[i] = types[i];
		if (strcmp(names[i], "timeout") == 0)
			proxy.timeout_position = i;
		if (strcmp(names[i], "tenant") == 0)
			proxy.tenant_position = i;
		else
			appendStringInfo(&query, ", $%d", ++passed);
	}
	appendStringInfoChar(&query, ')');
	proxy.statement.query = MemoryContextStrdup(TopMemoryContext, query.data);
	return proxy;
}

static Proxy *
find_proxy(Oid function)
{
	static HTAB *proxies;
	Proxy described;
	Proxy *proxy;

	if (proxies == NULL)
		proxies = hash_create("eventloom proxies", 32,
							  &(HASHCTL){.keysize = sizeof(Oid), .entrysize = sizeof(Proxy)},
							  HASH_ELEM | HASH_BLOBS);
	proxy = hash_search(proxies, &function, HASH_FIND, NULL);
	if (proxy != NULL)
		return proxy;

	described = describe_function(function);
	proxy = hash_search(proxies, &function, HASH_ENTER, NULL);
	*proxy = described;
	return proxy;
}

static Datum
route(FunctionCallInfo fcinfo, Access access)
{
	Argument arguments[MAX_ARGUMENTS + 3] = {{TEXTOID}};
	Proxy *proxy = find_proxy(fcinfo->flinfo->fn_oid);
	NullableDatum result = {.isnull = true};
	long wait = 0;
	int count = 1;
	Rows rows;

	if (fcinfo->flinfo->fn_retset)
		call_begin_rows(&rows, fcinfo, ANY_COLUMNS);
	arguments[count++] = TEXT_ARGUMENT(caller_tenant(fcinfo, proxy->tenant_position, access));
	for (int i = 0; i < PG_NARGS(); i++)
	{
		if (i == proxy->timeout_position)
			wait = call_duration(fcinfo, i, "timeout", MAX_WAIT_MILLISECONDS);
		if (proxy->types[i] == ANYCOMPATIBLEOID)
			arguments[count++] = TEXT_ARGUMENT(call_append_id(fcinfo, i));
		else if (i != proxy->tenant_position)
			arguments[count++] = (Argument){proxy->types[i], PG_GETARG_DATUM(i), PG_ARGISNULL(i)};
	}

	if (fcinfo->flinfo->fn_retset)
	{
		route_call(&proxy->statement, arguments, wait, call_add_row, &rows);
		return call_end_rows(&rows);
	}
	route_call(&proxy->statement, arguments, wait, privileged_keep_value, &result);
	fcinfo->isnull = result.isnull;
	return result.value;
}

static Datum
route_remote_commit(FunctionCallInfo fcinfo, Access access)
{
	PreventCommandIfReadOnly("a routed write");
	if (IsTransactionBlock() || IsSubTransaction() ||
		TransactionIdIsValid(GetTopTransactionIdIfAny()))
		ereport(ERROR,
				(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				 errmsg("a routed write cannot be part of a transaction"),
				 errdetail(
					 "It commits in the tenant's database, and a rollback here would not undo it."),
				 errhint("Run it as a statement of its own, with the driver's autocommit on.")));
	return route(fcinfo, access);
}

Datum
eventloom_route_read(PG_FUNCTION_ARGS)
{
	return route(fcinfo, ACCESS_READ);
}

Datum
eventloom_route_checkpoint(PG_FUNCTION_ARGS)
{
	return route_remote_commit(fcinfo, ACCESS_READ);
}

Datum
eventloom_route_write(PG_FUNCTION_ARGS)
{
	return route_remote_commit(fcinfo, ACCESS_WRITE);
}

/* The schema of 0.1.0 names this entry point. */
Datum
eventloom_route_append(PG_FUNCTION_ARGS)
{
	return eventloom_route_write(fcinfo);
}
