/*
 * keys.c
 *		The archive's index: one sorted set of entries for streams, tags and append ids.
 *
 * A table's row for each entry would be larger than the compressed event. So a row of
 * eventloom.archive_keys packs a range of the set: the entries above the bound of the row
 * before it, up to its own. A bound never changes, so updates touch no index.
 *
 * A row's first entry is no member of the set, but the bound of the row before it, or zeros.
 * The last row has the highest possible bound, and stays while there is any other. So a
 * search knows when a row is missing, and does not take an append for new because of it.
 *
 * A bound is a hash, a position and an offset in 8 bytes each, the highest byte first.
 * Entries are varints: 0, 6 bytes of hash, the position and the offset's distance from it; or
 * for the same hash as before, 1 more than the rise of the position, and the change of that
 * distance with its sign in the lowest bit. A CRC-32C of the bound and the entries follows.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "port/pg_bswap.h"
#include "port/pg_crc32c.h"
#include "utils/builtins.h"

#include "base/name.h"
#include "store/keys.h"

#define HASH_BYTES 6
#define BOUND_BYTES (3 * sizeof(uint64))

/* Each segment rewrites a row for each of its append ids, so they are kept small. */
#define MAX_ROW_BYTES 480

static const KeyEntry no_bound = {0};
static const KeyEntry last_bound = {PG_UINT64_MAX, PG_INT64_MAX, PG_INT64_MAX};

/* FNV-1a over UTF-8, so that it depends on neither the machine nor the database's encoding. */
uint64
keys_hash(KeyKind kind, const text *name)
{
	const char *bytes = VARDATA_ANY(name);
	Size length = VARSIZE_ANY_EXHDR(name);
	uint64 hash = UINT64CONST(0xcbf29ce484222325);
	char *converted = GetDatabaseEncoding() != PG_SQL_ASCII
						  ? pg_server_to_any(bytes, (int) length, PG_UTF8)
						  : (char *) bytes;

	if (converted != bytes)
		length = strlen(converted);
	for (Size i = 0; i < length; i++)
		hash = (hash ^ (unsigned char) converted[i]) * UINT64CONST(0x100000001b3);
	if (converted != bytes)
		pfree(converted);

	/* The lowest two bits are the kind, so that entries of different kinds never mix. */
	return ((hash ^ hash >> 46) << 2 | kind) & ((UINT64CONST(1) << HASH_BYTES * BITS_PER_BYTE) - 1);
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

/* The row is that of walk->bound. */
static void
report_row(const KeyWalk *walk, const char *fault)
{
	char digits[2 * BOUND_BYTES + 1] = {0};

	hex_encode(VARDATA(pack_bound(&walk->bound)), BOUND_BYTES, digits);
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("the archive's keys of tenant \"%.*s\" are damaged", NAME_FORMAT(walk->tenant)),
			 errdetail("The row with the bound \\x%s is %s.", digits, fault),
			 errhint("Restore its rows of eventloom.archive_keys from a backup.")));
}

static inline void
require(bool holds, const KeyWalk *walk)
{
	if (unlikely(!holds))
		report_row(walk, "malformed");
}

static void
report_missing(KeyWalk *walk, KeyEntry bound)
{
	walk->bound = bound;
	report_row(walk, "missing");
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
		require((int64) (position | distance | (position + distance)) >= 0 &&
					(walk->count == 0 || compare_entries(&walk->entries[walk->count - 1],
														 &walk->entries[walk->count]) < 0),
				walk);
	}
	require(walk->count > 0 && compare_entries(&walk->entries[0], &walk->bound) < 0 &&
				compare_entries(&walk->entries[walk->count - 1], &walk->bound) <= 0,
			walk);
}

static bool
is_first_row(const KeyWalk *walk)
{
	return compare_entries(&walk->entries[0], &no_bound) == 0;
}

/* Takes up the nearest row whose bound stands so to this one. */
static bool
load_row(KeyWalk *walk, StrategyNumber test, const KeyEntry *bound)
{
	bytea *key = pack_bound(bound);
	Cursor *cursor = walk->cursor;
	uint64 numbers[3] = {0};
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
	found = test == BTGreaterEqualStrategyNumber ? cursor_first(cursor)
												 : cursor_next(cursor, ForwardScanDirection);
	pfree(key);
	if (!found)
		return false;

	stored = DatumGetByteaPP(cursor_required(cursor, KEYS_BOUND));
	entries = DatumGetByteaPP(cursor_required(cursor, KEYS_ENTRIES));
	start = (const uint8 *) VARDATA_ANY(entries);
	size = VARSIZE_ANY_EXHDR(entries);
	memcpy(numbers, VARDATA_ANY(stored), Min(VARSIZE_ANY_EXHDR(stored), BOUND_BYTES));
	walk->bound = (KeyEntry){pg_ntoh64(numbers[0]), (int64) pg_ntoh64(numbers[1]),
							 (int64) pg_ntoh64(numbers[2])};
	require(VARSIZE_ANY_EXHDR(stored) == BOUND_BYTES && size >= sizeof(checksum) &&
				walk->bound.position >= 0 && walk->bound.offset >= 0,
			walk);
	size -= sizeof(checksum);
	memcpy(&checksum, start + size, sizeof(checksum));
	require(checksum == checksum_of(stored, start, size), walk);
	unpack_entries(walk, start, start + size);
	return true;
}

