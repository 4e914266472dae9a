-- The data functions. Each is eventloom's own signature on a C function (routed_functions.c) that checks
-- role and scope, and passes the call to the function of that name in the tenant's database.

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

-- The databases with tenants that are granted to a role; or all if that is NULL; or only one. For route_claims.c.
CREATE OR REPLACE FUNCTION eventloom_router._claim_routes(role oid, only_tenant text)
    RETURNS TABLE (cluster text, server text, timeout_seconds integer, pooled boolean, tenants text[])
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT eventloom_router._cluster(d.database), s.server, s.timeout_seconds, s.pooler IS NOT NULL, array_agg(p.tenant)
    FROM eventloom_router.placements p
    JOIN eventloom_router.databases d USING (database)
    JOIN eventloom_router.servers s USING (server)
    WHERE p.state = 'placed' AND p.tenant = coalesce(only_tenant, p.tenant)
      AND (_claim_routes.role IS NULL OR p.tenant IN (
              SELECT g.tenant FROM eventloom.tenant_grants g JOIN pg_roles r ON r.oid = g.role
              WHERE pg_has_role(_claim_routes.role, r.oid, 'USAGE')))
    GROUP BY d.database, s.server
$$;

-- Every function that a reader or a writer may call, and how it is routed. A "checkpoint" is a consumer's write, which
-- readers may make. So are the two claims, which have no tenant to go by. A "refused" function only
-- says why it is not routed, and a "local" one would have no routed form.
CREATE OR REPLACE VIEW eventloom_router._data_functions (name, routing) WITH (security_invoker) AS
SELECT unnest(f.names), f.routing
FROM (VALUES
    ('write', '{append, append_many, append_if, close_stream, save_snapshot, schedule_append, cancel_scheduled}'::name[]),
    ('checkpoint', '{save_checkpoint, release_claim, ack_events, nack_event}'),
    ('read', '{read_stream, read_log, read_query, read_append, stream_version, head_offset, list_streams, load_stream,
               imported_offset, offset_at, first_version, checkpoint, wait_for_events, wait_for_projection,
               _read_log_0_1, _read_query_0_1, _wait_for_events_0_1}'),
    ('claim', '{claim_tenant}'),
    ('group_claim', '{claim_events}'),
    ('refused', '{append_on_commit}')) f (routing, names);

-- Makes the routed form of each.
CREATE OR REPLACE FUNCTION eventloom_router._define_routed_functions() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routed record;
BEGIN
    FOR routed IN
        SELECT p.proname, p.proretset, p.prorows, f.routing, obj_description(p.oid, 'pg_proc') AS description,
               pg_get_function_arguments(p.oid) AS arguments, pg_get_function_identity_arguments(p.oid) AS identity,
               pg_get_function_result(p.oid) AS result, 'after_event_id' = ANY (p.proargnames) AS is_extended,
               (SELECT string_agg(', ' || replace(format_type(type, NULL), 'anycompatible', 'text'), '' ORDER BY place)
                FROM unnest(p.proargtypes::oid[]) WITH ORDINALITY each_argument (type, place)
                WHERE p.proargnames[place] <> 'tenant') AS other_types
        FROM eventloom_router._data_functions f
        JOIN pg_proc p ON p.proname = f.name AND p.pronamespace = 'eventloom'::regnamespace
        WHERE f.routing <> 'local'
    LOOP
        -- 0.1.0 had an inner function behind each of these, which users' grants may name.
        IF routed.proname = ANY ('{
            append, append_many, append_if, close_stream, save_snapshot, save_checkpoint, read_stream, read_log, read_query,
            stream_version, head_offset, list_streams, load_stream, imported_offset, checkpoint, wait_for_events, wait_for_projection
        }') AND NOT routed.is_extended THEN
            EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(text, text%s) RETURNS %s LANGUAGE c AS %L, %L',
                '_' || routed.proname, routed.other_types, routed.result, 'MODULE_PATHNAME', 'eventloom_route_retired');
        END IF;
        EXECUTE format('CREATE OR REPLACE FUNCTION eventloom_router.%I(%s) RETURNS %s LANGUAGE c %s AS %L, %L',
            routed.proname, routed.arguments, routed.result, CASE WHEN routed.proretset THEN 'ROWS ' || routed.prorows END,
            'MODULE_PATHNAME', 'eventloom_route_' || routed.routing);
        EXECUTE format('COMMENT ON FUNCTION eventloom_router.%I(%s) IS %L',
            routed.proname, routed.identity,
            CASE WHEN routed.routing IN ('claim', 'group_claim') THEN 'Over all databases: '
                 WHEN routed.routing = 'refused' THEN 'Not through the router: '
                 ELSE 'In the tenant''s database: ' END || routed.description);
    END LOOP;
END
$$;
SELECT eventloom_router._define_routed_functions();
