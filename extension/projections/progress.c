/*
 * progress.c
 *		Reads, locks and moves an async projection's checkpoint and its held streams.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "base/attempts.h"
#include "commit/posts.h"
#include "projections/progress.h"
#include "store/catalog.h"
#include "store/event_reader.h"
#include "store/privileged.h"

static TimestampTz
time_or_never(Datum value, bool null)
{
	return null ? DT_NOEND : DatumGetTimestampTz(value);
}

static void
keep_state(void *state, Datum *values, bool *nulls)
{
	*(BatchState *) state = (BatchState){DatumGetInt64(values[0]),
										 DatumGetInt32(values[1]) > 0,
										 time_or_never(values[2], nulls[2]),
										 DatumGetBool(values[3]),
										 DatumGetBool(values[4]),
										 nulls[5] ? NULL : DatumGetTextPCopy(values[5]),
										 nulls[6] ? 0 : DatumGetInt64(values[6]),
										 nulls[7] ? 0 : DatumGetInt64(values[7]),
										 time_or_never(values[8], nulls[8])};
}

BatchState
progress_read(const text *tenant, const Projection *projection)
{
	static Statement query = {"SELECT * FROM eventloom._batch_state($1, $2, $3)"};
	static Statement old_query = {
		"SELECT c.tenant_offset, c.attempts, c.retry_at, false, false, NULL, NULL, NULL, NULL"
		" FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = ($1, $2, $3)"};
	BatchState state = {.stream_retry_at = DT_NOEND};

	privileged_rows(catalog_storage_format() == STORAGE_FORMAT_0_1 ? &old_query : &query,
					ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection)), keep_state, &state);
	return state;
}

bool
progress_try_lock(const text *tenant, const Projection *projection)
{
	static Statement begin = {"SELECT eventloom._begin_batch($1, $2, $3)"};

	return !privileged_value(&begin, ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection))).isnull;
}

bool
progress_try_lock_retry(const HandlerRun *run, const BatchState *state)
{
	static Statement begin = {"SELECT eventloom._begin_retry($1, $2, $3, $4)"};

	if ((!state->failing && run->stream == NULL) || catalog_storage_format() == STORAGE_FORMAT_0_1)
		return true;
	return DatumGetBool(
		privileged_value(&begin, ARGUMENTS(PROGRESS_ARGUMENTS(run->tenant, run->projection),
										   TEXT_ARGUMENT(run->stream)))
			.value);
}

/* The schema of 0.1.0 has no held streams, and counts every failure alike. */
static const char *
record_in_old_schema(const HandlerRun *run, const Event *event, const ErrorData *failure)
{
	static Statement end = {"SELECT eventloom._end_batch($1, $2, $3, $4, $5, $6, $7, $8)"};
	int attempts = DatumGetInt32(
		privileged_value(
			&end,
			ARGUMENTS(PROGRESS_ARGUMENTS(run->tenant, run->projection), INT8_ARGUMENT(run->reached),
					  pointer_argument(UUIDOID, failure != NULL ? &event->event_id : NULL),
					  TEXT_ARGUMENT(failure != NULL ? attempts_sqlstate(failure) : NULL),
					  INT4_ARGUMENT(attempts_allowed), INT4_ARGUMENT(attempts_first_delay)))
			.value);

	if (failure != NULL)
		posts_add(agenda_key(run->projection->name, run->projection->version), run->tenant, true);
	return attempts >= attempts_allowed ? "paused" : "retrying";
}

