-- Every table with tenants' rows. `root` is the protected table that it is, or is part of.
CREATE OR REPLACE VIEW eventloom._guarded_tables WITH (security_invoker) AS
SELECT g.*, a.attnum AS tenant_number
FROM (SELECT t.relation, NULL::regclass AS root, 'tenant'::name AS tenant_column, t.kind <> 'administrative' AS scoped
      FROM eventloom._own_tables t
      UNION ALL
      SELECT member, m.relation, m.tenant_column, true
      FROM eventloom._manifest m, eventloom._table_tree(m.relation) member) g
LEFT JOIN pg_attribute a ON a.attrelid = g.relation AND a.attname = g.tenant_column;
