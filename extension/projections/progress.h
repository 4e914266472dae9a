/*
 * progress.h
 *		Reads, locks and moves an async projection's checkpoint and its held streams.
 */
#ifndef EVENTLOOM_PROGRESS_H
#define EVENTLOOM_PROGRESS_H

#include "projections/handler.h"

typedef struct BatchState
{
	int64 checkpoint;
	bool failing;
	TimestampTz retry_at; /* DT_NOEND if it is paused */
	bool stuck;
	bool has_held;

	/* The held stream that is due first. */
	text *stream;
	int64 stream_version;
	int64 tenant_offset;
	TimestampTz stream_retry_at; /* DT_NOEND if none will be */
} BatchState;

extern BatchState progress_read(const text *tenant, const Projection *projection);

/* False if another runner has it, or it is not due. */
extern bool progress_try_lock(const text *tenant, const Projection *projection);

/* False if recording the run would have to wait for another transaction. */
extern bool progress_try_lock_retry(const HandlerRun *run, const BatchState *state);

/* Records where a run has come, with the failure of the next event or NULL. */
extern void progress_record(const HandlerRun *run, const BatchState *before,
							const ErrorData *failure);

#endif
