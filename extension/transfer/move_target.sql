-- The target's part in a move. eventloom_router calls these as a superuser.

-- Makes a fenced copy of the tenant, or takes over an old one, which must then be discarded.
CREATE OR REPLACE FUNCTION eventloom._begin_receiving(tenant text, move_id uuid, peer text, rows_left boolean, fingerprint text)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    last eventloom.tenant_moves;
BEGIN
    SELECT * INTO last FROM eventloom.tenant_moves m WHERE m.tenant = tenant FOR UPDATE;
    IF last.phase = 'fenced' THEN
        PERFORM eventloom._refuse_during_switch('this database cannot receive it', tenant);
    END IF;
    PERFORM eventloom._receive_tenant(tenant, 'moved', 'move_tenant');
    IF NOT rows_left AND last.rows_left IS NOT FALSE AND EXISTS (SELECT FROM eventloom._has_protected_rows(tenant)) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('an earlier move left rows of tenant "%s" in the target, and they may be the only ones', tenant),
            DETAIL = format('They are in %s.', (SELECT string_agg(t, ', ') FROM eventloom._has_protected_rows(tenant) t)),
            HINT = 'Copy what you need of them, and call eventloom_router.delete_old_copies().';
    END IF;
    PERFORM eventloom._drop_replication(tenant), eventloom._record_move(tenant, move_id, 'receiving', peer, rows_left, fingerprint);
END
$$;

-- Removes batches of what an earlier copy left, for a moment. Returns false when nothing is left.
CREATE OR REPLACE FUNCTION eventloom._clear_copy(tenant text, move_id uuid) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline CONSTANT timestamptz := clock_timestamp() + '500 ms';
    move CONSTANT eventloom.tenant_moves := eventloom._lock_move(tenant, move_id, '{receiving, abandoned}');
BEGIN
    WHILE eventloom._discard_rows(tenant, NOT move.rows_left) LOOP
        IF clock_timestamp() > deadline THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- Moves the sequences past the source's. With `room`, those of global keys go further: the moving tenant draws keys
-- there until the fence, and a tenant here must not draw one that has just arrived.
CREATE OR REPLACE FUNCTION eventloom._follow_sequences(positions jsonb, room boolean) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT count(eventloom._advance_sequence(s.sequence, p.last_value + CASE
        WHEN NOT room THEN 0
        WHEN q.seqincrement > 0 THEN least(1e6 * q.seqincrement, greatest(q.seqmax::numeric - p.last_value, 0) / 1000)::bigint
        ELSE greatest(1e6 * q.seqincrement, least(q.seqmin::numeric - p.last_value, 0) / 1000)::bigint END))
    FROM jsonb_to_recordset(positions) p (name text, column_name name, last_value bigint)
    JOIN eventloom._row_sequences s ON s.name = p.name COLLATE "C" AND s.column_name = p.column_name AND (s.global OR NOT room)
    JOIN pg_sequence q ON q.seqrelid = s.sequence
$$;

