/*
 * fence.h
 *		Stops the writes to a tenant that do not take its lock.
 */
#ifndef EVENTLOOM_FENCE_H
#define EVENTLOOM_FENCE_H

#include "storage/tenants.h"

/* Announces that this transaction may write, and returns the tenant's state after that. */
extern TenantState fence_enter(const text *tenant);

/* After a new state has been committed: waits for those who may have seen the old one. */
extern void fence_await(const text *tenant);

#endif
