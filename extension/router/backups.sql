-- Export and restore of a tenant, through the router.

CREATE OR REPLACE FUNCTION eventloom_router.export_tenant(tenant text) RETURNS SETOF jsonb
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT record::jsonb
    FROM eventloom_router._query((eventloom_router._lock_placement(tenant)).database,
                                 format('SELECT eventloom.export_tenant(%L)', tenant)) record
$$;
COMMENT ON FUNCTION eventloom_router.export_tenant IS 'Runs eventloom.export_tenant in the tenant''s database.';
