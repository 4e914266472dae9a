/*
 * write_intent.h
 *		Lets a deletion or a move wait for the writes that do not take the tenant's lock.
 */
#ifndef EVENTLOOM_WRITE_INTENT_H
#define EVENTLOOM_WRITE_INTENT_H

#include "tenancy/tenants.h"

/* Announces that this transaction may write, and returns the tenant's state after that. */
extern TenantState write_intent_declare(const text *tenant);

/* After a new state has been committed: waits for those who may have seen the old one. */
extern void write_intent_await(const text *tenant);

#endif
