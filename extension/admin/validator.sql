-- validate_tenancy and its rules. Each group of rules is a view with the same columns;
-- they print names and expressions, so they need the settings that the function pins.

-- Every table with tenants' rows. `root` is the protected table that it is, or is part of.
CREATE OR REPLACE VIEW eventloom._guarded_tables WITH (security_invoker) AS
SELECT g.*, a.attnum AS tenant_number
FROM (SELECT t.relation, NULL::regclass AS root, 'tenant'::name AS tenant_column, t.kind <> 'administrative' AS scoped
      FROM eventloom._own_tables t
      UNION ALL
      SELECT member, m.relation, m.tenant_column, true
      FROM eventloom._manifest m, eventloom._table_tree(m.relation) member) g
LEFT JOIN pg_attribute a ON a.attrelid = g.relation AND a.attname = g.tenant_column;

-- Puts text at the start of the first parenthesis that follows a marker, outside quoted names.
CREATE OR REPLACE FUNCTION eventloom._lead_with(definition text, marker text, addition text) RETURNS text
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT overlay(definition PLACING addition || ', ' FROM length(head) + 1 FOR 0)
    FROM substring(definition, '^(?:"[^"]*"|[^"])*?' || marker || '(?:"[^"]*"|[^"(])*\(') head
$$;

-- A foreign key's definition with the tenant added to both sides. NULL if one has it already, or if
-- the key would then treat NULLs differently: the tenant is never NULL, and must not be set to it.
CREATE OR REPLACE FUNCTION eventloom._foreign_key_with_tenant(key oid, child_column name, parent_column name) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN k.confdeltype IN ('n', 'd') AND k.confdelsetcols IS NULL
                THEN overlay(widened PLACING format(' (%s)', own.list)
                             FROM length(substring(widened, '^.* ON DELETE SET (?:NULL|DEFAULT)')) + 1 FOR 0)
                ELSE widened END
    FROM pg_constraint k,
    LATERAL (SELECT string_agg(quote_ident(a.attname), ', ') AS list, bool_or(a.attname = child_column) AS has_tenant
             FROM pg_attribute a WHERE a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)) own,
    eventloom._lead_with(eventloom._lead_with(pg_get_constraintdef(k.oid), 'FOREIGN KEY', quote_ident(child_column)),
                         ' REFERENCES ', quote_ident(parent_column)) widened
    WHERE k.oid = key AND NOT own.has_tenant AND k.confmatchtype <> 'f' AND k.confupdtype NOT IN ('n', 'd')
      AND NOT EXISTS (SELECT FROM pg_attribute a
                      WHERE a.attrelid = k.confrelid AND a.attnum = ANY (k.confkey) AND a.attname = parent_column)
$$;

CREATE OR REPLACE VIEW eventloom._key_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH global AS (
    SELECT g.relation::oid, g.key FROM eventloom.global_keys g
)
SELECT 'error', 'foreign_key_without_tenant', format('%I on %s', k.conname, k.conrelid::regclass),
       format('It lets a row refer to, and so discover, another tenant''s row in %s.', parent.relation),
       CASE WHEN child.scoped AND widened IS NOT NULL THEN
           format('%sALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %3$I %s;',
               CASE WHEN parent.root IS NOT NULL THEN
                   format('CREATE UNIQUE INDEX ON %s (%I, %s); ', parent.relation, parent.tenant_column,
                          (SELECT string_agg(quote_ident(a.attname), ', ') FROM pg_attribute a
                           WHERE a.attrelid = k.confrelid AND a.attnum = ANY (k.confkey))) END,
               child.relation, k.conname, widened) END
FROM pg_constraint k
JOIN eventloom._guarded_tables parent ON parent.relation = k.confrelid AND parent.scoped
LEFT JOIN eventloom._guarded_tables child ON child.relation = k.conrelid
CROSS JOIN eventloom._foreign_key_with_tenant(k.oid, child.tenant_column, parent.tenant_column) widened
WHERE k.conparentid = 0 AND (k.conrelid, k.conname) NOT IN (TABLE global)
  AND NOT EXISTS (SELECT FROM unnest(k.conkey, k.confkey) AS pair (own, foreign_column)
                  WHERE pair.foreign_column = parent.tenant_number
                    AND pair.own = coalesce(child.tenant_number, pair.own))
UNION ALL
SELECT 'warning', 'foreign_key_to_tenants', format('%I on %s', k.conname, k.conrelid::regclass),
       'Its share locks on the tenant''s row slow every append down.',
       format('ALTER TABLE %s DROP CONSTRAINT %I;', k.conrelid::regclass, k.conname)
