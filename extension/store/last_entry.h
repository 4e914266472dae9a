/*
 * last_entry.h
 *		A short cut to the last row whose index entry begins with given names.
 */
#ifndef EVENTLOOM_LAST_ENTRY_H
#define EVENTLOOM_LAST_ENTRY_H

#include "access/skey.h"
#include "executor/tuptable.h"
#include "utils/relcache.h"
#include "utils/snapshot.h"

typedef enum LastEntry
{
	LAST_ENTRY_FOUND, /* it is in `row` */
	LAST_ENTRY_NONE,
	LAST_ENTRY_UNSURE /* only a scan can tell */
} LastEntry;

/* The keys' arguments are values for the index's leading columns, all of them names. */
extern LastEntry last_entry_find(Relation table, Relation index, const ScanKeyData *keys,
								 int key_count, Snapshot snapshot, TupleTableSlot *row);

#endif
