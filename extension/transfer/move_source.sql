-- The source's part in a move. eventloom_router calls these as a superuser.

-- Starts a move, or starts it again. Returns this side's offer.
CREATE OR REPLACE FUNCTION eventloom._begin_sending(tenant text, move_id uuid, peer text, rows_left boolean) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    -- Taken first: what changes from here on must show as a change.
    fingerprint CONSTANT text := eventloom._move_fingerprint(rows_left);
BEGIN
    PERFORM FROM eventloom.tenant_moves m WHERE m.tenant = tenant AND m.phase IN ('sending', 'fenced') FOR UPDATE;
    IF FOUND THEN
        PERFORM eventloom._lock_move(tenant, move_id, '{sending, fenced}'), eventloom._lift_fence(tenant, move_id);
    END IF;
    PERFORM eventloom._require_state(tenant, eventloom._states('move')), eventloom._drop_replication(tenant);
    PERFORM eventloom._record_move(tenant, move_id, 'sending', peer, rows_left, fingerprint);
    RETURN eventloom._move_offer(rows_left, true) || jsonb_build_object('unprotected', eventloom._unprotected_models());
END
$$;

CREATE OR REPLACE FUNCTION eventloom._note_sync_slots(tenant text, move_id uuid, pattern text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._lock_move(tenant, move_id, '{sending}');
    UPDATE eventloom.tenant_moves m SET sync_slots = pattern WHERE m.tenant = $1;
$$;

-- Why the copy so far cannot be trusted, or NULL. `published` is the number of tables that replication is to carry.
CREATE OR REPLACE FUNCTION eventloom._sending_fault(tenant text, move_id uuid, published integer) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN m.fingerprint <> eventloom._move_fingerprint(m.rows_left)
             OR published <> (SELECT count(*) FROM eventloom._published_tables p WHERE p.pubname = slot)
            THEN 'the source was altered, migrated or failed over'
        WHEN published > 0 AND NOT EXISTS (SELECT FROM pg_replication_slots s WHERE s.slot_name = slot AND s.wal_status <> 'lost')
            THEN 'the source has lost the replication slot' END
    FROM eventloom._lock_move(tenant, move_id, '{sending, fenced}') m, eventloom._replication_name($2) slot
$$;

CREATE OR REPLACE FUNCTION eventloom._send_marker(tenant text, move_id uuid) RETURNS uuid
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._set_move_phase(tenant, (eventloom._lock_move(tenant, move_id, '{sending, fenced}')).phase);
    INSERT INTO eventloom.move_markers VALUES (tenant, gen_random_uuid())
    ON CONFLICT ON CONSTRAINT move_markers_pkey DO UPDATE SET marker = excluded.marker RETURNING marker;
$$;

-- Waits for the appends in flight, and stops the tenant's writes.
CREATE OR REPLACE FUNCTION eventloom._raise_fence(tenant text, move_id uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was text;
BEGIN
    IF (eventloom._lock_move(tenant, move_id, '{sending, fenced}')).phase = 'sending' THEN
        was := eventloom._lock_tenant(tenant, eventloom._states('move'));
        UPDATE eventloom.tenant_moves m SET tenant_state = was WHERE m.tenant = tenant;
        PERFORM eventloom._set_move_phase(tenant, 'fenced'), eventloom._set_state(tenant, 'moved', 'move_tenant');
    END IF;
END
$$;

-- Lets the tenant write again, unless it has been handed over. Returns the phase, or NULL for a move unknown here.
CREATE OR REPLACE FUNCTION eventloom._lift_fence(tenant text, move_id uuid) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom.tenant_moves;
BEGIN
    SELECT * INTO move FROM eventloom.tenant_moves m WHERE (m.tenant, m.move_id) = (tenant, move_id) FOR UPDATE;
    IF move.phase = 'fenced' THEN
        PERFORM eventloom._lock_tenant(tenant, '{moved}');
        PERFORM eventloom._set_state(tenant, move.tenant_state, 'move_tenant'), eventloom._set_move_phase(tenant, 'sending');
        RETURN 'sending';
    END IF;
    RETURN move.phase;
END
$$;

-- Once the fence is committed: waits for the last writers, and returns what the target needs beside the rows.
CREATE OR REPLACE FUNCTION eventloom._seal_move(tenant text, move_id uuid, published integer) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET TimeZone = 'UTC' AS $$
#variable_conflict use_variable
DECLARE
    move eventloom.tenant_moves;
BEGIN
    PERFORM eventloom._await_writers(tenant);
    move := eventloom._lock_move(tenant, move_id, '{fenced}');
    RETURN jsonb_build_object(
        'fault', eventloom._sending_fault(tenant, move_id, published),
        'marker', eventloom._send_marker(tenant, move_id),
        'state', move.tenant_state,
        'head', eventloom._head(tenant),
        'sequences', CASE WHEN move.rows_left THEN '[]' ELSE eventloom._sequence_positions() END,
        'grants', ARRAY(SELECT r.rolname FROM eventloom.tenant_grants g JOIN pg_roles r ON r.oid = g.role WHERE g.tenant = tenant),
        'decisions', ARRAY(SELECT d FROM eventloom.retention_decisions d WHERE d.tenant = tenant),
        'erasures', ARRAY(SELECT a FROM eventloom.audit a WHERE a.tenant = tenant AND a.action IN ('erase_stream', 'redact_events')));
END
$$;

-- Replication carries no sequence.
CREATE OR REPLACE FUNCTION eventloom._sequence_positions() RETURNS jsonb
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_object('name', s.name, 'column_name', s.column_name, 'last_value', last_value)), '[]')
    FROM eventloom._row_sequences s, pg_sequence_last_value(s.sequence) last_value WHERE last_value IS NOT NULL
