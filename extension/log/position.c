/*
 * position.c
 *		Places in a tenant's log: the one of a moment, and whether a consumer's is still there.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "fmgr.h"
#include "utils/snapmgr.h"

#include "base/sqlstate.h"
#include "log/position.h"

PG_FUNCTION_INFO_V1(eventloom_unchecked_offset_at);

/* Times rise with offsets, as both are drawn under the tenant's lock, so bisection needs no index.
 */
int64
position_at(EventReader *reader, TimestampTz moment, Barrier *barrier)
{
	const Event *event = event_reader_head(reader);
	int64 found = 0;
	int64 last = event != NULL ? event->tenant_offset : 0;

	for (int64 probe = last; found < last; probe = found + (last - found + 1) / 2)
	{
		event_reader_scan_log(reader, probe, last);
		event = event_reader_next(reader);
		if (event == NULL || event->recorded_at > moment)
			last = probe - 1;
		else
		{
			found = event->tenant_offset;
			barrier_include(barrier, found, event->writer);
		}
	}
	return found;
}

static bool
has_id(const Event *event, const pg_uuid_t *event_id)
{
	return event != NULL && memcmp(&event->event_id, event_id, UUID_LEN) == 0;
}

/* The event may just be newer than the reader's snapshot. One that was removed counts as there. */
static bool
is_there_now(const text *tenant, int64 offset, const pg_uuid_t *event_id)
{
	EventReader *latest = event_reader_open(tenant, SnapshotSelf);
	const Event *event = event_reader_at(latest, offset);
	bool is_there = event != NULL ? has_id(event, event_id)
								  : offset > 0 && offset <= event_reader_removed_through(latest);

	event_reader_close(latest);
	return is_there;
}

void
position_require_event(EventReader *reader, const text *tenant, int64 offset,
					   const pg_uuid_t *event_id)
{
	const Event *event = event_reader_at(reader, offset);
	bool is_missing = event == NULL;

	if (has_id(event, event_id) || (is_missing && is_there_now(tenant, offset, event_id)))
		return;
	event = event_reader_head(reader);
	ereport(ERROR,
			(errcode(ERRCODE_LOG_REWOUND),
			 errmsg("the log has been rewound: it has %s event at offset " INT64_FORMAT,
					is_missing ? "no" : "another", offset),
			 errdetail("offset=" INT64_FORMAT " head=" INT64_FORMAT, offset,
					   event != NULL ? event->tenant_offset : 0),
			 errhint("%s", is_missing && RecoveryInProgress()
							   ? "This is a standby, which may just be behind. Ask the primary."
							   : "Go back to a position whose event is still there, or to 0.")));
}

/* _offset_at(tenant, moment): with no check of role or scope */
Datum
eventloom_unchecked_offset_at(PG_FUNCTION_ARGS)
{
	EventReader *reader = event_reader_open(PG_GETARG_TEXT_PP(0), GetActiveSnapshot());
	int64 offset = position_at(reader, PG_GETARG_INT64(1), &(Barrier){0});

	event_reader_close(reader);
	PG_RETURN_INT64(offset);
}
