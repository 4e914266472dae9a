/*
 * route_cache.c
 *		Where eventloom_router has placed a tenant.
 *
 * The look-up would be a quarter of the router's work, so sessions cache it.
 * Triggers on the two tables send the invalidations.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"

#include "base/name.h"
#include "router/route_cache.h"
#include "store/privileged.h"

#define MAX_CACHED 10000

typedef struct CachedRoute
{
	char tenant[MAX_TENANT_BYTES + 1];
	Route route;
} CachedRoute;

static HTAB *cache;
static bool stale = true;
static Oid placements_table;
static Oid servers_table;

static void
keep_route(void *state, Datum *values, bool *nulls)
{
	Route *route = state;

	text_to_cstring_buffer(DatumGetTextPP(values[0]), NameStr(route->cluster), NAMEDATALEN);
	route->timeout_seconds = DatumGetInt32(values[1]);
	route->switching = DatumGetBool(values[2]);
}

Route
route_cache_look_up(const text *tenant)
{
	static Statement query = {"SELECT * FROM eventloom_router._route($1)"};
	Route route = {0};

	privileged_rows(&query, ARGUMENTS(TEXT_ARGUMENT(tenant)), keep_route, &route);
	return route;
}

static void
on_relation_change(Datum arg, Oid relation)
{
	stale |= !OidIsValid(relation) || relation == placements_table || relation == servers_table;
}

static void
reset_cache(void)
{
	Oid schema = get_namespace_oid("eventloom_router", false);
	HTAB *old = cache;

	placements_table = get_relname_relid("placements", schema);
	servers_table = get_relname_relid("servers", schema);
	cache =
		hash_create("eventloom routes", 64,
					&(HASHCTL){.keysize = MAX_TENANT_BYTES + 1, .entrysize = sizeof(CachedRoute)},
					HASH_ELEM | HASH_STRINGS);
	if (old == NULL)
		CacheRegisterRelcacheCallback(on_relation_change, (Datum) 0);
	hash_destroy(old);
	stale = false;
}

Route
route_cache_get(const text *tenant)
{
	const char *name = text_to_cstring(tenant);
	CachedRoute *cached;
	Route route;

	AcceptInvalidationMessages();
	if (stale || hash_get_num_entries(cache) >= MAX_CACHED)
		reset_cache();
	cached = hash_search(cache, name, HASH_FIND, NULL);
	if (cached != NULL)
		return cached->route;

	/* What an older snapshot shows may have been invalidated already. */
	route = route_cache_look_up(tenant);
	if (!IsolationUsesXactSnapshot())
		((CachedRoute *) hash_search(cache, name, HASH_ENTER, NULL))->route = route;
	return route;
}
