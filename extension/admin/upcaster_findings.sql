-- The validator's rules on upcasters. As with handlers, none has a fix.
CREATE OR REPLACE VIEW eventloom._upcaster_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', x.rule, format('upcaster of type "%s"', u.from_type), x.problem, NULL::text
FROM eventloom.upcasters u
LEFT JOIN pg_roles r ON r.oid = u.owner
CROSS JOIN parse_ident(u.function, false) path
LEFT JOIN pg_namespace n ON n.nspname = path[1]::name
LEFT JOIN pg_proc f ON f.pronamespace = n.oid AND f.proname = path[2]::name AND f.prokind = 'f' AND NOT f.proretset
                   AND f.pronargs = 1 AND f.proargtypes[0] = 'jsonb'::regtype AND f.prorettype = 'jsonb'::regtype AND f.provolatile = 'i',
LATERAL (VALUES
    (r.oid IS NULL, 'upcaster_broken',
     'The role that it runs as has been dropped, so reads of its events fail. Call create_upcaster() as an ordinary role.'),
    (f.oid IS NULL, 'upcaster_broken',
     format('There is no IMMUTABLE function %s(jsonb) that returns jsonb, so reads of its events fail.', u.function)),
    (NOT (has_function_privilege(r.oid, f.oid, 'EXECUTE') AND has_schema_privilege(r.oid, f.pronamespace, 'USAGE')), 'upcaster_broken',
     format('It runs as %s, which may not call %s, so reads of its events fail.', u.owner, u.function)),
    (r.rolsuper OR r.rolbypassrls, 'upcaster_bypasses_policy',
     format('It runs as %s, which no policy binds, so it can read every tenant''s rows. Call create_upcaster() as an ordinary role.', u.owner)),
    (NOT pg_has_role(f.proowner, r.oid, 'USAGE'), 'upcaster_has_other_owner',
     format('%s owns its function %s, and so can run any code as %s.', f.proowner::regrole, u.function, u.owner))
) x (applies, rule, problem)
WHERE u.function IS NOT NULL AND x.applies;
