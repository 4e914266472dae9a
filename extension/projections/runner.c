/*
 * runner.c
 *		Gives turns to the tenants on the agenda's lists for async projections and timers.
 *
 * The lists take turns, and so do the tenants on each, for one short batch. So neither a
 * busy tenant nor a new projection starves the rest. Any number of runners share the lists.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "projections/finder.h"
#include "projections/runner.h"
#include "projections/turn.h"
#include "store/catalog.h"

#define ROUND_MILLISECONDS 250

typedef struct Source
{
	const Projection *projection;
	Finding finding;
} Source;

List *
runner_sources(void)
{
	List *sources = projections_list(PROJECTION_ASYNC);

	return catalog_storage_format() == STORAGE_FORMAT_0_1 ? sources : lappend(sources, NULL);
}

static int
find_work(Source **sources)
{
	MemoryContext round = CurrentMemoryContext;
	int count = 0;

	turn_begin();
	if (turn_lock_extension())
	{
		MemoryContext transaction = MemoryContextSwitchTo(round);
		List *projections = runner_sources();
		ListCell *cell;

		*sources = palloc(sizeof(Source) * list_length(projections));
		MemoryContextSwitchTo(transaction);
		foreach(cell, projections)
			(*sources)[count++] = (Source){lfirst(cell), finder_update(lfirst(cell), false)};
	}
	turn_commit();
	return count;
}

/* False if the list has nobody to visit. */
static bool
visit_next(const Source *source)
{
	Outlook outlook = {PG_INT64_MAX};
	Visit visit;

	if (!agenda_take(source->finding.key, &visit))
		return false;
	switch (turn_take(&visit, source->projection, &outlook))
	{
		case VISIT_DONE:
			agenda_drop(&visit);
			break;
		case VISIT_PARTIAL:
			agenda_return(&visit, 0);
			break;
		case VISIT_BUSY:
			agenda_return(&visit, turn_next_probe(source->finding.length));
			break;
	}
	return true;
}

TimestampTz
runner_round(void)
{
	static unsigned int next; /* so that a round does not always begin with the same list */
	MemoryContext round =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom round", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(round);
	Source *sources = NULL;
	int count = find_work(&sources);
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), ROUND_MILLISECONDS);
	TimestampTz next_time = DT_NOEND;

	for (int i = 0; i < count; i++)
		next_time = Min(next_time, sources[i].finding.next_time);
	for (int idle = 0; idle < count && GetCurrentTimestamp() < deadline;)
		idle = visit_next(&sources[next++ % count]) ? 0 : idle + 1;
	for (int i = 0; i < count; i++)
	{
		TimestampTz listed = agenda_next_time(sources[i].finding.key);

		next_time = Min(next_time, listed);
	}

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(round);
	return next_time;
}
