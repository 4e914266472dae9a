-- Protected tables: the application's tables that are isolated as events are.

-- NULL unless the name is a uuid as PostgreSQL prints it: two spellings would share their rows.
CREATE OR REPLACE FUNCTION eventloom._as_uuid(tenant text) RETURNS uuid
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_as_uuid';

CREATE OR REPLACE FUNCTION eventloom._current_tenant_uuid() RETURNS uuid
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant_uuid';

-- The same for integers.
CREATE OR REPLACE FUNCTION eventloom._as_bigint(tenant text) RETURNS bigint
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_as_bigint';

CREATE OR REPLACE FUNCTION eventloom._current_tenant_bigint() RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant_bigint';

-- The table, and its partitions and children at every level.
CREATE OR REPLACE FUNCTION eventloom._table_tree(root regclass) RETURNS SETOF regclass
    LANGUAGE sql STABLE ROWS 3 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE tree (relation) AS (
        SELECT root::oid
        UNION
        SELECT i.inhrelid FROM pg_inherits i JOIN tree ON i.inhparent = tree.relation)
    SELECT relation::regclass FROM tree
$$;

-- What a tenant column is compared with, and as which type. No row if it cannot hold a tenant.
CREATE OR REPLACE FUNCTION eventloom._tenant_column(relation regclass, column_name name)
    RETURNS TABLE (base_type regtype, scope text, comparison text)
    LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
    SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT k.base_type, k.scope,
           format(CASE WHEN a.atttypid = k.base_type THEN '(%1$I = %3$s)' ELSE '((%I)::%s = %s)' END,
                  a.attname, k.base_type, k.scope)
    FROM pg_attribute a
    JOIN pg_type t ON t.oid = a.atttypid
    JOIN (VALUES ('text'::regtype, 'text'::regtype, 'eventloom.current_tenant()'),
                 ('varchar', 'text', 'eventloom.current_tenant()'),
                 ('uuid', 'uuid', 'eventloom._current_tenant_uuid()'),
                 ('smallint', 'smallint', 'eventloom._current_tenant_bigint()'),
                 ('integer', 'integer', 'eventloom._current_tenant_bigint()'),
                 ('bigint', 'bigint', 'eventloom._current_tenant_bigint()')) k (type, base_type, scope)
      ON k.type IN (t.oid, t.typbasetype)
    WHERE a.attrelid = relation AND a.attname = column_name
      AND NOT EXISTS (SELECT FROM pg_collation c WHERE c.oid = a.attcollation AND NOT c.collisdeterministic);
END
$$;

-- A condition that selects the rows of the tenant named $1, and none if the column cannot hold that name.
-- An index on the column serves it, and it means the same under any search_path.
CREATE OR REPLACE FUNCTION eventloom._tenant_condition(relation regclass, column_name name) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    base_type name := (SELECT t.typname FROM eventloom._tenant_column(relation, column_name) c
                       JOIN pg_type t ON t.oid = c.base_type);
BEGIN
    IF base_type IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s has no column "%s" that can hold a tenant', relation, column_name),
            HINT = 'Call eventloom.protect_table() with its tenant column, or eventloom.unprotect_table().';
    END IF;
    RETURN format('%I::pg_catalog.%I OPERATOR(pg_catalog.=) %s', column_name, base_type,
                  CASE base_type WHEN 'text' THEN '$1' WHEN 'uuid' THEN 'eventloom._as_uuid($1)'
                                 ELSE 'eventloom._as_bigint($1)' END);
END
$$;

-- Whether the table's policy is as protect_table makes it.
-- This and _tenant_column run once for each table, so they are in PL/pgSQL, which keeps their plans.
CREATE OR REPLACE FUNCTION eventloom._has_tenant_policy(relation regclass, tenant_column name) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
    SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM pg_policy p, eventloom._tenant_column(relation, tenant_column) c
        WHERE p.polrelid = relation AND p.polname = 'eventloom_tenant'
          AND p.polcmd = '*' AND NOT p.polpermissive AND p.polroles = '{0}'
          AND pg_get_expr(p.polqual, relation) = c.comparison
          AND pg_get_expr(p.polwithcheck, relation)
              = format('(%s AND eventloom._writable(eventloom.current_tenant()))', c.comparison));
END
$$;

-- The topmost protected table that a table is, or is part of. NULL if there is none.
--
-- A partial restore or NO INHERIT leaves a table with its policy but not listed, so an intact policy counts too.
-- Any role can write one, and the owner of a protected table can stop activations and deletions. So it counts only
-- if the owner could have called protect_table. That is tested first, because reading a policy waits for the table's lock.
CREATE OR REPLACE FUNCTION eventloom._protected_root(member regclass) RETURNS regclass
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE lineage (relation, height) AS (
        SELECT member::oid, 0
        UNION
        SELECT i.inhparent, l.height + 1 FROM pg_inherits i JOIN lineage l ON i.inhrelid = l.relation)
    SELECT l.relation::regclass FROM (SELECT * FROM lineage ORDER BY height DESC OFFSET 0) l
    WHERE CASE WHEN (SELECT true FROM eventloom.protected_tables m WHERE m.relation = l.relation::regclass) THEN true
               WHEN (SELECT c.relpersistence <> 't' AND c.relnamespace <> 'eventloom'::regnamespace
                            AND pg_has_role(c.relowner, 'eventloom_admin', 'USAGE')
                     FROM pg_class c WHERE c.oid = l.relation)
               THEN (SELECT eventloom._has_tenant_policy(p.polrelid, a.attname)
                     FROM pg_policy p
                     JOIN pg_depend d ON d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                     JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
                     WHERE p.polrelid = l.relation AND p.polname = 'eventloom_tenant' LIMIT 1) END
    ORDER BY l.height DESC LIMIT 1
