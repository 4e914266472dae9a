-- The validator's rules on logs that were changed by hand or restored in part.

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
