-- Creating and dropping projections, and steering them in a tenant.

-- Runs an inline projection over a tenant's whole log, under the tenant's lock.
CREATE OR REPLACE FUNCTION eventloom._build_inline(tenant text, name text, version integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_build_inline';

-- A copy made by a restore or by logical replication is another installation.
CREATE OR REPLACE FUNCTION eventloom._installation() RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws('/', s.system_identifier, d.oid, 'eventloom.projections'::regclass::oid)
    FROM pg_control_system() s, pg_database d WHERE d.datname = current_database()
$$;

-- The rest of create_projection, which has looked up the handler as its caller.
CREATE OR REPLACE FUNCTION eventloom._register_projection(
    name text, version integer, handler text, mode text, types text[], owner regrole, search_path text
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    existing eventloom.projections;
BEGIN
    mode := eventloom._check_word(mode, 'mode', '{async, inline, external}');
    types := nullif(types, '{}');
    IF version < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "version" must not be negative';
    ELSIF (mode = 'external') <> (handler IS NULL) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('an %s projection %s handler', mode, CASE WHEN handler IS NULL THEN 'needs a' ELSE 'takes no' END),
            HINT = 'Pass a handler, or mode => ''external'' for a projection that a program consumes.';
    END IF;

    INSERT INTO eventloom.projections
    VALUES (name, version, mode, handler, types, CASE WHEN handler IS NOT NULL THEN owner END,
            CASE WHEN handler IS NOT NULL THEN search_path END, eventloom._installation())
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        existing := eventloom._projection(name, version);
        IF (existing.mode, existing.handler, existing.types) IS DISTINCT FROM (mode, handler, types) THEN
            RAISE duplicate_object USING
                MESSAGE = format('projection "%s" already has a different version %s', name, version),
                HINT = 'Create a new version, which builds from zero beside the old one.';
        END IF;
        RETURN;
    END IF;

    IF mode = 'inline' THEN
        -- As for CREATE INDEX: no append may fall between the history and the first that runs it.
        PERFORM eventloom._require_read_committed('creating an inline projection');
        LOCK eventloom.events IN SHARE MODE;
        PERFORM eventloom._build_inline(t.tenant, name, version)
        FROM eventloom.tenants t WHERE t.state = ANY (eventloom._states('write')) AND eventloom._head(t.tenant) > 0;
    END IF;
    PERFORM eventloom._wake(NULL), eventloom._audit('create_projection', NULL,
        jsonb_build_object('name', name, 'version', version, 'mode', mode, 'handler', handler));
END
$$;

CREATE OR REPLACE FUNCTION eventloom.create_projection(
    name text, version integer, handler text DEFAULT NULL, mode text DEFAULT 'async', types text[] DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_projection';
COMMENT ON FUNCTION eventloom.create_projection IS
    'Registers a projection version, which builds from zero. Its handler will run with the caller''s rights.';

CREATE OR REPLACE FUNCTION eventloom.drop_projection(name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._projection(name, version), eventloom._require_read_committed('drop_projection');
    DELETE FROM eventloom.projections p WHERE (p.name, p.version) = (name, version);
    DELETE FROM eventloom.checkpoints c WHERE (c.name, c.version) = (name, version);
    PERFORM eventloom._audit('drop_projection', NULL, jsonb_build_object('name', name, 'version', version));
END
$$;
COMMENT ON FUNCTION eventloom.drop_projection IS 'Removes a projection version and its checkpoints, not its tables.';

-- Moves a checkpoint for an administrator: its failure is forgotten and its claim ends.
CREATE OR REPLACE FUNCTION eventloom._restart_projection(action text, tenant text, name text, version integer, after bigint)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    UPDATE eventloom.checkpoints c
    SET tenant_offset = after, attempts = 0, failed_offset = NULL, failed_event_id = NULL, failed_sqlstate = NULL,
        retry_at = NULL, lease_until = NULL
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    PERFORM eventloom._wake(tenant),
            eventloom._audit(action, tenant, jsonb_build_object('name', name, 'version', version, 'checkpoint', after));
END
$$;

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
COMMENT ON FUNCTION eventloom.resume_projection IS 'Has a paused projection try its failing event again.';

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

CREATE OR REPLACE FUNCTION eventloom.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    PERFORM eventloom._restart_projection('replay_projection', tenant, name, version, 0);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        PERFORM eventloom._build_inline(tenant, name, version);
        -- By this new row version, visibility.c tells that an append's snapshot is older than the replay.
        UPDATE eventloom.tenants t SET state = t.state WHERE t.tenant = replay_projection.tenant;
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.replay_projection IS
    'Has a projection handle a tenant''s log again from the start. It clears no table.';
