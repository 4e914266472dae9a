-- The functions that read.

CREATE OR REPLACE FUNCTION eventloom.read_stream(
    stream text, from_version bigint DEFAULT NULL, to_version bigint DEFAULT NULL,
    max_count bigint DEFAULT NULL, backward boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_stream';
COMMENT ON FUNCTION eventloom.read_stream IS
    'A stream''s events by version, bounds inclusive; all of them by default.';

-- Beside the signatures of 0.1.0, with their defaults, a longer one would make calls ambiguous. So each has become three:
--   _NAME_0_1   the old function itself, renamed by the update, for the views that depend on it
--   NAME        with the old arguments and no defaults, for the grants that name it. They bind all three: see base/signatures.h.
--   NAME        with all arguments. Its tenant is anycompatible, so that a call that fits both goes to the other.
CREATE OR REPLACE FUNCTION eventloom._read_log_0_1(
    after_offset bigint DEFAULT 0, max_count bigint DEFAULT 1000, up_to bigint DEFAULT NULL,
    types text[] DEFAULT NULL, tags text[] DEFAULT NULL, stream_prefix text DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_read_log';
COMMENT ON FUNCTION eventloom._read_log_0_1 IS 'read_log, for views that were made with 0.1.0.';

CREATE OR REPLACE FUNCTION eventloom.read_log(
    after_offset bigint, max_count bigint, up_to bigint, types text[], tags text[], stream_prefix text, tenant text
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_read_log';
COMMENT ON FUNCTION eventloom.read_log(bigint, bigint, bigint, text[], text[], text, text) IS
    'A page of the tenant''s events by offset: any of the types, all of the tags.';

CREATE OR REPLACE FUNCTION eventloom.read_log(
    after_offset bigint DEFAULT 0, max_count bigint DEFAULT 1000, up_to bigint DEFAULT NULL,
    types text[] DEFAULT NULL, tags text[] DEFAULT NULL, stream_prefix text DEFAULT NULL,
    tenant anycompatible DEFAULT NULL::text, backward boolean DEFAULT false, after_event_id uuid DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_read_log';
COMMENT ON FUNCTION eventloom.read_log(bigint, bigint, bigint, text[], text[], text, anycompatible, boolean, uuid) IS
    'A page of the tenant''s events by offset, from either end: any of the types, all of the tags.';

CREATE OR REPLACE FUNCTION eventloom._read_query_0_1(
    query jsonb, after_offset bigint DEFAULT 0, max_count bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_query';
COMMENT ON FUNCTION eventloom._read_query_0_1 IS 'read_query, for views that were made with 0.1.0.';

CREATE OR REPLACE FUNCTION eventloom.read_query(query jsonb, after_offset bigint, max_count bigint, tenant text)
    RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_query';
COMMENT ON FUNCTION eventloom.read_query(jsonb, bigint, bigint, text) IS 'The events that match a query of types and tags, by offset.';

CREATE OR REPLACE FUNCTION eventloom.read_query(
    query jsonb, after_offset bigint DEFAULT 0, max_count bigint DEFAULT NULL, tenant anycompatible DEFAULT NULL::text,
    backward boolean DEFAULT false, after_event_id uuid DEFAULT NULL, up_to bigint DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_query';
COMMENT ON FUNCTION eventloom.read_query(jsonb, bigint, bigint, anycompatible, boolean, uuid, bigint) IS
    'The events that match a query of types and tags, by offset, from either end; all of them by default.';

CREATE OR REPLACE FUNCTION eventloom.read_append(append_id anycompatible, tenant text DEFAULT NULL)
    RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_read_append';
COMMENT ON FUNCTION eventloom.read_append IS 'The events that were stored under an append id, if any.';

CREATE OR REPLACE FUNCTION eventloom.stream_version(stream text, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'eventloom_stream_version';
COMMENT ON FUNCTION eventloom.stream_version IS 'The version of a stream''s last event, or 0.';

CREATE OR REPLACE FUNCTION eventloom.first_version(stream text, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'eventloom_first_version';
COMMENT ON FUNCTION eventloom.first_version IS 'The version with which a stream begins: 1, unless events have been removed from it.';

CREATE OR REPLACE FUNCTION eventloom.head_offset(tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'eventloom_head_offset';
COMMENT ON FUNCTION eventloom.head_offset IS 'The offset of the tenant''s last event, or 0.';

CREATE OR REPLACE FUNCTION eventloom.offset_at(moment timestamptz, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 500 AS 'MODULE_PATHNAME', 'eventloom_offset_at';
COMMENT ON FUNCTION eventloom.offset_at IS 'The last offset that was recorded at or before a moment, or 0.';

CREATE OR REPLACE FUNCTION eventloom.list_streams(
    prefix text DEFAULT NULL, after text DEFAULT NULL, max_count bigint DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS TABLE (stream text, stream_version bigint)
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_list_streams';
COMMENT ON FUNCTION eventloom.list_streams IS 'The tenant''s streams and their versions, in byte order.';
