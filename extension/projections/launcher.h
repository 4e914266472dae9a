/*
 * launcher.h
 *		The background worker that gives databases their projection workers.
 */
#ifndef EVENTLOOM_LAUNCHER_H
#define EVENTLOOM_LAUNCHER_H

/* Registers the launcher if the library is being preloaded. */
extern void launcher_init(void);

#endif
