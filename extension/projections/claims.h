/*
 * claims.h
 *		What the claims of tenants and of events share with each other and with the router.
 */
#ifndef EVENTLOOM_CLAIMS_H
#define EVENTLOOM_CLAIMS_H

#include "fmgr.h"

#include "store/privileged.h"

#define CLAIM_ARGUMENTS 3

/* Checks the role of a call (name, version, lease, ...), and fills in those arguments. */
extern void claims_check_call(FunctionCallInfo fcinfo, Argument *arguments);

/* An argument "lease", as an interval of microseconds. */
extern Argument claims_lease(FunctionCallInfo fcinfo, int position);

#endif
