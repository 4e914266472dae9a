-- Where the tenants are. This database holds no events: it has each tenant in eventloom.tenants
-- as "moved", so that grants, retention decisions and the audit work here as they do anywhere.

\echo Use "CREATE EXTENSION eventloom_router CASCADE" to load this file. \quit

SELECT eventloom._check_schema('eventloom_router'::pg_catalog.text);
COMMENT ON SCHEMA eventloom_router IS 'Routes eventloom''s calls to other databases. Names that start with "_" are internal.';

CREATE TABLE eventloom_router.servers (
    server                   text COLLATE "C" PRIMARY KEY,
    pooler                   text COLLATE "C",
    max_databases            integer NOT NULL,
    connections_per_database integer NOT NULL,
    timeout_seconds          integer NOT NULL
);
COMMENT ON TABLE eventloom_router.servers IS 'The foreign servers that may hold tenants, and their budgets.';
SELECT pg_extension_config_dump('eventloom_router.servers', '');

CREATE TABLE eventloom_router.databases (
    database     text COLLATE "C" PRIMARY KEY,
    server       text COLLATE "C" NOT NULL,
    dbname       text NOT NULL,
    dedicated_to text COLLATE "C",
    prepared     boolean NOT NULL DEFAULT false,
    UNIQUE (server, dbname)
);
COMMENT ON TABLE eventloom_router.databases IS 'The shards, and the databases that are dedicated to one tenant.';
SELECT pg_extension_config_dump('eventloom_router.databases', '');

CREATE TABLE eventloom_router.placements (
    tenant   text COLLATE "C" PRIMARY KEY,
    database text COLLATE "C" NOT NULL,
    state    text NOT NULL CHECK (state IN ('provisioning', 'placed', 'deleting'))
);
CREATE INDEX placements_database_idx ON eventloom_router.placements (database);
COMMENT ON TABLE eventloom_router.placements IS 'The database that each tenant''s calls go to.';
SELECT pg_extension_config_dump('eventloom_router.placements', '');

-- Sessions cache what these two tables say.
CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON eventloom_router.servers
    EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate AFTER UPDATE OR DELETE OR TRUNCATE ON eventloom_router.placements
    EXECUTE FUNCTION eventloom._invalidate();

CREATE TABLE eventloom_router.moves (
    tenant               text COLLATE "C" PRIMARY KEY,
    source               text COLLATE "C" NOT NULL,
    target               text COLLATE "C" NOT NULL,
    phase                text NOT NULL DEFAULT 'preparing' CHECK (phase IN (
                             'preparing', 'clearing', 'events', 'snapshots', 'catching_up', 'switching', 'activating')),
    copied               bigint NOT NULL DEFAULT 0,
    lag                  bigint,
    last_snapshot        text COLLATE "C" NOT NULL DEFAULT '',
    tenant_state         text,
    started_at           timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE eventloom_router.moves IS 'The moves that are under way or were interrupted.';
SELECT pg_extension_config_dump('eventloom_router.moves', '');

CREATE TABLE eventloom_router.old_copies (
    tenant   text COLLATE "C" NOT NULL,
    database text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, database)
);
COMMENT ON TABLE eventloom_router.old_copies IS 'The fenced copies that finished and aborted moves left behind.';
SELECT pg_extension_config_dump('eventloom_router.old_copies', '');

CREATE TABLE eventloom_router.migrations (
    name       text COLLATE "C" PRIMARY KEY,
    position   integer NOT NULL UNIQUE,
    statements text NOT NULL
);
COMMENT ON TABLE eventloom_router.migrations IS 'The migrations, in the order in which every database gets them.';
SELECT pg_extension_config_dump('eventloom_router.migrations', '');

CREATE TABLE eventloom_router.migration_results (
    migration   text COLLATE "C" NOT NULL,
    database    text COLLATE "C" NOT NULL,
    outcome     text NOT NULL CHECK (outcome IN ('applied', 'already applied', 'failed')),
    sqlstate    text,
    message     text,
    duration    interval NOT NULL,
    finished_at timestamptz NOT NULL,
    PRIMARY KEY (database, migration)
);
COMMENT ON TABLE eventloom_router.migration_results IS 'The last attempt at each migration in each database.';
SELECT pg_extension_config_dump('eventloom_router.migration_results', '');

-- Raises LM005 unless the tenant is placed. The lock keeps other administration of the tenant waiting.
CREATE FUNCTION eventloom_router._lock_placement(tenant text, states text[] DEFAULT '{placed}')
    RETURNS eventloom_router.placements
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._require_read_committed('the router''s administration');
    SELECT * INTO placement FROM eventloom_router.placements p WHERE p.tenant = _lock_placement.tenant FOR UPDATE;
    IF (placement.state = ANY (states)) IS NOT TRUE THEN
        PERFORM eventloom_router._refuse_unplaced(tenant, placement.state);
    END IF;
    RETURN placement;
END
$$;

