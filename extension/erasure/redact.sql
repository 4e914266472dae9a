-- Redaction of values in the events that match a query.

CREATE OR REPLACE FUNCTION eventloom._check_redaction(query jsonb, paths text[], stream text, remove_tags text[]) RETURNS void
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_check_redaction';

CREATE OR REPLACE FUNCTION eventloom._redact_log(query jsonb, paths text[], stream text, remove_tags text[], tenant text, until timestamptz)
    RETURNS TABLE (offsets bigint[])
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_redact_log';

-- Those of a timer's events that match, as they are to be, each with the timer's own metadata.
CREATE OR REPLACE FUNCTION eventloom._redact_scheduled(
    query jsonb, paths text[], stream text, remove_tags text[], events jsonb, shared jsonb
) RETURNS TABLE (place integer, data jsonb, metadata jsonb, timer_metadata jsonb)
    LANGUAGE c STABLE ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_redact_scheduled';

CREATE OR REPLACE FUNCTION eventloom._append_redacted(tenant text, data jsonb) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_redacted';

CREATE OR REPLACE FUNCTION eventloom._without_tags(tags text[], unwanted text[]) RETURNS text[]
    LANGUAGE sql IMMUTABLE
    RETURN ARRAY(SELECT t.tag FROM unnest(tags) WITH ORDINALITY t (tag, place) WHERE t.tag <> ALL (unwanted) ORDER BY t.place);

