-- A claim among given tenants. The router's role may use every tenant here, so it names those of its own caller.

-- As _claim_tenant, which decides on each of them that has unread events, the longest unclaimed first.
CREATE OR REPLACE FUNCTION eventloom._claim_first(
    name text, version integer, lease interval, role oid, only_tenant text, tenants text[]
) RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_custom_plan AS $$
#variable_conflict use_variable
DECLARE
    candidate record;
BEGIN
    PERFORM eventloom._external_projection(name, version);
    FOR candidate IN
        SELECT t.tenant, coalesce(c.tenant_offset, 0) AS checkpoint
        FROM eventloom.tenants t
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, name, version)
        WHERE t.tenant = ANY (tenants) AND t.tenant = coalesce(only_tenant, t.tenant)
          AND t.state = ANY (eventloom._states('read')) AND (c.lease_until > clock_timestamp()) IS NOT TRUE
        ORDER BY c.claimed_at NULLS FIRST, t.tenant
    LOOP
        CONTINUE WHEN eventloom._head(candidate.tenant) <= candidate.checkpoint;
        RETURN QUERY SELECT * FROM eventloom._claim_tenant(name, version, lease, role, candidate.tenant);
        EXIT WHEN FOUND;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._claim_among(name text, version integer, lease interval, tenants text[])
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_claim_among';
