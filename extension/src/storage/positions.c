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

#include "storage/cursor.h"
#include "storage/inserter.h"
#include "storage/positions.h"

#define FIRST_OFFSET_COLUMN 3
#define POSITIONS_COLUMN 4

void
positions_record(const text *tenant, const int64 *positions, int count, int64 first_offset)
{
	Datum *elements = palloc(count * sizeof(Datum));
	Datum values[] = {PointerGetDatum(tenant), Int64GetDatum(positions[0]),
					  Int64GetDatum(first_offset), 0};
	bool nulls[lengthof(values)] = {false};

	for (int i = 0; i < count; i++)
		elements[i] = Int64GetDatum(positions[i]);
	values[POSITIONS_COLUMN - 1] = PointerGetDatum(
		construct_array(elements, count, INT8OID, sizeof(int64), FLOAT8PASSBYVAL, TYPALIGN_DOUBLE));
	inserter_insert_one(TABLE_IMPORTED_POSITIONS, values, nulls, lengthof(values));
}

static void
open_batches(Cursor *cursor, const text *tenant, Snapshot snapshot)
{
	cursor_open(cursor, catalog_open_table(TABLE_IMPORTED_POSITIONS, AccessShareLock),
				INDEX_IMPORTED_POSITIONS, snapshot);
	cursor_where_name(cursor, 1, BTEqualStrategyNumber, tenant);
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
	ArrayType *array = DatumGetArrayTypePCopy(slot_getattr(cursor->row, POSITIONS_COLUMN, &null));

	*count = ARR_HASNULL(array) ? 0 : ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array));
	return array;
}

bool
positions_find(const text *tenant, Snapshot snapshot, int64 position, ImportedPosition *found)
{
	Cursor cursor;
	int count = 0;

	open_batches(&cursor, tenant, snapshot);
	cursor_where_number(&cursor, 2, BTLessEqualStrategyNumber, position);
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
				DatumGetInt64(slot_getattr(cursor.row, FIRST_OFFSET_COLUMN, &null)) + count - 1;
		}
		pfree(array);
	}
	close_batches(&cursor);
	return count > 0;
}

int64
positions_count(const text *tenant)
{
	Cursor cursor;
	int64 total = 0;

	open_batches(&cursor, tenant, SnapshotSelf);
	while (cursor_next(&cursor, ForwardScanDirection))
	{
		int count;

		pfree(batch_positions(&cursor, &count));
		total += count;
	}
	close_batches(&cursor);
	return total;
}
