/*
 * event_reader.c
 *		Look-ups and scans in one tenant's events.
 *
 * There is no counter to read: a tenant's head and a stream's version are the
 * last entries of two indexes (series.c).
 *
 * An append sees the latest commits, whatever its snapshot. So a snapshot may show
 * a transaction's own events but not those just before them. Such events are
 * withheld: a read of the log or of a stream ends before what it cannot see.
 *
 * The archive has the start of the log, and so of each stream. The tenant's past is opened
 * only when the table fails to give the number that is wanted.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "fmgr.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "store/event_reader.h"
#include "store/past_scan.h"
#include "store/series.h"

PG_FUNCTION_INFO_V1(eventloom_head);
PG_FUNCTION_INFO_V1(eventloom_stream_end);

/* Entries without a visible row that a scan meets before it asks where the series ends. */
#define MAX_MISSES 8

/*
 * After a few look-ups this close to each other, walking along the index reads fewer
 * pages than descending it for each, and never more than a scan of the log.
 */
#define NEAR_OFFSETS 160
#define NEAR_LOOK_UPS 3

/* Whether the snapshot misses events before this transaction's own, in one series. */
typedef struct Gap
{
	bool known;
	int64 last_hidden; /* or SERIES_UNBOUNDED */
} Gap;

typedef struct Scan
{
	Cursor *cursor;
	int column;
	ScanDirection direction;
	int64 from; /* the numbers that are left */
	int64 to;
	int64 previous; /* the last number returned */
	int misses;
	Gap gap;
	bool knows_past;   /* or needs none */
	bool is_exhausted; /* in the table */
	bool in_archive;
	PastScan archived;
} Scan;

/* The look-ups by offset. */
typedef struct Walk
{
	int64 offset; /* the last one asked for */
	int near_count;
	bool walking;
	int64 entry; /* the offset of the entry that the cursor is at */
	Gap gap;
} Walk;

struct EventReader
{
	const text *tenant;
	Snapshot snapshot;
	Relation events;
	Relation tags; /* opened at first use, as are the next four */
	Relation starts;
	bool knows_past;
	Past *past; /* NULL if the tenant has none */
	KeyWalk *stream_keys;
	Cursor *cursors[INDEX_COUNT];
	Scan scan;
	Walk walk;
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
	if (reader->past != NULL)
		past_close(reader->past);
	if (reader->stream_keys != NULL)
		pfree(reader->stream_keys);
	if (reader->starts != NULL)
		table_close(reader->starts, NoLock);
	if (reader->tags != NULL)
		table_close(reader->tags, NoLock);
	table_close(reader->events, NoLock);
	MemoryContextDelete(reader->event_memory);
	pfree(reader);
}

static Past *
past_of(EventReader *reader)
{
	if (!reader->knows_past)
	{
		MemoryContext caller = MemoryContextSwitchTo(reader->memory);

		if (reader->starts == NULL)
			reader->starts = past_open_starts();
		reader->past = past_open(reader->starts, reader->tenant, reader->snapshot);
		reader->knows_past = true;
		MemoryContextSwitchTo(caller);
	}
	return reader->past;
}

static int64
archived_through(EventReader *reader)
{
	return past_of(reader) != NULL ? past_start(reader->past)->archived_through : 0;
}

int64
event_reader_removed_through(EventReader *reader)
{
	return past_of(reader) != NULL ? past_start(reader->past)->last_removed : 0;
}

const Event *
event_reader_last_removed(EventReader *reader, const text *stream)
{
	return past_of(reader) != NULL ? past_last_removed(reader->past, stream) : NULL;
}

static const Event *
last_of_past(EventReader *reader, const text *stream)
{
	const Event *last = past_of(reader) != NULL ? past_last_archived(reader->past, stream) : NULL;

	return last != NULL ? last : event_reader_last_removed(reader, stream);
}

