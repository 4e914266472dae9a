/*
 * history.h
 *		Reads another store's events from a user's table or view.
 *
 * The source is read with the caller's rights and the statement's snapshot.
 * All of this needs an SPI connection.
 */
#ifndef EVENTLOOM_HISTORY_H
#define EVENTLOOM_HISTORY_H

#include "rules/input.h"
#include "storage/event.h"

#define HISTORY_ROW_PLACE(position) NUMBERED_PLACE("the row at position", position, NULL)

typedef struct History History;

/* Checks the source's columns. */
extern History *history_open(Oid source);

/* How many rows have a position up to this one. */
extern int64 history_count_up_to(History *history, int64 position);

/* Starts reading in position order: everything, or what follows *after. */
extern void history_start(History *history, const int64 *after);

/*
 * Validates the next rows, and fills in all but the numbering of their events.
 * These are valid until the next call, or until the current memory context is
 * reset. Returns how many; after 0 the history is closed.
 */
extern int history_next(History *history, Event *events, int64 *positions, int capacity);

#endif
