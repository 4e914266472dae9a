-- Where tenants are, and how their databases are doing.

-- The options of a foreign server that say where it is. As for libpq, each may be a list.
CREATE OR REPLACE FUNCTION eventloom_router._endpoint(server text, OUT host text, OUT port text)
    LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(min(o.option_value) FILTER (WHERE o.option_name = 'host'),
                    min(o.option_value) FILTER (WHERE o.option_name = 'hostaddr')),
           min(o.option_value) FILTER (WHERE o.option_name = 'port')
    FROM pg_foreign_server s, pg_options_to_table(s.srvoptions) o WHERE s.srvname = server::name
$$;

CREATE OR REPLACE FUNCTION eventloom_router._location(tenant text) RETURNS TABLE (
    database text, server text, host text, port text, dbname text, pooler_host text, pooler_port text, moving boolean
)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    SELECT d.database COLLATE "default", d.server COLLATE "default", direct.host, direct.port, d.dbname, pooled.host, pooled.port,
           EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = p.tenant)
    FROM eventloom_router.placements p
    JOIN eventloom_router.databases d ON d.database = p.database
    JOIN eventloom_router.servers s ON s.server = d.server,
    eventloom_router._endpoint(s.server) direct, eventloom_router._endpoint(s.pooler) pooled
    WHERE p.tenant = tenant AND p.state = 'placed';
    IF NOT FOUND THEN
        PERFORM eventloom_router._refuse_unplaced(tenant, (SELECT p.state FROM eventloom_router.placements p WHERE p.tenant = tenant));
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.locate(tenant text) RETURNS TABLE (
    database text, server text, host text, port text, dbname text, pooler_host text, pooler_port text, moving boolean
)
    LANGUAGE c STABLE ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_locate';
COMMENT ON FUNCTION eventloom_router.locate IS 'The address of the database that holds a tenant, without credentials.';

-- For an exception handler. A timeout in another database is that database's failure; a cancel here must end the work.
CREATE OR REPLACE FUNCTION eventloom_router._is_own_cancel(error_code text, context text) RETURNS boolean
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT error_code = '57014' AND context NOT LIKE '%dblink connection%'
$$;

-- Runs a query of one value in a database, or if that is NULL in the server's own, and returns a failure instead of
-- raising it. The query waits a second for a lock, and runs no longer than the server's timeout.
CREATE OR REPLACE FUNCTION eventloom_router._try_query(
    server text, database text, query text, after text[] DEFAULT '{}', OUT answer text, OUT error_code text, OUT message text
)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    context text;
    detail text;
BEGIN
    IF database IS NULL THEN
        answer := (SELECT q FROM eventloom_router._query_server(server, query) q);
    ELSE
        answer := (SELECT q FROM eventloom_router.servers s, eventloom_router._query(database, query, after => ARRAY[
                       'SET LOCAL lock_timeout = 1000', format('SET LOCAL statement_timeout = %s', s.timeout_seconds * 1000)] || after) q
                   WHERE s.server = server);
    END IF;
EXCEPTION WHEN OTHERS OR query_canceled THEN
    GET STACKED DIAGNOSTICS context = PG_EXCEPTION_CONTEXT, detail = PG_EXCEPTION_DETAIL;
    IF eventloom_router._is_own_cancel(SQLSTATE, context) THEN
        RAISE;
    END IF;
    error_code := SQLSTATE;
    message := concat_ws(': ', SQLERRM, nullif(detail, ''));
END
$$;

-- Whether an error means that there was no connection, or that it broke.
CREATE OR REPLACE FUNCTION eventloom_router._is_unreachable(error_code text) RETURNS boolean
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(error_code ^@ '08' OR error_code ^@ '57P', false)
$$;

