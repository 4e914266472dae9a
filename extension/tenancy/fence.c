/*
 * fence.c
 *		Closes the protected tables of a copy in the state "moved" to deletes and reads.
 *
 * The tenant's policy checks the state, and declares a write intent, only for a
 * new row. A check in its USING clause would run for every row that is read, and
 * not at all once the rows are gone; and no policy applies to a foreign key's
 * action. So hooks on the executor check each statement once, for the tenant in
 * scope, and each action for the tenants whose rows it changes.
 *
 * Roles that bypass the policy pass here too, as does what runs under a trigger
 * guard: our own copying and removing of rows, and run_as_owner.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "executor/executor.h"
#include "lib/ilist.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "parser/parse_relation.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/name.h"
#include "store/catalog.h"
#include "tenancy/fence.h"
#include "tenancy/foreign_keys.h"
#include "tenancy/protect.h"
#include "tenancy/scope.h"
#include "tenancy/trigger_guard.h"
#include "tenancy/write_intent.h"

PG_FUNCTION_INFO_V1(eventloom_announce_fence);

/* A running action of a foreign key on a protected table. */
typedef struct Action
{
	dlist_node link;
	MemoryContextCallback on_end;
	ModifyTableState *change;
	ExecProcNodeMtd next_row; /* of the scan below `change` */
	char *tenant_column;
	text *last_tenant;
} Action;

bool (*fence_rows_travel_hook)(const text *tenant);

static ExecutorStart_hook_type next_start_hook;
static ExecutorFinish_hook_type next_finish_hook;
static dlist_head actions = DLIST_STATIC_INIT(actions);

/* True in the transaction that loaded the library: a statement may have started before that. */
static bool just_loaded;

/* Hashes of tenants that were found to live here, until _announce_fence changes the generation. */
static struct
{
	uint64 generation;
	uint64 hashes[1024];
} residents;

/* The last statement that started, if it has declared an intent to delete; and for whom. */
static struct
{
	const QueryDesc *query;
	char tenant[MAX_TENANT_BYTES + 1];
} declared;

/* NULL unless an application's table is protected. A policy's name alone could be anyone's. */
static const RowSecurityPolicy *
policy_of(Relation table)
{
	const RowSecurityPolicy *policy = protect_tenant_policy(table);
	Oid ours = policy != NULL ? get_namespace_oid("eventloom", true) : InvalidOid;

	if (!OidIsValid(ours) || RelationGetNamespace(table) == ours ||
		!SearchSysCacheExists3(PROCNAMEARGSNSP, CStringGetDatum("current_tenant"),
							   PointerGetDatum(buildoidvector(NULL, 0)), ObjectIdGetDatum(ours)))
		return NULL;
	return policy;
}

static bool
may_delete(const PlannedStmt *plan)
{
	return plan->commandType == CMD_DELETE || plan->commandType == CMD_MERGE ||
		   plan->hasModifyingCTE;
}

static uint64
tenant_hash(const char *name, size_t length)
{
	return hash_bytes_extended((const unsigned char *) name, (int) length, 0);
}

static uint64 *
resident_slot(uint64 hash)
{
	if (residents.generation != catalog_generation())
	{
		memset(&residents, 0, sizeof(residents));
		residents.generation = catalog_generation();
	}
	return &residents.hashes[hash % lengthof(residents.hashes)];
}

/* This is all that an ordinary read pays, so it looks nothing up. */
static bool
scope_is_resident(void)
{
	const char *tenant;
	uint64 hash;

	AcceptInvalidationMessages();
	tenant = scope_claimed();
	hash = tenant_hash(tenant, strlen(tenant));
	return *resident_slot(hash) == hash;
}

static bool
needs_check(const PlannedStmt *plan)
{
	for (int i = 0; i < list_length(plan->rtable); i++)
	{
		const RangeTblEntry *entry = list_nth(plan->rtable, i);
		Relation table;
		bool has_policy;
		bool passes;
		bool bound;

		/* The plan holds the lock. */
		table = entry->rtekind == RTE_RELATION ? RelationIdGetRelation(entry->relid) : NULL;
		if (table == NULL)
			continue;
		has_policy = protect_tenant_policy(table) != NULL;
		passes = has_policy && !may_delete(plan) && scope_is_resident();
		bound = has_policy && !passes && policy_of(table) != NULL &&
				check_enable_rls(entry->relid, InvalidOid, true) == RLS_ENABLED;
		RelationClose(table);
		if (passes || bound)
			return bound;
	}
	return false;
}

