/*
 * barrier.c
 *		The read barrier: no event is handed out before it is durable.
 *
 * Group commit makes rows visible before their commit record is flushed. For
 * the local flush, pg_xact knows the position to reach; when it has forgotten
 * it, the page was written out, and that flushed the WAL first.
 *
 * The wait for synchronous standbys comes after that, and is in standbys.c.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "fmgr.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "storage/lwlock.h"

#include "base/compat.h"
#include "commit/barrier.h"
#include "commit/standbys.h"

PG_FUNCTION_INFO_V1(eventloom_durable);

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
		standbys_wait(writer);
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
