-- The queries of finder.c: which tenants a projection has work in.

-- All of them. In random order: a list that cannot hold them all must not always get the same.
CREATE OR REPLACE FUNCTION eventloom._tenants_with_work(name text, version integer, due_by timestamptz) RETURNS SETOF text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    SELECT t.tenant COLLATE "default"
    FROM eventloom.tenants t
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, name, version)
    LEFT JOIN eventloom.group_states s ON (s.tenant, s.name, s.version) = (t.tenant, name, version)
    WHERE t.state = ANY (eventloom._states('read')) AND (coalesce(c.attempts, 0) = 0 OR c.retry_at <= due_by)
      AND coalesce(c.lease_until <= due_by, true)
      AND (c.attempts > 0 OR eventloom._head(t.tenant) > coalesce(s.passed, c.tenant_offset, 0)
           OR t.tenant IN (SELECT h.tenant FROM eventloom.held_streams h
                           WHERE (h.name, h.version) = (name, version) AND h.retry_at <= due_by)
           OR CASE WHEN s.streams <> '{}' OR s.claims <> '{}'
                   THEN EXISTS (SELECT FROM eventloom._open_events(t.tenant, name, version)) END)
    ORDER BY random();
END
$$;

-- Those with a retry that became due in a span of time. Rows without a tenant have the next such times.
CREATE OR REPLACE FUNCTION eventloom._due_retries(after timestamptz, up_to timestamptz, name text, version integer)
    RETURNS TABLE (tenant text, due_at timestamptz)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    (SELECT c.tenant COLLATE "default", c.retry_at FROM eventloom.checkpoints c
     WHERE (c.name, c.version) = (name, version) AND c.retry_at > after AND c.retry_at <= up_to ORDER BY c.retry_at)
    UNION ALL
    (SELECT h.tenant COLLATE "default", h.retry_at FROM eventloom.held_streams h
     WHERE (h.name, h.version) = (name, version) AND h.retry_at > after AND h.retry_at <= up_to ORDER BY h.retry_at)
    UNION ALL
    (SELECT NULL, c.retry_at FROM eventloom.checkpoints c
     WHERE (c.name, c.version) = (name, version) AND c.retry_at > up_to ORDER BY c.retry_at LIMIT 1)
    UNION ALL
    (SELECT NULL, h.retry_at FROM eventloom.held_streams h
     WHERE (h.name, h.version) = (name, version) AND h.retry_at > up_to ORDER BY h.retry_at LIMIT 1);
END
$$;

-- The same for the ends of an external consumer's leases.
CREATE OR REPLACE FUNCTION eventloom._due_leases(after timestamptz, up_to timestamptz, name text, version integer)
    RETURNS TABLE (tenant text, due_at timestamptz)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    (SELECT c.tenant COLLATE "default", c.lease_until FROM eventloom.checkpoints c
     WHERE (c.name, c.version) = (name, version) AND c.lease_until > after AND c.lease_until <= up_to ORDER BY c.lease_until)
    UNION ALL
    (SELECT NULL, c.lease_until FROM eventloom.checkpoints c
     WHERE (c.name, c.version) = (name, version) AND c.lease_until > up_to ORDER BY c.lease_until LIMIT 1);
END
$$;
