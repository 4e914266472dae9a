-- Moving a tenant: a state machine with one committed step at a time, each of which can be repeated.
--
--   preparing, clearing, [publishing, subscribing, copying, catching_up,] switching, activating, finishing;  or refused
--
-- The row in `moves` only says what to try next. The two databases keep the records that count (eventloom.tenant_moves),
-- and refuse a step that does not follow from them. So two copies are never writable, whatever becomes of this database.

CREATE OR REPLACE FUNCTION eventloom_router._require_mover(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    version CONSTANT text := eventloom_router._query(database,
        'SELECT extversion FROM pg_extension WHERE extname = ''eventloom'' AND to_regclass(''eventloom.tenant_moves'') IS NULL');
BEGIN
    IF version IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('database "%s" has eventloom %s, and a move needs 0.2.0 on both sides', database, version),
            HINT = 'Run ALTER EXTENSION eventloom UPDATE there.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._store_move(move eventloom_router.moves) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE eventloom_router.moves m
    SET (phase, copied, move_id, progress)
      = (move.phase, move.copied, move.move_id, move.progress || jsonb_build_object('stepped_at', clock_timestamp()))
    WHERE m.tenant = move.tenant
$$;

-- The source has handed over, so the calls go to the target from now on.
CREATE OR REPLACE FUNCTION eventloom_router._follow_hand_over(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE eventloom_router.placements p SET database = move.target WHERE p.tenant = move.tenant;
    move.phase := 'activating';
END
$$;

-- Finds where an interrupted move really stands. Its source may have been taking writes again for a long time.
CREATE OR REPLACE FUNCTION eventloom_router._resume_move(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source_phase text;
BEGIN
    IF move.phase IN ('activating', 'finishing') THEN
        RETURN;
    END IF;
    PERFORM eventloom_router._require_mover(move.source);
    IF move.move_id IS NULL THEN
        PERFORM eventloom_router._undo_old_move(move);
    ELSE
        source_phase := eventloom_router._ask(move, move.source, '_lift_fence');
    END IF;

    move.progress := move.progress - '{restarts, stops, idle_since, round_trip, error}'::text[];

    -- A row that reconcile() has rebuilt has no progress.
    IF source_phase = 'sending' AND NOT move.progress ? 'rows_left' THEN
        move.progress := jsonb_build_object('rows_left', eventloom_router._query(move.source,
            format('SELECT rows_left FROM eventloom.tenant_moves WHERE tenant = %L', move.tenant))::boolean);
    END IF;

    IF source_phase = 'handed_over' THEN
        move := eventloom_router._follow_hand_over(move);
    ELSIF source_phase IS DISTINCT FROM 'sending' THEN
        PERFORM eventloom_router._require_source(move.tenant, move.source);
        move.move_id := gen_random_uuid();
        move.phase := 'preparing';
    ELSIF move.phase IN ('copying', 'catching_up', 'switching') AND move.progress ->> 'method' = 'replication'
          AND eventloom_router._copy_fault(move) IS NULL THEN
        PERFORM eventloom_router._ask(move, move.target, '_follow_source');
        move := eventloom_router._send_marker(move);
        move.phase := 'copying';
    ELSE
        move.phase := 'preparing';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._require_source(tenant text, source text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom_router._call(source, '_require_state', tenant, (eventloom._states('move') || '{moved}')::text) = 'moved' THEN
        RAISE SQLSTATE 'LM005' USING
            MESSAGE = format('tenant "%s" is not active in "%s": it is moved', tenant, source),
            HINT = 'The router''s records are out of date. Call eventloom_router.reconcile().';
    END IF;
END
$$;

-- Whether the protected rows stay. Read models cannot be told from other tables, and must not part from their checkpoints.
CREATE OR REPLACE FUNCTION eventloom_router._may_leave_rows(source text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM eventloom_router._query(source, 'SELECT name FROM eventloom.projections WHERE handler IS NOT NULL')) THEN
        RAISE WARNING 'the protected rows move too, because the store has read models, which would be wrong without them'
            USING HINT = 'Leave out leave_protected_rows. Nothing needs to be replayed or copied afterwards.';
        RETURN false;
    END IF;
    RETURN true;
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
    ELSIF move.tenant IS NOT NULL THEN
        PERFORM eventloom_router._store_move(eventloom_router._resume_move(move));
        RETURN;
    END IF;
    PERFORM eventloom_router._require_source(tenant, source);
    IF heading_for IS NOT NULL THEN
        RETURN;
    END IF;

    PERFORM eventloom_router._require_mover(source);
    IF shard IS NOT NULL THEN
        PERFORM eventloom_router._check_spread(tenant, eventloom_router._require_shard(shard));
    END IF;
    PERFORM eventloom_router._pull_decision(tenant, source);
    INSERT INTO eventloom_router.moves (tenant, source, target, move_id, progress)
    VALUES (tenant, source, coalesce(shard, eventloom_router._reserve_database(tenant, server)), gen_random_uuid(),
            jsonb_build_object('rows_left', CASE WHEN leave_protected_rows THEN eventloom_router._may_leave_rows(source) ELSE false END));
END
$$;

-- Stops the source's writes, brings the target level, and has the source hand over. A failure lets the writes go on.
CREATE OR REPLACE FUNCTION eventloom_router._switch(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- The fence, the last writers and the last changes may each take this long, and routed calls still wait them out.
    patience CONSTANT interval := eventloom_router._patience(move) / 4;
    time_limit CONSTANT text := format('SET LOCAL lock_timeout = %s', ceil(1000 * extract(epoch FROM patience)));
    replicated CONSTANT integer := jsonb_array_length(move.progress -> 'replicated');
    fenced CONSTANT text[] := array_remove(eventloom_router._move_tables(move, 'fenced'), 'eventloom.move_markers');
    seal jsonb;
    outcome jsonb;
    detail text;
BEGIN
    LOCK eventloom_router.migrations IN SHARE MODE;
    BEGIN
        seal := eventloom_router._query(move.source,
            format('SELECT eventloom._seal_move(%L, %L, %s)', move.tenant, move.move_id, replicated),
            after => ARRAY[time_limit, format('SELECT eventloom._raise_fence(%L, %L)', move.tenant, move.move_id),
                           'COMMIT AND CHAIN', time_limit])::jsonb;
        IF seal ->> 'fault' IS NULL AND fenced <> '{}' THEN
            PERFORM eventloom_router._copy_tables(move, fenced);
        END IF;
        IF seal ->> 'fault' IS NULL THEN
            outcome := eventloom_router._query(move.target, format(
                'SELECT eventloom._get_ready(%L, %L, %s, %L, %L, %L)', move.tenant, move.move_id, replicated,
                fenced <> '{}' AND NOT (move.progress -> 'rows_left')::boolean, seal, extract(epoch FROM patience)),
                after => ARRAY[time_limit])::jsonb;
        END IF;
        outcome := coalesce(outcome, seal);

        IF outcome ->> 'fault' IS NULL AND outcome ->> 'state' = 'arrived' THEN
            PERFORM eventloom_router._ask(move, move.source, '_hand_over', seal ->> 'marker');
            IF outcome -> 'missing_roles' <> '[]' THEN
                RAISE WARNING 'the roles % had tenant "%" granted, and do not exist in "%"', outcome -> 'missing_roles', move.tenant, move.target
                    USING HINT = 'Create them there, and call eventloom.grant_tenant().';
            END IF;
            move := eventloom_router._follow_hand_over(move);
            RETURN;
        ELSIF outcome ->> 'fault' IS NOT NULL THEN
            move := eventloom_router._start_over(move, outcome ->> 'fault');
        ELSIF outcome ->> 'state' = 'stopped' THEN
            move.phase := 'catching_up';
            move.progress := move.progress || jsonb_build_object('marker', seal -> 'marker');
        ELSE
            RAISE lock_not_available USING
                MESSAGE = format('the copy of tenant "%s" did not catch up within %s, so its writes go on in the source', move.tenant, patience),
                HINT = 'Call eventloom_router.move_tenant() again when it writes less, or suspend it first.';
        END IF;
    EXCEPTION
        WHEN integrity_constraint_violation OR data_exception THEN
            GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
            move := eventloom_router._refuse_rows(move, SQLSTATE, SQLERRM, detail);
        WHEN OTHERS OR query_canceled THEN
            PERFORM eventloom_router._ask(move, move.source, '_lift_fence');
            RAISE;
    END;
    PERFORM eventloom_router._ask(move, move.source, '_lift_fence');
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._activate(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A source that was restored from a backup may have the tenant again. One that is down cannot take it back.
    BEGIN
        PERFORM eventloom_router._query(move.source, CASE WHEN move.move_id IS NULL
            THEN format('SELECT eventloom._require_state(%L, ''{moved}'')', move.tenant)
            ELSE format('SELECT eventloom._lock_move(%L, %L, ''{handed_over}'')', move.tenant, move.move_id) END);
    EXCEPTION WHEN connection_exception THEN
        NULL;
    END;
    IF move.move_id IS NULL THEN
        PERFORM eventloom_router._open_old_copy(move, move.target);
    ELSE
        move.copied := eventloom_router._ask(move, move.target, '_open_tenant')::bigint;
    END IF;
    INSERT INTO eventloom_router.old_copies VALUES (move.tenant, move.source) ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('move_tenant', move.tenant,
        jsonb_build_object('source', move.source, 'target', move.target, 'events', move.copied));
    RAISE NOTICE 'tenant "%" is now in "%", at offset %', move.tenant, move.target, move.copied;
    move.phase := 'finishing';
END
$$;

-- Returns false when the move is over, or has been refused.
CREATE OR REPLACE FUNCTION eventloom_router._move_step(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    seen eventloom_router.moves;
    move eventloom_router.moves;
    report jsonb;
BEGIN
    -- The long waits come before the lock. A new slot waits for every transaction on its server that has written or
    -- locked a row, and this database may be on that server.
    PERFORM eventloom_router._require_own_transaction(), eventloom._check_name(tenant, 'tenant', 128);
    SELECT * INTO seen FROM eventloom_router.moves m WHERE m.tenant = tenant AND m.move_id IS NOT NULL;
    IF seen.phase = 'subscribing' THEN
        PERFORM eventloom_router._ask(seen, seen.source, '_create_move_slot');
    ELSIF seen.phase IN ('copying', 'catching_up') THEN
        report := eventloom_router._call(seen.target, '_await_marker', tenant, seen.progress ->> 'marker', '2 s')::jsonb;
    END IF;

    PERFORM eventloom_router._lock_placement(tenant), set_config('synchronous_commit', 'on', true);
    SELECT * INTO move FROM eventloom_router.moves m WHERE m.tenant = tenant;
    IF NOT FOUND OR move.phase = 'refused' THEN
        RETURN false;
    ELSIF move.move_id IS NULL AND move.phase NOT IN ('activating', 'finishing') THEN
        move := eventloom_router._resume_move(move);
    ELSIF move.move_id IS NOT NULL AND move IS DISTINCT FROM seen THEN
        RETURN true;  -- another session has taken a step meanwhile
    ELSE
        CASE move.phase
        WHEN 'preparing' THEN
            move := eventloom_router._prepare_move(move);
        WHEN 'clearing' THEN
            IF NOT eventloom_router._ask(move, move.target, '_clear_copy')::boolean THEN
                move.phase := CASE move.progress ->> 'method' WHEN 'fence' THEN 'switching' ELSE 'publishing' END;
            END IF;
        WHEN 'publishing' THEN
            IF NOT eventloom_router._ask(move, move.source, '_publish_tables', eventloom_router._move_tables(move, 'replicated')::text,
                                         extract(epoch FROM eventloom_router._patience(move))::text)::boolean THEN
                move.phase := 'subscribing';
            END IF;
        WHEN 'subscribing' THEN
            move := eventloom_router._subscribe(move);
        WHEN 'copying', 'catching_up' THEN
            move := eventloom_router._follow_copy(move, report);
        WHEN 'switching' THEN
            move := CASE WHEN move.progress ? 'method' THEN eventloom_router._switch(move) ELSE eventloom_router._resume_move(move) END;
        WHEN 'activating' THEN
            move := eventloom_router._activate(move);
        WHEN 'finishing' THEN
            PERFORM eventloom_router._tidy(move, side) FROM unnest(ARRAY[move.target, move.source]) side WHERE move.move_id IS NOT NULL;
            DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
            RETURN false;
        END CASE;
    END IF;
    PERFORM eventloom_router._store_move(move);
    RETURN true;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.move_tenant(
    tenant text, shard text DEFAULT NULL, server text DEFAULT NULL, leave_protected_rows boolean DEFAULT false
)
    LANGUAGE plpgsql AS $$
DECLARE
    refusal pg_catalog.text[];
BEGIN
    COMMIT;
    PERFORM eventloom_router._begin_move(tenant, shard, server, leave_protected_rows);
    COMMIT;
    WHILE eventloom_router._move_step(tenant) LOOP
        COMMIT;
    END LOOP;
    COMMIT;
    refusal := eventloom_router._take_refusal(tenant);
    IF refusal IS NOT NULL THEN
        COMMIT;
        RAISE USING ERRCODE = refusal[1], MESSAGE = refusal[2], DETAIL = refusal[3], HINT = refusal[4];
    END IF;
END
$$;
COMMENT ON PROCEDURE eventloom_router.move_tenant IS
    'Moves a tenant to a shard, or to a new dedicated database on a server, while it keeps writing. Run it again to resume.';
