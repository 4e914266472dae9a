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
