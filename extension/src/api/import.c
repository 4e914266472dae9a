/*
 * import.c
 *		SQL: import_events, imported_offset.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "api/call.h"
#include "name.h"
#include "rules/import.h"
#include "storage/positions.h"

PG_FUNCTION_INFO_V1(eventloom_import_events);
PG_FUNCTION_INFO_V1(eventloom_imported_offset);

/* import_events(tenant, source) */
Datum
eventloom_import_events(PG_FUNCTION_ARGS)
{
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	Oid source = DatumGetObjectId(call_required(fcinfo, 1, "source"));
	int64 count;

	scope_require_access(ACCESS_ADMINISTER);
	count = import_history(tenant, source);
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
