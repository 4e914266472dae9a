/*
 * credentials.c
 *		SQL: the two uses of the passwords in eventloom_router's user mappings.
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

PG_FUNCTION_INFO_V1(eventloom_connect_administrator);
PG_FUNCTION_INFO_V1(eventloom_copy_mapping);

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

/* _connect_administrator(server, address) */
Datum
eventloom_connect_administrator(PG_FUNCTION_ARGS)
{
	PGFunction dblink_connect =
		(PGFunction) load_external_function("$libdir/dblink", "dblink_connect", true, NULL);
	List *options = mapping_options(PG_GETARG_TEXT_PP(0), "eventloom_admin");
	StringInfoData connection;
	ListCell *cell;

	initStringInfo(&connection);
	appendStringInfoString(&connection, text_to_cstring(PG_GETARG_TEXT_PP(1)));
	foreach(cell, options)
		append_option(&connection, lfirst_node(DefElem, cell));
	DirectFunctionCall2(dblink_connect, CStringGetTextDatum("eventloom_router"),
						CStringGetTextDatum(connection.data));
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

		/* PL/Proxy takes no others. */
		if (strcmp(option->defname, "user") == 0 || strcmp(option->defname, "password") == 0)
			statement->options = lappend(statement->options, option);
	}
	CreateUserMapping(statement);
	CommandCounterIncrement();
	PG_RETURN_VOID();
}