/* NULL for a search in the log. */
static const text *
stream_of(const Cursor *cursor)
{
	return cursor->which == INDEX_EVENTS_BY_STREAM
			   ? (const text *) DatumGetPointer(cursor->keys[1].sk_argument)
			   : NULL;
}

static int64
floor_of(void *owner, const Cursor *cursor)
{
	EventReader *reader = owner;
	const Event *last;

	if (stream_of(cursor) == NULL)
		return Max(archived_through(reader), event_reader_removed_through(reader));
	last = last_of_past(reader, stream_of(cursor));
	return last != NULL ? last->stream_version : 0;
}

static Cursor *
open_cursor(EventReader *reader, StoreIndex index)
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
		cursor->floor = floor_of;
		cursor->owner = reader;
		reader->cursors[index] = cursor;
		MemoryContextSwitchTo(caller);
	}
	return cursor;
}

/* Starts a search in the tenant's part of an index. Every search begins here. */
static Cursor *
search(EventReader *reader, StoreIndex index)
{
	Cursor *cursor = open_cursor(reader, index);

	if (index == INDEX_EVENTS_BY_OFFSET)
		reader->walk.walking = false;
	cursor_restart(cursor);
	cursor_where_name(cursor, index == INDEX_EVENT_TAGS ? TAGS_TENANT : EVENTS_TENANT,
					  BTEqualStrategyNumber, reader->tenant);
	return cursor;
}

void
event_reader_open_indexes(EventReader *reader)
{
	(void) open_cursor(reader, INDEX_EVENTS_BY_OFFSET);
	(void) open_cursor(reader, INDEX_EVENTS_BY_STREAM);
	(void) open_cursor(reader, INDEX_EVENTS_BY_APPEND_ID);
	reader->starts = past_open_starts();
}

/* Every event that is read from the table comes through here. */
static const Event *
current_event(EventReader *reader, Cursor *cursor, bool found)
{
	Datum values[EVENTS_COLUMNS];
	bool nulls[EVENTS_COLUMNS];
	MemoryContext caller;

	if (!found)
		return NULL;

	/* With as many attributes as columns, none has been dropped. */
	if (cursor->row->tts_tupleDescriptor->natts == EVENTS_COLUMNS &&
		event_from_plain_tuple(&reader->event,
							   ExecFetchSlotHeapTuple(cursor->row, false, NULL)->t_data))
		return &reader->event;
	cursor_values(cursor, values, nulls);

	MemoryContextReset(reader->event_memory);
	caller = MemoryContextSwitchTo(reader->event_memory);
	event_from_row(&reader->event, values, nulls);
	MemoryContextSwitchTo(caller);
	reader->event.writer = cursor_row_writer(cursor);
	return &reader->event;
}

static int64
event_number(const Event *event, int column)
{
	return column == EVENTS_TENANT_OFFSET ? event->tenant_offset : event->stream_version;
}

/* What the snapshot misses may have been archived or removed since. */
static int64
latest_floor(const EventReader *reader, const Cursor *cursor)
{
	EventReader *latest;
	int64 floor;

	if (!IsMVCCSnapshot(reader->snapshot))
		return 0;
	latest = event_reader_open(reader->tenant, SnapshotSelf);
	floor = floor_of(latest, cursor);
	event_reader_close(latest);
	return floor;
}

static bool
follows_gap(Gap *gap, const Cursor *cursor, int column, const Event *event)
{
	if (!gap->known && TransactionIdIsCurrentTransactionId(event->writer))
		*gap = (Gap){true, series_hidden(cursor, column, event_number(event, column),
										 latest_floor(cursor->owner, cursor))};
	return gap->known && event_number(event, column) > gap->last_hidden;
}

static const Event *
last_of_series(EventReader *reader, Cursor *cursor, int column)
{
	const Event *last = current_event(reader, cursor, series_last(cursor, column));
	Gap gap = {0};

	if (last == NULL || !follows_gap(&gap, cursor, column, last))
		return last;
	cursor_between(cursor, column, 0, gap.last_hidden);
	return current_event(reader, cursor, cursor_next(cursor, BackwardScanDirection));
}

