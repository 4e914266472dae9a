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
    PERFORM eventloom._require_decision_to_delete(tenant), eventloom._refuse_during_switch('it cannot be deleted', tenant);
    PERFORM eventloom._set_state(tenant, 'deleted', 'delete_tenant');
END
$$;

-- Deletes up to that many of the rows that meet a condition. A ctid is not unique
-- across partitions, so the condition is repeated, in a form that no index serves.
CREATE OR REPLACE FUNCTION eventloom._batch_deletion(relation regclass, condition text, max_rows bigint) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DELETE FROM %1$s WHERE (%2$s) IS TRUE
                   AND ctid OPERATOR(pg_catalog.=) ANY (ARRAY(SELECT ctid FROM %1$s WHERE %2$s LIMIT %3$s))',
                  relation, condition, max_rows)
$$;

-- For each protected table, the condition that selects the rows of tenant $1.
CREATE OR REPLACE VIEW eventloom._protected_rows WITH (security_invoker) AS
SELECT m.relation, eventloom._tenant_condition(m.relation, m.tenant_column) COLLATE "C" AS condition FROM eventloom._manifest m;

-- The protected tables in groups, each after those that refer to it, so that a foreign key finds nothing to act on.
-- A group has several tables if they refer to each other. `members` adds their partitions and children.
CREATE OR REPLACE FUNCTION eventloom._deletion_order()
    RETURNS TABLE (relations regclass[], conditions text[], members regclass[])
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = on SET jit = off AS $$
    WITH RECURSIVE protected AS MATERIALIZED (
        SELECT r.relation::oid, r.condition, ARRAY(SELECT eventloom._table_tree(r.relation)::oid) AS tree
        FROM eventloom._protected_rows r
    ), roots AS MATERIALIZED (
        SELECT unnest(p.tree) AS member, p.relation AS root FROM protected p
    ), keys AS MATERIALIZED (
        SELECT DISTINCT coalesce(child.root, k.conrelid) AS child, coalesce(parent.root, k.confrelid) AS parent
        FROM pg_constraint k
        LEFT JOIN roots child ON child.member = k.conrelid
        LEFT JOIN roots parent ON parent.member = k.confrelid
        WHERE k.contype = 'f'
    ), referring (relation, referrer) AS (
        SELECT p.relation, p.relation FROM protected p
        UNION
        SELECT r.relation, k.child FROM referring r JOIN keys k ON k.parent = r.referrer
    ), ranked AS (
        SELECT r.relation, array_agg(r.referrer ORDER BY r.referrer) AS referrers FROM referring r GROUP BY r.relation
    )
    SELECT array_agg(p.relation ORDER BY p.relation DESC) FILTER (WHERE m.member = p.relation)::regclass[],
           array_agg(p.condition ORDER BY p.relation DESC) FILTER (WHERE m.member = p.relation),
           array_agg(m.member)::regclass[]
    FROM ranked r JOIN protected p USING (relation), unnest(p.tree) m (member)
    GROUP BY r.referrers ORDER BY cardinality(r.referrers), max(p.relation) DESC
$$;

