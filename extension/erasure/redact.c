/*
 * redact.c
 *		Sets values to null in the events that match a query, and takes tags off them.
 *
 * The events are read with one snapshot, which the changes do not disturb, and
 * written back in batches. Each batch gives the data of one mark.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/call.h"
#include "base/name.h"
#include "base/pointer.h"
#include "base/subtransaction.h"
#include "definitions/upcast.h"
#include "log/command.h"
#include "store/privileged.h"

PG_FUNCTION_INFO_V1(eventloom_check_redaction);
PG_FUNCTION_INFO_V1(eventloom_redact_log);
PG_FUNCTION_INFO_V1(eventloom_redact_scheduled);

#define BATCH_EVENTS 1000
#define BATCH_BYTES ((Size) 8 * 1024 * 1024)

typedef struct Redaction
{
	EventQuery query;
	List *pointers;
	text *stream; /* or NULL */
	text **tags;
	int tag_count;
} Redaction;

/* The streams of the events that match, and the changed events, as _rewrite_events takes them. */
typedef struct Batch
{
	MemoryContext memory;
	Size bytes;
	ArrayBuildState *streams;
	ArrayBuildState *offsets;
	ArrayBuildState *data;
	ArrayBuildState *metadata;
} Batch;

/* All entry points begin with (query, paths, stream, remove_tags). */
static Redaction
parse(FunctionCallInfo fcinfo)
{
	Redaction redaction = {0};
	JsonbValue root = input_root(call_document(fcinfo, 0, "query"));
	ArrayType *paths = DatumGetArrayTypeP(call_required(fcinfo, 1, "paths"));
	Datum *elements;
	bool *nulls;
	int count;

	query_parse_exact(&redaction.query, &root, ARGUMENT_PLACE("query"));
	if (ArrayGetNItems(ARR_NDIM(paths), ARR_DIMS(paths)) > MAX_POINTERS)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, ARGUMENT_PLACE("paths"),
					 psprintf("has more than %d elements", MAX_POINTERS));
	deconstruct_array(paths, TEXTOID, -1, false, TYPALIGN_INT, &elements, &nulls, &count);
	for (int i = 0; i < count; i++)
	{
		const Place *place = NUMBERED_PLACE("element", i + 1, ARGUMENT_PLACE("paths"));

		if (nulls[i])
			input_refuse(ERRCODE_NULL_VALUE_NOT_ALLOWED, place, "must not be NULL");
		redaction.pointers =
			lappend(redaction.pointers, pointer_parse(TextDatumGetCString(elements[i]), place));
	}
	if (call_has(fcinfo, 2))
		redaction.stream = call_name(fcinfo, 2, "stream", MAX_STREAM_BYTES);
	if (call_has(fcinfo, 3))
		redaction.tag_count = input_label_array(PG_GETARG_DATUM(3), MAX_TAGS, &redaction.tags,
												ARGUMENT_PLACE("remove_tags"));
	return redaction;
}

/* _check_redaction(query, paths, stream, remove_tags) */
Datum
eventloom_check_redaction(PG_FUNCTION_ARGS)
{
	Redaction redaction = parse(fcinfo);

	if (redaction.pointers == NIL && redaction.tag_count == 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, ARGUMENT_PLACE("paths"),
					 "is empty, and there is no tag to remove");
	for (int i = 0; i < redaction.query.item_count && redaction.stream == NULL; i++)
		if (redaction.query.items[i].type_count + redaction.query.items[i].tag_count == 0)
			ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
							errmsg("argument \"query\" restricts nothing, so every event would be "
								   "redacted"),
							errhint("Give each of its items types or tags, or pass a stream.")));
	PG_RETURN_VOID();
}

/* Changes data and metadata in place. Returns whether the event loses anything, a tag included. */
static bool
redact(const Redaction *redaction, Event *event)
{
	Jsonb *data = DatumGetJsonbP(event->data);
	Jsonb *metadata = DatumGetJsonbP(event->metadata);

	event->data = PointerGetDatum(pointer_blank(data, redaction->pointers, false));
	event->metadata = PointerGetDatum(pointer_blank(metadata, redaction->pointers, true));
	for (int i = 0; i < redaction->tag_count; i++)
		if (event_has_tags(event, &redaction->tags[i], 1))
			return true;
	return event->data != PointerGetDatum(data) || event->metadata != PointerGetDatum(metadata);
}

