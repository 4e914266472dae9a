/*
 * batch.h
 *		One step of one async projection in one tenant.
 */
#ifndef EVENTLOOM_BATCH_H
#define EVENTLOOM_BATCH_H

#include "commit/visit.h"
#include "projections/projections.h"

/* What a caller that catches up needs to know. */
typedef struct Outlook
{
	int64 target; /* given: it has no work beyond this offset */
	int64 reached;
	TimestampTz retry_at; /* of what is left when the result is VISIT_DONE; or 0 */
	bool stuck;			  /* that failure should have passed by now */
} Outlook;

/*
 * It needs a READ COMMITTED transaction of its own, with all constraints
 * immediate, which the runner then commits.
 */
extern VisitResult batch_run(Visit *visit, const text *name, int32 version, Outlook *outlook);

/* In the caller's transaction, with no wait for a retry. Raises a failure. False if it had no work.
 */
extern bool batch_apply(const text *tenant, const text *name, int32 version);

#endif
