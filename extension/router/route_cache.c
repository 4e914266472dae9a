/*
 * route_cache.c
 *		Where eventloom_router has placed a tenant.
 *
 * The look-up would be a quarter of the router's work, so sessions cache it.
 * Triggers on the two tables send the invalidations.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "router/route_cache.h"
#include "store/catalog.h"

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

/* The function is STABLE, so it reads with the snapshot that is active when it is called. */
static Route
read_route(const text *tenant)
{
	/* A call that waits for a move comes here a hundred times a second. */
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom route", ALLOCSET_SMALL_SIZES);
	MemoryContext outer = MemoryContextSwitchTo(work);
	Route route;
	HeapTupleHeader row;
	Oid function;
	Oid caller;
	int context;
	bool null;

	/* Refuses a schema that this library does not know. */
	(void) catalog_storage_format();

	/* After an error, the abort of the transaction or subtransaction restores the caller. */
	GetUserIdAndSecContext(&caller, &context);
	SetUserIdAndSecContext(BOOTSTRAP_SUPERUSERID, context | SECURITY_LOCAL_USERID_CHANGE);
	function = LookupFuncName(list_make2(makeString("eventloom_router"), makeString("_route")), 1,
							  (Oid[]){TEXTOID}, false);
	PushActiveSnapshot(GetLatestSnapshot());
	row = DatumGetHeapTupleHeader(
		OidFunctionCall1Coll(function, DEFAULT_COLLATION_OID, PointerGetDatum(tenant)));
	PopActiveSnapshot();
	SetUserIdAndSecContext(caller, context);

	namestrcpy(&route.cluster, TextDatumGetCString(GetAttributeByNum(row, 1, &null)));
	route.timeout_seconds = DatumGetInt32(GetAttributeByNum(row, 2, &null));
	route.switching = DatumGetBool(GetAttributeByNum(row, 3, &null));
	MemoryContextSwitchTo(outer);
	MemoryContextDelete(work);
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

static void
refresh_cache(void)
{
	AcceptInvalidationMessages();
	if (stale || hash_get_num_entries(cache) >= MAX_CACHED)
		reset_cache();
}

Route
route_cache_look_up(const text *tenant)
{
	char key[MAX_TENANT_BYTES + 1];
	Route route;

	refresh_cache();
	route = read_route(tenant);
	text_to_cstring_buffer(tenant, key, sizeof(key));
	((CachedRoute *) hash_search(cache, key, HASH_ENTER, NULL))->route = route;
	return route;
}

Route
route_cache_get(const text *tenant)
{
	CachedRoute *cached;

	refresh_cache();
	cached = hash_search(cache, text_to_cstring(tenant), HASH_FIND, NULL);
	return cached != NULL ? cached->route : route_cache_look_up(tenant);
}
