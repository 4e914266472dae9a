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

-- Whether the query `probe` finds a row. It runs as the owner of `other`, and its table "keys" is the result of
-- the query `keys`, which runs as the owner of `relation`. So neither owner needs a right to the other's table.
CREATE OR REPLACE FUNCTION eventloom._probe_rows(tenant text, relation regclass, keys text, other regclass, probe text)
    RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_probe_rows';

-- A comparison by exactly that operator and collation.
CREATE OR REPLACE FUNCTION eventloom._comparison(left_side text, operator_id oid, right_side text, collation_id oid) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('(%s)::%s OPERATOR(%s.%s) (%s)::%s%s', left_side, format_type(o.oprleft, -1), o.oprnamespace::regnamespace,
                  o.oprname, right_side, format_type(o.oprright, -1), ' COLLATE ' || nullif(collation_id, 0)::regcollation)
    FROM pg_operator o WHERE o.oid = operator_id
$$;

-- Whether a row of the tenant refers to nothing. Rows that others could delete meanwhile are locked, as the server does.
CREATE OR REPLACE FUNCTION eventloom._breaks_foreign_key(tenant text, key pg_constraint) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._probe_rows(tenant, key.conrelid,
        format('SELECT DISTINCT %s FROM %s WHERE %s AND num_nulls(%s) < %s',
               string_agg(format('%I AS k%s', own.attname, k.n), ', '), eventloom._row_source(key.conrelid),
               eventloom._row_condition(key.conrelid), string_agg(quote_ident(own.attname), ', '),
               CASE key.confmatchtype WHEN 'f' THEN count(*) ELSE 1 END),
        key.confrelid,
        format('SELECT FROM keys WHERE NOT EXISTS (SELECT FROM %s other WHERE %s %s) LIMIT 1',
               eventloom._row_source(key.confrelid),
               string_agg(eventloom._comparison(format('other.%I', other.attname), k.operator_id, 'keys.k' || k.n,
                                                other.attcollation), ' AND '),
               CASE WHEN bool_or(own.attname = own_root.tenant_column AND other.attname = other_root.tenant_column) IS NOT TRUE
                    THEN 'FOR KEY SHARE' END))
    FROM unnest(key.conkey, key.confkey, key.conpfeqop) WITH ORDINALITY k (own, other, operator_id, n)
    JOIN pg_attribute own ON own.attrelid = key.conrelid AND own.attnum = k.own
    JOIN pg_attribute other ON other.attrelid = key.confrelid AND other.attnum = k.other
    LEFT JOIN eventloom.protected_tables own_root ON own_root.relation = key.conrelid::regclass
    LEFT JOIN eventloom.protected_tables other_root ON other_root.relation = key.confrelid::regclass
$$;

-- Whether a row of the tenant conflicts with any other, under a unique or exclusion constraint of a table with storage.
CREATE OR REPLACE FUNCTION eventloom._breaks_deferrable_key(tenant text, key pg_constraint) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET extra_float_digits = 3 SET DateStyle = 'ISO, YMD'
    SET IntervalStyle = postgres SET lc_monetary = 'C' AS $$
    SELECT eventloom._probe_rows(tenant, key.conrelid,
        format('SELECT ctid AS eventloom_row, %s FROM %s WHERE %s AND %s',
               string_agg(format('%s AS eventloom_%s', e.expression, n), ', '), eventloom._row_source(key.conrelid),
               eventloom._row_condition(key.conrelid), p.predicate),
        key.conrelid,
        format('SELECT FROM keys WHERE EXISTS (SELECT FROM %s WHERE ctid <> keys.eventloom_row AND %s AND %s) LIMIT 1',
               eventloom._row_source(key.conrelid), p.predicate,
               string_agg(format(CASE WHEN i.indnullsnotdistinct THEN '(%s OR %s IS NULL AND keys.eventloom_%s IS NULL)' ELSE '%s' END,
                                 eventloom._comparison(e.expression, coalesce(key.conexclop[n], equal.amopopr),
                                                       'keys.eventloom_' || n, i.indcollation[n - 1]),
                                 e.expression, n), ' AND ')))
    FROM pg_index i
    CROSS JOIN generate_series(1, i.indnkeyatts) n
    CROSS JOIN pg_get_indexdef(i.indexrelid, n, false) e (expression)
    CROSS JOIN coalesce(pg_get_expr(i.indpred, i.indrelid), 'true') p (predicate)
    JOIN pg_opclass c ON c.oid = i.indclass[n - 1]
    LEFT JOIN pg_amop equal ON (equal.amopfamily, equal.amoplefttype, equal.amoprighttype, equal.amopstrategy)
                               = (c.opcfamily, c.opcintype, c.opcintype, 3)
    WHERE i.indexrelid = key.conindid
    GROUP BY p.predicate
$$;

