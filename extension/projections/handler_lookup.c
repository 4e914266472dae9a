/*
 * handler_lookup.c
 *		Finds the function that a handler's name stands for.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "projections/handler_lookup.h"
#include "tenancy/run_as.h"

Oid
handler_lookup_envelope_type(void)
{
	return GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("envelope"),
						   ObjectIdGetDatum(get_namespace_oid("eventloom", false)));
}

Oid
handler_lookup(text *name, bool *takes_array)
{
	List *path = run_as_parse_name(name);
	Oid type = handler_lookup_envelope_type();
	Oid function = LookupFuncName(path, 1, &type, true);
	Oid result;

	*takes_array = !OidIsValid(function);
	if (*takes_array)
		function = LookupFuncName(path, 1, &(Oid){get_array_type(type)}, true);
	if (!OidIsValid(function))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_FUNCTION),
				 errmsg("handler %s(eventloom.envelope) does not exist", NameListToString(path)),
				 errhint("A handler is a function with one argument, an eventloom.envelope or an "
						 "array of them.")));
	result = get_func_rettype(function);
	if (get_func_prokind(function) != PROKIND_FUNCTION || get_func_retset(function) ||
		(result != VOIDOID && get_typtype(result) == TYPTYPE_PSEUDO) ||
		isAnyTempNamespace(get_func_namespace(function)))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("handler %s must be a permanent function that returns void or one value",
						NameListToString(path))));
	if (compat_function_aclcheck(function, GetUserId(), ACL_EXECUTE) != ACLCHECK_OK)
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, NameListToString(path));
	return function;
}

bool
handler_lookup_has_owner(const Projection *projection)
{
	return SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(projection->owner));
}

void
handler_lookup_refuse_orphan(const Projection *projection)
{
	ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT),
					errmsg("the role that registered projection \"%.*s\" version %d was dropped",
						   NAME_FORMAT(projection->name), projection->version),
					errhint("Have another role call eventloom.adopt_projection(), or drop the "
							"projection.")));
}

static void
name_owner(void *name)
{
	errcontext("calling the handler as role \"%s\"", (const char *) name);
}

void
handler_lookup_as_owner(const Projection *projection)
{
	ErrorContextCallback context = {error_context_stack, name_owner};
	bool takes_array;
	RunAs previous;

	if (projection == NULL || projection->handler == NULL)
		return;
	if (!handler_lookup_has_owner(projection))
		handler_lookup_refuse_orphan(projection);
	context.arg = GetUserNameFromId(projection->owner, false);
	error_context_stack = &context;
	previous = run_as_begin(projection->owner, NULL, projection->search_path);
	(void) handler_lookup(projection->handler, &takes_array);
	run_as_end(previous);
	error_context_stack = context.previous;
}
