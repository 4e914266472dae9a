/*
 * past.c
 *		What has left eventloom.events in one tenant: the archive, and the record of removals.
 *
 * One transaction takes events out of the table and puts them here, so a snapshot
 * sees each in exactly one place.
 */
#include "postgres.h"

#include "access/table.h"
#include "fmgr.h"
#include "storage/bufmgr.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "base/tenant_lock.h"
#include "store/past.h"
#include "store/segment.h"

PG_FUNCTION_INFO_V1(eventloom_lock_past);
PG_FUNCTION_INFO_V1(eventloom_has_past);

/* A session keeps its last segment, where the next page of a read begins, unless it is larger. */
#define MAX_KEPT_BYTES (8 * 1024 * 1024)

typedef struct Decoded
{
	MemoryContext memory;
	SegmentRow row;
	ItemPointerData place;
	TransactionId writer;
	Segment *segment;
} Decoded;

struct Past
{
	const text *tenant;
	Snapshot snapshot;
	bool owns_snapshot;
	LogStart start;
	MemoryContext memory;
	Cursor *cursors[INDEX_COUNT];
	Decoded *decoded; /* or NULL */
	Event event;
};

static Decoded *kept;

Relation
past_open_starts(void)
{
	return catalog_has_table(TABLE_LOG_STARTS)
			   ? catalog_open_table(TABLE_LOG_STARTS, AccessShareLock)
			   : NULL;
}

/* The size of the file is all that a store without a past pays for. No commit can overtake it. */
static bool
is_in_use(Relation starts)
{
	static uint64 used_generation;

	if (used_generation != catalog_generation() && RelationGetNumberOfBlocks(starts) == 0)
		return false;
	used_generation = catalog_generation();
	return true;
}

Past *
past_open(Relation starts, const text *tenant, Snapshot snapshot)
{
	Past *past = NULL;
	bool owns_snapshot = !IsMVCCSnapshot(snapshot);
	Cursor cursor;

	if (starts == NULL || !is_in_use(starts))
		return NULL;

	/* Of the snapshots that see the latest commits, a parallel worker may take only this kind. */
	if (owns_snapshot)
		snapshot = RegisterSnapshot(GetCatalogSnapshot(RelationGetRelid(starts)));
	cursor_open(&cursor, starts, INDEX_LOG_STARTS, snapshot);
	cursor_where_name(&cursor, STARTS_TENANT, BTEqualStrategyNumber, tenant);
	if (cursor_last(&cursor))
	{
		past = palloc(sizeof(Past));
		*past = (Past){tenant,
					   snapshot,
					   owns_snapshot,
					   {DatumGetInt64(cursor_required(&cursor, STARTS_ARCHIVED_THROUGH)),
						DatumGetInt64(cursor_required(&cursor, STARTS_LAST_REMOVED)),
						cursor_row_writer(&cursor)},
					   CurrentMemoryContext};
	}
	cursor_close(&cursor);
	if (past == NULL && owns_snapshot)
		UnregisterSnapshot(snapshot);
	return past;
}

static void
put_away(Decoded *decoded)
{
	if (decoded == NULL)
		return;
	if (decoded->row.bytes > MAX_KEPT_BYTES)
	{
		MemoryContextDelete(decoded->memory);
		return;
	}
	if (kept != NULL)
		MemoryContextDelete(kept->memory);
	MemoryContextSetParent(decoded->memory, TopMemoryContext);
	kept = decoded;
}

void
past_close(Past *past)
{
	for (int i = 0; i < INDEX_COUNT; i++)
		if (past->cursors[i] != NULL)
		{
			cursor_close(past->cursors[i]);
			table_close(past->cursors[i]->table, NoLock);
			pfree(past->cursors[i]);
		}
	put_away(past->decoded);
	if (past->owns_snapshot)
		UnregisterSnapshot(past->snapshot);
	pfree(past);
}

const LogStart *
past_start(const Past *past)
{
	return &past->start;
}

