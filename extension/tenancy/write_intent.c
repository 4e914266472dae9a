/*
 * write_intent.c
 *		Lets a deletion or a move wait for the writes that do not take the tenant's lock.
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

#include "base/name.h"
#include "tenancy/write_intent.h"

#define INTENT_LOCKS 1024

/* The pg_advisory functions use 1 and 2. */
#define INTENT_LOCK_SPACE 0x4c4d

static LOCKTAG
intent_lock(const text *tenant)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, 0, name_hash(tenant) % INTENT_LOCKS, INTENT_LOCK_SPACE);
	return tag;
}

TenantState
write_intent_declare(const text *tenant)
{
	LOCKTAG tag = intent_lock(tenant);

	(void) LockAcquire(&tag, ShareLock, false, false);
	return tenants_state(tenant);
}

void
write_intent_await(const text *tenant)
{
	WaitForLockers(intent_lock(tenant), ExclusiveLock, false);
}
