/*
 * ddl.c
 *		SQL: the event triggers that watch the DDL on captured tables.
 *
 * Some commands add, remove or change rows and fire no row trigger. They have
 * their uses, such as dropping an old partition, so they only get a warning.
 *
 * A capture follows a renamed column. Other changes of its columns or key leave
 * it outdated, with a warning, as only the owner can say what it should become.
 *
 * At a command's start its privileges are not checked yet, so nothing is locked.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_type.h"
#include "commands/event_trigger.h"
#include "commands/trigger.h"
#include "fmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "capture/options.h"
#include "capture/setup.h"
#include "store/privileged.h"

PG_FUNCTION_INFO_V1(eventloom_capture_ddl);

/* The table if it exists and is captured, else InvalidOid. */
static Oid
captured_table(const RangeVar *name)
{
	Oid table = RangeVarGetRelid(name, NoLock, true);

	return OidIsValid(table) && setup_is_captured(table) ? table : InvalidOid;
}

static void
warn_if_captured(const RangeVar *name, const char *what)
{
	if (OidIsValid(captured_table(name)))
		ereport(WARNING,
				(errmsg("%s the captured table \"%s\" makes no events", what, name->relname),
				 errhint("Only INSERT, UPDATE, DELETE, MERGE and COPY on the table itself or its "
						 "partitions are captured.")));
}

static void
before_losing_trigger(const RangeVar *name)
{
	Oid table = captured_table(name);

	if (OidIsValid(table))
		setup_require_none_pending(table);
}

static void
before_dropping_trigger(const RangeVar *name)
{
	Oid table = captured_table(name);

	before_losing_trigger(name);
	if (OidIsValid(table) && OidIsValid(get_trigger_oid(table, TRUNCATE_TRIGGER, true)))
		ereport(
			WARNING,
			(errmsg("without this trigger, the captured table \"%s\" makes no more events",
					name->relname),
			 errhint(
				 "Call eventloom.uncapture_table() to end the capture, or eventloom.capture_table() to resume it.")));
}

static void
before_alter(const RangeVar *table, const AlterTableCmd *command)
{
	switch (command->subtype)
	{
		case AT_AttachPartition:
			warn_if_captured(table, "attaching rows to");
			break;
		case AT_DetachPartition:
			before_losing_trigger(castNode(PartitionCmd, command->def)->name);
			warn_if_captured(table, "detaching rows from");
			break;
		case AT_AddInherit:
			warn_if_captured(castNode(RangeVar, command->def), "a child of");
			break;
		case AT_AlterColumnType:
			if (castNode(ColumnDef, command->def)->raw_default != NULL)
				warn_if_captured(table, "converting a column of");
			break;
		default:
			break;
	}
}

static void
before_drop(ObjectType type, List *name)
{
	if (type == OBJECT_TABLE)
	{
		RangeVar *table = makeRangeVarFromNameList(name);

		if (get_rel_relispartition(captured_table(table)))
			warn_if_captured(table, "dropping");
	}
	else if (type == OBJECT_TRIGGER && strcmp(strVal(llast(name)), CAPTURE_TRIGGER) == 0)
		before_dropping_trigger(
			makeRangeVarFromNameList(list_truncate(list_copy(name), list_length(name) - 1)));
}

static void
before_command(Node *command)
{
	ListCell *cell;

	if (IsA(command, AlterTableStmt))
		foreach(cell, ((AlterTableStmt *) command)->cmds)
			before_alter(((AlterTableStmt *) command)->relation, lfirst(cell));
	else if (IsA(command, DropStmt))
		foreach(cell, ((DropStmt *) command)->objects)
			before_drop(((DropStmt *) command)->removeType, lfirst(cell));
	else if ((IsA(command, CreateStmt) || IsA(command, CreateForeignTableStmt)) &&
			 ((CreateStmt *) command)->partbound == NULL)
		foreach(cell, ((CreateStmt *) command)->inhRelations)
			warn_if_captured(lfirst(cell), "a child of");
}

static void
adopt_partition(const RangeVar *name)
{
	Oid table = captured_table(name);

	if (OidIsValid(table))
		setup_watch_truncation(table);
}

