/*
 * order.c
 *		Refuses changes that reach the capture out of order.
 *
 * Row locks order the changes of different transactions. Within a transaction,
 * the server queues a statement's triggers when the statement ends, so those of
 * a statement that a trigger or function runs meanwhile come first. And under a
 * deferrable key, a row can take a key before another has given it up. Either
 * way a stream could end with an event that is not its row's last state.
 *
 * So the transaction remembers, for each stream, whether its last event left a
 * row there, and the generation of the row version in that event. Versions that
 * follow each other were made by later and later commands.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_am.h"
#include "utils/fmgroids.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "capture/order.h"

typedef struct StreamState
{
	uint64 hash;			/* of the trigger, the tenant and the stream */
	TransactionId noted_by; /* no longer current once a savepoint has undone the event */
	CommandId generation;
	bool has_row;
} StreamState;

/* It lasts for one transaction. */
static HTAB *streams;

static void
on_transaction_end(void *unused)
{
	streams = NULL;
}

void
order_forget(void)
{
	hash_destroy(streams);
	streams = NULL;
}

static uint64
add_to_hash(uint64 hash, const text *name)
{
	return hash_bytes_extended((const unsigned char *) VARDATA_ANY(name),
							   (int) VARSIZE_ANY_EXHDR(name), hash);
}

static StreamState *
find_stream(uint64 hash, bool *known)
{
	StreamState *state;

	if (streams == NULL)
	{
		MemoryContextCallback *callback =
			MemoryContextAllocZero(TopTransactionContext, sizeof(MemoryContextCallback));
		HASHCTL table = {.keysize = sizeof(uint64),
						 .entrysize = sizeof(StreamState),
						 .hcxt = TopTransactionContext};

		callback->func = on_transaction_end;
		MemoryContextRegisterResetCallback(TopTransactionContext, callback);
		streams = hash_create("eventloom captured streams", 16, &table,
							  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	state = hash_search(streams, &hash, HASH_ENTER, known);
	if (!*known)
		state->noted_by = InvalidTransactionId;
	*known = TransactionIdIsCurrentTransactionId(state->noted_by);
	return state;
}

/* 0 for a version from an earlier transaction, else the id of the command after its own. */
static CommandId
generation(HeapTuple row)
{
	return TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(row->t_data))
			   ? HeapTupleHeaderGetCmin(row->t_data) + 1
			   : 0;
}

/* Whether the index had the row's key twice when the row's command ended. */
static bool
key_was_shared(Relation table, Relation index, HeapTuple row)
{
	int key_count = IndexRelationGetNumberOfKeyAttributes(index);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot()); /* a private copy */
	TupleTableSlot *slot = table_slot_create(table, NULL);
	ScanKeyData keys[INDEX_MAX_KEYS];
	IndexScanDesc scan;
	int rows = 0;

	snapshot->curcid = generation(row);
	for (int i = 0; i < key_count; i++)
	{
		Oid type = index->rd_opcintype[i];
		Oid equals = get_opfamily_member(index->rd_opfamily[i], type, type, BTEqualStrategyNumber);
		bool null;
		Datum value =
			heap_getattr(row, index->rd_index->indkey.values[i], RelationGetDescr(table), &null);

		ScanKeyEntryInitialize(&keys[i], 0, (AttrNumber) (i + 1), BTEqualStrategyNumber, InvalidOid,
							   index->rd_indcollation[i], get_opcode(equals), value);
	}
	scan = compat_index_beginscan(table, index, snapshot, key_count);
	index_rescan(scan, keys, key_count, NULL, 0);
	while (rows < 2 && index_getnext_slot(scan, ForwardScanDirection, slot))
		rows++;
	index_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	UnregisterSnapshot(snapshot);
	return rows == 2;
}

/* A key can be in use twice only if it is deferrable, and then a trigger checks it. */
static bool
took_key_in_use(Relation table, HeapTuple row)
{
	bool in_use = false;

	for (int i = 0; i < table->trigdesc->numtriggers; i++)
	{
		const Trigger *trigger = &table->trigdesc->triggers[i];
		Relation index;

		if (trigger->tgfoid != F_UNIQUE_KEY_RECHECK)
			continue;
		index = index_open(trigger->tgconstrindid, AccessShareLock);
		if (index->rd_index->indisprimary && index->rd_rel->relam == BTREE_AM_OID)
			in_use = key_was_shared(table, index, row);
		index_close(index, NoLock);
	}
	return in_use;
}

static bool
follows(const StreamState *state, HeapTuple old_row, HeapTuple new_row)
{
	if (old_row == NULL)
		return !state->has_row && generation(new_row) > state->generation;
	return state->has_row && generation(old_row) >= state->generation;
}

void
order_admit(const Capture *capture, const text *tenant, const text *stream, HeapTuple old_row,
			HeapTuple new_row)
{
	bool known;
	StreamState *state =
		find_stream(add_to_hash(add_to_hash(capture->trigger, tenant), stream), &known);

	if (old_row == NULL && new_row == NULL)
		elog(ERROR, "a captured change has no row");
	if (known ? !follows(state, old_row, new_row)
			  : old_row == NULL && took_key_in_use(capture->table, new_row))
		ereport(ERROR,
				(errcode(ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION),
				 errmsg("the changes of \"%s\" for stream \"%.*s\" cannot be captured in order",
						RelationGetRelationName(capture->table), NAME_FORMAT(stream)),
				 errdetail("A row took a key that another still had, or a trigger or function "
						   "changed a row before its earlier change was queued."),
				 errhint("Swap keys by way of a free one. Make further changes in an AFTER trigger "
						 "of the same table, and leave eventloom_capture deferred.")));
	state->noted_by = GetCurrentTransactionId();
	state->has_row = new_row != NULL;
	state->generation = generation(new_row != NULL ? new_row : old_row);
}
