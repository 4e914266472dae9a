/*
 * catch_up.c
 *		Takes turns until the work that was there at the start is done.
 *
 * It keeps a queue of its own, with a target for each tenant, so that it ends while
 * writers go on. Workers may do some of the turns meanwhile.
 */
#include "postgres.h"

#include "lib/ilist.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "projections/catch_up.h"
#include "projections/finder.h"
#include "projections/runner.h"
#include "projections/turn.h"
#include "store/event_reader.h"

/* Further passes take what handlers append. */
#define MAX_PASSES 8

/* Where there are no workers, new events should not wait for the end of a long catch-up. */
#define SHARE_MILLISECONDS 250

typedef struct Task
{
	const Projection *projection; /* NULL for the timers, whose target is a time */
	Visit visit;
	Outlook outlook;
	TimestampTz not_before;
	TimestampTz blocked_since;
	dlist_node link;
} Task;

typedef struct Pass
{
	const CatchUp *request;
	dlist_head tasks;
	int64 count;
	bool progressed;
	int64 stuck;
} Pass;

static void
add_task(Pass *pass, const Projection *projection, const text *tenant, TimestampTz start)
{
	Task *task = palloc0(sizeof(Task));

	task->projection = projection;
	task->visit.key =
		projection != NULL ? agenda_key(projection->name, projection->version) : AGENDA_TIMERS;
	text_to_cstring_buffer(tenant, task->visit.tenant, sizeof(task->visit.tenant));
	task->outlook.target =
		projection != NULL ? event_reader_head_offset(tenant, GetActiveSnapshot(), NULL) : start;
	dlist_push_tail(&pass->tasks, &task->link);
	pass->count++;
}

static List *
find_sources(const CatchUp *request)
{
	Projection *projection;

	if (request->name == NULL)
		return runner_sources();
	projection = projections_find(PROJECTION_ASYNC, request->name, request->version);
	return projection != NULL ? list_make1(projection) : NIL;
}

static void
find_tasks(Pass *pass)
{
	MemoryContext memory = CurrentMemoryContext;
	const text *only_tenant = pass->request->tenant;
	TimestampTz start = GetCurrentTimestamp();
	ListCell *source;
	ListCell *tenant;

	turn_begin();
	MemoryContextSwitchTo(memory);
	foreach(source, turn_lock_extension() ? find_sources(pass->request) : NIL)
	{
		const Projection *projection = lfirst(source);

		(void) finder_open(projection);
		foreach(tenant, only_tenant != NULL
							? list_make1((text *) only_tenant)
							: finder_tenants(projection, projection != NULL ? DT_NOEND : start))
			add_task(pass, projection, lfirst(tenant), start);
	}
	turn_commit();
}

/* The end of a process is noted on the agenda, by whoever meets it and for whoever comes next. */
static VisitResult
take_turn(Task *task)
{
	Visit listed = {.key = task->visit.key};
	VisitResult result;

	strlcpy(listed.tenant, task->visit.tenant, sizeof(listed.tenant));
	agenda_look_up(&listed);
	task->visit.setback.fatal_at = listed.setback.fatal_at;
	result = turn_take(&task->visit, task->projection, &task->outlook);
	if (task->visit.setback.fatal_at != listed.setback.fatal_at)
		agenda_return(&task->visit, 0);
	return result;
}

static void
heed_lock_timeout(Task *task)
{
	TimestampTz now = GetCurrentTimestamp();

	if (task->blocked_since == 0)
		task->blocked_since = now;
	if (LockTimeout > 0 && TimestampDifferenceExceeds(task->blocked_since, now, LockTimeout))
		ereport(ERROR, (errcode(ERRCODE_LOCK_NOT_AVAILABLE),
						errmsg("canceling statement due to lock timeout"),
						errdetail("A handler or a timer of tenant \"%s\" is waiting for a lock.",
								  task->visit.tenant)));
}

/* Returns whether the task needs another turn. */
static bool
work_on(Pass *pass, Task *task)
{
	VisitResult result = take_turn(task);
	const Outlook *outlook = &task->outlook;

	if (pass->request->report != NULL)
		pass->request->report(pass->request->state, outlook->reached);
	if (visit_gave_way(&task->visit))
		heed_lock_timeout(task);
	else
		task->blocked_since = 0;

	task->not_before = result == VISIT_PARTIAL ? 0 : turn_next_probe(pass->count);
	if (result != VISIT_DONE)
		return true;
	pass->stuck += outlook->retry_at != 0 && outlook->stuck;
	pass->progressed |= outlook->retry_at == 0;
	task->not_before = Min(task->not_before, outlook->retry_at);
	return outlook->retry_at != 0 && !outlook->stuck;
}

static void
run_pass(Pass *pass)
{
	TimestampTz shared = GetCurrentTimestamp();

	while (pass->count > 0)
	{
		TimestampTz next_time = DT_NOEND;
		dlist_mutable_iter each;

		dlist_foreach_modify(each, &pass->tasks)
		{
			Task *task = dlist_container(Task, link, each.cur);

			if (pass->request->name == NULL &&
				TimestampDifferenceExceeds(shared, GetCurrentTimestamp(), SHARE_MILLISECONDS))
			{
				(void) runner_round();
				shared = GetCurrentTimestamp();
			}
			if (task->not_before > GetCurrentTimestamp() || work_on(pass, task))
				next_time = Min(next_time, task->not_before);
			else
			{
				dlist_delete(&task->link);
				pass->count--;
			}
		}
		if (pass->count > 0 && next_time > GetCurrentTimestamp())
			wakeup_nap(Min(TimestampDifferenceMilliseconds(GetCurrentTimestamp(), next_time),
						   SHARE_MILLISECONDS));
	}
}

void
catch_up(const CatchUp *request)
{
	MemoryContext memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom catch-up", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(memory);
	Pass pass = {.progressed = true};

	for (int left = request->tenant != NULL ? 1 : MAX_PASSES; left > 0 && pass.progressed; left--)
	{
		MemoryContextReset(memory);
		pass = (Pass){request};
		dlist_init(&pass.tasks);
		find_tasks(&pass);
		run_pass(&pass);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(memory);

	if (pass.stuck > 0)
		ereport(WARNING, (errmsg_plural("%lld projection is still retrying in a tenant",
										"%lld projections are still retrying in their tenants",
										pass.stuck, (long long) pass.stuck),
						  errdetail("eventloom.projection_failures has the errors.")));
}
