-- Removing the oldest events of streams, for expiry and for truncate_stream. The caller has _lock_removals and _lock_past.

-- What the record of a stream's last event keeps of its type.
CREATE OR REPLACE FUNCTION eventloom._ending(type text) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN CASE WHEN type IN ('$closed', '$erased') THEN type ELSE '$truncated' END;

-- The last offset that may be removed from a stream, or from any if that is NULL, and who says so.
CREATE OR REPLACE FUNCTION eventloom._removal_limits(tenant text) RETURNS TABLE (stream text, last_offset bigint, keeper text)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    SELECT NULL::text, 0::bigint, coalesce('a hold until ' || d.hold_until::text, 'the decision to retain the tenant')
    FROM eventloom.retention_decisions d WHERE d.tenant = tenant AND coalesce(d.hold_until > clock_timestamp(), d.decision = 'retain')
    UNION ALL
    SELECT NULL, (eventloom._unfinished(tenant, p.name, p.version, coalesce(c.tenant_offset, 0))).checkpoint,
           format('projection "%s" version %s', p.name, p.version) COLLATE "default"
    FROM eventloom.projections p LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
    WHERE p.mode <> 'inline'
    UNION ALL
    SELECT h.stream COLLATE "default", h.tenant_offset - 1,
           format('an event that projection "%s" version %s has parked', h.name, h.version) COLLATE "default"
    FROM eventloom.held_streams h JOIN eventloom.projections p USING (name, version) WHERE h.tenant = tenant AND h.retry_at IS NULL;
END
$$;

-- The same as an object: the limit of any stream is under the key '', which is no stream's name.
CREATE OR REPLACE FUNCTION eventloom._limits_by_stream(tenant text) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT jsonb_object_agg(l.stream, l.last_offset)
    FROM (SELECT coalesce(l.stream, ''), min(l.last_offset)
          FROM (SELECT l.stream, l.last_offset FROM eventloom._removal_limits(tenant) l UNION ALL SELECT NULL, eventloom._head(tenant)) l
          GROUP BY 1) l (stream, last_offset)
$$;

CREATE OR REPLACE FUNCTION eventloom._limit_of(limits jsonb, stream text) RETURNS bigint
    LANGUAGE sql IMMUTABLE RETURN least((limits -> '')::bigint, (limits -> stream)::bigint);

-- Records events that have just been removed. A snapshot stays if the events that are left can follow it.
CREATE OR REPLACE FUNCTION eventloom._note_removal(tenant text, events eventloom._stored_event[]) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_hashjoin = off
    SET enable_mergejoin = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_triggers('eventloom.log_starts', 'INSERT, UPDATE'),
            eventloom._check_triggers('eventloom.removed_streams', 'INSERT, UPDATE'), eventloom._check_triggers('eventloom.snapshots', 'DELETE');
    INSERT INTO eventloom.log_starts VALUES (tenant) ON CONFLICT DO NOTHING;
    UPDATE eventloom.log_starts s
    SET removed_events = s.removed_events + cardinality(events),
        last_removed = greatest(s.last_removed, (SELECT max(e.tenant_offset) FROM unnest(events) e)),
        removed_types = (SELECT array_agg(t ORDER BY t) FROM (SELECT unnest(s.removed_types) UNION SELECT e.type FROM unnest(events) e) u (t)
                         HAVING s.removed_types IS NOT NULL AND count(*) <= 1000)
    WHERE s.tenant = tenant;

    WITH ends AS (
        INSERT INTO eventloom.removed_streams AS r
        SELECT DISTINCT ON (e.stream) tenant, e.stream, e.stream_version, e.tenant_offset, eventloom._ending(e.type), e.recorded_at, e.event_id
        FROM unnest(events) e ORDER BY e.stream, e.stream_version DESC
        ON CONFLICT ON CONSTRAINT removed_streams_pkey DO UPDATE
        SET (stream_version, tenant_offset, type, recorded_at, event_id)
            = (excluded.stream_version, excluded.tenant_offset, excluded.type, excluded.recorded_at, excluded.event_id)
        RETURNING r.stream, r.stream_version
    )
    DELETE FROM eventloom.snapshots d WHERE d.ctid = ANY (ARRAY(
        SELECT unnest(ARRAY(SELECT s.ctid FROM eventloom.snapshots s
                            WHERE (s.tenant, s.stream) = (tenant, e.stream) AND s.stream_version < e.stream_version))
        FROM ends e));
    RETURN cardinality(events);
END
$$;

-- These two return how many they have removed. In each stream, the offsets must be the first that it has left.
CREATE OR REPLACE FUNCTION eventloom._remove_from_table(tenant text, offsets bigint[]) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF offsets = '{}' THEN
        RETURN 0;
    END IF;
    PERFORM eventloom._check_triggers('eventloom.events', 'DELETE'), eventloom._check_triggers('eventloom.event_tags', 'DELETE');
    RETURN eventloom._note_removal(tenant, eventloom._take_events(tenant, offsets));
END
$$;

CREATE OR REPLACE FUNCTION eventloom._remove_from_segment(tenant text, first_offset bigint, last_offset bigint, offsets bigint[])
    RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    gone eventloom._stored_event[];
    staying eventloom._stored_event[];
    stream record;