typedef struct Trial
{
	const Redaction *redaction;
	const Event *event;
	bool shows_value;
} Trial;

static void
try_reading(void *state)
{
	Trial *trial = state;
	Event room;
	Jsonb *data = DatumGetJsonbP(upcast(trial->event, &room)->data);

	trial->shows_value = pointer_blank(data, trial->redaction->pointers, false) != data;
}

/* Pointers are into what is stored, and a caller may have written them for what is read. */
static bool
warn_of_upcaster(const Redaction *redaction, const Event *event)
{
	Trial trial = {redaction, event};
	ErrorData *error;

	if (!upcast_has_function(event->type))
		return false;
	error = subtransaction_try(try_reading, &trial);
	if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	if (error == NULL && !trial.shows_value)
		return false;
	ereport(WARNING,
			(errmsg("an upcaster %s the event at offset " INT64_FORMAT ", stored as \"%.*s\"",
					error != NULL ? "fails on" : "still gives a value at one of the paths for",
					event->tenant_offset, NAME_FORMAT(event->type)),
			 errhint("%s", error != NULL ? "Have its function accept null."
										 : "Redact the paths that the stored data has too.")));
	return true;
}

static void
begin_batch(Batch *batch)
{
	MemoryContextReset(batch->memory);
	*batch = (Batch){batch->memory,
					 0,
					 initArrayResult(TEXTOID, batch->memory, false),
					 initArrayResult(INT8OID, batch->memory, false),
					 initArrayResult(JSONBOID, batch->memory, false),
					 initArrayResult(JSONBOID, batch->memory, false)};
}

static void
add_to_batch(Batch *batch, const Event *event)
{
	batch->offsets = accumArrayResult(batch->offsets, Int64GetDatum(event->tenant_offset), false,
									  INT8OID, batch->memory);
	batch->data = accumArrayResult(batch->data, event->data, false, JSONBOID, batch->memory);
	batch->metadata =
		accumArrayResult(batch->metadata, event->metadata, false, JSONBOID, batch->memory);
	batch->bytes +=
		VARSIZE(DatumGetPointer(event->data)) + VARSIZE(DatumGetPointer(event->metadata));
}

static void
write_batch(Batch *batch, const text *tenant, const Redaction *redaction, Rows *rows)
{
	static Statement rewrite = {"SELECT eventloom._rewrite_events($1, $2, $3, $4, $5, $6)"};
	MemoryContext caller;
	Datum offsets;

	if (batch->streams->nelems == 0)
		return;
	caller = MemoryContextSwitchTo(batch->memory);
	offsets = makeArrayResult(batch->offsets, batch->memory);
	privileged_value(
		&rewrite,
		ARGUMENTS(
			TEXT_ARGUMENT(tenant), {TEXTARRAYOID, makeArrayResult(batch->streams, batch->memory)},
			{INT8ARRAYOID, offsets}, {JSONBARRAYOID, makeArrayResult(batch->data, batch->memory)},
			{JSONBARRAYOID, makeArrayResult(batch->metadata, batch->memory)},
			{TEXTARRAYOID, command_tag_array(redaction->tags, redaction->tag_count)}));
	if (batch->offsets->nelems > 0)
		call_add_row(rows, &offsets, &(bool){false});
	MemoryContextSwitchTo(caller);
	begin_batch(batch);
}

static const Event *
next_match(const Redaction *redaction, EventReader *reader, QueryScan *scan)
{
	const Event *event;

	if (scan != NULL)
		return query_scan_next(scan);
	while ((event = event_reader_next(reader)) != NULL && !query_matches(&redaction->query, event))
		;
	return event;
}

