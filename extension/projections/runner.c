/*
 * runner.c
 *		Finds the tenants whose async projections lag, and gives each its turn.
 *
 * Lagging tenants queue for turns of one short batch of each projection, so
 * a busy one cannot starve the rest. Commits name their tenants
 * through commit/wakeup.c. A sweep of all tenants finds what that misses, and
 * is repeated only as often as keeps it to a small share of the time.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_extension.h"
#include "commands/extension.h"
#include "executor/spi.h"
#include "lib/ilist.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "commit/wakeup.h"
#include "projections/batch.h"
#include "projections/runner.h"
#include "store/privileged.h"

#define MIN_SWEEP_INTERVAL USECS_PER_SEC
#define SWEEP_INTERVAL_FACTOR 200

/* A round that takes longer is left for the next to finish. */
#define ROUND_MILLISECONDS 250

/* After a round in which every tenant waited for a retry or for another runner. */
#define STALL_MILLISECONDS 20

/* Catching up also takes what handlers append, but must end while writers go on. */
#define MAX_CATCH_UP_PASSES 8

#define NO_TARGET PG_INT64_MAX

typedef struct Turn
{
	char tenant[MAX_TENANT_BYTES + 1];
	int64 target; /* the offset that the caller waits for */
	dlist_node link;
} Turn;

typedef struct Lagging
{
	text *name;
	int32 version;
	bool due;
} Lagging;

struct Runner
{
	HTAB *turns;
	dlist_head queue;
	int64 awaited; /* turns with a target */
	bool set_targets;
	uint64 wakeup_position;
	TimestampTz next_sweep;
	MemoryContext turn_memory;
	const text *only_name; /* of the one projection to run, or NULL */
	int32 only_version;
};

Runner *
runner_create(void)
{
	Runner *runner = palloc0(sizeof(Runner));
	HASHCTL table = {
		.keysize = MAX_TENANT_BYTES + 1, .entrysize = sizeof(Turn), .hcxt = CurrentMemoryContext};

	runner->turns =
		hash_create("eventloom turns", 64, &table, HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);
	dlist_init(&runner->queue);
	runner->wakeup_position = wakeup_ring_end();
	runner->turn_memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom turn", ALLOCSET_DEFAULT_SIZES);
	return runner;
}

void
runner_restrict(Runner *runner, const text *name, int32 version)
{
	runner->only_name = name;
	runner->only_version = version;
}

/*
 * Whether this runs inside a session's CALL. Being in a background worker
 * does not rule that out: pg_cron makes its calls from one.
 */
static bool
has_caller(void)
{
	return SPI_inside_nonatomic_context();
}

void
runner_begin_transaction(void)
{
	if (!has_caller())
	{
		SetCurrentStatementStartTimestamp();
		StartTransactionCommand();
	}
	XactIsoLevel = XACT_READ_COMMITTED;
	MemoryContextSwitchTo(CurTransactionContext);
	PushActiveSnapshot(GetTransactionSnapshot());
}

/*
 * DROP EXTENSION locks the extension and then its tables, in an order that would
 * deadlock with a batch. With this lock it falls between two transactions.
 */
bool
runner_lock_extension(void)
{
	Oid extension = get_extension_oid("eventloom", true);

	if (!OidIsValid(extension))
		return false;
	LockDatabaseObject(ExtensionRelationId, extension, 0, AccessShareLock);
	return get_extension_oid("eventloom", true) == extension;
}

void
runner_commit(void)
{
	PopActiveSnapshot();
	MemoryContextSwitchTo(TopMemoryContext);
	if (has_caller())
		SPI_commit();
	else
		CommitTransactionCommand();
}

static Turn *
enqueue(Runner *runner, const char *tenant)
{
	bool queued;
	Turn *turn = hash_search(runner->turns, tenant, HASH_ENTER, &queued);

	if (!queued)
	{
		turn->target = NO_TARGET;
		dlist_push_tail(&runner->queue, &turn->link);
	}
	return turn;
}

static void
enqueue_woken(void *runner, const char *tenant)
{
	(void) enqueue(runner, tenant);
}

