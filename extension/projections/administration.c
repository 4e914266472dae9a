/*
 * administration.c
 *		SQL: create_projection, run_projections, projection_status and their internals.
 */
#include "postgres.h"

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
PG_FUNCTION_INFO_V1(eventloom_run_projections);
PG_FUNCTION_INFO_V1(eventloom_projection_status);
PG_FUNCTION_INFO_V1(eventloom_build_inline);
PG_FUNCTION_INFO_V1(eventloom_announce_checkpoint);

#define STATUS_COLUMNS 14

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

/* create_projection(name, version, handler, mode, types) */
Datum
eventloom_create_projection(PG_FUNCTION_ARGS)
{
	static Statement create = {"SELECT eventloom._register_projection($1, $2, $3, $4, $5, $6, $7)"};
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	Datum version = call_required(fcinfo, 1, "version");
	text *handler = handler_argument(fcinfo, 2);
	text *mode = call_name(fcinfo, 3, "mode", MAX_LABEL_BYTES);
	text *search_path = handler_search_path();
	text **types;

	scope_require_access(ACCESS_ADMINISTER);
	if (!PG_ARGISNULL(4))
		(void) input_label_array(PG_GETARG_DATUM(4), MAX_QUERY_TYPES, &types,
								 ARGUMENT_PLACE("types"));
	privileged_value(&create, ARGUMENTS(TEXT_ARGUMENT(name), {INT4OID, version},
										TEXT_ARGUMENT(handler), TEXT_ARGUMENT(mode),
										{TEXTARRAYOID, PG_GETARG_DATUM(4), PG_ARGISNULL(4)},
										{REGROLEOID, ObjectIdGetDatum(GetUserId())},
										TEXT_ARGUMENT(search_path)));
	PG_RETURN_VOID();
}

Datum
eventloom_run_projections(PG_FUNCTION_ARGS)
{
	MemoryContext memory;
	Runner *runner;

	scope_require_access(ACCESS_ADMINISTER);
	PreventCommandIfReadOnly("run_projections()");
	if (fcinfo->context == NULL || !IsA(fcinfo->context, CallContext) ||
		((CallContext *) fcinfo->context)->atomic)
		ereport(ERROR, (errcode(ERRCODE_INVALID_TRANSACTION_TERMINATION),
						errmsg("run_projections() commits, so it cannot run inside a transaction"),
						errhint("CALL it on its own, with the driver's autocommit on.")));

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

Datum
eventloom_projection_status(PG_FUNCTION_ARGS)
{
	static Statement status = {"SELECT * FROM eventloom._progress_of($1)"};
	text *tenant = NULL;
	Rows rows;

	call_begin_rows(&rows, fcinfo, STATUS_COLUMNS);
	if (!scope_has_access(ACCESS_ADMINISTER))
		tenant = caller_tenant(fcinfo, NO_TENANT_ARGUMENT, ACCESS_READ);
	privileged_rows(&status, ARGUMENTS(TEXT_ARGUMENT(tenant)), call_add_row, &rows);
	return call_end_rows(&rows);
}

/* _build_inline(tenant, name, version) */
Datum
eventloom_build_inline(PG_FUNCTION_ARGS)
{
	text *tenant = PG_GETARG_TEXT_PP(0);
	Projection *projection =
		projections_find(PROJECTION_INLINE, PG_GETARG_TEXT_PP(1), PG_GETARG_INT32(2));
	TenantState state = append_lock_tenant(tenant);

	if (projection != NULL && (state == TENANT_UNKNOWN || states_allow(state, ACTION_WRITE)))
		inline_build(tenant, projection);
	PG_RETURN_VOID();
}

/* _announce_checkpoint(tenant, name, version) */
Datum
eventloom_announce_checkpoint(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(projections_announce_checkpoint(PG_GETARG_TEXT_PP(0), PG_GETARG_TEXT_PP(1),
												   PG_GETARG_INT32(2)));
}
