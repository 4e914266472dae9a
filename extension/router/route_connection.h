/*
 * route_connection.h
 *		A session's connections for routed calls, one to each database.
 */
#ifndef EVENTLOOM_ROUTE_CONNECTION_H
#define EVENTLOOM_ROUTE_CONNECTION_H

#include "datatype/timestamp.h"
#include "lib/ilist.h"
#include "libpq-fe.h"
#include "nodes/bitmapset.h"

typedef struct Connection
{
	NameData cluster;
	dlist_node by_use;
	PGconn *link;
	TimestampTz expires;
	uint32 server_hash; /* of its foreign server and user mapping, in the catalog caches */
	uint32 mapping_hash;

	/* What route_exchange.c knows of the other end. It starts as zeros. */
	bool greeted;
	bool pooled;
	int64 clock_lead; /* its clock less ours, in milliseconds: too low by at most clock_error */
	int64 clock_error;
	int statement_timeout; /* its own; INT_MAX if it has none */
	Bitmapset *prepared;   /* numbers of requests, in TopMemoryContext */
	PGresult *result;	   /* the latest of the request under way, so that no error loses it */
} Connection;

/* An open connection, or one that has only been started. NULL if the cluster does not exist. */
extern Connection *route_connection_get(const char *cluster);

extern void route_connection_close(Connection *connection);

#endif
