-- Events as they are stored, in the table or in the archive.

-- Those of a range of offsets or, with a stream, of versions. A NULL bound gives none. It checks its caller.
CREATE OR REPLACE FUNCTION eventloom._stored_events(
    tenant text, stream text, first bigint, last bigint, max_count bigint DEFAULT NULL, types text[] DEFAULT NULL,
    with_data boolean DEFAULT false
) RETURNS SETOF eventloom._stored_event
    LANGUAGE c STABLE PARALLEL SAFE ROWS 100 AS 'MODULE_PATHNAME', 'eventloom_stored_events';

-- By the latest commits, at any isolation level.
CREATE OR REPLACE FUNCTION eventloom._is_erased(tenant text, stream text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_is_erased';

-- A condition on `archived` leaves one branch, which can then be read in order: by `segment`, or by offset.
CREATE OR REPLACE VIEW eventloom._all_events WITH (security_invoker) AS
SELECT s.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, e.data, e.metadata, e.tags, e.append_id,
       e.recorded_at, e.append_position, true AS archived, s.last_offset AS segment, s.xmin AS writer
FROM eventloom.archive_segments s, eventloom._stored_events(s.tenant, NULL, s.first_offset, s.last_offset) e
UNION ALL
SELECT e.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, e.data, e.metadata, e.tags, e.append_id,
       e.recorded_at, e.append_position, false, NULL, e.xmin
FROM eventloom.events e;

CREATE OR REPLACE VIEW eventloom.all_events WITH (security_invoker) AS
SELECT e.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, e.data, e.metadata, e.tags, e.append_id,
       e.recorded_at, e.append_position
FROM eventloom._all_events e;
COMMENT ON VIEW eventloom.all_events IS
    'The rows of eventloom.events and of the archive. A query on it unpacks all of a tenant''s segments; the read functions do not.';

-- The streams that are erased, whether or not their marks have expired.
CREATE OR REPLACE VIEW eventloom._erased_streams WITH (security_invoker) AS
SELECT e.tenant, e.stream, e.recorded_at FROM eventloom.events e WHERE e.type = '$erased'
UNION ALL
SELECT a.tenant, a.stream, a.recorded_at FROM eventloom.archived_streams a WHERE a.type = '$erased'
UNION ALL
SELECT r.tenant, r.stream, r.recorded_at FROM eventloom.removed_streams r WHERE r.type = '$erased';

-- The segments that have events of a stream, up to a version.
CREATE OR REPLACE FUNCTION eventloom._segments_of(tenant text, stream text, last_version bigint)
    RETURNS TABLE (first_offset bigint, last_offset bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    archived bigint := (SELECT least(a.stream_version, last_version) FROM eventloom.archived_streams a
                        WHERE (a.tenant, a.stream) = (tenant, stream));
    version bigint := 0;
BEGIN
    LOOP
        SELECT s.* INTO first_offset, last_offset
        FROM eventloom._stored_events(tenant, stream, version + 1, archived, 1) e, eventloom._segment_at(tenant, e.tenant_offset) s;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
        SELECT max(e.stream_version) INTO version
        FROM eventloom._stored_events(tenant, NULL, first_offset, last_offset) e WHERE e.stream = stream;
    END LOOP;
END
$$;
