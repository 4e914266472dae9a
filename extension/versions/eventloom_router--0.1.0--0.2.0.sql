-- The update of eventloom_router from 0.1.0. router.mk joins it from the files in this folder.

\echo Use "ALTER EXTENSION eventloom_router UPDATE" to load this file. \quit
-- The server's own path for this script includes the schema of dblink, usually public, where another
-- role's overload would beat a built-in. It restores the caller's path at the end.
SET LOCAL search_path = pg_catalog, pg_temp;

-- The router's routines call eventloom's internal ones in this database, so that extension must be as new.
DO $$
BEGIN
    IF pg_catalog.to_regprocedure('eventloom._storage_format()') IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'this version of eventloom_router needs eventloom 0.2.0 or later in the routing database',
            HINT = 'Run ALTER EXTENSION eventloom UPDATE first.';
    END IF;
END
$$;
-- The changes to what eventloom_router 0.1.0 created.

SELECT eventloom._lock_for_update('eventloom_router');

ALTER TABLE eventloom_router.moves
    DROP CONSTRAINT moves_phase_check,
    ADD CONSTRAINT moves_phase_check CHECK (phase IN (
        'preparing', 'clearing', 'events', 'snapshots', 'catching_up', 'switching', 'activating',
        'publishing', 'subscribing', 'copying', 'finishing', 'refused')),
    ADD move_id uuid,
    ADD progress jsonb;
UPDATE eventloom_router.moves SET progress = '{}';
ALTER TABLE eventloom_router.moves ALTER progress SET DEFAULT '{}', ALTER progress SET NOT NULL;
COMMENT ON COLUMN eventloom_router.moves.move_id IS 'As in eventloom.tenant_moves of both databases. NULL if 0.1.0 began the move.';

ALTER TABLE eventloom_router.migrations ADD options jsonb;
UPDATE eventloom_router.migrations SET options = '{}';
ALTER TABLE eventloom_router.migrations ALTER options SET DEFAULT '{}', ALTER options SET NOT NULL;

-- As in eventloom, these have gained arguments.
ALTER FUNCTION eventloom_router.read_log RENAME TO _read_log_0_1;
ALTER FUNCTION eventloom_router.read_query RENAME TO _read_query_0_1;
ALTER FUNCTION eventloom_router.wait_for_events RENAME TO _wait_for_events_0_1;
-- How the router connects to other databases.
--
-- No password is ever a value in SQL, where a caller's settings could have it printed as part of a plan, a statement
-- or an error. credentials.c takes it from the user mapping to where it is needed.

-- The remote user of the mapping for a role, or else for PUBLIC.
CREATE OR REPLACE FUNCTION eventloom_router._credentials(server text, role name) RETURNS TABLE (option text, value text)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mapping oid;
BEGIN
    SELECT m.oid INTO mapping
    FROM pg_user_mapping m JOIN pg_foreign_server s ON s.oid = m.umserver
    WHERE s.srvname::text = server AND m.umuser IN (to_regrole(role), 0) ORDER BY m.umuser DESC LIMIT 1;
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('there is no server "%s" with a user mapping for %s', server, role),
            HINT = 'Use CREATE SERVER with dblink_fdw, then CREATE USER MAPPING for eventloom_admin and eventloom_service.';
    END IF;
    RETURN QUERY SELECT o.* FROM pg_user_mapping m, pg_options_to_table(m.umoptions) o
                 WHERE m.oid = mapping AND o.option_name = 'user';
END
$$;

-- "=" is escaped for PL/Proxy, which ignores the user mapping if it finds "user=" anywhere in a connection string.
CREATE OR REPLACE FUNCTION eventloom_router._connection_option(option text, value text) RETURNS text
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s=''%s''', option, regexp_replace(value, E'[\\\\''=]', E'\\\\\\&', 'g'))
$$;

-- A connection string without credentials. Without a dbname it leads to the server's own.
CREATE OR REPLACE FUNCTION eventloom_router._address(server text, dbname text, timeout_seconds integer) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    -- Of two values for one option, libpq takes the later.
    SELECT concat_ws(' ',
        format('fallback_application_name=eventloom_router connect_timeout=%1$s keepalives_idle=%1$s '
               'keepalives_interval=2 keepalives_count=3', timeout_seconds),
        (SELECT string_agg(eventloom_router._connection_option(o.option_name, o.option_value), ' ')
         FROM pg_foreign_server s, pg_options_to_table(s.srvoptions) o WHERE s.srvname::text = server),
        eventloom_router._connection_option('dbname', dbname))
$$;

-- What administration needs of its remote session. A database's owner can give these other defaults, and so change
-- who runs a command and what it means. With the last, the other side stops when this one hangs up.
CREATE OR REPLACE FUNCTION eventloom_router._settings_command() RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('SELECT pg_catalog.concat(%s)', string_agg(format('pg_catalog.set_config(%L, %L, false)', name, value), ', '))
    FROM (VALUES ('role', 'none'), ('search_path', 'pg_catalog, pg_temp'), ('row_security', 'on'), ('eventloom.tenant', ''),
                 ('standard_conforming_strings', 'on'), ('array_nulls', 'on'), ('transform_null_equals', 'off'),
                 ('quote_all_identifiers', 'off'), ('synchronous_commit', 'on'), ('client_min_messages', 'warning'),
                 ('client_connection_check_interval', '500')) s (name, value)
$$;

-- The address for administration. Role and path are given at the start too, which makes them what RESET returns to:
-- deletion in 0.1.0 runs with that path. With own_path, RESET returns to the database's, as a migration needs.
CREATE OR REPLACE FUNCTION eventloom_router._administrative_address(server text, dbname text, own_path boolean) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws(' ', eventloom_router._address(s.server, dbname, s.timeout_seconds),
        eventloom_router._connection_option('options', concat_ws(' ',
            (SELECT o.option_value FROM pg_foreign_server f, pg_options_to_table(f.srvoptions) o
             WHERE f.srvname::text = s.server AND o.option_name = 'options'),
            '-c role=none', CASE WHEN NOT own_path THEN '-c search_path=pg_catalog,pg_temp' END)))
    FROM eventloom_router.servers s WHERE s.server = _administrative_address.server
$$;

-- Opens the dblink connection "eventloom_router" to an address, with the server's mapping for eventloom_admin.
CREATE OR REPLACE FUNCTION eventloom_router._connect_administrator(server text, address text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_connect_administrator';

-- Gives a cluster a mapping for PUBLIC, whose options only its owner can see, from the server's for eventloom_service.
CREATE OR REPLACE FUNCTION eventloom_router._copy_mapping(server text, cluster text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_copy_mapping';
-- Administration of other databases, through dblink. Each call has a connection of its own, so
-- none with these rights stays open in a session. dblink takes no parameters: pass values with %L,
-- and a date or an interval as to_jsonb writes it, because its text depends on the caller's settings.

-- dblink's waiting calls cannot be cancelled before PostgreSQL 17, so this uses its asynchronous ones.
-- They are declared again here, because other roles may be able to put overloads into dblink's schema.
CREATE OR REPLACE FUNCTION eventloom_router._dblink_send_query(text, text) RETURNS integer
    LANGUAGE c STRICT AS '$libdir/dblink', 'dblink_send_query';
CREATE OR REPLACE FUNCTION eventloom_router._dblink_is_busy(text) RETURNS integer
    LANGUAGE c STRICT AS '$libdir/dblink', 'dblink_is_busy';
CREATE OR REPLACE FUNCTION eventloom_router._dblink_get_result(text) RETURNS SETOF record
    LANGUAGE c STRICT AS '$libdir/dblink', 'dblink_get_result';
CREATE OR REPLACE FUNCTION eventloom_router._dblink_get_connections() RETURNS text[]
    LANGUAGE c AS '$libdir/dblink', 'dblink_get_connections';
CREATE OR REPLACE FUNCTION eventloom_router._dblink_disconnect(text) RETURNS text
    LANGUAGE c STRICT AS '$libdir/dblink', 'dblink_disconnect';

CREATE OR REPLACE FUNCTION eventloom_router._send(statement text) RETURNS boolean
    LANGUAGE sql RETURN eventloom_router._dblink_send_query('eventloom_router', statement) = 1;

CREATE OR REPLACE FUNCTION eventloom_router._is_busy() RETURNS boolean
    LANGUAGE sql RETURN eventloom_router._dblink_is_busy('eventloom_router') = 1;

CREATE OR REPLACE FUNCTION eventloom_router._result() RETURNS SETOF text
    LANGUAGE sql
BEGIN ATOMIC
    SELECT value FROM eventloom_router._dblink_get_result('eventloom_router') AS remote (value text);
END;

CREATE OR REPLACE FUNCTION eventloom_router._hang_up() RETURNS text
    LANGUAGE sql
    RETURN CASE WHEN 'eventloom_router' = ANY (eventloom_router._dblink_get_connections())
                THEN eventloom_router._dblink_disconnect('eventloom_router') END;

CREATE OR REPLACE FUNCTION eventloom_router._exchange(statement text) RETURNS SETOF text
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
CREATE OR REPLACE FUNCTION eventloom_router._converse(server text, address text, commands text[], query text)
    RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    command text;
    fetched bigint := 1000;
BEGIN
    PERFORM eventloom_router._credentials(server, 'eventloom_admin');
    PERFORM eventloom_router._connect_administrator(server, eventloom._check_name(address, 'address', 65536));
    PERFORM eventloom_router._exchange(eventloom_router._settings_command());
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
CREATE OR REPLACE FUNCTION eventloom_router._remote(server text, address text, commands text[], query text)
    RETURNS SETOF text
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_remote';

-- A command that makes answers mean the same under any settings here. ISO times carry their offset, so the time zone
-- and the order of day and month in input stay the database's own, as its handlers expect. dblink sets the encoding.
CREATE OR REPLACE FUNCTION eventloom_router._formats_command() RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN $$SELECT pg_catalog.concat(pg_catalog.set_config('DateStyle', 'ISO', false),
        pg_catalog.set_config('IntervalStyle', 'postgres', false), pg_catalog.set_config('extra_float_digits', '1', false))$$;

-- In the server's own database.
CREATE OR REPLACE FUNCTION eventloom_router._command_server(server text, command text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM eventloom_router._remote(
        server, eventloom_router._administrative_address(server, NULL, false), ARRAY[command], NULL)
$$;

CREATE OR REPLACE FUNCTION eventloom_router._query_server(server text, query text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM eventloom_router._remote(
        server, eventloom_router._administrative_address(server, NULL, false),
        ARRAY[eventloom_router._formats_command()], query)
$$;

-- The protocols that this router can speak: see eventloom._router_protocols().
CREATE OR REPLACE FUNCTION eventloom_router._protocols() RETURNS int4range
    LANGUAGE sql IMMUTABLE RETURN pg_catalog.int4range(1, 2, '[]');

-- A command that fails in a database that serves none of them.
CREATE OR REPLACE FUNCTION eventloom_router._protocol_check() RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format($command$DO $check$
        DECLARE
            spoken CONSTANT pg_catalog.int4range := %L;
            served pg_catalog.int4range := '[1,1]';
        BEGIN
            IF pg_catalog.to_regprocedure('eventloom._router_protocols()') IS NOT NULL THEN
                served := eventloom._router_protocols();
            END IF;
            IF NOT pg_catalog.range_overlaps(served, spoken) THEN
                RAISE object_not_in_prerequisite_state USING
                    MESSAGE = pg_catalog.format('database "%%s" serves the router protocols %%s, and the router speaks %%s',
                                                pg_catalog.current_database(), served, spoken),
                    HINT = 'Update the older side, until they are at most one version apart.';
            END IF;
        END $check$ $command$, eventloom_router._protocols())
$$;

CREATE OR REPLACE FUNCTION eventloom_router._query_database(database text, own_path boolean, commands text[], query text)
    RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target eventloom_router.databases;
BEGIN
    SELECT * INTO target FROM eventloom_router.databases d WHERE d.database = _query_database.database;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('database "%s" is not known to the router', database);
    END IF;
    -- A migration's statements are read with the database's own settings.
    IF NOT own_path THEN
        commands := eventloom_router._formats_command() || commands;
    END IF;
    RETURN QUERY SELECT * FROM eventloom_router._remote(
        target.server, eventloom_router._administrative_address(target.server, target.dbname, own_path),
        eventloom_router._protocol_check() || commands, query);
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._query(database text, query text, after text[] DEFAULT '{}') RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM eventloom_router._query_database(database, false, after, query)
$$;

-- RAISE takes no NULL for a detail or a hint.
CREATE OR REPLACE FUNCTION eventloom_router._warn(code text, message text, detail text, hint text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_warn';

-- As _query for one value, and repeats the database's warnings once it has committed. 0.1.0's schema cannot tell them.
CREATE OR REPLACE FUNCTION eventloom_router._query_aloud(database text, query text, after text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    told jsonb;
BEGIN
    FOR told IN SELECT q::jsonb FROM eventloom_router._query(database, format('SELECT to_jsonb(w) FROM eventloom._with_warnings(%L) w', query), after) q
    LOOP
        PERFORM eventloom_router._warn(told ->> 'code', told ->> 'message', told ->> 'detail', told ->> 'hint') WHERE told -> 'code' <> 'null';
    END LOOP;
    RETURN told ->> 'answer';
END
$$;

-- Whether events can leave eventloom.events in a database. In 0.1.0's schema they cannot.
CREATE OR REPLACE FUNCTION eventloom_router._has_archive(database text) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT q::boolean FROM eventloom_router._query(database, 'SELECT to_regclass(''eventloom.log_starts'') IS NOT NULL') q
$$;

-- Calls a function of eventloom's that returns one value. NULL arguments are passed as NULL.
CREATE OR REPLACE FUNCTION eventloom_router._call(database text, function name, VARIADIC arguments text[]) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._query(database, format('SELECT eventloom.%I(%s)', function,
        (SELECT string_agg(quote_nullable(a), ', ' ORDER BY n) FROM unnest(arguments) WITH ORDINALITY list (a, n))))
$$;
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
-- Creating, preparing and dropping the databases that hold tenants.

-- A dedicated database's name is this and twelve random digits.
CREATE OR REPLACE FUNCTION eventloom_router._dedicated_prefix(tenant text) RETURNS text
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('tenant_%s_', left(regexp_replace(lower(tenant COLLATE "C"), '[^a-z0-9]+', '_', 'g'), 30)) COLLATE "default"
$$;

CREATE OR REPLACE FUNCTION eventloom_router._looks_dedicated(dbname text) RETURNS boolean
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT dbname ~ '^tenant_.*_[0-9a-f]{12}$'
$$;

-- Registers a database for one tenant, if the budget allows it, and returns its name.
-- The random part keeps it apart from every other database, whatever the tenant is called.
CREATE OR REPLACE FUNCTION eventloom_router._reserve_database(tenant text, server text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    budget eventloom_router.servers := eventloom_router._lock_server(server);
    name text := eventloom_router._dedicated_prefix(tenant) || right(gen_random_uuid()::text, 12);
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

-- In the encoding of the database that its tenant is to come from, or else of most of the fleet, or else of the router.
-- The server's locale may not suit another encoding than its own, and "C" suits all.
CREATE OR REPLACE FUNCTION eventloom_router._create_database(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target eventloom_router.databases := (SELECT d FROM eventloom_router.databases d WHERE d.database = database);
    source text := (SELECT m.source FROM eventloom_router.moves m WHERE (m.tenant, m.target) = (target.dedicated_to, database));
    encoding text := coalesce(
        (SELECT s.encoding FROM eventloom_router._server_databases() s WHERE s.standing = 'known'
         GROUP BY s.encoding ORDER BY bool_or(s.database = source) DESC NULLS LAST, count(*) DESC, s.encoding LIMIT 1),
        getdatabaseencoding());
    usual text := (SELECT q FROM eventloom_router._query_server(target.server,
        'SELECT pg_encoding_to_char(encoding) FROM pg_database WHERE datname = ''template1''') q);
BEGIN
    -- With a limit of 0, only superusers can connect until the rights are in place.
    PERFORM eventloom_router._command_server(target.server, format('CREATE DATABASE %I CONNECTION LIMIT %s %s',
        target.dbname, CASE WHEN target.dedicated_to IS NULL THEN -1 ELSE 0 END,
        CASE WHEN encoding <> usual THEN format('TEMPLATE template0 ENCODING %L LOCALE_PROVIDER libc LOCALE ''C''', encoding) END));
END
$$;

-- The commands that let the router connect, and close a dedicated database to others. A plain dump loses what they set.
CREATE OR REPLACE FUNCTION eventloom_router._access_commands(database text) RETURNS text[]
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('GRANT CONNECT ON DATABASE %I TO %I', d.dbname, eventloom_router._service_role(s.server))
           || CASE WHEN d.dedicated_to IS NOT NULL THEN ARRAY[
               format('REVOKE ALL ON DATABASE %I FROM PUBLIC', d.dbname),
               format('ALTER DATABASE %I CONNECTION LIMIT %s', d.dbname, s.connections_per_database)] END
    FROM eventloom_router.databases d JOIN eventloom_router.servers s USING (server) WHERE d.database = _access_commands.database
$$;

-- Brings a database to where it can take tenants. Every step can be repeated.
CREATE OR REPLACE FUNCTION eventloom_router._prepare_database(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target record;
    migration eventloom_router.migrations;
    result eventloom_router.migration_results;
    is_template boolean;
BEGIN
    -- This keeps reconcile() away.
    PERFORM FROM eventloom_router.databases d WHERE d.database = database FOR NO KEY UPDATE;
    -- A migration that comes meanwhile must not pass this database by.
    LOCK eventloom_router.migrations IN SHARE MODE;
    SELECT d.*, eventloom_router._service_role(d.server) AS role INTO target FROM eventloom_router.databases d WHERE d.database = database;

    SELECT q::boolean INTO is_template FROM eventloom_router._query_server(target.server,
        format('SELECT datistemplate FROM pg_catalog.pg_database WHERE datname = %L', target.dbname)) q;
    IF is_template THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('database "%s" is a template, and cannot hold tenants', target.dbname),
            DETAIL = 'Every database made from it would have their events.';
    ELSIF is_template IS NULL THEN
        PERFORM eventloom_router._create_database(database);
        PERFORM eventloom_router._mark_database(target.server, target.dbname, database, target.dedicated_to);
    END IF;
    IF (SELECT q FROM eventloom_router._query(database, 'SELECT eventloom._installation()',
            after => '{CREATE EXTENSION IF NOT EXISTS eventloom, SELECT eventloom.enable_multi_tenancy()}') q) = eventloom._installation() THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the routing database cannot hold tenants itself';
    END IF;

    FOR migration IN SELECT * FROM eventloom_router.migrations m ORDER BY m.position LOOP
        result := eventloom_router._migrate_database(migration, database);
        IF result.outcome = 'failed' THEN
            RAISE USING ERRCODE = result.sqlstate,
                MESSAGE = format('migration "%s" failed in database "%s": %s', migration.name, database, result.message),
                HINT = 'Correct it with eventloom_router.migrate(), or see mark_applied() and withdraw_migration().';
        END IF;
    END LOOP;

    PERFORM eventloom_router._query(database, format('SELECT eventloom._enrol_router(%L)', target.role), after =>
        format('SELECT eventloom._require_valid(%L)', format('database "%s" cannot take tenants', database))
        || eventloom_router._access_commands(database));
    -- A store that was there before is marked only once it has been accepted.
    PERFORM eventloom_router._mark_database(target.server, target.dbname, database, target.dedicated_to) WHERE is_template IS NOT NULL;
    PERFORM eventloom_router._define_cluster(database);
    UPDATE eventloom_router.databases d SET prepared = true WHERE d.database = database;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._forget_database(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
#variable_conflict use_variable
BEGIN
    EXECUTE format('DROP SERVER IF EXISTS %I CASCADE', eventloom_router._cluster(database));
    DELETE FROM eventloom_router.migration_results r WHERE r.database = database;
    DELETE FROM eventloom_router.draining_shards s WHERE s.shard = database;
    DELETE FROM eventloom_router.databases d WHERE d.database = database;
END
$$;

-- Drops a dedicated database, or takes a shard out of the fleet, unless it says that any tenant lives in it.
CREATE OR REPLACE FUNCTION eventloom_router._drop_database(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    place eventloom_router._server_database;
    copy eventloom_router._copy;
    copies eventloom_router._copy[];
BEGIN
    SELECT s.* INTO place
    FROM eventloom_router._server_databases(ARRAY(SELECT d.server FROM eventloom_router.databases d WHERE d.database = database)) s
    WHERE s.standing = 'unreachable' OR s.database = database AND s.standing IN ('known', 'taken');
    IF place.standing = 'unreachable' THEN
        RAISE USING ERRCODE = place.error_code, MESSAGE = format('server "%s" could not be asked: %s', place.server, place.error);
    ELSIF place.standing = 'known' THEN
        copies := ARRAY(SELECT c FROM eventloom_router._read_copies(place, NULL) c);
        FOREACH copy IN ARRAY copies LOOP
            IF copy.error IS NOT NULL THEN
                RAISE USING ERRCODE = copy.error_code, MESSAGE = format('database "%s" could not be asked: %s', database, copy.error);
            ELSIF copy.live OR copy.phase = 'fenced' THEN
                PERFORM eventloom_router._refuse_stale(
                    format('database "%s" cannot be removed: tenant "%s" lives in it', database, copy.tenant), ARRAY[copy]);
            END IF;
        END LOOP;
        PERFORM eventloom_router._call(database, '_abandon_copy', c.tenant)
        FROM unnest(copies) c WHERE c.replicating OR c.phase IN ('receiving', 'ready');
        IF place.dedicated_to IS NULL THEN
            PERFORM eventloom_router._release_database(place.server, place.dbname);
        ELSE
            PERFORM eventloom_router._command_server(place.server, format('DROP DATABASE IF EXISTS %I WITH (FORCE)', place.dbname));
        END IF;
    END IF;
    PERFORM eventloom_router._forget_database(database);
END
$$;
-- The data functions. Each is eventloom's own signature on a C function (routed_functions.c) that checks
-- role and scope, and passes the call to the function of that name in the tenant's database.

CREATE OR REPLACE FUNCTION eventloom_router._route(tenant text, OUT cluster text, OUT timeout_seconds integer, OUT switching boolean)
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

-- The databases with tenants that are granted to a role; or all if that is NULL; or only one. For route_claims.c.
CREATE OR REPLACE FUNCTION eventloom_router._claim_routes(role oid, only_tenant text)
    RETURNS TABLE (cluster text, server text, timeout_seconds integer, pooled boolean, tenants text[])
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT eventloom_router._cluster(d.database), s.server, s.timeout_seconds, s.pooler IS NOT NULL, array_agg(p.tenant)
    FROM eventloom_router.placements p
    JOIN eventloom_router.databases d USING (database)
    JOIN eventloom_router.servers s USING (server)
    WHERE p.state = 'placed' AND p.tenant = coalesce(only_tenant, p.tenant)
      AND (_claim_routes.role IS NULL OR p.tenant IN (
              SELECT g.tenant FROM eventloom.tenant_grants g JOIN pg_roles r ON r.oid = g.role
              WHERE pg_has_role(_claim_routes.role, r.oid, 'USAGE')))
    GROUP BY d.database, s.server
$$;

-- Every function that a reader or a writer may call, and how it is routed. A "checkpoint" is a consumer's write, which
-- readers may make. So are the two claims, which have no tenant to go by. A "refused" function only
-- says why it is not routed, and a "local" one would have no routed form.
CREATE OR REPLACE VIEW eventloom_router._data_functions (name, routing) WITH (security_invoker) AS
SELECT unnest(f.names), f.routing
FROM (VALUES
    ('write', '{append, append_many, append_if, close_stream, save_snapshot, schedule_append, cancel_scheduled}'::name[]),
    ('checkpoint', '{save_checkpoint, release_claim, ack_events, nack_event}'),
    ('read', '{read_stream, read_log, read_query, read_append, stream_version, head_offset, list_streams, load_stream,
               imported_offset, offset_at, first_version, checkpoint, wait_for_events, wait_for_projection,
               _read_log_0_1, _read_query_0_1, _wait_for_events_0_1}'),
    ('claim', '{claim_tenant}'),
    ('group_claim', '{claim_events}'),
    ('refused', '{append_on_commit}')) f (routing, names);

-- Makes the routed form of each.
CREATE OR REPLACE FUNCTION eventloom_router._define_routed_functions() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routed record;
BEGIN
    FOR routed IN
        SELECT p.proname, p.proretset, p.prorows, f.routing, obj_description(p.oid, 'pg_proc') AS description,
               pg_get_function_arguments(p.oid) AS arguments, pg_get_function_identity_arguments(p.oid) AS identity,
               pg_get_function_result(p.oid) AS result, 'after_event_id' = ANY (p.proargnames) AS is_extended,
               (SELECT string_agg(', ' || replace(format_type(type, NULL), 'anycompatible', 'text'), '' ORDER BY place)
                FROM unnest(p.proargtypes::oid[]) WITH ORDINALITY each_argument (type, place)
                WHERE p.proargnames[place] <> 'tenant') AS other_types
        FROM eventloom_router._data_functions f
        JOIN pg_proc p ON p.proname = f.name AND p.pronamespace = 'eventloom'::regnamespace
        WHERE f.routing <> 'local'
    LOOP
        -- 0.1.0 had an inner function behind each of these, which users' grants may name.
        IF routed.proname = ANY ('{
            append, append_many, append_if, close_stream, save_snapshot, save_checkpoint, read_stream, read_log, read_query,
            stream_version, head_offset, list_streams, load_stream, imported_offset, checkpoint, wait_for_events, wait_for_projection
        }') AND NOT routed.is_extended THEN
            EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(text, text%s) RETURNS %s LANGUAGE c AS %L, %L',
                '_' || routed.proname, routed.other_types, routed.result, 'MODULE_PATHNAME', 'eventloom_route_retired');
        END IF;
        EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(%s) RETURNS %s LANGUAGE c %s AS %L, %L',
            routed.proname, routed.arguments, routed.result, CASE WHEN routed.proretset THEN 'ROWS ' || routed.prorows END,
            'MODULE_PATHNAME', 'eventloom_route_' || routed.routing);
        EXECUTE format('COMMENT ON FUNCTION eventloom_router.%I(%s) IS %L',
            routed.proname, routed.identity,
            CASE WHEN routed.routing IN ('claim', 'group_claim') THEN 'Over all databases: '
                 WHEN routed.routing = 'refused' THEN 'Not through the router: '
                 ELSE 'In the tenant''s database: ' END || routed.description);
    END LOOP;
END
$$;
SELECT eventloom_router._define_routed_functions();
-- The migration coordinator. Each database records a migration in the transaction that applies
-- it, so whatever happens to the router, none is applied twice.
--
-- A migration's options are "role", "lock_timeout" and "withdrawn". A database keeps them with the text and the
-- position, unless it has the schema of 0.1.0.

CREATE OR REPLACE FUNCTION eventloom_router._missing_migrations(database text) RETURNS SETOF eventloom_router.migrations
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM eventloom_router.migrations m
    WHERE NOT m.options ? 'withdrawn'
      AND NOT EXISTS (SELECT FROM eventloom_router.migration_results r
                      WHERE (r.database, r.migration) = (_missing_migrations.database, m.name) AND r.outcome <> 'failed')
$$;

-- The remote command that runs a statement on the columns that 0.1.0 lacks, if the database has them.
CREATE OR REPLACE FUNCTION eventloom_router._if_text_is_kept(statement text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DO %L', format($command$
        BEGIN
            IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'eventloom.migrations'::regclass AND attname = 'options') THEN
                %s;
            END IF;
        END$command$, statement))
