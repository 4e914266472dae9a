/*
 * snapshots.c
 *		The saved states of streams. load_stream is among the reads.
 */
#include "postgres.h"

#include "access/table.h"
#include "miscadmin.h"

#include "base/name.h"
#include "log/snapshots.h"
#include "store/cursor.h"
#include "store/privileged.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_save_snapshot);

Datum
snapshots_find(const text *tenant, const text *stream, int32 schema_version, Snapshot visibility,
			   int64 *stream_version)
{
	Relation table = catalog_open_table(TABLE_SNAPSHOTS, AccessShareLock);
	Datum state = (Datum) 0;
	Cursor cursor;
	bool null;

	cursor_open(&cursor, table, INDEX_SNAPSHOTS, visibility);
	cursor_where_name(&cursor, SNAPSHOTS_TENANT, BTEqualStrategyNumber, tenant);
	cursor_where_name(&cursor, SNAPSHOTS_STREAM, BTEqualStrategyNumber, stream);
	while (state == (Datum) 0 && cursor_next(&cursor, BackwardScanDirection))
		if (DatumGetInt32(cursor_value(&cursor, SNAPSHOTS_SCHEMA_VERSION, &null)) ==
				schema_version &&
			!slot_attisnull(cursor.row, cursor.layout->attributes[SNAPSHOTS_STATE]))
		{
			*stream_version = DatumGetInt64(cursor_value(&cursor, SNAPSHOTS_STREAM_VERSION, &null));
			state = PointerGetDatum(
				PG_DETOAST_DATUM_COPY(cursor_value(&cursor, SNAPSHOTS_STATE, &null)));
		}
	cursor_close(&cursor);
	table_close(table, NoLock);
	return state;
}

/* save_snapshot(stream, stream_version, state, schema_version, tenant) */
Datum
eventloom_save_snapshot(PG_FUNCTION_ARGS)
{
	static Statement save = {"SELECT eventloom._save_snapshot($1, $2, $3, $4, $5)"};
	text *tenant = caller_readable_tenant(fcinfo, 4, ACCESS_WRITE);
	text *stream = call_name(fcinfo, 0, "stream", MAX_STREAM_BYTES);
	int64 version = call_number(fcinfo, 1, "stream_version");
	Jsonb *state = call_document(fcinfo, 2, "state");

	PreventCommandIfReadOnly("save_snapshot()");
	return privileged_value(&save,
							ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(stream),
									  INT8_ARGUMENT(version), pointer_argument(JSONBOID, state),
									  {INT4OID, call_required(fcinfo, 3, "schema_version")}))
		.value;
}
