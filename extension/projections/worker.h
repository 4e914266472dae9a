/*
 * worker.h
 *		A background worker that runs one database's async projections and timers.
 */
#ifndef EVENTLOOM_WORKER_H
#define EVENTLOOM_WORKER_H

#include <signal.h>

#include "postmaster/bgworker.h"

/* Asks a worker to leave after its current round. */
#define WORKER_LEAVE_SIGNAL SIGUSR2

typedef enum WorkerKind
{
	WORKER_VISITING, /* a database's first, which nothing there has asked for */
	WORKER_WOKEN,	 /* its first, after a commit that did */
	WORKER_FURTHER
} WorkerKind;

/* NULL if the server has no free slot. */
extern BackgroundWorkerHandle *worker_start(Oid database, WorkerKind kind);

#endif
