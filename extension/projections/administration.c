/*
 * administration.c
 *		SQL: creating, adopting and running projections, and their internals.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "base/call.h"
#include "base/name.h"
#include "commit/wakeup.h"
#include "log/append.h"
#include "projections/handler.h"
#include "projections/inline.h"
#include "projections/runner.h"
#include "store/privileged.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_create_projection);
PG_FUNCTION_INFO_V1(eventloom_create_inline_projection);
PG_FUNCTION_INFO_V1(eventloom_adopt_projection);
PG_FUNCTION_INFO_V1(eventloom_run_projections);
PG_FUNCTION_INFO_V1(eventloom_lock_appends);
PG_FUNCTION_INFO_V1(eventloom_build_inline);

static text *
handler_argument(FunctionCallInfo fcinfo, int position)
{
	Oid function;

	if (PG_ARGISNULL(position))
		return NULL;
	function = handler_find(call_name(fcinfo, position, "handler", MAX_STREAM_BYTES));
	return cstring_to_text(quote_qualified_identifier(
		get_namespace_name(get_func_namespace(function)), get_func_name(function)));
}

/* The schemas that the caller sees now. Last comes pg_temp, which would else be first. */
static text *
handler_search_path(void)
{
	StringInfoData path;
	ListCell *cell;

	initStringInfo(&path);
	foreach(cell, fetch_search_path(false))
		if (!isAnyTempNamespace(lfirst_oid(cell)))
			appendStringInfo(&path, "%s, ", quote_identifier(get_namespace_name(lfirst_oid(cell))));
	appendStringInfoString(&path, "pg_temp");
	return cstring_to_text(path.data);
}

/* Calls a function like _register_projection, for a call that begins (name, version, handler). */
static NullableDatum
register_as_caller(Statement *statement, FunctionCallInfo fcinfo, text *mode, int types_position)
{
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	Datum version = call_required(fcinfo, 1, "version");
	text *handler = handler_argument(fcinfo, 2);
	Argument types = {TEXTARRAYOID, PG_GETARG_DATUM(types_position), PG_ARGISNULL(types_position)};
	text **labels;

	scope_require_access(ACCESS_ADMINISTER);
	if (!types.null)
		(void) input_label_array(types.value, MAX_QUERY_TYPES, &labels, ARGUMENT_PLACE("types"));
	return privileged_value(statement, ARGUMENTS(TEXT_ARGUMENT(name), {INT4OID, version},
												 TEXT_ARGUMENT(handler), TEXT_ARGUMENT(mode), types,
												 {REGROLEOID, ObjectIdGetDatum(GetUserId())},
												 TEXT_ARGUMENT(handler_search_path())));
}

/* create_projection(name, version, handler, mode, types) */
Datum
eventloom_create_projection(PG_FUNCTION_ARGS)
{
	static Statement create = {"SELECT eventloom._register_projection($1, $2, $3, $4, $5, $6, $7)"};

	register_as_caller(&create, fcinfo, call_name(fcinfo, 3, "mode", MAX_LABEL_BYTES), 4);
	PG_RETURN_VOID();
}

static void
require_own_transactions(FunctionCallInfo fcinfo, const char *procedure)
{
	scope_require_access(ACCESS_ADMINISTER);
	PreventCommandIfReadOnly(procedure);
	if (fcinfo->context == NULL || !IsA(fcinfo->context, CallContext) ||
		((CallContext *) fcinfo->context)->atomic)
		ereport(ERROR, (errcode(ERRCODE_INVALID_TRANSACTION_TERMINATION),
						errmsg("%s commits, so it cannot run inside a transaction", procedure),
						errhint("CALL it on its own, with the driver's autocommit on.")));
}

/* create_inline_projection(name, version, handler, types) */
Datum
eventloom_create_inline_projection(PG_FUNCTION_ARGS)
{
	static Statement begin = {"SELECT eventloom._begin_inline($1, $2, $3, $4, $5, $6, $7)"};
	static Statement finish = {"SELECT eventloom._finish_inline($1, $2)"};
	MemoryContext memory;
	Runner *runner;
	text *name;
	int32 version;

	require_own_transactions(fcinfo, "create_inline_projection()");
	(void) call_required(fcinfo, 2, "handler");
	if (!DatumGetBool(register_as_caller(&begin, fcinfo, cstring_to_text("async"), 3).value))
		PG_RETURN_VOID();

	SPI_connect_ext(SPI_OPT_NONATOMIC);
	memory = CurrentMemoryContext;
	name = PG_GETARG_TEXT_P_COPY(0);
	version = PG_GETARG_INT32(1);
	runner = runner_create();
	runner_restrict(runner, name, version);
	SPI_commit();
	runner_catch_up(runner);

	runner_begin_transaction();
	if (runner_lock_extension())
		privileged_value(&finish, ARGUMENTS(TEXT_ARGUMENT(name), INT4_ARGUMENT(version)));
	runner_commit();
	MemoryContextSwitchTo(memory);
	SPI_finish();
	PG_RETURN_VOID();
}

/* adopt_projection(name, version) */
Datum
eventloom_adopt_projection(PG_FUNCTION_ARGS)
{
	static Statement adopt = {"SELECT eventloom._adopt_projection($1, $2, $3, $4)"};
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	int32 version = DatumGetInt32(call_required(fcinfo, 1, "version"));

	scope_require_access(ACCESS_ADMINISTER);
	privileged_value(&adopt, ARGUMENTS(TEXT_ARGUMENT(name), INT4_ARGUMENT(version),
									   {REGROLEOID, ObjectIdGetDatum(GetUserId())},
									   TEXT_ARGUMENT(handler_search_path())));

	/* The caller must be able to call the handler. */
	CommandCounterIncrement();
	for (ProjectionMode mode = 0; mode < PROJECTION_MODE_COUNT; mode++)
	{
		const Projection *projection = projections_find(mode, name, version);

		if (projection != NULL)
			(void) handler_find(projection->handler);
	}
	PG_RETURN_VOID();
}

Datum
eventloom_run_projections(PG_FUNCTION_ARGS)
{
	MemoryContext memory;
	Runner *runner;

	require_own_transactions(fcinfo, "run_projections()");
	SPI_connect_ext(SPI_OPT_NONATOMIC);
	memory = CurrentMemoryContext;
	runner = runner_create();
	SPI_commit();
	runner_catch_up(runner);

	/* In a restored database, this is what lets the background workers begin. */
	wakeup_at_commit(WAKEUP_RUNNERS, NULL);
	MemoryContextSwitchTo(memory);
	SPI_finish();
	PG_RETURN_VOID();
}

/* _lock_appends(tenant) */
Datum
eventloom_lock_appends(PG_FUNCTION_ARGS)
{
	(void) append_lock_tenant(PG_GETARG_TEXT_PP(0));
	PG_RETURN_VOID();
}

/* _build_inline(tenant, name, version, after) */
Datum
eventloom_build_inline(PG_FUNCTION_ARGS)
{
	text *tenant = PG_GETARG_TEXT_PP(0);
	TenantState state = append_lock_tenant(tenant);
	Projection *projection =
		projections_find(PROJECTION_INLINE, PG_GETARG_TEXT_PP(1), PG_GETARG_INT32(2));

	if (projection != NULL && (state == TENANT_UNKNOWN || states_allow(state, ACTION_WRITE)))
		inline_build(tenant, projection, call_number_or(fcinfo, 3, "after", 0));
	PG_RETURN_VOID();
}
