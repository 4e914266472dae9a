/*
 * positions.c
 *		The map from another store's positions to the offsets they were imported at.
 *
 * A row holds the positions of one batch, as an array.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_type.h"
#include "utils/array.h"
#include "utils/snapmgr.h"

#include "store/cursor.h"
#include "store/inserter.h"
#include "transfer/positions.h"

void
positions_record(const text *tenant, const int64 *positions, int count, int64 first_offset)
{
	Datum *elements = palloc(count * sizeof(Datum));
	Datum values[POSITIONS_COLUMNS] = {
		[POSITIONS_TENANT] = PointerGetDatum(tenant),
		[POSITIONS_FIRST_POSITION] = Int64GetDatum(positions[0]),
		[POSITIONS_FIRST_OFFSET] = Int64GetDatum(first_offset),
	};
	bool nulls[POSITIONS_COLUMNS] = {false};

	for (int i = 0; i < count; i++)
		elements[i] = Int64GetDatum(positions[i]);
	values[POSITIONS_POSITIONS] = PointerGetDatum(
		construct_array(elements, count, INT8OID, sizeof(int64), FLOAT8PASSBYVAL, TYPALIGN_DOUBLE));
	inserter_insert_one(TABLE_IMPORTED_POSITIONS, values, nulls);
}

static void
open_batches(Cursor *cursor, const text *tenant, Snapshot snapshot)
{
	cursor_open(cursor, catalog_open_table(TABLE_IMPORTED_POSITIONS, AccessShareLock),
				INDEX_IMPORTED_POSITIONS, snapshot);
	cursor_where_name(cursor, POSITIONS_TENANT, BTEqualStrategyNumber, tenant);
}

static void
close_batches(Cursor *cursor)
{
	cursor_close(cursor);
	table_close(cursor->table, NoLock);
}

/* A copy of the current row's array, and the number of its elements. */
static ArrayType *
batch_positions(Cursor *cursor, int *count)
{
	bool null;
	ArrayType *array = DatumGetArrayTypePCopy(cursor_value(cursor, POSITIONS_POSITIONS, &null));

	*count = ARR_HASNULL(array) ? 0 : ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array));
	return array;
}

bool
positions_find(const text *tenant, Snapshot snapshot, int64 position, ImportedPosition *found)
{
	Cursor cursor;
	int count = 0;

	open_batches(&cursor, tenant, snapshot);
	cursor_where_number(&cursor, POSITIONS_FIRST_POSITION, BTLessEqualStrategyNumber, position);
	if (cursor_next(&cursor, BackwardScanDirection))
	{
		ArrayType *array = batch_positions(&cursor, &count);
		const int64 *positions = (const int64 *) ARR_DATA_PTR(array);
		bool null;

		while (count > 0 && positions[count - 1] > position)
			count--;
		if (count > 0)
		{
			found->position = positions[count - 1];
			found->tenant_offset =
				DatumGetInt64(cursor_value(&cursor, POSITIONS_FIRST_OFFSET, &null)) + count - 1;
		}
		pfree(array);
	}
	close_batches(&cursor);
	return count > 0;
}

/* Loads the batch that would hold the position, if there is one. */
static void
enter_batch(PositionWalk *walk, int64 position)
{
	MemoryContext caller = MemoryContextSwitchTo(walk->memory);
	Cursor cursor;

	open_batches(&cursor, walk->tenant, SnapshotSelf);
	cursor_where_number(&cursor, POSITIONS_FIRST_POSITION, BTLessEqualStrategyNumber, position);
	if (cursor_next(&cursor, BackwardScanDirection))
	{
		if (walk->batch != NULL)
			pfree(walk->batch);
		walk->batch = batch_positions(&cursor, &walk->count);
		walk->next = 0;
	}
	close_batches(&cursor);
	MemoryContextSwitchTo(caller);
}

static int64
position_at(const PositionWalk *walk, int index)
{
	return ((const int64 *) ARR_DATA_PTR(walk->batch))[index];
}

bool
positions_walk_to(PositionWalk *walk, int64 position)
{
	if (walk->count == 0 || position > position_at(walk, walk->count - 1))
		enter_batch(walk, position);
	while (walk->next < walk->count && position_at(walk, walk->next) < position)
		walk->next++;
	if (walk->next == walk->count || position_at(walk, walk->next) != position)
		return false;
	walk->next++;
	return true;
}