/* An unknown or deleted tenant's stray rows may go: nothing could bring them back. */
static void
check_deletion(const text *tenant)
{
	if (write_intent_declare(tenant) == TENANT_MOVED)
		states_refuse(tenant, TENANT_MOVED);
}

static void
check_read(const text *tenant)
{
	uint64 hash = tenant_hash(VARDATA_ANY(tenant), VARSIZE_ANY_EXHDR(tenant));
	uint64 *slot = resident_slot(hash);
	TenantState state = tenants_peek_state(tenant);

	if (state == TENANT_MOVED && fence_rows_travel_hook != NULL && fence_rows_travel_hook(tenant))
		states_refuse(tenant, state);

	/* A transaction that has written may have set this state, and yet roll back. */
	if (states_allow(state, ACTION_WRITE) && !TransactionIdIsValid(GetTopTransactionIdIfAny()))
		*slot = hash;
}

/* _announce_fence(): at the commit, every session forgets which tenants live here */
Datum
eventloom_announce_fence(PG_FUNCTION_ARGS)
{
	CacheInvalidateRelcacheByRelid(catalog_table_oid(TABLE_TENANTS));
	PG_RETURN_VOID();
}

/* A statement with no valid scope is left to the policy. */
static void
check_statement(const QueryDesc *query)
{
	text *tenant = needs_check(query->plannedstmt) ? scope_tenant_if_any() : NULL;

	if (tenant == NULL)
		return;
	if (!may_delete(query->plannedstmt))
		check_read(tenant);
	else if (declared.query != query || !name_is(tenant, declared.tenant))
	{
		check_deletion(tenant);
		declared.query = query;
		text_to_cstring_buffer(tenant, declared.tenant, sizeof(declared.tenant));
	}
}

/* The tenant of the row that the scan has found for the action, or NULL. */
static text *
tenant_of_row(const Action *action, TupleTableSlot *found)
{
	ModifyTableState *change = action->change;
	ResultRelInfo *target = change->resultRelInfo;
	TupleTableSlot *row;
	Datum value;
	Oid output;
	int column;
	bool null;
	bool varlena;

	if (AttributeNumberIsValid(change->mt_resultOidAttno))
	{
		value = ExecGetJunkAttribute(found, (AttrNumber) change->mt_resultOidAttno, &null);
		target = ExecLookupResultRelByOid(change, DatumGetObjectId(value), false, false);
	}
	if (target->ri_RelationDesc->rd_rel->relkind != RELKIND_RELATION)
		return NULL;
	column = attnameAttNum(target->ri_RelationDesc, action->tenant_column, false);
	row = ExecGetTriggerOldSlot(change->ps.state, target);
	value = ExecGetJunkAttribute(found, target->ri_RowIdAttNo, &null);
	if (!table_tuple_fetch_row_version(target->ri_RelationDesc,
									   (ItemPointer) DatumGetPointer(value), SnapshotAny, row))
		elog(ERROR, "could not fetch the row that a foreign key acts on");
	value = slot_getattr(row, column, &null);
	if (null)
		return NULL;
	getTypeOutputInfo(attnumTypeId(target->ri_RelationDesc, column), &output, &varlena);
	return cstring_to_text(OidOutputFunctionCall(output, value));
}

