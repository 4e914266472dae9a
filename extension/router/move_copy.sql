-- The first half of a move: comparing the two sides, and copying while the tenant keeps writing.
--
-- Each function takes the move's row and returns it as it is to be stored. Its `progress` has
--   method      "replication", or "fence" if everything is copied behind the fence
--   replicated  the tables that replication carries, and `fenced` the others
--   marker      the last marker sent, `sent_at` when, and `round_trip` how long the one before took
--   stepped_at  when the last step ended
--   rows_left   whether protected rows stay;  error  why the move was refused;  and counts of what went wrong.

CREATE OR REPLACE FUNCTION eventloom_router._ask(move eventloom_router.moves, database text, function name, VARIADIC arguments text[] DEFAULT '{}')
    RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._call(database, function, VARIADIC ARRAY[move.tenant, move.move_id::text] || arguments)
$$;

CREATE OR REPLACE FUNCTION eventloom_router._move_tables(move eventloom_router.moves, kind text) RETURNS text[]
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT jsonb_array_elements_text(move.progress -> kind))
$$;

-- How long routed calls wait for the source, which bounds the waits of a move too.
CREATE OR REPLACE FUNCTION eventloom_router._patience(move eventloom_router.moves) RETURNS interval
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT make_interval(secs => s.timeout_seconds)
    FROM eventloom_router.databases d JOIN eventloom_router.servers s USING (server) WHERE d.database = move.source
$$;

CREATE OR REPLACE FUNCTION eventloom_router._refuse_move(
    INOUT move eventloom_router.moves, code text, cause text, detail text, hint text
)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    move.phase := 'refused';
    move.progress := move.progress || jsonb_build_object('error', jsonb_build_object(
        'code', code, 'message', format('tenant "%s" cannot move to "%s": %s', move.tenant, move.target, cause),
        'detail', detail, 'hint', hint));
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._refuse_rows(INOUT move eventloom_router.moves, code text, cause text, detail text)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._refuse_move(move, code, cause, coalesce(nullif(detail, ''), 'The target does not take a row of the tenant.'),
                                         'Change that row, or the target, and move again.')
$$;

