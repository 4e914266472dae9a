/*
 * consumers.c
 *		SQL: checkpoints and waits.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/call.h"
#include "base/signatures.h"
#include "commit/posts.h"
#include "projections/projections.h"
#include "projections/wait.h"
#include "store/privileged.h"
#include "tenancy/caller.h"

PG_FUNCTION_INFO_V1(eventloom_checkpoint);
PG_FUNCTION_INFO_V1(eventloom_save_checkpoint);
PG_FUNCTION_INFO_V1(eventloom_wait_for_events);
PG_FUNCTION_INFO_V1(eventloom_wait_for_projection);

/* A projection's name and version are the first arguments. */
static text *
name_argument(FunctionCallInfo fcinfo)
{
	return call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
}

static int32
version_argument(FunctionCallInfo fcinfo)
{
	return DatumGetInt32(call_required(fcinfo, 1, "version"));
}

/* checkpoint(name, version, tenant) */
Datum
eventloom_checkpoint(PG_FUNCTION_ARGS)
{
	text *tenant = caller_readable_tenant(fcinfo, 2, ACCESS_READ);

	PG_RETURN_INT64(
		wait_current_progress(tenant, name_argument(fcinfo), version_argument(fcinfo)).checkpoint);
}

/* save_checkpoint(name, version, from_offset, to_offset, token, tenant) */
Datum
eventloom_save_checkpoint(PG_FUNCTION_ARGS)
{
	static Statement save = {"SELECT eventloom._save_checkpoint($1, $2, $3, $4, $5, $6)"};
	text *tenant = caller_readable_tenant(fcinfo, 5, ACCESS_READ);

	PreventCommandIfReadOnly("save_checkpoint()");
	(void) projections_require_consumer(PROJECTION_EXTERNAL, name_argument(fcinfo),
										version_argument(fcinfo));
	posts_add(agenda_key(name_argument(fcinfo), version_argument(fcinfo)), tenant, false);
	wakeup_at_commit(WAKEUP_CHECKPOINTS, tenant);
	return privileged_value(&save,
							ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(name_argument(fcinfo)),
									  INT4_ARGUMENT(version_argument(fcinfo)),
									  INT8_ARGUMENT(call_number(fcinfo, 2, "from_offset")),
									  INT8_ARGUMENT(call_number(fcinfo, 3, "to_offset")),
									  {INT8OID, PG_GETARG_DATUM(4), PG_ARGISNULL(4)}))
		.value;
}

static const pg_uuid_t *
event_id_argument(FunctionCallInfo fcinfo, int position)
{
	return call_has(fcinfo, position) ? PG_GETARG_UUID_P(position) : NULL;
}

/* wait_for_events(after_offset, timeout, tenant, after_event_id) */
Datum
eventloom_wait_for_events(PG_FUNCTION_ARGS)
{
	text *tenant = caller_tenant(fcinfo, 2, ACCESS_READ);
	int64 after_offset = call_number(fcinfo, 0, "after_offset");

	signatures_check_first(fcinfo);
	PG_RETURN_INT64(wait_for_events(tenant, after_offset, event_id_argument(fcinfo, 3),
									call_duration(fcinfo, 1, "timeout", MAX_WAIT_MILLISECONDS)));
}

/* wait_for_projection(name, version, tenant_offset, timeout, tenant, after_event_id) */
Datum
eventloom_wait_for_projection(PG_FUNCTION_ARGS)
{
	text *tenant = caller_tenant(fcinfo, 4, ACCESS_READ);

	PG_RETURN_BOOL(wait_for_projection(tenant, name_argument(fcinfo), version_argument(fcinfo),
									   call_number(fcinfo, 2, "tenant_offset"),
									   event_id_argument(fcinfo, 5),
									   call_duration(fcinfo, 3, "timeout", MAX_WAIT_MILLISECONDS)));
}
