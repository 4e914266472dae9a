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
