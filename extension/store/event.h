/*
 * event.h
 *		One event in memory, and its form as a row.
 */
#ifndef EVENTLOOM_EVENT_H
#define EVENTLOOM_EVENT_H

#include "access/htup.h"
#include "datatype/timestamp.h"
#include "utils/uuid.h"

#include "store/columns.h"

/* Types that end a stream. */
#define EVENT_TYPE_CLOSED "$closed"
#define EVENT_TYPE_ERASED "$erased"

/* The mark of a redaction, and the stream that has them. */
#define EVENT_TYPE_REDACTED "$redacted"
#define REDACTIONS_STREAM "$redactions"

/* Never stored: how load_stream returns a snapshot, and the place of removed events. */
#define EVENT_TYPE_TRUNCATED "$truncated"
#define EVENT_TYPE_SNAPSHOT "$snapshot"

typedef struct Event
{
	/* Names are detoasted; the three Datums may not be. */
	text *tenant;
	text *stream;
	int64 stream_version;
	int64 tenant_offset;
	pg_uuid_t event_id;
	text *type;
	Datum data;		 /* jsonb, or 0 when erased */
	Datum metadata;	 /* jsonb */
	Datum tags;		 /* text[] */
	text *append_id; /* or NULL */
	TimestampTz recorded_at;
	int32 append_position;

	/* For an event that is to be appended: the caller has given its id. */
	bool has_own_id;

	/* For an event that was read: the transaction that stored it. */
	TransactionId writer;
} Event;

/* As a row of eventloom.events. What users get is in envelope.h. */
extern void event_to_row(const Event *event, Datum *values, bool *nulls);

/* The inverse. The event points into the values, or into detoasted copies of names. */
extern void event_from_row(Event *event, const Datum *values, const bool *nulls);

/*
 * The same, with the writer, straight from a tuple of a table that has no dropped column.
 * False if the tuple has a toasted name or an unexpected NULL.
 */
extern bool event_from_plain_tuple(Event *event, HeapTupleHeader tuple);

/* A copy that depends on neither the row nor its TOAST data. */
extern void event_copy(Event *copy, const Event *event);

/* Takes a stored text[] of tags or types apart. Returns how many and, if any, sets *labels. */
extern int event_labels(Datum array, text ***labels);

extern bool event_has_tags(const Event *event, text *const *tags, int count);

/* The empty jsonb object, which is the default of data and metadata. */
extern Datum event_empty_object(void);

extern bool event_ends_stream(const Event *event);

/* Whether it has one of the types that only the store appends. */
extern bool event_is_mark(const Event *event);

#endif
