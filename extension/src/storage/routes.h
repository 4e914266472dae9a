/*
 * routes.h
 *		Where eventloom_router has placed a tenant.
 */
#ifndef EVENTLOOM_ROUTES_H
#define EVENTLOOM_ROUTES_H

typedef struct Route
{
	NameData cluster; /* PL/Proxy's name for the database */
	int timeout_seconds;
	bool switching; /* a move may have fenced it */
} Route;

/* Both raise LM005 for a tenant that is not placed. In the cached one, `switching` may be old. */
extern Route routes_look_up(const text *tenant);
extern Route routes_cached(const text *tenant);

#endif
