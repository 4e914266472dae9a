/*
 * trigger_guard.c
 *		Keeps the triggers that an owner's statement fires from going further than the statement.
 *
 * A trigger is written for a session in one tenant, and leaves the tenant to the
 * policy. The policy does not bind a superuser's trigger, nor a BEFORE trigger
 * that a foreign key's action fires. And the AFTER triggers of such an action run
 * as the role that started it, whoever wrote them. None of that can be switched
 * off, so hooks on the executor watch for it, and refuse with LM009.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/namespace.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/plancache.h"
#include "utils/rel.h"
#include "utils/rls.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "tenancy/foreign_keys.h"
#include "tenancy/grants.h"
#include "tenancy/protect.h"
#include "tenancy/trigger_guard.h"

static TriggerGuard *active;
static ExecutorStart_hook_type next_start_hook;
static ExecutorEnd_hook_type next_end_hook;

static int
trigger_depth(void)
{
	return DatumGetInt32(OidFunctionCall0(F_PG_TRIGGER_DEPTH));
}

static bool
is_ours(Oid schema)
{
	return schema == get_namespace_oid("eventloom", false);
}

static bool
may_use_tenant(const text *tenant)
{
	Oid service = get_role_oid("eventloom_service", true);

	return !grants_are_needed() || grants_allow(tenant, GetUserId()) ||
		   (OidIsValid(service) && has_privs_of_role(GetUserId(), service));
}

/* A table in a statement that a trigger makes. */
static void
check_table(Relation table)
{
	const char *name = RelationGetRelationName(table);
	bool bound = check_enable_rls(RelationGetRelid(table), InvalidOid, true) == RLS_ENABLED;

	if (table->rd_rel->relpersistence == RELPERSISTENCE_TEMP)
		ereport(ERROR,
				(errcode(ERRCODE_GATE_REFUSED),
				 errmsg("a trigger would use the caller's temporary table \"%s\"", name),
				 errhint("Have the trigger's function name its tables with their schemas.")));
	if (protect_tenant_policy(table) == NULL)
		return;
	if (!is_ours(RelationGetNamespace(table)))
	{
		if (!bound)
			ereport(
				ERROR,
				(errcode(ERRCODE_GATE_REFUSED),
				 errmsg("a trigger would reach every tenant's rows in \"%s\"", name),
				 errdetail("It runs as \"%s\", and the policy does not bind that role here.",
						   GetUserNameFromId(GetUserId(), false)),
				 errhint(
					 "Give the trigger's table, and its function if that is SECURITY DEFINER, to an "
					 "ordinary role, or disable the trigger. Then call again.")));
	}
	else if (bound && active->tenant != NULL && !may_use_tenant(active->tenant))
		ereport(ERROR,
				(errcode(ERRCODE_TENANT_NOT_ALLOWED),
				 errmsg("a trigger of role \"%s\" may not read eventloom.%s in tenant \"%.*s\"",
						GetUserNameFromId(GetUserId(), false), name, NAME_FORMAT(active->tenant)),
				 errhint("Disable the trigger, and call again.")));
}

static void
check_tables(const PlannedStmt *plan)
{
	ListCell *cell;

	foreach(cell, plan->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);
		Relation table;

		if (entry->rtekind != RTE_RELATION)
			continue;
		table = relation_open(entry->relid, AccessShareLock);
		check_table(table);
		relation_close(table, NoLock);
	}
}

static bool
is_users_trigger(const Trigger *trigger)
{
	Oid schema = get_func_namespace(trigger->tgfoid);

	if (trigger->tgenabled == TRIGGER_FIRES_ON_ORIGIN &&
		SessionReplicationRole == SESSION_REPLICATION_ROLE_REPLICA)
		return false;
	return trigger->tgenabled != TRIGGER_DISABLED && schema != PG_CATALOG_NAMESPACE &&
		   !is_ours(schema);
}

/*
 * Refuses a trigger of another owner's table that would run with our role's
 * rights. In a foreign key's action only AFTER triggers would.
 */
