/*
 * series.c
 *		The end of a series: a tenant's events by offset, or a stream's by version.
 *
 * The end is usually the last entry of an index. But an aborted append leaves its
 * entries beyond the end until VACUUM cleans the index, and a scan would have to
 * cross them all. Numbers are given out without gaps, so one that only aborted
 * appends have had lies beyond the end, and the end can be found by bisection.
 *
 * A number without a row proves nothing: its event may have been deleted by hand.
 * Where a probe finds only such numbers, one plain scan decides. A session
 * remembers what it has found, and its next search starts there.
 *
 * The probes use no snapshot. They find the last number that anyone may see, and
 * an ordinary scan goes back from there.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "storage/bufmgr.h"
#include "storage/predicate.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "store/series.h"

/* Entries to try at the end of the index before asking how many more are dead. */
#define LAST_ENTRIES 8

/* Fewer dead numbers than this, about an index page of them, are simply scanned. */
#define SHORT_TAIL 256

/* A serializable scan of more would have its page locks merged into one on the index. */
#define SHORT_SERIALIZABLE_TAIL (32 * SHORT_TAIL)

/* Numbers without a row that one probe passes over, and rows that it follows from a memo. */
#define MAX_UNKNOWN 32
#define MAX_FOLLOWED 16

#define MEMO_COUNT 64

/* Ordered: a number is as the greatest of its entries says. */
typedef enum Use
{
	USE_ABORTED,
	USE_UNKNOWN, /* the row has been pruned, after an abort or a deletion */
	USE_TAKEN	 /* committed or in progress, even if deleted since */
} Use;

/* The last taken number of a series that has a long dead tail. */
typedef struct Memo
{
	int64 number;
	ItemPointerData row; /* with its writer, this identifies the series */
	TransactionId writer;
	int64 last_entry;	 /* the end of the tail; 0 in an empty memo */
	bool tail_is_pruned; /* a scan has shown that its numbers without a row are free */
} Memo;

/* The end lies from low.number up to, but not including, high. */
typedef struct Search
{
	Cursor probe;
	int column;
	int64 floor;
	Memo low;
	int64 high;
	bool ran_out; /* the last probe reached the end of its entries */
} Search;

static Memo memos[MEMO_COUNT];
static int memos_in_use;

static Memo *
memo_for(const Cursor *cursor)
{
	uint32 hash = RelationGetRelid(cursor->index);

	for (int i = 0; i < cursor->name_count; i++)
		hash = hash_combine(hash, name_hash((text *) DatumGetPointer(cursor->keys[i].sk_argument)));
	return &memos[hash % MEMO_COUNT];
}

static int64
floor_of(const Cursor *cursor)
{
	return cursor->floor(cursor->owner, cursor);
}

static int64
short_tail(const Cursor *cursor)
{
	return cursor_is_serializable(cursor) ? SHORT_SERIALIZABLE_TAIL : SHORT_TAIL;
}

/* Opens a second cursor on the same series. */
static void
open_beside(Cursor *other, const Cursor *cursor, Snapshot snapshot)
{
	cursor_open(other, cursor->table, cursor->which, snapshot);
	memcpy(other->keys, cursor->keys, cursor->name_count * sizeof(ScanKeyData));
	other->key_count = other->name_count = cursor->name_count;
}

/* Starts a search that visits every entry of a range of numbers. */
static void
visit(Search *search, int64 from, int64 to)
{
	cursor_between(&search->probe, search->column, Max(from, search->floor + 1), to);
	search->probe.visits_dead = search->probe.reads_numbers = true;
}

static Use
entry_use(Cursor *probe)
{
	BufferHeapTupleTableSlot *slot = (BufferHeapTupleTableSlot *) probe->row;
	TransactionId dead_after;
	Use use = USE_TAKEN;

	if (!cursor_fetch(probe))
		return USE_UNKNOWN;

	/* Only an aborted row is dead here. One from an aborted erasure says nothing. */
	LockBuffer(slot->buffer, BUFFER_LOCK_SHARE);
	if (HeapTupleSatisfiesVacuumHorizon(slot->base.tuple, slot->buffer, &dead_after) ==
		HEAPTUPLE_DEAD)
		use =
			(slot->base.tuple->t_data->t_infomask & HEAP_UPDATED) != 0 ? USE_UNKNOWN : USE_ABORTED;
	LockBuffer(slot->buffer, BUFFER_LOCK_UNLOCK);
	return use;
}

static void
raise_low(Search *search, int64 number)
{
	search->low.number = number;
	search->low.row = search->probe.row->tts_tid;
	search->low.writer = cursor_row_writer(&search->probe);
}

