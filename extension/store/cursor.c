/*
 * cursor.c
 *		A scan of one of our tables through one of its indexes.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/itup.h"
#include "access/relscan.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "store/cursor.h"
#include "store/row.h"

/* Operator functions by B-tree strategy. */
static const RegProcedure text_tests[] = {
	[BTLessStrategyNumber] = F_TEXT_LT,	   [BTLessEqualStrategyNumber] = F_TEXT_LE,
	[BTEqualStrategyNumber] = F_TEXTEQ,	   [BTGreaterEqualStrategyNumber] = F_TEXT_GE,
	[BTGreaterStrategyNumber] = F_TEXT_GT,
};
static const RegProcedure bytea_tests[] = {
	[BTLessStrategyNumber] = F_BYTEALT,
	[BTGreaterEqualStrategyNumber] = F_BYTEAGE,
	[BTGreaterStrategyNumber] = F_BYTEAGT,
};
static const RegProcedure int8_tests[] = {
	[BTLessStrategyNumber] = F_INT8LT,	  [BTLessEqualStrategyNumber] = F_INT8LE,
	[BTEqualStrategyNumber] = F_INT8EQ,	  [BTGreaterEqualStrategyNumber] = F_INT8GE,
	[BTGreaterStrategyNumber] = F_INT8GT,
};

void
cursor_open(Cursor *cursor, Relation table, StoreIndex index, Snapshot snapshot)
{
	cursor->table = table;
	cursor->layout = catalog_layout(table);
	cursor->which = index;
	cursor->index = catalog_open_index(index, AccessShareLock);
	cursor->snapshot = snapshot;
	cursor->scan = NULL;
	cursor->row = table_slot_create(table, NULL);
	cursor_restart(cursor);
}

void
cursor_close(Cursor *cursor)
{
	if (cursor->scan != NULL)
		index_endscan(cursor->scan);
	ExecDropSingleTupleTableSlot(cursor->row);
	index_close(cursor->index, NoLock);
}

static void
keep_names(Cursor *cursor, int count)
{
	cursor->key_count = cursor->name_count = count;
	cursor->positioned = cursor->visits_dead = cursor->reads_numbers = false;
}

void
cursor_restart(Cursor *cursor)
{
	keep_names(cursor, 0);
}

static void
add_key(Cursor *cursor, int column, StrategyNumber test, RegProcedure function, Datum value)
{
	const int2vector *indexed = &cursor->index->rd_index->indkey;
	int key = 0;

	while (key < indexed->dim1 && indexed->values[key] != cursor->layout->attributes[column])
		key++;
	Assert(key < indexed->dim1 && cursor->key_count < MAX_CURSOR_KEYS);
	ScanKeyInit(&cursor->keys[cursor->key_count++], (AttrNumber) (key + 1), test, function, value);
}

void
cursor_where_name(Cursor *cursor, int column, StrategyNumber test, const text *value)
{
	add_key(cursor, column, test, text_tests[test], PointerGetDatum(value));
	cursor->name_count++;
}

void
cursor_where_number(Cursor *cursor, int column, StrategyNumber test, int64 value)
{
	add_key(cursor, column, test, int8_tests[test], Int64GetDatum(value));
}

void
cursor_where_bytes(Cursor *cursor, int column, StrategyNumber test, const bytea *value)
{
	add_key(cursor, column, test, bytea_tests[test], PointerGetDatum(value));
}

void
cursor_between(Cursor *cursor, int column, int64 from, int64 to)
{
	keep_names(cursor, cursor->name_count);
	cursor_where_number(cursor, column, BTGreaterEqualStrategyNumber, from);
	cursor_where_number(cursor, column, BTLessEqualStrategyNumber, to);
}

static void
position(Cursor *cursor)
{
	if (cursor->scan != NULL && cursor->scan->numberOfKeys != cursor->key_count)
	{
		index_endscan(cursor->scan);
		cursor->scan = NULL;
	}
	if (cursor->scan == NULL)
		cursor->scan = compat_index_beginscan(cursor->table, cursor->index, cursor->snapshot,
											  cursor->key_count);

	/* A standby must never trust the marks of dead entries, which are the primary's. */
	cursor->scan->ignore_killed_tuples =
		!cursor->visits_dead && !cursor->scan->xactStartedInRecovery;
	cursor->scan->xs_want_itup = cursor->reads_numbers;
	index_rescan(cursor->scan, cursor->keys, cursor->key_count, NULL, 0);
	cursor->positioned = true;
}

bool
cursor_next(Cursor *cursor, ScanDirection direction)
{
	CHECK_FOR_INTERRUPTS();
	if (!cursor->positioned)
		position(cursor);
	return index_getnext_slot(cursor->scan, direction, cursor->row);
}

bool
cursor_next_entry(Cursor *cursor, ScanDirection direction)
{
	CHECK_FOR_INTERRUPTS();
	if (!cursor->positioned)
		position(cursor);
	return index_getnext_tid(cursor->scan, direction) != NULL;
}

bool
cursor_fetch(Cursor *cursor)
{
	return index_fetch_heap(cursor->scan, cursor->row);
}

int64
cursor_entry_number(const Cursor *cursor)
{
	TupleDesc columns = cursor->scan->xs_itupdesc;
	bool null;

	return DatumGetInt64(index_getattr(cursor->scan->xs_itup, columns->natts, columns, &null));
}

bool
cursor_is_serializable(const Cursor *cursor)
{
	return IsolationIsSerializable() && IsMVCCSnapshot(cursor->snapshot);
}

OneEntry
cursor_last_entry(Cursor *cursor)
{
	CHECK_FOR_INTERRUPTS();

	/* A serializable read needs the predicate locks that only a scan takes. */
	if (cursor_is_serializable(cursor))
		return ENTRY_UNSURE;
	return one_entry_last(cursor->table, cursor->index, cursor->keys, cursor->name_count,
						  cursor->snapshot, cursor->row);
}

bool
cursor_last(Cursor *cursor)
{
	OneEntry result = cursor_last_entry(cursor);

	return result == ENTRY_UNSURE ? cursor_next(cursor, BackwardScanDirection)
								  : result == ENTRY_FOUND;
}

bool
cursor_first(Cursor *cursor)
{
	OneEntry result = ENTRY_UNSURE;

	CHECK_FOR_INTERRUPTS();
	if (!cursor_is_serializable(cursor))
		result = one_entry_first(cursor->table, cursor->index, cursor->keys, cursor->key_count,
								 cursor->snapshot, cursor->row);
	return result == ENTRY_UNSURE ? cursor_next(cursor, ForwardScanDirection)
								  : result == ENTRY_FOUND;
}

Datum
cursor_required(const Cursor *cursor, int column)
{
	bool null;
	Datum value = cursor_value(cursor, column, &null);

	if (unlikely(null))
		ereport(ERROR, (errcode(ERRCODE_NOT_NULL_VIOLATION),
						errmsg("column %d of a row of eventloom.%s is NULL", column + 1,
							   RelationGetRelationName(cursor->table))));
	return value;
}

void
cursor_values(const Cursor *cursor, Datum *values, bool *nulls)
{
	row_from_slot(cursor->layout, cursor->row, values, nulls);
}

TransactionId
cursor_row_writer(const Cursor *cursor)
{
	return HeapTupleHeaderGetRawXmin(ExecFetchSlotHeapTuple(cursor->row, false, NULL)->t_data);
}
