/*
 * query_scan.c
 *		Finds the events that match a query.
 *
 * Each tag is a sorted list of offsets in the tag index. An item's candidates
 * are the intersection of its lists, found by letting each skip ahead to the
 * others, so the cost follows the rarest tag and not the length of the log.
 * A heap orders the items by their next candidate.
 *
 * The lists only propose: types and tags are tested on the event itself. So a
 * list that rules nothing out can be left unread for a while, and a query whose
 * tags are on every event becomes a pass over the log. So does one with an item
 * without tags.
 *
 * A backward scan works with negated offsets, which then ascend too.
 */
#include "postgres.h"

#include "lib/binaryheap.h"
#include "miscadmin.h"

#include "base/name.h"
#include "log/query.h"

#define NO_OFFSET PG_INT64_MAX

/* A list is read ahead a little at first, and more while it is read through. */
#define MIN_READ_AHEAD 4
#define MAX_READ_AHEAD 2048
#define READ_AHEAD_OF_ALL_LISTS (256 * 1024)

/* A list that agrees with this many candidates in a row rests, for twice as many each time. */
#define AGREEMENTS_BEFORE_REST 8
#define MAX_REST_DOUBLINGS 14

/* Candidates without an event, after which it pays to ask where the log ends. */
#define MAX_MISSES 8

typedef struct TagList
{
	const text *tag;
	bool complete; /* nothing follows the offsets below */
	int next;
	int count;
	int capacity;
	int64 *offsets;
	int agreements;
	int rest; /* candidates that it will pass unread */
} TagList;

typedef struct ItemScan
{
	QueryItem item;
	TagList *lists;
	int64 candidate;
} ItemScan;

struct QueryScan
{
	EventReader *reader;
	int sign;				   /* of its offsets */
	const QueryItem *untagged; /* or NULL */
	binaryheap *tagged;		   /* of ItemScan, the least candidate first */
	int max_read_ahead;
	int misses;
	int64 position; /* the last offset dealt with */
	int64 up_to;
};

/* The tag's first offset from `target` on. Targets never decrease. */
static int64
tag_seek(QueryScan *scan, TagList *list, int64 target)
{
	while (list->next < list->count && list->offsets[list->next] < target)
		list->next++;
	if (list->next < list->count)
		return list->offsets[list->next];
	if (list->complete)
		return NO_OFFSET;

	/* Reading twice as far would have saved this descent. */
	if (list->count > 0 && list->capacity < scan->max_read_ahead &&
		target - list->offsets[list->count - 1] <=
			list->offsets[list->count - 1] - list->offsets[0] + 1)
	{
		list->capacity *= 2;
		list->offsets = repalloc(list->offsets, list->capacity * sizeof(int64));
	}
	list->count = event_reader_tagged(scan->reader, list->tag, scan->sign * target, scan->sign < 0,
									  list->offsets, list->capacity);
	for (int i = 0; i < list->count; i++)
		list->offsets[i] *= scan->sign;
	list->complete = list->count < list->capacity;
	list->next = 0;
	return list->count > 0 ? list->offsets[0] : NO_OFFSET;
}

/* The first offset from `target` on that may have the tag. */
static int64
tag_propose(QueryScan *scan, TagList *list, int64 target)
{
	int64 found;

	if (list->rest > 0)
	{
		list->rest--;
		return target;
	}
	found = tag_seek(scan, list, target);
	if (found != target)
		list->agreements = 0;
	else if (list->agreements < AGREEMENTS_BEFORE_REST + MAX_REST_DOUBLINGS)
		list->agreements++;
	if (list->agreements >= AGREEMENTS_BEFORE_REST)
		list->rest = 1 << (list->agreements - AGREEMENTS_BEFORE_REST);
	return found;
}

/* Moves the item to the first offset from `target` on that may have all of its tags. */
static void
item_seek(QueryScan *scan, ItemScan *item, int64 target)
{
	int tag_count = item->item.tag_count;
	int agreeing = 0;

	for (int t = 0; agreeing < tag_count && target <= scan->up_to; t = (t + 1) % tag_count)
	{
		int64 found = tag_propose(scan, &item->lists[t], target);

		agreeing = found == target ? agreeing + 1 : 1;
		target = found;
	}
	item->candidate = target;
}

static int
compare_candidates(Datum a, Datum b, void *unused)
{
	int64 first = ((ItemScan *) DatumGetPointer(a))->candidate;
	int64 second = ((ItemScan *) DatumGetPointer(b))->candidate;

	return (first < second) - (first > second);
}

static int
compare_tags(const void *a, const void *b)
{
	const QueryItem *first = a;
	const QueryItem *second = b;
	int order = first->tag_count - second->tag_count;

	for (int t = 0; order == 0 && t < first->tag_count; t++)
		order = name_compare(first->tags[t], second->tags[t]);
	return order;
}

