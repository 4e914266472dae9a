/*
 * retry.c
 *		Retries: an append id names one command in one tenant.
 *
 * Two commands are the same when their events agree in stream, type, data and
 * tags. Expectations, conditions and metadata may differ, because a retry may
 * have reloaded its state or carry a new trace id. No digest is stored: the
 * events themselves are compared, so an erased one leaves nothing to guess from.
 */
#include "postgres.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "commit/barrier.h"
#include "log/retry.h"

/* Tags are a set: a retry may list them in another order. */
static bool
same_tags(const Event *stored, const Event *retried)
{
	text **stored_tags;
	text **retried_tags;
	int count = event_labels(stored->tags, &stored_tags);

	if (event_labels(retried->tags, &retried_tags) != count)
		return false;
	for (int i = 0; i < count; i++)
		if (!name_in_list(retried_tags[i], stored_tags, count))
			return false;
	return true;
}

/* The first part in which they differ, or NULL. */
static const char *
difference(const Event *stored, const Event *retried, const text *stream)
{
	if (!name_equals(stored->stream, stream))
		return "stream";
	if (!name_equals(stored->type, retried->type))
		return "type";
	if (stored->data == (Datum) 0)
		return NULL;
	if (compareJsonbContainers(&DatumGetJsonbP(stored->data)->root,
							   &DatumGetJsonbP(retried->data)->root) != 0)
		return "data";
	return same_tags(stored, retried) ? NULL : "tags";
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

static const Event *
next_of_append(EventReader *reader, int position)
{
	const Event *event = event_reader_next(reader);

	return event != NULL && event->append_position == position ? event : NULL;
}

bool
retry_find(EventReader *reader, AppendCommand *command)
{
	const Event *first = event_reader_first_of_append(reader, command->append_id);
	Barrier barrier = {0};
	int done = 0;

	if (first == NULL)
		return false;

	/* Both answers are final, so neither may rest on a commit that a crash could undo. */
	barrier_wait(first->writer);

	/* The events of one append have consecutive offsets. */
	event_reader_scan_log(reader, first->tenant_offset,
						  first->tenant_offset + command->event_count);
	for (int e = 0; e < command->entry_count; e++)
		for (int i = 0; i < command->entries[e].event_count; i++, done++)
		{
			const Event *found = next_of_append(reader, done + 1);
			const char *part;
			Event stored;

			if (found == NULL)
				refuse_reuse(command, "That command has fewer events.");
			event_copy(&stored, found);
			part = difference(&stored, &command->events[done], command->entries[e].stream);
			if (part != NULL)
				refuse_reuse(command, psprintf("Event %d differs in its %s.", done + 1, part));
			command->events[done] = stored;
			barrier_include(&barrier, stored.tenant_offset, stored.writer);
		}
	if (next_of_append(reader, done + 1) != NULL)
		refuse_reuse(command, "That command has more events.");

	barrier_wait(barrier.writer);
	return true;
}
