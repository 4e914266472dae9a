/*
 * one_entry.c
 *		A short cut to one row, through an index that begins with names.
 *
 * An append asks this for the tenant, the append id, the head and the stream, and
 * again in an archive. An index scan would each time set up 27 kB of state and
 * test every matching entry of a leaf page. Here the B-tree's own descent, which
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
#include "store/one_entry.h"

/* What byteacmp does, and bttextcmp under the "C" collation, which catalog.c has verified. */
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

/* A search for the first entry that begins with the keys or, if `beyond`, that follows those. */
static void
build_search(BTScanInsert search, Relation index, const ScanKeyData *keys, int key_count,
			 bool beyond)
{
	memset(search, 0, offsetof(BTScanInsertData, scankeys) + key_count * sizeof(ScanKeyData));
	_bt_metaversion(index, &search->heapkeyspace, &search->allequalimage);
	search->nextkey = beyond;
	search->keysz = key_count;
	for (int i = 0; i < key_count; i++)
	{
		search->scankeys[i].sk_attno = (AttrNumber) (i + 1);
		search->scankeys[i].sk_func.fn_addr = compare_names;
		search->scankeys[i].sk_argument = keys[i].sk_argument;
	}
}

/* A search beyond the keys wants the entry before the one that it leads to. */
static OneEntry
find_on_leaf(Relation index, BTScanInsert search, Page page, ItemPointer location)
{
	BTPageOpaque links = BTPageGetOpaque(page);
	OffsetNumber end = OffsetNumberNext(PageGetMaxOffsetNumber(page));
	OffsetNumber low = P_FIRSTDATAKEY(links);
	OffsetNumber high = end;
	int32 last_order = 0;
	IndexTuple entry;

	while (low < high)
	{
		OffsetNumber middle = low + (high - low) / 2;
		int32 order = _bt_compare(index, search, page, middle);

		if (order > 0 || (order == 0 && search->nextkey))
		{
			low = OffsetNumberNext(middle);
			last_order = order;
		}
		else
			high = middle;
	}

	if (search->nextkey)
	{
		if (low == P_FIRSTDATAKEY(links))
			return P_LEFTMOST(links) ? ENTRY_NONE : ENTRY_UNSURE;
		low = OffsetNumberPrev(low);
	}
	else
	{
		if (low >= end)
			return ENTRY_UNSURE;
		search->keysz--;
		last_order = _bt_compare(index, search, page, low);
	}
	if (last_order != 0)
		return ENTRY_NONE;
	entry = (IndexTuple) PageGetItem(page, PageGetItemId(page, low));
	if (BTreeTupleIsPosting(entry))
		return ENTRY_UNSURE;
	*location = entry->t_tid;
	return ENTRY_FOUND;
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

static OneEntry
find(Relation table, Relation index, BTScanInsert search, Snapshot snapshot, TupleTableSlot *row)
{
	ItemPointerData location;
	OneEntry result;
	Buffer leaf;

	_bt_freestack(compat_bt_search(index, search, &leaf));
	pgstat_count_index_scan(index);
	if (!BufferIsValid(leaf))
		return ENTRY_NONE;

	result = find_on_leaf(index, search, BufferGetPage(leaf), &location);
	_bt_unlockbuf(index, leaf);

	/* The pin keeps VACUUM from giving the row's place to another. */
	if (result == ENTRY_FOUND && !fetch_row(table, &location, snapshot, row))
		result = ENTRY_UNSURE;
	ReleaseBuffer(leaf);
	return result;
}

OneEntry
one_entry_last(Relation table, Relation index, const ScanKeyData *keys, int key_count,
			   Snapshot snapshot, TupleTableSlot *row)
{
	BTScanInsertData search;

	build_search(&search, index, keys, key_count, true);
	return find(table, index, &search, snapshot, row);
}

OneEntry
one_entry_first(Relation table, Relation index, const ScanKeyData *keys, int key_count,
				Snapshot snapshot, TupleTableSlot *row)
{
	BTScanInsertData search;

	build_search(&search, index, keys, key_count, false);
	return find(table, index, &search, snapshot, row);
}