$$;

-- The listed tables that still exist, and the topmost protected tables that are not listed.
-- The column of those, and a renamed one, is found through the policy.
CREATE OR REPLACE VIEW eventloom._manifest WITH (security_invoker) AS
SELECT m.relation,
       coalesce((SELECT a.attname FROM pg_attribute a WHERE a.attrelid = m.relation AND a.attname = m.tenant_column),
                (SELECT min(a.attname::text)::name
                 FROM pg_policy p
                 JOIN pg_depend d ON d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                 JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
                 WHERE p.polrelid = m.relation AND p.polname = 'eventloom_tenant'),
                m.tenant_column) AS tenant_column
FROM (SELECT l.relation, l.tenant_column FROM eventloom.protected_tables l
      UNION ALL
      SELECT p.polrelid::regclass, NULL FROM pg_policy p
      WHERE p.polname = 'eventloom_tenant'
        AND CASE WHEN (SELECT true FROM eventloom.protected_tables l WHERE l.relation = p.polrelid::regclass) IS NULL
                 THEN eventloom._protected_root(p.polrelid) = p.polrelid::regclass END) m
JOIN pg_class c ON c.oid = m.relation;

-- Lists a table, or with a NULL column unlists it. Only protect.c calls it, once the owner has altered the table.
CREATE OR REPLACE FUNCTION eventloom._list_table("table" regclass, column_name name, altered boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM eventloom.protected_tables m
    WHERE m.relation IN (SELECT eventloom._table_tree("table")) AND (m.relation <> "table" OR column_name IS NULL)
       OR NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = m.relation);
    IF column_name IS NULL THEN
        PERFORM eventloom._audit('unprotect_table', NULL, jsonb_build_object('table', "table"));
    ELSIF altered OR ("table", column_name) NOT IN (TABLE eventloom.protected_tables) THEN
        INSERT INTO eventloom.protected_tables VALUES ("table", column_name)
        ON CONFLICT (relation) DO UPDATE SET tenant_column = excluded.tenant_column;
        PERFORM eventloom._audit('protect_table', NULL, jsonb_build_object('table', "table", 'tenant_column', column_name));
    END IF;
END
$$;

-- The argument "table" of a function that alters an application's table.
CREATE OR REPLACE FUNCTION eventloom._check_own_table(relation regclass) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    class pg_class;
BEGIN
    PERFORM eventloom._check_name(relation::text, 'table', 512);
    SELECT * INTO class FROM pg_class c WHERE c.oid = relation;
    IF NOT FOUND THEN
        RAISE undefined_table USING MESSAGE = 'argument "table" names no table';
    ELSIF class.relkind NOT IN ('r', 'p') OR class.relpersistence = 't'
          OR class.relnamespace::regnamespace::text IN ('eventloom', 'pg_catalog', 'information_schema') THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is not a permanent table of the application', relation);
    ELSIF NOT pg_has_role(class.relowner, 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of table %s', relation);
    END IF;
END
$$;

-- A query on a parent ignores the policies of its partitions and children.
CREATE OR REPLACE FUNCTION eventloom._check_root_table(relation regclass) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parent regclass := (SELECT min(i.inhparent) FROM pg_inherits i WHERE i.inhrelid = relation);
BEGIN
    PERFORM eventloom._check_own_table(relation);
    IF parent IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is part of %s', relation, parent),
            HINT = 'Name the topmost table; its partitions are included.';
    END IF;
END
$$;

-- The next three run as the caller: an administrator may alter only the tables that it owns.
CREATE OR REPLACE FUNCTION eventloom._drop_scope_default(member regclass, column_name name) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_attrdef d JOIN pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum
               WHERE d.adrelid = member AND a.attname = column_name AND pg_get_expr(d.adbin, d.adrelid) ~ 'current_tenant') THEN
        EXECUTE format('ALTER TABLE ONLY %s ALTER %I DROP DEFAULT', member, column_name);
    END IF;
END
$$;

-- Returns whether anything was missing. A table that lacks nothing is not locked, so a rerun waits for no client.
CREATE OR REPLACE FUNCTION eventloom._add_protection("table" regclass, tenant_column name) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
DECLARE
    member record;
    tenant record;
    former_column name;
    message_level text := current_setting('client_min_messages');
    replaced text[] := ARRAY[]::text[];
    altered boolean := false;
