/*
 * setup.c
 *		SQL: capture_table, uncapture_table.
 *
 * The table is checked and altered with the caller's rights. Only the audit is
 * written with ours, so no role needs a function that could write a false row.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "capture/options.h"
#include "capture/setup.h"
#include "store/privileged.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_capture_table);
PG_FUNCTION_INFO_V1(eventloom_uncapture_table);

static char *
qualified_name(Oid table)
{
	return quote_qualified_identifier(get_namespace_name(get_rel_namespace(table)),
									  get_rel_name(table));
}

bool
setup_is_captured(Oid table)
{
	return OidIsValid(get_trigger_oid(table, CAPTURE_TRIGGER, true));
}

/* The server discards the queued calls of a trigger that has been dropped. */
void
setup_require_none_pending(Oid table)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(table, NoLock, NULL))
		if (AfterTriggerPendingOnRel(lfirst_oid(cell)))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("captured table \"%s\" has changes whose triggers are still pending",
							get_rel_name(lfirst_oid(cell))),
					 errhint("Commit them first, or run SET CONSTRAINTS ALL IMMEDIATE.")));
}

/* Partitions inherit row triggers, but no others. */
void
setup_watch_truncation(Oid table)
{
	ListCell *cell;

	SPI_connect();
	foreach(cell, find_all_inheritors(table, ShareRowExclusiveLock, NULL))
		if (!OidIsValid(get_trigger_oid(lfirst_oid(cell), TRUNCATE_TRIGGER, true)))
			SPI_execute(psprintf("CREATE TRIGGER " TRUNCATE_TRIGGER " AFTER TRUNCATE ON %s "
								 "EXECUTE FUNCTION eventloom._capture_truncate()",
								 qualified_name(lfirst_oid(cell))),
						false, 0);
	SPI_finish();
}

/* As the row triggers do, these go from partitions that have another owner too. */
void
setup_unwatch_truncation(Oid table)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(table, AccessExclusiveLock, NULL))
	{
		ObjectAddress trigger = {TriggerRelationId,
								 get_trigger_oid(lfirst_oid(cell), TRUNCATE_TRIGGER, true)};

		if (OidIsValid(trigger.objectId))
			performDeletion(&trigger, DROP_RESTRICT, 0);
	}
	CommandCounterIncrement();
}

/* Returns whether the table was captured. The caller owns it. */
static bool
drop_triggers(Oid table)
{
	LockRelationOid(table, AccessExclusiveLock);

	/* First, or the DROP TRIGGER would be warned of as one made by hand. */
	setup_unwatch_truncation(table);
	if (!setup_is_captured(table))
		return false;
	setup_require_none_pending(table);
	SPI_execute(psprintf("DROP TRIGGER " CAPTURE_TRIGGER " ON %s", qualified_name(table)), false,
				0);
	return true;
}

static void
warn_of_lifted_exclusions(Oid table, const List *excluded_before)
{
	ListCell *cell;

	foreach(cell, list_difference(excluded_before, options_excluded(table)))
		if (get_attnum(table, strVal(lfirst(cell))) != InvalidAttrNumber)
			ereport(
				WARNING,
				(errmsg("column \"%s\" of \"%s\" was excluded, and is published from now on",
						strVal(lfirst(cell)), get_rel_name(table)),
				 errhint(
					 "Each call of eventloom.capture_table() must name all the columns to exclude.")));
}

/* Runs a query with the caller's rights and this call's arguments, and returns its one value. */
static char *
query_with_arguments(FunctionCallInfo fcinfo, const char *query)
{
	Oid types[] = {REGCLASSOID, TEXTOID, NAMEOID, TEXTARRAYOID};
	Datum values[lengthof(types)];
	char nulls[lengthof(types)];

	for (int i = 0; i < PG_NARGS(); i++)
	{
		values[i] = PG_GETARG_DATUM(i);
		nulls[i] = PG_ARGISNULL(i) ? 'n' : ' ';
	}
	SPI_execute_with_args(query, PG_NARGS(), types, values, nulls, false, 0);
	return SPI_getvalue(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1);
}

static void
audit(Oid table)
{
	static Statement record = {"SELECT eventloom._record_capture($1)"};

	privileged_value(&record, ARGUMENTS({REGCLASSOID, ObjectIdGetDatum(table)}));
}

/* capture_table(table, stream_prefix, tenant_column, exclude) */
Datum
eventloom_capture_table(PG_FUNCTION_ARGS)
{
	Oid table = PG_GETARG_OID(0);
	char *definition;
	List *excluded_before;

	scope_require_access(ACCESS_ADMINISTER);
	SPI_connect();
	definition =
		query_with_arguments(fcinfo, "SELECT eventloom._capture_definition($1, $2, $3, $4)");
	LockRelationOid(table, AccessExclusiveLock);
	excluded_before = options_excluded(table);
	(void) drop_triggers(table);
	SPI_execute(definition, false, 0);
	warn_of_lifted_exclusions(table, excluded_before);
	SPI_finish();
	setup_watch_truncation(table);
	audit(table);
	PG_RETURN_VOID();
}

/* uncapture_table(table) */
Datum
eventloom_uncapture_table(PG_FUNCTION_ARGS)
{
	scope_require_access(ACCESS_ADMINISTER);
	SPI_connect();
	(void) query_with_arguments(fcinfo, "SELECT eventloom._check_own_table($1)");
	if (drop_triggers(PG_GETARG_OID(0)))
		audit(PG_GETARG_OID(0));
	SPI_finish();
	PG_RETURN_VOID();
}