static void
warn_of_unused_pointers(const Redaction *redaction, int64 matches)
{
	ListCell *cell;

	foreach(cell, redaction->pointers)
		if (matches > 0 && !((JsonPointer *) lfirst(cell))->was_found)
			ereport(WARNING, (errmsg("no event that matches has the path \"%s\"",
									 ((JsonPointer *) lfirst(cell))->string)));
}

/*
 * _redact_log(query, paths, stream, remove_tags, tenant, until): the offsets of each batch.
 * `until` is for a repetition, which leaves later events alone. The caller has the tenant's lock.
 */
Datum
eventloom_redact_log(PG_FUNCTION_ARGS)
{
	TimestampTz until = call_has(fcinfo, 5) ? PG_GETARG_INT64(5) : DT_NOEND;
	bool warns = !call_has(fcinfo, 5);
	QueryScan *scan = NULL;
	MemoryContext scratch;
	Redaction redaction;
	EventReader *reader;
	const Event *found;
	Snapshot snapshot;
	int64 matches = 0;
	text *tenant;
	Batch batch = {0};
	Rows rows;

	call_begin_rows(&rows, fcinfo, 1);
	redaction = parse(fcinfo);
	tenant = call_name(fcinfo, 4, "tenant", MAX_TENANT_BYTES);
	scratch = AllocSetContextCreate(rows.work, "eventloom redaction", ALLOCSET_DEFAULT_SIZES);
	batch.memory = AllocSetContextCreate(rows.work, "eventloom batch", ALLOCSET_DEFAULT_SIZES);
	begin_batch(&batch);

	CommandCounterIncrement();
	snapshot = RegisterSnapshot(GetLatestSnapshot());
	reader = event_reader_open(tenant, snapshot);
	if (redaction.stream != NULL)
		event_reader_scan_stream(reader, redaction.stream, 0, PG_INT64_MAX, false);
	else
		scan = query_scan_begin(reader, &redaction.query, 0, PG_INT64_MAX, false);

	while ((found = next_match(&redaction, reader, scan)) != NULL)
	{
		Event event = *found;

		if (event.data == (Datum) 0 || event_is_mark(&event) || event.recorded_at > until)
			continue;
		matches++;
		accumArrayResult(batch.streams, PointerGetDatum(event.stream), false, TEXTOID,
						 batch.memory);
		MemoryContextSwitchTo(scratch);
		if (redact(&redaction, &event))
			add_to_batch(&batch, &event);
		warns = warns && !warn_of_upcaster(&redaction, &event);
		MemoryContextSwitchTo(rows.work);
		MemoryContextReset(scratch);
		if (batch.streams->nelems == BATCH_EVENTS || batch.bytes >= BATCH_BYTES)
			write_batch(&batch, tenant, &redaction, &rows);
	}
	write_batch(&batch, tenant, &redaction, &rows);
	event_reader_close(reader);
	UnregisterSnapshot(snapshot);
	warn_of_unused_pointers(&redaction, call_has(fcinfo, 5) ? 0 : matches);
	return call_end_rows(&rows);
}

/* _redact_scheduled(query, paths, stream, remove_tags, events, metadata): for a timer's events */
Datum
eventloom_redact_scheduled(PG_FUNCTION_ARGS)
{
	AppendCommand command = {0};
	Redaction redaction;
	Jsonb *shared;
	Rows rows;

	call_begin_rows(&rows, fcinfo, 4);
	redaction = parse(fcinfo);
	command_parse_events(&command, NULL, EXPECT_ANY, call_document(fcinfo, 4, "events"),
						 ARGUMENT_PLACE("events"));
	shared = pointer_blank(call_document(fcinfo, 5, "metadata"), redaction.pointers, true);
	for (int i = 0; i < command.event_count; i++)
	{
		Event *event = &command.events[i];

		if (!query_matches(&redaction.query, event))
			continue;
		(void) redact(&redaction, event);
		call_add_row(
			&rows,
			(Datum[]){Int32GetDatum(i + 1), event->data, event->metadata, PointerGetDatum(shared)},
			(bool[4]){false});
	}
	return call_end_rows(&rows);
}
