-- The queries of fire.c, and those that find the tenants with timers to fire.

-- Whether the tenant has a timer that was both scheduled and due by then.
CREATE OR REPLACE FUNCTION eventloom._has_due_timer(tenant text, due_by timestamptz, scheduled_by timestamptz) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM FROM eventloom.timers t WHERE t.tenant = tenant AND t.fire_at <= due_by AND t.scheduled_at <= scheduled_by
    ORDER BY t.fire_at, t.scheduled_at LIMIT 1;
    RETURN FOUND;
END
$$;

-- Locks the first due timer that nobody is changing, and returns its key.
CREATE OR REPLACE FUNCTION eventloom._lock_timer(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    due_by timestamptz := clock_timestamp();
BEGIN
    RETURN (SELECT t.key FROM eventloom.timers t WHERE t.tenant = tenant AND t.fire_at <= due_by
            ORDER BY t.fire_at, t.scheduled_at LIMIT 1 FOR UPDATE SKIP LOCKED);
END
$$;

-- Removes that timer, and returns it.
CREATE OR REPLACE FUNCTION eventloom._take_timer(tenant text)
    RETURNS TABLE (key text, stream text, expected eventloom.expected_version, events jsonb, metadata text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    first text := eventloom._lock_timer(tenant);
BEGIN
    RETURN QUERY DELETE FROM eventloom.timers t WHERE (t.tenant, t.key) = (tenant, first)
                 RETURNING t.key COLLATE "default", t.stream COLLATE "default", t.expected, t.events,
                           coalesce(nullif(t.metadata, '{}')::text, '');
END
$$;

-- Records the failure of the first due timer, if it is still the one that failed. A NULL key stands for any.
-- A refusal is final. A cancel, or the end of the process, may not be the timer's fault. Returns true if it was final.
CREATE OR REPLACE FUNCTION eventloom._fail_timer(tenant text, key text, failure text, error text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    first text := eventloom._lock_timer(tenant);
    final boolean;
BEGIN
    UPDATE eventloom.timers t
    SET (attempts, fire_at) = (
            SELECT made, CASE WHEN eventloom._passes(failure) OR starts_with(failure, '57')
                              THEN eventloom._retry_time(made, failure) END
            FROM eventloom._count_attempt(t.attempts, t.failed_sqlstate, failure) made),
        failed_at = clock_timestamp(), failed_sqlstate = failure, error = eventloom._error_text(error)
    WHERE (t.tenant, t.key) = (tenant, first) AND first = coalesce(key, first)
    RETURNING t.fire_at IS NULL INTO final;
    RETURN coalesce(final, false);
END
$$;

-- The tenants with a timer that became due in a span of time. A last row, without a tenant, has the next such time.
CREATE OR REPLACE FUNCTION eventloom._due_timers(after timestamptz, up_to timestamptz) RETURNS TABLE (tenant text, due_at timestamptz)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT t.tenant COLLATE "default", up_to
    FROM (SELECT DISTINCT t.tenant FROM (SELECT t.tenant FROM eventloom.timers t WHERE t.fire_at > after AND t.fire_at <= up_to
                                         ORDER BY t.fire_at OFFSET 0) t) t
    WHERE (SELECT s.state FROM eventloom.tenants s WHERE s.tenant = t.tenant) = ANY (eventloom._states('append'))
    UNION ALL
    (SELECT NULL, t.fire_at FROM eventloom.timers t WHERE t.fire_at > up_to ORDER BY t.fire_at LIMIT 1);
END
$$;
