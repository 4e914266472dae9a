/*
 * projections.c
 *		The registered projections, as last committed.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "definitions/definitions.h"
#include "projections/consumer_roles.h"
#include "projections/projections.h"
#include "store/cursor.h"
#include "tenancy/run_as.h"

static const char *const mode_names[] = {
	[PROJECTION_ASYNC] = "async",
	[PROJECTION_INLINE] = "inline",
	[PROJECTION_EXTERNAL] = "external",
	[PROJECTION_GROUP] = "group",
};

static Projection *
copy_row(const Datum *values, const bool *nulls, ProjectionMode mode, bool has_options)
{
	Projection *projection = palloc0(sizeof(Projection));

	projection->name = DatumGetTextPCopy(values[PROJECTIONS_NAME]);
	projection->version = DatumGetInt32(values[PROJECTIONS_VERSION]);
	projection->mode = mode;
	if (!nulls[PROJECTIONS_TYPES])
		projection->type_count = event_labels(
			PointerGetDatum(PG_DETOAST_DATUM_COPY(values[PROJECTIONS_TYPES])), &projection->types);
	projection->type_count = definitions_add_names(&projection->types, projection->type_count);
	projection->skip_erased = has_options && DatumGetBool(values[PROJECTIONS_SKIP_ERASED]);
	projection->trace = has_options && DatumGetBool(values[PROJECTIONS_TRACE]);
	if (!nulls[PROJECTIONS_OWNER])
		projection->owner = DatumGetObjectId(values[PROJECTIONS_OWNER]);
	if (mode == PROJECTION_EXTERNAL || mode == PROJECTION_GROUP)
		return projection;

	if (nulls[PROJECTIONS_HANDLER] || nulls[PROJECTIONS_SEARCH_PATH])
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("a row of eventloom.projections is incomplete")));
	projection->handler = DatumGetTextPCopy(values[PROJECTIONS_HANDLER]);
	projection->search_path =
		run_as_usable_path(TextDatumGetCString(values[PROJECTIONS_SEARCH_PATH]));
	return projection;
}

/* `modes` has a bit for each. A NULL name stands for all. */
static List *
read_projections(int modes, const text *name)
{
	Relation table = catalog_open_table(TABLE_PROJECTIONS, AccessShareLock);
	List *projections = NIL;
	Cursor cursor;

	/* SnapshotSelf could miss a row, or see it twice, if its update committed during the scan. */
	cursor_open(&cursor, table, INDEX_PROJECTIONS, RegisterSnapshot(GetLatestSnapshot()));
	if (name != NULL)
	{
		cursor_restart(&cursor);
		cursor_where_name(&cursor, PROJECTIONS_NAME, BTEqualStrategyNumber, name);
	}
	while (cursor_next(&cursor, ForwardScanDirection))
	{
		Datum values[PROJECTIONS_COLUMNS];
		bool nulls[PROJECTIONS_COLUMNS];

		cursor_values(&cursor, values, nulls);
		for (ProjectionMode mode = 0; mode < PROJECTION_MODE_COUNT; mode++)
			if (modes & 1 << mode &&
				name_is(DatumGetTextPP(values[PROJECTIONS_MODE]), mode_names[mode]))
				projections =
					lappend(projections, copy_row(values, nulls, mode,
												  cursor.layout->count == PROJECTIONS_COLUMNS));
	}
	cursor_close(&cursor);
	UnregisterSnapshot(cursor.snapshot);
	table_close(table, NoLock);
	return projections;
}

List *
projections_list(ProjectionMode mode)
{
	return read_projections(1 << mode, NULL);
}

Projection *
projections_find_any(const text *name, int32 version)
{
	ListCell *cell;

	foreach(cell, read_projections(~0, name))
		if (((Projection *) lfirst(cell))->version == version)
			return lfirst(cell);
	return NULL;
}

Projection *
projections_find(ProjectionMode mode, const text *name, int32 version)
{
	Projection *projection = projections_find_any(name, version);

	return projection != NULL && projection->mode == mode ? projection : NULL;
}

Projection *
projections_require_consumer(ProjectionMode mode, const text *name, int32 version)
{
	Projection *projection = projections_find_any(name, version);

	if (projection == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("projection \"%.*s\" has no version %d", NAME_FORMAT(name), version),
				 errhint("An administrator can add it with eventloom.create_projection().")));
	if (projection->mode != mode)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("projection \"%.*s\" version %d is %s, not %s", NAME_FORMAT(name), version,
						mode_names[projection->mode], mode_names[mode]),
				 errdetail("%s", projection->mode == PROJECTION_GROUP
									 ? "Only claim_events() and ack_events() move its checkpoint."
								 : projection->mode == PROJECTION_EXTERNAL
									 ? "Only save_checkpoint() moves its checkpoint."
									 : "Only its handler moves its checkpoint.")));
	consumer_roles_require(projection);
	return projection;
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
