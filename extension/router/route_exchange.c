/*
 * route_exchange.c
 *		One request to another database, and its answer.
 *
 * A request that its caller has given up must not commit later. So each goes out
 * behind a guard, in one transaction and one round trip. The guard has the
 * deadline by the other server's clock. If that has passed, as it may in a
 * pooler's queue, the guard fails; otherwise it sets a statement timeout for the
 * time that is left. Its settings end with the transaction, as a pooler requires.
 */
#include "postgres.h"

#include <limits.h>
#include <poll.h>
#include <sys/socket.h>

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "router/route_connection.h"
#include "router/route_exchange.h"

/* How often the other server looks whether we have hung up, and how long we wait for that. */
#define HANG_UP_CHECK_MILLISECONDS 50
#define HANG_UP_MILLISECONDS 1000

#define ITS_CLOCK \
	"pg_catalog.int8(pg_catalog.float8mul(" \
	"pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()), 1000))"

#define GREETING \
	"SELECT pg_catalog.pg_backend_pid(), " ITS_CLOCK \
	", pg_catalog.current_setting('statement_timeout')"

/* A negative timeout is an error. The time left is made odd, because zero would mean no limit. */
#define GUARD \
	"SELECT pg_catalog.set_config('statement_timeout', pg_catalog.int8smaller(pg_catalog.int8or(" \
	"pg_catalog.int8mi($1, " ITS_CLOCK "), 1), $2)::pg_catalog.text, true), " \
	"pg_catalog.set_config('client_connection_check_interval', $3, true)"

#define GUARD_NUMBER 0

typedef struct Exchange
{
	Connection *connection;
	TimestampTz deadline;
	int answered; /* statements that have returned rows */
	Failure *failure;
} Exchange;

static bool
give_up(Exchange *exchange, bool timed_out, const char *cause)
{
	exchange->failure = palloc(sizeof(Failure));
	*exchange->failure = (Failure){ERRCODE_CONNECTION_FAILURE, pchomp(cause), .unreachable = true,
								   .timed_out = timed_out};
	return false;
}

static bool
lose_connection(Exchange *exchange)
{
	return give_up(exchange, false, PQerrorMessage(exchange->connection->link));
}

static bool
time_out(Exchange *exchange)
{
	return give_up(exchange, true, "no answer in time");
}

static bool
wait_for_socket(Exchange *exchange, int events)
{
	for (;;)
	{
		long left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), exchange->deadline);
		int happened;

		CHECK_FOR_INTERRUPTS();
		if (left == 0)
			return time_out(exchange);
		happened =
			WaitLatchOrSocket(MyLatch, events | WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
							  PQsocket(exchange->connection->link), left, PG_WAIT_EXTENSION);
		if (happened & events)
			return true;
		ResetLatch(MyLatch);
	}
}

static const char *
error_field(const PGresult *error, int field)
{
	const char *value = PQresultErrorField(error, field);

	return value != NULL ? pstrdup(value) : NULL;
}

/* An error of libpq, of a pooler or of a session that ends is not the request's own. */
static void
keep_error(Exchange *exchange, const PGresult *error)
{
	const char *code = PQresultErrorField(error, PG_DIAG_SQLSTATE);
	const char *severity = PQresultErrorField(error, PG_DIAG_SEVERITY_NONLOCALIZED);

	if (code == NULL || strlen(code) != 5 || severity == NULL || strcmp(severity, "ERROR") != 0)
	{
		(void) give_up(exchange, false, PQresultErrorMessage(error));
		return;
	}
	exchange->failure = palloc(sizeof(Failure));
	*exchange->failure = (Failure){
		MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4]),
		error_field(error, PG_DIAG_MESSAGE_PRIMARY), error_field(error, PG_DIAG_MESSAGE_DETAIL),
		error_field(error, PG_DIAG_MESSAGE_HINT),
		.in_query = error_field(error, PG_DIAG_STATEMENT_POSITION) != NULL};
}

