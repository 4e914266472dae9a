/*
 * claim_events.c
 *		SQL: claim_events. It visits tenants until one has events to give.
 *
 * A visit locks the tenant's checkpoint, in a subtransaction that is undone if it claims
 * nothing: the caller goes on to wait or to work, and must not keep others out meanwhile.
 * What such visits would have changed, by passing events, is done again at the end.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/input.h"
#include "base/subtransaction.h"
#include "commit/group_commit.h"
#include "commit/posts.h"
#include "groups/claim_events.h"
#include "groups/selection.h"
#include "projections/claims.h"
#include "projections/locks.h"
#include "projections/search.h"
#include "projections/wait.h"
#include "store/catalog.h"
#include "tenancy/scope.h"
#include "tenancy/write_intent.h"

PG_FUNCTION_INFO_V1(eventloom_claim_events);

#define MAX_COUNT 10000

/* Beside those of projections/locks.c. */
#define TURN_LOCK_SPACE 0x4c52

/* For another claim to commit. One that takes longer is in an open transaction. */
#define BUSY_MILLISECONDS 250

/* Reading more events than this again at each look would cost too much, so the wait ends. */
#define LARGE_PASS 2000

/* How soon a visit that was undone is repeated, and when even a busy transaction must keep it. */
#define UNTIDY_INTERVAL USECS_PER_SEC
#define UNTIDY_AGE (5 * USECS_PER_SEC)

typedef enum Outcome
{
	OUTCOME_NOTHING,
	OUTCOME_BUSY,
	OUTCOME_UNTIDY, /* it has changes that were not kept */
	OUTCOME_KEPT
} Outcome;

typedef struct Claiming
{
	ClaimRequest request;
	const Projection *projection;
	uint64 generation;
	Rows rows;
	bool claimed;
	bool has_locks; /* so it must not wait any more */
	List *untidy;
	NameMap *untidy_names;
	MemoryContext memory;

	/* Of the current visit. */
	text *tenant;
	bool waits;
	bool tidies;
	Outcome outcome;
	TimestampTz next_time;
} Claiming;

ClaimRequest
claim_events_check_call(FunctionCallInfo fcinfo)
{
	ClaimRequest request;

	scope_require_access(ACCESS_READ);
	PreventCommandIfReadOnly("claim_events()");
	request.name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	request.version = DatumGetInt32(call_required(fcinfo, 1, "version"));
	request.max_count = DatumGetInt32(call_required(fcinfo, 2, "max_count"));
	if (request.max_count < 1 || request.max_count > MAX_COUNT)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE("max_count"),
					 "must be from 1 to " CppAsString2(MAX_COUNT));
	request.lease = claims_lease(fcinfo, 3);
	request.wait = call_duration(fcinfo, 4, "wait", MAX_WAIT_MILLISECONDS);
	return request;
}

static void
refresh_projection(Claiming *claiming)
{
	MemoryContext caller;

	if (claiming->projection != NULL && claiming->generation == catalog_generation())
		return;
	caller = MemoryContextSwitchTo(claiming->rows.work);
	claiming->generation = catalog_generation();
	claiming->projection = projections_require_consumer(PROJECTION_GROUP, claiming->request.name,
														claiming->request.version);
	MemoryContextSwitchTo(caller);
}

/* Claims queue for this before the checkpoint's row, where all who wait would wake at once. */
static bool
take_turn(const Claiming *claiming, bool wait)
{
	uint64 hash =
		hash_bytes_extended((const unsigned char *) VARDATA_ANY(claiming->tenant),
							(int) VARSIZE_ANY_EXHDR(claiming->tenant),
							agenda_key(claiming->request.name, claiming->request.version));
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) (hash >> 32), (uint32) hash, TURN_LOCK_SPACE);
	return LockAcquire(&tag, ExclusiveLock, false, !wait) != LOCKACQUIRE_NOT_AVAIL;
}

static void
await_turn(void *claiming)
{
	(void) take_turn(claiming, true);
}

static void
lock_checkpoint(void *state)
{
	static Statement take = {"SELECT eventloom._take_checkpoint($1, $2, $3)"};
	Claiming *claiming = state;

	privileged_value(&take, ARGUMENTS(PROGRESS_ARGUMENTS(claiming->tenant, claiming->projection)));
}

static bool
wait_briefly(Claiming *claiming, void (*lock)(void *claiming))
{
	ErrorData *error;
	LockWait wait;

	if (!claiming->waits)
		return false;
	error = give_way_try(lock, claiming, BUSY_MILLISECONDS, &wait);
	if (error != NULL && wait.mode == NoLock)
		ReThrowError(error);
	return error == NULL;
}

/* False if others have the tenant. Tidying may go through more tenants than there can be locks. */
static bool
open_tenant(Claiming *claiming, GroupState *state, int most)
{
	if (!locks_share_projection(claiming->request.name, claiming->request.version, false) ||
		!(claiming->tidies || take_turn(claiming, false) || wait_briefly(claiming, await_turn)))
		return false;
	refresh_projection(claiming);
	return state_open(state, claiming->tenant, claiming->projection, most) ||
		   (wait_briefly(claiming, lock_checkpoint) &&
			state_open(state, claiming->tenant, claiming->projection, most));
}

