/*
 * selection.c
 *		Chooses the events of a claim: first from the lanes, and then from the rest of the log.
 *
 * While the lanes' events lie close together, reading that part of the log again is
 * cheapest. Where they do not, each stream is looked up, and the lanes are merged.
 */
#include "postgres.h"

#include "access/xact.h"
#include "lib/binaryheap.h"
#include "utils/snapmgr.h"

#include "base/attempts.h"
#include "base/subtransaction.h"
#include "commit/barrier.h"
#include "definitions/upcast.h"
#include "groups/selection.h"
#include "projections/held.h"
#include "store/envelope.h"
#include "store/event_reader.h"

/* What a look-up in a stream costs, in events of the log that are passed over. */
#define LOOK_UP_COST 16

typedef struct Choice
{
	Selection *selection;
	GroupState *state;
	EventReader *reader;
	Held *held;
	Barrier barrier;
	List *free_lanes;
	bool is_full;
} Choice;

typedef struct Delivery
{
	const Event *event;
	Datum values[ENVELOPE_COLUMNS + 2];
	bool nulls[ENVELOPE_COLUMNS + 2];
} Delivery;

static void
make_envelope(void *state)
{
	Delivery *delivery = state;

	envelope_values(delivery->event, delivery->values, delivery->nulls);
}

/* An error would keep the group from every other stream and tenant. */
static bool
try_envelope(Selection *selection, Delivery *delivery, text *stream)
{
	Unreadable *unreadable;
	ErrorData *error;
	ListCell *cell;

	foreach(cell, selection->unreadable)
		if (name_equals(((Unreadable *) lfirst(cell))->stream, stream))
			return false;
	if (!upcast_has_function(delivery->event->type))
	{
		make_envelope(delivery);
		return true;
	}
	error = subtransaction_try(make_envelope, delivery);
	if (error == NULL)
		return true;
	if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	unreadable = palloc(sizeof(Unreadable));
	*unreadable = (Unreadable){stream, delivery->event->tenant_offset, attempts_error_text(error)};
	selection->unreadable = lappend(selection->unreadable, unreadable);
	return false;
}

static void
choose(Choice *choice, const Event *event, text *stream, int32 attempts)
{
	Selection *selection = choice->selection;
	Delivery delivery = {event};

	if (try_envelope(selection, &delivery, stream))
	{
		delivery.values[ENVELOPE_COLUMNS] = Int32GetDatum(attempts);
		delivery.values[ENVELOPE_COLUMNS + 1] = Int64GetDatum(selection->token);
		call_add_row(selection->rows, delivery.values, delivery.nulls);
		envelope_release(event, delivery.values);
		selection->row_count++;
	}
	selection->events[selection->count++] =
		(Mark){stream, event->stream_version, event->tenant_offset, attempts};
	barrier_include(&choice->barrier, event->tenant_offset, event->writer);
}

/* Moves a lane to its first event that the group wants, and returns that. NULL ends the lane. */
static const Event *
settle(Choice *choice, Stream *stream)
{
	Mark *lane = &stream->lane;
	const Event *event;

	event_reader_scan_stream(choice->reader, lane->stream, lane->stream_version, PG_INT64_MAX,
							 false);
	while ((event = event_reader_next(choice->reader)) != NULL &&
		   event->tenant_offset <= choice->state->passed)
	{
		if (projections_wants(choice->state->projection, event))
		{
			*lane = (Mark){lane->stream, event->stream_version, event->tenant_offset,
						   event->stream_version == lane->stream_version ? lane->attempts : 0};
			return event;
		}
		choice->selection->passed_over++;
	}
	stream->has_lane = false;
	choice->state->changed = true;
	return NULL;
}

static int64
offset_of(Datum stream)
{
	return ((const Stream *) DatumGetPointer(stream))->lane.tenant_offset;
}

static int
oldest_first(Datum a, Datum b, void *argument)
{
	return (offset_of(a) < offset_of(b)) - (offset_of(a) > offset_of(b));
}

/* Returns the lowest offset of those that the claim may take. */
static int64
find_free_lanes(Choice *choice)
{
	int64 lowest = PG_INT64_MAX;
	ListCell *cell;

	foreach(cell, choice->state->lanes)
	{
		Stream *stream = lfirst(cell);

		if (stream->in_flight)
			continue;
		stream->has_lane = !held_has(choice->held, stream->lane.stream, PG_INT64_MAX - 1);
		if (!stream->has_lane)
			continue;
		choice->free_lanes = lappend(choice->free_lanes, stream);
		lowest = Min(lowest, stream->lane.tenant_offset);
	}
	return lowest;
}

