/*
 * selection.c
 *		Chooses the events of a claim: first from the lanes, merged by offset, and then from the
 *log.
 */
#include "postgres.h"

#include "access/xact.h"
#include "lib/binaryheap.h"
#include "utils/snapmgr.h"

#include "base/attempts.h"
#include "commit/barrier.h"
#include "groups/selection.h"
#include "projections/held.h"
#include "store/envelope.h"
#include "store/event_reader.h"

typedef struct Choice
{
	Selection *selection;
	GroupState *state;
	EventReader *reader;
	Held *held;
	Barrier barrier;
} Choice;

static void
choose(Choice *choice, const Event *event, text *stream, int32 attempts)
{
	Selection *selection = choice->selection;
	Datum values[ENVELOPE_COLUMNS + 2];
	bool nulls[ENVELOPE_COLUMNS + 2] = {0};

	envelope_values(event, values, nulls);
	values[ENVELOPE_COLUMNS] = Int32GetDatum(attempts);
	values[ENVELOPE_COLUMNS + 1] = Int64GetDatum(selection->token);
	call_add_row(selection->rows, values, nulls);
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

static binaryheap *
free_lanes(Choice *choice)
{
	binaryheap *heap =
		binaryheap_allocate(list_length(choice->state->lanes) + 1, oldest_first, NULL);
	ListCell *cell;

	foreach(cell, choice->state->lanes)
	{
		Stream *stream = lfirst(cell);

		if (stream->in_flight)
			continue;
		if (held_has(choice->held, stream->lane.stream, PG_INT64_MAX - 1))
			stream->has_lane = false;
		else
			binaryheap_add_unordered(heap, PointerGetDatum(stream));
	}
	binaryheap_build(heap);
	return heap;
}

/* Returns whether the claim has room for more. */
static bool
choose_from_lanes(Choice *choice)
{
	Selection *selection = choice->selection;
	binaryheap *heap = free_lanes(choice);
	bool is_full = selection->most == 0;

	while (!is_full && !binaryheap_empty(heap))
	{
		Stream *stream = (Stream *) DatumGetPointer(binaryheap_remove_first(heap));
		Mark *lane = &stream->lane;
		const Event *event = settle(choice, stream);

		while (event != NULL && !is_full &&
			   (binaryheap_empty(heap) || event->tenant_offset < offset_of(binaryheap_first(heap))))
		{
			/* It comes alone, so that an event that kills its worker has no others parked with it.
			 */
			bool is_last_attempt = lane->attempts > 0 && lane->attempts + 1 >= attempts_allowed;

			if (is_last_attempt && selection->count > 0)
				return false;
			choose(choice, event, lane->stream, lane->attempts + 1);
			is_full = is_last_attempt || selection->count == selection->most;
			*lane = (Mark){lane->stream, lane->stream_version + 1, lane->tenant_offset + 1};
			event = settle(choice, stream);
		}
		if (event != NULL)
			binaryheap_add(heap, PointerGetDatum(stream));
	}
	return !is_full || (selection->most == 0 && binaryheap_empty(heap));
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
	if (choose_from_lanes(&choice))
		choose_from_log(&choice);
	event_reader_close(choice.reader);
	UnregisterSnapshot(snapshot);
	barrier_wait(choice.barrier.writer);
}
