-- The validator's rules on policies and indexes.

CREATE OR REPLACE VIEW eventloom._table_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH expected AS (
    SELECT p.relation, NULL::regclass AS root, p.name, p.permissive, p.grantee, p.visible, p.writable,
           format('DROP POLICY IF EXISTS %I ON %s; %s;', p.name, p.relation, p.definition) AS fix
    FROM eventloom._own_policies p
    UNION ALL
    SELECT g.relation, g.root, 'eventloom_tenant', false, 'public', c.comparison,
           format('(%s AND eventloom._writable(eventloom.current_tenant()))', c.comparison),
           format('SELECT eventloom.protect_table(%L, %L);', g.root, g.tenant_column)
    FROM eventloom._guarded_tables g
    LEFT JOIN LATERAL eventloom._tenant_column(g.relation, g.tenant_column) c ON true
    WHERE g.root IS NOT NULL
), checked AS (
    SELECT e.*, c.relrowsecurity AND c.relforcerowsecurity AS enforced, p.oid IS NULL AS missing,
           (p.polcmd = '*' AND p.polpermissive = e.permissive
            AND p.polroles = ARRAY[CASE WHEN e.grantee = 'public' THEN 0 ELSE to_regrole(e.grantee)::oid END]
            AND pg_get_expr(p.polqual, p.polrelid) = e.visible
            AND pg_get_expr(p.polwithcheck, p.polrelid) = e.writable) IS TRUE AS intact
    FROM expected e
    JOIN pg_class c ON c.oid = e.relation
    LEFT JOIN pg_policy p ON p.polrelid = e.relation AND p.polname = e.name
)
SELECT DISTINCT 'error', 'row_security_off', relation::text, 'Row-level security is not enabled and forced.',
       format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;', relation)
FROM checked WHERE NOT enforced AND relation = coalesce(root, relation)
UNION ALL
SELECT 'error', CASE WHEN missing THEN 'policy_missing' ELSE 'policy_changed' END, relation::text,
       format('Its policy %s is %s.', name, CASE WHEN missing THEN 'missing' ELSE 'not as eventloom made it' END), fix
FROM checked WHERE NOT intact AND relation = coalesce(root, relation)
UNION ALL
SELECT 'error', 'partition_exposed', relation::text, format('It can be read around the policy of %s.', root), fix
FROM checked WHERE NOT (enforced AND intact) AND relation <> root
UNION ALL
SELECT 'error', 'parent_exposed', i.inhparent::regclass::text,
       format('A query on it reads around the policy of %s.', g.relation),
       format('SELECT eventloom.protect_table(%L, %L);', i.inhparent::regclass, g.tenant_column)
FROM eventloom._guarded_tables g
JOIN pg_inherits i ON i.inhrelid = g.relation
WHERE i.inhparent NOT IN (SELECT relation FROM eventloom._guarded_tables)
UNION ALL
SELECT 'error', CASE WHEN found.valid IS NULL THEN 'index_missing' ELSE 'index_invalid' END, 'eventloom.' || x.name,
       format('%s needs a valid unique index on %s.', x.relation, x.key),
       CASE WHEN NOT found.valid THEN format('REINDEX INDEX %s;', found.name)
            WHEN x.name LIKE '%pkey' THEN
                format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I, ADD CONSTRAINT %2$I PRIMARY KEY %s;',
                       x.relation, x.name, x.key)
            ELSE format('DROP INDEX IF EXISTS eventloom.%I; CREATE UNIQUE INDEX %1$I ON %s %s;', x.name, x.relation, x.key)
       END
FROM eventloom._own_indexes x,
LATERAL (SELECT bool_or(i.indisvalid) AS valid, min(i.indexrelid)::regclass AS name
         FROM pg_index i
         WHERE i.indrelid = x.relation AND i.indisunique AND i.indimmediate
           AND regexp_replace(pg_get_indexdef(i.indexrelid), '^.* USING btree | WITH \([^)]*\)', '', 'g') = x.key) found
WHERE found.valid IS NOT TRUE
UNION ALL
SELECT 'warning', 'table_not_protected', c.oid::regclass::text,
       format('It has the column %I, but no isolation.', a.attname),
       format('SELECT eventloom.protect_table(%L, %L);', c.oid::regclass, a.attname)
FROM pg_class c
JOIN pg_attribute a ON a.attrelid = c.oid
WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT c.relispartition
  AND c.relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'eventloom', 'eventloom_router')
  AND a.attname IN ('tenant', 'tenant_id')
  AND c.oid NOT IN (SELECT relation FROM eventloom._guarded_tables);
