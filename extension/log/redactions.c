/*
 * redactions.c
 *		What retries and snapshots must know of redactions. erasure/redact.c makes them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "base/pointer.h"
#include "base/tenant_lock.h"
#include "log/redactions.h"

PG_FUNCTION_INFO_V1(eventloom_lock_redaction);
PG_FUNCTION_INFO_V1(eventloom_may_keep_copy);

/* An array of a mark's data; NULL if it lacks one. */
static JsonbContainer *
array_of(Jsonb *mark, const char *key)
{
	JsonbValue *value =
		JB_ROOT_IS_OBJECT(mark)
			? getKeyJsonValueFromContainer(&mark->root, key, (int) strlen(key), NULL)
			: NULL;

	return value != NULL && value->type == jbvBinary && JsonContainerIsArray(value->val.binary.data)
			   ? value->val.binary.data
			   : NULL;
}

static int64
offset_in(JsonbContainer *offsets, uint32 index)
{
	return input_offset(getIthJsonbValueFromContainer(offsets, index), KEY_PLACE("offsets", NULL));
}

static List *
pointers_in(JsonbContainer *paths)
{
	List *pointers = NIL;

	for (uint32 i = 0; i < JsonContainerSize(paths); i++)
	{
		const Place *place = KEY_PLACE("paths", NULL);
		text *path = input_name(getIthJsonbValueFromContainer(paths, i), PG_INT32_MAX, place);

		pointers = lappend(pointers, pointer_parse(text_to_cstring(path), place));
	}
	return pointers;
}

/* The offsets of a mark ascend. */
static void
note_mark(Jsonb *mark, Redacted *found, int64 first_offset, int count)
{
	JsonbContainer *offsets = array_of(mark, "offsets");
	JsonbContainer *paths = array_of(mark, "paths");
	uint32 size = offsets != NULL && paths != NULL ? JsonContainerSize(offsets) : 0;
	List *pointers = NIL;

	if (size == 0 || offset_in(offsets, size - 1) < first_offset ||
		offset_in(offsets, 0) - first_offset >= count)
		return;
	for (uint32 i = 0; i < size; i++)
	{
		int64 index = offset_in(offsets, i) - first_offset;
		MemoryContext scratch;

		if (index < 0 || index >= count)
			continue;
		scratch = MemoryContextSwitchTo(GetMemoryChunkContext(found));
		if (pointers == NIL)
			pointers = pointers_in(paths);
		found[index] = (Redacted){true, list_concat(found[index].pointers, pointers)};
		MemoryContextSwitchTo(scratch);
	}
}

Redacted *
redactions_find(EventReader *reader, int64 first_offset, int count)
{
	Redacted *found = palloc0(count * sizeof(Redacted));
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom mark", ALLOCSET_DEFAULT_SIZES);
	const Event *mark;

	event_reader_scan_stream(reader, cstring_to_text(REDACTIONS_STREAM), 0, PG_INT64_MAX, true);
	while ((mark = event_reader_next(reader)) != NULL && mark->tenant_offset > first_offset)
		if (name_is(mark->type, EVENT_TYPE_REDACTED) && mark->data != (Datum) 0)
		{
			MemoryContext caller = MemoryContextSwitchTo(scratch);

			note_mark(DatumGetJsonbP(mark->data), found, first_offset, count);
			MemoryContextSwitchTo(caller);
			MemoryContextReset(scratch);
		}
	MemoryContextDelete(scratch);
	return found;
}

/* _lock_redaction(tenant): waits for those whom _may_keep_copy has let through */
Datum
eventloom_lock_redaction(PG_FUNCTION_ARGS)
{
	(void) tenant_lock_acquire(REDACTION_LOCK_SPACE, PG_GETARG_TEXT_PP(0), ExclusiveLock, true);
	PG_RETURN_VOID();
}

/* _may_keep_copy(tenant): false if another transaction's redaction overlaps this transaction */
Datum
eventloom_may_keep_copy(PG_FUNCTION_ARGS)
{
	text *tenant = PG_GETARG_TEXT_PP(0);
	EventReader *reader;
	const Event *mark;
	bool overlaps;

	if (!tenant_lock_acquire(REDACTION_LOCK_SPACE, tenant, ShareLock, false))
		PG_RETURN_BOOL(false);
	reader = event_reader_open(tenant, SnapshotSelf);
	mark = event_reader_last_of_stream(reader, cstring_to_text(REDACTIONS_STREAM));
	overlaps = mark != NULL && !TransactionIdIsCurrentTransactionId(mark->writer) &&
			   mark->recorded_at >= GetCurrentTransactionStartTimestamp();
	if (mark != NULL && !overlaps)
	{
		EventReader *own = event_reader_open(tenant, GetActiveSnapshot());

		overlaps = !TransactionIdIsCurrentTransactionId(mark->writer) &&
				   event_reader_at(own, mark->tenant_offset) == NULL;
		event_reader_close(own);
	}
	event_reader_close(reader);
	PG_RETURN_BOOL(!overlaps);
}
