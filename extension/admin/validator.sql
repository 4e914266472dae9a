-- validate_tenancy and its rules. Each group of rules is a view with the same columns;
-- they print names and expressions, so they need the settings that the function pins.

-- The rules on projections. None has a fix: dropping a projection loses its checkpoints,
-- and giving a handler a new owner vouches for the old one's code.
CREATE OR REPLACE VIEW eventloom._handler_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', x.rule, format('projection "%s" version %s', p.name, p.version), x.problem, NULL::text
FROM eventloom.projections p
LEFT JOIN pg_roles r ON r.oid = p.owner
CROSS JOIN parse_ident(p.handler, false) path
LEFT JOIN pg_namespace n ON n.nspname = path[1]::name
LEFT JOIN pg_proc f ON f.pronamespace = n.oid AND f.proname = path[2]::name AND f.prokind = 'f' AND NOT f.proretset
                   AND f.pronargs = 1 AND f.proargtypes[0] = 'eventloom.envelope'::regtype,
LATERAL (SELECT CASE p.mode WHEN 'inline' THEN 'Appends of its events fail' ELSE 'It cannot advance' END) e (effect),
LATERAL (VALUES
    (r.oid IS NULL, 'handler_role_missing',
     format('The role that it runs as has been dropped. %s. Call adopt_projection() as an ordinary role.', e.effect)),
    (f.oid IS NULL, 'handler_missing',
     format('Its handler %s(eventloom.envelope) does not exist. %s.', p.handler, e.effect)),
    (NOT (has_function_privilege(r.oid, f.oid, 'EXECUTE') AND has_schema_privilege(r.oid, f.pronamespace, 'USAGE')),
     'handler_missing', format('It runs as %s, which may not call its handler %s. %s.', p.owner, p.handler, e.effect)),
    (r.rolsuper OR r.rolbypassrls, 'handler_bypasses_policy',
     format('It runs as %s, which no policy binds, so it can change every tenant''s rows. '
            'Call adopt_projection() as an ordinary role.', p.owner)),
    (NOT pg_has_role(f.proowner, r.oid, 'USAGE'), 'handler_has_other_owner',
     format('%s owns its handler %s, and so can run any code as %s.', f.proowner::regrole, p.handler, p.owner))
) x (applies, rule, problem)
WHERE p.handler IS NOT NULL AND x.applies;

-- The rules on captured tables.
CREATE OR REPLACE VIEW eventloom._capture_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE captured AS MATERIALIZED (
    -- The trigger's arguments each end with a zero byte. The fourth lists the excluded columns.
    SELECT t.tgrelid::regclass AS relation, c.relowner AS owner, t.tgname, t.tgenabled,
           convert_from(decode(substring(encode(t.tgargs, 'hex'), '^(?:(?:(?!00)..)*00){3}((?:(?!00)..)*)00$'), 'hex'),
                        getdatabaseencoding())::text[] AS excluded
    FROM pg_trigger t
    JOIN pg_class c ON c.oid = t.tgrelid AND c.relpersistence <> 't'
    WHERE t.tgfoid = 'eventloom._capture()'::regprocedure
), column_types (relation, owner, name, type) AS (
    -- With the types inside domains, arrays and rows, as a conversion to JSON looks into those.
    SELECT k.relation, k.owner, a.attname, a.atttypid
    FROM captured k
    JOIN pg_attribute a ON a.attrelid = k.relation AND a.attnum > 0 AND a.attname::text <> ALL (k.excluded)
    UNION
    SELECT k.relation, k.owner, k.name, part.type
    FROM column_types k
    JOIN pg_type t ON t.oid = k.type,
    LATERAL (VALUES (t.typbasetype), (t.typelem)
             UNION ALL
             SELECT a.atttypid FROM pg_attribute a WHERE a.attrelid = t.typrelid AND a.attnum > 0) part (type)
    WHERE part.type <> 0
)
SELECT 'warning', 'capture_disabled', k.relation::text,
       'Its changes make no events. Those made meanwhile stay missing when the trigger is enabled again.',
       eventloom._fix_as_owner(k.relation, format('ALTER TABLE ONLY %s ENABLE TRIGGER %I', k.relation, k.tgname))
FROM captured k WHERE k.tgenabled IN ('D', 'R')
UNION ALL
SELECT 'warning', 'child_not_captured', c.oid::regclass::text,
       format('Its rows are part of the captured table %s, but their changes make no events.', k.relation), NULL
FROM captured k
JOIN pg_inherits i ON i.inhparent = k.relation
JOIN pg_class c ON c.oid = i.inhrelid AND c.relpersistence <> 't'
WHERE c.oid NOT IN (SELECT relation FROM captured)
UNION ALL
SELECT 'warning', 'capture_runs_cast', format('%I on %s', k.name, k.relation),
       format('%s owns %s, which casts %s to %s, and so can run any code as whoever writes the table. '
              'Drop the cast or exclude the column.',
              f.proowner::regrole, f.oid::regprocedure, k.type::regtype, x.casttarget::regtype), NULL
FROM column_types k
JOIN pg_cast x ON x.castsource = k.type AND x.casttarget IN ('json'::regtype, 'jsonb'::regtype)
JOIN pg_proc f ON f.oid = x.castfunc
WHERE NOT pg_has_role(f.proowner, k.owner, 'USAGE');

-- The rules on logs that were changed by hand or restored in part.

-- Up to 32 runs of 16 offsets, spread evenly from a log's first to its last. They cover a log of 512 events.
CREATE OR REPLACE FUNCTION eventloom._sampled_offsets(head bigint) RETURNS TABLE (low bigint, high bigint)
    LANGUAGE sql IMMUTABLE ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.skipped + 1, least(s.skipped + 16, head)
    FROM least(32, ceil(head / 16.0)) runs, generate_series(0, runs - 1) n,
    LATERAL (SELECT div(n * (head - 16), greatest(runs - 1, 1))::bigint) s (skipped)
