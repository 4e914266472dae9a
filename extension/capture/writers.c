/*
 * writers.c
 *		Who made each change of a captured table.
 *
 * The trigger fires at the commit, when a SECURITY DEFINER function has long
 * returned and the metadata may be another. But its condition is tested at the
 * change, and notes the writer under the id of the command, which the row has too.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "capture/writers.h"
#include "tenancy/scope.h"

typedef struct Note
{
	CommandId command;
	TransactionId noted_by; /* a command that was rolled back leaves its id to the next */
	Writer *writer;
} Note;

/* These last for one transaction. */
static HTAB *notes;
static Writer *latest;

static void
on_transaction_end(void *unused)
{
	notes = NULL;
	latest = NULL;
}

static void
create_notes(void)
{
	MemoryContextCallback *callback = palloc0(sizeof(MemoryContextCallback));
	HASHCTL table = {
		.keysize = sizeof(CommandId), .entrysize = sizeof(Note), .hcxt = CurrentMemoryContext};

	callback->func = on_transaction_end;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
	notes = hash_create("eventloom writers", 16, &table, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

static text *
tenant_of(Oid role)
{
	Author author = author_current();
	RunAs previous;
	text *tenant;

	author.role = role;
	previous = author_begin(&author);
	tenant = scope_tenant_if_any();
	run_as_end(previous);
	return tenant;
}

/* A grant can change, so the scope is resolved now. A table owner's only grant is no scope. */
static void
find_tenants(Writer *writer)
{
	writer->caller_tenant = tenant_of(writer->caller);
	if (!writer->cascades || scope_setting()[0] != '\0')
		writer->tenant = tenant_of(writer->author.role);
}

/* Restricted code, such as a handler, has no rights but its own. */
Oid
writers_session_role(void)
{
	return InSecurityRestrictedOperation() ? GetUserId() : GetOuterUserId();
}

static Writer *
current_writer(void)
{
	Writer writer = {author_current(), writers_session_role(), .cascades = InNoForceRLSOperation()};

	if (latest == NULL || !author_equals(&latest->author, &writer.author) ||
		latest->caller != writer.caller || latest->cascades != writer.cascades)
	{
		writer.author = author_copy(&writer.author);
		latest = memcpy(palloc(sizeof(Writer)), &writer, sizeof(Writer));
	}
	return latest;
}

void
writers_note(bool has_tenant_column)
{
	TransactionId transaction = GetCurrentTransactionId();
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	Writer *writer;
	Note *note;
	bool found;

	if (notes == NULL)
		create_notes();
	writer = current_writer();
	if (!has_tenant_column && writer->tenant == NULL && writer->caller_tenant == NULL)
		find_tenants(writer);
	MemoryContextSwitchTo(caller);

	/* The current command id may be a later one, if the statement has called a function. */
	note = hash_search(notes, &GetActiveSnapshot()->curcid, HASH_ENTER, &found);
	if (found && note->noted_by == transaction &&
		strcmp(note->writer->author.settings[AUTHOR_METADATA],
			   writer->author.settings[AUTHOR_METADATA]) != 0)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("the metadata has changed between two captured rows of one statement"),
				 errhint("Call eventloom.set_metadata() before the statement, and use a statement "
						 "for each value.")));
	note->noted_by = transaction;
	note->writer = writer;
}

const Writer *
writers_find(HeapTuple old_row, HeapTuple new_row)
{
	CommandId command = new_row != NULL ? HeapTupleHeaderGetCmin(new_row->t_data)
										: HeapTupleHeaderGetCmax(old_row->t_data);
	const Note *note = notes != NULL ? hash_search(notes, &command, HASH_FIND, NULL) : NULL;

	return note != NULL ? note->writer : NULL;
}
