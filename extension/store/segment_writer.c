/*
 * segment_writer.c
 *		SQL: the one way in which the archive's segments and keys change.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "funcapi.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"

#include "base/call.h"
#include "base/name.h"
#include "store/past.h"
#include "store/privileged.h"
#include "store/segment.h"

PG_FUNCTION_INFO_V1(eventloom_replace_segment);
PG_FUNCTION_INFO_V1(eventloom_archived_offset);
PG_FUNCTION_INFO_V1(eventloom_raw_size);

typedef struct Changes
{
	KeyChange *items;
	int count;
	int capacity;
} Changes;

static void
add_change(Changes *changes, KeyKind kind, const text *name, int64 position, const Event *event,
		   int step)
{
	if (changes->count == changes->capacity)
		changes->items = repalloc(changes->items, (changes->capacity *= 2) * sizeof(KeyChange));
	changes->items[changes->count++] =
		(KeyChange){{keys_hash(kind, name), position, event->tenant_offset}, step};
}

static void
add_keys(Changes *changes, const Event *event, int step)
{
	text **tags = NULL;

	add_change(changes, KEY_OF_STREAM, event->stream, event->stream_version, event, step);
	if (event->append_id != NULL && event->append_position == 1)
		add_change(changes, KEY_OF_APPEND, event->append_id, event->tenant_offset, event, step);
	for (int i = 0, count = event_labels(event->tags, &tags); i < count; i++)
		add_change(changes, KEY_OF_TAG, tags[i], event->tenant_offset, event, step);
}

static int
compare_offsets(const void *a, const void *b)
{
	int64 first = ((const Event *) a)->tenant_offset;
	int64 second = ((const Event *) b)->tenant_offset;

	return (first > second) - (first < second);
}

static int
take_events(ArrayType *array, Event **events)
{
	TupleDesc columns = lookup_rowtype_tupdesc_copy(ARR_ELEMTYPE(array), -1);
	Datum *rows;
	int count;

	if (columns->natts != EVENTS_COLUMNS)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("type eventloom._stored_event has been altered")));
	deconstruct_array(array, ARR_ELEMTYPE(array), -1, false, TYPALIGN_DOUBLE, &rows, NULL, &count);
	*events = palloc0(count * sizeof(Event));
	for (int i = 0; i < count; i++)
	{
		HeapTupleHeader header = DatumGetHeapTupleHeader(rows[i]);
		HeapTupleData row = {HeapTupleHeaderGetDatumLength(header), .t_data = header};
		Datum values[EVENTS_COLUMNS];
		bool nulls[EVENTS_COLUMNS];

		heap_deform_tuple(&row, columns, values, nulls);
		event_from_row(&(*events)[i], values, nulls);
	}
	qsort(*events, count, sizeof(Event), compare_offsets);
	return count;
}

/* The events are about to lose their only other copy, so the keys are made from what is read back.
 */
static void
add_segment_keys(Changes *changes, const SegmentRow *row)
{
	Segment *segment = segment_decode(row);
	Event event;

	for (int i = 0; i < segment_count(segment); i++)
	{
		segment_event(segment, i, &event);
		add_keys(changes, &event, 1);
	}
}

/* _replace_segment(tenant, last_offset, events). The tenant has a row in log_starts. */
Datum
eventloom_replace_segment(PG_FUNCTION_ARGS)
{
	static Statement write = {
		"SELECT eventloom._write_segment($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"};
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom segment", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	int64 replaced = call_number_or(fcinfo, 1, "last_offset", 0);
	Relation starts = past_open_starts();
	Past *past = past_open(starts, tenant, SnapshotSelf);
	Changes changes = {palloc(1024 * sizeof(KeyChange)), 0, 1024};
	SegmentRow row = {0};
	Event *events = NULL;
	int count = call_has(fcinfo, 2) ? take_events(PG_GETARG_ARRAYTYPE_P(2), &events) : 0;
	Datum bounds;
	Datum entries;

	if (past == NULL)
		elog(ERROR, "the tenant has no row in eventloom.log_starts");
	if (replaced > 0)
	{
		Segment *old = past_segment(past, replaced);
		Event event;

		for (int i = 0; i < segment_count(old); i++)
		{
			segment_event(old, i, &event);
			add_keys(&changes, &event, -1);
		}
	}
	if (count > 0)
	{
		row = segment_encode(tenant, events, count);
		add_segment_keys(&changes, &row);
	}
	keys_change(past_keys(past), tenant, changes.items, changes.count, &bounds, &entries);
	past_close(past);
	table_close(starts, NoLock);

	privileged_value(&write,
					 ARGUMENTS(TEXT_ARGUMENT(tenant), INT8_ARGUMENT(replaced),
							   INT8_ARGUMENT(row.last_offset), INT8_ARGUMENT(row.first_offset),
							   INT4_ARGUMENT(row.events), INT4_ARGUMENT(row.bytes),
							   INT4_ARGUMENT(row.format), INT8_ARGUMENT(row.checksum),
							   pointer_argument(BYTEAOID, row.body), {BYTEAARRAYOID, bounds},
							   {BYTEAARRAYOID, entries}));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	PG_RETURN_VOID();
}

/* _archived_offset(tenant, stream, stream_version) */
Datum
eventloom_archived_offset(PG_FUNCTION_ARGS)
{
	text *tenant = PG_GETARG_TEXT_PP(0);
	Relation starts = past_open_starts();
	Past *past = past_open(starts, tenant, GetActiveSnapshot());
	const KeyEntry *entry = NULL;
	KeyWalk walk;

	if (past != NULL)
	{
		keys_begin(&walk, past_keys(past), tenant, keys_hash(KEY_OF_STREAM, PG_GETARG_TEXT_PP(1)),
				   PG_GETARG_INT64(2), false);
		entry = keys_next(&walk);
		past_close(past);
	}
	table_close(starts, NoLock);
	if (entry == NULL)
		PG_RETURN_NULL();
	PG_RETURN_INT64(entry->offset);
}

/* _raw_size(value): without fetching it */
Datum
eventloom_raw_size(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64((int64) toast_raw_datum_size(PG_GETARG_DATUM(0)));
}
