/*
 * batch.h
 *		One step of one async projection in one tenant.
 */
#ifndef EVENTLOOM_BATCH_H
#define EVENTLOOM_BATCH_H

typedef enum BatchResult
{
	BATCH_DONE,	   /* at the head or the target, or there is nothing to do */
	BATCH_PARTIAL, /* the checkpoint moved, or a failure was recorded */
	BATCH_BUSY	   /* another runner has it */
} BatchResult;

extern void batch_init(void);

/*
 * It needs a READ COMMITTED transaction of its own, which the runner then commits.
 * `has_caller`: a session's CALL is running it, so a cancel is meant to end that.
 */
extern BatchResult batch_run(const text *tenant, const text *name, int32 version, int64 target,
							 bool has_caller);

#endif
