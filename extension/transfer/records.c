/*
 * records.c
 *		Stores the events among the records of an export or a move.
 *
 * This is the inverse of the view eventloom._event_records.
 */
#include "postgres.h"

#include <ctype.h>

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "base/name.h"
#include "log/validation.h"
#include "store/event_writer.h"
#include "tenancy/tenants.h"
#include "transfer/records.h"

#define MAX_LITERAL_BYTES 64 /* a uuid or a time */

PG_FUNCTION_INFO_V1(eventloom_store_events);

typedef enum Key
{
	KEY_KIND,
	KEY_OFFSET,
	KEY_STREAM,
	KEY_VERSION,
	KEY_EVENT_ID,
	KEY_TYPE,
	KEY_DATA,
	KEY_ERASED,
	KEY_METADATA,
	KEY_TAGS,
	KEY_APPEND_ID,
	KEY_APPEND_POSITION,
	KEY_RECORDED_AT,
	KEY_COUNT
} Key;

static const char *const keys[KEY_COUNT + 1] = {
	[KEY_KIND] = "kind",
	[KEY_OFFSET] = "tenant_offset",
	[KEY_STREAM] = "stream",
	[KEY_VERSION] = "stream_version",
	[KEY_EVENT_ID] = "event_id",
	[KEY_TYPE] = "type",
	[KEY_DATA] = "data",
	[KEY_ERASED] = "erased",
	[KEY_METADATA] = "metadata",
	[KEY_TAGS] = "tags",
	[KEY_APPEND_ID] = "append_id",
	[KEY_APPEND_POSITION] = "append_position",
	[KEY_RECORDED_AT] = "recorded_at",
};

/* One record, taken apart. */
typedef struct Record
{
	JsonbValue values[KEY_COUNT];
	Place place;
} Record;

bool
records_is_kind(Jsonb *record, const char *kind)
{
	JsonbValue value;

	return JB_ROOT_IS_OBJECT(record) &&
		   getKeyJsonValueFromContainer(&record->root, "kind", 4, &value) != NULL &&
		   value.type == jbvString && (size_t) value.val.string.len == strlen(kind) &&
		   memcmp(value.val.string.val, kind, strlen(kind)) == 0;
}

static void
require(bool holds, const Record *record, Key key, const char *complaint)
{
	if (!holds)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, KEY_PLACE(keys[key], &record->place),
					 complaint);
}

static text *
read_name(const Record *record, Key key, int limit)
{
	return input_name(&record->values[key], limit, KEY_PLACE(keys[key], &record->place));
}

static int64
read_number(const Record *record, Key key)
{
	require(record->values[key].type != JSON_ABSENT, record, key, "is missing");
	return input_offset(&record->values[key], KEY_PLACE(keys[key], &record->place));
}

static TimestampTz
read_time(const Record *record)
{
	char *literal = text_to_cstring(read_name(record, KEY_RECORDED_AT, MAX_LITERAL_BYTES));

	/* The type would also take words such as "now". */
	require(isdigit((unsigned char) literal[0]), record, KEY_RECORDED_AT,
			"must be a finite time in ISO 8601");
	return DatumGetTimestampTz(DirectFunctionCall3(
		timestamptz_in, CStringGetDatum(literal), ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1)));
}

/* An append may leave parts out and repeat tags. A stored event has done neither. */
static void
read_content(Event *event, Record *record)
{
	JsonbValue *data = &record->values[KEY_DATA];
	JsonbValue *erased = &record->values[KEY_ERASED];
	JsonbValue *metadata = &record->values[KEY_METADATA];
	JsonbValue *tags = &record->values[KEY_TAGS];
	EventContent content = {.type = read_name(record, KEY_TYPE, MAX_LABEL_BYTES),
							.may_be_mark = true,
							.erased = erased->type != JSON_ABSENT};

	require(!content.erased || (erased->type == jbvBool && erased->val.boolean), record, KEY_ERASED,
			"must be true or absent");
	require(content.erased || data->type != JSON_ABSENT, record, KEY_DATA, "is missing");
	require(!input_is_unset(metadata), record, KEY_METADATA, "is missing");
	if (data->type != JSON_ABSENT)
		content.data = PointerGetDatum(JsonbValueToJsonb(data));
	content.metadata = PointerGetDatum(JsonbValueToJsonb(metadata));
	content.tag_count =
		input_labels(tags, MAX_TAGS, &content.tags, KEY_PLACE("tags", &record->place));
	require(input_is_unset(tags) ||
				content.tag_count == (int) JsonContainerSize(tags->val.binary.data),
			record, KEY_TAGS, "has a tag twice");
	validation_set_content(event, &content, &record->place);
}

static void
read_event(Event *event, Jsonb *document)
{
	JsonbValue root = input_root(document);
	Record record = {.place = {"a record of the kind", "event"}};
	int64 offset;

	input_object(&root, keys, record.values, &record.place);
	offset = read_number(&record, KEY_OFFSET);
	record.place = (Place){"the event at offset", NULL, offset};

	event->stream = read_name(&record, KEY_STREAM, MAX_STREAM_BYTES);
	if (!input_is_unset(&record.values[KEY_APPEND_ID]))
		event->append_id = read_name(&record, KEY_APPEND_ID, MAX_LABEL_BYTES);
	event->event_id = *DatumGetUUIDP(DirectFunctionCall1(
		uuid_in,
		CStringGetDatum(text_to_cstring(read_name(&record, KEY_EVENT_ID, MAX_LITERAL_BYTES)))));
	read_content(event, &record);
	validation_set_time(event, read_time(&record), &record.place);
	validation_set_numbers(event, offset, read_number(&record, KEY_VERSION),
						   read_number(&record, KEY_APPEND_POSITION), &record.place);
}

void
records_store_events(text *tenant, List *records)
{
	Event *events;
	EventWriter *writer;

	if (records == NIL)
		return;
	events = palloc0(list_length(records) * sizeof(Event));
	for (int i = 0; i < list_length(records); i++)
	{
		CHECK_FOR_INTERRUPTS();
		events[i].tenant = tenant;
		read_event(&events[i], list_nth(records, i));
	}
	PreventCommandIfReadOnly("storing events");
	writer = event_writer_open();
	states_require(tenant, tenants_lock(tenant), ACTION_LOAD);
	event_writer_store(writer, events, list_length(records));
	event_writer_close(writer);
}

/* _store_events(tenant, records) */
Datum
eventloom_store_events(PG_FUNCTION_ARGS)
{
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	ArrayIterator records =
		array_create_iterator(DatumGetArrayTypeP(call_required(fcinfo, 1, "records")), 0, NULL);
	List *events = NIL;
	Datum element;
	bool null;

	while (array_iterate(records, &element, &null))
	{
		Jsonb *record = null ? NULL : DatumGetJsonbP(element);

		if (record != NULL && records_is_kind(record, "event"))
			events = lappend(events, record);
	}
	records_store_events(tenant, events);
	PG_RETURN_VOID();
}
