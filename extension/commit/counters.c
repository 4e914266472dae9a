/*
 * counters.c
 *		Activity counters of the current database, since the server started.
 *
 * Like the server's own statistics they count attempts: an append that is
 * rolled back later stays counted. Each database claims one slot of a shared
 * array by compare-and-swap; no lock is taken. If the server has no memory for
 * the array, each session counts for itself.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/atomics.h"
#include "utils/builtins.h"
#include "utils/syscache.h"

#include "base/call.h"
#include "base/shared_memory.h"
#include "commit/counters.h"

PG_FUNCTION_INFO_V1(eventloom_counters);

#define DATABASE_SLOTS 4096

typedef struct DatabaseCounters
{
	pg_atomic_uint32 database;
	pg_atomic_uint64 values[COUNTER_COUNT];
} DatabaseCounters;

static const char *const counter_names[COUNTER_COUNT] = {
	[COUNTER_APPENDS] = "appends",
	[COUNTER_EVENTS] = "events",
	[COUNTER_RETRIES] = "replays",
	[COUNTER_CONFLICTS] = "conflicts",
	[COUNTER_LOCK_WAIT_MICROSECONDS] = "lock_wait_microseconds",
	[COUNTER_GROUP_COMMITS] = "group_commits",
	[COUNTER_PROJECTION_WAKEUPS] = "projection_wakeups",
};

static DatabaseCounters *slots;
static DatabaseCounters *mine;

static void
initialize_slot(DatabaseCounters *slot)
{
	pg_atomic_init_u32(&slot->database, InvalidOid);
	for (int i = 0; i < COUNTER_COUNT; i++)
		pg_atomic_init_u64(&slot->values[i], 0);
}

static void
initialize_slots(void *region)
{
	for (int i = 0; i < DATABASE_SLOTS; i++)
		initialize_slot((DatabaseCounters *) region + i);
}

static SharedRegion region = {"counters", "0.1.0", DATABASE_SLOTS * sizeof(DatabaseCounters),
							  initialize_slots};

void
counters_init(void)
{
	shared_memory_reserve(&region);
}

static void
attach_slots(void)
{
	if (slots == NULL)
		slots = shared_memory_attach(&region);
}

/* This database's slot, or else the first that is free or, if asked, abandoned. */
static DatabaseCounters *
claim_slot(bool from_dropped_database)
{
	for (uint32 i = 0; i < DATABASE_SLOTS; i++)
	{
		DatabaseCounters *slot = &slots[(MyDatabaseId + i) % DATABASE_SLOTS];
		uint32 owner = pg_atomic_read_u32(&slot->database);
		bool available = from_dropped_database
							 ? !SearchSysCacheExists1(DATABASEOID, ObjectIdGetDatum(owner))
							 : owner == InvalidOid;

		if (available && pg_atomic_compare_exchange_u32(&slot->database, &owner, MyDatabaseId))
		{
			for (int c = 0; from_dropped_database && c < COUNTER_COUNT; c++)
				pg_atomic_write_u64(&slot->values[c], 0);
			return slot;
		}
		if (owner == MyDatabaseId)
			return slot;
	}
	return NULL;
}

void
counters_attach(void)
{
	/* With every slot in use, a session counts for itself rather than fail. */
	static DatabaseCounters unshared;

	if (mine != NULL)
		return;
	attach_slots();
	mine = claim_slot(false);
	if (mine == NULL)
		mine = claim_slot(true);
	if (mine == NULL)
	{
		initialize_slot(&unshared);
		mine = &unshared;
	}
}

void
counters_add(Counter counter, uint64 amount)
{
	counters_attach();
	pg_atomic_fetch_add_u64(&mine->values[counter], (int64) amount);
}

uint64
counters_read(Counter counter)
{
	counters_attach();
	return pg_atomic_read_u64(&mine->values[counter]);
}

uint64
counters_read_database(Oid database, Counter counter)
{
	attach_slots();
	for (uint32 i = 0; i < DATABASE_SLOTS; i++)
	{
		DatabaseCounters *slot = &slots[(database + i) % DATABASE_SLOTS];
		uint32 owner = pg_atomic_read_u32(&slot->database);

		if (owner == database)
			return pg_atomic_read_u64(&slot->values[counter]);
		if (owner == InvalidOid)
			break;
	}
	return 0;
}

/* _counters(): name, value */
Datum
eventloom_counters(PG_FUNCTION_ARGS)
{
	Rows rows;

	call_begin_rows(&rows, fcinfo, 2);
	for (Counter counter = 0; counter < COUNTER_COUNT; counter++)
	{
		Datum values[] = {CStringGetTextDatum(counter_names[counter]),
						  Int64GetDatum((int64) counters_read(counter))};
		bool nulls[] = {false, false};

		call_add_row(&rows, values, nulls);
	}
	return call_end_rows(&rows);
}
