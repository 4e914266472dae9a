/*
 * route_cache.h
 *		Where eventloom_router has placed a tenant.
 */
#ifndef EVENTLOOM_ROUTE_CACHE_H
#define EVENTLOOM_ROUTE_CACHE_H

typedef struct Route
{
	NameData cluster; /* the database's own foreign server */
	int timeout_seconds;
	bool switching; /* a move may have fenced it */
} Route;

/*
 * Both see the latest placement, whatever the transaction's snapshot, and raise LM005 for a
 * tenant that has none. In the cached one, `switching` may be old.
 */
extern Route route_cache_look_up(const text *tenant);
extern Route route_cache_get(const text *tenant);

#endif
