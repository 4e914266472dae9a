/*
 * foreign_keys.c
 *		Has ALTER TABLE check foreign keys for all tenants.
 *
 * The server checks the existing rows with a query, which obeys a forced policy
 * and so sees only the tenant in scope. Event triggers call here before and after
 * each ALTER TABLE. If the tenant's policy was applied in between, the check is
 * repeated, as the same role but with policies not forced on their owner.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/partition.h"
#include "catalog/pg_constraint.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "rewrite/rowsecurity.h"
#include "tcop/deparse_utility.h"
#include "tcop/pquery.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "tenancy/foreign_keys.h"
#include "tenancy/protect.h"

PG_FUNCTION_INFO_V1(eventloom_begin_alter_table);
PG_FUNCTION_INFO_V1(eventloom_end_alter_table);
PG_FUNCTION_INFO_V1(eventloom_detaches_partition);

/* A running ALTER TABLE. One may run inside another, from a function. */
typedef struct Alteration
{
	struct Alteration *outer;
	SubTransactionId subtransaction;
	CommandId first_command;
	Oid filtered_role; /* to whom the tenant's policy was applied, if to anyone */
} Alteration;

static Alteration *running;
static row_security_policy_hook_type next_policy_hook;

bool
foreign_keys_check_is_filtered(void)
{
	return running != NULL && OidIsValid(running->filtered_role);
}

/* The server runs a foreign key's queries, and no others that write, with this flag. */
bool
foreign_keys_is_query(int executor_flags)
{
	return (executor_flags & EXEC_FLAG_SKIP_TRIGGERS) != 0 && InNoForceRLSOperation();
}

/* Such a statement is always at the top level. */
static bool
is_detaching_concurrently(void)
{
	const Node *statement;
	const AlterTableCmd *command;

	if (ActivePortal == NULL || ActivePortal->stmts == NIL)
		return false;
	statement = linitial_node(PlannedStmt, ActivePortal->stmts)->utilityStmt;
	if (statement == NULL || !IsA(statement, AlterTableStmt))
		return false;
	command = linitial(((const AlterTableStmt *) statement)->cmds);
	return command->subtype == AT_DetachPartition &&
		   castNode(PartitionCmd, command->def)->concurrent;
}

/* The server asks for more policies whenever it applies a table's own. We add none. */
static List *
on_policies(CmdType command, Relation table)
{
	if (running != NULL && protect_tenant_policy(table) != NULL)
	{
		/* It commits halfway, so a check at its end would be too late. */
		if (is_detaching_concurrently())
			ereport(ERROR,
					(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					 errmsg("a concurrent detach would check foreign keys for one tenant only"),
					 errhint("Leave out CONCURRENTLY, or use a role that bypasses row-level "
							 "security.")));
		running->filtered_role = GetUserId();
	}
	return next_policy_hook != NULL ? next_policy_hook(command, table) : NIL;
}

static void
on_transaction(XactEvent event, void *argument)
{
	running = NULL;
}

static void
on_subtransaction(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *argument)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		while (running != NULL && running->subtransaction >= id)
			running = running->outer;
}

/* Raises 23503 for a row of any tenant. False if the role does not own both tables. */
static bool
check_all_rows(Form_pg_constraint key, Oid role)
{
	Relation referring = table_open(key->conrelid, AccessShareLock);
	Relation referred = table_open(key->confrelid, AccessShareLock);
	Trigger trigger = {
		.tgname = NameStr(key->conname), .tgconstrrelid = key->confrelid, .tgconstraint = key->oid};
	Oid caller;
	int context;
	bool checked;

	GetUserIdAndSecContext(&caller, &context);
	SetUserIdAndSecContext(role, context | SECURITY_LOCAL_USERID_CHANGE | SECURITY_NOFORCE_RLS);
	checked = RI_Initial_Check(&trigger, referring, referred);
	SetUserIdAndSecContext(caller, context);
	table_close(referred, NoLock);
	table_close(referring, NoLock);
	return checked;
}