static bool
has_segments(const KeyWalk *walk)
{
	Relation table = catalog_open_table(TABLE_ARCHIVE_SEGMENTS, AccessShareLock);
	Cursor cursor;
	bool found;

	cursor_open(&cursor, table, INDEX_ARCHIVE_SEGMENTS, walk->cursor->snapshot);
	cursor_where_name(&cursor, SEGMENTS_TENANT, BTEqualStrategyNumber, walk->tenant);
	found = cursor_next(&cursor, ForwardScanDirection);
	cursor_close(&cursor);
	table_close(table, NoLock);
	return found;
}

/* Takes up the row in whose range an entry is. An empty archive has, as it were, an empty one. */
static void
load_row_of(KeyWalk *walk, KeyEntry entry)
{
	if (!load_row(walk, BTGreaterEqualStrategyNumber, &entry))
	{
		if (has_segments(walk))
			report_missing(walk, last_bound);
		walk->bound = last_bound;
		walk->entries[walk->count++] = no_bound;
	}
	if (!is_first_row(walk) && compare_entries(&walk->entries[0], &entry) >= 0)
		report_missing(walk, walk->entries[0]);
}

static void
load_next_row(KeyWalk *walk)
{
	KeyEntry bound = walk->bound;

	if (!load_row(walk, BTGreaterStrategyNumber, &bound))
		report_missing(walk, last_bound);
	if (compare_entries(&walk->entries[0], &bound) != 0)
		report_missing(walk, walk->entries[0]);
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
	load_row_of(walk, start);
	for (walk->next = 1;
		 walk->next < walk->count && compare_entries(&walk->entries[walk->next], &start) < 0;)
		walk->next++;
	walk->next -= backward;
}

/* Goes on to the next row in the walk's direction, if that can have more of its hash. */
static void
turn_row(KeyWalk *walk)
{
	if (!walk->backward && walk->bound.hash == walk->hash)
		load_next_row(walk);
	else if (walk->backward && walk->entries[0].hash == walk->hash && !is_first_row(walk))
		load_row_of(walk, walk->entries[0]);
	else
		walk->count = 0;
	walk->next = walk->backward ? walk->count - 1 : 1;
}

const KeyEntry *
keys_next(KeyWalk *walk)
{
	const KeyEntry *entry;

	while (walk->count > 0 && (walk->next < 1 || walk->next >= walk->count))
		turn_row(walk);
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

/* Halves the entries until they fit. The last part keeps the bound. With none, the row goes. */
static void
write_rows(KeyRows *rows, const KeyEntry *bound, const KeyEntry *entries, int count)
{
	bytea *key = pack_bound(bound);
	bytea *packed =
		count > 0 && count <= MAX_ROW_ENTRIES ? pack_entries(key, entries, count) : NULL;
	int middle = count / 2;

	if (count > MAX_ROW_ENTRIES || (packed != NULL && VARSIZE(packed) > MAX_ROW_BYTES))
	{
		write_rows(rows, &entries[middle], entries, middle + 1);
		write_rows(rows, bound, entries + middle, count - middle);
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
	bool inherits = false; /* the row at hand has gone, and the next takes over its range */

	for (const KeyChange *change = changes; change < end || inherits;)
	{
		int length = 1;
		int next = 1;
		bool is_last;

		CHECK_FOR_INTERRUPTS();
		if (inherits)
			load_next_row(&row);
		else
		{
			load_row_of(&row, change->entry);
			merged[0] = row.entries[0];
		}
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

		is_last = compare_entries(&row.bound, &last_bound) == 0;
		if (length == 1 && (!is_last || compare_entries(merged, &no_bound) == 0))
			length = 0;
		inherits = length == 0 && !is_last;
		write_rows(&rows, &row.bound, merged, length);
	}
	*bounds = makeArrayResult(rows.bounds, CurrentMemoryContext);
	*entries = makeArrayResult(rows.entries, CurrentMemoryContext);
}
