/*
 * snapshot.c
 *		SQL: save_snapshot. load_stream is among the reads.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "api/call.h"
#include "name.h"
#include "storage/privileged.h"

PG_FUNCTION_INFO_V1(eventloom_save_snapshot);

/* save_snapshot(stream, stream_version, state, schema_version, tenant) */
Datum
eventloom_save_snapshot(PG_FUNCTION_ARGS)
{
	static Statement save = {"SELECT eventloom._save_snapshot($1, $2, $3, $4, $5)"};
	text *tenant = call_readable_tenant(fcinfo, ACCESS_WRITE);
	text *stream = call_name(fcinfo, 0, "stream", MAX_STREAM_BYTES);
	int64 version = call_number(fcinfo, 1, "stream_version");
	Jsonb *state = call_document(fcinfo, 2, "state");

	PreventCommandIfReadOnly("save_snapshot()");
	return privileged_value(&save,
							ARGUMENTS(TEXT_ARGUMENT(tenant), TEXT_ARGUMENT(stream),
									  INT8_ARGUMENT(version), pointer_argument(JSONBOID, state),
									  {INT4OID, call_required(fcinfo, 3, "schema_version")}))
		.value;
}