/* Ends the transaction that has been queued, and keeps the rows of its last statement. */
static bool
complete(Exchange *exchange)
{
	Connection *connection = exchange->connection;
	PGconn *link = connection->link;

	exchange->answered = 0;
	if (!PQpipelineSync(link))
		return lose_connection(exchange);
	for (;;)
	{
		PGresult *result;
		ExecStatusType status;

		CHECK_FOR_INTERRUPTS();
		while (PQisBusy(link))
		{
			int unsent = PQflush(link);

			if (unsent < 0)
				return lose_connection(exchange);
			if (PQisBusy(link) &&
				!wait_for_socket(exchange, WL_SOCKET_READABLE | (unsent ? WL_SOCKET_WRITEABLE : 0)))
				return false;
			if (!PQconsumeInput(link))
				return lose_connection(exchange);
		}
		if (PQstatus(link) != CONNECTION_OK)
			return lose_connection(exchange);

		result = PQgetResult(link);
		if (result == NULL)
			continue; /* between two statements */
		status = PQresultStatus(result);
		if (status == PGRES_TUPLES_OK || status == PGRES_FATAL_ERROR)
		{
			PQclear(connection->result);
			connection->result = result;
		}
		else
			PQclear(result);

		if (status == PGRES_TUPLES_OK)
			exchange->answered++;
		else if (status == PGRES_FATAL_ERROR && exchange->failure == NULL)
			keep_error(exchange, result);
		if (status == PGRES_PIPELINE_SYNC ||
			(exchange->failure != NULL && exchange->failure->unreachable))
			return exchange->failure == NULL;
	}
}

static bool
finish_connecting(Exchange *exchange)
{
	PGconn *link = exchange->connection->link;
	PostgresPollingStatusType step = PGRES_POLLING_WRITING;

	for (; step != PGRES_POLLING_OK; step = PQconnectPoll(link))
	{
		if (step == PGRES_POLLING_FAILED || PQstatus(link) == CONNECTION_BAD)
			return lose_connection(exchange);
		if (!wait_for_socket(exchange, step == PGRES_POLLING_READING ? WL_SOCKET_READABLE
																	 : WL_SOCKET_WRITEABLE))
			return false;
	}
	return (PQsetnonblocking(link, true) == 0 && PQenterPipelineMode(link)) ||
		   lose_connection(exchange);
}

/* A pooler announces a process id of its own making, and would lose prepared statements. */
static bool
greet(Exchange *exchange)
{
	Connection *connection = exchange->connection;
	int64 asked = GetCurrentTimestamp() / 1000;
	int64 heard;

	if (!PQsendQueryParams(connection->link, GREETING, 0, NULL, NULL, NULL, NULL, 0))
		return lose_connection(exchange);
	if (!complete(exchange))
		return false;
	if (PQntuples(connection->result) != 1 || PQnfields(connection->result) != 3)
		return give_up(exchange, false, "unexpected answer to the first query");

	heard = GetCurrentTimestamp() / 1000;
	connection->pooled =
		atoi(PQgetvalue(connection->result, 0, 0)) != PQbackendPID(connection->link);
	connection->clock_lead = strtoi64(PQgetvalue(connection->result, 0, 1), NULL, 10) - heard;
	connection->clock_error = heard - asked;
	if (!parse_int(PQgetvalue(connection->result, 0, 2), &connection->statement_timeout,
				   GUC_UNIT_MS, NULL) ||
		connection->statement_timeout == 0)
		connection->statement_timeout = INT_MAX;
	connection->greeted = true;
	return true;
}

/* If a statement cannot be prepared, the connection is closed: see can_be_kept. */
static bool
queue(Connection *connection, const Request *request, bool binary)
{
	PGconn *link = connection->link;
	int formats[FUNC_MAX_ARGS];
	char name[NAMEDATALEN];

	for (int i = 0; i < request->count; i++)
		formats[i] = binary;
	if (connection->pooled)
		return PQsendQueryParams(link, request->query, request->count, NULL, request->values,
								 request->lengths, formats, binary);

	snprintf(name, sizeof(name), "eventloom_%d", request->number);
	if (!bms_is_member(request->number, connection->prepared))
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		connection->prepared = bms_add_member(connection->prepared, request->number);
		MemoryContextSwitchTo(caller);
		if (!PQsendPrepare(link, name, request->query, 0, NULL))
			return false;
	}
	return PQsendQueryPrepared(link, name, request->count, request->values, request->lengths,
							   formats, binary);
}

