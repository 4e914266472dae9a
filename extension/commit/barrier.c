/*
 * barrier.c
 *		The read barrier: no event is handed out before it is durable.
 *
 * Group commit makes rows visible before their commit record is flushed. For
 * the local flush, pg_xact knows the position to reach; when it has forgotten
 * it, the page was written out, and that flushed the WAL first.
 *
 * That is not enough for synchronous standbys: pg_xact forgets positions that
 * they have not received, and never learns those of ordinary commits whose
 * wait was cancelled. So while standbys are configured, writers also report
 * their commits here. Reports are merged into two spans, each "writers from
 * this id on may have committed up to this position". New reports join the
 * younger span, which replaces the older once the standbys have that one. A
 * reader of older events thus never waits, even for a standby that is down.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/lwlock.h"
#include "storage/spin.h"
#include "utils/guc.h"

#include "base/compat.h"
#include "base/shared_memory.h"
#include "commit/barrier.h"

PG_FUNCTION_INFO_V1(eventloom_durable);

typedef struct CommitSpan
{
	TransactionId oldest_writer; /* invalid: any writer */
	XLogRecPtr end;				 /* invalid: the span is empty */
} CommitSpan;

typedef struct Unconfirmed
{
	slock_t mutex;
	CommitSpan older;
	CommitSpan younger;
} Unconfirmed;

static Unconfirmed *unconfirmed;

static bool
standbys_configured(void)
{
	return max_wal_senders > 0 && SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0';
}

static XLogRecPtr
standbys_position(int mode)
{
	XLogRecPtr position;

	LWLockAcquire(SyncRepLock, LW_SHARED);
	position = WalSndCtl->lsn[mode];
	LWLockRelease(SyncRepLock);
	return position;
}

static void
initialize_unconfirmed(void *region)
{
	Unconfirmed *state = region;

	SpinLockInit(&state->mutex);

	/* Commits from before a restart may never have reached the standbys. */
	if (standbys_configured() && !RecoveryInProgress())
		state->older.end = GetFlushRecPtr(NULL);
}

void
barrier_attach(void)
{
	if (unconfirmed == NULL)
		unconfirmed =
			shared_memory_attach("barrier", "0.1.0", sizeof(Unconfirmed), initialize_unconfirmed);
}

void
barrier_report_commit(TransactionId writer, XLogRecPtr commit_end)
{
	CommitSpan *younger = &unconfirmed->younger;
	XLogRecPtr confirmed;

	if (!standbys_configured())
		return;
	confirmed = standbys_position(SYNC_REP_WAIT_FLUSH);

	SpinLockAcquire(&unconfirmed->mutex);
	if (unconfirmed->older.end <= confirmed)
	{
		unconfirmed->older = *younger;
		younger->end = InvalidXLogRecPtr;
	}
	if (younger->end <= confirmed || NormalTransactionIdPrecedes(writer, younger->oldest_writer))
		younger->oldest_writer = writer;
	younger->end = Max(younger->end, commit_end);
	SpinLockRelease(&unconfirmed->mutex);
}

/* The position that covers the writer's commit, if it may be unconfirmed. */
static XLogRecPtr
reported_position(TransactionId writer)
{
	CommitSpan spans[2];
	XLogRecPtr position = InvalidXLogRecPtr;

	barrier_attach();
	SpinLockAcquire(&unconfirmed->mutex);
	spans[0] = unconfirmed->older;
	spans[1] = unconfirmed->younger;
	SpinLockRelease(&unconfirmed->mutex);

	for (size_t i = 0; i < lengthof(spans); i++)
		if (TransactionIdFollowsOrEquals(writer, spans[i].oldest_writer))
			position = Max(position, spans[i].end);
	return position;
}

/*
 * A frozen row keeps its xmin, which may by now lie outside pg_xact at either
 * end. The lock keeps pg_xact from being truncated between test and look-up.
 */
static XLogRecPtr
asynchronous_commit_position(TransactionId writer)
{
	XLogRecPtr position = InvalidXLogRecPtr;

	if (!TransactionIdPrecedes(writer, ReadNextTransactionId()))
		return position;
	LWLockAcquire(XactTruncationLock, LW_SHARED);
	if (!TransactionIdPrecedes(writer, TransamVariables->oldestClogXid))
		position = TransactionIdGetCommitLSN(writer);
	LWLockRelease(XactTruncationLock);
	return position;
}

/*
 * SyncRepWaitForLSN is written for committers: it swallows a cancel, warns
 * that "the transaction" has committed locally, and returns. For a reader the
 * warning is wrong and the cancel must stay an error.
 */
static void
wait_for_standbys(XLogRecPtr position)
{
	int mode = synchronous_commit == SYNCHRONOUS_COMMIT_REMOTE_WRITE ? SYNC_REP_WAIT_WRITE
																	 : SYNC_REP_WAIT_FLUSH;
	int client_level = client_min_messages;

	if (position <= standbys_position(mode))
		return;

	CHECK_FOR_INTERRUPTS();
	HOLD_INTERRUPTS();
	client_min_messages = ERROR;
	SyncRepWaitForLSN(position, false);
	client_min_messages = client_level;
	RESUME_INTERRUPTS();

	/* It also returns early, with no interrupt, when standbys are no longer required. */
	if ((InterruptPending || ProcDiePending) && position > standbys_position(mode))
	{
		CHECK_FOR_INTERRUPTS();
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED),
						errmsg("canceling the wait for events to reach the synchronous standbys"),
						errhint("Check the standbys. To read events that a failover could lose, "
								"set synchronous_commit to \"local\".")));
	}
}

void
barrier_wait(TransactionId writer)
{
	XLogRecPtr position;

#ifdef EVENTLOOM_TEST_WITHOUT_BARRIER
	/* The crash test builds this variant to prove that it can fail. */
	return;
#endif

	/* A standby replays only what the primary has flushed. */
	if (!TransactionIdIsNormal(writer) || RecoveryInProgress() ||
		TransactionIdIsCurrentTransactionId(writer))
		return;

	position = asynchronous_commit_position(writer);
	if (!XLogRecPtrIsInvalid(position))
		XLogFlush(position);

	if (SyncRepRequested() && standbys_configured())
	{
		XLogRecPtr reported = reported_position(writer);

		if (reported > position)
		{
			position = reported;
			XLogFlush(position);
		}
		wait_for_standbys(position);
	}
}

void
barrier_include(Barrier *barrier, int64 tenant_offset, TransactionId writer)
{
	/* This transaction's own events say nothing about the ones before them. */
	if (tenant_offset > barrier->tenant_offset && !TransactionIdIsCurrentTransactionId(writer))
	{
		barrier->tenant_offset = tenant_offset;
		barrier->writer = writer;
	}
}

/* _durable(xmin): the read barrier, for the policy of a plain SELECT */
Datum
eventloom_durable(PG_FUNCTION_ARGS)
{
	TransactionId writer = DatumGetTransactionId(PG_GETARG_DATUM(0));
	TransactionId *passed = fcinfo->flinfo->fn_extra;

	if (passed == NULL)
		passed = fcinfo->flinfo->fn_extra =
			MemoryContextAllocZero(fcinfo->flinfo->fn_mcxt, sizeof(TransactionId));
	if (*passed != writer)
		barrier_wait(writer);
	*passed = writer;
	PG_RETURN_BOOL(true);
}