$$;

-- The remote command that adds a migration's text to its record.
CREATE OR REPLACE FUNCTION eventloom_router._keep_text_command(migration eventloom_router.migrations) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._if_text_is_kept(format(
        'UPDATE eventloom.migrations SET statements = %L, options = %L || coalesce(options, ''{}'')
         WHERE name = %L AND digest = decode(%L, ''hex'') AND statements IS NULL',
        migration.statements, migration.options || jsonb_build_object('position', migration.position),
        migration.name, encode(eventloom._migration_digest(migration.statements), 'hex')))
$$;

-- The remote command that records a migration and runs it. It is sent whole, because 0.1.0's _apply_migration has one
-- search_path for itself and for the statements. They get the database's, less pg_catalog, which is then searched first.
-- It leaves a report in a setting: whether they ran, the projections before, and whose overloads they could have met.
-- The default lock timeout is above the default deadlock_timeout, after which autovacuum gives way.
CREATE OR REPLACE FUNCTION eventloom_router._migration_command(migration eventloom_router.migrations) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DO %L', format($command$
        DECLARE
            migration CONSTANT text := %L;
            statements CONSTANT text := %L;
            keep_text CONSTANT text := %L;
            runner CONSTANT text := %L;
            path text;
            schemas name[];
            report text := '{"applied": false}';
        BEGIN
            PERFORM set_config('lock_timeout', %L, true);
            INSERT INTO eventloom.migrations VALUES (migration, eventloom._migration_digest(statements)) ON CONFLICT DO NOTHING;
            IF FOUND THEN
                EXECUTE keep_text;
                SELECT coalesce(string_agg(part[1], ', ' ORDER BY n), '') INTO path
                FROM pg_settings s, regexp_matches(s.reset_val, '(?:"[^"]*")+|[^,[:space:]]+', 'g') WITH ORDINALITY m (part, n)
                WHERE s.name = 'search_path' AND lower(part[1] COLLATE "C") <> 'pg_catalog' AND part[1] <> '"pg_catalog"';
                PERFORM set_config('search_path', path, true);
                schemas := pg_catalog.current_schemas(false);
                SET LOCAL search_path = pg_catalog, pg_temp;

                report := jsonb_build_object('applied', true,
                    'projections', ARRAY(SELECT jsonb_build_array(p.name, p.version) FROM eventloom.projections p),
                    'overloaders', ARRAY(
                        SELECT DISTINCT r.rolname
                        FROM (SELECT p.pronamespace, p.proowner FROM pg_proc p
                              WHERE p.pronamespace <> 'pg_catalog'::regnamespace AND EXISTS (
                                  SELECT FROM pg_proc b WHERE (b.proname, b.pronamespace) = (p.proname, 'pg_catalog'::regnamespace))
                              UNION ALL
                              SELECT o.oprnamespace, o.oprowner FROM pg_operator o) o (schema, owner)
                        JOIN pg_namespace n ON n.oid = o.schema AND n.nspname = ANY (schemas)
                        JOIN pg_roles r ON r.oid = o.owner AND NOT r.rolsuper
                        WHERE NOT EXISTS (SELECT FROM pg_roles u WHERE u.rolname = runner AND NOT u.rolsuper)));
                IF runner IS NULL THEN
                    PERFORM set_config('search_path', path, true);
                    EXECUTE statements;
                ELSIF to_regproc('eventloom._run_migration') IS NOT NULL THEN
                    PERFORM eventloom._run_migration(runner, path, statements);
                ELSE
                    RAISE object_not_in_prerequisite_state USING
                        MESSAGE = 'a migration with a role needs eventloom 0.2.0 in the database',
                        DETAIL = 'Withdraw it, and update eventloom first.';
                END IF;
            ELSE
                -- It is recorded, so this only compares the statements.
                PERFORM eventloom._apply_migration(migration, statements);
            END IF;
            PERFORM pg_catalog.set_config('eventloom_router.report', report, false);
        END$command$, migration.name, migration.statements, eventloom_router._keep_text_command(migration),
        migration.options ->> 'role', coalesce(migration.options ->> 'lock_timeout', '2s')))
$$;

