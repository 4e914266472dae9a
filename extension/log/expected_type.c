/*
 * expected_type.c
 *		SQL: the type eventloom.expected_version and the casts into it.
 *
 * The binary form is the text form, as for an enum, so that any driver that
 * can send a string can send one.
 */
#include "postgres.h"

#include "fmgr.h"
#include "libpq/pqformat.h"
#include "utils/numeric.h"

#include "base/compat.h"
#include "base/input.h"
#include "log/expected.h"

PG_FUNCTION_INFO_V1(eventloom_expected_in);
PG_FUNCTION_INFO_V1(eventloom_expected_out);
PG_FUNCTION_INFO_V1(eventloom_expected_recv);
PG_FUNCTION_INFO_V1(eventloom_expected_send);
PG_FUNCTION_INFO_V1(eventloom_expected_from_int2);
PG_FUNCTION_INFO_V1(eventloom_expected_from_int4);
PG_FUNCTION_INFO_V1(eventloom_expected_from_int8);
PG_FUNCTION_INFO_V1(eventloom_expected_from_numeric);
PG_FUNCTION_INFO_V1(eventloom_expected_from_text);

Datum
eventloom_expected_in(PG_FUNCTION_ARGS)
{
	const char *string = PG_GETARG_CSTRING(0);

	PG_RETURN_INT64(expected_parse(string, strlen(string)));
}

Datum
eventloom_expected_out(PG_FUNCTION_ARGS)
{
	PG_RETURN_CSTRING(expected_format(PG_GETARG_INT64(0)));
}

Datum
eventloom_expected_recv(PG_FUNCTION_ARGS)
{
	StringInfo message = (StringInfo) PG_GETARG_POINTER(0);
	int length;
	const char *string = pq_getmsgtext(message, message->len - message->cursor, &length);

	PG_RETURN_INT64(expected_parse(string, length));
}

Datum
eventloom_expected_send(PG_FUNCTION_ARGS)
{
	const char *string = expected_format(PG_GETARG_INT64(0));
	StringInfoData message;

	pq_begintypsend(&message);
	pq_sendtext(&message, string, (int) strlen(string));
	PG_RETURN_BYTEA_P(pq_endtypsend(&message));
}

Datum
eventloom_expected_from_int2(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(expected_exactly(PG_GETARG_INT16(0)));
}

Datum
eventloom_expected_from_int4(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(expected_exactly(PG_GETARG_INT32(0)));
}

Datum
eventloom_expected_from_int8(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(expected_exactly(PG_GETARG_INT64(0)));
}

Datum
eventloom_expected_from_numeric(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(input_whole_number(PG_GETARG_NUMERIC(0), ARGUMENT_PLACE("expected")));
}

Datum
eventloom_expected_from_text(PG_FUNCTION_ARGS)
{
	const text *string = PG_GETARG_TEXT_PP(0);

	PG_RETURN_INT64(expected_parse(VARDATA_ANY(string), VARSIZE_ANY_EXHDR(string)));
}
