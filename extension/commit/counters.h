/*
 * counters.h
 *		Activity counters of the current database, since the server started.
 */
#ifndef EVENTLOOM_COUNTERS_H
#define EVENTLOOM_COUNTERS_H

typedef enum Counter
{
	COUNTER_APPENDS,
	COUNTER_EVENTS,
	COUNTER_RETRIES,
	COUNTER_CONFLICTS,
	COUNTER_LOCK_WAIT_MICROSECONDS,
	COUNTER_GROUP_COMMITS,
	COUNTER_PROJECTION_WAKEUPS,
	COUNTER_COUNT
} Counter;

extern void counters_init(void);

/* Finds this database's counters. After it, counters_add cannot fail. */
extern void counters_attach(void);
extern void counters_add(Counter counter, uint64 amount);
extern uint64 counters_read(Counter counter);

/* Of any database; 0 if it has counted nothing. */
extern uint64 counters_read_database(Oid database, Counter counter);

#endif
