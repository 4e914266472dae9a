-- Running statements as the owner of an application's table: see as_owner.c.

CREATE OR REPLACE FUNCTION eventloom.run_as_owner("table" regclass, statement text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_run_as_owner';
COMMENT ON FUNCTION eventloom.run_as_owner IS
    'Runs statements as a table''s owner, on the rows of all tenants. The caller must have the owner''s rights.';

-- Runs a query confined to the tenant, which is $1, and returns its row count. The query must name every operator
-- and function with its schema. A foreign key's action may change only the protected tables that are `unfinished`:
-- in any other, this tenant has no rows left.
CREATE OR REPLACE FUNCTION eventloom._execute_as_owner("table" regclass, tenant text, statement text, unfinished regclass[])
    RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_execute_as_owner';

CREATE OR REPLACE FUNCTION eventloom._execute_as_owner("table" regclass, tenant text, statement text) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_execute_as_owner';

CREATE OR REPLACE FUNCTION eventloom._make_constraints_immediate() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_make_constraints_immediate';

-- Whether someone who lacks a role's rights can create objects in a schema.
CREATE OR REPLACE FUNCTION eventloom._is_open_to_others(schema oid, role oid) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT bool_or(creator = 0 OR NOT pg_has_role(creator, role, 'USAGE'))
    FROM pg_namespace n, pg_database d,
    LATERAL (SELECT n.nspowner UNION SELECT a.grantee FROM aclexplode(n.nspacl) a WHERE a.privilege_type = 'CREATE') g (grantee),
    LATERAL (SELECT CASE WHEN grantee = 'pg_database_owner'::regrole THEN d.datdba ELSE grantee END) c (creator)
    WHERE n.oid = schema AND d.datname = current_database()
$$;