/* A key to a partitioned table has such a row for each partition. No query checks those. */
static bool
is_for_referred_partition(Form_pg_constraint key)
{
	HeapTuple parent = SearchSysCache1(CONSTROID, ObjectIdGetDatum(key->conparentid));
	bool same_table;

	if (parent == NULL)
		return false;
	same_table = ((Form_pg_constraint) GETSTRUCT(parent))->conrelid == key->conrelid;
	ReleaseSysCache(parent);
	return same_table;
}

static bool
was_written_by(const Alteration *alteration, HeapTuple row)
{
	return TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(row->t_data)) &&
		   HeapTupleHeaderGetCmin(row->t_data) >= alteration->first_command;
}

/* Checks the keys that the statement made valid, and those to the tables that lost a partition. */
static void
check_keys(const Alteration *alteration, List *shrunk)
{
	Relation constraints = table_open(ConstraintRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(constraints, InvalidOid, false, NULL, 0, NULL);
	HeapTuple row;

	while ((row = systable_getnext(scan)) != NULL)
	{
		Form_pg_constraint key = (Form_pg_constraint) GETSTRUCT(row);

		CHECK_FOR_INTERRUPTS();
		if (key->contype != CONSTRAINT_FOREIGN || !key->convalidated)
			continue;
		if (!OidIsValid(key->conparentid) && list_member_oid(shrunk, key->confrelid))
		{
			if (!check_all_rows(key, alteration->filtered_role))
				ereport(ERROR,
						(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
						 errmsg("foreign key \"%s\" of \"%s\" cannot be checked for all tenants",
								NameStr(key->conname), get_rel_name(key->conrelid)),
						 errhint("Detach the partition as a role that owns both tables.")));
		}
		else if (was_written_by(alteration, row) &&
				 get_rel_relkind(key->conrelid) == RELKIND_RELATION &&
				 !is_for_referred_partition(key))
		{
			/* Where this declines, the server has gone row by row, which no policy filters. */
			(void) check_all_rows(key, alteration->filtered_role);
		}
	}
	systable_endscan(scan);
	table_close(constraints, AccessShareLock);
}

Datum
eventloom_begin_alter_table(PG_FUNCTION_ARGS)
{
	static bool hooked;
	Alteration *alteration = MemoryContextAlloc(TopTransactionContext, sizeof(Alteration));

	if (!hooked)
	{
		RegisterXactCallback(on_transaction, NULL);
		RegisterSubXactCallback(on_subtransaction, NULL);
		next_policy_hook = row_security_policy_hook_restrictive;
		row_security_policy_hook_restrictive = on_policies;
		hooked = true;
	}
	*alteration = (Alteration){running, GetCurrentSubTransactionId(), GetCurrentCommandId(false)};
	running = alteration;
	PG_RETURN_VOID();
}

/* _end_alter_table(shrunk): the argument is the table that lost a partition, or NULL */
Datum
eventloom_end_alter_table(PG_FUNCTION_ARGS)
{
	Alteration *alteration = running;
	List *shrunk = NIL;

	/* The statement has committed on its way. */
	if (alteration == NULL)
		PG_RETURN_VOID();

	running = alteration->outer;
	if (OidIsValid(alteration->filtered_role))
	{
		if (!PG_ARGISNULL(0))
			shrunk = lappend_oid(get_partition_ancestors(PG_GETARG_OID(0)), PG_GETARG_OID(0));
		check_keys(alteration, shrunk);
	}
	pfree(alteration);
	PG_RETURN_VOID();
}

/* _detaches_partition(pg_ddl_command) */
Datum
eventloom_detaches_partition(PG_FUNCTION_ARGS)
{
	const CollectedCommand *command = (CollectedCommand *) PG_GETARG_POINTER(0);
	ListCell *cell;

	if (command->type == SCT_AlterTable)
		foreach(cell, command->d.alterTable.subcmds)
		{
			Node *step = ((CollectedATSubcmd *) lfirst(cell))->parsetree;

			if (castNode(AlterTableCmd, step)->subtype == AT_DetachPartition)
				PG_RETURN_BOOL(true);
		}
	PG_RETURN_BOOL(false);
}
