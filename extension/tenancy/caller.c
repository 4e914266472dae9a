/*
 * caller.c
 *		The tenant that a call of a data function is for.
 */
#include "postgres.h"

#include "base/name.h"
#include "tenancy/caller.h"

text *
caller_tenant(FunctionCallInfo fcinfo, int position, Access access)
{
	scope_require_access(access);
	return scope_tenant(call_any_name(fcinfo, position, "tenant", MAX_TENANT_BYTES));
}

text *
caller_readable_tenant(FunctionCallInfo fcinfo, int position, Access access)
{
	text *tenant = caller_tenant(fcinfo, position, access);

	scope_require_readable(tenant);
	return tenant;
}
