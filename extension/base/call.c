/*
 * call.c
 *		What SQL-callable functions share: their arguments and their rows.
 */
#include "postgres.h"

#include <math.h>

#include "access/detoast.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/tuplestore.h"

#include "base/call.h"
#include "base/input.h"
#include "base/name.h"

bool
call_has(FunctionCallInfo fcinfo, int position)
{
	return position >= 0 && position < PG_NARGS() && !PG_ARGISNULL(position);
}

Datum
call_required(FunctionCallInfo fcinfo, int position, const char *name)
{
	if (!call_has(fcinfo, position))
		input_refuse(ERRCODE_NULL_VALUE_NOT_ALLOWED, ARGUMENT_PLACE(name), "must not be NULL");
	return PG_GETARG_DATUM(position);
}

/* Limits are tested on this, so that an oversized value is never fetched. */
static Size
value_size(Datum value)
{
	return toast_raw_datum_size(value) - VARHDRSZ;
}

static text *
checked_name(Datum value, const char *name, int limit)
{
	input_check_name(value_size(value), limit, ARGUMENT_PLACE(name));
	return DatumGetTextPP(value);
}

text *
call_name(FunctionCallInfo fcinfo, int position, const char *name, int limit)
{
	return checked_name(call_required(fcinfo, position, name), name, limit);
}

text *
call_any_name(FunctionCallInfo fcinfo, int position, const char *name, int limit)
{
	Oid type;
	Oid output;
	bool varlena;

	if (!call_has(fcinfo, position))
		return NULL;
	type = get_fn_expr_argtype(fcinfo->flinfo, position);
	if (type != TEXTOID && OidIsValid(type))
		type = getBaseType(type);

	switch (type)
	{
		case TEXTOID:
		case VARCHAROID:
			return call_name(fcinfo, position, name, limit);
		case NAMEOID:
		case BPCHAROID:
		case UUIDOID:
		case INT2OID:
		case INT4OID:
		case INT8OID:
			break;
		default:
			input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE(name),
						 psprintf("must be text, varchar, uuid or an integer, not %s",
								  format_type_be(type)));
	}
	getTypeOutputInfo(type, &output, &varlena);
	return checked_name(type == BPCHAROID ? DirectFunctionCall1(rtrim1, PG_GETARG_DATUM(position))
										  : CStringGetTextDatum(OidOutputFunctionCall(
												output, PG_GETARG_DATUM(position))),
						name, limit);
}

text *
call_append_id(FunctionCallInfo fcinfo, int position)
{
	return call_any_name(fcinfo, position, "append_id", MAX_LABEL_BYTES);
}

text *
call_stream_fragment(FunctionCallInfo fcinfo, int position, const char *name)
{
	if (!call_has(fcinfo, position) || value_size(PG_GETARG_DATUM(position)) == 0)
		return cstring_to_text("");
	return call_name(fcinfo, position, name, MAX_STREAM_BYTES);
}

int64
call_number(FunctionCallInfo fcinfo, int position, const char *name)
{
	int64 number = DatumGetInt64(call_required(fcinfo, position, name));

	if (number < 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE(name), "must not be negative");
	return number;
}

int64
call_number_or(FunctionCallInfo fcinfo, int position, const char *name, int64 if_null)
{
	return call_has(fcinfo, position) ? call_number(fcinfo, position, name) : if_null;
}

long
call_duration(FunctionCallInfo fcinfo, int position, const char *name, long limit)
{
	const Interval *span = DatumGetIntervalP(call_required(fcinfo, position, name));
	double days = (double) span->month * DAYS_PER_MONTH + span->day;
	double milliseconds = ceil((days * (double) USECS_PER_DAY + (double) span->time) / 1000);

	if (milliseconds < 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE(name), "must not be negative");
	if (milliseconds > (double) limit)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, ARGUMENT_PLACE(name),
					 psprintf("is longer than %ld seconds", limit / 1000));
	return (long) milliseconds;
}

Jsonb *
call_document(FunctionCallInfo fcinfo, int position, const char *name)
{
	Datum value = call_required(fcinfo, position, name);

	if (value_size(value) > MAX_APPEND_BYTES)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, ARGUMENT_PLACE(name),
					 "is larger than 64 MiB as jsonb");
	return DatumGetJsonbP(value);
}

const TriggerData *
call_trigger(FunctionCallInfo fcinfo)
{
	if (!CALLED_AS_TRIGGER(fcinfo))
		ereport(ERROR, (errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
						errmsg("this function can only be called as a trigger")));
	return (TriggerData *) fcinfo->context;
}

void
call_begin_rows(Rows *rows, FunctionCallInfo fcinfo, int column_count)
{
	rows->result = (ReturnSetInfo *) fcinfo->resultinfo;
	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	if (column_count != ANY_COLUMNS && rows->result->setDesc->natts != column_count)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the function's result type is not the one this library knows")));

	rows->work =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom call", ALLOCSET_DEFAULT_SIZES);
	rows->caller = MemoryContextSwitchTo(rows->work);
}

void
call_add_row(void *rows, Datum *values, bool *nulls)
{
	ReturnSetInfo *result = ((Rows *) rows)->result;

	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

Datum
call_end_rows(Rows *rows)
{
	MemoryContextSwitchTo(rows->caller);
	MemoryContextDelete(rows->work);
	return (Datum) 0;
}