/* Starts a search in the tenant's rows. Each of these tables has the tenant first. */
static Cursor *
search(Past *past, StoreTable table, StoreIndex index)
{
	if (past->cursors[index] == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(past->memory);
		Cursor *cursor = palloc(sizeof(Cursor));

		cursor_open(cursor, catalog_open_table(table, AccessShareLock), index, past->snapshot);
		past->cursors[index] = cursor;
		MemoryContextSwitchTo(caller);
	}
	cursor_restart(past->cursors[index]);
	cursor_where_name(past->cursors[index], 0, BTEqualStrategyNumber, past->tenant);
	return past->cursors[index];
}

Cursor *
past_keys(Past *past)
{
	return search(past, TABLE_ARCHIVE_KEYS, INDEX_ARCHIVE_KEYS);
}

static bool
find_stream_end(Past *past, Cursor *cursor, const text *stream)
{
	cursor_where_name(cursor, ENDS_STREAM, BTEqualStrategyNumber, stream);
	if (!cursor_last(cursor))
		return false;
	past->event =
		(Event){(text *) past->tenant,
				(text *) stream,
				DatumGetInt64(cursor_required(cursor, ENDS_STREAM_VERSION)),
				DatumGetInt64(cursor_required(cursor, ENDS_TENANT_OFFSET)),
				.type = DatumGetTextPP(cursor_required(cursor, ENDS_TYPE)),
				.recorded_at = DatumGetTimestampTz(cursor_required(cursor, ENDS_RECORDED_AT)),
				.writer = cursor_row_writer(cursor)};
	return true;
}

const Event *
past_last_archived(Past *past, const text *stream)
{
	return past->start.archived_through > 0 &&
				   find_stream_end(
					   past, search(past, TABLE_ARCHIVED_STREAMS, INDEX_ARCHIVED_STREAMS), stream)
			   ? &past->event
			   : NULL;
}

const Event *
past_last_removed(Past *past, const text *stream)
{
	Cursor *cursor;

	if (past->start.last_removed == 0)
		return NULL;
	cursor = search(past, TABLE_REMOVED_STREAMS, INDEX_REMOVED_STREAMS);
	if (!find_stream_end(past, cursor, stream))
		return NULL;
	past->event.event_id = *DatumGetUUIDP(cursor_required(cursor, REMOVED_EVENT_ID));
	return &past->event;
}

text *
past_stream_after(Past *past, const text *name, bool inclusive)
{
	Cursor *cursors[] = {search(past, TABLE_ARCHIVED_STREAMS, INDEX_ARCHIVED_STREAMS),
						 search(past, TABLE_REMOVED_STREAMS, INDEX_REMOVED_STREAMS)};
	const text *first = NULL;

	for (int i = 0; i < (int) lengthof(cursors); i++)
	{
		cursor_where_name(cursors[i], ENDS_STREAM,
						  inclusive ? BTGreaterEqualStrategyNumber : BTGreaterStrategyNumber, name);
		if (cursor_next(cursors[i], ForwardScanDirection))
		{
			const text *found = DatumGetTextPP(cursor_required(cursors[i], ENDS_STREAM));

			if (first == NULL || name_compare(found, first) < 0)
				first = found;
		}
	}
	return first != NULL ? name_copy(first) : NULL;
}

static Decoded *
decode(Past *past, Cursor *cursor)
{
	SegmentRow row = {past->tenant,
					  DatumGetInt64(cursor_required(cursor, SEGMENTS_LAST_OFFSET)),
					  DatumGetInt64(cursor_required(cursor, SEGMENTS_FIRST_OFFSET)),
					  DatumGetInt32(cursor_required(cursor, SEGMENTS_EVENTS)),
					  DatumGetInt32(cursor_required(cursor, SEGMENTS_BYTES)),
					  DatumGetInt32(cursor_required(cursor, SEGMENTS_FORMAT)),
					  DatumGetInt64(cursor_required(cursor, SEGMENTS_CHECKSUM))};
	Decoded *decoded = kept;
	MemoryContext caller;
	bytea *body;

	if (decoded != NULL && ItemPointerEquals(&decoded->place, &cursor->row->tts_tid) &&
		decoded->writer == cursor_row_writer(cursor) && decoded->row.checksum == row.checksum)
	{
		kept = NULL;
		MemoryContextSetParent(decoded->memory, past->memory);
		return decoded;
	}

	caller = MemoryContextSwitchTo(
		AllocSetContextCreate(past->memory, "eventloom segment", ALLOCSET_DEFAULT_SIZES));
	row.body = body = DatumGetByteaPCopy(cursor_required(cursor, SEGMENTS_BODY));
	decoded = palloc(sizeof(Decoded));
	*decoded = (Decoded){CurrentMemoryContext, row, cursor->row->tts_tid, cursor_row_writer(cursor),
						 segment_decode(&row)};
	pfree(body);
	MemoryContextSwitchTo(caller);
	return decoded;
}

