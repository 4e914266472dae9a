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
	WAKEUP_RUNNERS, /* these two are by database, with a NULL tenant */
	WAKEUP_CONSUMERS
} WakeupTopic;

extern void wakeup_init(void);

/* In milliseconds: how often a waiting session looks again. */
extern int wakeup_recheck_interval;

/* For runners, it also has the launcher send a worker if the database has none. */
extern void wakeup_at_commit(WakeupTopic topic, const text *tenant);

/* Wakes the runners, but only if the hook says that this database has work for any. */
extern void wakeup_runners_at_commit(void);
extern bool (*wakeup_needs_runners_hook)(void);

/* For a topic that is by database. After wakeup_attach it cannot fail. */
extern void wakeup_attach(void);
extern void wakeup_now(WakeupTopic topic);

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

#endif
