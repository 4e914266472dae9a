/*
 * launcher.c
 *		The background worker that gives databases their projection workers.
 *
 * It cannot look into a database, so it sends a worker, which leaves again if
 * there is nothing for it: when it first sees the database, when a commit there
 * asks for runners, when its last worker said, and at long intervals. If more
 * databases are due than there may be workers, they take turns.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "commit/agenda.h"
#include "commit/counters.h"
#include "projections/launcher.h"
#include "projections/turn.h"
#include "projections/worker.h"

#define LOOP_MILLISECONDS 500

/* The shortest turn, which is also the pause before a failed worker is replaced. */
#define TURN_MILLISECONDS 1000

/* Visits that nothing asked for are rarer the more databases there are. */
#define VISIT_MILLISECONDS 60000
#define VISIT_MILLISECONDS_PER_DATABASE 1000

typedef struct Database
{
	Oid oid;
	bool listed;
	BackgroundWorkerHandle *worker;
	TimestampTz started; /* of the last worker; 0 if none yet */
	uint64 wakeups;		 /* the counter at that time */
} Database;

PGDLLEXPORT void eventloom_launcher_main(Datum arg);

static int max_workers = 4;
static HTAB *databases;

void
launcher_init(void)
{
	BackgroundWorker launcher = {
		.bgw_name = "eventloom launcher",
		.bgw_type = "eventloom launcher",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = 1,
		.bgw_library_name = "eventloom",
		.bgw_function_name = "eventloom_launcher_main",
	};

	DefineCustomIntVariable("eventloom.max_workers", "How many databases may have workers at once.",
							"It takes effect if the library is preloaded.", &max_workers, 4, 0,
							1024, PGC_SIGHUP, 0, NULL, NULL, NULL);
	if (process_shared_preload_libraries_in_progress && !IsBinaryUpgrade)
		RegisterBackgroundWorker(&launcher);
}

static void
list_databases(void)
{
	Relation catalog;
	TableScanDesc scan;
	HeapTuple row;

	turn_begin();
	catalog = table_open(DatabaseRelationId, AccessShareLock);
	scan = table_beginscan_catalog(catalog, 0, NULL);
	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_database form = (Form_pg_database) GETSTRUCT(row);
		Database *database;
		bool known;

		/* A limit below -1 marks a database whose drop was interrupted. */
		if (!form->datallowconn || form->datistemplate || form->datconnlimit < -1)
			continue;
		database = hash_search(databases, &form->oid, HASH_ENTER, &known);
		if (!known)
			*database = (Database){.oid = form->oid};
		database->listed = true;
	}
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
	turn_commit();
}

/* The first append counts too: in a restored database, it lets the timers begin. */
static uint64
wakeups(const Database *database)
{
	return counters_read_database(database->oid, COUNTER_PROJECTION_WAKEUPS) +
		   (counters_read_database(database->oid, COUNTER_EVENTS) > 0);
}

static bool
is_wanted(const Database *database, TimestampTz now)
{
	TimestampTz requested = agenda_worker_requested(database->oid);

	return wakeups(database) != database->wakeups || (requested != 0 && requested <= now);
}

static int
longest_waiting_first(const ListCell *a, const ListCell *b)
{
	const Database *first = lfirst(a);
	const Database *second = lfirst(b);
	int order = (wakeups(second) != second->wakeups) - (wakeups(first) != first->wakeups);

	return order != 0 ? order : timestamp_cmp_internal(first->started, second->started);
}

/* Sorts the databases into those with a worker and those due for one, and forgets dropped ones. */
static void
survey(List **served, List **due, TimestampTz now)
{
	int64 visit =
		VISIT_MILLISECONDS + VISIT_MILLISECONDS_PER_DATABASE * hash_get_num_entries(databases);
	HASH_SEQ_STATUS scan;
	Database *database;
	pid_t pid;

	hash_seq_init(&scan, databases);
	while ((database = hash_seq_search(&scan)) != NULL)
	{
		int64 pause = is_wanted(database, now) ? TURN_MILLISECONDS : visit;

		if (database->worker != NULL &&
			GetBackgroundWorkerPid(database->worker, &pid) == BGWH_STOPPED)
		{
			pfree(database->worker);
			database->worker = NULL;
		}
		if (database->worker != NULL)
			*served = lappend(*served, database);
		else if (!database->listed)
			hash_search(databases, &database->oid, HASH_REMOVE, NULL);
		else if (now >= TimestampTzPlusMilliseconds(database->started, pause))
			*due = lappend(*due, database);
		database->listed = false;
	}
}

static void
assign_workers(void)
{
	TimestampTz now = GetCurrentTimestamp();
	List *served = NIL;
	List *due = NIL;
	int surplus;
	ListCell *cell;

	survey(&served, &due, now);
	list_sort(due, longest_waiting_first);
	surplus = list_length(served) - max_workers;
	foreach(cell, due)
	{
		Database *database = lfirst(cell);
		uint64 seen = wakeups(database);

		if (surplus < 0)
			database->worker =
				worker_start(database->oid, seen != 0 ? WORKER_WOKEN : WORKER_VISITING);
		if (database->worker != NULL)
		{
			database->started = now;
			database->wakeups = seen;
		}
		surplus = database->worker != NULL ? surplus + 1 : Max(surplus, 0) + 1;
	}

	foreach(cell, served)
	{
		Database *database = lfirst(cell);
		pid_t pid;

		if (surplus > 0 && TimestampDifferenceExceeds(database->started, now, TURN_MILLISECONDS) &&
			GetBackgroundWorkerPid(database->worker, &pid) == BGWH_STARTED)
		{
			kill(pid, WORKER_LEAVE_SIGNAL);
			surplus--;
		}
	}
	list_free(served);
	list_free(due);
}

/* The next launcher would not know of them, and would start a second set. */
static void
stop_workers(int code, Datum arg)
{
	HASH_SEQ_STATUS scan;
	Database *database;

	hash_seq_init(&scan, databases);
	while ((database = hash_seq_search(&scan)) != NULL)
		if (database->worker != NULL)
			TerminateBackgroundWorker(database->worker);
}

void
eventloom_launcher_main(Datum arg)
{
	HASHCTL table = {.keysize = sizeof(Oid), .entrysize = sizeof(Database)};

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	MemoryContextSwitchTo(TopMemoryContext);
	databases = hash_create("eventloom databases", 64, &table, HASH_ELEM | HASH_BLOBS);
	before_shmem_exit(stop_workers, (Datum) 0);

	for (;;)
	{
		if (ConfigReloadPending)
		{
			ConfigReloadPending = false;
			ProcessConfigFile(PGC_SIGHUP);
		}
		list_databases();
		assign_workers();
		wakeup_nap(LOOP_MILLISECONDS);
	}
}
