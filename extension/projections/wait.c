/*
 * wait.c
 *		Waits for a tenant's events, or for a projection to handle them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "commit/barrier.h"
#include "commit/wakeup.h"
#include "log/position.h"
#include "projections/wait.h"
#include "store/catalog.h"
#include "store/event_reader.h"
#include "store/privileged.h"
#include "tenancy/scope.h"

/* On a standby no commit wakes a waiter, so it looks more often. */
#define STANDBY_RECHECK_MILLISECONDS 20

typedef struct Wait
{
	const text *tenant;
	int64 offset;
	const pg_uuid_t *event_id; /* that the offset must have, or NULL */
	const text *name;		   /* of a projection */
	int32 version;
	int64 reached;
} Wait;

static void
refuse_pointless(const char *reason, const char *remedy)
{
	ereport(ERROR, (errcode(ERRCODE_INVALID_TRANSACTION_STATE),
					errmsg("waiting is pointless: %s", reason), errhint("%s", remedy)));
}

void
wait_require_new_snapshots(void)
{
	if (IsolationUsesXactSnapshot())
		refuse_pointless("at this isolation level the transaction cannot see later commits",
						 "Wait at READ COMMITTED, or before the transaction begins.");
}

/* It follows each look, so that an answer is never of a log that has been replaced meanwhile. */
static void
check_event(const Wait *wait)
{
	Snapshot snapshot;
	EventReader *reader;

	if (wait->event_id == NULL)
		return;
	snapshot = RegisterSnapshot(GetTransactionSnapshot());
	reader = event_reader_open(wait->tenant, snapshot);
	position_require_event(reader, wait->tenant, wait->offset, wait->event_id);
	event_reader_close(reader);
	UnregisterSnapshot(snapshot);
}

static void
wait_until(bool (*is_over)(Wait *wait), Wait *wait, WakeupTopic topic, long milliseconds)
{
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), milliseconds);
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom wait", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);

	for (;;)
	{
		WakeupTicket ticket = wakeup_ticket(topic, wait->tenant);
		long left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
		bool over;

		scope_require_readable(wait->tenant);
		over = is_over(wait);
		check_event(wait);
		if (over || left == 0)
			break;
		wait_require_new_snapshots();
		if (TransactionIdIsValid(GetTopTransactionIdIfAny()) &&
			tenants_lock_holder(wait->tenant) == GetTopTransactionIdIfAny())
			refuse_pointless("this transaction has appended, and holds the tenant's lock",
							 "Commit first.");
		MemoryContextReset(work);
		if (RecoveryInProgress())
			left = Min(left, STANDBY_RECHECK_MILLISECONDS);
		wakeup_sleep(ticket, Min(left, wakeup_recheck_interval));
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

static bool
has_events(Wait *wait)
{
	Snapshot snapshot = RegisterSnapshot(GetTransactionSnapshot());
	EventReader *reader = event_reader_open(wait->tenant, snapshot);
	const Event *head = event_reader_head(reader);
	TransactionId writer = head != NULL ? head->writer : InvalidTransactionId;
	bool found;

	wait->reached = head != NULL ? head->tenant_offset : 0;
	found = wait->reached > wait->offset;

	/* A consumer that finds nothing to read would come straight back. */
	if (found && wait->reached == event_reader_removed_through(reader))
	{
		event_reader_scan_log(reader, wait->offset + 1, wait->reached);
		found = event_reader_next(reader) != NULL;
	}
	event_reader_close(reader);
	UnregisterSnapshot(snapshot);
	barrier_wait(writer);
	return found;
}

int64
wait_for_events(const text *tenant, int64 after_offset, const pg_uuid_t *event_id,
				long milliseconds)
{
	Wait wait = {tenant, after_offset, event_id};

	wait_until(has_events, &wait, WAKEUP_EVENTS, milliseconds);
	return wait.reached;
}

static void
keep_progress(void *progress, Datum *values, bool *nulls)
{
	*(Progress *) progress = (Progress){DatumGetInt64(values[0]), DatumGetBool(values[1])};
}

Progress
wait_current_progress(const text *tenant, const text *name, int32 version)
{
	static Statement query = {"SELECT * FROM eventloom._progress_in($1, $2, $3)"};
	Progress progress = {0};

	privileged_rows(&query,
					ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(name), INT4_ARGUMENT(version)),
					keep_progress, &progress);
	return progress;
}

/* The checkpoint passes a parked event. */
static bool
is_held(const Wait *wait)
{
	static Statement query = {"SELECT eventloom._is_held($1, $2, $3, $4)"};

	return catalog_storage_format() != STORAGE_FORMAT_0_1 &&
		   DatumGetBool(privileged_value(&query, ARGUMENTS(TEXT_ARGUMENT(wait->tenant),
														   TEXT_ARGUMENT(wait->name),
														   INT4_ARGUMENT(wait->version),
														   INT8_ARGUMENT(wait->offset)))
							.value);
}

static bool
has_handled(Wait *wait)
{
	Progress progress = wait_current_progress(wait->tenant, wait->name, wait->version);

	wait->reached = progress.checkpoint;
	if (progress.checkpoint >= wait->offset && is_held(wait))
	{
		wait->reached = wait->offset - 1;
		return true;
	}
	return progress.checkpoint >= wait->offset || progress.paused;
}

bool
wait_for_projection(const text *tenant, const text *name, int32 version, int64 offset,
					const pg_uuid_t *event_id, long milliseconds)
{
	Wait wait = {tenant, offset, event_id, name, version};

	wait_until(has_handled, &wait, WAKEUP_CHECKPOINTS, milliseconds);
	return wait.reached >= offset;
}
