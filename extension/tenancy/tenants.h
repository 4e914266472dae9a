/*
 * tenants.h
 *		The tenant's row: its state and its lock.
 *
 * All of these see the latest committed row, whatever the isolation level.
 */
#ifndef EVENTLOOM_TENANTS_H
#define EVENTLOOM_TENANTS_H

#include "tenancy/states.h"

extern TenantState tenants_state(const text *tenant);

/* The same, but keeps no lock on the table: a long read must not hold up an update. */
extern TenantState tenants_peek_state(const text *tenant);

/* Locks the row, if there is one, until the transaction ends. */
extern TenantState tenants_lock(const text *tenant);

/* The top-level transaction that holds that lock, if any. */
extern TransactionId tenants_lock_holder(const text *tenant);

extern void tenants_create(const text *tenant, TenantState state);

/* Creates an active tenant unless another transaction does so first. */
extern void tenants_create_if_absent(const text *tenant);

#endif
