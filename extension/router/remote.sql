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