static void
release_partition(const RangeVar *name)
{
	Oid table = RangeVarGetRelid(name, NoLock, true);

	if (OidIsValid(table) && OidIsValid(get_trigger_oid(table, TRUNCATE_TRIGGER, true)) &&
		!setup_is_captured(table))
		setup_unwatch_truncation(table);
}

static List *
tables_of_type(Oid type)
{
	Relation catalog = table_open(RelationRelationId, AccessShareLock);
	List *tables = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple row;

	ScanKeyInit(&key, Anum_pg_class_reloftype, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(type));
	scan = systable_beginscan(catalog, InvalidOid, false, NULL, 1, &key);
	while ((row = systable_getnext(scan)) != NULL)
		tables = lappend_oid(tables, ((Form_pg_class) GETSTRUCT(row))->oid);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return tables;
}

/* The tables that take their columns from this table or type, with itself. */
static List *
tables_shaped_by(const RangeVar *name)
{
	Oid relation = RangeVarGetRelid(name, NoLock, true);
	List *tables = NIL;
	ListCell *cell;

	if (!OidIsValid(relation))
		return NIL;
	if (get_rel_relkind(relation) != RELKIND_COMPOSITE_TYPE)
		return find_all_inheritors(relation, NoLock, NULL);
	foreach(cell, tables_of_type(get_rel_type_id(relation)))
		tables =
			list_concat_unique_oid(tables, find_all_inheritors(lfirst_oid(cell), NoLock, NULL));
	return tables;
}

static void
after_rename(const RenameStmt *command)
{
	ListCell *cell;

	if (command->renameType != OBJECT_COLUMN && command->renameType != OBJECT_ATTRIBUTE)
		return;

	/* IF EXISTS may have skipped a table that is there by now. */
	foreach(cell, tables_shaped_by(command->relation))
		if (get_attnum(lfirst_oid(cell), command->subname) == InvalidAttrNumber)
			options_rename_column(lfirst_oid(cell), command->subname, command->newname);
}

static void
warn_if_outdated(Oid table)
{
	static Statement find = {"SELECT pg_catalog.min(problem) FROM eventloom._outdated_captures "
							 "WHERE relation OPERATOR(pg_catalog.=) $1"};
	NullableDatum problem;

	if (!setup_is_captured(table) || get_rel_relispartition(table))
		return;
	problem = privileged_value(&find, ARGUMENTS({OIDOID, ObjectIdGetDatum(table)}));
	if (!problem.isnull)
		ereport(WARNING,
				(errmsg("the capture of \"%s\" no longer fits the table", get_rel_name(table)),
				 errdetail("%s", TextDatumGetCString(problem.value)),
				 errhint("Call eventloom.capture_table() again.")));
}

static void
after_alter(const AlterTableStmt *command)
{
	bool may_outdate = false;
	ListCell *cell;

	foreach(cell, command->cmds)
	{
		AlterTableCmd *step = lfirst(cell);

		switch (step->subtype)
		{
			case AT_AttachPartition:
				adopt_partition(castNode(PartitionCmd, step->def)->name);
				break;
			case AT_DetachPartition:
			case AT_DetachPartitionFinalize:
				release_partition(castNode(PartitionCmd, step->def)->name);
				break;
			case AT_AddColumn:
			case AT_DropColumn:
			case AT_AddConstraint:
			case AT_DropConstraint:
				may_outdate = true;
				break;
			default:
				break;
		}
	}
	if (may_outdate)
		foreach(cell, tables_shaped_by(command->relation))
			warn_if_outdated(lfirst_oid(cell));
}

static void
after_command(Node *command)
{
	if (IsA(command, CreateStmt) && ((CreateStmt *) command)->partbound != NULL)
		adopt_partition(((CreateStmt *) command)->relation);
	else if (IsA(command, AlterTableStmt))
		after_alter((AlterTableStmt *) command);
	else if (IsA(command, RenameStmt))
		after_rename((RenameStmt *) command);
}

Datum
eventloom_capture_ddl(PG_FUNCTION_ARGS)
{
	const EventTriggerData *event = (EventTriggerData *) fcinfo->context;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		ereport(ERROR, (errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
						errmsg("this function can only be called as an event trigger")));
	if (strcmp(event->event, "ddl_command_start") == 0)
		before_command(event->parsetree);
	else
		after_command(event->parsetree);
	PG_RETURN_VOID();
}
