-- Erasure of a stream's contents.

CREATE FUNCTION eventloom._append_erased(tenant text, stream text)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_erased';

CREATE FUNCTION eventloom.erase_stream(tenant text, stream text, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tenant_state text;
    last_type text;
    erased bigint := 0;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_name(stream, 'stream', 512),
            eventloom._check_name(reason, 'reason', 4096), eventloom._require_read_committed('erase_stream');

    -- The lock that appends take: from here on the stream cannot grow.
    SELECT t.state INTO tenant_state
    FROM eventloom.tenants t WHERE t.tenant = erase_stream.tenant FOR NO KEY UPDATE;
    IF tenant_state IS NULL OR tenant_state NOT IN ('active', 'suspended') THEN
        RAISE SQLSTATE 'LM005' USING
            MESSAGE = format('tenant "%s" is not active: it is %s', tenant, coalesce(tenant_state, 'unknown'));
    END IF;

    SELECT e.type INTO last_type
    FROM eventloom.events e WHERE e.tenant = erase_stream.tenant AND e.stream = erase_stream.stream
    ORDER BY e.stream_version DESC LIMIT 1;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('tenant "%s" has no stream "%s"', tenant, stream);
    END IF;

    IF last_type <> '$erased' THEN
        DELETE FROM eventloom.event_tags g
        USING eventloom.events e, unnest(e.tags) AS t (tag)
        WHERE e.tenant = erase_stream.tenant AND e.stream = erase_stream.stream
          AND g.tenant = erase_stream.tenant AND g.tag = t.tag AND g.tenant_offset = e.tenant_offset;

        UPDATE eventloom.events e SET data = NULL, metadata = '{}', tags = '{}'
        WHERE e.tenant = erase_stream.tenant AND e.stream = erase_stream.stream;
        GET DIAGNOSTICS erased = ROW_COUNT;

        -- Only now: the update has waited for every snapshot that was being saved.
        DELETE FROM eventloom.snapshots s
        WHERE s.tenant = erase_stream.tenant AND s.stream = erase_stream.stream;

        PERFORM eventloom._append_erased(tenant, stream);
    END IF;

    PERFORM eventloom._audit('erase_stream', tenant,
        jsonb_build_object('stream', stream, 'reason', reason, 'events', erased));
    RETURN erased;
END
$$;
COMMENT ON FUNCTION eventloom.erase_stream IS
    'Removes a stream''s data, metadata, tags and snapshots, and closes it. Returns the number of events.';
