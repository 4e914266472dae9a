/*
 * claim_among.h
 *		A claim among given tenants, as the router makes it.
 */
#ifndef EVENTLOOM_CLAIM_AMONG_H
#define EVENTLOOM_CLAIM_AMONG_H

#include "fmgr.h"

#include "store/privileged.h"

#define CLAIM_ARGUMENTS 3

/* Checks the role of a call (name, version, lease, ...), and fills in those arguments. */
extern void claim_check_call(FunctionCallInfo fcinfo, Argument *arguments);

#endif
