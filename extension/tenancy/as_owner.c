/*
 * as_owner.c
 *		SQL: statements on an application's table, run as its owner.
 *
 * Deletion and moves empty protected tables this way, and users and the
 * validator's fixes change them for all tenants. The statement itself passes the
 * owner's policies. The code that it sets off does not: see trigger_guard.c.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "parser/parser.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/plancache.h"
#include "utils/rel.h"

#include "base/call.h"
#include "base/name.h"
#include "base/sqlstate.h"
#include "store/catalog.h"
#include "store/privileged.h"
#include "tenancy/as_owner.h"
#include "tenancy/scope.h"
#include "tenancy/trigger_guard.h"

PG_FUNCTION_INFO_V1(eventloom_execute_as_owner);
PG_FUNCTION_INFO_V1(eventloom_run_as_owner);

#define MAX_STATEMENT_BYTES (16 * 1024 * 1024)

typedef struct OwnerStatement
{
	const char *query;
	const text *tenant; /* its $1, or NULL */
	uint64 rows;
} OwnerStatement;

/* While they are lifted, the policies of the current role's own tables are left out of new plans.
 */
static void
lift_policies(bool lifted)
{
	Oid role;
	int context;

	GetUserIdAndSecContext(&role, &context);
	SetUserIdAndSecContext(role, lifted ? context | SECURITY_NOFORCE_RLS
										: context & ~SECURITY_NOFORCE_RLS);
}

SPIPlanPtr
as_owner_prepare(const char *query, bool has_tenant)
{
	Oid type = TEXTOID;
	SPIPlanPtr plan;

	lift_policies(true);
	plan = SPI_prepare(query, has_tenant ? 1 : 0, &type);
	lift_policies(false);
	return plan;
}

static bool
fires_rules(SPIPlanPtr plan)
{
	CachedPlanSource *source = linitial(SPI_plan_get_plan_sources(plan));
	ListCell *cell;

	foreach(cell, source->query_list)
		if (lfirst_node(Query, cell)->querySource != QSRC_ORIGINAL)
			return true;
	return false;
}

/*
 * Policies are added when a query is prepared. So this one passes them, the
 * application's own too, and yet they bind whatever its triggers do.
 */
static void
execute_query(void *state)
{
	OwnerStatement *statement = state;
	int count = statement->tenant != NULL ? 1 : 0;
	Datum argument = PointerGetDatum(statement->tenant);
	Oid type = TEXTOID;
	SPIPlanPtr plan = as_owner_prepare(statement->query, count > 0);

	/* The action of a rule is prepared with the query, and must be bound as a trigger is. */
	if (fires_rules(plan))
	{
		if (has_bypassrls_privilege(GetUserId()))
			ereport(
				ERROR,
				(errcode(ERRCODE_GATE_REFUSED),
				 errmsg("a rule would run as \"%s\", whom no policy binds",
						GetUserNameFromId(GetUserId(), false)),
				 errhint(
					 "Give its table to an ordinary role, or disable the rule. Then call again.")));
		plan = SPI_prepare(statement->query, count, &type);
	}
	SPI_execute_plan(plan, &argument, NULL, false, 0);
	statement->rows = SPI_processed;
}

/* A command such as ALTER TABLE prepares its queries as it goes. */
static void
execute_command(void *state)
{
	OwnerStatement *statement = state;
	int result;

	lift_policies(true);
	result = SPI_execute(statement->query, false, 0);
	lift_policies(false);
	if (result < 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("run_as_owner() cannot control transactions, or COPY to or from the client")));
}

/* Whether a role that has fewer rights than the owner can create objects in the schema. */
static bool
is_open_to_others(Oid schema, Oid owner)
{
	static Statement open = {"SELECT eventloom._is_open_to_others($1, $2)"};

	return DatumGetBool(privileged_value(&open, ARGUMENTS({OIDOID, ObjectIdGetDatum(schema)},
														  {OIDOID, ObjectIdGetDatum(owner)}))
							.value);
}

/*
 * Triggers often leave out schemas. They get their table's and, if only the
 * trusted can write there, "public"; never a path that the caller could choose.
 */
static char *
path_for_triggers(Relation table)
{
	Oid schema = RelationGetNamespace(table);
	Oid common = get_namespace_oid("public", true);
	bool with_common = OidIsValid(common) && common != schema &&
					   (catalog_storage_format() == STORAGE_FORMAT_0_1 ||
						!is_open_to_others(common, table->rd_rel->relowner));

	return psprintf("pg_catalog, %s, %spg_temp", quote_identifier(get_namespace_name(schema)),
					with_common ? "public, " : "");
}

