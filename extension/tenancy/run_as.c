/*
 * run_as.c
 *		The one way to run other people's code: with their rights, and in one tenant.
 *
 * Handlers, the triggers that a deletion fires and the validator's fixes all run
 * this way. The session may be a superuser's, so the role and the search_path are
 * fixed, and the operation is restricted, as for the index functions that VACUUM
 * calls: the code can leave nothing behind for the session to run later, be it a
 * setting, a temporary object or a deferred trigger. Nor can it fire the triggers
 * that the session has deferred.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"

#include "tenancy/run_as.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_make_constraints_immediate);

static ProcessUtility_hook_type next_utility_hook;

/* A table with a deferrable trigger that has events waiting, or InvalidOid. */
static Oid
table_with_pending_triggers(void)
{
	Relation triggers = table_open(TriggerRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(triggers, InvalidOid, false, NULL, 0, NULL);
	Oid table = InvalidOid;
	HeapTuple row;

	while (!OidIsValid(table) && (row = systable_getnext(scan)) != NULL)
	{
		Form_pg_trigger trigger = (Form_pg_trigger) GETSTRUCT(row);

		CHECK_FOR_INTERRUPTS();
		if (trigger->tgdeferrable && AfterTriggerPendingOnRel(trigger->tgrelid))
			table = trigger->tgrelid;
	}
	systable_endscan(scan);
	table_close(triggers, AccessShareLock);
	return table;
}

static void
refuse_pending_triggers(void)
{
	Oid table = table_with_pending_triggers();

	if (OidIsValid(table))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE),
						errmsg("table \"%s\" has pending trigger events, which would fire with "
							   "another role's rights",
							   get_rel_name(table)),
						errhint("Commit first, or run SET CONSTRAINTS ALL IMMEDIATE yourself.")));
}

/* Restricted code cannot defer a trigger, so any that is pending is its caller's. */
static void
on_utility(PlannedStmt *statement, const char *query, bool read_only_tree,
		   ProcessUtilityContext context, ParamListInfo parameters, QueryEnvironment *environment,
		   DestReceiver *destination, QueryCompletion *completion)
{
	if (InSecurityRestrictedOperation() && IsA(statement->utilityStmt, ConstraintsSetStmt) &&
		!castNode(ConstraintsSetStmt, statement->utilityStmt)->deferred)
		refuse_pending_triggers();
	next_utility_hook(statement, query, read_only_tree, context, parameters, environment,
					  destination, completion);
}

static void
set_option(const char *name, const char *value)
{
	set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

RunAs
run_as_begin(Oid role, const text *tenant, const char *search_path)
{
	RunAs previous;

	/* Only now, so that a session that runs nobody's code pays nothing. */
	if (next_utility_hook == NULL)
	{
		next_utility_hook =
			ProcessUtility_hook != NULL ? ProcessUtility_hook : standard_ProcessUtility;
		ProcessUtility_hook = on_utility;
	}

	/* The caller's flags are left out: one of them would lift the policies. */
	GetUserIdAndSecContext(&previous.caller, &previous.context);
	SetUserIdAndSecContext(role, SECURITY_LOCAL_USERID_CHANGE | SECURITY_RESTRICTED_OPERATION);
	previous.setting_level = NewGUCNestLevel();
	if (tenant != NULL)
		scope_confine(tenant);
	else
		set_option("eventloom.tenant", "");
	set_option("search_path", search_path);
	if (!row_security)
		set_option("row_security", "on");
	return previous;
}

void
run_as_end(RunAs previous)
{
	AtEOXact_GUC(false, previous.setting_level);
	SetUserIdAndSecContext(previous.caller, previous.context);
}

void
run_as_make_constraints_immediate(void)
{
	refuse_pending_triggers();
	AfterTriggerSetState(makeNode(ConstraintsSetStmt));
}

Datum
eventloom_make_constraints_immediate(PG_FUNCTION_ARGS)
{
	run_as_make_constraints_immediate();
	PG_RETURN_VOID();
}
