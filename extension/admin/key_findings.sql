-- The validator's rules on keys.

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
SELECT CASE WHEN child.relation IS NOT NULL
              OR (SELECT c.relowner FROM pg_class c WHERE c.oid = k.conrelid) IN (TABLE eventloom._trusted_roles)
            THEN 'error' ELSE 'warning' END,
       'foreign_key_without_tenant', format('%I on %s', k.conname, k.conrelid::regclass),
       format('It lets a row refer to, and so discover, another tenant''s row in %s.', parent.relation),
       CASE WHEN child.scoped AND widened IS NOT NULL THEN
           concat_ws(' ',
               CASE WHEN parent.root IS NOT NULL THEN eventloom._fix_as_owner(parent.relation,
                   format('CREATE UNIQUE INDEX ON %s (%I, %s)', parent.relation, parent.tenant_column,
                          (SELECT string_agg(quote_ident(a.attname), ', ') FROM pg_attribute a
                           WHERE a.attrelid = k.confrelid AND a.attnum = ANY (k.confkey)))) END,
               eventloom._fix_as_owner(child.relation,
                   format('ALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %2$I %s', child.relation, k.conname, widened))) END
FROM pg_constraint k
JOIN eventloom._guarded_tables parent ON parent.relation = k.confrelid AND parent.scoped
LEFT JOIN eventloom._guarded_tables child ON child.relation = k.conrelid
CROSS JOIN eventloom._foreign_key_with_tenant(k.oid, child.tenant_column, parent.tenant_column) widened
WHERE k.contype = 'f' AND k.conparentid = 0 AND (k.conrelid, k.conname) NOT IN (TABLE global)
  AND NOT EXISTS (SELECT FROM unnest(k.conkey, k.confkey) AS pair (own, foreign_column)
                  WHERE pair.foreign_column = parent.tenant_number
                    AND pair.own = coalesce(child.tenant_number, pair.own))
UNION ALL
SELECT 'warning', 'foreign_key_to_tenants', format('%I on %s', k.conname, k.conrelid::regclass),
       'Its share locks on the tenant''s row slow every append down.',
       eventloom._fix_as_owner(k.conrelid, format('ALTER TABLE %s DROP CONSTRAINT %I', k.conrelid::regclass, k.conname))
FROM pg_constraint k
WHERE k.confrelid = 'eventloom.tenants'::regclass AND k.conparentid = 0
UNION ALL
SELECT 'error', CASE WHEN i.indisexclusion THEN 'exclusion_without_tenant' ELSE 'unique_without_tenant' END,
       format('%I on %s', c.relname, g.relation),
       'It lets one tenant''s value block, and so reveal, another''s. If that is meant, call declare_global_key().',
       CASE WHEN i.indisexclusion THEN 'CREATE EXTENSION IF NOT EXISTS btree_gist; ' ELSE '' END ||
       eventloom._fix_as_owner(g.relation, CASE
            WHEN k.oid IS NULL THEN
                format('DROP INDEX %s; %s', c.oid::regclass,
                       replace(eventloom._lead_with(pg_get_indexdef(c.oid), ' USING ', quote_ident(g.tenant_column)),
                               ' ON ONLY ', ' ON '))
            ELSE format('ALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %2$I %s', g.relation, k.conname,
                     eventloom._lead_with(pg_get_constraintdef(k.oid), ' ',
                         quote_ident(g.tenant_column) || CASE WHEN i.indisexclusion THEN ' WITH =' ELSE '' END)) END)
FROM eventloom._guarded_tables g
JOIN pg_index i ON i.indrelid = g.relation AND (i.indisunique OR i.indisexclusion)
JOIN pg_class c ON c.oid = i.indexrelid AND NOT c.relispartition
LEFT JOIN pg_constraint k ON k.conindid = c.oid AND k.contype IN ('p', 'u', 'x')
WHERE g.scoped AND (i.indrelid, c.relname) NOT IN (TABLE global)
  AND NOT EXISTS (SELECT FROM generate_series(1, i.indnkeyatts) n
                  WHERE i.indkey[n - 1] = g.tenant_number
                    AND coalesce((SELECT o.oprname FROM pg_operator o WHERE o.oid = k.conexclop[n]), '=') = '=');
