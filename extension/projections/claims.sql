-- External consumers that share the tenants: the queries of claims.c.

-- Whether an event of these types, or with NULL of any, follows an offset that is before the head.
CREATE OR REPLACE FUNCTION eventloom._has_event_of(tenant text, after bigint, types text[]) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM eventloom._stored_events(tenant, NULL, after + 1, 9223372036854775807, 1, eventloom._type_names(types)));
END
$$;

CREATE OR REPLACE FUNCTION eventloom._in_transaction_block() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_in_transaction_block';

-- As _writable, but false for a tenant that was deleted or moved since the claim's snapshot.
CREATE OR REPLACE FUNCTION eventloom._claimable(tenant text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_claimable';

-- NULL if the tenant has no unread event, or is paused; otherwise when its lease ends, which may be long ago.
CREATE OR REPLACE FUNCTION eventloom._claimable_from(tenant text, name text, version integer) RETURNS timestamptz
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    stored eventloom.checkpoints;
BEGIN
    SELECT * INTO stored FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    RETURN CASE WHEN coalesce(stored.attempts, 0) = 0 AND eventloom._head(tenant) > coalesce(stored.tenant_offset, 0)
                THEN coalesce(stored.lease_until, '-infinity') END;
END
$$;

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
            WHERE (c.tenant, c.name, c.version) = (tenant, name, version) AND c.tenant_offset < head AND c.attempts = 0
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
        PERFORM eventloom._post(tenant, name, version);
    END IF;
END
$$;

-- Claims one of these tenants, the longest unclaimed first. Unless it is `final`, more tenants follow if it finds none.
CREATE OR REPLACE FUNCTION eventloom._claim_listed(name text, version integer, lease interval, listed text[], final boolean)
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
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
        FROM unnest(listed) t (tenant)
        LEFT JOIN LATERAL (SELECT * FROM eventloom.checkpoints c
                           WHERE (c.tenant, c.name, c.version) = (t.tenant, name, version) LIMIT 1) c ON true
        ORDER BY c.claimed_at NULLS FIRST, t.tenant COLLATE "C"
    LOOP
        head := eventloom._head(tenant);
        CONTINUE WHEN head <= checkpoint;

        IF (types IS NOT NULL OR eventloom._has_past(tenant)) AND NOT eventloom._has_event_of(tenant, checkpoint, types) THEN
            tenants := array_append(tenants, tenant);
            afters := array_append(afters, checkpoint);
            heads := array_append(heads, head);
            CONTINUE;
        END IF;

        -- Another worker may have moved the checkpoint since the loop's query.
        checkpoint := eventloom._try_checkpoint(tenant, name, version, head);
        CONTINUE WHEN checkpoint IS NULL OR types IS NOT NULL AND NOT eventloom._has_event_of(tenant, checkpoint, types);

        PERFORM eventloom._durable_head(tenant), eventloom._post(tenant, name, version);
        UPDATE eventloom.checkpoints c
        SET token = c.token + 1, claimed_at = clock_timestamp(), lease = lease, lease_until = clock_timestamp() + lease
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version)
        RETURNING c.token, c.lease_until INTO token, lease_until;
        RETURN NEXT;
        claimed := true;
        EXIT;
    END LOOP;

    -- A transaction that stays open to work on its claim must hold no other tenant's checkpoint.
    IF NOT eventloom._in_transaction_block() OR final AND NOT claimed THEN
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

-- The router's role may use every tenant here, so it names those of its own caller.
CREATE OR REPLACE FUNCTION eventloom._claim_among(name text, version integer, lease interval, tenants text[])
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_claim_tenant';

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
