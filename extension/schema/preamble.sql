-- The checks and roles that everything else builds on.

\echo Use "CREATE EXTENSION eventloom" to load this file. \quit

-- CREATE EXTENSION adopts an existing schema. Its owner, or anyone who has put an object into
-- it, could have our code call theirs. A function of this name there makes the script fail.
CREATE FUNCTION eventloom._check_schema(schema pg_catalog.text) RETURNS pg_catalog.void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT (SELECT r.rolsuper FROM pg_namespace n JOIN pg_roles r ON r.oid = n.nspowner WHERE n.nspname = schema)
       OR EXISTS (SELECT FROM pg_depend d
                  WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = schema::regnamespace
                    AND d.classid <> ALL ('{pg_extension, pg_default_acl, pg_publication_namespace}'::regclass[])
                    AND (d.classid, d.objid) <> ('pg_proc'::regclass, 'eventloom._check_schema(text)'::regprocedure))
    THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('schema "%s" exists, and is not empty or not owned by a superuser', schema),
            HINT = 'Drop or rename the schema.';
    END IF;
END
$$;
SELECT eventloom._check_schema('eventloom'::pg_catalog.text);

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
