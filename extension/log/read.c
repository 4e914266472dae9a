/*
 * read.c
 *		SQL: the reads: of a stream, of the log, of one append, and of their ends.
 *
 * All read with the statement's snapshot, as a SELECT would, and pass the read
 * barrier before they return anything.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "base/call.h"
#include "base/name.h"
#include "base/signatures.h"
#include "commit/barrier.h"
#include "definitions/definitions.h"
#include "log/command.h"
#include "log/position.h"
#include "log/snapshots.h"
#include "store/envelope.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_read_stream);
PG_FUNCTION_INFO_V1(eventloom_load_stream);
PG_FUNCTION_INFO_V1(eventloom_read_log);
PG_FUNCTION_INFO_V1(eventloom_read_query);
PG_FUNCTION_INFO_V1(eventloom_read_append);
PG_FUNCTION_INFO_V1(eventloom_stream_version);
PG_FUNCTION_INFO_V1(eventloom_first_version);
PG_FUNCTION_INFO_V1(eventloom_head_offset);
PG_FUNCTION_INFO_V1(eventloom_offset_at);
PG_FUNCTION_INFO_V1(eventloom_list_streams);

#define UNBOUNDED PG_INT64_MAX
#define PAGE_OF_RESULTS_BYTES ((Size) 1024 * 1024)

typedef struct Read
{
	const text *tenant;
	EventReader *reader;
	Barrier barrier;
} Read;

static Read
begin_read(FunctionCallInfo fcinfo, int tenant_position)
{
	text *tenant = caller_readable_tenant(fcinfo, tenant_position, ACCESS_READ);

	return (Read){.tenant = tenant, .reader = event_reader_open(tenant, GetActiveSnapshot())};
}

/* Every event that contributes to a result goes through here. */
static const Event *
hand_out(Read *read, const Event *event)
{
	barrier_include(&read->barrier, event->tenant_offset, event->writer);
	return event;
}

static void
end_read(Read *read)
{
	event_reader_close(read->reader);
	barrier_wait(read->barrier.writer);
}

/* Returns the rest of the scan that the reader has begun. */
static Datum
return_scan(Rows *rows, Read *read, int64 wanted)
{
	const Event *event;

	while (wanted-- > 0 && (event = event_reader_next(read->reader)) != NULL)
		envelope_add_row(rows, hand_out(read, event));
	end_read(read);
	return call_end_rows(rows);
}

/* read_stream(stream, from_version, to_version, max_count, backward, tenant) */
Datum
eventloom_read_stream(PG_FUNCTION_ARGS)
{
	text *stream;
	int64 from_version;
	int64 to_version;
	int64 wanted;
	Rows rows;
	Read read;

	call_begin_rows(&rows, fcinfo, ENVELOPE_COLUMNS);
	read = begin_read(fcinfo, 5);
	stream = call_name(fcinfo, 0, "stream", MAX_STREAM_BYTES);
	from_version = call_number_or(fcinfo, 1, "from_version", 0);
	to_version = call_number_or(fcinfo, 2, "to_version", UNBOUNDED);
	wanted = call_number_or(fcinfo, 3, "max_count", UNBOUNDED);

	event_reader_scan_stream(read.reader, stream, from_version, to_version,
							 DatumGetBool(call_required(fcinfo, 4, "backward")));
	return return_scan(&rows, &read, wanted);
}

/* Returns something else in the place of an event. */
static void
stand_in(Rows *rows, Read *read, const Event *event, const char *type, Datum data)
{
	Event row = *hand_out(read, event);

	row.type = cstring_to_text(type);
	row.data = data;
	row.metadata = event_empty_object();
	row.tags = command_tag_array(NULL, 0);
	row.append_id = NULL;
	envelope_add_row(rows, &row);
}

/*
 * load_stream(stream, schema_version, tenant). A snapshot is usable if the event that it is as
 * of exists, or is the last that has been removed. It is returned in the place of that event.
 */
Datum
eventloom_load_stream(PG_FUNCTION_ARGS)
{
	const Event *event;
	int64 version = 1;
	text *stream;
	Datum state;
	Rows rows;
	Read read;

	call_begin_rows(&rows, fcinfo, ENVELOPE_COLUMNS);
	read = begin_read(fcinfo, 2);
	stream = call_name(fcinfo, 0, "stream", MAX_STREAM_BYTES);
	state = snapshots_find(read.tenant, stream,
						   DatumGetInt32(call_required(fcinfo, 1, "schema_version")),
						   GetActiveSnapshot(), &version);
	event_reader_scan_stream(read.reader, stream, version, UNBOUNDED, false);
	event = event_reader_next(read.reader);
	if (event != NULL && event->stream_version == version && state == (Datum) 0)
		envelope_add_row(&rows, hand_out(&read, event));
	else if (event != NULL && event->stream_version == version && event->data != (Datum) 0)
		stand_in(&rows, &read, event, EVENT_TYPE_SNAPSHOT, state);
	else
	{
		event = event_reader_last_removed(read.reader, stream);
		if (event != NULL && state != (Datum) 0 && event->stream_version == version)
			stand_in(&rows, &read, event, EVENT_TYPE_SNAPSHOT, state);
		else if (event != NULL)
			stand_in(&rows, &read, event, EVENT_TYPE_TRUNCATED, event_empty_object());
		event_reader_scan_stream(read.reader, stream, 0, UNBOUNDED, false);
	}
	return return_scan(&rows, &read, UNBOUNDED);
}

