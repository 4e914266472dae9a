-- The policies that our tables must have. Scripts make them from this list, and the validator compares with it.

-- The tenant's policy is restrictive, so that no permissive policy can widen it.
-- Expressions are written as the server prints them.
CREATE OR REPLACE VIEW eventloom._own_policies WITH (security_invoker) AS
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

-- Makes the policies that are missing. A table that has its own is not touched, so an update does not lock it.
CREATE OR REPLACE FUNCTION eventloom._set_policies() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', t.relation)
        FROM eventloom._own_tables t JOIN pg_class c ON c.oid = t.relation
        WHERE NOT (c.relrowsecurity AND c.relforcerowsecurity)
        UNION ALL
        SELECT o.definition FROM eventloom._own_policies o
        WHERE NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = o.relation AND p.polname = o.name)
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
