-- Deleting a tenant, once its retention decision allows it.

-- The tombstone comes first, so that nothing is added while the rest goes.
CREATE OR REPLACE FUNCTION eventloom._begin_deletion(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    state text;
BEGIN
    PERFORM eventloom._require_read_committed('delete_tenant');
    state := eventloom._lock_tenant(tenant, eventloom._states('decide'));
    IF state <> ALL (eventloom._states('delete')) THEN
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
CREATE OR REPLACE FUNCTION eventloom._batch_deletion(relation regclass, condition text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DELETE FROM %1$s WHERE (%2$s) IS TRUE
                   AND ctid = ANY (ARRAY(SELECT ctid FROM %1$s WHERE %2$s LIMIT 20000))', relation, condition)
$$;

-- For each protected table, the condition that selects the rows of tenant $1.
CREATE OR REPLACE VIEW eventloom._protected_rows WITH (security_invoker) AS
SELECT m.relation,
       format(CASE WHEN c.base_type = 'uuid'::regtype THEN '%I = eventloom._as_uuid($1)' ELSE '%I = $1' END,
              m.tenant_column) AS condition
FROM eventloom._manifest m
LEFT JOIN LATERAL eventloom._tenant_column(m.relation, m.tenant_column) c ON true;

-- One batch from a protected table. Foreign keys decide the order: a table whose rows are
-- still referred to is passed over, and those that refer to each other go in one statement.
CREATE OR REPLACE FUNCTION eventloom._delete_protected_rows(tenant text, OUT source text, OUT deleted bigint)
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
CREATE OR REPLACE FUNCTION eventloom._delete_own_rows(tenant text, OUT source text, OUT deleted bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    own regclass;
BEGIN
    FOR own IN SELECT t.relation FROM eventloom._tables t WHERE t.deleted AND t.kind IN ('events', 'scoped') ORDER BY t.position LOOP
        source := own;
        EXECUTE eventloom._batch_deletion(own, 'tenant = $1') USING tenant;
        GET DIAGNOSTICS deleted = ROW_COUNT;
        EXIT WHEN deleted > 0;
    END LOOP;
END
$$;

-- Returns false when nothing is left. The gate is checked each time, so a new hold stops the work.
CREATE OR REPLACE FUNCTION eventloom._delete_batch(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch record;
    own regclass;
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

    FOR own IN SELECT t.relation FROM eventloom._tables t WHERE t.deleted AND t.kind = 'administrative' ORDER BY t.position LOOP
        EXECUTE format('DELETE FROM %s WHERE tenant = $1', own) USING tenant;
    END LOOP;
    PERFORM eventloom._audit('delete_tenant', tenant, '{"complete": true}');
    RETURN false;
END
$$;

-- A procedure that commits can neither be SECURITY DEFINER nor pin search_path.
CREATE OR REPLACE PROCEDURE eventloom.delete_tenant(tenant text)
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