/* Returns the state that it leads to. */
static const char *
record_failure(const HandlerRun *run, const Event *event, const ErrorData *failure)
{
	static Statement fail = {
		"SELECT eventloom._fail_batch($1, $2, $3, $4 - 1, $4, $10, $5, $6, $7, $8, $9)"};
	static Statement fail_held = {
		"SELECT eventloom._fail_held($1, $2, $3, $4, $5, $6, $7, $8, $9)"};

	if (catalog_storage_format() == STORAGE_FORMAT_0_1)
		return record_in_old_schema(run, event, failure);
	return TextDatumGetCString(
		privileged_value(
			run->stream != NULL ? &fail_held : &fail,
			ARGUMENTS(PROGRESS_ARGUMENTS(run->tenant, run->projection),
					  INT8_ARGUMENT(event->tenant_offset), TEXT_ARGUMENT(event->stream),
					  INT8_ARGUMENT(event->stream_version), BOOL_ARGUMENT(event->data == (Datum) 0),
					  TEXT_ARGUMENT(attempts_sqlstate(failure)),
					  TEXT_ARGUMENT(attempts_error_text(failure)),
					  pointer_argument(UUIDOID, &event->event_id)))
			.value);
}

/* The handler's message may quote a payload, so the client does not get it. */
static void
report_failure(const HandlerRun *run, int64 offset, const ErrorData *failure, const char *state)
{
	bool retries = strcmp(state, "retrying") == 0;

	ereport(
		retries ? LOG : WARNING,
		(errmsg("projection \"%.*s\" version %d %s in tenant \"%.*s\": offset " INT64_FORMAT
				" failed with SQLSTATE %s",
				NAME_FORMAT(run->projection->name), run->projection->version,
				retries						   ? "will retry"
				: strcmp(state, "parked") == 0 ? "has parked an event"
											   : "is paused",
				NAME_FORMAT(run->tenant), offset, unpack_sql_state(failure->sqlerrcode)),
		 errdetail("%s has the handler's message.", catalog_storage_format() == STORAGE_FORMAT_0_1
														? "The server log"
														: "eventloom.projection_failures"),
		 errdetail_log("%s", failure->message)));
}

/* The first event that the run has not passed. */
static const Event *
next_event(EventReader *reader, const HandlerRun *run)
{
	const Event *event;

	if (run->stream == NULL)
		event_reader_scan_log(reader, run->reached + 1, PG_INT64_MAX);
	else
		event_reader_scan_stream(reader, run->stream, run->stream_version, PG_INT64_MAX, false);
	do
		event = event_reader_next(reader);
	while (event != NULL && event->tenant_offset <= run->reached);
	return event;
}

static void
advance_held(const HandlerRun *run, const Event *next, int64 checkpoint)
{
	static Statement advance = {"SELECT eventloom._advance_held($1, $2, $3, $4, $5, $6)"};
	bool is_free = next == NULL || next->tenant_offset > checkpoint;

	privileged_value(
		&advance,
		ARGUMENTS(PROGRESS_ARGUMENTS(run->tenant, run->projection), TEXT_ARGUMENT(run->stream),
				  {INT8OID, Int64GetDatum(is_free ? 0 : next->stream_version), is_free},
				  INT8_ARGUMENT(is_free ? 0 : next->tenant_offset)));
}

void
progress_record(const HandlerRun *run, const BatchState *before, const ErrorData *failure)
{
	static Statement move = {"SELECT eventloom._set_checkpoint($1, $2, $3, $4)"};

	wakeup_at_commit(WAKEUP_CHECKPOINTS, run->tenant);
	if (failure != NULL || run->stream != NULL)
	{
		EventReader *reader = event_reader_open(run->tenant, GetActiveSnapshot());
		const Event *event = next_event(reader, run);

		if (failure != NULL && event != NULL)
			report_failure(run, event->tenant_offset, failure, record_failure(run, event, failure));
		else if (run->stream != NULL)
			advance_held(run, event, before->checkpoint);
		event_reader_close(reader);
	}
	else if (catalog_storage_format() == STORAGE_FORMAT_0_1)
		(void) record_in_old_schema(run, NULL, NULL);
	else
		privileged_value(&move, ARGUMENTS(PROGRESS_ARGUMENTS(run->tenant, run->projection),
										  INT8_ARGUMENT(run->reached)));
}
