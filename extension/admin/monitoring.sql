-- What operators watch: totals for anyone who monitors, tenants for administrators.

CREATE OR REPLACE FUNCTION eventloom._metrics() RETURNS TABLE (name text, value double precision)
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT replace(c.name, 'microseconds', 'seconds'),
           c.value / CASE WHEN c.name LIKE '%microseconds' THEN 1e6 ELSE 1 END::float8
    FROM eventloom._counters() c
    UNION ALL
    VALUES ('events_bytes', pg_table_size('eventloom.events')),
           ('events_index_bytes', pg_indexes_size('eventloom.events')),
           ('tags_bytes', pg_total_relation_size('eventloom.event_tags')),
           ('snapshots_bytes', pg_total_relation_size('eventloom.snapshots')),
           ('archive_bytes', pg_total_relation_size('eventloom.archive_segments') + pg_total_relation_size('eventloom.archive_keys')
                             + pg_total_relation_size('eventloom.archived_streams')),
           ('removed_streams_bytes', pg_total_relation_size('eventloom.removed_streams'))
    UNION ALL
    SELECT 'tenants_' || s.state, count(t.tenant)
    FROM unnest('{provisioning, active, suspended, moved, deleted}'::text[]) s (state)
    LEFT JOIN eventloom.tenants t ON t.state = s.state
    GROUP BY s.state
    UNION ALL
    SELECT 'projections', count(*) FROM eventloom.projections
    UNION ALL
    SELECT m.*
    FROM (SELECT count(*) FILTER (WHERE p.state = 'paused') AS paused,
                 count(*) FILTER (WHERE p.state = 'retrying') AS retrying,
                 coalesce(sum(p.lag), 0) AS lag, coalesce(max(p.lag), 0) AS max_lag,
                 coalesce(sum(p.in_flight), 0) AS in_flight, coalesce(sum(p.parked), 0) AS parked
          FROM eventloom._progress p) totals,
    LATERAL (VALUES ('checkpoints_paused', paused), ('checkpoints_retrying', retrying),
                    ('projection_lag', lag), ('projection_max_lag', max_lag),
                    ('events_in_flight', in_flight), ('events_parked', parked)) m
    UNION ALL
    SELECT m.*
    FROM (SELECT count(t.fire_at) AS pending, count(*) - count(t.fire_at) AS failed,
                 count(*) FILTER (WHERE t.fire_at IS NOT NULL AND t.due_at < now() - interval '1 minute'
                                    AND s.state = ANY (eventloom._states('append'))) AS overdue
          FROM eventloom.timers t JOIN eventloom.tenants s USING (tenant)
          WHERE s.state = ANY (eventloom._states('read'))) totals,
    LATERAL (VALUES ('timers_pending', pending), ('timers_overdue', overdue), ('timers_failed', failed)) m
    UNION ALL
    -- Slots share the WAL, so the one that is furthest behind decides.
    SELECT m.*
    FROM (SELECT count(*) FILTER (WHERE s.stalled) AS stalled, coalesce(max(s.wal_bytes), 0) AS held
          FROM eventloom._move_status() s) totals,
    LATERAL (VALUES ('moves_stalled', stalled), ('move_wal_bytes_held', held)) m
$$;

CREATE OR REPLACE VIEW eventloom.metrics WITH (security_invoker) AS SELECT * FROM eventloom._metrics();
COMMENT ON VIEW eventloom.metrics IS 'Totals for this database. It never names a tenant or a stream.';

-- The first event from an offset on that is still stored. A segment that cannot be read is the validator's to report;
-- here it counts as old.
CREATE OR REPLACE FUNCTION eventloom._next_stored(
    tenant text, first bigint, last bigint, archived_through bigint, OUT tenant_offset bigint, OUT recorded_at timestamptz
)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF first > archived_through THEN
        SELECT e.tenant_offset, e.recorded_at INTO tenant_offset, recorded_at FROM eventloom.events e
        WHERE e.tenant = tenant AND e.tenant_offset BETWEEN first AND last ORDER BY e.tenant_offset LIMIT 1;
        RETURN;
    END IF;
    BEGIN
        SELECT e.tenant_offset, e.recorded_at INTO tenant_offset, recorded_at FROM eventloom._stored_events(tenant, NULL, first, last, 1) e;
    EXCEPTION WHEN data_corrupted OR feature_not_supported OR data_exception THEN
        tenant_offset := first;
    END;
END
$$;

-- How many offsets lie from the first stored event of a period to the head. It bisects, as times rise with offsets.
-- The first two probes, on either side of the archive's end, usually spare the archive.
CREATE OR REPLACE FUNCTION eventloom._events_since(tenant text, since timestamptz, head bigint, archived_through bigint) RETURNS bigint
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    low bigint := 1;
    high bigint := head;
    first_recent bigint := head + 1;
    middle bigint := least(archived_through + 1, head);
    event record;
BEGIN
    WHILE low <= high LOOP
        event := eventloom._next_stored(tenant, middle, high, archived_through);
        IF event.tenant_offset IS NULL OR event.recorded_at >= since THEN
            first_recent := coalesce(event.tenant_offset, first_recent);
            high := middle - 1;
        ELSE
            low := event.tenant_offset + 1;
        END IF;
        middle := CASE WHEN high = archived_through THEN high ELSE (low + high) / 2 END;
    END LOOP;
    RETURN head + 1 - first_recent;
