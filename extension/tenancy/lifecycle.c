/*
 * lifecycle.c
 *		SQL: create_tenant, and what administration needs to know of a tenant's row.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "base/call.h"
#include "base/name.h"
#include "base/sqlstate.h"
#include "base/subtransaction.h"
#include "store/audit.h"
#include "store/event.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_create_tenant);
PG_FUNCTION_INFO_V1(eventloom_require_state);
PG_FUNCTION_INFO_V1(eventloom_lock_holder);
PG_FUNCTION_INFO_V1(eventloom_is_uncommitted);

typedef struct NewTenant
{
	const text *name;
	TenantState state;
} NewTenant;

static void
add_tenant(void *state)
{
	const NewTenant *tenant = state;

	tenants_create(tenant->name, tenant->state);
	audit_record("create_tenant", tenant->name, event_empty_object());
}

/* False if a rival turns out to have added it first. */
static bool
try_to_add_tenant(NewTenant *tenant)
{
	ErrorData *error = subtransaction_try(add_tenant, tenant);

	if (error != NULL && (error->sqlerrcode != ERRCODE_UNIQUE_VIOLATION ||
						  tenants_state(tenant->name) == TENANT_UNKNOWN))
		ReThrowError(error);
	return error == NULL;
}

/* create_tenant(tenant, activate, if_not_exists) */
Datum
eventloom_create_tenant(PG_FUNCTION_ARGS)
{
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	bool activate = DatumGetBool(call_required(fcinfo, 1, "activate"));
	bool if_not_exists = PG_NARGS() > 2 && DatumGetBool(call_required(fcinfo, 2, "if_not_exists"));
	NewTenant new = {tenant, activate ? TENANT_ACTIVE : TENANT_PROVISIONING};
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
	if (state != TENANT_UNKNOWN && !if_not_exists)
		ereport(ERROR, (errcode(ERRCODE_UNIQUE_VIOLATION),
						errmsg("tenant \"%.*s\" exists already", NAME_FORMAT(tenant))));

	if (!if_not_exists)
		add_tenant(&new);
	else if (state != TENANT_UNKNOWN || !try_to_add_tenant(&new))
		ereport(NOTICE, (errmsg("tenant \"%.*s\" exists already, skipping", NAME_FORMAT(tenant))));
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
eventloom_lock_holder(PG_FUNCTION_ARGS)
{
	TransactionId holder = tenants_lock_holder(PG_GETARG_TEXT_PP(0));

	fcinfo->isnull = !TransactionIdIsValid(holder);
	return TransactionIdGetDatum(holder);
}

/* _is_uncommitted(xmin) */
Datum
eventloom_is_uncommitted(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(TransactionIdIsCurrentTransactionId(DatumGetTransactionId(PG_GETARG_DATUM(0))));
}