/*
 * A page of results is about a megabyte of small blocks. When they are freed,
 * glibc returns that memory to the kernel, and the next page faults it in again.
 * But glibc keeps up to twice the largest block that it has ever seen freed, so
 * freeing one large block stops this. docs/performance.md has the gain.
 */
static void
keep_memory_for_pages(void)
{
#ifndef EVENTLOOM_TEST_WITHOUT_KEPT_MEMORY
	static bool done;

	if (!done)
		pfree(palloc(PAGE_OF_RESULTS_BYTES));
	done = true;
#endif
}

static Datum
return_matches(Rows *rows, Read *read, QueryScan *scan, int64 wanted, const text *stream_prefix)
{
	const Event *event;

	while (wanted > 0 && (event = query_scan_next(scan)) != NULL)
		if (stream_prefix == NULL || name_starts_with(event->stream, stream_prefix))
		{
			envelope_add_row(rows, hand_out(read, event));
			wanted--;
		}
	end_read(read);
	return call_end_rows(rows);
}

/* The signatures of 0.1.0 lack the argument. */
static bool
is_backward(FunctionCallInfo fcinfo, int position)
{
	return PG_NARGS() > position && DatumGetBool(call_required(fcinfo, position, "backward"));
}

static void
check_after_event_id(Read *read, int64 after_offset, FunctionCallInfo fcinfo, int position)
{
	if (call_has(fcinfo, position))
		position_require_event(read->reader, read->tenant, after_offset,
							   PG_GETARG_UUID_P(position));
}

/*
 * read_log(after_offset, max_count, up_to, types, tags, stream_prefix, tenant,
 *          backward, after_event_id)
 */
Datum
eventloom_read_log(PG_FUNCTION_ARGS)
{
	QueryItem filter = {0};
	EventQuery query = {&filter, 1};
	int64 after_offset;
	int64 wanted;
	int64 up_to;
	text *prefix;
	bool backward;
	Rows rows;
	Read read;

	call_begin_rows(&rows, fcinfo, ENVELOPE_COLUMNS);
	signatures_check_first(fcinfo);
	read = begin_read(fcinfo, 6);
	after_offset = call_number(fcinfo, 0, "after_offset");
	wanted = call_number_or(fcinfo, 1, "max_count", UNBOUNDED);
	up_to = call_number_or(fcinfo, 2, "up_to", UNBOUNDED);
	if (!PG_ARGISNULL(3))
		filter.type_count = input_label_array(PG_GETARG_DATUM(3), MAX_QUERY_TYPES, &filter.types,
											  ARGUMENT_PLACE("types"));
	if (!PG_ARGISNULL(4))
		filter.tag_count =
			input_label_array(PG_GETARG_DATUM(4), MAX_TAGS, &filter.tags, ARGUMENT_PLACE("tags"));
	prefix = call_stream_fragment(fcinfo, 5, "stream_prefix");
	filter.type_count = definitions_add_names(&filter.types, filter.type_count);
	backward = is_backward(fcinfo, 7);
	check_after_event_id(&read, after_offset, fcinfo, 8);

	keep_memory_for_pages();
	if (filter.type_count + filter.tag_count + VARSIZE_ANY_EXHDR(prefix) == 0 &&
		after_offset < up_to && !backward)
	{
		event_reader_scan_log(read.reader, after_offset + 1, up_to);
		return return_scan(&rows, &read, wanted);
	}
	return return_matches(&rows, &read,
						  query_scan_begin(read.reader, &query, after_offset, up_to, backward),
						  wanted, prefix);
}

/* read_query(query, after_offset, max_count, tenant, backward, after_event_id, up_to) */
Datum
eventloom_read_query(PG_FUNCTION_ARGS)
{
	EventQuery query;
	JsonbValue root;
	QueryScan *scan;
	int64 after_offset;
	Rows rows;
	Read read;

	call_begin_rows(&rows, fcinfo, ENVELOPE_COLUMNS);
	signatures_check_first(fcinfo);
	read = begin_read(fcinfo, 3);
	root = input_root(call_document(fcinfo, 0, "query"));
	query_parse(&query, &root, ARGUMENT_PLACE("query"));
	after_offset = call_number(fcinfo, 1, "after_offset");
	check_after_event_id(&read, after_offset, fcinfo, 5);
	scan = query_scan_begin(read.reader, &query, after_offset,
							call_number_or(fcinfo, 6, "up_to", UNBOUNDED), is_backward(fcinfo, 4));
	return return_matches(&rows, &read, scan, call_number_or(fcinfo, 2, "max_count", UNBOUNDED),
						  NULL);
}

