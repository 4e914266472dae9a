/*
 * signatures.c
 *		The functions that have three forms, because they have gained arguments: see log/read.sql.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "base/signatures.h"

char *
signatures_public_name(Oid function)
{
	char *name = get_func_name(function);

	return name[0] == '_' ? pnstrdup(name + 1, strlen(name) - strlen("__0_1")) : name;
}

/* The old signature ends with the tenant, which in the longest form is the one anycompatible. */
static Oid
find_first(Oid function)
{
	Oid *types;
	int count;
	int length = 0;

	(void) get_func_signature(function, &types, &count);
	while (length < count && types[length] != ANYCOMPATIBLEOID)
		length++;
	if (length < count)
		types[length++] = TEXTOID;
	return GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid,
						   CStringGetDatum(signatures_public_name(function)),
						   PointerGetDatum(buildoidvector(types, length)),
						   ObjectIdGetDatum(get_func_namespace(function)));
}

void
signatures_check_first(FunctionCallInfo fcinfo)
{
	Oid first = find_first(fcinfo->flinfo->fn_oid);

	if (OidIsValid(first) &&
		compat_function_aclcheck(first, GetUserId(), ACL_EXECUTE) != ACLCHECK_OK)
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, get_func_name(first));
}
