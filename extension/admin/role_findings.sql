-- The validator's rules on roles and their privileges.

-- What others than the owner may do to our tables and the protected ones.
CREATE OR REPLACE VIEW eventloom._table_privileges WITH (security_invoker) AS
SELECT c.oid::regclass AS relation, c.relnamespace = 'eventloom'::regnamespace AS ours, a.grantee, a.privilege_type
FROM pg_class c,
LATERAL (SELECT c.relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) l (acl),
aclexplode(l.acl) a
WHERE a.grantee <> c.relowner AND c.relkind IN ('r', 'p')
  AND (c.relnamespace = 'eventloom'::regnamespace OR c.oid IN (SELECT relation FROM eventloom._guarded_tables));

-- Those of these roles that are application roles. The tenants' grants are as many as the tenants,
-- so the rules name their few suspects first, and the grants are read only if that leaves a doubt.
CREATE OR REPLACE FUNCTION eventloom._application_roles(suspects oid[]) RETURNS SETOF oid
    LANGUAGE sql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE memberships (suspect, role) AS (
        SELECT s, s FROM unnest(suspects) s
        UNION
        SELECT k.suspect, m.roleid FROM memberships k JOIN pg_auth_members m ON m.member = k.role
    )
    SELECT k.suspect FROM memberships k
    GROUP BY k.suspect
    HAVING CASE WHEN bool_or(k.role IN ('eventloom_reader'::regrole, 'eventloom_service'::regrole)
                             OR k.role IN (SELECT p.grantee FROM eventloom._table_privileges p WHERE NOT p.ours)) THEN true
                ELSE EXISTS (SELECT FROM eventloom.tenant_grants g WHERE g.role::oid = ANY (array_agg(k.role))) END
$$;

CREATE OR REPLACE VIEW eventloom._role_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'error', 'role_bypasses_policy', role::regrole::text, 'It is an application role, and no policy binds it.',
       format('ALTER ROLE %s NOBYPASSRLS;', role::regrole)
FROM eventloom._application_roles(ARRAY(SELECT r.oid FROM pg_roles r WHERE r.rolbypassrls AND NOT r.rolsuper)) role
UNION ALL
SELECT 'warning', 'role_bypasses_policy', role::regrole::text,
       'It is an application role and a superuser, so no policy binds it. Give the application a role of its own.', NULL
FROM eventloom._application_roles(ARRAY(SELECT r.oid FROM pg_roles r WHERE r.rolsuper)) role
UNION ALL
SELECT DISTINCT 'error', CASE p.privilege_type WHEN 'TRUNCATE' THEN 'role_can_truncate'
                                               WHEN 'TRIGGER' THEN 'role_can_add_triggers' ELSE 'role_can_write' END,
       g.name, format('It has %s on %s, which goes around eventloom''s checks.', p.privilege_type, p.relation),
       eventloom._fix_as_owner(p.relation, format('REVOKE %s ON %s FROM %s CASCADE', p.privilege_type, p.relation, g.name))
FROM eventloom._table_privileges p,
LATERAL (SELECT CASE WHEN p.grantee = 0 THEN 'PUBLIC' ELSE p.grantee::regrole::text END AS name) g
WHERE p.privilege_type IN ('TRUNCATE', 'TRIGGER') OR p.ours AND p.privilege_type IN ('INSERT', 'UPDATE', 'DELETE')
UNION ALL
SELECT 'error', 'role_can_write', role::regrole::text, 'As a member of pg_write_all_data it can write events directly.',
       CASE WHEN EXISTS (SELECT FROM pg_auth_members m WHERE m.member = role AND m.roleid = to_regrole('pg_write_all_data'))
            THEN format('REVOKE pg_write_all_data FROM %s;', role::regrole) END
FROM eventloom._application_roles(ARRAY(
    SELECT r.oid FROM pg_roles r
    WHERE NOT r.rolsuper AND r.rolname <> 'pg_write_all_data' AND pg_has_role(r.oid, 'pg_write_all_data', 'USAGE'))) role
UNION ALL
-- No fix: the table's triggers and index expressions would run with the new owner's rights.
SELECT 'warning', 'role_owns_table', c.relowner::regrole::text,
       format('It is an application role, and as the owner of %s can truncate it or lift its policy. '
              'Review the table''s triggers, rules and indexes, then give it another owner.', m.relation), NULL
FROM eventloom.protected_tables m
JOIN pg_class c ON c.oid = m.relation
WHERE c.relowner IN (SELECT eventloom._application_roles(ARRAY(
    SELECT DISTINCT o.relowner FROM eventloom.protected_tables t JOIN pg_class o ON o.oid = t.relation
    WHERE NOT pg_has_role(o.relowner, 'eventloom_admin', 'USAGE'))));
