/*
 * wakeup.c
 *		Tells waiting sessions and projection runners of commits.
 *
 * NOTIFY would hold a cluster-wide lock through every flush. Instead a commit
 * bumps one of a fixed set of channels, chosen by hash, and wakes whoever
 * sleeps on it; a collision costs a waiter one needless look. For runners it
 * also leaves the tenant's name in a ring, so that they need not search.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/condition_variable.h"
#include "storage/latch.h"
#include "storage/spin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

#include "base/name.h"
#include "base/shared_memory.h"
#include "commit/counters.h"
#include "commit/wakeup.h"

PG_FUNCTION_INFO_V1(eventloom_wake);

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
	char tenant[MAX_TENANT_BYTES + 1]; /* empty: all */
} RingEntry;

typedef struct Wakeups
{
	Channel channels[CHANNELS];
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
	struct
	{
		WakeupTopic topic;
		Channel *channel;
		RingEntry entry;
	} items[MAX_PENDING];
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

static void
attach(void)
{
	if (shared == NULL)
		shared = shared_memory_attach(&region);
}

static Channel *
find_channel(WakeupTopic topic, const text *tenant)
{
	uint32 hash = murmurhash32(MyDatabaseId * 4 + topic);

	attach();
	if (topic != WAKEUP_RUNNERS)
		hash = hash_combine(hash, name_hash(tenant));
	return &shared->channels[hash % CHANNELS];
}

void
wakeup_at_commit(WakeupTopic topic, const text *tenant)
{
	Channel *channel = find_channel(topic, tenant);
	RingEntry entry = {MyDatabaseId, ""};

	if (topic == WAKEUP_RUNNERS)
	{
		counters_attach();
		pending.for_runners = true;
		if (tenant != NULL)
			text_to_cstring_buffer(tenant, entry.tenant, sizeof(entry.tenant));
	}
	if (pending.count > MAX_PENDING)
		return;
	for (int i = 0; i < pending.count; i++)
		if (pending.items[i].channel == channel && pending.items[i].topic == topic &&
			strcmp(pending.items[i].entry.tenant, entry.tenant) == 0)
			return;
	if (pending.count < MAX_PENDING)
	{
		pending.items[pending.count].topic = topic;
		pending.items[pending.count].channel = channel;
		pending.items[pending.count].entry = entry;
	}
	pending.count++;
}

void
wakeup_runners_at_commit(const text *tenant)
{
	if (wakeup_needs_runners_hook())
		wakeup_at_commit(WAKEUP_RUNNERS, tenant);
}

static void
add_to_ring(const RingEntry *entry)
{
	SpinLockAcquire(&shared->ring_mutex);
	shared->ring[shared->ring_end++ % RING_ENTRIES] = *entry;
	SpinLockRelease(&shared->ring_mutex);
}

static void
wake(Channel *channel)
{
	pg_atomic_fetch_add_u32(&channel->commits, 1);
	ConditionVariableBroadcast(&channel->sleepers);
}

static void
deliver(void)
{
	if (pending.for_runners)
		counters_add(COUNTER_PROJECTION_WAKEUPS, 1);
	if (pending.count > MAX_PENDING)
	{
		add_to_ring(&(RingEntry){MyDatabaseId, ""});
		for (int i = 0; i < CHANNELS; i++)
			wake(&shared->channels[i]);
		return;
	}
	for (int i = 0; i < pending.count; i++)
	{
		if (pending.items[i].topic == WAKEUP_RUNNERS)
			add_to_ring(&pending.items[i].entry);
		wake(pending.items[i].channel);
	}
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

uint64
wakeup_ring_end(void)
{
	uint64 end;

	attach();
	SpinLockAcquire(&shared->ring_mutex);
	end = shared->ring_end;
	SpinLockRelease(&shared->ring_mutex);
	return end;
}

bool
wakeup_read_tenants(uint64 *position, void (*report)(void *state, const char *tenant), void *state)
{
	for (int taken = 0;; taken++)
	{
		RingEntry entry;
		uint64 end;

		SpinLockAcquire(&shared->ring_mutex);
		end = shared->ring_end;
		entry = shared->ring[*position % RING_ENTRIES];
		SpinLockRelease(&shared->ring_mutex);

		if (*position == end || taken == RING_ENTRIES)
			return true;
		if (end - *position > RING_ENTRIES ||
			(entry.database == MyDatabaseId && entry.tenant[0] == '\0'))
		{
			*position = end;
			return false;
		}
		if (entry.database == MyDatabaseId)
			report(state, entry.tenant);
		(*position)++;
	}
}

/* _wake(tenant) */
Datum
eventloom_wake(PG_FUNCTION_ARGS)
{
	wakeup_runners_at_commit(PG_ARGISNULL(0) ? NULL : PG_GETARG_TEXT_PP(0));
	PG_RETURN_VOID();
}
