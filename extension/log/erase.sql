-- Erasure of a stream's contents.

CREATE OR REPLACE FUNCTION eventloom._append_erased(tenant text, stream text)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_erased';

-- Returns the number of events. The caller holds the tenant's lock.
CREATE OR REPLACE FUNCTION eventloom._blank_stream(tenant text, stream text) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    erased bigint;
BEGIN
    DELETE FROM eventloom.event_tags g
    USING eventloom.events e, unnest(e.tags) AS t (tag)
    WHERE e.tenant = _blank_stream.tenant AND e.stream = _blank_stream.stream
      AND g.tenant = _blank_stream.tenant AND g.tag = t.tag AND g.tenant_offset = e.tenant_offset;

    UPDATE eventloom.events e SET data = NULL, metadata = '{}', tags = '{}'
    WHERE e.tenant = _blank_stream.tenant AND e.stream = _blank_stream.stream AND e.type <> '$erased';
    GET DIAGNOSTICS erased = ROW_COUNT;

    -- Only now: the update has waited for every snapshot that was being saved.
    DELETE FROM eventloom.snapshots s WHERE s.tenant = _blank_stream.tenant AND s.stream = _blank_stream.stream;
    RETURN erased;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.erase_stream(tenant text, stream text, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    last_type text;
    erased bigint := 0;
BEGIN
    PERFORM eventloom._check_name(stream, 'stream', 512), eventloom._check_name(reason, 'reason', 4096),
            eventloom._require_read_committed('erase_stream');
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('erase'));

    SELECT e.type INTO last_type
    FROM eventloom.events e WHERE e.tenant = erase_stream.tenant AND e.stream = erase_stream.stream
    ORDER BY e.stream_version DESC LIMIT 1;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('tenant "%s" has no stream "%s"', tenant, stream);
    END IF;

    IF last_type <> '$erased' THEN
        erased := eventloom._blank_stream(tenant, stream);
        PERFORM eventloom._append_erased(tenant, stream);
    END IF;

    PERFORM eventloom._audit('erase_stream', tenant,
        jsonb_build_object('stream', stream, 'reason', reason, 'events', erased));
    RETURN erased;
END
$$;
COMMENT ON FUNCTION eventloom.erase_stream IS
    'Removes a stream''s data, metadata, tags and snapshots, and closes it. Returns the number of events.';