CREATE OR REPLACE FUNCTION eventloom_router._start_over(INOUT move eventloom_router.moves, cause text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    restarts CONSTANT integer := coalesce((move.progress -> 'restarts')::integer, 0) + 1;
BEGIN
    IF restarts > 3 THEN
        move := eventloom_router._refuse_move(move, 'LM009', cause, 'The copy was started four times.',
            'Move it at a time when its tables are not being altered or truncated.');
    ELSE
        RAISE NOTICE 'the copy of tenant "%" starts again: %', move.tenant, cause;
        move.phase := 'preparing';
        move.progress := move.progress || jsonb_build_object('restarts', restarts);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._differences(source jsonb, target jsonb) RETURNS text[]
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(format('%s is %s in the source, and %s in the target', key,
                            coalesce(s.value, 'missing'), coalesce(t.value, 'missing')) ORDER BY key COLLATE "C")
    FROM jsonb_each_text(source) s FULL JOIN jsonb_each_text(target) t USING (key)
    WHERE s.value IS DISTINCT FROM t.value
      -- A missing table is named, and not each of its columns too.
      AND NOT EXISTS (SELECT FROM jsonb_object_keys(source || target) k
                      WHERE key ^@ (regexp_replace(k, '^table', 'column') || '.') AND NOT (source ? k AND target ? k))
$$;

CREATE OR REPLACE FUNCTION eventloom_router._copy_behind_fence(INOUT move eventloom_router.moves, cause text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE NOTICE 'tenant "%" is copied behind the fence, so its writes pause for the whole copy: %', move.tenant, cause;
    move.progress := move.progress || jsonb_build_object('method', 'fence', 'replicated', '[]'::jsonb,
                                                         'fenced', (move.progress -> 'replicated') || (move.progress -> 'fenced'));
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._prepare_move(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rows_left CONSTANT text := coalesce(move.progress ->> 'rows_left', 'false');
    source jsonb;
    target jsonb;
    differences text[];
    slow record;
    obstacle text;
    detail text;
    hint text;
BEGIN
    PERFORM eventloom_router._prepare_database(move.target)
    FROM eventloom_router.databases d WHERE d.database = move.target AND NOT d.prepared;
    BEGIN
        PERFORM eventloom_router._require_mover(move.target);
        target := eventloom_router._call(move.target, '_offer_to_receive', move.tenant, rows_left)::jsonb;
    EXCEPTION WHEN SQLSTATE 'LM009' OR object_not_in_prerequisite_state THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
        move := eventloom_router._refuse_move(move, SQLSTATE, SQLERRM, detail, hint);
        RETURN;
    END;
    source := eventloom_router._ask(move, move.source, '_begin_sending', move.target, rows_left)::jsonb;
    differences := eventloom_router._differences(source -> 'store', target -> 'store');
    IF differences IS NOT NULL THEN
        move := eventloom_router._refuse_move(move, 'LM009', differences[1],
            format(E'The two databases differ in %s ways:\n%s', cardinality(differences), array_to_string(differences[:50], E'\n')),
            'Make them alike with eventloom_router.migrate(), and move again.');
        RETURN;
    END IF;
    BEGIN
        PERFORM eventloom_router._ask(move, move.target, '_begin_receiving', move.source, rows_left, target ->> 'fingerprint');
    EXCEPTION WHEN SQLSTATE 'LM009' THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
        move := eventloom_router._refuse_move(move, SQLSTATE, SQLERRM, detail, hint);
        RETURN;
    END;
    DELETE FROM eventloom_router.old_copies c WHERE (c.tenant, c.database) = (move.tenant, move.target);
    IF source ->> 'unprotected' IS NOT NULL THEN
        RAISE WARNING 'the rows of % stay behind, because they are not protected', source ->> 'unprotected'
            USING DETAIL = 'Handlers write these tables, or they are captured. The tenant''s events and checkpoints move.',
                  HINT = 'Copy the rows, or replay the projections in the target. A table that is protected moves with its tenant.';
    END IF;

    SELECT coalesce(jsonb_agg(key) FILTER (WHERE why IS NULL), '[]') AS replicated,
           coalesce(jsonb_object_agg(key, why) FILTER (WHERE why IS NOT NULL), '{}') AS tables INTO slow
    FROM jsonb_each_text(source -> 'tables'), coalesce(value, target -> 'tables' ->> key) why;
    move.progress := jsonb_build_object(
        'rows_left', rows_left::boolean, 'restarts', coalesce(move.progress -> 'restarts', '0'), 'method', 'replication',
        'replicated', slow.replicated, 'fenced', ARRAY(SELECT jsonb_object_keys(slow.tables)));
    obstacle := coalesce(source ->> 'obstacle', target ->> 'obstacle', slow.tables ->> 'eventloom.move_markers');
    IF obstacle IS NOT NULL THEN
        move := eventloom_router._copy_behind_fence(move, obstacle);
    ELSE
        FOR slow IN SELECT * FROM jsonb_each_text(slow.tables) LOOP
            RAISE NOTICE '% is copied behind the fence, which makes the pause longer: %', slow.key, slow.value;
        END LOOP;
    END IF;
    move.phase := 'clearing';
    move.copied := 0;
END
$$;

-- Leaves a connection open whose statements the other server neither logs nor shows. Returns that server's version.
CREATE OR REPLACE FUNCTION eventloom_router._connect_unlogged(server text, address text) RETURNS integer
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM eventloom_router._converse(server, address, ARRAY[$settings$
        SELECT count(set_config(name, value, false)) FROM (VALUES
            ('log_statement', 'none'), ('log_min_error_statement', 'panic'), ('log_min_duration_statement', '-1'),
            ('log_min_duration_sample', '-1'), ('log_transaction_sample_rate', '0'), ('track_activities', 'off'),
            ('debug_print_parse', 'off'), ('debug_print_rewritten', 'off'), ('debug_print_plan', 'off'),
            ('pg_stat_statements.track', 'none')) s (name, value)$settings$], NULL);
    SELECT eventloom_router._exchange('SHOW server_version_num')::integer;
$$;

-- Makes the disabled subscription. It holds the source's password, so it is sent from credentials.c.
CREATE OR REPLACE FUNCTION eventloom_router._create_subscription(
    target_server text, target_address text, source_server text, source_address text, name text
) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_create_subscription';

-- The slot exists by now.
CREATE OR REPLACE FUNCTION eventloom_router._subscribe(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sync_slots text := eventloom_router._call(move.target, '_sync_slots', move.tenant);
BEGIN
    IF sync_slots IS NULL THEN
        BEGIN
            PERFORM eventloom_router._create_subscription(
                target.server, eventloom_router._administrative_address(target.server, target.dbname, false),
                source.server, eventloom_router._address(source.server, source.dbname, s.timeout_seconds),
                eventloom._replication_name(move.move_id))
            FROM eventloom_router.databases source JOIN eventloom_router.servers s USING (server), eventloom_router.databases target
            WHERE source.database = move.source AND target.database = move.target;
        EXCEPTION WHEN connection_failure THEN
            -- If either side is down, these raise that.
            PERFORM eventloom_router._call(move.target, '_drop_replication', move.tenant),
                    eventloom_router._call(move.source, '_drop_replication', move.tenant);
            move := eventloom_router._copy_behind_fence(move, 'the target cannot connect to the source at the router''s address for it');
            move.phase := 'switching';
            RETURN;
        END;
        sync_slots := eventloom_router._call(move.target, '_sync_slots', move.tenant);
    END IF;

    -- Recorded first, so that the source alone can remove them.
    PERFORM eventloom_router._ask(move, move.source, '_note_sync_slots', sync_slots);
    IF NOT (move.progress -> 'rows_left')::boolean THEN
        PERFORM eventloom_router._call(move.target, '_follow_sequences',
            eventloom_router._call(move.source, '_sequence_positions', VARIADIC '{}'), 'true');
    END IF;
    move := eventloom_router._send_marker(move);
    PERFORM eventloom_router._ask(move, move.target, '_follow_source');
    move.phase := 'copying';
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._send_marker(INOUT move eventloom_router.moves)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    move.progress := move.progress || jsonb_build_object('marker', eventloom_router._ask(move, move.source, '_send_marker'),
                                                         'sent_at', extract(epoch FROM clock_timestamp()));
END
$$;

-- Copies tables through the router, in pieces of about 4 MB.
CREATE OR REPLACE FUNCTION eventloom_router._copy_tables(move eventloom_router.moves, names text[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    piece text[] := '{}'::text[];
    bytes bigint := 0;
    first boolean := true;
    next text;
BEGIN
    FOR next IN SELECT * FROM eventloom_router._query(move.source, format('SELECT * FROM eventloom._send_rows(%L, %L)', move.tenant, names)) LOOP
        piece := array_append(piece, next);
        bytes := bytes + octet_length(next);
        IF bytes > 4000000 THEN
            PERFORM eventloom_router._ask(move, move.target, '_receive_rows', names::text, first::text, piece::text);
            piece := '{}';
            bytes := 0;
            first := false;
        END IF;
    END LOOP;
    PERFORM eventloom_router._ask(move, move.target, '_receive_rows', names::text, first::text, piece::text);
END
$$;

-- A subscription leaves its error only in the server's log. Copying the protected rows directly meets it again, here.
CREATE OR REPLACE FUNCTION eventloom_router._explain_stop(INOUT move eventloom_router.moves, pending jsonb)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    detail text;
BEGIN
    PERFORM eventloom_router._call(move.target, '_drop_replication', move.tenant);
    PERFORM eventloom_router._copy_tables(move, ARRAY(
        SELECT name FROM unnest(eventloom_router._move_tables(move, 'replicated')) name WHERE NOT name ^@ 'eventloom.'));
    move := eventloom_router._refuse_move(move, 'LM009', 'its subscription keeps failing',
        format('The tables that were not yet copied: %s.', pending), 'The target''s server log has the error.');
EXCEPTION WHEN integrity_constraint_violation OR data_exception THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    move := eventloom_router._refuse_rows(move, SQLSTATE, SQLERRM, detail);
END
$$;

-- Why the copy must start again, or NULL.
CREATE OR REPLACE FUNCTION eventloom_router._copy_fault(move eventloom_router.moves) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(eventloom_router._ask(move, move.source, '_sending_fault', tables), eventloom_router._ask(move, move.target, '_receiving_fault', tables))
    FROM CAST(jsonb_array_length(move.progress -> 'replicated') AS text) tables
$$;

-- Acts on what the target has said of the marker. The fence comes when a marker is quick, or no quicker than the last.
CREATE OR REPLACE FUNCTION eventloom_router._follow_copy(INOUT move eventloom_router.moves, report jsonb)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    now CONSTANT numeric := extract(epoch FROM clock_timestamp());
    round_trip CONSTANT numeric := now - (move.progress -> 'sent_at')::numeric;
    fault text;
    detail text;
BEGIN
    IF (report -> 'head')::bigint / 100000 > move.copied / 100000 THEN
        RAISE NOTICE 'copied % events', report -> 'head';
    END IF;
    move.copied := (report -> 'head')::bigint;
    IF report ->> 'state' <> 'idle' THEN
        move.progress := move.progress - 'idle_since';
    END IF;

    -- Each table is copied as of its own moment, so the rows fit together only from the first marker that is sent after
    -- the copy. With tables still to come, they are checked at the fence.
    IF report ->> 'state' = 'arrived' AND move.phase = 'catching_up' AND NOT move.progress ? 'round_trip'
       AND NOT (move.progress -> 'rows_left')::boolean AND move.progress -> 'fenced' = '[]' THEN
        PERFORM eventloom_router._call(move.target, '_check_copy', move.tenant);
    END IF;

    IF report ->> 'state' = 'arrived' AND move.phase = 'copying' THEN
        fault := eventloom_router._copy_fault(move);
        move.phase := 'catching_up';
        move.progress := move.progress - '{stops, round_trip}'::text[];
        move := eventloom_router._send_marker(move);
    ELSIF report ->> 'state' = 'arrived' AND (round_trip < 0.1 OR round_trip >= (move.progress -> 'round_trip')::numeric) THEN
        move.phase := 'switching';
    ELSIF report ->> 'state' = 'arrived' THEN
        move.progress := move.progress || jsonb_build_object('round_trip', round_trip);
        move := eventloom_router._send_marker(move);
    ELSIF report ->> 'state' <> 'waiting' THEN
        fault := eventloom_router._copy_fault(move);
        IF fault IS NOT NULL THEN
            NULL;
        ELSIF report ->> 'state' = 'idle' THEN
            move.progress := jsonb_build_object('idle_since', now) || move.progress;
            IF now - (move.progress -> 'idle_since')::numeric > 60 THEN
                move := eventloom_router._refuse_move(move, '53400', 'the target has started no replication worker for a minute',
                    format('The tables that were not yet copied: %s.', report -> 'pending'),
                    'Raise its max_worker_processes and max_logical_replication_workers. Its server log has the cause.');
            END IF;
        ELSIF coalesce((move.progress -> 'stops')::integer, 0) < 2 THEN
            -- A lost connection or a deadlock stops it too.
            move.progress := move.progress || jsonb_build_object('stops', coalesce((move.progress -> 'stops')::integer, 0) + 1);
            PERFORM eventloom_router._ask(move, move.target, '_follow_source');
        ELSE
            move := eventloom_router._explain_stop(move, report -> 'pending');
        END IF;
    END IF;
    IF fault IS NOT NULL THEN
        move := eventloom_router._start_over(move, fault);
    END IF;
EXCEPTION WHEN integrity_constraint_violation THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    move := eventloom_router._refuse_rows(move, SQLSTATE, SQLERRM, detail);
END
$$;
