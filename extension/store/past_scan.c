/*
 * past_scan.c
 *		The searches of event_reader.h, in the archive.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/name.h"
#include "store/past_scan.h"

void
past_scan_begin(PastScan *scan, const text *tenant)
{
	if (scan->stream != NULL && scan->from <= scan->to)
		keys_begin(scan->walk, past_keys(scan->past), tenant,
				   keys_hash(KEY_OF_STREAM, scan->stream), scan->backward ? scan->to : scan->from,
				   scan->backward);
}

static const Event *
next_of_stream(PastScan *scan)
{
	const KeyEntry *entry;

	while ((entry = keys_next(scan->walk)) != NULL && entry->position >= scan->from &&
		   entry->position <= scan->to)
	{
		const Event *event = past_proposed(scan->past, entry->offset);

		if (event->stream_version == entry->position && name_equals(event->stream, scan->stream))
			return event;
	}
	return NULL;
}

const Event *
past_scan_next(PastScan *scan)
{
	const Event *event;
	int64 number;

	CHECK_FOR_INTERRUPTS();
	if (scan->from > scan->to)
		return NULL;
	event = scan->stream != NULL
				? next_of_stream(scan)
				: past_seek(scan->past, scan->backward ? scan->to : scan->from, scan->backward);
	number = event == NULL			? 0
			 : scan->stream != NULL ? event->stream_version
									: event->tenant_offset;
	if (event == NULL || number < scan->from || number > scan->to)
	{
		scan->to = scan->from - 1;
		return NULL;
	}
	if (scan->backward)
		scan->to = number - 1;
	else
		scan->from = number + 1;
	return event;
}

const Event *
past_first_of_append(Past *past, const text *tenant, const text *append_id)
{
	const KeyEntry *entry;
	KeyWalk walk;

	if (past_start(past)->archived_through == 0)
		return NULL;
	keys_begin(&walk, past_keys(past), tenant, keys_hash(KEY_OF_APPEND, append_id), 0, false);
	while ((entry = keys_next(&walk)) != NULL)
	{
		const Event *event = past_proposed(past, entry->offset);

		if (event->append_position == 1 && event->append_id != NULL &&
			name_equals(event->append_id, append_id))
			return event;
	}
	return NULL;
}

int
past_tagged(Past *past, const text *tenant, const text *tag, int64 from_offset, bool backward,
			int64 *offsets, int capacity)
{
	const KeyEntry *entry;
	KeyWalk walk;
	int count = 0;

	keys_begin(&walk, past_keys(past), tenant, keys_hash(KEY_OF_TAG, tag), from_offset, backward);
	while (count < capacity && (entry = keys_next(&walk)) != NULL)
		offsets[count++] = entry->offset;
	return count;
}
