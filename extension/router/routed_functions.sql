-- The data functions. Each is eventloom's own signature on a C function (routed_functions.c) that checks
-- role and scope, and passes the call to the PL/Proxy function of the same name with "_" in front.

CREATE OR REPLACE FUNCTION eventloom_router._route(tenant text, OUT cluster text, OUT timeout_seconds integer, OUT switching boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    state text;
BEGIN
    SELECT p.state, eventloom_router._cluster(p.database), s.timeout_seconds,
           EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant AND m.phase IN ('switching', 'activating'))
    INTO state, cluster, timeout_seconds, switching
    FROM eventloom_router.placements p
    JOIN eventloom_router.databases d USING (database)
    JOIN eventloom_router.servers s USING (server)
    WHERE p.tenant = tenant;
    IF state IS DISTINCT FROM 'placed' THEN
        PERFORM eventloom_router._refuse_unplaced(tenant, state);
    END IF;
END
$$;

-- Every function that a reader or a writer may call, and how it is routed. A "checkpoint" is a write that
-- readers may make. A "local" function has no routed form.
CREATE OR REPLACE VIEW eventloom_router._data_functions (name, routing) WITH (security_invoker) AS
SELECT unnest(f.names), f.routing
FROM (VALUES
    ('write', '{append, append_many, append_if, close_stream, save_snapshot}'::name[]),
    ('checkpoint', '{save_checkpoint}'),
    ('read', '{read_stream, read_log, read_query, stream_version, head_offset, list_streams, load_stream,
               imported_offset, checkpoint, wait_for_events, wait_for_projection}'),
    ('local', '{claim_tenant, release_claim}')) f (routing, names);

-- Makes the routed form of each. Arguments are passed by name, so a later release there may have more.
CREATE OR REPLACE FUNCTION eventloom_router._define_routed_functions() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routed record;
BEGIN
    FOR routed IN
        SELECT p.proname, p.proretset, p.prorows, f.routing, obj_description(p.oid, 'pg_proc') AS description,
               pg_get_function_arguments(p.oid) AS arguments, pg_get_function_identity_arguments(p.oid) AS identity,
               pg_get_function_result(p.oid) AS result, a.types, a.passed
        FROM eventloom_router._data_functions f
        JOIN pg_proc p ON p.proname = f.name AND p.pronamespace = 'eventloom'::regnamespace,
        -- The proxy's arguments are the cluster, the tenant, then the others.
        LATERAL (SELECT string_agg(', ' || replace(format_type(type, NULL), 'anycompatible', 'text'), '' ORDER BY n) AS types,
                        string_agg(format('%I => $%s, ', name, n + 2), '' ORDER BY n) AS passed
                 FROM (SELECT type, p.proargnames[place] AS name, row_number() OVER (ORDER BY place) AS n
                       FROM unnest(p.proargtypes::oid[]) WITH ORDINALITY each_argument (type, place)
                       WHERE p.proargnames[place] <> 'tenant') others) a
        WHERE f.routing <> 'local'
    LOOP
        EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(text, text%s) RETURNS %s LANGUAGE plproxy AS %L',
            '_' || routed.proname, routed.types, routed.result,
            format('CLUSTER pg_catalog.text($1); RUN ON 0; SELECT * FROM eventloom.%I(%stenant => eventloom.set_tenant($2));',
                   routed.proname, routed.passed));
        EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(%s) RETURNS %s LANGUAGE c %s AS %L, %L',
            routed.proname, routed.arguments, routed.result, CASE WHEN routed.proretset THEN 'ROWS ' || routed.prorows END,
            'MODULE_PATHNAME', 'eventloom_route_' || routed.routing);
        EXECUTE format('COMMENT ON FUNCTION eventloom_router.%I(%s) IS %L',
            routed.proname, routed.identity, 'In the tenant''s database: ' || routed.description);
    END LOOP;
END
$$;
SELECT eventloom_router._define_routed_functions();
