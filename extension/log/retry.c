/*
 * retry.c
 *		Retries: an append id names one command in one tenant.
 *
 * Two commands are the same when their events agree in stream, type, data and
 * tags. Expectations, conditions, event ids and metadata may differ, because a retry may
 * have reloaded its state or carry a new trace id. No digest is stored: the
 * events themselves are compared, so an erased one leaves nothing to guess from.
 * A redacted one is compared with what the retry would be after that redaction.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/name.h"
#include "base/pointer.h"
#include "base/sqlstate.h"
#include "commit/barrier.h"
#include "log/redactions.h"
#include "log/retry.h"

#define FEWER_EVENTS "That command has fewer events."
#define MORE_EVENTS "That command has more events."

/* Tags are a set: a retry may list them in another order. */
static bool
same_tags(const Event *stored, const Event *retried, bool may_have_lost)
{
	text **stored_tags = NULL;
	text **retried_tags = NULL;
	int count = event_labels(stored->tags, &stored_tags);
	int retried_count = event_labels(retried->tags, &retried_tags);

	for (int i = 0; i < count; i++)
		if (!name_in_list(stored_tags[i], retried_tags, retried_count))
			return false;
	return may_have_lost || retried_count == count;
}

/* The first part in which they differ, or NULL. */
static const char *
difference(const Event *stored, const Event *retried, const text *stream, Redacted redacted)
{
	if (!name_equals(stored->stream, stream))
		return "stream";
	if (!name_equals(stored->type, retried->type))
		return "type";
	if (stored->data == (Datum) 0)
		return NULL;
	if (compareJsonbContainers(
			&DatumGetJsonbP(stored->data)->root,
			&pointer_blank(DatumGetJsonbP(retried->data), redacted.pointers, false)->root) != 0)
		return "data";
	return same_tags(stored, retried, redacted.is_redacted) ? NULL : "tags";
}

static void
refuse_reuse(const AppendCommand *command, const char *detail)
{
	ereport(ERROR, (errcode(ERRCODE_APPEND_ID_REUSED),
					errmsg("append id \"%.*s\" belongs to a different command",
						   NAME_FORMAT(command->append_id)),
					errdetail("%s", detail),
					errhint("Give each command its own id, and repeat a command unchanged.")));
}

static void
require_same_event(const AppendCommand *command, int index, const text *stream,
				   const Event *earlier, Redacted redacted)
{
	const char *part = difference(earlier, &command->events[index], stream, redacted);

	if (part != NULL)
		refuse_reuse(command, psprintf("Event %d differs in its %s.", index + 1, part));
}

void
retry_require_same(const AppendCommand *earlier, const AppendCommand *command)
{
	for (int i = 0; i < Min(earlier->event_count, command->event_count); i++)
	{
		Event event = earlier->events[i];

		CHECK_FOR_INTERRUPTS();
		event.stream = earlier->entries->stream;
		require_same_event(command, i, command->entries->stream, &event, (Redacted){0});
	}
	if (earlier->event_count != command->event_count)
		refuse_reuse(command,
					 earlier->event_count < command->event_count ? FEWER_EVENTS : MORE_EVENTS);
}

static const Event *
next_of_append(EventReader *reader, int64 first_offset, int position)
{
	const Event *event = event_reader_next(reader);

	return event != NULL && event->append_position == position &&
				   event->tenant_offset == first_offset + position - 1
			   ? event
			   : NULL;
}

static bool
is_removed(EventReader *reader, int64 offset)
{
	return offset <= event_reader_removed_through(reader) &&
		   event_reader_at(reader, offset) == NULL;
}

bool
retry_find(EventReader *reader, AppendCommand *command)
{
	const Event *first = event_reader_first_of_append(reader, command->append_id);
	Barrier barrier = {0};
	Redacted *redacted = NULL;
	int64 first_offset;
	int done = 0;

	if (first == NULL)
		return false;

	/* Both answers are final, so neither may rest on a commit that a crash could undo. */
	barrier_wait(first->writer);

	/* The events of one append have consecutive offsets. */
	first_offset = first->tenant_offset;
	event_reader_scan_log(reader, first_offset, first_offset + command->event_count);
	for (int e = 0; e < command->entry_count; e++)
		for (int i = 0; i < command->entries[e].event_count; i++, done++)
		{
			const Event *found = next_of_append(reader, first_offset, done + 1);
			Event stored;

			if (found == NULL && is_removed(reader, first_offset + done))
			{
				command->events[done].tenant_offset = 0;
				event_reader_scan_log(reader, first_offset + done + 1,
									  first_offset + command->event_count);
				continue;
			}
			if (found == NULL)
				refuse_reuse(command, FEWER_EVENTS);
			event_copy(&stored, found);
			if (redacted == NULL && difference(&stored, &command->events[done],
											   command->entries[e].stream, (Redacted){0}) != NULL)
			{
				redacted = redactions_find(reader, first_offset, command->event_count);
				event_reader_scan_log(reader, stored.tenant_offset + 1,
									  first_offset + command->event_count);
			}
			if (redacted != NULL)
				require_same_event(command, done, command->entries[e].stream, &stored,
								   redacted[done]);
			command->events[done] = stored;
			barrier_include(&barrier, stored.tenant_offset, stored.writer);
		}
	if (next_of_append(reader, first_offset, done + 1) != NULL)
		refuse_reuse(command, MORE_EVENTS);

	barrier_wait(barrier.writer);
	return true;
}