-- Asks each of the databases for one jsonb value. A server is asked first, and again after one of its databases
-- could not be reached, so a dead one costs one timeout however many databases it has.
CREATE OR REPLACE FUNCTION eventloom_router._survey(databases text[], query text, after text[] DEFAULT '{}')
    RETURNS TABLE (database text, reachable boolean, answer jsonb, error_code text, message text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    next record;
    answering text;
    dead text;
    reply record;
BEGIN
    FOR next IN SELECT d.server, d.database FROM eventloom_router.databases d WHERE d.database = ANY (databases) ORDER BY 1, 2 LOOP
        IF next.server IS DISTINCT FROM answering AND next.server IS DISTINCT FROM dead THEN
            SELECT * INTO reply FROM eventloom_router._try_query(next.server, NULL, 'SELECT true');
            dead := CASE WHEN reply.error_code IS NOT NULL THEN next.server END;
        END IF;
        IF next.server IS DISTINCT FROM dead THEN
            SELECT * INTO reply FROM eventloom_router._try_query(next.server, next.database, query, after);
        END IF;
        reachable := next.server IS DISTINCT FROM dead AND NOT eventloom_router._is_unreachable(reply.error_code);
        answering := CASE WHEN reachable THEN next.server END;
        database := next.database;
        answer := reply.answer::jsonb;
        error_code := reply.error_code;
        message := reply.message;
        RETURN NEXT;
    END LOOP;
END
$$;

-- It reads public views only, which 0.1.0 has too.
CREATE OR REPLACE FUNCTION eventloom_router._database_status() RETURNS TABLE (
    database text, server text, dedicated_to text, draining boolean, tenants bigint, missing_migrations text[],
    reachable boolean, version text, postgres_version text, lag bigint, max_lag bigint, paused_projections text[],
    paused_checkpoints bigint, move_wal_bytes bigint, error_code text, message text
)
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT d.database, d.server, d.dedicated_to, eventloom_router._is_draining(d.database),
           (SELECT count(*) FROM eventloom_router.placements p WHERE p.database = d.database),
           ARRAY(SELECT m.name FROM eventloom_router._missing_migrations(d.database) m ORDER BY m.position),
           s.reachable, a.version, a.postgres_version, a.projection_lag::bigint, a.projection_max_lag::bigint, a.paused,
           a.checkpoints_paused::bigint, CASE WHEN s.error_code IS NULL THEN coalesce(a.move_wal_bytes_held::bigint, 0) END,
           s.error_code, s.message
    FROM eventloom_router._survey(ARRAY(SELECT d.database FROM eventloom_router.databases d), $query$
             SELECT m.metrics || jsonb_build_object(
                 'version', (SELECT extversion FROM pg_extension WHERE extname = 'eventloom'),
                 'postgres_version', split_part(current_setting('server_version'), ' ', 1),
                 'paused', CASE WHEN m.metrics -> 'checkpoints_paused' = '0' THEN '{}' ELSE ARRAY(
                     SELECT DISTINCT name FROM eventloom.projection_status WHERE state = 'paused' ORDER BY 1) END)
             FROM (SELECT jsonb_object_agg(name, value) FROM eventloom.metrics) m (metrics)$query$) s
    JOIN eventloom_router.databases d USING (database)
    LEFT JOIN jsonb_to_record(s.answer) a (version text, postgres_version text, projection_lag numeric, projection_max_lag numeric,
                                           paused text[], checkpoints_paused numeric, move_wal_bytes_held numeric) ON true
    ORDER BY d.database
$$;

CREATE OR REPLACE VIEW eventloom_router.database_status WITH (security_invoker) AS
SELECT * FROM eventloom_router._database_status();
COMMENT ON VIEW eventloom_router.database_status IS 'Asks every database for its version, its lag and its paused projections.';

-- A step holds the lock on the tenant's placement, which leaves its transaction's id in the row's xmax.
-- A caller that only polls is not idle, so the source is also asked whether the replication gets anywhere.
CREATE OR REPLACE FUNCTION eventloom_router._move_status() RETURNS TABLE (
    tenant text, source text, target text, phase text, age interval, stalled boolean, wal_bytes bigint,
    error_code text, message text
)
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH judged AS MATERIALIZED (
        SELECT m.*, coalesce((m.progress ->> 'stepped_at')::timestamptz, m.started_at) < clock_timestamp() - interval '1 minute'
                    AND NOT EXISTS (SELECT FROM eventloom_router.placements p JOIN pg_locks l ON l.transactionid = p.xmax
                                    WHERE p.tenant = m.tenant AND l.granted) AS idle
        FROM eventloom_router.moves m)
    SELECT m.tenant, m.source, m.target, m.phase, statement_timestamp() - m.started_at,
           m.idle OR (m.phase IN ('copying', 'catching_up') AND (here ->> 'stalled')::boolean) IS TRUE,
           CASE WHEN s.error_code IS NULL THEN coalesce((here ->> 'wal_bytes')::bigint, 0) END, s.error_code, s.message
    FROM judged m
    -- A move that 0.1.0 began has no slots.
    LEFT JOIN eventloom_router._survey(ARRAY(SELECT j.source FROM judged j WHERE j.move_id IS NOT NULL),
        'SELECT jsonb_object_agg(m.move_id, to_jsonb(m)) FROM eventloom.move_status m WHERE m.move_id IS NOT NULL') s
        ON s.database = m.source AND m.move_id IS NOT NULL,
    jsonb_extract_path(s.answer, m.move_id::text) here
    ORDER BY m.tenant
$$;

CREATE OR REPLACE VIEW eventloom_router.move_status WITH (security_invoker) AS SELECT * FROM eventloom_router._move_status();
COMMENT ON VIEW eventloom_router.move_status IS 'The unfinished moves, whether they have stalled, and the WAL that their slots hold.';
