-- Erasure of a stream's contents.

CREATE OR REPLACE FUNCTION eventloom._append_erased(tenant text, stream text)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_erased';

-- Returns the number of events. The caller holds the tenant's lock.
CREATE OR REPLACE FUNCTION eventloom._blank_stream(tenant text, stream text) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    -- As a bound, it keeps the scans from what aborted appends have left.
    last_version bigint := eventloom._version(tenant, stream);
    erased bigint;
    segment record;
BEGIN
    PERFORM eventloom._lock_past(tenant);
    PERFORM eventloom._check_triggers('eventloom.events', 'UPDATE'),
            eventloom._check_triggers('eventloom.event_tags', 'DELETE'),
            eventloom._check_triggers('eventloom.snapshots', 'DELETE'), eventloom._check_triggers('eventloom.timers', 'DELETE'),
            eventloom._check_triggers('eventloom.failures', 'UPDATE'), eventloom._check_triggers('eventloom.held_streams', 'UPDATE');

    -- One look-up a tag. A join could be planned as a pass over all of the tenant's.
    DELETE FROM eventloom.event_tags d WHERE d.ctid = ANY (ARRAY(
        SELECT (SELECT g.ctid FROM eventloom.event_tags g
                WHERE (g.tenant, g.tag, g.tenant_offset) = (e.tenant, t.tag, e.tenant_offset))
        FROM eventloom.events e, unnest(e.tags) AS t (tag)
        WHERE e.tenant = _blank_stream.tenant AND e.stream = _blank_stream.stream AND e.stream_version <= last_version));

    UPDATE eventloom.events e SET data = NULL, metadata = '{}', tags = '{}'
    WHERE e.tenant = _blank_stream.tenant AND e.stream = _blank_stream.stream AND e.stream_version <= last_version
      AND e.type <> '$erased';
    GET DIAGNOSTICS erased = ROW_COUNT;

    FOR segment IN SELECT * FROM eventloom._segments_of(tenant, stream, last_version) LOOP
        erased := erased + (SELECT count(*) FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e
                            WHERE e.stream = _blank_stream.stream AND e.type <> '$erased');
        PERFORM eventloom._replace_segment(tenant, segment.last_offset, ARRAY(
            SELECT CASE WHEN e.stream <> _blank_stream.stream OR e.type = '$erased' THEN e
                        ELSE (e.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, NULL, '{}', '{}', e.append_id,
                              e.recorded_at, e.append_position)::eventloom._stored_event END
            FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e));
    END LOOP;

    -- Only now: the update has waited for every snapshot that was being saved.
    DELETE FROM eventloom.snapshots s WHERE s.tenant = _blank_stream.tenant AND s.stream = _blank_stream.stream;

    -- Timers have events for the stream, and an error's text may quote one.
    DELETE FROM eventloom.timers t WHERE t.tenant = _blank_stream.tenant AND t.stream = _blank_stream.stream;
    UPDATE eventloom.failures f SET error = NULL WHERE f.tenant = _blank_stream.tenant AND f.stream = _blank_stream.stream;
    UPDATE eventloom.held_streams h SET error = NULL WHERE h.tenant = _blank_stream.tenant AND h.stream = _blank_stream.stream;

    -- What was parked is gone, and the mark of the erasure must not wait behind it.
    UPDATE eventloom.held_streams h SET attempts = 0, retry_at = clock_timestamp(), failed_at = NULL, failed_sqlstate = NULL
    WHERE h.tenant = _blank_stream.tenant AND h.stream = _blank_stream.stream AND h.retry_at IS NULL;
    PERFORM eventloom._wake(tenant) WHERE FOUND;
    RETURN erased;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.erase_stream(tenant text, stream text, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    erased bigint := 0;
    refusing_schema text;
    refusing_table text;
    refusing_constraint text;
BEGIN
    PERFORM eventloom._check_name(stream, 'stream', 512), eventloom._check_name(reason, 'reason', 4096),
            eventloom._require_read_committed('erase_stream');

    -- For _save_snapshot. It should come before the tenant's lock, but only under that is the answer final.
    PERFORM eventloom._lock_redaction(tenant) WHERE eventloom._has_past(tenant);
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('erase')), eventloom._store_queued(tenant);
    PERFORM eventloom._lock_redaction(tenant) WHERE eventloom._has_past(tenant);
    IF eventloom._version(tenant, stream) = 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('tenant "%s" has no stream "%s"', tenant, stream);
    END IF;

    IF NOT eventloom._is_erased(tenant, stream) THEN
        BEGIN
            erased := eventloom._blank_stream(tenant, stream);
            PERFORM eventloom._append_erased(tenant, stream);
        EXCEPTION WHEN check_violation OR not_null_violation THEN
            GET STACKED DIAGNOSTICS
                refusing_schema = SCHEMA_NAME, refusing_table = TABLE_NAME, refusing_constraint = CONSTRAINT_NAME;
            IF (refusing_schema, refusing_table) <> ('eventloom', 'events') THEN
                RAISE;
            END IF;
            RAISE USING ERRCODE = SQLSTATE, MESSAGE = SQLERRM,
                SCHEMA = refusing_schema, TABLE = refusing_table, CONSTRAINT = refusing_constraint,
                DETAIL = 'Erasure sets data to NULL, empties metadata and tags, and appends a $erased event with no append id.',
                HINT = 'Let the constraint pass both: CHECK (data IS NULL OR type = ''$erased'' OR ...).';
        END;
    ELSE
        -- Those that were being scheduled during the first erasure.
        PERFORM eventloom._check_triggers('eventloom.timers', 'DELETE');
        DELETE FROM eventloom.timers t WHERE t.tenant = erase_stream.tenant AND t.stream = erase_stream.stream;
    END IF;

    PERFORM eventloom._audit('erase_stream', tenant,
        jsonb_build_object('stream', stream, 'reason', reason, 'events', erased));
    RETURN erased;
END
$$;
COMMENT ON FUNCTION eventloom.erase_stream IS
    'Removes a stream''s data, metadata, tags and snapshots, and closes it. Returns the number of events.';
