-- Projections: their registry, their progress in each tenant, and their administration.

-- C code reads it by column number: see storage/catalog.c.
CREATE TABLE eventloom.projections (
    name        text COLLATE "C" NOT NULL,
    version     integer NOT NULL,
    mode        text NOT NULL CHECK (mode IN ('async', 'inline', 'external')),
    handler     text,
    types       text[] COLLATE "C",
    owner       regrole,
    search_path text,
    home        text,
    PRIMARY KEY (name, version)
);
COMMENT ON TABLE eventloom.projections IS 'The projections, and the role and search_path that each handler runs with.';
COMMENT ON COLUMN eventloom.projections.home IS 'The installation in which background workers may run it.';

-- A dropped role would be dumped as a number, which in another cluster could be anyone.
SELECT pg_extension_config_dump('eventloom.projections',
    'WHERE owner IS NULL OR owner::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_roles)');

CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE ON eventloom.projections
    FOR EACH ROW EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate_all AFTER TRUNCATE ON eventloom.projections
    EXECUTE FUNCTION eventloom._invalidate();
ALTER TABLE eventloom.projections ENABLE ALWAYS TRIGGER invalidate, ENABLE ALWAYS TRIGGER invalidate_all;

-- No foreign key: an imported tenant's checkpoints may arrive before their projections.
CREATE TABLE eventloom.checkpoints (
    tenant          text COLLATE "C" NOT NULL,
    name            text COLLATE "C" NOT NULL,
    version         integer NOT NULL,
    tenant_offset   bigint NOT NULL DEFAULT 0,
    attempts        integer NOT NULL DEFAULT 0,
    failed_offset   bigint,
    failed_event_id uuid,
    failed_sqlstate text,
    retry_at        timestamptz,
    token           bigint NOT NULL DEFAULT 0,
    claimed_at      timestamptz,
    lease           interval,
    lease_until     timestamptz,
    PRIMARY KEY (tenant, name, version)
) WITH (fillfactor = 70);
COMMENT ON TABLE eventloom.checkpoints IS
    'The last offset that a projection version has handled in a tenant, with its failure and its claim.';
COMMENT ON COLUMN eventloom.checkpoints.retry_at IS 'NULL after a failure means paused.';
SELECT pg_extension_config_dump('eventloom.checkpoints', '');

