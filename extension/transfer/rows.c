/*
 * rows.c
 *		SQL: reads, writes and clears one tenant's rows of any table.
 *
 * Each statement runs as the table's owner, because even planning it can run the
 * owner's code. No policy applies to it, so none can hide a row, and a condition
 * of ours selects the tenant. A row travels as the text of a record.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/table.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "executor/tstoreReceiver.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "parser/parse_relation.h"
#include "rewrite/prs2lock.h"
#include "utils/acl.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/plancache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "base/call.h"
#include "base/name.h"
#include "base/sqlstate.h"
#include "store/privileged.h"
#include "tenancy/as_owner.h"
#include "tenancy/trigger_guard.h"

PG_FUNCTION_INFO_V1(eventloom_read_rows);
PG_FUNCTION_INFO_V1(eventloom_write_rows);
PG_FUNCTION_INFO_V1(eventloom_clear_rows);
PG_FUNCTION_INFO_V1(eventloom_select_rows);
PG_FUNCTION_INFO_V1(eventloom_probe_rows);

/* A tenant's rows in one table. */
typedef struct TenantRows
{
	text *tenant;
	Relation table;
	List *members; /* the table and its partitions */
	char *name;
	char *source;	   /* the name, with ONLY unless the table is partitioned */
	char *condition;   /* selects the rows of tenant $1 */
	bool has_triggers; /* that fire on a replica */

	/* Of a write. */
	TupleDesc columns;
	ArrayType *records;
	int64 count;
} TenantRows;

typedef struct Reading
{
	const TenantRows *rows;
	const char *query;
	bool read_only;
	Tuplestorestate *result;
	SPIPlanPtr plan;
} Reading;

static void
set_option(const char *name, const char *value)
{
	set_config_option(name, value, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

/* These two last until run_as_end. */
static void
fix_input_settings(void)
{
	set_option("DateStyle", "ISO, YMD");
	set_option("IntervalStyle", "postgres");
	set_option("lc_monetary", "C");
	set_option("xmloption", "content");
	set_option("array_nulls", "on");
	set_option("jit", "off");
}

static void
fix_output_settings(void)
{
	fix_input_settings();
	set_option("TimeZone", "UTC");
	set_option("extra_float_digits", "3");
	set_option("bytea_output", "hex");
	set_option("quote_all_identifiers", "off");
}

static void
refuse_borrowed_rights(const char *code, Relation member, Oid role)
{
	ereport(ERROR,
			(errcode(ERRCODE_GATE_REFUSED),
			 errmsg("%s \"%s\" would run as \"%s\", who does not own it", code,
					RelationGetRelationName(member), GetUserNameFromId(role, false)),
			 errhint("Give the table, its partitions and its triggers' functions one owner.")));
}

/* Takes the arguments (tenant, relation), or the relation from a later position. */
static TenantRows
open_rows(FunctionCallInfo fcinfo, int position, LOCKMODE mode)
{
	TenantRows rows = {call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES)};
	Oid id = DatumGetObjectId(call_required(fcinfo, position, "relation"));
	bool partitioned;
	ListCell *cell;

	/* A grant of all functions in the schema must not hand out every owner's rights. */
	if (!superuser())
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, get_func_name(fcinfo->flinfo->fn_oid));
	rows.table = try_table_open(id, mode);
	if (rows.table == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE), errmsg("argument \"relation\" names no table")));
	partitioned = rows.table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE;
	rows.members = partitioned ? find_all_inheritors(id, mode, NULL) : list_make1_oid(id);
	rows.name = quote_qualified_identifier(get_namespace_name(RelationGetNamespace(rows.table)),
										   RelationGetRelationName(rows.table));
	rows.source = partitioned ? rows.name : psprintf("ONLY %s", rows.name);

	foreach(cell, rows.members)
	{
		Relation member = table_open(lfirst_oid(cell), NoLock);
		Oid owner = rows.table->rd_rel->relowner;

		if (superuser_arg(owner) && !superuser_arg(member->rd_rel->relowner))
			refuse_borrowed_rights("the indexes and checks of partition", member, owner);
		table_close(member, NoLock);
	}
	return rows;
}

static TenantRows
open_tenant_rows(FunctionCallInfo fcinfo, LOCKMODE mode)
{
	static Statement condition = {"SELECT eventloom._row_condition($1)"};
	TenantRows rows = open_rows(fcinfo, 1, mode);

	rows.condition = TextDatumGetCString(
		privileged_value(&condition, ARGUMENTS({REGCLASSOID, PG_GETARG_DATUM(1)})).value);
	return rows;
}

