/*
 * route_connection.c
 *		A session's connections for routed calls, one to each database.
 *
 * A cluster is the foreign server that eventloom_router derives for a database.
 * Its option "dbname" is a whole connection string. Its user mapping has the
 * credentials, which go from the catalog to libpq without being a value in SQL.
 */
#include "postgres.h"

#include <sys/socket.h>

#include "catalog/pg_authid.h"
#include "commands/defrem.h"
#include "foreign/foreign.h"
#include "mb/pg_wchar.h"
#include "storage/fd.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "router/route_connection.h"

/* So that a host name is resolved again, and an unused connection is given back. */
#define LIFETIME_SECONDS 600

/* Waiting on a socket takes one of the same quota, and so does a connection of dblink's. */
#define SPARE_DESCRIPTORS 4

static HTAB *connections;
static dlist_head by_use = DLIST_STATIC_INIT(by_use); /* the last used comes first */
static uint64 catalog_changes;

static void
on_catalog_change(Datum arg, int cache, uint32 hash)
{
	dlist_iter each;

	catalog_changes++;
	dlist_foreach(each, &by_use)
	{
		Connection *connection = dlist_container(Connection, by_use, each.cur);

		if (hash == 0 || hash == (cache == FOREIGNSERVEROID ? connection->server_hash
															: connection->mapping_hash))
			connection->expires = 0;
	}
}

void
route_connection_close(Connection *connection)
{
	PQclear(connection->result);
	PQfinish(connection->link);
	ReleaseExternalFD();
	bms_free(connection->prepared);
	dlist_delete(&connection->by_use);
	hash_search(connections, &connection->cluster, HASH_REMOVE, NULL);
}

static Connection *
least_used(void)
{
	return dlist_is_empty(&by_use) ? NULL : dlist_tail_element(Connection, by_use, &by_use);
}

/* An idle server sends nothing but its farewell. */
static bool
is_usable(const Connection *connection, TimestampTz now)
{
	char byte;

	return now < connection->expires && recv(PQsocket(connection->link), &byte, 1, MSG_PEEK) < 0 &&
		   errno == EWOULDBLOCK;
}

static const char *
option_value(List *options, const char *name)
{
	ListCell *cell;

	foreach(cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			return defGetString(lfirst_node(DefElem, cell));
	return NULL;
}

/* 0.1.0 made clusters for PL/Proxy, which has another name for the option. */
static const char *
address_of(const ForeignServer *server)
{
	const char *address = option_value(server->options, "dbname");

	return address != NULL ? address : option_value(server->options, "p0");
}

static void
ignore_notice(void *arg, const PGresult *notice)
{
}

/* Whether the server's quota has room for a connection, and for the spare descriptors. */
static bool
has_room(void)
{
	int acquired = 0;

	while (acquired <= SPARE_DESCRIPTORS && AcquireExternalFD())
		acquired++;
	for (int i = 0; i < acquired; i++)
		ReleaseExternalFD();
	return acquired > SPARE_DESCRIPTORS;
}

static void
make_room(void)
{
	while (!has_room())
	{
		if (least_used() == NULL)
			ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_RESOURCES),
							errmsg("this session has too many open files for a routed call"),
							errhint("Raise max_files_per_process.")));
		route_connection_close(least_used());
	}
}

static Connection *
start_connection(const ForeignServer *server, TimestampTz now)
{
	static const char *const keywords[] = {"dbname", "user", "password", "client_encoding", NULL};
	UserMapping *mapping = GetUserMapping(BOOTSTRAP_SUPERUSERID, server->serverid);
	const char *values[] = {address_of(server), option_value(mapping->options, "user"),
							option_value(mapping->options, "password"), GetDatabaseEncodingName(),
							NULL};
	Connection started = {
		.expires = now + LIFETIME_SECONDS * USECS_PER_SEC,
		.server_hash = GetSysCacheHashValue1(FOREIGNSERVEROID, ObjectIdGetDatum(server->serverid)),
		.mapping_hash = GetSysCacheHashValue1(USERMAPPINGOID, ObjectIdGetDatum(mapping->umid))};
	Connection *connection;

	/* Without an address, libpq would choose one. */
	if (values[0] == NULL || values[0][0] == '\0')
		return NULL;
	namestrcpy(&started.cluster, server->servername);
	make_room();
	connection = hash_search(connections, &started.cluster, HASH_ENTER, NULL);
	*connection = started;
	ReserveExternalFD();
	dlist_push_head(&by_use, &connection->by_use);
	connection->link = PQconnectStartParams(keywords, values, true);
	PQsetNoticeReceiver(connection->link, ignore_notice, NULL);
	return connection;
}

Connection *
route_connection_get(const char *cluster)
{
	TimestampTz now = GetCurrentTimestamp();
	Connection *connection;
	ForeignServer *server;
	uint64 changes_before;

	if (connections == NULL)
	{
		connections =
			hash_create("eventloom connections", 16,
						&(HASHCTL){.keysize = NAMEDATALEN, .entrysize = sizeof(Connection)},
						HASH_ELEM | HASH_STRINGS);
		CacheRegisterSyscacheCallback(FOREIGNSERVEROID, on_catalog_change, (Datum) 0);
		CacheRegisterSyscacheCallback(USERMAPPINGOID, on_catalog_change, (Datum) 0);
	}
	while (least_used() != NULL && least_used()->expires <= now)
		route_connection_close(least_used());

	connection = hash_search(connections, cluster, HASH_FIND, NULL);
	if (connection != NULL && is_usable(connection, now))
	{
		dlist_move_head(&by_use, &connection->by_use);
		return connection;
	}
	if (connection != NULL)
		route_connection_close(connection);

	changes_before = catalog_changes;
	server = GetForeignServerByName(cluster, true);
	connection = server != NULL ? start_connection(server, now) : NULL;

	/* The address may have changed while the mapping was read. */
	if (connection != NULL && catalog_changes != changes_before)
		connection->expires = 0;
	return connection;
}
