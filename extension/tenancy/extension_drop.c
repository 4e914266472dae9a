/*
 * extension_drop.c
 *		Keeps protected tables closed when the extension is dropped.
 *
 * The cascade takes the tenant's policy, which calls our functions, and leaves
 * the permissive ones. It takes our event triggers too, so one of them calls
 * here beforehand. We note which tables lose the policy, and before the commit
 * give each a policy that hides every row and depends on nothing. Until then the
 * drop's own locks keep other sessions out.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/objectaccess.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_policy.h"
#include "commands/extension.h"
#include "commands/policy.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "tenancy/protect.h"

PG_FUNCTION_INFO_V1(eventloom_begin_drop);

typedef struct Orphan
{
	Oid table;
	SubTransactionId dropped_in;
} Orphan;

static object_access_hook_type next_access_hook;

/* These last for one transaction. */
static bool watching;
static List *stripped; /* the tables whose policy the current statement has dropped */
static List *orphans;  /* those that lost it with the extension, oldest first */

static void
note_policy(Oid policy_oid)
{
	Relation policies = table_open(PolicyRelationId, AccessShareLock);
	HeapTuple row = get_catalog_object_by_oid(policies, Anum_pg_policy_oid, policy_oid);

	if (row != NULL)
	{
		Form_pg_policy policy = (Form_pg_policy) GETSTRUCT(row);

		if (strcmp(NameStr(policy->polname), TENANT_POLICY) == 0)
		{
			MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);

			stripped = lappend_oid(stripped, policy->polrelid);
			MemoryContextSwitchTo(caller);
		}
	}
	table_close(policies, AccessShareLock);
}

static void
note_orphans(void)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	ListCell *cell;

	foreach(cell, stripped)
	{
		Orphan *orphan = palloc(sizeof(Orphan));

		*orphan = (Orphan){lfirst_oid(cell), GetCurrentSubTransactionId()};
		orphans = lappend(orphans, orphan);
	}
	MemoryContextSwitchTo(caller);
}

/* The extension goes after all that depends on it. */
static void
on_object_access(ObjectAccessType access, Oid class, Oid object, int column, void *argument)
{
	if (next_access_hook != NULL)
		next_access_hook(access, class, object, column, argument);
	if (!watching || access != OAT_DROP)
		return;
	if (class == PolicyRelationId)
		note_policy(object);
	else if (class == ExtensionRelationId && object == get_extension_oid("eventloom", true))
		note_orphans();
}

/* Unless the table has since been dropped, or protected again. */
static void
close_table(Oid table)
{
	char *name = get_rel_name(table);
	CreatePolicyStmt *policy = makeNode(CreatePolicyStmt);
	A_Const *never = makeNode(A_Const);

	if (name == NULL || OidIsValid(get_relation_policy_oid(table, TENANT_POLICY, true)) ||
		OidIsValid(get_relation_policy_oid(table, CLOSING_POLICY, true)))
		return;

	never->val.boolval = *makeBoolean(false);
	never->location = -1;
	policy->policy_name = CLOSING_POLICY;
	policy->table = makeRangeVar(get_namespace_name(get_rel_namespace(table)), name, -1);
	policy->cmd_name = "all";
	policy->permissive = false;
	policy->qual = (Node *) never;
	CreatePolicy(policy);
	CommandCounterIncrement();
	ereport(WARNING,
			(errmsg("protected table %s.%s now shows no rows", policy->table->schemaname, name),
			 errhint("Protect it again, or drop its policy " CLOSING_POLICY
					 " to show the rows of all tenants.")));
}

/* Whoever may drop the extension need not own the tables. No code of theirs runs here. */
static void
close_orphans(void)
{
	ListCell *cell;
	Oid caller;
	int context;

	GetUserIdAndSecContext(&caller, &context);
	SetUserIdAndSecContext(BOOTSTRAP_SUPERUSERID, context | SECURITY_LOCAL_USERID_CHANGE);
	PushActiveSnapshot(GetTransactionSnapshot());
	foreach(cell, orphans)
		close_table(((Orphan *) lfirst(cell))->table);
	PopActiveSnapshot();
	SetUserIdAndSecContext(caller, context);
}

static void
on_transaction(XactEvent event, void *argument)
{
	if (orphans != NIL && (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE))
		close_orphans();
	watching = false;
	stripped = orphans = NIL;
}

static void
on_subtransaction(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *argument)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		while (orphans != NIL && ((Orphan *) llast(orphans))->dropped_in >= id)
			orphans = list_delete_last(orphans);
}

/* _begin_drop(): a statement starts that could drop the extension */
Datum
eventloom_begin_drop(PG_FUNCTION_ARGS)
{
	static bool hooked;

	if (!hooked)
	{
		RegisterXactCallback(on_transaction, NULL);
		RegisterSubXactCallback(on_subtransaction, NULL);
		next_access_hook = object_access_hook;
		object_access_hook = on_object_access;
		hooked = true;
	}
	watching = true;
	stripped = NIL;
	PG_RETURN_VOID();
}
