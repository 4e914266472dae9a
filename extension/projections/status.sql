-- The progress of each projection in each tenant.

-- The head, once it has passed the read barrier.
CREATE OR REPLACE FUNCTION eventloom._durable_head(tenant text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_durable_head';

-- A checkpoint, less what has been passed and not finished. Parked events do not hold it back.
CREATE OR REPLACE FUNCTION eventloom._unfinished(
    tenant text, name text, version integer, stored bigint,
    OUT checkpoint bigint, OUT in_flight bigint, OUT parked bigint, OUT retrying boolean
)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    passed bigint := eventloom._passed(tenant, name, version);
BEGIN
    SELECT least(coalesce(passed, stored), min(h.tenant_offset - 1) FILTER (WHERE h.retry_at IS NOT NULL)), 0,
           count(*) FILTER (WHERE h.retry_at IS NULL), coalesce(bool_or(h.retry_at IS NOT NULL AND h.attempts > 0), false)
    INTO checkpoint, in_flight, parked, retrying
    FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version) = (tenant, name, version);
    IF passed IS NOT NULL THEN
        SELECT least(checkpoint, min(e.tenant_offset - 1)), count(*) FILTER (WHERE e.in_flight) INTO checkpoint, in_flight
        FROM eventloom._open_events(tenant, name, version) e;
    END IF;
END
$$;

-- Every pair of a readable tenant and a projection. An inline projection is always at the head.
-- A checkpoint that was paused by hand has an attempt, and no failed offset.
CREATE OR REPLACE VIEW eventloom._progress WITH (security_invoker) AS
SELECT t.tenant, p.name, p.version, p.mode, x.checkpoint, head, head - x.checkpoint AS lag,
       CASE WHEN c.attempts > 0 THEN CASE WHEN c.retry_at IS NULL THEN 'paused' ELSE 'retrying' END
            WHEN u.retrying THEN 'retrying' WHEN x.checkpoint < head THEN 'behind' WHEN x.checkpoint > head THEN 'ahead'
            WHEN u.parked > 0 THEN 'parked' ELSE 'current' END AS state,
       CASE WHEN c.failed_offset IS NULL THEN 0 ELSE c.attempts END AS attempts,
       c.failed_offset, c.failed_event_id, c.failed_sqlstate, c.retry_at, c.lease_until,
       coalesce(u.in_flight, 0) AS in_flight, coalesce(u.parked, 0) AS parked
FROM eventloom.tenants t
CROSS JOIN LATERAL eventloom._head(t.tenant) head
CROSS JOIN eventloom.projections p
LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, p.name, p.version)
LEFT JOIN LATERAL (SELECT * FROM eventloom._unfinished(t.tenant, p.name, p.version, c.tenant_offset)
                   WHERE c.tenant IS NOT NULL
                     AND (p.mode = 'group' OR EXISTS (SELECT FROM eventloom.held_streams h
                                                      WHERE (h.tenant, h.name, h.version) = (t.tenant, p.name, p.version)))
                   OFFSET 0) u ON true
CROSS JOIN LATERAL (SELECT CASE p.mode WHEN 'inline' THEN head ELSE coalesce(u.checkpoint, c.tenant_offset, 0) END) x (checkpoint)
WHERE t.state = ANY (eventloom._states('read'));

-- Of one tenant, or of all if NULL.
CREATE OR REPLACE FUNCTION eventloom._progress_of(tenant text) RETURNS SETOF eventloom._progress
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
    SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF tenant IS NULL THEN
        RETURN QUERY SELECT * FROM eventloom._progress;
    ELSE
        RETURN QUERY SELECT * FROM eventloom._progress p WHERE p.tenant = _progress_of.tenant COLLATE "C";
    END IF;
END
$$;

-- Of all the tenants that the current role sees, or of one. Both check the role and the scope.
CREATE OR REPLACE FUNCTION eventloom._projection_status() RETURNS TABLE (
    tenant text, name text, version integer, mode text, checkpoint bigint, head bigint, lag bigint, state text,
    attempts integer, failed_offset bigint, failed_event_id uuid, failed_sqlstate text, retry_at timestamptz,
    lease_until timestamptz
) LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_projection_status';
CREATE OR REPLACE FUNCTION eventloom._projection_status(of_tenant text) RETURNS TABLE (
    tenant text, name text, version integer, mode text, checkpoint bigint, head bigint, lag bigint, state text,
    attempts integer, failed_offset bigint, failed_event_id uuid, failed_sqlstate text, retry_at timestamptz,
    lease_until timestamptz, in_flight bigint, parked bigint
) LANGUAGE c ROWS 3 AS 'MODULE_PATHNAME', 'eventloom_projection_status';

-- A reader's scope, or NULL for an administrator.
CREATE OR REPLACE FUNCTION eventloom._status_scope() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_status_scope';

-- The tenants that the current role sees, in a form that lets a condition on the name reach an index. It has its
-- owner's rights because the server checks them for both branches, and a reader has none on the table.
CREATE OR REPLACE VIEW eventloom._status_tenants WITH (security_barrier) AS
SELECT t.tenant COLLATE "default" AS tenant FROM eventloom.tenants t WHERE (SELECT eventloom._status_scope()) IS NULL
UNION ALL
SELECT scope FROM eventloom._status_scope() scope WHERE scope IS NOT NULL;

-- The view's column has the default collation, which the primary key cannot serve.
-- Unlike a B-tree, this does not depend on the operating system's sort order.
CREATE INDEX IF NOT EXISTS tenants_by_name ON eventloom.tenants USING hash (tenant COLLATE "default");

CREATE OR REPLACE VIEW eventloom.projection_status WITH (security_invoker) AS
SELECT t.tenant, s.name, s.version, s.mode, s.checkpoint, s.head, s.lag, s.state, s.attempts, s.failed_offset,
       s.failed_event_id, s.failed_sqlstate, s.retry_at, s.lease_until, s.in_flight, s.parked
FROM eventloom._status_tenants t, eventloom._projection_status(t.tenant) s;
COMMENT ON VIEW eventloom.projection_status IS
    'Checkpoint, lag and state of each projection: in all tenants for administrators, in the scope for readers.';
