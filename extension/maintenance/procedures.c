/*
 * procedures.c
 *		SQL: archive_log, unarchive_log and run_maintenance.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "storage/proc.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "commit/wakeup.h"
#include "maintenance/pass.h"
#include "projections/turn.h"
#include "store/privileged.h"

PG_FUNCTION_INFO_V1(eventloom_archive_log);
PG_FUNCTION_INFO_V1(eventloom_unarchive_log);
PG_FUNCTION_INFO_V1(eventloom_run_maintenance);

#define REPORT_MILLISECONDS 2000

/* For how long one tenant's open transaction may keep the other tenants waiting. */
#define PATIENCE_MILLISECONDS 2000

static void
report(const Pass *pass, const char *verb)
{
	if (pass->set_by != 0)
		ereport(NOTICE, (errmsg("removed " INT64_FORMAT " events and archived " INT64_FORMAT,
								pass->removed, pass->archived)));
	else
		ereport(NOTICE, (errmsg("%s " INT64_FORMAT " events", verb, pass->archived)));
}

static void
heed_patience(Pass *pass)
{
	if (pass->set_by != 0 && pass_gives_up(pass, PATIENCE_MILLISECONDS))
		ereport(WARNING,
				(errmsg("tenant \"%s\" is locked, and is left for the next run", pass->tenant),
				 errhint("eventloom.blockers shows by whom.")));
	else if (pass->set_by == 0 && LockTimeout > 0 && pass_gives_up(pass, LockTimeout))
		ereport(ERROR, (errcode(ERRCODE_LOCK_NOT_AVAILABLE),
						errmsg("canceling statement due to lock timeout")));
}

/* One tenant's failure does not keep the rules from the others, and is raised at the end. */
static void
run(Pass *pass, const char *verb)
{
	TimestampTz reported = GetCurrentTimestamp();
	ErrorData *failure = NULL;

	SPI_commit();
	while (!pass->is_over)
	{
		ErrorData *error = pass_step(pass);

		if (error != NULL && pass->set_by != 0)
			ereport(WARNING, (errcode(error->sqlerrcode),
							  errmsg("maintenance of tenant \"%s\" has failed: %s", pass->tenant,
									 error->message)));
		failure = failure != NULL ? failure : error;
		heed_patience(pass);
		if (TimestampDifferenceExceeds(reported, GetCurrentTimestamp(), REPORT_MILLISECONDS))
		{
			report(pass, verb);
			reported = GetCurrentTimestamp();
		}
		if (pass->rest > 0)
			wakeup_nap(pass->rest);
	}
	if (failure != NULL)
		ThrowErrorData(failure);
	report(pass, verb);
}

static void
move_events(FunctionCallInfo fcinfo, const char *task, const char *argument, const char *verb)
{
	static Statement begin = {"SELECT eventloom._begin_archiving($1, $2, $3)"};
	Pass pass = {.has_place = true};
	text *tenant;

	turn_require_procedure(fcinfo, psprintf("%s_log()", task));
	SPI_connect_ext(SPI_OPT_NONATOMIC);
	tenant = call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES);
	text_to_cstring_buffer(tenant, pass.tenant, sizeof(pass.tenant));
	strlcpy(pass.task, task, sizeof(pass.task));
	text_to_cstring_buffer(
		DatumGetTextPP(
			privileged_value(&begin,
							 ARGUMENTS(TEXT_ARGUMENT(cstring_to_text(task)), TEXT_ARGUMENT(tenant),
									   INT8_ARGUMENT(call_number(fcinfo, 1, argument))))
				.value),
		pass.place, sizeof(pass.place));
	run(&pass, verb);
	SPI_finish();
}

/* archive_log(tenant, up_to) */
Datum
eventloom_archive_log(PG_FUNCTION_ARGS)
{
	move_events(fcinfo, "archive", "up_to", "archived");
	PG_RETURN_VOID();
}

/* unarchive_log(tenant, after_offset) */
Datum
eventloom_unarchive_log(PG_FUNCTION_ARGS)
{
	move_events(fcinfo, "unarchive", "after_offset", "brought back");
	PG_RETURN_VOID();
}

Datum
eventloom_run_maintenance(PG_FUNCTION_ARGS)
{
	static Statement adopt = {"SELECT eventloom._needs_maintenance(true)"};

	turn_require_procedure(fcinfo, "run_maintenance()");
	SPI_connect_ext(SPI_OPT_NONATOMIC);

	/* In a restored database, this is what lets the background workers begin. */
	if (DatumGetBool(privileged_value(&adopt, NULL).value))
		wakeup_at_commit(WAKEUP_RUNNERS, NULL);
	run(&(Pass){DT_NOEND}, NULL);
	SPI_finish();
	PG_RETURN_VOID();
}
