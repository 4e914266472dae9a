/*
 * catalog.c
 *		Finds and opens the tables and indexes that C code accesses directly.
 *
 * Direct access trusts column numbers and types, so each is verified before
 * first use, and again after any invalidation of one of the tables. Indexes
 * are recognized by their definitions, not their names, which keeps them usable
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
#include "catalog/pg_operator.h"
#include "catalog/pg_opfamily.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "commands/extension.h"
#include "commands/trigger.h"
#include "rewrite/rewriteDefine.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "base/call.h"
#include "store/catalog.h"

PG_FUNCTION_INFO_V1(eventloom_invalidate);

#define MAX_INDEX_KEYS 3

typedef struct TableShape
{
	const char *name;
	int column_count;
	Oid types[MAX_TABLE_COLUMNS];
	uint32 nullable; /* a bit for each column that we do not declare NOT NULL */
	int older_count; /* of columns, in the schema of 0.1.0; 0 if it has them all */
} TableShape;

typedef struct IndexShape
{
	const char *name;
	StoreTable table;
	int key_count;
	int keys[MAX_INDEX_KEYS];
	bool partial; /* to the first event of each append that has an id */
} IndexShape;

/* clang-format off */
static const TableShape table_shapes[TABLE_COUNT] = {
	[TABLE_STORE] = {"store", STORE_COLUMNS, {BOOLOID, BOOLOID}},
	[TABLE_TENANTS] = {"tenants", TENANTS_COLUMNS, {TEXTOID, TEXTOID, TIMESTAMPTZOID}},
	[TABLE_TENANT_GRANTS] = {"tenant_grants", GRANTS_COLUMNS, {TEXTOID, REGROLEOID}},
	[TABLE_EVENTS] = {"events", EVENTS_COLUMNS,
		{TEXTOID, TEXTOID, INT8OID, INT8OID, UUIDOID, TEXTOID, JSONBOID, JSONBOID, TEXTARRAYOID,
		 TEXTOID, TIMESTAMPTZOID, INT4OID}, 1 << EVENTS_DATA | 1 << EVENTS_APPEND_ID},
	[TABLE_EVENT_TAGS] = {"event_tags", TAGS_COLUMNS, {TEXTOID, TEXTOID, INT8OID}},
	[TABLE_IMPORTED_POSITIONS] = {"imported_positions", POSITIONS_COLUMNS,
		{TEXTOID, INT8OID, INT8OID, INT8ARRAYOID}},
	[TABLE_SNAPSHOTS] = {"snapshots", SNAPSHOTS_COLUMNS,
		{TEXTOID, TEXTOID, INT4OID, INT8OID, JSONBOID, TIMESTAMPTZOID}},
	[TABLE_PROJECTIONS] = {"projections", PROJECTIONS_COLUMNS,
		{TEXTOID, INT4OID, TEXTOID, TEXTOID, TEXTARRAYOID, REGROLEOID, TEXTOID, TEXTOID,
		 TIMESTAMPTZOID, INT4OID, TEXTARRAYOID, TEXTOID, BOOLOID, BOOLOID},
		1 << PROJECTIONS_HANDLER | 1 << PROJECTIONS_TYPES | 1 << PROJECTIONS_OWNER |
		1 << PROJECTIONS_SEARCH_PATH | 1 << PROJECTIONS_HOME | 1 << PROJECTIONS_STARTED_AT |
		1 << PROJECTIONS_CONTINUE_FROM | 1 << PROJECTIONS_TABLES, PROJECTIONS_STARTED_AT},
	[TABLE_AUDIT] = {"audit", AUDIT_COLUMNS, {TIMESTAMPTZOID, TEXTOID, TEXTOID, TEXTOID, JSONBOID},
		1 << AUDIT_TENANT},
	[TABLE_DEFINED_TYPES] = {"defined_types", DEFINED_COLUMNS, {TEXTOID, JSONPATHOID}, 1 << DEFINED_RULE},
	[TABLE_TYPES_REQUIRED] = {"types_required", 1, {BOOLOID}},
	[TABLE_UPCASTERS] = {"upcasters", UPCASTERS_COLUMNS, {TEXTOID, TEXTOID, TEXTOID, REGROLEOID, TEXTOID},
		1 << UPCASTERS_FUNCTION | 1 << UPCASTERS_OWNER | 1 << UPCASTERS_SEARCH_PATH},
	[TABLE_LOG_STARTS] = {"log_starts", STARTS_COLUMNS, {TEXTOID, INT8OID, INT8OID, INT8OID, TEXTARRAYOID},
		1 << STARTS_REMOVED_TYPES},
	[TABLE_REMOVED_STREAMS] = {"removed_streams", REMOVED_COLUMNS,
		{TEXTOID, TEXTOID, INT8OID, INT8OID, TEXTOID, TIMESTAMPTZOID, UUIDOID}},
	[TABLE_ARCHIVED_STREAMS] = {"archived_streams", ARCHIVED_COLUMNS,
		{TEXTOID, TEXTOID, INT8OID, INT8OID, TEXTOID, TIMESTAMPTZOID, INT8OID, TIMESTAMPTZOID}},
	[TABLE_ARCHIVE_SEGMENTS] = {"archive_segments", SEGMENTS_COLUMNS,
		{TEXTOID, INT8OID, INT8OID, INT4OID, INT4OID, INT4OID, INT8OID, BYTEAOID}},
	[TABLE_ARCHIVE_KEYS] = {"archive_keys", KEYS_COLUMNS, {TEXTOID, BYTEAOID, BYTEAOID}},
};

