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
           ('snapshots_bytes', pg_total_relation_size('eventloom.snapshots'))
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

-- The size is the number of events times the mean of the last 100. The recent events are found by
-- bisection, as times rise with offsets, so the cost hardly depends on the tenant's size.
-- The scan starts at the head, below whatever rolled-back appends have left in the index.
CREATE OR REPLACE FUNCTION eventloom._tenant_size(
    tenant text, OUT events bigint, OUT estimated_bytes bigint, OUT recent_events bigint, OUT last_event_at timestamptz
)
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
    SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    head bigint := eventloom._head(tenant);
    last_old bigint := 0;
    first_recent bigint;
    middle bigint := 1;
BEGIN
    SELECT coalesce(max(e.tenant_offset), 0), coalesce(max(e.tenant_offset) * avg(e.bytes), 0), max(e.recorded_at)
    INTO events, estimated_bytes, last_event_at
    FROM (SELECT e.tenant_offset, e.recorded_at,
                 100 + coalesce(pg_column_size(e.data), 0) + pg_column_size(e.metadata) + pg_column_size(e.stream) AS bytes
          FROM eventloom.events e WHERE e.tenant = _tenant_size.tenant AND e.tenant_offset <= head
          ORDER BY e.tenant_offset DESC LIMIT 100) e;

    first_recent := events + 1;
    WHILE first_recent - last_old > 1 LOOP
        IF (SELECT e.recorded_at >= now() - interval '24 hours' FROM eventloom.events e
            WHERE e.tenant = _tenant_size.tenant AND e.tenant_offset = middle) THEN
            first_recent := middle;
        ELSE
            last_old := middle;
        END IF;
        middle := (last_old + first_recent) / 2;
    END LOOP;
    recent_events := events - last_old;
END
$$;

CREATE OR REPLACE VIEW eventloom.tenant_stats WITH (security_invoker) AS
SELECT t.tenant, t.state, t.created_at, s.* FROM eventloom.tenants t, eventloom._tenant_size(t.tenant) s;
COMMENT ON VIEW eventloom.tenant_stats IS 'Each tenant''s state and size, and its events of the last 24 hours.';
