/*
 * wakeup.h
 *		Tells waiting sessions and projection runners of commits.
 *
 * All of it is a hint: COMMIT PREPARED, logical replication and a standby's
 * replay tell nobody, nor does a session that found no shared memory. So whoever
 * waits must also look again from time to time.
 */
#ifndef EVENTLOOM_WAKEUP_H
#define EVENTLOOM_WAKEUP_H

typedef enum WakeupTopic
{
	WAKEUP_EVENTS,
	WAKEUP_CHECKPOINTS,
	WAKEUP_RUNNERS /* waited for by database, with a NULL tenant */
} WakeupTopic;

extern void wakeup_init(void);

/* In milliseconds: how often a waiting session looks again. */
extern int wakeup_recheck_interval;

/* For runners, a NULL tenant means all. */
extern void wakeup_at_commit(WakeupTopic topic, const text *tenant);

/* The same for runners, but only if the hook says that this database has work for any. */
extern void wakeup_runners_at_commit(const text *tenant);
extern bool (*wakeup_needs_runners_hook)(void);

/*
 * To wait without missing a commit: take a ticket, test the condition, then
 * sleep. The sleep ends at once if there has been a commit since the ticket.
 */
typedef struct WakeupTicket
{
	struct Channel *channel;
	uint32 seen;
} WakeupTicket;

extern WakeupTicket wakeup_ticket(WakeupTopic topic, const text *tenant);
extern void wakeup_sleep(WakeupTicket ticket, long milliseconds);

/* A sleep that only a signal ends early. */
extern void wakeup_nap(long milliseconds);

/* The position from which wakeup_read_tenants reports what is committed from now on. */
extern uint64 wakeup_ring_end(void);

/*
 * Reports the tenants of this database that runners were woken for after
 * *position, and advances it. Returns false if it cannot name them all.
 */
extern bool wakeup_read_tenants(uint64 *position, void (*report)(void *state, const char *tenant),
								void *state);

#endif
