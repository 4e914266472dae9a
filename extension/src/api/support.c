/*
 * support.c
 *		SQL: internals that the functions and views written in SQL rely on.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "api/call.h"
#include "commit/counters.h"
#include "name.h"
#include "rules/delegation.h"
#include "storage/audit.h"
#include "storage/catalog.h"
#include "storage/event_reader.h"

PG_FUNCTION_INFO_V1(eventloom_check_name);
PG_FUNCTION_INFO_V1(eventloom_check_given);
PG_FUNCTION_INFO_V1(eventloom_audit);
PG_FUNCTION_INFO_V1(eventloom_actor);
PG_FUNCTION_INFO_V1(eventloom_head);
PG_FUNCTION_INFO_V1(eventloom_execute_as_owner);
PG_FUNCTION_INFO_V1(eventloom_counters);

/* _check_name(value, argument, max_bytes) */
Datum
eventloom_check_name(PG_FUNCTION_ARGS)
{
	char *argument = TextDatumGetCString(call_required(fcinfo, 1, "argument"));
	int limit = DatumGetInt32(call_required(fcinfo, 2, "max_bytes"));

	/* Functions in SQL begin here, so they too refuse a schema of another version. */
	(void) catalog_table_oid(TABLE_STORE);
	PG_RETURN_TEXT_P(call_name(fcinfo, 0, argument, limit));
}

/* _check_given(value, argument) */
Datum
eventloom_check_given(PG_FUNCTION_ARGS)
{
	(void) call_required(fcinfo, 0, TextDatumGetCString(call_required(fcinfo, 1, "argument")));
	PG_RETURN_VOID();
}

/* _audit(action, tenant, detail) */
Datum
eventloom_audit(PG_FUNCTION_ARGS)
{
	PreventCommandIfReadOnly("an administrative act");
	audit_record(TextDatumGetCString(call_required(fcinfo, 0, "action")),
				 PG_ARGISNULL(1) ? NULL : PG_GETARG_TEXT_PP(1), call_required(fcinfo, 2, "detail"));
	PG_RETURN_VOID();
}

Datum
eventloom_actor(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(audit_actor());
}

/* _head(tenant): with no check of role or scope */
Datum
eventloom_head(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(event_reader_head_offset(PG_GETARG_TEXT_PP(0), GetActiveSnapshot(), NULL));
}

/* _execute_as_owner(table, tenant, statement) */
Datum
eventloom_execute_as_owner(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64((int64) delegation_execute_as_owner(PG_GETARG_OID(0), PG_GETARG_TEXT_PP(1),
														text_to_cstring(PG_GETARG_TEXT_PP(2))));
}

/* _counters(): name, value */
Datum
eventloom_counters(PG_FUNCTION_ARGS)
{
	Rows rows;

	call_begin_rows(&rows, fcinfo, 2);
	for (Counter counter = 0; counter < COUNTER_COUNT; counter++)
	{
		Datum values[] = {CStringGetTextDatum(counters_name(counter)),
						  Int64GetDatum((int64) counters_read(counter))};
		bool nulls[] = {false, false};

		call_add_row(&rows, values, nulls);
	}
	return call_end_rows(&rows);
}
