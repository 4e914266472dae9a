/*
 * batch.c
 *		One step of one async projection in one tenant.
 *
 * The checkpoint's row is locked first, and moved in the same transaction as the
 * handler writes, so each event takes effect once. A step goes on in the log, or returns
 * to one held stream. It ends when the handler has appended, which frees the tenant's lock.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "commit/barrier.h"
#include "commit/posts.h"
#include "projections/batch.h"
#include "projections/narrowing.h"
#include "projections/progress.h"
#include "store/event_reader.h"
#include "store/privileged.h"
#include "tenancy/write_intent.h"

/* How long other tenants wait for a busy one. */
#define BATCH_MILLISECONDS 50

static bool
has_work(const BatchState *state, int64 up_to, TimestampTz now)
{
	if (state->failing)
		return state->retry_at <= now;
	return state->checkpoint < up_to || state->stream_retry_at <= now;
}

/* It leaves a snapshot pushed, in which the run's events are visible and durable. */
static HandlerRun
plan_run(const text *tenant, const Projection *projection, const BatchState *state, TimestampTz now)
{
	HandlerRun run = {projection, tenant};
	TransactionId writer;

	CommandCounterIncrement();
	PushCopiedSnapshot(GetTransactionSnapshot());
	if (state->stream_retry_at <= now)
	{
		run.stream = state->stream;
		run.stream_version = state->stream_version;
		run.reached = state->tenant_offset - 1;
		run.up_to = state->checkpoint;
		return run;
	}
	run.reached = state->checkpoint;
	run.up_to = event_reader_head_offset(tenant, GetActiveSnapshot(), &writer);
	run.held = state->has_held ? held_load(tenant, projection) : NULL;
	barrier_wait(writer);
	return run;
}

static bool
is_of_stream(const HandlerRun *run, int64 offset)
{
	EventReader *reader = event_reader_open(run->tenant, GetActiveSnapshot());
	const Event *event = event_reader_at(reader, offset);
	bool is = event != NULL && name_equals(event->stream, run->stream);

	event_reader_close(reader);
	return is;
}

static VisitResult
run_locked(Visit *visit, const text *tenant, const Projection *projection, Outlook *outlook)
{
	BatchState state = progress_read(tenant, projection);
	TimestampTz now = GetCurrentTimestamp();
	HandlerRun run = plan_run(tenant, projection, &state, now);
	int64 start = run.reached;
	int64 end = run.up_to;
	int64 *fatal_at = &visit->setback.fatal_at;
	ErrorData *failure;

	if (!progress_try_lock_retry(&run, &state))
	{
		PopActiveSnapshot();
		return VISIT_BUSY;
	}
	if (run.stream != NULL && *fatal_at > 0 && *fatal_at <= end && !is_of_stream(&run, *fatal_at))
		*fatal_at = 0;

	/* A retry need not narrow an array again, which may have taken a cancel or a process. */
	if (state.failing && run.stream == NULL)
		run.up_to = Min(end, start + 1);
	run.frees_tenant = true;
	run.deadline = TimestampTzPlusMilliseconds(now, BATCH_MILLISECONDS);
	failure = narrowing_run(&run, visit);
	if (failure != NULL || run.reached >= Max(*fatal_at, -*fatal_at))
		*fatal_at = 0;
	if (failure != NULL || run.reached > start || !visit_gave_way(visit))
		progress_record(&run, &state, failure);
	PopActiveSnapshot();

	outlook->reached = Max(state.checkpoint, run.reached);
	if (visit_gave_way(visit))
		return VISIT_BUSY;
	return failure == NULL && !state.has_held && run.reached >= Min(end, outlook->target)
			   ? VISIT_DONE
			   : VISIT_PARTIAL;
}

VisitResult
batch_run(Visit *visit, const text *name, int32 version, Outlook *outlook)
{
	text *tenant = cstring_to_text(visit->tenant);
	Projection named = {(text *) name, version};
	const Projection *projection;
	BatchState state;
	bool locked;

	*outlook = (Outlook){outlook->target, outlook->reached};
	if (!states_allow(write_intent_declare(tenant), ACTION_READ))
		return VISIT_DONE;

	/* Without work it takes no lock, and so writes nothing. */
	state = progress_read(tenant, &named);
	if (!has_work(&state,
				  Min(event_reader_head_offset(tenant, GetActiveSnapshot(), NULL), outlook->target),
				  GetCurrentTimestamp()))
	{
		TimestampTz retry_at = state.failing ? state.retry_at : state.stream_retry_at;

		if (state.failing && state.checkpoint >= outlook->target)
			retry_at = DT_NOEND;
		*outlook = (Outlook){outlook->target, state.checkpoint, retry_at != DT_NOEND ? retry_at : 0,
							 state.stuck};
		return VISIT_DONE;
	}

	locked = progress_try_lock(tenant, &named);
	projection = projections_find(PROJECTION_ASYNC, name, version);
	if (projection == NULL)
		return VISIT_DONE;
	return locked ? run_locked(visit, tenant, projection, outlook) : VISIT_BUSY;
}

bool
batch_apply(const text *tenant, const text *name, int32 version)
{
	static Statement take = {"SELECT eventloom._take_checkpoint($1, $2, $3)"};
	const TimestampTz any_time = DT_NOEND - 1;
	const Projection *projection;
	bool worked = false;

	privileged_value(&take,
					 ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(name), INT4_ARGUMENT(version)));
	projection = projections_find(PROJECTION_ASYNC, name, version);
	posts_add(agenda_key(name, version), tenant, true);

	/* The held streams, and then the log. */
	for (bool more = projection != NULL; more;)
	{
		BatchState state = progress_read(tenant, projection);
		HandlerRun run = plan_run(tenant, projection, &state, any_time);

		more = has_work(&state, run.up_to, any_time);
		if (more)
		{
			handler_run(&run, GetActiveSnapshot());
			progress_record(&run, &state, NULL);
		}
		PopActiveSnapshot();
		worked |= more;
		more &= run.stream != NULL;
	}
	return worked;
}
