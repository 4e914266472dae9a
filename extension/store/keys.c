/*
 * keys.c
 *		The archive's index: one sorted set of entries for streams, tags and append ids.
 *
 * A table's row for each entry would be larger than the compressed event. So a row of
 * eventloom.archive_keys packs a range of the set: the entries above the bound of the row
 * before it, up to its own. A bound never changes, so updates touch no index.
 *
 * A bound is a hash, a position and an offset in 8 bytes each, the highest byte first.
 * Entries are varints: 0, 6 bytes of hash, the position and the offset's distance from it; or
 * for the same hash as before, 1 more than the rise of the position, and the change of that
 * distance with its sign in the lowest bit. A CRC-32C of the bound and the entries follows.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "port/pg_bswap.h"
#include "port/pg_crc32c.h"

#include "base/name.h"
#include "store/keys.h"

#define HASH_BYTES 6
#define BOUND_BYTES (3 * sizeof(uint64))

/* Each segment rewrites a row for each of its append ids, so they are kept small. */
#define MAX_ROW_BYTES 480

static const KeyEntry last_bound = {PG_UINT64_MAX, PG_INT64_MAX, PG_INT64_MAX};

/* FNV-1a over UTF-8, so that it depends on neither the machine nor the database's encoding. */
uint64
keys_hash(KeyKind kind, const text *name)
{
	const char *bytes = VARDATA_ANY(name);
	Size length = VARSIZE_ANY_EXHDR(name);
	uint64 hash = UINT64CONST(0xcbf29ce484222325) ^ kind;
	char *converted = GetDatabaseEncoding() != PG_SQL_ASCII
						  ? pg_server_to_any(bytes, (int) length, PG_UTF8)
						  : (char *) bytes;

	if (converted != bytes)
		length = strlen(converted);
	for (Size i = 0; i < length; i++)
		hash = (hash ^ (unsigned char) converted[i]) * UINT64CONST(0x100000001b3);
	if (converted != bytes)
		pfree(converted);
	return (hash ^ hash >> 48) & ((UINT64CONST(1) << HASH_BYTES * BITS_PER_BYTE) - 1);
}

static int
compare_entries(const void *a, const void *b)
{
	const KeyEntry *first = a;
	const KeyEntry *second = b;

	if (first->hash != second->hash)
		return first->hash < second->hash ? -1 : 1;
	if (first->position != second->position)
		return first->position < second->position ? -1 : 1;
	return (first->offset > second->offset) - (first->offset < second->offset);
}

static bytea *
pack_bound(const KeyEntry *bound)
{
	uint64 numbers[] = {pg_hton64(bound->hash), pg_hton64(bound->position),
						pg_hton64(bound->offset)};
	bytea *packed = palloc(VARHDRSZ + BOUND_BYTES);

	SET_VARSIZE(packed, VARHDRSZ + BOUND_BYTES);
	memcpy(VARDATA(packed), numbers, BOUND_BYTES);
	return packed;
}

static uint32
checksum_of(const bytea *bound, const void *entries, Size size)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, VARDATA_ANY(bound), VARSIZE_ANY_EXHDR(bound));
	COMP_CRC32C(crc, entries, size);
	FIN_CRC32C(crc);
	return pg_hton32(crc);
}

static void
put_number(StringInfo bytes, uint64 number)
{
	for (; number >= 0x80; number >>= 7)
		appendStringInfoChar(bytes, (char) (number | 0x80));
	appendStringInfoChar(bytes, (char) number);
}

static bytea *
pack_entries(const bytea *bound, const KeyEntry *entries, int count)
{
	StringInfoData bytes;
	uint32 checksum;

	initStringInfo(&bytes);
	appendStringInfoSpaces(&bytes, VARHDRSZ);
	for (const KeyEntry *entry = entries; entry < entries + count; entry++)
		if (entry > entries && entry[-1].hash == entry->hash)
		{
			int64 change =
				(entry->offset - entry[-1].offset) - (entry->position - entry[-1].position);

			put_number(&bytes, entry->position - entry[-1].position + 1);
			put_number(&bytes, change < 0 ? ~((uint64) change << 1) : (uint64) change << 1);
		}
		else
		{
			put_number(&bytes, 0);
			for (int i = 0; i < HASH_BYTES; i++)
				appendStringInfoChar(&bytes, (char) (entry->hash >> i * BITS_PER_BYTE));
			put_number(&bytes, entry->position);
			put_number(&bytes, entry->offset - entry->position);
		}
	checksum = checksum_of(bound, bytes.data + VARHDRSZ, bytes.len - VARHDRSZ);
	appendBinaryStringInfo(&bytes, (const char *) &checksum, sizeof(checksum));
	SET_VARSIZE(bytes.data, bytes.len);
	return (bytea *) bytes.data;
}

