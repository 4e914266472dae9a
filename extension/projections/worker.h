/*
 * worker.h
 *		A background worker that runs one database's async projections.
 */
#ifndef EVENTLOOM_WORKER_H
#define EVENTLOOM_WORKER_H

#include <signal.h>

#include "postmaster/bgworker.h"

/* Asks a worker to leave after its current round. */
#define WORKER_LEAVE_SIGNAL SIGUSR2

/* NULL if the server has no free slot. `woken`: a commit there has asked for runners. */
extern BackgroundWorkerHandle *worker_start(Oid database, bool woken);

#endif
