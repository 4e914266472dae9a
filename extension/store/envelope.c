/*
 * envelope.c
 *		The one way out: turns an event into what users see of it.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "store/envelope.h"

void
envelope_values(const Event *event, Datum *values, bool *nulls)
{
	values[ENVELOPE_TENANT] = PointerGetDatum(event->tenant);
	values[ENVELOPE_STREAM] = PointerGetDatum(event->stream);
	values[ENVELOPE_STREAM_VERSION] = Int64GetDatum(event->stream_version);
	values[ENVELOPE_TENANT_OFFSET] = Int64GetDatum(event->tenant_offset);
	values[ENVELOPE_EVENT_ID] = PointerGetDatum(&event->event_id);
	values[ENVELOPE_TYPE] = PointerGetDatum(event->type);
	values[ENVELOPE_DATA] = event->data;
	values[ENVELOPE_METADATA] = event->metadata;
	values[ENVELOPE_TAGS] = event->tags;
	values[ENVELOPE_APPEND_ID] = PointerGetDatum(event->append_id);
	values[ENVELOPE_RECORDED_AT] = TimestampTzGetDatum(event->recorded_at);

	memset(nulls, false, ENVELOPE_COLUMNS * sizeof(bool));
	nulls[ENVELOPE_DATA] = event->data == (Datum) 0;
	nulls[ENVELOPE_APPEND_ID] = event->append_id == NULL;
}

void
envelope_add_row(Rows *rows, const Event *event)
{
	Datum values[ENVELOPE_COLUMNS];
	bool nulls[ENVELOPE_COLUMNS];

	envelope_values(event, values, nulls);
	call_add_row(rows, values, nulls);
}
