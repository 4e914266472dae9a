-- External consumers: checkpoints, claims and waits. The public functions check role
-- and scope in C, then call the internal ones with the extension's rights.

CREATE OR REPLACE FUNCTION eventloom._progress_in(tenant text, name text, version integer)
    RETURNS TABLE (checkpoint bigint, paused boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        RETURN QUERY SELECT eventloom._durable_head(tenant), false;
    ELSE
        RETURN QUERY SELECT coalesce(max(c.tenant_offset), 0), coalesce(bool_or(c.attempts > 0 AND c.retry_at IS NULL), false)
                     FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.checkpoint(name text, version integer, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_checkpoint';
COMMENT ON FUNCTION eventloom.checkpoint IS 'The last offset that a projection version has handled, or 0.';

CREATE OR REPLACE FUNCTION eventloom._external_projection(name text, version integer) RETURNS eventloom.projections
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    projection eventloom.projections := eventloom._projection(name, version);
BEGIN
    IF projection.mode <> 'external' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('projection "%s" version %s is %s, not external', name, version, projection.mode),
            DETAIL = 'Only its handler moves its checkpoint.';
    END IF;
    RETURN projection;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._save_checkpoint(
    tenant text, name text, version integer, from_offset bigint, to_offset bigint, token bigint
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    stored eventloom.checkpoints;
    refusal text;
BEGIN
    PERFORM eventloom._external_projection(name, version);
    stored := eventloom._take_checkpoint(tenant, name, version);
    refusal := CASE
        WHEN token <> stored.token OR token IS NOT NULL AND stored.lease_until IS NULL THEN 'the claim has ended'
        WHEN token IS NULL AND stored.lease_until > clock_timestamp() THEN 'a worker has claimed this tenant'
        WHEN stored.tenant_offset IS DISTINCT FROM from_offset THEN 'the checkpoint has moved'
        WHEN to_offset > eventloom._head(tenant) THEN 'the new offset is beyond the head' END;
    IF refusal IS NOT NULL THEN
        RAISE SQLSTATE 'LM008' USING
            MESSAGE = format('checkpoint of projection "%s" version %s refused: %s', name, version, refusal),
            DETAIL = format('expected=%s actual=%s', from_offset, stored.tenant_offset),
            HINT = 'Read the checkpoint, or claim the tenant, again.';
    END IF;

    UPDATE eventloom.checkpoints c
    SET tenant_offset = to_offset, lease_until = CASE WHEN token IS NOT NULL THEN clock_timestamp() + c.lease END
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    RETURN to_offset;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.save_checkpoint(
    name text, version integer, from_offset bigint, to_offset bigint, token bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_save_checkpoint';
COMMENT ON FUNCTION eventloom.save_checkpoint IS
    'Moves an external projection''s checkpoint if it is still at from_offset. With a token, it renews the lease.';

-- Left to itself the planner expects an early match, and scans the table or the whole tenant for it.
CREATE OR REPLACE FUNCTION eventloom._has_event_of(tenant text, after bigint, types text[]) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > after AND e.type = ANY (types)
    ORDER BY e.tenant_offset LIMIT 1;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._in_transaction_block() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_in_transaction_block';

-- As _writable, but false for a tenant that was deleted or moved since the claim's snapshot.
CREATE OR REPLACE FUNCTION eventloom._claimable(tenant text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_claimable';

-- Locks a checkpoint that is before `head` and not claimed, and returns its offset. It never waits: else NULL.
CREATE OR REPLACE FUNCTION eventloom._try_checkpoint(tenant text, name text, version integer, head bigint) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF NOT eventloom._claimable(tenant) THEN
        RETURN NULL;
    END IF;
    PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => false);
    RETURN (SELECT c.tenant_offset FROM eventloom.checkpoints c
            WHERE (c.tenant, c.name, c.version) = (tenant, name, version) AND c.tenant_offset < head
              AND (c.lease_until > clock_timestamp()) IS NOT TRUE
            FOR NO KEY UPDATE SKIP LOCKED);
END
$$;

-- Moves a checkpoint over a stretch that has nothing of the projection's types, so that the next claim need not read it.
CREATE OR REPLACE FUNCTION eventloom._pass_stretch(tenant text, name text, version integer, after bigint, head bigint)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF eventloom._try_checkpoint(tenant, name, version, head) >= after THEN
        UPDATE eventloom.checkpoints c SET tenant_offset = head, lease_until = NULL
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    END IF;
END
$$;

-- Among the tenants granted to a role; or all if that is NULL; or only one. Longest unclaimed first.
CREATE OR REPLACE FUNCTION eventloom._claim_tenant(name text, version integer, lease interval, role oid, only_tenant text)
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    types text[] := (eventloom._external_projection(name, version)).types;
    head bigint;
    -- The stretches to pass, by tenant.
    tenants text[] := ARRAY[]::text[];
    afters bigint[] := ARRAY[]::bigint[];
    heads bigint[] := ARRAY[]::bigint[];
    claimed boolean := false;
BEGIN
    IF NOT eventloom._share_projection(name, version, wait => false) THEN
        RETURN;
    END IF;

    FOR tenant, checkpoint IN
        SELECT t.tenant, coalesce(c.tenant_offset, 0)
        FROM eventloom.tenants t
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, name, version)
        WHERE t.state = ANY (eventloom._states('read')) AND t.tenant = coalesce(only_tenant, t.tenant)
          AND (c.lease_until > clock_timestamp()) IS NOT TRUE
          AND (role IS NULL OR t.tenant IN (SELECT g.tenant FROM eventloom.tenant_grants g
                                            JOIN pg_roles r ON r.oid = g.role WHERE pg_has_role(role, r.oid, 'USAGE')))
        ORDER BY c.claimed_at NULLS FIRST, t.tenant
    LOOP
        head := eventloom._head(tenant);
        CONTINUE WHEN head <= checkpoint;

        IF types IS NOT NULL AND NOT eventloom._has_event_of(tenant, checkpoint, types) THEN
            tenants := array_append(tenants, tenant);
            afters := array_append(afters, checkpoint);
            heads := array_append(heads, head);
            CONTINUE;
        END IF;

        -- Another worker may have moved the checkpoint since the loop's query.
        checkpoint := eventloom._try_checkpoint(tenant, name, version, head);
        CONTINUE WHEN checkpoint IS NULL OR types IS NOT NULL AND NOT eventloom._has_event_of(tenant, checkpoint, types);

        PERFORM eventloom._durable_head(tenant);
        UPDATE eventloom.checkpoints c
        SET token = c.token + 1, claimed_at = clock_timestamp(), lease = lease, lease_until = clock_timestamp() + lease
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version)
        RETURNING c.token, c.lease_until INTO token, lease_until;
        RETURN NEXT;
        claimed := true;
        EXIT;
    END LOOP;

    -- A transaction that stays open to work on its claim must hold no other tenant's checkpoint.
    IF NOT (claimed AND eventloom._in_transaction_block()) THEN
        PERFORM eventloom._pass_stretch(s.tenant, name, version, s.after, s.head)
        FROM unnest(tenants, afters, heads) s (tenant, after, head);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.claim_tenant(name text, version integer, lease interval DEFAULT '30 s')
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_claim_tenant';
COMMENT ON FUNCTION eventloom.claim_tenant IS
    'Leases one tenant that has unread events, of those the role may use. No row if there is none.';

CREATE OR REPLACE FUNCTION eventloom._release_claim(tenant text, name text, version integer, token bigint) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._share_projection(name, version, wait => true);
    PERFORM eventloom._external_projection(name, version);
    UPDATE eventloom.checkpoints c SET lease_until = NULL
    WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token) AND c.lease_until IS NOT NULL;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.release_claim(name text, version integer, token bigint, tenant text DEFAULT NULL)
    RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_release_claim';
COMMENT ON FUNCTION eventloom.release_claim IS 'Ends a claim before its lease does. False if it had ended already.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_events(after_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL)
    RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_events';
COMMENT ON FUNCTION eventloom.wait_for_events IS 'Returns the head once it is past the offset, or at the timeout.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_projection(
    name text, version integer, tenant_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_projection';
COMMENT ON FUNCTION eventloom.wait_for_projection IS
    'True once the projection has handled the offset; false at the timeout, or if it is paused before it.';
