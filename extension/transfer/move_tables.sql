-- The tables that a move copies: what must be alike on both sides, and which of them logical replication can carry.

CREATE OR REPLACE VIEW eventloom._moved_tables WITH (security_invoker) AS
SELECT t.relation, format('eventloom.%I', t.name) COLLATE "C" AS name, 'tenant'::name AS tenant_column, true AS own
FROM eventloom._tables t WHERE t.kind IN ('events', 'scoped') OR t.name = 'move_markers'
UNION ALL
SELECT t.relation, t.name COLLATE "C", t.tenant_column, false FROM eventloom._row_tables t;

-- The table and its partitions. An inheritance child is moved as a table of its own.
CREATE OR REPLACE FUNCTION eventloom._with_partitions(relation regclass) RETURNS oid[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT relation::oid UNION SELECT t.relid::oid FROM pg_partition_tree(relation) t)
$$;

CREATE OR REPLACE FUNCTION eventloom._stored_columns(relation regclass) RETURNS name[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(a.attname ORDER BY a.attname) FROM pg_attribute a
    WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
$$;

-- What both sides of a move must agree on, as an object of names and values that an error can show.
CREATE OR REPLACE FUNCTION eventloom._describe_store(rows_left boolean) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH moved AS MATERIALIZED (SELECT * FROM eventloom._moved_tables t WHERE t.own OR NOT rows_left)
    SELECT jsonb_object_agg(item, value) FROM (
        SELECT 'the version of eventloom' COLLATE "C", e.extversion COLLATE "C" FROM pg_extension e WHERE e.extname = 'eventloom'
        UNION ALL
        SELECT 'the encoding', getdatabaseencoding()::text
        UNION ALL
        SELECT format('projection "%s" version %s', p.name, p.version),
               concat_ws(' ', p.mode, 'with the handler ' || p.handler,
                         'for the types ' || (SELECT array_agg(t ORDER BY t) FROM unnest(p.types) t)::text,
                         CASE WHEN p.skip_erased THEN 'skipping erased events' END, CASE WHEN p.trace THEN 'traced' END)
        FROM eventloom.projections p
        UNION ALL
        SELECT format('event type "%s"', t.type),
               concat_ws(', ', CASE WHEN t.defined THEN 'defined' END, 'with the rule ' || t.rule::text,
                         'upcast to "' || t.upcast_to || '"', 'by ' || t.upcaster)
        FROM eventloom.event_types t
        UNION ALL
        SELECT format('the rule to %s "%s"', r.action, r.stream_prefix),
               concat_ws(', ', 'after ' || trim_scale(extract(epoch FROM r.max_age)) || ' s', 'beyond ' || r.max_count || ' events')
        FROM eventloom.default_rules r
        UNION ALL
        SELECT 'the requirement of defined types', 'in force' FROM eventloom.types_required
        UNION ALL
        SELECT 'table ' || t.name,
               concat_ws(', ', format('protected by %I', t.tenant_column),
                   (SELECT pg_get_constraintdef(k.oid) FROM pg_constraint k WHERE k.conrelid = t.relation AND k.contype = 'p'),
                   (SELECT 'captured' FROM pg_trigger g
                    WHERE g.tgrelid = t.relation AND g.tgfoid = 'eventloom._capture'::regproc LIMIT 1))
        FROM moved t
        UNION ALL
        SELECT format('column %s.%I', t.name, a.attname),
               format_type(a.atttypid, a.atttypmod) || CASE WHEN a.attgenerated <> '' THEN ', generated' ELSE '' END
        FROM moved t JOIN pg_attribute a ON a.attrelid = t.relation AND a.attnum > 0 AND NOT a.attisdropped
    ) facts (item, value)
$$;

-- Changes when something happens that replication does not carry: DDL, a TRUNCATE or a rewrite, a migration, or a
-- failover, after which a target may lack what it had confirmed.
CREATE OR REPLACE FUNCTION eventloom._move_fingerprint(rows_left boolean) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT encode(sha256(convert_to(jsonb_build_array(
        eventloom._describe_store(rows_left),
        ARRAY(SELECT ARRAY[c.oid, c.relfilenode] FROM pg_class c
              WHERE c.oid = ANY (ARRAY(SELECT unnest(eventloom._with_partitions(t.relation))
                                       FROM eventloom._moved_tables t WHERE t.own OR NOT rows_left))
              ORDER BY c.oid),
        ARRAY(SELECT m.name FROM eventloom.migrations m ORDER BY 1),
        left(pg_walfile_name(pg_current_wal_lsn()), 8))::text, 'UTF8')), 'hex')
$$;

-- The columns by which replication names a row of one table or partition: all for FULL, and NULL if it has no way.
CREATE OR REPLACE FUNCTION eventloom._identity_columns(member oid) RETURNS name[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(a.attname ORDER BY a.attname)
    FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    WHERE c.oid = member AND (c.relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index i
        WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])
          AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END))
