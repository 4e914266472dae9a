/*
 * wakeup.c
 *		Tells waiting sessions and projection runners of commits.
 *
 * NOTIFY would hold a cluster-wide lock through every flush. Instead a commit
 * bumps one of a fixed set of channels, chosen by hash, and wakes whoever
 * sleeps on it; a collision costs a waiter one needless look.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/condition_variable.h"
#include "storage/latch.h"
#include "storage/spin.h"
#include "utils/guc.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

#include "base/name.h"
#include "base/shared_memory.h"
#include "commit/counters.h"
#include "commit/wakeup.h"

#define CHANNELS 2048
#define RING_ENTRIES 4096

/* A transaction with more wake-ups than this wakes everyone. */
#define MAX_PENDING 32

typedef struct Channel
{
	pg_atomic_uint32 commits;
	ConditionVariable sleepers;
} Channel;

typedef struct RingEntry
{
	Oid database;
	char tenant[MAX_TENANT_BYTES + 1];
} RingEntry;

typedef struct Wakeups
{
	Channel channels[CHANNELS];

	/* Only sessions with the library of 0.1.0 use these. */
	slock_t ring_mutex;
	uint64 ring_end;
	RingEntry ring[RING_ENTRIES];
} Wakeups;

int wakeup_recheck_interval = 250;
bool (*wakeup_needs_runners_hook)(void);

static Wakeups *shared;

static struct
{
	int count; /* above MAX_PENDING if some are missing */
	bool for_runners;
	Channel *channels[MAX_PENDING];
} pending;

static void
initialize(void *address)
{
	Wakeups *wakeups = address;

	SpinLockInit(&wakeups->ring_mutex);
	for (int i = 0; i < CHANNELS; i++)
	{
		pg_atomic_init_u32(&wakeups->channels[i].commits, 0);
		ConditionVariableInit(&wakeups->channels[i].sleepers);
	}
}

static SharedRegion region = {"wakeup", "0.1.0", sizeof(Wakeups), initialize};

void
wakeup_attach(void)
{
	if (shared == NULL)
		shared = shared_memory_attach(&region);
}

static Channel *
find_channel(WakeupTopic topic, const text *tenant)
{
	uint32 hash = murmurhash32(MyDatabaseId * 4 + topic);

	wakeup_attach();
	if (tenant != NULL)
		hash = hash_combine(hash, name_hash(tenant));
	return &shared->channels[hash % CHANNELS];
}

void
wakeup_at_commit(WakeupTopic topic, const text *tenant)
{
	Channel *channel = find_channel(topic, tenant);

	if (topic == WAKEUP_RUNNERS)
	{
		counters_attach();
		pending.for_runners = true;
	}
	if (pending.count > MAX_PENDING)
		return;
	for (int i = 0; i < pending.count; i++)
		if (pending.channels[i] == channel)
			return;
	if (pending.count < MAX_PENDING)
		pending.channels[pending.count] = channel;
	pending.count++;
}

void
wakeup_runners_at_commit(void)
{
	if (wakeup_needs_runners_hook())
		wakeup_at_commit(WAKEUP_RUNNERS, NULL);
}

static void
wake(Channel *channel)
{
	pg_atomic_fetch_add_u32(&channel->commits, 1);
	ConditionVariableBroadcast(&channel->sleepers);
}

void
wakeup_now(WakeupTopic topic)
{
	wake(find_channel(topic, NULL));
}

static void
deliver(void)
{
	if (pending.for_runners)
		counters_add(COUNTER_PROJECTION_WAKEUPS, 1);
	if (pending.count > MAX_PENDING)
		for (int i = 0; i < CHANNELS; i++)
			wake(&shared->channels[i]);
	else
		for (int i = 0; i < pending.count; i++)
			wake(pending.channels[i]);
}

/* Runs after the tenant's lock is released. It must not fail. */
static void
on_resource_release(ResourceReleasePhase phase, bool is_commit, bool is_top_level, void *arg)
{
	if (pending.count == 0 || phase != RESOURCE_RELEASE_AFTER_LOCKS || !is_top_level)
		return;
	if (is_commit)
		deliver();
	pending.count = 0;
	pending.for_runners = false;
}

void
wakeup_init(void)
{
	DefineCustomIntVariable("eventloom.wait_recheck_interval",
							"How often a waiting session looks for commits that wake nobody.",
							"These are COMMIT PREPARED and what replication brings.",
							&wakeup_recheck_interval, 250, 1, 3600 * 1000, PGC_USERSET, GUC_UNIT_MS,
							NULL, NULL, NULL);
	shared_memory_reserve(&region);
	RegisterResourceReleaseCallback(on_resource_release, NULL);
}

WakeupTicket
wakeup_ticket(WakeupTopic topic, const text *tenant)
{
	Channel *channel = find_channel(topic, tenant);

	return (WakeupTicket){channel, pg_atomic_fetch_add_u32(&channel->commits, 0)};
}

void
wakeup_sleep(WakeupTicket ticket, long milliseconds)
{
	ConditionVariablePrepareToSleep(&ticket.channel->sleepers);
	if (pg_atomic_read_u32(&ticket.channel->commits) == ticket.seen)
		ConditionVariableTimedSleep(&ticket.channel->sleepers, milliseconds, PG_WAIT_EXTENSION);
	ConditionVariableCancelSleep();
}

void
wakeup_nap(long milliseconds)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, milliseconds,
					 PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}
