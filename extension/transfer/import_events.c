/*
 * import_events.c
 *		Moving in: appends another store's history to a tenant's log.
 *
 * An import is one long append: one transaction under the tenant's lock, with
 * events numbered and stored batch by batch. Memory does not grow with the
 * source: the versions of recent streams are cached, and the rest looked up.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "log/append.h"
#include "log/event_id.h"
#include "log/on_commit.h"
#include "log/validation.h"
#include "transfer/import_events.h"
#include "transfer/import_source.h"
#include "transfer/positions.h"

#define BATCH_EVENTS 1000
#define NOTICE_EVERY 100000
#define VERSION_CACHE_BYTES ((Size) 1024 * 1024)

typedef struct StreamVersion
{
	text *stream;
	int64 version;
} StreamVersion;

typedef struct Import
{
	text *tenant;
	int64 last_offset;
	HTAB *versions;
	MemoryContext version_memory;
	Event events[BATCH_EVENTS];
	int64 positions[BATCH_EVENTS];
} Import;

static uint32
hash_stream(const void *key, Size size)
{
	return name_hash(*(text *const *) key);
}

static int
compare_streams(const void *a, const void *b, Size size)
{
	return name_compare(*(text *const *) a, *(text *const *) b);
}

static void
forget_versions(Import *import)
{
	HASHCTL table = {.keysize = sizeof(text *),
					 .entrysize = sizeof(StreamVersion),
					 .hash = hash_stream,
					 .match = compare_streams,
					 .hcxt = import->version_memory};

	MemoryContextReset(import->version_memory);
	import->versions = hash_create("eventloom stream versions", BATCH_EVENTS, &table,
								   HASH_ELEM | HASH_FUNCTION | HASH_COMPARE | HASH_CONTEXT);
}

static int64
next_version(Import *import, EventReader *reader, text *stream, int64 position)
{
	bool cached;
	StreamVersion *entry = hash_search(import->versions, &stream, HASH_ENTER, &cached);

	if (!cached)
	{
		const Event *last = event_reader_last_of_stream(reader, stream);
		MemoryContext caller;

		if (last != NULL && event_ends_stream(last))
			input_refuse(ERRCODE_STREAM_CLOSED, KEY_PLACE("stream", SOURCE_ROW_PLACE(position)),
						 "is closed");
		entry->version = last != NULL ? last->stream_version : 0;
		caller = MemoryContextSwitchTo(import->version_memory);
		entry->stream = name_copy(stream);
		MemoryContextSwitchTo(caller);
	}
	return ++entry->version;
}

static void
store_batch(Import *import, int count)
{
	EventReader *reader = event_reader_open(import->tenant, SnapshotSelf);
	EventWriter *writer = event_writer_open();
	int64 head = append_head_offset(reader, count);

	/*
	 * The cache is emptied only between batches, when the index has every event
	 * that was numbered. It is stale if a trigger or inline projection appended.
	 */
	if (import->versions == NULL || head != import->last_offset ||
		MemoryContextMemAllocated(import->version_memory, true) > VERSION_CACHE_BYTES)
		forget_versions(import);
	import->last_offset = head + count;

	for (int i = 0; i < count; i++)
	{
		Event *event = &import->events[i];
		int64 version = next_version(import, reader, event->stream, import->positions[i]);

		if (event->stream_version != 0 && event->stream_version != version)
			input_refuse(ERRCODE_INVALID_PARAMETER_VALUE,
						 KEY_PLACE("source_version", SOURCE_ROW_PLACE(import->positions[i])),
						 psprintf("is " INT64_FORMAT
								  ", but the event would get version " INT64_FORMAT,
								  event->stream_version, version));
		event->tenant = import->tenant;
		event->stream_version = version;
		event->tenant_offset = head + i + 1;
		event->append_id = NULL;
		event->append_position = 1;
	}
	event_reader_close(reader);
	positions_record(import->tenant, import->positions, count, head + 1);
	append_store(writer, import->events, count);
	event_writer_close(writer);
}

