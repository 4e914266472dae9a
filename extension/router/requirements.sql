-- The server's own path for this script includes the schema of dblink, usually public, where another
-- role's overload would beat a built-in. It restores the caller's path at the end.
SET LOCAL search_path = pg_catalog, pg_temp;

-- The router's routines call eventloom's internal ones in this database, so that extension must be as new.
DO $$
BEGIN
    IF pg_catalog.to_regprocedure('eventloom._storage_format()') IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'this version of eventloom_router needs eventloom 0.2.0 or later in the routing database',
            HINT = 'Run ALTER EXTENSION eventloom UPDATE first.';
    END IF;
END
$$;