$$;

-- Every look at the events is a short range of an index, whatever the statistics say. The head is the
-- last row that is there, since a damaged log need not have the order that appends rely on.
CREATE OR REPLACE FUNCTION eventloom._log_damage() RETURNS TABLE (rule text, tenant text, problem text)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
    WITH RECURSIVE logs (tenant, head) AS (
        (SELECT e.tenant, e.tenant_offset FROM eventloom.events e ORDER BY e.tenant DESC, e.tenant_offset DESC LIMIT 1)
        UNION ALL
        SELECT previous.* FROM logs l,
        LATERAL (SELECT e.tenant, e.tenant_offset FROM eventloom.events e WHERE e.tenant < l.tenant
                 ORDER BY e.tenant DESC, e.tenant_offset DESC LIMIT 1) previous
    ), live AS MATERIALIZED (
        -- The others are being loaded or removed.
        SELECT t.tenant, coalesce(l.head, 0) AS head
        FROM eventloom.tenants t LEFT JOIN logs l ON l.tenant = t.tenant
        WHERE t.state = ANY (eventloom._states('read'))
    ), samples AS MATERIALIZED (
        SELECT l.tenant, o.low, o.high, s.complete, s.tagged
        FROM live l, eventloom._sampled_offsets(l.head) o,
        LATERAL (SELECT count(*) > o.high - o.low AS complete, min(e.tenant_offset) FILTER (WHERE e.tags <> '{}') AS tagged
                 FROM (SELECT e.tenant_offset, e.tags FROM eventloom.events e
                       WHERE e.tenant = l.tenant AND e.tenant_offset BETWEEN o.low AND o.high ORDER BY e.tenant_offset) e) s
    )
    SELECT 'tenant_missing', l.tenant, 'It has events, but no row in eventloom.tenants.'
    FROM logs l WHERE NOT EXISTS (SELECT FROM eventloom.tenants t WHERE t.tenant = l.tenant)
    UNION ALL
    SELECT 'events_missing', s.tenant,
           format('Its log lacks events between offsets %s and %s, so versions, retries and rebuilds are wrong.',
                  min(s.low), max(s.high))
    FROM samples s WHERE NOT s.complete GROUP BY s.tenant
    UNION ALL
    SELECT 'tags_missing', s.tenant,
           format('eventloom.event_tags lacks a tag of the event at offset %s, so queries and conditions miss events.', min(s.tagged))
    FROM samples s
    WHERE s.tagged IS NOT NULL
      AND (SELECT true FROM eventloom.event_tags g
           WHERE g.tenant = s.tenant AND g.tenant_offset = s.tagged
             AND g.tag = (SELECT e.tags[1] FROM eventloom.events e WHERE e.tenant = s.tenant AND e.tenant_offset = s.tagged)) IS NULL
    GROUP BY s.tenant
    UNION ALL
    SELECT 'checkpoint_beyond_head', l.tenant,
           format('Projection "%s" version %s is at offset %s and the log ends at %s, so it would skip new events.',
                  c.name, c.version, c.tenant_offset, l.head)
    FROM live l JOIN eventloom.checkpoints c ON c.tenant = l.tenant AND c.tenant_offset > l.head
    UNION ALL
    SELECT 'snapshot_without_event', l.tenant,
           format('Snapshots are of versions that its log lacks: %s in all, one of stream "%s".', count(*), min(s.stream))
    FROM live l JOIN eventloom.snapshots s ON s.tenant = l.tenant
    WHERE (SELECT true FROM eventloom.events e
           WHERE (e.tenant, e.stream, e.stream_version) = (s.tenant, s.stream, s.stream_version)) IS NULL
    GROUP BY l.tenant
$$;

-- Warnings, because one tenant's damage must not hold up the others. Without our indexes
-- each look would read a whole table, so these rules wait until those are repaired.
CREATE OR REPLACE VIEW eventloom._log_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', d.rule, format('tenant "%s"', d.tenant), d.problem, NULL::text
FROM eventloom._log_damage() d
WHERE NOT EXISTS (SELECT FROM eventloom._index_states x WHERE x.valid IS NOT TRUE);

-- The groups in which a finding can be an error. They read the catalog, and none of the tenants' data.
-- A condition on the severity spares the work for warnings. Where the severity is computed it would only make
-- the planner expect single rows and choose nested loops, so OFFSET keeps it out.
CREATE OR REPLACE VIEW eventloom._isolation_findings WITH (security_invoker) AS
(TABLE eventloom._key_findings OFFSET 0)
UNION ALL TABLE eventloom._table_findings
UNION ALL (TABLE eventloom._detour_findings OFFSET 0)
UNION ALL TABLE eventloom._role_findings;

-- Sorted so that the fixes can be run in order: foreign keys before the keys that they need.
CREATE OR REPLACE FUNCTION eventloom.validate_tenancy()
    RETURNS TABLE (severity text, rule text, object text, problem text, fix text)
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    SELECT * FROM (TABLE eventloom._isolation_findings
                   UNION ALL TABLE eventloom._handler_findings
                   UNION ALL TABLE eventloom._capture_findings
                   UNION ALL TABLE eventloom._log_findings) findings
    ORDER BY severity, rule, object, problem
$$;
COMMENT ON FUNCTION eventloom.validate_tenancy IS
    'Finds ways from one tenant to another''s data, and broken projections, captures and logs. No rows on a healthy store.';
