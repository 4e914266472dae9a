/*
 * finder.c
 *		Keeps a list of the agenda complete, and adds the work that has become due.
 *
 * A look at an index finds what has become due. Only a sweep costs by the number of
 * tenants, so the time between two is a multiple of the processor time that the last took.
 */
#include "postgres.h"

#include <time.h>

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "commit/posts.h"
#include "commit/prepared.h"
#include "projections/finder.h"
#include "store/catalog.h"
#include "store/privileged.h"

#define LOOK_INTERVAL USECS_PER_SEC
#define PREPARED_INTERVAL (USECS_PER_SEC / 4)

/* Sweeps for changes that were made by hand; for commits that may post nothing; and for repair. */
#define SAFETY_INTERVAL(cost) Max(60 * USECS_PER_SEC, 1000 * (cost))
#define DEAF_INTERVAL(cost) Max(USECS_PER_SEC, 200 * (cost))
#define REPAIR_INTERVAL(cost) (20 * (cost))

/* Otherwise some sessions may have an older library, or no shared memory. */
static bool is_preloaded;

typedef struct Found
{
	List *tenants;
	TimestampTz first_due;
} Found;

void
finder_init(void)
{
	is_preloaded = process_shared_preload_libraries_in_progress;
}

static AgendaKey
key_of(const Projection *projection)
{
	return projection != NULL ? agenda_key(projection->name, projection->version) : AGENDA_TIMERS;
}

ListState
finder_open(const Projection *projection)
{
	return agenda_open(key_of(projection), catalog_table_oid(TABLE_PROJECTIONS),
					   projection == NULL || projection->mode == PROJECTION_ASYNC
						   ? WAKEUP_RUNNERS
						   : WAKEUP_CONSUMERS);
}

static void
keep_found(void *state, Datum *values, bool *nulls)
{
	Found *found = state;

	if (!nulls[0])
		found->tenants = lappend(found->tenants, DatumGetTextPCopy(values[0]));
	else if (found->first_due == 0 || DatumGetTimestampTz(values[1]) < found->first_due)
		found->first_due = DatumGetTimestampTz(values[1]);
}

static Found
find_due(const Projection *projection, TimestampTz after, TimestampTz up_to)
{
	static Statement timers = {"SELECT * FROM eventloom._due_timers($1, $2)"};
	static Statement retries = {"SELECT * FROM eventloom._due_retries($1, $2, $3, $4)"};
	static Statement leases = {"SELECT * FROM eventloom._due_leases($1, $2, $3, $4)"};
	static Statement old_retries = {
		"SELECT CASE WHEN c.retry_at <= $2 THEN c.tenant END, c.retry_at"
		" FROM eventloom.checkpoints c WHERE (c.name, c.version) = ($3, $4) AND c.retry_at > $1"};
	bool is_old = catalog_storage_format() == STORAGE_FORMAT_0_1;
	Found found = {0};

	if (projection == NULL && !is_old)
		privileged_latest_rows(&timers, ARGUMENTS(TIME_ARGUMENT(after), TIME_ARGUMENT(up_to)),
							   keep_found, &found);
	else if (projection != NULL)
		privileged_latest_rows(is_old									 ? &old_retries
							   : projection->mode == PROJECTION_EXTERNAL ? &leases
																		 : &retries,
							   ARGUMENTS(TIME_ARGUMENT(after), TIME_ARGUMENT(up_to),
										 TEXT_ARGUMENT(projection->name),
										 INT4_ARGUMENT(projection->version)),
							   keep_found, &found);
	return found;
}

List *
finder_tenants(const Projection *projection, TimestampTz due_by)
{
	static Statement query = {"SELECT eventloom._tenants_with_work($1, $2, $3)"};
	static Statement old_query = {
		"SELECT p.tenant FROM eventloom._progress p WHERE (p.name, p.version) = ($1, $2)"
		" AND (p.state = 'behind' OR p.retry_at <= $3) ORDER BY random()"};
	Found found = {0};

	if (projection == NULL)
		return find_due(NULL, DT_NOBEGIN, due_by).tenants;
	privileged_latest_rows(catalog_storage_format() == STORAGE_FORMAT_0_1 ? &old_query : &query,
						   ARGUMENTS(TEXT_ARGUMENT(projection->name),
									 INT4_ARGUMENT(projection->version), TIME_ARGUMENT(due_by)),
						   keep_found, &found);
	return found.tenants;
}

static void
add_tenants(AgendaKey key, List *tenants)
{
	char tenant[MAX_TENANT_BYTES + 1];
	ListCell *cell;

	foreach(cell, tenants)
	{
		text_to_cstring_buffer(lfirst(cell), tenant, sizeof(tenant));
		agenda_add(key, tenant);
	}
	list_free_deep(tenants);
}

static void
note_sweep(Upkeep *upkeep, const Upkeep *values)
{
	upkeep->swept = Max(upkeep->swept, values->swept);
	upkeep->sweep_cost = values->sweep_cost;
	upkeep->next_repair = values->next_repair;
	upkeep->due_seen = values->due_seen;
	upkeep->next_look = 0;
}