static void
give_back_unreadable(const Claiming *claiming, const Selection *selection)
{
	static Statement nack = {"SELECT eventloom._nack($1, $2, $3, $4, $5, $6, NULL)"};
	ListCell *cell;

	foreach(cell, selection->unreadable)
	{
		const Unreadable *event = lfirst(cell);

		privileged_value(
			&nack, ARGUMENTS(PROGRESS_ARGUMENTS(claiming->tenant, claiming->projection),
							 INT8_ARGUMENT(selection->token), INT8_ARGUMENT(event->tenant_offset),
							 TEXT_ARGUMENT(event->error)));
	}
}

/* Returns whether to keep what it has done. */
static bool
visit_tenant(void *argument)
{
	Claiming *claiming = argument;
	const ClaimRequest *request = &claiming->request;
	Selection selection = {&claiming->rows, .most = claiming->claimed ? 0 : request->max_count};
	GroupState state;

	claiming->outcome = OUTCOME_NOTHING;
	claiming->next_time = DT_NOEND;
	if (!states_allow(write_intent_declare(claiming->tenant), ACTION_READ))
		return false;
	claiming->outcome = OUTCOME_BUSY;
	if (!open_tenant(claiming, &state, selection.most))
		return false;
	claiming->outcome = OUTCOME_NOTHING;
	if (state.is_paused)
		return false;

	selection.token = Max(state.token + 1, GetCurrentTimestamp());
	selection_make(&selection, &state);
	claiming->next_time = state.next_time;
	if (selection.count == 0 && !(claiming->tidies && state.changed) &&
		selection.passed_over < LARGE_PASS)
	{
		claiming->outcome = state.changed || selection.most == 0 ? OUTCOME_UNTIDY : OUTCOME_NOTHING;
		return false;
	}

	posts_add(agenda_key(request->name, request->version), claiming->tenant, false);
	wakeup_at_commit(WAKEUP_CHECKPOINTS, claiming->tenant);
	state_save(&state, selection.token, request->lease, selection.events, selection.count);
	give_back_unreadable(claiming, &selection);
	claiming->outcome = OUTCOME_KEPT;
	claiming->claimed |= selection.row_count > 0;
	claiming->has_locks = true;
	return true;
}

static Visit *
copy_visit(const Visit *visit)
{
	return memcpy(palloc(sizeof(Visit)), visit, sizeof(Visit));
}

static Outcome
make_visit(Claiming *claiming, const Visit *visit, bool waits)
{
	MemoryContext caller = MemoryContextSwitchTo(claiming->memory);

	MemoryContextReset(claiming->memory);
	claiming->tenant = cstring_to_text(visit->tenant);
	claiming->waits = waits;
	subtransaction_keep_if(visit_tenant, claiming);
	MemoryContextSwitchTo(caller);

	if (claiming->outcome == OUTCOME_KEPT)
		agenda_return(visit, 0);
	else if (claiming->outcome == OUTCOME_NOTHING && claiming->next_time == DT_NOEND)
		agenda_drop(visit);
	else if (claiming->outcome == OUTCOME_NOTHING)
		agenda_await_post(visit, claiming->next_time);
	else if (claiming->outcome == OUTCOME_UNTIDY && !claiming->tidies)
	{
		agenda_await_post(visit, Min(claiming->next_time, GetCurrentTimestamp() + UNTIDY_INTERVAL));
		if (name_map_get(claiming->untidy_names, claiming->tenant) == NULL)
		{
			name_map_put(claiming->untidy_names, name_copy(claiming->tenant), claiming);
			claiming->untidy = lappend(claiming->untidy, copy_visit(visit));
		}
	}
	return claiming->outcome;
}

static void
make_pass(Claiming *claiming, Search *search)
{
	Visit busy = {0};
	Visit visit;

	while (!claiming->claimed && search_next(search, &visit))
		if (make_visit(claiming, &visit, false) == OUTCOME_BUSY && busy.key == 0)
			busy = visit;
	if (!claiming->claimed && busy.key != 0)
		(void) make_visit(claiming, &busy, true);
}

static void
tidy_up(Claiming *claiming)
{
	ListCell *cell;

	claiming->tidies = true;
	foreach(cell, claiming->untidy)
	{
		const Visit *visit = lfirst(cell);

		if (!claiming->claimed || !IsTransactionBlock() ||
			GetCurrentTimestamp() - visit->posted > UNTIDY_AGE)
			(void) make_visit(claiming, visit, false);
	}
}

/* claim_events(name, version, max_count, lease, wait), and _claim_events_among(..., tenants) */
Datum
eventloom_claim_events(PG_FUNCTION_ARGS)
{
	Claiming claiming = {0};
	TimestampTz deadline;
	Search *search;

	call_begin_rows(&claiming.rows, fcinfo, ENVELOPE_COLUMNS + 2);
	claiming.request = claim_events_check_call(fcinfo);
	claiming.untidy_names = name_map_create(8);
	claiming.memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom claim", ALLOCSET_DEFAULT_SIZES);
	deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), claiming.request.wait);
	refresh_projection(&claiming);

	group_commit_join();
	group_commit_begin_own_writes();
	search = search_begin(claiming.projection,
						  PG_NARGS() > 5 ? DatumGetArrayTypeP(call_required(fcinfo, 5, "tenants"))
										 : NULL);
	for (;;)
	{
		make_pass(&claiming, search);
		if (claiming.has_locks || GetCurrentTimestamp() >= deadline)
			break;
		wait_require_new_snapshots();
		search_again(search, deadline);
		AcceptInvalidationMessages();
		refresh_projection(&claiming);
	}
	tidy_up(&claiming);
	group_commit_end_own_writes();
	return call_end_rows(&claiming.rows);
}