-- Stores a batch of redact.c, and removes what was made from its streams: a repetition finds a copy that has come back.
CREATE OR REPLACE FUNCTION eventloom._rewrite_events(
    tenant text, streams text[], offsets bigint[], data jsonb[], metadata jsonb[], remove_tags text[]
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_hashjoin = off
    SET enable_mergejoin = off SET plan_cache_mode = force_custom_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    archived bigint := (SELECT s.archived_through FROM eventloom.log_starts s WHERE s.tenant = tenant);
    segment record;
BEGIN
    PERFORM eventloom._check_triggers('eventloom.events', 'UPDATE'), eventloom._check_triggers('eventloom.event_tags', 'DELETE'),
            eventloom._check_triggers('eventloom.snapshots', 'DELETE'), eventloom._check_triggers('eventloom.failures', 'UPDATE'),
            eventloom._check_triggers('eventloom.held_streams', 'UPDATE');
    UPDATE eventloom.events e
    SET data = n.new_data, metadata = n.new_metadata, tags = eventloom._without_tags(e.tags, remove_tags)
    FROM unnest(offsets, data, metadata) n (tenant_offset, new_data, new_metadata)
    WHERE e.tenant = tenant AND e.tenant_offset = ANY (ARRAY[n.tenant_offset]);

    FOR segment IN SELECT DISTINCT s.* FROM unnest(offsets) o, eventloom._segment_at(tenant, o) s WHERE o <= archived LOOP
        PERFORM eventloom._replace_segment(tenant, segment.last_offset, ARRAY(
            SELECT CASE WHEN n IS NULL THEN e
                        ELSE (e.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, data[n], metadata[n],
                              eventloom._without_tags(e.tags, remove_tags), e.append_id, e.recorded_at, e.append_position)::eventloom._stored_event END
            FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e, array_position(offsets, e.tenant_offset) n));
    END LOOP;

    DELETE FROM eventloom.event_tags g WHERE g.tenant = tenant AND g.tag = ANY (remove_tags) AND g.tenant_offset = ANY (offsets);
    DELETE FROM eventloom.snapshots s WHERE s.tenant = tenant AND s.stream = ANY (streams)
      AND NOT EXISTS (SELECT FROM eventloom.removed_streams r
                      WHERE (r.tenant, r.stream) = (tenant, s.stream) AND r.stream_version <= s.stream_version);
    UPDATE eventloom.failures f SET error = NULL WHERE f.tenant = tenant AND f.stream = ANY (streams);
    UPDATE eventloom.held_streams h SET error = NULL WHERE h.tenant = tenant AND h.stream = ANY (streams) AND h.error IS NOT NULL;
END
$$;

-- A snapshot that stands for removed events cannot be made again, so it stays. Nor can a query find what those had.
CREATE OR REPLACE FUNCTION eventloom._warn_of_kept_snapshots(tenant text, stream text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    streams bigint;
    first text;
BEGIN
    SELECT count(DISTINCT s.stream), min(s.stream) INTO streams, first
    FROM eventloom.removed_streams r JOIN eventloom.snapshots s ON (s.tenant, s.stream) = (r.tenant, r.stream)
    WHERE r.tenant = tenant AND r.stream = coalesce(stream, r.stream) AND s.stream_version >= r.stream_version;
    IF streams > 0 THEN
        RAISE WARNING 'snapshots that stand for removed events are kept, and may have the values: those of stream "%"%',
                      first, CASE WHEN streams > 1 THEN format(' and %s more', streams - 1) ELSE '' END
            USING HINT = 'Save corrected ones over them, or erase the streams.';
    END IF;
END
$$;

-- Returns how many have changed. `until` is as for _redact_log.
CREATE OR REPLACE FUNCTION eventloom._redact_timers(
    query jsonb, paths text[], stream text, remove_tags text[], tenant text, until timestamptz
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    timers bigint;
BEGIN
    PERFORM eventloom._check_triggers('eventloom.timers', 'UPDATE');
    UPDATE eventloom.timers t
    SET error = NULL, (events, metadata) = (
        SELECT jsonb_agg(CASE WHEN r.place IS NULL THEN e.event ELSE e.event || jsonb_build_object(
                   'data', r.data, 'metadata', r.metadata,
                   'tags', coalesce(nullif(e.event -> 'tags', 'null'), '[]') - coalesce(remove_tags, '{}')) END ORDER BY e.place),
               (array_agg(r.timer_metadata) FILTER (WHERE r.place IS NOT NULL))[1]
        FROM jsonb_array_elements('[]' || t.events) WITH ORDINALITY e (event, place)
        LEFT JOIN eventloom._redact_scheduled(query, paths, stream, remove_tags, t.events, t.metadata) r USING (place))
    WHERE t.tenant = tenant AND t.stream = coalesce(stream, t.stream) AND t.scheduled_at <= coalesce(until, 'infinity')
      AND EXISTS (SELECT FROM eventloom._redact_scheduled(query, paths, stream, remove_tags, t.events, t.metadata));
    GET DIAGNOSTICS timers = ROW_COUNT;
    RETURN timers;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._tag_digest(tag text) RETURNS text
    LANGUAGE sql STABLE STRICT RETURN 'sha256:' || encode(sha256(convert_to(tag, 'UTF8')), 'hex');

-- A query with all the names that its types have now. redact.c adds none, so a repetition matches what this did,
-- whatever has become of the upcasters.
CREATE OR REPLACE FUNCTION eventloom._with_type_names(query jsonb) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(ARRAY(
        SELECT item || (SELECT CASE WHEN count(*) > 0 THEN jsonb_build_object('types', eventloom._type_names(array_agg(type))) ELSE '{}' END
                        FROM jsonb_array_elements_text(nullif(item -> 'types', 'null')) type)
        FROM jsonb_array_elements('[]' || query) item))
$$;

-- A query with some of its tags replaced, as an object says.
CREATE OR REPLACE FUNCTION eventloom._replace_tags(query jsonb, replacements jsonb) RETURNS jsonb
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(ARRAY(
        SELECT item || jsonb_build_object('tags', ARRAY(
            SELECT coalesce(replacements ->> tag, tag) FROM jsonb_array_elements_text(nullif(item -> 'tags', 'null')) tag))
        FROM jsonb_array_elements('[]' || query) item))
$$;

-- What the audit keeps of a redaction, which is enough to repeat it. A tag that is removed is there only as a digest.
CREATE OR REPLACE FUNCTION eventloom._describe_redaction(query jsonb, paths text[], stream text, remove_tags text[]) RETURNS jsonb
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
    SELECT jsonb_build_object('query', eventloom._replace_tags(query, jsonb_object_agg(tag, eventloom._tag_digest(tag))),
                              'paths', paths, 'stream', stream, 'redacted_at', clock_timestamp(),
                              'remove_tags', coalesce(jsonb_agg(eventloom._tag_digest(tag)), '[]'))
    FROM unnest(remove_tags) tag
$$;

-- Returns what it has audited.
CREATE OR REPLACE FUNCTION eventloom._redact_events(tenant text, query jsonb, paths text[], reason text, stream text, remove_tags text[])
    RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    redaction jsonb;
    offsets bigint[];
    events bigint := 0;
    timers bigint;
    detail jsonb;
BEGIN
    query := coalesce(query, '[]');
    paths := coalesce(paths, '{}');
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_redaction(query, paths, stream, remove_tags),
            eventloom._check_name(reason, 'reason', 4096), eventloom._require_read_committed('redact_events');
    PERFORM eventloom._lock_redaction(tenant);
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('erase')), eventloom._store_queued(tenant), eventloom._lock_past(tenant);
    paths := ARRAY(SELECT unnest(paths));
    query := eventloom._with_type_names(query);
    redaction := eventloom._describe_redaction(query, paths, stream, remove_tags);
    timers := eventloom._redact_timers(query, paths, stream, remove_tags, tenant, NULL);

    -- All batches are stored before the first mark, so that an inline handler finds no value that is yet to go.
    FOR offsets IN SELECT r.offsets FROM eventloom._redact_log(query, paths, stream, remove_tags, tenant, NULL) r LOOP
        PERFORM eventloom._append_redacted(tenant, jsonb_build_object('offsets', offsets, 'paths', paths));
        events := events + cardinality(offsets);
    END LOOP;
    detail := jsonb_build_object('reason', reason, 'events', events, 'timers', timers, 'redaction', redaction);
    PERFORM eventloom._warn_of_kept_snapshots(tenant, stream) WHERE eventloom._has_past(tenant);
    PERFORM eventloom._audit('redact_events', tenant, detail);
    RETURN detail;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.redact_events(
    tenant text, query jsonb, paths text[], reason text, stream text DEFAULT NULL, remove_tags text[] DEFAULT NULL
) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT (eventloom._redact_events(tenant, query, paths, reason, stream, remove_tags) -> 'events')::bigint
$$;
COMMENT ON FUNCTION eventloom.redact_events IS
    'Sets the values at JSON Pointers to null in the events that match a query, and removes tags. Returns how many have changed.';
