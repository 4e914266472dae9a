/*
 * route_claims.c
 *		SQL: eventloom_router.claim_tenant.
 *
 * It asks the databases that have tenants of the caller until one has work, and
 * names those tenants to each. The order is random, so that every database with
 * work is as likely to be served, however short the workers' sessions are.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "projections/claims.h"
#include "router/route.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_route_claim);

/* What has kept a claim waiting for its timeout is left alone for this many timeouts. */
#define REST_TIMEOUTS 4

typedef struct Candidate
{
	char *cluster;
	char *server;
	int timeout_seconds;
	ArrayType *tenants;
	Failure *failure;
} Candidate;

/* Of a cluster, or of a whole server if it did not even accept the connection. */
typedef struct Rest
{
	NameData name;
	TimestampTz until;
} Rest;

typedef struct Claim
{
	Rows rows;
	bool made;
} Claim;

static HTAB *rests;

static void
shuffle_in(void *state, Datum *values, bool *nulls)
{
	List **candidates = state;
	Candidate *candidate = palloc(sizeof(Candidate));
	int place = (int) pg_prng_uint64_range(&pg_global_prng_state, 0, list_length(*candidates));

	*candidate = (Candidate){TextDatumGetCString(values[0]), TextDatumGetCString(values[1]),
							 DatumGetInt32(values[2]), DatumGetArrayTypePCopy(values[3])};
	*candidates = list_insert_nth(*candidates, place, candidate);
}

static List *
find_candidates(void)
{
	static Statement query = {"SELECT * FROM eventloom_router._claim_routes($1, $2)"};
	List *candidates = NIL;
	Oid grantee;
	text *only_tenant = scope_range(&grantee);

	privileged_rows(&query,
					ARGUMENTS({OIDOID, ObjectIdGetDatum(grantee), !OidIsValid(grantee)},
							  TEXT_ARGUMENT(only_tenant)),
					shuffle_in, &candidates);
	return candidates;
}

static bool
is_resting(const char *name)
{
	Rest *rest = hash_search(rests, name, HASH_FIND, NULL);

	return rest != NULL && GetCurrentTimestamp() < rest->until;
}

static void
keep_claim(void *state, Datum *values, bool *nulls)
{
	Claim *claim = state;

	call_add_row(&claim->rows, values, nulls);
	claim->made = true;
}

static Failure *
ask(const Candidate *candidate, RemoteFunction *function, Argument *arguments, Claim *claim)
{
	static Failure resting = {ERRCODE_CONNECTION_FAILURE, "it timed out recently",
							  .unreachable = true};
	static Failure too_old = {
		ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
		"routed claims need eventloom 0.2.0 or later in the tenants' databases",
		.hint = "Run ALTER EXTENSION eventloom UPDATE there."};
	Failure *failure;

	if (is_resting(candidate->cluster) || is_resting(candidate->server))
		return &resting;
	arguments[CLAIM_ARGUMENTS] = pointer_argument(TEXTARRAYOID, candidate->tenants);
	failure = route_function_call(function, candidate->cluster, arguments,
								  candidate->timeout_seconds * 1000L, keep_claim, claim);
	if (failure != NULL && failure->timed_out)
	{
		Rest *rest = hash_search(rests, failure->sent ? candidate->cluster : candidate->server,
								 HASH_ENTER, NULL);

		rest->until =
			GetCurrentTimestamp() + candidate->timeout_seconds * USECS_PER_SEC * REST_TIMEOUTS;
	}
	return failure != NULL && failure->sqlstate == ERRCODE_UNDEFINED_FUNCTION ? &too_old : failure;
}

/* One warning for all, with the first cause. */
static void
warn_of(const List *failed)
{
	const Candidate *first = linitial(failed);

	ereport(WARNING, (errcode(first->failure->sqlstate),
					  errmsg_plural("the claim has passed over %d database",
									"the claim has passed over %d databases", list_length(failed),
									list_length(failed)),
					  errdetail("%s", first->failure->unreachable
										  ? "It cannot be reached, or did not answer in time."
										  : first->failure->message),
					  errdetail_log("Server \"%s\": %s", first->server, first->failure->message)));
}

static void
raise_for(const Candidate *candidate)
{
	if (candidate->failure->unreachable)
		ereport(ERROR,
				(errcode(ERRCODE_CONNECTION_FAILURE),
				 errmsg("no database with tenants to claim can be reached, or answered in time"),
				 errdetail_log("Server \"%s\": %s", candidate->server, candidate->failure->message),
				 errhint("The server log has the cause.")));
	route_raise_remote(candidate->failure);
}

/* claim_tenant(name, version, lease) */
Datum
eventloom_route_claim(PG_FUNCTION_ARGS)
{
	static RemoteFunction *function;
	Argument arguments[CLAIM_ARGUMENTS + 1];
	Claim claim = {0};
	List *failed = NIL;
	bool answered = false;
	List *candidates;
	ListCell *cell;

	call_begin_rows(&claim.rows, fcinfo, 4);
	claims_check_call(fcinfo, arguments);
	route_require_own_transaction();
	if (rests == NULL)
		rests = hash_create("eventloom resting databases", 16,
							&(HASHCTL){.keysize = NAMEDATALEN, .entrysize = sizeof(Rest)},
							HASH_ELEM | HASH_STRINGS);
	if (function == NULL)
		function = route_function_describe(
			"_claim_among", lengthof(arguments), (char *[]){"name", "version", "lease", "tenants"},
			(Oid[]){TEXTOID, INT4OID, INTERVALOID, TEXTARRAYOID}, fcinfo->flinfo->fn_oid);

	candidates = find_candidates();
	foreach(cell, candidates)
	{
		Candidate *candidate = lfirst(cell);

		candidate->failure = ask(candidate, function, arguments, &claim);
		if (claim.made)
			break;
		if (candidate->failure == NULL)
			answered = true;
		else
			failed = lappend(failed, candidate);
	}
	if (failed != NIL && !answered && !claim.made)
		raise_for(linitial(failed));
	if (failed != NIL)
		warn_of(failed);
	return call_end_rows(&claim.rows);
}