static const IndexShape index_shapes[INDEX_COUNT] = {
	[INDEX_STORE] = {"store_pkey", TABLE_STORE, 1, {STORE_SINGLETON}},
	[INDEX_TENANTS] = {"tenants_pkey", TABLE_TENANTS, 1, {TENANTS_TENANT}},
	[INDEX_TENANT_GRANTS] = {"tenant_grants_pkey", TABLE_TENANT_GRANTS,
		2, {GRANTS_TENANT, GRANTS_ROLE}},
	[INDEX_EVENTS_BY_OFFSET] = {"events_pkey", TABLE_EVENTS,
		2, {EVENTS_TENANT, EVENTS_TENANT_OFFSET}},
	[INDEX_EVENTS_BY_STREAM] = {"events_stream_key", TABLE_EVENTS,
		3, {EVENTS_TENANT, EVENTS_STREAM, EVENTS_STREAM_VERSION}},
	[INDEX_EVENTS_BY_APPEND_ID] = {"events_append_id_key", TABLE_EVENTS,
		2, {EVENTS_TENANT, EVENTS_APPEND_ID}, .partial = true},
	[INDEX_EVENT_TAGS] = {"event_tags_pkey", TABLE_EVENT_TAGS,
		3, {TAGS_TENANT, TAGS_TAG, TAGS_TENANT_OFFSET}},
	[INDEX_IMPORTED_POSITIONS] = {"imported_positions_pkey", TABLE_IMPORTED_POSITIONS,
		2, {POSITIONS_TENANT, POSITIONS_FIRST_POSITION}},
	[INDEX_SNAPSHOTS] = {"snapshots_pkey", TABLE_SNAPSHOTS,
		3, {SNAPSHOTS_TENANT, SNAPSHOTS_STREAM, SNAPSHOTS_SCHEMA_VERSION}},
	[INDEX_PROJECTIONS] = {"projections_pkey", TABLE_PROJECTIONS,
		2, {PROJECTIONS_NAME, PROJECTIONS_VERSION}},
	[INDEX_LOG_STARTS] = {"log_starts_pkey", TABLE_LOG_STARTS, 1, {STARTS_TENANT}},
	[INDEX_REMOVED_STREAMS] = {"removed_streams_pkey", TABLE_REMOVED_STREAMS, 2, {ENDS_TENANT, ENDS_STREAM}},
	[INDEX_ARCHIVED_STREAMS] = {"archived_streams_pkey", TABLE_ARCHIVED_STREAMS, 2, {ENDS_TENANT, ENDS_STREAM}},
	[INDEX_ARCHIVE_SEGMENTS] = {"archive_segments_pkey", TABLE_ARCHIVE_SEGMENTS,
		2, {SEGMENTS_TENANT, SEGMENTS_LAST_OFFSET}},
	[INDEX_ARCHIVE_KEYS] = {"archive_keys_pkey", TABLE_ARCHIVE_KEYS, 2, {KEYS_TENANT, KEYS_BOUND}},
};
/* clang-format on */

