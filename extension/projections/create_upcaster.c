/*
 * create_upcaster.c
 *		SQL: create_upcaster. The function is looked up as the caller; the rest is in SQL.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/call.h"
#include "base/name.h"
#include "definitions/upcast.h"
#include "store/privileged.h"
#include "tenancy/run_as.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_create_upcaster);

/* create_upcaster(from_type, to_type, function) */
Datum
eventloom_create_upcaster(PG_FUNCTION_ARGS)
{
	static Statement create = {"SELECT eventloom._create_upcaster($1, $2, $3, $4, $5)"};
	text *from_type = call_name(fcinfo, 0, "from_type", MAX_LABEL_BYTES);
	text *to_type = call_name(fcinfo, 1, "to_type", MAX_LABEL_BYTES);
	text *function = NULL;

	scope_require_access(ACCESS_ADMINISTER);
	if (call_has(fcinfo, 2))
		function =
			run_as_function_name(upcast_lookup(call_name(fcinfo, 2, "function", MAX_STREAM_BYTES)));
	privileged_value(&create,
					 ARGUMENTS(TEXT_ARGUMENT(from_type), TEXT_ARGUMENT(to_type),
							   TEXT_ARGUMENT(function),
							   {REGROLEOID, ObjectIdGetDatum(GetUserId()), function == NULL},
							   TEXT_ARGUMENT(function != NULL ? run_as_search_path() : NULL)));
	PG_RETURN_VOID();
}
