/*
 * held.h
 *		Tells whether a projection has set an event's stream aside.
 */
#ifndef EVENTLOOM_HELD_H
#define EVENTLOOM_HELD_H

#include "projections/projections.h"

typedef struct Held Held;

/* It lives in the current memory context, and stays right while the caller has the checkpoint. */
extern Held *held_load(const text *tenant, const Projection *projection);

/* A NULL `held` has no streams. */
extern bool held_has(Held *held, const text *stream, int64 tenant_offset);

#endif
