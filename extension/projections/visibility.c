/*
 * visibility.c
 *		Refuses to run inline handlers on a snapshot that is too old for them.
 *
 * Above READ COMMITTED an append sees the latest log, but a handler's queries
 * see only the transaction's snapshot. An UPDATE of a row that was inserted
 * since then would find nothing, and raise nothing.
 *
 * Every transaction that runs inline handlers leaves a row behind, whose
 * visibility tells whether the snapshot includes it. An append leaves an event,
 * a replay a new version of the tenant's row, and a first build the projection's
 * row. These checks take no predicate locks, which would make serializable
 * appends of different tenants conflict.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "projections/visibility.h"
#include "store/cursor.h"
#include "store/event_reader.h"

static bool
is_hidden(const Cursor *cursor, Snapshot snapshot)
{
	return !TransactionIdIsCurrentTransactionId(cursor_row_writer(cursor)) &&
		   !table_tuple_satisfies_snapshot(cursor->table, cursor->row, snapshot);
}

/* A tenant's events commit in offset order, so the last one answers for all. */
static bool
hides_events(Snapshot snapshot, const text *tenant, int64 head)
{
	EventReader *reader = event_reader_open(tenant, SnapshotSelf);
	const Event *event = event_reader_at(reader, head);
	bool hidden = event == NULL ? head > 0
								: !TransactionIdIsCurrentTransactionId(event->writer) &&
									  XidInMVCCSnapshot(event->writer, snapshot);

	event_reader_close(reader);
	if (!hidden)
		return false;

	/* The writer of a frozen row can be so old that it has wrapped around and looks new. */
	reader = event_reader_open(tenant, snapshot);
	hidden = event_reader_at(reader, head) == NULL && head > event_reader_removed_through(reader);
	event_reader_close(reader);
	return hidden;
}

static bool
hides_tenant_row(Snapshot snapshot, const text *tenant)
{
	Relation table = catalog_open_table(TABLE_TENANTS, AccessShareLock);
	Cursor cursor;
	bool hidden;

	cursor_open(&cursor, table, INDEX_TENANTS, SnapshotSelf);
	cursor_restart(&cursor);
	cursor_where_name(&cursor, TENANTS_TENANT, BTEqualStrategyNumber, tenant);
	hidden = cursor_next(&cursor, ForwardScanDirection) && is_hidden(&cursor, snapshot);
	cursor_close(&cursor);
	table_close(table, NoLock);
	return hidden;
}

static bool
hides_inline_projection(Snapshot snapshot)
{
	Relation table = catalog_open_table(TABLE_PROJECTIONS, AccessShareLock);
	bool hidden = false;
	Cursor cursor;
	bool null;

	cursor_open(&cursor, table, INDEX_PROJECTIONS, SnapshotSelf);
	while (!hidden && cursor_next(&cursor, ForwardScanDirection))
		hidden =
			name_is(DatumGetTextPP(cursor_value(&cursor, PROJECTIONS_MODE, &null)), "inline") &&
			is_hidden(&cursor, snapshot);
	cursor_close(&cursor);
	table_close(table, NoLock);
	return hidden;
}

void
visibility_require_read_models(const text *tenant, int64 head)
{
	const char *missed = NULL;
	Snapshot snapshot;

	if (!IsolationUsesXactSnapshot())
		return;

	snapshot = RegisterSnapshot(GetTransactionSnapshot());
	if (hides_events(snapshot, tenant, head))
		missed = "the tenant's latest events";
	else if (hides_tenant_row(snapshot, tenant))
		missed = "a replay in the tenant, or a change of its state";
	else if (hides_inline_projection(snapshot))
		missed = "the creation of an inline projection";
	UnregisterSnapshot(snapshot);

	if (missed != NULL)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("could not serialize access to the inline read models of tenant "
							   "\"%.*s\"",
							   NAME_FORMAT(tenant)),
						errdetail("This transaction's snapshot is older than %s.", missed),
						errhint("Run the transaction again.")));
}
