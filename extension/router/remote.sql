-- Administration of other databases, through dblink. Each call has a connection of its own, so
-- none with these rights stays open in a session. dblink takes no parameters: pass values with %L.

-- The mapping for a role, or else for PUBLIC.
CREATE OR REPLACE FUNCTION eventloom_router._credentials(server text, role name) RETURNS TABLE (option text, value text)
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

CREATE OR REPLACE FUNCTION eventloom_router._connection_option(option text, value text) RETURNS text
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s=''%s''', option, regexp_replace(value, E'[\\\\'']', E'\\\\\\&', 'g'))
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

CREATE OR REPLACE FUNCTION eventloom_router._administrator(server text, dbname text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws(' ', eventloom_router._address(s.server, dbname, s.timeout_seconds),
                     (SELECT string_agg(eventloom_router._connection_option(c.option, c.value), ' ')
                      FROM eventloom_router._credentials(s.server, 'eventloom_admin') c))
    FROM eventloom_router.servers s WHERE s.server = _administrator.server
$$;

-- dblink's waiting calls cannot be cancelled before PostgreSQL 17, so this uses its asynchronous
-- ones. These functions are bound to dblink when they are created, whichever schema it is in.
CREATE OR REPLACE FUNCTION eventloom_router._connect(connection text) RETURNS text
    LANGUAGE sql RETURN dblink_connect('eventloom_router', connection);

CREATE OR REPLACE FUNCTION eventloom_router._send(statement text) RETURNS boolean
    LANGUAGE sql RETURN dblink_send_query('eventloom_router', statement) = 1;

CREATE OR REPLACE FUNCTION eventloom_router._is_busy() RETURNS boolean
    LANGUAGE sql RETURN dblink_is_busy('eventloom_router') = 1;

CREATE OR REPLACE FUNCTION eventloom_router._result() RETURNS SETOF text
    LANGUAGE sql
BEGIN ATOMIC
    SELECT value FROM dblink_get_result('eventloom_router') AS remote (value text);
END;

CREATE OR REPLACE FUNCTION eventloom_router._hang_up() RETURNS text
    LANGUAGE sql
    RETURN CASE WHEN 'eventloom_router' = ANY (dblink_get_connections()) THEN dblink_disconnect('eventloom_router') END;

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
CREATE OR REPLACE FUNCTION eventloom_router._converse(connection text, commands text[], query text) RETURNS SETOF text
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
CREATE OR REPLACE FUNCTION eventloom_router._remote(connection text, commands text[], query text) RETURNS SETOF text
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_remote';

-- In the server's own database.
CREATE OR REPLACE FUNCTION eventloom_router._command_server(server text, command text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM eventloom_router._remote(eventloom_router._administrator(server, NULL), ARRAY[command], NULL)
$$;

CREATE OR REPLACE FUNCTION eventloom_router._query_server(server text, query text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM eventloom_router._remote(eventloom_router._administrator(server, NULL), '{}', query)
$$;

-- The protocols that this router can speak: see eventloom._router_protocols().
CREATE OR REPLACE FUNCTION eventloom_router._protocols() RETURNS int4range
    LANGUAGE sql IMMUTABLE RETURN pg_catalog.int4range(1, 1, '[]');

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

CREATE OR REPLACE FUNCTION eventloom_router._query(database text, query text, after text[] DEFAULT '{}') RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM eventloom_router._remote(
        (SELECT eventloom_router._administrator(d.server, d.dbname)
         FROM eventloom_router.databases d WHERE d.database = _query.database),
        eventloom_router._protocol_check() || after, query)
$$;

-- Calls a function of eventloom's that returns one value. NULL arguments are passed as NULL.
CREATE OR REPLACE FUNCTION eventloom_router._call(database text, function name, VARIADIC arguments text[]) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._query(database, format('SELECT eventloom.%I(%s)', function,
        (SELECT string_agg(quote_nullable(a), ', ' ORDER BY n) FROM unnest(arguments) WITH ORDINALITY list (a, n))))
$$;
