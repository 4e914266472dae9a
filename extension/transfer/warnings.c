/*
 * warnings.c
 *		SQL: carries warnings from a tenant's database to the router's client.
 *
 * They are heard through an error context callback, which the server calls for
 * each message that it sends. The log's hook would depend on log_min_messages.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "base/call.h"

PG_FUNCTION_INFO_V1(eventloom_with_warnings);
PG_FUNCTION_INFO_V1(eventloom_warn);

/* A handler may warn of every event. */
#define MAX_WARNINGS 20

#define COLUMNS 5

typedef struct Listener
{
	MemoryContext memory;
	MemoryContext scratch;
	ErrorData *kept[MAX_WARNINGS];
	int64 count;
} Listener;

static void
hear(void *state)
{
	Listener *listener = state;
	MemoryContext previous = MemoryContextSwitchTo(listener->scratch);

	if (CopyErrorData()->elevel == WARNING)
	{
		MemoryContextSwitchTo(listener->memory);
		if (listener->count < MAX_WARNINGS)
			listener->kept[listener->count] = CopyErrorData();
		listener->count++;
	}
	MemoryContextSwitchTo(previous);
	MemoryContextReset(listener->scratch);
}

static void
add_row(Rows *rows, const char *const texts[COLUMNS])
{
	Datum values[COLUMNS];
	bool nulls[COLUMNS];

	for (int i = 0; i < COLUMNS; i++)
	{
		nulls[i] = texts[i] == NULL;
		values[i] = nulls[i] ? (Datum) 0 : CStringGetTextDatum(texts[i]);
	}
	call_add_row(rows, values, nulls);
}

static void
add_warnings(Rows *rows, const Listener *listener)
{
	for (int i = 0; i < Min(listener->count, MAX_WARNINGS); i++)
	{
		const ErrorData *warning = listener->kept[i];

		add_row(rows, (const char *[COLUMNS]){NULL, unpack_sql_state(warning->sqlerrcode),
											  warning->message, warning->detail, warning->hint});
	}
	if (listener->count > MAX_WARNINGS)
		add_row(rows, (const char *[COLUMNS]){NULL, "01000",
											  psprintf(INT64_FORMAT " more warnings were left out",
													   listener->count - MAX_WARNINGS)});
}

/* _with_warnings(query) */
Datum
eventloom_with_warnings(PG_FUNCTION_ARGS)
{
	Listener listener = {0};
	ErrorContextCallback callback = {error_context_stack, hear, &listener};
	char *answer = NULL;
	Portal portal;
	Rows rows;

	call_begin_rows(&rows, fcinfo, COLUMNS);
	SPI_connect();
	listener.memory = CurrentMemoryContext;
	listener.scratch =
		AllocSetContextCreate(listener.memory, "eventloom warning", ALLOCSET_SMALL_SIZES);

	/* With a cursor, the query's text and its values stay out of an error's context. */
	portal = SPI_cursor_open_with_args(NULL, text_to_cstring(PG_GETARG_TEXT_PP(0)), 0, NULL, NULL,
									   NULL, false, CURSOR_OPT_NO_SCROLL);
	error_context_stack = &callback;
	SPI_cursor_fetch(portal, true, 1);
	error_context_stack = callback.previous;
	if (SPI_processed > 0)
		answer = SPI_getvalue(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1);
	SPI_cursor_close(portal);

	add_warnings(&rows, &listener);
	add_row(&rows, (const char *[COLUMNS]){answer});
	SPI_finish();
	return call_end_rows(&rows);
}

/* eventloom_router._warn(code, message, detail, hint) */
Datum
eventloom_warn(PG_FUNCTION_ARGS)
{
	char code[6] = {0};

	text_to_cstring_buffer(DatumGetTextPP(call_required(fcinfo, 0, "code")), code, sizeof(code));
	ereport(WARNING,
			(errcode(MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4])),
			 errmsg_internal("%s", TextDatumGetCString(call_required(fcinfo, 1, "message"))),
			 call_has(fcinfo, 2) ? errdetail_internal("%s", TextDatumGetCString(PG_GETARG_DATUM(2)))
								 : 0,
			 call_has(fcinfo, 3) ? errhint("%s", TextDatumGetCString(PG_GETARG_DATUM(3))) : 0));
	PG_RETURN_VOID();
}
