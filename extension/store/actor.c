/*
 * actor.c
 *		Keeps the extension's rights from the triggers that users put on our tables.
 *
 * C code needs no privilege to insert, so it does that as the actor. A statement
 * in SQL does need ours, and its triggers would run with them. That is refused
 * unless a superuser owns their function, or it runs as its owner anyway.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/regproc.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "base/call.h"
#include "store/actor.h"

PG_FUNCTION_INFO_V1(eventloom_check_triggers);

Rights
actor_begin(void)
{
	Rights previous;

	GetUserIdAndSecContext(&previous.role, &previous.context);
	SetUserIdAndSecContext(superuser() ? GetOuterUserId() : previous.role,
						   previous.context | SECURITY_LOCAL_USERID_CHANGE);
	return previous;
}

void
actor_end(Rights previous)
{
	SetUserIdAndSecContext(previous.role, previous.context);
}

static bool
would_borrow_rights(Oid function)
{
	HeapTuple row = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	bool borrows;

	if (row == NULL)
		elog(ERROR, "cache lookup failed for function %u", function);
	borrows = !((Form_pg_proc) GETSTRUCT(row))->prosecdef &&
			  !superuser_arg(((Form_pg_proc) GETSTRUCT(row))->proowner);
	ReleaseSysCache(row);
	return borrows;
}

/* _check_triggers(table, commands), where commands is text such as 'INSERT, UPDATE' */
Datum
eventloom_check_triggers(PG_FUNCTION_ARGS)
{
	char *commands = TextDatumGetCString(call_required(fcinfo, 1, "commands"));
	int types = (strstr(commands, "INSERT") != NULL ? TRIGGER_TYPE_INSERT : 0) |
				(strstr(commands, "UPDATE") != NULL ? TRIGGER_TYPE_UPDATE : 0) |
				(strstr(commands, "DELETE") != NULL ? TRIGGER_TYPE_DELETE : 0);

	/* The lock keeps new triggers away until the statement has run. */
	Relation table =
		table_open(DatumGetObjectId(call_required(fcinfo, 0, "table")), RowExclusiveLock);

	for (int i = 0; table->trigdesc != NULL && i < table->trigdesc->numtriggers; i++)
	{
		Trigger trigger = table->trigdesc->triggers[i];

		if ((trigger.tgtype & types) != 0 && trigger.tgenabled != TRIGGER_DISABLED &&
			would_borrow_rights(trigger.tgfoid))
			ereport(ERROR,
					(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
					 errmsg("a trigger on eventloom.%s would run with a superuser's rights",
							RelationGetRelationName(table)),
					 errdetail("Its function, %s, belongs to an ordinary role.",
							   format_procedure(trigger.tgfoid)),
					 errhint("Make the function SECURITY DEFINER, so that it runs as its owner.")));
	}
	table_close(table, NoLock);
	PG_RETURN_VOID();
}
