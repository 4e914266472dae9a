/*
 * worker.c
 *		A background worker that runs one database's async projections and timers.
 *
 * It leaves when the database has none, when the launcher needs its slot, and
 * when someone wants to drop, rename or copy the database. If it leaves work
 * behind, through an error too, it asks for a successor, for the time when that is due.
 */
#include "postgres.h"

#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "storage/lock.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "commit/agenda.h"
#include "commit/counters.h"
#include "projections/crew.h"
#include "projections/runner.h"
#include "projections/turn.h"
#include "projections/worker.h"
#include "store/privileged.h"

#define CHECK_MILLISECONDS 1000

/* Between rounds, so that a steady trickle of appends is handled in batches. */
#define REST_MILLISECONDS 5

PGDLLEXPORT void eventloom_worker_main(Datum database);

WorkerChores worker_chores_hook;

static volatile sig_atomic_t asked_to_leave;
static bool needs_successor;

BackgroundWorkerHandle *
worker_start(Oid database, WorkerKind kind)
{
	BackgroundWorkerHandle *handle;
	BackgroundWorker worker = {
		.bgw_name = "eventloom worker",
		.bgw_type = "eventloom worker",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = BGW_NEVER_RESTART,
		.bgw_library_name = "eventloom",
		.bgw_function_name = "eventloom_worker_main",
		.bgw_main_arg = ObjectIdGetDatum(database),
		.bgw_extra = {(char) kind},
		.bgw_notify_pid = MyProcPid,
	};

	return RegisterDynamicBackgroundWorker(&worker, &handle) ? handle : NULL;
}

static void
on_leave_signal(SIGNAL_ARGS)
{
	int saved_errno = errno;

	asked_to_leave = true;
	SetLatch(MyLatch);
	errno = saved_errno;
}

static void
before_exit(int code, Datum arg)
{
	crew_dismiss();
	if (needs_successor)
		counters_add(COUNTER_PROJECTION_WAKEUPS, 1);
}

/* DROP DATABASE and its kin take this lock, then give other sessions 5 s to go. */
static bool
database_is_wanted(void)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, MyDatabaseId, 0);
	return LockAcquire(&tag, RowExclusiveLock, false, true) == LOCKACQUIRE_NOT_AVAIL;
}

static bool
should_stay(bool woken)
{
	static Statement needed = {"SELECT eventloom._needs_worker($1)"};
	bool stay;

	turn_begin();
	stay = turn_lock_extension();
	if (stay)
	{
		bool has_chores = worker_chores_hook.are_needed(woken);

		stay = (DatumGetBool(privileged_value(&needed, ARGUMENTS(BOOL_ARGUMENT(woken))).value) ||
				has_chores) &&
			   !database_is_wanted();
	}
	if (stay)
		counters_attach();
	turn_commit();
	return stay;
}

/* Returns when there is next something to do. */
static TimestampTz
serve(WorkerKind kind)
{
	TimestampTz checked = GetCurrentTimestamp();

	for (;;)
	{
		WakeupTicket ticket = wakeup_ticket(WAKEUP_RUNNERS, NULL);
		TimestampTz next_time;
		TimestampTz now;

		if (ConfigReloadPending)
		{
			ConfigReloadPending = false;
			ProcessConfigFile(PGC_SIGHUP);
		}
		pgstat_report_activity(STATE_RUNNING, "running projections");
		next_time = runner_round();
		if (kind != WORKER_FURTHER)
		{
			TimestampTz next_chore = worker_chores_hook.do_some();

			next_time = Min(next_time, next_chore);
		}
		pgstat_report_stat(false);
		pgstat_report_activity(STATE_IDLE, NULL);
		if (asked_to_leave)
			return next_time;

		now = GetCurrentTimestamp();
		if (next_time > now)
		{
			TimestampTz until =
				Min(next_time, TimestampTzPlusMilliseconds(now, CHECK_MILLISECONDS));

			wakeup_nap(REST_MILLISECONDS);
			wakeup_sleep(ticket, TimestampDifferenceMilliseconds(GetCurrentTimestamp(), until));
		}
		if (TimestampDifferenceExceeds(checked, GetCurrentTimestamp(), CHECK_MILLISECONDS))
		{
			if (!should_stay(false))
				return next_time;
			if (kind != WORKER_FURTHER)
				crew_muster();
			checked = GetCurrentTimestamp();
		}
	}
}

void
eventloom_worker_main(Datum database)
{
	WorkerKind kind = (WorkerKind) MyBgworkerEntry->bgw_extra[0];
	TimestampTz next_time;

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	pqsignal(WORKER_LEAVE_SIGNAL, on_leave_signal);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnectionByOid(DatumGetObjectId(database), InvalidOid, 0);

	/* This is a superuser's session, and the database's owner can choose its path. */
	SetConfigOption("search_path", "pg_catalog, pg_temp", PGC_USERSET, PGC_S_OVERRIDE);

	/* That default is for clients, which can override it and append. */
	SetConfigOption("default_transaction_read_only", "off", PGC_USERSET, PGC_S_OVERRIDE);
	MemoryContextSwitchTo(TopMemoryContext);
	if (kind != WORKER_FURTHER)
		agenda_request_worker(0);
	if (!should_stay(kind == WORKER_WOKEN))
		return;

	needs_successor = true;
	before_shmem_exit(before_exit, (Datum) 0);
	if (kind != WORKER_FURTHER)
		crew_muster();
	next_time = serve(kind);
	needs_successor = next_time <= GetCurrentTimestamp();
	if (!needs_successor && next_time != DT_NOEND)
		agenda_request_worker(next_time);
}
