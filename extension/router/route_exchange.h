/*
 * route_exchange.h
 *		One request to another database, and its answer.
 */
#ifndef EVENTLOOM_ROUTE_EXCHANGE_H
#define EVENTLOOM_ROUTE_EXCHANGE_H

#include "datatype/timestamp.h"
#include "libpq-fe.h"

/* A statement with its parameters in binary form, in this database's encoding. */
typedef struct Request
{
	int number; /* stands for the query in this session; they count from 1 */
	const char *query;
	int count;
	const char *values[FUNC_MAX_ARGS];
	int lengths[FUNC_MAX_ARGS];
} Request;

typedef struct Failure
{
	int sqlstate;
	const char *message;
	const char *detail;
	const char *hint;
	bool unreachable; /* then the message may name the host, which callers are not to learn */
	bool timed_out;
	bool in_query; /* the error points at the request's own text, not at code that it ran */
	bool sent;	   /* if not, the request has certainly done nothing */
} Failure;

/*
 * Runs the request as a transaction of its own in a cluster's database, which
 * gives it up at the deadline too. Returns NULL and the rows, in binary form and
 * for the caller to clear, or else what went wrong.
 */
extern Failure *route_exchange(const char *cluster, const Request *request, TimestampTz deadline,
							   PGresult **rows);

#endif
