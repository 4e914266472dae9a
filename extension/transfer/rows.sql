-- One tenant's rows of any table, for moves and backups: see rows.c. All of it needs a superuser's rights.

-- The tables that hold tenants' rows. A partitioned table stands for its partitions; any other for itself ONLY.
CREATE OR REPLACE VIEW eventloom._row_holders WITH (security_invoker) AS
SELECT DISTINCT ON (t.relation) t.relation, m.tenant_column
FROM eventloom._manifest m, eventloom._table_tree(m.relation) t (relation)
WHERE CASE WHEN (SELECT c.relispartition FROM pg_class c WHERE c.oid = t.relation)
           THEN t.relation = m.relation AND eventloom._protected_root(t.relation) = t.relation ELSE true END
ORDER BY t.relation, m.tenant_column;

-- The name of a table, with its schema, whatever the session's settings.
CREATE OR REPLACE FUNCTION eventloom._row_table_name(relation regclass) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT format('%I.%I', n.nspname, c.relname) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = relation
$$;

-- The same as a FROM item.
CREATE OR REPLACE FUNCTION eventloom._row_source(relation regclass) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE c.relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || eventloom._row_table_name(relation)
    FROM pg_class c WHERE c.oid = relation
$$;

-- Each column's type, and the expression of a generated one. Two databases can compare it.
CREATE OR REPLACE FUNCTION eventloom._row_shape(relation regclass) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET DateStyle = 'ISO, YMD'
    SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3 SET lc_monetary = 'C' SET bytea_output = hex
    SET standard_conforming_strings = on AS $$
    SELECT jsonb_object_agg(a.attname, format_type(a.atttypid, a.atttypmod)
                                       || coalesce(' GENERATED AS ' || pg_get_expr(d.adbin, d.adrelid), ''))
    FROM pg_attribute a
    LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum AND a.attgenerated <> ''
    WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped
$$;

-- `columns` are those that are copied: all but the generated ones.
CREATE OR REPLACE VIEW eventloom._row_tables WITH (security_invoker) AS
SELECT h.relation, eventloom._row_table_name(h.relation) AS name, h.tenant_column,
       ARRAY(SELECT a.attname FROM pg_attribute a
             WHERE a.attrelid = h.relation AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
             ORDER BY a.attname) AS columns,
       eventloom._row_shape(h.relation) AS shape
FROM eventloom._row_holders h;

-- The condition that selects the rows of tenant $1, in a protected table, a part of one, or a table of ours.
CREATE OR REPLACE FUNCTION eventloom._row_condition(relation regclass) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    root regclass;
BEGIN
    IF relation IN (SELECT t.relation FROM eventloom._own_tables t) THEN
        RETURN eventloom._tenant_condition(relation, 'tenant');
    END IF;
    root := eventloom._protected_root(relation);
    IF root IS NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format('%s is not a protected table', relation);
    END IF;
    RETURN eventloom._tenant_condition(relation, (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = root));
END
$$;

-- Each row as the text of ROW(columns), in no order, under the calling statement's snapshot.
CREATE OR REPLACE FUNCTION eventloom._read_rows(tenant text, relation regclass, columns name[]) RETURNS SETOF text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_read_rows';

-- The same for an expression, which may be an aggregate. It is SQL, and runs as the table's owner.
CREATE OR REPLACE FUNCTION eventloom._select_rows(tenant text, relation regclass, expression text) RETURNS SETOF text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_select_rows';

-- These two work as logical replication does: only ALWAYS and REPLICA triggers fire, and nothing is captured.
-- Foreign keys and deferrable keys are left to _check_references. Another tenant's row is LM004.
CREATE OR REPLACE FUNCTION eventloom._write_rows(tenant text, relation regclass, columns name[], rows text[]) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_write_rows';
CREATE OR REPLACE FUNCTION eventloom._clear_rows(tenant text, relation regclass) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_clear_rows';
