-- Spreading tenants over shards, and draining a shard.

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

-- The lock waits for those who are sending a tenant there.
CREATE OR REPLACE FUNCTION eventloom_router._lock_shard(shard text) RETURNS eventloom_router.databases
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    locked eventloom_router.databases;
BEGIN
    PERFORM eventloom._require_read_committed('the router''s administration');
    SELECT * INTO locked FROM eventloom_router.databases d WHERE d.database = shard FOR UPDATE;
    PERFORM eventloom_router._require_shard(shard);
    RETURN locked;
END
$$;

-- Where the next tenant goes. Without `onto`, an empty shard is put in use only if there is no other.
CREATE OR REPLACE FUNCTION eventloom_router._drain_target(shard text, onto text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target text;
BEGIN
    IF cardinality(onto) = 0 OR shard = ANY (onto) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "onto" must name other shards than the one that is drained';
    END IF;
    PERFORM eventloom_router._require_open_shard(s) FROM unnest(onto) s;
    SELECT s.shard INTO target FROM eventloom_router.shards s
    WHERE s.shard <> shard AND NOT eventloom_router._is_draining(s.shard) AND (onto IS NULL OR s.shard = ANY (onto))
    ORDER BY onto IS NULL AND s.tenants = 0, s.tenants, s.shard LIMIT 1;
    IF NOT FOUND AND EXISTS (SELECT FROM eventloom_router.placements p WHERE p.database = shard) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('no other shard can take the tenants of shard "%s"', shard), HINT = 'Call eventloom_router.add_shard().';
    END IF;
    RETURN target;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._begin_drain(shard text, onto text[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom_router._lock_shard(shard), eventloom_router._drain_target(shard, onto);
    INSERT INTO eventloom_router.draining_shards VALUES (shard) ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('drain_shard', NULL, jsonb_build_object('shard', shard, 'onto', onto));
END
$$;

-- Names for a message, or NULL if there are none.
CREATE OR REPLACE FUNCTION eventloom_router._some_of(names text[]) RETURNS text
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT string_agg(format('"%s"', n.name), ', ' ORDER BY n.name COLLATE "C")
           || CASE WHEN cardinality(names) > 5 THEN format(' and %s more', cardinality(names) - 5) ELSE '' END
    FROM (SELECT name FROM unnest(names) name ORDER BY name COLLATE "C" LIMIT 5) n
$$;

-- The next move of a drain. An unfinished one comes first, with no target. No row means that the shard is empty.
CREATE OR REPLACE FUNCTION eventloom_router._drain_step(shard text, onto text[]) RETURNS TABLE (tenant text, target text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    left_over text;
BEGIN
    IF NOT eventloom_router._is_draining(eventloom_router._require_shard(shard)) THEN
        RAISE SQLSTATE 'LM009' USING MESSAGE = format('the drain of shard "%s" has been cancelled', shard);
    END IF;
    SELECT m.tenant INTO tenant FROM eventloom_router.moves m WHERE shard IN (m.source, m.target) ORDER BY 1 LIMIT 1;
    IF NOT FOUND THEN
        SELECT p.tenant INTO tenant FROM eventloom_router.placements p WHERE p.database = shard AND p.state = 'placed' ORDER BY 1 LIMIT 1;
        target := eventloom_router._drain_target(shard, onto);
    END IF;
    IF tenant IS NOT NULL THEN
        RETURN NEXT;
        RETURN;
    END IF;

    left_over := coalesce(
        eventloom_router._some_of(ARRAY(SELECT p.tenant FROM eventloom_router.placements p WHERE p.database = shard)),
        eventloom_router._some_of(ARRAY(SELECT c.tenant FROM unnest(eventloom_router._all_copies(NULL, ARRAY[shard])) c WHERE c.live)));
    IF left_over IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('shard "%s" has tenants that cannot be moved: %s', shard, left_over),
            HINT = 'Finish creating or deleting them, or have eventloom_router.reconcile() place them. Then call again.';
    END IF;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.drain_shard(shard text, onto text[] DEFAULT NULL)
    LANGUAGE plpgsql AS $$
DECLARE
    step pg_catalog.record;
BEGIN
    PERFORM eventloom_router._begin_drain(shard, onto);
    LOOP
        COMMIT;
        SELECT * INTO step FROM eventloom_router._drain_step(shard, onto);
        EXIT WHEN NOT FOUND;
        CALL eventloom_router.move_tenant(step.tenant, step.target);
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.drain_shard IS
    'Closes a shard to new tenants, and moves all of its own to other shards. It can be run again.';

CREATE OR REPLACE FUNCTION eventloom_router.cancel_drain(shard text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._lock_shard(shard);
    DELETE FROM eventloom_router.draining_shards d WHERE d.shard = cancel_drain.shard;
    SELECT eventloom._audit('cancel_drain', NULL, jsonb_build_object('shard', shard));
$$;
COMMENT ON FUNCTION eventloom_router.cancel_drain IS 'Lets a drained shard take tenants again. Those that have left stay away.';