/* One item for several with the same tags, whose lists are then read once. */
static QueryItem
merge_items(const QueryItem *items, int count)
{
	QueryItem merged = {.tags = items->tags, .tag_count = items->tag_count};
	int type_count = 0;

	if (count == 1)
		return *items;
	for (int i = 0; i < count; i++)
	{
		if (items[i].type_count == 0)
			return merged;
		type_count += items[i].type_count;
	}
	merged.types = palloc(type_count * sizeof(text *));
	for (int i = 0; i < count; i++)
		for (int t = 0; t < items[i].type_count; t++)
			merged.types[merged.type_count++] = items[i].types[t];
	return merged;
}

static void
add_item(QueryScan *scan, QueryItem source)
{
	ItemScan *item = palloc0(sizeof(ItemScan));

	item->item = source;
	if (source.tag_count == 0)
	{
		scan->untagged = &item->item;
		return;
	}
	item->lists = palloc0(source.tag_count * sizeof(TagList));
	for (int t = 0; t < source.tag_count; t++)
	{
		item->lists[t].tag = source.tags[t];
		item->lists[t].capacity = MIN_READ_AHEAD;
		item->lists[t].offsets = palloc(MIN_READ_AHEAD * sizeof(int64));
	}
	item_seek(scan, item, scan->position + 1);
	if (item->candidate <= scan->up_to)
		binaryheap_add(scan->tagged, PointerGetDatum(item));
}

QueryScan *
query_scan_begin(EventReader *reader, const EventQuery *query, int64 after_offset, int64 up_to,
				 bool backward)
{
	QueryScan *scan = palloc0(sizeof(QueryScan));
	int count = query->item_count;
	QueryItem *items = palloc(count * sizeof(QueryItem));
	int list_count = 1;

	scan->reader = reader;
	if (backward)
	{
		/* Beyond the head are the entries of aborted appends. */
		const Event *head = event_reader_head(reader);

		up_to = Min(up_to, head != NULL ? head->tenant_offset : 0);
	}
	up_to = Min(up_to, NO_OFFSET - 1);
	scan->sign = backward ? -1 : 1;
	scan->position = backward ? -up_to - 1 : after_offset;
	scan->up_to = backward ? -after_offset - 1 : up_to;
	if (after_offset >= up_to)
		return scan;

	for (int i = 0; i < count; i++)
	{
		items[i] = query->items[i];
		list_count += items[i].tag_count;
	}
	scan->max_read_ahead = Min(MAX_READ_AHEAD, READ_AHEAD_OF_ALL_LISTS / list_count);
	scan->tagged = binaryheap_allocate(count, compare_candidates, NULL);
	qsort(items, count, sizeof(QueryItem), compare_tags);
	for (int first = 0, end = 1; first < count; first = end++)
	{
		while (end < count && compare_tags(&items[first], &items[end]) == 0)
			end++;
		add_item(scan, merge_items(items + first, end - first));
	}
	if (scan->untagged != NULL && backward)
		event_reader_scan_log_backward(reader, after_offset + 1, up_to);
	else if (scan->untagged != NULL)
		event_reader_scan_log(reader, after_offset + 1, up_to);
	return scan;
}

static ItemScan *
first_item(QueryScan *scan)
{
	return binaryheap_empty(scan->tagged)
			   ? NULL
			   : (ItemScan *) DatumGetPointer(binaryheap_first(scan->tagged));
}

/* Advances to the next candidate. NULL at the end, or if the candidate has no event. */
static const Event *
next_candidate(QueryScan *scan)
{
	const ItemScan *first;
	const Event *event;

	if (scan->untagged != NULL)
	{
		event = event_reader_next(scan->reader);
		scan->position = event != NULL ? scan->sign * event->tenant_offset : NO_OFFSET;
		return event;
	}
	first = first_item(scan);
	scan->position = first != NULL ? first->candidate : NO_OFFSET;
	if (scan->position > scan->up_to)
		return NULL;
	event = event_reader_at(scan->reader, scan->sign * scan->position);
	if (event == NULL && scan->sign > 0 && scan->misses < MAX_MISSES &&
		++scan->misses == MAX_MISSES)
	{
		int64 bound = event_reader_log_bound(scan->reader);

		scan->up_to = Min(scan->up_to, bound);
	}
	return event;
}

/* Tests the event, if any, against the items that proposed it, and moves them on. */
static bool
pass_position(QueryScan *scan, const Event *event)
{
	bool matches =
		event != NULL && scan->untagged != NULL && query_item_matches(scan->untagged, event);
	ItemScan *item;

	while ((item = first_item(scan)) != NULL && item->candidate <= scan->position)
	{
		matches = matches || (event != NULL && query_item_matches(&item->item, event));

		/* The log may have ended, which a resting list would not notice. */
		for (int t = 0; event == NULL && t < item->item.tag_count; t++)
			item->lists[t].rest = item->lists[t].agreements = 0;
		item_seek(scan, item, scan->position + 1);
		if (item->candidate <= scan->up_to)
			binaryheap_replace_first(scan->tagged, PointerGetDatum(item));
		else
			(void) binaryheap_remove_first(scan->tagged);
	}
	return matches;
}

const Event *
query_scan_next(QueryScan *scan)
{
	while (scan->position < scan->up_to)
	{
		const Event *event = next_candidate(scan);

		if (scan->position <= scan->up_to && pass_position(scan, event))
			return event;
	}
	return NULL;
}
