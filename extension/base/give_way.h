/*
 * give_way.h
 *		Runs work that gives up its locks rather than wait for another while it holds them.
 */
#ifndef EVENTLOOM_GIVE_WAY_H
#define EVENTLOOM_GIVE_WAY_H

#include "storage/lock.h"

/* A lock that work had to wait for. The mode is NoLock if there was none. */
typedef struct LockWait
{
	LOCKTAG tag;
	LOCKMODE mode;
} LockWait;

/*
 * Calls `lock`, which may wait, and then `work`, in a subtransaction. If `work`
 * must wait for a lock, both are rolled back, and repeated once that lock is free.
 * Each attempt waits longer before it gives way, and the 32nd does not give way.
 */
extern void give_way_run(void (*lock)(void *state), void (*work)(void *state), void *state);

/*
 * One attempt, which gives way once it has waited for about that long. Returns
 * NULL, or the error that undid the work. If that was giving way, *wait tells to what.
 */
extern ErrorData *give_way_try(void (*work)(void *state), void *state, int milliseconds,
							   LockWait *wait);

/* Whether asking for the lock would still mean waiting. */
extern bool give_way_is_taken(const LockWait *wait);

#endif
