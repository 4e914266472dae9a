-- The validator's rules on roles and their privileges.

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
