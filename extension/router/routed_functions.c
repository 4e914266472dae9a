/*
 * routed_functions.c
 *		SQL: the data functions of eventloom_router.
 *
 * They differ only in their signatures, so a few entry points serve them all.
 * Each checks what the function in eventloom would check of the caller, and
 * passes the arguments on; the tenant's database checks the rest.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "base/call.h"
#include "base/signatures.h"
#include "log/metadata.h"
#include "projections/consumer_roles.h"
#include "projections/wait.h"
#include "router/route.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_route_read);
PG_FUNCTION_INFO_V1(eventloom_route_checkpoint);
PG_FUNCTION_INFO_V1(eventloom_route_write);
PG_FUNCTION_INFO_V1(eventloom_route_append);
PG_FUNCTION_INFO_V1(eventloom_route_refused);
PG_FUNCTION_INFO_V1(eventloom_route_retired);

/* The tenant may be passed on as well, and the transaction's metadata or the caller's roles. */
#define MAX_ARGUMENTS (MAX_ROUTED_ARGUMENTS - 2)

/* What is known of a routed function. Its arguments are recognized by their names. */
typedef struct Proxy
{
	Oid function;
	Oid types[MAX_ARGUMENTS];
	int tenant_position;
	int timeout_position;		   /* -1 unless it waits on purpose */
	RemoteFunction *remote;		   /* takes the tenant, the others, and a consumer's roles */
	RemoteFunction *with_metadata; /* and last the metadata; NULL unless it appends */
	RemoteFunction
		*as_in_0_1; /* without the arguments after the tenant; NULL unless they are new */
} Proxy;

/* eventloom.identifier only tells overloads apart, and the schema of 0.1.0 lacks it. */
static Oid
passed_type(Oid type)
{
	return type == ANYCOMPATIBLEOID || getBaseType(type) == TEXTOID ? TEXTOID : type;
}

static Proxy
describe_function(Oid function, bool consumes)
{
	HeapTuple definition = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	Proxy proxy = {function, .tenant_position = NO_TENANT_ARGUMENT, .timeout_position = -1};
	int count = get_func_nargs(function);
	char *passed_names[MAX_ROUTED_ARGUMENTS] = {"tenant"};
	Oid passed_types[MAX_ROUTED_ARGUMENTS] = {TEXTOID};
	int passed = 1;
	bool is_extended = false;
	bool appends = get_func_rettype(function) ==
				   GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("append_result"),
								   ObjectIdGetDatum(get_namespace_oid("eventloom", false)));
	Oid *types;
	char **names;
	char *modes;

	(void) get_func_arg_info(definition, &types, &names, &modes);
	ReleaseSysCache(definition);
	if (names == NULL || count > MAX_ARGUMENTS)
		ereport(ERROR, (errcode(ERRCODE_INVALID_FUNCTION_DEFINITION),
						errmsg("a routed function needs 1 to %d named arguments", MAX_ARGUMENTS)));

	for (int i = 0; i < count; i++)
	{
		proxy.types[i] = types[i];
		appends |= strcmp(names[i], "events") == 0;
		is_extended |= strcmp(names[i], "after_event_id") == 0;
		if (strcmp(names[i], "timeout") == 0)
			proxy.timeout_position = i;
		if (strcmp(names[i], "tenant") == 0)
			proxy.tenant_position = i;
		else
		{
			passed_names[passed] = names[i];
			passed_types[passed++] = passed_type(types[i]);
		}
	}
	if (consumes)
	{
		passed_names[passed] = ROLES_ARGUMENT;
		passed_types[passed++] = TEXTOID;
	}
	proxy.remote = route_function_describe(signatures_public_name(function), passed, passed_names,
										   passed_types, function);
	if (is_extended)
		proxy.as_in_0_1 =
			route_function_describe(signatures_public_name(function), proxy.tenant_position + 1,
									passed_names, passed_types, function);
	if (appends && !consumes)
	{
		passed_names[passed] = METADATA_ARGUMENT;
		passed_types[passed++] = TEXTOID;
		proxy.with_metadata = route_function_describe(signatures_public_name(function), passed,
													  passed_names, passed_types, function);
	}
	return proxy;
}

static Proxy *
find_proxy(Oid function, bool consumes)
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

	described = describe_function(function, consumes);
	proxy = hash_search(proxies, &function, HASH_ENTER, NULL);
	*proxy = described;
	return proxy;
}

