/*
 * wait.h
 *		Waits for a tenant's events, or for a projection to handle them.
 */
#ifndef EVENTLOOM_WAIT_H
#define EVENTLOOM_WAIT_H

#include "utils/uuid.h"

/* The waiting statement holds a snapshot, and so holds back VACUUM. */
#define MAX_WAIT_MILLISECONDS (300 * 1000L)

typedef struct Progress
{
	int64 checkpoint;
	bool paused;
} Progress;

/* Raises 25000 at an isolation level that would not see what it waits for. */
extern void wait_require_new_snapshots(void);

extern Progress wait_current_progress(const text *tenant, const text *name, int32 version);

/* Returns the head: past the offset, or as it is at the timeout. An event_id is checked, for LM011.
 */
extern int64 wait_for_events(const text *tenant, int64 after_offset, const pg_uuid_t *event_id,
							 long milliseconds);

extern bool wait_for_projection(const text *tenant, const text *name, int32 version, int64 offset,
								const pg_uuid_t *event_id, long milliseconds);

#endif
