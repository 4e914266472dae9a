/*
 * give_way.h
 *		Runs work that gives up its locks rather than wait for another while it holds them.
 */
#ifndef EVENTLOOM_GIVE_WAY_H
#define EVENTLOOM_GIVE_WAY_H

/*
 * Calls `lock`, which may wait, and then `work`, in a subtransaction. If `work`
 * must wait for a lock, both are rolled back, and repeated once that lock is free.
 * Each attempt waits longer before it gives way, and the 32nd does not give way.
 */
extern void give_way_run(void (*lock)(void *state), void (*work)(void *state), void *state);

#endif
