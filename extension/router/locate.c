/*
 * locate.c
 *		SQL: where a tenant's database is, for the roles that may read the tenant.
 */
#include "postgres.h"

#include "base/call.h"
#include "base/name.h"
#include "store/privileged.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_locate);

/* locate(tenant). It needs no scope, and leaves the scope alone. */
Datum
eventloom_locate(PG_FUNCTION_ARGS)
{
	static Statement location = {"SELECT * FROM eventloom_router._location($1)"};
	text *tenant;
	Rows rows;

	call_begin_rows(&rows, fcinfo, ANY_COLUMNS);
	tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	scope_require_access(ACCESS_READ);
	scope_require_allowed(tenant);
	privileged_rows(&location, ARGUMENTS(TEXT_ARGUMENT(tenant)), call_add_row, &rows);
	return call_end_rows(&rows);
}
