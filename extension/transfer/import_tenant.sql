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
         FROM unnest('{header, trailer, row}' || eventloom._record_kinds()) k), query)
    INTO counts, total, checksum, header, trailer;

    IF header IS NULL THEN
        PERFORM eventloom._refuse_export('it has no header');
    ELSIF (header -> 'format' IN ('1', '2')) IS NOT TRUE THEN
        PERFORM eventloom._refuse_export('its format is not 1 or 2, the ones that this release knows');
    ELSIF header -> 'format' = '1' AND header ?| '{tables, projections, grants, router_grants, redactions}'
          OR jsonb_typeof(header -> 'tables') <> 'object' OR (header ? 'tables') <> (header ? 'projections')
          OR EXISTS (SELECT FROM unnest('{projections, grants, router_grants, redactions}'::text[]) k
                     WHERE jsonb_typeof(header -> k) <> 'array') THEN
        PERFORM eventloom._refuse_export('its header is malformed');
    ELSIF trailer IS NULL THEN
        PERFORM eventloom._refuse_export('it has no trailer, so it is truncated');
    ELSIF counts -> 'header' <> '1' OR counts -> 'trailer' <> '1' THEN
        PERFORM eventloom._refuse_export('it has several headers or trailers, so it is repeated or mixed with another');
    ELSIF total > (SELECT sum(c.value::bigint) FROM jsonb_each(counts) c) OR counts -> 'row' <> '0' AND NOT header ? 'tables' THEN
        PERFORM eventloom._refuse_export('it has rows that are not export records');
    END IF;
    FOREACH kind IN ARRAY eventloom._record_kinds() || '{row}' LOOP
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
    start eventloom.log_starts := (SELECT s FROM eventloom.log_starts s WHERE s.tenant = tenant);
    stored bigint;
    sound boolean;
