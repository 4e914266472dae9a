/*
 * validation.c
 *		The rules for an event, whichever way it enters.
 */
#include "postgres.h"

#include "base/name.h"
#include "log/command.h"
#include "log/validation.h"

static void
require(bool holds, const char *key, const Place *event, const char *complaint)
{
	if (!holds)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, KEY_PLACE(key, event), complaint);
}

static Jsonb *
checked_metadata(Datum given, const Place *place)
{
	if (given != (Datum) 0)
	{
		Jsonb *metadata = DatumGetJsonbP(given);
		JsonbValue root = input_root(metadata);

		if (input_is_object(&root))
			return metadata;
		require(input_is_unset(&root), "metadata", place, "must be an object");
	}
	return (Jsonb *) DatumGetPointer(event_empty_object());
}

void
validation_set_content(Event *event, const EventContent *content, const Place *place)
{
	Jsonb *metadata;

	event->type = content->type;
	input_check_name(VARSIZE_ANY_EXHDR(event->type), MAX_LABEL_BYTES, KEY_PLACE("type", place));
	if (VARDATA_ANY(event->type)[0] == '$')
	{
		require(content->may_be_mark && event_is_mark(event), "type", place,
				"must not start with \"$\", which is reserved");
		require(content->tag_count == 0, "tags", place, "must be empty at the end of a stream");
	}

	metadata = checked_metadata(content->metadata, place);
	event->metadata = PointerGetDatum(metadata);
	event->tags = command_tag_array(content->tags, content->tag_count);
	event->data = content->data;
	if (content->erased)
		require(content->data == (Datum) 0 && JB_ROOT_COUNT(metadata) == 0 &&
					content->tag_count == 0 && !name_is(event->type, EVENT_TYPE_ERASED),
				"erased", place, "contradicts its type, data, metadata or tags");
	else if (content->data == (Datum) 0)
		event->data = event_empty_object();
}

void
validation_set_time(Event *event, TimestampTz recorded_at, const Place *place)
{
	require(!TIMESTAMP_NOT_FINITE(recorded_at), "recorded_at", place, "must be finite");
	event->recorded_at = recorded_at;
}

void
validation_set_numbers(Event *event, int64 tenant_offset, int64 stream_version,
					   int64 append_position, const Place *place)
{
	require(tenant_offset >= 1, "tenant_offset", place, "must be at least 1");
	require(stream_version >= 1 && stream_version <= tenant_offset, "stream_version", place,
			"must be between 1 and the offset");
	require(append_position >= 1 && append_position <= Min(tenant_offset, PG_INT32_MAX),
			"append_position", place, "must be between 1 and the offset");
	require(!event_ends_stream(event) || (append_position == 1 && event->append_id == NULL), "type",
			place, "ends a stream, which takes an append of its own with no id");
	require(!name_is(event->type, EVENT_TYPE_REDACTED) || name_is(event->stream, REDACTIONS_STREAM),
			"type", place, "belongs in the stream " REDACTIONS_STREAM);
	event->tenant_offset = tenant_offset;
	event->stream_version = stream_version;
	event->append_position = (int32) append_position;
}