-- False if it had been applied. dblink passes on no warnings, so this asks for their causes once the migration has
-- committed, and raises them here.
CREATE OR REPLACE FUNCTION eventloom_router._apply_migration(migration eventloom_router.migrations, database text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report jsonb;
    projection jsonb;
BEGIN
    SELECT q::jsonb INTO report FROM eventloom_router._query_database(database, true,
        ARRAY[eventloom_router._migration_command(migration), 'COMMIT',
              eventloom_router._settings_command(), 'BEGIN ISOLATION LEVEL READ COMMITTED'],
        $query$
        SELECT report || jsonb_build_object('unconfined', ARRAY(
            SELECT jsonb_build_object('name', p.name, 'version', p.version, 'role', r.rolname)
            FROM eventloom.projections p JOIN pg_roles r ON r.oid = p.owner
            WHERE p.handler IS NOT NULL AND (r.rolsuper OR r.rolbypassrls)
              AND jsonb_build_array(p.name, p.version) NOT IN (SELECT jsonb_array_elements(report -> 'projections'))),
            'textless', ARRAY(SELECT m.name FROM eventloom.migrations m WHERE to_jsonb(m) -> 'statements' = 'null'))
        FROM CAST(current_setting('eventloom_router.report') AS jsonb) report$query$) q;

    -- Those that the database recorded before it was updated from 0.1.0.
    PERFORM eventloom_router._query(database, 'SELECT true', after => array_agg(eventloom_router._keep_text_command(m)))
    FROM eventloom_router.migrations m WHERE report -> 'textless' ? m.name HAVING count(*) > 0;
    IF NOT (report -> 'applied')::boolean THEN
        RETURN false;
    END IF;

    FOR projection IN SELECT jsonb_array_elements(report -> 'unconfined') LOOP
        RAISE WARNING 'in database "%", the handler of projection "%" version % runs as "%", which bypasses row-level security',
            database, projection ->> 'name', projection ->> 'version', projection ->> 'role'
            USING DETAIL = 'Its statements reach the rows of every tenant.',
                  HINT = 'Drop the projection, and create it again after SET LOCAL ROLE to an ordinary role.';
    END LOOP;
    IF report -> 'overloaders' <> '[]' THEN
        RAISE WARNING 'in database "%", migration "%" ran with other roles'' overloads on its search_path', database, migration.name
            USING DETAIL = format('The roles are %s. A name without a schema may have run their code as a superuser.',
                                  report -> 'overloaders'),
                  HINT = 'Begin migrations with SET LOCAL search_path = pg_catalog, and name the schema of everything else.';
    END IF;
    RETURN true;
END
$$;

-- Records and returns the outcome. A withdrawn migration has none.
CREATE OR REPLACE FUNCTION eventloom_router._migrate_database(migration eventloom_router.migrations, database text)
    RETURNS eventloom_router.migration_results
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    started timestamptz := clock_timestamp();
    result eventloom_router.migration_results;
    missing text := (SELECT m.name FROM eventloom_router._missing_migrations(database) m
                     WHERE m.position < migration.position ORDER BY m.position LIMIT 1);
BEGIN
    IF migration.options ? 'withdrawn' THEN
        RETURN result;
    END IF;
    result.migration := migration.name;
    result.database := database;
    BEGIN
        IF missing IS NOT NULL THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('the earlier migration "%s" has not been applied', missing);
        END IF;
        result.outcome := CASE WHEN eventloom_router._apply_migration(migration, database) THEN 'applied' ELSE 'already applied' END;
    EXCEPTION WHEN OTHERS OR query_canceled OR assert_failure THEN
        GET STACKED DIAGNOSTICS result.message = PG_EXCEPTION_CONTEXT;
        IF eventloom_router._is_own_cancel(SQLSTATE, result.message) THEN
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

-- Its text and role may be corrected until some database has taken it, and its lock timeout at any time.
-- What is NULL stays as it was.
CREATE OR REPLACE FUNCTION eventloom_router._register_migration(name text, statements text, role text, lock_timeout interval)
    RETURNS eventloom_router.migrations
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    migration eventloom_router.migrations;
BEGIN
    PERFORM eventloom._check_name(name, 'name', 256);
    PERFORM eventloom._check_name(role, 'role', 63) WHERE role IS NOT NULL;
    IF extract(epoch FROM lock_timeout) NOT BETWEEN 0 AND 86400 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "lock_timeout" must be from 0, for no limit, to 24 h';
    END IF;
    LOCK eventloom_router.migrations IN SHARE ROW EXCLUSIVE MODE;
    SELECT * INTO migration FROM eventloom_router.migrations m WHERE m.name = name;
    statements := eventloom._check_name(coalesce(statements, migration.statements), 'statements', 16777216);

    IF migration.options ? 'withdrawn' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('migration "%s" has been withdrawn', name), HINT = 'Give the new migration another name.';
    ELSIF eventloom._migration_digest(statements) = eventloom._migration_digest(migration.statements)
          AND (role IS NULL OR migration.options ->> 'role' IS NOT DISTINCT FROM role) THEN
        statements := migration.statements;
    ELSIF EXISTS (SELECT FROM eventloom_router.migration_results r WHERE r.migration = name AND r.outcome <> 'failed') THEN
        RAISE duplicate_object USING
            MESSAGE = format('migration "%s" has been applied with other statements or another role', name),
            HINT = 'Make the change a new migration. To retry this one, leave the statements out.';
    END IF;

    INSERT INTO eventloom_router.migrations AS m
    VALUES (name, (SELECT coalesce(max(position), 0) + 1 FROM eventloom_router.migrations), statements,
            jsonb_strip_nulls(jsonb_build_object('role', role, 'lock_timeout', ceil(extract(epoch FROM lock_timeout) * 1000) || 'ms')))
    ON CONFLICT ON CONSTRAINT migrations_pkey DO UPDATE SET statements = excluded.statements, options = m.options || excluded.options
    RETURNING * INTO migration;
    RETURN migration;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._register_migration(name text, statements text) RETURNS eventloom_router.migrations
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._register_migration(name, statements, NULL, NULL)
$$;

CREATE OR REPLACE FUNCTION eventloom_router._forget_migration(name text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM eventloom_router.migration_results r WHERE r.migration = _forget_migration.name;
    DELETE FROM eventloom_router.migrations m WHERE m.name = _forget_migration.name;
$$;

CREATE OR REPLACE FUNCTION eventloom_router.migrate(
    name eventloom.identifier, statements text DEFAULT NULL, role text DEFAULT NULL, lock_timeout interval DEFAULT NULL
)
    RETURNS TABLE (tenant text, database text, outcome text, error_code text, message text, duration interval)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
DECLARE
    wanted eventloom_router.migrations;
    result eventloom_router.migration_results;
    pending text[];
BEGIN
    PERFORM eventloom._require_read_committed('migrate'), eventloom_router._warn_irreversible('migrate');
    wanted := eventloom_router._register_migration(name, statements, role, lock_timeout);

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

    -- No retry can help it, and every new database would fail on it. One that others follow keeps its place.
    IF (SELECT bool_and(r.outcome = 'failed') AND bool_or(r.sqlstate = '42601')
        FROM eventloom_router.migration_results r WHERE r.migration = wanted.name)
       AND NOT EXISTS (SELECT FROM eventloom_router.migrations m WHERE m.position > wanted.position) THEN
        PERFORM eventloom_router._forget_migration(wanted.name);
        RAISE WARNING 'migration "%" has a syntax error, and is not kept', wanted.name
            USING HINT = 'Correct it, and call eventloom_router.migrate() with all its arguments.';
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom_router.migrate(eventloom.identifier, text, text, interval) IS
    'Applies a named migration to every database that lacks it, and to future ones, as a role and with a limit on waits for locks.';

CREATE OR REPLACE FUNCTION eventloom_router.migrate(name text, statements text DEFAULT NULL)
    RETURNS TABLE (tenant text, database text, outcome text, error_code text, message text, duration interval)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM eventloom_router.migrate(name::eventloom.identifier, statements, NULL, NULL)
$$;
COMMENT ON FUNCTION eventloom_router.migrate(text, text) IS
    'Applies a named migration to every database that lacks it, and to future ones. Returns a row for each tenant.';

-- The database is named as on its server, because a store needs its marks before add_shard can adopt it.
CREATE OR REPLACE FUNCTION eventloom_router.mark_applied(
    name text, server text, dbname text, statements text DEFAULT NULL, role text DEFAULT NULL
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    migration eventloom_router.migrations;
BEGIN
    PERFORM eventloom._check_name(dbname, 'dbname', 63), eventloom_router._lock_server(server);
    PERFORM eventloom_router._warn_irreversible('mark_applied');
    migration := eventloom_router._register_migration(name, statements, role, NULL);

    -- Once it is recorded, _apply_migration only compares the statements.
    PERFORM eventloom_router._remote(server, eventloom_router._administrative_address(server, dbname, false), ARRAY[
        eventloom_router._protocol_check(),
        format('INSERT INTO eventloom.migrations VALUES (%L, eventloom._migration_digest(%L)) ON CONFLICT DO NOTHING',
               name, migration.statements),
        eventloom_router._keep_text_command(migration)],
        format('SELECT eventloom._apply_migration(%L, %L)', name, migration.statements));

    INSERT INTO eventloom_router.migration_results AS r
    SELECT name, d.database, 'already applied', NULL, NULL, '0', clock_timestamp()
    FROM eventloom_router.databases d WHERE (d.server, d.dbname) = (server, dbname)
    ON CONFLICT ON CONSTRAINT migration_results_pkey DO UPDATE
    SET (outcome, sqlstate, message, duration, finished_at) = (excluded.outcome, NULL, NULL, excluded.duration, excluded.finished_at)
    WHERE r.outcome = 'failed';
    PERFORM eventloom._audit('mark_applied', NULL, jsonb_build_object('name', name, 'server', server, 'dbname', dbname));
END
$$;
COMMENT ON FUNCTION eventloom_router.mark_applied IS
    'Records a migration in a database that has its changes already, without running it. With statements, it may be a new one.';

-- The databases that have it note the withdrawal too, so that rebuilding the router does not bring it back.
CREATE OR REPLACE FUNCTION eventloom_router.withdraw_migration(name text)
    RETURNS TABLE (database text, applied boolean, error_code text, message text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    needs_record boolean := false;
    prepared boolean;
BEGIN
    PERFORM eventloom._check_name(name, 'name', 256), eventloom._require_read_committed('withdraw_migration');
    LOCK eventloom_router.migrations IN SHARE ROW EXCLUSIVE MODE;
    UPDATE eventloom_router.migrations m SET options = m.options || '{"withdrawn": true}' WHERE m.name = name;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('there is no migration "%s"', name);
    END IF;
    PERFORM eventloom_router._warn_irreversible('withdraw_migration');

    FOR database, applied, error_code, message, prepared IN
        SELECT s.database, s.answer::boolean, s.error_code, s.message, d.prepared
        FROM eventloom_router._survey(ARRAY(SELECT d.database FROM eventloom_router.databases d),
            format('SELECT EXISTS (SELECT FROM eventloom.migrations WHERE name = %L)::text', name),
            after => ARRAY[eventloom_router._if_text_is_kept(format(
                'UPDATE eventloom.migrations SET options = coalesce(options, ''{}'') || ''{"withdrawn": true}'' WHERE name = %L', name))]) s
        JOIN eventloom_router.databases d ON d.database = s.database
        ORDER BY 1
    LOOP
        -- A database that was never finished may lack eventloom, or not exist.
        needs_record := needs_record OR coalesce(applied, prepared);
        RETURN NEXT;
    END LOOP;

    DELETE FROM eventloom_router.migration_results r WHERE r.migration = name AND r.outcome = 'failed';
    IF NOT needs_record THEN
        PERFORM eventloom_router._forget_migration(name);
    END IF;
    PERFORM eventloom._audit('withdraw_migration', NULL, jsonb_build_object('name', name));
END
$$;
COMMENT ON FUNCTION eventloom_router.withdraw_migration IS
    'Gives a migration to no more databases. It undoes nothing, and returns which databases have it.';
-- What the databases say of a tenant. Nothing is dropped, opened or created without asking them.

-- For administration that commits elsewhere. Call it outside any block with an exception handler.
CREATE OR REPLACE FUNCTION eventloom_router._warn_irreversible(what text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_warn_irreversible';

-- A row of _server_databases(), which explains the standings.
CREATE TYPE eventloom_router._server_database AS (
    server       text COLLATE "C",
    dbname       text,
    database     text COLLATE "C",
    dedicated_to text COLLATE "C",
    standing     text,
    fleet        text,
    router       text,
    encoding     text,
    prepared     boolean,
    error_code   text,
    error        text
);

-- A tenant in one database; or, with an error and no tenant, a database or a server that could not be asked.
CREATE TYPE eventloom_router._copy AS (
    tenant      text COLLATE "C",
    server      text COLLATE "C",
    database    text COLLATE "C",
    standing    text,
    state       text,     -- NULL in a dedicated database that does not have its tenant yet
    live        boolean,
    head        bigint,
    has_data    boolean,  -- whether anything is left to delete
    move_id     uuid,
    phase       text,
    peer        text COLLATE "C",
    replicating boolean,
    decision    jsonb,
    error_code  text,
    error       text
);

-- A remote command that leaves the copies in a setting. The database may have 0.1.0's schema, or no eventloom yet.
CREATE OR REPLACE FUNCTION eventloom_router._copies_command(tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DO %L', format($command$
        DECLARE
            copies json[];
            moves jsonb;
            heads jsonb;
        BEGIN
            SET LOCAL jit = off;
            IF to_regclass('eventloom.tenant_moves') IS NOT NULL THEN
                SELECT jsonb_object_agg(t.tenant, jsonb_build_object('move_id', t.move_id, 'phase', t.phase, 'peer', t.peer, 'replicating',
                           t.tenant IN (SELECT s.tenant FROM eventloom._move_slots s)
                           OR name IN (SELECT p.pubname FROM pg_publication p)
                           OR name IN (SELECT s.subname FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
                                       WHERE d.datname = current_database())))
                INTO moves FROM eventloom.tenant_moves t, eventloom._replication_name(t.move_id) name WHERE %1$s;
            END IF;
            IF to_regclass('eventloom.log_starts') IS NOT NULL THEN
                SELECT jsonb_object_agg(t.tenant, eventloom._head(t.tenant)) INTO heads FROM eventloom.tenants t WHERE %1$s;
            END IF;
            IF to_regclass('eventloom.tenants') IS NOT NULL THEN
                copies := ARRAY(
                    SELECT to_json(coalesce(moves -> t.tenant, '{"replicating": false}') || jsonb_build_object(
                        'tenant', t.tenant, 'state', t.state, 'live', live, 'head', head, 'decision', to_jsonb(d),
                        'has_data', CASE WHEN live OR head > 0 OR moves -> t.tenant ->> 'phase' IN ('receiving', 'ready') THEN true
                                         ELSE EXISTS (SELECT FROM eventloom.checkpoints c WHERE c.tenant = t.tenant)
                                           OR EXISTS (SELECT FROM eventloom._has_protected_rows(t.tenant)) END))
                    FROM eventloom.tenants t
                    CROSS JOIN LATERAL (SELECT t.state IN ('provisioning', 'active', 'suspended')) l (live)
                    CROSS JOIN LATERAL (SELECT coalesce((heads -> t.tenant)::bigint, (
                        SELECT e.tenant_offset FROM eventloom.events e WHERE e.tenant = t.tenant ORDER BY e.tenant_offset DESC LIMIT 1), 0)
                        OFFSET 0) h (head)
                    LEFT JOIN eventloom.retention_decisions d ON d.tenant = t.tenant
                    WHERE %1$s);
            END IF;
            PERFORM set_config('eventloom_router.report', to_json(coalesce(copies, '{}'))::text, true);
        END$command$, CASE WHEN tenant IS NULL THEN 'true' ELSE format('t.tenant = %L', tenant) END))
$$;

-- The copies of one tenant, or of all, in a database that the router need not know.
CREATE OR REPLACE FUNCTION eventloom_router._read_copies(place eventloom_router._server_database, tenant text)
    RETURNS SETOF eventloom_router._copy
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    blank eventloom_router._copy;
BEGIN
    SELECT place.server, place.database, place.standing, false, 0, false, false
    INTO blank.server, blank.database, blank.standing, blank.live, blank.head, blank.has_data, blank.replicating;
    BEGIN
        RETURN QUERY
        SELECT c.* FROM eventloom_router._remote(place.server, eventloom_router._administrative_address(place.server, place.dbname, false),
                ARRAY[eventloom_router._protocol_check(), eventloom_router._copies_command(tenant)],
                'SELECT json_array_elements(current_setting(''eventloom_router.report'')::json)') q,
            jsonb_populate_record(blank, q::jsonb || CASE WHEN place.dedicated_to IS NULL THEN '{}' ELSE '{"has_data": true}' END::jsonb) c;
        IF NOT FOUND AND place.dedicated_to = tenant THEN
            blank.tenant := tenant;
            blank.has_data := true;
            RETURN NEXT blank;
        END IF;
    EXCEPTION WHEN OTHERS THEN
        -- A database whose encoding cannot spell the tenant does not have it.
        IF SQLSTATE <> '22P05' OR tenant IS NULL THEN
            GET STACKED DIAGNOSTICS blank.error = PG_EXCEPTION_DETAIL;
            blank.error := concat_ws(': ', SQLERRM, nullif(blank.error, ''));
            blank.error_code := SQLSTATE;
            RETURN NEXT blank;
        END IF;
    END;
END
$$;

-- The copies of one tenant, or of all, in the whole fleet or among some databases. For one tenant that is a query to each
-- server and each shard: the marks say whose the dedicated databases are, and so do the names that 0.1.0 gave them.
CREATE OR REPLACE FUNCTION eventloom_router._copies(tenant text, among text[] DEFAULT NULL) RETURNS SETOF eventloom_router._copy
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    place eventloom_router._server_database;
    failure eventloom_router._copy;
BEGIN
    FOR place IN
        SELECT * FROM eventloom_router._server_databases(CASE WHEN among IS NOT NULL THEN
            ARRAY(SELECT d.server FROM eventloom_router.databases d WHERE d.database = ANY (among)) END) s
        WHERE s.standing = 'unreachable'
           OR s.standing IN ('known', 'taken', 'found', 'unclaimed') AND (s.dedicated_to = tenant) IS NOT FALSE
              AND (among IS NULL OR s.database = ANY (among) AND s.standing IN ('known', 'taken'))
        ORDER BY s.server, s.database
    LOOP
        IF place.standing IN ('unreachable', 'taken') THEN
            SELECT place.server, place.database, place.standing, coalesce(place.error_code, 'LM009'),
                   coalesce(place.error, format('it is marked as part of the fleet %s', place.fleet))
            INTO failure.server, failure.database, failure.standing, failure.error_code, failure.error;
            RETURN NEXT failure;
        ELSIF place.standing <> 'unclaimed' OR NOT eventloom_router._looks_dedicated(place.dbname)
              OR left(place.dbname, -12) = eventloom_router._dedicated_prefix(tenant) THEN
            RETURN QUERY SELECT * FROM eventloom_router._read_copies(place, coalesce(tenant, place.dedicated_to));
        END IF;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._describe(copy eventloom_router._copy) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat('database "' || copy.database || '" on ', format('server "%s"', copy.server))
$$;

-- The same, for an act that the tenant's having a copy elsewhere would forbid. What does not answer is passed over only if
-- the router has missed nothing, and records nothing of the tenant there.
CREATE OR REPLACE FUNCTION eventloom_router._all_copies(tenant text, among text[] DEFAULT NULL) RETURNS eventloom_router._copy[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    copies eventloom_router._copy[] := ARRAY(SELECT c FROM eventloom_router._copies(tenant, among) c);
    failure eventloom_router._copy;
BEGIN
    FOR failure IN SELECT * FROM unnest(copies) c WHERE c.error IS NOT NULL LOOP
        IF among IS NOT NULL OR NOT eventloom_router._is_current() OR EXISTS (
            SELECT FROM eventloom_router.databases d
            WHERE d.server = failure.server AND (d.database = failure.database) IS NOT FALSE
              AND d.database IN (SELECT p.database FROM eventloom_router.placements p WHERE p.tenant = tenant
                                 UNION ALL SELECT o.database FROM eventloom_router.old_copies o WHERE o.tenant = tenant))
        THEN
            RAISE USING ERRCODE = failure.error_code,
                MESSAGE = format('%s may hold %s, and could not be asked: %s', eventloom_router._describe(failure),
                                 coalesce('tenant "' || tenant || '"', 'the same tenants'), failure.error),
                HINT = 'Call again when it answers. After a restore or a failover, also call eventloom_router.reconcile().';
        END IF;
        RAISE WARNING '% could not be asked', eventloom_router._describe(failure) USING DETAIL = failure.error;
    END LOOP;
    RETURN ARRAY(SELECT c FROM unnest(copies) c WHERE c.error IS NULL);
END
$$;

-- The copies that claim to be the tenant: a live one, a move's fenced source, or its target once the source has handed
-- over. Several are a conflict.
CREATE OR REPLACE FUNCTION eventloom_router._true_copies(copies eventloom_router._copy[]) RETURNS eventloom_router._copy[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT c FROM unnest(copies) c
                 WHERE c.live OR c.state = 'moved' AND (c.phase = 'fenced' OR c.phase = 'ready' AND EXISTS (
                           SELECT FROM unnest(copies) s WHERE (s.move_id, s.phase) = (c.move_id, 'handed_over')))
                 ORDER BY c.database)
$$;

-- The fenced copies that have more events than the true one, which did not come from them. Its database may have been
-- restored from a backup. A move between the two, or keep_copy, gives both one move id; 0.1.0 recorded none.
CREATE OR REPLACE FUNCTION eventloom_router._longer_copies(home eventloom_router._copy, copies eventloom_router._copy[])
    RETURNS eventloom_router._copy[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT c FROM unnest(copies) c
                 WHERE c.state = 'moved' AND c.head > home.head
                   AND (c.move_id IS DISTINCT FROM home.move_id OR home.move_id IS NULL AND home.head = 0)
                 ORDER BY c.head DESC, c.database)
$$;

-- Raises an error that names the copies. `refusal` says what cannot be done.
CREATE OR REPLACE FUNCTION eventloom_router._refuse_stale(refusal text, copies eventloom_router._copy[], code text DEFAULT 'LM009')
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE USING ERRCODE = code, MESSAGE = refusal,
        DETAIL = coalesce((SELECT string_agg(format('In %s it is %s.', eventloom_router._describe(c), coalesce(c.state, 'absent')), ' ')
                           FROM unnest(copies) c), 'No database that was asked has it.'),
        HINT = 'The router''s records may be out of date. Call eventloom_router.reconcile().';
END
$$;

-- Refuses an act that would open the placed copy while the tenant lives elsewhere.
CREATE OR REPLACE FUNCTION eventloom_router._require_no_rival(
    placement eventloom_router.placements, copies eventloom_router._copy[], act text
) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._refuse_stale(format('tenant "%s" cannot be %s: it lives in another database', placement.tenant, act), homes)
    FROM eventloom_router._true_copies(ARRAY(SELECT c FROM unnest(copies) c WHERE c.standing <> 'unclaimed')) homes
    WHERE EXISTS (SELECT FROM unnest(homes) h WHERE h.database <> placement.database)
$$;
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
-- Retention decisions. The router and each copy of a tenant have one, so that it outlasts any of them.
-- The newer counts, except that a hold or a decision to retain is only lifted by one made where it was known.

CREATE OR REPLACE FUNCTION eventloom_router._forbids_deletion(decided eventloom.retention_decisions) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT (decided.decision = 'retain' OR decided.hold_until > clock_timestamp()) IS TRUE
$$;

-- A query for whether a database's audit has the decision, made there or brought there.
CREATE OR REPLACE FUNCTION eventloom_router._decision_known_query(decided eventloom.retention_decisions) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format($query$
        SELECT EXISTS (SELECT FROM eventloom.audit a, jsonb_populate_record(NULL::eventloom.retention_decisions, %L) d
                       WHERE (a.action, a.tenant, a.detail ->> 'decision', a.detail ->> 'reason') = ('decide_retention', d.tenant, d.decision, d.reason)
                         AND (a.detail ->> 'hold_until')::timestamptz IS NOT DISTINCT FROM d.hold_until
                         AND coalesce((a.detail ->> 'decided_at')::timestamptz, a.acted_at) > d.decided_at - interval '1 min')
        $query$, to_jsonb(decided))
$$;

-- A command that stores and audits a decision as it was made, unless the one that it replaces has changed meanwhile.
CREATE OR REPLACE FUNCTION eventloom_router._decision_command(decided eventloom.retention_decisions, replaces jsonb) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format($command$
        WITH stored AS (
            INSERT INTO eventloom.retention_decisions AS d
            SELECT * FROM jsonb_populate_record(NULL::eventloom.retention_decisions, %L)
            ON CONFLICT (tenant) DO UPDATE
            SET (decision, reason, hold_until, decided_by, decided_at)
              = (excluded.decision, excluded.reason, excluded.hold_until, excluded.decided_by, excluded.decided_at)
            WHERE d.decided_at = %L
            RETURNING *)
        SELECT eventloom._audit('decide_retention', s.tenant, to_jsonb(s) - 'tenant')::text FROM stored s
        $command$, to_jsonb(decided), replaces ->> 'decided_at')
$$;

-- Returns whether a database's decision has replaced the router's.
CREATE OR REPLACE FUNCTION eventloom_router._take_decision(tenant text, database text, decision jsonb) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    theirs eventloom.retention_decisions := jsonb_populate_record(NULL::eventloom.retention_decisions, decision);
    ours eventloom.retention_decisions;
    known boolean;
BEGIN
    SELECT * INTO ours FROM eventloom.retention_decisions d WHERE d.tenant = _take_decision.tenant;
    IF decision IS NULL OR theirs.decided_at = ours.decided_at THEN
        RETURN false;
    ELSIF theirs.decided_at < ours.decided_at THEN
        IF eventloom_router._forbids_deletion(ours) OR NOT eventloom_router._forbids_deletion(theirs) THEN
            RETURN false;
        END IF;
        EXECUTE eventloom_router._decision_known_query(theirs) INTO known;
        IF known THEN
            RETURN false;
        END IF;
        RAISE WARNING 'database "%" has a decision to keep tenant "%" that the router did not know of, and it stands', database, tenant
            USING DETAIL = format('%s gave the reason: %s', theirs.decided_by, theirs.reason), HINT = 'To lift it, decide again.';
    ELSIF eventloom_router._forbids_deletion(ours) AND NOT eventloom_router._forbids_deletion(theirs) THEN
        IF NOT (SELECT q::boolean FROM eventloom_router._query(database, eventloom_router._decision_known_query(ours)) q) THEN
            RETURN false;
        END IF;
    END IF;
    PERFORM eventloom._check_triggers('eventloom.retention_decisions', 'INSERT, UPDATE');
    EXECUTE eventloom_router._decision_command(theirs, to_jsonb(ours));
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._pull_decision(tenant text, database text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(eventloom_router._take_decision(tenant, database, q::jsonb))
    FROM eventloom_router._query(database,
             format('SELECT pg_catalog.to_jsonb(d) FROM eventloom.retention_decisions d WHERE tenant = %L', tenant)) q
$$;

-- Brings the router and these copies to one decision, and returns whether any changed. A move's target gets it from the source.
-- A tombstone's decision has been carried out, and does not apply to a tenant that lives again.
CREATE OR REPLACE FUNCTION eventloom_router._share_decision(tenant text, copies eventloom_router._copy[]) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    copy eventloom_router._copy;
    ours eventloom.retention_decisions;
    changed boolean := false;
BEGIN
    copies := ARRAY(SELECT c FROM unnest(copies) c
                    WHERE c.standing = 'known' AND c.state IS NOT NULL AND (c.phase IN ('receiving', 'ready')) IS NOT TRUE
                      AND (c.has_data OR c.state = 'deleted' AND eventloom_router._true_copies(copies) = '{}')
                    ORDER BY (c.decision ->> 'decided_at')::timestamptz);
    FOREACH copy IN ARRAY copies LOOP
        changed := eventloom_router._take_decision(tenant, copy.database, copy.decision) OR changed;
    END LOOP;
    SELECT * INTO ours FROM eventloom.retention_decisions d WHERE d.tenant = _share_decision.tenant;
    FOREACH copy IN ARRAY copies LOOP
        CONTINUE WHEN ours.decided_at IS NOT DISTINCT FROM (copy.decision ->> 'decided_at')::timestamptz;
        PERFORM eventloom_router._query(copy.database, 'SELECT true', ARRAY[eventloom_router._decision_command(ours, copy.decision)]);
        changed := true;
    END LOOP;
    RETURN changed;
END
$$;

-- A step of its own, so that a decision which then stops the deletion stays known here, and can be lifted here.
CREATE OR REPLACE FUNCTION eventloom_router._gather_decision(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_own_transaction();
    SELECT eventloom_router._lock_placement(tenant, '{provisioning, placed, deleting}');
    SELECT eventloom_router._share_decision(tenant, ARRAY(SELECT c FROM eventloom_router._copies(tenant) c));
$$;

-- Waits for the holds that are being made. One that waits for a row could be overtaken by step after step of a deletion.
-- This too is a step of its own: to keep the lock while waiting for the placement could deadlock.
CREATE OR REPLACE FUNCTION eventloom_router._await_holds(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_own_transaction();
    SELECT eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => true);
$$;

CREATE OR REPLACE FUNCTION eventloom_router.decide_retention(tenant text, decision text, reason text, hold_until timestamptz DEFAULT NULL)
    RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    copies eventloom_router._copy[];
BEGIN
    PERFORM eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => false);
    PERFORM eventloom_router._lock_placement(tenant, '{provisioning, placed, deleting}');
    PERFORM eventloom.decide_retention(tenant, decision, reason, hold_until), eventloom_router._warn_irreversible('decide_retention');
    copies := ARRAY(SELECT c FROM eventloom_router._copies(tenant) c);
    PERFORM eventloom_router._share_decision(tenant, copies);
    IF NOT EXISTS (SELECT FROM unnest(copies) c WHERE c.standing = 'known' AND (c.live OR c.state = 'deleted')) THEN
        RAISE WARNING 'the decision has not reached the live copy of tenant "%"', tenant
            USING HINT = 'Call eventloom_router.reconcile() when its database answers.';
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom_router.decide_retention IS
    'Records a retention decision here and with every copy of the tenant, where it outlasts the router.';
-- The shards that are being emptied.

CREATE TABLE eventloom_router.draining_shards (
    shard text COLLATE "C" PRIMARY KEY
);
COMMENT ON TABLE eventloom_router.draining_shards IS 'The shards that take no more tenants.';
SELECT pg_extension_config_dump('eventloom_router.draining_shards', '');
-- Adding shards, and the gate before one more is put in use.

-- Refuses a database that the servers know as something else than this shard. An empty router joins the database's fleet.
CREATE OR REPLACE FUNCTION eventloom_router._check_new_shard(shard text, server text, dbname text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    place eventloom_router._server_database;
    same boolean;
BEGIN
    PERFORM eventloom_router._found_fleet();
    FOR place IN SELECT * FROM eventloom_router._server_databases(CASE WHEN eventloom_router._is_current() THEN ARRAY[server] END) LOOP
        same := (place.server, place.dbname) = (server, dbname);
        IF place.standing = 'unreachable' THEN
            RAISE USING ERRCODE = place.error_code, MESSAGE = format('server "%s" could not be asked: %s', place.server, place.error);
        ELSIF same AND place.dedicated_to IS NOT NULL OR NOT same AND place.standing = 'found' AND place.database = shard THEN
            RAISE unique_violation USING
                MESSAGE = format('database "%s" on server "%s" is in use already, as "%s"', place.dbname, place.server, place.database),
                HINT = 'If the router does not list it, call eventloom_router.reconcile().';
        ELSIF same AND place.standing = 'missing' AND EXISTS (SELECT FROM eventloom_router.placements p WHERE p.database = shard) THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('the database of shard "%s" is gone, and an empty one would not have its tenants', shard),
                HINT = 'Restore it, or call eventloom_router.reconcile().';
        ELSIF same AND place.standing IN ('taken', 'unclaimed', 'foreign') AND place.router IS NOT NULL THEN
            IF NOT EXISTS (SELECT FROM eventloom_router.databases) THEN
                UPDATE eventloom_router.fleet SET id = place.fleet::uuid, incarnation = NULL;
            ELSIF place.router <> current_database() THEN
                RAISE SQLSTATE 'LM009' USING
                    MESSAGE = format('database "%s" belongs to the router in database "%s"', dbname, place.router),
                    HINT = format('If that router is gone, call eventloom_router.reconcile(%L).', ARRAY[place.fleet]);
            END IF;
        END IF;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.add_shard(shard text, server text, dbname text DEFAULT NULL) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    newcomers text[];
    rival eventloom_router._copy;
BEGIN
    dbname := eventloom._check_name(coalesce(dbname, eventloom._check_name(shard, 'shard', 63)), 'dbname', 63);
    PERFORM eventloom._check_name(shard, 'shard', 63), eventloom_router._lock_server(server);
    PERFORM eventloom_router._check_new_shard(shard, server, dbname);
    INSERT INTO eventloom_router.databases VALUES (shard, server, dbname) ON CONFLICT DO NOTHING;
    IF NOT EXISTS (SELECT FROM eventloom_router.databases d
                   WHERE (d.database, d.server, d.dbname) = (shard, server, dbname) AND d.dedicated_to IS NULL) THEN
        RAISE unique_violation USING MESSAGE = format('the name "%s", or that database, is in use already', shard);
    END IF;

    -- Before a store is changed or marked, so that one which is refused stays as it was.
    newcomers := ARRAY(SELECT c.tenant FROM eventloom_router._copies(NULL, ARRAY[shard]) c
                       WHERE c.live AND NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE (p.tenant, p.database) = (c.tenant, shard)));
    IF newcomers <> '{}' THEN
        SELECT c.* INTO rival FROM unnest(eventloom_router._all_copies(NULL)) c
        WHERE c.tenant IN (SELECT unnest(newcomers)) AND c.standing <> 'unclaimed' AND c.database <> shard AND (c.live OR c.phase = 'fenced')
        LIMIT 1;
        rival.tenant := coalesce(rival.tenant, (SELECT min(p.tenant) FROM eventloom_router.placements p WHERE p.tenant IN (SELECT unnest(newcomers))));
        IF rival.tenant IS NOT NULL THEN
            PERFORM eventloom_router._refuse_stale(format('tenant "%s" exists already in another database', rival.tenant),
                                                   ARRAY(SELECT c FROM eventloom_router._copies(rival.tenant) c WHERE c.error IS NULL), '23505');
        END IF;
    END IF;

    PERFORM eventloom_router._warn_irreversible('add_shard'), eventloom_router._prepare_database(shard);
    PERFORM eventloom._audit('add_shard', NULL, jsonb_build_object('shard', shard, 'server', server, 'dbname', dbname));
    RETURN (SELECT count(*)
            FROM eventloom_router._query(shard,
                format('SELECT tenant FROM eventloom.tenants WHERE state = ANY (%L)', eventloom._states('write'))) t (name),
                LATERAL (SELECT eventloom_router._place_existing(t.name, shard, 'placed')
                         WHERE NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE (p.tenant, p.database) = (t.name, shard))) placed);
END
$$;
COMMENT ON FUNCTION eventloom_router.add_shard IS
    'Creates or adopts a database with shared tables. Returns how many tenants it found there and placed.';

CREATE OR REPLACE VIEW eventloom_router.shards WITH (security_invoker) AS
SELECT d.database AS shard, d.server, d.dbname,
       (SELECT count(*) FROM eventloom_router.placements p WHERE p.database = d.database) AS tenants
FROM eventloom_router.databases d WHERE d.dedicated_to IS NULL;
COMMENT ON VIEW eventloom_router.shards IS 'The databases with shared tables, and how many tenants each has.';

CREATE OR REPLACE FUNCTION eventloom_router._require_shard(shard text) RETURNS text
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

CREATE OR REPLACE FUNCTION eventloom_router.shard_readiness(shard text, shards integer) RETURNS eventloom.shard_report
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_populate_record(NULL::eventloom.shard_report, report::jsonb)
    FROM eventloom_router._query(eventloom_router._require_shard(shard),
                                 format('SELECT pg_catalog.to_jsonb(eventloom.shard_readiness(%L))', shards)) report
$$;
COMMENT ON FUNCTION eventloom_router.shard_readiness IS 'Runs eventloom.shard_readiness on a shard.';

-- Returns the verdict of a report on the shard that is from the last 24 hours and for enough shards.
CREATE OR REPLACE FUNCTION eventloom_router._require_report(shard text, shards bigint) RETURNS jsonb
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
CREATE OR REPLACE FUNCTION eventloom_router._check_spread(tenant text, shard text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    source text := (SELECT p.database FROM eventloom_router.placements p WHERE p.tenant = tenant);
    in_use text[];
BEGIN
    PERFORM eventloom_router._require_open_shard(shard);
    IF NOT eventloom_router._is_draining(source) AND NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE p.database = shard) THEN
        in_use := ARRAY(SELECT s.shard FROM eventloom_router.shards s
                        WHERE s.tenants > (s.shard IS NOT DISTINCT FROM source)::int AND NOT eventloom_router._is_draining(s.shard)
                        ORDER BY s.shard IS DISTINCT FROM source, s.tenants DESC, s.shard);
        IF in_use <> '{}' THEN
            PERFORM eventloom_router._require_report(in_use[1], cardinality(in_use) + 1);
        END IF;
    END IF;
END
$$;

-- The least filled of the shards in use. Those in `avoid` come last.
CREATE OR REPLACE FUNCTION eventloom_router._default_shard(avoid text[] DEFAULT '{}') RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_shard(coalesce(
        (SELECT s.shard FROM eventloom_router.shards s
         ORDER BY eventloom_router._is_draining(s.shard), s.shard = ANY (avoid), s.tenants = 0, s.tenants, s.shard LIMIT 1), '?'))
$$;
-- Placing new tenants. A placement is committed before anything is made for it, so that a
-- rerun finds it. Procedures that commit can be neither SECURITY DEFINER nor pin search_path.

-- A step acts in another database, where a rollback here undoes nothing, so what it acts on must be committed.
-- The procedures see to that with COMMIT. Administrators can call the steps without them.
CREATE OR REPLACE FUNCTION eventloom_router._require_own_transaction() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        RAISE active_sql_transaction USING
            MESSAGE = 'a step of the router''s administration cannot follow a write in the same transaction',
            HINT = 'Call the public procedure, outside a transaction block.';
    END IF;
END
$$;

-- Raises LM005 unless the tenant is placed. The lock keeps other administration of the tenant waiting.
CREATE OR REPLACE FUNCTION eventloom_router._lock_placement(tenant text, states text[] DEFAULT '{placed}')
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

CREATE OR REPLACE FUNCTION eventloom_router._refuse_unplaced(tenant text, state text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE SQLSTATE 'LM005' USING
        MESSAGE = format('tenant "%s" is not active: it is %s', tenant, coalesce(state, 'not placed in any database')),
        HINT = CASE state WHEN 'deleting' THEN 'An administrator can finish that with eventloom_router.delete_tenant().'
                          ELSE 'An administrator can call eventloom_router.create_tenant() or provision_tenant().' END;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._place(tenant text, database text, state text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.tenants VALUES (tenant, 'moved') ON CONFLICT DO NOTHING;
    PERFORM eventloom._require_state(tenant, eventloom._states('grant'));
    INSERT INTO eventloom_router.placements SELECT tenant, database, state
    WHERE EXISTS (SELECT FROM eventloom.tenants t WHERE t.tenant = tenant AND t.state = 'moved')
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RAISE unique_violation USING MESSAGE = format('tenant "%s" exists already in another database', tenant);
    END IF;
    PERFORM eventloom._audit('place_tenant', tenant, jsonb_build_object('database', database));
END
$$;

-- For a tenant that lives in the database. The router may have deleted it since, and it was imported again.
CREATE OR REPLACE FUNCTION eventloom_router._place_existing(tenant text, database text, state text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._receive_tenant(t.tenant, 'moved', 'place_tenant') FROM eventloom.tenants t
    WHERE t.tenant = _place_existing.tenant AND t.state = 'deleted';
    SELECT eventloom_router._place(tenant, database, state);
$$;

-- Refuses to place a tenant that any database has. Only a live copy in `allowed`, which are recorded databases, is no
-- obstacle: that database is returned. Nor is a tombstone, or an old copy that the router knows of.
CREATE OR REPLACE FUNCTION eventloom_router._check_absent(tenant text, copies eventloom_router._copy[], allowed text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    homes eventloom_router._copy[] := eventloom_router._true_copies(copies);
    home eventloom_router._copy := homes[1];
BEGIN
    IF cardinality(homes) = 1 AND home.live AND home.standing = 'known' AND home.database = ANY (allowed) THEN
        RETURN home.database;
    ELSIF cardinality(homes) > 0 OR EXISTS (
        SELECT FROM unnest(copies) c
        WHERE c.has_data AND c.state IS NOT NULL
          AND NOT EXISTS (SELECT FROM eventloom_router.old_copies o WHERE (o.tenant, o.database) = (tenant, c.database)))
    THEN
        PERFORM eventloom_router._refuse_stale(format('tenant "%s" exists already', tenant), copies, '23505');
    END IF;
    RETURN NULL;
END
$$;

-- The same for a tenant that is to be created, which a tombstone forbids too.
CREATE OR REPLACE FUNCTION eventloom_router._check_new_tenant(tenant text, allowed text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    copies eventloom_router._copy[] := eventloom_router._all_copies(tenant);
BEGIN
    IF eventloom_router._true_copies(copies) = '{}' AND EXISTS (SELECT FROM unnest(copies) c WHERE c.state = 'deleted') THEN
        RAISE SQLSTATE 'LM005' USING MESSAGE = format('tenant "%s" is not active: it is deleted', tenant);
    END IF;
    RETURN eventloom_router._check_absent(tenant, copies, allowed);
END
$$;

-- On a shard, which is chosen if NULL; or, given a server, in a database of its own.
CREATE OR REPLACE FUNCTION eventloom_router._reserve_tenant(tenant text, dedicated boolean, place text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placed eventloom_router.databases;
    home text;
    old text[] := ARRAY(SELECT o.database FROM eventloom_router.old_copies o WHERE o.tenant = tenant);
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_given(dedicated, 'dedicated');
    SELECT d.* INTO placed FROM eventloom_router.placements p JOIN eventloom_router.databases d USING (database)
    WHERE p.tenant = tenant;
    IF FOUND THEN
        IF (placed.dedicated_to IS NOT NULL) <> dedicated
           OR place <> (CASE WHEN dedicated THEN placed.server ELSE placed.database END) THEN
            RAISE unique_violation USING
                MESSAGE = format('tenant "%s" exists already, in database "%s"', tenant, placed.database),
                HINT = 'eventloom_router.move_tenant() changes its place.';
        END IF;
        PERFORM eventloom_router._check_new_tenant(tenant, ARRAY[placed.database])
        FROM eventloom_router.placements p WHERE p.tenant = tenant AND p.state = 'provisioning';
    ELSIF dedicated THEN
        PERFORM eventloom._check_name(place, 'server', 63), eventloom_router._check_new_tenant(tenant, '{}');
        PERFORM eventloom_router._place(tenant, eventloom_router._reserve_database(tenant, place), 'provisioning');
    ELSE
        PERFORM eventloom_router._require_shard(place) WHERE place IS NOT NULL;
        home := eventloom_router._check_new_tenant(tenant, ARRAY(
            SELECT d.database FROM eventloom_router.databases d WHERE d.dedicated_to IS NULL AND (d.database = place) IS NOT FALSE));
        IF home IS NOT NULL THEN
            PERFORM eventloom_router._place_existing(tenant, home, 'provisioning');
        ELSE
            place := coalesce(place, eventloom_router._default_shard(old));
            IF place = ANY (old) THEN
                RAISE SQLSTATE 'LM009' USING
                    MESSAGE = format('shard "%s" has an old copy of tenant "%s", which may be all that is left of it', place, tenant),
                    HINT = 'Open that with eventloom_router.keep_copy(), or choose another shard, or call provision_tenant().';
            END IF;
            PERFORM eventloom_router._check_spread(tenant, place), eventloom_router._place(tenant, place, 'provisioning');
        END IF;
    END IF;
    IF placed.database IS NULL AND home IS NULL AND old <> '{}' THEN
        RAISE WARNING 'tenant "%" starts empty, although it has old copies', tenant
            USING HINT = 'Restore its export with eventloom_router.restore_tenant(), or open an old copy with keep_copy().';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._finish_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements;
BEGIN
    PERFORM eventloom_router._require_own_transaction();
    placement := eventloom_router._lock_placement(tenant, '{provisioning, placed}');
    IF placement.state = 'provisioning' THEN
        -- The databases were asked when it was reserved, but that may have been before a dump.
        PERFORM eventloom_router._check_new_tenant(tenant, ARRAY[placement.database]) WHERE NOT eventloom_router._is_current();
        PERFORM eventloom_router._prepare_database(d.database)
        FROM eventloom_router.databases d WHERE d.database = placement.database AND NOT d.prepared;
        -- A tenant that has been suspended there stays so. What is left of a discarded copy is used again.
        PERFORM eventloom_router._query(placement.database,
            format('SELECT eventloom.activate_tenant(tenant) FROM eventloom.tenants WHERE tenant = %L AND state <> ''suspended''', tenant),
            after => ARRAY[
                format('SELECT eventloom.create_tenant(%1$L) WHERE NOT EXISTS (SELECT FROM eventloom.tenants WHERE tenant = %1$L)', tenant),
                format('SELECT eventloom._set_state(tenant, ''provisioning'', ''create_tenant'') FROM eventloom.tenants
                        WHERE tenant = %1$L AND state = ''moved'' AND NOT EXISTS (SELECT FROM eventloom.events WHERE tenant = %1$L) %2$s',
                       tenant, CASE WHEN eventloom_router._has_archive(placement.database) THEN 'AND eventloom._head(tenant) = 0' END)]);
        UPDATE eventloom_router.placements p SET state = 'placed' WHERE p.tenant = tenant;
    END IF;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.create_tenant(tenant text, shard text DEFAULT NULL)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom_router._reserve_tenant(tenant, false, shard);
    COMMIT;
    PERFORM eventloom_router._finish_tenant(tenant);
END
$$;
COMMENT ON PROCEDURE eventloom_router.create_tenant IS
    'Adds a tenant in shared tables, by default on the least filled of the shards in use. It can be run again.';

CREATE OR REPLACE PROCEDURE eventloom_router.provision_tenant(tenant text, server text)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom_router._reserve_tenant(tenant, true, server);
    COMMIT;
    PERFORM eventloom_router._finish_tenant(tenant);
END
$$;
COMMENT ON PROCEDURE eventloom_router.provision_tenant IS
    'Adds a tenant in a new database of its own: creates, migrates, validates, activates. It can be run again.';
-- The first half of a move: comparing the two sides, and copying while the tenant keeps writing.
--
-- Each function takes the move's row and returns it as it is to be stored. Its `progress` has
--   method      "replication", or "fence" if everything is copied behind the fence
--   replicated  the tables that replication carries, and `fenced` the others
--   marker      the last marker sent, `sent_at` when, and `round_trip` how long the one before took
--   stepped_at  when the last step ended
--   rows_left   whether protected rows stay;  error  why the move was refused;  and counts of what went wrong.

CREATE OR REPLACE FUNCTION eventloom_router._ask(move eventloom_router.moves, database text, function name, VARIADIC arguments text[] DEFAULT '{}')
    RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._call(database, function, VARIADIC ARRAY[move.tenant, move.move_id::text] || arguments)
$$;

CREATE OR REPLACE FUNCTION eventloom_router._move_tables(move eventloom_router.moves, kind text) RETURNS text[]
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT jsonb_array_elements_text(move.progress -> kind))
$$;

-- How long routed calls wait for the source, which bounds the waits of a move too.
CREATE OR REPLACE FUNCTION eventloom_router._patience(move eventloom_router.moves) RETURNS interval
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT make_interval(secs => s.timeout_seconds)
    FROM eventloom_router.databases d JOIN eventloom_router.servers s USING (server) WHERE d.database = move.source
$$;

CREATE OR REPLACE FUNCTION eventloom_router._refuse_move(
    INOUT move eventloom_router.moves, code text, cause text, detail text, hint text
)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    move.phase := 'refused';
    move.progress := move.progress || jsonb_build_object('error', jsonb_build_object(
        'code', code, 'message', format('tenant "%s" cannot move to "%s": %s', move.tenant, move.target, cause),
        'detail', detail, 'hint', hint));
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._refuse_rows(INOUT move eventloom_router.moves, code text, cause text, detail text)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._refuse_move(move, code, cause, coalesce(nullif(detail, ''), 'The target does not take a row of the tenant.'),
                                         'Change that row, or the target, and move again.')
$$;

CREATE OR REPLACE FUNCTION eventloom_router._start_over(INOUT move eventloom_router.moves, cause text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    restarts CONSTANT integer := coalesce((move.progress -> 'restarts')::integer, 0) + 1;
BEGIN
    IF restarts > 3 THEN
        move := eventloom_router._refuse_move(move, 'LM009', cause, 'The copy was started four times.',
            'Move it at a time when its tables are not being altered or truncated.');
    ELSE
        RAISE NOTICE 'the copy of tenant "%" starts again: %', move.tenant, cause;
        move.phase := 'preparing';
        move.progress := move.progress || jsonb_build_object('restarts', restarts);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._differences(source jsonb, target jsonb) RETURNS text[]
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(format('%s is %s in the source, and %s in the target', key,
                            coalesce(s.value, 'missing'), coalesce(t.value, 'missing')) ORDER BY key COLLATE "C")
    FROM jsonb_each_text(source) s FULL JOIN jsonb_each_text(target) t USING (key)
    WHERE s.value IS DISTINCT FROM t.value
      -- A missing table is named, and not each of its columns too.
      AND NOT EXISTS (SELECT FROM jsonb_object_keys(source || target) k
                      WHERE key ^@ (regexp_replace(k, '^table', 'column') || '.') AND NOT (source ? k AND target ? k))
$$;

CREATE OR REPLACE FUNCTION eventloom_router._copy_behind_fence(INOUT move eventloom_router.moves, cause text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE NOTICE 'tenant "%" is copied behind the fence, so its writes pause for the whole copy: %', move.tenant, cause;
    move.progress := move.progress || jsonb_build_object('method', 'fence', 'replicated', '[]'::jsonb,
                                                         'fenced', (move.progress -> 'replicated') || (move.progress -> 'fenced'));
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._prepare_move(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rows_left CONSTANT text := coalesce(move.progress ->> 'rows_left', 'false');
    source jsonb;
    target jsonb;
    differences text[];
    slow record;
    obstacle text;
    detail text;
    hint text;
BEGIN
    PERFORM eventloom_router._prepare_database(move.target)
    FROM eventloom_router.databases d WHERE d.database = move.target AND NOT d.prepared;
    BEGIN
        PERFORM eventloom_router._require_mover(move.target);
        target := eventloom_router._call(move.target, '_offer_to_receive', move.tenant, rows_left)::jsonb;
    EXCEPTION WHEN SQLSTATE 'LM009' OR object_not_in_prerequisite_state THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
        move := eventloom_router._refuse_move(move, SQLSTATE, SQLERRM, detail, hint);
        RETURN;
    END;
    source := eventloom_router._ask(move, move.source, '_begin_sending', move.target, rows_left)::jsonb;
    differences := eventloom_router._differences(source -> 'store', target -> 'store');
    IF differences IS NOT NULL THEN
        move := eventloom_router._refuse_move(move, 'LM009', differences[1],
            format(E'The two databases differ in %s ways:\n%s', cardinality(differences), array_to_string(differences[:50], E'\n')),
            'Make them alike with eventloom_router.migrate(), and move again.');
        RETURN;
    END IF;
    BEGIN
        PERFORM eventloom_router._ask(move, move.target, '_begin_receiving', move.source, rows_left, target ->> 'fingerprint');
    EXCEPTION WHEN SQLSTATE 'LM009' THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
        move := eventloom_router._refuse_move(move, SQLSTATE, SQLERRM, detail, hint);
        RETURN;
    END;
    DELETE FROM eventloom_router.old_copies c WHERE (c.tenant, c.database) = (move.tenant, move.target);
    IF source ->> 'unprotected' IS NOT NULL THEN
        RAISE WARNING 'the rows of % stay behind, because they are not protected', source ->> 'unprotected'
            USING DETAIL = 'Handlers write these tables, or they are captured. The tenant''s events and checkpoints move.',
                  HINT = 'Copy the rows, or replay the projections in the target. A table that is protected moves with its tenant.';
    END IF;

    SELECT coalesce(jsonb_agg(key) FILTER (WHERE why IS NULL), '[]') AS replicated,
           coalesce(jsonb_object_agg(key, why) FILTER (WHERE why IS NOT NULL), '{}') AS tables INTO slow
    FROM jsonb_each_text(source -> 'tables'), coalesce(value, target -> 'tables' ->> key) why;
    move.progress := jsonb_build_object(
        'rows_left', rows_left::boolean, 'restarts', coalesce(move.progress -> 'restarts', '0'), 'method', 'replication',
        'replicated', slow.replicated, 'fenced', ARRAY(SELECT jsonb_object_keys(slow.tables)));
    obstacle := coalesce(source ->> 'obstacle', target ->> 'obstacle', slow.tables ->> 'eventloom.move_markers');
    IF obstacle IS NOT NULL THEN
        move := eventloom_router._copy_behind_fence(move, obstacle);
    ELSE
        FOR slow IN SELECT * FROM jsonb_each_text(slow.tables) LOOP
            RAISE NOTICE '% is copied behind the fence, which makes the pause longer: %', slow.key, slow.value;
        END LOOP;
    END IF;
    move.phase := 'clearing';
    move.copied := 0;
END
$$;

-- Leaves a connection open whose statements the other server neither logs nor shows. Returns that server's version.
CREATE OR REPLACE FUNCTION eventloom_router._connect_unlogged(server text, address text) RETURNS integer
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM eventloom_router._converse(server, address, ARRAY[$settings$
        SELECT count(set_config(name, value, false)) FROM (VALUES
            ('log_statement', 'none'), ('log_min_error_statement', 'panic'), ('log_min_duration_statement', '-1'),
            ('log_min_duration_sample', '-1'), ('log_transaction_sample_rate', '0'), ('track_activities', 'off'),
            ('debug_print_parse', 'off'), ('debug_print_rewritten', 'off'), ('debug_print_plan', 'off'),
            ('pg_stat_statements.track', 'none')) s (name, value)$settings$], NULL);
    SELECT eventloom_router._exchange('SHOW server_version_num')::integer;
$$;

-- Makes the disabled subscription. It holds the source's password, so it is sent from credentials.c.
CREATE OR REPLACE FUNCTION eventloom_router._create_subscription(
    target_server text, target_address text, source_server text, source_address text, name text
) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_create_subscription';

-- The slot exists by now.
CREATE OR REPLACE FUNCTION eventloom_router._subscribe(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sync_slots text := eventloom_router._call(move.target, '_sync_slots', move.tenant);
BEGIN
    IF sync_slots IS NULL THEN
        BEGIN
            PERFORM eventloom_router._create_subscription(
                target.server, eventloom_router._administrative_address(target.server, target.dbname, false),
                source.server, eventloom_router._address(source.server, source.dbname, s.timeout_seconds),
                eventloom._replication_name(move.move_id))
            FROM eventloom_router.databases source JOIN eventloom_router.servers s USING (server), eventloom_router.databases target
            WHERE source.database = move.source AND target.database = move.target;
        EXCEPTION WHEN connection_failure THEN
            -- If either side is down, these raise that.
            PERFORM eventloom_router._call(move.target, '_drop_replication', move.tenant),
                    eventloom_router._call(move.source, '_drop_replication', move.tenant);
            move := eventloom_router._copy_behind_fence(move, 'the target cannot connect to the source at the router''s address for it');
            move.phase := 'switching';
            RETURN;
        END;
        sync_slots := eventloom_router._call(move.target, '_sync_slots', move.tenant);
    END IF;

    -- Recorded first, so that the source alone can remove them.
    PERFORM eventloom_router._ask(move, move.source, '_note_sync_slots', sync_slots);
    IF NOT (move.progress -> 'rows_left')::boolean THEN
        PERFORM eventloom_router._call(move.target, '_follow_sequences',
            eventloom_router._call(move.source, '_sequence_positions', VARIADIC '{}'), 'true');
    END IF;
    move := eventloom_router._send_marker(move);
    PERFORM eventloom_router._ask(move, move.target, '_follow_source');
    move.phase := 'copying';
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._send_marker(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    move.progress := move.progress || jsonb_build_object('marker', eventloom_router._ask(move, move.source, '_send_marker'),
                                                         'sent_at', extract(epoch FROM clock_timestamp()));
END
$$;

-- Copies tables through the router, in pieces of about 4 MB.
CREATE OR REPLACE FUNCTION eventloom_router._copy_tables(move eventloom_router.moves, names text[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    piece text[] := '{}'::text[];
    bytes bigint := 0;
    first boolean := true;
    next text;
BEGIN
    FOR next IN SELECT * FROM eventloom_router._query(move.source, format('SELECT * FROM eventloom._send_rows(%L, %L)', move.tenant, names)) LOOP
        piece := array_append(piece, next);
        bytes := bytes + octet_length(next);
        IF bytes > 4000000 THEN
            PERFORM eventloom_router._ask(move, move.target, '_receive_rows', names::text, first::text, piece::text);
            piece := '{}';
            bytes := 0;
            first := false;
        END IF;
    END LOOP;
    PERFORM eventloom_router._ask(move, move.target, '_receive_rows', names::text, first::text, piece::text);
END
$$;

-- A subscription leaves its error only in the server's log. Copying the protected rows directly meets it again, here.
CREATE OR REPLACE FUNCTION eventloom_router._explain_stop(INOUT move eventloom_router.moves, pending jsonb)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    detail text;
BEGIN
    PERFORM eventloom_router._call(move.target, '_drop_replication', move.tenant);
    PERFORM eventloom_router._copy_tables(move, ARRAY(
        SELECT name FROM unnest(eventloom_router._move_tables(move, 'replicated')) name WHERE NOT name ^@ 'eventloom.'));
    move := eventloom_router._refuse_move(move, 'LM009', 'its subscription keeps failing',
        format('The tables that were not yet copied: %s.', pending), 'The target''s server log has the error.');
EXCEPTION WHEN integrity_constraint_violation OR data_exception THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    move := eventloom_router._refuse_rows(move, SQLSTATE, SQLERRM, detail);
END
$$;

-- Why the copy must start again, or NULL.
CREATE OR REPLACE FUNCTION eventloom_router._copy_fault(move eventloom_router.moves) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(eventloom_router._ask(move, move.source, '_sending_fault', tables), eventloom_router._ask(move, move.target, '_receiving_fault', tables))
    FROM CAST(jsonb_array_length(move.progress -> 'replicated') AS text) tables
$$;

-- Acts on what the target has said of the marker. The fence comes when a marker is quick, or no quicker than the last.
CREATE OR REPLACE FUNCTION eventloom_router._follow_copy(INOUT move eventloom_router.moves, report jsonb)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    now CONSTANT numeric := extract(epoch FROM clock_timestamp());
    round_trip CONSTANT numeric := now - (move.progress -> 'sent_at')::numeric;
    fault text;
    detail text;
BEGIN
    IF (report -> 'head')::bigint / 100000 > move.copied / 100000 THEN
        RAISE NOTICE 'copied % events', report -> 'head';
    END IF;
    move.copied := (report -> 'head')::bigint;
    IF report ->> 'state' <> 'idle' THEN
        move.progress := move.progress - 'idle_since';
    END IF;

    -- Each table is copied as of its own moment, so the rows fit together only from the first marker that is sent after
    -- the copy. With tables still to come, they are checked at the fence.
    IF report ->> 'state' = 'arrived' AND move.phase = 'catching_up' AND NOT move.progress ? 'round_trip'
       AND NOT (move.progress -> 'rows_left')::boolean AND move.progress -> 'fenced' = '[]' THEN
        PERFORM eventloom_router._call(move.target, '_check_copy', move.tenant);
    END IF;

    IF report ->> 'state' = 'arrived' AND move.phase = 'copying' THEN
        fault := eventloom_router._copy_fault(move);
        move.phase := 'catching_up';
        move.progress := move.progress - '{stops, round_trip}'::text[];
        move := eventloom_router._send_marker(move);
    ELSIF report ->> 'state' = 'arrived' AND (round_trip < 0.1 OR round_trip >= (move.progress -> 'round_trip')::numeric) THEN
        move.phase := 'switching';
    ELSIF report ->> 'state' = 'arrived' THEN
        move.progress := move.progress || jsonb_build_object('round_trip', round_trip);
        move := eventloom_router._send_marker(move);
    ELSIF report ->> 'state' <> 'waiting' THEN
        fault := eventloom_router._copy_fault(move);
        IF fault IS NOT NULL THEN
            NULL;
        ELSIF report ->> 'state' = 'idle' THEN
            move.progress := jsonb_build_object('idle_since', now) || move.progress;
            IF now - (move.progress -> 'idle_since')::numeric > 60 THEN
                move := eventloom_router._refuse_move(move, '53400', 'the target has started no replication worker for a minute',
                    format('The tables that were not yet copied: %s.', report -> 'pending'),
                    'Raise its max_worker_processes and max_logical_replication_workers. Its server log has the cause.');
            END IF;
        ELSIF coalesce((move.progress -> 'stops')::integer, 0) < 2 THEN
            -- A lost connection or a deadlock stops it too.
            move.progress := move.progress || jsonb_build_object('stops', coalesce((move.progress -> 'stops')::integer, 0) + 1);
            PERFORM eventloom_router._ask(move, move.target, '_follow_source');
        ELSE
            move := eventloom_router._explain_stop(move, report -> 'pending');
        END IF;
    END IF;
    IF fault IS NOT NULL THEN
        move := eventloom_router._start_over(move, fault);
    END IF;
EXCEPTION WHEN integrity_constraint_violation THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    move := eventloom_router._refuse_rows(move, SQLSTATE, SQLERRM, detail);
END
$$;
-- Giving a move up, and removing what a move has needed.

-- Removes a move's slots, publication or subscription from one database, and puts its replica identities back.
CREATE OR REPLACE FUNCTION eventloom_router._tidy(move eventloom_router.moves, database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    more boolean := eventloom_router._query(database, 'SELECT EXISTS (TABLE eventloom.widened_identities)',
                                            after => ARRAY[format('SELECT eventloom._end_replication(%L)', move.tenant)])::boolean;
BEGIN
    WHILE more LOOP
        more := eventloom_router._query(database, 'SELECT eventloom._narrow_identity()')::boolean;
    END LOOP;
END
$$;

-- A move of 0.1.0 kept no record in its databases, so all are asked before one of its copies is opened.
CREATE OR REPLACE FUNCTION eventloom_router._open_old_copy(move eventloom_router.moves, database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    homes eventloom_router._copy[];
BEGIN
    IF eventloom_router._call(database, '_require_state', move.tenant, eventloom._states('decide')::text) = 'moved' THEN
        homes := eventloom_router._true_copies(eventloom_router._all_copies(move.tenant));
        IF cardinality(homes) > 0 THEN
            PERFORM eventloom_router._refuse_stale(
                format('the router''s record of the move of tenant "%s" is out of date', move.tenant), homes);
        END IF;
        PERFORM eventloom_router._call(database, '_unfence', move.tenant, move.tenant_state);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._undo_old_move(move eventloom_router.moves) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF move.phase = 'switching' THEN
        PERFORM eventloom_router._open_old_copy(move, move.source);
    END IF;
    PERFORM eventloom_router._require_source(move.tenant, move.source);
END
$$;

-- It needs only the source, so it works while the target is down. Returns whether the target has a copy from the move.
CREATE OR REPLACE FUNCTION eventloom_router._roll_back(move eventloom_router.moves) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    outcome text;
    has_copy boolean := true;
BEGIN
    IF move.move_id IS NOT NULL THEN
        outcome := eventloom_router._ask(move, move.source, '_keep_tenant');
    ELSIF move.phase IN ('activating', 'finishing') THEN
        outcome := 'handed_over';
    ELSE
        PERFORM eventloom_router._undo_old_move(move);
        outcome := 'kept';
    END IF;
    IF outcome = 'handed_over' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the move of tenant "%s" has switched to its target, and cannot be aborted', move.tenant),
            HINT = 'Finish it with eventloom_router.move_tenant(), then move the tenant back.';
    ELSIF outcome IS NULL OR move.phase IN ('activating', 'finishing') THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the router''s record of the move of tenant "%s" is out of date', move.tenant),
            HINT = 'Call eventloom_router.reconcile().';
    END IF;

    IF move.move_id IS NOT NULL THEN
        BEGIN
            has_copy := EXISTS (SELECT FROM eventloom_router.databases d WHERE d.database = move.target AND d.prepared);
            has_copy := CASE WHEN has_copy THEN eventloom_router._ask(move, move.target, '_abandon_move')::boolean ELSE false END;
        EXCEPTION
            WHEN undefined_function OR object_not_in_prerequisite_state THEN
                has_copy := false;  -- its version could not begin the move
            WHEN connection_exception OR operator_intervention THEN
                RAISE WARNING 'database "%" cannot be reached, and may still have the subscription of the move', move.target
                    USING HINT = 'Call eventloom_router.delete_old_copies() when it is back.';
        END;
        PERFORM eventloom_router._tidy(move, move.source);
    END IF;
    INSERT INTO eventloom_router.old_copies
    SELECT move.tenant, d.database FROM eventloom_router.databases d
    WHERE d.database = move.target AND (has_copy OR d.dedicated_to IS NOT NULL) ON CONFLICT DO NOTHING;
    DELETE FROM eventloom_router.moves m WHERE m.tenant = move.tenant;
    PERFORM eventloom._audit('abort_move', move.tenant,
        jsonb_strip_nulls(jsonb_build_object('target', move.target, 'sqlstate', move.progress -> 'error' -> 'code')));
    RETURN has_copy;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.abort_move(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom_router._lock_placement(tenant), eventloom_router._warn_irreversible('abort_move');
    PERFORM eventloom_router._roll_back(m) FROM eventloom_router.moves m WHERE m.tenant = tenant;
END
$$;
COMMENT ON FUNCTION eventloom_router.abort_move IS 'Gives up an interrupted move. The tenant stays where it was.';

-- Rolls a refused move back, and returns the SQLSTATE, message, detail and hint to raise. NULL for any other move.
-- The partial copy goes at once: it may hold global keys that the target's tenants want.
CREATE OR REPLACE FUNCTION eventloom_router._take_refusal(tenant text) RETURNS text[]
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom_router.moves;
    more boolean;
BEGIN
    PERFORM eventloom_router._require_own_transaction(), eventloom_router._lock_placement(tenant);
    SELECT * INTO move FROM eventloom_router.moves m WHERE m.tenant = tenant AND m.phase = 'refused';
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    more := eventloom_router._roll_back(move);
    WHILE more LOOP
        more := eventloom_router._ask(move, move.target, '_clear_copy')::boolean;
    END LOOP;
    RETURN ARRAY(SELECT coalesce(move.progress -> 'error' ->> field, '') FROM unnest('{code, message, detail, hint}'::text[]) field);
END
$$;
-- Moving a tenant: a state machine with one committed step at a time, each of which can be repeated.
--
--   preparing, clearing, [publishing, subscribing, copying, catching_up,] switching, activating, finishing;  or refused
--
-- The row in `moves` only says what to try next. The two databases keep the records that count (eventloom.tenant_moves),
-- and refuse a step that does not follow from them. So two copies are never writable, whatever becomes of this database.

CREATE OR REPLACE FUNCTION eventloom_router._require_mover(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    version CONSTANT text := eventloom_router._query(database,
        'SELECT extversion FROM pg_extension WHERE extname = ''eventloom'' AND to_regclass(''eventloom.tenant_moves'') IS NULL');
BEGIN
    IF version IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('database "%s" has eventloom %s, and a move needs 0.2.0 on both sides', database, version),
            HINT = 'Run ALTER EXTENSION eventloom UPDATE there.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._store_move(move eventloom_router.moves) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE eventloom_router.moves m
    SET (phase, copied, move_id, progress)
      = (move.phase, move.copied, move.move_id, move.progress || jsonb_build_object('stepped_at', clock_timestamp()))
    WHERE m.tenant = move.tenant
$$;

-- The source has handed over, so the calls go to the target from now on.
CREATE OR REPLACE FUNCTION eventloom_router._follow_hand_over(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE eventloom_router.placements p SET database = move.target WHERE p.tenant = move.tenant;
    move.phase := 'activating';
END
$$;

-- Finds where an interrupted move really stands. Its source may have been taking writes again for a long time.
CREATE OR REPLACE FUNCTION eventloom_router._resume_move(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source_phase text;
BEGIN
    IF move.phase IN ('activating', 'finishing') THEN
        RETURN;
    END IF;
    PERFORM eventloom_router._require_mover(move.source);
    IF move.move_id IS NULL THEN
        PERFORM eventloom_router._undo_old_move(move);
    ELSE
        source_phase := eventloom_router._ask(move, move.source, '_lift_fence');
    END IF;

    move.progress := move.progress - '{restarts, stops, idle_since, round_trip, error}'::text[];

    -- A row that reconcile() has rebuilt has no progress.
    IF source_phase = 'sending' AND NOT move.progress ? 'rows_left' THEN
        move.progress := jsonb_build_object('rows_left', eventloom_router._query(move.source,
            format('SELECT rows_left FROM eventloom.tenant_moves WHERE tenant = %L', move.tenant))::boolean);
    END IF;

    IF source_phase = 'handed_over' THEN
        move := eventloom_router._follow_hand_over(move);
    ELSIF source_phase IS DISTINCT FROM 'sending' THEN
        PERFORM eventloom_router._require_source(move.tenant, move.source);
        move.move_id := gen_random_uuid();
        move.phase := 'preparing';
    ELSIF move.phase IN ('copying', 'catching_up', 'switching') AND move.progress ->> 'method' = 'replication'
          AND eventloom_router._copy_fault(move) IS NULL THEN
        PERFORM eventloom_router._ask(move, move.target, '_follow_source');
        move := eventloom_router._send_marker(move);
        move.phase := 'copying';
    ELSE
        move.phase := 'preparing';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._require_source(tenant text, source text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom_router._call(source, '_require_state', tenant, (eventloom._states('move') || '{moved}')::text) = 'moved' THEN
        RAISE SQLSTATE 'LM005' USING
            MESSAGE = format('tenant "%s" is not active in "%s": it is moved', tenant, source),
            HINT = 'The router''s records are out of date. Call eventloom_router.reconcile().';
    END IF;
END
$$;

-- Whether the protected rows stay. Read models cannot be told from other tables, and must not part from their checkpoints.
CREATE OR REPLACE FUNCTION eventloom_router._may_leave_rows(source text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM eventloom_router._query(source, 'SELECT name FROM eventloom.projections WHERE handler IS NOT NULL')) THEN
        RAISE WARNING 'the protected rows move too, because the store has read models, which would be wrong without them'
            USING HINT = 'Leave out leave_protected_rows. Nothing needs to be replayed or copied afterwards.';
        RETURN false;
    END IF;
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._begin_move(tenant text, shard text, server text, leave_protected_rows boolean)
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
    ELSIF move.tenant IS NOT NULL THEN
        PERFORM eventloom_router._store_move(eventloom_router._resume_move(move));
        RETURN;
    END IF;
    PERFORM eventloom_router._require_source(tenant, source);
    IF heading_for IS NOT NULL THEN
        RETURN;
    END IF;

    PERFORM eventloom_router._require_mover(source);
    IF shard IS NOT NULL THEN
        PERFORM eventloom_router._check_spread(tenant, eventloom_router._require_shard(shard));
    END IF;
    PERFORM eventloom_router._pull_decision(tenant, source);
    INSERT INTO eventloom_router.moves (tenant, source, target, move_id, progress)
    VALUES (tenant, source, coalesce(shard, eventloom_router._reserve_database(tenant, server)), gen_random_uuid(),
            jsonb_build_object('rows_left', CASE WHEN leave_protected_rows THEN eventloom_router._may_leave_rows(source) ELSE false END));
END
$$;

-- Stops the source's writes, brings the target level, and has the source hand over. A failure lets the writes go on.
CREATE OR REPLACE FUNCTION eventloom_router._switch(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- The fence, the last writers and the last changes may each take this long, and routed calls still wait them out.
    patience CONSTANT interval := eventloom_router._patience(move) / 4;
    time_limit CONSTANT text := format('SET LOCAL lock_timeout = %s', ceil(1000 * extract(epoch FROM patience)));
    replicated CONSTANT integer := jsonb_array_length(move.progress -> 'replicated');
    fenced CONSTANT text[] := array_remove(eventloom_router._move_tables(move, 'fenced'), 'eventloom.move_markers');
    seal jsonb;
    outcome jsonb;
    detail text;
BEGIN
    LOCK eventloom_router.migrations IN SHARE MODE;
    BEGIN
        seal := eventloom_router._query(move.source,
            format('SELECT eventloom._seal_move(%L, %L, %s)', move.tenant, move.move_id, replicated),
            after => ARRAY[time_limit, format('SELECT eventloom._raise_fence(%L, %L)', move.tenant, move.move_id),
                           'COMMIT AND CHAIN', time_limit])::jsonb;
        IF seal ->> 'fault' IS NULL AND fenced <> '{}' THEN
            PERFORM eventloom_router._copy_tables(move, fenced);
        END IF;
        IF seal ->> 'fault' IS NULL THEN
            outcome := eventloom_router._query(move.target, format(
                'SELECT eventloom._get_ready(%L, %L, %s, %L, %L, %L)', move.tenant, move.move_id, replicated,
                fenced <> '{}' AND NOT (move.progress -> 'rows_left')::boolean, seal, extract(epoch FROM patience)),
                after => ARRAY[time_limit])::jsonb;
        END IF;
        outcome := coalesce(outcome, seal);

        IF outcome ->> 'fault' IS NULL AND outcome ->> 'state' = 'arrived' THEN
            PERFORM eventloom_router._ask(move, move.source, '_hand_over', seal ->> 'marker');
            IF outcome -> 'missing_roles' <> '[]' THEN
                RAISE WARNING 'the roles % had tenant "%" granted, and do not exist in "%"', outcome -> 'missing_roles', move.tenant, move.target
                    USING HINT = 'Create them there, and call eventloom.grant_tenant().';
            END IF;
            move := eventloom_router._follow_hand_over(move);
            RETURN;
        ELSIF outcome ->> 'fault' IS NOT NULL THEN
            move := eventloom_router._start_over(move, outcome ->> 'fault');
        ELSIF outcome ->> 'state' = 'stopped' THEN
            move.phase := 'catching_up';
            move.progress := move.progress || jsonb_build_object('marker', seal -> 'marker');
        ELSE
            RAISE lock_not_available USING
                MESSAGE = format('the copy of tenant "%s" did not catch up within %s, so its writes go on in the source', move.tenant, patience),
                HINT = 'Call eventloom_router.move_tenant() again when it writes less, or suspend it first.';
        END IF;
    EXCEPTION
        WHEN integrity_constraint_violation OR data_exception THEN
            GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
            move := eventloom_router._refuse_rows(move, SQLSTATE, SQLERRM, detail);
        WHEN OTHERS OR query_canceled THEN
            PERFORM eventloom_router._ask(move, move.source, '_lift_fence');
            RAISE;
    END;
    PERFORM eventloom_router._ask(move, move.source, '_lift_fence');
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._activate(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A source that was restored from a backup may have the tenant again. One that is down cannot take it back.
    BEGIN
        PERFORM eventloom_router._query(move.source, CASE WHEN move.move_id IS NULL
            THEN format('SELECT eventloom._require_state(%L, ''{moved}'')', move.tenant)
            ELSE format('SELECT eventloom._lock_move(%L, %L, ''{handed_over}'')', move.tenant, move.move_id) END);
    EXCEPTION WHEN connection_exception THEN
        NULL;
    END;
    IF move.move_id IS NULL THEN
        PERFORM eventloom_router._open_old_copy(move, move.target);
    ELSE
        move.copied := eventloom_router._ask(move, move.target, '_open_tenant')::bigint;
    END IF;
    INSERT INTO eventloom_router.old_copies VALUES (move.tenant, move.source) ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('move_tenant', move.tenant,
        jsonb_build_object('source', move.source, 'target', move.target, 'events', move.copied));
    RAISE NOTICE 'tenant "%" is now in "%", at offset %', move.tenant, move.target, move.copied;
    move.phase := 'finishing';
END
$$;

-- Returns false when the move is over, or has been refused.
CREATE OR REPLACE FUNCTION eventloom_router._move_step(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    seen eventloom_router.moves;
    move eventloom_router.moves;
    report jsonb;
BEGIN
    -- The long waits come before the lock. A new slot waits for every transaction on its server that has written or
    -- locked a row, and this database may be on that server.
    PERFORM eventloom_router._require_own_transaction(), eventloom._check_name(tenant, 'tenant', 128);
    SELECT * INTO seen FROM eventloom_router.moves m WHERE m.tenant = tenant AND m.move_id IS NOT NULL;
    IF seen.phase = 'subscribing' THEN
        PERFORM eventloom_router._ask(seen, seen.source, '_create_move_slot');
    ELSIF seen.phase IN ('copying', 'catching_up') THEN
        report := eventloom_router._call(seen.target, '_await_marker', tenant, seen.progress ->> 'marker', '2 s')::jsonb;
    END IF;

    PERFORM eventloom_router._lock_placement(tenant), set_config('synchronous_commit', 'on', true);
    SELECT * INTO move FROM eventloom_router.moves m WHERE m.tenant = tenant;
    IF NOT FOUND OR move.phase = 'refused' THEN
        RETURN false;
    ELSIF move.move_id IS NULL AND move.phase NOT IN ('activating', 'finishing') THEN
        move := eventloom_router._resume_move(move);
    ELSIF move.move_id IS NOT NULL AND move IS DISTINCT FROM seen THEN
        RETURN true;  -- another session has taken a step meanwhile
    ELSE
        CASE move.phase
        WHEN 'preparing' THEN
            move := eventloom_router._prepare_move(move);
        WHEN 'clearing' THEN
            IF NOT eventloom_router._ask(move, move.target, '_clear_copy')::boolean THEN
                move.phase := CASE move.progress ->> 'method' WHEN 'fence' THEN 'switching' ELSE 'publishing' END;
            END IF;
        WHEN 'publishing' THEN
            IF NOT eventloom_router._ask(move, move.source, '_publish_tables', eventloom_router._move_tables(move, 'replicated')::text,
                                         extract(epoch FROM eventloom_router._patience(move))::text)::boolean THEN
                move.phase := 'subscribing';
            END IF;
        WHEN 'subscribing' THEN
            move := eventloom_router._subscribe(move);
        WHEN 'copying', 'catching_up' THEN
            move := eventloom_router._follow_copy(move, report);
        WHEN 'switching' THEN
            move := CASE WHEN move.progress ? 'method' THEN eventloom_router._switch(move) ELSE eventloom_router._resume_move(move) END;
        WHEN 'activating' THEN
            move := eventloom_router._activate(move);
        WHEN 'finishing' THEN
            PERFORM eventloom_router._tidy(move, side) FROM unnest(ARRAY[move.target, move.source]) side WHERE move.move_id IS NOT NULL;
            DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
            RETURN false;
        END CASE;
    END IF;
    PERFORM eventloom_router._store_move(move);
    RETURN true;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.move_tenant(
    tenant text, shard text DEFAULT NULL, server text DEFAULT NULL, leave_protected_rows boolean DEFAULT false
)
    LANGUAGE plpgsql AS $$
DECLARE
    refusal pg_catalog.text[];
BEGIN
    COMMIT;
    PERFORM eventloom_router._begin_move(tenant, shard, server, leave_protected_rows);
    COMMIT;
    WHILE eventloom_router._move_step(tenant) LOOP
        COMMIT;
    END LOOP;
    COMMIT;
    refusal := eventloom_router._take_refusal(tenant);
    IF refusal IS NOT NULL THEN
        COMMIT;
        RAISE USING ERRCODE = refusal[1], MESSAGE = refusal[2], DETAIL = refusal[3], HINT = refusal[4];
    END IF;
END
$$;
COMMENT ON PROCEDURE eventloom_router.move_tenant IS
    'Moves a tenant to a shard, or to a new dedicated database on a server, while it keeps writing. Run it again to resume.';
-- Administration of placed tenants.

-- A remote command that names our caller in the audit of the tenant's database, where the actor is the router's role.
CREATE OR REPLACE FUNCTION eventloom_router._audit_command(action text, tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('SELECT eventloom._audit(''route'', %L, %L)', tenant, jsonb_build_object('action', action, 'actor', eventloom._actor()))
$$;

-- Calls an administrative function, whose first argument is the tenant, in the tenant's database. The audit here has the
-- actor and the arguments, and outlasts that database.
CREATE OR REPLACE FUNCTION eventloom_router._administer(function name, VARIADIC arguments text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(arguments[1]);
    query text := format('SELECT eventloom.%I(%s)', function,
                         (SELECT string_agg(quote_nullable(a), ', ' ORDER BY n) FROM unnest(arguments) WITH ORDINALITY list (a, n)));
    audit text[] := ARRAY[eventloom_router._audit_command(function, placement.tenant)];
    named jsonb;
    answer text;
BEGIN
    PERFORM eventloom_router._warn_irreversible(function);
    IF eventloom_router._has_archive(placement.database) THEN
        answer := eventloom_router._query_aloud(placement.database, query, audit);
    ELSE
        SELECT q INTO answer FROM eventloom_router._query(placement.database, query, audit) q;
    END IF;

    SELECT jsonb_object_agg(p.proargnames[n], CASE WHEN p.proargtypes[n - 1] = 'integer'::regtype THEN to_jsonb(arguments[n]::integer)
                                                   ELSE to_jsonb(arguments[n]) END) INTO named
    FROM pg_proc p, generate_series(2, cardinality(arguments)) n
    WHERE (p.pronamespace, p.proname, p.pronargs) = ('eventloom'::regnamespace, function, cardinality(arguments));
    PERFORM eventloom._audit(function, placement.tenant, coalesce(named, '{}') || jsonb_build_object('database', placement.database));
    RETURN answer;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.suspend_tenant(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('suspend_tenant', tenant)
$$;
COMMENT ON FUNCTION eventloom_router.suspend_tenant IS 'Runs eventloom.suspend_tenant in the tenant''s database.';

-- The tenant's database opens only a live copy. That is evidence enough while some other server does not answer.
CREATE OR REPLACE FUNCTION eventloom_router.activate_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant);
BEGIN
    PERFORM eventloom_router._require_no_rival(placement, ARRAY(SELECT c FROM eventloom_router._copies(tenant) c), 'activated');
    PERFORM eventloom_router._administer('activate_tenant', tenant);
END
$$;
COMMENT ON FUNCTION eventloom_router.activate_tenant IS 'Runs eventloom.activate_tenant in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.resume_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('resume_projection', tenant, name, version::text)
$$;
COMMENT ON FUNCTION eventloom_router.resume_projection IS 'Runs eventloom.resume_projection in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.skip_event(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('skip_event', tenant, name, version::text)::bigint
$$;
COMMENT ON FUNCTION eventloom_router.skip_event IS 'Runs eventloom.skip_event in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('replay_projection', tenant, name, version::text)
$$;
COMMENT ON FUNCTION eventloom_router.replay_projection IS 'Runs eventloom.replay_projection in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.erase_stream(tenant text, stream text, reason text) RETURNS bigint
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

-- As _administer, but neither audit may keep a tag that is removed. The one here has what the tenant's database has noted.
CREATE OR REPLACE FUNCTION eventloom_router.redact_events(
    tenant text, query jsonb, paths text[], reason text, stream text DEFAULT NULL, remove_tags text[] DEFAULT NULL
) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant);
    detail jsonb;
BEGIN
    PERFORM eventloom_router._warn_irreversible('redact_events');
    detail := eventloom_router._query_aloud(placement.database,
        format('SELECT eventloom._redact_events(%L, %L, %L, %L, %L, %L)', tenant, query, paths, reason, stream, remove_tags),
        after => ARRAY[eventloom_router._backup_check(), eventloom_router._audit_command('redact_events', tenant)])::jsonb;
    PERFORM eventloom._audit('redact_events', tenant, detail || jsonb_build_object('database', placement.database));
    IF EXISTS (SELECT FROM eventloom_router.old_copies c WHERE c.tenant = redact_events.tenant) THEN
        RAISE WARNING 'old copies of tenant "%" may still have the values', tenant
            USING HINT = 'Call eventloom_router.delete_old_copies().';
    END IF;
    RETURN (detail -> 'events')::bigint;
END
$$;
COMMENT ON FUNCTION eventloom_router.redact_events IS 'Runs eventloom.redact_events in the tenant''s database.';

-- As _administer, for expiry and archiving. The arguments go by name. A caller with an interval pins IntervalStyle
-- to the one that the other database reads it in.
CREATE OR REPLACE FUNCTION eventloom_router._maintain(function name, tenant text, arguments jsonb) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant);
    answer text;
BEGIN
    IF NOT eventloom_router._has_archive(placement.database) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('database "%s" can neither remove nor archive events', placement.database),
            HINT = 'Run ALTER EXTENSION eventloom UPDATE there.';
    END IF;
    PERFORM eventloom_router._warn_irreversible(function);
    answer := eventloom_router._query_aloud(placement.database,
        format('SELECT eventloom.%I(tenant => %L, %s)', function, tenant,
               (SELECT string_agg(format('%I => %L', a.key, a.value), ', ') FROM jsonb_each_text(arguments) a)),
        after => ARRAY[eventloom_router._audit_command(function, tenant)]);
    PERFORM eventloom._audit(function, tenant, jsonb_strip_nulls(arguments) || jsonb_build_object('database', placement.database));
    RETURN answer;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.truncate_stream(tenant text, stream text, before_version bigint, reason text) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._maintain('truncate_stream', tenant,
                                      jsonb_build_object('stream', stream, 'before_version', before_version, 'reason', reason))::bigint
$$;
COMMENT ON FUNCTION eventloom_router.truncate_stream IS 'Runs eventloom.truncate_stream in the tenant''s database.';

-- These three take eventloom's arguments, but need a tenant. A migration sets a rule for all.
CREATE OR REPLACE FUNCTION eventloom_router.set_expiry(
    stream_prefix text, max_age interval DEFAULT NULL, max_count bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
    SELECT eventloom_router._maintain('set_expiry', tenant,
                                      jsonb_build_object('stream_prefix', stream_prefix, 'max_age', max_age, 'max_count', max_count))
$$;
COMMENT ON FUNCTION eventloom_router.set_expiry IS 'Runs eventloom.set_expiry for one tenant, in its database.';

CREATE OR REPLACE FUNCTION eventloom_router.drop_expiry(stream_prefix text, tenant text) RETURNS boolean
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._maintain('drop_expiry', tenant, jsonb_build_object('stream_prefix', stream_prefix))::boolean
$$;
COMMENT ON FUNCTION eventloom_router.drop_expiry IS 'Runs eventloom.drop_expiry for one tenant, in its database.';

CREATE OR REPLACE FUNCTION eventloom_router.set_archiving(older_than interval, tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
    SELECT eventloom_router._maintain('set_archiving', tenant, jsonb_build_object('older_than', older_than))
$$;
COMMENT ON FUNCTION eventloom_router.set_archiving IS 'Runs eventloom.set_archiving for one tenant, in its database.';
-- Export and restore of a tenant, through the router.

-- A command that fails in a database whose schema is that of 0.1.0.
CREATE OR REPLACE FUNCTION eventloom_router._backup_check() RETURNS text
    LANGUAGE sql IMMUTABLE RETURN $command$DO $check$ BEGIN
        IF pg_catalog.to_regproc('eventloom.restore_tenant') IS NULL THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = pg_catalog.format('database "%s" can neither restore a tenant, nor export its rows and grants, nor redact',
                                            pg_catalog.current_database()),
                HINT = 'Run ALTER EXTENSION eventloom UPDATE there.';
        END IF;
    END $check$ $command$;

-- Returns the tenant's database. The audit there outlasts a rollback here, and the audit here outlasts that database.
CREATE OR REPLACE FUNCTION eventloom_router._begin_export(tenant text, options jsonb) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    database text := (eventloom_router._lock_placement(tenant)).database;
BEGIN
    PERFORM eventloom._audit('export_tenant', tenant, options || jsonb_build_object('database', database));
    RETURN database;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.export_tenant(tenant text) RETURNS SETOF jsonb
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT record::jsonb
    FROM eventloom_router._query(eventloom_router._begin_export(tenant, '{}'),
                                 format('SELECT eventloom.export_tenant(%L)', tenant),
                                 after => ARRAY[eventloom_router._audit_command('export_tenant', tenant)]) record
$$;
COMMENT ON FUNCTION eventloom_router.export_tenant(text) IS 'Runs eventloom.export_tenant in the tenant''s database.';

-- Routed calls obey the grants of this database, which join the header as "router_grants".
CREATE OR REPLACE FUNCTION eventloom_router.export_tenant(
    tenant eventloom.identifier, protected_rows boolean DEFAULT false, grants boolean DEFAULT false
) RETURNS SETOF jsonb
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    record jsonb;
    change numeric;
BEGIN
    PERFORM eventloom._check_given(protected_rows, 'protected_rows'), eventloom._check_given(grants, 'grants');
    IF NOT (protected_rows OR grants) THEN
        RETURN QUERY SELECT * FROM eventloom_router.export_tenant(tenant::text);
        RETURN;
    END IF;
    FOR record IN
        SELECT r::jsonb FROM eventloom_router._query(
            eventloom_router._begin_export(tenant, jsonb_build_object('protected_rows', protected_rows, 'grants', grants)),
            format('SELECT eventloom.export_tenant(%L, %L, %L)', tenant, protected_rows, grants),
            after => ARRAY[eventloom_router._backup_check(), eventloom_router._audit_command('export_tenant', tenant)]) r
    LOOP
        IF grants AND record ->> 'kind' = 'header' THEN
            change := eventloom._digest(record);
            record := record || jsonb_build_object('router_grants', eventloom._grantees(tenant));
            change := eventloom._digest(record) - change;
        ELSIF grants AND record ->> 'kind' = 'trailer' THEN
            record := record || jsonb_build_object('checksum', ((record ->> 'checksum')::numeric + change)::text);
        END IF;
        RETURN NEXT record;
    END LOOP;
END
$$;
COMMENT ON FUNCTION eventloom_router.export_tenant(eventloom.identifier, boolean, boolean) IS
    'Runs eventloom.export_tenant in the tenant''s database. Its grants include those of the routing database.';

-- A deleted tenant returns to a shard that has its tombstone, and any other is placed as a new one is. Its tombstones and
-- old copies may know of erasures that the router does not.
CREATE OR REPLACE FUNCTION eventloom_router._place_restored(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
#variable_conflict use_variable
DECLARE
    copies eventloom_router._copy[] := eventloom_router._all_copies(tenant);
    shard text;
BEGIN
    PERFORM eventloom_router._check_absent(tenant, copies, '{}');
    shard := coalesce(
        (SELECT min(s.shard) FROM unnest(copies) c JOIN eventloom_router.shards s ON s.shard = c.database
         WHERE c.standing = 'known' AND c.state = 'deleted' AND NOT eventloom_router._is_draining(s.shard)),
        eventloom_router._default_shard(ARRAY(SELECT c.database FROM unnest(copies) c WHERE c.has_data)));
    PERFORM eventloom._refuse_restore(tenant, 'each shard that could take it has an old copy, which may be all that is left of it',
                                      'Call eventloom_router.provision_tenant() or add a shard first, or open the copy with keep_copy().')
    FROM unnest(copies) c WHERE c.database = shard AND c.state = 'moved' AND c.has_data;
    PERFORM eventloom_router._check_spread(tenant, shard), eventloom_router._place_existing(tenant, shard, 'placed');
    PERFORM eventloom._learn_erasures(tenant, erasures::jsonb)
    FROM (SELECT c.database FROM unnest(copies) c WHERE c.standing = 'known' AND c.state IS NOT NULL AND c.database <> shard OFFSET 0) c,
         eventloom_router._query(c.database, format($query$
             SELECT jsonb_agg(jsonb_build_object('stream', detail -> 'stream', 'erased_at', coalesce(detail -> 'erased_at', to_jsonb(acted_at))))
             FROM eventloom.audit WHERE tenant = %L AND action = 'erase_stream' AND detail ? 'stream'$query$, tenant)) erasures;
    PERFORM eventloom._learn_redactions(tenant, redactions::jsonb)
    FROM (SELECT c.database FROM unnest(copies) c WHERE c.standing = 'known' AND c.state IS NOT NULL AND c.database <> shard OFFSET 0) c,
         eventloom_router._query(c.database, format($query$
             SELECT jsonb_agg(detail -> 'redaction')
             FROM eventloom.audit WHERE tenant = %L AND action = 'redact_events' AND detail ? 'redaction'$query$, tenant)) redactions;
    RETURN shard;
END
$$;

-- The steps of restore_tenant, which restore.c calls in this order. They are granted to nobody.

-- Returns the tenant's database.
CREATE OR REPLACE FUNCTION eventloom_router._begin_restore(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements;
    copies eventloom_router._copy[];
BEGIN
    PERFORM eventloom._require_read_committed('restore_tenant');
    IF NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE p.tenant = tenant) THEN
        placement.database := eventloom_router._place_restored(tenant);
    ELSE
        placement := eventloom_router._lock_placement(tenant);
        IF EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant) THEN
            PERFORM eventloom._refuse_restore(tenant, 'it is being moved', 'Finish the move, or call eventloom_router.abort_move().');
        END IF;
        copies := eventloom_router._all_copies(tenant);
        PERFORM eventloom_router._require_no_rival(placement, copies, 'restored');
        PERFORM eventloom_router._share_decision(tenant, copies);
        PERFORM eventloom._require_replaceable(tenant);
    END IF;
    PERFORM eventloom_router._warn_irreversible('restore_tenant');
    RETURN placement.database;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._open_restore(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom_router._converse(d.server, eventloom_router._administrative_address(d.server, d.dbname, false),
        ARRAY[eventloom_router._protocol_check(), eventloom_router._backup_check(), 'BEGIN ISOLATION LEVEL READ COMMITTED',
              'CREATE TEMP TABLE incoming (record jsonb)'], NULL)
    FROM eventloom_router.databases d WHERE d.database = _open_restore.database;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._send_records(records jsonb[]) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM eventloom_router._exchange(format('INSERT INTO pg_temp.incoming SELECT unnest(%L::jsonb[])', records))
$$;

-- Returns what the tenant's database has audited of the restore.
CREATE OR REPLACE FUNCTION eventloom_router._run_restore(tenant text, header jsonb) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
#variable_conflict use_variable
DECLARE
    detail jsonb;
BEGIN
    -- In a place that it has just been given, what is left of a discarded copy is used again.
    PERFORM eventloom_router._exchange(format(
        'SELECT eventloom._pass_through_state(tenant, ''deleted'') FROM eventloom.tenants
         WHERE tenant = %L AND state = ''moved'' AND NOT eventloom._has_own_rows(tenant)', tenant))
    FROM eventloom_router.placements p WHERE p.tenant = tenant AND eventloom._is_uncommitted(p.xmin);

    PERFORM eventloom_router._exchange(eventloom_router._audit_command('restore_tenant', tenant));
    PERFORM FROM (SELECT jsonb_agg(e) FROM (SELECT e.stream, e.erased_at, row_number() OVER () / 10000 AS piece FROM eventloom._erasures e
                                            WHERE e.tenant IN (tenant, header ->> 'tenant')) e GROUP BY e.piece) p (erasures),
                 eventloom_router._exchange(format('SELECT eventloom._learn_erasures(%L, %L)', tenant, p.erasures));
    PERFORM eventloom_router._exchange(format('SELECT eventloom._learn_redactions(%L, %L)', tenant, r))
    FROM unnest(ARRAY[tenant, header ->> 'tenant']) t, eventloom._redactions_of(t) r WHERE r IS NOT NULL;
    PERFORM eventloom_router._exchange(format('CALL eventloom.restore_tenant(%L, ''pg_temp.incoming'')', tenant));
    SELECT d::jsonb INTO detail FROM eventloom_router._exchange(format(
        'SELECT detail FROM eventloom.audit WHERE tenant = %L AND action = ''restore_tenant'' AND eventloom._is_uncommitted(xmin)',
        tenant)) d;
    PERFORM eventloom_router._exchange('COMMIT');
    RETURN detail;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._end_restore(tenant text, database text, detail jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    warning text;
BEGIN
    PERFORM eventloom._audit('restore_tenant', tenant, detail || jsonb_build_object('database', database));
    FOR warning IN SELECT jsonb_array_elements_text(detail -> 'warnings')
                   UNION ALL
                   SELECT eventloom._load_grants(tenant, detail -> 'router_grants', detail ->> 'state' <> 'provisioning')
    LOOP
        RAISE WARNING '%', warning;
    END LOOP;
END
$$;

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE PROCEDURE eventloom_router.restore_tenant(tenant text, source regclass)
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_routed_restore';
COMMENT ON PROCEDURE eventloom_router.restore_tenant IS
    'Sends an export from a table of this database to the tenant''s, and runs eventloom.restore_tenant there.';
-- Deleting the copies that moves have left behind.

-- Refuses unless the databases confirm that a copy is an old one: the tenant lives where it is placed, or is being deleted
-- and lives nowhere. `copies` has those two at least.
CREATE OR REPLACE FUNCTION eventloom_router._check_old_copy(
    placement eventloom_router.placements, database text, copies eventloom_router._copy[]
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    copy eventloom_router._copy := (SELECT c FROM unnest(copies) c WHERE c.database = database AND c.standing = 'known');
    home eventloom_router._copy := (SELECT c FROM unnest(copies) c WHERE c.database = placement.database AND c.standing = 'known');
    fault text;
BEGIN
    fault := CASE
        WHEN copy.live OR copy.phase = 'fenced' THEN 'it is the live one'
        WHEN placement.state = 'deleting' THEN
            CASE WHEN cardinality(eventloom_router._true_copies(copies)) > 0 THEN 'the tenant is not deleted' END
        WHEN home.live IS NOT TRUE THEN 'the tenant does not live where it is placed'
        WHEN home.phase = 'sending' AND home.move_id = copy.move_id THEN 'the tenant is being moved there'
        WHEN cardinality(eventloom_router._longer_copies(home, ARRAY[copy])) > 0 THEN 'it has more events than the live copy' END;
    IF fault IS NOT NULL THEN
        PERFORM eventloom_router._refuse_stale(
            format('the copy of tenant "%s" in "%s" cannot be deleted: %s', placement.tenant, database, fault), copies);
    END IF;
END
$$;

-- Gives up a copy that a move was filling, and removes what replication that move has left in the copy's database.
CREATE OR REPLACE FUNCTION eventloom_router._end_leftovers(copy eventloom_router._copy) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    move eventloom_router.moves;
BEGIN
    IF copy.state IN ('moved', 'deleted') AND copy.phase IN ('sending', 'receiving', 'ready') THEN
        PERFORM eventloom_router._call(copy.database, '_abandon_copy', copy.tenant);
    END IF;
    move.tenant := copy.tenant;
    PERFORM eventloom_router._tidy(move, copy.database);
END
$$;

-- A remote query for whether the deletion of the copy there has begun. A batch commits with its row in the audit.
CREATE OR REPLACE FUNCTION eventloom_router._discarded_query(tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format($query$
        SELECT (SELECT a.action = 'route' FROM eventloom.audit a
                WHERE a.tenant = %L AND (a.detail ? 'state' OR a.action = 'route' AND a.detail ->> 'action' = 'delete_old_copies')
                ORDER BY a.acted_at DESC LIMIT 1) IS TRUE$query$, tenant)
$$;

-- Removes a batch of one old copy, or all of it if it is a database. Returns false if there is none left.
CREATE OR REPLACE FUNCTION eventloom_router._discard_copy(tenant text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant, '{placed, deleting}');
    copy eventloom_router.databases;
    copies eventloom_router._copy[];
    decided eventloom.retention_decisions;
    more boolean;
BEGIN
    -- The tombstone goes last: until then it tells a router that has been restored what became of the tenant.
    SELECT d.* INTO copy FROM eventloom_router.old_copies c JOIN eventloom_router.databases d USING (database)
    WHERE c.tenant = tenant
      AND NOT EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant AND c.database IN (m.source, m.target))
    ORDER BY d.database = placement.database, d.database LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    copies := ARRAY(SELECT c FROM unnest(eventloom_router._all_copies(tenant,
        CASE WHEN placement.state = 'placed' OR eventloom_router._is_current() THEN ARRAY[copy.database, placement.database] END)) c
        WHERE c.standing <> 'unclaimed');
    PERFORM eventloom_router._check_old_copy(placement, copy.database, copies);
    PERFORM eventloom_router._share_decision(tenant, copies);
    SELECT * INTO decided FROM eventloom.retention_decisions d WHERE d.tenant = tenant FOR SHARE;
    IF eventloom_router._forbids_deletion(decided) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the old copies of tenant "%s" cannot be deleted: %s', tenant,
                             CASE decided.decision WHEN 'retain' THEN 'the decision is to retain it' ELSE 'it is on hold' END),
            DETAIL = format('%s gave the reason: %s', decided.decided_by, decided.reason),
            HINT = 'Wait for a hold to end, or make a new decision.';
    END IF;

    PERFORM eventloom_router._end_leftovers(c)
    FROM unnest(copies) c WHERE c.database = copy.database AND (c.replicating OR c.phase IN ('receiving', 'ready'));
    -- A source that gave the move up may still have its slot, which would hold WAL now that nothing reads it.
    PERFORM eventloom_router._end_leftovers(c)
    FROM unnest(copies) c WHERE c.database = placement.database AND c.replicating AND c.phase = 'kept';

    IF copy.dedicated_to IS NOT NULL THEN
        PERFORM eventloom_router._drop_database(copy.database);
        RAISE NOTICE 'dropped database "%"', copy.database;
    ELSIF EXISTS (SELECT FROM unnest(copies) c WHERE c.database = copy.database) THEN
        SELECT q::boolean INTO more FROM eventloom_router._query(copy.database, format(
            'SELECT CASE state WHEN ''deleted'' THEN eventloom._delete_batch(tenant)
                               WHEN ''moved'' THEN eventloom._discard_batch(tenant, true) END
             FROM eventloom.tenants WHERE tenant = %L', tenant),
            after => ARRAY[format('%s WHERE NOT (%s)', eventloom_router._audit_command('delete_old_copies', tenant),
                                  eventloom_router._discarded_query(tenant))]) q;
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

CREATE OR REPLACE FUNCTION eventloom_router._discard_step(tenant text) RETURNS boolean
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_own_transaction();
    SELECT eventloom_router._warn_irreversible('delete_old_copies');
    SELECT eventloom_router._discard_copy(tenant);
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.delete_old_copies(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    PERFORM eventloom_router._gather_decision(tenant);
    LOOP
        COMMIT;
        PERFORM eventloom_router._await_holds(tenant);
        COMMIT;
        EXIT WHEN NOT eventloom_router._discard_step(tenant);
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.delete_old_copies IS
    'Removes what moves left of a tenant elsewhere, with its rows in protected tables there. It can be run again.';
-- Deleting tenants. Their rows go as old copies do, once there is a tombstone.

-- Passes the gate of the tenant's database, which leaves a tombstone there.
CREATE OR REPLACE FUNCTION eventloom_router._begin_deletion(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements;
    copies eventloom_router._copy[];
    homes eventloom_router._copy[];
    home eventloom_router._copy;
BEGIN
    PERFORM eventloom_router._require_own_transaction();
    placement := eventloom_router._lock_placement(tenant, '{provisioning, placed, deleting}');
    IF EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is being moved', tenant),
            HINT = 'Finish the move, or call eventloom_router.abort_move().';
    END IF;
    copies := ARRAY(SELECT c FROM unnest(eventloom_router._all_copies(tenant)) c WHERE c.standing <> 'unclaimed');
    homes := eventloom_router._true_copies(copies);
    home := homes[1];
    IF cardinality(homes) > 1 OR home.database <> placement.database OR NOT home.live OR home.phase = 'sending'
       OR home.live AND placement.state = 'deleting'
       OR EXISTS (SELECT FROM unnest(copies) c
                  WHERE c.standing = 'found' AND c.has_data
                     OR c.database = placement.database AND c.state = 'moved' AND c.has_data AND placement.state <> 'deleting') THEN
        PERFORM eventloom_router._refuse_stale(format('tenant "%s" cannot be deleted: it is not where the router has it', tenant), copies);
    END IF;
    PERFORM eventloom_router._share_decision(tenant, copies);
    PERFORM eventloom._require_decision_to_delete(tenant), eventloom_router._warn_irreversible('delete_tenant');

    -- There is no live copy if the tenant was never finished, or its database is gone.
    IF home.live THEN
        PERFORM eventloom_router._query(placement.database, format('SELECT eventloom._begin_deletion(%L)', tenant),
            after => ARRAY(SELECT format('SELECT eventloom.suspend_tenant(%L)', tenant)
                           WHERE home.state = 'provisioning' AND placement.state = 'provisioning'));
    END IF;
    UPDATE eventloom_router.placements p SET state = 'deleting' WHERE p.tenant = tenant;
    INSERT INTO eventloom_router.old_copies
    SELECT tenant, placement.database UNION SELECT tenant, c.database FROM unnest(copies) c WHERE c.has_data
    ON CONFLICT DO NOTHING;
END
$$;

-- Leaves only the router's tombstone of a tenant. Returns false if that was so already.
CREATE OR REPLACE FUNCTION eventloom_router._bury(tenant text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was text := (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = tenant);
BEGIN
    DELETE FROM eventloom_router.placements p WHERE p.tenant = tenant;
    DELETE FROM eventloom.tenant_grants g WHERE g.tenant = tenant;
    PERFORM eventloom._set_state(tenant, 'deleted', 'delete_tenant');
    RETURN was <> 'deleted';
END
$$;

-- Returns false when the tenant is gone. The gate is checked each time, so a new hold stops the work.
CREATE OR REPLACE FUNCTION eventloom_router._deletion_step(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom_router._require_own_transaction();
    PERFORM eventloom_router._lock_placement(tenant, '{deleting}'), eventloom._require_decision_to_delete(tenant);
    IF eventloom_router._discard_copy(tenant) THEN
        RETURN true;
    END IF;
    PERFORM eventloom_router._bury(tenant);
    RETURN false;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.delete_tenant(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    PERFORM eventloom_router._gather_decision(tenant);
    COMMIT;
    PERFORM eventloom_router._await_holds(tenant);
    COMMIT;
    PERFORM eventloom_router._begin_deletion(tenant);
    LOOP
        COMMIT;
        PERFORM eventloom_router._await_holds(tenant);
        COMMIT;
        EXIT WHEN NOT eventloom_router._deletion_step(tenant);
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.delete_tenant IS
    'Deletes a suspended tenant and its old copies, given a decision to; a dedicated database is dropped. It can be run again.';
-- Rebuilding the router's records from the servers. Each part returns rows of the report.

CREATE TYPE eventloom_router.finding AS (kind text, name text, outcome text, detail text);
COMMENT ON TYPE eventloom_router.finding IS 'Something that reconcile changed, or had to leave.';

-- Takes the fleets and the unmarked databases that the operator names. An empty router also takes the one fleet that a
-- routing database of its own name has left.
CREATE OR REPLACE FUNCTION eventloom_router._adopt(adopt text[]) RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    empty boolean := NOT EXISTS (SELECT FROM eventloom_router.databases);
    places eventloom_router._server_database[];
    place eventloom_router._server_database;
    fleets text[];
    unknown text;
BEGIN
    IF adopt = '{}' AND NOT empty THEN
        RETURN;
    END IF;
    places := ARRAY(SELECT s FROM eventloom_router._server_databases() s);
    SELECT min(a) INTO unknown FROM unnest(adopt) a
    WHERE NOT EXISTS (SELECT FROM unnest(places) p WHERE a IN (p.fleet, p.server || '/' || p.dbname));
    IF unknown IS NOT NULL THEN
        RAISE undefined_object USING MESSAGE = format('no server that answers has a fleet or a router''s database "%s"', unknown),
            HINT = 'Pass names that reconcile() reports as unclaimed.';
    END IF;

    IF empty AND NOT EXISTS (SELECT FROM unnest(places) p WHERE p.standing = 'found') THEN
        fleets := ARRAY(SELECT DISTINCT p.fleet FROM unnest(places) p
                        WHERE p.router IS NOT NULL AND (p.fleet = ANY (adopt) OR adopt = '{}' AND p.router = current_database()));
        IF cardinality(fleets) = 1 THEN
            UPDATE eventloom_router.fleet SET id = fleets[1]::uuid;
            RETURN NEXT ('fleet'::text, fleets[1], 'added'::text, 'this router now serves it'::text);
        END IF;
    END IF;
    UPDATE eventloom_router.fleet SET predates_marks = true
    WHERE empty AND EXISTS (SELECT FROM unnest(places) p WHERE p.standing = 'foreign' AND p.fleet IS NULL);

    FOR place IN SELECT * FROM unnest(places) p
                 WHERE p.standing IN ('taken', 'unclaimed', 'foreign') AND ARRAY[p.fleet, p.server || '/' || p.dbname] && adopt LOOP
        IF place.fleet IS NULL AND eventloom_router._looks_dedicated(place.dbname) THEN
            SELECT min(c.tenant) INTO place.dedicated_to FROM eventloom_router._read_copies(place, NULL) c
            WHERE eventloom_router._dedicated_prefix(c.tenant) = left(place.dbname, -12);
            IF place.dedicated_to IS NULL THEN
                RETURN NEXT ('database'::text, place.database, 'conflict'::text, 'its tenant could not be read from it'::text);
                CONTINUE;
            END IF;
        END IF;
        PERFORM eventloom_router._mark_database(place.server, place.dbname, place.database, place.dedicated_to);
    END LOOP;
END
$$;

-- Records the databases that have our mark, and marks those that are recorded.
CREATE OR REPLACE FUNCTION eventloom_router._reconcile_databases(places eventloom_router._server_database[])
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id text := (SELECT f.id FROM eventloom_router.fleet f);
    place eventloom_router._server_database;
    finding eventloom_router.finding;
BEGIN
    FOR place IN SELECT * FROM unnest(places) p WHERE p.standing IN ('known', 'found') ORDER BY p.database LOOP
        finding := ('database', place.database, NULL, format('"%s" on server "%s"', place.dbname, place.server));
        IF place.standing = 'found' THEN
            INSERT INTO eventloom_router.databases AS d VALUES (place.database, place.server, place.dbname, place.dedicated_to)
            ON CONFLICT (database) DO UPDATE SET (server, dbname, prepared) = (excluded.server, excluded.dbname, false)
            WHERE (d.server, d.dbname) IN (SELECT p.server, p.dbname FROM unnest(places) p WHERE p.standing IN ('missing', 'released'));
            IF NOT FOUND THEN
                RETURN QUERY SELECT finding.kind, finding.name, 'conflict', finding.detail || ' has the name of another database'
                WHERE NOT EXISTS (SELECT FROM eventloom_router.databases d WHERE (d.server, d.dbname) = (place.server, place.dbname));
                CONTINUE;
            END IF;
            finding.outcome := 'added';
        END IF;

        -- One that has tenants was prepared once, so it has lost its rights.
        IF NOT place.prepared AND (EXISTS (SELECT FROM eventloom_router.databases d WHERE d.database = place.database AND d.prepared)
                                   OR EXISTS (SELECT FROM eventloom_router._read_copies(place, NULL) c WHERE c.state IS NOT NULL)) THEN
            PERFORM eventloom_router._command_server(place.server, array_to_string(eventloom_router._access_commands(place.database), '; '));
            place.prepared := true;
            finding.outcome := coalesce(finding.outcome, 'changed');
            finding.detail := finding.detail || ' has its rights to connect again';
        END IF;

        UPDATE eventloom_router.databases d SET prepared = true WHERE d.database = place.database AND place.prepared AND NOT d.prepared;
        IF FOUND THEN
            PERFORM eventloom_router._define_cluster(place.database);
            finding.outcome := coalesce(finding.outcome, 'changed');
        END IF;
        IF (place.fleet, place.router) IS DISTINCT FROM (id, current_database()::text) THEN
            PERFORM eventloom_router._mark_database(place.server, place.dbname, place.database, place.dedicated_to);
            IF finding.outcome IS NULL AND place.fleet IS DISTINCT FROM id THEN
                finding.outcome := 'changed';
                finding.detail := finding.detail || ' is now marked';
            END IF;
        END IF;
        IF finding.outcome IS NOT NULL THEN
            RETURN NEXT finding;
        END IF;
    END LOOP;

    RETURN QUERY
    SELECT CASE WHEN p.fleet IS NULL THEN 'database' ELSE 'fleet' END, coalesce(p.fleet, p.server || '/' || p.dbname), 'unclaimed',
           CASE WHEN p.fleet IS NULL THEN 'a router of version 0.1.0 made it'
                ELSE format('%s databases of the routing database "%s"', count(*), min(p.router)) END
    FROM unnest(places) p
    WHERE p.standing = 'unclaimed' OR p.standing = 'foreign' AND NOT EXISTS (SELECT FROM eventloom_router.databases)
    GROUP BY p.fleet, 2 ORDER BY 1, 2;
END
$$;

-- Forgets the databases that are gone, once no tenant needs them.
CREATE OR REPLACE FUNCTION eventloom_router._reconcile_missing(places eventloom_router._server_database[])
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gone text;
BEGIN
    FOR gone IN
        SELECT d.database FROM eventloom_router.databases d JOIN unnest(places) p USING (database, server, dbname)
        WHERE p.standing IN ('missing', 'released') ORDER BY 1 FOR UPDATE OF d SKIP LOCKED
    LOOP
        CONTINUE WHEN gone IN (SELECT p.database FROM eventloom_router.placements p WHERE p.database = gone
                               UNION ALL SELECT o.database FROM eventloom_router.old_copies o
                               UNION ALL SELECT unnest(ARRAY[m.source, m.target]) FROM eventloom_router.moves m);
        PERFORM eventloom_router._forget_database(gone);
        RETURN NEXT ('database'::text, gone, 'removed'::text, 'it has been dropped or taken out of the fleet'::text);
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.reconcile(adopt text[] DEFAULT '{}') RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    places eventloom_router._server_database[];
    findings eventloom_router.finding[];
    settled text[];
    answering text[];
BEGIN
    PERFORM eventloom._check_given(adopt, 'adopt'), eventloom._require_read_committed('reconcile');
    PERFORM eventloom._check_name(a, 'adopt', 128) FROM unnest(adopt) a;
    PERFORM eventloom_router._warn_irreversible('reconcile'), eventloom_router._found_fleet();
    PERFORM FROM eventloom_router.fleet FOR UPDATE;

    findings := ARRAY(SELECT f FROM eventloom_router._adopt(adopt) f);
    -- A database that is being prepared has its row locked. It is left alone, as is one that is recorded after this.
    settled := ARRAY(SELECT d.database FROM eventloom_router.databases d WHERE NOT d.prepared FOR NO KEY UPDATE SKIP LOCKED)
               || ARRAY(SELECT d.database FROM eventloom_router.databases d WHERE d.prepared);
    places := ARRAY(SELECT s FROM eventloom_router._server_databases() s
                    WHERE s.standing NOT IN ('known', 'missing') OR s.database IN (SELECT unnest(settled)));
    findings := findings || ARRAY(SELECT f FROM eventloom_router._reconcile_databases(places) f);
    findings := findings || ARRAY(SELECT f FROM eventloom_router._reconcile_migrations(ARRAY(
        SELECT d.database FROM eventloom_router.databases d JOIN unnest(places) p USING (server, dbname)
        WHERE d.prepared AND p.standing IN ('known', 'found'))) f);
    findings := findings || ARRAY(SELECT f FROM eventloom_router._reconcile_tenants() f);
    findings := findings || ARRAY(SELECT f FROM eventloom_router._reconcile_missing(places) f);
    answering := ARRAY(SELECT p.database FROM unnest(places) p WHERE p.standing IN ('known', 'found')
                       EXCEPT SELECT f.name FROM unnest(findings) f WHERE f.kind = 'database' AND f.outcome IN ('unreachable', 'conflict'));
    findings := findings || ARRAY(SELECT f FROM eventloom_router._undone_erasures(answering) f)
                         || ARRAY(SELECT f FROM eventloom_router._undone_redactions(answering) f);

    PERFORM eventloom._audit('reconcile', CASE WHEN f.kind IN ('placement', 'move', 'old copy', 'decision', 'replication') THEN f.name END, to_jsonb(f))
    FROM unnest(findings) f WHERE f.outcome IN ('added', 'changed', 'removed');
    UPDATE eventloom_router.fleet SET incarnation = eventloom_router._incarnation(), reconciled_at = clock_timestamp()
    WHERE NOT EXISTS (SELECT FROM unnest(findings) f
                      WHERE f.kind <> 'migration' AND f.outcome IN ('unreachable', 'conflict', 'busy')
                         OR f.outcome = 'unclaimed' AND (f.kind = 'database' OR NOT EXISTS (SELECT FROM eventloom_router.databases)));
    RETURN QUERY SELECT * FROM unnest(findings);
END
$$;
COMMENT ON FUNCTION eventloom_router.reconcile IS
    'Rebuilds the router''s records from the servers. Returns what it changed, and what it had to leave. It can be run again.';
-- Reconciling migrations: their texts and order, and which database has which.

-- What the databases have applied. One that does not answer is left out: the survey of tenants reports it.
CREATE OR REPLACE FUNCTION eventloom_router._applied_migrations(databases text[])
    RETURNS TABLE (database text, applied jsonb)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    FOREACH database IN ARRAY databases LOOP
        BEGIN
            -- A text is sent only if the router lacks it.
            SELECT coalesce(jsonb_agg(q::jsonb), '[]') INTO applied FROM eventloom_router._query(database, format($query$
                SELECT to_jsonb(m) - CASE WHEN encode(m.digest, 'hex') = ANY (%L) THEN 'statements' ELSE '' END
                       || jsonb_build_object('digest', encode(m.digest, 'hex'))
                FROM eventloom.migrations m$query$,
                ARRAY(SELECT encode(eventloom._migration_digest(m.statements), 'hex') FROM eventloom_router.migrations m))) q;
            RETURN NEXT;
        EXCEPTION WHEN connection_exception OR object_not_in_prerequisite_state THEN
            NULL;
        END;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._reconcile_migrations(databases text[]) RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    answers jsonb;
    theirs record;
    ours eventloom_router.migrations;
    lacking text;
BEGIN
    -- It keeps migrate() out, and lets databases be prepared until something has to change.
    LOCK eventloom_router.migrations IN SHARE MODE;
    SELECT jsonb_object_agg(a.database, a.applied) INTO answers FROM eventloom_router._applied_migrations(databases) a;

    FOR theirs IN
        SELECT m.name, array_agg(DISTINCT m.digest) FILTER (WHERE m.digest IS NOT NULL) AS digests, min(m.statements) AS statements,
               coalesce((array_agg(m.options - 'position' ORDER BY m.applied_at DESC) FILTER (WHERE m.options IS NOT NULL))[1], '{}') AS options,
               bool_or(m.options -> 'withdrawn' = 'true') AS withdrawn
        FROM jsonb_each(answers) a,
             jsonb_to_recordset(a.value) m (name text, digest text, applied_at timestamptz, statements text, options jsonb)
        GROUP BY m.name ORDER BY min((m.options ->> 'position')::int) NULLS FIRST, min(m.applied_at), m.name
    LOOP
        SELECT * INTO ours FROM eventloom_router.migrations m WHERE m.name = theirs.name;
        IF cardinality(theirs.digests) > 1 THEN
            RETURN NEXT ('migration'::text, theirs.name, 'conflict'::text, 'the databases have applied different statements'::text);
            lacking := coalesce(lacking, CASE WHEN ours.name IS NULL THEN theirs.name END);
        ELSIF ours.name IS NULL OR encode(eventloom._migration_digest(ours.statements), 'hex') <> theirs.digests[1] THEN
            theirs.statements := coalesce(theirs.statements, (SELECT min(m.statements) FROM eventloom_router.migrations m
                WHERE encode(eventloom._migration_digest(m.statements), 'hex') = theirs.digests[1]));
            IF theirs.statements IS NULL OR ours.name IS NULL AND lacking IS NOT NULL THEN
                RETURN NEXT ('migration'::text, theirs.name, 'conflict'::text,
                             CASE WHEN theirs.statements IS NULL THEN 'no database has its statements: give them to migrate() again'
                                  ELSE format('it comes after "%s", which is missing', lacking) END);
                lacking := coalesce(lacking, theirs.name);
                CONTINUE;
            END IF;
            INSERT INTO eventloom_router.migrations
            VALUES (theirs.name, (SELECT coalesce(max(m.position), 0) + 1 FROM eventloom_router.migrations m), theirs.statements, theirs.options)
            ON CONFLICT (name) DO UPDATE SET (statements, options) = (excluded.statements, excluded.options);
            RETURN NEXT ('migration'::text, theirs.name, CASE WHEN ours.name IS NULL THEN 'added' ELSE 'changed' END,
                         'with the statements that the databases have applied'::text);
        END IF;
        IF theirs.withdrawn AND EXISTS (SELECT FROM eventloom_router.migrations m
                                        WHERE m.name = theirs.name AND NOT m.options @> '{"withdrawn": true}') THEN
            UPDATE eventloom_router.migrations m SET options = m.options || '{"withdrawn": true}' WHERE m.name = theirs.name;
            RETURN NEXT ('migration'::text, theirs.name, 'changed'::text, 'it has been withdrawn'::text);
        END IF;
    END LOOP;

    RETURN QUERY
    WITH applied AS (
        SELECT a.key COLLATE "C" AS database, m.name COLLATE "C" AS migration, m.digest, m.applied_at
        FROM jsonb_each(answers) a, jsonb_to_recordset(a.value) m (name text, digest text, applied_at timestamptz)
    ), added AS (
        INSERT INTO eventloom_router.migration_results AS r (migration, database, outcome, duration, finished_at)
        SELECT a.migration, a.database, 'already applied', '0', a.applied_at
        FROM applied a JOIN eventloom_router.migrations m ON m.name = a.migration
        WHERE (encode(eventloom._migration_digest(m.statements), 'hex') <> a.digest) IS NOT TRUE
          AND NOT EXISTS (SELECT FROM eventloom_router.migration_results r
                          WHERE (r.database, r.migration) = (a.database, a.migration) AND r.outcome <> 'failed')
        ON CONFLICT (database, migration) DO UPDATE
        SET (outcome, sqlstate, message, finished_at) = (excluded.outcome, NULL, NULL, excluded.finished_at)
        RETURNING r.migration, r.database
    ), removed AS (
        DELETE FROM eventloom_router.migration_results r
        WHERE r.outcome <> 'failed' AND answers ? r.database
          AND NOT EXISTS (SELECT FROM applied a WHERE (a.database, a.migration) = (r.database, r.migration))
        RETURNING r.migration, r.database
    )
    SELECT 'migration result', a.migration COLLATE "default", 'added', format('database "%s" has it', a.database) COLLATE "default" FROM added a
    UNION ALL
    SELECT 'migration result', r.migration, 'removed', format('database "%s" lacks it: call migrate()', r.database) FROM removed r;
END
$$;
-- Noticing that a restored database has again what was erased, redacted or deleted through the router.

-- Whether the router has deleted the tenant, and nobody has imported this copy since.
CREATE OR REPLACE FUNCTION eventloom_router._is_undeleted(copy eventloom_router._copy) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM eventloom.tenants t WHERE (t.tenant, t.state) = (copy.tenant, 'deleted')) THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM eventloom_router._query(copy.database, format(
        'SELECT action FROM eventloom.audit WHERE tenant = %L AND action IN (''import_tenant'', ''restore_tenant'') AND acted_at >= %L',
        copy.tenant,
        (SELECT to_jsonb(max(a.acted_at)) #>> '{}' FROM eventloom.audit a WHERE (a.tenant, a.action) = (copy.tenant, 'delete_tenant')))));
END
$$;

-- The streams that the router has erased and that can be read. One that began after the erasure is another stream.
CREATE OR REPLACE FUNCTION eventloom_router._undone_erasures(databases text[]) RETURNS SETOF eventloom_router.finding
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'erasure', q::jsonb ->> 'tenant', 'unfinished', format('stream "%s" can be read again: call erase_stream()', q::jsonb ->> 'stream')
    FROM (SELECT e.database, jsonb_agg(e) AS erasures
          FROM (SELECT p.database, e.*, row_number() OVER (PARTITION BY p.database) / 10000 AS piece
                FROM eventloom._erasures e JOIN eventloom_router.placements p USING (tenant)
                WHERE p.state = 'placed' AND p.database = ANY (databases)) e
          GROUP BY e.database, e.piece) known,
         eventloom_router._query(known.database, format($query$
             SELECT DISTINCT jsonb_build_object('tenant', x.tenant, 'stream', x.stream)
             FROM jsonb_to_recordset(%L) x (tenant text, stream text, erased_at timestamptz)
             CROSS JOIN LATERAL (%s) e
             WHERE e.data IS NOT NULL AND e.recorded_at <= x.erased_at$query$, known.erasures,
             -- The stream's first event that is left. If its start is gone, the time is that of the last event removed.
             CASE WHEN eventloom_router._has_archive(known.database) THEN $first$
                 SELECT e.data, least(e.recorded_at, r.recorded_at) AS recorded_at
                 FROM eventloom._stored_events(x.tenant, x.stream, 1, 9223372036854775807, 1) e
                 LEFT JOIN eventloom.removed_streams r ON (r.tenant, r.stream) = (x.tenant, x.stream)
                 WHERE NOT eventloom._is_erased(x.tenant, x.stream)$first$
             ELSE 'SELECT * FROM eventloom.events e WHERE (e.tenant, e.stream, e.stream_version) = (x.tenant, x.stream, 1)' END)) q
$$;

-- The router's redactions for which the tenant's database has audited neither the call nor a later one that covers it.
-- Only the audits are compared, so no log is scanned. A log that began after the redaction is another log, and the target
-- of a move has no audit of the tenant until it opens.
CREATE OR REPLACE FUNCTION eventloom_router._undone_redactions(databases text[]) RETURNS SETOF eventloom_router.finding
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'redaction', q::jsonb ->> 'tenant', 'unfinished',
           format('values can be read again: call redact_events() with %s', q::jsonb -> 'arguments')
    FROM (SELECT r.database, jsonb_agg(r) AS redactions
          FROM (SELECT p.database, p.tenant, (a.detail -> 'redaction') - 'redacted_at' AS arguments,
                       max((a.detail #>> '{redaction, redacted_at}')::timestamptz) AS redacted_at,
                       bool_or(a.detail -> 'timers' <> '0') AS changed_timers,
                       row_number() OVER (PARTITION BY p.database) / 1000 AS piece
                FROM eventloom.audit a JOIN eventloom_router.placements p USING (tenant)
                WHERE a.action = 'redact_events' AND a.detail ? 'redaction' AND p.state = 'placed' AND p.database = ANY (databases)
                  AND NOT EXISTS (SELECT FROM eventloom_router.moves m WHERE (m.tenant, m.target) = (p.tenant, p.database))
                GROUP BY 1, 2, 3) r
          GROUP BY r.database, r.piece) known,
         eventloom_router._query(known.database, format($query$
             SELECT jsonb_build_object('tenant', x.tenant, 'arguments', x.arguments)
             FROM jsonb_to_recordset(%L) x (tenant text, arguments jsonb, redacted_at timestamptz, changed_timers boolean)
             WHERE (x.changed_timers OR EXISTS (SELECT FROM %s AND e.recorded_at <= x.redacted_at))
               AND NOT EXISTS (
                   SELECT FROM eventloom.audit a
                   WHERE (a.tenant, a.action) = (x.tenant, 'redact_events')
                     AND a.detail #> '{redaction, query}' = x.arguments -> 'query' AND a.detail -> 'redaction' @> x.arguments
                     AND (a.detail #>> '{redaction, redacted_at}')::timestamptz >= x.redacted_at)$query$, known.redactions,
             CASE WHEN eventloom_router._has_archive(known.database)
                  THEN 'eventloom._stored_events(x.tenant, NULL, 1, 9223372036854775807, 1) e WHERE true'
                  ELSE 'eventloom.events e WHERE (e.tenant, e.tenant_offset) = (x.tenant, 1)' END)) q
$$;
-- Reconciling tenants: which copy is the tenant, which move is under way, and what is left over.

-- Makes the router's placement this one. The caller holds the lock on any that exists.
CREATE OR REPLACE FUNCTION eventloom_router._correct_placement(tenant text, database text, state text)
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was eventloom_router.placements := (SELECT p FROM eventloom_router.placements p WHERE p.tenant = tenant);
BEGIN
    IF was.tenant IS NULL THEN
        PERFORM eventloom_router._place_existing(tenant, database, state);
        RETURN NEXT ('placement'::text, tenant, 'added'::text, format('%s in "%s"', state, database));
    ELSIF (was.database, was.state) <> (database, state) THEN
        UPDATE eventloom_router.placements p SET (database, state) = (database, state) WHERE p.tenant = tenant;
        RETURN NEXT ('placement'::text, tenant, 'changed'::text, format('%s in "%s", not %s in "%s"', state, database, was.state, was.database));
    END IF;
END
$$;

-- Makes the router's move the one that the true copy is part of, if any.
CREATE OR REPLACE FUNCTION eventloom_router._correct_move(tenant text, home eventloom_router._copy, copies eventloom_router._copy[])
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was eventloom_router.moves := (SELECT m FROM eventloom_router.moves m WHERE m.tenant = tenant);
    phase text := CASE home.phase WHEN 'sending' THEN 'preparing' WHEN 'fenced' THEN 'switching' WHEN 'ready' THEN 'activating' END;
    peer text := coalesce((SELECT min(c.database) FROM unnest(copies) c WHERE c.move_id = home.move_id AND c.database <> home.database), home.peer);
    source text := CASE phase WHEN 'activating' THEN peer ELSE home.database END;
    target text := CASE phase WHEN 'activating' THEN home.database ELSE peer END;
BEGIN
    IF phase IS NULL THEN
        -- The databases have no record of a move that has only just begun, nor of one by 0.1.0.
        IF was.source = home.database AND (was.move_id IS NULL OR was.phase = 'preparing' AND was.move_id IS DISTINCT FROM home.move_id
                                           AND NOT EXISTS (SELECT FROM unnest(copies) c WHERE c.move_id = was.move_id AND c.phase <> 'receiving')) THEN
            RETURN NEXT ('move'::text, tenant, 'unfinished'::text, format('to "%s": call move_tenant() or abort_move()', was.target));
        ELSIF (was.phase, was.move_id, home.phase) = ('finishing', home.move_id, 'opened') THEN
            RETURN NEXT ('move'::text, tenant, 'unfinished'::text, format('to "%s": call move_tenant()', was.target));
        ELSIF was.tenant IS NOT NULL THEN
            DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
            RETURN NEXT ('move'::text, tenant, 'removed'::text, format('the move to "%s" is over', was.target));
        END IF;
    ELSIF NOT EXISTS (SELECT FROM eventloom_router.databases d WHERE d.database = peer) THEN
        RETURN NEXT ('move'::text, tenant, 'conflict'::text, format('its target "%s" was not found: keep_copy() ends it', peer));
    ELSE
        IF (was.move_id = home.move_id AND (was.phase = phase OR phase = 'preparing' AND was.phase NOT IN ('activating', 'finishing'))) IS NOT TRUE THEN
            DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
            INSERT INTO eventloom_router.moves (tenant, source, target, move_id, phase) VALUES (tenant, source, target, home.move_id, phase);
            RETURN NEXT ('move'::text, tenant, CASE WHEN was.tenant IS NULL THEN 'added' ELSE 'changed' END,
                         format('%s, from "%s" to "%s"', phase, source, target));
        END IF;
        RETURN NEXT ('move'::text, tenant, 'unfinished'::text,
                     format('to "%s": call move_tenant()%s', target, CASE WHEN phase <> 'activating' THEN ' or abort_move()' END));
    END IF;
END
$$;

-- Lists as old copies those that are not the tenant and not part of its move, and ends what replication they have left.
CREATE OR REPLACE FUNCTION eventloom_router._correct_old_copies(tenant text, copies eventloom_router._copy[], unasked text[])
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom_router.moves := (SELECT m FROM eventloom_router.moves m WHERE m.tenant = tenant);
    in_use text[] := array_remove(ARRAY[move.source, move.target, (SELECT p.database FROM eventloom_router.placements p
                                                                   WHERE p.tenant = tenant AND p.state <> 'deleting')], NULL);
    old text[] := ARRAY(SELECT c.database FROM unnest(copies) c WHERE c.has_data AND c.database <> ALL (in_use));
    copy eventloom_router._copy;
BEGIN
    RETURN QUERY
    WITH added AS (
        INSERT INTO eventloom_router.old_copies AS o SELECT tenant, d FROM unnest(old) d ON CONFLICT DO NOTHING RETURNING o.database
    ), removed AS (
        DELETE FROM eventloom_router.old_copies o WHERE o.tenant = tenant AND o.database <> ALL (old || unasked) RETURNING o.database
    )
    SELECT 'old copy', tenant, r.outcome, format('in "%s"', r.database) COLLATE "default"
    FROM (SELECT 'added', a.database FROM added a UNION ALL SELECT 'removed', r.database FROM removed r) r (outcome, database);

    -- Subscriptions go first, as they keep their slots busy.
    FOR copy IN SELECT * FROM unnest(copies) c
                WHERE c.replicating AND c.phase NOT IN ('sending', 'fenced') AND c.move_id IS DISTINCT FROM move.move_id
                ORDER BY c.phase IN ('handed_over', 'kept') LOOP
        PERFORM eventloom_router._end_leftovers(copy);
        RETURN NEXT ('replication'::text, tenant, 'removed'::text, format('what a move had left in "%s"', copy.database));
    END LOOP;
END
$$;

-- `unasked` are the recorded databases that did not answer. Unless `complete`, there may also be others.
CREATE OR REPLACE FUNCTION eventloom_router._reconcile_tenant(tenant text, copies eventloom_router._copy[], unasked text[], complete boolean)
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements := (SELECT p FROM eventloom_router.placements p WHERE p.tenant = tenant);
    homes eventloom_router._copy[] := eventloom_router._true_copies(copies);
    home eventloom_router._copy := homes[1];
    longer eventloom_router._copy := (eventloom_router._longer_copies(home, copies))[1];
    tombstone text := (SELECT min(c.database) FROM unnest(copies) c WHERE c.state = 'deleted');
    leftovers text := (SELECT string_agg(format('"%s"', c.database), ', ') FROM unnest(copies) c WHERE c.has_data AND c.state IS NOT NULL);
BEGIN
    IF cardinality(homes) > 1 THEN
        RETURN QUERY SELECT 'placement', tenant, 'conflict',
            format('it is live in %s: choose with keep_copy()', string_agg(format('"%s"', h.database), ' and ')) COLLATE "default" FROM unnest(homes) h;
        RETURN;
    ELSIF EXISTS (SELECT FROM unnest(copies) c WHERE c.standing <> 'known') THEN
        RETURN NEXT ('placement'::text, tenant, 'conflict'::text, 'it has a copy in a database that could not be recorded'::text);
        RETURN;
    ELSIF longer.tenant IS NOT NULL THEN
        RETURN NEXT ('placement'::text, tenant, 'conflict'::text,
                     format('it has %s events in "%s", and its fenced copy in "%s" has %s: choose with keep_copy()',
                            home.head, home.database, longer.database, longer.head));
        RETURN;
    ELSIF placement.database = ANY (unasked) OR home.tenant IS NULL AND NOT complete THEN
        RETURN;
    ELSIF home.tenant IS NOT NULL AND placement.tenant IS NULL AND eventloom_router._is_undeleted(home) THEN
        RETURN NEXT ('placement'::text, tenant, 'conflict'::text,
                     format('it was deleted, and is live in "%s" again: keep_copy() places it, to use it or to delete it again', home.database));
        RETURN;
    ELSIF home.tenant IS NOT NULL THEN
        RETURN QUERY SELECT * FROM eventloom_router._correct_placement(tenant, home.database,
            CASE WHEN (home.state, placement.state, placement.database) = ('provisioning', 'provisioning', home.database) THEN 'provisioning' ELSE 'placed' END);
    ELSIF placement.state = 'deleting' OR tombstone IS NOT NULL AND EXISTS (SELECT FROM unnest(copies) c WHERE c.has_data) THEN
        RETURN QUERY SELECT * FROM eventloom_router._correct_placement(tenant, coalesce(tombstone, placement.database), 'deleting')
                     WHERE placement.state IS DISTINCT FROM 'deleting';
        RETURN NEXT ('placement'::text, tenant, 'unfinished'::text, 'its deletion: call delete_tenant()'::text);
    ELSIF tombstone IS NOT NULL THEN
        INSERT INTO eventloom.tenants VALUES (tenant, 'moved') ON CONFLICT DO NOTHING;
        IF eventloom_router._bury(tenant) THEN
            RETURN NEXT ('placement'::text, tenant, 'removed'::text, format('it has been deleted in "%s"', tombstone));
        END IF;
    ELSIF placement.state = 'provisioning' AND leftovers IS NULL OR placement.tenant IS NULL AND leftovers IS NULL AND (copies[1]).has_data THEN
        RETURN QUERY SELECT * FROM eventloom_router._correct_placement(tenant, coalesce(placement.database, (copies[1]).database), 'provisioning');
        RETURN NEXT ('placement'::text, tenant, 'unfinished'::text, 'its creation: call create_tenant() or provision_tenant()'::text);
    ELSE
        RETURN QUERY SELECT 'placement', tenant, 'conflict',
            coalesce('it has no live copy: keep_copy() can open the one in ' || leftovers, 'no database has it: restore its database, or call delete_tenant()')
        WHERE placement.tenant IS NOT NULL OR leftovers IS NOT NULL;
        RETURN;
    END IF;

    RETURN QUERY SELECT * FROM eventloom_router._correct_move(tenant, home, copies);
    RETURN QUERY SELECT * FROM eventloom_router._correct_old_copies(tenant, copies, unasked);
    IF eventloom_router._share_decision(tenant, copies) THEN
        RETURN NEXT ('decision'::text, tenant, 'changed'::text, 'the router and the copies now have the same'::text);
    END IF;
END
$$;

-- The tenants whose records are not simply right, each with its copies.
CREATE OR REPLACE FUNCTION eventloom_router._doubtful_tenants(survey eventloom_router._copy[])
    RETURNS TABLE (tenant text, copies eventloom_router._copy[])
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH held AS (
        SELECT c.tenant, array_agg(c ORDER BY c.has_data DESC, c.database) AS copies,
               array_agg(c.database) FILTER (WHERE c.live) AS live,
               array_agg(c.database ORDER BY c.database) FILTER (WHERE c.has_data AND NOT c.live) AS old,
               bool_or(c.state = 'deleted') AS deleted,
               max(c.head) FILTER (WHERE c.state = 'moved') > min(c.head) FILTER (WHERE c.live) AS overtaken,
               bool_or(c.replicating OR c.phase IN ('sending', 'fenced') OR c.standing <> 'known'
                       OR (c.has_data OR c.state = 'deleted') AND c.state IS NOT NULL AND (c.phase IN ('receiving', 'ready')) IS NOT TRUE
                          AND (c.decision ->> 'decided_at')::timestamptz IS DISTINCT FROM d.decided_at) AS unsettled
        FROM unnest(survey) c LEFT JOIN eventloom.retention_decisions d USING (tenant)
        WHERE c.error IS NULL AND c.standing <> 'unclaimed' GROUP BY c.tenant
    )
    SELECT tenant, coalesce(h.copies, '{}')
    FROM held h
    FULL JOIN eventloom_router.placements p USING (tenant)
    LEFT JOIN eventloom.tenants t USING (tenant)
    LEFT JOIN eventloom_router.moves m USING (tenant)
    LEFT JOIN (SELECT o.tenant, array_agg(o.database ORDER BY o.database) AS old FROM eventloom_router.old_copies o GROUP BY 1) o USING (tenant)
    WHERE h.unsettled OR h.overtaken OR m.source IS NOT NULL OR h.old IS DISTINCT FROM o.old
       OR CASE WHEN p.state IS NULL THEN h.live IS NOT NULL OR h.deleted AND t.state IS DISTINCT FROM 'deleted'
               ELSE p.state <> 'placed' OR h.live IS DISTINCT FROM ARRAY[p.database] END
$$;

-- Whether the copies are as the router's record of a move expects them, so that move_tenant can carry it on.
CREATE OR REPLACE FUNCTION eventloom_router._is_moving(tenant text, copies eventloom_router._copy[]) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (
        SELECT FROM eventloom_router.moves m, eventloom_router._true_copies(copies) homes, unnest(homes) h
        WHERE m.tenant = _is_moving.tenant AND cardinality(homes) = 1 AND eventloom_router._longer_copies(h, copies) = '{}'
          AND CASE h.database
              WHEN m.source THEN m.phase NOT IN ('activating', 'finishing')
                                 AND (h.move_id = m.move_id OR (h.phase IN ('sending', 'fenced')) IS NOT TRUE)
              WHEN m.target THEN m.phase IN ('switching', 'activating', 'finishing') AND h.move_id IS NOT DISTINCT FROM m.move_id END)
$$;

-- The first survey finds the tenants to look at. The second is taken under their locks, so no administration of them is
-- half done. It waits for no lock, and takes none from a move that a router which has missed nothing is running.
CREATE OR REPLACE FUNCTION eventloom_router._reconcile_tenants() RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    survey eventloom_router._copy[] := ARRAY(SELECT c FROM eventloom_router._copies(NULL) c);
    is_current boolean := eventloom_router._is_current();
    moving text[];
    doubtful text[];
    locked text[];
    unasked text[];
    complete boolean;
    next record;
BEGIN
    SELECT array_agg(d.tenant) FILTER (WHERE d.running), array_agg(d.tenant) FILTER (WHERE NOT d.running) INTO moving, doubtful
    FROM (SELECT d.tenant, is_current AND eventloom_router._is_moving(d.tenant, d.copies) AS running
          FROM eventloom_router._doubtful_tenants(survey) d) d;
    RETURN QUERY SELECT 'move', m, 'unfinished', 'if nothing is running it, call move_tenant() or abort_move()' FROM unnest(moving) m;

    IF doubtful IS NOT NULL THEN
        locked := ARRAY(SELECT p.tenant FROM eventloom_router.placements p WHERE p.tenant IN (SELECT unnest(doubtful)) FOR UPDATE SKIP LOCKED);
        survey := ARRAY(SELECT c FROM eventloom_router._copies(NULL) c);
        complete := NOT EXISTS (SELECT FROM unnest(survey) c WHERE c.error IS NOT NULL);
        unasked := ARRAY(SELECT d.database FROM eventloom_router.databases d JOIN unnest(survey) c USING (server)
                         WHERE c.error IS NOT NULL AND (c.database = d.database) IS NOT FALSE);
        FOR next IN
            SELECT d.*, p.tenant IS NOT NULL AND l.tenant IS NULL AS busy
            FROM eventloom_router._doubtful_tenants(survey) d
            JOIN unnest(doubtful) first (tenant) USING (tenant)
            LEFT JOIN unnest(locked) l (tenant) USING (tenant)
            LEFT JOIN eventloom_router.placements p ON p.tenant = d.tenant
            ORDER BY d.tenant
        LOOP
            IF next.busy THEN
                RETURN NEXT ('placement'::text, next.tenant, 'busy'::text, 'other administration has it: call again'::text);
            ELSE
                RETURN QUERY SELECT * FROM eventloom_router._reconcile_tenant(next.tenant, next.copies, unasked, complete);
            END IF;
        END LOOP;
    END IF;

    RETURN QUERY SELECT CASE WHEN c.database IS NULL THEN 'server' ELSE 'database' END, coalesce(c.database, c.server) COLLATE "default",
                        CASE c.standing WHEN 'taken' THEN 'conflict' ELSE 'unreachable' END, c.error
                 FROM unnest(survey) c WHERE c.error IS NOT NULL;
END
$$;
-- The operator's choice of the copy that is the tenant.

-- Whether a copy has all that the tenant had at some moment.
CREATE OR REPLACE FUNCTION eventloom_router._is_whole(copy eventloom_router._copy) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF copy.live OR copy.state = 'moved' AND copy.phase IN ('fenced', 'ready') THEN
        RETURN true;
    ELSIF copy.state = 'moved' AND copy.has_data AND coalesce(copy.phase, 'handed_over') = 'handed_over' THEN
        RETURN NOT (SELECT q::boolean FROM eventloom_router._query(copy.database, eventloom_router._discarded_query(copy.tenant)) q);
    END IF;
    RETURN false;
END
$$;

-- Opens or fences one copy, and ends whatever move it was part of. The choice is recorded there as a move of its own,
-- which tells later that this copy has been weighed against the others.
CREATE OR REPLACE FUNCTION eventloom_router._settle_copy(copy eventloom_router._copy, kept text, choice uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    phase CONSTANT text := CASE WHEN copy.database = kept THEN 'kept'
                                WHEN copy.phase IN ('receiving', 'abandoned') THEN 'abandoned' ELSE 'handed_over' END;
    state CONSTANT text := CASE WHEN copy.database <> kept THEN 'moved' WHEN copy.live THEN copy.state ELSE 'suspended' END;
BEGIN
    PERFORM eventloom_router._query(copy.database, format('SELECT eventloom._set_state(%L, %L, ''keep_copy'')', copy.tenant, state),
        after => ARRAY[format('DO %L', format($command$
            BEGIN
                IF to_regclass('eventloom.tenant_moves') IS NOT NULL THEN
                    PERFORM FROM eventloom.tenant_moves WHERE tenant = %1$L FOR UPDATE;
                    PERFORM eventloom._drop_replication(%1$L);
                    PERFORM eventloom._record_move(%1$L, %2$L, %3$L, %4$L,
                        %5$L OR (SELECT rows_left FROM eventloom.tenant_moves WHERE tenant = %1$L) IS NOT FALSE, NULL);
                END IF;
                PERFORM eventloom._lock_tenant(%1$L, %6$L);
            END$command$, copy.tenant, choice, phase, kept, copy.live AND copy.database <> kept, ARRAY[copy.state])),
            eventloom_router._audit_command('keep_copy', copy.tenant)]);
    PERFORM eventloom_router._end_leftovers(jsonb_populate_record(copy, jsonb_build_object('phase', phase))) WHERE copy.replicating;
END
$$;

-- The others are fenced before this one is opened, so a failure never leaves two that are writable.
CREATE OR REPLACE FUNCTION eventloom_router.keep_copy(tenant text, database text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    choice CONSTANT uuid := gen_random_uuid();
    copies eventloom_router._copy[];
    copy eventloom_router._copy;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_name(database, 'database', 63),
            eventloom._require_read_committed('keep_copy');
    PERFORM FROM eventloom_router.placements p WHERE p.tenant = tenant FOR UPDATE;
    IF NOT EXISTS (SELECT FROM eventloom_router.databases d WHERE d.database = database) THEN
        RAISE undefined_object USING MESSAGE = format('database "%s" is not known to the router', database);
    END IF;
    copies := ARRAY(SELECT c FROM unnest(eventloom_router._all_copies(tenant)) c WHERE c.standing <> 'unclaimed');
    IF EXISTS (SELECT FROM unnest(copies) c WHERE c.standing = 'found') THEN
        PERFORM eventloom_router._refuse_stale(format('tenant "%s" has a copy in a database that the router does not know', tenant), copies);
    ELSIF NOT eventloom_router._is_whole((SELECT c FROM unnest(copies) c WHERE c.database = database)) THEN
        PERFORM eventloom_router._refuse_stale(format('database "%s" has no whole copy of tenant "%s"', database, tenant), copies);
    ELSIF eventloom_router._is_moving(tenant, copies) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is being moved', tenant), HINT = 'Call eventloom_router.move_tenant() or abort_move().';
    END IF;

    PERFORM eventloom_router._warn_irreversible('keep_copy');
    FOR copy IN SELECT * FROM unnest(copies) c WHERE c.live OR c.state = 'moved' ORDER BY c.database = database, c.phase IN ('sending', 'fenced') LOOP
        PERFORM eventloom_router._settle_copy(copy, database, choice);
    END LOOP;
    DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
    PERFORM eventloom_router._correct_placement(tenant, database, 'placed');
    copies := ARRAY(SELECT c FROM eventloom_router._copies(tenant) c WHERE c.standing = 'known' AND c.error IS NULL);
    PERFORM eventloom_router._correct_old_copies(tenant, copies, '{}'), eventloom_router._share_decision(tenant, copies);
    PERFORM eventloom._audit('keep_copy', tenant, jsonb_build_object('database', database));
END
$$;
COMMENT ON FUNCTION eventloom_router.keep_copy IS
    'Settles which copy is the tenant: fences the others, which become old copies. One that was fenced is opened as suspended.';
-- Spreading tenants over shards, and draining a shard.

-- The moves that the shard's current report asks for, and that have not been made.
CREATE OR REPLACE FUNCTION eventloom_router._planned_moves(shard text, onto text[]) RETURNS TABLE (tenant text, target text)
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

CREATE OR REPLACE PROCEDURE eventloom_router.spread_tenants(shard text, onto text[], leave_protected_rows boolean DEFAULT false)
    LANGUAGE plpgsql AS $$
DECLARE
    planned pg_catalog.record;
BEGIN
    FOR planned IN SELECT * FROM eventloom_router._planned_moves(shard, onto) LOOP
        CALL eventloom_router.move_tenant(planned.tenant, planned.target, NULL, leave_protected_rows);
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.spread_tenants IS
    'Moves a shard''s tenants as its readiness report planned, over shards that may include itself. It can be run again.';

CREATE OR REPLACE FUNCTION eventloom_router._is_draining(shard text) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM eventloom_router.draining_shards d WHERE d.shard = _is_draining.shard)
$$;

-- For whoever is about to send a tenant to a shard. Until that commits, the shard can be neither drained nor removed.
CREATE OR REPLACE FUNCTION eventloom_router._require_open_shard(shard text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM eventloom_router.databases d WHERE d.database = shard FOR KEY SHARE;
    IF eventloom_router._is_draining(eventloom_router._require_shard(shard)) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('shard "%s" is being drained, and takes no tenants', shard),
            HINT = 'Use another shard, or call eventloom_router.cancel_drain().';
    END IF;
    RETURN shard;
END
$$;

-- The lock waits for those who are sending a tenant there.
CREATE OR REPLACE FUNCTION eventloom_router._lock_shard(shard text) RETURNS eventloom_router.databases
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    locked eventloom_router.databases;
BEGIN
    PERFORM eventloom._require_read_committed('the router''s administration');
    SELECT * INTO locked FROM eventloom_router.databases d WHERE d.database = shard FOR UPDATE;
    PERFORM eventloom_router._require_shard(shard);
    RETURN locked;
END
$$;

-- Where the next tenant goes. Without `onto`, an empty shard is put in use only if there is no other.
CREATE OR REPLACE FUNCTION eventloom_router._drain_target(shard text, onto text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target text;
BEGIN
    IF cardinality(onto) = 0 OR shard = ANY (onto) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "onto" must name other shards than the one that is drained';
    END IF;
    PERFORM eventloom_router._require_open_shard(s) FROM unnest(onto) s;
    SELECT s.shard INTO target FROM eventloom_router.shards s
    WHERE s.shard <> shard AND NOT eventloom_router._is_draining(s.shard) AND (onto IS NULL OR s.shard = ANY (onto))
    ORDER BY onto IS NULL AND s.tenants = 0, s.tenants, s.shard LIMIT 1;
    IF NOT FOUND AND EXISTS (SELECT FROM eventloom_router.placements p WHERE p.database = shard) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('no other shard can take the tenants of shard "%s"', shard), HINT = 'Call eventloom_router.add_shard().';
    END IF;
    RETURN target;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._begin_drain(shard text, onto text[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom_router._lock_shard(shard), eventloom_router._drain_target(shard, onto);
    INSERT INTO eventloom_router.draining_shards VALUES (shard) ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('drain_shard', NULL, jsonb_build_object('shard', shard, 'onto', onto));
END
$$;

-- Names for a message, or NULL if there are none.
CREATE OR REPLACE FUNCTION eventloom_router._some_of(names text[]) RETURNS text
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT string_agg(format('"%s"', n.name), ', ' ORDER BY n.name COLLATE "C")
           || CASE WHEN cardinality(names) > 5 THEN format(' and %s more', cardinality(names) - 5) ELSE '' END
    FROM (SELECT name FROM unnest(names) name ORDER BY name COLLATE "C" LIMIT 5) n
$$;

-- The next move of a drain. An unfinished one comes first, with no target. No row means that the shard is empty.
CREATE OR REPLACE FUNCTION eventloom_router._drain_step(shard text, onto text[]) RETURNS TABLE (tenant text, target text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    left_over text;
BEGIN
    IF NOT eventloom_router._is_draining(eventloom_router._require_shard(shard)) THEN
        RAISE SQLSTATE 'LM009' USING MESSAGE = format('the drain of shard "%s" has been cancelled', shard);
    END IF;
    SELECT m.tenant INTO tenant FROM eventloom_router.moves m WHERE shard IN (m.source, m.target) ORDER BY 1 LIMIT 1;
    IF NOT FOUND THEN
        SELECT p.tenant INTO tenant FROM eventloom_router.placements p WHERE p.database = shard AND p.state = 'placed' ORDER BY 1 LIMIT 1;
        target := eventloom_router._drain_target(shard, onto);
    END IF;
    IF tenant IS NOT NULL THEN
        RETURN NEXT;
        RETURN;
    END IF;

    left_over := coalesce(
        eventloom_router._some_of(ARRAY(SELECT p.tenant FROM eventloom_router.placements p WHERE p.database = shard)),
        eventloom_router._some_of(ARRAY(SELECT c.tenant FROM unnest(eventloom_router._all_copies(NULL, ARRAY[shard])) c WHERE c.live)));
    IF left_over IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('shard "%s" has tenants that cannot be moved: %s', shard, left_over),
            HINT = 'Finish creating or deleting them, or have eventloom_router.reconcile() place them. Then call again.';
    END IF;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.drain_shard(shard text, onto text[] DEFAULT NULL)
    LANGUAGE plpgsql AS $$
DECLARE
    step pg_catalog.record;
BEGIN
    PERFORM eventloom_router._begin_drain(shard, onto);
    LOOP
        COMMIT;
        SELECT * INTO step FROM eventloom_router._drain_step(shard, onto);
        EXIT WHEN NOT FOUND;
        CALL eventloom_router.move_tenant(step.tenant, step.target);
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.drain_shard IS
    'Closes a shard to new tenants, and moves all of its own to other shards. It can be run again.';

CREATE OR REPLACE FUNCTION eventloom_router.cancel_drain(shard text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._lock_shard(shard);
    DELETE FROM eventloom_router.draining_shards d WHERE d.shard = cancel_drain.shard;
    SELECT eventloom._audit('cancel_drain', NULL, jsonb_build_object('shard', shard));
$$;
COMMENT ON FUNCTION eventloom_router.cancel_drain IS 'Lets a drained shard take tenants again. Those that have left stay away.';
-- Taking shards and servers out of the fleet. No database is dropped.

CREATE OR REPLACE FUNCTION eventloom_router._refuse_removal(what text, kind text, names text[], hint text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF names <> '{}' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('%s cannot be removed: it has %s %s', what, kind, eventloom_router._some_of(names)), HINT = hint;
    END IF;
END
$$;

-- Ends a move of which one side is lost. The tenant lives on if the other side has it, or has been handed it.
CREATE OR REPLACE FUNCTION eventloom_router._end_broken_move(move eventloom_router.moves, survivor text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    switched CONSTANT boolean := move.phase IN ('activating', 'finishing');
    copy eventloom_router._copy;
BEGIN
    SELECT c.* INTO copy FROM unnest(eventloom_router._all_copies(move.tenant, ARRAY[survivor])) c;
    IF survivor = move.source AND NOT switched AND (copy.move_id, copy.phase) IS DISTINCT FROM (move.move_id, 'handed_over') THEN
        PERFORM eventloom_router._roll_back(move);
        RETURN;
    ELSIF survivor = move.target AND move.phase = 'activating' THEN
        PERFORM eventloom_router._activate(move);
    ELSIF copy.live THEN
        UPDATE eventloom_router.placements p SET database = survivor WHERE p.tenant = move.tenant;
    ELSE
        -- A target that was ready is whole, so it is left for keep_copy to open.
        PERFORM eventloom_router._call(survivor, CASE copy.phase WHEN 'ready' THEN '_drop_replication' ELSE '_abandon_copy' END, move.tenant)
        WHERE copy.move_id IS NOT NULL;
        INSERT INTO eventloom_router.old_copies VALUES (move.tenant, survivor) ON CONFLICT DO NOTHING;
        -- A source may have handed over before the placement followed.
        UPDATE eventloom_router.placements p SET database = move.target WHERE p.tenant = move.tenant AND survivor = move.source;
    END IF;
    PERFORM eventloom_router._tidy(move, survivor) WHERE copy.move_id IS NOT NULL;
END
$$;

-- Forgets databases that cannot be asked, and returns the tenants that lived in them.
CREATE OR REPLACE FUNCTION eventloom_router._write_off(databases text[]) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements;
BEGIN
    -- Rolling a move back then does not wait for its target.
    UPDATE eventloom_router.databases d SET prepared = false WHERE d.database = ANY (databases);
    PERFORM FROM eventloom_router.placements p
    WHERE p.database = ANY (databases) OR p.tenant IN (SELECT m.tenant FROM eventloom_router.moves m WHERE ARRAY[m.source, m.target] && databases)
    ORDER BY p.tenant FOR UPDATE;

    PERFORM eventloom_router._end_broken_move(m, CASE WHEN m.source = ANY (databases) THEN m.target ELSE m.source END)
    FROM eventloom_router.moves m WHERE (m.source = ANY (databases)) <> (m.target = ANY (databases));
    DELETE FROM eventloom_router.moves m WHERE ARRAY[m.source, m.target] && databases;

    FOR placement IN DELETE FROM eventloom_router.placements p WHERE p.database = ANY (databases) RETURNING * LOOP
        PERFORM eventloom._audit('lose_tenant', placement.tenant, jsonb_build_object('database', placement.database));
        RETURN NEXT placement.tenant;
    END LOOP;
    DELETE FROM eventloom_router.old_copies c WHERE c.database = ANY (databases);
    PERFORM eventloom_router._forget_database(d) FROM unnest(databases) d;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.remove_shard(shard text, lost boolean DEFAULT false) RETURNS TABLE (lost_tenant text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    what CONSTANT text := format('shard "%s"', shard);
    if_lost CONSTANT text := CASE WHEN lost THEN ' Its database is not lost.' ELSE ' If the database has been dropped, pass lost => true.' END;
    removed eventloom_router.databases;
    place eventloom_router._server_database;
    copies eventloom_router._copy[];
BEGIN
    PERFORM eventloom._check_given(lost, 'lost'), eventloom_router._require_shard(shard);
    PERFORM eventloom_router._lock_server(d.server) FROM eventloom_router.databases d WHERE d.database = shard;
    LOCK eventloom_router.migrations IN SHARE MODE;
    removed := eventloom_router._lock_shard(shard);

    SELECT s.* INTO place FROM eventloom_router._server_databases(ARRAY[removed.server]) s
    WHERE s.standing = 'unreachable' OR s.dbname = removed.dbname;
    IF place.standing = 'unreachable' THEN
        RAISE USING ERRCODE = place.error_code,
            MESSAGE = format('%s cannot be removed: server "%s" could not be asked: %s', what, removed.server, place.error),
            HINT = 'If the server is gone for good, a superuser can call eventloom_router.remove_server() with lost => true.';
    ELSIF place.standing = 'known' THEN
        copies := eventloom_router._all_copies(NULL, ARRAY[shard]);
    END IF;

    IF place.standing = 'known' OR NOT lost THEN
        PERFORM eventloom_router._refuse_removal(what, 'unfinished moves of',
            ARRAY(SELECT m.tenant FROM eventloom_router.moves m WHERE shard IN (m.source, m.target)
                  UNION SELECT c.tenant FROM unnest(copies) c WHERE c.phase IN ('sending', 'fenced', 'receiving', 'ready')),
            'Finish or abort them.' || if_lost);
        PERFORM eventloom_router._refuse_removal(what, 'the tenants',
            ARRAY(SELECT p.tenant FROM eventloom_router.placements p WHERE p.database = shard
                  UNION SELECT c.tenant FROM unnest(copies) c WHERE c.live),
            'Call eventloom_router.drain_shard().' || if_lost);
        PERFORM eventloom_router._refuse_removal(what, 'old copies of', ARRAY(SELECT c.tenant FROM unnest(copies) c WHERE c.has_data),
            'Call eventloom_router.delete_old_copies() for each, after reconcile() if the router does not list them.');
    END IF;

    PERFORM eventloom_router._warn_irreversible('remove_shard');
    PERFORM eventloom_router._drop_database(shard) WHERE place.standing = 'known';
    RETURN QUERY SELECT t FROM eventloom_router._write_off(ARRAY[shard]) t ORDER BY t COLLATE "C";
    PERFORM eventloom._audit('remove_shard', NULL, jsonb_build_object('shard', shard, 'server', removed.server, 'dbname', removed.dbname));
END
$$;
COMMENT ON FUNCTION eventloom_router.remove_shard IS
    'Takes an empty shard out of the fleet, and leaves its database. With lost, also one whose database no longer exists.';

CREATE OR REPLACE FUNCTION eventloom_router.remove_server(server text, lost boolean DEFAULT false) RETURNS TABLE (lost_tenant text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    what CONSTANT text := format('server "%s"', server);
    recorded text[];
    places eventloom_router._server_database[];
    unreachable boolean;
BEGIN
    PERFORM eventloom._check_given(lost, 'lost'), eventloom_router._lock_server(server);
    LOCK eventloom_router.migrations IN SHARE MODE;
    recorded := ARRAY(SELECT d.database FROM eventloom_router.databases d WHERE d.server = server ORDER BY 1 FOR UPDATE);
    places := ARRAY(SELECT s FROM eventloom_router._server_databases(ARRAY[server]) s);
    unreachable := (places[1].standing = 'unreachable') IS TRUE;

    IF unreachable AND NOT lost THEN
        RAISE USING ERRCODE = places[1].error_code,
            MESSAGE = format('%s cannot be removed: it could not be asked: %s', what, places[1].error),
            HINT = 'If it is gone for good, pass lost => true.';
    ELSIF NOT unreachable THEN
        -- A server that was set up anew answers, and has none of its databases.
        PERFORM eventloom_router._refuse_removal(what, 'the databases',
            ARRAY(SELECT p.database FROM unnest(places) p WHERE p.database = ANY (recorded) AND (p.standing = 'known' OR NOT lost)),
            'Move or delete their tenants, delete the old copies, and call eventloom_router.remove_shard() for each shard.');
        -- Another foreign server may lead to the same server, and have them recorded.
        PERFORM eventloom_router._refuse_removal(what, 'the unrecorded databases',
            ARRAY(SELECT p.dbname FROM unnest(places) p WHERE p.standing = 'found'
                  AND (p.database, p.dbname) NOT IN (SELECT d.database, d.dbname FROM eventloom_router.databases d)),
            'Call eventloom_router.reconcile().');
    END IF;

    PERFORM eventloom_router._warn_irreversible('remove_server') WHERE recorded <> '{}';
    RETURN QUERY SELECT t FROM eventloom_router._write_off(recorded) t ORDER BY t COLLATE "C";
    DELETE FROM eventloom_router.servers s WHERE s.server = server;
    PERFORM eventloom._audit('remove_server', NULL, jsonb_build_object('server', server, 'lost', recorded));
END
$$;
COMMENT ON FUNCTION eventloom_router.remove_server IS
    'Takes a server without databases out of the fleet. With lost, also one that is gone, and returns the tenants that it had.';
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
-- What 0.1.0 had and nothing uses any more. Users' grants, and so their dumps, may name these functions.
-- They passed a connection string with its password through SQL.

CREATE OR REPLACE FUNCTION eventloom_router._refuse_retired() RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = 'this internal function of eventloom_router is no longer in use';
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._administrator(server text, dbname text) RETURNS text
    LANGUAGE sql RETURN eventloom_router._refuse_retired();

CREATE OR REPLACE FUNCTION eventloom_router._connect(connection text) RETURNS text
    LANGUAGE sql RETURN eventloom_router._refuse_retired();

CREATE OR REPLACE FUNCTION eventloom_router._converse(connection text, commands text[], query text) RETURNS SETOF text
    LANGUAGE sql RETURN eventloom_router._refuse_retired();

CREATE OR REPLACE FUNCTION eventloom_router._remote(connection text, commands text[], query text) RETURNS SETOF text
    LANGUAGE sql RETURN eventloom_router._refuse_retired();

-- The copier of events in chunks.
CREATE OR REPLACE FUNCTION eventloom_router._check_protected_rows(tenant text, source text) RETURNS void
    LANGUAGE sql BEGIN ATOMIC SELECT eventloom_router._refuse_retired(); END;

CREATE OR REPLACE FUNCTION eventloom_router._copy_chunk(INOUT move eventloom_router.moves, final boolean)
    LANGUAGE sql RETURN eventloom_router._refuse_retired()::eventloom_router.moves;
-- Every privilege that the router gives. Servers and migrations are for superusers alone:
-- they decide where the credentials are sent, and what runs with them.

SELECT eventloom._set_privileges('eventloom_router', pg_catalog.jsonb_build_object(
    'eventloom_reader', '{eventloom_router, locate}'
        || ARRAY(SELECT name FROM eventloom_router._data_functions WHERE routing IN ('read', 'checkpoint', 'claim', 'group_claim')),

    'eventloom_writer', ARRAY(SELECT name FROM eventloom_router._data_functions WHERE routing IN ('write', 'refused')),

    'eventloom_admin', '{
        eventloom_router, servers, databases, shards, placements, moves, old_copies, migrations, migration_results,
        fleet, draining_shards, database_status, move_status,
        add_shard, drain_shard, cancel_drain, remove_shard, reconcile, keep_copy, decide_retention, restore_tenant,
        shard_readiness, create_tenant, provision_tenant, move_tenant, abort_move, spread_tenants,
        suspend_tenant, activate_tenant, resume_projection, skip_event, replay_projection, erase_stream, redact_events, export_tenant,
        truncate_stream, set_expiry, drop_expiry, set_archiving, delete_old_copies, delete_tenant
    }'::name[]
    -- What the views and the procedures call.
    || '{
        _reserve_tenant, _finish_tenant, _begin_move, _move_step, _take_refusal, _planned_moves, _discard_step, _begin_deletion,
        _deletion_step, _gather_decision, _await_holds, _begin_drain, _drain_step, _database_status, _move_status
    }'
));
-- The script of 0.1.0 could call, and bind, another role's overloads. The routines and views have been bound anew by
-- now. This repairs what those calls may have left out or got wrong.

SELECT pg_extension_config_dump('eventloom_router.servers', '');
SELECT pg_extension_config_dump('eventloom_router.databases', '');
SELECT pg_extension_config_dump('eventloom_router.placements', '');
SELECT pg_extension_config_dump('eventloom_router.moves', '');
SELECT pg_extension_config_dump('eventloom_router.old_copies', '');
SELECT pg_extension_config_dump('eventloom_router.migrations', '');
SELECT pg_extension_config_dump('eventloom_router.migration_results', '');

-- A cluster may have a wrong name or address. The others stay as they are, with PL/Proxy's wrapper.
DO $$
DECLARE
    wrong record;
BEGIN
    FOR wrong IN
        SELECT d.database, eventloom_router._cluster(d.database) AS cluster
        FROM eventloom_router.databases d
        CROSS JOIN eventloom_router._connection_option('dbname', d.dbname) ending
        LEFT JOIN pg_foreign_server s ON s.srvname = eventloom_router._cluster(d.database)
        WHERE d.prepared AND NOT EXISTS (SELECT FROM pg_options_to_table(s.srvoptions) o
                                         WHERE o.option_name = 'p0' AND right(o.option_value, length(ending)) = ending
                                           AND strpos(o.option_value, 'user=') = 0)
    LOOP
        PERFORM eventloom_router._define_cluster(wrong.database);
        -- What a script creates belongs to the extension, and would not be dumped.
        EXECUTE format('ALTER EXTENSION eventloom_router DROP SERVER %I', wrong.cluster);
    END LOOP;
END
$$;

SELECT eventloom._pass_on_privileges('eventloom_router');
