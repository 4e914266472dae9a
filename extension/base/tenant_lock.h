/*
 * tenant_lock.h
 *		Advisory locks on a tenant's name, in spaces that the pg_advisory functions cannot reach.
 */
#ifndef EVENTLOOM_TENANT_LOCK_H
#define EVENTLOOM_TENANT_LOCK_H

#include "miscadmin.h"
#include "storage/lock.h"

#include "base/name.h"

/* Beside those of projections/locks.c, groups/claim_events.c and tenancy/write_intent.c. */
#define REDACTION_LOCK_SPACE 0x4c53
#define PAST_LOCK_SPACE 0x4c54
#define REMOVAL_LOCK_SPACE 0x4c55

/* Until the transaction ends. False if it would have had to wait. */
static inline bool
tenant_lock_acquire(uint16 space, const text *tenant, LOCKMODE mode, bool wait)
{
	uint64 hash = hash_bytes_extended((const unsigned char *) VARDATA_ANY(tenant),
									  (int) VARSIZE_ANY_EXHDR(tenant), 0);
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) (hash >> 32), (uint32) hash, space);
	return LockAcquire(&tag, mode, false, !wait) != LOCKACQUIRE_NOT_AVAIL;
}

#endif
