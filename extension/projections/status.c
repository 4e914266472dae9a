/*
 * status.c
 *		SQL: what projection_status is made of, and the head that may be shown.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "commit/barrier.h"
#include "store/event_reader.h"
#include "store/privileged.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_durable_head);
PG_FUNCTION_INFO_V1(eventloom_status_scope);
PG_FUNCTION_INFO_V1(eventloom_projection_status);

/* The signature of 0.1.0 has the first 14. */
#define STATUS_COLUMNS (PG_NARGS() == 0 ? 14 : 16)

static int64
durable_head(const text *tenant)
{
	TransactionId writer;
	int64 head = event_reader_head_offset(tenant, GetActiveSnapshot(), &writer);

	barrier_wait(writer);
	return head;
}

/* _durable_head(tenant): with no check of role or scope */
Datum
eventloom_durable_head(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(durable_head(PG_GETARG_TEXT_PP(0)));
}

/* _status_scope(): the tenant whose status the current role sees; NULL for all */
Datum
eventloom_status_scope(PG_FUNCTION_ARGS)
{
	if (scope_has_access(ACCESS_ADMINISTER))
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(caller_tenant(fcinfo, NO_TENANT_ARGUMENT, ACCESS_READ));
}

/* It runs inside the query, so the active snapshot is the one that gave the row's head. */
static void
add_durable_row(void *rows, Datum *values, bool *nulls)
{
	(void) durable_head(DatumGetTextPP(values[0]));
	call_add_row(rows, values, nulls);
}

/* _projection_status(of_tenant): without the argument, of all that the current role sees */
Datum
eventloom_projection_status(PG_FUNCTION_ARGS)
{
	static Statement status = {"SELECT * FROM eventloom._progress_of($1)"};
	text *tenant;
	Rows rows;

	call_begin_rows(&rows, fcinfo, STATUS_COLUMNS);
	if (scope_has_access(ACCESS_ADMINISTER))
		tenant = call_has(fcinfo, 0) ? PG_GETARG_TEXT_PP(0) : NULL;
	else
		tenant = caller_tenant(fcinfo, 0, ACCESS_READ);
	privileged_rows(&status, ARGUMENTS(TEXT_ARGUMENT(tenant)), add_durable_row, &rows);
	return call_end_rows(&rows);
}
