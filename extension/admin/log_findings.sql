-- The validator's rules on logs that were changed by hand or restored in part.

-- Up to 32 runs of 16 offsets, spread evenly from a log's first to its last. They cover a log of 512 events.
CREATE OR REPLACE FUNCTION eventloom._sampled_offsets(head bigint) RETURNS TABLE (low bigint, high bigint)
    LANGUAGE sql IMMUTABLE ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.skipped + 1, least(s.skipped + 16, head)
    FROM least(32, ceil(head / 16.0)) runs, generate_series(0, runs - 1) n,
    LATERAL (SELECT div(n * (head - 16), greatest(runs - 1, 1))::bigint) s (skipped)
$$;

-- Whether a stream's event is in the table, or is recorded as archived or removed. It unpacks no segment.
CREATE OR REPLACE FUNCTION eventloom._has_had(tenant text, stream text, stream_version bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
BEGIN
    RETURN EXISTS (SELECT FROM eventloom.events e WHERE (e.tenant, e.stream, e.stream_version) = (tenant, stream, stream_version))
        OR EXISTS (SELECT FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, stream) AND a.stream_version >= stream_version)
        OR EXISTS (SELECT FROM eventloom.removed_streams r WHERE (r.tenant, r.stream) = (tenant, stream) AND r.stream_version >= stream_version);
END
$$;

-- What is wrong with a segment, or with the keys of its first event. NULL if nothing is.
CREATE OR REPLACE FUNCTION eventloom._segment_damage(tenant text, first_offset bigint, last_offset bigint) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT format('the archive''s index lacks the event at offset %s', e.tenant_offset)
            FROM eventloom._stored_events(tenant, NULL, first_offset, last_offset, 1) e
            WHERE eventloom._archived_offset(tenant, e.stream, e.stream_version) IS DISTINCT FROM e.tenant_offset
               OR NOT EXISTS (SELECT FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, e.stream)));
EXCEPTION WHEN data_corrupted OR feature_not_supported OR data_exception THEN
    RETURN SQLERRM;
END
$$;

-- The part of a log that archiving or removal has reached. A gap there proves nothing, so its events are counted
-- if they are few. Otherwise each sampled event must follow its stream's previous one.
CREATE OR REPLACE FUNCTION eventloom._past_damage(tenant text, archived_through bigint, last_removed bigint, removed_events bigint)
    RETURNS TABLE (rule text, problem text)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    most CONSTANT integer := 512;
    reach bigint := greatest(archived_through, last_removed);
    lacking bigint;
    place bigint;
BEGIN
    SELECT reach - removed_events - s.events - e.events INTO lacking
    FROM (SELECT count(*), coalesce(sum(s.events), 0)
          FROM (SELECT s.events FROM eventloom.archive_segments s WHERE s.tenant = tenant ORDER BY s.last_offset LIMIT most + 1) s) s (segments, events),
         (SELECT count(*)
          FROM (SELECT FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > archived_through AND e.tenant_offset <= reach
                ORDER BY e.tenant_offset LIMIT most + 1) e) e (events)
    WHERE s.segments <= most AND e.events <= most;

    IF lacking > 0 THEN
        RETURN QUERY SELECT 'events_missing', format(
            'Its log lacks %s events up to offset %s that were not removed, so versions, retries and rebuilds are wrong.', lacking, reach);
    ELSIF lacking IS NULL THEN
        SELECT min(missing.tenant_offset) INTO place FROM (
            -- An offset that no removal has reached, or the start of an archived stream, must be in a segment.
            SELECT wanted.tenant_offset
            FROM eventloom._sampled_offsets(archived_through) o,
            LATERAL (SELECT o.low WHERE o.low > last_removed UNION ALL SELECT o.high WHERE o.high > last_removed UNION ALL
                     (SELECT a.first_offset FROM eventloom.archived_streams a WHERE a.tenant = tenant AND a.first_offset >= o.low
                      ORDER BY a.first_offset LIMIT 1)) wanted (tenant_offset)
            WHERE ((eventloom._segment_at(tenant, wanted.tenant_offset)).first_offset <= wanted.tenant_offset) IS NOT TRUE
            UNION ALL
            SELECT e.tenant_offset - 1
            FROM eventloom._sampled_offsets(reach - archived_through) o,
            LATERAL (SELECT e.stream, e.stream_version, e.tenant_offset FROM eventloom.events e
                     WHERE e.tenant = tenant AND e.tenant_offset >= archived_through + o.low ORDER BY e.tenant_offset LIMIT 16) e
            WHERE e.stream_version > 1 AND NOT eventloom._has_had(tenant, e.stream, e.stream_version - 1)) missing;
        RETURN QUERY SELECT 'events_missing', format(
            'Its log lacks events at or before offset %s that were not removed, so versions, retries and rebuilds are wrong.', place)
        WHERE place IS NOT NULL;
    END IF;

    -- The first segment, the last, and two between them.
    RETURN QUERY
    SELECT 'archive_damaged', format('Reads of its archive fail or miss events: %s.', damage) COLLATE "default"
    FROM (SELECT DISTINCT s.* FROM generate_series(0, 3) n, eventloom._segment_at(tenant, div(n * archived_through::numeric, 3)::bigint) s
          WHERE s.last_offset IS NOT NULL
          UNION
          (SELECT s.first_offset, s.last_offset FROM eventloom.archive_segments s WHERE s.tenant = tenant ORDER BY s.last_offset DESC LIMIT 1)) s,
         eventloom._segment_damage(tenant, s.first_offset, s.last_offset) damage
    WHERE damage IS NOT NULL ORDER BY s.last_offset LIMIT 1;
