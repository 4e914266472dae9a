/*
 * credentials.c
 *		SQL: the uses of the passwords in eventloom_router's user mappings.
 *
 * A value that passes through SQL can be printed: as a constant in a plan, in
 * the text of a statement, or in the context of an error. The caller's settings
 * decide much of that, so a password goes from the catalog to its use in C.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/defrem.h"
#include "foreign/foreign.h"
#include "utils/acl.h"
#include "utils/builtins.h"

#include "router/remote.h"
#include "store/privileged.h"

PG_FUNCTION_INFO_V1(eventloom_connect_administrator);
PG_FUNCTION_INFO_V1(eventloom_copy_mapping);
PG_FUNCTION_INFO_V1(eventloom_create_subscription);

/* The options of the server's mapping for the role, or else for PUBLIC. */
static List *
mapping_options(const text *server, const char *role)
{
	Oid foreign_server = get_foreign_server_oid(text_to_cstring(server), false);

	return GetUserMapping(get_role_oid(role, false), foreign_server)->options;
}

static void
append_option(StringInfo connection, DefElem *option)
{
	appendStringInfo(connection, " %s='", option->defname);
	for (const char *next = defGetString(option); *next != '\0'; next++)
	{
		if (*next == '\'' || *next == '\\')
			appendStringInfoChar(connection, '\\');
		appendStringInfoChar(connection, *next);
	}
	appendStringInfoChar(connection, '\'');
}

/* The address, with the credentials of the server's mapping for eventloom_admin. */
static char *
administrator_connection(const text *server, const text *address)
{
	List *options = mapping_options(server, "eventloom_admin");
	StringInfoData connection;
	ListCell *cell;

	initStringInfo(&connection);
	appendStringInfoString(&connection, text_to_cstring(address));
	foreach(cell, options)
		append_option(&connection, lfirst_node(DefElem, cell));
	return connection.data;
}

static void
call_dblink(const char *function, const char *argument)
{
	DirectFunctionCall2((PGFunction) load_external_function("$libdir/dblink", function, true, NULL),
						CStringGetTextDatum("eventloom_router"), CStringGetTextDatum(argument));
}

/* _connect_administrator(server, address) */
Datum
eventloom_connect_administrator(PG_FUNCTION_ARGS)
{
	call_dblink("dblink_connect",
				administrator_connection(PG_GETARG_TEXT_PP(0), PG_GETARG_TEXT_PP(1)));
	PG_RETURN_VOID();
}

static void
subscribe(void *state)
{
	static Statement connect = {"SELECT eventloom_router._connect_unlogged($1, $2) >= 160000"};
	static Statement await = {"SELECT count(*) FROM eventloom_router._exchange(NULL)"};
	FunctionCallInfo fcinfo = state;
	const char *name = quote_identifier(text_to_cstring(PG_GETARG_TEXT_PP(4)));
	char *source = administrator_connection(PG_GETARG_TEXT_PP(2), PG_GETARG_TEXT_PP(3));
	bool runs_as_table_owner =
		DatumGetBool(privileged_value(&connect, ARGUMENTS(TEXT_ARGUMENT(PG_GETARG_TEXT_PP(0)),
														  TEXT_ARGUMENT(PG_GETARG_TEXT_PP(1))))
						 .value);

	/* A table's owner cannot replicate into it under row-level security. */
	call_dblink("dblink_send_query",
				psprintf("CREATE SUBSCRIPTION %s CONNECTION %s PUBLICATION %s WITH "
						 "(create_slot = false, enabled = false, disable_on_error = true%s)",
						 name, quote_literal_cstr(source), name,
						 runs_as_table_owner ? ", run_as_owner = true" : ""));
	(void) privileged_value(&await, NULL);
}

/* _create_subscription(target_server, target_address, source_server, source_address, name) */
Datum
eventloom_create_subscription(PG_FUNCTION_ARGS)
{
	remote_converse(subscribe, fcinfo);
	PG_RETURN_VOID();
}

/* _copy_mapping(server, cluster) */
Datum
eventloom_copy_mapping(PG_FUNCTION_ARGS)
{
	CreateUserMappingStmt *statement = makeNode(CreateUserMappingStmt);
	List *options = mapping_options(PG_GETARG_TEXT_PP(0), "eventloom_service");
	ListCell *cell;

	statement->user = makeNode(RoleSpec);
	statement->user->roletype = ROLESPEC_PUBLIC;
	statement->servername = text_to_cstring(PG_GETARG_TEXT_PP(1));
	foreach(cell, options)
	{
		DefElem *option = lfirst_node(DefElem, cell);

		/* Routed calls use no others. */
		if (strcmp(option->defname, "user") == 0 || strcmp(option->defname, "password") == 0)
			statement->options = lappend(statement->options, option);
	}
	CreateUserMapping(statement);
	CommandCounterIncrement();
	PG_RETURN_VOID();
}
