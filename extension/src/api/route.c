/*
 * route.c
 *		SQL: the data functions of eventloom_router.
 *
 * They differ only in their signatures, so four entry points serve them all.
 * Each checks what the function in eventloom would check of the caller, and
 * passes the arguments on; the tenant's database checks the rest.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "api/call.h"
#include "rules/route.h"
#include "rules/wait.h"

PG_FUNCTION_INFO_V1(eventloom_route_read);
PG_FUNCTION_INFO_V1(eventloom_route_checkpoint);
PG_FUNCTION_INFO_V1(eventloom_route_write);
PG_FUNCTION_INFO_V1(eventloom_route_append);

#define MAX_ARGUMENTS 8

typedef struct Proxy
{
	Oid function;
	Oid types[MAX_ARGUMENTS];
	Statement statement;
} Proxy;

/* How to call the PL/Proxy function behind a public one, with this many arguments. */
static Proxy *
find_proxy(Oid function, int passed)
{
	static HTAB *proxies;
	StringInfoData query;
	Proxy *proxy;
	Oid *types;
	int count;

	if (proxies == NULL)
		proxies = hash_create("eventloom proxies", 32,
							  &(HASHCTL){.keysize = sizeof(Oid), .entrysize = sizeof(Proxy)},
							  HASH_ELEM | HASH_BLOBS);
	proxy = hash_search(proxies, &function, HASH_FIND, NULL);
	if (proxy != NULL)
		return proxy;

	get_func_signature(function, &types, &count);
	initStringInfo(&query);
	appendStringInfo(&query, "SELECT * FROM eventloom_router.%s($1",
					 quote_identifier(psprintf("_%s", get_func_name(function))));
	for (int i = 2; i <= passed; i++)
		appendStringInfo(&query, ", $%d", i);
	appendStringInfoChar(&query, ')');
	query.data = MemoryContextStrdup(TopMemoryContext, query.data);

	proxy = hash_search(proxies, &function, HASH_ENTER, NULL);
	proxy->statement = (Statement){query.data};
	memcpy(proxy->types, types, Min(count, MAX_ARGUMENTS) * sizeof(Oid));
	return proxy;
}

static Datum
route(FunctionCallInfo fcinfo, int tenant_position, Access access)
{
	Argument arguments[MAX_ARGUMENTS + 3] = {{TEXTOID}};
	Proxy *proxy = find_proxy(fcinfo->flinfo->fn_oid, PG_NARGS() + (tenant_position < 0 ? 2 : 1));
	NullableDatum result = {.isnull = true};
	long wait = 0;
	int count = 1;
	Rows rows;

	if (fcinfo->flinfo->fn_retset)
		call_begin_rows(&rows, fcinfo, ANY_COLUMNS);
	arguments[count++] = TEXT_ARGUMENT(call_tenant(fcinfo, tenant_position, access));
	for (int i = 0; i < Min(PG_NARGS(), MAX_ARGUMENTS); i++)
	{
		if (proxy->types[i] == INTERVALOID)
			wait = call_duration(fcinfo, i, "timeout", MAX_WAIT_MILLISECONDS);
		if (proxy->types[i] == ANYCOMPATIBLEOID)
			arguments[count++] = TEXT_ARGUMENT(call_append_id(fcinfo, i));
		else if (i != tenant_position)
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
route_remote_commit(FunctionCallInfo fcinfo, int tenant_position, Access access)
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
	return route(fcinfo, tenant_position, access);
}

Datum
eventloom_route_read(PG_FUNCTION_ARGS)
{
	return route(fcinfo, PG_NARGS() - 1, ACCESS_READ);
}

Datum
eventloom_route_checkpoint(PG_FUNCTION_ARGS)
{
	return route_remote_commit(fcinfo, PG_NARGS() - 1, ACCESS_READ);
}

Datum
eventloom_route_write(PG_FUNCTION_ARGS)
{
	return route_remote_commit(fcinfo, PG_NARGS() - 1, ACCESS_WRITE);
}

/* append([tenant,] stream, expected, append_id, events) */
Datum
eventloom_route_append(PG_FUNCTION_ARGS)
{
	return route_remote_commit(fcinfo, PG_NARGS() - 5, ACCESS_WRITE);
}
