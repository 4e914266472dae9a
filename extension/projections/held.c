/*
 * held.c
 *		Tells whether a projection has set an event's stream aside.
 *
 * A few held streams are read at once. Among many, each stream is looked up when it is met.
 */
#include "postgres.h"

#include "fmgr.h"

#include "base/name_map.h"
#include "projections/held.h"
#include "store/privileged.h"

#define FEW 200
#define MOST_REMEMBERED 20000

struct Held
{
	const text *tenant;
	const Projection *projection;
	NameMap *offsets;
	int count;
	bool complete;
	MemoryContext memory;
};

static void
remember(Held *held, const text *stream, int64 from_offset)
{
	MemoryContext caller = MemoryContextSwitchTo(held->memory);
	int64 *offset = palloc(sizeof(int64));

	*offset = from_offset;
	name_map_put(held->offsets, name_copy(stream), offset);
	held->count++;
	MemoryContextSwitchTo(caller);
}

static void
remember_row(void *held, Datum *values, bool *nulls)
{
	remember(held, DatumGetTextPP(values[0]), DatumGetInt64(values[1]));
}

Held *
held_load(const text *tenant, const Projection *projection)
{
	static Statement some = {"SELECT * FROM eventloom._some_held($1, $2, $3, $4)"};
	Held *held = palloc(sizeof(Held));

	*held = (Held){tenant, projection, name_map_create(8), .memory = CurrentMemoryContext};
	privileged_rows(&some, ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection), INT4_ARGUMENT(FEW)),
					remember_row, held);
	held->complete = held->count < FEW;
	return held->count > 0 ? held : NULL;
}

bool
held_has(Held *held, const text *stream, int64 tenant_offset)
{
	static Statement one = {"SELECT eventloom._held_from($1, $2, $3, $4)"};
	const int64 *known = held != NULL ? name_map_get(held->offsets, stream) : NULL;
	NullableDatum found;
	int64 from_offset;

	if (known != NULL || held == NULL || held->complete)
		return known != NULL && *known <= tenant_offset;
	found = privileged_value(
		&one, ARGUMENTS(PROGRESS_ARGUMENTS(held->tenant, held->projection), TEXT_ARGUMENT(stream)));
	from_offset = found.isnull ? PG_INT64_MAX : DatumGetInt64(found.value);
	if (held->count < MOST_REMEMBERED)
		remember(held, stream, from_offset);
	return from_offset <= tenant_offset;
}
