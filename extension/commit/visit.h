/*
 * visit.h
 *		Runs users' code for one tenant of the agenda, so that it cannot hold up the others.
 */
#ifndef EVENTLOOM_VISIT_H
#define EVENTLOOM_VISIT_H

#include "commit/agenda.h"

typedef enum VisitResult
{
	VISIT_DONE,	   /* the tenant has no work now */
	VISIT_PARTIAL, /* it got somewhere, if only to a failure, and may have more */
	VISIT_BUSY	   /* others have the work, or a lock that it needs */
} VisitResult;

/*
 * Runs the work in a subtransaction, and returns its error or NULL. If the work meets
 * a lock, it is undone, and the visit's setback names the lock. If the process ends
 * meanwhile, the next visitor finds *position there. A cancel that is meant for a
 * session's CALL is raised.
 */
extern ErrorData *visit_try(Visit *visit, void (*work)(void *state), void *state,
							const int64 *position);

static inline bool
visit_gave_way(const Visit *visit)
{
	return visit->setback.lock.mode != NoLock;
}

/* Whether the lock that the last visitor gave way to is still taken. If not, it is forgotten. */
extern bool visit_is_blocked(Visit *visit);

/* Stands for the end of a process. */
extern ErrorData *visit_fatal_error(void);

#endif
