/*
 * turns.c
 *		A cheap way to wait for a tenant's lock while its holders are quick.
 *
 * A wait on a row lock takes two sleeps, each with a timer and a signal, and costs
 * more than the append that it waits for. The holder is usually microseconds from
 * its commit, or only lacks a core, so a writer first offers it its own. Then it
 * sleeps on a futex, and each holder that ends wakes one sleeper.
 *
 * All this is a hint, and the row lock alone decides. A writer that is not woken,
 * or has waited for long, goes on to the row lock, where lock_timeout, the
 * deadlock detector and pg_locks see it. Without futexes it does so after yielding.
 */
#include "postgres.h"

#include <sched.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "access/htup_details.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/name.h"
#include "base/shared_memory.h"
#include "tenancy/turns.h"

#define YIELDS 24
#define YIELDS_WITHOUT_FUTEX 300

/* The first sleeper soon looks again, as some holders wake nobody: a prepared transaction, say. */
#define FIRST_SLEEP_MILLISECONDS 5
#define MAX_SLEEP_MILLISECONDS 100

/* Two busy tenants that share a line can take each other's wake-ups, which only delays them. */
#define LINES 4096
#define MAX_HELD 16

typedef struct Line
{
	pg_atomic_uint32 releases; /* the futex */
	pg_atomic_uint32 sleepers;
} Line;

/* The lines of the tenants that this transaction has locked, or of the first of them. */
static Line *held[MAX_HELD];
static int held_count;

#if defined(SYS_futex) && !defined(PG_HAVE_ATOMIC_U32_SIMULATION)
#define HAVE_FUTEX true

/* False if the time ran out. */
static bool
futex_sleep(Line *line, uint32 releases, long milliseconds)
{
	struct timespec limit = {0, milliseconds * 1000000};

	return syscall(SYS_futex, &line->releases, FUTEX_WAIT, releases, &limit, NULL, 0) == 0 ||
		   errno == EAGAIN || errno == EINTR;
}

static void
futex_wake(Line *line)
{
	(void) syscall(SYS_futex, &line->releases, FUTEX_WAKE, 1, NULL, NULL, 0);
}
#else
#define HAVE_FUTEX false
#define futex_sleep(line, releases, milliseconds) ((void) (releases), false)
#define futex_wake(line) ((void) 0)
#endif

static void
initialize(void *address)
{
	for (Line *line = address; line < (Line *) address + LINES; line++)
	{
		pg_atomic_init_u32(&line->releases, 0);
		pg_atomic_init_u32(&line->sleepers, 0);
	}
}

static SharedRegion region = {"turns", "0.2.0", LINES * sizeof(Line), initialize};

/* NULL if there is none to sleep in. */
static Line *
join_line(const text *tenant)
{
	Line *lines = HAVE_FUTEX ? shared_memory_try_attach(&region) : NULL;
	Line *line;

	if (lines == NULL)
		return NULL;
	line = &lines[hash_combine(murmurhash32(MyDatabaseId), name_hash(tenant)) % LINES];
	for (int i = 0; i < held_count; i++)
		if (held[i] == line)
			return line;
	if (held_count < MAX_HELD)
		held[held_count++] = line;
	return line;
}

/* The page is not locked, so this may be out of date. */
static TransactionId
find_holder(const volatile HeapTupleHeaderData *row)
{
	TransactionId holder = row->t_choice.t_heap.t_xmax;

	if ((row->t_infomask & (HEAP_XMAX_INVALID | HEAP_XMAX_IS_MULTI)) != 0 ||
		TransactionIdIsCurrentTransactionId(holder) || !TransactionIdIsInProgress(holder))
		return InvalidTransactionId;
	return holder;
}

/* True once the row seems free. */
static bool
yield_to_holder(const volatile HeapTupleHeaderData *row, int times)
{
	while (TransactionIdIsValid(find_holder(row)))
	{
		if (times-- == 0)
			return false;
		sched_yield();
	}
	return true;
}

/* False if one holder has outlasted the sleep. */
static bool
sleep_in_line(Line *line, const volatile HeapTupleHeaderData *row, long milliseconds)
{
	uint32 releases = pg_atomic_fetch_add_u32(&line->releases, 0);
	TransactionId holder = find_holder(row);
	bool woken;

	if (!TransactionIdIsValid(holder))
		return true;

	/* Nothing in between can fail, so the count stays right. */
	if (pg_atomic_fetch_add_u32(&line->sleepers, 1) == 0)
		milliseconds = Min(milliseconds, FIRST_SLEEP_MILLISECONDS);
	pgstat_report_wait_start(PG_WAIT_EXTENSION);
	woken = futex_sleep(line, releases, milliseconds);
	pgstat_report_wait_end();
	pg_atomic_fetch_sub_u32(&line->sleepers, 1);
	return woken || find_holder(row) != holder;
}

void
turns_await(const text *tenant, const volatile HeapTupleHeaderData *row)
{
	Line *line = join_line(tenant);
	TimestampTz deadline;
	long left;

	if (yield_to_holder(row, line != NULL ? YIELDS : YIELDS_WITHOUT_FUTEX) || line == NULL)
		return;

	/* lock_timeout does not count this time, so it must be little beside that. */
	left = LockTimeout > 0 ? Min(LockTimeout / 8, MAX_SLEEP_MILLISECONDS) : MAX_SLEEP_MILLISECONDS;
	deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), left);
	while (left > 0 && sleep_in_line(line, row, left) && !yield_to_holder(row, YIELDS))
	{
		CHECK_FOR_INTERRUPTS();
		left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
	}
}

/* A savepoint's rollback may have released a lock too. This must not fail. */
static void
on_resource_release(ResourceReleasePhase phase, bool is_commit, bool is_top_level, void *arg)
{
	if (phase != RESOURCE_RELEASE_AFTER_LOCKS || (is_commit && !is_top_level))
		return;
	for (int i = 0; i < held_count; i++)
	{
		pg_atomic_fetch_add_u32(&held[i]->releases, 1);
		if (pg_atomic_read_u32(&held[i]->sleepers) > 0)
			futex_wake(held[i]);
	}
	if (is_top_level)
		held_count = 0;
}

void
turns_init(void)
{
	shared_memory_reserve(&region);
	RegisterResourceReleaseCallback(on_resource_release, NULL);
}