BEGIN
    SELECT array_agg(e) FILTER (WHERE o IS NOT NULL), array_agg(e) FILTER (WHERE o IS NULL) INTO gone, staying
    FROM eventloom._stored_events(tenant, NULL, first_offset, last_offset) e LEFT JOIN unnest(offsets) o ON o = e.tenant_offset;
    IF gone IS NULL THEN
        RETURN 0;
    END IF;
    PERFORM eventloom._check_triggers('eventloom.archived_streams', 'UPDATE, DELETE');
    PERFORM eventloom._replace_segment(tenant, last_offset, staying);
    FOR stream IN SELECT e.stream AS name, max(e.stream_version) AS version FROM unnest(gone) e GROUP BY e.stream LOOP
        DELETE FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, stream.name) AND a.stream_version = stream.version;
        UPDATE eventloom.archived_streams a
        SET first_offset = eventloom._archived_offset(tenant, stream.name, stream.version + 1), first_at = '-infinity'
        WHERE (a.tenant, a.stream) = (tenant, stream.name);
    END LOOP;
    RETURN eventloom._note_removal(tenant, gone);
END
$$;

CREATE OR REPLACE FUNCTION eventloom.truncate_stream(tenant text, stream text, before_version bigint, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    version bigint;
    keeper text;
    segment record;
    batch bigint;
    events bigint := 0;
BEGIN
    PERFORM eventloom._check_name(stream, 'stream', 512), eventloom._check_given(before_version, 'before_version'),
            eventloom._check_name(reason, 'reason', 4096), eventloom._require_read_committed('truncate_stream');
    PERFORM eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => true);
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('erase')), eventloom._store_queued(tenant), eventloom._lock_past(tenant);
    version := eventloom._version(tenant, stream);
    IF version = 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('tenant "%s" has no stream "%s"', tenant, stream);
    ELSIF stream = '$redactions' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "stream" names the record of redactions, which cannot be truncated';
    ELSIF before_version NOT BETWEEN 1 AND version + 1 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "before_version" must be between 1 and %s, as the stream is at version %s', version + 1, version);
    END IF;

    SELECT l.keeper INTO keeper
    FROM eventloom._stored_events(tenant, stream, before_version - 1, before_version - 1) e, eventloom._removal_limits(tenant) l
    WHERE coalesce(l.stream, stream) = stream AND l.last_offset < e.tenant_offset ORDER BY l.last_offset, l.keeper LIMIT 1;
    IF FOUND THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('stream "%s" cannot be truncated before version %s: it is kept back by %s', stream, before_version, keeper),
            HINT = 'No event is removed from a tenant on hold, or before every projection and consumer has handled it.';
    END IF;

    FOR segment IN SELECT * FROM eventloom._segments_of(tenant, stream, before_version - 1) LOOP
        events := events + eventloom._remove_from_segment(tenant, segment.first_offset, segment.last_offset, ARRAY(
            SELECT e.tenant_offset FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e
            WHERE e.stream = stream AND e.stream_version < before_version));
    END LOOP;
    LOOP
        batch := eventloom._remove_from_table(tenant, (eventloom._first_offsets(tenant, stream, 1000, NULL, before_version - 1, NULL)).offsets);
        EXIT WHEN batch = 0;
        events := events + batch;
    END LOOP;
    PERFORM eventloom._audit('truncate_stream', tenant,
        jsonb_build_object('stream', stream, 'before_version', before_version, 'reason', reason, 'events', events));
    RETURN events;
END
$$;
COMMENT ON FUNCTION eventloom.truncate_stream IS 'Removes a stream''s events before a version. Returns how many.';

-- The offsets with which a stream begins in the table, for as long as each event is old enough or of an early enough
-- version, and within the limit. They end after 8 MB of payloads, which _take_events holds in memory uncompressed.
CREATE OR REPLACE FUNCTION eventloom._first_offsets(
    tenant text, stream text, most integer, recorded_before timestamptz, last_version bigint, last_offset bigint,
    OUT offsets bigint[], OUT bytes bigint
)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_sort = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    removed bigint := coalesce((SELECT r.stream_version FROM eventloom.removed_streams r WHERE (r.tenant, r.stream) = (tenant, stream)), 0);
    event record;
BEGIN
    offsets := ARRAY[]::bigint[];
    bytes := 0;
    FOR event IN SELECT e.stream_version, e.tenant_offset, e.recorded_at,
                        coalesce(eventloom._raw_size(e.data), 0) + eventloom._raw_size(e.metadata) AS bytes FROM eventloom.events e
                 WHERE (e.tenant, e.stream) = (tenant, stream) AND e.stream_version > removed ORDER BY e.stream_version LIMIT most
    LOOP
        EXIT WHEN (event.recorded_at < recorded_before OR event.stream_version <= last_version) IS NOT TRUE
                  OR event.tenant_offset > last_offset OR bytes > 8 * 1024 * 1024;
        offsets := offsets || event.tenant_offset;
        bytes := bytes + event.bytes;
    END LOOP;
END
$$;
