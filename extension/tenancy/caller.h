/*
 * caller.h
 *		The tenant that a call of a data function is for.
 */
#ifndef EVENTLOOM_CALLER_H
#define EVENTLOOM_CALLER_H

#include "base/call.h"
#include "tenancy/scope.h"

/* The position of the tenant argument in a function that has none. */
#define NO_TENANT_ARGUMENT (-1)

/* Checks the role, then the tenant argument against the scope, and returns the tenant. */
extern text *caller_tenant(FunctionCallInfo fcinfo, int position, Access access);

/* The same, and raises LM005 unless the tenant's state allows reading. */
extern text *caller_readable_tenant(FunctionCallInfo fcinfo, int position, Access access);

#endif
