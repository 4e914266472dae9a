/*
 * queued.c
 *		A command that waits for the commit, and its form as bytes.
 *
 * The bytes are a series of pieces, each with its size in front. The size of a
 * missing value is 0. Pieces are aligned, so that values can be used in place.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/compat.h"
#include "log/queued.h"

typedef struct Fixed
{
	ExpectedVersion expected;
	QueuedFilter filter;
	Oid role;
	int event_count;
} Fixed;

static void
put(StringInfo bytes, const void *piece, Size size)
{
	uint32 prefix = (uint32) size;

	appendBinaryStringInfo(bytes, (const char *) &prefix, sizeof(prefix));
	if (size > 0)
		appendBinaryStringInfo(bytes, piece, (int) size);
	appendStringInfoSpaces(bytes, (int) (INTALIGN(size) - size));
}

static void
put_value(StringInfo bytes, const void *value)
{
	put(bytes, value, value != NULL ? VARSIZE_ANY(value) : 0);
}

static void
put_string(StringInfo bytes, const char *string)
{
	put(bytes, string, string != NULL ? strlen(string) + 1 : 0);
}

static void *
take(char **next)
{
	uint32 size = *(uint32 *) *next;
	char *piece = *next + sizeof(size);

	*next = piece + INTALIGN(size);
	return size > 0 ? piece : NULL;
}

void
queued_encode(const Queued *queued, StringInfo bytes)
{
	const AppendCommand *command = &queued->command;
	Fixed fixed = {command->entries->expected, queued->filter, queued->author.role,
				   command->event_count};

	put(bytes, &fixed, sizeof(fixed));
	put_value(bytes, command->entries->stream);
	put_value(bytes, command->append_id);
	put_string(bytes, queued->subject);
	for (int i = 0; i < AUTHOR_SETTINGS; i++)
		put_string(bytes, queued->author.settings[i]);

	for (int i = 0; i < command->event_count; i++)
	{
		const Event *event = &command->events[i];

		CHECK_FOR_INTERRUPTS();
		put(bytes, &event->event_id, event->has_own_id ? sizeof(pg_uuid_t) : 0);
		put_value(bytes, event->type);
		put_value(bytes, DatumGetPointer(event->data));
		put_value(bytes, DatumGetPointer(event->metadata));
		put_value(bytes, DatumGetPointer(event->tags));
	}
}

void
queued_decode(Queued *queued, text *tenant, char *bytes)
{
	AppendCommand *command = &queued->command;
	Fixed fixed;

	memcpy(&fixed, take(&bytes), sizeof(fixed));
	*queued = (Queued){.command = {.tenant = tenant, .event_count = fixed.event_count},
					   .author.role = fixed.role,
					   .filter = fixed.filter};
	command_set_only_entry(command, take(&bytes), fixed.expected);
	command->append_id = take(&bytes);
	queued->subject = take(&bytes);
	for (int i = 0; i < AUTHOR_SETTINGS; i++)
		queued->author.settings[i] = take(&bytes);

	command->events = palloc0(fixed.event_count * sizeof(Event));
	for (int i = 0; i < fixed.event_count; i++)
	{
		Event *event = &command->events[i];
		const pg_uuid_t *id = take(&bytes);

		event->has_own_id = id != NULL;
		if (id != NULL)
			event->event_id = *id;
		event->type = take(&bytes);
		event->data = PointerGetDatum(take(&bytes));
		event->metadata = PointerGetDatum(take(&bytes));
		event->tags = PointerGetDatum(take(&bytes));
	}
}