const Event *
event_reader_head(EventReader *reader)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_OFFSET);
	const Event *last = last_of_series(reader, cursor, EVENTS_TENANT_OFFSET);
	int64 floor = floor_of(reader, cursor);

	if (floor <= (last != NULL ? last->tenant_offset : 0))
		return last;
	reader->event = (Event){.tenant_offset = floor, .writer = past_start(reader->past)->writer};
	return &reader->event;
}

int64
event_reader_log_bound(EventReader *reader)
{
	int64 bound = series_bound(search(reader, INDEX_EVENTS_BY_OFFSET), EVENTS_TENANT_OFFSET);

	return reader->walk.gap.known ? Min(bound, reader->walk.gap.last_hidden) : bound;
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
	const Event *last;

	cursor_where_name(cursor, EVENTS_STREAM, BTEqualStrategyNumber, stream);
	last = last_of_series(reader, cursor, EVENTS_STREAM_VERSION);
	return last != NULL ? last : last_of_past(reader, stream);
}

bool
event_reader_is_erased(const text *tenant, const text *stream)
{
	EventReader *reader = event_reader_open(tenant, SnapshotSelf);
	const Event *last = event_reader_last_of_stream(reader, stream);
	bool erased = last != NULL && name_is(last->type, EVENT_TYPE_ERASED);

	event_reader_close(reader);
	return erased;
}

static bool
walk_to(Walk *walk, Cursor *cursor, int64 offset)
{
	while (walk->entry < offset || (walk->entry == offset && !cursor_fetch(cursor)))
	{
		if (!cursor_next_entry(cursor, ForwardScanDirection))
		{
			walk->walking = false;
			return false;
		}
		walk->entry = cursor_entry_number(cursor);
	}
	return walk->entry == offset;
}

static const Event *
in_table_at(EventReader *reader, int64 tenant_offset)
{
	Walk *walk = &reader->walk;
	Cursor *cursor = reader->cursors[INDEX_EVENTS_BY_OFFSET];
	bool is_near = tenant_offset > walk->offset && tenant_offset - walk->offset <= NEAR_OFFSETS;
	const Event *event;

	walk->near_count = is_near ? Min(walk->near_count + 1, NEAR_LOOK_UPS) : 0;
	walk->offset = tenant_offset;
	if (!is_near || !walk->walking)
	{
		cursor = search(reader, INDEX_EVENTS_BY_OFFSET);
		walk->walking = walk->near_count == NEAR_LOOK_UPS;
		walk->entry = 0;
		cursor_where_number(cursor, EVENTS_TENANT_OFFSET,
							walk->walking ? BTGreaterEqualStrategyNumber : BTEqualStrategyNumber,
							tenant_offset);
		cursor->visits_dead = cursor->reads_numbers = walk->walking;
	}
	event = current_event(reader, cursor,
						  walk->walking ? walk_to(walk, cursor, tenant_offset)
										: cursor_next(cursor, ForwardScanDirection));
	return event == NULL || follows_gap(&walk->gap, cursor, EVENTS_TENANT_OFFSET, event) ? NULL
																						 : event;
}

const Event *
event_reader_at(EventReader *reader, int64 tenant_offset)
{
	const Event *event = NULL;

	if (reader->past == NULL || tenant_offset > archived_through(reader))
		event = in_table_at(reader, tenant_offset);
	if (event != NULL || tenant_offset < 1 || tenant_offset > archived_through(reader))
		return event;
	event = past_seek(reader->past, tenant_offset, false);
	return event != NULL && event->tenant_offset == tenant_offset ? event : NULL;
}

const Event *
event_reader_first_of_append(EventReader *reader, const text *append_id)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_APPEND_ID);

	cursor_where_name(cursor, EVENTS_APPEND_ID, BTEqualStrategyNumber, append_id);
	if (cursor_last(cursor))
		return current_event(reader, cursor, true);
	return past_of(reader) != NULL ? past_first_of_append(reader->past, reader->tenant, append_id)
								   : NULL;
}

