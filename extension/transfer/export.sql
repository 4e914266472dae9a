-- One tenant as a stream of records. docs/export.md describes the format.

CREATE OR REPLACE FUNCTION eventloom.export_tenant(tenant text) RETURNS SETOF jsonb
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET IntervalStyle = 'iso_8601' SET enable_sort = off AS $$
#variable_conflict use_variable
DECLARE
    record jsonb := jsonb_build_object('kind', 'header', 'format', 1, 'tenant', tenant, 'exported_at', now());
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
        counts := counts || jsonb_build_object(kind, kind_count);
    END LOOP;

    RETURN NEXT jsonb_build_object('kind', 'trailer', 'counts', counts, 'checksum', checksum::text);
    PERFORM eventloom._audit_export(tenant, counts);
END
$$;
COMMENT ON FUNCTION eventloom.export_tenant IS
    'A tenant''s events, snapshots and checkpoints as of one moment, as records for import_tenant.';

-- A standby, or a read-only transaction, can export but not record it.
CREATE OR REPLACE FUNCTION eventloom._audit_export(tenant text, counts jsonb) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._audit('export_tenant', tenant, counts) WHERE NOT current_setting('transaction_read_only')::boolean
$$;
