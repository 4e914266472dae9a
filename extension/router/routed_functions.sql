-- The data functions. Each is eventloom's own signature on a C function (routed_functions.c) that checks
-- role and scope, and passes the call to the function of the same name with "_" in front. That one calls PL/Proxy.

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
--
-- PL/Proxy casts each argument to its type there, and names a type of pg_catalog without the schema, so the remote
-- search_path would choose it. No setting can be sent through a pooler. Hence all arguments travel as a string type
-- that every database has in another schema, and are cast from that.
CREATE OR REPLACE FUNCTION eventloom_router._define_routed_functions() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    carrier CONSTANT text := 'information_schema.character_data';
    routed record;
BEGIN
    FOR routed IN
        SELECT p.proname, p.proretset, p.prorows, f.routing, obj_description(p.oid, 'pg_proc') AS description,
               pg_get_function_arguments(p.oid) AS arguments, pg_get_function_identity_arguments(p.oid) AS identity,
               pg_get_function_result(p.oid) AS result, a.*
        FROM eventloom_router._data_functions f
        JOIN pg_proc p ON p.proname = f.name AND p.pronamespace = 'eventloom'::regnamespace,
        -- The arguments of the two inner functions are the cluster, the tenant, then the others.
        LATERAL (SELECT string_agg(', ' || type, '' ORDER BY n) AS types, string_agg(', ' || carrier, '') AS carriers,
                        string_agg(format(', $%s::text::%s', n, carrier), '' ORDER BY n) AS packed,
                        string_agg(format('%I => $%s::pg_catalog.text::%s, ', name, n, type), '' ORDER BY n) AS passed
                 FROM (SELECT format('%s.%I', t.typnamespace::regnamespace, replace(t.typname, 'anycompatible', 'text')) AS type,
                              p.proargnames[place] AS name, 2 + row_number() OVER (ORDER BY place) AS n
                       FROM unnest(p.proargtypes::oid[]) WITH ORDINALITY each_argument (type, place)
                       JOIN pg_type t ON t.oid = each_argument.type
                       WHERE p.proargnames[place] <> 'tenant') others) a
        WHERE f.routing <> 'local'
    LOOP
        EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(text, %s%s) RETURNS %s LANGUAGE plproxy AS %L',
            '_proxy_' || routed.proname, carrier, routed.carriers, routed.result,
            format('CLUSTER pg_catalog.text($1); RUN ON 0; '
                   'SELECT * FROM eventloom.%I(%stenant => eventloom.set_tenant($2::pg_catalog.text));',
                   routed.proname, routed.passed));
        -- The planner inlines this one. If it returns a set, it must be declared STABLE for that.
        EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(text, text%s) RETURNS %s LANGUAGE sql %s
                        BEGIN ATOMIC SELECT %s eventloom_router.%I($1, $2::%s%s); END',
            '_' || routed.proname, routed.types, routed.result, CASE WHEN routed.proretset THEN 'STABLE' END,
            CASE WHEN routed.proretset THEN '* FROM' END, '_proxy_' || routed.proname, carrier, routed.packed);
        EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(%s) RETURNS %s LANGUAGE c %s AS %L, %L',
            routed.proname, routed.arguments, routed.result, CASE WHEN routed.proretset THEN 'ROWS ' || routed.prorows END,
            'MODULE_PATHNAME', 'eventloom_route_' || routed.routing);
        EXECUTE format('COMMENT ON FUNCTION eventloom_router.%I(%s) IS %L',
            routed.proname, routed.identity, 'In the tenant''s database: ' || routed.description);
    END LOOP;
END
$$;
SELECT eventloom_router._define_routed_functions();