$$;

-- The tenant's rows of the named tables, each after its table's place among the names and a colon.
CREATE OR REPLACE FUNCTION eventloom._send_rows(tenant text, names text[]) RETURNS SETOF text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT n.place || ':' || r
    FROM (SELECT u.place, t.relation FROM unnest(names) WITH ORDINALITY u (name, place)
          JOIN eventloom._moved_tables t ON t.name = u.name COLLATE "C" OFFSET 0) n,
         eventloom._read_rows(tenant, n.relation, eventloom._stored_columns(n.relation)) r
$$;

-- The point of no return. The marker shows that the target is ready for this fence, and not for one that was lifted.
CREATE OR REPLACE FUNCTION eventloom._hand_over(tenant text, move_id uuid, marker uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._lock_move(tenant, move_id, '{fenced}'), eventloom._require_state(tenant, '{moved}');
    IF NOT EXISTS (SELECT FROM eventloom.move_markers m WHERE (m.tenant, m.marker) = (tenant, marker)) THEN
        RAISE SQLSTATE 'LM009' USING MESSAGE = format('another router is moving tenant "%s" too', tenant);
    END IF;
    PERFORM eventloom._set_move_phase(tenant, 'handed_over');
    -- Whatever becomes of this copy must not reach the other.
    EXECUTE format('DROP PUBLICATION IF EXISTS %I', eventloom._replication_name(move_id));
END
$$;

-- Gives a move up. Returns "kept" if the tenant lives here, "handed_over" if it is too late, and otherwise NULL.
CREATE OR REPLACE FUNCTION eventloom._keep_tenant(tenant text, move_id uuid) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    CASE eventloom._lift_fence(tenant, move_id)
    WHEN 'handed_over' THEN
        RETURN 'handed_over';
    WHEN 'sending' THEN
        PERFORM eventloom._set_move_phase(tenant, 'kept');
    ELSE
        NULL;
    END CASE;
    RETURN (SELECT 'kept' FROM eventloom.tenants t WHERE t.tenant = tenant AND t.state <> 'moved');
END
$$;