END
$$;

-- The size of the archive's keys and of its list of streams, from samples. Keys are in the order of a 48-bit hash, so the
-- first rows stand for all by the share of hashes that they span. A name that fills many rows costs a few bytes an event.
CREATE OR REPLACE FUNCTION eventloom._archive_index_bytes(tenant text, archived_through bigint, archived_events bigint) RETURNS float8
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    most CONSTANT integer := 256;
    keys float8;
    streams float8;
BEGIN
    SELECT CASE WHEN count(*) < most THEN sum(k.bytes)
                ELSE greatest(avg(k.bytes) * least(count(DISTINCT k.hash) * 2 ^ 48 / (max(k.hash) + 1), archived_events), 5 * archived_events) END
    INTO keys
    FROM (SELECT ('x' || encode(substr(k.bound, 3, 6), 'hex'))::bit(48)::bigint AS hash,
                 1.45 * (octet_length(k.entries) + 100 + 2 * octet_length(tenant)) AS bytes
          FROM eventloom.archive_keys k WHERE k.tenant = tenant ORDER BY k.bound LIMIT most) k;

    SELECT sum(a.bytes) * archived_through / sum(o.high - o.low + 1) INTO streams
    FROM eventloom._sampled_offsets(archived_through) o,
    LATERAL (SELECT sum(160 + 4 * octet_length(tenant) + 2.6 * octet_length(a.stream)) FROM eventloom.archived_streams a
             WHERE a.tenant = tenant AND a.first_offset BETWEEN o.low AND o.high) a (bytes);
    RETURN coalesce(keys, 0) + coalesce(streams, 0);
END
$$;

-- The formulas are those of docs/sizing.md. The table's events count as the mean of the last 100; that scan starts at the
-- head, below whatever rolled-back appends have left in the index. The archive costs a row for each segment, and samples.
CREATE OR REPLACE FUNCTION eventloom._tenant_size(
    tenant text, recent interval, OUT events bigint, OUT estimated_bytes bigint, OUT recent_events bigint, OUT last_event_at timestamptz,
    OUT archived_events bigint, OUT removed_events bigint, OUT archive_bytes bigint
)
    LANGUAGE plpgsql STABLE STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
    SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    slack CONSTANT float8 := 1.5;  -- an index's pages are about two thirds full
    name integer := octet_length(tenant);
    through bigint := 0;
    last_archived bigint;
    segments bigint;
    each_event float8;
BEGIN
    SELECT eventloom._head(tenant), 0, 0, 0 INTO events, archived_events, removed_events, archive_bytes;
    SELECT coalesce(max(s.archived_through), 0), coalesce(max(s.removed_events), 0) INTO through, removed_events
    FROM eventloom.log_starts s WHERE s.tenant = tenant;

    SELECT max(e.recorded_at), avg(
               80 + name + e.stream + e.contents + coalesce(e.append_id, 0) + CASE WHEN e.tags > 0 THEN 24 + 6 * e.tags + e.tag_bytes ELSE 13 END
               + slack * (49 + 2 * name + e.stream + CASE WHEN e.append_position = 1 THEN coalesce(18 + name + e.append_id, 0) ELSE 0 END)
               + e.tags * (41 + name) + e.tag_bytes + slack * (e.tags * (25 + name) + e.tag_bytes))
    INTO last_event_at, each_event
    FROM (SELECT e.recorded_at, e.append_position, octet_length(e.stream) AS stream, octet_length(e.append_id) AS append_id,
                 octet_length(e.type) + coalesce(pg_column_size(e.data), 0) + pg_column_size(e.metadata) AS contents,
                 cardinality(e.tags) AS tags, octet_length(array_to_string(e.tags, '')) AS tag_bytes
          FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > through AND e.tenant_offset <= events
          ORDER BY e.tenant_offset DESC LIMIT 100) e;

    IF through > 0 THEN
        SELECT count(*), coalesce(sum(s.events), 0), coalesce(sum(150 + 1.05 * octet_length(s.body)), 0), max(s.last_offset)
        INTO segments, archived_events, archive_bytes, last_archived FROM eventloom.archive_segments s WHERE s.tenant = tenant;
        archive_bytes := archive_bytes + eventloom._archive_index_bytes(tenant, through, archived_events);
        IF last_event_at IS NULL AND segments > 0 THEN
            last_event_at := (eventloom._next_stored(tenant, last_archived, last_archived, through)).recorded_at;
        END IF;
    END IF;
    estimated_bytes := archive_bytes + greatest(events - archived_events - removed_events, 0) * coalesce(each_event, 0);
    recent_events := eventloom._events_since(tenant, now() - recent, events, through);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._tenant_size(
    tenant text, OUT events bigint, OUT estimated_bytes bigint, OUT recent_events bigint, OUT last_event_at timestamptz
)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.events, s.estimated_bytes, s.recent_events, s.last_event_at FROM eventloom._tenant_size(tenant, '24 hours') s
$$;

CREATE OR REPLACE VIEW eventloom.tenant_stats WITH (security_invoker) AS
SELECT t.tenant, t.state, t.created_at, s.* FROM eventloom.tenants t, eventloom._tenant_size(t.tenant, '24 hours') s;
COMMENT ON VIEW eventloom.tenant_stats IS 'Each tenant''s state and size, and its events of the last 24 hours.';