text *
event_reader_stream_after(EventReader *reader, const text *name, bool inclusive)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_STREAM);
	text *other = past_of(reader) != NULL ? past_stream_after(reader->past, name, inclusive) : NULL;
	const Event *first;

	/* Beyond the other name there may be no end of entries that archiving has left dead. */
	cursor_where_name(cursor, EVENTS_STREAM,
					  inclusive ? BTGreaterEqualStrategyNumber : BTGreaterStrategyNumber, name);
	if (other != NULL)
		cursor_where_name(cursor, EVENTS_STREAM, BTLessStrategyNumber, other);
	first = current_event(reader, cursor, cursor_next(cursor, ForwardScanDirection));
	if (first == NULL)
		return other;
	if (other != NULL)
		pfree(other);
	return name_copy(first->stream);
}

static void
begin_scan(Scan *scan, Cursor *cursor, int column, int64 from, int64 to, ScanDirection direction)
{
	*scan = (Scan){cursor, column, direction, Max(from, 1), to};
	cursor_between(cursor, column, from, to);
	cursor->visits_dead = true;
}

/* Goes on with what is left of the range, up to `bound`. */
static void
shorten_scan(Scan *scan, int64 bound)
{
	if (scan->previous != 0 && scan->direction == ForwardScanDirection)
		scan->from = scan->previous + 1;
	else if (scan->previous != 0)
		scan->to = scan->previous - 1;
	scan->to = Min(scan->to, bound);
	cursor_between(scan->cursor, scan->column, scan->from, scan->to);
}

void
event_reader_scan_log(EventReader *reader, int64 from_offset, int64 to_offset)
{
	begin_scan(&reader->scan, search(reader, INDEX_EVENTS_BY_OFFSET), EVENTS_TENANT_OFFSET,
			   from_offset, to_offset, ForwardScanDirection);
}

void
event_reader_scan_log_backward(EventReader *reader, int64 from_offset, int64 to_offset)
{
	begin_scan(&reader->scan, search(reader, INDEX_EVENTS_BY_OFFSET), EVENTS_TENANT_OFFSET,
			   from_offset, to_offset, BackwardScanDirection);
}

void
event_reader_scan_stream(EventReader *reader, const text *stream, int64 from_version,
						 int64 to_version, bool backward)
{
	Cursor *cursor = search(reader, INDEX_EVENTS_BY_STREAM);

	cursor_where_name(cursor, EVENTS_STREAM, BTEqualStrategyNumber, stream);
	begin_scan(&reader->scan, cursor, EVENTS_STREAM_VERSION, from_version, to_version,
			   backward ? BackwardScanDirection : ForwardScanDirection);
}

/* Divides what is left of the scan between the table and the archive. */
static void
divide_scan(EventReader *reader, Scan *scan)
{
	const text *stream = stream_of(scan->cursor);
	bool backward = scan->direction == BackwardScanDirection;
	const Event *last;
	int64 archived;
	int64 floor;

	scan->knows_past = true;
	last =
		stream != NULL && past_of(reader) != NULL ? past_last_archived(reader->past, stream) : NULL;
	archived = stream == NULL ? archived_through(reader) : last != NULL ? last->stream_version : 0;
	floor = stream == NULL || last != NULL ? archived : floor_of(reader, scan->cursor);
	if (archived >= scan->from)
	{
		if (stream != NULL && reader->stream_keys == NULL)
			reader->stream_keys = MemoryContextAlloc(reader->memory, sizeof(KeyWalk));
		scan->archived =
			(PastScan){reader->past,	   stream, scan->from, Min(scan->to, archived), backward,
					   reader->stream_keys};
		past_scan_begin(&scan->archived, reader->tenant);
		scan->in_archive = !backward;
	}
	scan->from = Max(scan->from, floor + 1);
	shorten_scan(scan, scan->to);
	scan->cursor->visits_dead = true;
}

