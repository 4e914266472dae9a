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
