/*
 * position.h
 *		Places in a tenant's log: the one of a moment, and whether a consumer's is still there.
 */
#ifndef EVENTLOOM_POSITION_H
#define EVENTLOOM_POSITION_H

#include "commit/barrier.h"
#include "store/event_reader.h"

/* An offset whose event was recorded by then while the next was not, or 0. */
extern int64 position_at(EventReader *reader, TimestampTz moment, Barrier *barrier);

/* Raises LM011 unless the event at the offset has this id, or has been removed. */
extern void position_require_event(EventReader *reader, const text *tenant, int64 offset,
								   const pg_uuid_t *event_id);

#endif
