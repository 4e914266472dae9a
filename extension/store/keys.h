/*
 * keys.h
 *		The archive's index: one sorted set of entries for streams, tags and append ids.
 */
#ifndef EVENTLOOM_KEYS_H
#define EVENTLOOM_KEYS_H

#include "utils/array.h"

#include "store/cursor.h"

/* These numbers are stored, as part of the hashes. */
typedef enum KeyKind
{
	KEY_OF_STREAM = 1,
	KEY_OF_TAG = 2,
	KEY_OF_APPEND = 3
} KeyKind;

/* Two names may have one hash, so an entry only proposes its event. */
typedef struct KeyEntry
{
	uint64 hash;
	int64 position; /* the version for a stream, and otherwise the offset */
	int64 offset;
} KeyEntry;

extern uint64 keys_hash(KeyKind kind, const text *name);

#define MAX_ROW_ENTRIES 256

/* A walk along the entries of one hash. Several may share a cursor on the table. */
typedef struct KeyWalk
{
	Cursor *cursor;
	const text *tenant;
	uint64 hash;
	bool backward;
	KeyEntry bound; /* of the row at hand */
	int count;		/* 0 at the end */
	int next;
	KeyEntry entries[MAX_ROW_ENTRIES];
} KeyWalk;

/* It starts at the position, or at the nearest one in its direction. */
extern void keys_begin(KeyWalk *walk, Cursor *cursor, const text *tenant, uint64 hash,
					   int64 position, bool backward);
extern const KeyEntry *keys_next(KeyWalk *walk);

typedef struct KeyChange
{
	KeyEntry entry;
	int step; /* 1 adds it and -1 removes it; one of each cancel */
} KeyChange;

/* Sorts the changes, and gives the rows to write as two bytea[]. NULL entries delete a row. */
extern void keys_change(Cursor *cursor, const text *tenant, KeyChange *changes, int count,
						Datum *bounds, Datum *entries);

#endif