$$;

-- If this is false of a table that is published for one tenant, the UPDATE and DELETE of every tenant fail.
CREATE OR REPLACE FUNCTION eventloom._identity_has_tenant(relation regclass, tenant_column name) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT bool_and((tenant_column = ANY (columns) AND columns = eventloom._identity_columns(relation)) IS TRUE)
    FROM unnest(eventloom._with_partitions(relation)) member, eventloom._identity_columns(member) columns
$$;

-- Whether reading or writing the table's rows can run code that an ordinary role chose. Replication would run it as
-- a superuser. Only immutable functions of superusers, and the server's own for comparisons and times, are trusted.
CREATE OR REPLACE FUNCTION eventloom._runs_others_code(relation regclass) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    members CONSTANT oid[] := eventloom._with_partitions(relation);
    type_pattern CONSTANT text := ':(?:resulttype|consttype|row_typeid) (\d+)';
    expressions text;
    functions oid[];
BEGIN
    SELECT concat(string_agg(tree, ' ')) INTO expressions FROM (
        SELECT k.conbin::text FROM pg_constraint k WHERE k.conrelid = ANY (members)
        UNION ALL SELECT concat(i.indexprs, i.indpred) FROM pg_index i WHERE i.indrelid = ANY (members)
        UNION ALL SELECT p.partexprs::text FROM pg_partitioned_table p WHERE p.partrelid = ANY (members)
        UNION ALL SELECT s.stxexprs::text FROM pg_statistic_ext s WHERE s.stxrelid = ANY (members)
        UNION ALL SELECT d.adbin::text FROM pg_attrdef d JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.adrelid, d.adnum)
                  WHERE d.adrelid = ANY (members) AND a.attgenerated <> '') trees (tree);

    WITH RECURSIVE used (type) AS (
        SELECT a.atttypid FROM pg_attribute a WHERE a.attrelid = relation AND a.attnum > 0
        UNION
        SELECT m[1]::oid FROM regexp_matches(expressions, type_pattern, 'g') m
        UNION
        SELECT part FROM used JOIN pg_type t ON t.oid = used.type, LATERAL (
            VALUES (t.typbasetype), (t.typelem)
            UNION ALL SELECT a.atttypid FROM pg_attribute a WHERE a.attrelid = t.typrelid AND a.attnum > 0
            UNION ALL SELECT unnest(ARRAY[r.rngsubtype, r.rngtypid]) FROM pg_range r WHERE t.oid IN (r.rngtypid, r.rngmultitypid)
            UNION ALL SELECT m[1]::oid FROM pg_constraint k, regexp_matches(k.conbin::text, type_pattern, 'g') m
                      WHERE k.contypid = t.oid) parts (part))
    SELECT concat(expressions, (SELECT string_agg(k.conbin::text, ' ') FROM pg_constraint k JOIN used ON k.contypid = used.type
                                WHERE used.type <> 0)),
           ARRAY(SELECT r.rngsubdiff::oid FROM pg_range r JOIN used ON r.rngtypid = used.type)
    INTO expressions, functions;

    functions := functions || ARRAY(SELECT m[1]::oid FROM regexp_matches(expressions, ':(?:op)?funcid (\d+)', 'g') m)
        || ARRAY(SELECT o.oprcode::oid FROM regexp_matches(expressions, ':opnos \(o ([\d ]+)\)', 'g') m
                 JOIN pg_operator o ON o.oid = ANY (string_to_array(m[1], ' ')::oid[]));
    RETURN EXISTS (SELECT FROM pg_trigger g WHERE g.tgrelid = ANY (members) AND g.tgenabled IN ('A', 'R'))
        OR EXISTS (SELECT FROM pg_proc p JOIN pg_roles r ON r.oid = p.proowner
                   WHERE p.oid = ANY (functions) AND NOT (r.rolsuper AND (
                       p.provolatile = 'i'
                       OR p.provolatile = 's' AND p.pronamespace = 'pg_catalog'::regnamespace
                          AND p.prorettype = ANY ('{boolean, date, timestamp, timestamptz, interval}'::regtype[]))));
END
$$;

-- Why replication cannot carry a table, which is then copied behind the fence. NULL if it can.
CREATE OR REPLACE FUNCTION eventloom._replication_obstacle(relation regclass, tenant_column name) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    first_user_oid CONSTANT oid := 16384;
    keyless CONSTANT boolean := NOT EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = relation AND i.indimmediate AND (i.indisprimary OR i.indisreplident));
