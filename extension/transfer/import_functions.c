/*
 * import_functions.c
 *		SQL: import_events, imported_offset.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "base/call.h"
#include "base/name.h"
#include "store/privileged.h"
#include "tenancy/caller.h"
#include "transfer/import_events.h"
#include "transfer/positions.h"

PG_FUNCTION_INFO_V1(eventloom_import_events);
PG_FUNCTION_INFO_V1(eventloom_imported_offset);

static text *
qualified_name(Oid relation)
{
	return cstring_to_text(quote_qualified_identifier(
		get_namespace_name(get_rel_namespace(relation)), get_rel_name(relation)));
}

/* import_events(tenant, source) */
Datum
eventloom_import_events(PG_FUNCTION_ARGS)
{
	static Statement audit = {"SELECT eventloom._audit('import_events', $1, "
							  "pg_catalog.jsonb_build_object('source', $2, 'events', $3))"};
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	Oid source = DatumGetObjectId(call_required(fcinfo, 1, "source"));
	int64 count;

	scope_require_access(ACCESS_ADMINISTER);
	count = import_events(tenant, source);
	privileged_value(&audit, ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(qualified_name(source)),
									   INT8_ARGUMENT(count)));
	PG_RETURN_INT64(count);
}

/* imported_offset(position, tenant) */
Datum
eventloom_imported_offset(PG_FUNCTION_ARGS)
{
	text *tenant = caller_readable_tenant(fcinfo, 1, ACCESS_READ);
	int64 position = DatumGetInt64(call_required(fcinfo, 0, "position"));
	ImportedPosition found = {0};

	positions_find(tenant, GetActiveSnapshot(), position, &found);
	PG_RETURN_INT64(found.tenant_offset);
}
