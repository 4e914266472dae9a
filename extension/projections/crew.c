/*
 * crew.c
 *		The further workers of a database, which its first one starts and ends.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "projections/crew.h"
#include "projections/worker.h"

#define MOST_WORKERS 64

static int workers_per_database = 1;
static BackgroundWorkerHandle *members[MOST_WORKERS - 1];

void
crew_init(void)
{
	DefineCustomIntVariable("eventloom.workers_per_database",
							"How many workers run a database's projections and timers.",
							"Each takes one of max_worker_processes.", &workers_per_database, 1, 1,
							MOST_WORKERS, PGC_SUSET, 0, NULL, NULL, NULL);
}

static void
keep(int count)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	for (int i = 0; i < MOST_WORKERS - 1; i++)
	{
		pid_t pid;
		BgwHandleStatus status =
			members[i] != NULL ? GetBackgroundWorkerPid(members[i], &pid) : BGWH_STOPPED;

		if (status == BGWH_STOPPED)
		{
			if (members[i] != NULL)
				pfree(members[i]);
			members[i] = i < count ? worker_start(MyDatabaseId, WORKER_FURTHER) : NULL;
		}
		else if (i >= count && status == BGWH_STARTED)
			kill(pid, WORKER_LEAVE_SIGNAL);
		else if (i >= count)
			TerminateBackgroundWorker(members[i]);
	}
	MemoryContextSwitchTo(caller);
}

void
crew_muster(void)
{
	keep(workers_per_database - 1);
}

void
crew_dismiss(void)
{
	keep(0);
}
