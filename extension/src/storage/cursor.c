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
#include "utils/snapmgr.h"

#include "compat.h"
#include "storage/cursor.h"
#include "storage/peek.h"

#define CACHE_LINE_BYTES 64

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

void
cursor_where_name(Cursor *cursor, int column, StrategyNumber test, const text *value)
{
	Assert(cursor->key_count < MAX_CURSOR_KEYS);
	ScanKeyInit(&cursor->keys[cursor->key_count++], (AttrNumber) column, test, text_tests[test],
				PointerGetDatum(value));
}

void
cursor_where_number(Cursor *cursor, int column, StrategyNumber test, int64 value)
{
	Assert(cursor->key_count < MAX_CURSOR_KEYS);
	ScanKeyInit(&cursor->keys[cursor->key_count++], (AttrNumber) column, test, int8_tests[test],
				Int64GetDatum(value));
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
	PeekResult result = PEEK_UNSURE;

	CHECK_FOR_INTERRUPTS();

	/* A serializable read needs the predicate locks that only a scan takes. */
	if (!IsolationIsSerializable() || !IsMVCCSnapshot(cursor->snapshot))
		result = peek_last(cursor->table, cursor->index, cursor->keys, cursor->key_count,
						   cursor->snapshot, cursor->row);
	return result == PEEK_UNSURE ? cursor_next(cursor, BackwardScanDirection)
								 : result == PEEK_FOUND;
}

/* A page fills downwards. A prefetch of any address is harmless. */
void
cursor_prefetch_neighbour(const Cursor *cursor)
{
	HeapTuple row = ExecFetchSlotHeapTuple(cursor->row, false, NULL);

	for (uint32 back = CACHE_LINE_BYTES; back < row->t_len + CACHE_LINE_BYTES;
		 back += CACHE_LINE_BYTES)
		__builtin_prefetch((const char *) row->t_data - back);
}

TransactionId
cursor_row_writer(const Cursor *cursor)
{
	return HeapTupleHeaderGetRawXmin(ExecFetchSlotHeapTuple(cursor->row, false, NULL)->t_data);
}
