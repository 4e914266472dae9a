-- A projection's place in a tenant's log, beyond the checkpoint's row: where it started, and what it has left open.

CREATE OR REPLACE FUNCTION eventloom._start_of(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN coalesce((SELECT s.tenant_offset FROM eventloom.starts s WHERE (s.tenant, s.name, s.version) = (tenant, name, version)), 0);
END
$$;

-- Has a projection leave out a tenant's log up to an offset.
CREATE OR REPLACE FUNCTION eventloom._start_after(tenant text, projection eventloom.projections, after bigint) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.starts VALUES (tenant, projection.name, projection.version, after)
    ON CONFLICT ON CONSTRAINT starts_pkey DO UPDATE SET tenant_offset = after;
    INSERT INTO eventloom.checkpoints AS c (tenant, name, version, tenant_offset)
    SELECT tenant, projection.name, projection.version, after WHERE projection.mode <> 'inline'
    ON CONFLICT ON CONSTRAINT checkpoints_pkey DO UPDATE SET tenant_offset = greatest(c.tenant_offset, after);
END
$$;

-- The offset that a group has passed, or NULL before its first claim.
CREATE OR REPLACE FUNCTION eventloom._passed(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT s.passed FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version) = (tenant, name, version)
            ORDER BY s.token DESC LIMIT 1);
END
$$;

-- What a group has passed and not finished, but for held streams: the first event of each lane, and each one in flight.
-- `attempts` are those that have ended.
CREATE OR REPLACE FUNCTION eventloom._open_events(tenant text, name text, version integer)
    RETURNS TABLE (stream text, stream_version bigint, tenant_offset bigint, attempts integer, in_flight boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    projection eventloom.projections;
    state eventloom.group_states;
BEGIN
    SELECT * INTO projection FROM eventloom.projections p WHERE (p.name, p.version) = (name, version);
    projection.types := eventloom._type_names(projection.types);
    SELECT * INTO state FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version) = (tenant, name, version)
    ORDER BY s.token DESC LIMIT 1;
    RETURN QUERY
    SELECT l.stream COLLATE "default", e.stream_version, e.tenant_offset,
           CASE e.stream_version WHEN l.stream_version THEN l.attempts ELSE 0 END, false
    FROM unnest(state.streams, state.versions, state.attempts) l (stream, stream_version, attempts),
    eventloom._stored_events(tenant, l.stream, l.stream_version, 9223372036854775807, 1, projection.types, projection.skip_erased) e
    WHERE e.tenant_offset <= state.passed AND eventloom._held_from(tenant, name, version, l.stream) IS NULL
    UNION ALL
    SELECT e.stream COLLATE "default", e.stream_version, e.tenant_offset, e.attempts - 1, true
    FROM unnest(state.claims) k (token),
    LATERAL (SELECT * FROM eventloom.group_claims c
             WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, k.token) LIMIT 1) c,
    unnest(c.streams, c.versions, c.offsets, c.attempts) e (stream, stream_version, tenant_offset, attempts)
    WHERE e.attempts > 0;
END
$$;

-- Every stream that a projection has yet to return to, in the form of a held one.
CREATE OR REPLACE FUNCTION eventloom._open_streams(tenant text, name text, version integer) RETURNS eventloom.held_streams[]
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT ARRAY(SELECT DISTINCT ON ((s.held).stream) s.held
                 FROM (SELECT h FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version) = ($1, $2, $3)
                       UNION ALL
                       SELECT ($1, $2, $3, e.stream, e.stream_version, e.tenant_offset, e.attempts, clock_timestamp(),
                               NULL, NULL, NULL)::eventloom.held_streams
                       FROM eventloom._open_events($1, $2, $3) e) s (held)
                 ORDER BY (s.held).stream, (s.held).stream_version)
$$;

-- Puts a projection at an offset, with those of the open streams that begin before it. Its failure is forgotten,
-- and its claims end. The caller has its checkpoint.
CREATE OR REPLACE FUNCTION eventloom._set_place(tenant text, name text, version integer, passed bigint, open eventloom.held_streams[])
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    -- The claims go first: whoever has one may be holding a stream.
    DELETE FROM eventloom.group_claims c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    DELETE FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version) = (tenant, name, version);
    DELETE FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version) = (tenant, name, version);
    INSERT INTO eventloom.held_streams
    SELECT tenant, name, version, h.stream, h.stream_version, h.tenant_offset, h.attempts, h.retry_at, h.failed_at,
           h.failed_sqlstate, h.error
    FROM unnest(open) h WHERE h.tenant_offset <= passed;
    PERFORM eventloom._set_checkpoint(tenant, name, version, passed);