/* The columns that the argument names, in its order. */
static TupleDesc
named_columns(FunctionCallInfo fcinfo, const TenantRows *rows)
{
	ArrayType *array = DatumGetArrayTypeP(call_required(fcinfo, 2, "columns"));
	TupleDesc columns;
	Datum *names;
	int count;

	deconstruct_array(array, NAMEOID, NAMEDATALEN, false, TYPALIGN_CHAR, &names, NULL, &count);
	if (count == 0 || count > MaxHeapAttributeNumber)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("argument \"columns\" must have 1 to %d names", MaxHeapAttributeNumber)));
	columns = CreateTemplateTupleDesc(count);
	for (int i = 0; i < count; i++)
	{
		const char *name = NameStr(*DatumGetName(names[i]));
		int number = attnameAttNum(rows->table, name, false);

		if (number == InvalidAttrNumber)
			ereport(ERROR, (errcode(ERRCODE_UNDEFINED_COLUMN),
							errmsg("%s has no column \"%s\"", rows->name, name)));
		TupleDescCopyEntry(columns, (AttrNumber) (i + 1), RelationGetDescr(rows->table),
						   (AttrNumber) number);
	}
	return columns;
}

static char *
column_list(TupleDesc columns)
{
	StringInfoData list;

	initStringInfo(&list);
	for (int i = 0; i < columns->natts; i++)
		appendStringInfo(&list, "%s%s", i > 0 ? ", " : "",
						 quote_identifier(NameStr(TupleDescAttr(columns, i)->attname)));
	return list.data;
}

/* Runs a statement with the tenant as $1. Its rows go to `result`, or else to SPI_tuptable. */
static SPIPlanPtr
execute(const TenantRows *rows, const char *query, bool read_only, Tuplestorestate *result)
{
	SPIPlanPtr plan = as_owner_prepare(query, true);
	SPIExecuteOptions options = {.params = makeParamList(1), .read_only = read_only};

	options.params->params[0] = (ParamExternData){
		.value = PointerGetDatum(rows->tenant), .pflags = PARAM_FLAG_CONST, .ptype = TEXTOID};
	if (result != NULL)
	{
		options.dest = CreateDestReceiver(DestTuplestore);
		SetTuplestoreDestReceiverParams(options.dest, result, CurrentMemoryContext, false, NULL,
										NULL);
	}
	if (SPI_execute_plan_extended(plan, &options) < 0)
		elog(ERROR, "could not run a statement on %s", rows->name);
	return plan;
}

/* Lets the statements of this SPI connection select from `tuples`, under that name. */
static void
offer_tuples(const char *name, TupleDesc columns, Tuplestorestate *tuples)
{
	EphemeralNamedRelation relation = palloc0(sizeof(EphemeralNamedRelationData));

	relation->md.name = pstrdup(name);
	relation->md.tupdesc = columns;
	relation->md.enrtype = ENR_NAMED_TUPLESTORE;
	relation->md.enrtuples = (double) tuplestore_tuple_count(tuples);
	relation->reldata = tuples;
	SPI_register_relation(relation);
}

static void
execute_reading(void *state)
{
	Reading *reading = state;

	reading->plan = execute(reading->rows, reading->query, reading->read_only, reading->result);
}

/* As `execute`, but it becomes the owner first. The guard lets it read a fenced copy. */
static SPIPlanPtr
read_as_owner(const TenantRows *rows, const char *query, bool read_only, Tuplestorestate *result)
{
	Reading reading = {rows, query, read_only, result};
	RunAs previous =
		run_as_begin(rows->table->rd_rel->relowner, rows->tenant, "pg_catalog, pg_temp");

	fix_output_settings();
	trigger_guard_run(&(TriggerGuard){0}, execute_reading, &reading);
	run_as_end(previous);
	return reading.plan;
}

/* Returns the only column, a text, of a query under the calling statement's snapshot. */
static Datum
return_texts(FunctionCallInfo fcinfo, const TenantRows *rows, const char *query)
{
	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	SPI_connect();
	read_as_owner(rows, query, true, ((ReturnSetInfo *) fcinfo->resultinfo)->setResult);
	SPI_finish();
	table_close(rows->table, NoLock);
	return (Datum) 0;
}

