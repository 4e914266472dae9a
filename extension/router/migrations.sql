-- The migration coordinator. Each database records a migration in the transaction that applies
-- it, so whatever happens to the router, none is applied twice.

-- The remote command that records a migration and runs it. It is sent whole, because 0.1.0's _apply_migration has one
-- search_path for itself and for the statements. They get the database's, less pg_catalog, which is then searched first.
-- It leaves a report in a setting: whether they ran, the projections before, and whose overloads they could have met.
CREATE OR REPLACE FUNCTION eventloom_router._migration_command(name text, statements text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DO %L', format($command$
        DECLARE
            migration CONSTANT text := %L;
            statements CONSTANT text := %L;
            path text;
            schemas name[];
            report text := '{"applied": false}';
        BEGIN
            INSERT INTO eventloom.migrations VALUES (migration, eventloom._migration_digest(statements)) ON CONFLICT DO NOTHING;
            IF FOUND THEN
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
                        JOIN pg_roles r ON r.oid = o.owner AND NOT r.rolsuper));
                PERFORM set_config('search_path', path, true);
                EXECUTE statements;
            ELSE
                -- It is recorded, so this only compares the statements.
                PERFORM eventloom._apply_migration(migration, statements);
            END IF;
            PERFORM pg_catalog.set_config('eventloom_router.report', report, false);
        END$command$, name, statements))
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
        ARRAY[eventloom_router._migration_command(migration.name, migration.statements), 'COMMIT',
              eventloom_router._settings_command(), 'BEGIN ISOLATION LEVEL READ COMMITTED'],
        $query$
        SELECT report || jsonb_build_object('unconfined', ARRAY(
            SELECT jsonb_build_object('name', p.name, 'version', p.version, 'role', r.rolname)
            FROM eventloom.projections p JOIN pg_roles r ON r.oid = p.owner
            WHERE p.handler IS NOT NULL AND (r.rolsuper OR r.rolbypassrls)
              AND jsonb_build_array(p.name, p.version) NOT IN (SELECT jsonb_array_elements(report -> 'projections'))))
        FROM CAST(current_setting('eventloom_router.report') AS jsonb) report$query$) q;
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

CREATE OR REPLACE FUNCTION eventloom_router._migrate_database(migration eventloom_router.migrations, database text)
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
        result.outcome := CASE WHEN eventloom_router._apply_migration(migration, database) THEN 'applied' ELSE 'already applied' END;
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
CREATE OR REPLACE FUNCTION eventloom_router._register_migration(name text, statements text) RETURNS eventloom_router.migrations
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

CREATE OR REPLACE FUNCTION eventloom_router.migrate(name text, statements text DEFAULT NULL)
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
