-- The validator's rules on policies and indexes.

-- Each index that we need, and what the table has of exactly that definition, under any name and storage options.
-- `valid` is NULL if it has none.
CREATE OR REPLACE VIEW eventloom._index_states WITH (security_invoker) AS
SELECT x.relation, x.name, x.key, found.valid, found.index
FROM eventloom._own_indexes x,
LATERAL (SELECT bool_or(i.indisvalid) AS valid, min(i.indexrelid)::regclass AS index
         FROM pg_index i
         WHERE i.indrelid = x.relation AND i.indimmediate AND i.indnatts = i.indnkeyatts
           AND starts_with(pg_get_indexdef(i.indexrelid),
                           format('CREATE UNIQUE INDEX %I ON %s USING btree %s',
                                  (SELECT c.relname FROM pg_class c WHERE c.oid = i.indexrelid),
                                  x.relation, split_part(x.key, ' WHERE ', 1)))
           AND coalesce(pg_get_expr(i.indpred, i.indrelid), '') = split_part(x.key, ' WHERE ', 2)) found;

-- The tables that seem to hold tenants' rows and are neither listed nor part of a protected table. The column is the
-- one in the policy, or else one whose default is the scope, as in a copy made with LIKE, or else one with a telling name.
-- Printing a default without its table takes no lock; only a generated column's needs the table.
CREATE OR REPLACE VIEW eventloom._unlisted_tables WITH (security_invoker) AS
WITH signs (relation, tenant_column, rank) AS (
    SELECT p.polrelid, a.attname, 1
    FROM pg_policy p
    LEFT JOIN pg_depend d ON d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                         AND d.refobjid = p.polrelid AND d.refobjsubid > 0
    LEFT JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
    WHERE p.polname = 'eventloom_tenant'
    UNION ALL
    SELECT a.attrelid, a.attname, 2
    FROM pg_attrdef d JOIN pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum
    WHERE CASE WHEN a.attgenerated = '' THEN pg_get_expr(d.adbin, 0) END
          IN ('eventloom.current_tenant()', 'eventloom._current_tenant_uuid()', 'eventloom._current_tenant_bigint()')
    UNION ALL
    SELECT a.attrelid, a.attname, 3 FROM pg_attribute a WHERE a.attname IN ('tenant', 'tenant_id'))
SELECT DISTINCT ON (c.oid) c.oid::regclass AS relation, c.relowner AS owner, s.tenant_column, s.rank = 1 AS has_policy,
       c.oid IN (SELECT relation FROM eventloom._manifest) AS guarded
FROM signs s JOIN pg_class c ON c.oid = s.relation
WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT c.relispartition
  AND c.relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'eventloom', 'eventloom_router')
  AND c.oid NOT IN (SELECT relation FROM eventloom.protected_tables)
  AND c.oid NOT IN (SELECT relation FROM eventloom._guarded_tables WHERE relation <> root)
ORDER BY c.oid, s.rank, s.tenant_column;

-- protect_table needs an administrator, so no fix calls it as the owner. It evaluates nothing that the owner wrote.
CREATE OR REPLACE VIEW eventloom._table_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH expected AS (
    SELECT p.relation, NULL::regclass AS root, p.name, p.permissive, p.grantee, p.visible, p.writable,
           eventloom._fix_as_owner(p.relation, format('DROP POLICY IF EXISTS %I ON %s; %s', p.name, p.relation, p.definition)) AS fix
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
       eventloom._fix_as_owner(relation, format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', relation))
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
SELECT 'error', CASE WHEN x.valid IS NULL THEN 'index_missing' ELSE 'index_invalid' END, 'eventloom.' || x.name,
       format('%s needs a valid unique index on %s.', x.relation, x.key),
       eventloom._fix_as_owner(x.relation, CASE
           WHEN NOT x.valid THEN format('REINDEX INDEX %s', x.index)
           WHEN x.name LIKE '%pkey' THEN
               format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I, ADD CONSTRAINT %2$I PRIMARY KEY %s', x.relation, x.name, x.key)
           ELSE format('DROP INDEX IF EXISTS eventloom.%I; CREATE UNIQUE INDEX %1$I ON %s %s', x.name, x.relation, x.key)
       END)
FROM eventloom._index_states x
WHERE x.valid IS NOT TRUE
UNION ALL
-- The owner of a protected table can stop activations and deletions, so no fix makes an ordinary role one.
SELECT 'warning', CASE WHEN t.has_policy THEN 'table_not_listed' ELSE 'table_not_protected' END, t.relation::text,
       CASE WHEN NOT t.has_policy THEN format('It has the column %I, but no isolation.', t.tenant_column)
            WHEN t.guarded THEN 'It has the policy eventloom_tenant, but is not in eventloom.protected_tables.'
            ELSE 'It has a policy eventloom_tenant, but is not in eventloom.protected_tables, and delete_tenant skips it.' END,
       CASE WHEN t.owner IN (TABLE eventloom._trusted_roles) AND t.tenant_column IS NOT NULL
                 AND NOT (t.has_policy AND EXISTS (SELECT FROM pg_inherits i WHERE i.inhrelid = t.relation))
            THEN format('SELECT eventloom.protect_table(%L, %L);', t.relation, t.tenant_column) END
FROM eventloom._unlisted_tables t;
