/*
 * command.c
 *		A command to append, and how it is built from a caller's JSON.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/array.h"
#include "utils/builtins.h"

#include "base/name.h"
#include "log/command.h"
#include "log/validation.h"

Datum
command_tag_array(text **tags, int count)
{
	static ArrayType empty = {.elemtype = TEXTOID};
	Datum elements[MAX_TAGS];

	if (count == 0)
	{
		SET_VARSIZE(&empty, sizeof(empty));
		return PointerGetDatum(&empty);
	}
	for (int i = 0; i < count; i++)
		elements[i] = PointerGetDatum(tags[i]);
	return PointerGetDatum(construct_array(elements, count, TEXTOID, -1, false, TYPALIGN_INT));
}

static Datum
document(JsonbValue *value)
{
	return value->type == JSON_ABSENT ? (Datum) 0 : PointerGetDatum(JsonbValueToJsonb(value));
}

static void
name_place_on_error(void *place)
{
	errcontext("%s", input_describe(place));
}

static pg_uuid_t
parse_event_id(const JsonbValue *value, Place *place)
{
	ErrorContextCallback context = {error_context_stack, name_place_on_error, place};
	char *string = text_to_cstring(input_name(value, MAX_LABEL_BYTES, place));
	Datum id;

	error_context_stack = &context;
	id = DirectFunctionCall1(uuid_in, CStringGetDatum(string));
	error_context_stack = context.previous;
	return *DatumGetUUIDP(id);
}

static void
parse_event(Event *event, const JsonbValue *value, const Place *place)
{
	static const char *const keys[] = {"type", "data", "metadata", "tags", "event_id", NULL};
	JsonbValue values[5];
	EventContent content = {0};

	input_object(value, keys, values, place);
	content.type = input_name(&values[0], MAX_LABEL_BYTES, KEY_PLACE("type", place));
	content.data = document(&values[1]);
	content.metadata = document(&values[2]);
	content.tag_count = input_labels(&values[3], MAX_TAGS, &content.tags, KEY_PLACE("tags", place));
	validation_set_content(event, &content, place);
	event->has_own_id = !input_is_unset(&values[4]);
	if (event->has_own_id)
		event->event_id = parse_event_id(&values[4], KEY_PLACE("event_id", place));
}

static void
allocate_events(AppendCommand *command, int64 count, const Place *place)
{
	if (count > MAX_APPEND_EVENTS)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, place,
					 psprintf("has more than %d events", MAX_APPEND_EVENTS));
	command->events = palloc0(count * sizeof(Event));
}

static void
parse_entry_events(AppendCommand *command, JsonList *list, const Place *place)
{
	JsonbValue element;

	while (input_list_next(list, &element))
		parse_event(&command->events[command->event_count++], &element,
					NUMBERED_PLACE("event", list->next, place));
}

void
command_set_only_entry(AppendCommand *command, text *stream, ExpectedVersion expected)
{
	command->entry_count = 1;
	command->entries = palloc0(sizeof(AppendEntry));
	command->entries->stream = stream;
	command->entries->expected = expected;
	command->entries->event_count = command->event_count;
}

void
command_parse_events(AppendCommand *command, text *stream, ExpectedVersion expected, Jsonb *events,
					 const Place *place)
{
	JsonbValue root = input_root(events);
	JsonList list;

	input_list_begin(&list, &root, place);
	if (list.count == 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, place, "must hold at least one event");
	allocate_events(command, list.count, place);
	parse_entry_events(command, &list, place);
	command_set_only_entry(command, stream, expected);
}

void
command_single_event(AppendCommand *command, text *stream, ExpectedVersion expected, text *type,
					 Jsonb *data)
{
	command->event_count = 1;
	command->events = palloc0(sizeof(Event));
	validation_set_content(command->events,
						   &(EventContent){type, PointerGetDatum(data), .may_be_mark = true},
						   NUMBERED_PLACE("event", 1, NULL));
	command_set_only_entry(command, stream, expected);
}

static ExpectedVersion
parse_expected(const JsonbValue *value, Place *place)
{
	ErrorContextCallback context = {error_context_stack, name_place_on_error, place};
	ExpectedVersion expected;

	if (value->type == jbvNumeric)
		return input_whole_number(value->val.numeric, place);
	if (value->type != jbvString)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, place,
					 "must be \"no_stream\", \"stream_exists\", \"any\" or a version");

	error_context_stack = &context;
	expected = expected_parse(value->val.string.val, value->val.string.len);
	error_context_stack = context.previous;
	return expected;
}

static int
compare_entries(const void *a, const void *b)
{
	const AppendEntry *first = *(AppendEntry *const *) a;
	const AppendEntry *second = *(AppendEntry *const *) b;
	int order = name_compare(first->stream, second->stream);

	return order != 0 ? order : (first > second) - (first < second);
}

static void
link_repeated_streams(AppendCommand *command)
{
	AppendEntry **sorted = palloc(command->entry_count * sizeof(AppendEntry *));

	for (int i = 0; i < command->entry_count; i++)
		sorted[i] = &command->entries[i];
	qsort(sorted, command->entry_count, sizeof(AppendEntry *), compare_entries);
	for (int i = 1; i < command->entry_count; i++)
		if (name_equals(sorted[i - 1]->stream, sorted[i]->stream))
			sorted[i]->previous = sorted[i - 1];
}

void
command_parse_appends(AppendCommand *command, Jsonb *appends, const Place *place)
{
	static const char *const keys[] = {"stream", "expected", "events", NULL};
	JsonbValue root = input_root(appends);
	JsonbValue element;
	JsonList list;
	JsonList *event_lists;
	int64 event_count = 0;

	input_list_begin(&list, &root, place);
	if (list.count == 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, place, "must hold at least one entry");
	if (list.count > MAX_APPEND_EVENTS)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, place,
					 psprintf("has more than %d entries", MAX_APPEND_EVENTS));
	command->entry_count = list.count;
	command->entries = palloc0(list.count * sizeof(AppendEntry));
	event_lists = palloc0(list.count * sizeof(JsonList));

	while (input_list_next(&list, &element))
	{
		const Place *here = NUMBERED_PLACE("entry", list.next, place);
		AppendEntry *entry = &command->entries[list.next - 1];
		JsonList *events = &event_lists[list.next - 1];
		JsonbValue values[3];

		input_object(&element, keys, values, here);
		entry->stream = input_name(&values[0], MAX_STREAM_BYTES, KEY_PLACE("stream", here));
		entry->expected = parse_expected(&values[1], KEY_PLACE("expected", here));
		if (!input_is_unset(&values[2]))
			input_list_begin(events, &values[2], KEY_PLACE("events", here));
		entry->event_count = events->count;
		event_count += events->count;
	}

	allocate_events(command, event_count, place);
	for (int i = 0; i < command->entry_count; i++)
		parse_entry_events(command, &event_lists[i], NUMBERED_PLACE("entry", i + 1, place));
	link_repeated_streams(command);
}
