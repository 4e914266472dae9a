-- Steering a projection in one tenant.

-- Moves a checkpoint for an administrator: its failure is forgotten and its claim ends.
CREATE OR REPLACE FUNCTION eventloom._restart_projection(action text, tenant text, name text, version integer, after bigint)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._set_checkpoint(tenant, name, version, after);
    PERFORM eventloom._wake(tenant),
            eventloom._audit(action, tenant, jsonb_build_object('name', name, 'version', version, 'checkpoint', after));
END
$$;

CREATE OR REPLACE FUNCTION eventloom.pause_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('projection "%s" version %s is inline, and so cannot fall behind the log', name, version),
            HINT = 'eventloom.suspend_tenant() stops the appends.';
    END IF;
    UPDATE eventloom.checkpoints c SET attempts = greatest(c.attempts, 1), retry_at = NULL
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version) AND (c.attempts = 0 OR c.retry_at IS NOT NULL);
    IF FOUND THEN
        PERFORM eventloom._post(tenant, name, version),
                eventloom._audit('pause_projection', tenant, jsonb_build_object('name', name, 'version', version));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.pause_projection IS
    'Waits for a batch in progress, and gives a projection no more events in the tenant until it is resumed.';

CREATE OR REPLACE FUNCTION eventloom.resume_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    checkpoint eventloom.checkpoints := eventloom._take_checkpoint(tenant, name, version);
BEGIN
    IF checkpoint.attempts > 0 THEN
        PERFORM eventloom._restart_projection('resume_projection', tenant, name, version, checkpoint.tenant_offset);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.resume_projection IS 'Has a paused projection go on, with its failing event if it has one.';

CREATE OR REPLACE FUNCTION eventloom.skip_event(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    checkpoint eventloom.checkpoints := eventloom._take_checkpoint(tenant, name, version);
BEGIN
    IF checkpoint.failed_offset IS NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('projection "%s" version %s has no failing event in tenant "%s"', name, version, tenant),
            HINT = 'eventloom.projection_status shows the failures.';
    END IF;
    PERFORM eventloom._restart_projection('skip_event', tenant, name, version, checkpoint.failed_offset);
    RETURN checkpoint.failed_offset;
END
$$;
COMMENT ON FUNCTION eventloom.skip_event IS 'Resumes a projection after its failing event, and returns that offset.';

CREATE OR REPLACE FUNCTION eventloom.lock_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => false);
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        PERFORM eventloom._lock_appends(tenant);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.lock_projection IS
    'Keeps others from running a projection in a tenant until the transaction ends.';

CREATE OR REPLACE FUNCTION eventloom.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    start bigint;
BEGIN
    PERFORM eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => false);
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    PERFORM eventloom._check_history(name, version, tenant, refuse => false);
    start := eventloom._start_of(tenant, name, version);
    PERFORM eventloom._set_place(tenant, name, version, start, NULL);
    PERFORM eventloom._restart_projection('replay_projection', tenant, name, version, start);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        PERFORM eventloom._build_inline(tenant, name, version, start);
        -- By this new row version, visibility.c tells that an append's snapshot is older than the replay.
        UPDATE eventloom.tenants t SET state = t.state WHERE t.tenant = replay_projection.tenant;
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.replay_projection IS
    'Has a projection handle a tenant''s log again from where it started. It clears no table.';
