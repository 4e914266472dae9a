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

/*
 * Applies the upcasters. Returns `stored` if there are none, and otherwise `room`. Data that
 * differs from the stored is a chunk of the current memory context.
 */
typedef const Event *(*EnvelopeHook)(const Event *stored, Event *room);
extern EnvelopeHook envelope_hook;

/* Fills ENVELOPE_COLUMNS values, which point into the event or to what the hook has made. */
extern void envelope_values(const Event *event, Datum *values, bool *nulls);

/* Frees what the hook has made for them. */
extern void envelope_release(const Event *event, const Datum *values);

/* For the result of an append, which is what was stored. */
extern void envelope_stored_values(const Event *event, Datum *values, bool *nulls);

/* Adds the event to a result of type eventloom.envelope. */
extern void envelope_add_row(Rows *rows, const Event *stored);

#endif
