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
