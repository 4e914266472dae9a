-- The tenancy mode, the tenants and their grants, protected tables and retention decisions.

-- Empty until multi-tenancy is enabled, as a row made here would collide with a restore.
CREATE TABLE eventloom.store (
    singleton    boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    multi_tenant boolean NOT NULL
);
COMMENT ON TABLE eventloom.store IS 'The tenancy mode of this database.';
SELECT pg_extension_config_dump('eventloom.store', '');

-- No foreign key may point here: its share locks would make each append a multixact.
CREATE TABLE eventloom.tenants (
    tenant     text COLLATE "C" PRIMARY KEY,
    state      text COLLATE "C" NOT NULL
               CHECK (state IN ('provisioning', 'active', 'suspended', 'moved', 'deleted')),
    created_at timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE eventloom.tenants IS 'One row a tenant. Appends lock it until their transaction ends.';
SELECT pg_extension_config_dump('eventloom.tenants', '');

CREATE TABLE eventloom.tenant_grants (
    tenant text COLLATE "C" NOT NULL,
    role   regrole NOT NULL,
    PRIMARY KEY (tenant, role)
);
COMMENT ON TABLE eventloom.tenant_grants IS 'Which roles may scope to which tenants.';

-- A dropped role would be dumped as a number, which in another cluster could be anyone.
SELECT pg_extension_config_dump('eventloom.tenant_grants',
    'WHERE role::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_roles)');

-- Row triggers, enabled always, because logical replication fires no others.
CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE ON eventloom.store
    FOR EACH ROW EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate_all AFTER TRUNCATE ON eventloom.store
    EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE ON eventloom.tenant_grants
    FOR EACH ROW EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate_all AFTER TRUNCATE ON eventloom.tenant_grants
    EXECUTE FUNCTION eventloom._invalidate();
ALTER TABLE eventloom.store
    ENABLE ALWAYS TRIGGER invalidate, ENABLE ALWAYS TRIGGER invalidate_all;
ALTER TABLE eventloom.tenant_grants
    ENABLE ALWAYS TRIGGER invalidate, ENABLE ALWAYS TRIGGER invalidate_all;

CREATE TABLE eventloom.protected_tables (
    relation      regclass PRIMARY KEY,
    tenant_column name NOT NULL
);
COMMENT ON TABLE eventloom.protected_tables IS 'The manifest: the tables given to protect_table.';

CREATE TABLE eventloom.global_keys (
    relation regclass NOT NULL,
    key      name NOT NULL,
    reason   text NOT NULL,
    PRIMARY KEY (relation, key)
);
COMMENT ON TABLE eventloom.global_keys IS 'The indexes and constraints that leave out the tenant on purpose.';

-- A dropped table would be dumped as a number, which in another database could be any table.
SELECT pg_extension_config_dump('eventloom.protected_tables',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');
SELECT pg_extension_config_dump('eventloom.global_keys',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');

CREATE TABLE eventloom.retention_decisions (
    tenant     text COLLATE "C" PRIMARY KEY,
    decision   text NOT NULL CHECK (decision IN ('delete', 'retain')),
    reason     text NOT NULL,
    hold_until timestamptz,
    decided_by text NOT NULL,
    decided_at timestamptz NOT NULL
);
COMMENT ON TABLE eventloom.retention_decisions IS 'The decision in force for a tenant. Earlier ones are in the audit.';
SELECT pg_extension_config_dump('eventloom.retention_decisions', '');
