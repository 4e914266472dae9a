/*
 * group_commit.c
 *		Release the tenant's lock first, flush and acknowledge afterwards.
 *
 * A lock held through the WAL flush would allow one commit a flush. So a
 * transaction that appended commits asynchronously, and once its locks are
 * released, but before the client hears anything, does the flush and the
 * standby wait that its synchronous_commit asks for. The next writer's commit
 * record lies later in the WAL, so a crash cuts off only an unacknowledged
 * tail. Readers are kept from that tail by barrier.c.
 *
 * PREPARE TRANSACTION has its own pre-commit event and stays ordinary.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "commands/async.h"
#include "miscadmin.h"
#include "replication/syncrep.h"
#include "utils/guc.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "commit/counters.h"
#include "commit/group_commit.h"
#include "commit/old_readers.h"
#include "commit/standbys.h"

typedef enum GroupCommitMode
{
	GROUP_COMMIT_OFF,
	GROUP_COMMIT_AUTO,
	GROUP_COMMIT_ALWAYS
} GroupCommitMode;

static const struct config_enum_entry mode_names[] = {
	{"off", GROUP_COMMIT_OFF, false},
	{"auto", GROUP_COMMIT_AUTO, false},
	{"always", GROUP_COMMIT_ALWAYS, false},
	{NULL, 0, false},
};

static int mode = GROUP_COMMIT_AUTO;

/* The current transaction; all zero between transactions. */
static struct
{
	bool joined;
	bool application_wrote;
	CommandId next_command; /* the command id that our last write left */
	TransactionId writer;	/* set at pre-commit, if there is anything to commit */
	bool deferred;			/* the flush is ours to do */
	int caller_level;		/* synchronous_commit, while we override it */
	bool committed;

	/* Set only if the server has synchronous standbys. */
	TransactionId oldest_running;
	bool reportable; /* to sessions of the 0.1.0 library */
} current;

/*
 * Every write uses up a command id, logged or not, and no read does. So the
 * application wrote if the counter has moved since our last write.
 */
static void
notice_application_writes(void)
{
	CommandCounterIncrement();
	if (GetCurrentCommandId(false) != current.next_command)
		current.application_wrote = true;
}

void
group_commit_join(void)
{
	counters_attach();
	current.joined = true;
}

void
group_commit_begin_own_writes(void)
{
	notice_application_writes();
}

void
group_commit_end_own_writes(void)
{
	CommandCounterIncrement();
	current.next_command = GetCurrentCommandId(false);
}

/*
 * Whether the transaction has run NOTIFY, LISTEN or UNLISTEN. The server tells
 * that only by refusing to prepare it, in a function that does nothing else.
 */
static bool
uses_notifications(void)
{
	MemoryContext memory = CurrentMemoryContext;
	uint32 holdoffs = InterruptHoldoffCount;
	volatile bool refused = false;

	PG_TRY();
	{
		AtPrepare_Notify();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(memory);
		FlushErrorState();
		InterruptHoldoffCount = holdoffs;
		refused = true;
	}
	PG_END_TRY();
	return refused;
}

static bool
should_defer_flush(void)
{
	/*
	 * "off" has no flush to defer. "remote_apply" must be in force when the
	 * commit record is written, or standbys would not report its replay.
	 */
	if (mode == GROUP_COMMIT_OFF || synchronous_commit == SYNCHRONOUS_COMMIT_OFF ||
		synchronous_commit == SYNCHRONOUS_COMMIT_REMOTE_APPLY)
		return false;
	if (standbys_configured() && !current.reportable)
		return false;
	notice_application_writes();

	/* A listener can hear a notification as soon as the commit is visible, and has no barrier. */
	return (mode == GROUP_COMMIT_ALWAYS || !current.application_wrote) && !uses_notifications();
}

static void
before_commit(void)
{
	current.writer = GetTopTransactionIdIfAny();
	if (!TransactionIdIsValid(current.writer))
		return;
	if (standbys_configured())
	{
		standbys_attach();
		current.oldest_running = RecentXmin;
		current.reportable = old_readers_attach();
	}
	if (should_defer_flush())
	{
		current.deferred = true;
		current.caller_level = synchronous_commit;
		synchronous_commit = SYNCHRONOUS_COMMIT_OFF;
	}
}

static void
on_transaction_event(XactEvent event, void *arg)
{
	if (!current.joined)
		return;

	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
			before_commit();
			break;
		case XACT_EVENT_COMMIT:
		case XACT_EVENT_ABORT:
		case XACT_EVENT_PREPARE:
			if (current.deferred)
				synchronous_commit = current.caller_level;
			current.committed = event == XACT_EVENT_COMMIT && TransactionIdIsValid(current.writer);
			if (!current.committed)
				memset(&current, 0, sizeof(current));
			break;
		default:
			break;
	}
}

/* Runs inside CommitTransaction, with interrupts held. It must not fail. */
static void
on_resource_release(ResourceReleasePhase phase, bool is_commit, bool is_top_level, void *arg)
{
	XLogRecPtr commit_end = XactLastCommitEnd;
	bool deferred = current.deferred;
	TransactionId oldest_running = current.oldest_running;

	if (!current.committed || phase != RESOURCE_RELEASE_AFTER_LOCKS || !is_top_level)
		return;

	if (current.reportable)
		old_readers_report_commit(current.writer, commit_end);
	memset(&current, 0, sizeof(current));
	if (deferred)
	{
		XLogFlush(commit_end);
		SyncRepWaitForLSN(commit_end, true);
		counters_add(COUNTER_GROUP_COMMITS, 1);
	}
	if (TransactionIdIsValid(oldest_running))
		standbys_advance_horizon(oldest_running, commit_end);
}

void
group_commit_init(void)
{
	DefineCustomEnumVariable(
		"eventloom.group_commit", "Releases a tenant's lock before the commit is flushed.",
		"\"auto\" does so when the transaction wrote nothing but events.", &mode, GROUP_COMMIT_AUTO,
		mode_names, PGC_USERSET, 0, NULL, NULL, NULL);
	RegisterXactCallback(on_transaction_event, NULL);
	RegisterResourceReleaseCallback(on_resource_release, NULL);
}
