/*
 * worker.h
 *		A background worker that runs one database's async projections and timers.
 */
#ifndef EVENTLOOM_WORKER_H
#define EVENTLOOM_WORKER_H

#include <signal.h>

#include "datatype/timestamp.h"
#include "postmaster/bgworker.h"

/* Asks a worker to leave after its current round. */
#define WORKER_LEAVE_SIGNAL SIGUSR2

typedef enum WorkerKind
{
	WORKER_VISITING, /* a database's first, which nothing there has asked for */
	WORKER_WOKEN,	 /* its first, after a commit that did */
	WORKER_FURTHER
} WorkerKind;

/* Other work for a database's first worker. */
typedef struct WorkerChores
{
	bool (*are_needed)(bool woken); /* asked in a transaction, every second */
	TimestampTz (*do_some)(void);	/* outside one; returns when there is more */
} WorkerChores;

extern WorkerChores worker_chores_hook;

/* NULL if the server has no free slot. */
extern BackgroundWorkerHandle *worker_start(Oid database, WorkerKind kind);

#endif
