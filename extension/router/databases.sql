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