-- Checks for the tenant's rows what the server checks with triggers, which neither _write_rows nor logical replication
-- fires: foreign keys (23503), and deferrable unique (23505) and exclusion (23P01) constraints. NOT VALID keys are skipped.
CREATE OR REPLACE FUNCTION eventloom._check_references(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    key pg_constraint;
BEGIN
    FOR key IN
        SELECT k.* FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid
        WHERE k.conrelid IN (SELECT eventloom._table_tree(m.relation) FROM eventloom._manifest m)
          AND CASE WHEN k.contype = 'f'
                   THEN k.convalidated AND NOT EXISTS (
                       SELECT FROM pg_constraint whole
                       WHERE whole.oid = k.conparentid
                         AND whole.conrelid IN (SELECT eventloom._table_tree(m.relation) FROM eventloom._manifest m))
                   ELSE k.contype IN ('p', 'u', 'x') AND k.condeferrable AND c.relkind = 'r' END
        ORDER BY k.contype DESC, k.conrelid, k.conname
    LOOP
        IF (CASE key.contype WHEN 'f' THEN eventloom._breaks_foreign_key(tenant, key)
                             ELSE eventloom._breaks_deferrable_key(tenant, key) END) THEN
            RAISE USING ERRCODE = CASE key.contype WHEN 'f' THEN '23503' WHEN 'x' THEN '23P01' ELSE '23505' END,
                MESSAGE = format('a row of tenant "%s" in %s violates constraint "%s"', tenant, key.conrelid::regclass, key.conname),
                DETAIL = format('The constraint is %s.', pg_get_constraintdef(key.oid)),
                CONSTRAINT = key.conname;
        END IF;
    END LOOP;
END
$$;

-- The sequences behind defaults and identities, in a table, its partitions or a column's domain.
-- A column is `global` if it is in a unique key that leaves out the tenant.
CREATE OR REPLACE VIEW eventloom._row_sequences WITH (security_invoker) AS
SELECT eventloom._row_table_name(h.relation) AS name, a.attname AS column_name, s.seqrelid::regclass AS sequence,
       bool_or(EXISTS (
           SELECT FROM eventloom._table_tree(t.member) part (relation)
           JOIN pg_index i ON i.indrelid = part.relation AND (i.indisunique OR i.indisexclusion),
           LATERAL (SELECT array_agg(k.attname) FROM pg_attribute k
                    WHERE k.attrelid = i.indrelid AND k.attnum = ANY ((i.indkey::smallint[])[0:i.indnkeyatts - 1])) k (names)
           WHERE a.attname = ANY (k.names) AND h.tenant_column <> ALL (k.names))) AS global,
       h.relation
FROM eventloom._row_holders h
CROSS JOIN eventloom._table_tree(h.relation) t (member)
JOIN pg_class c ON c.oid = t.member AND (c.relispartition OR c.oid = h.relation)
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
CROSS JOIN LATERAL (
    SELECT d.refobjid FROM pg_attrdef f
    JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = f.oid AND d.refclassid = 'pg_class'::regclass
    WHERE f.adrelid = c.oid AND f.adnum = a.attnum
    UNION
    SELECT d.objid FROM pg_depend d
    WHERE (d.refclassid, d.refobjid, d.refobjsubid, d.classid, d.deptype) = ('pg_class'::regclass, c.oid, a.attnum, 'pg_class'::regclass, 'i')
    UNION
    SELECT d.refobjid FROM pg_depend d
    WHERE (d.classid, d.objid, d.refclassid) = ('pg_type'::regclass, a.atttypid, 'pg_class'::regclass) AND NOT a.atthasdef
) used (id)
JOIN pg_sequence s ON s.seqrelid = used.id
GROUP BY h.relation, a.attname, s.seqrelid;

-- Returns whether `past` is in the sequence's range: see sequences.c.
CREATE OR REPLACE FUNCTION eventloom._skip_values(sequence regclass, past bigint) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_skip_values';

-- Afterwards nextval gives nothing up to `past`. The sequence never goes backwards, and keeps to the values that its
-- increment reaches. A value that is NULL or outside its range changes nothing.
CREATE OR REPLACE FUNCTION eventloom._advance_sequence(sequence regclass, past bigint) RETURNS void
    LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    cache bigint := (SELECT s.seqcache FROM pg_sequence s WHERE s.seqrelid = sequence);
BEGIN
    -- Only this makes other sessions drop the values that they have cached. They wait for our commit.
    IF eventloom._skip_values(sequence, past) AND cache > 1 THEN
        EXECUTE format('ALTER SEQUENCE %s CACHE %s', sequence, cache);
    END IF;
END
$$;

-- The same for the tenant's stored keys. A column that is no number, such as 'INV-' || nextval(...), tells nothing.
CREATE OR REPLACE FUNCTION eventloom._advance_sequences(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    used record;
BEGIN
    FOR used IN
        SELECT r.relation, r.sequence,
               format('(%s(%2$I) FILTER (WHERE %2$I BETWEEN %3$s AND %4$s))::bigint',
                      CASE WHEN s.seqincrement > 0 THEN 'max' ELSE 'min' END, r.column_name, s.seqmin, s.seqmax) AS furthest
        FROM eventloom._row_sequences r
        JOIN pg_sequence s ON s.seqrelid = r.sequence
        JOIN pg_attribute a ON a.attrelid = r.relation AND a.attname = r.column_name
        JOIN pg_type t ON t.oid = a.atttypid
        WHERE t.typoutput = ANY ('{int2out, int4out, int8out, numeric_out}'::regproc[])
        ORDER BY r.sequence
    LOOP
        PERFORM eventloom._advance_sequence(used.sequence, past::bigint)
        FROM eventloom._select_rows(tenant, used.relation, used.furthest) past;
    END LOOP;
END
$$;
