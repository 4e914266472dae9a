/*
 * schedule.c
 *		SQL: schedule_append and cancel_scheduled.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "commit/posts.h"
#include "definitions/rules.h"
#include "log/command.h"
#include "log/metadata.h"
#include "store/privileged.h"
#include "tenancy/caller.h"
#include "tenancy/write_intent.h"
#include "timers/schedule.h"

PG_FUNCTION_INFO_V1(eventloom_schedule_append);
PG_FUNCTION_INFO_V1(eventloom_cancel_scheduled);

bool schedule_is_frozen;

/* A timer that the snapshot cannot see would stay, though the caller is told that there is none. */
static bool
cancel(const text *tenant, const text *key)
{
	static Statement delete = {"SELECT eventloom._cancel($1, $2)"};
	static Statement find = {"SELECT true FROM eventloom.timers WHERE (tenant, key) = ($1, $2)"};
	const Argument *arguments = ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(key));
	NullableDatum hidden = {.isnull = true};

	if (DatumGetBool(privileged_value(&delete, arguments).value))
		return true;
	if (IsolationUsesXactSnapshot())
		privileged_latest_rows(&find, arguments, privileged_keep_value, &hidden);
	if (!hidden.isnull)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("could not serialize access: the timer was scheduled after this "
							   "transaction's snapshot"),
						errhint("Run the transaction again.")));
	return false;
}

/* schedule_append(key, due_at, stream, expected, events, tenant) */
Datum
eventloom_schedule_append(PG_FUNCTION_ARGS)
{
	static Statement schedule = {"SELECT eventloom._schedule($1, $2, $3, $4, $5, $6, $7)"};
	text *tenant = caller_tenant(fcinfo, 5, ACCESS_WRITE);
	text *key = call_name(fcinfo, 0, "key", MAX_LABEL_BYTES);
	TimestampTz due_at = DatumGetTimestampTz(call_required(fcinfo, 1, "due_at"));
	text *stream = call_name(fcinfo, 2, "stream", MAX_STREAM_BYTES);
	ExpectedVersion expected = DatumGetInt64(call_required(fcinfo, 3, "expected"));
	Jsonb *events = call_document(fcinfo, 4, "events");
	AppendCommand command = {0};

	if (TIMESTAMP_NOT_FINITE(due_at))
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE("due_at"), "must be finite");

	/* What the append would refuse in its input is refused now. */
	command_parse_events(&command, stream, expected, events, ARGUMENT_PLACE("events"));
	metadata_apply(&command, metadata_current());
	rules_enforce(rules_check(command.events, command.event_count, false));

	PreventCommandIfReadOnly("schedule_append()");
	if (schedule_is_frozen)
		PG_RETURN_VOID();
	if (!scope_is_multi_tenant() && tenants_state(tenant) == TENANT_UNKNOWN)
		tenants_create_if_absent(tenant);
	states_require(tenant, write_intent_declare(tenant), ACTION_APPEND);

	posts_add(AGENDA_TIMERS, tenant, true);

	/* It would lapse, and until then keep events for a stream that must have none. */
	if (event_reader_is_erased(tenant, stream))
	{
		(void) cancel(tenant, key);
		PG_RETURN_VOID();
	}
	wakeup_at_commit(WAKEUP_RUNNERS, NULL);
	privileged_value(&schedule, ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(key),
										  TIME_ARGUMENT(due_at), TEXT_ARGUMENT(stream),
										  TEXT_ARGUMENT(cstring_to_text(expected_format(expected))),
										  pointer_argument(JSONBOID, events),
										  TEXT_ARGUMENT(cstring_to_text(metadata_current()))));
	PG_RETURN_VOID();
}

/* cancel_scheduled(key, tenant) */
Datum
eventloom_cancel_scheduled(PG_FUNCTION_ARGS)
{
	text *tenant = caller_readable_tenant(fcinfo, 1, ACCESS_WRITE);
	text *key = call_name(fcinfo, 0, "key", MAX_LABEL_BYTES);

	PreventCommandIfReadOnly("cancel_scheduled()");
	if (schedule_is_frozen)
		PG_RETURN_BOOL(false);
	scope_require_writable(tenant);
	posts_add(AGENDA_TIMERS, tenant, true);
	PG_RETURN_BOOL(cancel(tenant, key));
}
