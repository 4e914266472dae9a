/*
 * query.c
 *		Queries by type and tag, for filtered reads and append conditions.
 *
 * Each tag is a sorted list of offsets in the tag index. An item's candidates
 * are the intersection of its lists, found by letting each skip ahead to the
 * others, so the cost follows the rarest tag and not the length of the log.
 * Types are tested on the events. An item without tags has every event as a
 * candidate, and turns the whole query into one pass over the log.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/name.h"
#include "log/query.h"

#define NO_OFFSET PG_INT64_MAX

/* A list is read ahead a little after a skip, and more while it is read through. */
#define MIN_READ_AHEAD 4
#define MAX_READ_AHEAD 128

typedef struct TagList
{
	const text *tag;
	bool complete; /* nothing follows the offsets below */
	int next;
	int count;
	int capacity;
	int64 *offsets;
} TagList;

struct QueryScan
{
	EventReader *reader;
	const EventQuery *query;
	TagList **lists; /* by item, then tag */
	bool whole_log;
	int64 position; /* the last offset dealt with */
	int64 up_to;
};

void
query_parse(EventQuery *query, const JsonbValue *value, const Place *place)
{
	static const char *const keys[] = {"types", "tags", NULL};
	JsonbValue element;
	JsonList list;

	input_list_begin(&list, value, place);
	if (list.count > MAX_QUERY_ITEMS)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, place,
					 psprintf("has more than %d items", MAX_QUERY_ITEMS));

	/* An empty query matches every event, as an empty item does. */
	query->item_count = Max(list.count, 1);
	query->items = palloc0(query->item_count * sizeof(QueryItem));
	while (input_list_next(&list, &element))
	{
		const Place *here = NUMBERED_PLACE("item", list.next, place);
		QueryItem *item = &query->items[list.next - 1];
		JsonbValue values[2];

		input_object(&element, keys, values, here);
		item->type_count =
			input_labels(&values[0], MAX_QUERY_TYPES, &item->types, KEY_PLACE("types", here));
		item->tag_count = input_labels(&values[1], MAX_TAGS, &item->tags, KEY_PLACE("tags", here));
	}
}

void
query_parse_condition(AppendCondition *condition, Jsonb *document, const Place *place)
{
	static const char *const keys[] = {"query", "after", NULL};
	JsonbValue root = input_root(document);
	JsonbValue values[2];

	input_object(&root, keys, values, place);
	if (input_is_unset(&values[0]))
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, KEY_PLACE("query", place), "is missing");
	query_parse(&condition->query, &values[0], KEY_PLACE("query", place));
	condition->after =
		input_is_unset(&values[1]) ? 0 : input_offset(&values[1], KEY_PLACE("after", place));
}

/* The tag's first offset from `target` on. Targets never decrease. */
static int64
tag_seek(QueryScan *scan, TagList *list, int64 target)
{
	bool read_through;

	while (list->next < list->count && list->offsets[list->next] < target)
		list->next++;
	if (list->next < list->count)
		return list->offsets[list->next];
	if (list->complete)
		return NO_OFFSET;

	read_through = list->count > 0 && target == list->offsets[list->count - 1] + 1;
	if (read_through && list->capacity < MAX_READ_AHEAD)
	{
		list->capacity *= 2;
		list->offsets = repalloc(list->offsets, list->capacity * sizeof(int64));
	}
	list->count =
		event_reader_tagged(scan->reader, list->tag, target, list->offsets, list->capacity);
	list->complete = list->count < list->capacity;
	list->next = 0;
	return list->count > 0 ? list->offsets[0] : NO_OFFSET;
}

/* The first offset from `target` on that has all of the item's tags. */
static int64
item_seek(QueryScan *scan, int item, int64 target)
{
	int tag_count = scan->query->items[item].tag_count;
	int agreeing = 0;

	for (int t = 0; agreeing < tag_count && target <= scan->up_to; t = (t + 1) % tag_count)
	{
		int64 found = tag_seek(scan, &scan->lists[item][t], target);

		agreeing = found == target ? agreeing + 1 : 1;
		target = found;
	}
	return target;
}

static bool
event_matches(QueryScan *scan, const Event *event)
{
	for (int i = 0; i < scan->query->item_count; i++)
	{
		const QueryItem *item = &scan->query->items[i];

		if ((item->type_count == 0 || name_in_list(event->type, item->types, item->type_count)) &&
			item_seek(scan, i, event->tenant_offset) == event->tenant_offset)
			return true;
	}
	return false;
}

QueryScan *
query_scan_begin(EventReader *reader, const EventQuery *query, int64 after_offset, int64 up_to)
{
	QueryScan *scan = palloc0(sizeof(QueryScan));

	scan->reader = reader;
	scan->query = query;
	scan->position = after_offset;
	scan->up_to = Min(up_to, NO_OFFSET - 1);
	scan->lists = palloc(query->item_count * sizeof(TagList *));
	for (int i = 0; i < query->item_count; i++)
	{
		const QueryItem *item = &query->items[i];

		scan->whole_log |= item->tag_count == 0;
		scan->lists[i] = palloc0(item->tag_count * sizeof(TagList));
		for (int t = 0; t < item->tag_count; t++)
		{
			scan->lists[i][t].tag = item->tags[t];
			scan->lists[i][t].capacity = MIN_READ_AHEAD;
			scan->lists[i][t].offsets = palloc(MIN_READ_AHEAD * sizeof(int64));
		}
	}
	if (scan->whole_log && after_offset < scan->up_to)
		event_reader_scan_log(reader, after_offset + 1, scan->up_to);
	return scan;
}

/* Advances to the next candidate. NULL at the end, or if the candidate has no event. */
static const Event *
next_candidate(QueryScan *scan)
{
	const Event *event;
	int64 offset = NO_OFFSET;

	if (scan->whole_log)
	{
		event = event_reader_next(scan->reader);
		scan->position = event != NULL ? event->tenant_offset : NO_OFFSET;
		return event;
	}
	for (int i = 0; i < scan->query->item_count; i++)
	{
		int64 found = item_seek(scan, i, scan->position + 1);

		offset = Min(offset, found);
	}
	scan->position = offset;
	return offset <= scan->up_to ? event_reader_at(scan->reader, offset) : NULL;
}

const Event *
query_scan_next(QueryScan *scan)
{
	while (scan->position < scan->up_to)
	{
		const Event *event = next_candidate(scan);

		if (event != NULL && event_matches(scan, event))
			return event;
	}
	return NULL;
}