typedef struct Scalar
{
	int16 length;
	bool by_value;
	bool null;
	Datum value;
} Scalar;

static void
keep_scalar(void *state, Datum *values, bool *nulls)
{
	Scalar *scalar = state;

	scalar->null = nulls[0];
	if (!nulls[0])
		scalar->value = datumCopy(values[0], scalar->by_value, scalar->length);
}

/* A call that uses none of them works in a database that has not been updated. */
static bool
uses_new_arguments(FunctionCallInfo fcinfo, const Proxy *proxy)
{
	for (int i = proxy->tenant_position + 1; i < PG_NARGS(); i++)
		if (proxy->types[i] == BOOLOID ? PG_ARGISNULL(i) || PG_GETARG_BOOL(i) : !PG_ARGISNULL(i))
			return true;
	return false;
}

static Datum
route(FunctionCallInfo fcinfo, Access access, bool consumes)
{
	Argument arguments[MAX_ROUTED_ARGUMENTS];
	Proxy *proxy = find_proxy(fcinfo->flinfo->fn_oid, consumes);
	RemoteFunction *remote = proxy->remote;
	Scalar result = {.null = true};
	long wait = 0;
	int count = 0;
	text *tenant;
	Rows rows;

	if (fcinfo->flinfo->fn_retset)
		call_begin_rows(&rows, fcinfo, route_function_columns(proxy->remote));
	tenant = caller_tenant(fcinfo, proxy->tenant_position, access);
	arguments[count++] = TEXT_ARGUMENT(tenant);
	for (int i = 0; i < PG_NARGS(); i++)
	{
		if (i == proxy->timeout_position)
			wait = call_duration(fcinfo, i, "timeout", MAX_WAIT_MILLISECONDS);
		if (i == proxy->tenant_position)
			continue;
		if (proxy->types[i] == ANYCOMPATIBLEOID)
			arguments[count++] = TEXT_ARGUMENT(call_append_id(fcinfo, i));
		else
			arguments[count++] = (Argument){proxy->types[i], PG_GETARG_DATUM(i), PG_ARGISNULL(i)};
	}
	if (proxy->as_in_0_1 != NULL && !uses_new_arguments(fcinfo, proxy))
		remote = proxy->as_in_0_1;
	else if (consumes)
		arguments[count] = TEXT_ARGUMENT(consumer_roles_of_caller());
	else if (proxy->with_metadata != NULL && metadata_current()[0] != '\0')
	{
		remote = proxy->with_metadata;
		arguments[count] = TEXT_ARGUMENT(cstring_to_text(metadata_current()));
	}

	if (fcinfo->flinfo->fn_retset)
	{
		route_call(tenant, remote, arguments, wait, call_add_row, &rows);
		return call_end_rows(&rows);
	}
	get_typlenbyval(get_func_rettype(proxy->function), &result.length, &result.by_value);
	route_call(tenant, remote, arguments, wait, keep_scalar, &result);
	fcinfo->isnull = result.null;
	return result.value;
}

Datum
eventloom_route_read(PG_FUNCTION_ARGS)
{
	signatures_check_first(fcinfo);
	return route(fcinfo, ACCESS_READ, false);
}

Datum
eventloom_route_checkpoint(PG_FUNCTION_ARGS)
{
	route_require_own_transaction();
	return route(fcinfo, ACCESS_READ, true);
}

Datum
eventloom_route_write(PG_FUNCTION_ARGS)
{
	route_require_own_transaction();
	return route(fcinfo, ACCESS_WRITE, false);
}

/* The schema of 0.1.0 names this entry point. */
Datum
eventloom_route_append(PG_FUNCTION_ARGS)
{
	return eventloom_route_write(fcinfo);
}

Datum
eventloom_route_refused(PG_FUNCTION_ARGS)
{
	ereport(ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("an append cannot wait for the commit of the routing database"),
			 errdetail("The tenant's events are in another database, which commits by itself."),
			 errhint("Call eventloom_router.append() as a statement of its own, or connect to the "
					 "database that eventloom_router.locate() names.")));
}

Datum
eventloom_route_retired(PG_FUNCTION_ARGS)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("this internal function of eventloom_router is no longer in use")));
}
