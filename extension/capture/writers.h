/*
 * writers.h
 *		Who made each change of a captured table.
 */
#ifndef EVENTLOOM_WRITERS_H
#define EVENTLOOM_WRITERS_H

#include "access/htup.h"

#include "log/author.h"

/* Call it while a row is being changed. */
extern void writers_note(void);

/* Of a change of this transaction. NULL if the trigger is one of 0.1.0 that notes nothing. */
extern const Author *writers_find(HeapTuple old_row, HeapTuple new_row);

#endif
