/*
 * catalog.c
 *		Finds and opens the tables and indexes that C code accesses directly.
 *
 * Direct access trusts column numbers and types, so each is verified before
 * first use, and again after any invalidation of one of the tables. Indexes
 * are recognized by their columns, not their names, which keeps them usable
 * through REINDEX CONCURRENTLY. Nothing depends on search_path.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_opfamily.h"
#include "catalog/pg_type.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "storage/catalog.h"
#include "storage/event.h"

#define MAX_INDEX_KEYS 3

typedef struct TableShape
{
	const char *name;
	Oid types[EVENT_COLUMNS + 1]; /* ends with InvalidOid */
	int checks;
} TableShape;

typedef struct IndexShape
{
	const char *name;
	StoreTable table;
	bool partial;
	AttrNumber keys[MAX_INDEX_KEYS + 1]; /* ends with 0 */
} IndexShape;

static const TableShape table_shapes[TABLE_COUNT] = {
	[TABLE_STORE] = {"store", {BOOLOID, BOOLOID}},
	[TABLE_TENANTS] = {"tenants", {TEXTOID, TEXTOID, TIMESTAMPTZOID}, .checks = 1},
	[TABLE_TENANT_GRANTS] = {"tenant_grants", {TEXTOID, REGROLEOID}},
	[TABLE_EVENTS] = {"events",
					  {TEXTOID, TEXTOID, INT8OID, INT8OID, UUIDOID, TEXTOID, JSONBOID, JSONBOID,
					   TEXTARRAYOID, TEXTOID, TIMESTAMPTZOID, INT4OID}},
	[TABLE_EVENT_TAGS] = {"event_tags", {TEXTOID, TEXTOID, INT8OID}},
	[TABLE_IMPORTED_POSITIONS] = {"imported_positions", {TEXTOID, INT8OID, INT8OID, INT8ARRAYOID}},
	[TABLE_SNAPSHOTS] = {"snapshots",
						 {TEXTOID, TEXTOID, INT4OID, INT8OID, JSONBOID, TIMESTAMPTZOID}},
	[TABLE_PROJECTIONS] = {"projections",
						   {TEXTOID, INT4OID, TEXTOID, TEXTOID, TEXTARRAYOID, REGROLEOID, TEXTOID,
							TEXTOID}},
	[TABLE_AUDIT] = {"audit", {TIMESTAMPTZOID, TEXTOID, TEXTOID, TEXTOID, JSONBOID}},
};

static const IndexShape index_shapes[INDEX_COUNT] = {
	[INDEX_STORE] = {"store_pkey", TABLE_STORE, false, {1}},
	[INDEX_TENANTS] = {"tenants_pkey", TABLE_TENANTS, false, {1}},
	[INDEX_TENANT_GRANTS] = {"tenant_grants_pkey", TABLE_TENANT_GRANTS, false, {1, 2}},
	[INDEX_EVENTS_BY_OFFSET] = {"events_pkey", TABLE_EVENTS, false, {1, 4}},
	[INDEX_EVENTS_BY_STREAM] = {"events_stream_key", TABLE_EVENTS, false, {1, 2, 3}},
	[INDEX_EVENTS_BY_APPEND_ID] = {"events_append_id_key", TABLE_EVENTS, true, {1, 10}},
	[INDEX_EVENT_TAGS] = {"event_tags_pkey", TABLE_EVENT_TAGS, false, {1, 2, 3}},
	[INDEX_IMPORTED_POSITIONS] = {"imported_positions_pkey",
								  TABLE_IMPORTED_POSITIONS,
								  false,
								  {1, 2}},
	[INDEX_SNAPSHOTS] = {"snapshots_pkey", TABLE_SNAPSHOTS, false, {1, 2, 3}},
	[INDEX_PROJECTIONS] = {"projections_pkey", TABLE_PROJECTIONS, false, {1, 2}},
};

static uint64 generation = 1;

/* Each part is current while its generation equals the one above. */
static uint64 table_oids_generation;
static Oid table_oids[TABLE_COUNT];
static uint64 verified_generation[TABLE_COUNT];
static bool has_other_indexes[TABLE_COUNT];
static Oid index_oids[INDEX_COUNT];

static void
on_relation_change(Datum arg, Oid relation)
{
	bool ours = !OidIsValid(relation);

	for (int i = 0; i < TABLE_COUNT; i++)
		ours |= relation == table_oids[i];
	if (ours)
		generation++;
}

void
catalog_init(void)
{
	CacheRegisterRelcacheCallback(on_relation_change, (Datum) 0);
}

uint64
catalog_generation(void)
{
	return generation;
}

static void
check_installed_version(void)
{
	Relation extensions = table_open(ExtensionRelationId, AccessShareLock);
	const char *version = "none";
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple row;
	bool null;

	ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum("eventloom"));
	scan = systable_beginscan(extensions, ExtensionNameIndexId, true, NULL, 1, &key);
	row = systable_getnext(scan);
	if (row != NULL)
		version = TextDatumGetCString(
			heap_getattr(row, Anum_pg_extension_extversion, RelationGetDescr(extensions), &null));
	systable_endscan(scan);
	table_close(extensions, AccessShareLock);

	if (strcmp(version, EVENTLOOM_VERSION) != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("eventloom library %s does not know schema version %s",
							   EVENTLOOM_VERSION, version),
						errhint("Install the library of the schema's version or, if the library is "
								"newer, run ALTER EXTENSION eventloom UPDATE. Then reconnect.")));
}

