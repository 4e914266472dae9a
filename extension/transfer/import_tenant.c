/*
 * import_tenant.c
 *		SQL: import_tenant.
 *
 * The steps that need our rights are called from here and granted to nobody, so
 * none can be left out.
 */
#include "postgres.h"

#include "executor/spi.h"

#include "base/call.h"
#include "base/name.h"
#include "store/catalog.h"
#include "tenancy/scope.h"
#include "transfer/export_source.h"

PG_FUNCTION_INFO_V1(eventloom_import_tenant);

/* import_tenant(tenant, source) */
Datum
eventloom_import_tenant(PG_FUNCTION_ARGS)
{
	static Statement begin = {"SELECT eventloom._begin_import($1)"};
	static Statement require_no_rows = {"SELECT eventloom._require_no_rows($1, $2)"};
	static Statement store = {"SELECT eventloom._store_records($1, $2)"};
	static Statement end = {"SELECT eventloom._end_import($1, $2)"};
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	Oid source = DatumGetObjectId(call_required(fcinfo, 1, "source"));
	const char *exported;
	const char *query;
	Jsonb *header;
	int64 events;

	scope_require_access(ACCESS_ADMINISTER);
	query = export_source_query(source);
	privileged_value(&begin, ARGUMENTS(TEXT_ARGUMENT(tenant)));

	SPI_connect();
	header = export_source_verify(query);
	exported = export_source_string(header, "tenant");
	if (exported != NULL && !name_is(tenant, exported))
		ereport(NOTICE, (errmsg("importing the export of tenant \"%s\" as \"%.*s\"", exported,
								NAME_FORMAT(tenant))));
	if (getKeyJsonValueFromContainer(&header->root, "tables", 6, NULL) != NULL &&
		catalog_storage_format() != STORAGE_FORMAT_0_1)
		privileged_value(&require_no_rows,
						 ARGUMENTS(TEXT_ARGUMENT(tenant), pointer_argument(JSONBOID, header)));
	events = export_source_load(tenant, query, header, &store);
	privileged_value(&end, ARGUMENTS(TEXT_ARGUMENT(tenant), pointer_argument(JSONBOID, header)));
	SPI_finish();
	PG_RETURN_INT64(events);
}
