/*
 * handler.h
 *		Passes a stretch of a tenant's log to a projection's handler.
 */
#ifndef EVENTLOOM_HANDLER_H
#define EVENTLOOM_HANDLER_H

#include "utils/snapshot.h"
#include "utils/timestamp.h"

#include "projections/projections.h"

typedef struct HandlerRun
{
	const Projection *projection;
	const text *tenant;
	int64 reached; /* the offset to start after; it advances with each event */
	int64 up_to;
	TimestampTz deadline; /* stop early after this; 0 for never */
} HandlerRun;

/* After an error, the event that failed is the one after run->reached. */
extern void handler_run(HandlerRun *run, Snapshot snapshot);

/* The function that the text names, which the current role may call as a handler. */
extern Oid handler_find(text *name);

#endif
