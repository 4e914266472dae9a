-- Giving a move up, and removing what a move has needed.

-- Removes a move's slots, publication or subscription from one database, and puts its replica identities back.
CREATE OR REPLACE FUNCTION eventloom_router._tidy(move eventloom_router.moves, database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    more boolean := eventloom_router._query(database, 'SELECT EXISTS (TABLE eventloom.widened_identities)',
                                            after => ARRAY[format('SELECT eventloom._end_replication(%L)', move.tenant)])::boolean;
BEGIN
    WHILE more LOOP
        more := eventloom_router._query(database, 'SELECT eventloom._narrow_identity()')::boolean;
    END LOOP;
END
$$;

-- A move of 0.1.0 kept no record in its databases, so all are asked before one of its copies is opened.
CREATE OR REPLACE FUNCTION eventloom_router._open_old_copy(move eventloom_router.moves, database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    homes eventloom_router._copy[];
BEGIN
    IF eventloom_router._call(database, '_require_state', move.tenant, eventloom._states('decide')::text) = 'moved' THEN
        homes := eventloom_router._true_copies(eventloom_router._all_copies(move.tenant));
        IF cardinality(homes) > 0 THEN
            PERFORM eventloom_router._refuse_stale(
                format('the router''s record of the move of tenant "%s" is out of date', move.tenant), homes);
        END IF;
        PERFORM eventloom_router._call(database, '_unfence', move.tenant, move.tenant_state);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._undo_old_move(move eventloom_router.moves) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF move.phase = 'switching' THEN
        PERFORM eventloom_router._open_old_copy(move, move.source);
    END IF;
    PERFORM eventloom_router._require_source(move.tenant, move.source);
END
$$;

-- It needs only the source, so it works while the target is down. Returns whether the target has a copy from the move.
CREATE OR REPLACE FUNCTION eventloom_router._roll_back(move eventloom_router.moves) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    outcome text;
    has_copy boolean := true;
BEGIN
    IF move.move_id IS NOT NULL THEN
        outcome := eventloom_router._ask(move, move.source, '_keep_tenant');
    ELSIF move.phase IN ('activating', 'finishing') THEN
        outcome := 'handed_over';
    ELSE
        PERFORM eventloom_router._undo_old_move(move);
        outcome := 'kept';
    END IF;
    IF outcome = 'handed_over' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the move of tenant "%s" has switched to its target, and cannot be aborted', move.tenant),
            HINT = 'Finish it with eventloom_router.move_tenant(), then move the tenant back.';
    ELSIF outcome IS NULL OR move.phase IN ('activating', 'finishing') THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the router''s record of the move of tenant "%s" is out of date', move.tenant),
            HINT = 'Call eventloom_router.reconcile().';
    END IF;

    IF move.move_id IS NOT NULL THEN
        BEGIN
            has_copy := EXISTS (SELECT FROM eventloom_router.databases d WHERE d.database = move.target AND d.prepared);
            has_copy := CASE WHEN has_copy THEN eventloom_router._ask(move, move.target, '_abandon_move')::boolean ELSE false END;
        EXCEPTION
            WHEN undefined_function OR object_not_in_prerequisite_state THEN
                has_copy := false;  -- its version could not begin the move
            WHEN connection_exception OR operator_intervention THEN
                RAISE WARNING 'database "%" cannot be reached, and may still have the subscription of the move', move.target
                    USING HINT = 'Call eventloom_router.delete_old_copies() when it is back.';
        END;
        PERFORM eventloom_router._tidy(move, move.source);
    END IF;
    INSERT INTO eventloom_router.old_copies
    SELECT move.tenant, d.database FROM eventloom_router.databases d
    WHERE d.database = move.target AND (has_copy OR d.dedicated_to IS NOT NULL) ON CONFLICT DO NOTHING;
    DELETE FROM eventloom_router.moves m WHERE m.tenant = move.tenant;
    PERFORM eventloom._audit('abort_move', move.tenant,
        jsonb_strip_nulls(jsonb_build_object('target', move.target, 'sqlstate', move.progress -> 'error' -> 'code')));
    RETURN has_copy;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.abort_move(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom_router._lock_placement(tenant), eventloom_router._warn_irreversible('abort_move');
    PERFORM eventloom_router._roll_back(m) FROM eventloom_router.moves m WHERE m.tenant = tenant;
END
$$;
COMMENT ON FUNCTION eventloom_router.abort_move IS 'Gives up an interrupted move. The tenant stays where it was.';

-- Rolls a refused move back, and returns the SQLSTATE, message, detail and hint to raise. NULL for any other move.
-- The partial copy goes at once: it may hold global keys that the target's tenants want.
CREATE OR REPLACE FUNCTION eventloom_router._take_refusal(tenant text) RETURNS text[]
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom_router.moves;
    more boolean;
BEGIN
    PERFORM eventloom_router._require_own_transaction(), eventloom_router._lock_placement(tenant);
    SELECT * INTO move FROM eventloom_router.moves m WHERE m.tenant = tenant AND m.phase = 'refused';
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    more := eventloom_router._roll_back(move);
    WHILE more LOOP
        more := eventloom_router._ask(move, move.target, '_clear_copy')::boolean;
    END LOOP;
    RETURN ARRAY(SELECT coalesce(move.progress -> 'error' ->> field, '') FROM unnest('{code, message, detail, hint}'::text[]) field);
END
$$;
