/*
 * standbys.c
 *		A reader's wait for the synchronous standbys.
 *
 * Most reads are settled by the horizon: the standbys have every transaction
 * before it. For a later one, unconfirmed.c finds the position to wait for. The
 * horizon only saves work, so a process that cannot share it loses no safety.
 *
 * Readers poll. The server's queue is for committers: it asserts that no two
 * wait for one position, and turns a cancel into a warning.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/latch.h"
#include "storage/lwlock.h"
#include "storage/spin.h"
#include "utils/snapmgr.h"
#include "utils/wait_event.h"

#include "base/compat.h"
#include "base/shared_memory.h"
#include "commit/standbys.h"
#include "commit/unconfirmed.h"

/* Each pause is a quarter longer than the last, within these bounds. */
#define MIN_PAUSE_MICROSECONDS 50
#define MAX_PAUSE_MICROSECONDS 50000

/* Transaction ids have 64 bits here, as the horizon may rest through a wraparound. */
typedef struct Horizon
{
	slock_t mutex;
	uint64 current;
	uint64 next; /* takes over when the standbys have `next_position` */
	XLogRecPtr next_position;
} Horizon;

static void
initialize_horizon(void *address)
{
	SpinLockInit(&((Horizon *) address)->mutex);
}

static SharedRegion region = {"horizon", "0.2.0", sizeof(Horizon), initialize_horizon};
static Horizon *horizon;

void
standbys_init(void)
{
	shared_memory_reserve(&region);
}

void
standbys_attach(void)
{
	if (horizon == NULL)
		horizon = shared_memory_attach(&region);
}

bool
standbys_configured(void)
{
	return max_wal_senders > 0 && SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0';
}

/* How far the standbys are. */
typedef struct Confirmed
{
	XLogRecPtr flushed;
	XLogRecPtr wanted; /* written or flushed, as synchronous_commit asks */
	bool dismissed;	   /* a session learns that from its own settings only between statements */
} Confirmed;

static Confirmed
read_confirmed(void)
{
	int mode = synchronous_commit == SYNCHRONOUS_COMMIT_REMOTE_WRITE ? SYNC_REP_WAIT_WRITE
																	 : SYNC_REP_WAIT_FLUSH;
	Confirmed confirmed;

	LWLockAcquire(SyncRepLock, LW_SHARED);
	confirmed = (Confirmed){WalSndCtl->lsn[SYNC_REP_WAIT_FLUSH], WalSndCtl->lsn[mode],
							compat_standbys_dismissed()};
	LWLockRelease(SyncRepLock);
	return confirmed;
}

XLogRecPtr
standbys_flush_position(void)
{
	return read_confirmed().flushed;
}

/* The latest transaction that can have had this id. A frozen row's may be an earlier one. */
static uint64
widen(TransactionId id)
{
	uint64 next = U64FromFullTransactionId(ReadNextFullTransactionId());
	uint32 age = (uint32) next - id;

	return age <= next ? next - age : 0;
}

void
standbys_advance_horizon(TransactionId oldest_running, XLogRecPtr position)
{
	uint64 candidate = widen(oldest_running);
	XLogRecPtr confirmed = standbys_flush_position();

	SpinLockAcquire(&horizon->mutex);
	if (horizon->next_position <= confirmed)
	{
		horizon->current = Max(horizon->current, horizon->next);
		horizon->next = candidate;
		horizon->next_position = position;
	}
	if (position <= confirmed)
		horizon->current = Max(horizon->current, candidate);
	SpinLockRelease(&horizon->mutex);
}

static bool
is_before_horizon(TransactionId writer)
{
	uint64 current;

	SpinLockAcquire(&horizon->mutex);
	current = horizon->current;
	SpinLockRelease(&horizon->mutex);
	return widen(writer) < current;
}

/* A latch cannot time less than a millisecond, and a nearby standby answers sooner. */
static void
pause_for(long microseconds)
{
	if (microseconds < 1000)
	{
		pgstat_report_wait_start(WAIT_EVENT_SYNC_REP);
		pg_usleep(microseconds);
		pgstat_report_wait_end();
		return;
	}
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, microseconds / 1000,
					 WAIT_EVENT_SYNC_REP);
	ResetLatch(MyLatch);
}

static void
explain_wait(void *arg)
{
	errcontext("waiting for events to reach the synchronous standbys; "
			   "with synchronous_commit = local, reads do without them");
}

static void
check_for_interrupts(void)
{
	ErrorContextCallback context = {error_context_stack, explain_wait};

	error_context_stack = &context;
	CHECK_FOR_INTERRUPTS();
	error_context_stack = context.previous;
}

void
standbys_wait(TransactionId writer)
{
	XLogRecPtr position;
	long pause = MIN_PAUSE_MICROSECONDS;

	standbys_attach();
	if (is_before_horizon(writer))
		return;
	standbys_advance_horizon(RecentXmin, GetXLogInsertRecPtr());

	position = GetFlushRecPtr(NULL);
	for (;;)
	{
		Confirmed confirmed = read_confirmed();

		position = unconfirmed_position(writer, confirmed.flushed, position);
		if (position <= confirmed.wanted || confirmed.dismissed)
			return;
		if (!unconfirmed_read_more(confirmed.flushed, position))
		{
			pause_for(pause);
			pause = Min(pause + pause / 4, MAX_PAUSE_MICROSECONDS);
		}
		check_for_interrupts();
	}
}
