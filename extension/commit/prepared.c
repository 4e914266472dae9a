/*
 * prepared.c
 *		Keeps the posts of prepared transactions until those have ended.
 *
 * COMMIT PREPARED runs none of our code, and its session may not even have the
 * library. So PREPARE leaves notes, and whoever looks for work checks on them.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lwlock.h"
#include "storage/procarray.h"
#include "utils/timestamp.h"

#include "base/shared_memory.h"
#include "commit/agenda.h"
#include "commit/prepared.h"

#define NOTES 1024

/* The rest is for notes that stand for every tenant. */
#define NOTES_BY_TENANT 768

typedef struct Note
{
	Oid database;
	TransactionId transaction;
	char tenant[MAX_TENANT_BYTES + 1];
} Note;

typedef struct Notes
{
	LWLock lock;
	TimestampTz known_since;
	int count;
	Note notes[NOTES];
} Notes;

static Notes *shared;

static void
initialize(void *address)
{
	LWLockInitialize(&((Notes *) address)->lock, LWLockNewTrancheId());
}

static SharedRegion region = {"prepared", "0.2.0", sizeof(Notes), initialize};

void
prepared_init(void)
{
	shared_memory_reserve(&region);
}

static void
attach(void)
{
	if (shared == NULL)
		shared = shared_memory_attach(&region);
}

TimestampTz
prepared_known_since(void)
{
	TimestampTz since;

	attach();
	LWLockAcquire(&shared->lock, LW_EXCLUSIVE);

	/* Set this late, it also covers what a standby has replayed before its promotion. */
	if (shared->known_since == 0)
		shared->known_since = GetCurrentTimestamp();
	since = shared->known_since;
	LWLockRelease(&shared->lock);
	return since;
}

/* Of one database, or of all. Returns how many of those notes are left. */
static int
collect(Oid database)
{
	TransactionId checked = InvalidTransactionId;
	bool running = false;
	int kept = 0;
	int left = 0;

	LWLockAcquire(&shared->lock, LW_EXCLUSIVE);
	for (int i = 0; i < shared->count; i++)
	{
		Note *note = &shared->notes[i];

		if (OidIsValid(database) && note->database != database)
			continue;
		if (note->transaction != checked)
			running = TransactionIdIsInProgress(checked = note->transaction);
		left += running;
		if (running)
			continue;
		(void) agenda_deliver(note->database, AGENDA_EVERY_LIST, note->tenant, true);
		note->database = InvalidOid;
	}
	for (int i = 0; i < shared->count; i++)
		if (OidIsValid(shared->notes[i].database) && kept++ != i)
			shared->notes[kept - 1] = shared->notes[i];
	shared->count = kept;
	LWLockRelease(&shared->lock);
	return left;
}

bool
prepared_collect(void)
{
	attach();
	(void) agenda_attach();
	return shared->count > 0 && collect(MyDatabaseId) > 0;
}

void
prepared_make_room(void)
{
	(void) prepared_known_since();
	if (shared->count > NOTES_BY_TENANT / 4)
		(void) collect(InvalidOid);
}

bool
prepared_note(TransactionId transaction, const char *tenant)
{
	bool by_tenant;

	LWLockAcquire(&shared->lock, LW_EXCLUSIVE);
	by_tenant = shared->count < NOTES_BY_TENANT;
	while (!by_tenant && shared->count > 0 &&
		   shared->notes[shared->count - 1].transaction == transaction)
		shared->count--;
	if (shared->count < NOTES)
	{
		Note *note = &shared->notes[shared->count++];

		*note = (Note){MyDatabaseId, transaction};
		strlcpy(note->tenant, by_tenant ? tenant : "", sizeof(note->tenant));
	}
	else
		shared->known_since = GetCurrentTimestamp();
	LWLockRelease(&shared->lock);
	return by_tenant;
}
