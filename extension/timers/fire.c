/*
 * fire.c
 *		Appends the events of a tenant's due timers.
 *
 * A timer's row goes in the transaction that stores its events, so it fires once.
 * The tenant is locked first, and a timer that someone is changing is passed over,
 * so an application may append and change timers in either order.
 *
 * The append is made as eventloom_writer, whose rights the scheduling role had. No
 * role is stored, which a dump could lack or an edited export could forge.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "base/attempts.h"
#include "commit/posts.h"
#include "log/append.h"
#include "log/metadata.h"
#include "store/privileged.h"
#include "tenancy/run_as.h"
#include "tenancy/write_intent.h"
#include "timers/fire.h"

/* The tenant's appends wait meanwhile. */
#define BATCH_TIMERS 200
#define BATCH_MILLISECONDS 10

typedef struct Timer
{
	text *key;
	text *stream;
	ExpectedVersion expected;
	Jsonb *events;
	char *metadata;
} Timer;

typedef struct Firing
{
	text *tenant;
	int most;
	int fired;
	char key[MAX_LABEL_BYTES + 1]; /* of the one being fired */
	int64 position;				   /* for visit_try */
} Firing;

static bool
has_due(const text *tenant, TimestampTz due_by, TimestampTz scheduled_by)
{
	static Statement query = {"SELECT eventloom._has_due_timer($1, $2, $3)"};

	return DatumGetBool(
			   privileged_value(&query, ARGUMENTS(TEXT_ARGUMENT(tenant), TIME_ARGUMENT(due_by),
												  TIME_ARGUMENT(scheduled_by)))
				   .value) &&
		   states_allow(write_intent_declare(tenant), ACTION_APPEND);
}

bool
fire_is_owed(const text *tenant, TimestampTz moment)
{
	return has_due(tenant, moment, moment);
}

static void
keep_timer(void *timer, Datum *values, bool *nulls)
{
	*(Timer *) timer = (Timer){DatumGetTextPCopy(values[0]), DatumGetTextPCopy(values[1]),
							   DatumGetInt64(values[2]), DatumGetJsonbPCopy(values[3]),
							   TextDatumGetCString(values[4])};
}

/* An erased stream must not have the events kept for it in the record of a failure. */
static bool
has_lapsed(const text *tenant, const Timer *timer)
{
	EventReader *reader = event_reader_open(tenant, SnapshotSelf);
	const Event *last = event_reader_last_of_stream(reader, timer->stream);
	bool lapsed = !expected_matches(timer->expected, last != NULL ? last->stream_version : 0) ||
				  (last != NULL && name_is(last->type, EVENT_TYPE_ERASED));

	event_reader_close(reader);
	return lapsed;
}

static void
name_timer(void *firing)
{
	errcontext("timer \"%s\" of tenant \"%.*s\"", ((Firing *) firing)->key,
			   NAME_FORMAT(((Firing *) firing)->tenant));
}

static void
append_events(Firing *firing, const Timer *timer)
{
	ErrorContextCallback context = {error_context_stack, name_timer, firing};
	RunAs previous = run_as_begin(get_role_oid("eventloom_writer", false), firing->tenant,
								  "pg_catalog, pg_temp");
	char *metadata = pstrdup(metadata_current());
	AppendCommand command = {.tenant = firing->tenant};

	error_context_stack = &context;
	metadata_set(timer->metadata);
	command_parse_events(&command, timer->stream, timer->expected, timer->events,
						 ARGUMENT_PLACE("events"));
	metadata_apply(&command, timer->metadata);
	PushActiveSnapshot(GetTransactionSnapshot());
	(void) append_execute(&command);
	PopActiveSnapshot();
	metadata_set(metadata);
	error_context_stack = context.previous;
	CommandCounterIncrement();
	run_as_end(previous);
}

static void
fire_due(void *state)
{
	static Statement take = {"SELECT * FROM eventloom._take_timer($1)"};
	Firing *firing = state;
	MemoryContext memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom timer", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(memory);
	TimestampTz deadline;

	firing->fired = 0;
	firing->position = 0;
	firing->key[0] = '\0';
	if (!states_allow(append_lock_tenant(firing->tenant), ACTION_APPEND))
		firing->most = 0;
	deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), BATCH_MILLISECONDS);
	for (; firing->fired < firing->most && (firing->fired == 0 || GetCurrentTimestamp() < deadline);
		 firing->fired++)
	{
		Timer timer = {0};

		MemoryContextReset(memory);
		privileged_rows(&take, ARGUMENTS(TEXT_ARGUMENT(firing->tenant)), keep_timer, &timer);
		if (timer.key == NULL)
			break;
		text_to_cstring_buffer(timer.key, firing->key, sizeof(firing->key));
		firing->position = firing->fired == 0 ? 1 : SOMEWHERE;
		if (!has_lapsed(firing->tenant, &timer))
			append_events(firing, &timer);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(memory);
}

int
fire_now(const text *tenant)
{
	Firing firing = {name_copy(tenant), BATCH_TIMERS};

	if (has_due(tenant, GetCurrentTimestamp(), DT_NOEND))
		fire_due(&firing);
	return firing.fired;
}

static void
record_failure(const text *tenant, const text *key, const ErrorData *error)
{
	static Statement fail = {"SELECT eventloom._fail_timer($1, $2, $3, $4)"};
	bool final =
		DatumGetBool(privileged_value(&fail, ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(key),
													   TEXT_ARGUMENT(attempts_sqlstate(error)),
													   TEXT_ARGUMENT(attempts_error_text(error))))
						 .value);

	posts_add(AGENDA_TIMERS, tenant, true);
	ereport(
		final ? WARNING : LOG,
		(errmsg("a timer of tenant \"%.*s\" %s with SQLSTATE %s", NAME_FORMAT(tenant),
				final ? "has failed" : "will retry: it failed",
				unpack_sql_state(error->sqlerrcode)),
		 errdetail("eventloom.%s has the message.", final ? "failed_timers" : "pending_timers")));
}

VisitResult
fire_batch(Visit *visit)
{
	int64 fatal_at = visit->setback.fatal_at;
	Firing firing = {cstring_to_text(visit->tenant), fatal_at == 0 ? BATCH_TIMERS : 1};
	ErrorData *error;

	if (!has_due(firing.tenant, GetCurrentTimestamp(), DT_NOEND))
		return VISIT_DONE;
	visit->setback.fatal_at = 0;
	if (fatal_at > 0)
	{
		record_failure(firing.tenant, NULL, visit_fatal_error());
		return VISIT_PARTIAL;
	}

	/* The timers before one that fails are fired again, and the next batch begins with that. */
	while ((error = visit_try(visit, fire_due, &firing, &firing.position)) != NULL &&
		   firing.fired > 0)
		firing.most = firing.fired;
	if (visit_gave_way(visit) || (error == NULL && firing.fired == 0))
		return VISIT_BUSY;
	if (error != NULL)
		record_failure(firing.tenant, firing.key[0] != '\0' ? cstring_to_text(firing.key) : NULL,
					   error);
	return VISIT_PARTIAL;
}