static void
enqueue_lagging(void *state, Datum *values, bool *nulls)
{
	Runner *runner = state;
	Turn *turn = enqueue(runner, TextDatumGetCString(values[0]));

	if (runner->set_targets && turn->target == NO_TARGET)
	{
		turn->target = DatumGetInt64(values[1]);
		runner->awaited++;
	}
}

static void
sweep(Runner *runner, bool set_targets)
{
	static Statement lagging = {"SELECT * FROM eventloom._lagging_tenants()"};
	TimestampTz start = GetCurrentTimestamp();
	TimestampTz end;

	runner->set_targets = set_targets;
	runner_begin_transaction();
	if (runner_lock_extension())
		privileged_rows(&lagging, NULL, enqueue_lagging, runner);
	runner_commit();
	end = GetCurrentTimestamp();
	runner->next_sweep = end + Max(MIN_SWEEP_INTERVAL, (end - start) * SWEEP_INTERVAL_FACTOR);
}

static void
list_lagging(void *list, Datum *values, bool *nulls)
{
	Lagging *lagging = palloc(sizeof(Lagging));

	*lagging =
		(Lagging){DatumGetTextPCopy(values[0]), DatumGetInt32(values[1]), DatumGetBool(values[2])};
	*(List **) list = lappend(*(List **) list, lagging);
}

/* Returns whether the tenant needs another turn, and sets *progress if it got anywhere. */
static bool
take_turn(Runner *runner, const Turn *turn, bool *progress)
{
	static Statement lagging = {"SELECT * FROM eventloom._lagging_projections($1, $2)"};
	List *projections = NIL;
	bool again = false;
	ListCell *cell;
	text *tenant;

	MemoryContextReset(runner->turn_memory);
	runner_begin_transaction();
	MemoryContextSwitchTo(runner->turn_memory);
	tenant = cstring_to_text(turn->tenant);
	if (runner_lock_extension())
		privileged_rows(&lagging, ARGUMENTS(TEXT_ARGUMENT(tenant), INT8_ARGUMENT(turn->target)),
						list_lagging, &projections);
	runner_commit();

	foreach(cell, projections)
	{
		const Lagging *projection = lfirst(cell);
		BatchResult result = BATCH_BUSY;

		if (runner->only_name != NULL && (projection->version != runner->only_version ||
										  !name_equals(projection->name, runner->only_name)))
			continue;
		if (projection->due)
		{
			runner_begin_transaction();
			result = runner_lock_extension()
						 ? batch_run(tenant, projection->name, projection->version, turn->target,
									 has_caller())
						 : BATCH_DONE;
			runner_commit();
		}
		again |= result != BATCH_DONE;
		*progress |= result != BATCH_BUSY;
	}
	return again;
}

void
runner_round(Runner *runner)
{
	bool progress = false;
	TimestampTz deadline;

	if (!wakeup_read_tenants(&runner->wakeup_position, enqueue_woken, runner) ||
		GetCurrentTimestamp() >= runner->next_sweep)
		sweep(runner, false);

	deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), ROUND_MILLISECONDS);
	for (int64 left = hash_get_num_entries(runner->turns);
		 left > 0 && GetCurrentTimestamp() < deadline; left--)
	{
		Turn *turn = dlist_container(Turn, link, dlist_pop_head_node(&runner->queue));

		CHECK_FOR_INTERRUPTS();
		if (take_turn(runner, turn, &progress))
		{
			dlist_push_tail(&runner->queue, &turn->link);
			continue;
		}
		runner->awaited -= turn->target != NO_TARGET;
		hash_search(runner->turns, turn->tenant, HASH_REMOVE, NULL);
	}
	if (!progress && !runner_is_idle(runner))
		wakeup_nap(STALL_MILLISECONDS);
}

bool
runner_is_idle(const Runner *runner)
{
	return hash_get_num_entries(runner->turns) == 0;
}

void
runner_catch_up(Runner *runner)
{
	for (int pass = 0; pass < MAX_CATCH_UP_PASSES; pass++)
	{
		sweep(runner, true);
		if (runner->awaited == 0)
			return;
		while (runner->awaited > 0)
			runner_round(runner);
	}
}
