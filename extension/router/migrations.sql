-- The migration coordinator. Each database records a migration in the transaction that applies
-- it, so whatever happens to the router, none is applied twice.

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
