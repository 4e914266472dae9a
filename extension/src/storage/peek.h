/*
 * peek.h
 *		A short cut to the last row whose index entry begins with given names.
 */
#ifndef EVENTLOOM_PEEK_H
#define EVENTLOOM_PEEK_H

#include "access/skey.h"
#include "executor/tuptable.h"
#include "utils/relcache.h"
#include "utils/snapshot.h"

typedef enum PeekResult
{
	PEEK_FOUND, /* it is in `row` */
	PEEK_NONE,
	PEEK_UNSURE /* only a scan can tell */
} PeekResult;

/* The keys' arguments are values for the index's leading columns, all of them names. */
extern PeekResult peek_last(Relation table, Relation index, const ScanKeyData *keys, int key_count,
							Snapshot snapshot, TupleTableSlot *row);

#endif
