/*
 * event.c
 *		One event in memory, and its form as a row.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "fmgr.h"
#include "utils/array.h"
#include "utils/timestamp.h"

#include "name.h"
#include "storage/event.h"

enum
{
	COLUMN_TENANT,
	COLUMN_STREAM,
	COLUMN_STREAM_VERSION,
	COLUMN_TENANT_OFFSET,
	COLUMN_EVENT_ID,
	COLUMN_TYPE,
	COLUMN_DATA,
	COLUMN_METADATA,
	COLUMN_TAGS,
	COLUMN_APPEND_ID,
	COLUMN_RECORDED_AT,
	COLUMN_APPEND_POSITION
};

void
event_to_row(const Event *event, Datum *values, bool *nulls)
{
	values[COLUMN_TENANT] = PointerGetDatum(event->tenant);
	values[COLUMN_STREAM] = PointerGetDatum(event->stream);
	values[COLUMN_STREAM_VERSION] = Int64GetDatum(event->stream_version);
	values[COLUMN_TENANT_OFFSET] = Int64GetDatum(event->tenant_offset);
	values[COLUMN_EVENT_ID] = PointerGetDatum(&event->event_id);
	values[COLUMN_TYPE] = PointerGetDatum(event->type);
	values[COLUMN_DATA] = event->data;
	values[COLUMN_METADATA] = event->metadata;
	values[COLUMN_TAGS] = event->tags;
	values[COLUMN_APPEND_ID] = PointerGetDatum(event->append_id);
	values[COLUMN_RECORDED_AT] = TimestampTzGetDatum(event->recorded_at);
	values[COLUMN_APPEND_POSITION] = Int32GetDatum(event->append_position);

	memset(nulls, false, EVENT_COLUMNS * sizeof(bool));
	nulls[COLUMN_DATA] = event->data == (Datum) 0;
	nulls[COLUMN_APPEND_ID] = event->append_id == NULL;
}

void
event_from_row(Event *event, const Datum *values, const bool *nulls)
{
	for (int i = 0; i < EVENT_COLUMNS; i++)
		if (unlikely(nulls[i]) && i != COLUMN_DATA && i != COLUMN_APPEND_ID)
			ereport(ERROR, (errcode(ERRCODE_NOT_NULL_VIOLATION),
							errmsg("column %d of an event is NULL", i + 1)));

	event->tenant = DatumGetTextPP(values[COLUMN_TENANT]);
	event->stream = DatumGetTextPP(values[COLUMN_STREAM]);
	event->stream_version = DatumGetInt64(values[COLUMN_STREAM_VERSION]);
	event->tenant_offset = DatumGetInt64(values[COLUMN_TENANT_OFFSET]);
	event->event_id = *DatumGetUUIDP(values[COLUMN_EVENT_ID]);
	event->type = DatumGetTextPP(values[COLUMN_TYPE]);
	event->data = nulls[COLUMN_DATA] ? (Datum) 0 : values[COLUMN_DATA];
	event->metadata = values[COLUMN_METADATA];
	event->tags = values[COLUMN_TAGS];
	event->append_id = nulls[COLUMN_APPEND_ID] ? NULL : DatumGetTextPP(values[COLUMN_APPEND_ID]);
	event->recorded_at = DatumGetTimestampTz(values[COLUMN_RECORDED_AT]);
	event->append_position = DatumGetInt32(values[COLUMN_APPEND_POSITION]);
	event->writer = InvalidTransactionId;
}

static Datum
copy_value(Datum value)
{
	return value == (Datum) 0 ? value : PointerGetDatum(PG_DETOAST_DATUM_COPY(value));
}

void
event_copy(Event *copy, const Event *event)
{
	*copy = *event;
	copy->tenant = name_copy(event->tenant);
	copy->stream = name_copy(event->stream);
	copy->type = name_copy(event->type);
	copy->data = copy_value(event->data);
	copy->metadata = copy_value(event->metadata);
	copy->tags = copy_value(event->tags);
	copy->append_id = event->append_id != NULL ? name_copy(event->append_id) : NULL;
}

int
event_labels(Datum array, text ***labels)
{
	ArrayType *stored = DatumGetArrayTypeP(array);
	Datum *elements;
	int count;

	if (ARR_NDIM(stored) == 0)
		return 0;
	deconstruct_array(stored, TEXTOID, -1, false, TYPALIGN_INT, &elements, NULL, &count);
	*labels = palloc(count * sizeof(text *));
	for (int i = 0; i < count; i++)
		(*labels)[i] = DatumGetTextPP(elements[i]);
	return count;
}

bool
event_ends_stream(const Event *event)
{
	return name_is(event->type, EVENT_TYPE_CLOSED) || name_is(event->type, EVENT_TYPE_ERASED);
}
