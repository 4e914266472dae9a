/*
 * privileged.h
 *		Calls the schema's internal SQL functions with the extension's rights.
 *
 * A SECURITY DEFINER function cannot tell who called it, so entry points check
 * role and scope in C and then come here. A query finds unqualified names in
 * pg_catalog only. Each call sees the commits that its isolation level allows.
 */
#ifndef EVENTLOOM_PRIVILEGED_H
#define EVENTLOOM_PRIVILEGED_H

#include "catalog/pg_type.h"

/* Declare it static, with only the query set: the plan is kept. */
typedef struct Statement
{
	const char *query;
	struct _SPI_plan *plan;
} Statement;

/* A list of these ends with one that has no type. */
typedef struct Argument
{
	Oid type;
	Datum value;
	bool null;
} Argument;

#define ARGUMENTS(...) ((const Argument[]){__VA_ARGS__, {InvalidOid}})
#define TEXT_ARGUMENT(pointer) pointer_argument(TEXTOID, pointer)
#define INT4_ARGUMENT(number) ((Argument){INT4OID, Int32GetDatum(number)})
#define INT8_ARGUMENT(number) ((Argument){INT8OID, Int64GetDatum(number)})
#define BOOL_ARGUMENT(value) ((Argument){BOOLOID, BoolGetDatum(value)})
#define TIME_ARGUMENT(time) ((Argument){TIMESTAMPTZOID, Int64GetDatum(time)})

static inline Argument
pointer_argument(Oid type, const void *pointer)
{
	return (Argument){type, PointerGetDatum(pointer), pointer == NULL};
}

/* It is called in the caller's memory context; the values last until it returns. */
typedef void (*RowCallback)(void *state, Datum *values, bool *nulls);

extern void privileged_rows(Statement *statement, const Argument *arguments, RowCallback callback,
							void *state);

/* The same for a query that only reads. It sees the latest commits at any isolation level. */
extern void privileged_latest_rows(Statement *statement, const Argument *arguments,
								   RowCallback callback, void *state);

/* The first column of the only row, copied into the caller's memory context. */
extern NullableDatum privileged_value(Statement *statement, const Argument *arguments);

/* The RowCallback that does so; its state is a NullableDatum. */
extern void privileged_keep_value(void *result, Datum *values, bool *nulls);

#endif
