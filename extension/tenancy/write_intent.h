/*
 * write_intent.h
 *		Lets a deletion or a move wait for the writes that do not take the tenant's lock.
 */
#ifndef EVENTLOOM_WRITE_INTENT_H
#define EVENTLOOM_WRITE_INTENT_H

#include "tenancy/tenants.h"

/* Announces that this transaction may write, and returns the tenant's state after that. */
extern TenantState write_intent_declare(const text *tenant);

#endif
