/*
 * visit.c
 *		Runs users' code for one tenant of the agenda, so that it cannot hold up the others.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/guc.h"

#include "commit/visit.h"

/* It doubles each time that a lock came free and another was in the way. */
#define FIRST_PATIENCE_MILLISECONDS 20
#define MAX_DOUBLINGS 4

static const Visit *running;
static const int64 *running_position;

/* The last table that was in the way. It is likely to be in the way of the list's next tenant. */
static AgendaKey table_key;
static LockWait table_lock;

/* Shared memory outlasts a process that ends with FATAL, but not a shutdown or a crash. */
static void
before_exit(int code, Datum arg)
{
	Visit visit;

	if (running == NULL)
		return;
	visit = *running;
	visit.setback.fatal_at = *running_position;
	agenda_return(&visit, 0);
}

static int
patience(const Visit *visit)
{
	if (table_key == visit->key && give_way_is_taken(&table_lock))
		return 1;
	if (table_key == visit->key)
		table_key = 0;
	return FIRST_PATIENCE_MILLISECONDS << Min(visit->setback.give_ways, MAX_DOUBLINGS);
}

typedef struct Work
{
	void (*function)(void *state);
	void *state;
} Work;

/* A short lock_timeout would make a failure of what is only a reason to give way. */
static void
run_without_timeout(void *argument)
{
	Work *work = argument;
	int level = NewGUCNestLevel();

	if (LockTimeout != 0)
		set_config_option("lock_timeout", "0", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
						  false);
	work->function(work->state);
	AtEOXact_GUC(true, level);
}

ErrorData *
visit_try(Visit *visit, void (*work)(void *state), void *state, const int64 *position)
{
	static bool registered;
	bool has_caller = SPI_inside_nonatomic_context();
	ErrorData *volatile error = NULL;
	LockWait lock;

	if (!registered)
		before_shmem_exit(before_exit, (Datum) 0);
	registered = true;

	running = visit;
	running_position = position;
	PG_TRY();
	{
		error = give_way_try(run_without_timeout, &(Work){work, state}, patience(visit), &lock);
	}
	PG_FINALLY();
	{
		running = NULL;
	}
	PG_END_TRY();

	if (lock.mode != NoLock)
	{
		visit->setback.lock = lock;
		visit->setback.give_ways = Min(visit->setback.give_ways + 1, MAX_DOUBLINGS);
		if (lock.tag.locktag_type == LOCKTAG_RELATION)
		{
			table_key = visit->key;
			table_lock = lock;
		}
	}

	/* In a background worker, a cancel is an operator's way to stop code that hangs. */
	else if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED && has_caller)
		ReThrowError(error);
	return error;
}

bool
visit_is_blocked(Visit *visit)
{
	if (visit_gave_way(visit) && !give_way_is_taken(&visit->setback.lock))
		visit->setback.lock.mode = NoLock;
	return visit_gave_way(visit);
}

ErrorData *
visit_fatal_error(void)
{
	ErrorData *error = palloc0(sizeof(ErrorData));

	error->sqlerrcode = ERRCODE_ADMIN_SHUTDOWN;
	error->message = pstrdup("the process ended during this work");
	return error;
}
