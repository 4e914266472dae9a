-- Which databases on the servers belong to this router.
--
-- Each carries a mark: two settings of the database. They can be read for a whole server in one query, only a superuser
-- can set them, and CREATE DATABASE does not copy them. 0.1.0 made no marks, but it granted CONNECT to the service role.

CREATE TABLE eventloom_router.fleet (
    singleton      boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    id             uuid NOT NULL,
    predates_marks boolean NOT NULL,
    incarnation    text,
    reconciled_at  timestamptz
);
COMMENT ON TABLE eventloom_router.fleet IS 'The id with which this router marks its databases.';
COMMENT ON COLUMN eventloom_router.fleet.predates_marks IS 'Whether 0.1.0 may have made databases for it.';
COMMENT ON COLUMN eventloom_router.fleet.incarnation IS 'The copy of the routing database that is known to have missed nothing.';
SELECT pg_extension_config_dump('eventloom_router.fleet', '');

-- Changes with a restore, a recovery to a point in time and a promotion.
CREATE OR REPLACE FUNCTION eventloom_router._incarnation() RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws('/', eventloom._installation(), pg_relation_filenode('eventloom_router.fleet'),
                     left(pg_walfile_name(pg_current_wal_lsn()), 8))
$$;

-- The row is made at first use, because one made by the script would collide with a restore.
CREATE OR REPLACE FUNCTION eventloom_router._found_fleet() RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO eventloom_router.fleet (id, predates_marks, incarnation)
    SELECT gen_random_uuid(), old, CASE WHEN NOT old THEN eventloom_router._incarnation() END
    FROM (SELECT EXISTS (SELECT FROM eventloom_router.databases)) f (old)
    WHERE NOT EXISTS (SELECT FROM eventloom_router.fleet)
    ON CONFLICT DO NOTHING
$$;

-- Whether the router's records can stand in for a server that does not answer. An empty router may replace a lost one.
CREATE OR REPLACE FUNCTION eventloom_router._is_current() RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM eventloom_router.fleet f WHERE f.incarnation = eventloom_router._incarnation())
       AND EXISTS (SELECT FROM eventloom_router.databases)
$$;

