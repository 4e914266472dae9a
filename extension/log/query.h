/*
 * query.h
 *		Queries by type and tag, for filtered reads and append conditions.
 */
#ifndef EVENTLOOM_QUERY_H
#define EVENTLOOM_QUERY_H

#include "base/input.h"
#include "store/event_reader.h"

#define MAX_QUERY_ITEMS 1000
#define MAX_QUERY_TYPES 1000

/*
 * An event matches if it has any of the types and all of the tags. No types: any.
 * The types include the other names that upcasters give them.
 */
typedef struct QueryItem
{
	text **types;
	int type_count;
	text **tags;
	int tag_count;
} QueryItem;

/* An event matches if it matches any item. There is at least one. */
typedef struct EventQuery
{
	QueryItem *items;
	int item_count;
} EventQuery;

/* Fails if an event after the offset matches the query. */
typedef struct AppendCondition
{
	EventQuery query;
	int64 after;
} AppendCondition;

extern void query_parse(EventQuery *query, const JsonbValue *value, const Place *place);

/* Without those other names. */
extern void query_parse_exact(EventQuery *query, const JsonbValue *value, const Place *place);
extern void query_parse_condition(AppendCondition *condition, Jsonb *document, const Place *place);

extern bool query_item_matches(const QueryItem *item, const Event *event);
extern bool query_matches(const EventQuery *query, const Event *event);

/* Yields the matching events by offset. It has the reader to itself meanwhile. */
typedef struct QueryScan QueryScan;

extern QueryScan *query_scan_begin(EventReader *reader, const EventQuery *query, int64 after_offset,
								   int64 up_to, bool backward);
extern const Event *query_scan_next(QueryScan *scan);

#endif
