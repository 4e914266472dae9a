/*
 * support.c
 *		SQL: internals that the functions and views written in SQL rely on.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "api/call.h"
#include "commit/counters.h"
#include "name.h"
#include "storage/catalog.h"

PG_FUNCTION_INFO_V1(eventloom_check_name);
PG_FUNCTION_INFO_V1(eventloom_caller);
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

/* _caller(): the role outside any SECURITY DEFINER function */
Datum
eventloom_caller(PG_FUNCTION_ARGS)
{
	PG_RETURN_OID(GetOuterUserId());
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
