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

-- These two are bound to dblink when they are created, whichever schema it is in.
CREATE FUNCTION eventloom_router._dblink(connection text, statements text) RETURNS SETOF text
    LANGUAGE sql STRICT
BEGIN ATOMIC
    SELECT value FROM dblink(connection, statements) AS remote (value text);
END;

CREATE FUNCTION eventloom_router._dblink_exec(connection text, statement text) RETURNS text
    LANGUAGE sql STRICT
    RETURN dblink_exec(connection, statement);

-- Runs statements in one durable transaction, and returns the only column of the last.
CREATE FUNCTION eventloom_router._query_server(server text, dbname text, statements text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._dblink(eventloom_router._administrator(server, dbname),
        'SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; ' || statements)
$$;

CREATE FUNCTION eventloom_router._query(database text, statements text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._query_server(d.server, d.dbname, statements)
    FROM eventloom_router.databases d WHERE d.database = _query.database
$$;

-- Calls a function of eventloom's that returns one value. NULL arguments are passed as NULL.
CREATE FUNCTION eventloom_router._call(database text, function name, VARIADIC arguments text[]) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._query(database, format('SELECT eventloom.%I(%s)', function,
        (SELECT string_agg(quote_nullable(a), ', ' ORDER BY n) FROM unnest(arguments) WITH ORDINALITY list (a, n))))
$$;
