-- Loading an export into a new tenant.

CREATE OR REPLACE FUNCTION eventloom._refuse_export(cause text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE invalid_parameter_value USING
        MESSAGE = format('the export is refused: %s', cause), HINT = 'Load the whole of one export, unchanged, into an empty table.';
END
$$;

-- Compares an export with its own trailer, and returns its header with the trailer's
-- counts and checksum. The query selects its records.
CREATE OR REPLACE FUNCTION eventloom._verify_export(query text) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    counts jsonb;
    total bigint;
    checksum numeric;
    header jsonb;
    trailer jsonb;
    kind text;
    stated jsonb;
BEGIN
    -- No GROUP BY: the planner cannot know that there are few kinds, and may sort the whole export.
    EXECUTE format($query$
        SELECT jsonb_build_object(%s),
               count(*), sum(eventloom._digest(r)) FILTER (WHERE kind <> 'trailer'),
               min(r::text) FILTER (WHERE kind = 'header'), min(r::text) FILTER (WHERE kind = 'trailer')
        FROM (SELECT r, r ->> 'kind' AS kind FROM (%s) s (r) OFFSET 0) records$query$,
        (SELECT string_agg(format('%1$L, count(*) FILTER (WHERE kind = %1$L)', k), ', ')
         FROM unnest('{header, trailer}' || eventloom._record_kinds()) k), query)
    INTO counts, total, checksum, header, trailer;

    IF header IS NULL THEN
        PERFORM eventloom._refuse_export('it has no header');
    ELSIF header -> 'format' IS DISTINCT FROM '1' THEN
        PERFORM eventloom._refuse_export('its format is not 1, the only one that this release knows');
    ELSIF trailer IS NULL THEN
        PERFORM eventloom._refuse_export('it has no trailer, so it is truncated');
    ELSIF counts -> 'header' <> '1' OR counts -> 'trailer' <> '1' THEN
        PERFORM eventloom._refuse_export('it has several headers or trailers, so it is repeated or mixed with another');
    ELSIF total > (SELECT sum(c.value::bigint) FROM jsonb_each(counts) c) THEN
        PERFORM eventloom._refuse_export('it has rows that are not export records');
    END IF;
    FOREACH kind IN ARRAY eventloom._record_kinds() LOOP
        -- An earlier release's trailer does not count the kinds that it did not know.
        stated := coalesce(trailer -> 'counts' -> kind, '0');
        IF stated IS DISTINCT FROM counts -> kind THEN
            PERFORM eventloom._refuse_export(format('it has %s %s records and its trailer counts %s, so it is %s',
                counts -> kind, kind, left(stated::text, 20),
                CASE WHEN counts -> kind > stated THEN 'partly repeated' ELSE 'truncated' END));
        END IF;
    END LOOP;
    IF trailer ->> 'checksum' IS DISTINCT FROM checksum::text THEN
        PERFORM eventloom._refuse_export('its checksum does not match, so it has been edited');
    END IF;
    RETURN header || jsonb_build_object('counts', trailer -> 'counts', 'checksum', checksum::text);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._begin_import(tenant text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._require_read_committed('import_tenant');
    SELECT eventloom._receive_tenant(tenant, 'provisioning', 'import_tenant')
$$;

-- What is wrong with the log that an import has stored, or NULL. Each event by itself has been validated.
CREATE OR REPLACE FUNCTION eventloom._log_fault(tenant text, events jsonb) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    stored bigint;
    sound boolean;
BEGIN
    SELECT count(*), bool_and(e.sound) INTO stored, sound
    FROM (SELECT e.append_position = 1
                 OR e.append_position - 1 = lag(e.append_position, 1, 0) OVER log
                    AND e.append_id IS NOT DISTINCT FROM lag(e.append_id) OVER log AS sound
          FROM eventloom.events e WHERE e.tenant = tenant WINDOW log AS (ORDER BY e.tenant_offset)) e;
    IF stored <> eventloom._head(tenant) OR to_jsonb(stored) <> events THEN
        RETURN 'its offsets have a gap';
    ELSIF NOT sound THEN
        RETURN 'the positions or ids of an append are malformed';
    END IF;

    RETURN (SELECT e.fault FROM (
        SELECT CASE
            WHEN e.stream_version <> row_number() OVER stream OR e.tenant_offset < lag(e.tenant_offset) OVER stream
                THEN 'a stream''s versions have a gap, or are not in the order of their offsets'
            WHEN e.type = '$closed' AND lead(e.type) OVER stream <> '$erased'
                 OR e.type = '$erased' AND (e.stream_version = 1 OR lead(e.type) OVER stream IS NOT NULL)
                THEN 'the end of a stream is malformed'
            WHEN (e.data IS NULL) <> lead(e.data IS NULL OR e.type = '$erased', 1, false) OVER stream
                THEN 'the erasure of a stream is malformed'
            END AS fault
        FROM eventloom.events e WHERE e.tenant = tenant
        WINDOW stream AS (PARTITION BY e.stream ORDER BY e.stream_version)) e
    WHERE e.fault IS NOT NULL LIMIT 1);
END
$$;

-- The same for the rows that refer to the log.
CREATE OR REPLACE FUNCTION eventloom._reference_fault(tenant text, head bigint) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF EXISTS (SELECT FROM eventloom.checkpoints c
               WHERE c.tenant = tenant
                 AND (c.tenant_offset NOT BETWEEN 0 AND head OR c.failed_offset NOT BETWEEN 1 AND head
                      OR octet_length(c.name) NOT BETWEEN 1 AND 256 OR least(c.version, c.attempts, c.token) < 0
                      OR NOT isfinite(c.claimed_at) OR NOT isfinite(c.lease_until))) THEN
        RETURN 'it has a malformed checkpoint, or one beyond its events';
    ELSIF EXISTS (SELECT FROM eventloom.snapshots s
                  LEFT JOIN eventloom.events e ON (e.tenant, e.stream, e.stream_version) = (tenant, s.stream, s.stream_version)
                  WHERE s.tenant = tenant AND (e.data IS NULL OR e.type = '$erased' OR NOT isfinite(s.saved_at))) THEN
        RETURN 'it has a snapshot beyond its events, of an erased stream, or with a malformed time';
    ELSIF EXISTS (SELECT FROM (SELECT p.*, lag(p.positions[cardinality(p.positions)]) OVER batches AS position_before,
                                      lag(p.first_offset::numeric + cardinality(p.positions), 1, 1) OVER batches AS free_offset
                               FROM eventloom.imported_positions p WHERE p.tenant = tenant
                               WINDOW batches AS (ORDER BY p.first_position)) p
                  WHERE p.first_offset NOT BETWEEN p.free_offset AND head - cardinality(p.positions) + 1
                     OR p.first_position <= p.position_before
                     OR p.positions <> ARRAY(SELECT DISTINCT n FROM unnest(p.positions) n WHERE n IS NOT NULL ORDER BY n)) THEN
        RETURN 'its old positions are malformed, or beyond its events';
    END IF;
    RETURN NULL;
END
$$;

-- Anyone can compute a checksum, so what was stored is held to the store's promises too.
CREATE OR REPLACE FUNCTION eventloom._end_import(tenant text, header jsonb) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head bigint := eventloom._head(tenant);
    fault text := coalesce(eventloom._log_fault(tenant, header -> 'counts' -> 'event'), eventloom._reference_fault(tenant, head));
BEGIN
    IF fault IS NOT NULL THEN
        PERFORM eventloom._refuse_export(fault);
    END IF;
    IF head > 0 AND EXISTS (SELECT FROM eventloom.projections p WHERE p.handler IS NOT NULL) THEN
        RAISE WARNING 'an import fills no read model: replay the projections of tenant "%"', tenant;
    END IF;
    PERFORM eventloom._audit('import_tenant', tenant, header - 'kind');
    RETURN head;
END
$$;

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE FUNCTION eventloom.import_tenant(tenant text, source regclass) RETURNS bigint
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_import_tenant';
COMMENT ON FUNCTION eventloom.import_tenant IS
    'Loads an export into a new tenant, which stays in provisioning. Returns the number of events.';
