-- Registering servers, and the foreign servers through which routed calls reach their databases.

-- Routed calls reach a database through a cluster: a foreign server of its own, which is derived from the user's.
CREATE OR REPLACE FUNCTION eventloom_router._cluster(database text) RETURNS text
    LANGUAGE sql STABLE STRICT
    RETURN 'eventloom_' || left(encode(sha256(convert_to(database, 'UTF8')), 'hex'), 24);

CREATE OR REPLACE FUNCTION eventloom_router._define_cluster(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    cluster text := eventloom_router._cluster(database);
    target record;
BEGIN
    SELECT d.dbname, s.* INTO target
    FROM eventloom_router.databases d JOIN eventloom_router.servers s USING (server) WHERE d.database = _define_cluster.database;

    -- 0.1.0 made them with PL/Proxy's wrapper.
    IF NOT EXISTS (SELECT FROM pg_foreign_server s JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw
                   WHERE s.srvname = cluster AND w.fdwname = 'dblink_fdw') THEN
        EXECUTE format('DROP SERVER IF EXISTS %I CASCADE', cluster);
        EXECUTE format('CREATE SERVER %I FOREIGN DATA WRAPPER dblink_fdw OPTIONS (dbname '''')', cluster);
    END IF;
    EXECUTE format('ALTER SERVER %I OPTIONS (SET dbname %L)', cluster,
                   eventloom_router._address(coalesce(target.pooler, target.server), target.dbname, target.timeout_seconds));
    EXECUTE format('DROP USER MAPPING IF EXISTS FOR PUBLIC SERVER %I', cluster);
    PERFORM eventloom_router._service_role(target.server), eventloom_router._copy_mapping(target.server, cluster);
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._service_role(server text) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    role text := (SELECT c.value FROM eventloom_router._credentials(server, 'eventloom_service') c WHERE c.option = 'user');
BEGIN
    IF role IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('the user mapping for eventloom_service on server "%s" has no option "user"', server);
    END IF;
    RETURN role;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.add_server(
    server text, max_databases integer DEFAULT 20, connections_per_database integer DEFAULT 10,
    timeout interval DEFAULT '30 s', pooler text DEFAULT NULL
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(server, 'server', 63), eventloom._check_given(max_databases, 'max_databases'),
            eventloom._check_given(connections_per_database, 'connections_per_database'),
            eventloom._check_given(timeout, 'timeout');
    IF max_databases < 0 OR connections_per_database < 1 OR timeout NOT BETWEEN '1 s' AND '1 h' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'max_databases must be at least 0, connections_per_database at least 1, and timeout from 1 s to 1 h';
    ELSIF pooler IS NOT NULL AND NOT EXISTS (SELECT FROM pg_foreign_server s WHERE s.srvname::text = pooler) THEN
        RAISE undefined_object USING MESSAGE = format('argument "pooler" names no foreign server: "%s"', pooler);
    END IF;
    PERFORM eventloom_router._credentials(server, 'eventloom_admin'), eventloom_router._service_role(server);

    INSERT INTO eventloom_router.servers
    VALUES (server, pooler, max_databases, connections_per_database, ceil(extract(epoch FROM timeout)))
    ON CONFLICT ON CONSTRAINT servers_pkey DO UPDATE
    SET (pooler, max_databases, connections_per_database, timeout_seconds)
      = (excluded.pooler, excluded.max_databases, excluded.connections_per_database, excluded.timeout_seconds);
    PERFORM eventloom_router._define_cluster(d.database) FROM eventloom_router.databases d WHERE d.server = add_server.server;
    PERFORM eventloom_router._found_fleet();
    PERFORM eventloom.enable_multi_tenancy(), eventloom._audit('add_server', NULL, jsonb_build_object('server', server));
END
$$;
COMMENT ON FUNCTION eventloom_router.add_server IS
    'Lets a foreign server hold tenants, within a budget. Call it again after changing the server or its mappings.';

-- The lock makes those who spend the server's budget take turns.
CREATE OR REPLACE FUNCTION eventloom_router._lock_server(server text) RETURNS eventloom_router.servers
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    registered eventloom_router.servers;
BEGIN
    PERFORM eventloom._check_name(server, 'server', 63), eventloom._require_read_committed('the router''s administration');
    SELECT * INTO registered FROM eventloom_router.servers s WHERE s.server = _lock_server.server FOR UPDATE;
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('server "%s" is not known to the router', server),
            HINT = 'A superuser can call eventloom_router.add_server().';
    END IF;
    RETURN registered;
END
$$;
