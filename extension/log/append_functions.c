/*
 * append_functions.c
 *		SQL: the functions that append, at once or at the commit, and the marks.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "base/call.h"
#include "base/name.h"
#include "log/append.h"
#include "log/metadata.h"
#include "log/on_commit.h"
#include "store/actor.h"
#include "store/envelope.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_append);
PG_FUNCTION_INFO_V1(eventloom_append_on_commit);
PG_FUNCTION_INFO_V1(eventloom_store_queued);
PG_FUNCTION_INFO_V1(eventloom_append_many);
PG_FUNCTION_INFO_V1(eventloom_append_if);
PG_FUNCTION_INFO_V1(eventloom_close_stream);
PG_FUNCTION_INFO_V1(eventloom_append_erased);
PG_FUNCTION_INFO_V1(eventloom_append_redacted);

static ExpectedVersion
expected_argument(FunctionCallInfo fcinfo, int position)
{
	if (PG_ARGISNULL(position))
		ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
						errmsg("argument \"expected\" must not be NULL"),
						errhint("To append whatever the stream's version is, pass 'any'.")));
	return PG_GETARG_INT64(position);
}

static Datum
execute(Rows *rows, AppendCommand *command)
{
	Datum values[RESULT_COLUMNS];
	bool nulls[RESULT_COLUMNS];
	bool retry;

	/* The mark of an erasure stays for good, and the metadata may name the person. */
	if (!command->erasing)
		metadata_apply(command, metadata_current());
	on_commit_store_early(command->tenant);
	retry = append_execute(command);

	for (int i = 0; i < command->event_count; i++)
	{
		/* A retry's event that has been removed since. */
		if (command->events[i].tenant_offset == 0)
			continue;
		envelope_stored_values(&command->events[i], values, nulls);
		values[RESULT_WAS_RETRY] = BoolGetDatum(retry);
		nulls[RESULT_WAS_RETRY] = false;
		call_add_row(rows, values, nulls);
	}
	return call_end_rows(rows);
}

/* `first` is the position of the stream. */
static void
parse_append(AppendCommand *command, FunctionCallInfo fcinfo, int tenant_position, int first)
{
	ExpectedVersion expected;
	text *stream;

	command->tenant = caller_tenant(fcinfo, tenant_position, ACCESS_WRITE);
	stream = call_name(fcinfo, first, "stream", MAX_STREAM_BYTES);
	expected = expected_argument(fcinfo, first + 1);
	command->append_id = call_append_id(fcinfo, first + 2);
	command_parse_events(command, stream, expected, call_document(fcinfo, first + 3, "events"),
						 ARGUMENT_PLACE("events"));
}

/* append(stream, expected, append_id, events), and the same with the tenant first */
Datum
eventloom_append(PG_FUNCTION_ARGS)
{
	AppendCommand command = {0};
	Rows rows;

	call_begin_rows(&rows, fcinfo, RESULT_COLUMNS);
	if (PG_NARGS() == 4)
		parse_append(&command, fcinfo, NO_TENANT_ARGUMENT, 0);
	else
		parse_append(&command, fcinfo, 0, 1);
	return execute(&rows, &command);
}

/* append_on_commit(stream, expected, append_id, events, tenant) */
Datum
eventloom_append_on_commit(PG_FUNCTION_ARGS)
{
	Queued queued = {0};

	parse_append(&queued.command, fcinfo, 4, 0);
	metadata_apply(&queued.command, metadata_current());
	queued.author = author_current();
	on_commit_append(&queued);
	PG_RETURN_VOID();
}

/* _store_queued(tenant) */
Datum
eventloom_store_queued(PG_FUNCTION_ARGS)
{
	on_commit_store_early(call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES));
	PG_RETURN_VOID();
}

/* append_many(append_id, appends, tenant) */
Datum
eventloom_append_many(PG_FUNCTION_ARGS)
{
	AppendCommand command = {0};
	Rows rows;

	call_begin_rows(&rows, fcinfo, RESULT_COLUMNS);
	command.tenant = caller_tenant(fcinfo, 2, ACCESS_WRITE);
	command.append_id = call_append_id(fcinfo, 0);
	command_parse_appends(&command, call_document(fcinfo, 1, "appends"), ARGUMENT_PLACE("appends"));
	return execute(&rows, &command);
}

/* append_if(stream, condition, append_id, events, tenant) */
Datum
eventloom_append_if(PG_FUNCTION_ARGS)
{
	AppendCondition condition;
	AppendCommand command = {.condition = &condition};
	text *stream;
	Rows rows;

	call_begin_rows(&rows, fcinfo, RESULT_COLUMNS);
	command.tenant = caller_tenant(fcinfo, 4, ACCESS_WRITE);
	stream = call_name(fcinfo, 0, "stream", MAX_STREAM_BYTES);
	query_parse_condition(&condition, call_document(fcinfo, 1, "condition"),
						  ARGUMENT_PLACE("condition"));
	command.append_id = call_append_id(fcinfo, 2);
	command_parse_events(&command, stream, EXPECT_ANY, call_document(fcinfo, 3, "events"),
						 ARGUMENT_PLACE("events"));
	return execute(&rows, &command);
}

/* Redactions must be able to go on, and retries to read their marks. */
static text *
stream_to_end(FunctionCallInfo fcinfo, int position)
{
	text *stream = call_name(fcinfo, position, "stream", MAX_STREAM_BYTES);

	if (name_is(stream, REDACTIONS_STREAM))
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE("stream"),
					 "names the record of redactions, which cannot be closed or erased");
	return stream;
}

/* close_stream(stream, expected, tenant) */
Datum
eventloom_close_stream(PG_FUNCTION_ARGS)
{
	AppendCommand command = {0};
	text *stream;
	Rows rows;

	call_begin_rows(&rows, fcinfo, RESULT_COLUMNS);
	command.tenant = caller_tenant(fcinfo, 2, ACCESS_WRITE);
	stream = stream_to_end(fcinfo, 0);
	command_single_event(&command, stream, expected_argument(fcinfo, 1),
						 cstring_to_text(EVENT_TYPE_CLOSED), NULL);
	return execute(&rows, &command);
}

/* For an administrator's call whose first argument is the tenant. */
static Datum
append_mark(FunctionCallInfo fcinfo, text *stream, ExpectedVersion expected, const char *type,
			Jsonb *data)
{
	AppendCommand command = {.erasing = true};
	Rights previous;
	Datum result;
	Rows rows;

	call_begin_rows(&rows, fcinfo, RESULT_COLUMNS);
	scope_require_access(ACCESS_ADMINISTER);
	command.tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	command_single_event(&command, stream, expected, cstring_to_text(type), data);
	previous = actor_begin();
	result = execute(&rows, &command);
	actor_end(previous);
	return result;
}

/* _append_erased(tenant, stream), the last step of erase_stream */
Datum
eventloom_append_erased(PG_FUNCTION_ARGS)
{
	return append_mark(fcinfo, stream_to_end(fcinfo, 1), EXPECT_STREAM_EXISTS, EVENT_TYPE_ERASED,
					   NULL);
}

/* _append_redacted(tenant, data) */
Datum
eventloom_append_redacted(PG_FUNCTION_ARGS)
{
	return append_mark(fcinfo, cstring_to_text(REDACTIONS_STREAM), EXPECT_ANY, EVENT_TYPE_REDACTED,
					   call_document(fcinfo, 1, "data"));
}