/*
 * Narrows the search by going forward from the probe's place, which is before `from`,
 * over at most `wanted` taken numbers. False if it met only numbers that prove nothing.
 */
static bool
follow(Search *search, int64 from, int wanted)
{
	Cursor *probe = &search->probe;
	bool more = cursor_next_entry(probe, ForwardScanDirection);
	int unknown = 0;

	while (more)
	{
		int64 number = cursor_entry_number(probe);
		Use use = number < from ? USE_TAKEN : USE_ABORTED;

		for (; more && cursor_entry_number(probe) == number;
			 more = cursor_next_entry(probe, ForwardScanDirection))
		{
			Use entry = use == USE_TAKEN ? use : entry_use(probe);

			if (entry == USE_TAKEN && use != USE_TAKEN)
			{
				raise_low(search, number);
				from = number + 1;
				if (--wanted == 0)
					return true;
			}
			use = Max(use, entry);
		}
		if (use == USE_ABORTED || (use == USE_UNKNOWN && search->low.tail_is_pruned))
			break;
		if (use == USE_UNKNOWN && ++unknown > MAX_UNKNOWN)
			return false;
	}
	search->high = from;
	search->ran_out = !more;
	return true;
}

static bool
probe_at(Search *search, int64 number)
{
	visit(search, number, search->high - 1);
	return follow(search, number, 1);
}

/* Takes the memo as the lower end, if its row is still there, and follows the series a little. */
static bool
start_from(Search *search, const Memo *memo)
{
	Cursor *probe = &search->probe;

	visit(search, memo->number, SERIES_UNBOUNDED);
	while (cursor_next_entry(probe, ForwardScanDirection) &&
		   cursor_entry_number(probe) == memo->number)
		if (entry_use(probe) == USE_TAKEN && cursor_row_writer(probe) == memo->writer &&
			ItemPointerEquals(&probe->row->tts_tid, (ItemPointer) &memo->row))
		{
			search->low = *memo;
			(void) follow(search, memo->number + 1, MAX_FOLLOWED);
			if (search->ran_out)
				search->low.last_entry = search->low.number;
			return true;
		}
	return false;
}

/* Ends the search the slow way. Entries that are marked dead cost little here. */
static void
scan_back(Search *search)
{
	Cursor *probe = &search->probe;

	cursor_between(probe, search->column, Max(search->low.number, search->floor) + 1,
				   search->high - 1);
	probe->reads_numbers = true;
	while (cursor_next_entry(probe, BackwardScanDirection))
		if (entry_use(probe) == USE_TAKEN)
		{
			raise_low(search, cursor_entry_number(probe));
			break;
		}
	search->high = search->low.number + 1;
}

/* Steps start at `step` and double until one passes the end; then they halve. */
static void
bisect(Search *search, int64 step)
{
	while (search->high - search->low.number > 1)
	{
		int64 number;

		step = Min(step, (search->high - search->low.number) / 2);
		number = search->low.number + step;
		if (!probe_at(search, number))
		{
			scan_back(search);
			search->low.tail_is_pruned = search->low.number < number;
		}
		step = Min(step, SERIES_UNBOUNDED / 2) * 2;
	}
}

/* The number of the last entry, if there may be a long dead tail before it; otherwise 0. */
static int64
long_tail_end(Search *search, int64 short_length)
{
	int64 last;

	visit(search, 0, SERIES_UNBOUNDED);
	if (!cursor_next_entry(&search->probe, BackwardScanDirection))
		return 0;
	last = cursor_entry_number(&search->probe);
	if (last <= short_length || entry_use(&search->probe) == USE_TAKEN)
		return 0;
	(void) probe_at(search, last - short_length);
	return search->low.number > 0 ? 0 : last;
}

/*
 * A serializable read of the end conflicts with every later append, on whichever
 * page of the tail it lands. This comes before the probes, which take no such locks.
 */
static void
lock_tail(const Cursor *cursor)
{
	PredicateLockRelation(cursor->index, cursor->snapshot);
}

/* Keeps the result of a search for as long as a tail is left. */
static void
remember(Memo *memo, const Memo *end)
{
	bool has_tail = end->number > 0 && end->last_entry - end->number > SHORT_TAIL;

	memos_in_use += has_tail - (memo->last_entry != 0);
	*memo = has_tail ? *end : (Memo){0};
}

