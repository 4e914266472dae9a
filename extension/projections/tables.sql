-- The projections, and how far each has come in each tenant.

CREATE TABLE eventloom.projections (
    name          text COLLATE "C" NOT NULL,
    version       integer NOT NULL,
    mode          text NOT NULL CHECK (mode IN ('async', 'inline', 'external', 'group')),
    handler       text,
    types         text[] COLLATE "C",
    owner         regrole,
    search_path   text,
    home          text,
    started_at    timestamptz,  -- NULL if it starts at the beginning
    continue_from integer,
    tables        text[],       -- by name, as the handler is, so that a migration can replace them
    on_error      text NOT NULL DEFAULT 'pause',
    skip_erased   boolean NOT NULL DEFAULT false,
    trace         boolean NOT NULL DEFAULT false,
    PRIMARY KEY (name, version)
);
COMMENT ON TABLE eventloom.projections IS 'The projections, and the role and search_path that each handler runs with.';
COMMENT ON COLUMN eventloom.projections.home IS 'The installation in which background workers may run it.';
SELECT pg_extension_config_dump('eventloom.projections', '');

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
