-- Deleting tenants and their old copies.

-- Decisions are kept here, where they outlast moves and the database. A newer one made there counts.
CREATE OR REPLACE FUNCTION eventloom_router._pull_decision(tenant text, database text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO eventloom.retention_decisions AS d
    SELECT remote.*
    FROM eventloom_router._query(database,
             format('SELECT pg_catalog.to_jsonb(d) FROM eventloom.retention_decisions d WHERE tenant = %L', tenant)) q,
         jsonb_populate_record(NULL::eventloom.retention_decisions, q::jsonb) remote
    ON CONFLICT ON CONSTRAINT retention_decisions_pkey DO UPDATE
    SET (decision, reason, hold_until, decided_by, decided_at)
      = (excluded.decision, excluded.reason, excluded.hold_until, excluded.decided_by, excluded.decided_at)
    WHERE excluded.decided_at > d.decided_at
$$;

-- Removes a batch of one old copy, or all of it if it is a database. Returns false if there is none left.
CREATE OR REPLACE FUNCTION eventloom_router._discard_copy(tenant text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    copy eventloom_router.databases;
    more boolean;
BEGIN
    PERFORM eventloom_router._lock_placement(tenant, '{placed, deleting}');
    SELECT d.* INTO copy FROM eventloom_router.old_copies c JOIN eventloom_router.databases d USING (database)
    WHERE c.tenant = tenant AND NOT EXISTS (SELECT FROM eventloom_router.moves m WHERE (m.tenant, m.target) = (tenant, c.database))
    ORDER BY d.database LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF EXISTS (SELECT FROM eventloom.retention_decisions d WHERE d.tenant = tenant AND d.hold_until > clock_timestamp()) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the old copies of tenant "%s" cannot be deleted: it is on hold', tenant),
            HINT = 'Wait, or lift the hold with a new decision.';
    END IF;

    IF copy.dedicated_to IS NOT NULL THEN
        PERFORM eventloom_router._drop_database(copy.database);
        RAISE NOTICE 'dropped database "%"', copy.database;
    ELSE
        SELECT q::boolean INTO more FROM eventloom_router._query(copy.database, format(
            'SELECT CASE state WHEN ''deleted'' THEN eventloom._delete_batch(tenant)
                               WHEN ''moved'' THEN eventloom._discard_batch(tenant, true) END
             FROM eventloom.tenants WHERE tenant = %L', tenant)) q;
        IF more THEN
            RAISE NOTICE 'deleted a batch of rows on shard "%"', copy.database;
            RETURN true;
        END IF;
    END IF;
    DELETE FROM eventloom_router.old_copies c WHERE (c.tenant, c.database) = (tenant, copy.database);
    PERFORM eventloom._audit('delete_old_copies', tenant, jsonb_build_object('database', copy.database));
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._discard_step(tenant text) RETURNS boolean
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_own_transaction();
    SELECT eventloom_router._discard_copy(tenant);
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.delete_old_copies(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    WHILE eventloom_router._discard_step(tenant) LOOP
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.delete_old_copies IS
    'Removes what moves left of a tenant elsewhere, with its rows in protected tables there. It can be run again.';

-- Passes the gate of the tenant's database, which leaves a tombstone there.
CREATE OR REPLACE FUNCTION eventloom_router._begin_deletion(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements;
BEGIN
    PERFORM eventloom_router._require_own_transaction();
    placement := eventloom_router._lock_placement(tenant, '{provisioning, placed, deleting}');
    IF EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is being moved', tenant),
            HINT = 'Finish the move, or call eventloom_router.abort_move().';
    ELSIF placement.state = 'placed' THEN
        PERFORM eventloom_router._pull_decision(tenant, placement.database);
    END IF;
    PERFORM eventloom._require_decision_to_delete(tenant);

    -- A tenant that was never finished has taken no routed call, and may not exist there.
    IF placement.state = 'placed' THEN
        PERFORM eventloom_router._query(placement.database, format('SELECT eventloom._begin_deletion(%L)', tenant),
            after => ARRAY[format('SELECT eventloom.decide_retention(%L, ''delete'', %L)', tenant, d.reason)])
        FROM eventloom.retention_decisions d WHERE d.tenant = tenant;
    END IF;
    UPDATE eventloom_router.placements p SET state = 'deleting' WHERE p.tenant = tenant;
    INSERT INTO eventloom_router.old_copies VALUES (tenant, placement.database) ON CONFLICT DO NOTHING;
END
$$;

-- Returns false when the tenant is gone. The gate is checked each time, so a new hold stops the work.
CREATE OR REPLACE FUNCTION eventloom_router._deletion_step(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom_router._require_own_transaction();
    PERFORM eventloom_router._lock_placement(tenant, '{deleting}'), eventloom._require_decision_to_delete(tenant);
    IF eventloom_router._discard_copy(tenant) THEN
        RETURN true;
    END IF;
    DELETE FROM eventloom_router.placements p WHERE p.tenant = tenant;
    DELETE FROM eventloom.tenant_grants g WHERE g.tenant = tenant;
    PERFORM eventloom._set_state(tenant, 'deleted', 'delete_tenant');
    RETURN false;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.delete_tenant(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    PERFORM eventloom_router._begin_deletion(tenant);
    COMMIT;
    WHILE eventloom_router._deletion_step(tenant) LOOP
        COMMIT;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.delete_tenant IS
    'Deletes a suspended tenant and its old copies, given a decision to; a dedicated database is dropped. It can be run again.';
