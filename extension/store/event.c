/*
 * event.c
 *		One event in memory, and its form as a row.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/pg_type.h"
#include "fmgr.h"
#include "utils/array.h"
#include "utils/jsonb.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "store/event.h"

void
event_to_row(const Event *event, Datum *values, bool *nulls)
{
	values[EVENTS_TENANT] = PointerGetDatum(event->tenant);
	values[EVENTS_STREAM] = PointerGetDatum(event->stream);
	values[EVENTS_STREAM_VERSION] = Int64GetDatum(event->stream_version);
	values[EVENTS_TENANT_OFFSET] = Int64GetDatum(event->tenant_offset);
	values[EVENTS_EVENT_ID] = PointerGetDatum(&event->event_id);
	values[EVENTS_TYPE] = PointerGetDatum(event->type);
	values[EVENTS_DATA] = event->data;
	values[EVENTS_METADATA] = event->metadata;
	values[EVENTS_TAGS] = event->tags;
	values[EVENTS_APPEND_ID] = PointerGetDatum(event->append_id);
	values[EVENTS_RECORDED_AT] = TimestampTzGetDatum(event->recorded_at);
	values[EVENTS_APPEND_POSITION] = Int32GetDatum(event->append_position);

	memset(nulls, false, EVENTS_COLUMNS * sizeof(bool));
	nulls[EVENTS_DATA] = event->data == (Datum) 0;
	nulls[EVENTS_APPEND_ID] = event->append_id == NULL;
}

void
event_from_row(Event *event, const Datum *values, const bool *nulls)
{
	for (int i = 0; i < EVENTS_COLUMNS; i++)
		if (unlikely(nulls[i]) && i != EVENTS_DATA && i != EVENTS_APPEND_ID)
			ereport(ERROR, (errcode(ERRCODE_NOT_NULL_VIOLATION),
							errmsg("column %d of an event is NULL", i + 1)));

	event->tenant = DatumGetTextPP(values[EVENTS_TENANT]);
	event->stream = DatumGetTextPP(values[EVENTS_STREAM]);
	event->stream_version = DatumGetInt64(values[EVENTS_STREAM_VERSION]);
	event->tenant_offset = DatumGetInt64(values[EVENTS_TENANT_OFFSET]);
	event->event_id = *DatumGetUUIDP(values[EVENTS_EVENT_ID]);
	event->type = DatumGetTextPP(values[EVENTS_TYPE]);
	event->data = nulls[EVENTS_DATA] ? (Datum) 0 : values[EVENTS_DATA];
	event->metadata = values[EVENTS_METADATA];
	event->tags = values[EVENTS_TAGS];
	event->append_id = nulls[EVENTS_APPEND_ID] ? NULL : DatumGetTextPP(values[EVENTS_APPEND_ID]);
	event->recorded_at = DatumGetTimestampTz(values[EVENTS_RECORDED_AT]);
	event->append_position = DatumGetInt32(values[EVENTS_APPEND_POSITION]);
	event->writer = InvalidTransactionId;
}

/* These two return the next value of a tuple's data, and step over it. */
static inline char *
take_variable(char **next)
{
	char *value = VARATT_NOT_PAD_BYTE(*next) ? *next : (char *) INTALIGN(*next);

	*next = value + VARSIZE_ANY(value);
	return value;
}

static inline char *
take_fixed(char **next, Size size, int alignment)
{
	char *value = (char *) TYPEALIGN(alignment, *next);

	*next = value + size;
	return value;
}

static inline bool
is_toasted(const text *name)
{
	return VARATT_IS_EXTERNAL(name) || VARATT_IS_COMPRESSED(name);
}

/* The server's code consults the row type for each column: a sixth of a read's own time. */
bool
event_from_plain_tuple(Event *event, HeapTupleHeader tuple)
{
	const int nullable = 1 << EVENTS_DATA | 1 << EVENTS_APPEND_ID;
	const int all = (1 << EVENTS_COLUMNS) - 1;
	int present = all;
	char *next = (char *) tuple + tuple->t_hoff;

	if (HeapTupleHeaderGetNatts(tuple) != EVENTS_COLUMNS)
		return false;
	if ((tuple->t_infomask & HEAP_HASNULL) != 0)
		present &= tuple->t_bits[0] | tuple->t_bits[1] << BITS_PER_BYTE;
	if ((present | nullable) != all)
		return false;

	event->tenant = (text *) take_variable(&next);
	event->stream = (text *) take_variable(&next);
	event->stream_version = *(int64 *) take_fixed(&next, sizeof(int64), ALIGNOF_DOUBLE);
	event->tenant_offset = *(int64 *) take_fixed(&next, sizeof(int64), ALIGNOF_DOUBLE);
	event->event_id = *(pg_uuid_t *) take_fixed(&next, UUID_LEN, 1);
	event->type = (text *) take_variable(&next);
	event->data = PointerGetDatum(present & 1 << EVENTS_DATA ? take_variable(&next) : NULL);
	event->metadata = PointerGetDatum(take_variable(&next));
	event->tags = PointerGetDatum(take_variable(&next));
	event->append_id = present & 1 << EVENTS_APPEND_ID ? (text *) take_variable(&next) : NULL;
	event->recorded_at = *(int64 *) take_fixed(&next, sizeof(int64), ALIGNOF_DOUBLE);
	event->append_position = *(int32 *) take_fixed(&next, sizeof(int32), ALIGNOF_INT);
	event->writer = HeapTupleHeaderGetRawXmin(tuple);
	return !is_toasted(event->tenant) && !is_toasted(event->stream) && !is_toasted(event->type) &&
		   (event->append_id == NULL || !is_toasted(event->append_id));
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

static bool
array_has_name(ArrayType *array, const text *name)
{
	const char *end = (char *) array + ARR_SIZE(array);

	for (const char *element = ARR_DATA_PTR(array); element < end;
		 element += INTALIGN(VARSIZE_ANY(element)))
		if (name_equals((const text *) element, name))
			return true;
	return false;
}

bool
event_has_tags(const Event *event, text *const *tags, int count)
{
	ArrayType *stored = DatumGetArrayTypeP(event->tags);
	int found = 0;

	while (found < count && array_has_name(stored, tags[found]))
		found++;
	if (PointerGetDatum(stored) != event->tags)
		pfree(stored);
	return found == count;
}

bool
event_ends_stream(const Event *event)
{
	return name_is(event->type, EVENT_TYPE_CLOSED) || name_is(event->type, EVENT_TYPE_ERASED);
}

bool
event_is_mark(const Event *event)
{
	return event_ends_stream(event) || name_is(event->type, EVENT_TYPE_REDACTED);
}

Datum
event_empty_object(void)
{
	static Jsonb empty = {.root.header = JB_FOBJECT};

	SET_VARSIZE(&empty, sizeof(empty));
	return PointerGetDatum(&empty);
}
