/*
 * projections.c
 *		The registered projections that have a handler, as last committed.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/varlena.h"

#include "base/name.h"
#include "projections/projections.h"
#include "store/cursor.h"
#include "store/event.h"

static const char *const mode_names[] = {
	[PROJECTION_ASYNC] = "async",
	[PROJECTION_INLINE] = "inline",
};

/*
 * A database's owner chooses the search_path that sessions start with, and could put a
 * schema before pg_catalog. A path that does not name pg_catalog searches it first.
 */
static char *
with_catalog_first(char *path)
{
	StringInfoData others;
	List *schemas;
	ListCell *cell;

	if (strstr(path, "pg_catalog") == NULL || !SplitIdentifierString(pstrdup(path), ',', &schemas))
		return path;
	initStringInfo(&others);
	foreach(cell, schemas)
		if (strcmp(lfirst(cell), "pg_catalog") != 0)
			appendStringInfo(&others, "%s%s", others.len > 0 ? ", " : "",
							 quote_identifier(lfirst(cell)));
	return others.data;
}

static Projection *
copy_row(const Datum *values, const bool *nulls)
{
	Projection *projection = palloc0(sizeof(Projection));

	if (nulls[PROJECTIONS_HANDLER] || nulls[PROJECTIONS_SEARCH_PATH])
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("a row of eventloom.projections is incomplete")));
	projection->name = DatumGetTextPCopy(values[PROJECTIONS_NAME]);
	projection->version = DatumGetInt32(values[PROJECTIONS_VERSION]);
	projection->handler = DatumGetTextPCopy(values[PROJECTIONS_HANDLER]);
	if (!nulls[PROJECTIONS_TYPES])
		projection->type_count = event_labels(
			PointerGetDatum(PG_DETOAST_DATUM_COPY(values[PROJECTIONS_TYPES])), &projection->types);
	if (!nulls[PROJECTIONS_OWNER])
		projection->owner = DatumGetObjectId(values[PROJECTIONS_OWNER]);
	projection->search_path =
		with_catalog_first(TextDatumGetCString(values[PROJECTIONS_SEARCH_PATH]));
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