/* It also gives NULL at the first sign that events before the table's may be wanted. */
static const Event *
next_in_table(EventReader *reader, Scan *scan)
{
	while (cursor_next_entry(scan->cursor, scan->direction))
	{
		const Event *event = current_event(reader, scan->cursor, cursor_fetch(scan->cursor));
		int64 number = event != NULL ? event_number(event, scan->column) : 0;

		if (unlikely(!scan->knows_past))
		{
			scan->knows_past = number == scan->from;
			if (!scan->knows_past && (event == NULL || scan->direction == ForwardScanDirection))
				return NULL;
		}
		if (unlikely(event == NULL))
		{
			if (scan->misses < MAX_MISSES && ++scan->misses == MAX_MISSES)
				shorten_scan(scan, series_bound(scan->cursor, scan->column));
			continue;
		}
		if (likely(number == scan->previous + 1) ||
			!follows_gap(&scan->gap, scan->cursor, scan->column, event))
		{
			scan->previous = number;
			return event;
		}
		shorten_scan(scan, scan->gap.last_hidden);
	}
	scan->is_exhausted = true;
	return NULL;
}

const Event *
event_reader_next(EventReader *reader)
{
	Scan *scan = &reader->scan;

	for (;;)
	{
		const Event *event = scan->in_archive	  ? past_scan_next(&scan->archived)
							 : scan->is_exhausted ? NULL
												  : next_in_table(reader, scan);

		if (likely(event != NULL))
			return event;
		if (!scan->knows_past)
			divide_scan(reader, scan);
		else if (scan->in_archive && scan->direction == ForwardScanDirection)
			scan->in_archive = false;
		else if (!scan->in_archive && scan->archived.backward)
			scan->in_archive = true;
		else
			return NULL;
	}
}

static int
tagged_in_table(EventReader *reader, const text *tag, int64 from_offset, int64 to_offset,
				bool backward, int64 *offsets, int capacity)
{
	Cursor *cursor;
	int count = 0;

	if (capacity == 0 || from_offset > to_offset)
		return 0;
	cursor = search(reader, INDEX_EVENT_TAGS);
	cursor_where_name(cursor, TAGS_TAG, BTEqualStrategyNumber, tag);
	cursor_between(cursor, TAGS_TENANT_OFFSET, from_offset, to_offset);
	cursor->visits_dead = cursor->reads_numbers = true;
	while (count < capacity &&
		   cursor_next_entry(cursor, backward ? BackwardScanDirection : ForwardScanDirection))
		offsets[count++] = cursor_entry_number(cursor);
	return count;
}

int
event_reader_tagged(EventReader *reader, const text *tag, int64 from_offset, bool backward,
					int64 *offsets, int capacity)
{
	int64 archived = archived_through(reader);
	int count = 0;

	if (backward)
		count = tagged_in_table(reader, tag, archived + 1, from_offset, true, offsets, capacity);
	if (archived > 0 && count < capacity && (backward || from_offset <= archived))
		count += past_tagged(reader->past, reader->tenant, tag, from_offset, backward,
							 offsets + count, capacity - count);
	if (!backward)
		count += tagged_in_table(reader, tag, Max(from_offset, archived + 1), PG_INT64_MAX, false,
								 offsets + count, capacity - count);
	return count;
}

/* _head(tenant): with no check of role or scope */
Datum
eventloom_head(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(event_reader_head_offset(PG_GETARG_TEXT_PP(0), GetActiveSnapshot(), NULL));
}

/* _version(tenant, stream): likewise */
Datum
eventloom_stream_end(PG_FUNCTION_ARGS)
{
	EventReader *reader = event_reader_open(PG_GETARG_TEXT_PP(0), GetActiveSnapshot());
	const Event *last = event_reader_last_of_stream(reader, PG_GETARG_TEXT_PP(1));
	int64 version = last != NULL ? last->stream_version : 0;

	event_reader_close(reader);
	PG_RETURN_INT64(version);
}