static bool
find_end_by_memo(const Cursor *cursor, int column, Memo *end)
{
	Memo *memo = memos_in_use > 0 ? memo_for(cursor) : NULL;
	Search search;
	bool usable;

	if (memo == NULL || memo->last_entry - memo->number <= short_tail(cursor))
		return false;
	search = (Search){.column = column, .floor = floor_of(cursor), .high = SERIES_UNBOUNDED};
	lock_tail(cursor);
	open_beside(&search.probe, cursor, SnapshotAny);
	usable = start_from(&search, memo);
	if (usable)
		bisect(&search, MAX_FOLLOWED);
	cursor_close(&search.probe);
	*end = search.low;
	remember(memo, end);
	return usable;
}

/* False if the tail is short. */
static bool
find_end_by_bisection(const Cursor *cursor, int column, Memo *end)
{
	Search search = {.column = column, .floor = floor_of(cursor), .high = SERIES_UNBOUNDED};
	int64 last_entry;

	open_beside(&search.probe, cursor, SnapshotAny);
	last_entry = long_tail_end(&search, short_tail(cursor));
	if (last_entry != 0)
	{
		lock_tail(cursor);
		search.low.last_entry = last_entry;
		search.high = SERIES_UNBOUNDED;
		bisect(&search, last_entry);
		*end = search.low;
		remember(memo_for(cursor), end);
	}
	cursor_close(&search.probe);
	return last_entry != 0;
}

int64
series_bound(Cursor *cursor, int column)
{
	Memo end;

	return find_end_by_memo(cursor, column, &end) || find_end_by_bisection(cursor, column, &end)
			   ? Max(end.number, floor_of(cursor))
			   : SERIES_UNBOUNDED;
}

static bool
last_up_to(Cursor *cursor, int column, int64 number)
{
	cursor_between(cursor, column, floor_of(cursor) + 1, number);
	return cursor_next(cursor, BackwardScanDirection);
}

/* The probe has seen the row, which usually saves a second descent of the index. */
static bool
go_to_end(Cursor *cursor, int column, Memo *end)
{
	bool null;

	if (end->number == 0)
		return false;
	return (table_tuple_fetch_row_version(cursor->table, &end->row, cursor->snapshot,
										  cursor->row) &&
			cursor_row_writer(cursor) == end->writer &&
			DatumGetInt64(cursor_value(cursor, column, &null)) == end->number) ||
		   last_up_to(cursor, column, end->number);
}

bool
series_last(Cursor *cursor, int column)
{
	OneEntry result;
	Memo end;

	if (find_end_by_memo(cursor, column, &end))
		return go_to_end(cursor, column, &end);
	result = cursor_last_entry(cursor);
	if (result != ENTRY_UNSURE)
		return result == ENTRY_FOUND;

	cursor_between(cursor, column, floor_of(cursor) + 1, SERIES_UNBOUNDED);
	cursor->visits_dead = true;
	for (int i = 0; i < LAST_ENTRIES; i++)
	{
		if (!cursor_next_entry(cursor, BackwardScanDirection))
			return false;
		if (cursor_fetch(cursor))
			return true;
	}
	return find_end_by_bisection(cursor, column, &end)
			   ? go_to_end(cursor, column, &end)
			   : last_up_to(cursor, column, SERIES_UNBOUNDED);
}

/*
 * A transaction holds the tenant's lock from its first append on, so its rows are
 * the last of the series. And others commit in order: a snapshot that sees the
 * last of their rows sees them all.
 */
int64
series_hidden(const Cursor *cursor, int column, int64 own, int64 latest_floor)
{
	int64 theirs = Min(latest_floor, own - 1);
	int64 step = 1;
	bool hidden;
	Cursor other;

	if (!IsMVCCSnapshot(cursor->snapshot) || own <= 1)
		return SERIES_UNBOUNDED;

	open_beside(&other, cursor, SnapshotSelf);
	while (own - theirs > 1)
	{
		int64 number;
		bool null;

		step = Min(step, (own - theirs) / 2);
		number = own - step;
		step *= 2;
		cursor_between(&other, column, number, own - 1);
		if (cursor_next(&other, ForwardScanDirection) &&
			!TransactionIdIsCurrentTransactionId(cursor_row_writer(&other)))
			theirs = DatumGetInt64(cursor_value(&other, column, &null));
		else
			own = number;
	}
	cursor_close(&other);
	if (theirs <= floor_of(cursor))
		return SERIES_UNBOUNDED;

	open_beside(&other, cursor, cursor->snapshot);
	cursor_between(&other, column, theirs, theirs);
	hidden = !cursor_next(&other, ForwardScanDirection);
	cursor_close(&other);
	return hidden ? theirs : SERIES_UNBOUNDED;
}
