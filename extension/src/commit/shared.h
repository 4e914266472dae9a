/*
 * shared.h
 *		Named regions of shared memory that need no preloading.
 */
#ifndef EVENTLOOM_SHARED_H
#define EVENTLOOM_SHARED_H

/*
 * Maps the region for the rest of the process's life; call it once a process.
 * The first caller in the cluster creates it, zeroed, and runs `initialize`
 * (which may be NULL). It can fail, so commit callbacks must not call it.
 */
extern void *shared_attach(const char *name, Size size, void (*initialize)(void *region));

#endif