CREATE FUNCTION eventloom_router._refuse_unplaced(tenant text, state text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE SQLSTATE 'LM005' USING
        MESSAGE = format('tenant "%s" is not active: it is %s', tenant, coalesce(state, 'not placed in any database')),
        HINT = CASE state WHEN 'deleting' THEN 'An administrator can finish that with eventloom_router.delete_tenant().'
                          ELSE 'An administrator can call eventloom_router.create_tenant() or provision_tenant().' END;
END
$$;
-- Administration of other databases, through dblink. Each call has a connection of its own, so
-- none with these rights stays open in a session. dblink takes no parameters: pass values with %L.

-- The mapping for a role, or else for PUBLIC.
CREATE FUNCTION eventloom_router._credentials(server text, role name) RETURNS TABLE (option text, value text)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    options text[];
BEGIN
    SELECT m.umoptions INTO options
    FROM pg_user_mapping m JOIN pg_foreign_server s ON s.oid = m.umserver
    WHERE s.srvname::text = server AND m.umuser IN (to_regrole(role), 0) ORDER BY m.umuser DESC LIMIT 1;
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('there is no server "%s" with a user mapping for %s', server, role),
            HINT = 'Use CREATE SERVER with dblink_fdw, then CREATE USER MAPPING for eventloom_admin and eventloom_service.';
    END IF;
    RETURN QUERY SELECT * FROM pg_options_to_table(options);
END
$$;

CREATE FUNCTION eventloom_router._connection_option(option text, value text) RETURNS text
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s=''%s''', option, regexp_replace(value, E'[\\\\'']', E'\\\\\\&', 'g'))
$$;

-- A connection string without credentials. Without a dbname it leads to the server's own.
CREATE FUNCTION eventloom_router._address(server text, dbname text, timeout_seconds integer) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    -- Of two values for one option, libpq takes the later.
    SELECT concat_ws(' ',
        format('fallback_application_name=eventloom_router connect_timeout=%1$s keepalives_idle=%1$s '
               'keepalives_interval=2 keepalives_count=3', timeout_seconds),
        (SELECT string_agg(eventloom_router._connection_option(o.option_name, o.option_value), ' ')
         FROM pg_foreign_server s, pg_options_to_table(s.srvoptions) o WHERE s.srvname::text = server),
        eventloom_router._connection_option('dbname', dbname))
$$;

CREATE FUNCTION eventloom_router._administrator(server text, dbname text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws(' ', eventloom_router._address(s.server, dbname, s.timeout_seconds),
                     (SELECT string_agg(eventloom_router._connection_option(c.option, c.value), ' ')
                      FROM eventloom_router._credentials(s.server, 'eventloom_admin') c))
    FROM eventloom_router.servers s WHERE s.server = _administrator.server
$$;

-- dblink's waiting calls cannot be cancelled before PostgreSQL 17, so this uses its asynchronous
-- ones. These functions are bound to dblink when they are created, whichever schema it is in.
CREATE FUNCTION eventloom_router._connect(connection text) RETURNS text
    LANGUAGE sql RETURN dblink_connect('eventloom_router', connection);

CREATE FUNCTION eventloom_router._send(statement text) RETURNS boolean
    LANGUAGE sql RETURN dblink_send_query('eventloom_router', statement) = 1;

CREATE FUNCTION eventloom_router._is_busy() RETURNS boolean
    LANGUAGE sql RETURN dblink_is_busy('eventloom_router') = 1;

CREATE FUNCTION eventloom_router._result() RETURNS SETOF text
    LANGUAGE sql
BEGIN ATOMIC
    SELECT value FROM dblink_get_result('eventloom_router') AS remote (value text);
END;

CREATE FUNCTION eventloom_router._hang_up() RETURNS text
    LANGUAGE sql
    RETURN CASE WHEN 'eventloom_router' = ANY (dblink_get_connections()) THEN dblink_disconnect('eventloom_router') END;

CREATE FUNCTION eventloom_router._exchange(statement text) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    polls integer := 0;
BEGIN
    IF NOT eventloom_router._send(statement) THEN
        RAISE connection_failure USING MESSAGE = 'the connection to the other database was lost';
    END IF;
    WHILE eventloom_router._is_busy() LOOP
        -- Each poll reads one buffer of the answer.
        polls := polls + 1;
        IF polls % 20 = 0 THEN
            PERFORM pg_sleep(least(polls / 1000000.0, 0.01));
        END IF;
    END LOOP;
    RETURN QUERY SELECT * FROM eventloom_router._result();
    PERFORM FROM eventloom_router._result();
END
$$;

-- Runs commands, then a query of one column, in one durable transaction. Without a query, there is no transaction.
CREATE FUNCTION eventloom_router._converse(connection text, commands text[], query text) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    command text;
    fetched bigint := 1000;
BEGIN
    PERFORM eventloom_router._connect(eventloom._check_name(connection, 'connection', 65536));
    -- The second setting makes the other side stop when this one hangs up.
    PERFORM eventloom_router._exchange(
        'SELECT pg_catalog.count(pg_catalog.set_config(name, value, false)) FROM (VALUES (''synchronous_commit'', ''on''), '
        '(''client_connection_check_interval'', ''500''), (''client_min_messages'', ''warning'')) s (name, value)');
    IF query IS NOT NULL THEN
        commands := ARRAY['BEGIN ISOLATION LEVEL READ COMMITTED'] || commands || ('DECLARE answer NO SCROLL CURSOR FOR ' || query);
    END IF;
    FOREACH command IN ARRAY commands LOOP
        PERFORM eventloom_router._exchange(command);
    END LOOP;
    IF query IS NOT NULL THEN
        WHILE fetched = 1000 LOOP
            RETURN QUERY SELECT * FROM eventloom_router._exchange('FETCH 1000 FROM answer');
            GET DIAGNOSTICS fetched = ROW_COUNT;
        END LOOP;
        PERFORM eventloom_router._exchange('COMMIT');
    END IF;
END
$$;

-- _converse, then _hang_up, whatever happens. A second cancel could break into a handler in PL/pgSQL.
CREATE FUNCTION eventloom_router._remote(connection text, commands text[], query text) RETURNS SETOF text
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_remote';

-- In the server's own database.
CREATE FUNCTION eventloom_router._command_server(server text, command text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM eventloom_router._remote(eventloom_router._administrator(server, NULL), ARRAY[command], NULL)
$$;

CREATE FUNCTION eventloom_router._query_server(server text, query text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM eventloom_router._remote(eventloom_router._administrator(server, NULL), '{}', query)
$$;

CREATE FUNCTION eventloom_router._query(database text, query text, after text[] DEFAULT '{}') RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM eventloom_router._remote(
        (SELECT eventloom_router._administrator(d.server, d.dbname)
         FROM eventloom_router.databases d WHERE d.database = _query.database), after, query)
$$;

-- Calls a function of eventloom's that returns one value. NULL arguments are passed as NULL.
CREATE FUNCTION eventloom_router._call(database text, function name, VARIADIC arguments text[]) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._query(database, format('SELECT eventloom.%I(%s)', function,
        (SELECT string_agg(quote_nullable(a), ', ' ORDER BY n) FROM unnest(arguments) WITH ORDINALITY list (a, n))))
$$;
-- Servers and their databases: registering, budgeting, preparing and dropping them.

-- PL/Proxy reaches a database through a foreign server of its own, which is derived from the user's.
CREATE FUNCTION eventloom_router._cluster(database text) RETURNS text
    LANGUAGE sql STABLE STRICT
    RETURN 'eventloom_' || left(encode(sha256(convert_to(database, 'UTF8')), 'hex'), 24);

CREATE FUNCTION eventloom_router._define_cluster(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    cluster text := eventloom_router._cluster(database);
    target record;
BEGIN
    SELECT d.dbname, s.* INTO target
    FROM eventloom_router.databases d JOIN eventloom_router.servers s USING (server) WHERE d.database = _define_cluster.database;

    -- Altered, not replaced: sessions keep what they know of it by name.
    EXECUTE format('CREATE SERVER IF NOT EXISTS %I FOREIGN DATA WRAPPER plproxy
                    OPTIONS (p0 '''', connection_lifetime ''600'')', cluster);
    EXECUTE format('ALTER SERVER %I OPTIONS (SET p0 %L)', cluster,
                   eventloom_router._address(coalesce(target.pooler, target.server), target.dbname, target.timeout_seconds));
    EXECUTE format('DROP USER MAPPING IF EXISTS FOR PUBLIC SERVER %I', cluster);
    PERFORM eventloom_router._copy_mapping(target.server, cluster);
END
$$;

