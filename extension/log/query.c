/*
 * query.c
 *		Queries by type and tag, for filtered reads and append conditions.
 */
#include "postgres.h"

#include "base/name.h"
#include "definitions/definitions.h"
#include "log/query.h"

void
query_parse_exact(EventQuery *query, const JsonbValue *value, const Place *place)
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
query_parse(EventQuery *query, const JsonbValue *value, const Place *place)
{
	query_parse_exact(query, value, place);
	for (QueryItem *item = query->items; item < query->items + query->item_count; item++)
		item->type_count = definitions_add_names(&item->types, item->type_count);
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

bool
query_item_matches(const QueryItem *item, const Event *event)
{
	return (item->type_count == 0 || name_in_list(event->type, item->types, item->type_count)) &&
		   (item->tag_count == 0 || event_has_tags(event, item->tags, item->tag_count));
}

bool
query_matches(const EventQuery *query, const Event *event)
{
	for (int i = 0; i < query->item_count; i++)
		if (query_item_matches(&query->items[i], event))
			return true;
	return false;
}
