-- The validator's rules on captured tables.
CREATE OR REPLACE VIEW eventloom._capture_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE captured AS MATERIALIZED (
    SELECT k.relation::regclass, c.relowner AS owner, k.tgname, k.tgenabled, k.excluded
    FROM eventloom._captures k JOIN pg_class c ON c.oid = k.relation AND c.relpersistence <> 't'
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
SELECT 'warning', 'capture_outdated', k.relation::regclass::text, k.problem || ' Call capture_table again.', NULL
FROM eventloom._outdated_captures k WHERE k.relation IN (SELECT relation FROM captured)
UNION ALL
SELECT 'warning', 'capture_dropped', c.oid::regclass::text,
       'Its capture trigger was dropped, so its changes make no events. Call capture_table or uncapture_table.', NULL
FROM pg_trigger t
JOIN pg_class c ON c.oid = t.tgrelid AND c.relpersistence <> 't' AND NOT c.relispartition
WHERE t.tgfoid = 'eventloom._capture_truncate()'::regprocedure AND c.oid NOT IN (SELECT relation FROM captured)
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
