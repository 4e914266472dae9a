/*
 * tenants.c
 *		The tenant's row: its state and its lock.
 *
 * Appends lock the row FOR NO KEY UPDATE and never update it, so they leave no
 * dead versions for an old snapshot to keep alive. Changes of state update it,
 * and thereby wait for the appends in flight.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/multixact.h"
#include "access/subtrans.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "storage/procarray.h"
#include "utils/builtins.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "store/cursor.h"
#include "store/inserter.h"
#include "tenancy/tenants.h"
#include "tenancy/turns.h"

static TenantState
row_state(const Cursor *cursor)
{
	bool null;
	Datum value = cursor_value(cursor, TENANTS_STATE, &null);

	return null ? TENANT_UNKNOWN : states_parse(DatumGetTextPP(value));
}

/*
 * SnapshotSelf is not a fixed view: a scan can miss both versions of a row
 * whose update commits just then. Hence the second attempt.
 */
static bool
find_row(Cursor *cursor, const text *tenant)
{
	for (int attempt = 0; attempt < 2; attempt++)
	{
		cursor_restart(cursor);
		cursor_where_name(cursor, TENANTS_TENANT, BTEqualStrategyNumber, tenant);
		if (cursor_last(cursor))
			return true;
	}
	return false;
}

static TenantState
read_state(const text *tenant, LOCKMODE released)
{
	Relation table = catalog_open_table(TABLE_TENANTS, AccessShareLock);
	TenantState state = TENANT_UNKNOWN;
	Cursor cursor;

	cursor_open(&cursor, table, INDEX_TENANTS, SnapshotSelf);
	if (find_row(&cursor, tenant))
		state = row_state(&cursor);
	cursor_close(&cursor);
	table_close(table, released);
	return state;
}

TenantState
tenants_state(const text *tenant)
{
	return read_state(tenant, NoLock);
}

TenantState
tenants_peek_state(const text *tenant)
{
	return read_state(tenant, AccessShareLock);
}

/* Locks the cursor's row, or its latest version. False if it has been deleted. */
static bool
lock_row(Cursor *cursor, const text *tenant)
{
	HeapTupleHeader row = ExecFetchSlotHeapTuple(cursor->row, false, NULL)->t_data;
	ItemPointerData location = cursor->row->tts_tid;
	TM_FailureData failure;

	/* A row that this transaction inserted or updated is locked by it already. */
	if (TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(row)))
		return true;

	turns_await(tenant, row);
	return table_tuple_lock(cursor->table, &location, SnapshotSelf, cursor->row,
							GetCurrentCommandId(false), LockTupleNoKeyExclusive, LockWaitBlock,
							TUPLE_LOCK_FLAG_FIND_LAST_VERSION, &failure) == TM_Ok;
}

TenantState
tenants_lock(const text *tenant)
{
	Relation table = catalog_open_table(TABLE_TENANTS, RowShareLock);
	TenantState state = TENANT_UNKNOWN;
	Cursor cursor;

	/* Locking needs a transaction id; take it while nobody waits for us. */
	(void) GetCurrentTransactionId();

	cursor_open(&cursor, table, INDEX_TENANTS, SnapshotSelf);
	if (find_row(&cursor, tenant) && lock_row(&cursor, tenant))
		state = row_state(&cursor);
	cursor_close(&cursor);
	table_close(table, NoLock);
	return state;
}

/* The member of a multixact that holds up appends. The others came from foreign keys. */
static TransactionId
strongest_locker(HeapTupleHeader row)
{
	MultiXactMember *members;
	int count;

	if ((row->t_infomask & HEAP_XMAX_INVALID) != 0)
		return InvalidTransactionId;
	if ((row->t_infomask & HEAP_XMAX_IS_MULTI) == 0)
		return HEAP_XMAX_IS_KEYSHR_LOCKED(row->t_infomask) ? InvalidTransactionId
														   : HeapTupleHeaderGetRawXmax(row);
	count = GetMultiXactIdMembers(HeapTupleHeaderGetRawXmax(row), &members, false,
								  HEAP_XMAX_IS_LOCKED_ONLY(row->t_infomask));
	for (int i = 0; i < count; i++)
		if (members[i].status != MultiXactStatusForKeyShare &&
			TransactionIdIsInProgress(members[i].xid))
			return members[i].xid;
	return InvalidTransactionId;
}

TransactionId
tenants_lock_holder(const text *tenant)
{
	Relation table = catalog_open_table(TABLE_TENANTS, AccessShareLock);
	TransactionId holder = InvalidTransactionId;
	Cursor cursor;

	cursor_open(&cursor, table, INDEX_TENANTS, SnapshotSelf);
	if (find_row(&cursor, tenant))
	{
		Buffer page = ((BufferHeapTupleTableSlot *) cursor.row)->buffer;
		HeapTupleHeaderData row;

		LockBuffer(page, BUFFER_LOCK_SHARE);
		memcpy(&row, ExecFetchSlotHeapTuple(cursor.row, false, NULL)->t_data,
			   SizeofHeapTupleHeader);
		LockBuffer(page, BUFFER_LOCK_UNLOCK);
		holder = strongest_locker(&row);
	}
	cursor_close(&cursor);
	table_close(table, NoLock);
	return TransactionIdIsValid(holder) && TransactionIdIsInProgress(holder)
			   ? SubTransGetTopmostTransaction(holder)
			   : InvalidTransactionId;
}

void
tenants_create(const text *tenant, TenantState state)
{
	Datum values[TENANTS_COLUMNS] = {
		[TENANTS_TENANT] = PointerGetDatum(tenant),
		[TENANTS_STATE] = CStringGetTextDatum(states_name(state)),
		[TENANTS_CREATED_AT] = TimestampTzGetDatum(GetCurrentTransactionStartTimestamp()),
	};
	bool nulls[TENANTS_COLUMNS] = {false};

	inserter_insert_one(TABLE_TENANTS, values, nulls);
}

/*
 * INSERT ... ON CONFLICT would fail with 40001 above READ COMMITTED, so rivals
 * queue on a lock of their own and look again.
 */
void
tenants_create_if_absent(const text *tenant)
{
	Oid table = catalog_table_oid(TABLE_TENANTS);

	LockDatabaseObject(RelationRelationId, table, 0, ExclusiveLock);
	if (tenants_state(tenant) == TENANT_UNKNOWN)
		tenants_create(tenant, TENANT_ACTIVE);
	else
		UnlockDatabaseObject(RelationRelationId, table, 0, ExclusiveLock);
}