BEGIN
    IF EXISTS (SELECT FROM pg_class c WHERE c.oid = ANY (eventloom._with_partitions(relation)) AND c.relpersistence <> 'p') THEN
        RETURN 'it is unlogged';
    ELSIF EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = relation AND a.attname = tenant_column
                  AND (greatest(a.atttypid, a.attcollation) >= first_user_oid OR a.attgenerated <> '')) THEN
        RETURN 'a publication cannot filter on its tenant column, which is generated or has a domain or a collation of its own';
    ELSIF (keyless OR current_setting('server_version_num')::integer >= 180000) AND EXISTS (
        SELECT FROM pg_attribute a WHERE a.attrelid = relation AND a.attgenerated <> '' AND NOT a.attisdropped
          AND (a.attname = ANY (eventloom._identity_columns(relation))
               OR NOT eventloom._identity_has_tenant(relation, tenant_column))) THEN
        RETURN 'its replica identity would have a generated column';
    ELSIF eventloom._runs_others_code(relation) THEN
        RETURN 'its constraints, indexes, types or triggers have code that must not run as a superuser';
    ELSIF keyless THEN
        -- The target finds such rows by comparing every column.
        EXECUTE format('SELECT DISTINCT * FROM unnest(NULL::%s[])', relation);
    END IF;
    RETURN NULL;
EXCEPTION WHEN undefined_function THEN
    RETURN 'it has no primary key, and a column that cannot be compared';
END
$$;

-- The same for this database as the source of a move, or as its target.
CREATE OR REPLACE FUNCTION eventloom._server_obstacle(is_source boolean) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    -- A move needs one of each for itself, and one for the table that is being copied.
    SELECT CASE
        WHEN NOT is_source THEN
            CASE WHEN least(current_setting('max_logical_replication_workers')::integer,
                            current_setting('max_replication_slots')::integer,
                            current_setting('max_sync_workers_per_subscription')::integer + 1) < 2
                 THEN 'the target''s settings allow too few replication workers or slots' END
        WHEN current_setting('wal_level') <> 'logical' THEN 'the source''s wal_level is not logical'
        WHEN least(current_setting('max_replication_slots')::integer - (SELECT count(*) FROM pg_replication_slots),
                   current_setting('max_wal_senders')::integer - (SELECT count(*) FROM pg_stat_replication)) < 3
            THEN 'the source has fewer than three replication slots or WAL senders free'
        WHEN EXISTS (SELECT FROM pg_db_role_setting s JOIN pg_database d ON d.oid = s.setdatabase, unnest(s.setconfig) item
                     WHERE d.datname = current_database() AND s.setrole = 0 AND item ^@ 'role=')
            THEN 'the source database sets a role for every connection, from which policies could hide rows'
    END
$$;

-- One side's answer to a router that plans a move.
CREATE OR REPLACE FUNCTION eventloom._move_offer(rows_left boolean, is_source boolean) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT jsonb_build_object(
        'store', eventloom._describe_store(rows_left),
        'obstacle', eventloom._server_obstacle(is_source),
        'tables', jsonb_object_agg(t.name, eventloom._replication_obstacle(t.relation, t.tenant_column)))
    FROM eventloom._moved_tables t WHERE t.own OR NOT rows_left
$$;

-- The unprotected tables that are captured, or that a function with a handler's name and argument is seen to write.
-- It reads the code and runs none, because the tenant is live. So it misses a write in a function that the handler calls.
CREATE OR REPLACE FUNCTION eventloom._unprotected_models() RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT string_agg(eventloom._row_table_name(c.oid), ', ' ORDER BY c.relname)
    FROM pg_class c
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT c.relispartition
      AND c.relnamespace NOT IN ('eventloom'::regnamespace, 'pg_catalog'::regnamespace)
      AND c.oid NOT IN (SELECT h.relation FROM eventloom._row_holders h)
      AND (c.oid IN (SELECT k.relation FROM eventloom._captures k) OR lower(c.relname) IN (
          SELECT lower(written[1])
          FROM (SELECT f.oid FROM eventloom.projections p, parse_ident(p.handler, false) path, pg_proc f
                WHERE f.proname = path[cardinality(path)] AND f.prokind = 'f'
                  AND f.proargtypes[0] IN ('eventloom.envelope'::regtype, 'eventloom.envelope[]'::regtype)
                OFFSET 0) f,
               regexp_matches(pg_get_functiondef(f.oid), '\m(?:into|update|delete\s+from)\s+(?:[^\s.]+\.)?"?(\w+)', 'gi') written))
$$;
