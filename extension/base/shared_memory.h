/*
 * shared_memory.h
 *		Named regions of shared memory that need no preloading.
 */
#ifndef EVENTLOOM_SHARED_MEMORY_H
#define EVENTLOOM_SHARED_MEMORY_H

/*
 * Maps the region for the rest of the process's life; call it once a process.
 * The first caller in the cluster creates it, zeroed, and runs `initialize`
 * (which may be NULL). It can fail, so commit callbacks must not call it.
 *
 * During an upgrade, sessions with two releases of the library run side by side
 * and must share their regions. So `layout` is not the current release, but the
 * one that last changed the region's structure.
 */
extern void *shared_memory_attach(const char *name, const char *layout, Size size,
								  void (*initialize)(void *region));

#endif
