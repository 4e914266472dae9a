/*
 * columns.h
 *		The columns of every table and row type that C code takes apart.
 *
 * They count from 0, and leave out dropped columns: a user may once have added one
 * and dropped it again, so they are not attribute numbers. catalog.h translates.
 */
#ifndef EVENTLOOM_COLUMNS_H
#define EVENTLOOM_COLUMNS_H

/* eventloom.store */
enum
{
	STORE_SINGLETON,
	STORE_MULTI_TENANT,
	STORE_COLUMNS
};

/* eventloom.tenants */
enum
{
	TENANTS_TENANT,
	TENANTS_STATE,
	TENANTS_CREATED_AT,
	TENANTS_COLUMNS
};

/* eventloom.tenant_grants */
enum
{
	GRANTS_TENANT,
	GRANTS_ROLE,
	GRANTS_COLUMNS
};

/* eventloom.events */
enum
{
	EVENTS_TENANT,
	EVENTS_STREAM,
	EVENTS_STREAM_VERSION,
	EVENTS_TENANT_OFFSET,
	EVENTS_EVENT_ID,
	EVENTS_TYPE,
	EVENTS_DATA,
	EVENTS_METADATA,
	EVENTS_TAGS,
	EVENTS_APPEND_ID,
	EVENTS_RECORDED_AT,
	EVENTS_APPEND_POSITION,
	EVENTS_COLUMNS
};

/* eventloom.event_tags */
enum
{
	TAGS_TENANT,
	TAGS_TAG,
	TAGS_TENANT_OFFSET,
	TAGS_COLUMNS
};

/* eventloom.imported_positions */
enum
{
	POSITIONS_TENANT,
	POSITIONS_FIRST_POSITION,
	POSITIONS_FIRST_OFFSET,
	POSITIONS_POSITIONS,
	POSITIONS_COLUMNS
};

/* eventloom.snapshots */
enum
{
	SNAPSHOTS_TENANT,
	SNAPSHOTS_STREAM,
	SNAPSHOTS_SCHEMA_VERSION,
	SNAPSHOTS_STREAM_VERSION,
	SNAPSHOTS_STATE,
	SNAPSHOTS_SAVED_AT,
	SNAPSHOTS_COLUMNS
};

/* eventloom.projections */
enum
{
	PROJECTIONS_NAME,
	PROJECTIONS_VERSION,
	PROJECTIONS_MODE,
	PROJECTIONS_HANDLER,
	PROJECTIONS_TYPES,
	PROJECTIONS_OWNER,
	PROJECTIONS_SEARCH_PATH,
	PROJECTIONS_HOME,
	PROJECTIONS_STARTED_AT, /* the schema of 0.1.0 ends before this */
	PROJECTIONS_CONTINUE_FROM,
	PROJECTIONS_TABLES,
	PROJECTIONS_ON_ERROR,
	PROJECTIONS_SKIP_ERASED,
	PROJECTIONS_TRACE,
	PROJECTIONS_COLUMNS
};

/* eventloom.audit */
enum
{
	AUDIT_ACTED_AT,
	AUDIT_ACTOR,
	AUDIT_ACTION,
	AUDIT_TENANT,
	AUDIT_DETAIL,
	AUDIT_COLUMNS
};

/* The type eventloom.envelope */
enum
{
	ENVELOPE_TENANT,
	ENVELOPE_STREAM,
	ENVELOPE_STREAM_VERSION,
	ENVELOPE_TENANT_OFFSET,
	ENVELOPE_EVENT_ID,
	ENVELOPE_TYPE,
	ENVELOPE_DATA,
	ENVELOPE_METADATA,
	ENVELOPE_TAGS,
	ENVELOPE_APPEND_ID,
	ENVELOPE_RECORDED_AT,
	ENVELOPE_COLUMNS
};

/* The type eventloom.append_result: the envelope, then one more. */
enum
{
	RESULT_WAS_RETRY = ENVELOPE_COLUMNS,
	RESULT_COLUMNS
};

/* The most that one of these tables has, and the room for it with dropped columns. */
#define MAX_TABLE_COLUMNS 24
#define MAX_STORED_COLUMNS 64

#endif
