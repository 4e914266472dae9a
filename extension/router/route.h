/*
 * route.h
 *		Passes a call to the database that eventloom_router has placed a tenant in.
 */
#ifndef EVENTLOOM_ROUTE_H
#define EVENTLOOM_ROUTE_H

#include "router/route_function.h"

/* A call that waits on purpose gets that much longer than its server's timeout. */
extern void route_call(const text *tenant, RemoteFunction *function, const Argument *arguments,
					   long wait_milliseconds, RowCallback callback, void *state);

/* Raises an error of the other database as it was raised there. */
extern void route_raise_remote(const Failure *failure);

/* For a call that commits there: refuses to seem part of a transaction here. */
extern void route_require_own_transaction(void);

#endif
