/*
 * inline.c
 *		Projections that run inside the append.
 *
 * A handler or a trigger may itself append. If that ran the projections at
 * once, they would see its events before the rest of the outer batch. So only
 * the outermost append runs them, until the log stops growing.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "base/name.h"
#include "projections/handler.h"
#include "projections/inline.h"
#include "projections/visibility.h"
#include "store/event_reader.h"

#define MAX_ROUNDS 100

/* The tenant of the outer append that will run the projections. */
static const text *projecting;

static void
catch_up(const text *tenant, int64 reached)
{
	List *projections = projections_list(PROJECTION_INLINE);
	int64 head;

	for (int round = 1; (head = event_reader_head_offset(tenant, SnapshotSelf, NULL)) > reached;
		 round++)
	{
		ListCell *cell;

		if (round > MAX_ROUNDS)
			ereport(ERROR, (errcode(ERRCODE_STATEMENT_TOO_COMPLEX),
							errmsg("inline projections have appended %d times in answer to their "
								   "own events",
								   MAX_ROUNDS),
							errhint("Give the projection that appends a list of types.")));
		foreach(cell, projections)
			handler_run(&(HandlerRun){lfirst(cell), tenant, reached, head}, SnapshotSelf);
		reached = head;
	}
}

void
inline_project(const text *tenant, int64 head, void (*work)(void *state), void *state)
{
	const text *outer = projecting;

	if (!projections_exist(PROJECTION_INLINE) || (outer != NULL && name_equals(outer, tenant)))
	{
		work(state);
		return;
	}
	visibility_require_read_models(tenant, head);
	projecting = tenant;
	PG_TRY();
	{
		work(state);
		catch_up(tenant, head);
	}
	PG_FINALLY();
	{
		projecting = outer;
	}
	PG_END_TRY();
}

static void
run_history(void *run)
{
	handler_run(run, SnapshotSelf);
}

void
inline_build(const text *tenant, const Projection *projection, int64 after)
{
	HandlerRun run = {projection, tenant, after,
					  event_reader_head_offset(tenant, SnapshotSelf, NULL)};

	inline_project(tenant, run.up_to, run_history, &run);
}
