-- The validator's rules on views and functions that go around a policy.

-- A view or function that nobody but its owner can use is only a warning. Temporary ones are ignored.
CREATE OR REPLACE VIEW eventloom._detour_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE reads AS (
    SELECT DISTINCT r.ev_class AS reader, c.relowner AS owner, r.rulename, d.refclassid, d.refobjid
    FROM pg_rewrite r
    JOIN pg_class c ON c.oid = r.ev_class AND c.relpersistence <> 't'
    JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid AND d.refobjid <> r.ev_class
), routines AS NOT MATERIALIZED (
    SELECT p.* FROM pg_proc p
    WHERE p.pronamespace <> pg_my_temp_schema() AND NOT pg_is_other_temp_schema(p.pronamespace)
), sources (class, id) AS (
    SELECT 'pg_class'::regclass::oid, g.relation::oid FROM eventloom._guarded_tables g WHERE g.scoped
    UNION
    SELECT 'pg_proc'::regclass, p.oid FROM routines p WHERE p.prorettype = 'eventloom.envelope'::regtype AND p.proretset
    UNION
    SELECT 'pg_class'::regclass, r.reader FROM reads r JOIN sources s ON (s.class, s.id) = (r.refclassid, r.refobjid)
), source_names AS MATERIALIZED (
    SELECT s.*, lower(coalesce(c.relname, q.proname)) AS name,
           coalesce(c.relowner, q.proowner) IN (TABLE eventloom._trusted_roles) AS trusted
    FROM sources s
    LEFT JOIN pg_class c ON s.class = 'pg_class'::regclass AND c.oid = s.id
    LEFT JOIN pg_proc q ON s.class = 'pg_proc'::regclass AND q.oid = s.id
), shared AS (
    -- Anyone can define a view on top of another, but it works only if its owner may use that one.
    SELECT c.*, CASE WHEN c.relowner IN (TABLE eventloom._trusted_roles)
                      AND (EXISTS (SELECT FROM aclexplode(c.relacl) a WHERE a.grantee <> c.relowner)
                           OR EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attacl IS NOT NULL)
                           OR c.oid IN (SELECT refobjid FROM reads
                                        WHERE refclassid = 'pg_class'::regclass
                                          AND has_table_privilege(owner, refobjid, 'SELECT, INSERT, UPDATE, DELETE')))
                     THEN 'error' ELSE 'warning' END AS severity
    FROM pg_class c WHERE c.oid IN (SELECT reader FROM reads)
), definers AS MATERIALIZED (
    -- Printing a body locks the tables in it, so the others' are not printed.
    SELECT p.oid, p.proowner, lower(coalesce(pg_get_function_sqlbody(p.oid), p.prosrc)) AS body,
           p.prorettype = 'trigger'::regtype OR p.proacl IS NULL
               OR EXISTS (SELECT FROM aclexplode(p.proacl) a WHERE a.grantee <> p.proowner) AS callable
    FROM routines p
    JOIN pg_roles o ON o.oid = p.proowner
    WHERE p.prosecdef AND (o.rolbypassrls OR pg_has_role(o.oid, 'eventloom_service', 'USAGE'))
      AND NOT EXISTS (SELECT FROM pg_depend d
                      WHERE d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e')
)
SELECT DISTINCT v.severity, 'view_bypasses_policy', v.oid::regclass::text,
       format('It reads tenants'' rows with the rights of %s, which the policy does not bind.', v.relowner::regrole),
       eventloom._fix_as_owner(v.oid, CASE
           WHEN r.rulename = '_RETURN' THEN format('ALTER VIEW %s SET (security_invoker = true)', v.oid::regclass)
           ELSE format('DROP RULE %I ON %s', r.rulename, v.oid::regclass) END)
FROM shared v
JOIN reads r ON r.reader = v.oid AND r.refclassid = 'pg_class'::regclass
JOIN eventloom._guarded_tables g ON g.relation = r.refobjid
JOIN pg_roles o ON o.oid = v.relowner
WHERE v.relkind <> 'm'
  -- These check their caller themselves.
  AND NOT (v.relnamespace = 'eventloom'::regnamespace
           AND v.relname IN ('_status_tenants', '_visible_timers', 'parked_events', 'projection_failures', 'maintenance_rules'))
  AND (o.rolsuper OR o.rolbypassrls OR NOT g.scoped AND pg_has_role(o.oid, 'eventloom_admin', 'USAGE'))
  AND (r.rulename <> '_RETURN'
       OR NOT EXISTS (SELECT FROM pg_options_to_table(v.reloptions)
                      WHERE CASE WHEN option_name = 'security_invoker' THEN option_value::boolean END))
UNION ALL
SELECT v.severity, 'materialized_view_bypasses_policy', v.oid::regclass::text,
       'It keeps tenants'' rows where no policy can apply. Use a projection into a protected table.',
       eventloom._fix_as_owner(v.oid, format('DROP MATERIALIZED VIEW %s', v.oid::regclass))
FROM shared v
WHERE v.relkind = 'm' AND ('pg_class'::regclass::oid, v.oid) IN (TABLE sources)
UNION ALL
-- A reader can name a view after any word of a body, so such a match alone is no error and has no fix.
SELECT CASE WHEN f.uses_source AND p.callable THEN 'error' ELSE 'warning' END, 'function_bypasses_policy',
       p.oid::regprocedure::text,
       format('It %s with the rights of %s, which reach every tenant.',
              CASE WHEN f.uses_source THEN 'uses tenants'' rows' WHEN f.dynamic THEN 'runs dynamic SQL'
                   ELSE format('may use %I, which gives tenants'' rows,', f.mentioned) END, p.proowner::regrole),
       CASE WHEN f.uses_source OR f.dynamic THEN format('ALTER ROUTINE %s SECURITY INVOKER;', p.oid::regprocedure) END
FROM definers p,
LATERAL (SELECT min(s.name) COLLATE "default" AS mentioned, p.body ~ '\mexecute\M' AS dynamic,
                bool_or(s.trusted OR EXISTS (SELECT FROM pg_depend d
                                             WHERE (d.classid, d.objid, d.refclassid, d.refobjid)
                                                 = ('pg_proc'::regclass, p.oid, s.class, s.id))) AS uses_source
         FROM source_names s
         WHERE CASE WHEN strpos(p.body, s.name) > 0
                    THEN p.body ~ format('(?<!\w)%s(?!\w)', regexp_replace(s.name, '[[:punct:]]', '\\\&', 'g')) END) f
WHERE f.mentioned IS NOT NULL OR f.dynamic;