-- Only a server's owner can see the options of its mapping for PUBLIC. An error would quote the statement.
CREATE FUNCTION eventloom_router._copy_mapping(server text, cluster text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    options text := (SELECT string_agg(format('%I %L', c.option, c.value), ', ')
                     FROM eventloom_router._credentials(server, 'eventloom_service') c
                     WHERE c.option IN ('user', 'password'));
BEGIN
    BEGIN
        EXECUTE format('CREATE USER MAPPING FOR PUBLIC SERVER %I OPTIONS (%s)', cluster, options);
    EXCEPTION WHEN OTHERS OR query_canceled THEN
        RAISE USING ERRCODE = SQLSTATE, MESSAGE = format('could not copy the user mapping of server "%s"', server);
    END;
END
$$;

CREATE FUNCTION eventloom_router._service_role(server text) RETURNS text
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

CREATE FUNCTION eventloom_router.add_server(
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
    PERFORM eventloom.enable_multi_tenancy(), eventloom._audit('add_server', NULL, jsonb_build_object('server', server));
END
$$;
COMMENT ON FUNCTION eventloom_router.add_server IS
    'Lets a foreign server hold tenants, within a budget. Call it again after changing the server or its mappings.';

-- The lock makes those who spend the server's budget take turns.
CREATE FUNCTION eventloom_router._lock_server(server text) RETURNS eventloom_router.servers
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

-- Registers a database for one tenant, if the budget allows it, and returns its name.
-- The random part keeps it apart from every other database, whatever the tenant is called.
CREATE FUNCTION eventloom_router._reserve_database(tenant text, server text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    budget eventloom_router.servers := eventloom_router._lock_server(server);
    name text := format('tenant_%s_%s', left(regexp_replace(lower(tenant COLLATE "C"), '[^a-z0-9]+', '_', 'g'), 30),
                        right(gen_random_uuid()::text, 12));
    dedicated bigint;
    needed bigint;
    available bigint;
BEGIN
    SELECT count(d.dedicated_to) + 1, (count(*) + 1) * budget.connections_per_database INTO dedicated, needed
    FROM eventloom_router.databases d WHERE d.server = server;
    SELECT q::bigint INTO available FROM eventloom_router._query_server(server, $query$
        SELECT sum(setting::int * CASE name WHEN 'max_connections' THEN 1 ELSE -1 END) FROM pg_catalog.pg_settings
        WHERE name IN ('max_connections', 'superuser_reserved_connections', 'reserved_connections')$query$) q;
    IF dedicated > budget.max_databases OR needed > available THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('server "%s" has no budget for another dedicated database', server),
            DETAIL = CASE WHEN dedicated > budget.max_databases THEN format('It may have %s.', budget.max_databases)
                          ELSE format('Its databases would need %s connections, and it allows %s.', needed, available) END,
            HINT = 'Put the tenant in shared tables with eventloom_router.create_tenant(), or use another server.';
    END IF;
    INSERT INTO eventloom_router.databases VALUES (name, server, name, tenant);
    RETURN name;
END
$$;

-- Brings a database to where it can take tenants. Every step can be repeated.
CREATE FUNCTION eventloom_router._prepare_database(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target record;
    migration eventloom_router.migrations;
    result eventloom_router.migration_results;
BEGIN
    -- A migration that comes meanwhile must not pass this database by.
    LOCK eventloom_router.migrations IN SHARE MODE;
    SELECT d.*, s.connections_per_database, eventloom_router._service_role(s.server) AS role INTO target
    FROM eventloom_router.databases d JOIN eventloom_router.servers s USING (server) WHERE d.database = database;

    IF NOT EXISTS (SELECT FROM eventloom_router._query_server(target.server,
                       format('SELECT 1 FROM pg_catalog.pg_database WHERE datname = %L', target.dbname))) THEN
        -- With a limit of 0, only superusers can connect until the rights are in place.
        PERFORM eventloom_router._command_server(target.server,
            format('CREATE DATABASE %I CONNECTION LIMIT %s', target.dbname, CASE WHEN target.dedicated_to IS NULL THEN -1 ELSE 0 END));
    END IF;
    IF (SELECT q FROM eventloom_router._query(database, 'SELECT eventloom._installation()',
            after => '{CREATE EXTENSION IF NOT EXISTS eventloom, SELECT eventloom.enable_multi_tenancy()}') q) = eventloom._installation() THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the routing database cannot hold tenants itself';
    END IF;

    FOR migration IN SELECT * FROM eventloom_router.migrations m ORDER BY m.position LOOP
        result := eventloom_router._migrate_database(migration, database);
        IF result.outcome = 'failed' THEN
            RAISE USING ERRCODE = result.sqlstate,
                MESSAGE = format('migration "%s" failed in database "%s": %s', migration.name, database, result.message);
        END IF;
    END LOOP;

    PERFORM eventloom_router._query(database, format('SELECT eventloom._enrol_router(%L)', target.role), after => ARRAY[
        format('SELECT eventloom._require_valid(%L)', format('database "%s" cannot take tenants', database)),
        format('GRANT CONNECT ON DATABASE %I TO %I', target.dbname, target.role)]
        || CASE WHEN target.dedicated_to IS NOT NULL THEN ARRAY[
            format('REVOKE ALL ON DATABASE %I FROM PUBLIC', target.dbname),
            format('ALTER DATABASE %I CONNECTION LIMIT %s', target.dbname, target.connections_per_database)] END);
    PERFORM eventloom_router._define_cluster(database);
    UPDATE eventloom_router.databases d SET prepared = true WHERE d.database = database;
END
$$;

CREATE FUNCTION eventloom_router._drop_database(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom_router._command_server(d.server, format('DROP DATABASE IF EXISTS %I WITH (FORCE)', d.dbname))
    FROM eventloom_router.databases d WHERE d.database = database AND d.dedicated_to IS NOT NULL;
    EXECUTE format('DROP SERVER IF EXISTS %I CASCADE', eventloom_router._cluster(database));
    DELETE FROM eventloom_router.migration_results r WHERE r.database = database;
    DELETE FROM eventloom_router.databases d WHERE d.database = database;
END
$$;
-- The data functions. Each is eventloom's own signature on a C function (api/route.c) that checks
-- role and scope, and passes the call to the PL/Proxy function of the same name with "_" in front.

CREATE FUNCTION eventloom_router._route(tenant text, OUT cluster text, OUT timeout_seconds integer, OUT switching boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    state text;
BEGIN
    SELECT p.state, eventloom_router._cluster(p.database), s.timeout_seconds,
           EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant AND m.phase IN ('switching', 'activating'))
    INTO state, cluster, timeout_seconds, switching
    FROM eventloom_router.placements p
    JOIN eventloom_router.databases d USING (database)
    JOIN eventloom_router.servers s USING (server)
    WHERE p.tenant = tenant;
    IF state IS DISTINCT FROM 'placed' THEN
        PERFORM eventloom_router._refuse_unplaced(tenant, state);
    END IF;
END
$$;

DO $$
DECLARE
    routed record;
BEGIN
    FOR routed IN
        SELECT p.oid, p.proname, p.proretset, p.prorows, r.entry, obj_description(p.oid, 'pg_proc') AS description,
               pg_get_function_arguments(p.oid) AS arguments, pg_get_function_identity_arguments(p.oid) AS identity,
               pg_get_function_result(p.oid) AS result, a.types, a.passed
        FROM (VALUES
            ('eventloom_route_append', '{append}'::name[]),
            ('eventloom_route_write', '{append_many, append_if, close_stream, save_snapshot}'),
            ('eventloom_route_checkpoint', '{save_checkpoint}'),
            ('eventloom_route_read',
             '{read_stream, read_log, read_query, stream_version, head_offset, list_streams, load_stream,
               imported_offset, checkpoint, wait_for_events, wait_for_projection}')) r (entry, names)
        JOIN pg_proc p ON p.proname = ANY (r.names) AND p.pronamespace = 'eventloom'::regnamespace,
        -- The proxy's arguments are the cluster, the tenant, then the others.
        LATERAL (SELECT string_agg(', ' || replace(format_type(type, NULL), 'anycompatible', 'text'), '' ORDER BY n) AS types,
                        string_agg(format('$%s, ', n + 2), '' ORDER BY n) AS passed
                 FROM (SELECT type, row_number() OVER (ORDER BY place) AS n
                       FROM unnest(p.proargtypes::oid[]) WITH ORDINALITY each_argument (type, place)
                       WHERE p.proargnames[place] <> 'tenant') others) a
    LOOP
        EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(text, text%s) RETURNS %s LANGUAGE plproxy AS %L',
            '_' || routed.proname, routed.types, routed.result,
            format('CLUSTER pg_catalog.text($1); RUN ON 0; SELECT * FROM eventloom.%I(%s);', routed.proname,
                   CASE WHEN routed.proname = 'append' THEN 'eventloom.set_tenant($2), ' || rtrim(routed.passed, ', ')
                        ELSE concat(routed.passed, 'eventloom.set_tenant($2)') END));
        EXECUTE format('CREATE FUNCTION eventloom_router.%I(%s) RETURNS %s LANGUAGE c %s AS %L, %L',
            routed.proname, routed.arguments, routed.result, CASE WHEN routed.proretset THEN 'ROWS ' || routed.prorows END,
            'MODULE_PATHNAME', routed.entry);
        EXECUTE format('COMMENT ON FUNCTION eventloom_router.%I(%s) IS %L',
            routed.proname, routed.identity, 'In the tenant''s database: ' || routed.description);
    END LOOP;
END
$$;
-- The migration coordinator. Each database records a migration in the transaction that applies
-- it, so whatever happens to the router, none is applied twice.

CREATE FUNCTION eventloom_router._migrate_database(migration eventloom_router.migrations, database text)
    RETURNS eventloom_router.migration_results
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    started timestamptz := clock_timestamp();
    result eventloom_router.migration_results;
    missing text := (SELECT m.name FROM eventloom_router.migrations m
                     WHERE m.position < migration.position
                       AND NOT EXISTS (SELECT FROM eventloom_router.migration_results r
                                       WHERE (r.database, r.migration) = (database, m.name) AND r.outcome <> 'failed')
                     ORDER BY m.position LIMIT 1);
BEGIN
    result.migration := migration.name;
    result.database := database;
    BEGIN
        IF missing IS NOT NULL THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('the earlier migration "%s" has not been applied', missing);
        END IF;
        result.outcome := CASE WHEN eventloom_router._call(database, '_apply_migration', migration.name, migration.statements)::boolean
                               THEN 'applied' ELSE 'already applied' END;
    EXCEPTION WHEN OTHERS OR query_canceled OR assert_failure THEN
        GET STACKED DIAGNOSTICS result.message = PG_EXCEPTION_CONTEXT;
        -- A timeout in the database is its failure; a cancel here ends the run.
        IF SQLSTATE = '57014' AND result.message NOT LIKE '%dblink connection%' THEN
            RAISE;
        END IF;
        GET STACKED DIAGNOSTICS result.message = PG_EXCEPTION_DETAIL;
        result.message := concat_ws(': ', SQLERRM, nullif(result.message, ''));
        result.outcome := 'failed';
        result.sqlstate := SQLSTATE;
    END;
    result.finished_at := clock_timestamp();
    result.duration := result.finished_at - started;

    DELETE FROM eventloom_router.migration_results r WHERE (r.database, r.migration) = (database, migration.name);
    INSERT INTO eventloom_router.migration_results SELECT result.*;
    RETURN result;
END
$$;

-- A migration's text may be corrected until some database has taken it.
CREATE FUNCTION eventloom_router._register_migration(name text, statements text) RETURNS eventloom_router.migrations
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    migration eventloom_router.migrations;
BEGIN
    SELECT * INTO migration FROM eventloom_router.migrations m WHERE m.name = name;
    IF FOUND AND (statements IS NULL OR eventloom._migration_digest(statements) = eventloom._migration_digest(migration.statements)) THEN
        RETURN migration;
    END IF;
    PERFORM eventloom._check_name(statements, 'statements', 16777216);
    IF EXISTS (SELECT FROM eventloom_router.migration_results r WHERE r.migration = name AND r.outcome <> 'failed') THEN
        RAISE duplicate_object USING
            MESSAGE = format('migration "%s" has been applied with other statements', name),
            HINT = 'Make the change a new migration. To retry this one, leave the statements out.';
    END IF;

    INSERT INTO eventloom_router.migrations AS m
    VALUES (name, (SELECT coalesce(max(position), 0) + 1 FROM eventloom_router.migrations), statements)
    ON CONFLICT ON CONSTRAINT migrations_pkey DO UPDATE SET statements = excluded.statements
    RETURNING * INTO migration;
    RETURN migration;
END
$$;

CREATE FUNCTION eventloom_router.migrate(name text, statements text DEFAULT NULL)
    RETURNS TABLE (tenant text, database text, outcome text, error_code text, message text, duration interval)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
DECLARE
    wanted eventloom_router.migrations;
    result eventloom_router.migration_results;
    pending text[];
BEGIN
    PERFORM eventloom._check_name(name, 'name', 256), eventloom._require_read_committed('migrate');
    LOCK eventloom_router.migrations IN SHARE ROW EXCLUSIVE MODE;
    wanted := eventloom_router._register_migration(name, statements);

    pending := ARRAY(SELECT d.database FROM eventloom_router.databases d
                     WHERE d.prepared
                       AND NOT EXISTS (SELECT FROM eventloom_router.migration_results r
                                       WHERE (r.database, r.migration) = (d.database, wanted.name) AND r.outcome <> 'failed')
                     ORDER BY 1);
    FOR done IN 1 .. cardinality(pending) LOOP
        result := eventloom_router._migrate_database(wanted, pending[done]);
        RAISE NOTICE '% of %, database "%": %', done, cardinality(pending), result.database,
            concat_ws(', ', result.outcome, result.sqlstate);
    END LOOP;
    PERFORM eventloom._audit('migrate', NULL, jsonb_build_object('name', name, 'databases', cardinality(pending)));

    RETURN QUERY
    SELECT p.tenant, r.database, CASE WHEN tried.database IS NULL THEN 'already applied' ELSE r.outcome END,
           r.sqlstate, r.message, CASE WHEN tried.database IS NULL THEN interval '0' ELSE r.duration END
    FROM eventloom_router.migration_results r
    LEFT JOIN unnest(pending) tried (database) USING (database)
    LEFT JOIN eventloom_router.placements p USING (database)
    WHERE r.migration = wanted.name
    ORDER BY 1, 2;
END
$$;
COMMENT ON FUNCTION eventloom_router.migrate IS
    'Applies a named migration to every database that lacks it, and to future ones. Returns a row for each tenant.';
-- New shards and tenants. A placement is committed before anything is made for it, so that a
-- rerun finds it. Procedures that commit can be neither SECURITY DEFINER nor pin search_path.

CREATE FUNCTION eventloom_router._place(tenant text, database text, state text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.tenants VALUES (tenant, 'moved') ON CONFLICT DO NOTHING;
    PERFORM eventloom._require_state(tenant, '{provisioning, active, suspended, moved}');
    INSERT INTO eventloom_router.placements SELECT tenant, database, state
    WHERE EXISTS (SELECT FROM eventloom.tenants t WHERE t.tenant = tenant AND t.state = 'moved')
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RAISE unique_violation USING MESSAGE = format('tenant "%s" exists already in another database', tenant);
    END IF;
    PERFORM eventloom._audit('place_tenant', tenant, jsonb_build_object('database', database));
END
$$;

CREATE FUNCTION eventloom_router.add_shard(shard text, server text, dbname text DEFAULT NULL) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    dbname := eventloom._check_name(coalesce(dbname, eventloom._check_name(shard, 'shard', 63)), 'dbname', 63);
    PERFORM eventloom._check_name(shard, 'shard', 63), eventloom_router._lock_server(server);
    INSERT INTO eventloom_router.databases VALUES (shard, server, dbname) ON CONFLICT DO NOTHING;
    IF NOT EXISTS (SELECT FROM eventloom_router.databases d
                   WHERE (d.database, d.server, d.dbname) = (shard, server, dbname) AND d.dedicated_to IS NULL) THEN
        RAISE unique_violation USING MESSAGE = format('the name "%s", or that database, is in use already', shard);
    END IF;
    PERFORM eventloom_router._prepare_database(shard);
    PERFORM eventloom._audit('add_shard', NULL, jsonb_build_object('shard', shard, 'server', server, 'dbname', dbname));

    RETURN (SELECT count(eventloom_router._place(t.name, shard, 'placed'))
            FROM eventloom_router._query(shard,
                'SELECT tenant FROM eventloom.tenants WHERE state IN (''provisioning'', ''active'', ''suspended'')') t (name)
            WHERE NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE (p.tenant, p.database) = (t.name, shard)));
END
$$;
COMMENT ON FUNCTION eventloom_router.add_shard IS
    'Creates or adopts a database with shared tables. Returns how many tenants it found there and placed.';

CREATE VIEW eventloom_router.shards WITH (security_invoker) AS
SELECT d.database AS shard, d.server, d.dbname,
       (SELECT count(*) FROM eventloom_router.placements p WHERE p.database = d.database) AS tenants
FROM eventloom_router.databases d WHERE d.dedicated_to IS NULL;
COMMENT ON VIEW eventloom_router.shards IS 'The databases with shared tables, and how many tenants each has.';

CREATE FUNCTION eventloom_router._require_shard(shard text) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(shard, 'shard', 63);
    IF NOT EXISTS (SELECT FROM eventloom_router.shards s WHERE s.shard = _require_shard.shard) THEN
        RAISE undefined_object USING
            MESSAGE = format('there is no shard "%s"', shard), HINT = 'Call eventloom_router.add_shard().';
    END IF;
    RETURN shard;
END
$$;

CREATE FUNCTION eventloom_router.shard_readiness(shard text, shards integer) RETURNS eventloom.shard_report
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_populate_record(NULL::eventloom.shard_report, report::jsonb)
    FROM eventloom_router._query(eventloom_router._require_shard(shard),
                                 format('SELECT pg_catalog.to_jsonb(eventloom.shard_readiness(%L))', shards)) report
$$;
COMMENT ON FUNCTION eventloom_router.shard_readiness IS 'Runs eventloom.shard_readiness on a shard.';

-- Returns the verdict of a report on the shard that is from the last 24 hours and for enough shards.
CREATE FUNCTION eventloom_router._require_report(shard text, shards bigint) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report jsonb := (SELECT q::jsonb FROM eventloom_router._query(shard, format(
        'SELECT pg_catalog.to_jsonb(r) FROM eventloom.shard_report r
         WHERE shards >= %L AND reported_at > pg_catalog.now() - interval ''24 hours''', shards)) q);
BEGIN
    IF report IS NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('spreading tenants over %s shards needs a current readiness report on shard "%s"', shards, shard),
            HINT = format('Run and read eventloom_router.shard_readiness(%L, %s). It is good for 24 hours.', shard, shards);
    END IF;
    RETURN report;
END
$$;

-- The gate for a tenant that goes to a shard, perhaps from another: it applies if that puts one more in use.
CREATE FUNCTION eventloom_router._check_spread(tenant text, shard text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    source text := (SELECT p.database FROM eventloom_router.placements p WHERE p.tenant = tenant);
    in_use text[];
BEGIN
    IF NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE p.database = shard) THEN
        in_use := ARRAY(SELECT s.shard FROM eventloom_router.shards s
                        WHERE s.tenants > (s.shard IS NOT DISTINCT FROM source)::int
                        ORDER BY s.shard IS DISTINCT FROM source, s.tenants DESC, s.shard);
        IF in_use <> '{}' THEN
            PERFORM eventloom_router._require_report(in_use[1], cardinality(in_use) + 1);
        END IF;
    END IF;
END
$$;

-- On a shard, which is chosen if NULL; or, given a server, in a database of its own.
CREATE FUNCTION eventloom_router._reserve_tenant(tenant text, dedicated boolean, place text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placed eventloom_router.databases;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    SELECT d.* INTO placed FROM eventloom_router.placements p JOIN eventloom_router.databases d USING (database)
    WHERE p.tenant = tenant;
    IF FOUND THEN
        IF (placed.dedicated_to IS NOT NULL) <> dedicated
           OR place <> (CASE WHEN dedicated THEN placed.server ELSE placed.database END) THEN
            RAISE unique_violation USING
                MESSAGE = format('tenant "%s" exists already, in database "%s"', tenant, placed.database),
                HINT = 'eventloom_router.move_tenant() changes its place.';
        END IF;
    ELSIF dedicated THEN
        PERFORM eventloom_router._place(tenant, eventloom_router._reserve_database(tenant, place), 'provisioning');
    ELSE
        place := eventloom_router._require_shard(coalesce(place,
            (SELECT s.shard FROM eventloom_router.shards s ORDER BY s.tenants = 0, s.tenants, s.shard LIMIT 1), '?'));
        PERFORM eventloom_router._check_spread(tenant, place), eventloom_router._place(tenant, place, 'provisioning');
    END IF;
END
$$;

CREATE FUNCTION eventloom_router._finish_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant, '{provisioning, placed}');
BEGIN
    IF placement.state = 'provisioning' THEN
        PERFORM eventloom_router._prepare_database(d.database)
        FROM eventloom_router.databases d WHERE d.database = placement.database AND NOT d.prepared;
        PERFORM eventloom_router._query(placement.database, format('SELECT eventloom.activate_tenant(%L)', tenant), after => ARRAY[
            format('SELECT eventloom.create_tenant(%1$L) WHERE NOT EXISTS (SELECT FROM eventloom.tenants WHERE tenant = %1$L)', tenant)]);
        UPDATE eventloom_router.placements p SET state = 'placed' WHERE p.tenant = tenant;
    END IF;
END
$$;

CREATE PROCEDURE eventloom_router.create_tenant(tenant text, shard text DEFAULT NULL)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom_router._reserve_tenant(tenant, false, shard);
    COMMIT;
    PERFORM eventloom_router._finish_tenant(tenant);
END
$$;
COMMENT ON PROCEDURE eventloom_router.create_tenant IS
    'Adds a tenant in shared tables, by default on the least filled of the shards in use. It can be run again.';

CREATE PROCEDURE eventloom_router.provision_tenant(tenant text, server text)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom_router._reserve_tenant(tenant, true, server);
    COMMIT;
    PERFORM eventloom_router._finish_tenant(tenant);
END
$$;
COMMENT ON PROCEDURE eventloom_router.provision_tenant IS
    'Adds a tenant in a new database of its own: creates, migrates, validates, activates. It can be run again.';
-- Moving a tenant: a state machine with one committed step at a time, each of which can be repeated.
--
-- The target stays fenced until the step after the placement has been switched and committed.
-- The source is fenced before that, and unfenced only while the placement still names it.
-- So two copies are never writable, wherever this is interrupted.

CREATE FUNCTION eventloom_router._check_protected_rows(tenant text, source text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables text;
BEGIN
    SELECT string_agg(t, ', ') INTO tables
    FROM eventloom_router._query(source, format('SELECT eventloom._has_protected_rows(%L)', tenant)) t;
    IF tables IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" has rows in protected tables, which a move does not copy', tenant),
            DETAIL = format('They are in %s.', tables),
            HINT = 'Pass leave_protected_rows => true. Afterwards replay the projections, and copy any other rows.';
    END IF;
END
$$;

CREATE FUNCTION eventloom_router._begin_move(tenant text, shard text, server text, leave_protected_rows boolean)
    RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    source text := (eventloom_router._lock_placement(tenant)).database;
    move eventloom_router.moves;
    heading_for text;
BEGIN
    PERFORM eventloom._check_given(leave_protected_rows, 'leave_protected_rows');
    SELECT * INTO move FROM eventloom_router.moves m WHERE m.tenant = tenant;
    IF num_nonnulls(shard, server) = 2 OR num_nonnulls(shard, server, move.tenant) = 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'give either a shard, or a server for a dedicated database';
    END IF;

    -- Where it is going, or is already.
    SELECT d.database INTO heading_for FROM eventloom_router.databases d
    WHERE d.database = coalesce(move.target, source)
      AND (num_nonnulls(shard, server) = 0 OR CASE WHEN d.dedicated_to IS NULL THEN d.database = shard ELSE d.server = server END);
    IF move.tenant IS NOT NULL AND heading_for IS NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is being moved to "%s"', tenant, move.target),
            HINT = 'Finish that move, or call eventloom_router.abort_move().';
    ELSIF move.phase = 'switching' THEN
        -- The source may have been taking writes again for a long time.
        PERFORM eventloom_router._call(source, '_unfence', tenant, move.tenant_state);
        UPDATE eventloom_router.moves m SET phase = 'catching_up', lag = NULL WHERE m.tenant = tenant;
    END IF;
    IF heading_for IS NOT NULL THEN
        RETURN;
    END IF;

    PERFORM eventloom_router._call(source, '_require_state', tenant, '{active, suspended}');
    IF NOT leave_protected_rows THEN
        PERFORM eventloom_router._check_protected_rows(tenant, source);
    END IF;
    IF shard IS NOT NULL THEN
        PERFORM eventloom_router._check_spread(tenant, eventloom_router._require_shard(shard));
    END IF;
    PERFORM eventloom_router._pull_decision(tenant, source);
    INSERT INTO eventloom_router.moves (tenant, source, target)
    VALUES (tenant, source, coalesce(shard, eventloom_router._reserve_database(tenant, server)));
END
$$;

-- Copies one chunk of the log. The target's answer corrects `copied` after an interruption.
CREATE FUNCTION eventloom_router._copy_chunk(INOUT move eventloom_router.moves, final boolean)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    chunk text := eventloom_router._call(move.source, '_log_chunk', move.tenant, move.copied::text, final::text);
    bounds jsonb := chunk::jsonb - 'records';
BEGIN
    move.copied := eventloom_router._call(move.target, '_store_chunk', move.tenant, chunk)::bigint;
    IF move.copied > (bounds ->> 'head')::bigint THEN
        RAISE data_corrupted USING
            MESSAGE = format('the copy of tenant "%s" has events that its source lacks', move.tenant),
            HINT = 'Was the source restored? Call eventloom_router.abort_move() and start again.';
    END IF;
    -- NULL if the chunk did not fit, and so was not stored.
    move.lag := CASE WHEN move.copied = (bounds ->> 'last')::bigint THEN (bounds ->> 'head')::bigint - move.copied END;
END
$$;

-- Stops the source's writes, copies the rest and switches the placement. A failure lets them go on.
CREATE FUNCTION eventloom_router._switch(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    BEGIN
        move.tenant_state := coalesce(nullif(eventloom_router._call(move.source, '_fence', move.tenant), 'moved'),
                                      move.tenant_state);
        LOOP
            move := eventloom_router._copy_chunk(move, true);
            EXIT WHEN move.lag = 0;
        END LOOP;
    EXCEPTION WHEN OTHERS OR query_canceled THEN
        PERFORM eventloom_router._call(move.source, '_unfence', move.tenant, move.tenant_state);
        RAISE;
    END;
    UPDATE eventloom_router.placements p SET database = move.target WHERE p.tenant = move.tenant;
    move.phase := 'activating';
END
$$;

-- Returns false when the move is over.
CREATE FUNCTION eventloom_router._move_step(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom_router.moves;
    before eventloom_router.moves;
    chunk jsonb;
BEGIN
    PERFORM eventloom_router._lock_placement(tenant), set_config('synchronous_commit', 'on', true);
    SELECT * INTO move FROM eventloom_router.moves m WHERE m.tenant = tenant;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    before := move;

    CASE move.phase
    WHEN 'preparing' THEN
        PERFORM eventloom_router._prepare_database(move.target)
        FROM eventloom_router.databases d WHERE d.database = move.target AND NOT d.prepared;
        PERFORM eventloom_router._call(move.target, '_require_valid', format('tenant "%s" cannot move there', tenant));
        PERFORM eventloom_router._call(move.target, '_receive_tenant', tenant, 'moved', 'move_tenant');
        DELETE FROM eventloom_router.old_copies c WHERE (c.tenant, c.database) = (tenant, move.target);
        move.phase := 'clearing';
    WHEN 'clearing' THEN
        IF NOT eventloom_router._call(move.target, '_discard_batch', tenant, 'false')::boolean THEN
            move.phase := 'events';
        END IF;
    WHEN 'events', 'catching_up' THEN
        move := eventloom_router._copy_chunk(move, false);
        IF move.copied / 100000 > before.copied / 100000 THEN
            RAISE NOTICE 'copied % events', move.copied;
        END IF;
        -- Up to date, or no longer gaining on the writers.
        IF move.lag = 0 OR move.lag >= before.lag THEN
            move.phase := CASE move.phase WHEN 'events' THEN 'snapshots' ELSE 'switching' END;
            move.tenant_state := eventloom_router._call(move.source, '_require_state', tenant, '{active, suspended, moved}');
            move.tenant_state := coalesce(nullif(move.tenant_state, 'moved'), before.tenant_state);
        END IF;
    WHEN 'snapshots' THEN
        chunk := eventloom_router._call(move.source, '_snapshot_chunk', tenant, move.last_snapshot)::jsonb;
        IF chunk ->> 'last' IS NULL THEN
            move.phase := 'catching_up';
            move.lag := NULL;
        ELSE
            PERFORM eventloom_router._call(move.target, '_store_records', tenant,
                                           ARRAY(SELECT jsonb_array_elements(chunk -> 'records'))::text);
            move.last_snapshot := chunk ->> 'last';
        END IF;
    WHEN 'switching' THEN
        move := eventloom_router._switch(move);
    WHEN 'activating' THEN
        PERFORM eventloom_router._call(move.target, '_unfence', tenant, move.tenant_state);
        INSERT INTO eventloom_router.old_copies VALUES (tenant, move.source) ON CONFLICT DO NOTHING;
        DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
        PERFORM eventloom._audit('move_tenant', tenant,
            jsonb_build_object('source', move.source, 'target', move.target, 'events', move.copied));
        RAISE NOTICE 'tenant "%" is now in "%", at offset %', tenant, move.target, move.copied;
        RETURN false;
    END CASE;

    UPDATE eventloom_router.moves m
    SET (phase, copied, lag, last_snapshot, tenant_state) = (move.phase, move.copied, move.lag, move.last_snapshot, move.tenant_state)
    WHERE m.tenant = tenant;
    RETURN true;
END
$$;

CREATE PROCEDURE eventloom_router.move_tenant(
    tenant text, shard text DEFAULT NULL, server text DEFAULT NULL, leave_protected_rows boolean DEFAULT false
)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom_router._begin_move(tenant, shard, server, leave_protected_rows);
    COMMIT;
    WHILE eventloom_router._move_step(tenant) LOOP
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.move_tenant IS
    'Moves a tenant to a shard, or to a new dedicated database on a server, while it keeps writing. Run it again to resume.';

-- It needs only the source, so it works while the target is down.
CREATE FUNCTION eventloom_router.abort_move(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom_router.moves;
BEGIN
    PERFORM eventloom_router._lock_placement(tenant);
    DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant RETURNING * INTO move;
    IF NOT FOUND THEN
        RETURN;
    ELSIF move.phase = 'activating' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the move of tenant "%s" has switched to its target, and cannot be aborted', tenant),
            HINT = 'Finish it with eventloom_router.move_tenant(), then move the tenant back.';
    ELSIF move.phase = 'switching' THEN
        PERFORM eventloom_router._call(move.source, '_unfence', tenant, move.tenant_state);
    END IF;
    INSERT INTO eventloom_router.old_copies VALUES (tenant, move.target) ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('abort_move', tenant, jsonb_build_object('target', move.target));
END
$$;
COMMENT ON FUNCTION eventloom_router.abort_move IS 'Gives up an interrupted move. The tenant stays where it was.';

-- The moves that the shard's current report asks for, and that have not been made.
CREATE FUNCTION eventloom_router._planned_moves(shard text, onto text[]) RETURNS TABLE (tenant text, target text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report jsonb;
BEGIN
    PERFORM eventloom._check_given(onto, 'onto');
    onto := ARRAY(SELECT eventloom_router._require_shard(s) FROM unnest(onto) s);
    report := eventloom_router._require_report(eventloom_router._require_shard(shard), cardinality(onto));
    IF report -> 'shards' <> to_jsonb(cardinality(onto)) OR report ->> 'verdict' = 'dominant_tenant' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the report on shard "%s" is for %s shards, with the verdict "%s"',
                             shard, report -> 'shards', report ->> 'verdict'),
            HINT = CASE WHEN report ->> 'verdict' = 'dominant_tenant' THEN report ->> 'advice'
                        ELSE 'Ask for a report for as many shards as you give here.' END;
    END IF;
    RETURN QUERY
    SELECT p.tenant, onto[(q::jsonb ->> 'shard')::int]
    FROM eventloom_router._query(shard, 'SELECT pg_catalog.to_jsonb(p) FROM eventloom.shard_plan p') q
    JOIN eventloom_router.placements p ON p.tenant = q::jsonb ->> 'tenant' AND p.state = 'placed'
    WHERE p.database = shard AND onto[(q::jsonb ->> 'shard')::int] <> shard
       OR EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = p.tenant AND m.source = shard)
    ORDER BY 1;
END
$$;

CREATE PROCEDURE eventloom_router.spread_tenants(shard text, onto text[], leave_protected_rows boolean DEFAULT false)
    LANGUAGE plpgsql AS $$
DECLARE
    planned record;
BEGIN
    FOR planned IN SELECT * FROM eventloom_router._planned_moves(shard, onto) LOOP
        CALL eventloom_router.move_tenant(planned.tenant, planned.target, NULL, leave_protected_rows);
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.spread_tenants IS
    'Moves a shard''s tenants as its readiness report planned, over shards that may include itself. It can be run again.';
-- Administration of placed tenants, and their deletion.

-- Calls an administrative function, whose first argument is the tenant, in the tenant's database.
CREATE FUNCTION eventloom_router._administer(function name, VARIADIC arguments text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(arguments[1]);
BEGIN
    PERFORM eventloom._audit(function, placement.tenant, jsonb_build_object('database', placement.database));
    RETURN eventloom_router._call(placement.database, function, VARIADIC arguments);
END
$$;

CREATE FUNCTION eventloom_router.suspend_tenant(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('suspend_tenant', tenant)
$$;
COMMENT ON FUNCTION eventloom_router.suspend_tenant IS 'Runs eventloom.suspend_tenant in the tenant''s database.';

CREATE FUNCTION eventloom_router.activate_tenant(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('activate_tenant', tenant)
$$;
COMMENT ON FUNCTION eventloom_router.activate_tenant IS 'Runs eventloom.activate_tenant in the tenant''s database.';

CREATE FUNCTION eventloom_router.resume_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('resume_projection', tenant, name, version::text)
$$;
COMMENT ON FUNCTION eventloom_router.resume_projection IS 'Runs eventloom.resume_projection in the tenant''s database.';

CREATE FUNCTION eventloom_router.skip_event(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('skip_event', tenant, name, version::text)::bigint
$$;
COMMENT ON FUNCTION eventloom_router.skip_event IS 'Runs eventloom.skip_event in the tenant''s database.';

CREATE FUNCTION eventloom_router.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('replay_projection', tenant, name, version::text)
$$;
COMMENT ON FUNCTION eventloom_router.replay_projection IS 'Runs eventloom.replay_projection in the tenant''s database.';

CREATE FUNCTION eventloom_router.erase_stream(tenant text, stream text, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    erased bigint := eventloom_router._administer('erase_stream', tenant, stream, reason)::bigint;
BEGIN
    IF EXISTS (SELECT FROM eventloom_router.old_copies c WHERE c.tenant = erase_stream.tenant) THEN
        RAISE WARNING 'old copies of tenant "%" may still have the stream', tenant
            USING HINT = 'Call eventloom_router.delete_old_copies().';
    END IF;
    RETURN erased;
END
$$;
COMMENT ON FUNCTION eventloom_router.erase_stream IS 'Runs eventloom.erase_stream in the tenant''s database.';

CREATE FUNCTION eventloom_router.export_tenant(tenant text) RETURNS SETOF jsonb
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT record::jsonb
    FROM eventloom_router._query((eventloom_router._lock_placement(tenant)).database,
                                 format('SELECT eventloom.export_tenant(%L)', tenant)) record
$$;
COMMENT ON FUNCTION eventloom_router.export_tenant IS 'Runs eventloom.export_tenant in the tenant''s database.';

-- Decisions are kept here, where they outlast moves and the database. A newer one made there counts.
CREATE FUNCTION eventloom_router._pull_decision(tenant text, database text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO eventloom.retention_decisions AS d
    SELECT remote.*
    FROM eventloom_router._query(database,
             format('SELECT pg_catalog.to_jsonb(d) FROM eventloom.retention_decisions d WHERE tenant = %L', tenant)) q,
         jsonb_populate_record(NULL::eventloom.retention_decisions, q::jsonb) remote
    ON CONFLICT ON CONSTRAINT retention_decisions_pkey DO UPDATE
    SET (decision, reason, hold_until, decided_by, decided_at)
      = (excluded.decision, excluded.reason, excluded.hold_until, excluded.decided_by, excluded.decided_at)
    WHERE excluded.decided_at > d.decided_at
$$;

-- Removes a batch of one old copy, or all of it if it is a database. Returns false if there is none left.
CREATE FUNCTION eventloom_router._discard_step(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    copy eventloom_router.databases;
    more boolean;
BEGIN
    PERFORM eventloom_router._lock_placement(tenant, '{placed, deleting}');
    SELECT d.* INTO copy FROM eventloom_router.old_copies c JOIN eventloom_router.databases d USING (database)
    WHERE c.tenant = tenant AND NOT EXISTS (SELECT FROM eventloom_router.moves m WHERE (m.tenant, m.target) = (tenant, c.database))
    ORDER BY d.database LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF EXISTS (SELECT FROM eventloom.retention_decisions d WHERE d.tenant = tenant AND d.hold_until > clock_timestamp()) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the old copies of tenant "%s" cannot be deleted: it is on hold', tenant),
            HINT = 'Wait, or lift the hold with a new decision.';
    END IF;

    IF copy.dedicated_to IS NOT NULL THEN
        PERFORM eventloom_router._drop_database(copy.database);
        RAISE NOTICE 'dropped database "%"', copy.database;
    ELSE
        SELECT q::boolean INTO more FROM eventloom_router._query(copy.database, format(
            'SELECT CASE state WHEN ''deleted'' THEN eventloom._delete_batch(tenant)
                               WHEN ''moved'' THEN eventloom._discard_batch(tenant, true) END
             FROM eventloom.tenants WHERE tenant = %L', tenant)) q;
        IF more THEN
            RAISE NOTICE 'deleted a batch of rows on shard "%"', copy.database;
            RETURN true;
        END IF;
    END IF;
    DELETE FROM eventloom_router.old_copies c WHERE (c.tenant, c.database) = (tenant, copy.database);
    PERFORM eventloom._audit('delete_old_copies', tenant, jsonb_build_object('database', copy.database));
    RETURN true;
END
$$;

CREATE PROCEDURE eventloom_router.delete_old_copies(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    WHILE eventloom_router._discard_step(tenant) LOOP
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.delete_old_copies IS
    'Removes what moves left of a tenant elsewhere, with its rows in protected tables there. It can be run again.';

-- Passes the gate of the tenant's database, which leaves a tombstone there.
CREATE FUNCTION eventloom_router._begin_deletion(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant, '{provisioning, placed, deleting}');
BEGIN
    IF EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is being moved', tenant),
            HINT = 'Finish the move, or call eventloom_router.abort_move().';
    ELSIF placement.state = 'placed' THEN
        PERFORM eventloom_router._pull_decision(tenant, placement.database);
    END IF;
    PERFORM eventloom._require_decision_to_delete(tenant);

    -- A tenant that was never finished has taken no routed call, and may not exist there.
    IF placement.state = 'placed' THEN
        PERFORM eventloom_router._query(placement.database, format('SELECT eventloom._begin_deletion(%L)', tenant),
            after => ARRAY[format('SELECT eventloom.decide_retention(%L, ''delete'', %L)', tenant, d.reason)])
        FROM eventloom.retention_decisions d WHERE d.tenant = tenant;
    END IF;
    UPDATE eventloom_router.placements p SET state = 'deleting' WHERE p.tenant = tenant;
    INSERT INTO eventloom_router.old_copies VALUES (tenant, placement.database) ON CONFLICT DO NOTHING;
END
$$;

-- Returns false when the tenant is gone. The gate is checked each time, so a new hold stops the work.
CREATE FUNCTION eventloom_router._deletion_step(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom_router._lock_placement(tenant, '{deleting}'), eventloom._require_decision_to_delete(tenant);
    IF eventloom_router._discard_step(tenant) THEN
        RETURN true;
    END IF;
    DELETE FROM eventloom_router.placements p WHERE p.tenant = tenant;
    DELETE FROM eventloom.tenant_grants g WHERE g.tenant = tenant;
    PERFORM eventloom._set_state(tenant, 'deleted', 'delete_tenant');
    RETURN false;
END
$$;

CREATE PROCEDURE eventloom_router.delete_tenant(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    PERFORM eventloom_router._begin_deletion(tenant);
    COMMIT;
    WHILE eventloom_router._deletion_step(tenant) LOOP
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.delete_tenant IS
    'Deletes a suspended tenant and its old copies, given a decision to; a dedicated database is dropped. It can be run again.';
-- Every privilege that the router gives. add_server and migrate are for superusers alone:
-- they decide where the credentials are sent, and what runs with them.

SELECT eventloom._revoke_all('eventloom_router');

GRANT USAGE ON SCHEMA eventloom_router TO eventloom_reader, eventloom_admin;

GRANT EXECUTE ON FUNCTION
    eventloom_router.read_stream, eventloom_router.read_log, eventloom_router.read_query,
    eventloom_router.stream_version, eventloom_router.head_offset, eventloom_router.list_streams,
    eventloom_router.load_stream, eventloom_router.imported_offset, eventloom_router.checkpoint,
    eventloom_router.save_checkpoint, eventloom_router.wait_for_events, eventloom_router.wait_for_projection
TO eventloom_reader;

GRANT EXECUTE ON FUNCTION
    eventloom_router.append(text, text, eventloom.expected_version, anycompatible, jsonb),
    eventloom_router.append(text, eventloom.expected_version, anycompatible, jsonb),
    eventloom_router.append_many, eventloom_router.append_if, eventloom_router.close_stream,
    eventloom_router.save_snapshot
TO eventloom_writer;

GRANT SELECT ON ALL TABLES IN SCHEMA eventloom_router TO eventloom_admin;
GRANT EXECUTE ON ROUTINE
    eventloom_router.add_shard, eventloom_router.shard_readiness, eventloom_router.create_tenant,
    eventloom_router.provision_tenant, eventloom_router.move_tenant, eventloom_router.abort_move,
    eventloom_router.spread_tenants, eventloom_router.suspend_tenant, eventloom_router.activate_tenant,
    eventloom_router.resume_projection, eventloom_router.skip_event, eventloom_router.replay_projection,
    eventloom_router.erase_stream, eventloom_router.export_tenant, eventloom_router.delete_old_copies,
    eventloom_router.delete_tenant
TO eventloom_admin;

-- The steps that the procedures call.
GRANT EXECUTE ON FUNCTION
    eventloom_router._reserve_tenant, eventloom_router._finish_tenant, eventloom_router._begin_move,
    eventloom_router._move_step, eventloom_router._planned_moves, eventloom_router._discard_step,
    eventloom_router._begin_deletion, eventloom_router._deletion_step
TO eventloom_admin;
