/*
 * upcast.h
 *		Takes a stored event through the upcasters of its type.
 */
#ifndef EVENTLOOM_UPCAST_H
#define EVENTLOOM_UPCAST_H

#include "store/event.h"

/* An EnvelopeHook. */
extern const Event *upcast(const Event *stored, Event *room);

/* Whether an upcaster rewrites the data of this type. */
extern bool upcast_has_function(const text *type);

/* The function that a name stands for, which the current role must be allowed to call. */
extern Oid upcast_lookup(text *name);

#endif
