-- Moving the start of a tenant's log into the archive, and back. Each step is one segment; see steps.sql.

CREATE OR REPLACE FUNCTION eventloom._raw_size(value jsonb) RETURNS bigint
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_raw_size';

-- What users have added to the table would not follow the events.
CREATE OR REPLACE FUNCTION eventloom._require_archivable() RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    obstacle text := (
        SELECT format('constraint "%s" of %s refers to eventloom.events', k.conname, k.conrelid::regclass) FROM pg_constraint k
        WHERE k.confrelid = ANY ('{eventloom.events, eventloom.event_tags}'::regclass[])
        UNION ALL
        SELECT format('index %s would no longer keep out what the archive has', i.indexrelid::regclass)
        FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
        WHERE i.indrelid = 'eventloom.events'::regclass AND (i.indisunique OR i.indisexclusion) AND i.indisvalid
          AND c.relname !~ '^events_(pkey|stream_key|append_id_key)'
        LIMIT 1);
BEGIN
    IF obstacle IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING MESSAGE = format('events cannot be archived: %s', obstacle), HINT = 'Drop it first.';
    END IF;
END
$$;

-- No event comes or goes, so users' triggers must not hear of it. The setting lasts for the step's transaction.
CREATE OR REPLACE FUNCTION eventloom._silence_triggers(commands text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._check_triggers('eventloom.events', commands), eventloom._check_triggers('eventloom.event_tags', commands);
    SELECT set_config('session_replication_role', 'replica', true) FROM pg_class c
    WHERE c.oid = ANY ('{eventloom.events, eventloom.event_tags}'::regclass[]) AND c.relhastriggers;
$$;

-- Deletes events from the table, with their tags, and returns them.
CREATE OR REPLACE FUNCTION eventloom._take_events(tenant text, offsets bigint[]) RETURNS eventloom._stored_event[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    -- One look-up a row. A join could be planned as a pass over all of the tenant's.
    places tid[] := ARRAY(
        SELECT (SELECT e.ctid FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset BETWEEN o AND o ORDER BY e.tenant_offset)
        FROM unnest(offsets) o);
    taken eventloom._stored_event[];
BEGIN
    WITH gone AS (
        DELETE FROM eventloom.events d WHERE d.ctid = ANY (places)
        RETURNING (d.tenant, d.stream, d.stream_version, d.tenant_offset, d.event_id, d.type, d.data, d.metadata, d.tags, d.append_id,
                   d.recorded_at, d.append_position)::eventloom._stored_event AS event
    )
    SELECT array_agg(g.event) INTO taken FROM gone g;
    IF coalesce(cardinality(taken), 0) <> cardinality(offsets) THEN
        IF EXISTS (SELECT FROM eventloom.events e WHERE e.ctid = ANY (places)) THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('a trigger on eventloom.events keeps events of tenant "%s" from being deleted', tenant),
                HINT = 'A BEFORE DELETE trigger must return OLD.';
        END IF;
        RAISE serialization_failure USING MESSAGE = format('events of tenant "%s" were changed while they were being taken', tenant);
    END IF;
    DELETE FROM eventloom.event_tags d WHERE d.ctid = ANY (ARRAY(
        SELECT (SELECT g.ctid FROM eventloom.event_tags g WHERE (g.tenant, g.tag, g.tenant_offset) = (tenant, t.tag, e.tenant_offset))
        FROM unnest(taken) e, unnest(e.tags) AS t (tag)));
    RETURN taken;
END
$$;

-- Archives the next events up to an offset. Returns how many, or NULL if there are none.
CREATE OR REPLACE FUNCTION eventloom._archive_step(tenant text, up_to bigint) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    most_events CONSTANT integer := 1000;
    most_bytes CONSTANT integer := 4 * 1024 * 1024;
    through bigint := coalesce((SELECT s.archived_through FROM eventloom.log_starts s WHERE s.tenant = tenant), 0);
    short record;
    offsets bigint[];
    taken eventloom._stored_event[];
BEGIN
    -- A last segment that is less than half full is filled up, so that frequent runs leave no trail of small ones.
    SELECT * INTO short
    FROM (SELECT s.first_offset, s.last_offset, s.events, s.bytes FROM eventloom.archive_segments s
          WHERE s.tenant = tenant ORDER BY s.last_offset DESC LIMIT 1) s
    WHERE s.events < most_events / 2 AND s.bytes < most_bytes / 2;

    offsets := ARRAY(
        SELECT e.tenant_offset
        FROM (SELECT e.tenant_offset, sum(e.bytes) OVER (ORDER BY e.tenant_offset) - e.bytes AS bytes_before
              FROM (SELECT e.tenant_offset, coalesce(eventloom._raw_size(e.data), 0) + eventloom._raw_size(e.metadata) AS bytes
                    FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > through AND e.tenant_offset <= up_to
                    ORDER BY e.tenant_offset LIMIT most_events - coalesce(short.events, 0)) e) e
        WHERE e.bytes_before < most_bytes - coalesce(short.bytes, 0));
    IF offsets = '{}' THEN
        RETURN NULL;
    END IF;

    PERFORM eventloom._silence_triggers('DELETE'), eventloom._check_triggers('eventloom.log_starts', 'INSERT, UPDATE'),
            eventloom._check_triggers('eventloom.archived_streams', 'INSERT, UPDATE');
    PERFORM eventloom._require_archivable();
    INSERT INTO eventloom.log_starts VALUES (tenant) ON CONFLICT DO NOTHING;
    taken := eventloom._take_events(tenant, offsets);
    PERFORM eventloom._replace_segment(tenant, short.last_offset, taken || ARRAY(
        SELECT e FROM eventloom._stored_events(tenant, NULL, short.first_offset, short.last_offset) e));

    INSERT INTO eventloom.archived_streams AS a
    SELECT DISTINCT ON (e.stream) tenant, e.stream, e.stream_version, e.tenant_offset, eventloom._ending(e.type), e.recorded_at,
           first_value(e.tenant_offset) OVER stream, first_value(e.recorded_at) OVER stream
    FROM unnest(taken) e WINDOW stream AS (PARTITION BY e.stream ORDER BY e.stream_version)
    ORDER BY e.stream, e.stream_version DESC
    ON CONFLICT ON CONSTRAINT archived_streams_pkey DO UPDATE
    SET (stream_version, tenant_offset, type, recorded_at) = (excluded.stream_version, excluded.tenant_offset, excluded.type, excluded.recorded_at);
    UPDATE eventloom.log_starts s SET archived_through = offsets[cardinality(offsets)] WHERE s.tenant = tenant;
    RETURN cardinality(offsets);
END
$$;

-- Brings the last archived events after an offset back into the table. Returns how many, or NULL if there are none.
CREATE OR REPLACE FUNCTION eventloom._unarchive_step(tenant text, after_offset bigint) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET plan_cache_mode = force_generic_plan
    SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    through bigint := (SELECT s.archived_through FROM eventloom.log_starts s WHERE s.tenant = tenant);
    segment record;
    events eventloom._stored_event[];
    stream record;
BEGIN
    SELECT s.first_offset, s.last_offset INTO segment FROM eventloom.archive_segments s
    WHERE s.tenant = tenant AND s.last_offset > after_offset ORDER BY s.last_offset DESC LIMIT 1;

    -- These reads find nothing, but fail if a neighbouring segment is missing. The step would wipe out the sign of that.
    IF through > after_offset THEN
        PERFORM FROM eventloom._stored_events(tenant, NULL, coalesce(segment.last_offset, after_offset) + 1, through);
    END IF;
    IF segment IS NULL THEN
        RETURN NULL;
    END IF;
    PERFORM FROM eventloom._stored_events(tenant, NULL, 1 + coalesce((
        SELECT max(s.last_offset) FROM eventloom.archive_segments s WHERE s.tenant = tenant AND s.last_offset < segment.first_offset), 0),
        segment.first_offset - 1);
    PERFORM eventloom._silence_triggers('INSERT'), eventloom._check_triggers('eventloom.log_starts', 'UPDATE'),
            eventloom._check_triggers('eventloom.archived_streams', 'UPDATE, DELETE');

    events := ARRAY(SELECT e FROM eventloom._stored_events(tenant, NULL, greatest(segment.first_offset, after_offset + 1), segment.last_offset) e);
    PERFORM eventloom._replace_segment(tenant, segment.last_offset, ARRAY(
        SELECT e FROM eventloom._stored_events(tenant, NULL, segment.first_offset, after_offset) e));
    INSERT INTO eventloom.events SELECT * FROM unnest(events);
    INSERT INTO eventloom.event_tags SELECT tenant, t.tag, e.tenant_offset FROM unnest(events) e, unnest(e.tags) t (tag);

    -- A stream's end is now in the table, so only the version of its last archived event matters.
    FOR stream IN SELECT e.stream AS name, min(e.stream_version) AS version, min(e.tenant_offset) AS tenant_offset
                  FROM unnest(events) e GROUP BY e.stream LOOP
        DELETE FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, stream.name) AND a.first_offset + 0 >= stream.tenant_offset;
        UPDATE eventloom.archived_streams a SET stream_version = stream.version - 1, type = '$truncated'
        WHERE (a.tenant, a.stream) = (tenant, stream.name);
    END LOOP;
    UPDATE eventloom.log_starts s
    SET archived_through = coalesce((SELECT max(g.last_offset) FROM eventloom.archive_segments g WHERE g.tenant = tenant), 0)
    WHERE s.tenant = tenant;
    RETURN cardinality(events);
END
$$;
