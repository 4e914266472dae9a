-- Retention decisions. The router and each copy of a tenant have one, so that it outlasts any of them.
-- The newer counts, except that a hold or a decision to retain is only lifted by one made where it was known.

CREATE OR REPLACE FUNCTION eventloom_router._forbids_deletion(decided eventloom.retention_decisions) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT (decided.decision = 'retain' OR decided.hold_until > clock_timestamp()) IS TRUE
$$;

-- A query for whether a database's audit has the decision, made there or brought there.
CREATE OR REPLACE FUNCTION eventloom_router._decision_known_query(decided eventloom.retention_decisions) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format($query$
        SELECT EXISTS (SELECT FROM eventloom.audit a, jsonb_populate_record(NULL::eventloom.retention_decisions, %L) d
                       WHERE (a.action, a.tenant, a.detail ->> 'decision', a.detail ->> 'reason') = ('decide_retention', d.tenant, d.decision, d.reason)
                         AND (a.detail ->> 'hold_until')::timestamptz IS NOT DISTINCT FROM d.hold_until
                         AND coalesce((a.detail ->> 'decided_at')::timestamptz, a.acted_at) > d.decided_at - interval '1 min')
        $query$, to_jsonb(decided))
$$;

-- A command that stores and audits a decision as it was made, unless the one that it replaces has changed meanwhile.
CREATE OR REPLACE FUNCTION eventloom_router._decision_command(decided eventloom.retention_decisions, replaces jsonb) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format($command$
        WITH stored AS (
            INSERT INTO eventloom.retention_decisions AS d
            SELECT * FROM jsonb_populate_record(NULL::eventloom.retention_decisions, %L)
            ON CONFLICT (tenant) DO UPDATE
            SET (decision, reason, hold_until, decided_by, decided_at)
              = (excluded.decision, excluded.reason, excluded.hold_until, excluded.decided_by, excluded.decided_at)
            WHERE d.decided_at = %L
            RETURNING *)
        SELECT eventloom._audit('decide_retention', s.tenant, to_jsonb(s) - 'tenant')::text FROM stored s
        $command$, to_jsonb(decided), replaces ->> 'decided_at')
$$;

-- Returns whether a database's decision has replaced the router's.
CREATE OR REPLACE FUNCTION eventloom_router._take_decision(tenant text, database text, decision jsonb) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    theirs eventloom.retention_decisions := jsonb_populate_record(NULL::eventloom.retention_decisions, decision);
    ours eventloom.retention_decisions;
    known boolean;
BEGIN
    SELECT * INTO ours FROM eventloom.retention_decisions d WHERE d.tenant = _take_decision.tenant;
    IF decision IS NULL OR theirs.decided_at = ours.decided_at THEN
        RETURN false;
    ELSIF theirs.decided_at < ours.decided_at THEN
        IF eventloom_router._forbids_deletion(ours) OR NOT eventloom_router._forbids_deletion(theirs) THEN
            RETURN false;
        END IF;
        EXECUTE eventloom_router._decision_known_query(theirs) INTO known;
        IF known THEN
            RETURN false;
        END IF;
        RAISE WARNING 'database "%" has a decision to keep tenant "%" that the router did not know of, and it stands', database, tenant
            USING DETAIL = format('%s gave the reason: %s', theirs.decided_by, theirs.reason), HINT = 'To lift it, decide again.';
    ELSIF eventloom_router._forbids_deletion(ours) AND NOT eventloom_router._forbids_deletion(theirs) THEN
        IF NOT (SELECT q::boolean FROM eventloom_router._query(database, eventloom_router._decision_known_query(ours)) q) THEN
            RETURN false;
        END IF;
    END IF;
    PERFORM eventloom._check_triggers('eventloom.retention_decisions', 'INSERT, UPDATE');
    EXECUTE eventloom_router._decision_command(theirs, to_jsonb(ours));
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._pull_decision(tenant text, database text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(eventloom_router._take_decision(tenant, database, q::jsonb))
    FROM eventloom_router._query(database,
             format('SELECT pg_catalog.to_jsonb(d) FROM eventloom.retention_decisions d WHERE tenant = %L', tenant)) q
$$;

-- Brings the router and these copies to one decision, and returns whether any changed. A move's target gets it from the source.
-- A tombstone's decision has been carried out, and does not apply to a tenant that lives again.
CREATE OR REPLACE FUNCTION eventloom_router._share_decision(tenant text, copies eventloom_router._copy[]) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    copy eventloom_router._copy;
    ours eventloom.retention_decisions;
    changed boolean := false;
BEGIN
    copies := ARRAY(SELECT c FROM unnest(copies) c
                    WHERE c.standing = 'known' AND c.state IS NOT NULL AND (c.phase IN ('receiving', 'ready')) IS NOT TRUE
                      AND (c.has_data OR c.state = 'deleted' AND eventloom_router._true_copies(copies) = '{}')
                    ORDER BY (c.decision ->> 'decided_at')::timestamptz);
    FOREACH copy IN ARRAY copies LOOP
        changed := eventloom_router._take_decision(tenant, copy.database, copy.decision) OR changed;
    END LOOP;
    SELECT * INTO ours FROM eventloom.retention_decisions d WHERE d.tenant = _share_decision.tenant;
    FOREACH copy IN ARRAY copies LOOP
        CONTINUE WHEN ours.decided_at IS NOT DISTINCT FROM (copy.decision ->> 'decided_at')::timestamptz;
        PERFORM eventloom_router._query(copy.database, 'SELECT true', ARRAY[eventloom_router._decision_command(ours, copy.decision)]);
        changed := true;
    END LOOP;
    RETURN changed;
END
$$;

-- A step of its own, so that a decision which then stops the deletion stays known here, and can be lifted here.
CREATE OR REPLACE FUNCTION eventloom_router._gather_decision(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_own_transaction();
    SELECT eventloom_router._lock_placement(tenant, '{provisioning, placed, deleting}');
    SELECT eventloom_router._share_decision(tenant, ARRAY(SELECT c FROM eventloom_router._copies(tenant) c));
$$;

-- Waits for the holds that are being made. One that waits for a row could be overtaken by step after step of a deletion.
-- This too is a step of its own: to keep the lock while waiting for the placement could deadlock.
CREATE OR REPLACE FUNCTION eventloom_router._await_holds(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_own_transaction();
    SELECT eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => true);
$$;

CREATE OR REPLACE FUNCTION eventloom_router.decide_retention(tenant text, decision text, reason text, hold_until timestamptz DEFAULT NULL)
    RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    copies eventloom_router._copy[];
BEGIN
    PERFORM eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => false);
    PERFORM eventloom_router._lock_placement(tenant, '{provisioning, placed, deleting}');
    PERFORM eventloom.decide_retention(tenant, decision, reason, hold_until), eventloom_router._warn_irreversible('decide_retention');
    copies := ARRAY(SELECT c FROM eventloom_router._copies(tenant) c);
    PERFORM eventloom_router._share_decision(tenant, copies);
    IF NOT EXISTS (SELECT FROM unnest(copies) c WHERE c.standing = 'known' AND (c.live OR c.state = 'deleted')) THEN
        RAISE WARNING 'the decision has not reached the live copy of tenant "%"', tenant
            USING HINT = 'Call eventloom_router.reconcile() when its database answers.';
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom_router.decide_retention IS
    'Records a retention decision here and with every copy of the tenant, where it outlasts the router.';
