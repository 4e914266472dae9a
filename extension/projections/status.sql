-- The progress of each projection in each tenant.

-- Every pair of a readable tenant and a projection. An inline projection is always at the head.
CREATE OR REPLACE VIEW eventloom._progress WITH (security_invoker) AS
SELECT t.tenant, p.name, p.version, p.mode, x.checkpoint, head, head - x.checkpoint AS lag,
       CASE WHEN c.attempts > 0 THEN CASE WHEN c.retry_at IS NULL THEN 'paused' ELSE 'retrying' END
            WHEN x.checkpoint < head THEN 'behind' ELSE 'current' END AS state,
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
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT * FROM eventloom._progress p WHERE p.tenant = _progress_of.tenant
    UNION ALL
    SELECT * FROM eventloom._progress WHERE _progress_of.tenant IS NULL
$$;

CREATE OR REPLACE FUNCTION eventloom._projection_status() RETURNS TABLE (
    tenant text, name text, version integer, mode text, checkpoint bigint, head bigint, lag bigint, state text,
    attempts integer, failed_offset bigint, failed_event_id uuid, failed_sqlstate text, retry_at timestamptz,
    lease_until timestamptz
) LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_projection_status';

CREATE OR REPLACE VIEW eventloom.projection_status WITH (security_invoker) AS SELECT * FROM eventloom._projection_status();
COMMENT ON VIEW eventloom.projection_status IS
    'Checkpoint, lag and state of each projection: in all tenants for administrators, in the scope for readers.';
