/*
 * turns.h
 *		A cheap way to wait for a tenant's lock while its holders are quick.
 */
#ifndef EVENTLOOM_TURNS_H
#define EVENTLOOM_TURNS_H

#include "access/htup.h"

/* Call it after group_commit_init, so that the next writer is woken before the flush. */
extern void turns_init(void);

/*
 * Returns when the tenant's row seems free, or when it is time to wait on the lock
 * itself. The caller has the row's page pinned, and locks the row next.
 */
extern void turns_await(const text *tenant, const volatile HeapTupleHeaderData *row);

#endif