static void
sweep(const Projection *projection, const ListState *state)
{
	Upkeep values = {.swept = state->now, .due_seen = GetCurrentTimestamp()};
	clock_t start = clock();

	add_tenants(key_of(projection), finder_tenants(projection, values.due_seen));
	values.sweep_cost = (int64) ((double) (clock() - start) / CLOCKS_PER_SEC * USECS_PER_SEC);
	values.next_repair = GetCurrentTimestamp() + REPAIR_INTERVAL(values.sweep_cost);
	agenda_keep_up(key_of(projection), note_sweep, &values);
}

static void
note_next_look(Upkeep *upkeep, const Upkeep *values)
{
	upkeep->next_look = values->next_look;
}

static void
note_due(Upkeep *upkeep, const Upkeep *values)
{
	upkeep->due_seen = values->due_seen;
	upkeep->first_due = values->first_due;
}

static void
look(const Projection *projection, TimestampTz due_seen)
{
	TimestampTz now = GetCurrentTimestamp();
	Found found;

	/* First, so that a post that comes during the look asks for another. */
	agenda_keep_up(key_of(projection), note_next_look, &(Upkeep){.next_look = now + LOOK_INTERVAL});
	found = find_due(projection, Min(due_seen, now), now);
	add_tenants(key_of(projection), found.tenants);
	agenda_keep_up(key_of(projection), note_due,
				   &(Upkeep){.due_seen = now, .first_due = found.first_due});
}

static void
keep_check(void *upkeep, Datum *values, bool *nulls)
{
	((Upkeep *) upkeep)->unknown_prepared = DatumGetInt64(values[0]);
	((Upkeep *) upkeep)->subscribed = DatumGetBool(values[1]);
}

static void
note_check(Upkeep *upkeep, const Upkeep *values)
{
	if (values->unknown_prepared < upkeep->unknown_prepared ||
		values->prepared_since != upkeep->prepared_since)
		upkeep->swept = upkeep->next_repair = 0;
	upkeep->next_check = values->next_check;
	upkeep->prepared_since = values->prepared_since;
	upkeep->unknown_prepared = values->unknown_prepared;
	upkeep->subscribed = values->subscribed;
}

/* Transactions that were prepared before a restart post nothing, and nor do subscriptions. */
static void
check_silent_writers(AgendaKey key, TimestampTz now)
{
	static Statement query = {
		"SELECT (SELECT count(*) FROM pg_prepared_xact() p WHERE p.dbid = $1 AND p.prepared <= $2),"
		" EXISTS (SELECT FROM pg_subscription s WHERE s.subdbid = $1 AND s.subenabled)"};
	Upkeep values = {.next_check = now + LOOK_INTERVAL, .prepared_since = prepared_known_since()};

	privileged_latest_rows(
		&query,
		ARGUMENTS({OIDOID, ObjectIdGetDatum(MyDatabaseId)}, TIME_ARGUMENT(values.prepared_since)),
		keep_check, &values);
	agenda_keep_up(key, note_check, &values);
}

/* Also if the clock has been set back. */
static bool
has_come(TimestampTz time, TimestampTz now)
{
	return now >= time || time - now > LOOK_INTERVAL;
}

static bool
needs_sweep(const ListState *state, bool insist, TimestampTz now)
{
	const Upkeep *upkeep = &state->upkeep;
	bool is_deaf =
		!is_preloaded || upkeep->subscribed || catalog_storage_format() == STORAGE_FORMAT_0_1;

	if (!state->complete)
		return insist || state->length == 0 || now >= upkeep->next_repair;
	return state->now - upkeep->swept >=
		   (is_deaf ? DEAF_INTERVAL(upkeep->sweep_cost) : SAFETY_INTERVAL(upkeep->sweep_cost));
}

Finding
finder_update(const Projection *projection, bool insist)
{
	TimestampTz now = GetCurrentTimestamp();
	AgendaKey key = key_of(projection);
	bool has_prepared = prepared_collect();
	ListState state;
	TimestampTz next_time;

	posts_deliver_early();
	state = finder_open(projection);
	if (has_come(state.upkeep.next_check, now))
	{
		check_silent_writers(key, now);
		state = finder_open(projection);
	}
	if (needs_sweep(&state, insist, now))
	{
		sweep(projection, &state);
		state = finder_open(projection);
	}
	if (has_come(state.upkeep.next_look, now) ||
		(state.upkeep.first_due != 0 && now >= state.upkeep.first_due))
	{
		look(projection, state.upkeep.due_seen);
		state = finder_open(projection);
	}

	next_time = state.upkeep.first_due != 0 ? state.upkeep.first_due : DT_NOEND;
	if (has_prepared || state.upkeep.unknown_prepared > 0)
		next_time = Min(next_time, now + PREPARED_INTERVAL);
	if (!state.complete)
		next_time = Min(next_time, state.upkeep.next_repair);
	return (Finding){key, state.complete, state.length, next_time};
}
