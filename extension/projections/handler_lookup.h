/*
 * handler_lookup.h
 *		Finds the function that a handler's name stands for.
 */
#ifndef EVENTLOOM_HANDLER_LOOKUP_H
#define EVENTLOOM_HANDLER_LOOKUP_H

#include "projections/projections.h"

extern Oid handler_lookup_envelope_type(void);

/* One that the current role may call. Of two with the name, it is the one for a single envelope. */
extern Oid handler_lookup(text *name, bool *takes_array);

/* Raises an error unless the projection's role exists and may call its handler, if it has one. */
extern void handler_lookup_as_owner(const Projection *projection);

extern bool handler_lookup_has_owner(const Projection *projection);
extern void handler_lookup_refuse_orphan(const Projection *projection) __attribute__((noreturn));

#endif
