/*
 * crew.h
 *		The further workers of a database, which its first one starts and ends.
 */
#ifndef EVENTLOOM_CREW_H
#define EVENTLOOM_CREW_H

extern void crew_init(void);

/* Starts or dismisses workers to match the setting. */
extern void crew_muster(void);

/* Asks them all to leave. */
extern void crew_dismiss(void);

#endif
