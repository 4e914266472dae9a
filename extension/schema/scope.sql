-- The tenant in scope, and the tables that decide it.

CREATE FUNCTION eventloom.current_tenant() RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant';
COMMENT ON FUNCTION eventloom.current_tenant IS
    'The tenant in scope. Raises LM003 if there is none, LM004 if the role may not use it.';

CREATE FUNCTION eventloom.set_tenant(tenant text) RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_set_tenant';
COMMENT ON FUNCTION eventloom.set_tenant IS
    'Scopes the rest of the transaction to a tenant, and returns it.';

-- For writes that do not take the tenant's lock: raises LM005 unless the tenant
-- lives here, and lets _await_writers find this transaction.
CREATE FUNCTION eventloom._writable(tenant text) RETURNS boolean
    LANGUAGE c STRICT COST 5 AS 'MODULE_PATHNAME', 'eventloom_writable';
CREATE FUNCTION eventloom._await_writers(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_await_writers';

-- C code reads the next three tables by column number: see storage/catalog.c.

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
