-- How a tenant leaves: the retention decision, and the deletion that it allows.

CREATE TABLE eventloom.retention_decisions (
    tenant     text COLLATE "C" PRIMARY KEY,
    decision   text NOT NULL CHECK (decision IN ('delete', 'retain')),
    reason     text NOT NULL,
    hold_until timestamptz,
    decided_by text NOT NULL,
    decided_at timestamptz NOT NULL
);
COMMENT ON TABLE eventloom.retention_decisions IS 'The decision in force for a tenant. Earlier ones are in the audit.';
SELECT pg_extension_config_dump('eventloom.retention_decisions', '');

CREATE FUNCTION eventloom.decide_retention(
    tenant text, decision text, reason text, hold_until timestamptz DEFAULT NULL
) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._require_state(tenant, '{provisioning, active, suspended, moved, deleted}'),
            eventloom._check_name(reason, 'reason', 4096);
    decision := eventloom._check_word(decision, 'decision', '{delete, retain}');

    INSERT INTO eventloom.retention_decisions
    VALUES (tenant, decision, reason, hold_until, eventloom._actor(), clock_timestamp())
    ON CONFLICT ON CONSTRAINT retention_decisions_pkey DO UPDATE
    SET (decision, reason, hold_until, decided_by, decided_at)
      = (excluded.decision, excluded.reason, excluded.hold_until, excluded.decided_by, excluded.decided_at);
    PERFORM eventloom._audit('decide_retention', tenant,
        jsonb_build_object('decision', decision, 'reason', reason, 'hold_until', hold_until));
END
$$;
COMMENT ON FUNCTION eventloom.decide_retention IS
    'Records whether a tenant''s data is to be deleted or retained, and any hold. It replaces the last decision.';

CREATE FUNCTION eventloom._require_decision_to_delete(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    decided eventloom.retention_decisions;
BEGIN
    SELECT * INTO decided FROM eventloom.retention_decisions d
    WHERE d.tenant = _require_decision_to_delete.tenant FOR SHARE;
    IF decided.decision IS DISTINCT FROM 'delete' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: %s', tenant,
                             CASE WHEN FOUND THEN 'the decision is to retain it' ELSE 'there is no retention decision' END),
            HINT = 'Record a decision to delete with decide_retention().';
    ELSIF decided.hold_until > clock_timestamp() THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is on hold until %s', tenant, decided.hold_until),
            HINT = 'Wait, or lift the hold with a new decision.';
    END IF;
END
$$;

