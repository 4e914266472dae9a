-- The places of projections and consumers, and the timers, in a tenant that has been loaded from an export.

CREATE OR REPLACE FUNCTION eventloom._marks_are_sound(
    tenant text, streams text[], versions bigint[], offsets bigint[], attempts integer[], passed bigint
) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT NOT EXISTS (
        SELECT FROM unnest(streams, versions, offsets, attempts) m (stream, stream_version, tenant_offset, made)
        WHERE (octet_length(m.stream) BETWEEN 1 AND 512 AND m.stream_version BETWEEN 1 AND eventloom._version(tenant, m.stream) + 1
               AND m.tenant_offset BETWEEN 1 AND passed + 1 AND m.made BETWEEN 0 AND 1000000001) IS NOT TRUE)
$$;

-- What is wrong with the places, or NULL.
CREATE OR REPLACE FUNCTION eventloom._place_fault(tenant text, head bigint) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF EXISTS (SELECT FROM eventloom.starts s WHERE s.tenant = tenant AND s.tenant_offset > head) THEN
        RETURN 'a projection starts beyond its events';
    ELSIF EXISTS (SELECT FROM eventloom.held_streams h
                  WHERE h.tenant = tenant
                    AND (h.tenant_offset > head + 1 OR h.stream_version > eventloom._version(tenant, h.stream) + 1
                         OR NOT isfinite(h.failed_at))) THEN
        RETURN 'it has a parked event that is malformed, or beyond its events';
    ELSIF EXISTS (SELECT FROM eventloom.group_states s WHERE s.tenant = tenant GROUP BY s.name, s.version
                  HAVING count(*) > 1 OR NOT bool_and(
                      s.passed BETWEEN 0 AND head AND s.token BETWEEN 1 AND 2 ^ 62
                      AND eventloom._marks_are_sound(tenant, s.streams, s.versions, s.offsets, s.attempts, head)))
          OR EXISTS (SELECT FROM eventloom.group_claims c
                     LEFT JOIN eventloom.group_states s ON (s.tenant, s.name, s.version) = (tenant, c.name, c.version)
                     WHERE c.tenant = tenant
                       AND (c.token = ANY (s.claims) AND c.token <= s.token AND isfinite(c.lease_until)
                            AND c.lease BETWEEN '1 ms' AND '1 day'
                            AND eventloom._marks_are_sound(tenant, c.streams, c.versions, c.offsets, c.attempts, head)) IS NOT TRUE) THEN
        RETURN 'the place of a consumer group is malformed, or beyond its events';
    END IF;
    RETURN NULL;
END
$$;