/* Takes the place of the scan's own function. */
static TupleTableSlot *
next_checked_row(PlanState *scan)
{
	Action *action = NULL;
	TupleTableSlot *found;
	dlist_iter each;

	dlist_foreach(each, &actions)
	{
		action = dlist_container(Action, link, each.cur);
		if (outerPlanState(action->change) == scan)
			break;
	}
	if (action == NULL)
		elog(ERROR, "a watched scan has no foreign key action");
	found = action->next_row(scan);
	if (!TupIsNull(found))
	{
		MemoryContext query = MemoryContextSwitchTo(GetPerTupleMemoryContext(scan->state));
		text *tenant = tenant_of_row(action, found);

		MemoryContextSwitchTo(query);
		if (tenant != NULL &&
			(action->last_tenant == NULL || !name_equals(tenant, action->last_tenant)))
		{
			check_deletion(tenant);
			if (action->last_tenant != NULL)
				pfree(action->last_tenant);
			action->last_tenant = DatumGetTextPCopy(PointerGetDatum(tenant));
		}
	}
	return found;
}

static void
forget_action(void *action)
{
	dlist_delete(&((Action *) action)->link);
}

/* The first column that the policy uses; NULL if it has been altered to use none. */
static char *
tenant_column_of(Relation table)
{
	const RowSecurityPolicy *policy = policy_of(table);
	Bitmapset *columns = NULL;
	int column;

	if (policy == NULL)
		return NULL;
	pull_varattnos((Node *) policy->qual, 1, &columns);
	column = bms_next_member(columns, -1) + FirstLowInvalidHeapAttributeNumber;
	return column > 0 ? get_attname(RelationGetRelid(table), (AttrNumber) column, false) : NULL;
}

/* An action runs as its table's owner, so the role that counts is the one that started it. */
static void
watch_action(QueryDesc *query)
{
	ModifyTableState *change = (ModifyTableState *) query->planstate;
	MemoryContext memory = query->estate->es_query_cxt;
	char *column;
	Action *action;

	if (!IsA(query->planstate, ModifyTableState) ||
		(query->operation != CMD_DELETE && query->operation != CMD_UPDATE))
		return;
	column = tenant_column_of(change->rootResultRelInfo->ri_RelationDesc);
	if (column == NULL ||
		(has_bypassrls_privilege(GetOuterUserId()) && !InSecurityRestrictedOperation()))
		return;

	action = MemoryContextAllocZero(memory, sizeof(Action));
	action->on_end = (MemoryContextCallback){.func = forget_action, .arg = action};
	action->change = change;
	action->next_row = outerPlanState(change)->ExecProcNodeReal;
	action->tenant_column = MemoryContextStrdup(memory, column);
	dlist_push_head(&actions, &action->link);
	MemoryContextRegisterResetCallback(memory, &action->on_end);
	ExecSetExecProcNode(outerPlanState(change), next_checked_row);
}

/* The server's checks of privileges come first. */
static void
on_executor_start(QueryDesc *query, int flags)
{
	MemoryContext caller;

	next_start_hook(query, flags);
	declared.query = NULL;
	if ((flags & EXEC_FLAG_EXPLAIN_ONLY) != 0 || trigger_guard_is_active())
		return;
	caller = MemoryContextSwitchTo(query->estate->es_query_cxt);
	if (foreign_keys_is_query(flags))
		watch_action(query);
	else
		check_statement(query);
	MemoryContextSwitchTo(caller);
}

/* A statement can set its own scope as it runs, so one that deletes is checked again. */
static void
on_executor_finish(QueryDesc *query)
{
	if ((just_loaded || may_delete(query->plannedstmt)) && !trigger_guard_is_active() &&
		!foreign_keys_is_query(query->estate->es_top_eflags))
	{
		MemoryContext caller = MemoryContextSwitchTo(query->estate->es_query_cxt);

		/* A portal that is being closed has no snapshot of its own any more. */
		PushActiveSnapshot(query->snapshot);
		check_statement(query);
		PopActiveSnapshot();
		MemoryContextSwitchTo(caller);
	}
	next_finish_hook(query);
}

static void
on_transaction_event(XactEvent event, void *argument)
{
	just_loaded = false;
}

void
fence_init(void)
{
	next_start_hook = ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	next_finish_hook = ExecutorFinish_hook != NULL ? ExecutorFinish_hook : standard_ExecutorFinish;
	ExecutorStart_hook = on_executor_start;
	ExecutorFinish_hook = on_executor_finish;
	just_loaded = IsTransactionState();
	if (just_loaded)
		RegisterXactCallback(on_transaction_event, NULL);
}