-- Deletes up to that many rows from one protected table. Fewer means that none are left.
CREATE OR REPLACE FUNCTION eventloom._delete_from_table(
    tenant text, relation regclass, condition text, members regclass[], max_rows bigint
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deleted bigint := 0;
    batch bigint;
BEGIN
    WHILE deleted < max_rows AND eventloom._execute_as_owner(relation, tenant,
                                     format('SELECT FROM %s WHERE %s LIMIT 1', relation, condition), members) > 0 LOOP
        batch := eventloom._execute_as_owner(relation, tenant,
                     eventloom._batch_deletion(relation, condition, max_rows - deleted), members);
        IF batch = 0 THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('tenant "%s" cannot be deleted: its rows in %s survive a DELETE', tenant, relation),
                HINT = 'Disable the trigger or rule that keeps them, and call again.';
        END IF;
        deleted := deleted + batch;
    END LOOP;
    RETURN deleted;
END
$$;

-- The same for a group. Rows that refer to each other cannot go one table or batch at a time, and go in one statement.
CREATE OR REPLACE FUNCTION eventloom._delete_from_group(
    tenant text, relations regclass[], conditions text[], members regclass[], max_rows bigint
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deleted bigint := 0;
BEGIN
    BEGIN
        FOR i IN 1 .. cardinality(relations) LOOP
            deleted := deleted + eventloom._delete_from_table(tenant, relations[i], conditions[i], members, max_rows - deleted);
        END LOOP;
        RETURN deleted;
    EXCEPTION WHEN foreign_key_violation OR restrict_violation THEN
        deleted := eventloom._execute_as_owner(relations[1], tenant,
            (SELECT format('WITH %s %s',
                           string_agg(format('d%s AS (DELETE FROM %s WHERE %s RETURNING 1)', i, relations[i], conditions[i]), ', '),
                           string_agg('TABLE d' || i, ' UNION ALL '))
             FROM generate_subscripts(relations, 1) i), members);
    END;
    IF deleted = 0 THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: its rows in %s survive a DELETE', tenant, relations);
    END IF;
    RETURN deleted;
END
$$;

-- One batch from the protected tables, with a notice for each that it took from. `source` is the last of those.
CREATE OR REPLACE FUNCTION eventloom._delete_protected_rows(tenant text, OUT source text, OUT deleted bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    batch_rows CONSTANT bigint := 20000;
    next record;
    taken bigint;
BEGIN
    deleted := 0;
    PERFORM eventloom._make_constraints_immediate();
    FOR next IN SELECT * FROM eventloom._deletion_order() LOOP
        taken := eventloom._delete_from_group(tenant, next.relations, next.conditions, next.members, batch_rows - deleted);
        CONTINUE WHEN taken = 0;
        source := array_to_string(next.relations, ', ');
        deleted := deleted + taken;
        RAISE NOTICE 'deleted % rows from %', taken, source;
        EXIT WHEN deleted >= batch_rows;
    END LOOP;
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
        PERFORM eventloom._check_triggers(own, 'DELETE');
        EXECUTE eventloom._batch_deletion(own, 'tenant = $1', 20000) USING tenant;
        GET DIAGNOSTICS deleted = ROW_COUNT;
        IF deleted > 0 THEN
            RAISE NOTICE 'deleted % rows from %', deleted, source;
            RETURN;
        END IF;
    END LOOP;
END
$$;

-- Returns false when nothing is left. The gate is checked each time, so a new hold stops the work.
CREATE OR REPLACE FUNCTION eventloom._delete_batch(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own regclass;
BEGIN
    PERFORM eventloom._require_read_committed('delete_tenant'), eventloom._require_state(tenant, '{deleted}');
    IF (SELECT eventloom._is_uncommitted(t.xmin) FROM eventloom.tenants t WHERE t.tenant = _delete_batch.tenant) THEN
        RAISE invalid_transaction_state USING
            MESSAGE = format('the tombstone of tenant "%s" is not committed, so others can still write to it', tenant);
    END IF;
    PERFORM eventloom._await_writers(tenant);
    PERFORM eventloom._lock_tenant(tenant, '{deleted}'), eventloom._lock_past(tenant), eventloom._require_decision_to_delete(tenant);

    IF (eventloom._delete_protected_rows(tenant)).deleted > 0 THEN
        RETURN true;
    ELSIF (eventloom._delete_own_rows(tenant)).deleted > 0 THEN
        RETURN true;
    END IF;

    FOR own IN SELECT t.relation FROM eventloom._tables t WHERE t.deleted AND t.kind = 'administrative' ORDER BY t.position LOOP
        PERFORM eventloom._check_triggers(own, 'DELETE');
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
