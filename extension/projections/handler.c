/*
 * handler.c
 *		Passes a stretch of a tenant's log to a projection's handler.
 *
 * Async batches, inline projections and their rebuilds all come here.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "utils/array.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"

#include "log/append.h"
#include "log/metadata.h"
#include "projections/handler.h"
#include "projections/handler_lookup.h"
#include "store/envelope.h"
#include "store/event_reader.h"
#include "tenancy/run_as.h"

/* A slow handler must not keep other tenants waiting long, so a run's first array is smaller. */
#define FIRST_ARRAY 1000
#define LONGEST_ARRAY 10000
#define ARRAY_BYTES ((Size) 16 * 1024 * 1024)

/* The events that have been gathered for the next call. */
typedef struct Call
{
	HandlerRun *run;
	TupleDesc envelope;
	FmgrInfo function;
	bool takes_array;
	int capacity;
	int count;
	Size bytes;
	Datum *events;
	int64 first;
	int64 last;
	char *metadata; /* the caller's */
	MemoryContext memory;
} Call;

static void
describe_run(void *state)
{
	const HandlerRun *run = state;

	if (run->first < run->last)
		errcontext("projection \"%.*s\" version %d, at offsets " INT64_FORMAT " to " INT64_FORMAT,
				   NAME_FORMAT(run->projection->name), run->projection->version, run->first,
				   run->last);
	else
		errcontext("projection \"%.*s\" version %d, at offset " INT64_FORMAT,
				   NAME_FORMAT(run->projection->name), run->projection->version,
				   run->first != 0 ? run->first : run->reached + 1);
}

/* Looked up this late, a missing handler fails an event that it would have got. */
static void
find_function(Call *call, const Event *event)
{
	HandlerRun *run = call->run;

	run->first = run->last = event->tenant_offset;
	if (!handler_lookup_has_owner(run->projection))
		handler_lookup_refuse_orphan(run->projection);
	fmgr_info(handler_lookup(run->projection->handler, &call->takes_array), &call->function);

	/* An appended event has one cause. */
	call->capacity =
		call->takes_array && !run->one_by_one && !run->projection->trace ? FIRST_ARRAY : 1;
}

static void
gather(Call *call, const Event *event)
{
	Datum values[ENVELOPE_COLUMNS];
	bool nulls[ENVELOPE_COLUMNS];
	MemoryContext caller;
	Datum row;

	if (!OidIsValid(call->function.fn_oid))
		find_function(call, event);
	caller = MemoryContextSwitchTo(call->memory);
	if (call->count == 0)
	{
		call->first = event->tenant_offset;
		call->events = palloc(sizeof(Datum) *
							  Min(call->capacity, call->run->up_to - event->tenant_offset + 1));
		call->metadata = pstrdup(metadata_current());
	}
	call->last = call->run->first = call->run->last = event->tenant_offset;
	if (call->run->projection->trace)
		metadata_trace(event);
	envelope_values(event, values, nulls);
	row = HeapTupleGetDatum(heap_form_tuple(call->envelope, values, nulls));
	call->events[call->count++] = row;
	call->bytes += VARSIZE(DatumGetPointer(row));
	call->run->first = call->run->last = 0;
	MemoryContextSwitchTo(caller);
}

static void
call_handler(Call *call)
{
	LOCAL_FCINFO(arguments, 1);
	HandlerRun *run = call->run;
	MemoryContext caller = MemoryContextSwitchTo(call->memory);
	uint64 locks = append_locks_taken;
	PgStat_FunctionCallUsage usage;

	run->first = call->first;
	run->last = call->last;
	run->position = call->count == 1 ? call->last : -call->last;

	/* Even a STABLE handler is to see the event, and what was done for the one before. */
	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	InitFunctionCallInfoData(*arguments, &call->function, 1, InvalidOid, NULL, NULL);
	arguments->args[0] = (NullableDatum){
		call->takes_array
			? PointerGetDatum(construct_array(call->events, call->count, call->envelope->tdtypeid,
											  -1, false, TYPALIGN_DOUBLE))
			: call->events[0]};
	pgstat_init_function_usage(arguments, &usage);
	(void) FunctionCallInvoke(arguments);
	pgstat_end_function_usage(&usage, true);
	PopActiveSnapshot();

	/* What it has set for this event must not reach those that happen to share its batch. */
	metadata_set(call->metadata);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(call->memory);
	call->count = 0;
	call->bytes = 0;
	call->capacity = call->capacity > 1 ? LONGEST_ARRAY : 1;
	run->first = run->last = run->position = 0;
	run->has_tenant = run->frees_tenant && append_locks_taken != locks;
}

static void
handle_events(Call *call, EventReader *reader)
{
	HandlerRun *run = call->run;
	const Event *event;

	if (run->stream != NULL)
		event_reader_scan_stream(reader, run->stream, run->stream_version, PG_INT64_MAX, false);
	else
		event_reader_scan_log(reader, run->reached + 1, run->up_to);

	while ((event = event_reader_next(reader)) != NULL && event->tenant_offset <= run->up_to)
	{
		int64 offset = event->tenant_offset;

		if (offset <= run->reached)
			continue;
		if (projections_wants(run->projection, event) &&
			!held_has(run->held, event->stream, offset))
			gather(call, event);
		if (call->count > 0 && call->count < call->capacity && call->bytes < ARRAY_BYTES)
			continue;
		if (call->count > 0)
			call_handler(call);
		run->reached = offset;
		if (run->has_tenant || (run->deadline != 0 && GetCurrentTimestamp() >= run->deadline))
			return;
	}
	if (call->count > 0)
		call_handler(call);
	run->reached = Max(run->reached, run->up_to);
}

void
handler_run(HandlerRun *run, Snapshot snapshot)
{
	ErrorContextCallback context = {error_context_stack, describe_run, run};
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom handler", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	const Projection *projection = run->projection;
	Call call = {run,
				 .memory = AllocSetContextCreate(work, "eventloom call", ALLOCSET_DEFAULT_SIZES)};
	EventReader *reader;
	RunAs previous;

	run->first = run->last = run->position = 0;
	run->has_tenant = false;

	/* Without its registrant a projection can still pass over the events of other types. */
	previous = run_as_begin(handler_lookup_has_owner(projection) ? projection->owner : GetUserId(),
							run->tenant, projection->search_path);
	reader = event_reader_open(run->tenant, snapshot);
	call.envelope = lookup_rowtype_tupdesc_copy(handler_lookup_envelope_type(), -1);
	if (call.envelope->natts != ENVELOPE_COLUMNS)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("type eventloom.envelope has been altered")));

	error_context_stack = &context;
	handle_events(&call, reader);
	error_context_stack = context.previous;

	event_reader_close(reader);
	CommandCounterIncrement();
	run_as_end(previous);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}