END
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
        SELECT t.tenant, greatest(l.head, s.archived_through, s.last_removed, 0) AS head, s.removed_events,
               coalesce(s.archived_through, 0) AS archived_through, s.last_removed,
               greatest(s.archived_through, s.last_removed, 0) AS reach
        FROM eventloom.tenants t LEFT JOIN logs l ON l.tenant = t.tenant LEFT JOIN eventloom.log_starts s ON s.tenant = t.tenant
        WHERE t.state = ANY (eventloom._states('read'))
    ), samples AS MATERIALIZED (
        -- The table has every offset beyond the reach of archiving and removal. Before that, only the tags are checked here.
        SELECT l.tenant, o.low, o.high, s.complete OR o.high <= l.reach AS complete, s.tagged
        FROM live l,
        LATERAL (SELECT l.reach + o.low, l.reach + o.high FROM eventloom._sampled_offsets(l.head - l.reach) o
                 UNION ALL
                 SELECT l.archived_through + o.low, l.archived_through + o.high
                 FROM eventloom._sampled_offsets(l.reach - l.archived_through) o WHERE l.reach > l.archived_through) o (low, high),
        LATERAL (SELECT count(*) > o.high - o.low AS complete, min(e.tenant_offset) FILTER (WHERE e.tags <> '{}') AS tagged
                 FROM (SELECT e.tenant_offset, e.tags FROM eventloom.events e
                       WHERE e.tenant = l.tenant AND e.tenant_offset BETWEEN o.low AND o.high ORDER BY e.tenant_offset) e) s
    )
    SELECT 'tenant_missing', l.tenant, 'It has events, but no row in eventloom.tenants.'
    FROM (SELECT l.tenant FROM logs l UNION SELECT s.tenant FROM eventloom.log_starts s) l
    WHERE NOT EXISTS (SELECT FROM eventloom.tenants t WHERE t.tenant = l.tenant)
    UNION ALL
    SELECT d.rule, l.tenant, d.problem
    FROM live l, eventloom._past_damage(l.tenant, l.archived_through, l.last_removed, l.removed_events) d WHERE l.reach > 0
    UNION ALL
    SELECT 'archive_damaged', l.tenant, 'eventloom.log_starts does not record all that was archived or removed, so reads and appends miss it.'
    FROM live l
    WHERE (SELECT true FROM eventloom.archive_segments s WHERE s.tenant = l.tenant AND s.last_offset > l.archived_through LIMIT 1)
       OR (SELECT r.tenant_offset > coalesce(l.last_removed, 0) FROM eventloom.removed_streams r WHERE r.tenant = l.tenant LIMIT 1)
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
    WHERE NOT eventloom._has_had(s.tenant, s.stream, s.stream_version)
    GROUP BY l.tenant
$$;

-- Warnings, because one tenant's damage must not hold up the others. Without our indexes
-- each look would read a whole table, so these rules wait until those are repaired.
CREATE OR REPLACE VIEW eventloom._log_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', d.rule, format('tenant "%s"', d.tenant), d.problem, NULL::text
FROM eventloom._log_damage() d
WHERE NOT EXISTS (SELECT FROM eventloom._index_states x WHERE x.valid IS NOT TRUE);
