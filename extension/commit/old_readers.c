/*
 * old_readers.c
 *		Reports commits to the read barrier of the 0.1.0 library.
 *
 * Sessions with that library may run beside ours during an upgrade, and learn
 * only from this region what the synchronous standbys may lack. It has two
 * spans, each "writers from this id on may have committed up to this position".
 * Reports join the younger span, which replaces the older once the standbys
 * have that one.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog.h"
#include "storage/spin.h"

#include "base/shared_memory.h"
#include "commit/old_readers.h"
#include "commit/standbys.h"

typedef struct CommitSpan
{
	TransactionId oldest_writer; /* invalid: any writer */
	XLogRecPtr end;				 /* invalid: the span is empty */
} CommitSpan;

typedef struct Reports
{
	slock_t mutex;
	CommitSpan older;
	CommitSpan younger;
} Reports;

static void
initialize_reports(void *address)
{
	Reports *reports = address;

	SpinLockInit(&reports->mutex);

	/* Commits from before now were not reported. */
	if (!RecoveryInProgress())
		reports->older.end = GetFlushRecPtr(NULL);
}

static SharedRegion region = {"barrier", "0.1.0", sizeof(Reports), initialize_reports};

void
old_readers_init(void)
{
	shared_memory_reserve(&region);
}

bool
old_readers_attach(void)
{
	return shared_memory_try_attach(&region) != NULL;
}

void
old_readers_report_commit(TransactionId writer, XLogRecPtr commit_end)
{
	Reports *reports = region.address;
	CommitSpan *younger = &reports->younger;
	XLogRecPtr confirmed = standbys_flush_position();

	SpinLockAcquire(&reports->mutex);
	if (reports->older.end <= confirmed)
	{
		reports->older = *younger;
		younger->end = InvalidXLogRecPtr;
	}
	if (younger->end <= confirmed || NormalTransactionIdPrecedes(writer, younger->oldest_writer))
		younger->oldest_writer = writer;
	younger->end = Max(younger->end, commit_end);
	SpinLockRelease(&reports->mutex);
}
