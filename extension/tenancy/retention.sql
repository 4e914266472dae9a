-- The decision whether a tenant's data is to be deleted, which is the gate of every deletion.

CREATE OR REPLACE FUNCTION eventloom.decide_retention(
    tenant text, decision text, reason text, hold_until timestamptz DEFAULT NULL
) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    state text := eventloom._require_state(tenant, eventloom._states('decide'));
BEGIN
    PERFORM eventloom._check_name(reason, 'reason', 4096);
    decision := eventloom._check_word(decision, 'decision', '{delete, retain}');

    PERFORM eventloom._lock_removals(tenant, removing => false) WHERE decision = 'retain' OR hold_until IS NOT NULL;
    -- A deletion's next batch could overtake a wait for the row, but not one for this lock.
    PERFORM eventloom._lock_past(tenant) WHERE state = 'deleted';
    PERFORM eventloom._check_triggers('eventloom.retention_decisions', 'INSERT, UPDATE');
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

CREATE OR REPLACE FUNCTION eventloom._require_decision_to_delete(tenant text) RETURNS void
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
