/*
 * selection.h
 *		Chooses the events of a claim.
 */
#ifndef EVENTLOOM_SELECTION_H
#define EVENTLOOM_SELECTION_H

#include "base/call.h"
#include "groups/state.h"

/* An event whose upcaster has failed. It and its stream's later ones are claimed, but get no row.
 */
typedef struct Unreadable
{
	text *stream;
	int64 tenant_offset;
	text *error;
} Unreadable;

typedef struct Selection
{
	Rows *rows; /* gets the envelope, the attempts and the token of each */
	int64 token;
	int most;

	Mark *events;
	int count;
	int row_count;
	List *unreadable;
	int64 passed_over; /* events that it has read and left */
} Selection;

/* Takes the oldest events whose streams are free, and changes the state to match. */
extern void selection_make(Selection *selection, GroupState *state);

#endif
