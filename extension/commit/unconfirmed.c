/*
 * unconfirmed.c
 *		The commits that the synchronous standbys have not confirmed.
 *
 * Only the WAL knows them all. pg_xact has one position for 32 transactions,
 * and none for an ordinary commit whose wait was cancelled. Writers cannot be
 * asked to tell: COMMIT PREPARED and a subscription's worker run none of our
 * code. So a session reads the commit records after the standbys' position,
 * usually a page or two, and remembers them so as to read each only once.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/transam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogreader.h"
#include "storage/fd.h"
#include "utils/hsearch.h"

#include "commit/unconfirmed.h"

/* Between steps, the caller looks for interrupts and at the standbys. */
#define STEP_BYTES ((uint64) 256 * 1024)

#define MIN_COMMITS 256
#define MAX_COMMITS 16384

typedef struct Commit
{
	TransactionId writer;
	XLogRecPtr end;
} Commit;

/* What this process has read. Every commit that ends after `confirmed`, up to `covered`, is here.
 */
static struct
{
	XLogRecPtr confirmed;
	XLogRecPtr covered;
	XLogRecPtr next_record;
	HTAB *commits;
	long prune_at;		  /* a number of commits */
	XLogRecPtr pruned_to; /* `confirmed`, at the last pruning */
	Commit unlisted;	  /* beyond MAX_COMMITS: the oldest writer and the last end */
} known;

typedef struct WalSource
{
	XLogRecPtr flushed;
	TimeLineID timeline;
	bool exhausted; /* a read went past `flushed` */
	int file;
	XLogSegNo segment;
} WalSource;

/* The server's own callback raises an error for a segment that has been removed. */
static int
read_page(XLogReaderState *reader, XLogRecPtr page, int needed, XLogRecPtr record, char *buffer)
{
	WalSource *source = reader->private_data;
	XLogSegNo segment;

	source->exhausted = page + needed > source->flushed;
	if (source->exhausted)
		return -1;

	XLByteToSeg(page, segment, wal_segment_size);
	if (source->file < 0 || segment != source->segment)
	{
		char path[MAXPGPATH];

		if (source->file >= 0)
			CloseTransientFile(source->file);
		XLogFilePath(path, source->timeline, segment, wal_segment_size);
		source->file = OpenTransientFile(path, O_RDONLY | PG_BINARY);
		source->segment = segment;
	}
	if (source->file < 0 ||
		pg_pread(source->file, buffer, XLOG_BLCKSZ,
				 (off_t) XLogSegmentOffset(page, wal_segment_size)) != XLOG_BLCKSZ)
		return -1;
	return (int) Min(source->flushed - page, XLOG_BLCKSZ);
}

static void
forget_confirmed(void)
{
	HASH_SEQ_STATUS scan;
	Commit *commit;

	hash_seq_init(&scan, known.commits);
	while ((commit = hash_seq_search(&scan)) != NULL)
		if (commit->end <= known.confirmed)
			hash_search(known.commits, &commit->writer, HASH_REMOVE, NULL);
	known.pruned_to = known.confirmed;
	known.prune_at = Min(MIN_COMMITS + 2 * hash_get_num_entries(known.commits), MAX_COMMITS);
}

static void
remember(TransactionId writer, XLogRecPtr end)
{
	if (hash_get_num_entries(known.commits) < MAX_COMMITS)
	{
		((Commit *) hash_search(known.commits, &writer, HASH_ENTER, NULL))->end = end;
		return;
	}
	if (known.unlisted.end <= known.confirmed ||
		TransactionIdPrecedes(writer, known.unlisted.writer))
		known.unlisted.writer = writer;
	known.unlisted.end = end;
}

static void
remember_if_commit(XLogReaderState *reader)
{
	uint8 kind = XLogRecGetInfo(reader) & XLOG_XACT_OPMASK;
	xl_xact_parsed_commit commit;

	if (XLogRecGetRmid(reader) != RM_XACT_ID ||
		(kind != XLOG_XACT_COMMIT && kind != XLOG_XACT_COMMIT_PREPARED))
		return;
	ParseCommitRecord(XLogRecGetInfo(reader), (xl_xact_commit *) XLogRecGetData(reader), &commit);
	remember(kind == XLOG_XACT_COMMIT ? XLogRecGetXid(reader) : commit.twophase_xid,
			 reader->EndRecPtr);
	for (int i = 0; i < commit.nsubxacts; i++)
		remember(commit.subxacts[i], reader->EndRecPtr);
}

/* A standby can confirm half a record. Returns the start of that one, or invalid if unknown. */
static XLogRecPtr
first_unconfirmed_record(XLogReaderState *reader)
{
	XLogRecPtr start = XLogFindNextRecord(reader, known.confirmed);
	XLogRecord *record;
	char *problem;

	if (XLogRecPtrIsInvalid(start) || start == known.confirmed)
		return start;
	record = XLogReadRecord(reader, &problem);
	return record != NULL ? record->xl_prev : InvalidXLogRecPtr;
}

static bool
read_step(XLogReaderState *reader)
{
	WalSource *source = reader->private_data;
	XLogRecPtr start =
		known.next_record >= known.confirmed ? known.next_record : first_unconfirmed_record(reader);
	XLogRecPtr covered = known.covered;
	char *problem;

	if (XLogRecPtrIsInvalid(start))
		return false;
	XLogBeginRead(reader, start);
	while (XLogReadRecord(reader, &problem) != NULL)
	{
		remember_if_commit(reader);
		known.next_record = reader->EndRecPtr;
		known.covered = Max(known.covered, known.next_record);
		if (known.next_record - start >= STEP_BYTES)
			return true;
	}
	if (source->exhausted)
		known.covered = source->flushed;
	return known.covered > covered;
}

bool
unconfirmed_read_more(XLogRecPtr confirmed, XLogRecPtr flushed)
{
	WalSource source = {.file = -1};
	XLogReaderState *reader;
	bool advanced;

	/* Until a standby has answered since the server started, any commit may be unconfirmed. */
	if (XLogRecPtrIsInvalid(confirmed) || known.covered >= flushed)
		return false;

	if (known.commits == NULL)
		known.commits =
			hash_create("eventloom unconfirmed commits", MIN_COMMITS,
						&(HASHCTL){.keysize = sizeof(TransactionId), .entrysize = sizeof(Commit)},
						HASH_ELEM | HASH_BLOBS);
	known.confirmed = confirmed;
	if (hash_get_num_entries(known.commits) >= known.prune_at && confirmed > known.pruned_to)
		forget_confirmed();

	source.flushed = GetFlushRecPtr(&source.timeline);
	reader =
		XLogReaderAllocate(wal_segment_size, NULL, XL_ROUTINE(.page_read = read_page), &source);
	if (reader == NULL)
		return false;
	advanced = read_step(reader);
	XLogReaderFree(reader);
	if (source.file >= 0)
		CloseTransientFile(source.file);
	return advanced;
}

XLogRecPtr
unconfirmed_position(TransactionId writer, XLogRecPtr confirmed, XLogRecPtr flushed)
{
	const Commit *commit;

	if (known.commits == NULL)
		return flushed;

	/* An entry that is confirmed may be so old that it is another transaction's. */
	commit = hash_search(known.commits, &writer, HASH_FIND, NULL);
	if (commit != NULL && commit->end > confirmed)
		return Min(commit->end, flushed);
	if (known.covered < flushed)
		return flushed;
	if (known.unlisted.end > confirmed &&
		TransactionIdFollowsOrEquals(writer, known.unlisted.writer))
		return Min(known.unlisted.end, flushed);
	return confirmed;
}
