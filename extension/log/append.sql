-- The functions that append. None is STRICT: a NULL must be an error, not a silent no-op.

CREATE OR REPLACE FUNCTION eventloom.append(
    tenant text, stream text, expected eventloom.expected_version, append_id anycompatible, events jsonb
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append';
COMMENT ON FUNCTION eventloom.append(text, text, eventloom.expected_version, anycompatible, jsonb) IS
    'Appends events to a stream if it is as expected. Repeating an append id returns the original events.';

CREATE OR REPLACE FUNCTION eventloom.append(
    stream text, expected eventloom.expected_version, append_id anycompatible, events jsonb
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append';
COMMENT ON FUNCTION eventloom.append(text, eventloom.expected_version, anycompatible, jsonb) IS
    'Appends events to a stream of the tenant in scope.';

CREATE OR REPLACE FUNCTION eventloom.append_on_commit(
    stream text, expected eventloom.expected_version, append_id anycompatible, events jsonb, tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_append_on_commit';
COMMENT ON FUNCTION eventloom.append_on_commit IS
    'Queues an append for the commit, which then takes the tenant''s lock and checks the stream again.';

CREATE OR REPLACE FUNCTION eventloom._store_queued(tenant text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_store_queued';

CREATE OR REPLACE FUNCTION eventloom.set_metadata(metadata jsonb) RETURNS jsonb
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_set_metadata';
COMMENT ON FUNCTION eventloom.set_metadata IS
    'Adds these keys to the metadata of every event that the rest of the transaction appends or captures.';

CREATE OR REPLACE FUNCTION eventloom.append_many(append_id anycompatible, appends jsonb, tenant text DEFAULT NULL)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'eventloom_append_many';
COMMENT ON FUNCTION eventloom.append_many IS
    'Checks and appends to several streams, all or nothing, under one append id.';

CREATE OR REPLACE FUNCTION eventloom.append_if(
    stream text, condition jsonb, append_id anycompatible, events jsonb, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_if';
COMMENT ON FUNCTION eventloom.append_if IS
    'Appends only if no event after the condition''s offset matches its query.';

CREATE OR REPLACE FUNCTION eventloom.close_stream(
    stream text, expected eventloom.expected_version, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_close_stream';
COMMENT ON FUNCTION eventloom.close_stream IS
    'Appends a $closed event, after which the stream takes no more.';
