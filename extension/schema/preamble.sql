-- The checks and roles that everything else builds on.

\echo Use "CREATE EXTENSION eventloom" to load this file. \quit

-- CREATE EXTENSION adopts an existing schema. Its owner, or anyone who has put
-- an object into it, could have our code call theirs.
DO $$
BEGIN
    IF NOT (SELECT r.rolsuper
            FROM pg_catalog.pg_namespace n
            JOIN pg_catalog.pg_roles r ON r.oid OPERATOR(pg_catalog.=) n.nspowner
            WHERE n.nspname OPERATOR(pg_catalog.=) 'eventloom')
       OR EXISTS (SELECT
                  FROM pg_catalog.pg_depend d
                  WHERE d.refclassid OPERATOR(pg_catalog.=) 'pg_catalog.pg_namespace'::pg_catalog.regclass
                    AND d.refobjid OPERATOR(pg_catalog.=) 'eventloom'::pg_catalog.regnamespace
                    AND d.classid OPERATOR(pg_catalog.<>) ALL (ARRAY[
                        'pg_catalog.pg_extension', 'pg_catalog.pg_default_acl',
                        'pg_catalog.pg_publication_namespace']::pg_catalog.regclass[]))
    THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'schema "eventloom" exists, and is not empty or not owned by a superuser',
            HINT = 'Drop or rename the schema.';
    END IF;
END
$$;

-- Roles belong to the cluster: another database may have created them already.
DO $$
DECLARE
    role_name text;
BEGIN
    FOREACH role_name IN ARRAY
        ARRAY['eventloom_reader', 'eventloom_writer', 'eventloom_service', 'eventloom_admin']
    LOOP
        BEGIN
            IF to_regrole(role_name) IS NULL THEN
                EXECUTE format('CREATE ROLE %I NOLOGIN', role_name);
            END IF;
        EXCEPTION WHEN duplicate_object OR unique_violation THEN
            NULL;  -- a concurrent installation was first
        END;
    END LOOP;
    IF NOT pg_has_role('eventloom_writer', 'eventloom_reader', 'MEMBER') THEN
        GRANT eventloom_reader TO eventloom_writer;
    END IF;
END
$$;

COMMENT ON SCHEMA eventloom IS 'The eventloom event store. Names that start with "_" are internal.';
