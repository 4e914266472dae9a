/*
 * scope_functions.c
 *		SQL: set_tenant, current_tenant, and what the policies call.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "base/call.h"
#include "base/name.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_set_tenant);
PG_FUNCTION_INFO_V1(eventloom_current_tenant);
PG_FUNCTION_INFO_V1(eventloom_view_scope);
PG_FUNCTION_INFO_V1(eventloom_as_uuid);
PG_FUNCTION_INFO_V1(eventloom_current_tenant_uuid);
PG_FUNCTION_INFO_V1(eventloom_as_bigint);
PG_FUNCTION_INFO_V1(eventloom_current_tenant_bigint);
PG_FUNCTION_INFO_V1(eventloom_writable);

Datum
eventloom_set_tenant(PG_FUNCTION_ARGS)
{
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);

	scope_set(tenant);
	PG_RETURN_TEXT_P(tenant);
}

Datum
eventloom_current_tenant(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(scope_tenant(NULL));
}

/* 0 unless the name is a uuid exactly as uuid_out prints one. */
static Datum
canonical_uuid(const text *tenant)
{
	static const char pattern[] = "00000000-0000-0000-0000-000000000000";
	char *name = text_to_cstring(tenant);

	if (strlen(name) != strlen(pattern))
		return (Datum) 0;
	for (int i = 0; pattern[i] != '\0'; i++)
		if (strchr(pattern[i] == '-' ? "-" : "0123456789abcdef", name[i]) == NULL)
			return (Datum) 0;
	return DirectFunctionCall1(uuid_in, CStringGetDatum(name));
}

Datum
eventloom_as_uuid(PG_FUNCTION_ARGS)
{
	Datum uuid = canonical_uuid(PG_GETARG_TEXT_PP(0));

	fcinfo->isnull = uuid == (Datum) 0;
	return uuid;
}

Datum
eventloom_current_tenant_uuid(PG_FUNCTION_ARGS)
{
	text *tenant = scope_tenant(NULL);
	Datum uuid = canonical_uuid(tenant);

	if (uuid == (Datum) 0)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
				 errmsg("tenant \"%.*s\" cannot use a table whose tenant column is a uuid",
						NAME_FORMAT(tenant)),
				 errdetail("Its name must be a uuid in lower case, with the usual hyphens.")));
	return uuid;
}

/* False unless the name is a number exactly as int8out prints one. */
static bool
canonical_bigint(const text *tenant, int64 *number)
{
	char *name = text_to_cstring(tenant);
	char printed[MAXINT8LEN + 1];

	*number = strtoi64(name, NULL, 10);
	pg_lltoa(*number, printed);
	return strcmp(name, printed) == 0;
}

Datum
eventloom_as_bigint(PG_FUNCTION_ARGS)
{
	int64 number;

	if (!canonical_bigint(PG_GETARG_TEXT_PP(0), &number))
		PG_RETURN_NULL();
	PG_RETURN_INT64(number);
}

Datum
eventloom_current_tenant_bigint(PG_FUNCTION_ARGS)
{
	text *tenant = scope_tenant(NULL);
	int64 number;

	if (!canonical_bigint(tenant, &number))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
				 errmsg("tenant \"%.*s\" cannot use a table whose tenant column is an integer",
						NAME_FORMAT(tenant)),
				 errdetail("Its name must be a decimal number, with no plus sign, leading zero or "
						   "space.")));
	PG_RETURN_INT64(number);
}

/* _writable(tenant): anyone may call it, so it answers only for their own tenants */
Datum
eventloom_writable(PG_FUNCTION_ARGS)
{
	text *tenant = PG_GETARG_TEXT_PP(0);

	if (!superuser())
		scope_require_allowed(tenant);
	scope_require_writable(tenant);
	PG_RETURN_BOOL(true);
}

/* _view_scope() */
Datum
eventloom_view_scope(PG_FUNCTION_ARGS)
{
	text *tenant;

	if (!scope_has_access(ACCESS_ADMINISTER))
		scope_require_access(ACCESS_READ);
	else if (!scope_is_confined())
		PG_RETURN_NULL();
	tenant = scope_tenant(NULL);
	scope_require_readable(tenant);
	PG_RETURN_TEXT_P(tenant);
}
