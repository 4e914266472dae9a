/*
 * claims.c
 *		SQL: claim_tenant and release_claim.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "base/input.h"
#include "commit/posts.h"
#include "projections/claims.h"
#include "projections/search.h"
#include "store/catalog.h"
#include "tenancy/caller.h"
#include "tenancy/write_intent.h"

PG_FUNCTION_INFO_V1(eventloom_claim_tenant);
PG_FUNCTION_INFO_V1(eventloom_claimable);
PG_FUNCTION_INFO_V1(eventloom_release_claim);

#define MAX_LEASE_MILLISECONDS (SECS_PER_DAY * 1000L)

/* Among so many of the list's first tenants, the one that was claimed longest ago is preferred. */
#define CANDIDATES 16

typedef struct Claim
{
	Rows rows;
	bool made;
} Claim;

Argument
claims_lease(FunctionCallInfo fcinfo, int position)
{
	Interval *lease = palloc0(sizeof(Interval));

	lease->time =
		call_duration(fcinfo, position, "lease", MAX_LEASE_MILLISECONDS) * INT64CONST(1000);
	if (lease->time == 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE("lease"), "must not be zero");
	return pointer_argument(INTERVALOID, lease);
}

void
claims_check_call(FunctionCallInfo fcinfo, Argument *arguments)
{
	scope_require_access(ACCESS_READ);
	PreventCommandIfReadOnly("claim_tenant()");
	arguments[2] = claims_lease(fcinfo, 2);
	arguments[0] = TEXT_ARGUMENT(call_name(fcinfo, 0, "name", MAX_LABEL_BYTES));
	arguments[1] = (Argument){INT4OID, call_required(fcinfo, 1, "version")};
}

/* The next tenant with unread events and no lease. Those that it passes leave the list. */
static text *
next_candidate(Search *search, const Projection *projection)
{
	static Statement query = {"SELECT eventloom._claimable_from($1, $2, $3)"};
	Visit visit;

	while (search_next(search, &visit))
	{
		text *tenant = cstring_to_text(visit.tenant);
		NullableDatum from = {.isnull = true};

		if (states_allow(tenants_state(tenant), ACTION_READ))
			from = privileged_value(&query, ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection)));
		if (from.isnull || DatumGetTimestampTz(from.value) > GetCurrentTimestamp())
			agenda_drop(&visit);
		else
			return tenant;
	}
	return NULL;
}

static void
keep_claim(void *state, Datum *values, bool *nulls)
{
	Claim *claim = state;

	call_add_row(&claim->rows, values, nulls);
	claim->made = true;
}

static void
claim_from_list(Claim *claim, const Projection *projection, const Argument *given, ArrayType *among)
{
	static Statement query = {"SELECT * FROM eventloom._claim_listed($1, $2, $3, $4, $5)"};
	Search *search = search_begin(projection, among);
	text *tenant = next_candidate(search, projection);

	while (tenant != NULL && !claim->made)
	{
		Datum listed[CANDIDATES];
		int count = 0;

		for (; tenant != NULL && count < CANDIDATES; tenant = next_candidate(search, projection))
			listed[count++] = PointerGetDatum(tenant);
		privileged_rows(
			&query,
			ARGUMENTS(given[0], given[1], given[2],
					  pointer_argument(TEXTARRAYOID, construct_array(listed, count, TEXTOID, -1,
																	 false, TYPALIGN_INT)),
					  BOOL_ARGUMENT(tenant == NULL)),
			keep_claim, claim);
	}
}

static void
claim_in_old_schema(Claim *claim, const Argument *given)
{
	static Statement query = {"SELECT * FROM eventloom._claim_tenant($1, $2, $3, $4, $5)"};
	Oid grantee;
	text *only_tenant = scope_range(&grantee);

	privileged_rows(&query,
					ARGUMENTS(given[0], given[1], given[2],
							  {OIDOID, ObjectIdGetDatum(grantee), !OidIsValid(grantee)},
							  TEXT_ARGUMENT(only_tenant)),
					keep_claim, claim);
}

/* claim_tenant(name, version, lease), and _claim_among(name, version, lease, tenants) */
Datum
eventloom_claim_tenant(PG_FUNCTION_ARGS)
{
	Argument given[CLAIM_ARGUMENTS];
	Claim claim = {0};

	call_begin_rows(&claim.rows, fcinfo, 4);
	claims_check_call(fcinfo, given);
	if (catalog_storage_format() == STORAGE_FORMAT_0_1)
		claim_in_old_schema(&claim, given);
	else
		claim_from_list(
			&claim,
			projections_require_consumer(PROJECTION_EXTERNAL, DatumGetTextPP(given[0].value),
										 DatumGetInt32(given[1].value)),
			given, PG_NARGS() > 3 ? DatumGetArrayTypeP(call_required(fcinfo, 3, "tenants")) : NULL);
	return call_end_rows(&claim.rows);
}

/* _claimable(tenant) */
Datum
eventloom_claimable(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(states_allow(write_intent_declare(PG_GETARG_TEXT_PP(0)), ACTION_READ));
}

/* release_claim(name, version, token, tenant) */
Datum
eventloom_release_claim(PG_FUNCTION_ARGS)
{
	static Statement release = {"SELECT eventloom._release_claim($1, $2, $3, $4)"};
	text *tenant = caller_readable_tenant(fcinfo, 3, ACCESS_READ);
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	int32 version = DatumGetInt32(call_required(fcinfo, 1, "version"));
	int64 token = call_number(fcinfo, 2, "token");
	const Projection *projection = projections_require_consumer(PROJECTION_EXTERNAL, name, version);

	posts_add(agenda_key(name, version), tenant, false);
	return privileged_value(&release,
							ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection), INT8_ARGUMENT(token)))
		.value;
}
