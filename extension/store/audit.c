/*
 * audit.c
 *		The record of administrative acts.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "store/actor.h"
#include "store/audit.h"
#include "store/inserter.h"

PG_FUNCTION_INFO_V1(eventloom_audit);
PG_FUNCTION_INFO_V1(eventloom_actor);

/* The role outside any SECURITY DEFINER function. */
static text *
audit_actor(void)
{
	return cstring_to_text(GetUserNameFromId(GetOuterUserId(), false));
}

void
audit_record(const char *action, const text *tenant, Datum detail)
{
	Datum values[AUDIT_COLUMNS] = {
		[AUDIT_ACTED_AT] = TimestampTzGetDatum(GetCurrentTimestamp()),
		[AUDIT_ACTOR] = PointerGetDatum(audit_actor()),
		[AUDIT_ACTION] = CStringGetTextDatum(action),
		[AUDIT_TENANT] = PointerGetDatum(tenant),
		[AUDIT_DETAIL] = detail,
	};
	bool nulls[AUDIT_COLUMNS] = {[AUDIT_TENANT] = tenant == NULL};
	Rights previous = actor_begin();

	inserter_insert_one(TABLE_AUDIT, values, nulls);
	actor_end(previous);
}

/* _audit(action, tenant, detail) */
Datum
eventloom_audit(PG_FUNCTION_ARGS)
{
	PreventCommandIfReadOnly("an administrative act");
	audit_record(TextDatumGetCString(call_required(fcinfo, 0, "action")),
				 PG_ARGISNULL(1) ? NULL : PG_GETARG_TEXT_PP(1), call_required(fcinfo, 2, "detail"));
	PG_RETURN_VOID();
}

Datum
eventloom_actor(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(audit_actor());
}
