/*
 * append.c
 *		The one way in which events enter a tenant's log.
 *
 * The tenant's row lock is held from here to the end of the transaction. Under
 * it nothing else can add to the log, so the last offset plus one is the next,
 * and a rollback leaves no gap. Reads under the lock use SnapshotSelf: they see
 * the latest commit and this transaction's own appends at any isolation level.
 *
 * Whatever can be done before the lock is: the time under it is what limits
 * one tenant's rate.
 */
#include "postgres.h"

#include "access/table.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "commit/barrier.h"
#include "commit/counters.h"
#include "commit/group_commit.h"
#include "commit/posts.h"
#include "commit/wakeup.h"
#include "definitions/rules.h"
#include "log/append.h"
#include "log/event_id.h"
#include "log/retry.h"
#include "store/catalog.h"
#include "tenancy/scope.h"

AppendHook append_hook;
uint64 append_locks_taken;
bool (*append_has_handlers_hook)(void);

static bool
is_customized(StoreTable which)
{
	Relation table = catalog_open_table(which, RowExclusiveLock);
	bool customized = catalog_is_customized(which, table);

	table_close(table, NoLock);
	return customized;
}

bool
append_runs_user_code(void)
{
	return is_customized(TABLE_EVENTS) || is_customized(TABLE_EVENT_TAGS) ||
		   append_has_handlers_hook();
}

TenantState
append_lock_tenant(const text *tenant)
{
	TimestampTz start = GetCurrentTimestamp();
	TimestampTz end;
	TenantState state;

	PreventCommandIfReadOnly("an append");
	PreventCommandIfParallelMode("an append");
	group_commit_join();

	/* The lock order: whoever holds a tenant's row must never wait for the events. */
	table_close(catalog_open_table(TABLE_EVENTS, RowExclusiveLock), NoLock);
	state = tenants_lock(tenant);
	if (state == TENANT_UNKNOWN && !scope_is_multi_tenant() && name_is(tenant, DEFAULT_TENANT))
	{
		tenants_create_if_absent(tenant);
		state = tenants_lock(tenant);
	}
	append_locks_taken++;
	end = GetCurrentTimestamp();
	counters_add(COUNTER_LOCK_WAIT_MICROSECONDS, Max(end - start, 0));
	return state;
}

int64
append_head_offset(EventReader *reader, int events_to_come)
{
	const Event *head = event_reader_head(reader);
	int64 offset = head != NULL ? head->tenant_offset : 0;

	/* A version never exceeds the offset, so this covers both. */
	if (offset >= PG_INT64_MAX - events_to_come)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("the tenant has used up its offsets")));
	return offset;
}

static void
check_condition(EventReader *reader, const AppendCondition *condition)
{
	const Event *match = query_scan_next(
		query_scan_begin(reader, &condition->query, condition->after, PG_INT64_MAX, false));

	if (match == NULL)
		return;
	counters_add(COUNTER_CONFLICTS, 1);
	ereport(ERROR, (errcode(ERRCODE_APPEND_CONDITION_FAILED),
					errmsg("append condition failed: a later event matches its query"),
					errdetail("after=" INT64_FORMAT " found=" INT64_FORMAT, condition->after,
							  match->tenant_offset),
					errhint("Read the query again and decide anew.")));
}

void
append_require_open(const Event *last)
{
	if (last == NULL || !event_ends_stream(last))
		return;

	/* Unlike a conflict, this answer is final: a crash must not take it back. */
	barrier_wait(last->writer);
	ereport(ERROR, (errcode(ERRCODE_STREAM_CLOSED),
					errmsg("stream \"%.*s\" is closed", NAME_FORMAT(last->stream)),
					errdetail("It ends with a %.*s event.", NAME_FORMAT(last->type))));
}

void
append_refuse_version(const AppendEntry *entry, int64 version)
{
	counters_add(COUNTER_CONFLICTS, 1);
	ereport(
		ERROR,
		(errcode(ERRCODE_WRONG_EXPECTED_VERSION),
		 errmsg("wrong expected version for stream \"%.*s\"", NAME_FORMAT(entry->stream)),
		 errdetail("expected=%s actual=" INT64_FORMAT, expected_format(entry->expected), version),
		 errhint("Read the stream again and decide anew.")));
	pg_unreachable();
}