-- The names are in hexadecimal, because databases of all encodings share the catalog of settings.
CREATE OR REPLACE FUNCTION eventloom_router._mark_database(server text, dbname text, database text, dedicated_to text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._found_fleet();
    SELECT eventloom_router._command_server(server, format('DO %L', format(
        'BEGIN ALTER DATABASE %1$I SET eventloom_router.fleet = %2$L; ALTER DATABASE %1$I SET eventloom_router.names = %3$L; END',
        dbname, f.id, encode(convert_to(jsonb_build_object(
            'router', current_database(), 'dbname', dbname, 'database', database, 'dedicated_to', dedicated_to)::text, 'UTF8'), 'hex'))))
    FROM eventloom_router.fleet f;
$$;

CREATE OR REPLACE FUNCTION eventloom_router._release_database(server text, dbname text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._command_server(server, format('ALTER DATABASE %I SET eventloom_router.fleet = ''none''', dbname))
$$;

-- A row for each database of a server, or one with the error. A database that was renamed has left its fleet.
CREATE OR REPLACE FUNCTION eventloom_router._read_marks(server text)
    RETURNS TABLE (instance text, dbname text, encoding text, fleet text, names jsonb, served boolean, error_code text, error text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT d.instance, d.dbname, d.encoding, CASE WHEN n.names ->> 'dbname' <> d.dbname THEN 'none' ELSE d.fleet END,
           n.names, d.served, NULL, NULL
    FROM eventloom_router._query_server(server, format($query$
        SELECT jsonb_build_object(
            'instance', (SELECT concat(system_identifier, '/', extract(epoch FROM pg_postmaster_start_time())) FROM pg_control_system()),
            'dbname', d.datname, 'encoding', pg_encoding_to_char(d.encoding), 'fleet', m.fleet, 'names', m.names,
            'served', EXISTS (SELECT FROM aclexplode(d.datacl) a JOIN pg_roles r ON r.oid = a.grantee
                              WHERE r.rolname = %L AND a.privilege_type = 'CONNECT'))
        FROM pg_database d
        LEFT JOIN (SELECT s.setdatabase, min(substring(c FROM '^eventloom_router\.fleet=(.*)')) AS fleet,
                          min(substring(c FROM '^eventloom_router\.names=(.*)')) AS names
                   FROM pg_db_role_setting s, unnest(s.setconfig) c WHERE s.setrole = 0 GROUP BY 1) m ON m.setdatabase = d.oid
        $query$, eventloom_router._service_role(server))) q,
        jsonb_to_record(q::jsonb) d (instance text, dbname text, encoding text, fleet text, names text, served boolean),
        LATERAL (SELECT convert_from(decode(d.names, 'hex'), 'UTF8')::jsonb) n (names);
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS error = PG_EXCEPTION_DETAIL;
    error := concat_ws(': ', SQLERRM, nullif(error, ''));
    error_code := SQLSTATE;
    RETURN NEXT;
END
$$;

-- The databases of these servers, or of all, beside the router's records. One query a server.
--
--   standing     recorded here  on the server
--   known        yes            with our mark, or none yet
--   missing      yes            absent
--   released     yes            marked as nobody's
--   taken        yes            marked by another router
--   found        no             with our mark
--   unclaimed    no             perhaps ours: made by 0.1.0, or marked by a routing database of our name
--   foreign      no             another router's, as far as we know
--   unreachable                 the row stands for its server
CREATE OR REPLACE FUNCTION eventloom_router._server_databases(servers text[] DEFAULT NULL)
    RETURNS SETOF eventloom_router._server_database
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH listed AS MATERIALIZED (
        SELECT s.server, m.* FROM (SELECT r.server FROM eventloom_router.servers r
                                   WHERE servers IS NULL OR r.server = ANY (servers) OFFSET 0) s,
                                  eventloom_router._read_marks(s.server) m
    ), ids AS (
        -- A dump from 0.1.0 has no id, and learns it from the databases that it knows.
        SELECT f.id::text FROM eventloom_router.fleet f
        UNION
        SELECT l.fleet FROM listed l JOIN eventloom_router.databases d USING (server, dbname)
        WHERE l.fleet <> 'none' AND NOT EXISTS (SELECT FROM eventloom_router.fleet f WHERE NOT f.predates_marks)
    ), once AS (
        -- Two foreign servers may lead to one server.
        SELECT DISTINCT ON (l.instance, l.dbname) l.*, d.database, d.dedicated_to
        FROM listed l LEFT JOIN eventloom_router.databases d USING (server, dbname)
        WHERE l.error IS NULL AND (d.database IS NOT NULL OR l.fleet <> 'none' OR l.fleet IS NULL AND l.served)
        ORDER BY l.instance, l.dbname, d.database, l.server
    )
    SELECT o.server, o.dbname, coalesce(o.database, o.names ->> 'database', o.dbname),
           CASE WHEN o.database IS NULL THEN o.names ->> 'dedicated_to' ELSE o.dedicated_to END,
           CASE WHEN o.database IS NOT NULL THEN
                    CASE WHEN o.fleet IS NULL OR o.fleet IN (TABLE ids) THEN 'known' WHEN o.fleet = 'none' THEN 'released' ELSE 'taken' END
                WHEN o.fleet IN (TABLE ids) THEN 'found'
                WHEN o.fleet IS NULL AND f.predates_marks IS NOT FALSE THEN 'unclaimed'
                WHEN o.names ->> 'router' = current_database() AND f.reconciled_at IS NULL THEN 'unclaimed'
                ELSE 'foreign' END,
           o.fleet, o.names ->> 'router', o.encoding, o.served, NULL, NULL
    FROM once o LEFT JOIN eventloom_router.fleet f ON true
    UNION ALL
    SELECT d.server, d.dbname, d.database, d.dedicated_to, 'missing', NULL, NULL, NULL, d.prepared, NULL, NULL
    FROM eventloom_router.databases d
    WHERE d.server IN (SELECT l.server FROM listed l WHERE l.error IS NULL)
      AND NOT EXISTS (SELECT FROM listed l WHERE (l.server, l.dbname) = (d.server, d.dbname))
    UNION ALL
    SELECT l.server, NULL, NULL, NULL, 'unreachable', NULL, NULL, NULL, NULL, l.error_code, l.error FROM listed l WHERE l.error IS NOT NULL
$$;
