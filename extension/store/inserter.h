/*
 * inserter.h
 *		Inserts into a table as INSERT would, with whatever a user added to it.
 */
#ifndef EVENTLOOM_INSERTER_H
#define EVENTLOOM_INSERTER_H

#include "executor/tuptable.h"

#include "store/catalog.h"

typedef struct Inserter Inserter;

/* Fires the BEFORE STATEMENT triggers. Triggers run as the current user. */
extern Inserter *inserter_begin(Relation table);

/*
 * Inserts one row and returns it as the BEFORE triggers left it, valid until
 * the next call. Returns NULL if one of them suppressed it.
 */
extern TupleTableSlot *inserter_insert(Inserter *inserter, const Datum *values, const bool *nulls);

/* Fires the AFTER triggers that are not deferred. */
extern void inserter_end(Inserter *inserter);

/* One row, with none of the set-up if the table is as the extension made it. */
extern void inserter_insert_one(StoreTable table, const Datum *values, const bool *nulls);

#endif