/* Checks the entry's expectation and returns the stream's version before it. */
static int64
check_entry(EventReader *reader, const AppendEntry *entry, bool may_be_closed)
{
	const Event *last = event_reader_last_of_stream(reader, entry->stream);
	int64 version = last != NULL ? last->stream_version : 0;

	if (entry->event_count > 0 && !may_be_closed)
		append_require_open(last);
	if (entry->previous != NULL)
		version = entry->previous->version_after;
	if (!expected_matches(entry->expected, version))
		append_refuse_version(entry, version);
	return version;
}

/* Checks each stream and completes its events into envelopes. */
static void
number_events(EventReader *reader, AppendCommand *command)
{
	TimestampTz now = GetCurrentTimestamp();
	int64 head = append_head_offset(reader, command->event_count);
	int32 done = 0;

	for (int e = 0; e < command->entry_count; e++)
	{
		AppendEntry *entry = &command->entries[e];

		entry->version_after =
			check_entry(reader, entry, command->erasing && event_ends_stream(command->events));
		for (int i = 0; i < entry->event_count; i++)
		{
			Event *event = &command->events[done++];

			event->tenant = command->tenant;
			event->stream = entry->stream;
			event->stream_version = ++entry->version_after;
			event->tenant_offset = head + done;
			event->append_id = command->append_id;
			event->append_position = done;
			event->recorded_at = now;
			if (!event->has_own_id)
				event_id_generate(&event->event_id, now);
		}
	}
}

typedef struct Batch
{
	EventWriter *writer;
	Event *events;
	int count;
} Batch;

static void
write_batch(void *state)
{
	Batch *batch = state;
	bool runs_user_code = event_writer_has_triggers(batch->writer) ||
						  event_writer_has_tag_triggers(batch->events, batch->count);

	if (!runs_user_code)
		group_commit_begin_own_writes();
	event_writer_store(batch->writer, batch->events, batch->count);
	if (!runs_user_code)
		group_commit_end_own_writes();
}

void
append_store(EventWriter *writer, Event *events, int count)
{
	append_hook(events->tenant, events->tenant_offset - 1, write_batch,
				&(Batch){writer, events, count});
	counters_add(COUNTER_EVENTS, count);
	wakeup_at_commit(WAKEUP_EVENTS, events->tenant);
	wakeup_runners_at_commit();
	posts_add(AGENDA_PROJECTIONS, events->tenant, false);
}

/*
 * A session's first append opens files, maps memory and fills caches. That takes
 * as long as forty appends, so it is not left for the time under the lock.
 */
static void
warm_up(const AppendCommand *command)
{
	static bool warm;
	EventReader *reader;
	pg_uuid_t id;

	if (warm)
		return;
	event_id_generate(&id, 0);
	(void) append_has_handlers_hook();
	wakeup_attach();
	(void) agenda_attach();
	reader = event_reader_open(command->tenant, SnapshotSelf);
	(void) event_reader_head(reader);
	(void) event_reader_last_of_stream(reader, command->entries->stream);
	if (command->append_id != NULL)
		(void) event_reader_first_of_append(reader, command->append_id);
	event_reader_close(reader);
	warm = true;
}

bool
append_execute(AppendCommand *command)
{
	EventWriter *writer;
	EventReader *reader;
	TenantState state;
	Breach breach;
	bool retry;

	/* A standby would refuse the writer's table lock, with a less helpful error. */
	PreventCommandIfReadOnly("an append");
	writer = event_writer_open();
	reader = event_reader_open(command->tenant, SnapshotSelf);
	event_reader_open_indexes(reader);
	warm_up(command);
	breach = rules_check(command->events, command->event_count, command->captured);

	state = append_lock_tenant(command->tenant);
	states_require(command->tenant, state, command->erasing ? ACTION_ERASE : ACTION_APPEND);

	retry = command->append_id != NULL && retry_find(reader, command);
	if (!retry)
	{
		rules_enforce(breach);
		if (command->condition != NULL)
			check_condition(reader, command->condition);
		number_events(reader, command);
	}
	event_reader_close(reader);

	if (!retry && command->event_count > 0)
		append_store(writer, command->events, command->event_count);
	event_writer_close(writer);
	counters_add(retry ? COUNTER_RETRIES : COUNTER_APPENDS, 1);
	return retry;
}
