/*
 * route.h
 *		Passes a call to the database that eventloom_router has placed a tenant in.
 */
#ifndef EVENTLOOM_ROUTE_H
#define EVENTLOOM_ROUTE_H

#include "store/privileged.h"

/*
 * Runs a statement that calls a PL/Proxy function. The first argument, the
 * cluster, is filled in here; the second is the tenant. A call that waits on
 * purpose gets that much longer than its server's timeout.
 */
extern void route_call(Statement *statement, Argument *arguments, long wait_milliseconds,
					   RowCallback callback, void *state);

#endif
