/*
 * claim_events.h
 *		The arguments of claim_events, for the router too.
 */
#ifndef EVENTLOOM_CLAIM_EVENTS_H
#define EVENTLOOM_CLAIM_EVENTS_H

#include "fmgr.h"

#include "store/privileged.h"

typedef struct ClaimRequest
{
	text *name;
	int32 version;
	int max_count;
	Argument lease;
	long wait; /* in milliseconds */
} ClaimRequest;

/* Checks the role and the arguments of a call (name, version, max_count, lease, wait, ...). */
extern ClaimRequest claim_events_check_call(FunctionCallInfo fcinfo);

#endif