/* Takes up the segment that has the offset, or else the nearest one in the direction. */
static bool
load_segment(Past *past, int64 offset, bool backward)
{
	Cursor *cursor = search(past, TABLE_ARCHIVE_SEGMENTS, INDEX_ARCHIVE_SEGMENTS);
	bool found;

	cursor_where_number(cursor, SEGMENTS_LAST_OFFSET, BTGreaterEqualStrategyNumber, offset);
	found = cursor_next(cursor, ForwardScanDirection);
	if (backward &&
		(!found || DatumGetInt64(cursor_required(cursor, SEGMENTS_FIRST_OFFSET)) > offset))
	{
		cursor_between(cursor, SEGMENTS_LAST_OFFSET, 0, offset);
		found = cursor_next(cursor, BackwardScanDirection);
	}
	if (!found)
		return false;
	if (past->decoded != NULL)
		MemoryContextDelete(past->decoded->memory);
	past->decoded = NULL;
	past->decoded = decode(past, cursor);
	return true;
}

/* Offsets have no gaps but those that removals leave. */
static void
require_removed(const Past *past, int64 from, int64 to)
{
	from = Max(from, past->start.last_removed + 1);
	to = Min(to, past->start.archived_through);
	if (from <= to)
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("the archive's segment of offsets " INT64_FORMAT " to " INT64_FORMAT
							   " of tenant \"%.*s\" is missing",
							   from, to, NAME_FORMAT(past->tenant)),
						errhint("Restore eventloom.archive_segments from a backup.")));
}

const Event *
past_seek(Past *past, int64 offset, bool backward)
{
	const Decoded *decoded = past->decoded;
	int index;

	if (decoded == NULL || offset < decoded->row.first_offset || offset > decoded->row.last_offset)
	{
		decoded = load_segment(past, offset, backward) ? past->decoded : NULL;
		if (backward)
			require_removed(past, decoded != NULL ? decoded->row.last_offset + 1 : 1, offset);
		else
			require_removed(past, offset,
							decoded != NULL ? decoded->row.first_offset - 1 : PG_INT64_MAX);
		if (decoded == NULL)
			return NULL;
	}
	index = backward ? segment_find(decoded->segment, Min(offset, decoded->row.last_offset) + 1) - 1
					 : segment_find(decoded->segment, offset);
	segment_event(decoded->segment, index, &past->event);
	past->event.tenant = (text *) past->tenant;
	past->event.writer = decoded->writer;
	return &past->event;
}

const Event *
past_proposed(Past *past, int64 offset)
{
	const Event *event = past_seek(past, offset, false);

	if (event == NULL || event->tenant_offset != offset)
		ereport(ERROR,
				(errcode(ERRCODE_DATA_CORRUPTED),
				 errmsg("the archive of tenant \"%.*s\" lacks the event at offset " INT64_FORMAT,
						NAME_FORMAT(past->tenant), offset),
				 errhint("Restore eventloom.archive_segments from a backup.")));
	return event;
}

Segment *
past_segment(Past *past, int64 last_offset)
{
	(void) past_proposed(past, last_offset);
	return past->decoded->segment;
}

/* _lock_past(tenant) */
Datum
eventloom_lock_past(PG_FUNCTION_ARGS)
{
	(void) tenant_lock_acquire(PAST_LOCK_SPACE, PG_GETARG_TEXT_PP(0), ExclusiveLock, true);
	PG_RETURN_VOID();
}

/* _has_past(tenant) */
Datum
eventloom_has_past(PG_FUNCTION_ARGS)
{
	Relation starts = past_open_starts();
	Past *past = past_open(starts, PG_GETARG_TEXT_PP(0), SnapshotSelf);

	if (past != NULL)
		past_close(past);
	if (starts != NULL)
		table_close(starts, NoLock);
	PG_RETURN_BOOL(past != NULL);
}
