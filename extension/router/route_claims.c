/*
 * route_claims.c
 *		SQL: eventloom_router.claim_tenant and claim_events.
 *
 * A claim asks the databases that have tenants of the caller until one has work, and
 * names those tenants to each. The order is random, so that every database with
 * work is as likely to be served, however short the workers' sessions are.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "commit/wakeup.h"
#include "groups/claim_events.h"
#include "projections/claims.h"
#include "projections/consumer_roles.h"
#include "router/route.h"
#include "store/envelope.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_route_claim);
PG_FUNCTION_INFO_V1(eventloom_route_group_claim);

/* What has kept a claim waiting for its timeout is left alone for this many timeouts. */
#define REST_TIMEOUTS 4

/* A wait in one database ends this often, to see where the tenants are now. */
#define SLICE_MILLISECONDS 500

/* The pause between two rounds doubles from the first of these to the second. */
#define FIRST_PAUSE_MILLISECONDS 10
#define LAST_PAUSE_MILLISECONDS 250

typedef struct Candidate
{
	char *cluster;
	char *server;
	int timeout_seconds;
	bool pooled;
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
	RemoteFunction *function;
	Argument arguments[MAX_ROUTED_ARGUMENTS]; /* the call's own, the tenants, the caller's roles */
	int own_arguments;
	Interval *remote_wait; /* one of the arguments; NULL if the function cannot wait */
	Rows rows;
	bool made;
	List *failed; /* the candidates, in the last round */
} Claim;

static HTAB *rests;

static void
shuffle_in(void *state, Datum *values, bool *nulls)
{
	List **candidates = state;
	Candidate *candidate = palloc(sizeof(Candidate));
	int place = (int) pg_prng_uint64_range(&pg_global_prng_state, 0, list_length(*candidates));

	*candidate = (Candidate){TextDatumGetCString(values[0]), TextDatumGetCString(values[1]),
							 DatumGetInt32(values[2]), DatumGetBool(values[3]),
							 DatumGetArrayTypePCopy(values[4])};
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
ask(const Candidate *candidate, Claim *claim, long wait)
{
	static Failure resting = {ERRCODE_CONNECTION_FAILURE, "it timed out recently",
							  .unreachable = true};
	Failure *failure;

	if (is_resting(candidate->cluster) || is_resting(candidate->server))
		return &resting;
	if (claim->remote_wait != NULL)
		claim->remote_wait->time = wait * INT64CONST(1000);
	claim->arguments[claim->own_arguments] = pointer_argument(TEXTARRAYOID, candidate->tenants);
	claim->arguments[claim->own_arguments + 1] = TEXT_ARGUMENT(consumer_roles_of_caller());
	failure = route_function_call(claim->function, candidate->cluster, claim->arguments,
								  candidate->timeout_seconds * 1000L + wait, keep_claim, claim);
	if (failure != NULL && failure->timed_out)
	{
		Rest *rest = hash_search(rests, failure->sent ? candidate->cluster : candidate->server,
								 HASH_ENTER, NULL);

		rest->until =
			GetCurrentTimestamp() + candidate->timeout_seconds * USECS_PER_SEC * REST_TIMEOUTS;
	}
	return failure;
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

/*
 * Asks each database once, and returns whether it has waited there. Only a sole
 * database can do the waiting, and not behind a pooler: a few idle workers would
 * hold all its connections, and the appends that they wait for would queue.
 */
static bool
make_round(Claim *claim, long time_left)
{
	List *candidates = find_candidates();
	long wait = list_length(candidates) == 1 && !((Candidate *) linitial(candidates))->pooled
					? Min(time_left, SLICE_MILLISECONDS)
					: 0;
	ListCell *cell;

	claim->failed = NIL;
	foreach(cell, candidates)
	{
		Candidate *candidate = lfirst(cell);

		candidate->failure = ask(candidate, claim, wait);
		if (claim->made)
			break;
		if (candidate->failure != NULL)
			claim->failed = lappend(claim->failed, candidate);
	}
	if (claim->failed != NIL && list_length(claim->failed) == list_length(candidates))
		raise_for(linitial(claim->failed));
	return wait > 0;
}

static long
milliseconds_until(TimestampTz deadline)
{
	return TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
}

static Datum
make_claim(Claim *claim, long wait)
{
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), wait);
	long pause = FIRST_PAUSE_MILLISECONDS;
	MemoryContext round = AllocSetContextCreate(CurrentMemoryContext, "eventloom claim round",
												ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(round);

	route_require_own_transaction();
	if (rests == NULL)
		rests = hash_create("eventloom resting databases", 16,
							&(HASHCTL){.keysize = NAMEDATALEN, .entrysize = sizeof(Rest)},
							HASH_ELEM | HASH_STRINGS);
	for (;;)
	{
		bool has_waited = make_round(claim, milliseconds_until(deadline));

		if (claim->made || milliseconds_until(deadline) == 0)
			break;
		if (!has_waited)
			wakeup_nap(Min(pause, milliseconds_until(deadline)));
		pause = Min(2 * pause, LAST_PAUSE_MILLISECONDS);
		MemoryContextReset(round);
	}
	if (claim->failed != NIL)
		warn_of(claim->failed);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(round);
	return call_end_rows(&claim->rows);
}

/* claim_tenant(name, version, lease) */
Datum
eventloom_route_claim(PG_FUNCTION_ARGS)
{
	static char *const names[] = {"name", "version", "lease", "tenants", ROLES_ARGUMENT};
	static const Oid types[] = {TEXTOID, INT4OID, INTERVALOID, TEXTARRAYOID, TEXTOID};
	static RemoteFunction *function;
	Claim claim = {.own_arguments = CLAIM_ARGUMENTS};

	call_begin_rows(&claim.rows, fcinfo, 4);
	claims_check_call(fcinfo, claim.arguments);
	if (function == NULL)
		function = route_function_describe("_claim_among", lengthof(names), names, types,
										   fcinfo->flinfo->fn_oid);
	claim.function = function;
	return make_claim(&claim, 0);
}

/* claim_events(name, version, max_count, lease, wait) */
Datum
eventloom_route_group_claim(PG_FUNCTION_ARGS)
{
	static char *const names[] = {"name", "version", "max_count",	"lease",
								  "wait", "tenants", ROLES_ARGUMENT};
	static const Oid types[] = {TEXTOID,	 INT4OID,	   INT4OID, INTERVALOID,
								INTERVALOID, TEXTARRAYOID, TEXTOID};
	static RemoteFunction *function;
	ClaimRequest request = claim_events_check_call(fcinfo);
	Interval wait = {0};
	Claim claim = {.arguments = {TEXT_ARGUMENT(request.name), INT4_ARGUMENT(request.version),
								 INT4_ARGUMENT(request.max_count), request.lease,
								 pointer_argument(INTERVALOID, &wait)},
				   .own_arguments = 5,
				   .remote_wait = &wait};

	call_begin_rows(&claim.rows, fcinfo, ENVELOPE_COLUMNS + 2);
	if (function == NULL)
		function = route_function_describe("_claim_events_among", lengthof(names), names, types,
										   fcinfo->flinfo->fn_oid);
	claim.function = function;
	return make_claim(&claim, request.wait);
}
