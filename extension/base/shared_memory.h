/*
 * shared_memory.h
 *		Named regions of shared memory, with or without preloading.
 */
#ifndef EVENTLOOM_SHARED_MEMORY_H
#define EVENTLOOM_SHARED_MEMORY_H

#include "datatype/timestamp.h"

/*
 * Declare it static, with the first four members set. The first process to
 * need the region creates it, zeroed, and runs `initialize`.
 *
 * During an upgrade, sessions with two releases of the library run side by side
 * and must share their regions. So `layout` is not the current release, but the
 * one that last changed the region's structure.
 */
typedef struct SharedRegion
{
	const char *name;
	const char *layout;
	Size size;
	void (*initialize)(void *address);

	void *address;
	TimestampTz failed_at;
	struct SharedRegion *next_reserved;
} SharedRegion;

/* Call it when the library loads. If that is a preload, the region can never be lacking. */
extern void shared_memory_reserve(SharedRegion *region);

/*
 * Maps the region for the rest of the process's life. Returns NULL if the
 * server has no memory for it; a later call may succeed. Hold no lightweight
 * lock, and do not call it after a commit, when nothing may fail.
 */
extern void *shared_memory_try_attach(SharedRegion *region);

/*
 * The same, but in place of NULL it returns a region of this process's own. So
 * the contents must be hints, which others can do without. Call it once.
 */
extern void *shared_memory_attach(SharedRegion *region);

#endif
