/*
 * remote.h
 *		eventloom_router's conversation with another database.
 */
#ifndef EVENTLOOM_REMOTE_H
#define EVENTLOOM_REMOTE_H

/* Runs work that opens the administrator's dblink connection, and closes that whatever happens. */
extern void remote_converse(void (*work)(void *state), void *state);

#endif