-- The pattern of the slots that the subscription will make on the source for its first copy. NULL without a subscription.
CREATE OR REPLACE FUNCTION eventloom._sync_slots(tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('pg\_%s\_sync\_%%\_%s', s.oid, (c.system_identifier::numeric + 2::numeric ^ 64)::numeric(21) % (2::numeric ^ 64)::numeric(21))
    FROM eventloom._move_subscriptions s, pg_control_system() c WHERE s.tenant = $1
$$;

-- Lets the subscription run, also after it has stopped for an error or at a fence that was lifted.
CREATE OR REPLACE FUNCTION eventloom._follow_source(tenant text, move_id uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._lock_move(tenant, move_id, '{receiving, ready}'), eventloom._set_move_phase(tenant, 'receiving');
    IF EXISTS (SELECT FROM eventloom._move_subscriptions s WHERE s.tenant = tenant AND NOT s.subenabled) THEN
        EXECUTE format('ALTER SUBSCRIPTION %I ENABLE', eventloom._replication_name(move_id));
    END IF;
END
$$;

-- Why the copy so far cannot be trusted, or NULL. `subscribed` is the number of tables that replication is to carry.
CREATE OR REPLACE FUNCTION eventloom._receiving_fault(tenant text, move_id uuid, subscribed integer) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN (m.move_id = $2 AND m.phase IN ('receiving', 'ready')) IS NOT TRUE THEN 'the target has lost its copy'
        WHEN m.fingerprint <> eventloom._move_fingerprint(m.rows_left) THEN 'the target was altered, migrated or failed over'
        WHEN subscribed <> (SELECT count(*) FROM eventloom._move_subscriptions s JOIN pg_subscription_rel r ON r.srsubid = s.oid
                            WHERE s.tenant = $1) THEN 'the target''s subscription is gone or lacks tables' END
    FROM (SELECT) always LEFT JOIN eventloom.tenant_moves m ON m.tenant = $1
$$;

-- Waits until all tables are copied and the marker is here. The state is "arrived", "waiting", "idle" if the
-- subscription has no worker, or "stopped". It writes nothing, so that a new slot on this server does not wait for it.
CREATE OR REPLACE FUNCTION eventloom._await_marker(tenant text, marker uuid, patience interval) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    started CONSTANT timestamptz := clock_timestamp();
    subscription record;
    pending text[];
    state text;
BEGIN
    LOOP
        SELECT * INTO subscription FROM eventloom._move_subscriptions s WHERE s.tenant = tenant;
        pending := ARRAY(SELECT r.srrelid::regclass::text FROM pg_subscription_rel r
                         WHERE r.srsubid = subscription.oid AND r.srsubstate NOT IN ('s', 'r') ORDER BY 1);
        IF subscription.subenabled IS NOT TRUE THEN
            state := 'stopped';
        ELSIF pending = '{}' AND EXISTS (SELECT FROM eventloom.move_markers m WHERE (m.tenant, m.marker) = (tenant, marker)) THEN
            state := 'arrived';
        ELSIF clock_timestamp() - started > patience THEN
            state := CASE WHEN (SELECT count(w.pid) FROM pg_stat_subscription w WHERE w.subid = subscription.oid)
                               > (pending <> '{}')::integer THEN 'waiting' ELSE 'idle' END;
        END IF;
        EXIT WHEN state IS NOT NULL;
        PERFORM pg_sleep(least(0.001 + extract(epoch FROM clock_timestamp() - started) / 20, 0.02));
    END LOOP;
    -- Until the copy of the events commits, looking for the head would read all of them and find none.
    RETURN jsonb_build_object('state', state, 'pending', pending, 'head', CASE
        WHEN 'eventloom.events' <> ALL (pending) THEN eventloom._head(tenant)
        ELSE (SELECT coalesce(max(c.tuples_processed), 0) FROM pg_stat_subscription w JOIN pg_stat_progress_copy c USING (pid)
              WHERE w.subid = subscription.oid AND w.relid = 'eventloom.events'::regclass) END);
END
$$;

-- Stores what _send_rows returned for these names. `first` removes the tenant's rows from those tables beforehand.
CREATE OR REPLACE FUNCTION eventloom._receive_rows(tenant text, move_id uuid, names text[], first boolean, rows text[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    relations CONSTANT regclass[] := ARRAY(
        SELECT t.relation FROM unnest(names) WITH ORDINALITY u (name, place)
        LEFT JOIN eventloom._moved_tables t ON t.name = u.name COLLATE "C" ORDER BY u.place);
BEGIN
    PERFORM eventloom._lock_move(tenant, move_id, '{receiving, ready}'), eventloom._set_move_phase(tenant, 'receiving');
    PERFORM eventloom._clear_rows(tenant, r) FROM unnest(relations) r WHERE first;
    PERFORM eventloom._write_rows(tenant, relations[g.place], eventloom._stored_columns(relations[g.place]), g.rows)
    FROM (SELECT split_part(r, ':', 1)::integer AS place, array_agg(substr(r, strpos(r, ':') + 1)) AS rows
          FROM unnest(_receive_rows.rows) r GROUP BY 1) g;
END
$$;

-- Checks what copying does not: foreign keys, and deferrable keys. It reads all of the tenant's protected rows.
CREATE OR REPLACE FUNCTION eventloom._check_copy(tenant text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._check_references(tenant);
    SELECT eventloom._advance_sequences(tenant);
$$;

-- Replication lets a collision in a deferrable global key through, up to the fence. This reads only tables that have one.
CREATE OR REPLACE FUNCTION eventloom._has_deferred_collision(tenant text) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce(bool_or(eventloom._breaks_deferrable_key(tenant, k)), false)
    FROM eventloom.global_keys g
    JOIN pg_constraint declared ON declared.conrelid = g.relation AND declared.conname = g.key AND declared.condeferrable
    JOIN pg_constraint k ON k.conindid = ANY (eventloom._with_partitions(declared.conindid)) AND k.contype = declared.contype
    JOIN pg_class c ON c.oid = k.conrelid AND c.relkind = 'r'
    WHERE declared.contype <> 'f' AND eventloom._protected_root(g.relation) IS NOT NULL
$$;

-- Takes what _seal_move returned, and waits for its marker. The result has the state of _await_marker, and then the
-- fault that kept this copy from getting ready, or the roles that had a grant and do not exist on this server.
CREATE OR REPLACE FUNCTION eventloom._get_ready(
    tenant text, move_id uuid, subscribed integer, check_rows boolean, seal jsonb, patience interval
) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    report jsonb := '{"state": "arrived"}'::jsonb;
    fault text;
BEGIN
    IF subscribed > 0 THEN
        report := eventloom._await_marker(tenant, (seal ->> 'marker')::uuid, patience);
        IF report ->> 'state' <> 'arrived' THEN
            RETURN report;
        END IF;
    END IF;
    PERFORM eventloom._lock_move(tenant, move_id, '{receiving, ready}'), eventloom._lock_tenant(tenant, '{moved}');
    fault := coalesce(eventloom._receiving_fault(tenant, move_id, subscribed),
                      CASE WHEN eventloom._head(tenant) <> (seal ->> 'head')::bigint THEN 'the two logs end differently' END);
    IF fault IS NOT NULL THEN
        RETURN report || jsonb_build_object('fault', fault);
    ELSIF subscribed > 0 THEN
        EXECUTE format('ALTER SUBSCRIPTION %I DISABLE', eventloom._replication_name(move_id));
    END IF;
    PERFORM eventloom._check_copy(tenant) WHERE check_rows OR eventloom._has_deferred_collision(tenant);
    PERFORM eventloom._follow_sequences(seal -> 'sequences', false);

    PERFORM eventloom._check_triggers(t, operation)
    FROM unnest('{eventloom.tenant_grants, eventloom.retention_decisions, eventloom.audit}'::regclass[]) t,
         unnest('{INSERT, DELETE}'::text[]) operation;
    DELETE FROM eventloom.tenant_grants g WHERE g.tenant = tenant;
    INSERT INTO eventloom.tenant_grants SELECT tenant, r.oid FROM pg_roles r WHERE seal -> 'grants' ? r.rolname;
    DELETE FROM eventloom.retention_decisions d
    WHERE d.tenant = tenant AND d.decided_at < (seal -> 'decisions' -> 0 ->> 'decided_at')::timestamptz;
    INSERT INTO eventloom.retention_decisions
    SELECT * FROM jsonb_populate_recordset(NULL::eventloom.retention_decisions, seal -> 'decisions') ON CONFLICT DO NOTHING;
    IF seal -> 'erasures' <> '[]' THEN
        INSERT INTO eventloom.audit
        SELECT * FROM jsonb_populate_recordset(NULL::eventloom.audit, seal -> 'erasures')
        EXCEPT SELECT * FROM eventloom.audit a WHERE a.tenant = tenant;
    END IF;

    UPDATE eventloom.tenant_moves m SET tenant_state = seal ->> 'state' WHERE m.tenant = tenant;
    PERFORM eventloom._set_move_phase(tenant, 'ready');
    RETURN report || jsonb_build_object('missing_roles', (seal -> 'grants') - ARRAY(SELECT r.rolname::text FROM pg_roles r));
END
$$;

-- Call it only once the source has handed over. Returns the head.
CREATE OR REPLACE FUNCTION eventloom._open_tenant(tenant text, move_id uuid) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    move eventloom.tenant_moves := eventloom._lock_move(tenant, move_id, '{ready, opened}');
BEGIN
    IF move.phase = 'ready' THEN
        PERFORM eventloom._lock_tenant(tenant, '{moved}');
        PERFORM eventloom._set_state(tenant, move.tenant_state, 'move_tenant'), eventloom._set_move_phase(tenant, 'opened');
    END IF;
    RETURN eventloom._head(tenant);
END
$$;

-- Call it only once the source has kept the tenant. Returns whether this database has a copy from that move.
CREATE OR REPLACE FUNCTION eventloom._abandon_move(tenant text, move_id uuid) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._move_phase(tenant, move_id) IN ('receiving', 'ready', 'abandoned') THEN
        PERFORM eventloom._abandon_copy(tenant);
        RETURN true;
    END IF;
    RETURN false;
END
$$;