-- The tombstone comes first, so that nothing is added while the rest goes.
CREATE FUNCTION eventloom._begin_deletion(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    state text;
BEGIN
    PERFORM eventloom._require_read_committed('delete_tenant');
    state := eventloom._lock_tenant(tenant, '{provisioning, active, suspended, moved, deleted}');
    IF state IN ('provisioning', 'active') THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is %s', tenant, state),
            HINT = 'Call eventloom.suspend_tenant() first.';
    END IF;
    PERFORM eventloom._require_decision_to_delete(tenant);
    PERFORM eventloom._set_state(tenant, 'deleted', 'delete_tenant');
END
$$;

-- Deletes up to 20,000 of the rows that meet a condition. A ctid is not unique
-- across partitions, so the condition is repeated, in a form that no index serves.
CREATE FUNCTION eventloom._batch_deletion(relation regclass, condition text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DELETE FROM %1$s WHERE (%2$s) IS TRUE
                   AND ctid = ANY (ARRAY(SELECT ctid FROM %1$s WHERE %2$s LIMIT 20000))', relation, condition)
$$;

-- For each protected table, the condition that selects the rows of tenant $1.
CREATE VIEW eventloom._protected_rows WITH (security_invoker) AS
SELECT m.relation,
       format(CASE WHEN c.base_type = 'uuid'::regtype THEN '%I = eventloom._as_uuid($1)' ELSE '%I = $1' END,
              m.tenant_column) AS condition
FROM eventloom._manifest m
LEFT JOIN LATERAL eventloom._tenant_column(m.relation, m.tenant_column) c ON true;

-- One batch from a protected table. Foreign keys decide the order: a table whose rows are
-- still referred to is passed over, and those that refer to each other go in one statement.
CREATE FUNCTION eventloom._delete_protected_rows(tenant text, OUT source text, OUT deleted bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    protected record;
    entangled regclass[];
    deletions text[];
BEGIN
    SET CONSTRAINTS ALL IMMEDIATE;
    FOR protected IN SELECT * FROM eventloom._protected_rows r ORDER BY r.relation::oid DESC LOOP
        BEGIN
            source := protected.relation;
            deleted := eventloom._execute_as_owner(protected.relation, tenant,
                eventloom._batch_deletion(protected.relation, protected.condition));
            IF deleted > 0 THEN
                RETURN;
            ELSIF eventloom._execute_as_owner(protected.relation, tenant,
                      format('SELECT FROM %s WHERE %s LIMIT 1', protected.relation, protected.condition)) > 0 THEN
                RAISE SQLSTATE 'LM009' USING
                    MESSAGE = format('tenant "%s" cannot be deleted: its rows in %s survive a DELETE', tenant, source),
                    HINT = 'Disable the trigger or rule that keeps them, and call again.';
            END IF;
        EXCEPTION WHEN foreign_key_violation OR restrict_violation THEN
            entangled := entangled || protected.relation;
            deletions := deletions || format('d%s AS (DELETE FROM %s WHERE %s RETURNING 1)',
                                             cardinality(entangled), protected.relation, protected.condition);
        END;
    END LOOP;

    source := array_to_string(entangled, ', ');
    deleted := coalesce(eventloom._execute_as_owner(entangled[1], tenant,
        format('WITH %s %s', array_to_string(deletions, ', '),
               (SELECT string_agg('TABLE d' || n, ' UNION ALL ') FROM generate_subscripts(entangled, 1) n))), 0);
END
$$;

-- One batch from our tables of tenant data.
CREATE FUNCTION eventloom._delete_own_rows(tenant text, OUT source text, OUT deleted bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    own regclass;
BEGIN
    FOR own IN SELECT t.relation FROM eventloom._own_tables t WHERE t.kind IN ('events', 'scoped') LOOP
        source := own;
        EXECUTE eventloom._batch_deletion(own, 'tenant = $1') USING tenant;
        GET DIAGNOSTICS deleted = ROW_COUNT;
        EXIT WHEN deleted > 0;
    END LOOP;
END
$$;

-- Returns false when nothing is left. The gate is checked each time, so a new hold stops the work.
CREATE FUNCTION eventloom._delete_batch(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch record;
BEGIN
    PERFORM eventloom._require_read_committed('delete_tenant'), eventloom._await_writers(tenant);
    PERFORM eventloom._lock_tenant(tenant, '{deleted}'), eventloom._require_decision_to_delete(tenant);

    SELECT * INTO batch FROM eventloom._delete_protected_rows(tenant);
    IF batch.deleted = 0 THEN
        SELECT * INTO batch FROM eventloom._delete_own_rows(tenant);
    END IF;
    IF batch.deleted > 0 THEN
        RAISE NOTICE 'deleted % rows from %', batch.deleted, batch.source;
        RETURN true;
    END IF;

    DELETE FROM eventloom.tenant_grants g WHERE g.tenant = _delete_batch.tenant;
    DELETE FROM eventloom.shard_plan p WHERE p.tenant = _delete_batch.tenant;
    PERFORM eventloom._audit('delete_tenant', tenant, '{"complete": true}');
    RETURN false;
END
$$;

-- A procedure that commits can neither be SECURITY DEFINER nor pin search_path.
CREATE PROCEDURE eventloom.delete_tenant(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- whatever the session's default
    PERFORM eventloom._begin_deletion(tenant);
    COMMIT AND CHAIN;
    WHILE eventloom._delete_batch(tenant) LOOP
        COMMIT AND CHAIN;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom.delete_tenant IS
    'Removes a suspended tenant''s data in committed batches and leaves a tombstone. It can be run again.';
