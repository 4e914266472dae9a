/*
 * import.c
 *		SQL: import_events, imported_offset.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "api/call.h"
#include "name.h"
#include "rules/import.h"
#include "storage/positions.h"

PG_FUNCTION_INFO_V1(eventloom_import_events);
PG_FUNCTION_INFO_V1(eventloom_imported_offset);

static void
audit_import(const text *tenant, Oid source, int64 count)
{
	Oid types[] = {TEXTOID, REGCLASSOID, INT8OID};
	Datum values[] = {PointerGetDatum(tenant), ObjectIdGetDatum(source), Int64GetDatum(count)};
	Oid caller;
	int context;

	/* Administrators cannot write the audit themselves. An error restores the user. */
	GetUserIdAndSecContext(&caller, &context);
	SetUserIdAndSecContext(BOOTSTRAP_SUPERUSERID, context | SECURITY_LOCAL_USERID_CHANGE);
	SPI_connect();
	SPI_execute_with_args("SELECT eventloom._audit_import($1, $2, $3)", lengthof(types), types,
						  values, NULL, false, 0);
	SPI_finish();
	SetUserIdAndSecContext(caller, context);
}

/* import_events(tenant, source) */
Datum
eventloom_import_events(PG_FUNCTION_ARGS)
{
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	Oid source = DatumGetObjectId(call_required(fcinfo, 1, "source"));
	int64 count;

	scope_require_access(ACCESS_ADMINISTER);
	count = import_history(tenant, source);
	audit_import(tenant, source, count);
	PG_RETURN_INT64(count);
}

/* imported_offset(position, tenant) */
Datum
eventloom_imported_offset(PG_FUNCTION_ARGS)
{
	text *tenant = call_tenant(fcinfo, 1, ACCESS_READ);
	int64 position = DatumGetInt64(call_required(fcinfo, 0, "position"));
	ImportedPosition found = {0};

	scope_require_readable(tenant);
	positions_find(tenant, GetActiveSnapshot(), position, &found);
	PG_RETURN_INT64(found.tenant_offset);
}
