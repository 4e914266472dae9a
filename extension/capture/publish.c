/*
 * publish.c
 *		With whose rights, and when, the event of a captured change is appended.
 *
 * The role that wrote the row appends it, if that role may. Otherwise its caller
 * does, or else the session's present role. Never the owner of a function that
 * merely makes the trigger fire.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "tcop/pquery.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "capture/publish.h"
#include "log/append.h"
#include "log/metadata.h"
#include "log/on_commit.h"
#include "tenancy/scope.h"

text *
publish_scope(const Capture *capture)
{
	const Writer *writer = capture->writer;
	Author author = writer != NULL ? writer->author : author_current();
	RunAs previous;
	text *tenant;

	/* A SECURITY DEFINER function may have a scope of its own, which ends with it. */
	if (writer == NULL || writer->author.role == writer->caller)
		scope_pin();
	if (writer != NULL)
	{
		tenant = writer->cascades ? writer->caller_tenant : writer->tenant;
		if (tenant == NULL)
			tenant = writer->cascades ? writer->tenant : writer->caller_tenant;
		if (tenant != NULL)
			return tenant;

		/* Neither had a scope that it may use. The session's role can still vouch for a setting. */
		author.role =
			author.settings[AUTHOR_SCOPE][0] != '\0' ? writers_session_role() : writer->caller;
	}
	previous = author_begin(&author);
	tenant = scope_tenant(NULL);
	run_as_end(previous);
	return tenant;
}

static bool
may_append(const Author *author, const text *tenant)
{
	RunAs previous = author_begin(author);
	bool allowed = scope_has_access(ACCESS_WRITE) && scope_allows(tenant);

	run_as_end(previous);
	return allowed;
}

/* If none of them may, it is the caller who is refused. */
static Author
find_author(const Writer *writer, const text *tenant)
{
	Oid roles[] = {writer->cascades ? writer->caller : writer->author.role,
				   writer->cascades ? writer->author.role : writer->caller, writers_session_role()};
	Author author = writer->author;

	if (roles[0] == roles[1] && roles[1] == roles[2])
		return author;
	for (size_t i = 0; i < lengthof(roles); i++)
	{
		author.role = roles[i];
		if (may_append(&author, tenant))
			return author;
	}
	author.role = writer->caller;
	return author;
}

bool
publish_admit(const Capture *capture, const text *tenant, bool row_existed, Author *author)
{
	RunAs previous;
	bool needs_event;

	*author = capture->writer != NULL ? find_author(capture->writer, tenant) : author_current();
	previous = author_begin(author);
	scope_require_allowed(tenant);

	/* Rows that a deleted tenant has left in unprotected tables can be cleaned up at any time. */
	needs_event = !row_existed || tenants_state(tenant) != TENANT_DELETED;
	if (needs_event)
		scope_require_access(ACCESS_WRITE);
	run_as_end(previous);
	return needs_event;
}

/* It takes the tenant's lock, so the answer holds for the append. */
static bool
stream_has_ended(const AppendCommand *command)
{
	EventReader *reader;
	const Event *last;
	bool ended;

	states_require(command->tenant, append_lock_tenant(command->tenant), ACTION_ERASE);
	reader = event_reader_open(command->tenant, SnapshotSelf);
	last = event_reader_last_of_stream(reader, command->entries->stream);
	ended = last != NULL && event_ends_stream(last);
	if (ended && name_is(last->type, EVENT_TYPE_CLOSED) &&
		TransactionIdIsCurrentTransactionId(last->writer))
		ereport(ERROR,
				(errcode(ERRCODE_STREAM_CLOSED),
				 errmsg("stream \"%.*s\" was closed before a change of its row was appended",
						NAME_FORMAT(last->stream)),
				 errhint("Change the row, run SET CONSTRAINTS ALL IMMEDIATE, and then close the "
						 "stream.")));
	event_reader_close(reader);
	return ended;
}

/* After an erasure the row must be able to go too, and its values must not come back. */
static bool
skip_if_ended(const AppendCommand *command, const char *table)
{
	if (!stream_has_ended(command))
		return true;
	ereport(WARNING, (errmsg("a change of the captured table \"%s\" makes no event", table),
					  errdetail("Stream \"%.*s\" is closed or erased.",
								NAME_FORMAT(command->entries->stream))));
	return false;
}

static bool
refuse_if_ended(const AppendCommand *command, const char *table)
{
	if (stream_has_ended(command))
		ereport(
			ERROR,
			(errcode(ERRCODE_STREAM_CLOSED),
			 errmsg(
				 "a row of \"%s\" cannot change its key or tenant: stream \"%.*s\" is closed or erased",
				 table, NAME_FORMAT(command->entries->stream)),
			 errdetail("Its values would be published again in another stream."),
			 errhint("Delete the row, and insert one with the values that may be published.")));
	return true;
}

/*
 * Whether the trigger fires for the commit, and not because it has been set to
 * IMMEDIATE. A client's commit comes after its statement's portal has run, and a
 * procedure's takes the portal's snapshot away. The server tells no more than that.
 */
static bool
is_committing(void)
{
	return ActivePortal == NULL ||
		   (ActivePortal->portalSnapshot == NULL && SPI_inside_nonatomic_context());
}

void
publish(const Capture *capture, Queued *queued, RowChange change)
{
	static const QueuedFilter filters[] = {
		[ROW_ARRIVES] = NULL, [ROW_CHANGES] = skip_if_ended, [ROW_MOVES_ON] = refuse_if_ended};

	queued->filter = filters[change];
	queued->subject = RelationGetRelationName(capture->table);
	metadata_apply(&queued->command, queued->author.settings[AUTHOR_METADATA]);
	if (is_committing())
		on_commit_append_unchecked(queued);
	else
		on_commit_append_now(queued);
}
