-- Moving a tenant: a state machine with one committed step at a time, each of which can be repeated.
--
-- The target stays fenced until the step after the placement has been switched and committed.
-- The source is fenced before that, and unfenced only while the placement still names it.
-- So two copies are never writable, wherever this is interrupted.

CREATE OR REPLACE FUNCTION eventloom_router._check_protected_rows(tenant text, source text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables text;
BEGIN
    SELECT string_agg(t, ', ') INTO tables
    FROM eventloom_router._query(source, format('SELECT eventloom._has_protected_rows(%L)', tenant)) t;
    IF tables IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" has rows in protected tables, which a move does not copy', tenant),
            DETAIL = format('They are in %s.', tables),
            HINT = 'Pass leave_protected_rows => true. Afterwards replay the projections, and copy any other rows.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._begin_move(tenant text, shard text, server text, leave_protected_rows boolean)
    RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    source text := (eventloom_router._lock_placement(tenant)).database;
    move eventloom_router.moves;
    heading_for text;
BEGIN
    PERFORM eventloom._check_given(leave_protected_rows, 'leave_protected_rows');
    SELECT * INTO move FROM eventloom_router.moves m WHERE m.tenant = tenant;
    IF num_nonnulls(shard, server) = 2 OR num_nonnulls(shard, server, move.tenant) = 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'give either a shard, or a server for a dedicated database';
    END IF;

    -- Where it is going, or is already.
    SELECT d.database INTO heading_for FROM eventloom_router.databases d
    WHERE d.database = coalesce(move.target, source)
      AND (num_nonnulls(shard, server) = 0 OR CASE WHEN d.dedicated_to IS NULL THEN d.database = shard ELSE d.server = server END);
    IF move.tenant IS NOT NULL AND heading_for IS NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is being moved to "%s"', tenant, move.target),
            HINT = 'Finish that move, or call eventloom_router.abort_move().';
    ELSIF move.phase = 'switching' THEN
        -- The source may have been taking writes again for a long time.
        PERFORM eventloom_router._call(source, '_unfence', tenant, move.tenant_state);
        UPDATE eventloom_router.moves m SET phase = 'catching_up', lag = NULL WHERE m.tenant = tenant;
    END IF;
    IF heading_for IS NOT NULL THEN
        RETURN;
    END IF;

    PERFORM eventloom_router._call(source, '_require_state', tenant, eventloom._states('move')::text);
    IF NOT leave_protected_rows THEN
        PERFORM eventloom_router._check_protected_rows(tenant, source);
    END IF;
    IF shard IS NOT NULL THEN
        PERFORM eventloom_router._check_spread(tenant, eventloom_router._require_shard(shard));
    END IF;
    PERFORM eventloom_router._pull_decision(tenant, source);
    INSERT INTO eventloom_router.moves (tenant, source, target)
    VALUES (tenant, source, coalesce(shard, eventloom_router._reserve_database(tenant, server)));
END
$$;

-- Copies one chunk of the log. The target's answer corrects `copied` after an interruption.
CREATE OR REPLACE FUNCTION eventloom_router._copy_chunk(INOUT move eventloom_router.moves, final boolean)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    chunk text := eventloom_router._call(move.source, '_log_chunk', move.tenant, move.copied::text, final::text);
    bounds jsonb := chunk::jsonb - 'records';
BEGIN
    move.copied := eventloom_router._call(move.target, '_store_chunk', move.tenant, chunk)::bigint;
    IF move.copied > (bounds ->> 'head')::bigint THEN
        RAISE data_corrupted USING
            MESSAGE = format('the copy of tenant "%s" has events that its source lacks', move.tenant),
            HINT = 'Was the source restored? Call eventloom_router.abort_move() and start again.';
    END IF;
    -- NULL if the chunk did not fit, and so was not stored.
    move.lag := CASE WHEN move.copied = (bounds ->> 'last')::bigint THEN (bounds ->> 'head')::bigint - move.copied END;
END
$$;

-- Stops the source's writes, copies the rest and switches the placement. A failure lets them go on.
CREATE OR REPLACE FUNCTION eventloom_router._switch(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    BEGIN
        move.tenant_state := coalesce(nullif(eventloom_router._call(move.source, '_fence', move.tenant), 'moved'),
                                      move.tenant_state);
        LOOP
            move := eventloom_router._copy_chunk(move, true);
            EXIT WHEN move.lag = 0;
        END LOOP;
    EXCEPTION WHEN OTHERS OR query_canceled THEN
        PERFORM eventloom_router._call(move.source, '_unfence', move.tenant, move.tenant_state);
        RAISE;
    END;
    UPDATE eventloom_router.placements p SET database = move.target WHERE p.tenant = move.tenant;
    move.phase := 'activating';
END
$$;

-- Returns false when the move is over.
CREATE OR REPLACE FUNCTION eventloom_router._move_step(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom_router.moves;
    before eventloom_router.moves;
    chunk jsonb;
BEGIN
    PERFORM eventloom_router._require_own_transaction();
    PERFORM eventloom_router._lock_placement(tenant), set_config('synchronous_commit', 'on', true);
    SELECT * INTO move FROM eventloom_router.moves m WHERE m.tenant = tenant;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    before := move;

    CASE move.phase
    WHEN 'preparing' THEN
        PERFORM eventloom_router._prepare_database(move.target)
        FROM eventloom_router.databases d WHERE d.database = move.target AND NOT d.prepared;
        PERFORM eventloom_router._call(move.target, '_require_valid', format('tenant "%s" cannot move there', tenant));
        PERFORM eventloom_router._call(move.target, '_receive_tenant', tenant, 'moved', 'move_tenant');
        DELETE FROM eventloom_router.old_copies c WHERE (c.tenant, c.database) = (tenant, move.target);
        move.phase := 'clearing';
    WHEN 'clearing' THEN
        IF NOT eventloom_router._call(move.target, '_discard_batch', tenant, 'false')::boolean THEN
            move.phase := 'events';
        END IF;
    WHEN 'events', 'catching_up' THEN
        move := eventloom_router._copy_chunk(move, false);
        IF move.copied / 100000 > before.copied / 100000 THEN
            RAISE NOTICE 'copied % events', move.copied;
        END IF;
        -- Up to date, or no longer gaining on the writers.
        IF move.lag = 0 OR move.lag >= before.lag THEN
            move.phase := CASE move.phase WHEN 'events' THEN 'snapshots' ELSE 'switching' END;
            move.tenant_state := eventloom_router._call(move.source, '_require_state', tenant, (eventloom._states('move') || '{moved}')::text);
            move.tenant_state := coalesce(nullif(move.tenant_state, 'moved'), before.tenant_state);
        END IF;
    WHEN 'snapshots' THEN
        chunk := eventloom_router._call(move.source, '_snapshot_chunk', tenant, move.last_snapshot)::jsonb;
        IF chunk ->> 'last' IS NULL THEN
            move.phase := 'catching_up';
            move.lag := NULL;
        ELSE
            PERFORM eventloom_router._call(move.target, '_store_records', tenant,
                                           ARRAY(SELECT jsonb_array_elements(chunk -> 'records'))::text);
            move.last_snapshot := chunk ->> 'last';
        END IF;
    WHEN 'switching' THEN
        move := eventloom_router._switch(move);
    WHEN 'activating' THEN
        PERFORM eventloom_router._call(move.target, '_unfence', tenant, move.tenant_state);
        INSERT INTO eventloom_router.old_copies VALUES (tenant, move.source) ON CONFLICT DO NOTHING;
        DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
        PERFORM eventloom._audit('move_tenant', tenant,
            jsonb_build_object('source', move.source, 'target', move.target, 'events', move.copied));
        RAISE NOTICE 'tenant "%" is now in "%", at offset %', tenant, move.target, move.copied;
        RETURN false;
    END CASE;

    UPDATE eventloom_router.moves m
    SET (phase, copied, lag, last_snapshot, tenant_state) = (move.phase, move.copied, move.lag, move.last_snapshot, move.tenant_state)
    WHERE m.tenant = tenant;
    RETURN true;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.move_tenant(
    tenant text, shard text DEFAULT NULL, server text DEFAULT NULL, leave_protected_rows boolean DEFAULT false
)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom_router._begin_move(tenant, shard, server, leave_protected_rows);
    COMMIT;
    WHILE eventloom_router._move_step(tenant) LOOP
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.move_tenant IS
    'Moves a tenant to a shard, or to a new dedicated database on a server, while it keeps writing. Run it again to resume.';

-- It needs only the source, so it works while the target is down.
CREATE OR REPLACE FUNCTION eventloom_router.abort_move(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom_router.moves;
BEGIN
    PERFORM eventloom_router._lock_placement(tenant);
    DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant RETURNING * INTO move;
    IF NOT FOUND THEN
        RETURN;
    ELSIF move.phase = 'activating' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the move of tenant "%s" has switched to its target, and cannot be aborted', tenant),
            HINT = 'Finish it with eventloom_router.move_tenant(), then move the tenant back.';
    ELSIF move.phase = 'switching' THEN
        PERFORM eventloom_router._call(move.source, '_unfence', tenant, move.tenant_state);
    END IF;
    INSERT INTO eventloom_router.old_copies VALUES (tenant, move.target) ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('abort_move', tenant, jsonb_build_object('target', move.target));
END
$$;
COMMENT ON FUNCTION eventloom_router.abort_move IS 'Gives up an interrupted move. The tenant stays where it was.';
