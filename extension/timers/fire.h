/*
 * fire.h
 *		Appends the events of a tenant's due timers.
 */
#ifndef EVENTLOOM_FIRE_H
#define EVENTLOOM_FIRE_H

#include "commit/visit.h"

/*
 * Fires some, and records a failure. It needs a READ COMMITTED transaction of its
 * own, with all constraints immediate, which the runner then commits.
 */
extern VisitResult fire_batch(Visit *visit);

/* Fires some in the caller's transaction, and raises a failure. Returns how many. */
extern int fire_now(const text *tenant);

/* Whether the tenant has one to fire that was scheduled and due by then. */
extern bool fire_is_owed(const text *tenant, TimestampTz moment);

#endif