static uint64 generation = 1;

/* What follows is cached. Each part is valid while its own generation equals the one above. */
static uint64 table_oids_generation;
static int storage_format;
static Oid table_oids[TABLE_COUNT];
static uint64 verified_generation[TABLE_COUNT];
static TableLayout layouts[TABLE_COUNT];
static bool has_additions[TABLE_COUNT];
static Oid index_oids[INDEX_COUNT];

static void
on_relation_change(Datum arg, Oid relation)
{
	bool ours = !OidIsValid(relation);

	for (int i = 0; i < TABLE_COUNT; i++)
		ours |= relation == table_oids[i] || (creating_extension && !OidIsValid(table_oids[i]));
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

static Oid
find_schema(void)
{
	if (!OidIsValid(get_extension_oid("eventloom", true)))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("extension eventloom is not installed in this database")));
	return get_namespace_oid("eventloom", false);
}

/*
 * The format is the number in the body of eventloom._storage_format(), which
 * is read instead of called because a call would need a snapshot.
 */
static int
read_storage_format(Oid schema)
{
	HeapTuple function =
		SearchSysCache3(PROCNAMEARGSNSP, CStringGetDatum("_storage_format"),
						PointerGetDatum(buildoidvector(NULL, 0)), ObjectIdGetDatum(schema));
	const char *body;
	long format;
	bool null;

	if (function == NULL)
		return STORAGE_FORMAT_0_1;
	body = TextDatumGetCString(SysCacheGetAttr(PROCOID, function, Anum_pg_proc_prosrc, &null));
	ReleaseSysCache(function);

	format = strtol(body + strcspn(body, "0123456789"), NULL, 10);
	if (format < STORAGE_FORMAT_0_1 || format > STORAGE_FORMAT_CURRENT)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("eventloom library %s does not know storage format %ld",
							   EVENTLOOM_VERSION, format),
						errhint("Install the release that ALTER EXTENSION eventloom UPDATE brought "
								"this database to, or a later one. Then reconnect.")));
	return (int) format;
}

Oid
catalog_table_oid(StoreTable table)
{
	while (table_oids_generation != generation)
	{
		uint64 seen = generation;
		Oid schema;

		schema = find_schema();
		storage_format = read_storage_format(schema);
		for (int i = 0; i < TABLE_COUNT; i++)
		{
			table_oids[i] = get_relname_relid(table_shapes[i].name, schema);
			if (!OidIsValid(table_oids[i]) &&
				(i < TABLE_DEFINED_TYPES ||
				 (storage_format != STORAGE_FORMAT_0_1 && !creating_extension)))
				ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
								errmsg("table eventloom.%s is missing", table_shapes[i].name),
								errhint("If it was renamed, give it its name back.")));
		}
		table_oids_generation = seen;
	}
	return table_oids[table];
}

bool
catalog_has_table(StoreTable table)
{
	return OidIsValid(catalog_table_oid(table));
}

int
catalog_storage_format(void)
{
	(void) catalog_table_oid(TABLE_STORE);
	return storage_format;
}

/* False unless the columns that are not dropped are exactly ours. */
static bool
find_layout(Relation relation, const TableShape *shape, TableLayout *layout)
{
	TupleDesc stored = RelationGetDescr(relation);
	TableLayout found = {0};

	if (relation->rd_tableam != GetHeapamTableAmRoutine() || stored->natts > MAX_STORED_COLUMNS)
		return false;
	for (int i = 0; i < stored->natts; i++)
	{
		if (TupleDescAttr(stored, i)->attisdropped)
			continue;
		if (found.count == shape->column_count || TupleDescAttr(stored, i)->attgenerated != 0 ||
			TupleDescAttr(stored, i)->atttypid != shape->types[found.count])
			return false;
		found.attributes[found.count++] = (AttrNumber) (i + 1);
	}
	if (found.count == 0 ||
		(found.count != shape->column_count && found.count != shape->older_count))
		return false;
	*layout = found;
	return true;
}

static bool
is_events_column(const Node *node, int column)
{
	return IsA(node, Var) &&
		   ((const Var *) node)->varattno == layouts[TABLE_EVENTS].attributes[column];
}

