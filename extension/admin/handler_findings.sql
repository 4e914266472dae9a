-- The validator's rules on handlers and triggers. None has a fix: dropping a projection loses its checkpoints,
-- and giving a handler a new owner vouches for the old one's code.
CREATE OR REPLACE VIEW eventloom._handler_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', x.rule, format('projection "%s" version %s', p.name, p.version), x.problem, NULL::text
FROM eventloom.projections p
LEFT JOIN pg_roles r ON r.oid = p.owner
CROSS JOIN parse_ident(p.handler, false) path
LEFT JOIN pg_namespace n ON n.nspname = path[1]::name
LEFT JOIN LATERAL (SELECT * FROM pg_proc f
                   WHERE f.pronamespace = n.oid AND f.proname = path[2]::name AND f.prokind = 'f' AND NOT f.proretset
                     AND f.pronargs = 1 AND f.proargtypes[0] IN ('eventloom.envelope'::regtype, 'eventloom.envelope[]'::regtype)
                   ORDER BY f.proargtypes[0] <> 'eventloom.envelope'::regtype LIMIT 1) f ON true,
LATERAL (SELECT CASE p.mode WHEN 'inline' THEN 'Appends of its events fail' ELSE 'It cannot advance' END) e (effect),
LATERAL (VALUES
    (r.oid IS NULL, 'handler_role_missing',
     format('The role that it runs as has been dropped. %s. Call adopt_projection() as an ordinary role.', e.effect)),
    (f.oid IS NULL, 'handler_missing',
     format('Its handler %s(eventloom.envelope) does not exist. %s.', p.handler, e.effect)),
    (NOT (has_function_privilege(r.oid, f.oid, 'EXECUTE') AND has_schema_privilege(r.oid, f.pronamespace, 'USAGE')),
     'handler_missing', format('It runs as %s, which may not call its handler %s. %s.', p.owner, p.handler, e.effect)),
    (r.rolsuper OR r.rolbypassrls, 'handler_bypasses_policy',
     format('It runs as %s, which no policy binds, so it can change every tenant''s rows. '
            'Call adopt_projection() as an ordinary role.', p.owner)),
    (NOT pg_has_role(f.proowner, r.oid, 'USAGE'), 'handler_has_other_owner',
     format('%s owns its handler %s, and so can run any code as %s.', f.proowner::regrole, p.handler, p.owner))
) x (applies, rule, problem)
WHERE p.handler IS NOT NULL AND x.applies
UNION ALL
SELECT 'warning', 'model_table_missing', format('projection "%s" version %s', p.name, p.version),
       format('Its table %s does not exist, so it cannot be rebuilt. Give alter_projection() its tables.', t), NULL
FROM eventloom.projections p, unnest(p.tables) t, parse_ident(t) path
WHERE NOT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                  WHERE (n.nspname, c.relname) = (path[1]::name, path[2]::name))
UNION ALL
-- Only a superuser can add such a trigger, and may not have meant to vouch for the function's owner.
SELECT 'warning', 'trigger_borrows_rights', format('%I on %s', g.tgname, t.relation),
       format('%s owns its function %s, which administration or a consumer''s call can run as a superuser. '
              'Make the function SECURITY DEFINER.', f.proowner::regrole, f.oid::regprocedure), NULL
FROM eventloom._tables t
JOIN pg_trigger g ON g.tgrelid = t.relation AND g.tgenabled <> 'D'
JOIN pg_proc f ON f.oid = g.tgfoid AND NOT f.prosecdef
JOIN pg_roles o ON o.oid = f.proowner AND NOT o.rolsuper
-- C code inserts into these as the acting role, and the rest is refused by _check_triggers.
WHERE t.name NOT IN ('events', 'event_tags', 'snapshots', 'audit');
