/*
 * acknowledge.c
 *		SQL: ack_events and nack_event.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/array.h"
#include "utils/timestamp.h"

#include "base/input.h"
#include "commit/group_commit.h"
#include "commit/posts.h"
#include "projections/locks.h"
#include "projections/projections.h"
#include "store/privileged.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_ack_events);
PG_FUNCTION_INFO_V1(eventloom_nack_event);

#define MAX_OFFSETS 100000
#define MAX_RETRY_MILLISECONDS (24L * SECS_PER_DAY * 1000)

/* For a call that begins (name, version, token). The caller ends the writes. */
static const Projection *
begin_writes(FunctionCallInfo fcinfo, const text *tenant, const char *function)
{
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	int32 version = DatumGetInt32(call_required(fcinfo, 1, "version"));
	const Projection *projection;

	PreventCommandIfReadOnly(function);
	(void) locks_share_projection(name, version, true);
	projection = projections_require_consumer(PROJECTION_GROUP, name, version);
	scope_require_writable(tenant);

	posts_add(agenda_key(name, version), tenant, false);
	wakeup_at_commit(WAKEUP_CHECKPOINTS, tenant);
	group_commit_join();
	group_commit_begin_own_writes();
	return projection;
}

/* ack_events(name, version, token, offsets, tenant) */
Datum
eventloom_ack_events(PG_FUNCTION_ARGS)
{
	static Statement ack = {"SELECT eventloom._ack($1, $2, $3, $4, $5)"};
	text *tenant = caller_readable_tenant(fcinfo, 4, ACCESS_READ);
	int64 token = call_number(fcinfo, 2, "token");
	ArrayType *offsets = call_has(fcinfo, 3) ? PG_GETARG_ARRAYTYPE_P(3) : NULL;
	const Projection *projection;
	Datum count;

	if (offsets != NULL && array_contains_nulls(offsets))
		input_refuse(ERRCODE_NULL_VALUE_NOT_ALLOWED, ARGUMENT_PLACE("offsets"),
					 "must not contain NULL");
	if (offsets != NULL && ArrayGetNItems(ARR_NDIM(offsets), ARR_DIMS(offsets)) > MAX_OFFSETS)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, ARGUMENT_PLACE("offsets"),
					 "has more than " CppAsString2(MAX_OFFSETS) " elements");

	projection = begin_writes(fcinfo, tenant, "ack_events()");
	count = privileged_value(&ack,
							 ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection), INT8_ARGUMENT(token),
									   pointer_argument(INT8ARRAYOID, offsets)))
				.value;
	group_commit_end_own_writes();
	return count;
}

/* nack_event(name, version, token, tenant_offset, error, retry_after, tenant) */
Datum
eventloom_nack_event(PG_FUNCTION_ARGS)
{
	static Statement nack = {"SELECT eventloom._nack($1, $2, $3, $4, $5, $6, $7)"};
	text *tenant = caller_readable_tenant(fcinfo, 6, ACCESS_READ);
	int64 token = call_number(fcinfo, 2, "token");
	int64 offset = call_number(fcinfo, 3, "tenant_offset");
	text *error = call_has(fcinfo, 4) ? PG_GETARG_TEXT_PP(4) : NULL;
	Argument retry_at = {TIMESTAMPTZOID, .null = true};
	const Projection *projection;

	if (call_has(fcinfo, 5))
		retry_at = TIME_ARGUMENT(TimestampTzPlusMilliseconds(
			GetCurrentTimestamp(),
			call_duration(fcinfo, 5, "retry_after", MAX_RETRY_MILLISECONDS)));

	projection = begin_writes(fcinfo, tenant, "nack_event()");
	privileged_value(&nack, ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection), INT8_ARGUMENT(token),
									  INT8_ARGUMENT(offset), TEXT_ARGUMENT(error), retry_at));
	group_commit_end_own_writes();
	PG_RETURN_VOID();
}
