-- One tenant as a stream of records. docs/export.md describes the format.

CREATE OR REPLACE FUNCTION eventloom._export_header(tenant text, least_format integer) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object('kind', 'header', 'tenant', tenant, 'exported_at', now(),
                              'format', greatest(least_format, eventloom._least_format(tenant)))
           || CASE WHEN r IS NULL THEN '{}' ELSE jsonb_build_object('redactions', r) END
           || coalesce((SELECT jsonb_build_object('removed_events', s.removed_events) FROM eventloom.log_starts s
                        WHERE s.tenant = $1 AND s.removed_events > 0), '{}')
    FROM eventloom._redactions_of(tenant) r
$$;

CREATE OR REPLACE FUNCTION eventloom.export_tenant(tenant text) RETURNS SETOF jsonb
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET IntervalStyle = 'iso_8601' SET enable_sort = off AS $$
#variable_conflict use_variable
DECLARE
    record jsonb := eventloom._export_header(tenant, 1);
    checksum numeric := eventloom._digest(record);
    counts jsonb := '{}'::jsonb;
    kind text;
    kind_count bigint;
BEGIN
    -- What a move has left here is stale, and may be partly discarded.
    PERFORM eventloom._require_state(tenant, eventloom._states('export'));
    RETURN NEXT record;

    -- A STABLE function reads everything with one snapshot.
    FOREACH kind IN ARRAY eventloom._record_kinds() LOOP
        kind_count := 0;
        FOR record IN EXECUTE eventloom._record_query(kind) USING tenant LOOP
            checksum := checksum + eventloom._digest(record);
            kind_count := kind_count + 1;
            RETURN NEXT record;
        END LOOP;
        IF kind_count > 0 OR eventloom._is_first_kind(kind) THEN
            counts := counts || jsonb_build_object(kind, kind_count);
        END IF;
    END LOOP;

    RETURN NEXT jsonb_build_object('kind', 'trailer', 'counts', counts, 'checksum', checksum::text);
    PERFORM eventloom._audit_export(tenant, counts);
END
$$;
COMMENT ON FUNCTION eventloom.export_tenant(text) IS
    'A tenant''s events, snapshots, checkpoints and timers as of one moment, as records for import_tenant.';

-- What a header says of an export's rows: their tables, and the projections that may have written them.
-- Rows leave out the tenant, so that they load under any name. The position of a sequence covers keys whose rows are gone.
CREATE OR REPLACE FUNCTION eventloom._describe_rows() RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH sequences AS MATERIALIZED (
        SELECT s.name, jsonb_object_agg(s.column_name, pg_sequence_last_value(s.sequence)::text) AS positions
        FROM eventloom._row_sequences s JOIN pg_class c ON c.oid = s.sequence AND c.relpersistence = 'p' GROUP BY s.name
    )
    SELECT jsonb_build_object(
        'tables', (SELECT coalesce(jsonb_object_agg(t.name, jsonb_build_object(
                              'columns', array_remove(t.columns, t.tenant_column), 'types', t.shape - t.tenant_column::text,
                              'sequences', coalesce(s.positions, '{}'))), '{}')
                   FROM eventloom._row_tables t LEFT JOIN sequences s USING (name)),
        'projections', (SELECT coalesce(jsonb_agg(jsonb_build_object('name', p.name, 'version', p.version, 'mode', p.mode)
                                                  ORDER BY p.name, p.version), '[]')
                        FROM eventloom.projections p WHERE p.handler IS NOT NULL))
$$;

CREATE OR REPLACE FUNCTION eventloom._grantees(tenant text) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(ARRAY(SELECT r.rolname FROM eventloom.tenant_grants g JOIN pg_roles r ON r.oid = g.role
                          WHERE g.tenant = _grantees.tenant ORDER BY 1))
$$;

-- TRUNCATE, or an ALTER TABLE that rewrites, leaves a table that looks empty to an earlier snapshot.
CREATE OR REPLACE FUNCTION eventloom._require_same_storage(relation regclass) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM eventloom._table_tree(relation) t (member) JOIN pg_class c ON c.oid = t.member
               WHERE nullif(c.relfilenode, 0) IS DISTINCT FROM pg_relation_filenode(c.oid)) THEN
        RAISE serialization_failure USING
            MESSAGE = format('%s was rewritten after the export''s snapshot was taken', relation), HINT = 'Export again.';
    END IF;
END
$$;

-- The first signature does not call this one, which would spool the export twice.
CREATE OR REPLACE FUNCTION eventloom.export_tenant(
    tenant eventloom.identifier, protected_rows boolean DEFAULT false, grants boolean DEFAULT false
) RETURNS SETOF jsonb
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET IntervalStyle = 'iso_8601' SET enable_sort = off SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    record jsonb := eventloom._export_header(tenant, CASE WHEN protected_rows OR grants THEN 2 END);
    checksum numeric;
    counts jsonb := '{}'::jsonb;
    kind text;
    kind_count bigint := 0;
    source pg_catalog.record;
BEGIN
    PERFORM eventloom._check_given(protected_rows, 'protected_rows'), eventloom._check_given(grants, 'grants'),
            eventloom._require_state(tenant, eventloom._states('export'));
    IF protected_rows THEN
        record := record || eventloom._describe_rows();
    END IF;
    IF grants THEN
        record := record || jsonb_build_object('grants', eventloom._grantees(tenant));
    END IF;
    checksum := eventloom._digest(record);
    RETURN NEXT record;

    IF protected_rows THEN
        FOR source IN SELECT t.relation, t.name, t.tenant_column, array_remove(t.columns, t.tenant_column) AS columns
                      FROM eventloom._row_tables t ORDER BY t.name LOOP
            FOR record IN
                SELECT jsonb_build_object('kind', 'row', 'table', source.name,
                                          'values', CASE source.columns WHEN '{}' THEN '()' ELSE r END)
                FROM eventloom._read_rows(tenant, source.relation,
                                          coalesce(nullif(source.columns, '{}'), ARRAY[source.tenant_column])) r
            LOOP
                checksum := checksum + eventloom._digest(record);
                kind_count := kind_count + 1;
                RETURN NEXT record;
            END LOOP;
            PERFORM eventloom._require_same_storage(source.relation);
        END LOOP;
        counts := jsonb_build_object('row', kind_count);
    END IF;

    FOREACH kind IN ARRAY eventloom._record_kinds() LOOP
        kind_count := 0;
        FOR record IN EXECUTE eventloom._record_query(kind) USING tenant::text LOOP
            checksum := checksum + eventloom._digest(record);
            kind_count := kind_count + 1;
            RETURN NEXT record;
        END LOOP;
        IF kind_count > 0 OR eventloom._is_first_kind(kind) THEN
            counts := counts || jsonb_build_object(kind, kind_count);
        END IF;
    END LOOP;

    RETURN NEXT jsonb_build_object('kind', 'trailer', 'counts', counts, 'checksum', checksum::text);
    PERFORM eventloom._audit_export(tenant, counts);
END
$$;
COMMENT ON FUNCTION eventloom.export_tenant(eventloom.identifier, boolean, boolean) IS
    'A tenant as of one moment, if asked with its rows in protected tables and its grants.';

-- A standby, or a read-only transaction, can export but not record it.
CREATE OR REPLACE FUNCTION eventloom._audit_export(tenant text, counts jsonb) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._audit('export_tenant', tenant, counts) WHERE NOT current_setting('transaction_read_only')::boolean
$$;
