-- Deleting tenants. Their rows go as old copies do, once there is a tombstone.

-- Passes the gate of the tenant's database, which leaves a tombstone there.
CREATE OR REPLACE FUNCTION eventloom_router._begin_deletion(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements;
    copies eventloom_router._copy[];
    homes eventloom_router._copy[];
    home eventloom_router._copy;
BEGIN
    PERFORM eventloom_router._require_own_transaction();
    placement := eventloom_router._lock_placement(tenant, '{provisioning, placed, deleting}');
    IF EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is being moved', tenant),
            HINT = 'Finish the move, or call eventloom_router.abort_move().';
    END IF;
    copies := ARRAY(SELECT c FROM unnest(eventloom_router._all_copies(tenant)) c WHERE c.standing <> 'unclaimed');
    homes := eventloom_router._true_copies(copies);
    home := homes[1];
    IF cardinality(homes) > 1 OR home.database <> placement.database OR NOT home.live OR home.phase = 'sending'
       OR home.live AND placement.state = 'deleting'
       OR EXISTS (SELECT FROM unnest(copies) c
                  WHERE c.standing = 'found' AND c.has_data
                     OR c.database = placement.database AND c.state = 'moved' AND c.has_data AND placement.state <> 'deleting') THEN
        PERFORM eventloom_router._refuse_stale(format('tenant "%s" cannot be deleted: it is not where the router has it', tenant), copies);
    END IF;
    PERFORM eventloom_router._share_decision(tenant, copies);
    PERFORM eventloom._require_decision_to_delete(tenant), eventloom_router._warn_irreversible('delete_tenant');

    -- There is no live copy if the tenant was never finished, or its database is gone.
    IF home.live THEN
        PERFORM eventloom_router._query(placement.database, format('SELECT eventloom._begin_deletion(%L)', tenant),
            after => ARRAY(SELECT format('SELECT eventloom.suspend_tenant(%L)', tenant)
                           WHERE home.state = 'provisioning' AND placement.state = 'provisioning'));
    END IF;
    UPDATE eventloom_router.placements p SET state = 'deleting' WHERE p.tenant = tenant;
    INSERT INTO eventloom_router.old_copies
    SELECT tenant, placement.database UNION SELECT tenant, c.database FROM unnest(copies) c WHERE c.has_data
    ON CONFLICT DO NOTHING;
END
$$;

-- Leaves only the router's tombstone of a tenant. Returns false if that was so already.
CREATE OR REPLACE FUNCTION eventloom_router._bury(tenant text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was text := (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = tenant);
BEGIN
    DELETE FROM eventloom_router.placements p WHERE p.tenant = tenant;
    DELETE FROM eventloom.tenant_grants g WHERE g.tenant = tenant;
    PERFORM eventloom._set_state(tenant, 'deleted', 'delete_tenant');
    RETURN was <> 'deleted';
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
    PERFORM eventloom_router._bury(tenant);
    RETURN false;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.delete_tenant(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    PERFORM eventloom_router._gather_decision(tenant);
    COMMIT;
    PERFORM eventloom_router._await_holds(tenant);
    COMMIT;
    PERFORM eventloom_router._begin_deletion(tenant);
    LOOP
        COMMIT;
        PERFORM eventloom_router._await_holds(tenant);
        COMMIT;
        EXIT WHEN NOT eventloom_router._deletion_step(tenant);
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.delete_tenant IS
    'Deletes a suspended tenant and its old copies, given a decision to; a dedicated database is dropped. It can be run again.';
