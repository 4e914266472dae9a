/*
 * registered_code.c
 *		How the name and the search_path of a user's function are kept, for run_as.c.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "lib/stringinfo.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/varlena.h"

#include "tenancy/run_as.h"

/* The name, without the argument list that may have been copied with it. */
List *
run_as_parse_name(text *name)
{
	char *string = text_to_cstring(name);
	bool quoted = false;
	size_t length = 0;

	for (; string[length] != '\0' && (quoted || string[length] != '('); length++)
		quoted ^= string[length] == '"';
	return textToQualifiedNameList(cstring_to_text_with_len(string, (int) length));
}

text *
run_as_function_name(Oid function)
{
	return cstring_to_text(quote_qualified_identifier(
		get_namespace_name(get_func_namespace(function)), get_func_name(function)));
}

/* The schemas that the caller sees now. Last comes pg_temp, which would else be first. */
text *
run_as_search_path(void)
{
	StringInfoData path;
	ListCell *cell;

	initStringInfo(&path);
	foreach(cell, fetch_search_path(false))
		if (!isAnyTempNamespace(lfirst_oid(cell)))
			appendStringInfo(&path, "%s, ", quote_identifier(get_namespace_name(lfirst_oid(cell))));
	appendStringInfoString(&path, "pg_temp");
	return cstring_to_text(path.data);
}

/*
 * A database's owner chooses the search_path that sessions start with, and could put a
 * schema before pg_catalog. A path that does not name pg_catalog searches it first.
 */
char *
run_as_usable_path(char *path)
{
	StringInfoData others;
	List *schemas;
	ListCell *cell;

	if (strstr(path, "pg_catalog") == NULL || !SplitIdentifierString(pstrdup(path), ',', &schemas))
		return path;
	initStringInfo(&others);
	foreach(cell, schemas)
		if (strcmp(lfirst(cell), "pg_catalog") != 0)
			appendStringInfo(&others, "%s%s", others.len > 0 ? ", " : "",
							 quote_identifier(lfirst(cell)));
	return others.data;
}