END
$$;

-- The part of that which is the checkpoint's own.
CREATE OR REPLACE FUNCTION eventloom._set_checkpoint(tenant text, name text, version integer, after bigint) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    UPDATE eventloom.checkpoints c
    SET tenant_offset = after, attempts = 0, failed_offset = NULL, failed_event_id = NULL, failed_sqlstate = NULL,
        retry_at = NULL, lease_until = NULL
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    DELETE FROM eventloom.failures f WHERE (f.tenant, f.name, f.version) = (tenant, name, version);
END
$$;

-- Gives a new version the places of another. The caller has taken both projections.
CREATE OR REPLACE FUNCTION eventloom._continue(projection eventloom.projections, earlier eventloom.projections) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    place record;
BEGIN
    FOR place IN
        SELECT t.tenant, eventloom._start_of(t.tenant, earlier.name, earlier.version) AS start,
               eventloom._open_streams(t.tenant, earlier.name, earlier.version) AS open,
               CASE earlier.mode WHEN 'inline' THEN eventloom._head(t.tenant)
                    ELSE coalesce(eventloom._passed(t.tenant, earlier.name, earlier.version), c.tenant_offset, 0) END AS passed
        FROM eventloom.tenants t
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, earlier.name, earlier.version)
        WHERE t.state = ANY (eventloom._states('write'))
    LOOP
        CONTINUE WHEN place.passed = 0;
        IF cardinality(place.open) > 0 AND projection.mode NOT IN ('async', 'group') THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('version %s has events parked or in flight in tenant "%s", which an %s projection cannot take over',
                                 earlier.version, place.tenant, projection.mode),
                HINT = 'Let it finish them, or skip them.';
        END IF;
        IF place.start > 0 THEN
            PERFORM eventloom._start_after(place.tenant, projection, place.start);
        END IF;
        IF projection.mode = 'inline' THEN
            PERFORM eventloom._build_inline(place.tenant, projection.name, projection.version, place.passed);
        ELSE
            PERFORM eventloom._insert_checkpoint(place.tenant, projection.name, projection.version);
            PERFORM eventloom._set_place(place.tenant, projection.name, projection.version, place.passed, place.open);
        END IF;
    END LOOP;

    -- A pause that was made by hand.
    PERFORM eventloom.pause_projection(c.tenant, projection.name, projection.version)
    FROM eventloom.checkpoints c JOIN eventloom.tenants t USING (tenant)
    WHERE (c.name, c.version) = (earlier.name, earlier.version) AND c.attempts > 0 AND c.failed_offset IS NULL
      AND t.state = ANY (eventloom._states('write'));

    -- The tenants in which the earlier version had handled nothing.
    PERFORM eventloom._build_inline(t.tenant, projection.name, projection.version)
    FROM eventloom.tenants t
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, earlier.name, earlier.version)
    WHERE projection.mode = 'inline' AND earlier.mode <> 'inline' AND t.state = ANY (eventloom._states('write'))
      AND coalesce(eventloom._passed(t.tenant, earlier.name, earlier.version), c.tenant_offset, 0) = 0
      AND eventloom._head(t.tenant) > 0;
END
$$;

-- Removes what a projection keeps in all tenants, once it has been taken.
CREATE OR REPLACE FUNCTION eventloom._forget_places(name text, version integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    DELETE FROM eventloom.checkpoints c WHERE (c.name, c.version) = (name, version);
    DELETE FROM eventloom.failures f WHERE (f.name, f.version) = (name, version);
    DELETE FROM eventloom.group_claims c WHERE (c.name, c.version) = (name, version);
    DELETE FROM eventloom.group_states s WHERE (s.name, s.version) = (name, version);
    DELETE FROM eventloom.held_streams h WHERE (h.name, h.version) = (name, version);
END
$$;
