/*
 * on_commit.h
 *		Stores the queued commands inside COMMIT or PREPARE TRANSACTION.
 */
#ifndef EVENTLOOM_ON_COMMIT_H
#define EVENTLOOM_ON_COMMIT_H

#include "log/queued.h"

/* Call it after group_commit_init, so that the events are stored before that decides. */
extern void on_commit_init(void);

/* Queues a command, unless it is a retry or is certain to fail. */
extern void on_commit_append(Queued *queued);

/* Queues a command that expects nothing. It is checked only when it is stored. */
extern void on_commit_append_unchecked(Queued *queued);

/* Stores the command at once, after those that are queued for its tenant. */
extern void on_commit_append_now(Queued *queued);

/* Whoever appends at once calls this first, so that a tenant's events keep the order of the calls.
 */
extern void on_commit_store_early(const text *tenant);

#endif