-- Has the runners look at a tenant, or at all if NULL, once this transaction has committed.
CREATE FUNCTION eventloom._wake(tenant text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wake';

CREATE FUNCTION eventloom._head(tenant text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_head';

-- Every pair of a readable tenant and a projection. An inline projection is always at the head.
CREATE VIEW eventloom._progress WITH (security_invoker) AS
SELECT t.tenant, p.name, p.version, p.mode, x.checkpoint, head, head - x.checkpoint AS lag,
       CASE WHEN c.attempts > 0 THEN CASE WHEN c.retry_at IS NULL THEN 'paused' ELSE 'retrying' END
            WHEN x.checkpoint < head THEN 'behind' ELSE 'current' END AS state,
       coalesce(c.attempts, 0) AS attempts, c.failed_offset, c.failed_event_id, c.failed_sqlstate, c.retry_at,
       c.lease_until
FROM eventloom.tenants t
CROSS JOIN LATERAL eventloom._head(t.tenant) head
CROSS JOIN eventloom.projections p
LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, p.name, p.version)
CROSS JOIN LATERAL (SELECT CASE p.mode WHEN 'inline' THEN head ELSE coalesce(c.tenant_offset, 0) END) x (checkpoint)
WHERE t.state IN ('active', 'suspended');

-- Of one tenant, or of all if NULL.
CREATE FUNCTION eventloom._progress_of(tenant text) RETURNS SETOF eventloom._progress
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT * FROM eventloom._progress p WHERE p.tenant = _progress_of.tenant
    UNION ALL
    SELECT * FROM eventloom._progress WHERE _progress_of.tenant IS NULL
$$;

CREATE FUNCTION eventloom._projection_status() RETURNS TABLE (
    tenant text, name text, version integer, mode text, checkpoint bigint, head bigint, lag bigint, state text,
    attempts integer, failed_offset bigint, failed_event_id uuid, failed_sqlstate text, retry_at timestamptz,
    lease_until timestamptz
) LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_projection_status';

CREATE VIEW eventloom.projection_status WITH (security_invoker) AS SELECT * FROM eventloom._projection_status();
COMMENT ON VIEW eventloom.projection_status IS
    'Checkpoint, lag and state of each projection: in all tenants for administrators, in the scope for readers.';

CREATE FUNCTION eventloom._projection(name text, version integer) RETURNS eventloom.projections
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    projection eventloom.projections;
BEGIN
    PERFORM eventloom._check_name(name, 'name', 256), eventloom._check_given(version, 'version');
    SELECT * INTO projection FROM eventloom.projections p
    WHERE (p.name, p.version) = (_projection.name, _projection.version);
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('projection "%s" has no version %s', name, version),
            HINT = 'An administrator can add it with eventloom.create_projection().';
    END IF;
    RETURN projection;
END
$$;

-- False if another open transaction has announced that it creates this checkpoint.
CREATE FUNCTION eventloom._announce_checkpoint(tenant text, name text, version integer) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_announce_checkpoint';

-- Without `wait`, it leaves the row to whoever is creating it: SKIP LOCKED for an INSERT.
CREATE FUNCTION eventloom._ensure_checkpoint(tenant text, name text, version integer, wait boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    first boolean;
BEGIN
    IF EXISTS (SELECT FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version)) THEN
        RETURN;
    END IF;
    first := eventloom._announce_checkpoint(tenant, name, version);
    IF first OR wait THEN
        -- The lock on the projection keeps a drop from missing the new row.
        INSERT INTO eventloom.checkpoints (tenant, name, version)
        SELECT tenant, p.name, p.version FROM eventloom.projections p WHERE (p.name, p.version) = (name, version)
        FOR KEY SHARE
        ON CONFLICT DO NOTHING;
    END IF;
END
$$;

-- Runs an inline projection over a tenant's whole log, under the tenant's lock.
CREATE FUNCTION eventloom._build_inline(tenant text, name text, version integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_build_inline';

-- A copy made by a restore or by logical replication is another installation.
CREATE FUNCTION eventloom._installation() RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws('/', s.system_identifier, d.oid, 'eventloom.projections'::regclass::oid)
    FROM pg_control_system() s, pg_database d WHERE d.datname = current_database()
$$;

-- The rest of create_projection, which has looked up the handler as its caller.
CREATE FUNCTION eventloom._register_projection(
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
        FROM eventloom.tenants t WHERE t.state IN ('provisioning', 'active', 'suspended') AND eventloom._head(t.tenant) > 0;
    END IF;
    PERFORM eventloom._wake(NULL), eventloom._audit('create_projection', NULL,
        jsonb_build_object('name', name, 'version', version, 'mode', mode, 'handler', handler));
END
$$;

CREATE FUNCTION eventloom.create_projection(
    name text, version integer, handler text DEFAULT NULL, mode text DEFAULT 'async', types text[] DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_projection';
COMMENT ON FUNCTION eventloom.create_projection IS
    'Registers a projection version, which builds from zero. Its handler will run with the caller''s rights.';

CREATE FUNCTION eventloom.drop_projection(name text, version integer) RETURNS void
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

-- Waits for a batch in progress, and returns the checkpoint locked.
CREATE FUNCTION eventloom._take_checkpoint(tenant text, name text, version integer) RETURNS eventloom.checkpoints
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    checkpoint eventloom.checkpoints;
BEGIN
    PERFORM eventloom._writable(eventloom._check_name(tenant, 'tenant', 128));
    IF (eventloom._projection(name, version)).mode <> 'inline' THEN
        PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => true);
    END IF;
    SELECT * INTO checkpoint FROM eventloom.checkpoints c
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version) FOR NO KEY UPDATE;
    RETURN checkpoint;
END
$$;

-- Moves a checkpoint for an administrator: its failure is forgotten and its claim ends.
CREATE FUNCTION eventloom._restart_projection(action text, tenant text, name text, version integer, after bigint)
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

CREATE FUNCTION eventloom.resume_projection(tenant text, name text, version integer) RETURNS void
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

CREATE FUNCTION eventloom.skip_event(tenant text, name text, version integer) RETURNS bigint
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

CREATE FUNCTION eventloom.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    PERFORM eventloom._restart_projection('replay_projection', tenant, name, version, 0);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        PERFORM eventloom._build_inline(tenant, name, version);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.replay_projection IS
    'Has a projection handle a tenant''s log again from the start. It clears no table.';
