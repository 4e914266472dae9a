/*
 * ddl.c
 *		SQL: the event triggers that watch the DDL on captured tables.
 *
 * Some commands add, remove or change rows and fire no row trigger. They have
 * their uses, such as dropping an old partition, so they only get a warning.
 *
 * At a command's start its privileges are not checked yet, so nothing is locked.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "commands/event_trigger.h"
#include "fmgr.h"
#include "utils/lsyscache.h"

#include "capture/setup.h"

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
		before_losing_trigger(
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
after_command(Node *command)
{
	ListCell *cell;

	if (IsA(command, CreateStmt) && ((CreateStmt *) command)->partbound != NULL)
		adopt_partition(((CreateStmt *) command)->relation);
	else if (IsA(command, AlterTableStmt))
		foreach(cell, ((AlterTableStmt *) command)->cmds)
		{
			AlterTableCmd *step = lfirst(cell);

			if (step->subtype == AT_AttachPartition)
				adopt_partition(castNode(PartitionCmd, step->def)->name);
		}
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