static void
check_triggers(Relation table, CmdType command, bool only_after, bool has_rows)
{
	const TriggerDesc *triggers = table->trigdesc;

	if (triggers == NULL || has_privs_of_role(table->rd_rel->relowner, active->owner))
		return;
	for (int i = 0; i < triggers->numtriggers; i++)
	{
		const Trigger *trigger = &triggers->triggers[i];
		int16 type = trigger->tgtype;

		if (is_users_trigger(trigger) &&
			(command == CMD_UPDATE ? TRIGGER_FOR_UPDATE(type) : TRIGGER_FOR_DELETE(type)) &&
			(TRIGGER_FOR_AFTER(type) || !only_after) && (has_rows || !TRIGGER_FOR_ROW(type)))
			ereport(
				ERROR,
				(errcode(ERRCODE_GATE_REFUSED),
				 errmsg("trigger \"%s\" on \"%s\" would run as \"%s\", who does not own that table",
						trigger->tgname, RelationGetRelationName(table),
						GetUserNameFromId(active->owner, false)),
				 errdetail("A foreign key or a partition ties the table to one of that role's."),
				 errhint("Give the tables one owner, or disable the trigger. Then call again.")));
	}
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	bool guarded = active != NULL && !foreign_keys_is_query(flags);
	bool in_trigger = guarded && trigger_depth() > active->trigger_depth;
	ListCell *cell;

	if (in_trigger)
		check_tables(query->plannedstmt);
	next_start_hook(query, flags);
	if (guarded && !in_trigger && active->tenant != NULL)
		foreach(cell, query->estate->es_opened_result_relations)
			check_triggers(((ResultRelInfo *) lfirst(cell))->ri_RelationDesc, CMD_DELETE, false,
						   true);
}

/* The action is over, and the AFTER triggers that it queued have yet to fire. */
static void
check_action(const QueryDesc *query)
{
	bool has_rows = query->estate->es_processed > 0;
	ListCell *cell;

	foreach(cell, query->estate->es_opened_result_relations)
	{
		Relation table = ((ResultRelInfo *) lfirst(cell))->ri_RelationDesc;

		check_triggers(table, query->operation, true, has_rows);
		if (has_rows && active->knows_tables && protect_tenant_policy(table) != NULL &&
			trigger_depth() == active->trigger_depth + 1 &&
			!list_member_oid(active->unfinished_tables, RelationGetRelid(table)))
			ereport(ERROR, (errcode(ERRCODE_GATE_REFUSED),
							errmsg("a foreign key would change another tenant's rows in \"%s\"",
								   RelationGetRelationName(table)),
							errdetail("They refer to rows of tenant \"%.*s\".",
									  NAME_FORMAT(active->tenant)),
							errhint("Remove those references, and call again.")));
	}
}

static void
on_executor_end(QueryDesc *query)
{
	if (active != NULL && active->tenant != NULL && query->operation != CMD_SELECT &&
		foreign_keys_is_query(query->estate->es_top_eflags))
		check_action(query);
	next_end_hook(query);
}

static void
install_hooks(void)
{
	next_start_hook = ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	next_end_hook = ExecutorEnd_hook != NULL ? ExecutorEnd_hook : standard_ExecutorEnd;
	ExecutorStart_hook = on_executor_start;
	ExecutorEnd_hook = on_executor_end;
}

void
trigger_guard_run(TriggerGuard *guard, void (*work)(void *state), void *state)
{
	TriggerGuard *outer = active;

	if (next_start_hook == NULL)
		install_hooks();
	guard->owner = GetUserId();
	guard->trigger_depth = trigger_depth();
	active = guard;
	PG_TRY();
	{
		work(state);
	}
	PG_CATCH();
	{
		/* A statement that was refused has been planned, without the policy. */
		active = outer;
		ResetPlanCache();
		PG_RE_THROW();
	}
	PG_END_TRY();
	active = outer;
}

bool
trigger_guard_is_active(void)
{
	return active != NULL;
}

bool
trigger_guard_is_deleting(const text *tenant)
{
	return active != NULL && active->tenant != NULL && name_equals(active->tenant, tenant);
}
