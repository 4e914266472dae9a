/*
 * turn.c
 *		A runner's transactions, and one turn of a projection or of the timers in a tenant.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_extension.h"
#include "commands/extension.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "projections/turn.h"
#include "tenancy/scope.h"
#include "timers/fire.h"

/* In microseconds. The second keeps the cost of many blocked tenants small. */
#define PROBE_DELAY 25000
#define PROBE_DELAY_PER_TENANT 1000

static MemoryContext caller_memory;

/*
 * Whether this runs inside a session's CALL. Being in a background worker
 * does not rule that out: pg_cron makes its calls from one.
 */
static bool
has_caller(void)
{
	return SPI_inside_nonatomic_context();
}

void
turn_begin(void)
{
	caller_memory = CurrentMemoryContext;
	if (!has_caller())
	{
		SetCurrentStatementStartTimestamp();
		StartTransactionCommand();
	}
	XactIsoLevel = XACT_READ_COMMITTED;
	MemoryContextSwitchTo(CurTransactionContext);
	PushActiveSnapshot(GetTransactionSnapshot());

	/* As SET CONSTRAINTS ALL IMMEDIATE: users' code may not defer a trigger to the runner's commit.
	 */
	AfterTriggerSetState(makeNode(ConstraintsSetStmt));
}

/*
 * DROP EXTENSION locks the extension and then its tables, in an order that would
 * deadlock with a batch. With this lock it falls between two transactions.
 */
bool
turn_lock_extension(void)
{
	Oid extension = get_extension_oid("eventloom", true);

	if (!OidIsValid(extension))
		return false;
	LockDatabaseObject(ExtensionRelationId, extension, 0, AccessShareLock);
	return get_extension_oid("eventloom", true) == extension;
}

void
turn_commit(void)
{
	/* A commit leaves a little in the current context, which SPI_commit needs to outlast it. */
	static MemoryContext scratch;

	if (scratch == NULL)
		scratch = AllocSetContextCreate(TopMemoryContext, "eventloom commit", ALLOCSET_SMALL_SIZES);
	PopActiveSnapshot();
	MemoryContextSwitchTo(scratch);
	if (has_caller())
		SPI_commit();
	else
		CommitTransactionCommand();
	MemoryContextSwitchTo(caller_memory);
	MemoryContextReset(scratch);
}

static VisitResult
fire(Visit *visit, const Outlook *outlook)
{
	if (outlook->target != PG_INT64_MAX &&
		!fire_is_owed(cstring_to_text(visit->tenant), outlook->target))
		return VISIT_DONE;
	return fire_batch(visit);
}

VisitResult
turn_take(Visit *visit, const Projection *projection, Outlook *outlook)
{
	VisitResult result;

	CHECK_FOR_INTERRUPTS();
	outlook->retry_at = 0;
	turn_begin();
	if (visit_is_blocked(visit))
		result = VISIT_BUSY;
	else if (!turn_lock_extension())
		result = VISIT_DONE;
	else if (projection == NULL)
		result = fire(visit, outlook);
	else
		result = batch_run(visit, projection->name, projection->version, outlook);
	turn_commit();
	if (result != VISIT_BUSY)
		visit->setback.give_ways = 0;
	return result;
}

TimestampTz
turn_next_probe(int64 tenants)
{
	return GetCurrentTimestamp() + PROBE_DELAY + tenants * PROBE_DELAY_PER_TENANT;
}

void
turn_require_procedure(FunctionCallInfo fcinfo, const char *procedure)
{
	scope_require_access(ACCESS_ADMINISTER);
	PreventCommandIfReadOnly(procedure);
	if (fcinfo->context == NULL || !IsA(fcinfo->context, CallContext) ||
		((CallContext *) fcinfo->context)->atomic)
		ereport(ERROR, (errcode(ERRCODE_INVALID_TRANSACTION_TERMINATION),
						errmsg("%s commits, so it cannot run inside a transaction", procedure),
						errhint("CALL it on its own, with the driver's autocommit on.")));
}
