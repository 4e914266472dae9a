-- The copies that moves leave behind.
--
-- The state "moved" fences both copies of a moving tenant: the target until the source has
-- handed over, and the source from its fence on. No public function takes a tenant out of that state.

CREATE OR REPLACE FUNCTION eventloom._has_protected_rows(tenant text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT r.relation::text FROM eventloom._protected_rows r
    WHERE eventloom._execute_as_owner(r.relation, tenant, format('SELECT FROM %s WHERE %s LIMIT 1', r.relation, r.condition)) > 0
$$;

-- Makes sure that a copy will never be opened, and ends its replication. The caller knows of a live one elsewhere.
CREATE OR REPLACE FUNCTION eventloom._abandon_copy(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    phase text;
BEGIN
    SELECT m.phase INTO phase FROM eventloom.tenant_moves m WHERE m.tenant = tenant FOR UPDATE;
    PERFORM eventloom._lock_tenant(tenant, '{moved, deleted}') FROM eventloom.tenants t WHERE t.tenant = tenant;
    IF phase = 'fenced' THEN
        PERFORM eventloom._refuse_during_switch('this copy cannot be given up', tenant);
    ELSIF phase IN ('receiving', 'ready', 'sending') THEN
        PERFORM eventloom._set_move_phase(tenant, CASE phase WHEN 'sending' THEN 'kept' ELSE 'abandoned' END);
    END IF;
    PERFORM eventloom._drop_replication(tenant);
END
$$;

-- Removes a batch of a fenced copy. Returns false when it is empty.
CREATE OR REPLACE FUNCTION eventloom._discard_rows(tenant text, protected_rows boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{moved}');
    IF EXISTS (SELECT FROM eventloom._move_subscriptions s WHERE s.tenant = tenant) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the copy of tenant "%s" cannot be discarded: a move is filling it', tenant),
            HINT = 'Call eventloom_router.move_tenant() or abort_move() for it.';
    END IF;
    -- Rows that a move brought fired no trigger and may be incomplete, so they go the same way.
    IF EXISTS (SELECT FROM eventloom.tenant_moves m WHERE m.tenant = tenant AND m.phase IN ('receiving', 'abandoned')) THEN
        SET LOCAL session_replication_role = replica;
    END IF;
    IF protected_rows THEN
        IF (eventloom._delete_protected_rows(tenant)).deleted > 0 THEN
            RETURN true;
        END IF;
    END IF;
    RETURN (eventloom._delete_own_rows(tenant)).deleted > 0;
END
$$;

-- The same, unless the copy may be the only one.
CREATE OR REPLACE FUNCTION eventloom._discard_batch(tenant text, protected_rows boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{moved}'), eventloom._refuse_during_switch('this copy cannot be discarded', tenant);
    RETURN eventloom._discard_rows(tenant, protected_rows);
END
$$;

-- Opens a copy that a move of 0.1.0 fenced. Those kept no record here, so a copy that has one is not theirs.
CREATE OR REPLACE FUNCTION eventloom._unfence(tenant text, state text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._lock_tenant(tenant, eventloom._states('move') || '{moved}') = 'moved' THEN
        IF EXISTS (SELECT FROM eventloom.tenant_moves m WHERE m.tenant = _unfence.tenant) THEN
            PERFORM eventloom._lock_move(tenant, NULL, '{}');
        END IF;
        PERFORM eventloom._set_state(tenant, state, 'move_tenant');
    END IF;
END
$$;
