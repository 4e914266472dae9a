/*
 * chores.c
 *		Maintenance in a database's first background worker, between its rounds.
 */
#include "postgres.h"

#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "maintenance/chores.h"
#include "maintenance/pass.h"
#include "store/catalog.h"
#include "store/privileged.h"

/* Projections and timers wait meanwhile. */
#define SLICE_MILLISECONDS 20

/* A tenant that stays locked for this long is left for the next pass. */
#define PATIENCE_MILLISECONDS 1000

/* Looking for work where there is none takes no more than a fiftieth of the time. */
#define IDLE_FACTOR 50

static int interval_seconds = 60;
static bool are_needed;
static Pass pass = {.is_over = true};
static TimestampTz last_end;
static TimestampTz rested_at;

void
chores_init(void)
{
	DefineCustomIntVariable("eventloom.maintenance_interval",
							"How often the workers apply the rules for expiry and archiving.",
							"0 leaves that to run_maintenance().", &interval_seconds, 60, 0,
							7 * SECS_PER_DAY, PGC_SUSET, GUC_UNIT_S, NULL, NULL, NULL);
}

bool
chores_are_needed(bool woken)
{
	static Statement needed = {"SELECT eventloom._needs_maintenance($1)"};

	are_needed = interval_seconds > 0 && catalog_storage_format() != STORAGE_FORMAT_0_1 &&
				 DatumGetBool(privileged_value(&needed, ARGUMENTS(BOOL_ARGUMENT(woken))).value);
	return are_needed;
}

static TimestampTz
next_time(void)
{
	if (!are_needed)
		return DT_NOEND;
	return pass.is_over ? last_end + Max(interval_seconds * USECS_PER_SEC,
										 IDLE_FACTOR * pass.idle_microseconds)
						: rested_at;
}

TimestampTz
chores_do_some(void)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz deadline = TimestampTzPlusMilliseconds(now, SLICE_MILLISECONDS);
	MemoryContext work;
	MemoryContext caller;

	if (next_time() > now)
		return next_time();
	if (pass.is_over)
		pass = (Pass){now - interval_seconds * USECS_PER_SEC};

	work = AllocSetContextCreate(CurrentMemoryContext, "eventloom chores", ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(work);
	do
	{
		const ErrorData *error = pass_step(&pass);

		if (error != NULL)
			ereport(WARNING, (errmsg("maintenance of tenant \"%s\" has failed with SQLSTATE %s",
									 pass.tenant, unpack_sql_state(error->sqlerrcode)),
							  errhint("CALL eventloom.run_maintenance() gives the message.")));
		if (pass.is_blocked && !pass_gives_up(&pass, PATIENCE_MILLISECONDS))
			pass.rest = PATIENCE_MILLISECONDS / 2;
		now = GetCurrentTimestamp();
	} while (!pass.is_over && pass.rest == 0 && now < deadline);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);

	last_end = now;
	rested_at = TimestampTzPlusMilliseconds(now, pass.rest);
	return next_time();
}