/* _read_rows(tenant, relation, columns) */
Datum
eventloom_read_rows(PG_FUNCTION_ARGS)
{
	TenantRows rows = open_tenant_rows(fcinfo, AccessShareLock);

	return return_texts(fcinfo, &rows,
						psprintf("SELECT ROW(%s)::pg_catalog.text FROM %s WHERE %s",
								 column_list(named_columns(fcinfo, &rows)), rows.source,
								 rows.condition));
}

/* _select_rows(tenant, relation, expression) */
Datum
eventloom_select_rows(PG_FUNCTION_ARGS)
{
	TenantRows rows = open_tenant_rows(fcinfo, AccessShareLock);

	return return_texts(fcinfo, &rows,
						psprintf("SELECT (%s)::pg_catalog.text FROM %s WHERE %s",
								 TextDatumGetCString(call_required(fcinfo, 2, "expression")),
								 rows.source, rows.condition));
}

/* _probe_rows(tenant, relation, keys, other, probe), and _compare_rows, which is STABLE */
Datum
eventloom_probe_rows(PG_FUNCTION_ARGS)
{
	TenantRows rows = open_rows(fcinfo, 1, AccessShareLock);
	TenantRows other = open_rows(fcinfo, 3, AccessShareLock);
	Tuplestorestate *keys = tuplestore_begin_heap(false, false, work_mem);
	bool stable = func_volatile(fcinfo->flinfo->fn_oid) != PROVOLATILE_VOLATILE;
	CachedPlanSource *source;
	bool found;

	SPI_connect();
	source = linitial(SPI_plan_get_plan_sources(
		read_as_owner(&rows, TextDatumGetCString(call_required(fcinfo, 2, "keys")), stable, keys)));
	offer_tuples("keys", source->resultDesc, keys);
	read_as_owner(&other, TextDatumGetCString(call_required(fcinfo, 4, "probe")), stable, NULL);
	found = SPI_processed > 0;
	SPI_finish();

	tuplestore_end(keys);
	table_close(other.table, NoLock);
	table_close(rows.table, NoLock);
	PG_RETURN_BOOL(found);
}

/* Rules and triggers record when they fire with the same letters. */
static bool
fires_on_replica(char enabled)
{
	return enabled == TRIGGER_FIRES_ALWAYS || enabled == TRIGGER_FIRES_ON_REPLICA;
}

static bool
gains_superuser(Oid function, Oid role)
{
	HeapTuple row = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	bool gains;

	if (row == NULL)
		elog(ERROR, "cache lookup failed for function %u", function);
	gains = superuser_arg(role) && !((Form_pg_proc) GETSTRUCT(row))->prosecdef &&
			!superuser_arg(((Form_pg_proc) GETSTRUCT(row))->proowner);
	ReleaseSysCache(row);
	return gains;
}

/* Returns whether the table has a trigger or rule of any kind. */
static bool
check_triggers(TenantRows *rows, Relation member, CmdType command)
{
	int type = command == CMD_INSERT ? TRIGGER_TYPE_INSERT : TRIGGER_TYPE_DELETE;
	Oid owner = rows->table->rd_rel->relowner;

	for (int i = 0; member->trigdesc != NULL && i < member->trigdesc->numtriggers; i++)
	{
		Trigger trigger = member->trigdesc->triggers[i];

		if ((trigger.tgtype & type) == 0 || !fires_on_replica(trigger.tgenabled))
			continue;
		rows->has_triggers = true;
		if (gains_superuser(trigger.tgfoid, owner) ||
			!has_privs_of_role(member->rd_rel->relowner, owner))
			refuse_borrowed_rights("a trigger on", member, owner);
	}

	/* Its action would be prepared with our statement, and so pass the policies too. */
	for (int i = 0; member->rd_rules != NULL && i < member->rd_rules->numLocks; i++)
		if (member->rd_rules->rules[i]->event == command &&
			fires_on_replica(member->rd_rules->rules[i]->enabled))
			ereport(ERROR, (errcode(ERRCODE_GATE_REFUSED),
							errmsg("a rule on \"%s\" would rewrite the copying of rows",
								   RelationGetRelationName(member)),
							errhint("Enable it without ALWAYS or REPLICA, and call again.")));
	return member->trigdesc != NULL || member->rd_rules != NULL;
}

