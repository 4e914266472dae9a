/*
 * route.c
 *		Passes a call to the database that eventloom_router has placed a tenant in.
 *
 * PL/Proxy does the connecting and the routing. This adds what it lacks: a limit
 * on the time of a call, errors that read as the remote function raised them,
 * and patience while a move has stopped the tenant's writes.
 */
#include "postgres.h"

#include "catalog/pg_foreign_server.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "base/subtransaction.h"
#include "commit/wakeup.h"
#include "router/route.h"
#include "router/route_cache.h"

#define MOVE_POLL_MILLISECONDS 10

typedef struct Call
{
	Statement *statement;
	const Argument *arguments;
	RowCallback callback;
	void *state;
} Call;

/*
 * If a cluster has no foreign server, PL/Proxy asks functions in schema "plproxy"
 * about it. The database's owner can create those, and they would get our rights.
 * A route can outlive its server, so the server is locked for the call.
 */
static Oid
lock_cluster(const char *cluster)
{
	Oid server = get_foreign_server_oid(cluster, true);

	if (OidIsValid(server))
		LockDatabaseObject(ForeignServerRelationId, server, 0, AccessShareLock);
	if (!OidIsValid(server) || get_foreign_server_oid(cluster, true) != server)
		elog(ERROR, "foreign server \"%s\" does not exist", cluster);
	return server;
}

static void
run_call(void *state)
{
	Call *call = state;
	Oid server = lock_cluster(TextDatumGetCString(call->arguments[0].value));

	privileged_rows(call->statement, call->arguments, call->callback, call->state);
	UnlockDatabaseObject(ForeignServerRelationId, server, 0, AccessShareLock);
}

/*
 * The time limit is a lock timeout, because nothing else ends a call to a silent
 * server: PL/Proxy tests its own limits only when the server sends something, and
 * on a statement timeout it asks the server to cancel, and waits for the answer.
 */
static ErrorData *
call_within(Call *call, long milliseconds)
{
	int client_level = client_min_messages;
	ErrorData *error;

	/* PL/Proxy announces each connection that it replaces. */
	client_min_messages = ERROR;
	enable_timeout_after(LOCK_TIMEOUT, (int) milliseconds);
	error = subtransaction_try(run_call, call);
	disable_timeout(LOCK_TIMEOUT, true);
	client_min_messages = client_level;

	/* The time ran out just as the answer came. */
	if (get_timeout_indicator(LOCK_TIMEOUT, true))
		QueryCancelPending = false;
	return error;
}

static char *
after_marker(char *string, const char *marker)
{
	char *found = string != NULL ? strstr(string, marker) : NULL;

	return found != NULL ? found + strlen(marker) : NULL;
}

static void
raise_error(ErrorData *error, const text *tenant)
{
	char *message = after_marker(error->message, "] REMOTE ");
	char *detail = after_marker(error->detail, "Remote detail: ");
	char *hint = after_marker(error->hint, "Remote hint: ");

	/* These messages name the host, which the caller is not to learn. */
	if (error->sqlerrcode == ERRCODE_INTERNAL_ERROR ||
		error->sqlerrcode == ERRCODE_ADMIN_SHUTDOWN ||
		(error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE && message == NULL))
		ereport(
			ERROR,
			(errcode(ERRCODE_CONNECTION_FAILURE),
			 errmsg("the database of tenant \"%.*s\" cannot be reached, or did not answer in time",
					NAME_FORMAT(tenant)),
			 errdetail_log("%s", error->message),
			 errhint("A write may have been committed there. Repeat an append with the "
					 "same append id. The server log has the cause.")));
	message = after_marker(message, ": ");
	if (message == NULL)
		ReThrowError(error);
	ereport(ERROR, (errcode(error->sqlerrcode), errmsg_internal("%s", message),
					detail != NULL ? errdetail_internal("%s", detail) : 0,
					hint != NULL ? errhint("%s", hint) : 0));
}

void
route_call(Statement *statement, Argument *arguments, long wait_milliseconds, RowCallback callback,
		   void *state)
{
	Call call = {statement, arguments, callback, state};
	const text *tenant = DatumGetTextPP(arguments[1].value);
	Route route = route_cache_get(tenant);
	TimestampTz deadline = GetCurrentTimestamp() + route.timeout_seconds * USECS_PER_SEC;

	for (;;)
	{
		NameData tried = route.cluster;
		bool moved = route.switching;
		ErrorData *error;

		arguments[0] = TEXT_ARGUMENT(cstring_to_text(NameStr(route.cluster)));
		error = call_within(&call, route.timeout_seconds * 1000L + wait_milliseconds);
		if (error == NULL)
			return;
		if (error->sqlerrcode != ERRCODE_TENANT_NOT_ACTIVE)
			raise_error(error, tenant);

		/* A fenced copy has done nothing, so the call can be repeated. */
		while ((route = route_cache_look_up(tenant)).switching && GetCurrentTimestamp() < deadline)
		{
			moved = true;
			wakeup_nap(MOVE_POLL_MILLISECONDS);
		}
		if (GetCurrentTimestamp() >= deadline ||
			(!moved && namestrcmp(&tried, NameStr(route.cluster)) == 0))
			raise_error(error, tenant);
	}
}
