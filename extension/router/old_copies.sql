-- Deleting the copies that moves have left behind.

-- Refuses unless the databases confirm that a copy is an old one: the tenant lives where it is placed, or is being deleted
-- and lives nowhere. `copies` has those two at least.
CREATE OR REPLACE FUNCTION eventloom_router._check_old_copy(
    placement eventloom_router.placements, database text, copies eventloom_router._copy[]
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    copy eventloom_router._copy := (SELECT c FROM unnest(copies) c WHERE c.database = database AND c.standing = 'known');
    home eventloom_router._copy := (SELECT c FROM unnest(copies) c WHERE c.database = placement.database AND c.standing = 'known');
    fault text;
BEGIN
    fault := CASE
        WHEN copy.live OR copy.phase = 'fenced' THEN 'it is the live one'
        WHEN placement.state = 'deleting' THEN
            CASE WHEN cardinality(eventloom_router._true_copies(copies)) > 0 THEN 'the tenant is not deleted' END
        WHEN home.live IS NOT TRUE THEN 'the tenant does not live where it is placed'
        WHEN home.phase = 'sending' AND home.move_id = copy.move_id THEN 'the tenant is being moved there'
        WHEN cardinality(eventloom_router._longer_copies(home, ARRAY[copy])) > 0 THEN 'it has more events than the live copy' END;
    IF fault IS NOT NULL THEN
        PERFORM eventloom_router._refuse_stale(
            format('the copy of tenant "%s" in "%s" cannot be deleted: %s', placement.tenant, database, fault), copies);
    END IF;
END
$$;

-- Gives up a copy that a move was filling, and removes what replication that move has left in the copy's database.
CREATE OR REPLACE FUNCTION eventloom_router._end_leftovers(copy eventloom_router._copy) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    move eventloom_router.moves;
BEGIN
    IF copy.state IN ('moved', 'deleted') AND copy.phase IN ('sending', 'receiving', 'ready') THEN
        PERFORM eventloom_router._call(copy.database, '_abandon_copy', copy.tenant);
    END IF;
    move.tenant := copy.tenant;
    PERFORM eventloom_router._tidy(move, copy.database);
END
$$;

-- A remote query for whether the deletion of the copy there has begun. A batch commits with its row in the audit.
CREATE OR REPLACE FUNCTION eventloom_router._discarded_query(tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format($query$
        SELECT (SELECT a.action = 'route' FROM eventloom.audit a
                WHERE a.tenant = %L AND (a.detail ? 'state' OR a.action = 'route' AND a.detail ->> 'action' = 'delete_old_copies')
                ORDER BY a.acted_at DESC LIMIT 1) IS TRUE$query$, tenant)
$$;

-- Removes a batch of one old copy, or all of it if it is a database. Returns false if there is none left.
CREATE OR REPLACE FUNCTION eventloom_router._discard_copy(tenant text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant, '{placed, deleting}');
    copy eventloom_router.databases;
    copies eventloom_router._copy[];
    decided eventloom.retention_decisions;
    more boolean;
BEGIN
    -- The tombstone goes last: until then it tells a router that has been restored what became of the tenant.
    SELECT d.* INTO copy FROM eventloom_router.old_copies c JOIN eventloom_router.databases d USING (database)
    WHERE c.tenant = tenant
      AND NOT EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant AND c.database IN (m.source, m.target))
    ORDER BY d.database = placement.database, d.database LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    copies := ARRAY(SELECT c FROM unnest(eventloom_router._all_copies(tenant,
        CASE WHEN placement.state = 'placed' OR eventloom_router._is_current() THEN ARRAY[copy.database, placement.database] END)) c
        WHERE c.standing <> 'unclaimed');
    PERFORM eventloom_router._check_old_copy(placement, copy.database, copies);
    PERFORM eventloom_router._share_decision(tenant, copies);
    SELECT * INTO decided FROM eventloom.retention_decisions d WHERE d.tenant = tenant FOR SHARE;
    IF eventloom_router._forbids_deletion(decided) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the old copies of tenant "%s" cannot be deleted: %s', tenant,
                             CASE decided.decision WHEN 'retain' THEN 'the decision is to retain it' ELSE 'it is on hold' END),
            DETAIL = format('%s gave the reason: %s', decided.decided_by, decided.reason),
            HINT = 'Wait for a hold to end, or make a new decision.';
    END IF;

    PERFORM eventloom_router._end_leftovers(c)
    FROM unnest(copies) c WHERE c.database = copy.database AND (c.replicating OR c.phase IN ('receiving', 'ready'));
    -- A source that gave the move up may still have its slot, which would hold WAL now that nothing reads it.
    PERFORM eventloom_router._end_leftovers(c)
    FROM unnest(copies) c WHERE c.database = placement.database AND c.replicating AND c.phase = 'kept';

    IF copy.dedicated_to IS NOT NULL THEN
        PERFORM eventloom_router._drop_database(copy.database);
        RAISE NOTICE 'dropped database "%"', copy.database;
    ELSIF EXISTS (SELECT FROM unnest(copies) c WHERE c.database = copy.database) THEN
        SELECT q::boolean INTO more FROM eventloom_router._query(copy.database, format(
            'SELECT CASE state WHEN ''deleted'' THEN eventloom._delete_batch(tenant)
                               WHEN ''moved'' THEN eventloom._discard_batch(tenant, true) END
             FROM eventloom.tenants WHERE tenant = %L', tenant),
            after => ARRAY[format('%s WHERE NOT (%s)', eventloom_router._audit_command('delete_old_copies', tenant),
                                  eventloom_router._discarded_query(tenant))]) q;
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
    SELECT eventloom_router._warn_irreversible('delete_old_copies');
    SELECT eventloom_router._discard_copy(tenant);
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.delete_old_copies(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    PERFORM eventloom_router._gather_decision(tenant);
    LOOP
        COMMIT;
        PERFORM eventloom_router._await_holds(tenant);
        COMMIT;
        EXIT WHEN NOT eventloom_router._discard_step(tenant);
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom_router.delete_old_copies IS
    'Removes what moves left of a tenant elsewhere, with its rows in protected tables there. It can be run again.';
