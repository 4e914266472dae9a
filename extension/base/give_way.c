/*
 * give_way.c
 *		Runs work that gives up its locks rather than wait for another while it holds them.
 *
 * A timer watches the work. If it finds the session waiting for the same lock
 * twice, it cancels the work: a lock timeout would do too, but users' code could
 * catch that with WHEN OTHERS and go on as if it had tried. The wait is then made
 * without the work's locks, where lock_timeout and the deadlock detector apply.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lock.h"
#include "storage/proc.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "base/give_way.h"
#include "base/subtransaction.h"

/* The work gives way long before anyone who waits for it looks for a deadlock. */
#define LOOKS_IN_DEADLOCK_TIMEOUT 100

typedef struct Attempt
{
	void (*lock)(void *state);
	void (*work)(void *state);
	void *state;
} Attempt;

/* Written by the timer's signal handler, and read once the timer is off. */
static LOCKTAG awaited;
static LOCKMODE awaited_mode;
static volatile sig_atomic_t was_waiting;
static volatile sig_atomic_t cancelled;

static void
look(void)
{
	const LOCK *lock = *(LOCK *volatile *) &MyProc->waitLock;

	if (cancelled)
		return;

	/* Whoever extends a table waits for nobody. */
	if (lock == NULL || lock->tag.locktag_type == LOCKTAG_RELATION_EXTEND)
		was_waiting = false;
	else if (!was_waiting || memcmp(&awaited, &lock->tag, sizeof(LOCKTAG)) != 0)
	{
		awaited = lock->tag;
		awaited_mode = MyProc->waitLockMode;
		was_waiting = true;
	}
	else if (!QueryCancelPending)
		cancelled = QueryCancelPending = InterruptPending = true;
}

static void
attempt(void *argument)
{
	static TimeoutId timer;
	Attempt *steps = argument;
	int period = Max(DeadlockTimeout / LOOKS_IN_DEADLOCK_TIMEOUT, 1);

	if (timer == 0)
		timer = RegisterTimeout(USER_TIMEOUT, look);
	was_waiting = cancelled = false;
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

void
give_way_run(void (*lock)(void *state), void (*work)(void *state), void *state)
{
	bool has_deadline = get_timeout_active(STATEMENT_TIMEOUT);
	ErrorData *error;

	while ((error = subtransaction_try(attempt, &(Attempt){lock, work, state})) != NULL)
	{
		if (!cancelled || (has_deadline && !get_timeout_active(STATEMENT_TIMEOUT)))
			ReThrowError(error);
		FreeErrorData(error);
		(void) LockAcquire(&awaited, awaited_mode, false, false);
		(void) LockRelease(&awaited, awaited_mode, false);
	}
}