/* Takes a lane's next event. False if it has to be left for another claim. */
static bool
choose_from_lane(Choice *choice, Mark *lane, const Event *event)
{
	Selection *selection = choice->selection;
	int32 attempts = event->stream_version == lane->stream_version ? lane->attempts : 0;

	/* It comes alone, so that an event that kills its worker has no others parked with it. */
	bool is_last_attempt = attempts > 0 && attempts + 1 >= attempts_allowed;

	choice->is_full =
		selection->count == selection->most || (is_last_attempt && selection->count > 0);
	if (choice->is_full)
		return false;
	choose(choice, event, lane->stream, attempts + 1);
	choice->is_full = is_last_attempt || selection->count == selection->most;
	*lane = (Mark){lane->stream, event->stream_version + 1, event->tenant_offset + 1};
	return true;
}

/* Returns the offset before which the free lanes have no events left. */
static int64
read_again(Choice *choice, int64 from_offset)
{
	GroupState *state = choice->state;
	int64 misses = 0;
	const Event *event;

	event_reader_scan_log(choice->reader, from_offset, state->passed);
	while ((event = event_reader_next(choice->reader)) != NULL)
	{
		Stream *stream = name_map_get(state->streams, event->stream);

		if (choice->is_full || misses > LOOK_UP_COST * (choice->selection->count + INT64CONST(8)))
			return event->tenant_offset;
		if (stream == NULL || !stream->has_lane || stream->in_flight ||
			event->stream_version < stream->lane.stream_version ||
			!projections_wants(state->projection, event))
			misses++;
		else if (!choose_from_lane(choice, &stream->lane, event))
			return event->tenant_offset;
	}
	return state->passed + 1;
}

static void
merge_lanes(Choice *choice)
{
	binaryheap *heap = binaryheap_allocate(list_length(choice->free_lanes), oldest_first, NULL);
	ListCell *cell;

	foreach(cell, choice->free_lanes)
		binaryheap_add_unordered(heap, PointerGetDatum(lfirst(cell)));
	binaryheap_build(heap);
	while (!choice->is_full && !binaryheap_empty(heap))
	{
		Stream *stream = (Stream *) DatumGetPointer(binaryheap_remove_first(heap));
		const Event *event = settle(choice, stream);

		if (event == NULL)
			continue;
		if (binaryheap_empty(heap) || event->tenant_offset < offset_of(binaryheap_first(heap)))
			(void) choose_from_lane(choice, &stream->lane, event);
		binaryheap_add(heap, PointerGetDatum(stream));
	}
}

static void
choose_from_lanes(Choice *choice)
{
	int64 offset = find_free_lanes(choice);
	ListCell *cell;

	if (choice->free_lanes == NIL)
		return;
	offset = read_again(choice, offset);
	foreach(cell, choice->free_lanes)
	{
		Stream *stream = lfirst(cell);

		stream->lane.tenant_offset = Max(stream->lane.tenant_offset, offset);
		stream->has_lane = offset <= choice->state->passed;
	}
	if (offset > choice->state->passed)
		choice->state->changed = true;
	else if (!choice->is_full)
		merge_lanes(choice);
}

/* It stops before the first event that it could take and has no room for. */
static void
choose_from_log(Choice *choice)
{
	Selection *selection = choice->selection;
	GroupState *state = choice->state;
	const Event *event;

	event_reader_scan_log(choice->reader, state->passed + 1, PG_INT64_MAX);
	while ((event = event_reader_next(choice->reader)) != NULL)
	{
		bool is_wanted = projections_wants(state->projection, event) &&
						 !held_has(choice->held, event->stream, PG_INT64_MAX - 1);
		Stream *stream = is_wanted ? state_stream(state, event->stream) : NULL;

		if (is_wanted && selection->count == selection->most)
			return;
		if (is_wanted && !stream->in_flight)
			choose(choice, event, stream->lane.stream, 1);
		else
			selection->passed_over++;
		if (is_wanted && stream->in_flight && !stream->has_lane)
			state_set_lane(state,
						   &(Mark){event->stream, event->stream_version, event->tenant_offset});
		state->passed = event->tenant_offset;
		state->changed = true;
	}
	if (event_reader_removed_through(choice->reader) > state->passed)
	{
		state->passed = event_reader_removed_through(choice->reader);
		state->changed = true;
	}
}

void
selection_make(Selection *selection, GroupState *state)
{
	Choice choice = {selection, state};
	Snapshot snapshot;

	selection->events = palloc(sizeof(Mark) * selection->most);
	selection->count = 0;
	selection->passed_over = 0;
	choice.held = state->has_held ? held_load(state->tenant, state->projection) : NULL;

	CommandCounterIncrement();
	snapshot = RegisterSnapshot(GetTransactionSnapshot());
	choice.reader = event_reader_open(state->tenant, snapshot);
	choose_from_lanes(&choice);
	if (!choice.is_full)
		choose_from_log(&choice);
	event_reader_close(choice.reader);
	UnregisterSnapshot(snapshot);
	barrier_wait(choice.barrier.writer);
}
