/*
 * pass.h
 *		A pass of maintenance, as a series of short transactions.
 */
#ifndef EVENTLOOM_PASS_H
#define EVENTLOOM_PASS_H

#include "datatype/timestamp.h"

#include "base/name.h"

typedef struct Pass
{
	/* The rules that were set by then are applied in all tenants. 0: only the task at hand. */
	TimestampTz set_by;

	/* Where it stands. An empty task means that the tenant is done. */
	char tenant[MAX_TENANT_BYTES + 1];
	char task[NAMEDATALEN];
	char place[MAX_STREAM_BYTES + 2];
	bool has_place;
	bool is_over;

	bool is_blocked;		   /* the last attempt met a lock */
	TimestampTz blocked_since; /* when the step at hand first did, or 0 */
	int64 archived;
	int64 removed;
	int64 idle_microseconds; /* spent in steps that found nothing to do */
	long rest;				 /* the milliseconds to leave to others before the next step */
} Pass;

/*
 * Takes the next step, in a transaction of its own. One that meets a lock is taken again
 * next time. Returns any other error, in the current memory context, and ends that tenant.
 */
extern ErrorData *pass_step(Pass *pass);

/* Ends the work in a tenant that has been blocked for so long, and returns whether it has. */
extern bool pass_gives_up(Pass *pass, int milliseconds);

#endif
