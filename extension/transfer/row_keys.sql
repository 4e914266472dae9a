-- Checks the keys of a tenant's rows, which are copied and cleared without the server's triggers.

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

-- The same as _probe_rows, but both queries have the calling statement's snapshot, and neither may lock.
CREATE OR REPLACE FUNCTION eventloom._compare_rows(tenant text, relation regclass, keys text, other regclass, probe text)
    RETURNS boolean
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_probe_rows';

-- The column that holds the tenant in a protected table, a part of one, or a table of ours. Otherwise NULL.
CREATE OR REPLACE FUNCTION eventloom._holder_column(relation regclass) RETURNS name
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT CASE WHEN relation IN (SELECT t.relation FROM eventloom._tables t WHERE t.kind IN ('events', 'scoped')) THEN 'tenant'
                ELSE (SELECT m.tenant_column FROM eventloom._manifest m
                      WHERE m.relation = (SELECT eventloom._protected_root(_holder_column.relation))) END
$$;

-- The foreign keys to tenants' rows that _check_references does not cover: those of unprotected tables, those that can
-- lead from one tenant to another, and those that are NOT VALID.
CREATE OR REPLACE FUNCTION eventloom._inward_keys() RETURNS SETOF pg_constraint
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH holders AS MATERIALIZED (
        SELECT eventloom._table_tree(m.relation) AS relation, m.tenant_column FROM eventloom._manifest m
        UNION SELECT t.relation, 'tenant' FROM eventloom._tables t WHERE t.kind IN ('events', 'scoped')
    ), columns AS MATERIALIZED (
        SELECT a.attrelid, a.attnum FROM holders h JOIN pg_attribute a ON a.attrelid = h.relation AND a.attname = h.tenant_column
    )
    SELECT k.* FROM pg_constraint k JOIN columns parent ON parent.attrelid = k.confrelid
    LEFT JOIN columns child ON child.attrelid = k.conrelid
    WHERE k.contype = 'f' AND k.conparentid = 0
      AND (k.convalidated AND k.conkey[array_position(k.confkey, parent.attnum)] = child.attnum) IS NOT TRUE
    ORDER BY k.conrelid, k.conname
$$;

-- Whether anyone's row refers to nothing through such a key. If the key has the tenant, only this tenant's keys count.
CREATE OR REPLACE FUNCTION eventloom._has_orphans(tenant text, key pg_constraint) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET enable_seqscan = on AS $$
    SELECT eventloom._compare_rows(tenant, key.conrelid,
        format('SELECT DISTINCT %s FROM %s WHERE num_nulls(%s) = 0 AND %s',
               string_agg(format('%I AS k%s', own.attname, k.n), ', '), eventloom._row_source(key.conrelid),
               string_agg(quote_ident(own.attname), ', '),
               coalesce(min(eventloom._tenant_condition(key.conrelid, own.attname))
                            FILTER (WHERE other.attname = eventloom._holder_column(key.confrelid) AND own.atttypid = other.atttypid),
                        'true')),
        key.confrelid,
        format('SELECT FROM keys WHERE NOT EXISTS (SELECT FROM %s other WHERE %s) LIMIT 1', eventloom._row_source(key.confrelid),
               string_agg(eventloom._comparison(format('other.%I', other.attname), k.operator_id, 'keys.k' || k.n,
                                                other.attcollation), ' AND ')))
    FROM unnest(key.conkey, key.confkey, key.conpfeqop) WITH ORDINALITY k (own, other, operator_id, n)
    JOIN pg_attribute own ON own.attrelid = key.conrelid AND own.attnum = k.own
    JOIN pg_attribute other ON other.attrelid = key.confrelid AND other.attnum = k.other
$$;

-- After a tenant's rows were cleared, nothing may refer to one that has not come back. `broken` keys were so before.
CREATE OR REPLACE FUNCTION eventloom._check_inward_keys(tenant text, broken oid[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    key pg_constraint;
BEGIN
    FOR key IN SELECT * FROM eventloom._inward_keys() k WHERE k.oid <> ALL (broken) LOOP
        IF eventloom._has_orphans(tenant, key) THEN
            RAISE foreign_key_violation USING CONSTRAINT = key.conname,
                MESSAGE = format('a row of %s would violate constraint "%s": tenant "%s" loses the row of %s that it refers to',
                                 key.conrelid::regclass, key.conname, tenant, key.confrelid::regclass),
                DETAIL = format('The constraint is %s.', pg_get_constraintdef(key.oid)),
                HINT = 'Delete or change the rows that refer to what is newer than the export, and call again.';
        END IF;
    END LOOP;
END
$$;