static void
require(bool holds, const KeyWalk *walk)
{
	if (unlikely(!holds))
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("the archive's keys of tenant \"%.*s\" are damaged",
							   NAME_FORMAT(walk->tenant)),
						errhint("Restore its rows of eventloom.archive_keys from a backup.")));
}

static inline uint64
take_number(const uint8 **next, const uint8 *end, const KeyWalk *walk)
{
	uint64 number = 0;

	for (int shift = 0;; shift += 7)
	{
		require(*next < end && shift < 64, walk);
		number |= (uint64) (**next & 0x7f) << shift;
		if (*(*next)++ < 0x80)
			return number;
	}
}

static void
unpack_entries(KeyWalk *walk, const uint8 *next, const uint8 *end)
{
	uint64 hash = 0;
	uint64 position = 0;
	uint64 distance = 0;

	for (walk->count = 0; next < end; walk->count++)
	{
		uint64 rise = take_number(&next, end, walk);

		require(walk->count < MAX_ROW_ENTRIES && (rise != 0 || end - next >= HASH_BYTES), walk);
		if (rise != 0)
		{
			uint64 change = take_number(&next, end, walk);

			position += rise - 1;
			distance += (change & 1) != 0 ? ~(change >> 1) : change >> 1;
		}
		else
		{
			hash = 0;
			for (int i = 0; i < HASH_BYTES; i++)
				hash |= (uint64) *next++ << i * BITS_PER_BYTE;
			position = take_number(&next, end, walk);
			distance = take_number(&next, end, walk);
		}
		walk->entries[walk->count] =
			(KeyEntry){hash, (int64) position, (int64) (position + distance)};
	}
	require(walk->count > 0, walk);
}

/* Takes up the nearest row whose bound stands so to this one. */
static bool
load_row(KeyWalk *walk, StrategyNumber test, const KeyEntry *bound)
{
	bytea *key = pack_bound(bound);
	Cursor *cursor = walk->cursor;
	uint64 numbers[3];
	const bytea *stored;
	const bytea *entries;
	const uint8 *start;
	uint32 checksum;
	Size size;
	bool found;

	walk->count = 0;
	cursor_restart(cursor);
	cursor_where_name(cursor, KEYS_TENANT, BTEqualStrategyNumber, walk->tenant);
	cursor_where_bytes(cursor, KEYS_BOUND, test, key);
	found = cursor_next(cursor, test == BTLessStrategyNumber ? BackwardScanDirection
															 : ForwardScanDirection);
	pfree(key);
	if (!found)
		return false;

	stored = DatumGetByteaPP(cursor_required(cursor, KEYS_BOUND));
	entries = DatumGetByteaPP(cursor_required(cursor, KEYS_ENTRIES));
	start = (const uint8 *) VARDATA_ANY(entries);
	size = VARSIZE_ANY_EXHDR(entries);
	require(VARSIZE_ANY_EXHDR(stored) == BOUND_BYTES && size >= sizeof(checksum), walk);
	size -= sizeof(checksum);
	memcpy(&checksum, start + size, sizeof(checksum));
	require(checksum == checksum_of(stored, start, size), walk);

	memcpy(numbers, VARDATA_ANY(stored), BOUND_BYTES);
	walk->bound = (KeyEntry){pg_ntoh64(numbers[0]), (int64) pg_ntoh64(numbers[1]),
							 (int64) pg_ntoh64(numbers[2])};
	unpack_entries(walk, start, start + size);
	return true;
}