BEGIN
    IF start.archived_through <> 0 OR start.removed_events NOT BETWEEN 1 AND start.last_removed OR array_position(start.removed_types, NULL) > 0
       OR start.last_removed > 2 ^ 62 OR EXISTS (SELECT FROM eventloom.events e WHERE (e.tenant, e.tenant_offset) = (tenant, start.last_removed))
       OR (SELECT (sum(r.stream_version), max(r.tenant_offset)) IS DISTINCT FROM (start.removed_events, start.last_removed)
                  OR NOT bool_and(r.stream_version BETWEEN 1 AND r.tenant_offset AND octet_length(r.stream) BETWEEN 1 AND 512
                                  AND r.type = eventloom._ending(r.type) AND isfinite(r.recorded_at))
           FROM eventloom.removed_streams r WHERE r.tenant = tenant) THEN
        RETURN 'its record of removed events is malformed';
    END IF;

    SELECT count(*), bool_and(e.sound) INTO stored, sound
    FROM (SELECT e.append_position = 1 OR e.tenant_offset - 1 > lag(e.tenant_offset, 1, 0) OVER log
                 OR e.append_position - 1 = lag(e.append_position, 1, 0) OVER log
                    AND e.append_id IS NOT DISTINCT FROM lag(e.append_id) OVER log AS sound
          FROM eventloom.events e WHERE e.tenant = tenant WINDOW log AS (ORDER BY e.tenant_offset)) e;
    IF stored + coalesce(start.removed_events, 0) <> eventloom._head(tenant) OR to_jsonb(stored) <> events THEN
        RETURN 'its offsets have a gap';
    ELSIF NOT sound THEN
        RETURN 'the positions or ids of an append are malformed';
    END IF;

    RETURN (SELECT e.fault FROM (
        SELECT CASE
            WHEN e.stream_version <> coalesce(r.stream_version, 0) + row_number() OVER stream
                 OR e.tenant_offset <= lag(e.tenant_offset, 1, r.tenant_offset) OVER stream
                THEN 'a stream''s versions have a gap, or are not in the order of their offsets'
            WHEN r.type = '$erased' OR r.type = '$closed' AND e.type <> '$erased' OR e.type = '$closed' AND lead(e.type) OVER stream <> '$erased'
                 OR e.type = '$erased' AND (e.stream_version = 1 OR lead(e.type) OVER stream IS NOT NULL)
                THEN 'the end of a stream is malformed'
            WHEN (e.data IS NULL) <> lead(e.data IS NULL OR e.type = '$erased', 1, false) OVER stream
                THEN 'the erasure of a stream is malformed'
            END AS fault
        FROM eventloom.events e LEFT JOIN eventloom.removed_streams r ON (r.tenant, r.stream) = (tenant, e.stream) WHERE e.tenant = tenant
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
                  WHERE s.tenant = tenant AND (s.stream_version NOT BETWEEN 1 AND eventloom._version(tenant, s.stream)
                                               OR eventloom._is_erased(tenant, s.stream) OR NOT isfinite(s.saved_at))) THEN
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

-- Whether every value of one type, named as by format_type, reads as the same value of another.
CREATE OR REPLACE FUNCTION eventloom._type_fits(was text, is_now text) RETURNS boolean
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT was = is_now
        OR array_position(integers, was) < array_position(integers, is_now)
        OR was ~ '^(text|character varying(\(\d+\))?)$' AND is_now IN ('text', 'character varying')
        OR old[1] = new[1] AND new[2]::integer - coalesce(new[3]::integer, 0) >= old[2]::integer - coalesce(old[3]::integer, 0)
           AND coalesce(new[3]::integer >= old[3]::integer, true)
        OR old[1] = 'numeric' AND is_now = 'numeric'
    FROM (VALUES ('{smallint, integer, bigint, numeric}'::text[], '^(character varying|numeric)\((\d{1,8})(?:,(\d{1,4}))?\)$'))
         v (integers, sized), regexp_match(was, sized) old, regexp_match(is_now, sized) new
$$;

-- Stores row records. A table may have gained columns since the export; they get their defaults.
CREATE OR REPLACE FUNCTION eventloom._load_rows(tenant text, header jsonb, records jsonb[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    batch record;
    target record;
    columns name[];
    difference text;
    key text;
    detail text;
BEGIN
    FOR batch IN SELECT r ->> 'table' AS name, header -> 'tables' -> (r ->> 'table') AS described, array_agg(r ->> 'values') AS rows,
                        bool_and(coalesce(starts_with(r ->> 'values', '('), false)) AS sound
                 FROM unnest(records) r GROUP BY r ->> 'table'
    LOOP
        IF NOT batch.sound OR jsonb_typeof(batch.described -> 'columns') IS DISTINCT FROM 'array' THEN
            PERFORM eventloom._refuse_export('a row is malformed, or of a table that the header does not describe');
        END IF;
        columns := ARRAY(SELECT jsonb_array_elements_text(batch.described -> 'columns'));
        SELECT * INTO target FROM eventloom._row_tables t WHERE t.name = batch.name;
        IF NOT FOUND THEN
            difference := 'there is no such protected table';
        ELSE
            SELECT min(CASE WHEN c = target.tenant_column THEN format('"%s" is its tenant column', c)
                            ELSE format('its column "%s" is %s, and was %s', c, coalesce(target.shape ->> c, 'missing'),
                                        batch.described -> 'types' ->> c) END)
            INTO difference FROM unnest(columns) c
            WHERE c = target.tenant_column OR eventloom._type_fits(batch.described -> 'types' ->> c, target.shape ->> c) IS NOT TRUE;
        END IF;
        IF difference IS NOT NULL THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('the export''s rows of %s do not fit this database: %s', batch.name, difference),
                HINT = 'Load the export into a database that has the schema of its time, migrate that, and export again.';
        END IF;

        IF target.tenant_column = ANY (target.columns) THEN
            batch.rows := ARRAY(SELECT left(ROW(tenant)::text, -1) || CASE columns WHEN '{}' THEN '' ELSE ',' END || substr(r, 2)
                                FROM unnest(batch.rows) r);
            columns := target.tenant_column || columns;
        END IF;
        BEGIN
            PERFORM eventloom._write_rows(tenant, target.relation, columns, batch.rows);
        EXCEPTION WHEN data_exception OR integrity_constraint_violation THEN
            GET STACKED DIAGNOSTICS key = CONSTRAINT_NAME, detail = PG_EXCEPTION_DETAIL;
            RAISE USING ERRCODE = SQLSTATE, CONSTRAINT = key, DETAIL = detail,
                MESSAGE = format('the export''s rows of %s cannot be loaded: %s', batch.name, SQLERRM),
                HINT = CASE WHEN SQLSTATE IN ('23505', '23P01')
                            THEN 'If the key leaves out the tenant, another tenant may hold the value. Use another database, or free it.'
                            ELSE 'Give the table the labels, partitions and constraints that it had at the export, and call again.' END;
        END;
    END LOOP;
END
$$;

-- The protected tables in which the tenant has rows.
CREATE OR REPLACE FUNCTION eventloom._row_counts(tenant text, tables regclass[]) RETURNS TABLE (relation regclass, rows bigint)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT t, n::bigint FROM unnest(tables) t, eventloom._select_rows(tenant, t, 'count(*)') n WHERE n <> '0'
$$;

CREATE OR REPLACE FUNCTION eventloom._exported_tables(header jsonb) RETURNS regclass[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT ARRAY(SELECT t.relation FROM eventloom._row_tables t WHERE header -> 'tables' ? t.name ORDER BY t.name)
$$;

-- The mode that a projection had at the export, if that has its read model; else NULL.
CREATE OR REPLACE FUNCTION eventloom._exported_mode(header jsonb, name text, version integer) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT min(p ->> 'mode') FROM jsonb_array_elements(header -> 'projections') p
    WHERE p @> jsonb_build_object('name', name, 'version', version)
$$;

-- A tenant may write rows while it is provisioning, and an export's must not be mixed with those.
CREATE OR REPLACE FUNCTION eventloom._require_no_rows(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    tables text := (SELECT string_agg(c.relation::text, ', ') FROM eventloom._row_counts(tenant, eventloom._exported_tables(header)) c);
BEGIN
    IF tables IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is here already: it has rows in %s', tenant, tables),
            HINT = 'Use another name, or call eventloom.restore_tenant().';
    END IF;
END
$$;

-- Grants the tenant to the roles of these names and, if `replacing`, to no others. Returns warnings.
CREATE OR REPLACE FUNCTION eventloom._load_grants(tenant text, roles jsonb, replacing boolean) RETURNS SETOF text
    LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    had jsonb := eventloom._grantees(tenant);
BEGIN
    PERFORM eventloom.revoke_tenant(tenant, r.oid::regrole) FROM pg_roles r WHERE replacing AND had ? r.rolname AND NOT roles ? r.rolname;
    PERFORM eventloom.grant_tenant(tenant, r.oid::regrole) FROM pg_roles r WHERE roles ? r.rolname;
    RETURN QUERY
    SELECT format(CASE WHEN r.oid IS NULL THEN 'role "%s" does not exist here, and gets no grant for tenant "%s"'
                       WHEN replacing THEN 'role "%s" has a grant for tenant "%s" again'
                       ELSE 'role "%s" gets a grant for tenant "%s" from the export, ' || g.concern END, n, tenant)
    FROM jsonb_array_elements_text(roles) n LEFT JOIN pg_roles r ON r.rolname = n,
    LATERAL (SELECT nullif(concat_ws(', ',
        (SELECT 'though one was revoked from it' FROM eventloom.audit a
         WHERE a.action = 'revoke_tenant' AND a.detail -> 'role' = to_jsonb(r.oid::regrole) LIMIT 1),
        (SELECT 'and now has several tenants, so it must name one' FROM eventloom.tenant_grants o
         WHERE o.role = r.oid AND o.tenant <> tenant LIMIT 1)), '')) g (concern)
    WHERE r.oid IS NULL OR NOT had ? n AND (replacing OR g.concern IS NOT NULL);
END
$$;

-- Anyone can compute a checksum, so what was stored is held to the store's promises too.
CREATE OR REPLACE FUNCTION eventloom._end_load(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    head bigint := eventloom._head(tenant);
    fault text := coalesce(eventloom._log_fault(tenant, header -> 'counts' -> 'event'), eventloom._reference_fault(tenant, head),
                           eventloom._place_fault(tenant, head), eventloom._timer_fault(tenant),
                           CASE WHEN header -> 'removed_events' IS DISTINCT FROM
                                     (SELECT to_jsonb(s.removed_events) FROM eventloom.log_starts s WHERE s.tenant = tenant)
                                THEN 'its header miscounts the removed events' END);
BEGIN
    IF fault IS NOT NULL THEN
        PERFORM eventloom._refuse_export(fault);
    END IF;
    PERFORM eventloom._learn_redactions(tenant, header -> 'redactions');
    PERFORM eventloom._continue_late_projections(tenant, header);
    PERFORM eventloom._start_late_projections(tenant, header);
    IF NOT header ? 'tables' THEN
        RETURN;
    END IF;
    PERFORM eventloom._check_references(tenant);
    PERFORM eventloom._advance_sequences(tenant);
    PERFORM eventloom._advance_sequence(s.sequence, (header -> 'tables' -> s.name -> 'sequences' ->> s.column_name)::bigint)
    FROM eventloom._row_sequences s;

    -- The model of a projection that was inline has every event.
    PERFORM eventloom._check_triggers('eventloom.checkpoints', 'INSERT, UPDATE');
    INSERT INTO eventloom.checkpoints (tenant, name, version, tenant_offset)
    SELECT tenant, p.name, p.version, head FROM eventloom.projections p
    WHERE p.mode = 'async' AND eventloom._exported_mode(header, p.name, p.version) = 'inline'
    ON CONFLICT ON CONSTRAINT checkpoints_pkey DO UPDATE SET tenant_offset = head;
END
$$;

-- What the audit keeps of a header.
CREATE OR REPLACE FUNCTION eventloom._export_summary(header jsonb) RETURNS jsonb
    LANGUAGE sql IMMUTABLE RETURN header - '{kind, tables, projections, redactions}'::text[];

-- Warnings for the handlers whose tables an export with rows does not match. Each is tried on its last 1,000 events.
CREATE OR REPLACE FUNCTION eventloom._unmatched_models(tenant text, header jsonb) RETURNS text[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    exported regclass[] := eventloom._exported_tables(header);
    warnings text[] := '{}'::text[];
    model record;
    tables text;
BEGIN
    -- Handlers may append only to an active tenant.
    PERFORM eventloom._pass_through_state(tenant, 'active');
    FOR model IN SELECT h.name, h.version, eventloom._type_names(h.types) AS types, m.mode,
                        CASE WHEN m.mode IS NULL THEN eventloom._head(tenant) ELSE h.reached END AS up_to
                 FROM eventloom._handled(tenant) h, eventloom._exported_mode(header, h.name, h.version) m (mode)
    LOOP
        SELECT string_agg(t::text, ', ') INTO tables
        FROM unnest(eventloom._handler_writes(tenant, model.name, model.version, coalesce((
            SELECT e.tenant_offset FROM eventloom.events e
            WHERE e.tenant = tenant AND e.tenant_offset <= model.up_to AND coalesce(e.type = ANY (model.types), true)
            ORDER BY e.tenant_offset DESC OFFSET 1000 LIMIT 1), 0), model.up_to)) t
        WHERE CASE WHEN model.mode IS NOT NULL THEN t <> ALL (exported)
                   WHEN t = ANY (exported) THEN EXISTS (SELECT FROM eventloom._row_counts(tenant, ARRAY[t])) END;
        IF tables IS NOT NULL THEN
            warnings := warnings || format('projection "%s" version %s writes to %s, %s: rebuild that for tenant "%s"',
                model.name, model.version, tables,
                CASE WHEN model.mode IS NULL THEN 'whose exported rows it did not make' ELSE 'which the export lacks' END, tenant);
        END IF;
    END LOOP;
    RAISE SQLSTATE 'P0U00';
EXCEPTION WHEN SQLSTATE 'P0U00' THEN
    RETURN warnings;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._end_import(tenant text, header jsonb) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head bigint := eventloom._head(tenant);
    unbuilt text;
    warning text;
BEGIN
    PERFORM eventloom._end_load(tenant, header);
    SELECT string_agg(format('"%s" version %s', p.name, p.version), ', ' ORDER BY p.name, p.version) INTO unbuilt
    FROM eventloom.projections p
    WHERE p.mode = 'inline' AND eventloom._exported_mode(header, p.name, p.version) IS DISTINCT FROM 'inline';
    IF head > 0 AND NOT header ? 'tables' AND EXISTS (SELECT FROM eventloom.projections p WHERE p.handler IS NOT NULL) THEN
        RAISE WARNING 'an import fills no read model: replay the projections of tenant "%"', tenant;
    ELSIF head > 0 AND unbuilt IS NOT NULL THEN
        RAISE WARNING 'the export lacks the read models of %: rebuild them for tenant "%"', unbuilt, tenant;
    END IF;
    FOR warning IN SELECT unnest(eventloom._unmatched_models(tenant, header)) WHERE head > 0 AND header ? 'tables'
                   UNION ALL
                   SELECT eventloom._load_grants(tenant, header -> 'grants', replacing => false)
    LOOP
        RAISE WARNING '%', warning;
    END LOOP;
    PERFORM eventloom._audit('import_tenant', tenant, eventloom._export_summary(header));
    RETURN head;
END
$$;

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE FUNCTION eventloom.import_tenant(tenant text, source regclass) RETURNS bigint
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_import_tenant';
COMMENT ON FUNCTION eventloom.import_tenant IS
    'Loads an export into a new tenant, which stays in provisioning. Returns the number of events.';
