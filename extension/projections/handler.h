/*
 * handler.h
 *		Passes a stretch of a tenant's log to a projection's handler.
 */
#ifndef EVENTLOOM_HANDLER_H
#define EVENTLOOM_HANDLER_H

#include "utils/snapshot.h"
#include "utils/timestamp.h"

#include "projections/held.h"

typedef struct HandlerRun
{
	const Projection *projection;
	const text *tenant;
	int64 reached; /* the offset to start after; it advances with each call */
	int64 up_to;

	/* The rest may be zero. */
	TimestampTz deadline; /* stop early after this */
	Held *held;			  /* the streams to leave out */
	const text *stream;	  /* the only one to pass, from about this version */
	int64 stream_version;
	bool one_by_one;   /* even to a handler that takes an array */
	bool frees_tenant; /* stop after a call that has taken the tenant's lock */

	/* What the run tells. */
	bool has_tenant; /* it has stopped for that reason */
	int64 first;	 /* the offsets of the call in progress, or 0 */
	int64 last;
	int64 position; /* the same for visit_try: the one offset, or minus the last */
} HandlerRun;

extern void handler_run(HandlerRun *run, Snapshot snapshot);

#endif
