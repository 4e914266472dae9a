-- The policies and indexes that our tables must have. The script creates the
-- policies from these lists, and the validator compares the catalog with them.

-- "events" are scoped and behind the read barrier; "administrative" tables are for eventloom_admin.
CREATE VIEW eventloom._own_tables (relation, kind) WITH (security_invoker) AS
VALUES ('eventloom.snapshots'::regclass, 'scoped'),
       ('eventloom.checkpoints', 'scoped'),
       ('eventloom.imported_positions', 'scoped'),
       ('eventloom.event_tags', 'events'),
       ('eventloom.events', 'events'),
       ('eventloom.tenants', 'administrative'),
       ('eventloom.tenant_grants', 'administrative'),
       ('eventloom.retention_decisions', 'administrative'),
       ('eventloom.audit', 'administrative'),
       ('eventloom.shard_plan', 'administrative'),
       ('eventloom.shard_report', 'administrative');

-- The tenant's policy is restrictive, so that no permissive policy can widen it.
-- Expressions are written as the server prints them.
CREATE VIEW eventloom._own_policies WITH (security_invoker) AS
SELECT t.relation, p.name, p.permissive, p.grantee, p.visible, p.writable,
       format('CREATE POLICY %I ON %s AS %s TO %s USING (%s) WITH CHECK (%s)', p.name, t.relation,
              CASE WHEN p.permissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END, p.grantee, p.visible, p.writable)
           AS definition
FROM eventloom._own_tables t
JOIN (VALUES
    ('{events, scoped}'::text[], 'eventloom_rows', true, 'public', 'true', 'true'),
    ('{events}', 'eventloom_tenant', false, 'public',
     '((tenant = eventloom.current_tenant()) AND eventloom._durable(xmin))', '(tenant = eventloom.current_tenant())'),
    ('{scoped}', 'eventloom_tenant', false, 'public',
     '(tenant = eventloom.current_tenant())', '(tenant = eventloom.current_tenant())'),
    ('{administrative}', 'eventloom_administrators', true, 'eventloom_admin', 'true', 'true')
) p (kinds, name, permissive, grantee, visible, writable) ON t.kind = ANY (p.kinds);

CREATE VIEW eventloom._own_indexes (relation, name, key) WITH (security_invoker) AS
VALUES ('eventloom.events'::regclass, 'events_pkey', '(tenant, tenant_offset)'),
       ('eventloom.events', 'events_stream_key', '(tenant, stream, stream_version)'),
       ('eventloom.events', 'events_append_id_key',
        '(tenant, append_id) WHERE ((append_id IS NOT NULL) AND (append_position = 1))'),
       ('eventloom.event_tags', 'event_tags_pkey', '(tenant, tag, tenant_offset)'),
       ('eventloom.snapshots', 'snapshots_pkey', '(tenant, stream, schema_version)'),
       ('eventloom.checkpoints', 'checkpoints_pkey', '(tenant, name, version)'),
       ('eventloom.imported_positions', 'imported_positions_pkey', '(tenant, first_position)'),
       ('eventloom.store', 'store_pkey', '(singleton)'),
       ('eventloom.tenants', 'tenants_pkey', '(tenant)'),
       ('eventloom.tenant_grants', 'tenant_grants_pkey', '(tenant, role)'),
       ('eventloom.retention_decisions', 'retention_decisions_pkey', '(tenant)'),
       ('eventloom.protected_tables', 'protected_tables_pkey', '(relation)'),
       ('eventloom.global_keys', 'global_keys_pkey', '(relation, key)'),
       ('eventloom.projections', 'projections_pkey', '(name, version)'),
       ('eventloom.migrations', 'migrations_pkey', '(name)'),
       ('eventloom.shard_plan', 'shard_plan_pkey', '(tenant)'),
       ('eventloom.shard_report', 'shard_report_pkey', '(shards)');

DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', relation)
        FROM eventloom._own_tables
        UNION ALL
        SELECT definition FROM eventloom._own_policies
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
