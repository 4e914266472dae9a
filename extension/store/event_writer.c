/*
 * event_writer.c
 *		Stores events and their tags.
 *
 * While a table is as the extension made it, rows go straight to the heap and
 * to its known indexes, with no executor state to set up. Once a user has
 * added an index, a constraint or a trigger, they go through inserter.c.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "base/name.h"
#include "store/catalog.h"
#include "store/event_writer.h"
#include "store/inserter.h"
#include "store/row.h"

/* Rows a multi-insert: enough to fill several pages with one WAL record each. */
#define ROWS_AT_ONCE 256

static const bool no_nulls[MAX_TABLE_COLUMNS] = {false};

struct EventWriter
{
	Relation events;
	bool customized;
	Relation by_offset;
	Relation by_stream;
	Relation by_append_id;
	TupleTableSlot *rows[ROWS_AT_ONCE]; /* made as needed */
	int row_count;
	MemoryContext memory;
	MemoryContext scratch;
};

static TupleTableSlot *
writer_row(EventWriter *writer, int i)
{
	if (i == writer->row_count)
	{
		MemoryContext caller = MemoryContextSwitchTo(writer->memory);

		writer->rows[writer->row_count++] =
			MakeSingleTupleTableSlot(RelationGetDescr(writer->events), &TTSOpsHeapTuple);
		MemoryContextSwitchTo(caller);
	}
	return writer->rows[i];
}

EventWriter *
event_writer_open(void)
{
	EventWriter *writer = palloc(sizeof(EventWriter));

	writer->events = catalog_open_table(TABLE_EVENTS, RowExclusiveLock);
	writer->customized = catalog_is_customized(TABLE_EVENTS, writer->events);
	writer->by_offset = catalog_open_index(INDEX_EVENTS_BY_OFFSET, RowExclusiveLock);
	writer->by_stream = catalog_open_index(INDEX_EVENTS_BY_STREAM, RowExclusiveLock);
	writer->by_append_id = catalog_open_index(INDEX_EVENTS_BY_APPEND_ID, RowExclusiveLock);
	writer->row_count = 0;
	writer->memory = CurrentMemoryContext;
	writer->scratch =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom rows", ALLOCSET_DEFAULT_SIZES);
	(void) writer_row(writer, 0);
	return writer;
}

void
event_writer_close(EventWriter *writer)
{
	for (int i = 0; i < writer->row_count; i++)
		ExecDropSingleTupleTableSlot(writer->rows[i]);
	index_close(writer->by_append_id, NoLock);
	index_close(writer->by_stream, NoLock);
	index_close(writer->by_offset, NoLock);
	table_close(writer->events, NoLock);
	MemoryContextDelete(writer->scratch);
	pfree(writer);
}

bool
event_writer_has_triggers(const EventWriter *writer)
{
	return writer->events->trigdesc != NULL;
}

static bool
any_has_tags(const Event *events, int count)
{
	for (int i = 0; i < count; i++)
		if (toast_raw_datum_size(events[i].tags) > sizeof(ArrayType))
			return true;
	return false;
}

bool
event_writer_has_tag_triggers(const Event *events, int count)
{
	Relation table;
	bool has_triggers;

	if (!any_has_tags(events, count))
		return false;
	table = catalog_open_table(TABLE_EVENT_TAGS, RowExclusiveLock);
	has_triggers = table->trigdesc != NULL;
	table_close(table, NoLock);
	return has_triggers;
}

/* Adds the row to one of our indexes. They are B-trees, which need no IndexInfo. */
static void
insert_key(Relation table, Relation index, TupleTableSlot *row, Datum a, Datum b, Datum c)
{
	Datum key[] = {a, b, c};
	bool nulls[] = {false, false, false};

	index_insert(index, key, nulls, &row->tts_tid, table, UNIQUE_CHECK_YES, false, NULL);
}

static void
store_directly(EventWriter *writer, const Event *events, int count)
{
	Relation table = writer->events;
	CommandId command = GetCurrentCommandId(true);
	const TableLayout *layout = catalog_layout(table);
	Datum values[EVENTS_COLUMNS];
	bool nulls[EVENTS_COLUMNS];

	for (int i = 0; i < count; i++)
	{
		TupleTableSlot *row = writer_row(writer, i);

		event_to_row(&events[i], values, nulls);
		row_to_slot(layout, row, values, nulls);
		ExecStoreHeapTuple(
			heap_form_tuple(RelationGetDescr(table), row->tts_values, row->tts_isnull), row, false);
	}
	if (count == 1)
		table_tuple_insert(table, writer->rows[0], command, 0, NULL);
	else
		table_multi_insert(table, writer->rows, count, command, 0, NULL);

	for (int i = 0; i < count; i++)
	{
		const Event *event = &events[i];
		Datum tenant = PointerGetDatum(event->tenant);
		TupleTableSlot *row = writer->rows[i];

		insert_key(table, writer->by_offset, row, tenant, Int64GetDatum(event->tenant_offset), 0);
		insert_key(table, writer->by_stream, row, tenant, PointerGetDatum(event->stream),
				   Int64GetDatum(event->stream_version));
		if (event->append_id != NULL && event->append_position == 1)
			insert_key(table, writer->by_append_id, row, tenant, PointerGetDatum(event->append_id),
					   0);
		ExecClearTuple(row);
	}
}

static bool
same_value(Datum a, Datum b)
{
	return name_equals(DatumGetTextPP(a), DatumGetTextPP(b));
}

