/*
 * call.h
 *		What SQL-callable functions share: their arguments and their rows.
 *
 * No function is STRICT, so each accessor says what NULL means. `name` is the
 * argument's name in SQL, for messages.
 *
 * An argument never changes its position. One that a later release added comes
 * last, and is missing when the call arrives through an older signature.
 */
#ifndef EVENTLOOM_CALL_H
#define EVENTLOOM_CALL_H

#include "fmgr.h"
#include "utils/jsonb.h"

/* False for NULL, and for an argument that this signature of the function lacks. */
extern bool call_has(FunctionCallInfo fcinfo, int position);

/* Raises 22004 for NULL. */
extern Datum call_required(FunctionCallInfo fcinfo, int position, const char *name);

extern text *call_name(FunctionCallInfo fcinfo, int position, const char *name, int limit);

/*
 * For an argument that may be anycompatible: NULL, or the text that a cast would give,
 * so 7 and '7' are one name.
 */
extern text *call_any_name(FunctionCallInfo fcinfo, int position, const char *name, int limit);
extern text *call_append_id(FunctionCallInfo fcinfo, int position);

/* A prefix of stream names, or a bound on them; empty if NULL. */
extern text *call_stream_fragment(FunctionCallInfo fcinfo, int position, const char *name);

/* A bigint that must not be negative. */
extern int64 call_number(FunctionCallInfo fcinfo, int position, const char *name);
extern int64 call_number_or(FunctionCallInfo fcinfo, int position, const char *name, int64 if_null);

/* An interval from zero to `limit`, in milliseconds, rounded up. */
extern long call_duration(FunctionCallInfo fcinfo, int position, const char *name, long limit);

/* A document within the size limit of an append. */
extern Jsonb *call_document(FunctionCallInfo fcinfo, int position, const char *name);

extern const struct TriggerData *call_trigger(FunctionCallInfo fcinfo);

/*
 * A set-returning call. Its rows are complete before the first is returned.
 * Between begin and end, allocations go to a context that ends with the call.
 */
typedef struct Rows
{
	struct ReturnSetInfo *result;
	MemoryContext caller;
	MemoryContext work;
} Rows;

/* For rows that a query of the same result type supplies. */
#define ANY_COLUMNS (-1)

extern void call_begin_rows(Rows *rows, FunctionCallInfo fcinfo, int column_count);
extern void call_add_row(void *rows, Datum *values, bool *nulls); /* a RowCallback too */
extern Datum call_end_rows(Rows *rows);

#endif
