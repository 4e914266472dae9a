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

/* Whether storing may fire a user's trigger: on the events, or on the tags of these. */
extern bool event_writer_has_triggers(const EventWriter *writer);
extern bool event_writer_has_tag_triggers(const Event *events, int count);

/*
 * Stores complete events, erased ones too; the caller holds their tenant's lock. A user's BEFORE
 * trigger may replace data and metadata, which then change in `events` too.
 */
extern void event_writer_store(EventWriter *writer, Event *events, int count);

#endif
