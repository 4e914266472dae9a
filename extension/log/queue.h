/*
 * queue.h
 *		The transaction's commands that wait for its commit.
 *
 * A rollback to a savepoint removes the commands that were added since, and puts
 * back those that were taken since. What is returned is in the caller's memory.
 */
#ifndef EVENTLOOM_QUEUE_H
#define EVENTLOOM_QUEUE_H

#include "nodes/pg_list.h"

#include "log/queued.h"

/* What is known of a stream's version after a command, should that be stored. */
typedef struct Forecast
{
	int64 at_least;
	bool exact;
} Forecast;

extern void queue_init(void);

/* False only if nothing waits. It costs no look-up. */
extern bool queue_is_in_use(void);

extern void queue_add(const Queued *queued, Forecast forecast);

/* Of the last command that waits for the stream. False if none does. */
extern bool queue_find_stream(const text *tenant, const text *stream, Forecast *forecast);

/* The waiting command with this id. False if there is none. */
extern bool queue_find_append_id(text *tenant, const text *append_id, Queued *queued);

/* The tenants that have waiting commands, in byte order. */
extern List *queue_tenants(void);

/*
 * Takes the tenant's waiting commands, in order, and passes each to `store` in a
 * memory context of its own. Called again from within `store`, it does nothing.
 */
extern void queue_take(const text *tenant, void (*store)(Queued *queued));

/* Before a commit, once nothing waits. */
extern void queue_close(void);

#endif
