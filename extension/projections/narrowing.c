/*
 * narrowing.c
 *		Runs a handler as far as it will go, and finds the event at which it fails.
 *
 * Many events share a subtransaction. If a call fails, or meets a lock, that is rolled
 * back and the events before the call are handled again. An array that fails is halved
 * until one event is left, or until all of its parts have passed.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "projections/narrowing.h"

static void
run_handler(void *run)
{
	handler_run(run, GetActiveSnapshot());
}

/* An earlier process ended in this stretch. Returns that as a failure, if it is known where. */
static ErrorData *
heed_fatal(HandlerRun *run, int64 position)
{
	if (position < 0 && -position > run->reached)
		run->one_by_one = true;
	if (position <= run->reached || position > run->up_to)
		return NULL;
	run->up_to = position - 1;
	return visit_fatal_error();
}

ErrorData *
narrowing_run(HandlerRun *run, Visit *visit)
{
	ErrorData *failure = heed_fatal(run, visit->setback.fatal_at);
	int64 suspect = 0; /* the end of an array that has failed */

	while (run->reached < run->up_to)
	{
		int64 start = run->reached;
		ErrorData *error = visit_try(visit, run_handler, run, &run->position);
		int64 first = Min(run->first != 0 ? run->first : run->reached + 1, run->up_to);

		if (error == NULL && run->reached < run->up_to)
			return NULL;
		if (error == NULL && (run->has_tenant || run->reached >= suspect))
			break;
		if (error == NULL)
		{
			run->up_to += (suspect - run->reached + 1) / 2;
			continue;
		}

		run->reached = start;
		run->deadline = 0;
		failure = NULL;
		suspect = 0;
		if (visit_gave_way(visit) || run->last <= first)
		{
			failure = visit_gave_way(visit) ? NULL : error;
			run->up_to = first - 1;
		}
		else if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		{
			/* Each half would hang again, and take another cancel. */
			run->one_by_one = true;
			run->up_to = run->last;
		}
		else
		{
			suspect = run->last;
			run->up_to = first + (suspect - first) / 2;
		}
	}
	return failure;
}
