/*
 * batch.c
 *		One step of one async projection in one tenant.
 *
 * The checkpoint's row is locked first, and moved in the same transaction as
 * the handler writes, so each event takes effect once. The whole batch shares a
 * subtransaction. If an event fails, that is rolled back and the events before
 * it are handled again, so that the checkpoint stops just short of the failure.
 */
#include "postgres.h"

#include "commands/trigger.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "base/subtransaction.h"
#include "commit/barrier.h"
#include "commit/wakeup.h"
#include "projections/batch.h"
#include "projections/handler.h"
#include "store/event_reader.h"
#include "store/privileged.h"
#include "tenancy/write_intent.h"

/* How long other tenants wait for a busy one. */
#define BATCH_MILLISECONDS 50

static int max_attempts = 5;
static int first_retry_delay = 200;

void
batch_init(void)
{
	DefineCustomIntVariable(
		"eventloom.projection_attempts",
		"How often a handler is tried on an event before its projection pauses.", NULL,
		&max_attempts, 5, 1, 100, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("eventloom.projection_retry_delay",
							"The wait after a handler's first failure on an event.",
							"It doubles with each attempt, up to an hour.", &first_retry_delay, 200,
							1, 3600 * 1000, PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
}

static void
run_handler(void *run)
{
	handler_run(run, GetActiveSnapshot());
}

/* Handles what it can. Returns the error of the event after run->reached, or NULL. */
static ErrorData *
handle_until_failure(HandlerRun *run, bool has_caller)
{
	int64 start = run->reached;
	ErrorData *failure = NULL;
	ErrorData *error;

	while (run->reached < run->up_to && (error = subtransaction_try(run_handler, run)) != NULL)
	{
		/*
		 * A cancel ends a session's CALL. In a background worker it is an operator's
		 * way to stop a handler that hangs, and counts as that handler's failure.
		 */
		if (error->sqlerrcode == ERRCODE_QUERY_CANCELED && has_caller)
			ReThrowError(error);
		failure = error;
		run->up_to = Min(run->reached, run->up_to - 1);
		run->reached = start;
		run->deadline = 0;
	}
	return failure;
}

static pg_uuid_t *
event_id_at(const text *tenant, int64 offset)
{
	EventReader *reader = event_reader_open(tenant, GetActiveSnapshot());
	const Event *event = event_reader_at(reader, offset);
	pg_uuid_t *id = palloc0(sizeof(pg_uuid_t));

	if (event != NULL)
		*id = event->event_id;
	event_reader_close(reader);
	return id;
}

static void
record_outcome(const HandlerRun *run, const ErrorData *failure)
{
	static Statement end = {"SELECT eventloom._end_batch($1, $2, $3, $4, $5, $6, $7, $8)"};
	const Projection *projection = run->projection;
	pg_uuid_t *id = failure != NULL ? event_id_at(run->tenant, run->reached + 1) : NULL;
	text *sqlstate =
		failure != NULL ? cstring_to_text(unpack_sql_state(failure->sqlerrcode)) : NULL;
	int attempts = DatumGetInt32(
		privileged_value(&end,
						 ARGUMENTS(TEXT_ARGUMENT(run->tenant), TEXT_ARGUMENT(projection->name),
								   INT4_ARGUMENT(projection->version), INT8_ARGUMENT(run->reached),
								   pointer_argument(UUIDOID, id), TEXT_ARGUMENT(sqlstate),
								   INT4_ARGUMENT(max_attempts), INT4_ARGUMENT(first_retry_delay)))
			.value);

	wakeup_at_commit(WAKEUP_CHECKPOINTS, run->tenant);
	if (failure == NULL)
		return;

	/* The handler's message may quote a payload, so only the server's log gets it. */
	ereport(attempts >= max_attempts ? WARNING : LOG,
			(errmsg("projection \"%.*s\" version %d %s in tenant \"%.*s\": offset " INT64_FORMAT
					" failed with SQLSTATE %.*s",
					NAME_FORMAT(projection->name), projection->version,
					attempts >= max_attempts ? "is paused" : "will retry", NAME_FORMAT(run->tenant),
					run->reached + 1, NAME_FORMAT(sqlstate)),
			 errdetail("The server log has the handler's message."),
			 errdetail_log("%s", failure->message)));
}

BatchResult
batch_run(const text *tenant, const text *name, int32 version, int64 target, bool has_caller)
{
	static Statement begin = {"SELECT eventloom._begin_batch($1, $2, $3)"};
	TenantState state = write_intent_declare(tenant);
	HandlerRun run = {.tenant = tenant};
	NullableDatum checkpoint;
	TransactionId writer;
	int64 head;

	if (!states_allow(state, ACTION_READ))
		return BATCH_DONE;

	/*
	 * As SET CONSTRAINTS ALL IMMEDIATE, for a handler may not defer a trigger to the
	 * runner's commit. The transaction has written nothing, so this fires none.
	 */
	AfterTriggerSetState(makeNode(ConstraintsSetStmt));
	checkpoint = privileged_value(
		&begin, ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(name), INT4_ARGUMENT(version)));
	run.projection = projections_find(PROJECTION_ASYNC, name, version);
	if (run.projection == NULL)
		return BATCH_DONE;
	if (checkpoint.isnull)
		return BATCH_BUSY;

	PushCopiedSnapshot(GetTransactionSnapshot());
	head = event_reader_head_offset(tenant, GetActiveSnapshot(), &writer);
	barrier_wait(writer);

	run.reached = DatumGetInt64(checkpoint.value);
	run.up_to = head;
	run.deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), BATCH_MILLISECONDS);
	record_outcome(&run, handle_until_failure(&run, has_caller));
	PopActiveSnapshot();
	return run.reached >= Min(head, target) ? BATCH_DONE : BATCH_PARTIAL;
}
