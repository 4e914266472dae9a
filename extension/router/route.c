/*
 * route.c
 *		Passes a call to the database that eventloom_router has placed a tenant in.
 *
 * It follows a tenant that has moved, and waits while a move has stopped its writes.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/string.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "commit/wakeup.h"
#include "router/route.h"
#include "router/route_cache.h"

#define MOVE_POLL_MILLISECONDS 10

void
route_require_own_transaction(void)
{
	PreventCommandIfReadOnly("a routed write");
	if (IsTransactionBlock() || IsSubTransaction() ||
		TransactionIdIsValid(GetTopTransactionIdIfAny()))
		ereport(ERROR,
				(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				 errmsg("a routed write cannot be part of a transaction"),
				 errdetail(
					 "It commits in the tenant's database, and a rollback here would not undo it."),
				 errhint("Run it as a statement of its own, with the driver's autocommit on.")));
}

void
route_raise_remote(const Failure *failure)
{
	ereport(ERROR, (errcode(failure->sqlstate), errmsg_internal("%s", failure->message),
					failure->detail != NULL ? errdetail_internal("%s", failure->detail) : 0,
					failure->hint != NULL ? errhint("%s", failure->hint) : 0));
}

/* The state is only in the message, which is never translated: see states_refuse. */
static bool
has_no_live_copy(const Failure *failure)
{
	return failure->sqlstate == ERRCODE_TENANT_NOT_ACTIVE &&
		   (pg_str_endswith(failure->message, "it is moved") ||
			pg_str_endswith(failure->message, "it is unknown") ||
			pg_str_endswith(failure->message, "it is deleted"));
}

static void
raise_failure(Failure *failure, const text *tenant, bool switching)
{
	if (failure->unreachable)
		ereport(
			ERROR,
			(errcode(ERRCODE_CONNECTION_FAILURE),
			 errmsg("the database of tenant \"%.*s\" cannot be reached, or did not answer in time",
					NAME_FORMAT(tenant)),
			 errdetail_log("%s", failure->message),
			 errhint("A write may have been committed there. Repeat an append with the "
					 "same append id. The server log has the cause.")));
	if (has_no_live_copy(failure))
		failure->hint = switching ? "A move has stopped it. If that was interrupted, an "
									"administrator can resume it with "
									"eventloom_router.move_tenant()."
								  : "The router has it in a database that no longer does. An "
									"administrator can call eventloom_router.reconcile().";
	route_raise_remote(failure);
}

void
route_call(const text *tenant, RemoteFunction *function, const Argument *arguments,
		   long wait_milliseconds, RowCallback callback, void *state)
{
	Route route = route_cache_get(tenant);
	TimestampTz deadline = GetCurrentTimestamp() + route.timeout_seconds * USECS_PER_SEC;

	for (bool first = true;; first = false)
	{
		NameData tried = route.cluster;
		Failure *failure =
			route_function_call(function, NameStr(tried), arguments,
								route.timeout_seconds * 1000L + wait_milliseconds, callback, state);
		bool refused;
		bool again;

		if (failure == NULL)
			return;
		refused = failure->sqlstate == ERRCODE_TENANT_NOT_ACTIVE;
		if (failure->sent && !refused)
			raise_failure(failure, tenant, false);

		/*
		 * The call has done nothing, so it can be repeated. A first refusal always is: a
		 * move may have opened that copy, or been rolled back, before this look-up.
		 */
		again = refused && first;
		while ((route = route_cache_look_up(tenant)).switching && refused &&
			   GetCurrentTimestamp() < deadline)
		{
			again = true;
			wakeup_nap(MOVE_POLL_MILLISECONDS);
		}
		again |= namestrcmp(&tried, NameStr(route.cluster)) != 0;
		if (!again || ((route.switching || !first) && GetCurrentTimestamp() >= deadline))
			raise_failure(failure, tenant, route.switching);
	}
}
