/*
 * checks.c
 *		SQL: checks on arguments, for the routines that are written in SQL.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "base/call.h"
#include "store/catalog.h"

PG_FUNCTION_INFO_V1(eventloom_check_name);
PG_FUNCTION_INFO_V1(eventloom_check_given);

/* _check_name(value, argument, max_bytes) */
Datum
eventloom_check_name(PG_FUNCTION_ARGS)
{
	char *argument = TextDatumGetCString(call_required(fcinfo, 1, "argument"));
	int limit = DatumGetInt32(call_required(fcinfo, 2, "max_bytes"));

	/* Functions in SQL begin here, so they too refuse an unknown storage format. */
	(void) catalog_storage_format();
	PG_RETURN_TEXT_P(call_name(fcinfo, 0, argument, limit));
}

/* _check_given(value, argument) */
Datum
eventloom_check_given(PG_FUNCTION_ARGS)
{
	(void) call_required(fcinfo, 0, TextDatumGetCString(call_required(fcinfo, 1, "argument")));
	PG_RETURN_VOID();
}
