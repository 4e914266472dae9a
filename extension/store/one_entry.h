/*
 * one_entry.h
 *		A short cut to one row, through an index that begins with names.
 */
#ifndef EVENTLOOM_ONE_ENTRY_H
#define EVENTLOOM_ONE_ENTRY_H

#include "access/skey.h"
#include "executor/tuptable.h"
#include "utils/relcache.h"
#include "utils/snapshot.h"

typedef enum OneEntry
{
	ENTRY_FOUND, /* it is in `row` */
	ENTRY_NONE,
	ENTRY_UNSURE /* only a scan can tell */
} OneEntry;

/* The last row that has these names: the keys' arguments, for the index's leading columns. */
extern OneEntry one_entry_last(Relation table, Relation index, const ScanKeyData *keys,
							   int key_count, Snapshot snapshot, TupleTableSlot *row);

/* The first row that has all the keys but the last, and there a value not below it. */
extern OneEntry one_entry_first(Relation table, Relation index, const ScanKeyData *keys,
								int key_count, Snapshot snapshot, TupleTableSlot *row);

#endif
