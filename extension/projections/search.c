/*
 * search.c
 *		Goes through the tenants in which a consumer may have work, of those that its role may use.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/name_map.h"
#include "projections/finder.h"
#include "projections/search.h"
#include "tenancy/scope.h"

#define PAGE 32

struct Search
{
	const Projection *projection;
	NameMap *among;
	bool is_limited; /* by grants */
	WakeupTicket ticket;
	MemoryContext scratch;

	/* A role with one tenant needs no list. While it waits, it looks again after a post. */
	text *only_tenant;
	TimestampTz posted;
	TimestampTz next_look;

	Finding finding;
	bool has_insisted;
	int left; /* bounds a pass, while others keep putting tenants last */
	int64 place;
	int count;
	int next;
	Visit page[PAGE];
	List *unlisted;
};

static NameMap *
map_tenants(ArrayType *array)
{
	Datum *names;
	bool *nulls;
	int count;
	NameMap *map;

	deconstruct_array(array, TEXTOID, -1, false, TYPALIGN_INT, &names, &nulls, &count);
	map = name_map_create(count);
	for (int i = 0; i < count; i++)
		if (!nulls[i])
			name_map_put(map, DatumGetTextPP(names[i]), map);
	return map;
}

static void
start_with_only_tenant(Search *search)
{
	Visit *visit = search->page;
	TimestampTz now = GetCurrentTimestamp();

	(void) finder_open(search->projection);
	*visit = (Visit){agenda_key(search->projection->name, search->projection->version)};
	text_to_cstring_buffer(search->only_tenant, visit->tenant, sizeof(visit->tenant));
	agenda_look_up(visit);
	search->count = now >= search->next_look || visit->posted > search->posted;
	if (search->count > 0)
		search->next_look = TimestampTzPlusMilliseconds(now, wakeup_recheck_interval);
	search->posted = visit->posted;
	search->finding = (Finding){visit->key, true, .next_time = search->next_look};
}

static void
start_pass(Search *search, bool insist)
{
	MemoryContext caller = MemoryContextSwitchTo(search->scratch);

	search->ticket = wakeup_ticket(WAKEUP_CONSUMERS, NULL);
	search->has_insisted = insist;
	search->place = search->count = search->next = search->left = 0;
	if (search->only_tenant != NULL)
		start_with_only_tenant(search);
	else
	{
		search->finding = finder_update(search->projection, insist);
		search->left = 2 * search->finding.length;
	}
	MemoryContextSwitchTo(caller);
	MemoryContextReset(search->scratch);
}

Search *
search_begin(const Projection *projection, ArrayType *among)
{
	Search *search = palloc0(sizeof(Search));
	Oid grantee;

	search->projection = projection;
	search->among = among != NULL ? map_tenants(among) : NULL;
	search->only_tenant = scope_range(&grantee);
	search->is_limited = OidIsValid(grantee);
	search->scratch =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom search", ALLOCSET_DEFAULT_SIZES);
	start_pass(search, false);
	return search;
}

static bool
may_use(Search *search, const Visit *visit)
{
	MemoryContext caller = MemoryContextSwitchTo(search->scratch);
	text *tenant = cstring_to_text(visit->tenant);
	bool may = (search->among == NULL || name_map_get(search->among, tenant) != NULL) &&
			   (!search->is_limited || scope_allows(tenant));

	MemoryContextSwitchTo(caller);
	MemoryContextReset(search->scratch);
	return may;
}

static bool
turn_page(Search *search)
{
	search->next = 0;
	search->count =
		search->left <= 0 ? 0 : agenda_peek(search->finding.key, search->place, search->page, PAGE);
	search->left = search->count == PAGE ? search->left - PAGE : 0;
	if (search->count > 0)
		search->place = search->page[search->count - 1].place;
	return search->count > 0;
}

/* What even a new list cannot hold is read from the tables. */
static bool
next_unlisted(Search *search, Visit *visit)
{
	if (search->unlisted == NIL)
		return false;
	*visit = (Visit){search->finding.key};
	text_to_cstring_buffer(llast(search->unlisted), visit->tenant, sizeof(visit->tenant));
	search->unlisted = list_delete_last(search->unlisted);
	return true;
}

static bool
next_of_any_role(Search *search, Visit *visit)
{
	while (search->next == search->count && !turn_page(search))
	{
		if (search->finding.complete)
			return next_unlisted(search, visit);
		if (!search->has_insisted)
			start_pass(search, true);
		else
		{
			search->unlisted = finder_tenants(search->projection, GetCurrentTimestamp());
			search->finding.complete = true;
		}
	}
	*visit = search->page[search->next++];
	return true;
}

bool
search_next(Search *search, Visit *visit)
{
	while (next_of_any_role(search, visit))
	{
		CHECK_FOR_INTERRUPTS();
		if (may_use(search, visit))
			return true;
	}
	return false;
}

void
search_again(Search *search, TimestampTz deadline)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz until = Min(deadline, TimestampTzPlusMilliseconds(now, wakeup_recheck_interval));

	if (search->finding.next_time > now)
		until = Min(until, search->finding.next_time);
	wakeup_sleep(search->ticket, TimestampDifferenceMilliseconds(now, until));
	start_pass(search, false);
}
