/*
 * agenda.h
 *		For each projection, and for the timers, the tenants that may have work now.
 *
 * The lists are in shared memory, and are hints: a tenant on a list may have no
 * work. But a complete list has every tenant that does, because of two rules.
 * A transaction that may make work posts the tenant when it ends (posts.h). And a
 * visitor takes a tenant off only if there has been no post since it began to look.
 *
 * A list is incomplete when it is new, or has lost tenants for lack of room. A sweep
 * of the tables completes it. Work that is due later is not listed until then.
 */
#ifndef EVENTLOOM_AGENDA_H
#define EVENTLOOM_AGENDA_H

#include "datatype/timestamp.h"

#include "base/give_way.h"
#include "base/name.h"
#include "commit/wakeup.h"

/* Names a list of a database, or several of them. */
typedef uint64 AgendaKey;

#define AGENDA_EVERY_LIST 0
#define AGENDA_PROJECTIONS 1
#define AGENDA_TIMERS 2

extern AgendaKey agenda_key(const text *name, int32 version);

/* What has happened to the last visitors. */
typedef struct Setback
{
	LockWait lock;	/* that the last one gave way to */
	int give_ways;	/* in a row */
	int64 fatal_at; /* where a process ended: a position, below 0 if it is not exact; or 0 */
} Setback;

#define SOMEWHERE (-1)

/* A copy of a list's entry. */
typedef struct Visit
{
	AgendaKey key;
	TimestampTz posted; /* 0 if the tenant is not on the list */
	int64 place;		/* rises along the list */
	Setback setback;
	char tenant[MAX_TENANT_BYTES + 1];
} Visit;

/* What finder.c keeps with a list. */
typedef struct Upkeep
{
	TimestampTz swept;		 /* the list has the work that was committed before this */
	int64 sweep_cost;		 /* in microseconds of processor time */
	TimestampTz next_repair; /* the earliest sweep that an incomplete list is to cause */
	TimestampTz due_seen;	 /* work that was due by then has been listed */
	TimestampTz next_look;	 /* for work that has become due */
	TimestampTz first_due;	 /* after due_seen; 0 if there is none */
	TimestampTz next_check;	 /* of the rest, which is about writers that post nothing */
	TimestampTz prepared_since;
	int64 unknown_prepared;
	bool subscribed;
} Upkeep;

typedef struct ListState
{
	TimestampTz now; /* later than every post so far */
	bool complete;
	int length;
	Upkeep upkeep;
} ListState;

extern void agenda_init(void);

/* Maps the lists, if the server has the memory. After it, agenda_deliver cannot fail. */
extern bool agenda_attach(void);

/*
 * Finds or makes a list. `store` tells one installation of the extension from the next.
 * Posts wake those who wait for `topic`. The functions below ignore a list that has gone.
 */
extern ListState agenda_open(AgendaKey key, Oid store, WakeupTopic topic);

/* Calls `change` under the lists' lock. */
extern void agenda_keep_up(AgendaKey key, void (*change)(Upkeep *upkeep, const Upkeep *values),
						   const Upkeep *values);

/*
 * Puts a tenant on lists. An empty name stands for all, and makes them incomplete.
 * `timed`: work may have been set for a later time. Returns the topics to wake, as bits.
 */
extern int agenda_deliver(Oid database, AgendaKey key, const char *tenant, bool timed);

/* Puts a tenant on one list of this database, at once. */
extern void agenda_add(AgendaKey key, const char *tenant);

/* The first tenant that is not put off. It is put off for a while, so that others pass it by. */
extern bool agenda_take(AgendaKey key, Visit *visit);

/* Copies up to `most` tenants that are not put off and whose place is after the one given. */
extern int agenda_peek(AgendaKey key, int64 after, Visit *visits, int most);

/* Brings a visit up to date with the list's entry for its key and tenant. */
extern void agenda_look_up(Visit *visit);

/*
 * These end a visit. The first two are for what it saw committed, and do nothing
 * if it may have missed a post. The third puts the tenant last, with the visit's setback.
 */
extern void agenda_drop(const Visit *visit);
extern void agenda_await_post(const Visit *visit, TimestampTz at_latest);
extern void agenda_return(const Visit *visit, TimestampTz not_before);

/* When the next tenant of a list is to be visited; DT_NOEND if it is empty. */
extern TimestampTz agenda_next_time(AgendaKey key);

/* When a database needs a worker again, as its last one has said; 0 for never. */
extern void agenda_request_worker(TimestampTz at);
extern TimestampTz agenda_worker_requested(Oid database);

#endif