-- Their events are checked when they fire, as any append's are.
CREATE OR REPLACE FUNCTION eventloom._timer_fault(tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'it has a malformed timer' FROM eventloom.timers t
    WHERE t.tenant = $1 AND (jsonb_typeof(t.metadata) <> 'object' OR NOT isfinite(t.scheduled_at) OR NOT isfinite(t.failed_at)) LIMIT 1
$$;

-- A version that continues another, and of which the export knows nothing, takes the place of the last version before it
-- that the export has. Starting anew, it would repeat all that those have done.
CREATE OR REPLACE FUNCTION eventloom._continue_late_projections(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    projection eventloom.projections;
    earlier record;
BEGIN
    FOR projection IN
        SELECT p.* FROM eventloom.projections p
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
        WHERE p.continue_from IS NOT NULL AND p.mode <> 'inline' AND eventloom._exported_mode(header, p.name, p.version) IS NULL
          AND coalesce(eventloom._passed(tenant, p.name, p.version), c.tenant_offset, 0) = 0
    LOOP
        SELECT v.*, eventloom._start_of(tenant, projection.name, v.version) AS start,
               eventloom._open_streams(tenant, projection.name, v.version) AS open INTO earlier
        FROM (SELECT c.version, coalesce(eventloom._passed(tenant, c.name, c.version), c.tenant_offset) AS passed
              FROM eventloom.checkpoints c WHERE (c.tenant, c.name) = (tenant, projection.name)
              UNION ALL
              SELECT (p ->> 'version')::integer, eventloom._head(tenant) FROM jsonb_array_elements(header -> 'projections') p
              WHERE p @> jsonb_build_object('name', projection.name, 'mode', 'inline')) v
        WHERE v.version <= projection.continue_from AND v.version <> projection.version AND v.passed > 0
        ORDER BY v.version DESC, v.passed DESC LIMIT 1;
        CONTINUE WHEN NOT FOUND;

        PERFORM eventloom._check_triggers('eventloom.checkpoints', 'INSERT, UPDATE'), eventloom._check_triggers('eventloom.starts', 'INSERT'),
                eventloom._check_triggers('eventloom.held_streams', 'INSERT');
        IF projection.mode = 'external' THEN
            earlier.passed := (SELECT least(earlier.passed, min(h.tenant_offset - 1)) FROM unnest(earlier.open) h);
        END IF;
        PERFORM eventloom._start_after(tenant, projection, earlier.start) WHERE earlier.start > 0;
        PERFORM eventloom._insert_checkpoint(tenant, projection.name, projection.version);
        PERFORM eventloom._set_place(tenant, projection.name, projection.version, earlier.passed, earlier.open);
    END LOOP;
END
$$;

-- A projection that started "now", and of which the export knows nothing, must not get the events from before then.
CREATE OR REPLACE FUNCTION eventloom._start_late_projections(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    projection eventloom.projections;
    after bigint;
BEGIN
    FOR projection IN
        SELECT p.* FROM eventloom.projections p
        LEFT JOIN eventloom.starts s ON (s.tenant, s.name, s.version) = (tenant, p.name, p.version)
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
        WHERE p.started_at IS NOT NULL AND s.tenant IS NULL AND eventloom._exported_mode(header, p.name, p.version) IS NULL
          AND coalesce(eventloom._passed(tenant, p.name, p.version), c.tenant_offset, 0) = 0
    LOOP
        after := (SELECT e.tenant_offset FROM eventloom.events e WHERE e.tenant = tenant AND e.recorded_at <= projection.started_at
                  ORDER BY e.tenant_offset DESC LIMIT 1);
        CONTINUE WHEN after IS NULL;
        PERFORM eventloom._check_triggers('eventloom.checkpoints', 'INSERT, UPDATE'), eventloom._check_triggers('eventloom.starts', 'INSERT');
        PERFORM eventloom._start_after(tenant, projection, after);
    END LOOP;
END
$$;

-- A consumer's effects are outside the database, and stay. So in a restore it keeps its place among the events that both
-- logs have. A group's exported claims end. `before` is what _begin_restore returned. Returns warnings.
CREATE OR REPLACE FUNCTION eventloom._keep_consumers(tenant text, before jsonb) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    consumer record;
    open eventloom.held_streams[];
BEGIN
    FOR consumer IN
        SELECT p.name, p.version, coalesce(eventloom._passed(tenant, p.name, p.version), c.tenant_offset) AS exported,
               was.tenant_offset AS passed, was.open, e.tenant IS NOT NULL AS same_log
        FROM eventloom.projections p
        JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
        LEFT JOIN jsonb_to_recordset(before -> 'passed')
                  was (name text, version integer, tenant_offset bigint, event_id uuid, open eventloom.held_streams[])
               ON (was.name, was.version) = (p.name, p.version)
        LEFT JOIN eventloom.events e ON (e.tenant, e.tenant_offset, e.event_id) = (tenant, was.tenant_offset, was.event_id)
        WHERE p.handler IS NULL ORDER BY p.name, p.version
    LOOP
        IF consumer.same_log AND consumer.passed >= consumer.exported THEN
            PERFORM eventloom._set_place(tenant, consumer.name, consumer.version, consumer.passed, consumer.open);
            CONTINUE;
        END IF;
        open := eventloom._open_streams(tenant, consumer.name, consumer.version);
        PERFORM eventloom._set_place(tenant, consumer.name, consumer.version, consumer.exported, open);
        IF NOT consumer.same_log AND (consumer.passed IS NOT NULL OR before -> 'head' = '0')
           AND (consumer.exported < eventloom._head(tenant) OR cardinality(open) > 0) THEN
            RETURN NEXT format('consumer "%s" version %s goes on after offset %s of tenant "%s", and may have handled later events',
                               consumer.name, consumer.version,
                               (SELECT least(consumer.exported, min(h.tenant_offset - 1)) FROM unnest(open) h), tenant);
        END IF;
    END LOOP;
END
$$;
