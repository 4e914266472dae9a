/*
 * publish.c
 *		With whose rights, and when, the event of a captured change is appended.
 *
 * The role in which the trigger fires appends it, if that role may. Otherwise the
 * role that wrote the row does, which differs in a SECURITY DEFINER function.
 */
#include "postgres.h"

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

/* `tenant` is NULL if the current role has none in scope. */
static bool
falls_to_writer(const Capture *capture, const text *tenant)
{
	return capture->writer != NULL && capture->writer->role != GetOuterUserId() &&
		   !(tenant != NULL && scope_has_access(ACCESS_WRITE) && scope_allows(tenant));
}

static Author
find_author(const Capture *capture, const text *tenant)
{
	Author author = author_current();

	if (falls_to_writer(capture, tenant))
		return *capture->writer;
	if (capture->writer != NULL)
		author.settings[AUTHOR_METADATA] = capture->writer->settings[AUTHOR_METADATA];
	return author;
}

text *
publish_scope(const Capture *capture)
{
	RunAs previous;
	text *tenant;

	if (!falls_to_writer(capture, scope_tenant_if_any()))
	{
		scope_pin();
		return scope_tenant(NULL);
	}
	previous = author_begin(capture->writer);
	tenant = scope_tenant(NULL);
	run_as_end(previous);
	return tenant;
}

static bool
admit(const text *tenant, bool row_existed)
{
	scope_require_allowed(tenant);

	/* Rows that a deleted tenant has left in unprotected tables can be cleaned up at any time. */
	if (row_existed && tenants_state(tenant) == TENANT_DELETED)
		return false;
	scope_require_access(ACCESS_WRITE);
	return true;
}

bool
publish_admit(const Capture *capture, const text *tenant, bool row_existed)
{
	RunAs previous;
	bool admitted;

	if (!falls_to_writer(capture, tenant))
		return admit(tenant, row_existed);
	previous = author_begin(capture->writer);
	admitted = admit(tenant, row_existed);
	run_as_end(previous);
	return admitted;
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
publish(const Capture *capture, const AppendCommand *command, RowChange change)
{
	static const QueuedFilter filters[] = {
		[ROW_ARRIVES] = NULL, [ROW_CHANGES] = skip_if_ended, [ROW_MOVES_ON] = refuse_if_ended};
	Queued queued = {*command, find_author(capture, command->tenant), filters[change],
					 RelationGetRelationName(capture->table)};

	metadata_apply(&queued.command, queued.author.settings[AUTHOR_METADATA]);
	if (is_committing())
		on_commit_append_unchecked(&queued);
	else
		on_commit_append_now(&queued);
}