FROM pg_constraint k
WHERE k.confrelid = 'eventloom.tenants'::regclass AND k.conparentid = 0
UNION ALL
SELECT 'error', CASE WHEN i.indisexclusion THEN 'exclusion_without_tenant' ELSE 'unique_without_tenant' END,
       format('%I on %s', c.relname, g.relation),
       'It lets one tenant''s value block, and so reveal, another''s. If that is meant, call declare_global_key().',
       CASE WHEN k.oid IS NULL THEN
                format('DROP INDEX %s; %s;', c.oid::regclass,
                       replace(eventloom._lead_with(pg_get_indexdef(c.oid), ' USING ', quote_ident(g.tenant_column)),
                               ' ON ONLY ', ' ON '))
            ELSE format('%sALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %3$I %s;',
                     CASE WHEN i.indisexclusion THEN 'CREATE EXTENSION IF NOT EXISTS btree_gist; ' END,
                     g.relation, k.conname,
                     eventloom._lead_with(pg_get_constraintdef(k.oid), ' ',
                         quote_ident(g.tenant_column) || CASE WHEN i.indisexclusion THEN ' WITH =' ELSE '' END)) END
FROM eventloom._guarded_tables g
JOIN pg_index i ON i.indrelid = g.relation AND (i.indisunique OR i.indisexclusion)
JOIN pg_class c ON c.oid = i.indexrelid AND NOT c.relispartition
LEFT JOIN pg_constraint k ON k.conindid = c.oid AND k.contype IN ('p', 'u', 'x')
WHERE g.scoped AND (i.indrelid, c.relname) NOT IN (TABLE global)
  AND NOT EXISTS (SELECT FROM generate_series(1, i.indnkeyatts) n
                  WHERE i.indkey[n - 1] = g.tenant_number
                    AND coalesce((SELECT o.oprname FROM pg_operator o WHERE o.oid = k.conexclop[n]), '=') = '=');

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

-- A view or function that nobody but its owner can use is only a warning.
CREATE OR REPLACE VIEW eventloom._detour_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE reads AS (
    SELECT DISTINCT r.ev_class AS reader, r.rulename, d.refclassid, d.refobjid
    FROM pg_rewrite r
    JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid AND d.refobjid <> r.ev_class
), sources (class, id) AS (
    SELECT 'pg_class'::regclass::oid, g.relation::oid FROM eventloom._guarded_tables g WHERE g.scoped
    UNION
    SELECT 'pg_proc'::regclass, p.oid FROM pg_proc p WHERE p.prorettype = 'eventloom.envelope'::regtype AND p.proretset
    UNION
    SELECT 'pg_class'::regclass, r.reader FROM reads r JOIN sources s ON (s.class, s.id) = (r.refclassid, r.refobjid)
), shared AS (
    SELECT c.*, CASE WHEN EXISTS (SELECT FROM aclexplode(c.relacl) a WHERE a.grantee <> c.relowner)
                       OR EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attacl IS NOT NULL)
                       OR c.oid IN (SELECT refobjid FROM reads WHERE refclassid = 'pg_class'::regclass)
                     THEN 'error' ELSE 'warning' END AS severity
    FROM pg_class c WHERE c.oid IN (SELECT reader FROM reads)
)
SELECT DISTINCT v.severity, 'view_bypasses_policy', v.oid::regclass::text,
       format('It reads tenants'' rows with the rights of %s, which the policy does not bind.', v.relowner::regrole),
       CASE WHEN r.rulename = '_RETURN' THEN format('ALTER VIEW %s SET (security_invoker = true);', v.oid::regclass)
            ELSE format('DROP RULE %I ON %s;', r.rulename, v.oid::regclass) END
FROM shared v
JOIN reads r ON r.reader = v.oid AND r.refclassid = 'pg_class'::regclass
JOIN eventloom._guarded_tables g ON g.relation = r.refobjid
JOIN pg_roles o ON o.oid = v.relowner
WHERE v.relkind <> 'm'
  AND (o.rolsuper OR o.rolbypassrls OR NOT g.scoped AND pg_has_role(o.oid, 'eventloom_admin', 'USAGE'))
  AND (r.rulename <> '_RETURN' OR NOT EXISTS (SELECT FROM pg_options_to_table(v.reloptions)
                                              WHERE option_name = 'security_invoker' AND option_value::boolean))
UNION ALL
SELECT v.severity, 'materialized_view_bypasses_policy', v.oid::regclass::text,
       'It keeps tenants'' rows where no policy can apply. Use a projection into a protected table.',
       format('DROP MATERIALIZED VIEW %s;', v.oid::regclass)
FROM shared v
WHERE v.relkind = 'm' AND ('pg_class'::regclass::oid, v.oid) IN (TABLE sources)
UNION ALL
SELECT CASE WHEN f.names_source AND f.callable THEN 'error' ELSE 'warning' END, 'function_bypasses_policy',
       p.oid::regprocedure::text,
       format('It %s with the rights of %s, which reach every tenant.',
              CASE WHEN f.names_source THEN 'uses tenants'' rows' ELSE 'runs dynamic SQL' END, p.proowner::regrole),
       format('ALTER ROUTINE %s SECURITY INVOKER;', p.oid::regprocedure)
