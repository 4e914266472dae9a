/*
 * cursor.h
 *		A scan of one of our tables through one of its indexes.
 *
 * It applies neither privileges nor row-level security: callers name the tenant.
 */
#ifndef EVENTLOOM_CURSOR_H
#define EVENTLOOM_CURSOR_H

#include "access/genam.h"
#include "access/stratnum.h"
#include "executor/tuptable.h"

#include "store/catalog.h"

#define MAX_CURSOR_KEYS 4

typedef struct Cursor
{
	Relation table;
	const TableLayout *layout;
	Relation index;
	Snapshot snapshot;
	IndexScanDesc scan;
	TupleTableSlot *row;
	ScanKeyData keys[MAX_CURSOR_KEYS];
	int key_count;
	bool positioned;
} Cursor;

/* The table stays the caller's to close. */
extern void cursor_open(Cursor *cursor, Relation table, StoreIndex index, Snapshot snapshot);
extern void cursor_close(Cursor *cursor);

/*
 * A search is cursor_restart, conditions in the order of the index's columns
 * (named as in columns.h), then cursor_next until it returns false. Values must stay
 * valid until the next restart.
 */
extern void cursor_restart(Cursor *cursor);
extern void cursor_where_name(Cursor *cursor, int column, StrategyNumber test, const text *value);
extern void cursor_where_number(Cursor *cursor, int column, StrategyNumber test, int64 value);
extern bool cursor_next(Cursor *cursor, ScanDirection direction);

/*
 * Ends a search whose conditions are all equalities on names: goes to the last
 * row that matches, usually much faster than cursor_next would.
 */
extern bool cursor_last(Cursor *cursor);

/* A column of the current row, by its number in columns.h. */
static inline Datum
cursor_value(const Cursor *cursor, int column, bool *null)
{
	return slot_getattr(cursor->row, cursor->layout->attributes[column], null);
}

/* All of its columns, in that order. */
extern void cursor_values(const Cursor *cursor, Datum *values, bool *nulls);

/* The transaction that wrote the current row. */
extern TransactionId cursor_row_writer(const Cursor *cursor);

#endif
