-- What eventloom_router asks of a database that holds tenants, apart from moves. It connects as a superuser.

-- The internal functions that a router calls are its protocol. This is the range of protocols that are served here;
-- 0.1.0 lacks the function and serves 1. Add a number when routers start to need something new.
CREATE OR REPLACE FUNCTION eventloom._router_protocols() RETURNS int4range
    LANGUAGE sql IMMUTABLE RETURN int4range(1, 2, '[]');

-- Runs a query of one value with the caller's rights. dblink passes on no warnings, so each is a row, before the answer's.
CREATE OR REPLACE FUNCTION eventloom._with_warnings(query text)
    RETURNS TABLE (answer text, code text, message text, detail text, hint text)
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_with_warnings';

-- Line endings and a closing semicolon do not make it another migration.
CREATE OR REPLACE FUNCTION eventloom._migration_digest(statements text) RETURNS bytea
    LANGUAGE sql STABLE STRICT
    RETURN sha256(convert_to(btrim(replace(statements, E'\r', ''), E' \n\t;'), 'UTF8'));

-- False if it had been applied. The statements run with the caller's search_path, so this cannot pin it.
CREATE OR REPLACE FUNCTION eventloom._apply_migration(name text, statements text) RETURNS boolean
    LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO eventloom.migrations VALUES (name, eventloom._migration_digest(statements)) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        EXECUTE statements;
        RETURN true;
    ELSIF EXISTS (SELECT FROM eventloom.migrations m
                  WHERE m.name OPERATOR(pg_catalog.=) _apply_migration.name
                    AND m.digest OPERATOR(pg_catalog.<>) eventloom._migration_digest(_apply_migration.statements)) THEN
        RAISE duplicate_object USING MESSAGE = pg_catalog.format('migration "%s" has been applied with other statements', name);
    END IF;
    RETURN false;
END
$$;

-- Runs a migration's statements as a role that they cannot leave.
CREATE OR REPLACE FUNCTION eventloom._run_migration(role text, search_path text, statements text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_run_migration';

-- Gives the role that routed calls arrive as what they need: the router has checked its callers.
CREATE OR REPLACE FUNCTION eventloom._enrol_router(role name) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    IF NOT (pg_has_role(role, 'eventloom_writer', 'USAGE') AND pg_has_role(role, 'eventloom_service', 'USAGE')) THEN
        EXECUTE format('GRANT eventloom_writer, eventloom_service TO %I', role);
    END IF;
    IF NOT has_parameter_privilege(role, 'eventloom_router.caller_roles', 'SET') THEN
        EXECUTE format('GRANT SET ON PARAMETER eventloom_router.caller_roles TO %I', role);
    END IF;
END
$$;
