-- What the validator's rules have in common.

-- Every table with tenants' rows. `root` is the protected table that it is, or is part of.
-- Materialized, or a nested loop would walk all the trees again for each of its rows.
CREATE OR REPLACE VIEW eventloom._guarded_tables WITH (security_invoker) AS
WITH guarded AS MATERIALIZED (
    SELECT g.*, (SELECT a.attnum FROM pg_attribute a WHERE a.attrelid = g.relation AND a.attname = g.tenant_column) AS tenant_number
    FROM (SELECT t.relation, NULL::regclass AS root, 'tenant'::name AS tenant_column, t.kind <> 'administrative' AS scoped
          FROM eventloom._own_tables t
          UNION ALL
          SELECT member, m.relation, m.tenant_column, true
          FROM eventloom._manifest m, eventloom._table_tree(m.relation) member
          WHERE (SELECT c.relpersistence <> 't' FROM pg_class c WHERE c.oid = member)) g
)
TABLE guarded;

-- The roles that can reach any tenant's rows. Only what they have made can be an error: an error stops
-- every activation, which a role confined to its own tenants must not be able to do.
CREATE OR REPLACE VIEW eventloom._trusted_roles (role) WITH (security_invoker) AS
SELECT r.oid FROM pg_roles r
WHERE r.rolbypassrls OR pg_has_role(r.oid, 'eventloom_service', 'USAGE') OR pg_has_role(r.oid, 'eventloom_admin', 'USAGE')
UNION
SELECT c.relowner FROM eventloom.protected_tables m JOIN pg_class c ON c.oid = m.relation;

-- A fix that alters a table. A superuser may run it, so it must not take rights or a search_path from its session:
-- rebuilding a key calls the functions and casts that the table's owner chose.
CREATE OR REPLACE FUNCTION eventloom._fix_as_owner(relation regclass, statement text) RETURNS text
    LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('SELECT eventloom.run_as_owner(%L, %L);', relation, statement)
$$;
