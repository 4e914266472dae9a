-- Spreading tenants over shards, and taking shards and servers out of use.

-- The moves that the shard's current report asks for, and that have not been made.
CREATE OR REPLACE FUNCTION eventloom_router._planned_moves(shard text, onto text[]) RETURNS TABLE (tenant text, target text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report jsonb;
BEGIN
    PERFORM eventloom._check_given(onto, 'onto');
    onto := ARRAY(SELECT eventloom_router._require_shard(s) FROM unnest(onto) s);
    report := eventloom_router._require_report(eventloom_router._require_shard(shard), cardinality(onto));
    IF report -> 'shards' <> to_jsonb(cardinality(onto)) OR report ->> 'verdict' = 'dominant_tenant' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the report on shard "%s" is for %s shards, with the verdict "%s"',
                             shard, report -> 'shards', report ->> 'verdict'),
            HINT = CASE WHEN report ->> 'verdict' = 'dominant_tenant' THEN report ->> 'advice'
                        ELSE 'Ask for a report for as many shards as you give here.' END;
    END IF;
    RETURN QUERY
    SELECT p.tenant, onto[(q::jsonb ->> 'shard')::int]
    FROM eventloom_router._query(shard, 'SELECT pg_catalog.to_jsonb(p) FROM eventloom.shard_plan p') q
    JOIN eventloom_router.placements p ON p.tenant = q::jsonb ->> 'tenant' AND p.state = 'placed'
    WHERE p.database = shard AND onto[(q::jsonb ->> 'shard')::int] <> shard
       OR EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = p.tenant AND m.source = shard)
    ORDER BY 1;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.spread_tenants(shard text, onto text[], leave_protected_rows boolean DEFAULT false)
    LANGUAGE plpgsql AS $$
DECLARE
    planned pg_catalog.record;
BEGIN
    FOR planned IN SELECT * FROM eventloom_router._planned_moves(shard, onto) LOOP
        CALL eventloom_router.move_tenant(planned.tenant, planned.target, NULL, leave_protected_rows);
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.spread_tenants IS
    'Moves a shard''s tenants as its readiness report planned, over shards that may include itself. It can be run again.';

CREATE OR REPLACE FUNCTION eventloom_router._is_draining(shard text) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM eventloom_router.draining_shards d WHERE d.shard = _is_draining.shard)
$$;

-- For whoever is about to send a tenant to a shard. Until that commits, the shard can be neither drained nor removed.
CREATE OR REPLACE FUNCTION eventloom_router._require_open_shard(shard text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM eventloom_router.databases d WHERE d.database = shard FOR KEY SHARE;
    IF eventloom_router._is_draining(eventloom_router._require_shard(shard)) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('shard "%s" is being drained, and takes no tenants', shard),
            HINT = 'Use another shard, or call eventloom_router.cancel_drain().';
    END IF;
    RETURN shard;
END
$$;
