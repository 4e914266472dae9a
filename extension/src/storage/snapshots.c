/*
 * snapshots.c
 *		Reads the saved states of streams.
 */
#include "postgres.h"

#include "access/table.h"

#include "storage/cursor.h"
#include "storage/snapshots.h"

#define SCHEMA_VERSION_COLUMN 3
#define STREAM_VERSION_COLUMN 4
#define STATE_COLUMN 5

Datum
snapshots_find(const text *tenant, const text *stream, int32 schema_version, Snapshot visibility,
			   int64 *stream_version)
{
	Relation table = catalog_open_table(TABLE_SNAPSHOTS, AccessShareLock);
	Datum state = (Datum) 0;
	Cursor cursor;
	bool null;

	cursor_open(&cursor, table, INDEX_SNAPSHOTS, visibility);
	cursor_where_name(&cursor, 1, BTEqualStrategyNumber, tenant);
	cursor_where_name(&cursor, 2, BTEqualStrategyNumber, stream);
	while (state == (Datum) 0 && cursor_next(&cursor, BackwardScanDirection))
		if (DatumGetInt32(slot_getattr(cursor.row, SCHEMA_VERSION_COLUMN, &null)) ==
				schema_version &&
			!slot_attisnull(cursor.row, STATE_COLUMN))
		{
			*stream_version = DatumGetInt64(slot_getattr(cursor.row, STREAM_VERSION_COLUMN, &null));
			state = PointerGetDatum(
				PG_DETOAST_DATUM_COPY(slot_getattr(cursor.row, STATE_COLUMN, &null)));
		}
	cursor_close(&cursor);
	table_close(table, NoLock);
	return state;
}