RunAs
as_owner_begin(Relation table, const text *tenant)
{
	/* An earlier cascade in this session may have left a trigger's plan without the policy. */
	if (table->rd_rel->relhastriggers || table->rd_rel->relhassubclass)
		ResetPlanCache();
	return run_as_begin(table->rd_rel->relowner, tenant, path_for_triggers(table));
}

static List *
list_of_tables(Datum array)
{
	ArrayIterator iterator = array_create_iterator(DatumGetArrayTypeP(array), 0, NULL);
	List *tables = NIL;
	Datum table;
	bool null;

	while (array_iterate(iterator, &table, &null))
		tables = lappend_oid(tables, DatumGetObjectId(table));
	return tables;
}

/* _execute_as_owner(table, tenant, statement, unfinished) */
Datum
eventloom_execute_as_owner(PG_FUNCTION_ARGS)
{
	OwnerStatement statement = {text_to_cstring(PG_GETARG_TEXT_PP(2)), PG_GETARG_TEXT_PP(1)};
	TriggerGuard guard = {statement.tenant, .knows_tables = call_has(fcinfo, 3)};
	Relation table;
	RunAs previous;

	/* A grant of all functions in the schema must not hand out every owner's rights. */
	if (!superuser())
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, "_execute_as_owner");
	if (guard.knows_tables)
		guard.unfinished_tables = list_of_tables(PG_GETARG_DATUM(3));
	table = relation_open(PG_GETARG_OID(0), RowExclusiveLock);
	previous = as_owner_begin(table, statement.tenant);
	relation_close(table, NoLock);

	SPI_connect();
	trigger_guard_run(&guard, execute_query, &statement);
	SPI_finish();
	run_as_end(previous);
	PG_RETURN_INT64((int64) statement.rows);
}

static void
execute_script(const char *script)
{
	ListCell *cell;

	foreach(cell, raw_parser(script, RAW_PARSE_DEFAULT))
	{
		const RawStmt *parsed = lfirst(cell);
		const char *start = script + parsed->stmt_location;
		OwnerStatement statement = {parsed->stmt_len > 0 ? pnstrdup(start, parsed->stmt_len)
														 : start};
		bool writes = IsA(parsed->stmt, InsertStmt) || IsA(parsed->stmt, UpdateStmt) ||
					  IsA(parsed->stmt, DeleteStmt) || IsA(parsed->stmt, MergeStmt);

		if (writes)
			run_as_make_constraints_immediate();

		/* A cached plan does not know whether the policies were lifted when it was made. */
		ResetPlanCache();
		trigger_guard_run(&(TriggerGuard){0},
						  writes || IsA(parsed->stmt, SelectStmt) ? execute_query : execute_command,
						  &statement);
		ResetPlanCache();
	}
}

/* run_as_owner(table, statement) */
Datum
eventloom_run_as_owner(PG_FUNCTION_ARGS)
{
	static Statement audit = {"SELECT eventloom._audit('run_as_owner', NULL, "
							  "pg_catalog.jsonb_build_object('table', $1))"};
	Oid table_id = DatumGetObjectId(call_required(fcinfo, 0, "table"));
	char *script = text_to_cstring(call_name(fcinfo, 1, "statement", MAX_STATEMENT_BYTES));
	Relation table;
	RunAs previous;
	char *name;
	Oid owner;

	scope_require_access(ACCESS_ADMINISTER);
	PreventCommandIfReadOnly("run_as_owner()");
	if (InSecurityRestrictedOperation())
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg(
				 "run_as_owner() cannot be called from a handler or another restricted operation")));
	table = try_relation_open(table_id, AccessShareLock);
	if (table == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE), errmsg("argument \"table\" names no table")));
	owner = table->rd_rel->relowner;
	name = quote_qualified_identifier(get_namespace_name(RelationGetNamespace(table)),
									  RelationGetRelationName(table));

	/* With the lock kept, the statement's own stronger lock could deadlock. */
	relation_close(table, AccessShareLock);
	if (!has_privs_of_role(GetUserId(), owner) || !compat_can_set_role(GetUserId(), owner))
		aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, name);

	previous = run_as_begin(owner, NULL, "pg_catalog, pg_temp");
	SPI_connect();
	execute_script(script);
	SPI_finish();
	run_as_end(previous);
	privileged_value(&audit, ARGUMENTS(TEXT_ARGUMENT(cstring_to_text(name))));
	PG_RETURN_VOID();
}
