/*
 * write_intent.c
 *		Lets a deletion or a move wait for the writes that do not take the tenant's lock.
 *
 * Snapshots, checkpoints and protected tables are written without it, yet must
 * not gain a row after the tenant was deleted or moved. Writers hold a shared
 * advisory lock that nobody ever takes exclusively, so they never wait; whoever
 * changed the state waits for its holders to finish.
 *
 * Each tenant has a lock of its own. A transaction that writes to many tenants
 * goes on with a bounded set of shared ones, so as not to exhaust the lock table.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "utils/guc.h"

#include "base/call.h"
#include "base/name.h"
#include "store/catalog.h"
#include "tenancy/write_intent.h"

PG_FUNCTION_INFO_V1(eventloom_await_writers);
PG_FUNCTION_INFO_V1(eventloom_intend_write);
PG_FUNCTION_INFO_V1(eventloom_intent_locks);

#define MAX_OWN_LOCKS 64
#define SHARED_LOCKS 1024

/* The pg_advisory functions use 1 and 2. */
#define SHARED_LOCK_SPACE 0x4c4d
#define OWN_LOCK_SPACE 0x4c4e

/* How long to wait for one writer, unless lock_timeout says. */
#define DEFAULT_PATIENCE "60s"

/* The tenants' own locks that this transaction has taken. */
static LOCKTAG taken[MAX_OWN_LOCKS];
static int taken_count;

static LOCKTAG
own_lock(const text *tenant)
{
	uint64 hash = hash_bytes_extended((const unsigned char *) VARDATA_ANY(tenant),
									  (int) VARSIZE_ANY_EXHDR(tenant), 0);
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) (hash >> 32), (uint32) hash, OWN_LOCK_SPACE);
	return tag;
}

static LOCKTAG
shared_lock(const text *tenant)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, 0, name_hash(tenant) % SHARED_LOCKS, SHARED_LOCK_SPACE);
	return tag;
}

static void
on_transaction_event(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
		taken_count = 0;
}

static LOCKTAG
choose_lock(const text *tenant)
{
	static bool registered;
	LOCKTAG tag = own_lock(tenant);

	if (!registered)
		RegisterXactCallback(on_transaction_event, NULL);
	registered = true;

	for (int i = taken_count; i-- > 0;)
		if (memcmp(&taken[i], &tag, sizeof(tag)) == 0)
			return tag;

	/* Before the update, the library of 0.1.0 may be the one that waits. It knows only the shared
	 * locks. */
	if (taken_count == MAX_OWN_LOCKS || catalog_storage_format() == STORAGE_FORMAT_0_1)
		return shared_lock(tenant);
	return taken[taken_count++] = tag;
}

TenantState
write_intent_declare(const text *tenant)
{
	LOCKTAG tag = choose_lock(tenant);

	(void) LockAcquire(&tag, ShareLock, false, false);
	return tenants_state(tenant);
}

static void
describe_wait(void *tenant)
{
	errcontext(
		"waiting for open transactions that wrote to tenant \"%.*s\", which eventloom.blockers lists",
		NAME_FORMAT((text *) tenant));
}

/* _await_writers(tenant): after a new state has been committed, waits for those who may have seen
 * the old one */
Datum
eventloom_await_writers(PG_FUNCTION_ARGS)
{
	text *tenant = PG_GETARG_TEXT_PP(0);
	ErrorContextCallback context = {error_context_stack, describe_wait, tenant};
	LOCKTAG locks[] = {own_lock(tenant), shared_lock(tenant)};
	int level = NewGUCNestLevel();

	if (LockTimeout == 0)
		set_config_option("lock_timeout", DEFAULT_PATIENCE, PGC_USERSET, PGC_S_SESSION,
						  GUC_ACTION_SAVE, true, 0, false);
	error_context_stack = &context;
	WaitForLockersMultiple(list_make2(&locks[0], &locks[1]), ExclusiveLock, false);
	error_context_stack = context.previous;
	AtEOXact_GUC(true, level);
	PG_RETURN_VOID();
}

/* _intend_write(tenant) */
Datum
eventloom_intend_write(PG_FUNCTION_ARGS)
{
	(void) write_intent_declare(PG_GETARG_TEXT_PP(0));
	PG_RETURN_VOID();
}

/* _intent_locks(tenant): the two locks, as pg_locks shows them in classid, objid and objsubid */
Datum
eventloom_intent_locks(PG_FUNCTION_ARGS)
{
	LOCKTAG locks[] = {own_lock(PG_GETARG_TEXT_PP(0)), shared_lock(PG_GETARG_TEXT_PP(0))};
	Rows rows;

	call_begin_rows(&rows, fcinfo, 3);
	for (size_t i = 0; i < lengthof(locks); i++)
		call_add_row(&rows,
					 (Datum[]){ObjectIdGetDatum(locks[i].locktag_field2),
							   ObjectIdGetDatum(locks[i].locktag_field3),
							   Int16GetDatum((int16) locks[i].locktag_field4)},
					 (bool[3]){false});
	return call_end_rows(&rows);
}
