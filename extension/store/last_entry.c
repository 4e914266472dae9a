/*
 * last_entry.c
 *		A short cut to the last row whose index entry begins with given names.
 *
 * An append asks this four times: for the tenant, the append id, the head and
 * the stream. An index scan would each time set up 27 kB of state and test
 * every matching entry of a leaf page. Here the B-tree's own descent, which
 * deals with concurrent splits, leads to one entry. Anything but a plain answer
 * (a page boundary, a row that is not visible) is left to a real scan.
 *
 * Nothing is written, and no predicate lock is taken.
 */
#include "postgres.h"

#include "access/nbtree.h"
#include "access/tableam.h"
#include "pgstat.h"
#include "storage/bufmgr.h"

#include "base/name.h"
#include "store/last_entry.h"

/* What bttextcmp does under the "C" collation, which catalog.c has verified. */
static Datum
compare_names(PG_FUNCTION_ARGS)
{
	text *stored = (text *) PG_GETARG_POINTER(0);
	int order;

	if (unlikely(VARATT_IS_COMPRESSED(stored)))
		stored = PG_GETARG_TEXT_PP(0);
	order = name_compare(stored, (text *) PG_GETARG_POINTER(1));
	PG_FREE_IF_COPY(stored, 0);
	PG_RETURN_INT32(order);
}

/* A search for the first entry beyond all those that begin with the names. */
static void
build_search(BTScanInsert search, Relation index, const ScanKeyData *keys, int key_count)
{
	memset(search, 0, offsetof(BTScanInsertData, scankeys) + key_count * sizeof(ScanKeyData));
	_bt_metaversion(index, &search->heapkeyspace, &search->allequalimage);
	search->nextkey = true;
	search->keysz = key_count;
	for (int i = 0; i < key_count; i++)
	{
		search->scankeys[i].sk_attno = (AttrNumber) (i + 1);
		search->scankeys[i].sk_func.fn_addr = compare_names;
		search->scankeys[i].sk_argument = keys[i].sk_argument;
	}
}

static LastEntry
find_on_leaf(Relation index, BTScanInsert search, Page page, ItemPointer location)
{
	BTPageOpaque links = BTPageGetOpaque(page);
	OffsetNumber low = P_FIRSTDATAKEY(links);
	OffsetNumber high = OffsetNumberNext(PageGetMaxOffsetNumber(page));
	int32 last_order = 0;
	IndexTuple entry;

	while (low < high)
	{
		OffsetNumber middle = low + (high - low) / 2;
		int32 order = _bt_compare(index, search, page, middle);

		if (order >= 0)
		{
			low = OffsetNumberNext(middle);
			last_order = order;
		}
		else
			high = middle;
	}

	if (low == P_FIRSTDATAKEY(links))
		return P_LEFTMOST(links) ? LAST_ENTRY_NONE : LAST_ENTRY_UNSURE;
	if (last_order != 0)
		return LAST_ENTRY_NONE;
	entry = (IndexTuple) PageGetItem(page, PageGetItemId(page, OffsetNumberPrev(low)));
	if (BTreeTupleIsPosting(entry))
		return LAST_ENTRY_UNSURE;
	*location = entry->t_tid;
	return LAST_ENTRY_FOUND;
}

static bool
fetch_row(Relation table, ItemPointer location, Snapshot snapshot, TupleTableSlot *row)
{
	IndexFetchTableData *fetch = table_index_fetch_begin(table);
	bool again = false;
	bool visible = table_index_fetch_tuple(fetch, location, snapshot, row, &again, NULL);

	table_index_fetch_end(fetch);
	return visible;
}

LastEntry
last_entry_find(Relation table, Relation index, const ScanKeyData *keys, int key_count,
				Snapshot snapshot, TupleTableSlot *row)
{
	BTScanInsertData search;
	ItemPointerData location;
	LastEntry result;
	Buffer leaf;

	build_search(&search, index, keys, key_count);
	_bt_freestack(compat_bt_search(index, &search, &leaf));
	pgstat_count_index_scan(index);
	if (!BufferIsValid(leaf))
		return LAST_ENTRY_NONE;

	result = find_on_leaf(index, &search, BufferGetPage(leaf), &location);
	_bt_unlockbuf(index, leaf);

	/* The pin keeps VACUUM from giving the row's place to another. */
	if (result == LAST_ENTRY_FOUND && !fetch_row(table, &location, snapshot, row))
		result = LAST_ENTRY_UNSURE;
	ReleaseBuffer(leaf);
	return result;
}
