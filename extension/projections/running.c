/*
 * running.c
 *		SQL: run_projections and apply_projections, and what builds an inline projection.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "log/append.h"
#include "log/on_commit.h"
#include "log/queue.h"
#include "projections/catch_up.h"
#include "projections/finder.h"
#include "projections/inline.h"
#include "projections/runner.h"
#include "projections/turn.h"
#include "tenancy/scope.h"
#include "timers/fire.h"

PG_FUNCTION_INFO_V1(eventloom_run_projections);
PG_FUNCTION_INFO_V1(eventloom_apply_projections);
PG_FUNCTION_INFO_V1(eventloom_lock_appends);
PG_FUNCTION_INFO_V1(eventloom_build_inline);

#define MAX_ROUNDS 100

Datum
eventloom_run_projections(PG_FUNCTION_ARGS)
{
	turn_require_procedure(fcinfo, "run_projections()");
	SPI_connect_ext(SPI_OPT_NONATOMIC);
	SPI_commit();
	catch_up(&(CatchUp){0});

	/* In a restored database, this is what lets the background workers begin. */
	wakeup_at_commit(WAKEUP_RUNNERS, NULL);
	SPI_finish();
	PG_RETURN_VOID();
}

/* Returns whether there was anything to do. */
static bool
apply_round(void)
{
	bool worked = false;
	ListCell *source;
	ListCell *tenant;

	foreach(source, runner_sources())
	{
		const Projection *projection = lfirst(source);

		foreach(tenant,
				finder_tenants(projection, projection != NULL ? DT_NOEND : GetCurrentTimestamp()))
		{
			if (projection != NULL)
				worked |= batch_apply(lfirst(tenant), projection->name, projection->version);
			while (projection == NULL && fire_now(lfirst(tenant)) > 0)
				worked = true;
		}
	}
	return worked;
}

Datum
eventloom_apply_projections(PG_FUNCTION_ARGS)
{
	MemoryContext round =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom round", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(round);
	ListCell *cell;

	scope_require_access(ACCESS_ADMINISTER);
	PreventCommandIfReadOnly("apply_projections()");
	if (InSecurityRestrictedOperation() || scope_is_confined())
		ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
						errmsg("apply_projections() cannot be called from a handler")));

	/* As the commit would, and with the caller's rights: deferred triggers, then the queue. */
	AfterTriggerSetState(makeNode(ConstraintsSetStmt));
	foreach(cell, queue_is_in_use() ? queue_tenants() : NIL)
		on_commit_store_early(lfirst(cell));

	for (int rounds = 1; apply_round(); rounds++)
	{
		if (rounds > MAX_ROUNDS)
			ereport(ERROR, (errcode(ERRCODE_STATEMENT_TOO_COMPLEX),
							errmsg("projections still have new events after %d rounds", MAX_ROUNDS),
							errhint("Give the projection that appends a list of types.")));
		MemoryContextReset(round);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(round);
	PG_RETURN_VOID();
}

/* _lock_appends(tenant) */
Datum
eventloom_lock_appends(PG_FUNCTION_ARGS)
{
	(void) append_lock_tenant(PG_GETARG_TEXT_PP(0));
	PG_RETURN_VOID();
}

/* _build_inline(tenant, name, version, after) */
Datum
eventloom_build_inline(PG_FUNCTION_ARGS)
{
	text *tenant = PG_GETARG_TEXT_PP(0);
	TenantState state = append_lock_tenant(tenant);
	Projection *projection =
		projections_find(PROJECTION_INLINE, PG_GETARG_TEXT_PP(1), PG_GETARG_INT32(2));

	if (projection != NULL && (state == TENANT_UNKNOWN || states_allow(state, ACTION_WRITE)))
		inline_build(tenant, projection, call_number_or(fcinfo, 3, "after", 0));
	PG_RETURN_VOID();
}
