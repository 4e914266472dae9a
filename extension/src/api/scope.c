/*
 * scope.c
 *		SQL: set_tenant, current_tenant, and what the policies and their tables need.
 */
#include "postgres.h"

#include "commands/trigger.h"
#include "utils/inval.h"

#include "api/call.h"
#include "commit/barrier.h"
#include "name.h"

PG_FUNCTION_INFO_V1(eventloom_set_tenant);
PG_FUNCTION_INFO_V1(eventloom_current_tenant);
PG_FUNCTION_INFO_V1(eventloom_durable);
PG_FUNCTION_INFO_V1(eventloom_invalidate);

Datum
eventloom_set_tenant(PG_FUNCTION_ARGS)
{
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);

	scope_set(tenant);
	PG_RETURN_TEXT_P(tenant);
}

Datum
eventloom_current_tenant(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(scope_tenant(NULL));
}

/* _durable(xmin): the read barrier, for the policy of a plain SELECT */
Datum
eventloom_durable(PG_FUNCTION_ARGS)
{
	TransactionId writer = DatumGetTransactionId(PG_GETARG_DATUM(0));
	TransactionId *passed = fcinfo->flinfo->fn_extra;

	if (passed == NULL)
		passed = fcinfo->flinfo->fn_extra =
			MemoryContextAllocZero(fcinfo->flinfo->fn_mcxt, sizeof(TransactionId));
	if (*passed != writer)
		barrier_wait(writer);
	*passed = writer;
	PG_RETURN_BOOL(true);
}

/*
 * _invalidate(): a trigger for tables whose rows sessions cache. They hear of
 * the change at commit, on standbys too, as they would of a GRANT.
 */
Datum
eventloom_invalidate(PG_FUNCTION_ARGS)
{
	if (!CALLED_AS_TRIGGER(fcinfo))
		ereport(ERROR, (errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
						errmsg("eventloom._invalidate() can only be called as a trigger")));
	CacheInvalidateRelcache(((TriggerData *) fcinfo->context)->tg_relation);
	PG_RETURN_POINTER(NULL);
}