void
keys_begin(KeyWalk *walk, Cursor *cursor, const text *tenant, uint64 hash, int64 position,
		   bool backward)
{
	KeyEntry start = {hash, Max(position, 0), backward ? PG_INT64_MAX : 0};

	walk->cursor = cursor;
	walk->tenant = tenant;
	walk->hash = hash;
	walk->backward = backward;
	if (!load_row(walk, BTGreaterEqualStrategyNumber, &start) && backward)
		(void) load_row(walk, BTLessStrategyNumber, &start);
	for (walk->next = 0;
		 walk->next < walk->count && compare_entries(&walk->entries[walk->next], &start) < 0;)
		walk->next++;
	walk->next -= backward;
}

const KeyEntry *
keys_next(KeyWalk *walk)
{
	const KeyEntry *entry;

	if (walk->count > 0 && walk->next < 0 && load_row(walk, BTLessStrategyNumber, &walk->bound))
		walk->next = walk->count - 1;
	else if (walk->count > 0 && walk->next >= walk->count)
	{
		if (walk->bound.hash == walk->hash)
			(void) load_row(walk, BTGreaterStrategyNumber, &walk->bound);
		else
			walk->count = 0;
		walk->next = 0;
	}
	if (walk->count == 0)
		return NULL;
	entry = &walk->entries[walk->next];
	walk->next += walk->backward ? -1 : 1;
	if (entry->hash == walk->hash)
		return entry;
	walk->count = 0;
	return NULL;
}

typedef struct KeyRows
{
	ArrayBuildState *bounds;
	ArrayBuildState *entries;
} KeyRows;

/* Halves the entries until they fit. The last part keeps the bound. */
static void
write_rows(KeyRows *rows, const KeyEntry *bound, const KeyEntry *entries, int count)
{
	bytea *key = pack_bound(bound);
	bytea *packed =
		count > 0 && count <= MAX_ROW_ENTRIES ? pack_entries(key, entries, count) : NULL;

	if (count > MAX_ROW_ENTRIES || (packed != NULL && VARSIZE(packed) > MAX_ROW_BYTES))
	{
		write_rows(rows, &entries[count / 2 - 1], entries, count / 2);
		write_rows(rows, bound, entries + count / 2, count - count / 2);
	}
	else
	{
		accumArrayResult(rows->bounds, PointerGetDatum(key), false, BYTEAOID, CurrentMemoryContext);
		accumArrayResult(rows->entries, PointerGetDatum(packed), packed == NULL, BYTEAOID,
						 CurrentMemoryContext);
	}
	if (packed != NULL)
		pfree(packed);
}

/* Leaves one change for each entry, unless they cancel. */
static int
sum_changes(KeyChange *changes, int count)
{
	int kept = 0;

	qsort(changes, count, sizeof(KeyChange), compare_entries);
	for (int i = 0; i < count;)
	{
		KeyChange sum = changes[i++];

		for (; i < count && compare_entries(&sum, &changes[i]) == 0; i++)
			sum.step += changes[i].step;
		if (sum.step != 0)
			changes[kept++] = sum;
	}
	return kept;
}

void
keys_change(Cursor *cursor, const text *tenant, KeyChange *changes, int count, Datum *bounds,
			Datum *entries)
{
	KeyRows rows = {initArrayResult(BYTEAOID, CurrentMemoryContext, false),
					initArrayResult(BYTEAOID, CurrentMemoryContext, false)};
	const KeyChange *end = changes + sum_changes(changes, count);
	KeyEntry *merged = palloc((count + MAX_ROW_ENTRIES) * sizeof(KeyEntry));
	KeyWalk row = {cursor, tenant};

	for (const KeyChange *change = changes; change < end;)
	{
		int length = 0;
		int next = 0;

		if (!load_row(&row, BTGreaterEqualStrategyNumber, &change->entry))
			row.bound = last_bound;
		for (; change < end && compare_entries(change, &row.bound) <= 0; change++)
		{
			while (next < row.count && compare_entries(&row.entries[next], change) < 0)
				merged[length++] = row.entries[next++];
			if (next < row.count && compare_entries(&row.entries[next], change) == 0)
				next++;
			if (change->step > 0)
				merged[length++] = change->entry;
		}
		while (next < row.count)
			merged[length++] = row.entries[next++];
		write_rows(&rows, &row.bound, merged, length);
	}
	*bounds = makeArrayResult(rows.bounds, CurrentMemoryContext);
	*entries = makeArrayResult(rows.entries, CurrentMemoryContext);
}
