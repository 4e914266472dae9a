/*
 * projections.c
 *		The registered projections that have a handler, as last committed.
 */
#include "postgres.h"

#include "access/table.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "projections/projections.h"
#include "store/cursor.h"
#include "store/event.h"

/* Few enough that one transaction cannot exhaust the lock table. */
#define CHECKPOINT_LOCKS 1024

/* Beside those of the pg_advisory functions and of tenancy/write_intent.c. */
#define CHECKPOINT_LOCK_SPACE 0x4c43

static const char *const mode_names[] = {
	[PROJECTION_ASYNC] = "async",
	[PROJECTION_INLINE] = "inline",
};

static Projection *
copy_row(const Datum *values, const bool *nulls)
{
	Projection *projection = palloc0(sizeof(Projection));

	if (nulls[PROJECTIONS_HANDLER] || nulls[PROJECTIONS_OWNER] || nulls[PROJECTIONS_SEARCH_PATH])
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("a row of eventloom.projections is incomplete")));
	projection->name = DatumGetTextPCopy(values[PROJECTIONS_NAME]);
	projection->version = DatumGetInt32(values[PROJECTIONS_VERSION]);
	projection->handler = DatumGetTextPCopy(values[PROJECTIONS_HANDLER]);
	if (!nulls[PROJECTIONS_TYPES])
		projection->type_count = event_labels(
			PointerGetDatum(PG_DETOAST_DATUM_COPY(values[PROJECTIONS_TYPES])), &projection->types);
	projection->owner = DatumGetObjectId(values[PROJECTIONS_OWNER]);
	projection->search_path = TextDatumGetCString(values[PROJECTIONS_SEARCH_PATH]);
	return projection;
}

List *
projections_list(ProjectionMode mode)
{
	Relation table = catalog_open_table(TABLE_PROJECTIONS, AccessShareLock);
	List *projections = NIL;
	Cursor cursor;

	/* SnapshotSelf could miss a row, or see it twice, if its update committed during the scan. */
	cursor_open(&cursor, table, INDEX_PROJECTIONS, RegisterSnapshot(GetLatestSnapshot()));
	while (cursor_next(&cursor, ForwardScanDirection))
	{
		Datum values[PROJECTIONS_COLUMNS];
		bool nulls[PROJECTIONS_COLUMNS];

		cursor_values(&cursor, values, nulls);
		if (name_is(DatumGetTextPP(values[PROJECTIONS_MODE]), mode_names[mode]))
			projections = lappend(projections, copy_row(values, nulls));
	}
	cursor_close(&cursor);
	UnregisterSnapshot(cursor.snapshot);
	table_close(table, NoLock);
	return projections;
}

Projection *
projections_find(ProjectionMode mode, const text *name, int32 version)
{
	ListCell *cell;

	foreach(cell, projections_list(mode))
	{
		Projection *projection = lfirst(cell);

		if (projection->version == version && name_equals(projection->name, name))
			return projection;
	}
	return NULL;
}

bool
projections_exist(ProjectionMode mode)
{
	static uint64 generation;
	static bool exist[PROJECTION_MODE_COUNT];

	while (generation != catalog_generation())
	{
		uint64 seen = catalog_generation();

		for (ProjectionMode each = 0; each < PROJECTION_MODE_COUNT; each++)
			exist[each] = projections_list(each) != NIL;
		generation = seen;
	}
	return exist[mode];
}

bool
projections_announce_checkpoint(const text *tenant, const text *name, int32 version)
{
	uint32 hash = hash_combine(name_hash(tenant), name_hash(name)) + (uint32) version;
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, 0, hash % CHECKPOINT_LOCKS, CHECKPOINT_LOCK_SPACE);
	return LockAcquire(&tag, ExclusiveLock, false, true) != LOCKACQUIRE_NOT_AVAIL;
}
