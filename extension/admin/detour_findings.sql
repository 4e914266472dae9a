-- The validator's rules on views and functions that go around a policy.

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
