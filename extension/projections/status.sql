-- The progress of each projection in each tenant.

-- The head, once it has passed the read barrier.
CREATE OR REPLACE FUNCTION eventloom._durable_head(tenant text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_durable_head';

-- Every pair of a readable tenant and a projection. An inline projection is always at the head.
CREATE OR REPLACE VIEW eventloom._progress WITH (security_invoker) AS
SELECT t.tenant, p.name, p.version, p.mode, x.checkpoint, head, head - x.checkpoint AS lag,
       CASE WHEN c.attempts > 0 THEN CASE WHEN c.retry_at IS NULL THEN 'paused' ELSE 'retrying' END
            WHEN x.checkpoint < head THEN 'behind' WHEN x.checkpoint > head THEN 'ahead' ELSE 'current' END AS state,
       coalesce(c.attempts, 0) AS attempts, c.failed_offset, c.failed_event_id, c.failed_sqlstate, c.retry_at,
       c.lease_until
FROM eventloom.tenants t
CROSS JOIN LATERAL eventloom._head(t.tenant) head
CROSS JOIN eventloom.projections p
LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, p.name, p.version)
CROSS JOIN LATERAL (SELECT CASE p.mode WHEN 'inline' THEN head ELSE coalesce(c.tenant_offset, 0) END) x (checkpoint)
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
    lease_until timestamptz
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
       s.failed_event_id, s.failed_sqlstate, s.retry_at, s.lease_until
FROM eventloom._status_tenants t, eventloom._projection_status(t.tenant) s;
COMMENT ON VIEW eventloom.projection_status IS
    'Checkpoint, lag and state of each projection: in all tenants for administrators, in the scope for readers.';
