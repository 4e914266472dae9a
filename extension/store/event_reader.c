/*
 * event_reader.c
 *		Look-ups and scans in one tenant's events.
 *
 * There is no counter to read: a tenant's head and a stream's version are the
 * last entries of two indexes.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "fmgr.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "store/cursor.h"
#include "store/event_reader.h"

PG_FUNCTION_INFO_V1(eventloom_head);

struct EventReader
{
	const text *tenant;
	Snapshot snapshot;
	Relation events;
	Relation tags; /* opened at first use, as are the cursors */
	Cursor *cursors[INDEX_COUNT];
	Cursor *scan;
	ScanDirection direction;
	Event event;
	MemoryContext memory;
	MemoryContext event_memory; /* for names that were toasted */
};

EventReader *
event_reader_open(const text *tenant, Snapshot snapshot)
{
	EventReader *reader = palloc0(sizeof(EventReader));

	reader->tenant = tenant;
	reader->snapshot = snapshot;
	reader->events = catalog_open_table(TABLE_EVENTS, AccessShareLock);
	reader->memory = CurrentMemoryContext;
	reader->event_memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom event", ALLOCSET_SMALL_SIZES);
	return reader;
}

void
event_reader_close(EventReader *reader)
{
	for (int i = 0; i < INDEX_COUNT; i++)
		if (reader->cursors[i] != NULL)
		{
			cursor_close(reader->cursors[i]);
			pfree(reader->cursors[i]);
		}
	if (reader->tags != NULL)
		table_close(reader->tags, NoLock);
	table_close(reader->events, NoLock);
	MemoryContextDelete(reader->event_memory);
	pfree(reader);
}

/* Starts a search in the tenant's part of an index. Every search begins here. */
static Cursor *
search(EventReader *reader, StoreIndex index)
{
	Cursor *cursor = reader->cursors[index];

	if (cursor == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(reader->memory);

		if (index == INDEX_EVENT_TAGS)
			reader->tags = catalog_open_table(TABLE_EVENT_TAGS, AccessShareLock);
		cursor = palloc(sizeof(Cursor));
		cursor_open(cursor, index == INDEX_EVENT_TAGS ? reader->tags : reader->events, index,
					reader->snapshot);
		reader->cursors[index] = cursor;
		MemoryContextSwitchTo(caller);
	}
	cursor_restart(cursor);
	cursor_where_name(cursor, index == INDEX_EVENT_TAGS ? TAGS_TENANT : EVENTS_TENANT,
					  BTEqualStrategyNumber, reader->tenant);
	return cursor;
}

/* Every event that is read comes through here. */
static const Event *
current_event(EventReader *reader, Cursor *cursor, bool found)
{
	Datum values[EVENTS_COLUMNS];
	bool nulls[EVENTS_COLUMNS];
	MemoryContext caller;

	if (!found)
		return NULL;
	cursor_values(cursor, values, nulls);

	MemoryContextReset(reader->event_memory);
	caller = MemoryContextSwitchTo(reader->event_memory);
	event_from_row(&reader->event, values, nulls);
	MemoryContextSwitchTo(caller);
	reader->event.writer = cursor_row_writer(cursor);
	return &reader->event;
}

const Event *
event_reader_head(EventReader *reader)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_OFFSET);

	return current_event(reader, cursor, cursor_last(cursor));
}

int64
event_reader_head_offset(const text *tenant, Snapshot snapshot, TransactionId *writer)
{
	EventReader *reader = event_reader_open(tenant, snapshot);
	const Event *head = event_reader_head(reader);
	int64 offset = head != NULL ? head->tenant_offset : 0;

	if (writer != NULL)
		*writer = head != NULL ? head->writer : InvalidTransactionId;
	event_reader_close(reader);
	return offset;
}

const Event *
event_reader_last_of_stream(EventReader *reader, const text *stream)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_STREAM);

	cursor_where_name(cursor, EVENTS_STREAM, BTEqualStrategyNumber, stream);
	return current_event(reader, cursor, cursor_last(cursor));
}

const Event *
event_reader_at(EventReader *reader, int64 tenant_offset)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_OFFSET);

	cursor_where_number(cursor, EVENTS_TENANT_OFFSET, BTEqualStrategyNumber, tenant_offset);
	return current_event(reader, cursor, cursor_next(cursor, ForwardScanDirection));
}

const Event *
event_reader_first_of_append(EventReader *reader, const text *append_id)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_APPEND_ID);

	cursor_where_name(cursor, EVENTS_APPEND_ID, BTEqualStrategyNumber, append_id);
	return current_event(reader, cursor, cursor_last(cursor));
}

const Event *
event_reader_stream_after(EventReader *reader, const text *name, bool inclusive)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_STREAM);

	cursor_where_name(cursor, EVENTS_STREAM,
					  inclusive ? BTGreaterEqualStrategyNumber : BTGreaterStrategyNumber, name);
	return current_event(reader, cursor, cursor_next(cursor, ForwardScanDirection));
}

void
event_reader_scan_log(EventReader *reader, int64 from_offset, int64 to_offset)
{
	reader->scan = search(reader, INDEX_EVENTS_BY_OFFSET);
	reader->direction = ForwardScanDirection;
	cursor_where_number(reader->scan, EVENTS_TENANT_OFFSET, BTGreaterEqualStrategyNumber,
						from_offset);
	cursor_where_number(reader->scan, EVENTS_TENANT_OFFSET, BTLessEqualStrategyNumber, to_offset);
}

void
event_reader_scan_stream(EventReader *reader, const text *stream, int64 from_version,
						 int64 to_version, bool backward)
{
	reader->scan = search(reader, INDEX_EVENTS_BY_STREAM);
	reader->direction = backward ? BackwardScanDirection : ForwardScanDirection;
	cursor_where_name(reader->scan, EVENTS_STREAM, BTEqualStrategyNumber, stream);
	cursor_where_number(reader->scan, EVENTS_STREAM_VERSION, BTGreaterEqualStrategyNumber,
						from_version);
	cursor_where_number(reader->scan, EVENTS_STREAM_VERSION, BTLessEqualStrategyNumber, to_version);
}

const Event *
event_reader_next(EventReader *reader)
{
	return current_event(reader, reader->scan, cursor_next(reader->scan, reader->direction));
}

int
event_reader_tagged(EventReader *reader, const text *tag, int64 from_offset, int64 *offsets,
					int capacity)
{
	Cursor *cursor = search(reader, INDEX_EVENT_TAGS);
	int count = 0;
	bool null;

	cursor_where_name(cursor, TAGS_TAG, BTEqualStrategyNumber, tag);
	cursor_where_number(cursor, TAGS_TENANT_OFFSET, BTGreaterEqualStrategyNumber, from_offset);
	while (count < capacity && cursor_next(cursor, ForwardScanDirection))
		offsets[count++] = DatumGetInt64(cursor_value(cursor, TAGS_TENANT_OFFSET, &null));
	return count;
}

/* _head(tenant): with no check of role or scope */
Datum
eventloom_head(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(event_reader_head_offset(PG_GETARG_TEXT_PP(0), GetActiveSnapshot(), NULL));
}
