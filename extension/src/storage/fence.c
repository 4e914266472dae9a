/*
 * fence.c
 *		Stops the writes to a tenant that do not take its lock.
 *
 * Snapshots, checkpoints and protected tables are written without it, yet must
 * not gain a row after the tenant was deleted or moved. Writers hold a shared
 * advisory lock that nobody ever takes exclusively, so they never wait; whoever
 * changed the state waits for its holders to finish. Tenants share a bounded
 * number of locks, so that one transaction cannot exhaust the lock table.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lmgr.h"

#include "name.h"
#include "storage/fence.h"

#define FENCE_LOCKS 1024

/* The pg_advisory functions use 1 and 2. */
#define FENCE_LOCK_SPACE 0x4c4d

static LOCKTAG
fence_lock(const text *tenant)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, 0, name_hash(tenant) % FENCE_LOCKS, FENCE_LOCK_SPACE);
	return tag;
}

TenantState
fence_enter(const text *tenant)
{
	LOCKTAG tag = fence_lock(tenant);

	(void) LockAcquire(&tag, ShareLock, false, false);
	return tenants_state(tenant);
}

void
fence_await(const text *tenant)
{
	WaitForLockers(fence_lock(tenant), ExclusiveLock, false);
}