Oid
catalog_table_oid(StoreTable table)
{
	while (table_oids_generation != generation)
	{
		uint64 seen = generation;
		Oid schema;

		check_installed_version();
		schema = get_namespace_oid("eventloom", false);
		for (int i = 0; i < TABLE_COUNT; i++)
		{
			table_oids[i] = get_relname_relid(table_shapes[i].name, schema);
			if (!OidIsValid(table_oids[i]))
				ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
								errmsg("table eventloom.%s is missing", table_shapes[i].name),
								errhint("If it was renamed, give it its name back.")));
		}
		table_oids_generation = seen;
	}
	return table_oids[table];
}

/* A column that was added and dropped again does no harm. */
static bool
table_has_shape(Relation relation, const TableShape *shape)
{
	TupleDesc columns = RelationGetDescr(relation);
	int i = 0;

	if (relation->rd_tableam != GetHeapamTableAmRoutine() || columns->natts > MAX_STORED_COLUMNS)
		return false;
	for (; OidIsValid(shape->types[i]); i++)
		if (i >= columns->natts || TupleDescAttr(columns, i)->atttypid != shape->types[i])
			return false;
	for (; i < columns->natts; i++)
		if (!TupleDescAttr(columns, i)->attisdropped)
			return false;
	return true;
}

static bool
index_has_shape(Relation index, const IndexShape *shape)
{
	Form_pg_index form = index->rd_index;
	int i = 0;

	if (index->rd_rel->relam != BTREE_AM_OID || !form->indisvalid || !form->indisunique ||
		!form->indimmediate || (RelationGetIndexPredicate(index) != NIL) != shape->partial)
		return false;
	for (; shape->keys[i] != 0; i++)
		if (i >= form->indnkeyatts || form->indkey.values[i] != shape->keys[i] ||
			index->rd_indoption[i] != 0 ||
			(OidIsValid(index->rd_indcollation[i]) &&
			 (index->rd_indcollation[i] != C_COLLATION_OID ||
			  index->rd_opfamily[i] != TEXT_BTREE_FAM_OID)))
			return false;
	return i == form->indnatts;
}

static void
verify_table(StoreTable table, Relation relation)
{
	List *indexes = RelationGetIndexList(relation);
	int recognized = 0;
	ListCell *cell;

	if (!table_has_shape(relation, &table_shapes[table]))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table eventloom.%s has been altered", table_shapes[table].name),
				 errdetail("Its columns or its access method differ from the extension's."),
				 errhint("Undo the change. An added column would also make dumps unrestorable.")));

	for (int i = 0; i < INDEX_COUNT; i++)
		if (index_shapes[i].table == table)
			index_oids[i] = InvalidOid;
	foreach(cell, indexes)
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		for (int i = 0; i < INDEX_COUNT; i++)
			if (index_shapes[i].table == table && !OidIsValid(index_oids[i]) &&
				index_has_shape(index, &index_shapes[i]))
			{
				index_oids[i] = lfirst_oid(cell);
				recognized++;
			}
		index_close(index, AccessShareLock);
	}
	has_other_indexes[table] = list_length(indexes) > recognized;
	list_free(indexes);
}

static void
ensure_verified(StoreTable table, Relation relation)
{
	while (verified_generation[table] != generation)
	{
		uint64 seen = generation;

		verify_table(table, relation);
		verified_generation[table] = seen;
	}
}

Relation
catalog_open_table(StoreTable table, LOCKMODE lock)
{
	Relation relation;
	Oid oid;

	/* Taking the lock may reveal that the extension was dropped and created anew. */
	do
	{
		oid = catalog_table_oid(table);
		LockRelationOid(oid, lock);
	} while (oid != catalog_table_oid(table));

	relation = table_open(oid, NoLock);
	ensure_verified(table, relation);
	return relation;
}

Relation
catalog_open_index(StoreIndex index, LOCKMODE lock)
{
	if (!OidIsValid(index_oids[index]))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("index eventloom.%s is missing, invalid or altered", index_shapes[index].name),
			 errhint("eventloom.validate_tenancy() gives the command that repairs it.")));
	return index_open(index_oids[index], lock);
}

bool
catalog_is_customized(StoreTable table, Relation relation)
{
	const TupleConstr *constraints = RelationGetDescr(relation)->constr;
	const TriggerDesc *triggers = relation->trigdesc;

	ensure_verified(table, relation);
	return has_other_indexes[table] ||
		   (constraints != NULL && constraints->num_check > table_shapes[table].checks) ||
		   (triggers != NULL &&
			(triggers->trig_insert_before_row || triggers->trig_insert_after_row ||
			 triggers->trig_insert_before_statement || triggers->trig_insert_after_statement));
}
