/*
 * forecast.c
 *		What can be said of a queued command before its tenant is locked.
 *
 * Others may append until the commit, so a stream's version is only known to be at
 * least what it is now. An expectation below that is a conflict, and one above it
 * may still come true. But once a queued command expects an exact version, that is
 * the version from there on, because the commit holds the lock throughout.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "commit/counters.h"
#include "definitions/rules.h"
#include "log/append.h"
#include "log/forecast.h"
#include "log/retry.h"
#include "tenancy/scope.h"

/* Without the lock, SnapshotSelf could show an event twice while its erasure commits. */
static bool
is_stored(AppendCommand *command)
{
	EventReader *reader;
	Snapshot latest;
	bool stored;

	CommandCounterIncrement();
	latest = RegisterSnapshot(GetLatestSnapshot());
	reader = event_reader_open(command->tenant, latest);
	stored = retry_find(reader, command);
	event_reader_close(reader);
	UnregisterSnapshot(latest);
	return stored;
}

static bool
is_retry(AppendCommand *command)
{
	EventReader *reader;
	Queued earlier;
	bool is_known;

	if (command->append_id == NULL)
		return false;
	if (queue_find_append_id(command->tenant, command->append_id, &earlier))
	{
		retry_require_same(&earlier.command, command);
		return true;
	}

	/* A new reader looks into the archive after the table, and so finds what is just passing over.
	 */
	reader = event_reader_open(command->tenant, SnapshotSelf);
	is_known = event_reader_first_of_append(reader, command->append_id) != NULL;
	event_reader_close(reader);
	return is_known && is_stored(command);
}

static Forecast
after_entry(const AppendEntry *entry, Forecast before)
{
	int64 wanted = entry->expected == EXPECT_NO_STREAM ? 0 : entry->expected;

	if ((wanted >= 0 && wanted < before.at_least) ||
		(before.exact && !expected_matches(entry->expected, before.at_least)))
		append_refuse_version(entry, before.at_least);
	if (wanted >= 0)
		before = (Forecast){wanted, true};
	before.at_least = Min(before.at_least, PG_INT64_MAX - entry->event_count) + entry->event_count;
	return before;
}

bool
forecast_command(AppendCommand *command, Forecast *forecast)
{
	const AppendEntry *entry = command->entries;
	TenantState state = tenants_state(command->tenant);
	Forecast before = {0};
	EventReader *reader;
	const Event *last;
	int64 version;
	bool closed;
	bool retry;

	/* The first append to a single-tenant store creates its tenant. */
	if (state != TENANT_UNKNOWN || scope_is_multi_tenant())
		states_require(command->tenant, state, ACTION_APPEND);
	counters_attach();

	/* The stream comes first: if a rival commits this very command meanwhile, its id is found. */
	reader = event_reader_open(command->tenant, SnapshotSelf);
	last = event_reader_last_of_stream(reader, entry->stream);
	version = last != NULL ? last->stream_version : 0;
	closed = last != NULL && event_ends_stream(last);
	retry = is_retry(command);
	if (closed && !retry)
		append_require_open(event_reader_last_of_stream(reader, entry->stream));
	event_reader_close(reader);
	if (retry)
	{
		counters_add(COUNTER_RETRIES, 1);
		return false;
	}

	rules_enforce(rules_check(command->events, command->event_count, false));

	/* A handler or a trigger could append between two queued commands. */
	if (queue_find_stream(command->tenant, entry->stream, &before))
		before.exact = before.exact && before.at_least >= version && !append_runs_user_code();
	before.at_least = Max(before.at_least, version);
	*forecast = after_entry(entry, before);
	return true;
}
