/*
 * cursor.c
 *		A scan of one of our tables through one of its indexes.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "store/cursor.h"
#include "store/last_entry.h"
#include "store/row.h"

/* Operator functions by B-tree strategy. */
static const RegProcedure text_tests[] = {
	[BTLessStrategyNumber] = F_TEXT_LT,	   [BTLessEqualStrategyNumber] = F_TEXT_LE,
	[BTEqualStrategyNumber] = F_TEXTEQ,	   [BTGreaterEqualStrategyNumber] = F_TEXT_GE,
	[BTGreaterStrategyNumber] = F_TEXT_GT,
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

void
cursor_restart(Cursor *cursor)
{
	cursor->key_count = 0;
	cursor->positioned = false;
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
}

void
cursor_where_number(Cursor *cursor, int column, StrategyNumber test, int64 value)
{
	add_key(cursor, column, test, int8_tests[test], Int64GetDatum(value));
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
cursor_last(Cursor *cursor)
{
	LastEntry result = LAST_ENTRY_UNSURE;

	CHECK_FOR_INTERRUPTS();

	/* A serializable read needs the predicate locks that only a scan takes. */
	if (!IsolationIsSerializable() || !IsMVCCSnapshot(cursor->snapshot))
		result = last_entry_find(cursor->table, cursor->index, cursor->keys, cursor->key_count,
								 cursor->snapshot, cursor->row);
	return result == LAST_ENTRY_UNSURE ? cursor_next(cursor, BackwardScanDirection)
									   : result == LAST_ENTRY_FOUND;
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