/* Everything that order, retries and the tag index depend on. */
static bool
same_identity(const Event *a, const Event *b)
{
	return name_equals(a->tenant, b->tenant) && name_equals(a->stream, b->stream) &&
		   a->stream_version == b->stream_version && a->tenant_offset == b->tenant_offset &&
		   memcmp(&a->event_id, &b->event_id, sizeof(pg_uuid_t)) == 0 &&
		   name_equals(a->type, b->type) && same_value(a->tags, b->tags) &&
		   a->recorded_at == b->recorded_at && a->append_position == b->append_position &&
		   (a->append_id != NULL && b->append_id != NULL ? name_equals(a->append_id, b->append_id)
														 : a->append_id == b->append_id) &&
		   (a->data == (Datum) 0) == (b->data == (Datum) 0);
}

static void
store_customized(EventWriter *writer, Inserter *inserter, Event *event)
{
	Datum values[EVENTS_COLUMNS];
	bool nulls[EVENTS_COLUMNS];
	TupleTableSlot *row;
	Event stored;
	MemoryContext caller;

	event_to_row(event, values, nulls);
	row = inserter_insert(inserter, values, nulls);
	if (!event_writer_has_triggers(writer))
		return;

	if (row != NULL)
	{
		row_from_slot(catalog_layout(writer->events), row, values, nulls);
		event_from_row(&stored, values, nulls);
	}
	if (row == NULL || !same_identity(event, &stored))
		ereport(ERROR,
				(errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
				 errmsg("a trigger on eventloom.events %s event %d of the append",
						row == NULL ? "suppressed" : "altered", event->append_position),
				 errhint("A BEFORE trigger may replace data and metadata, or raise an error.")));

	caller = MemoryContextSwitchTo(writer->memory);
	if (event->data != (Datum) 0 && !same_value(event->data, stored.data))
		event->data = PointerGetDatum(PG_DETOAST_DATUM_COPY(stored.data));
	if (!same_value(event->metadata, stored.metadata))
		event->metadata = PointerGetDatum(PG_DETOAST_DATUM_COPY(stored.metadata));
	MemoryContextSwitchTo(caller);
}

/* Conditions rely on the tag index, so a trigger must leave its rows as they are. */
static void
store_customized_tag(Relation table, Inserter *inserter, const Datum *values)
{
	TupleTableSlot *row = inserter_insert(inserter, values, no_nulls);
	Datum stored[TAGS_COLUMNS];
	bool nulls[TAGS_COLUMNS];

	if (row != NULL)
		row_from_slot(catalog_layout(table), row, stored, nulls);
	if (row == NULL || memcmp(nulls, no_nulls, sizeof(nulls)) != 0 ||
		!same_value(values[TAGS_TENANT], stored[TAGS_TENANT]) ||
		!same_value(values[TAGS_TAG], stored[TAGS_TAG]) ||
		DatumGetInt64(values[TAGS_TENANT_OFFSET]) != DatumGetInt64(stored[TAGS_TENANT_OFFSET]))
		ereport(ERROR, (errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
						errmsg("a trigger on eventloom.event_tags %s a tag",
							   row == NULL ? "suppressed" : "altered"),
						errhint("A BEFORE trigger must return NEW unchanged, or raise an error.")));
}

static void
store_tags(EventWriter *writer, const Event *events, int count)
{
	Relation table = catalog_open_table(TABLE_EVENT_TAGS, RowExclusiveLock);
	Inserter *inserter =
		catalog_is_customized(TABLE_EVENT_TAGS, table) ? inserter_begin(table) : NULL;
	Relation index = catalog_open_index(INDEX_EVENT_TAGS, RowExclusiveLock);
	TupleTableSlot *row = MakeSingleTupleTableSlot(RelationGetDescr(table), &TTSOpsVirtual);

	for (int i = 0; i < count; i++)
	{
		MemoryContext caller = MemoryContextSwitchTo(writer->scratch);
		text **tags;
		int tag_count = event_labels(events[i].tags, &tags);

		CHECK_FOR_INTERRUPTS();
		for (int t = 0; t < tag_count; t++)
		{
			Datum values[MAX_TABLE_COLUMNS] = {
				[TAGS_TENANT] = PointerGetDatum(events[i].tenant),
				[TAGS_TAG] = PointerGetDatum(tags[t]),
				[TAGS_TENANT_OFFSET] = Int64GetDatum(events[i].tenant_offset),
			};

			if (inserter != NULL)
			{
				store_customized_tag(table, inserter, values);
				continue;
			}
			row_to_slot(catalog_layout(table), row, values, no_nulls);
			table_tuple_insert(table, row, GetCurrentCommandId(true), 0, NULL);
			insert_key(table, index, row, values[0], values[1], values[2]);
		}
		MemoryContextSwitchTo(caller);
		MemoryContextReset(writer->scratch);
	}
	if (inserter != NULL)
		inserter_end(inserter);
	ExecDropSingleTupleTableSlot(row);
	index_close(index, NoLock);
	table_close(table, NoLock);
}

void
event_writer_store(EventWriter *writer, Event *events, int count)
{
	Inserter *inserter = writer->customized ? inserter_begin(writer->events) : NULL;

	for (int done = 0; done < count; done += ROWS_AT_ONCE)
	{
		int size = Min(ROWS_AT_ONCE, count - done);
		MemoryContext caller = MemoryContextSwitchTo(writer->scratch);

		CHECK_FOR_INTERRUPTS();
		if (inserter == NULL)
			store_directly(writer, events + done, size);
		else
			for (int i = 0; i < size; i++)
				store_customized(writer, inserter, &events[done + i]);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(writer->scratch);
	}

	/* AFTER triggers on either table find the whole batch stored, and so may append. */
	if (any_has_tags(events, count))
		store_tags(writer, events, count);
	if (inserter != NULL)
		inserter_end(inserter);
}
