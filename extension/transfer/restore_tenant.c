/*
 * restore_tenant.c
 *		SQL: restore_tenant, whose steps are in restore_tenant.sql, and its way to run handlers.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/snapmgr.h"

#include "base/call.h"
#include "base/name.h"
#include "log/append.h"
#include "projections/handler.h"
#include "projections/inline.h"
#include "store/event_reader.h"
#include "tenancy/scope.h"
#include "timers/schedule.h"
#include "transfer/export_source.h"

PG_FUNCTION_INFO_V1(eventloom_restore_tenant);
PG_FUNCTION_INFO_V1(eventloom_run_handler);

/* restore_tenant(tenant, source) */
Datum
eventloom_restore_tenant(PG_FUNCTION_ARGS)
{
	static Statement begin = {"SELECT eventloom._begin_restore($1, $2)"};
	static Statement store = {"SELECT eventloom._restore_records($1, $2)"};
	static Statement end = {"SELECT eventloom._end_restore($1, $2, $3)"};
	text *tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	Oid source = DatumGetObjectId(call_required(fcinfo, 1, "source"));
	const char *query;
	Jsonb *header;
	Datum before;

	scope_require_access(ACCESS_ADMINISTER);
	PreventCommandIfReadOnly("restore_tenant()");
	query = export_source_query(source);

	SPI_connect();
	header = export_source_verify(query);
	before = privileged_value(&begin,
							  ARGUMENTS(TEXT_ARGUMENT(tenant), pointer_argument(JSONBOID, header)))
				 .value;
	(void) export_source_load(tenant, query, header, &store);
	privileged_value(&end, ARGUMENTS(TEXT_ARGUMENT(tenant), pointer_argument(JSONBOID, header),
									 {JSONBOID, before}));
	SPI_finish();
	PG_RETURN_VOID();
}

typedef struct Stretch
{
	HandlerRun run;
	int64 head;
	bool keep_appends;
} Stretch;

static void
run_stretch(void *state)
{
	static Statement cut = {"SELECT eventloom._cut_log($1, $2)"};
	Stretch *stretch = state;

	schedule_is_frozen = !stretch->keep_appends;
	PG_TRY();
	{
		handler_run(&stretch->run, SnapshotSelf);
	}
	PG_FINALLY();
	{
		schedule_is_frozen = false;
	}
	PG_END_TRY();
	if (!stretch->keep_appends)
		privileged_value(
			&cut, ARGUMENTS(TEXT_ARGUMENT(stretch->run.tenant), INT8_ARGUMENT(stretch->head)));
}

/*
 * _run_handler(tenant, name, version, after, up_to, keep_appends)
 *
 * Inline projections see what the handler appends only when it has finished,
 * and so never see the events that are taken back.
 */
Datum
eventloom_run_handler(PG_FUNCTION_ARGS)
{
	static Statement start = {"SELECT eventloom._start_of($1, $2, $3)"};
	text *tenant = PG_GETARG_TEXT_PP(0);
	NullableDatum started;
	Stretch stretch = {{NULL, tenant, PG_GETARG_INT64(3), PG_GETARG_INT64(4)},
					   .keep_appends = PG_GETARG_BOOL(5)};

	/* A grant of all functions in the schema must not hand out every registrant's rights. */
	if (!superuser())
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, "_run_handler");
	(void) append_lock_tenant(tenant);
	stretch.head = event_reader_head_offset(tenant, SnapshotSelf, NULL);
	stretch.run.projection = projections_find_any(PG_GETARG_TEXT_PP(1), PG_GETARG_INT32(2));
	if (stretch.run.projection == NULL || stretch.run.projection->handler == NULL)
		PG_RETURN_VOID();

	/* It gets no event that it would have left out. */
	started =
		privileged_value(&start, ARGUMENTS(PROGRESS_ARGUMENTS(tenant, stretch.run.projection)));
	stretch.run.reached = Max(stretch.run.reached, DatumGetInt64(started.value));
	stretch.run.held = held_load(tenant, stretch.run.projection);
	if (stretch.run.reached < stretch.run.up_to)
		inline_project(tenant, stretch.head, run_stretch, &stretch);
	PG_RETURN_VOID();
}
