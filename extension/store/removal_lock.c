/*
 * removal_lock.c
 *		Orders removals of events against the transactions that come to need them.
 *
 * A removal locks its tenant and then the store. Whoever needs events locks the
 * tenant, in a mode that excludes removals alone. Since one transaction may
 * replay a projection in all tenants, it locks the store after a number of them.
 * From then on it asks for no tenant's lock, which a removal that waits may have.
 */
#include "postgres.h"

#include "fmgr.h"
#include "utils/memutils.h"

#include "base/name.h"
#include "base/tenant_lock.h"

PG_FUNCTION_INFO_V1(eventloom_lock_removals);

#define MAX_TENANTS 64

/* Of this transaction. A rollback to a savepoint may have released any of the locks. */
static struct
{
	bool whole_store;
	int count;
	uint32 tenants[MAX_TENANTS];
	MemoryContextCallback at_end;
} needed;

static void
forget(void *unused)
{
	memset(&needed, 0, sizeof(needed));
}

static void
lock_store(LOCKMODE mode)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, 0, 0, REMOVAL_LOCK_SPACE);
	(void) LockAcquire(&tag, mode, false, false);
}

/* False if there is no room for another. */
static bool
remember(const text *tenant)
{
	uint32 hash = name_hash(tenant);

	for (int i = 0; i < needed.count; i++)
		if (needed.tenants[i] == hash)
			return true;
	if (needed.count == MAX_TENANTS)
		return false;
	needed.tenants[needed.count++] = hash;
	return true;
}

static void
need(const text *tenant)
{
	if (needed.at_end.func == NULL)
	{
		needed.at_end.func = forget;
		MemoryContextRegisterResetCallback(TopTransactionContext, &needed.at_end);
	}
	if (tenant == NULL || needed.whole_store || !remember(tenant))
	{
		needed.whole_store = true;
		lock_store(ShareLock);
	}
	else
		(void) tenant_lock_acquire(REMOVAL_LOCK_SPACE, tenant, ShareLock, true);
}

/* _lock_removals(tenant, removing). The two modes exclude each other, and neither itself. */
Datum
eventloom_lock_removals(PG_FUNCTION_ARGS)
{
	const text *tenant = PG_ARGISNULL(0) ? NULL : PG_GETARG_TEXT_PP(0);

	if (!PG_GETARG_BOOL(1))
		need(tenant);
	else
	{
		if (tenant != NULL)
			(void) tenant_lock_acquire(REMOVAL_LOCK_SPACE, tenant, RowExclusiveLock, true);
		lock_store(RowExclusiveLock);
	}
	PG_RETURN_VOID();
}
