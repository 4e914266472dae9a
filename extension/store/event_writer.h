/*
 * event_writer.h
 *		Stores events and their tags.
 */
#ifndef EVENTLOOM_EVENT_WRITER_H
#define EVENTLOOM_EVENT_WRITER_H

#include "store/event.h"

typedef struct EventWriter EventWriter;

/* Does all that can be done before the tenant's lock is taken. */
extern EventWriter *event_writer_open(void);
extern void event_writer_close(EventWriter *writer);

/* Whether storing will fire a user's trigger. */
extern bool event_writer_has_triggers(const EventWriter *writer);

/*
 * Stores complete events; the caller holds their tenant's lock. A user's BEFORE
 * trigger may replace data and metadata, which then change in `events` too.
 */
extern void event_writer_store(EventWriter *writer, Event *events, int count);

#endif