static bool
queue_guard(Connection *connection, TimestampTz deadline)
{
	Request guard = {GUARD_NUMBER,
					 GUARD,
					 3,
					 {psprintf(INT64_FORMAT, deadline / 1000 + connection->clock_lead),
					  psprintf("%d", connection->statement_timeout),
					  CppAsString2(HANG_UP_CHECK_MILLISECONDS)}};

	return queue(connection, &guard, false);
}

/* Whether the error is the guard's doing. The margin is for rounding, and for clocks that drift. */
static bool
has_expired(const Exchange *exchange, TimestampTz deadline)
{
	int sqlstate = exchange->failure->sqlstate;

	if (sqlstate == ERRCODE_INVALID_PARAMETER_VALUE)
		return exchange->answered == 0;
	return sqlstate == ERRCODE_QUERY_CANCELED &&
		   TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline) <=
			   exchange->connection->clock_error + 100;
}

static void
converse(Exchange *exchange, const Request *request)
{
	Connection *connection = exchange->connection;
	TimestampTz deadline = exchange->deadline;

	if (!connection->greeted && !(finish_connecting(exchange) && greet(exchange)))
	{
		if (!exchange->failure->unreachable)
			(void) give_up(exchange, false, exchange->failure->message);
		return;
	}

	if (get_timeout_active(STATEMENT_TIMEOUT))
		deadline = Min(deadline, get_timeout_finish_time(STATEMENT_TIMEOUT));
	if (!queue_guard(connection, deadline) || !queue(connection, request, true))
		(void) lose_connection(exchange);
	else if (complete(exchange))
		return;
	else if (has_expired(exchange, deadline))
	{
		if (deadline < exchange->deadline)
			ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED),
							errmsg("canceling statement due to statement timeout")));
		(void) time_out(exchange);
	}
	exchange->failure->sent = true;
}

/*
 * Stops a request whose caller was cancelled. libpq's cancel could wait for ever
 * on a silent server, so this hangs up, and waits a moment for the other side to
 * do the same. A pooler does so at once, before its server has noticed.
 *
 * This must not raise an error, as waiting on a latch does when descriptors run out.
 */
static void
hang_up(const Connection *connection)
{
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), HANG_UP_MILLISECONDS);
	pgsocket descriptor = PQsocket(connection->link);
	char unread[8192];
	long left;

	if (!connection->greeted || shutdown(descriptor, SHUT_WR) != 0)
		return;
	while ((left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline)) > 0)
	{
		if (poll(&(struct pollfd){descriptor, POLLIN}, 1, (int) left) > 0 &&
			recv(descriptor, unread, sizeof(unread), 0) <= 0)
			break;
	}
	if (connection->pooled)
		pg_usleep(2 * HANG_UP_CHECK_MILLISECONDS * 1000L);
}

/* These errors come from running a statement, and are common. Others may be the session's fault. */
static bool
can_be_kept(const Failure *failure)
{
	int category = ERRCODE_TO_CATEGORY(failure->sqlstate);

	return category == MAKE_SQLSTATE('L', 'M', '0', '0', '0') ||
		   category == ERRCODE_DATA_EXCEPTION || category == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION;
}

Failure *
route_exchange(const char *cluster, const Request *request, TimestampTz deadline, PGresult **rows)
{
	Connection *connection = route_connection_get(cluster);
	Exchange exchange = {connection, deadline};

	Assert(request->number != GUARD_NUMBER);
	if (connection == NULL)
	{
		(void) give_up(&exchange, false, psprintf("foreign server \"%s\" does not exist", cluster));
		return exchange.failure;
	}

	PG_TRY();
	{
		converse(&exchange, request);
	}
	PG_CATCH();
	{
		hang_up(connection);
		route_connection_close(connection);
		PG_RE_THROW();
	}
	PG_END_TRY();

	if (exchange.failure == NULL)
	{
		*rows = connection->result;
		connection->result = NULL;
	}
	else if (!can_be_kept(exchange.failure))
		route_connection_close(connection);
	return exchange.failure;
}
