/*
 * rebuild.c
 *		SQL: rebuild_projection.
 *
 * One tenant after the other is cleared and caught up, so only one is without its rows at a
 * time. The clearing and the reset of the checkpoint share a transaction: whoever runs the
 * projection after an interruption completes that tenant.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "projections/catch_up.h"
#include "projections/handler_lookup.h"
#include "projections/turn.h"
#include "store/privileged.h"
#include "tenancy/run_as.h"
#include "tenancy/write_intent.h"

PG_FUNCTION_INFO_V1(eventloom_rebuild_projection);

#define REPORT_MILLISECONDS 2000

typedef struct Rebuild
{
	text *name;
	int32 version;
	text *only_tenant;
	bool partial; /* it may go ahead where events have been removed */
	List *tenants;
	int tenants_done;
	int64 events;
	int64 events_done; /* in those tenants */
	int64 reached;	   /* in the current one */
	int64 failing;
	TimestampTz reported;
} Rebuild;

static void
keep_tenant(void *rebuild, Datum *values, bool *nulls)
{
	((Rebuild *) rebuild)->tenants =
		lappend(((Rebuild *) rebuild)->tenants, DatumGetTextPCopy(values[0]));
}

static void
keep_totals(void *rebuild, Datum *values, bool *nulls)
{
	((Rebuild *) rebuild)->events = DatumGetInt64(values[0]);
	((Rebuild *) rebuild)->failing = DatumGetInt64(values[1]);
}

static void
query(Statement *statement, RowCallback keep, Rebuild *rebuild)
{
	privileged_rows(statement,
					ARGUMENTS(TEXT_ARGUMENT(rebuild->name), INT4_ARGUMENT(rebuild->version),
							  TEXT_ARGUMENT(rebuild->only_tenant)),
					keep, rebuild);
}

static void
report(void *state, int64 reached)
{
	Rebuild *rebuild = state;
	int64 done = rebuild->events_done + reached;

	rebuild->reached = reached;
	if (!TimestampDifferenceExceeds(rebuild->reported, GetCurrentTimestamp(), REPORT_MILLISECONDS))
		return;
	rebuild->reported = GetCurrentTimestamp();
	ereport(NOTICE, (errmsg("rebuilt %d of %d tenants, " INT64_FORMAT " of " INT64_FORMAT " events",
							rebuild->tenants_done, list_length(rebuild->tenants), done,
							Max(rebuild->events, done))));
}

static void
delete_rows(const Projection *projection, const text *tenant)
{
	static Statement deletion = {"SELECT eventloom._model_deletion($1, $2)"};
	char *statement = TextDatumGetCString(
		privileged_value(&deletion, ARGUMENTS(TEXT_ARGUMENT(projection->name),
											  INT4_ARGUMENT(projection->version)))
			.value);
	RunAs previous = run_as_begin(projection->owner, tenant, projection->search_path);

	SPI_connect();
	SPI_execute_with_args(statement, 1, (Oid[]){TEXTOID}, (Datum[]){PointerGetDatum(tenant)}, NULL,
						  false, 0);
	SPI_finish();
	run_as_end(previous);
}

static void
require_history(const Rebuild *rebuild, const text *tenant)
{
	static Statement check = {"SELECT eventloom._check_history($2, $3, $1, true)"};

	if (!rebuild->partial)
		privileged_value(&check, ARGUMENTS(PROGRESS_ARGUMENTS(tenant, rebuild)));
}

/* Returns the offset that this has reached: the head, for an inline projection. */
static int64
restart(const Rebuild *rebuild, const text *tenant)
{
	static Statement lock = {"SELECT eventloom.lock_projection($1, $2, $3)"};
	static Statement replay = {"SELECT eventloom.replay_projection($1, $2, $3)"};
	static Statement progress = {"SELECT p.checkpoint FROM eventloom._progress_in($1, $2, $3) p"};
	const Argument *arguments = ARGUMENTS(PROGRESS_ARGUMENTS(tenant, rebuild));
	const Projection *projection;

	/* It may have been deleted or moved since the start. */
	if (!turn_lock_extension() || !states_allow(write_intent_declare(tenant), ACTION_WRITE))
		return 0;
	privileged_value(&lock, arguments);
	projection = projections_find_any(rebuild->name, rebuild->version);

	/* Nothing is deleted that the handler could not make again. */
	handler_lookup_as_owner(projection);
	delete_rows(projection, tenant);
	privileged_value(&replay, arguments);
	require_history(rebuild, tenant);
	return DatumGetInt64(privileged_value(&progress, arguments).value);
}

/* rebuild_projection(name, version, tenant, partial) */
Datum
eventloom_rebuild_projection(PG_FUNCTION_ARGS)
{
	static Statement begin = {"SELECT eventloom._begin_rebuild($1, $2, $3)"};
	static Statement totals = {"SELECT * FROM eventloom._rebuild_totals($1, $2, $3)"};
	Rebuild rebuild = {.reported = GetCurrentTimestamp()};
	ListCell *cell;

	turn_require_procedure(fcinfo, "rebuild_projection()");
	SPI_connect_ext(SPI_OPT_NONATOMIC);
	rebuild.name = name_copy(call_name(fcinfo, 0, "name", MAX_LABEL_BYTES));
	rebuild.version = DatumGetInt32(call_required(fcinfo, 1, "version"));
	if (call_has(fcinfo, 2))
		rebuild.only_tenant = name_copy(call_name(fcinfo, 2, "tenant", MAX_TENANT_BYTES));
	rebuild.partial = DatumGetBool(call_required(fcinfo, 3, "partial"));
	query(&begin, keep_tenant, &rebuild);
	require_history(&rebuild, rebuild.only_tenant);
	query(&totals, keep_totals, &rebuild);
	SPI_commit();

	foreach(cell, rebuild.tenants)
	{
		turn_begin();
		rebuild.reached = restart(&rebuild, lfirst(cell));
		turn_commit();
		catch_up(&(CatchUp){rebuild.name, rebuild.version, lfirst(cell), report, &rebuild});
		rebuild.tenants_done++;
		rebuild.events_done += rebuild.reached;
		if (rebuild.tenants_done == list_length(rebuild.tenants))
			rebuild.reported = 0;
		report(&rebuild, 0);
	}

	turn_begin();
	if (turn_lock_extension())
		query(&totals, keep_totals, &rebuild);
	turn_commit();
	if (rebuild.failing > 0)
		ereport(WARNING, (errmsg_plural("the rebuild has left events out in %lld tenant",
										"the rebuild has left events out in %lld tenants",
										rebuild.failing, (long long) rebuild.failing),
						  errdetail("eventloom.projection_failures has them.")));
	SPI_finish();
	PG_RETURN_VOID();
}
