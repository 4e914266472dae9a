/*
 * import_source.h
 *		Reads another store's events from a user's table or view.
 *
 * The source is read with the caller's rights and the statement's snapshot.
 * All of this needs an SPI connection.
 */
#ifndef EVENTLOOM_IMPORT_SOURCE_H
#define EVENTLOOM_IMPORT_SOURCE_H

#include "base/input.h"
#include "store/event.h"

#define SOURCE_ROW_PLACE(position) NUMBERED_PLACE("the row at position", position, NULL)

typedef struct ImportSource ImportSource;

/* Checks the source's columns. */
extern ImportSource *import_source_open(Oid relation_id);

/* Goes through the positions up to this one, ascending. */
extern void import_source_visit_up_to(ImportSource *source, int64 last,
									  void (*visit)(void *state, int64 position), void *state);

/* Starts reading in position order: everything, or what follows *after. */
extern void import_source_start(ImportSource *source, const int64 *after);

/*
 * Validates the next rows, and fills in all but the numbering of their events;
 * stream_version is the one that the source states, or 0. They are valid until the next call, or
 * until the current memory context is reset. Returns how many; after 0 the source is closed.
 */
extern int import_source_next(ImportSource *source, Event *events, int64 *positions, int capacity);

/* After that, and in the same way: the streams that the source says are closed. */
extern int import_source_next_closed(ImportSource *source, text **streams, int capacity);

#endif