BEGIN
    PERFORM eventloom._check_root_table("table"), eventloom._check_given(tenant_column, 'tenant_column');
    SELECT m.tenant_column INTO former_column FROM eventloom._manifest m WHERE m.relation = "table";
    SELECT * INTO tenant FROM eventloom._tenant_column("table", tenant_column);
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s has no column "%s" that can hold a tenant', "table", tenant_column),
            HINT = CASE WHEN EXISTS (SELECT FROM eventloom._tenant_column("table", former_column))
                THEN format('It is protected by the column "%s". Pass that as tenant_column.', former_column)
                ELSE 'Pass as tenant_column a uuid or integer column, or a text column with a deterministic collation.' END;
    END IF;

    FOR member IN
        SELECT t.relation, k.takes_default, e.old_default
        FROM eventloom._table_tree("table") WITH ORDINALITY t (relation, n)
        JOIN pg_class c ON c.oid = t.relation
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = tenant_column
        LEFT JOIN pg_attrdef d ON d.adrelid = c.oid AND d.adnum = a.attnum,
        pg_get_expr(d.adbin, d.adrelid) e (old_default),
        LATERAL (SELECT a.attidentity = '' AND a.attgenerated = ''
                        AND (tenant.base_type IN ('smallint', 'integer', 'bigint')
                             AND e.old_default ^@ 'nextval(') IS NOT TRUE) k (takes_default)
        WHERE (c.relrowsecurity AND c.relforcerowsecurity AND eventloom._has_tenant_policy(c.oid, tenant_column)
               AND (NOT k.takes_default OR e.old_default = tenant.scope)
               AND (SELECT bool_or(p.polpermissive) AND bool_and(p.polname <> 'eventloom_dropped')
                    FROM pg_policy p WHERE p.polrelid = c.oid)) IS NOT TRUE
        ORDER BY t.n
    LOOP
        -- This comes first for its lock, behind which a concurrent call finds the policies made.
        EXECUTE format('ALTER TABLE ONLY %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', member.relation);
        -- Rows need one permissive policy. Beside the application's own, ours would widen them.
        IF NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = member.relation AND p.polpermissive) THEN
            EXECUTE format('CREATE POLICY eventloom_rows ON %s USING (true) WITH CHECK (true)', member.relation);
        END IF;
        SET LOCAL client_min_messages = warning;
        EXECUTE format('DROP POLICY IF EXISTS eventloom_tenant ON %1$s; DROP POLICY IF EXISTS eventloom_dropped ON %1$s',
                       member.relation);
        PERFORM set_config('client_min_messages', message_level, true);
        EXECUTE format('CREATE POLICY eventloom_tenant ON %1$s AS RESTRICTIVE USING (%2$s)
                        WITH CHECK (%2$s AND eventloom._writable(eventloom.current_tenant()))',
                       member.relation, tenant.comparison);
        PERFORM eventloom._drop_scope_default(member.relation, former_column);
        IF member.takes_default THEN
            EXECUTE format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s', member.relation, tenant_column, tenant.scope);
            IF member.old_default <> tenant.scope AND member.old_default <> ALL (replaced) THEN
                RAISE NOTICE 'the scope replaces the default % of column "%" of %', member.old_default, tenant_column, member.relation
                    USING DETAIL = 'eventloom.unprotect_table() does not bring it back.';
                replaced := replaced || member.old_default;
            END IF;
        END IF;
        altered := true;
    END LOOP;
    RETURN altered;
END
$$;

-- Returns whether the table was protected.
CREATE OR REPLACE FUNCTION eventloom._remove_protection("table" regclass) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    member regclass;
    tenant_column name := (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = "table");
BEGIN
    PERFORM eventloom._check_own_table("table");
    IF tenant_column IS NULL THEN
        RAISE WARNING '% is not in eventloom.protected_tables', "table";
        RETURN false;
    ELSIF eventloom._protected_root("table") <> "table" THEN
        PERFORM eventloom._check_root_table("table");
    END IF;

    FOR member IN SELECT eventloom._table_tree("table") LOOP
        EXECUTE format('DROP POLICY IF EXISTS eventloom_tenant ON %s', member);
        IF NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = member AND p.polname <> 'eventloom_rows') THEN
            EXECUTE format('DROP POLICY IF EXISTS eventloom_rows ON %s', member);
            EXECUTE format('ALTER TABLE ONLY %s DISABLE ROW LEVEL SECURITY, NO FORCE ROW LEVEL SECURITY', member);
        END IF;
        PERFORM eventloom._drop_scope_default(member, tenant_column);
    END LOOP;
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.protect_table("table" regclass, tenant_column name DEFAULT 'tenant') RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_protect_table';
COMMENT ON FUNCTION eventloom.protect_table IS
    'Isolates a table and its partitions by tenant, as events are. Repeat it after adding a partition.';

CREATE OR REPLACE FUNCTION eventloom.unprotect_table("table" regclass) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_unprotect_table';
COMMENT ON FUNCTION eventloom.unprotect_table IS 'Undoes protect_table. The table''s own policies stay in force.';