/* read_append(append_id, tenant). The events of one append have consecutive offsets. */
Datum
eventloom_read_append(PG_FUNCTION_ARGS)
{
	const Event *event;
	Rows rows;
	Read read;

	call_begin_rows(&rows, fcinfo, ENVELOPE_COLUMNS);
	read = begin_read(fcinfo, 1);
	(void) call_required(fcinfo, 0, "append_id");
	event = event_reader_first_of_append(read.reader, call_append_id(fcinfo, 0));
	if (event != NULL)
	{
		int64 first = event->tenant_offset;

		/* A scan would withhold the transaction's own events if its snapshot misses earlier ones.
		 */
		if (TransactionIdIsCurrentTransactionId(event->writer))
		{
			event_reader_close(read.reader);
			read.reader = event_reader_open(read.tenant, SnapshotSelf);
		}
		event_reader_scan_log(read.reader, first, UNBOUNDED);
		while ((event = event_reader_next(read.reader)) != NULL &&
			   event->append_position == event->tenant_offset - first + 1)
			envelope_add_row(&rows, hand_out(&read, event));
	}
	end_read(&read);
	return call_end_rows(&rows);
}

/* stream_version(stream, tenant) */
Datum
eventloom_stream_version(PG_FUNCTION_ARGS)
{
	Read read = begin_read(fcinfo, 1);
	const Event *last =
		event_reader_last_of_stream(read.reader, call_name(fcinfo, 0, "stream", MAX_STREAM_BYTES));
	int64 version = last != NULL ? hand_out(&read, last)->stream_version : 0;

	end_read(&read);
	PG_RETURN_INT64(version);
}

/* first_version(stream, tenant) */
Datum
eventloom_first_version(PG_FUNCTION_ARGS)
{
	Read read = begin_read(fcinfo, 1);
	const Event *removed =
		event_reader_last_removed(read.reader, call_name(fcinfo, 0, "stream", MAX_STREAM_BYTES));
	int64 version = removed != NULL ? hand_out(&read, removed)->stream_version + 1 : 1;

	end_read(&read);
	PG_RETURN_INT64(version);
}

/* head_offset(tenant) */
Datum
eventloom_head_offset(PG_FUNCTION_ARGS)
{
	Read read = begin_read(fcinfo, 0);
	const Event *head = event_reader_head(read.reader);
	int64 offset = head != NULL ? hand_out(&read, head)->tenant_offset : 0;

	end_read(&read);
	PG_RETURN_INT64(offset);
}

/* offset_at(moment, tenant) */
Datum
eventloom_offset_at(PG_FUNCTION_ARGS)
{
	Read read = begin_read(fcinfo, 1);
	int64 offset =
		position_at(read.reader, DatumGetInt64(call_required(fcinfo, 0, "moment")), &read.barrier);

	end_read(&read);
	PG_RETURN_INT64(offset);
}

/* list_streams(prefix, after, max_count, tenant): two index descents a stream */
Datum
eventloom_list_streams(PG_FUNCTION_ARGS)
{
	text *next;
	text *prefix;
	text *stream;
	bool inclusive;
	int64 wanted;
	Rows rows;
	Read read;

	call_begin_rows(&rows, fcinfo, 2);
	read = begin_read(fcinfo, 3);
	prefix = call_stream_fragment(fcinfo, 0, "prefix");
	stream = call_stream_fragment(fcinfo, 1, "after");
	wanted = call_number_or(fcinfo, 2, "max_count", UNBOUNDED);

	inclusive = name_compare(prefix, stream) > 0;
	stream = name_copy(inclusive ? prefix : stream);
	while (wanted > 0 &&
		   (next = event_reader_stream_after(read.reader, stream, inclusive)) != NULL &&
		   name_starts_with(next, prefix))
	{
		const Event *last;
		Datum values[2];
		bool nulls[2] = {false, false};

		pfree(stream);
		stream = next;
		inclusive = false;

		/* None, if the stream began with events that the snapshot cannot see. */
		last = event_reader_last_of_stream(read.reader, stream);
		if (last == NULL)
			continue;
		wanted--;
		values[0] = PointerGetDatum(stream);
		values[1] = Int64GetDatum(hand_out(&read, last)->stream_version);
		call_add_row(&rows, values, nulls);
	}
	end_read(&read);
	return call_end_rows(&rows);
}