/* Ends those of the streams that exist and are open. Their marks have no old position. */
static void
close_streams(Import *import, text **streams, int count)
{
	EventReader *reader = event_reader_open(import->tenant, SnapshotSelf);
	EventContent content = {cstring_to_text(EVENT_TYPE_CLOSED), .may_be_mark = true};
	int64 head = append_head_offset(reader, count);
	TimestampTz now = GetCurrentTimestamp();
	EventWriter *writer = event_writer_open();
	int marks = 0;

	for (int i = 0; i < count; i++)
	{
		const Event *last = event_reader_last_of_stream(reader, streams[i]);
		Event *event = &import->events[marks];

		if (last == NULL || event_ends_stream(last))
			continue;
		*event = (Event){import->tenant, streams[i],		 last->stream_version + 1,
						 head + ++marks, .recorded_at = now, .append_position = 1};
		event_id_generate(&event->event_id, now);
		validation_set_content(event, &content, NUMBERED_PLACE("event", marks, NULL));
	}
	event_reader_close(reader);
	if (marks > 0)
		append_store(writer, import->events, marks);
	event_writer_close(writer);
}

typedef struct Comparison
{
	PositionWalk imported;
	int64 last; /* the highest of them */
} Comparison;

static void
require_imported(void *state, int64 position)
{
	Comparison *comparison = state;

	if (!positions_walk_to(&comparison->imported, position))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("the source has gained rows at or below position " INT64_FORMAT
						", which an earlier import passed",
						comparison->last),
				 errdetail("The first row that would be skipped has position " INT64_FORMAT ".",
						   position),
				 errhint("They are the rows whose position is not in eventloom.imported_positions. "
						 "Append them, and leave them out of the source.")));
}

/*
 * Positions that come from a sequence do not commit in order. A row that turns
 * up below what was imported already would be skipped for ever: refuse that.
 */
static void
start_after_earlier_imports(ImportSource *source, const text *tenant)
{
	ImportedPosition last;

	if (!positions_find(tenant, SnapshotSelf, PG_INT64_MAX, &last))
	{
		import_source_start(source, NULL);
		return;
	}
	import_source_visit_up_to(source, last.position, require_imported,
							  &(Comparison){{tenant, CurrentMemoryContext}, last.position});
	import_source_start(source, &last.position);
}

int64
import_events(text *tenant, Oid relation_id)
{
	MemoryContext batch_memory;
	MemoryContext caller;
	TenantState state;
	ImportSource *source;
	Import *import;
	text **closed;
	int64 total = 0;
	int count;

	SPI_connect();
	source = import_source_open(relation_id);
	on_commit_store_early(tenant);
	state = append_lock_tenant(tenant);
	states_require(tenant, state, ACTION_IMPORT_EVENTS);
	start_after_earlier_imports(source, tenant);

	import = palloc0(sizeof(Import));
	import->tenant = tenant;
	closed = palloc(BATCH_EVENTS * sizeof(text *));
	import->version_memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom versions", ALLOCSET_DEFAULT_SIZES);
	batch_memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom batch", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(batch_memory);
	while ((count = import_source_next(source, import->events, import->positions, BATCH_EVENTS)) >
		   0)
	{
		store_batch(import, count);
		MemoryContextReset(batch_memory);
		total += count;
		if (total % NOTICE_EVERY == 0)
			ereport(NOTICE,
					(errmsg("imported " INT64_FORMAT " events, up to position " INT64_FORMAT, total,
							import->positions[count - 1])));
	}
	while ((count = import_source_next_closed(source, closed, BATCH_EVENTS)) > 0)
	{
		close_streams(import, closed, count);
		MemoryContextReset(batch_memory);
	}
	MemoryContextSwitchTo(caller);
	SPI_finish();
	return total;
}
