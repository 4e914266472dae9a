-- Keeps sequences ahead of the keys in a tenant's copied rows.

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
