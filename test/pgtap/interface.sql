-- What is public is described and usable; all else starts with an underscore. sql/signatures.sql lists the former.
SELECT no_plan();

CREATE TEMP VIEW members AS
SELECT o.type, o.identity, d.description, coalesce(p.proname, c.relname, t.typname) ~ '^_' AS internal,
       coalesce(p.proowner, c.relowner) AS owner, coalesce(p.proacl, c.relacl) AS privileges, o.schema
FROM pg_depend m
CROSS JOIN pg_identify_object(m.classid, m.objid, 0) o
LEFT JOIN pg_description d ON (d.classoid, d.objoid, d.objsubid) = (m.classid, m.objid, 0)
LEFT JOIN pg_proc p ON (p.tableoid, p.oid) = (m.classid, m.objid)
LEFT JOIN pg_class c ON (c.tableoid, c.oid) = (m.classid, m.objid)
LEFT JOIN pg_type t ON (t.tableoid, t.oid) = (m.classid, m.objid)
WHERE m.deptype = 'e' AND m.refobjid = (SELECT oid FROM pg_extension WHERE extname = 'eventloom')
  AND o.type NOT IN ('cast', 'schema', 'event trigger')
  -- Newer servers record the array and row types that come with an object as members too.
  AND NOT EXISTS (SELECT FROM pg_depend i WHERE (i.classid, i.objid, i.deptype) = (m.classid, m.objid, 'i'));

SELECT set_eq('SELECT type FROM members WHERE NOT internal', ARRAY['function', 'procedure', 'table', 'view', 'type'],
              'the checks below cover every kind of public object');
SELECT is_empty($$SELECT identity FROM members WHERE schema <> 'eventloom' OR internal IS NULL$$, 'everything is in the schema');
SELECT is_empty($$SELECT identity FROM members WHERE NOT internal AND coalesce(description, '') !~ '^[A-Z].*\.$'$$,
                'every public object has a comment');
SELECT is_empty($$SELECT identity FROM members WHERE internal AND description IS NOT NULL AND identity !~ '_0_1\('$$,
                'no internal object has one, but for the functions that users'' old views show');
SELECT set_eq($$SELECT identity FROM members WHERE NOT internal AND type <> 'type'
                AND NOT EXISTS (SELECT FROM aclexplode(privileges) a WHERE a.grantee <> owner)$$,
              $$SELECT 'eventloom.' || name FROM eventloom._tables WHERE hidden$$,
              'whatever no role is granted has an internal name, but for the hidden tables');
SELECT is_empty($$SELECT oid::regprocedure FROM pg_proc WHERE pronamespace = 'eventloom'::regnamespace AND proname !~ '^_'
                  AND (prorettype = 'trigger'::regtype OR '{internal, cstring}'::regtype[] && proargtypes::regtype[])$$,
                'and so has every trigger function and type support function');
SELECT is_empty($$SELECT oid::regprocedure FROM pg_proc WHERE pronamespace = 'eventloom'::regnamespace AND proname !~ '^_'
                  AND (coalesce(cardinality(proargnames), 0) < pronargs OR '' = ANY (proargnames))$$,
                'every argument can be passed by name');
SELECT finish();
