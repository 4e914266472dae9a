-- The operator's choice of the copy that is the tenant.

-- Whether a copy has all that the tenant had at some moment.
CREATE OR REPLACE FUNCTION eventloom_router._is_whole(copy eventloom_router._copy) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF copy.live OR copy.state = 'moved' AND copy.phase IN ('fenced', 'ready') THEN
        RETURN true;
    ELSIF copy.state = 'moved' AND copy.has_data AND coalesce(copy.phase, 'handed_over') = 'handed_over' THEN
        RETURN NOT (SELECT q::boolean FROM eventloom_router._query(copy.database, eventloom_router._discarded_query(copy.tenant)) q);
    END IF;
    RETURN false;
END
$$;

-- Opens or fences one copy, and ends whatever move it was part of. The choice is recorded there as a move of its own,
-- which tells later that this copy has been weighed against the others.
CREATE OR REPLACE FUNCTION eventloom_router._settle_copy(copy eventloom_router._copy, kept text, choice uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    phase CONSTANT text := CASE WHEN copy.database = kept THEN 'kept'
                                WHEN copy.phase IN ('receiving', 'abandoned') THEN 'abandoned' ELSE 'handed_over' END;
    state CONSTANT text := CASE WHEN copy.database <> kept THEN 'moved' WHEN copy.live THEN copy.state ELSE 'suspended' END;
BEGIN
    PERFORM eventloom_router._query(copy.database, format('SELECT eventloom._set_state(%L, %L, ''keep_copy'')', copy.tenant, state),
        after => ARRAY[format('DO %L', format($command$
            BEGIN
                IF to_regclass('eventloom.tenant_moves') IS NOT NULL THEN
                    PERFORM FROM eventloom.tenant_moves WHERE tenant = %1$L FOR UPDATE;
                    PERFORM eventloom._drop_replication(%1$L);
                    PERFORM eventloom._record_move(%1$L, %2$L, %3$L, %4$L,
                        %5$L OR (SELECT rows_left FROM eventloom.tenant_moves WHERE tenant = %1$L) IS NOT FALSE, NULL);
                END IF;
                PERFORM eventloom._lock_tenant(%1$L, %6$L);
            END$command$, copy.tenant, choice, phase, kept, copy.live AND copy.database <> kept, ARRAY[copy.state])),
            eventloom_router._audit_command('keep_copy', copy.tenant)]);
    PERFORM eventloom_router._end_leftovers(jsonb_populate_record(copy, jsonb_build_object('phase', phase))) WHERE copy.replicating;
END
$$;

-- The others are fenced before this one is opened, so a failure never leaves two that are writable.
CREATE OR REPLACE FUNCTION eventloom_router.keep_copy(tenant text, database text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    choice CONSTANT uuid := gen_random_uuid();
    copies eventloom_router._copy[];
    copy eventloom_router._copy;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_name(database, 'database', 63),
            eventloom._require_read_committed('keep_copy');
    PERFORM FROM eventloom_router.placements p WHERE p.tenant = tenant FOR UPDATE;
    IF NOT EXISTS (SELECT FROM eventloom_router.databases d WHERE d.database = database) THEN
        RAISE undefined_object USING MESSAGE = format('database "%s" is not known to the router', database);
    END IF;
    copies := ARRAY(SELECT c FROM unnest(eventloom_router._all_copies(tenant)) c WHERE c.standing <> 'unclaimed');
    IF EXISTS (SELECT FROM unnest(copies) c WHERE c.standing = 'found') THEN
        PERFORM eventloom_router._refuse_stale(format('tenant "%s" has a copy in a database that the router does not know', tenant), copies);
    ELSIF NOT eventloom_router._is_whole((SELECT c FROM unnest(copies) c WHERE c.database = database)) THEN
        PERFORM eventloom_router._refuse_stale(format('database "%s" has no whole copy of tenant "%s"', database, tenant), copies);
    ELSIF eventloom_router._is_moving(tenant, copies) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is being moved', tenant), HINT = 'Call eventloom_router.move_tenant() or abort_move().';
    END IF;

    PERFORM eventloom_router._warn_irreversible('keep_copy');
    FOR copy IN SELECT * FROM unnest(copies) c WHERE c.live OR c.state = 'moved' ORDER BY c.database = database, c.phase IN ('sending', 'fenced') LOOP
        PERFORM eventloom_router._settle_copy(copy, database, choice);
    END LOOP;
    DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
    PERFORM eventloom_router._correct_placement(tenant, database, 'placed');
    copies := ARRAY(SELECT c FROM eventloom_router._copies(tenant) c WHERE c.standing = 'known' AND c.error IS NULL);
    PERFORM eventloom_router._correct_old_copies(tenant, copies, '{}'), eventloom_router._share_decision(tenant, copies);
    PERFORM eventloom._audit('keep_copy', tenant, jsonb_build_object('database', database));
END
$$;
COMMENT ON FUNCTION eventloom_router.keep_copy IS
    'Settles which copy is the tenant: fences the others, which become old copies. One that was fenced is opened as suspended.';
