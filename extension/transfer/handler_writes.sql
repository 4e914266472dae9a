-- Which tables a handler writes. Nothing declares them, so the handler is given events in trials that are rolled back.

CREATE OR REPLACE FUNCTION eventloom._run_handler(
    tenant text, name text, version integer, after bigint, up_to bigint, keep_appends boolean
) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_run_handler';

-- The application's tables that this transaction has locked for writing. A rolled-back trial leaves no lock.
CREATE OR REPLACE FUNCTION eventloom._written_tables() RETURNS regclass[]
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT DISTINCT coalesce(pg_partition_root(c.oid), c.oid::regclass)
                 FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
                 WHERE l.pid = pg_backend_pid() AND l.mode = 'RowExclusiveLock' AND c.relkind IN ('r', 'p', 'f')
                   AND c.relpersistence <> 't' AND c.relnamespace NOT IN ('eventloom'::regnamespace, 'pg_catalog'::regnamespace))
$$;

-- The session's count of changed rows, by table. Unlike a lock, it shows a second write, and one that failed.
CREATE OR REPLACE FUNCTION eventloom._write_counts() RETURNS jsonb
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(jsonb_object_agg(c.oid, n), '{}')
    FROM pg_class c, LATERAL (SELECT pg_stat_get_xact_tuples_inserted(c.oid) + pg_stat_get_xact_tuples_updated(c.oid)
                                     + pg_stat_get_xact_tuples_deleted(c.oid)) changed (n)
    WHERE c.relkind = 'r' AND c.relpersistence <> 't' AND n > 0
      AND c.relnamespace NOT IN ('eventloom'::regnamespace, 'pg_catalog'::regnamespace)
$$;

-- Gives a handler a stretch of the log, in batches that are each rolled back. It passes over up to 100 events that fail.
CREATE OR REPLACE FUNCTION eventloom._try_handler(
    tenant text, name text, version integer, after bigint, up_to bigint, OUT written regclass[], OUT failures integer
)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = on SET track_counts = on
    SET client_min_messages = error AS $$
DECLARE
    held regclass[] := eventloom._written_tables();
    counts jsonb := eventloom._write_counts();
    step integer := 1024;
BEGIN
    failures := 0;
    WHILE after < up_to AND failures < 100 LOOP
        BEGIN
            PERFORM eventloom._run_handler(tenant, name, version, after, least(after + step, up_to), false);
            written := ARRAY(SELECT unnest(written || eventloom._written_tables()) EXCEPT SELECT unnest(held));
            RAISE SQLSTATE 'P0U00';
        EXCEPTION WHEN SQLSTATE 'P0U00' THEN
            after := after + step;
            step := least(step * 2, 1024);
        WHEN transaction_rollback OR lock_not_available THEN
            RAISE;
        WHEN OTHERS THEN
            IF step = 1 THEN
                after := after + 1;
                failures := failures + 1;
            END IF;
            step := 1;
        END;
    END LOOP;
    written := written || ARRAY(SELECT coalesce(pg_partition_root(c.key::oid), c.key::oid::regclass)
                                FROM jsonb_each(eventloom._write_counts()) c WHERE c.value IS DISTINCT FROM counts -> c.key);
END
$$;

-- The tables that a handler writes for a stretch of an active tenant's log. Nothing is changed.
CREATE OR REPLACE FUNCTION eventloom._handler_writes(tenant text, name text, version integer, after bigint, up_to bigint)
    RETURNS regclass[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    written regclass[];
    failures integer;
BEGIN
    IF after >= up_to THEN
        RETURN '{}'::regclass[];
    END IF;
    SELECT * INTO written, failures FROM eventloom._try_handler(tenant, name, version, after, up_to);

    -- A handler may stop at the row that it made for the event the first time, before it reaches its other tables.
    IF failures > 0 THEN
        BEGIN
            PERFORM eventloom._clear_rows(tenant, t.relation) FROM eventloom._row_holders t WHERE t.relation = ANY (written);
            written := written || (eventloom._try_handler(tenant, name, version, after, up_to)).written;
            RAISE SQLSTATE 'P0U00';
        EXCEPTION WHEN SQLSTATE 'P0U00' THEN
            NULL;
        END;
    END IF;

    -- A partition may be protected by itself, and then stands for the table that the trial names.
    RETURN ARRAY(SELECT DISTINCT coalesce(h.relation, t) FROM unnest(written) t
                 LEFT JOIN eventloom._row_holders h ON pg_partition_root(h.relation) = t ORDER BY 1);
END
$$;

-- The projections with handlers, and how far each has come in a tenant's log.
CREATE OR REPLACE FUNCTION eventloom._handled(tenant text) RETURNS TABLE (name text, version integer, types text[], reached bigint)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT p.name, p.version, p.types,
           CASE p.mode WHEN 'inline' THEN eventloom._head(_handled.tenant) ELSE coalesce(c.tenant_offset, 0) END
    FROM eventloom.projections p
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (_handled.tenant, p.name, p.version)
    WHERE p.handler IS NOT NULL ORDER BY p.name, p.version
$$;
