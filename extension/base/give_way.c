/*
 * give_way.c
 *		Runs work that gives up its locks rather than wait for another while it holds them.
 *
 * A timer watches the work. When it has found the session waiting often enough, it
 * cancels the work: a lock timeout would do too, but users' code could catch that
 * with WHEN OTHERS and go on as if it had tried. The wait is then made without the
 * work's locks, where lock_timeout and the deadlock detector apply.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/lock.h"
#include "storage/proc.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "base/give_way.h"
#include "base/subtransaction.h"

/* The work gives way well before anyone who waits for it looks for a deadlock. */
#define LOOKS_IN_DEADLOCK_TIMEOUT 100
#define FIRST_PATIENCE 2
#define MOST_PATIENCE 32

/* Work that needs several busy rows would otherwise lose each while it waits for the next. */
#define MAX_ATTEMPTS 32

typedef struct Attempt
{
	void (*lock)(void *state);
	void (*work)(void *state);
	void *state;
	int period;	  /* between looks, in milliseconds */
	int patience; /* in looks that find it waiting */
} Attempt;

/* Written by the timer's signal handler, and read once the timer is off. */
static LOCKTAG awaited;
static LOCKMODE awaited_mode;
static volatile sig_atomic_t patience_left;
static volatile sig_atomic_t cancelled;

static void
look(void)
{
	/* After a FATAL error the timer runs on, until the process has no MyProc any more. */
	const LOCK *lock = proc_exit_inprogress ? NULL : *(LOCK *volatile *) &MyProc->waitLock;

	/* Whoever extends a table waits for nobody. */
	if (cancelled || lock == NULL || lock->tag.locktag_type == LOCKTAG_RELATION_EXTEND)
		return;
	if (--patience_left > 0 || QueryCancelPending)
		return;
	awaited = lock->tag;
	awaited_mode = MyProc->waitLockMode;
	cancelled = QueryCancelPending = InterruptPending = true;
}

static void
attempt(void *argument)
{
	static TimeoutId timer;
	Attempt *steps = argument;
	int period = steps->period;

	if (timer == 0)
		timer = RegisterTimeout(USER_TIMEOUT, look);
	patience_left = steps->patience;
	if (steps->lock != NULL)
		steps->lock(steps->state);

	enable_timeout_every(timer, TimestampTzPlusMilliseconds(GetCurrentTimestamp(), period), period);
	PG_TRY();
	{
		steps->work(steps->state);
	}
	PG_FINALLY();
	{
		disable_timeout(timer, false);
		if (cancelled)
			QueryCancelPending = false;
	}
	PG_END_TRY();

	/* The lock came just then, or the work has caught the cancel. */
	if (cancelled)
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("canceling a wait for a lock")));
}

static int
usual_period(void)
{
	return Max(DeadlockTimeout / LOOKS_IN_DEADLOCK_TIMEOUT, 1);
}

static ErrorData *
try_once(Attempt *steps, LockWait *wait)
{
	bool has_deadline = get_timeout_active(STATEMENT_TIMEOUT);
	ErrorData *error;

	cancelled = false;
	error = subtransaction_try(attempt, steps);
	*wait = (LockWait){awaited, NoLock};
	if (cancelled && !(has_deadline && !get_timeout_active(STATEMENT_TIMEOUT)))
		wait->mode = awaited_mode;
	return error;
}

ErrorData *
give_way_try(void (*work)(void *state), void *state, int milliseconds, LockWait *wait)
{
	int period = Min(usual_period(), milliseconds);

	return try_once(
		&(Attempt){NULL, work, state, period, Min(milliseconds / period, MOST_PATIENCE)}, wait);
}

bool
give_way_is_taken(const LockWait *wait)
{
	if (LockAcquire(&wait->tag, wait->mode, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	(void) LockRelease(&wait->tag, wait->mode, false);
	return false;
}

void
give_way_run(void (*lock)(void *state), void (*work)(void *state), void *state)
{
	Attempt steps = {lock, work, state, usual_period(), FIRST_PATIENCE};

	for (int tries = 1; tries < MAX_ATTEMPTS; tries++)
	{
		LockWait wait;
		ErrorData *error = try_once(&steps, &wait);

		if (error == NULL)
			return;
		if (wait.mode == NoLock)
			ReThrowError(error);
		FreeErrorData(error);
		(void) LockAcquire(&wait.tag, wait.mode, false, false);
		(void) LockRelease(&wait.tag, wait.mode, false);
		steps.patience = Min(steps.patience * 2, MOST_PATIENCE);
	}
	lock(state);
	work(state);
}
