/*
 * stored.c
 *		SQL: events as they are stored, in the table or the archive, for our own queries.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "base/call.h"
#include "base/name.h"
#include "commit/barrier.h"
#include "store/event_reader.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_stored_events);
PG_FUNCTION_INFO_V1(eventloom_is_erased);

/* Views call it with their user's rights. An administrator could export any tenant. */
static void
require_may_see(const text *tenant)
{
	if (has_bypassrls_privilege(GetUserId()) ||
		(scope_has_access(ACCESS_ADMINISTER) && !scope_is_confined()))
		return;
	if (!scope_has_access(ACCESS_ADMINISTER))
		scope_require_access(ACCESS_READ);
	scope_require_readable(scope_tenant(tenant));
}

/* _stored_events(tenant, stream, first, last, max_count, types, with_data) */
Datum
eventloom_stored_events(PG_FUNCTION_ARGS)
{
	Barrier barrier = {0};
	EventReader *reader;
	const Event *event;
	text **types = NULL;
	int type_count;
	text *tenant;
	int64 first;
	int64 last;
	int64 wanted;
	bool with_data;
	Rows rows;

	call_begin_rows(&rows, fcinfo, EVENTS_COLUMNS);
	tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	require_may_see(tenant);
	first = call_number_or(fcinfo, 2, "first", PG_INT64_MAX);
	last = call_number_or(fcinfo, 3, "last", 0);
	wanted = call_number_or(fcinfo, 4, "max_count", PG_INT64_MAX);
	type_count = call_has(fcinfo, 5) ? event_labels(PG_GETARG_DATUM(5), &types) : 0;
	with_data = call_has(fcinfo, 6) && PG_GETARG_BOOL(6);

	reader = event_reader_open(tenant, GetActiveSnapshot());
	if (call_has(fcinfo, 1))
		event_reader_scan_stream(reader, call_name(fcinfo, 1, "stream", MAX_STREAM_BYTES), first,
								 last, false);
	else
		event_reader_scan_log(reader, first, last);
	while (wanted > 0 && (event = event_reader_next(reader)) != NULL)
		if ((type_count == 0 || name_in_list(event->type, types, type_count)) &&
			(!with_data || event->data != (Datum) 0))
		{
			Datum values[EVENTS_COLUMNS];
			bool nulls[EVENTS_COLUMNS];

			event_to_row(event, values, nulls);
			call_add_row(&rows, values, nulls);
			barrier_include(&barrier, event->tenant_offset, event->writer);
			wanted--;
		}
	event_reader_close(reader);
	barrier_wait(barrier.writer);
	return call_end_rows(&rows);
}

/* _is_erased(tenant, stream) */
Datum
eventloom_is_erased(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(event_reader_is_erased(PG_GETARG_TEXT_PP(0), PG_GETARG_TEXT_PP(1)));
}