static int64
change_as_replica(TenantRows *rows, CmdType command, void (*work)(void *rows))
{
	TriggerGuard guard = {rows->tenant};
	bool must_silence = false;
	RunAs previous;
	ListCell *cell;

	foreach(cell, rows->members)
	{
		Relation member = table_open(lfirst_oid(cell), NoLock);

		must_silence |= check_triggers(rows, member, command);
		table_close(member, NoLock);
	}
	previous = as_owner_begin(rows->table, rows->tenant);
	fix_input_settings();

	/* Only then, because a change of this setting drops all of the session's plans. */
	if (must_silence)
		set_option("session_replication_role", "replica");
	SPI_connect();
	trigger_guard_run(&guard, work, rows);
	SPI_finish();
	run_as_end(previous);
	table_close(rows->table, NoLock);
	return rows->count;
}

static Tuplestorestate *
parse_records(const TenantRows *rows)
{
	Tuplestorestate *tuples = tuplestore_begin_heap(false, false, work_mem);
	ArrayIterator iterator = array_create_iterator(rows->records, 0, NULL);
	MemoryContext each =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom row", ALLOCSET_DEFAULT_SIZES);
	FmgrInfo input;
	Datum record;
	bool null;

	fmgr_info(F_RECORD_IN, &input);
	while (array_iterate(iterator, &record, &null))
	{
		MemoryContext caller = MemoryContextSwitchTo(each);
		HeapTupleData tuple = {0};

		CHECK_FOR_INTERRUPTS();
		if (null)
			ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
							errmsg("argument \"rows\" must not contain NULL")));
		tuple.t_data = DatumGetHeapTupleHeader(InputFunctionCall(
			&input, TextDatumGetCString(record), RECORDOID, rows->columns->tdtypmod));
		tuple.t_len = HeapTupleHeaderGetDatumLength(tuple.t_data);
		tuplestore_puttuple(tuples, &tuple);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(each);
	}
	return tuples;
}

static int64
result_number(int column)
{
	bool null;

	return DatumGetInt64(
		SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, column, &null));
}

/* The tenant is tested on the row as stored, after any trigger, default or generated column. */
static void
insert_rows(void *state)
{
	TenantRows *rows = state;
	Tuplestorestate *tuples = parse_records(rows);

	offer_tuples("batch", rows->columns, tuples);
	execute(rows,
			psprintf("WITH stored (own) AS (INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE "
					 "SELECT * FROM batch RETURNING %s) "
					 "SELECT pg_catalog.count(*), pg_catalog.count(*) FILTER (WHERE own) "
					 "FROM stored",
					 rows->name, column_list(rows->columns), rows->condition),
			false, NULL);
	rows->count = result_number(1);
	if (result_number(2) != rows->count)
		ereport(ERROR, (errcode(ERRCODE_TENANT_NOT_ALLOWED),
						errmsg("a row for %s does not belong to tenant \"%.*s\"", rows->name,
							   NAME_FORMAT(rows->tenant))));
	if (rows->count != tuplestore_tuple_count(tuples))
		ereport(ERROR, (errcode(ERRCODE_GATE_REFUSED),
						errmsg("a trigger on %s suppressed a row", rows->name),
						errhint("Enable it without ALWAYS or REPLICA, and call again.")));
	tuplestore_end(tuples);
}

/* _write_rows(tenant, relation, columns, rows) */
Datum
eventloom_write_rows(PG_FUNCTION_ARGS)
{
	TenantRows rows = open_tenant_rows(fcinfo, RowExclusiveLock);

	rows.columns = BlessTupleDesc(named_columns(fcinfo, &rows));
	rows.records = DatumGetArrayTypeP(call_required(fcinfo, 3, "rows"));
	PG_RETURN_INT64(change_as_replica(&rows, CMD_INSERT, insert_rows));
}

static void
delete_rows(void *state)
{
	TenantRows *rows = state;

	execute(rows, psprintf("DELETE FROM %s WHERE %s", rows->source, rows->condition), false, NULL);
	rows->count = (int64) SPI_processed;
	if (!rows->has_triggers)
		return;
	execute(rows, psprintf("SELECT FROM %s WHERE %s LIMIT 1", rows->source, rows->condition), false,
			NULL);
	if (SPI_processed > 0)
		ereport(ERROR, (errcode(ERRCODE_GATE_REFUSED),
						errmsg("rows of tenant \"%.*s\" in %s survive a DELETE",
							   NAME_FORMAT(rows->tenant), rows->name),
						errhint("Disable the trigger that keeps them, and call again.")));
}

/* _clear_rows(tenant, relation) */
Datum
eventloom_clear_rows(PG_FUNCTION_ARGS)
{
	TenantRows rows = open_tenant_rows(fcinfo, RowExclusiveLock);

	PG_RETURN_INT64(change_as_replica(&rows, CMD_DELETE, delete_rows));
}
