/*
 * lifecycle.c
 *		SQL: create_tenant, and what administration needs to know of a tenant's row.
 */
#include "postgres.h"

#include "access/transam.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "base/call.h"
#include "base/name.h"
#include "base/sqlstate.h"
#include "store/audit.h"
#include "store/event.h"
#include "tenancy/scope.h"
#include "tenancy/write_intent.h"

PG_FUNCTION_INFO_V1(eventloom_create_tenant);
PG_FUNCTION_INFO_V1(eventloom_require_state);
PG_FUNCTION_INFO_V1(eventloom_await_writers);
PG_FUNCTION_INFO_V1(eventloom_lock_holder);

/* create_tenant(tenant, activate) */
Datum
eventloom_create_tenant(PG_FUNCTION_ARGS)
{
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	bool activate = DatumGetBool(call_required(fcinfo, 1, "activate"));
	TenantState state;

	scope_require_access(ACCESS_ADMINISTER);
	PreventCommandIfReadOnly("create_tenant()");
	if (!scope_is_multi_tenant() && !name_is(tenant, DEFAULT_TENANT))
		ereport(ERROR, (errcode(ERRCODE_TENANT_NOT_ALLOWED),
						errmsg("tenant \"%.*s\" cannot be created in a single-tenant store",
							   NAME_FORMAT(tenant)),
						errhint("Call eventloom.enable_multi_tenancy() first.")));

	state = tenants_state(tenant);
	if (state == TENANT_DELETED || state == TENANT_MOVED)
		states_refuse(tenant, state);
	if (state != TENANT_UNKNOWN)
		ereport(ERROR, (errcode(ERRCODE_UNIQUE_VIOLATION),
						errmsg("tenant \"%.*s\" exists already", NAME_FORMAT(tenant))));

	tenants_create(tenant, activate ? TENANT_ACTIVE : TENANT_PROVISIONING);
	audit_record("create_tenant", tenant, event_empty_object());
	PG_RETURN_VOID();
}

/* _require_state(tenant, states) */
Datum
eventloom_require_state(PG_FUNCTION_ARGS)
{
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	TenantState state = tenants_state(tenant);
	text *name = cstring_to_text(states_name(state));
	text **states = NULL;
	int count = event_labels(call_required(fcinfo, 1, "states"), &states);

	if (!name_in_list(name, states, count))
		states_refuse(tenant, state);
	PG_RETURN_TEXT_P(name);
}

Datum
eventloom_await_writers(PG_FUNCTION_ARGS)
{
	write_intent_await(PG_GETARG_TEXT_PP(0));
	PG_RETURN_VOID();
}

Datum
eventloom_lock_holder(PG_FUNCTION_ARGS)
{
	TransactionId holder = tenants_lock_holder(PG_GETARG_TEXT_PP(0));

	fcinfo->isnull = !TransactionIdIsValid(holder);
	return TransactionIdGetDatum(holder);
}
