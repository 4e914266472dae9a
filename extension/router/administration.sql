-- Administration of placed tenants.

-- Calls an administrative function, whose first argument is the tenant, in the tenant's database.
CREATE OR REPLACE FUNCTION eventloom_router._administer(function name, VARIADIC arguments text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(arguments[1]);
BEGIN
    PERFORM eventloom._audit(function, placement.tenant, jsonb_build_object('database', placement.database));
    RETURN eventloom_router._call(placement.database, function, VARIADIC arguments);
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.suspend_tenant(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('suspend_tenant', tenant)
$$;
COMMENT ON FUNCTION eventloom_router.suspend_tenant IS 'Runs eventloom.suspend_tenant in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.activate_tenant(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('activate_tenant', tenant)
$$;
COMMENT ON FUNCTION eventloom_router.activate_tenant IS 'Runs eventloom.activate_tenant in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.resume_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('resume_projection', tenant, name, version::text)
$$;
COMMENT ON FUNCTION eventloom_router.resume_projection IS 'Runs eventloom.resume_projection in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.skip_event(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('skip_event', tenant, name, version::text)::bigint
$$;
COMMENT ON FUNCTION eventloom_router.skip_event IS 'Runs eventloom.skip_event in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('replay_projection', tenant, name, version::text)
$$;
COMMENT ON FUNCTION eventloom_router.replay_projection IS 'Runs eventloom.replay_projection in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.erase_stream(tenant text, stream text, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    erased bigint := eventloom_router._administer('erase_stream', tenant, stream, reason)::bigint;
BEGIN
    IF EXISTS (SELECT FROM eventloom_router.old_copies c WHERE c.tenant = erase_stream.tenant) THEN
        RAISE WARNING 'old copies of tenant "%" may still have the stream', tenant
            USING HINT = 'Call eventloom_router.delete_old_copies().';
    END IF;
    RETURN erased;
END
$$;
COMMENT ON FUNCTION eventloom_router.erase_stream IS 'Runs eventloom.erase_stream in the tenant''s database.';
