/*
 * envelope.h
 *		The one way out: turns an event into what users see of it.
 *
 * Reads, the results of appends and the arguments of handlers are all made here,
 * from events that came through event_reader.h. Neither side knows the other's
 * layout, so the table can change without the public type.
 */
#ifndef EVENTLOOM_ENVELOPE_H
#define EVENTLOOM_ENVELOPE_H

#include "base/call.h"
#include "store/event.h"

/* Fills ENVELOPE_COLUMNS values, which point into the event. */
extern void envelope_values(const Event *event, Datum *values, bool *nulls);

/* Adds the event to a result of type eventloom.envelope. */
extern void envelope_add_row(Rows *rows, const Event *event);

#endif