FROM pg_proc p
JOIN pg_roles o ON o.oid = p.proowner,
LATERAL (SELECT lower(coalesce(pg_get_function_sqlbody(p.oid), p.prosrc)) AS body) b,
LATERAL (SELECT EXISTS (SELECT FROM sources s
                        LEFT JOIN pg_class c ON s.class = 'pg_class'::regclass AND c.oid = s.id
                        LEFT JOIN pg_proc q ON s.class = 'pg_proc'::regclass AND q.oid = s.id
                        WHERE b.body ~ format('(?<!\w)%s(?!\w)',
                            regexp_replace(lower(coalesce(c.relname, q.proname)), '\W', '\\\&', 'g'))) AS names_source,
                p.prorettype = 'trigger'::regtype OR p.proacl IS NULL
                    OR EXISTS (SELECT FROM aclexplode(p.proacl) a WHERE a.grantee <> p.proowner) AS callable) f
WHERE p.prosecdef AND (o.rolbypassrls OR pg_has_role(o.oid, 'eventloom_service', 'USAGE'))
  AND NOT EXISTS (SELECT FROM pg_depend d
                  WHERE d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e')
  AND (f.names_source OR b.body ~ '\mexecute\M');

CREATE OR REPLACE VIEW eventloom._role_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE privileges AS (
    SELECT c.oid::regclass AS relation, c.relnamespace = 'eventloom'::regnamespace AS ours, a.grantee, a.privilege_type
    FROM pg_class c,
    LATERAL (SELECT c.relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) l (acl),
    aclexplode(l.acl) a
    WHERE a.grantee <> c.relowner AND c.relkind IN ('r', 'p')
      AND (c.relnamespace = 'eventloom'::regnamespace OR c.oid IN (SELECT relation FROM eventloom._guarded_tables))
), application (role) AS (
    SELECT r.oid FROM pg_roles r WHERE r.rolname IN ('eventloom_reader', 'eventloom_service')
    UNION
    SELECT g.role FROM eventloom.tenant_grants g
    UNION
    SELECT p.grantee FROM privileges p WHERE NOT p.ours
    UNION
    SELECT m.member FROM pg_auth_members m JOIN application a ON m.roleid = a.role
)
SELECT CASE WHEN r.rolsuper THEN 'warning' ELSE 'error' END, 'role_bypasses_policy', r.oid::regrole::text,
       'It is an application role, and no policy binds it.',
       format('ALTER ROLE %s %sNOBYPASSRLS;', r.oid::regrole, CASE WHEN r.rolsuper THEN 'NOSUPERUSER ' END)
FROM pg_roles r
WHERE r.oid IN (TABLE application) AND (r.rolsuper OR r.rolbypassrls)
UNION ALL
SELECT DISTINCT 'error', CASE p.privilege_type WHEN 'TRUNCATE' THEN 'role_can_truncate'
                                               WHEN 'TRIGGER' THEN 'role_can_add_triggers' ELSE 'role_can_write' END,
       g.name, format('It has %s on %s, which goes around eventloom''s checks.', p.privilege_type, p.relation),
       format('REVOKE %s ON %s FROM %s CASCADE;', p.privilege_type, p.relation, g.name)
FROM privileges p,
LATERAL (SELECT CASE WHEN p.grantee = 0 THEN 'PUBLIC' ELSE p.grantee::regrole::text END AS name) g
WHERE p.privilege_type IN ('TRUNCATE', 'TRIGGER') OR p.ours AND p.privilege_type IN ('INSERT', 'UPDATE', 'DELETE')
UNION ALL
SELECT 'error', 'role_can_write', r.oid::regrole::text, 'As a member of pg_write_all_data it can write events directly.',
       CASE WHEN EXISTS (SELECT FROM pg_auth_members m WHERE m.member = r.oid AND m.roleid = to_regrole('pg_write_all_data'))
            THEN format('REVOKE pg_write_all_data FROM %s;', r.oid::regrole) END
FROM pg_roles r
WHERE r.oid IN (TABLE application) AND NOT r.rolsuper AND pg_has_role(r.oid, 'pg_write_all_data', 'USAGE')
UNION ALL
SELECT 'warning', 'role_owns_table', c.relowner::regrole::text,
       format('It is an application role, and as the owner of %s can truncate it or lift its policy.', m.relation),
       format('ALTER TABLE %s OWNER TO CURRENT_USER;', m.relation)
FROM eventloom._manifest m
JOIN pg_class c ON c.oid = m.relation
WHERE c.relowner IN (TABLE application) AND NOT pg_has_role(c.relowner, 'eventloom_admin', 'USAGE');

-- Sorted so that the fixes can be run in order: foreign keys before the keys that they need.
CREATE OR REPLACE FUNCTION eventloom.validate_tenancy()
    RETURNS TABLE (severity text, rule text, object text, problem text, fix text)
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    SELECT * FROM (TABLE eventloom._key_findings
                   UNION ALL TABLE eventloom._table_findings
                   UNION ALL TABLE eventloom._detour_findings
                   UNION ALL TABLE eventloom._role_findings) findings
    ORDER BY severity, rule, object, problem
$$;
COMMENT ON FUNCTION eventloom.validate_tenancy IS
    'Finds the ways in which one tenant could reach another''s data, each with a fix. No rows on a healthy store.';
