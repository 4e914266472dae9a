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
#include "store/one_entry.h"

#define MAX_CURSOR_KEYS 4

typedef struct Cursor Cursor;

struct Cursor
{
	Relation table;
	const TableLayout *layout;
	StoreIndex which;
	Relation index;
	Snapshot snapshot;
	IndexScanDesc scan;
	TupleTableSlot *row;
	ScanKeyData keys[MAX_CURSOR_KEYS];
	int key_count;
	int name_count; /* the keys that are names, which come first */
	bool positioned;

	/* Options of one search, to be set after its conditions. */
	bool visits_dead;	/* entries that are marked dead too, so that no step goes far */
	bool reads_numbers; /* for cursor_entry_number */

	/* For series.h: the highest number of the search's series that has left the table. */
	int64 (*floor)(void *owner, const Cursor *cursor);
	void *owner;
};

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
extern void cursor_where_bytes(Cursor *cursor, int column, StrategyNumber test, const bytea *value);
extern bool cursor_next(Cursor *cursor, ScanDirection direction);

/* Starts a search with the same names, for an inclusive range of numbers. */
extern void cursor_between(Cursor *cursor, int column, int64 from, int64 to);

/* cursor_next in two steps: to an index entry, and to its row if the snapshot sees one. */
extern bool cursor_next_entry(Cursor *cursor, ScanDirection direction);
extern bool cursor_fetch(Cursor *cursor);

/* The current entry's last column, a bigint. */
extern int64 cursor_entry_number(const Cursor *cursor);

/*
 * Ends a search whose conditions are all equalities on names: goes to the last
 * row that matches, usually much faster than cursor_next would.
 */
extern bool cursor_last(Cursor *cursor);

/* Only the fast part of that. */
extern OneEntry cursor_last_entry(Cursor *cursor);

/* As cursor_last, but for the first row, where the last condition is >= on bytes. */
extern bool cursor_first(Cursor *cursor);

/* Whether its reads take predicate locks. */
extern bool cursor_is_serializable(const Cursor *cursor);

/* A column of the current row, by its number in columns.h. */
static inline Datum
cursor_value(const Cursor *cursor, int column, bool *null)
{
	return slot_getattr(cursor->row, cursor->layout->attributes[column], null);
}

/* The same for one that cannot be NULL. */
extern Datum cursor_required(const Cursor *cursor, int column);

/* All of its columns, in that order. */
extern void cursor_values(const Cursor *cursor, Datum *values, bool *nulls);

/* The transaction that wrote the current row. */
extern TransactionId cursor_row_writer(const Cursor *cursor);

#endif
