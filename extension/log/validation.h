/*
 * validation.h
 *		The rules for an event, whichever way it enters.
 *
 * Appends, captures, imports and moves read different input. Each hands what it
 * has read to these functions, and sets those parts of an event no other way.
 */
#ifndef EVENTLOOM_VALIDATION_H
#define EVENTLOOM_VALIDATION_H

#include "base/input.h"
#include "store/event.h"

typedef struct EventContent
{
	text *type;
	Datum data;		/* jsonb; 0 for the empty object */
	Datum metadata; /* the same */
	text **tags;	/* from input_labels() or input_label_array(), with MAX_TAGS */
	int tag_count;
	bool may_be_mark; /* the store made it, so its type may be reserved */
	bool erased;	  /* a copy of an event whose stream was erased */
} EventContent;

/* Sets type, data, metadata and tags. `place` names the event in errors. */
extern void validation_set_content(Event *event, const EventContent *content, const Place *place);

/* For an event that brings its own time. */
extern void validation_set_time(Event *event, TimestampTz recorded_at, const Place *place);

/* For a copy, which brings its own numbers. Its content and append id are set already. */
extern void validation_set_numbers(Event *event, int64 tenant_offset, int64 stream_version,
								   int64 append_position, const Place *place);

#endif
