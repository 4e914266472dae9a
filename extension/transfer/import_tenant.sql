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
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._require_read_committed('import_tenant');
    SELECT eventloom._receive_tenant(tenant, 'provisioning', 'import_tenant')
$$;

-- Anyone can compute a checksum, so what was stored is held to the store's promises too.
CREATE OR REPLACE FUNCTION eventloom._end_import(tenant text, header jsonb) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    head bigint := eventloom._head(tenant);
    events bigint;
    faults bigint;
BEGIN
    SELECT count(*), count(*) FILTER (WHERE NOT e.sound) INTO events, faults
    FROM (SELECT e.stream_version = row_number() OVER stream AND e.tenant_offset > lag(e.tenant_offset, 1, 0::bigint) OVER stream
                 AND octet_length(e.stream) BETWEEN 1 AND 512 AND octet_length(e.type) BETWEEN 1 AND 256
                 AND cardinality(e.tags) <= 64 AND jsonb_typeof(e.metadata) = 'object' AS sound
          FROM eventloom.events e WHERE e.tenant = tenant
          WINDOW stream AS (PARTITION BY e.stream ORDER BY e.stream_version)) e;
    IF events <> head OR to_jsonb(events) <> header -> 'counts' -> 'event' OR faults > 0
       OR EXISTS (SELECT FROM eventloom.checkpoints c WHERE c.tenant = tenant AND c.tenant_offset NOT BETWEEN 0 AND head)
       OR EXISTS (SELECT FROM eventloom.snapshots s
                  WHERE s.tenant = tenant
                    AND NOT EXISTS (SELECT FROM eventloom.events e
                                    WHERE (e.tenant, e.stream, e.stream_version) = (tenant, s.stream, s.stream_version))) THEN
        PERFORM eventloom._refuse_export('it has a gap, a malformed event, or a checkpoint or snapshot beyond its events');
    END IF;
    PERFORM eventloom._audit('import_tenant', tenant, header - 'kind');
    RETURN events;
END
$$;

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE FUNCTION eventloom.import_tenant(tenant text, source regclass) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    columns name[] := ARRAY(SELECT a.attname FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
                            WHERE c.oid = source AND c.relkind IN ('r', 'p', 'v', 'm', 'f') AND a.atttypid = 'jsonb'::regtype);
    query text;
    header jsonb;
    record jsonb;
    batch jsonb[] := '{}'::jsonb[];
    batch_bytes bigint := 0;
    checksum numeric := 0;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_given(source, 'source');
    IF cardinality(columns) <> 1 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s must be a table or view with exactly one jsonb column', source);
    END IF;
    query := format('SELECT %1$I FROM %2$s WHERE %1$I IS NOT NULL', columns[1], source);

    PERFORM eventloom._begin_import(tenant);
    header := eventloom._verify_export(query);
    IF header ->> 'tenant' <> tenant THEN
        RAISE NOTICE 'importing the export of tenant "%" as "%"', header ->> 'tenant', tenant;
    END IF;

    BEGIN
        -- Concatenation unpacks a compressed record, so that its true size counts.
        FOR record IN EXECUTE format('SELECT r || ''{}'' FROM (%s) s (r)', query) LOOP
            CONTINUE WHEN record ->> 'kind' = 'trailer';
            checksum := checksum + eventloom._digest(record);
            batch := batch || record;
            batch_bytes := batch_bytes + pg_column_size(record);
            IF batch_bytes > 1000000 THEN
                PERFORM eventloom._store_records(tenant, batch);
                batch := '{}';
                batch_bytes := 0;
            END IF;
        END LOOP;
        PERFORM eventloom._store_records(tenant, batch);
    EXCEPTION WHEN data_exception OR not_null_violation OR unique_violation THEN
        PERFORM eventloom._refuse_export(format('a record is malformed or collides with another (SQLSTATE %s)', SQLSTATE));
    END;
    IF checksum::text <> header ->> 'checksum' THEN
        PERFORM eventloom._refuse_export('its source changed while it was being read');
    END IF;
    RETURN eventloom._end_import(tenant, header);
END
$$;
COMMENT ON FUNCTION eventloom.import_tenant IS
    'Loads an export into a new tenant, which stays in provisioning. Returns the number of events.';
