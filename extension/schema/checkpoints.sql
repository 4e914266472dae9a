-- How far each projection version has come in each tenant.

CREATE TABLE eventloom.checkpoints (
    tenant        text COLLATE "C" NOT NULL,
    name          text COLLATE "C" NOT NULL,
    version       integer NOT NULL,
    tenant_offset bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant, name, version)
);
COMMENT ON TABLE eventloom.checkpoints IS 'The last offset that a projection version has handled in a tenant.';
SELECT pg_extension_config_dump('eventloom.checkpoints', '');

ALTER TABLE eventloom.checkpoints ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY eventloom_rows ON eventloom.checkpoints USING (true) WITH CHECK (true);
CREATE POLICY eventloom_tenant ON eventloom.checkpoints AS RESTRICTIVE
    USING (tenant = eventloom.current_tenant()) WITH CHECK (tenant = eventloom.current_tenant());