/* Whether it is exactly: append_id IS NOT NULL AND append_position = 1 */
static bool
is_append_id_predicate(List *predicate)
{
	const NullTest *has_id;
	const OpExpr *is_first;
	const Const *one;

	if (list_length(predicate) != 2 || !IsA(linitial(predicate), NullTest) ||
		!IsA(lsecond(predicate), OpExpr))
		return false;
	has_id = linitial(predicate);
	is_first = lsecond(predicate);
	if (has_id->nulltesttype != IS_NOT_NULL || is_first->opno != Int4EqualOperator)
		return false;
	one = lsecond(is_first->args);
	return is_events_column((Node *) has_id->arg, EVENTS_APPEND_ID) &&
		   is_events_column(linitial(is_first->args), EVENTS_APPEND_POSITION) && IsA(one, Const) &&
		   !one->constisnull && DatumGetInt32(one->constvalue) == 1;
}

static bool
index_has_shape(Relation index, const IndexShape *shape)
{
	Form_pg_index form = index->rd_index;
	List *predicate = RelationGetIndexPredicate(index);

	if (index->rd_rel->relam != BTREE_AM_OID || !form->indisvalid || !form->indisunique ||
		!form->indimmediate || form->indnatts != shape->key_count ||
		form->indnkeyatts != shape->key_count ||
		(shape->partial ? !is_append_id_predicate(predicate) : predicate != NIL))
		return false;
	for (int i = 0; i < shape->key_count; i++)
		if (form->indkey.values[i] != layouts[shape->table].attributes[shape->keys[i]] ||
			index->rd_indoption[i] != 0 || index->rd_opfamily[i] >= FirstNormalObjectId ||
			(OidIsValid(index->rd_indcollation[i]) &&
			 (index->rd_indcollation[i] != C_COLLATION_OID ||
			  index->rd_opfamily[i] != TEXT_BTREE_FAM_OID)))
			return false;
	return true;
}

static bool
has_added_not_null(StoreTable table, Relation relation)
{
	for (int i = 0; i < layouts[table].count; i++)
		if ((table_shapes[table].nullable & 1 << i) != 0 &&
			TupleDescAttr(RelationGetDescr(relation), layouts[table].attributes[i] - 1)->attnotnull)
			return true;
	return false;
}

static void
verify_table(StoreTable table, Relation relation)
{
	List *indexes = RelationGetIndexList(relation);
	int recognized = 0;
	ListCell *cell;

	if (!find_layout(relation, &table_shapes[table], &layouts[table]))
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
	has_additions[table] = list_length(indexes) > recognized || has_added_not_null(table, relation);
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

const TableLayout *
catalog_layout(Relation relation)
{
	for (int i = 0; i < TABLE_COUNT; i++)
		if (table_oids[i] == RelationGetRelid(relation))
			return &layouts[i];
	elog(ERROR, "\"%s\" was not opened through the catalog", RelationGetRelationName(relation));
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

/* Rules rewrite statements, and C code inserts without one. */
static void
refuse_insert_rules(Relation relation)
{
	for (int i = 0; relation->rd_rules != NULL && i < relation->rd_rules->numLocks; i++)
		if (relation->rd_rules->rules[i]->event == CMD_INSERT &&
			relation->rd_rules->rules[i]->enabled != RULE_DISABLED)
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("table eventloom.%s has a rule on INSERT, which cannot be applied",
							RelationGetRelationName(relation)),
					 errhint("Drop the rule, and use a trigger instead.")));
}

bool
catalog_is_customized(StoreTable table, Relation relation)
{
	const TupleConstr *constraints = RelationGetDescr(relation)->constr;
	const TriggerDesc *triggers = relation->trigdesc;

	ensure_verified(table, relation);
	refuse_insert_rules(relation);
	return has_additions[table] || (constraints != NULL && constraints->num_check > 0) ||
		   (triggers != NULL &&
			(triggers->trig_insert_before_row || triggers->trig_insert_after_row ||
			 triggers->trig_insert_before_statement || triggers->trig_insert_after_statement));
}

/*
 * _invalidate(): a trigger for tables whose rows sessions cache. They hear of
 * the change at commit, on standbys too, as they would of a GRANT.
 */
Datum
eventloom_invalidate(PG_FUNCTION_ARGS)
{
	CacheInvalidateRelcache(call_trigger(fcinfo)->tg_relation);
	PG_RETURN_POINTER(NULL);
}
