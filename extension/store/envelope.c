/*
 * envelope.c
 *		The one way out: turns an event into what users see of it.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "nodes/execnodes.h"
#include "utils/timestamp.h"
#include "utils/tuplestore.h"

#include "base/compat.h"
#include "store/envelope.h"

/* More than the columns of fixed width, and all padding, can take. */
#define FIXED_COLUMNS_BYTES 128

EnvelopeHook envelope_hook;

void
envelope_stored_values(const Event *event, Datum *values, bool *nulls)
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
envelope_values(const Event *event, Datum *values, bool *nulls)
{
	Event room;

	envelope_stored_values(envelope_hook(event, &room), values, nulls);
}

void
envelope_release(const Event *event, const Datum *values)
{
	if (values[ENVELOPE_DATA] != event->data)
		pfree(DatumGetPointer(values[ENVELOPE_DATA]));
}

/*
 * These two append a value to a row's data, aligned as the server would, and
 * return the new end. That is NULL from the first value that is unsuitable.
 */
static inline char *
put_variable(char *end, const char *limit, const void *value)
{
	if (end == NULL || value == NULL)
		return end;
	if (VARATT_IS_EXTERNAL(value) || (ptrdiff_t) VARSIZE_ANY(value) > limit - end)
		return NULL;
	while (!VARATT_IS_SHORT(value) && (uintptr_t) end % ALIGNOF_INT != 0)
		*end++ = 0;
	memcpy(end, value, VARSIZE_ANY(value));
	return end + VARSIZE_ANY(value);
}

static inline char *
put_fixed(char *end, const void *value, Size size, int alignment)
{
	if (end == NULL)
		return NULL;
	end = (char *) TYPEALIGN(alignment, end);
	memcpy(end, value, size);
	return end + size;
}

/*
 * heap_form_tuple for the usual envelope: a small one, with no value stored
 * out of line. The general code consults the row type twice for each column, which
 * is a tenth of the time of a long read.
 */
static bool
add_plain_row(Rows *rows, const Event *event)
{
	PGAlignedBlock buffer;
	HeapTupleData row = {.t_data = (HeapTupleHeader) buffer.data};
	const char *limit = buffer.data + sizeof(buffer) - FIXED_COLUMNS_BYTES;
	int nulls = (event->data == (Datum) 0) << ENVELOPE_DATA | (event->append_id == NULL)
																  << ENVELOPE_APPEND_ID;
	int header = MAXALIGN(SizeofHeapTupleHeader + (nulls != 0 ? BITMAPLEN(ENVELOPE_COLUMNS) : 0));
	char *end = buffer.data + header;

	end = put_variable(end, limit, event->tenant);
	end = put_variable(end, limit, event->stream);
	end = put_fixed(end, &event->stream_version, sizeof(int64), ALIGNOF_DOUBLE);
	end = put_fixed(end, &event->tenant_offset, sizeof(int64), ALIGNOF_DOUBLE);
	end = put_fixed(end, &event->event_id, UUID_LEN, 1);
	end = put_variable(end, limit, event->type);
	end = put_variable(end, limit, DatumGetPointer(event->data));
	end = put_variable(end, limit, DatumGetPointer(event->metadata));
	end = put_variable(end, limit, DatumGetPointer(event->tags));
	end = put_variable(end, limit, event->append_id);
	end = put_fixed(end, &event->recorded_at, sizeof(int64), ALIGNOF_DOUBLE);
	if (end == NULL)
		return false;

	memset(row.t_data, 0, header);
	HeapTupleHeaderSetNatts(row.t_data, ENVELOPE_COLUMNS);
	row.t_data->t_infomask = HEAP_HASVARWIDTH | (nulls != 0 ? HEAP_HASNULL : 0);
	row.t_data->t_hoff = header;
	for (int i = 0; nulls != 0 && i < BITMAPLEN(ENVELOPE_COLUMNS); i++)
		row.t_data->t_bits[i] = ~nulls >> (i * BITS_PER_BYTE);
	row.t_len = end - buffer.data;
	tuplestore_puttuple(rows->result->setResult, &row);
	return true;
}

void
envelope_add_row(Rows *rows, const Event *stored)
{
	Event room;
	const Event *event = envelope_hook(stored, &room);

	if (!add_plain_row(rows, event))
	{
		Datum values[ENVELOPE_COLUMNS];
		bool nulls[ENVELOPE_COLUMNS];

		envelope_stored_values(event, values, nulls);
		call_add_row(rows, values, nulls);
	}
	if (event->data != stored->data)
		pfree(DatumGetPointer(event->data));
}
