/*
 * on_commit.c
 *		Stores the queued commands inside COMMIT or PREPARE TRANSACTION.
 *
 * By then the transaction has its row locks and has run its deferred triggers. It
 * locks its tenants in byte order, and waits for nothing after that, so such
 * transactions cannot deadlock on a tenant. Only a handler or a trigger could make
 * it wait again, perhaps for a row of someone who is waiting for the tenant. It
 * then gives way: it releases the tenants, waits, and starts over.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/portal.h"
#include "utils/snapmgr.h"

#include "base/give_way.h"
#include "base/name.h"
#include "log/append.h"
#include "log/forecast.h"
#include "log/on_commit.h"

#define MAX_ROUNDS 100

/* The transaction is past the point where the queue is stored. */
static bool too_late;

static void
name_command(void *state)
{
	const AppendCommand *command = state;

	errcontext("the queued append to stream \"%.*s\" of tenant \"%.*s\"",
			   NAME_FORMAT(command->entries->stream), NAME_FORMAT(command->tenant));
}

static void
execute(Queued *queued)
{
	queued->command.captured = queued->subject != NULL;
	if (queued->filter == NULL || queued->filter(&queued->command, queued->subject))
		(void) append_execute(&queued->command);
}

static void
execute_as_author(Queued *queued)
{
	RunAs previous;

	if (!append_runs_user_code())
	{
		execute(queued);
		return;
	}
	previous = author_begin(&queued->author);
	execute(queued);
	run_as_end(previous);
}

static void
store(Queued *queued)
{
	ErrorContextCallback context = {error_context_stack, name_command, &queued->command};

	error_context_stack = &context;
	execute_as_author(queued);
	error_context_stack = context.previous;
}

/* Restricted code neither leaves work to its caller nor does the caller's. */
void
on_commit_store_early(const text *tenant)
{
	if (queue_is_in_use() && !InSecurityRestrictedOperation())
		queue_take(tenant, store);
}

void
on_commit_append_now(Queued *queued)
{
	on_commit_store_early(queued->command.tenant);
	execute_as_author(queued);
}

static bool
can_queue(void)
{
	PreventCommandIfReadOnly("an append");
	PreventCommandIfParallelMode("an append");
	return !too_late && !InSecurityRestrictedOperation();
}

void
on_commit_append(Queued *queued)
{
	Forecast forecast;

	if (!can_queue())
		on_commit_append_now(queued);
	else if (forecast_command(&queued->command, &forecast))
		queue_add(queued, forecast);
}

void
on_commit_append_unchecked(Queued *queued)
{
	if (can_queue())
		queue_add(queued, (Forecast){0});
	else
		on_commit_append_now(queued);
}

static void
name_tenant(void *tenant)
{
	errcontext("the queued appends of tenant \"%.*s\"", NAME_FORMAT((text *) tenant));
}

static void
lock_tenants(void *tenants)
{
	ErrorContextCallback context = {error_context_stack, name_tenant};
	ListCell *cell;

	foreach(cell, (List *) tenants)
	{
		context.arg = lfirst(cell);
		error_context_stack = &context;
		(void) append_lock_tenant(lfirst(cell));
	}
	error_context_stack = context.previous;
}

static void
store_tenants(void *tenants)
{
	ListCell *cell;

	foreach(cell, (List *) tenants)
		queue_take(lfirst(cell), store);
}

/* Returns whether users' code may have run, and so may have deferred or queued more. */
static bool
store_round(List *tenants)
{
	bool runs_user_code = append_runs_user_code();

	PushActiveSnapshot(GetTransactionSnapshot());
	if (runs_user_code)
		give_way_run(lock_tenants, store_tenants, tenants);
	else
		store_tenants(tenants);
	PopActiveSnapshot();
	return runs_user_code;
}

static void
store_queue(bool preparing)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	List *tenants;

	for (int round = 1; (tenants = queue_tenants()) != NIL; round++)
	{
		if (round > MAX_ROUNDS)
			ereport(ERROR, (errcode(ERRCODE_STATEMENT_TOO_COMPLEX),
							errmsg("triggers have queued appends %d times in answer to their own "
								   "events",
								   MAX_ROUNDS)));

		/* The server has done this already, and does not do it again. */
		if (store_round(tenants))
			do
				AfterTriggerFireDeferred();
			while (PreCommit_Portals(preparing));
	}
	queue_close();
	MemoryContextSwitchTo(caller);
}

static void
on_transaction(XactEvent event, void *arg)
{
	bool is_ending = event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE;

	if (is_ending && queue_is_in_use())
		store_queue(event == XACT_EVENT_PRE_PREPARE);
	too_late = is_ending;
}

void
on_commit_init(void)
{
	queue_init();
	RegisterXactCallback(on_transaction, NULL);
}
