/*
 * claim_among.c
 *		SQL: a claim among given tenants, as the router makes it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "base/input.h"
#include "base/name.h"
#include "projections/claim_among.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_claim_among);

#define MAX_LEASE_MILLISECONDS (SECS_PER_DAY * 1000L)

void
claim_check_call(FunctionCallInfo fcinfo, Argument *arguments)
{
	Interval *lease = palloc0(sizeof(Interval));

	scope_require_access(ACCESS_READ);
	PreventCommandIfReadOnly("claim_tenant()");
	lease->time = call_duration(fcinfo, 2, "lease", MAX_LEASE_MILLISECONDS) * INT64CONST(1000);
	if (lease->time == 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE("lease"), "must not be zero");
	arguments[0] = TEXT_ARGUMENT(call_name(fcinfo, 0, "name", MAX_LABEL_BYTES));
	arguments[1] = (Argument){INT4OID, call_required(fcinfo, 1, "version")};
	arguments[2] = pointer_argument(INTERVALOID, lease);
}

/* _claim_among(name, version, lease, tenants) */
Datum
eventloom_claim_among(PG_FUNCTION_ARGS)
{
	static Statement claim = {"SELECT * FROM eventloom._claim_first($1, $2, $3, $4, $5, $6)"};
	Argument given[CLAIM_ARGUMENTS];
	text *only_tenant;
	Oid grantee;
	Rows rows;

	call_begin_rows(&rows, fcinfo, 4);
	claim_check_call(fcinfo, given);
	only_tenant = scope_range(&grantee);
	privileged_rows(&claim,
					ARGUMENTS(given[0], given[1], given[2],
							  {OIDOID, ObjectIdGetDatum(grantee), !OidIsValid(grantee)},
							  TEXT_ARGUMENT(only_tenant),
							  {TEXTARRAYOID, call_required(fcinfo, 3, "tenants")}),
					call_add_row, &rows);
	return call_end_rows(&rows);
}
