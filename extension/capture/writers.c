/*
 * writers.c
 *		Who made each change of a captured table.
 *
 * The trigger fires at the commit, when a SECURITY DEFINER function has long
 * returned and the metadata may be another. But its condition is tested at the
 * change, and notes the author under the id of the command, which the row has too.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "capture/writers.h"

typedef struct Note
{
	CommandId command;
	const Author *author;
} Note;

/* These last for one transaction. */
static HTAB *notes;
static const Author *latest;

static void
on_transaction_end(void *unused)
{
	notes = NULL;
	latest = NULL;
}

void
writers_note(void)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	Author author = author_current();
	Note *note;

	if (notes == NULL)
	{
		MemoryContextCallback *callback = palloc0(sizeof(MemoryContextCallback));
		HASHCTL table = {
			.keysize = sizeof(CommandId), .entrysize = sizeof(Note), .hcxt = TopTransactionContext};

		callback->func = on_transaction_end;
		MemoryContextRegisterResetCallback(TopTransactionContext, callback);
		notes = hash_create("eventloom writers", 16, &table, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	if (latest == NULL || !author_equals(latest, &author))
		latest = author_copy(&author);
	MemoryContextSwitchTo(caller);

	/* The current command id may be a later one, if the statement has called a function. */
	note = hash_search(notes, &GetActiveSnapshot()->curcid, HASH_ENTER, NULL);
	note->author = latest;
}

const Author *
writers_find(HeapTuple old_row, HeapTuple new_row)
{
	CommandId command = new_row != NULL ? HeapTupleHeaderGetCmin(new_row->t_data)
										: HeapTupleHeaderGetCmax(old_row->t_data);
	const Note *note = notes != NULL ? hash_search(notes, &command, HASH_FIND, NULL) : NULL;

	return note != NULL ? note->author : NULL;
}
