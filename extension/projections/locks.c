/*
 * locks.c
 *		SQL: locks on projections, and on checkpoints that have no row yet.
 *
 * They are advisory locks in spaces that the pg_advisory functions cannot reach,
 * so no other role can take one by hand. Their keys are 64-bit hashes.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "storage/lock.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "projections/locks.h"
#include "store/privileged.h"

PG_FUNCTION_INFO_V1(eventloom_projection_lock);
PG_FUNCTION_INFO_V1(eventloom_create_checkpoint);
PG_FUNCTION_INFO_V1(eventloom_announce_checkpoint);
PG_FUNCTION_INFO_V1(eventloom_in_transaction_block);

/* Beside those of the pg_advisory functions and of tenancy/write_intent.c. */
#define PROJECTION_LOCK_SPACE 0x4c50
#define CREATION_LOCK_SPACE 0x4c51

/* Those of release 0.1.0, whose sessions may run beside ours. */
#define ANNOUNCEMENT_LOCK_SPACE 0x4c43
#define ANNOUNCEMENT_LOCKS 1024

static uint64
hash_name(const text *name, uint64 seed)
{
	return hash_bytes_extended((const unsigned char *) VARDATA_ANY(name),
							   (int) VARSIZE_ANY_EXHDR(name), seed);
}

static LOCKTAG
lock_tag(uint16 space, uint64 hash)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) (hash >> 32), (uint32) hash, space);
	return tag;
}

static bool
lock_projection(const text *key, bool exclusive, bool wait)
{
	LOCKTAG tag = lock_tag(PROJECTION_LOCK_SPACE, hash_name(key, 0));
	LockAcquireResult result =
		LockAcquire(&tag, exclusive ? ExclusiveLock : ShareLock, false, !wait);

	AcceptInvalidationMessages();
	return result != LOCKACQUIRE_NOT_AVAIL;
}

bool
locks_share_projection(const text *name, int32 version, bool wait)
{
	return lock_projection(cstring_to_text(psprintf("%d %.*s", version, NAME_FORMAT(name))), false,
						   wait);
}

/* _projection_lock(key, exclusive, wait) */
Datum
eventloom_projection_lock(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_projection(PG_GETARG_TEXT_PP(0), PG_GETARG_BOOL(1), PG_GETARG_BOOL(2)));
}

/* Whether the row exists, counting one that an open transaction has inserted. */
static bool
checkpoint_is_begun(Datum tenant, Datum name, Datum version)
{
	Relation table = table_openrv(makeRangeVar("eventloom", "checkpoints", -1), AccessShareLock);
	Oid oid = RelationGetRelid(table);
	Oid index;
	SnapshotData dirty;
	ScanKeyData keys[3];
	SysScanDesc scan;
	bool found;

	list_free(RelationGetIndexList(table));
	index = table->rd_pkindex;
	InitDirtySnapshot(dirty);
	ScanKeyInit(&keys[0], get_attnum(oid, "tenant"), BTEqualStrategyNumber, F_TEXTEQ, tenant);
	ScanKeyInit(&keys[1], get_attnum(oid, "name"), BTEqualStrategyNumber, F_TEXTEQ, name);
	ScanKeyInit(&keys[2], get_attnum(oid, "version"), BTEqualStrategyNumber, F_INT4EQ, version);
	scan = systable_beginscan(table, index, OidIsValid(index), &dirty, lengthof(keys), keys);
	found = systable_getnext(scan) != NULL;
	systable_endscan(scan);
	table_close(table, NoLock);
	return found;
}

/*
 * _create_checkpoint(tenant, name, version, wait)
 *
 * An INSERT waits for an open transaction that has inserted the same key. Without
 * `wait` this leaves the row to that one. The lock covers only the step from the
 * look to the insertion, so a transaction holds one at most, however many rows it makes.
 */
Datum
eventloom_create_checkpoint(PG_FUNCTION_ARGS)
{
	static Statement insert = {"SELECT eventloom._insert_checkpoint($1, $2, $3)"};
	text *tenant = PG_GETARG_TEXT_PP(0);
	text *name = PG_GETARG_TEXT_PP(1);
	int32 version = PG_GETARG_INT32(2);
	bool wait = PG_GETARG_BOOL(3);
	LOCKTAG tag = lock_tag(CREATION_LOCK_SPACE, hash_name(tenant, hash_name(name, version)));

	if (LockAcquire(&tag, ExclusiveLock, false, !wait) == LOCKACQUIRE_NOT_AVAIL)
		PG_RETURN_VOID();
	if (wait ||
		!checkpoint_is_begun(PointerGetDatum(tenant), PointerGetDatum(name), PG_GETARG_DATUM(2)))
		privileged_value(
			&insert, ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(name), INT4_ARGUMENT(version)));
	LockRelease(&tag, ExclusiveLock, false);
	PG_RETURN_VOID();
}

/*
 * _announce_checkpoint(tenant, name, version): what the schema of 0.1.0 does instead.
 * False if an open transaction has announced this checkpoint, or one that hashes alike.
 */
Datum
eventloom_announce_checkpoint(PG_FUNCTION_ARGS)
{
	uint32 hash = hash_combine(name_hash(PG_GETARG_TEXT_PP(0)), name_hash(PG_GETARG_TEXT_PP(1))) +
				  (uint32) PG_GETARG_INT32(2);
	LOCKTAG tag = lock_tag(ANNOUNCEMENT_LOCK_SPACE, hash % ANNOUNCEMENT_LOCKS);

	PG_RETURN_BOOL(LockAcquire(&tag, ExclusiveLock, false, true) != LOCKACQUIRE_NOT_AVAIL);
}

/* _in_transaction_block(): false only if locks end with the statement; true in a subtransaction */
Datum
eventloom_in_transaction_block(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(IsTransactionBlock());
}
