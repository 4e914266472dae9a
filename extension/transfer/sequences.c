/*
 * sequences.c
 *		SQL: moves a sequence past a value, while other sessions draw from it.
 *
 * Reading a sequence and then calling setval() can take it backwards. A lock on
 * it would make every tenant's inserts queue behind the oldest open transaction
 * that drew from it. So this compares and sets under the lock on the sequence's
 * page, which is all that nextval() itself relies on.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relation.h"
#include "access/xact.h"
#include "access/xloginsert.h"
#include "catalog/pg_sequence.h"
#include "commands/sequence.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "base/call.h"

PG_FUNCTION_INFO_V1(eventloom_skip_values);

static FormData_pg_sequence
definition_of(Relation sequence)
{
	HeapTuple row = SearchSysCache1(SEQRELID, ObjectIdGetDatum(RelationGetRelid(sequence)));
	FormData_pg_sequence definition;

	if (row == NULL)
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE),
						errmsg("\"%s\" is not a sequence", RelationGetRelationName(sequence))));
	definition = *(Form_pg_sequence) GETSTRUCT(row);
	ReleaseSysCache(row);
	return definition;
}

/* The last of from, from + step, ... up to `past`. The distance may exceed an int64. */
static int64
last_value_up_to(int64 from, int64 step, int64 past)
{
	if (step > 0)
		return past - (int64) (((uint64) past - (uint64) from) % (uint64) step);
	return past + (int64) (((uint64) from - (uint64) past) % (0 - (uint64) step));
}

static void
skip_values(Relation sequence, int64 step, int64 past)
{
	Buffer buffer = ReadBuffer(sequence, 0);
	Page page = BufferGetPage(buffer);
	HeapTupleData tuple;
	Form_pg_sequence_data state;

	LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
	tuple.t_data = (HeapTupleHeader) PageGetItem(page, PageGetItemId(page, FirstOffsetNumber));
	state = (Form_pg_sequence_data) GETSTRUCT(&tuple);
	if (step > 0 ? state->last_value <= past : state->last_value >= past)
	{
		START_CRIT_SECTION();
		state->last_value = last_value_up_to(state->last_value, step, past);
		state->is_called = true;
		state->log_cnt = 0; /* no further value is in the WAL yet */
		MarkBufferDirty(buffer);
		if (RelationNeedsWAL(sequence))
			log_newpage_buffer(buffer, true);
		END_CRIT_SECTION();
	}
	UnlockReleaseBuffer(buffer);
}

/* _skip_values(sequence, past) */
Datum
eventloom_skip_values(PG_FUNCTION_ARGS)
{
	Oid id = DatumGetObjectId(call_required(fcinfo, 0, "sequence"));
	int64 past = DatumGetInt64(call_required(fcinfo, 1, "past"));
	FormData_pg_sequence definition;
	Relation sequence;
	bool in_range;

	if (!superuser())
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, "_skip_values");
	PreventCommandIfReadOnly("advancing a sequence");
	sequence = relation_open(id, RowExclusiveLock);
	definition = definition_of(sequence);
	in_range = past >= definition.seqmin && past <= definition.seqmax;
	if (in_range)
	{
		/* With a transaction id, the commit flushes the WAL. */
		(void) GetTopTransactionId();
		skip_values(sequence, definition.seqincrement, past);
	}
	relation_close(sequence, NoLock);
	PG_RETURN_BOOL(in_range);
}
