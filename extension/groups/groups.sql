-- Consumer groups: the public functions, which check role and scope in C, and their queries. README.md has the method.

CREATE OR REPLACE FUNCTION eventloom.claim_events(
    name text, version integer, max_count integer DEFAULT 100, lease interval DEFAULT '30 s', wait interval DEFAULT '0 s'
) RETURNS TABLE (
    tenant text, stream text, stream_version bigint, tenant_offset bigint, event_id uuid, type text, data jsonb, metadata jsonb,
    tags text[], append_id text, recorded_at timestamptz, attempts integer, token bigint
) LANGUAGE c ROWS 100 AS 'MODULE_PATHNAME', 'eventloom_claim_events';
COMMENT ON FUNCTION eventloom.claim_events IS
    'Leases the oldest events of one tenant whose streams no other worker of the group has. No row if there are none.';

-- The router's role may use every tenant here, so it names those of its own caller.
CREATE OR REPLACE FUNCTION eventloom._claim_events_among(
    name text, version integer, max_count integer, lease interval, wait interval, tenants text[]
) RETURNS TABLE (
    tenant text, stream text, stream_version bigint, tenant_offset bigint, event_id uuid, type text, data jsonb, metadata jsonb,
    tags text[], append_id text, recorded_at timestamptz, attempts integer, token bigint
) LANGUAGE c ROWS 100 AS 'MODULE_PATHNAME', 'eventloom_claim_events';

CREATE OR REPLACE FUNCTION eventloom.ack_events(
    name text, version integer, token bigint, offsets bigint[] DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS integer
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_ack_events';
COMMENT ON FUNCTION eventloom.ack_events IS
    'Marks a claim''s events as done, all or the given ones, and returns how many. It renews the lease of the rest.';

CREATE OR REPLACE FUNCTION eventloom.nack_event(
    name text, version integer, token bigint, tenant_offset bigint, error text, retry_after interval DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_nack_event';
COMMENT ON FUNCTION eventloom.nack_event IS
    'Gives back an event that failed, with the later ones of its stream. After its last attempt it is parked.';

-- Locks the checkpoint, and returns the claims and then the state. `kind` is c or s; a lone p if the group is
-- paused in the tenant; and there is no row if someone else has the checkpoint. The state comes last because its
-- facts about held streams must be no older than the claims.
CREATE OR REPLACE FUNCTION eventloom._open_group(tenant text, name text, version integer)
    RETURNS TABLE (kind "char", token bigint, passed bigint, moment timestamptz, streams text[], versions bigint[],
                   offsets bigint[], attempts integer[])
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claims bigint[];
    start bigint;
    paused boolean;
BEGIN
    FOR try IN 1..2 LOOP
        SELECT c.tenant_offset, c.attempts > 0 INTO start, paused FROM eventloom.checkpoints c
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version) FOR NO KEY UPDATE SKIP LOCKED;
        EXIT WHEN FOUND OR try = 2;
        PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => false);
    END LOOP;
    IF paused IS NULL THEN
        RETURN;
    ELSIF paused THEN
        kind := 'p';
        RETURN NEXT;
        RETURN;
    END IF;

    SELECT s.token, s.passed, s.claims, s.streams, s.versions, s.offsets, s.attempts
    INTO token, passed, claims, streams, versions, offsets, attempts
    FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version) = (tenant, name, version) ORDER BY s.token DESC LIMIT 1;
    IF claims <> '{}' THEN
        RETURN QUERY
        SELECT 'c'::"char", c.token, 0::bigint, c.lease_until, c.streams COLLATE "default", c.versions, c.offsets, c.attempts
        FROM unnest(claims) k (token),  -- as a filter, = ANY would read the dead claims too
        LATERAL (SELECT * FROM eventloom.group_claims c
                 WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, k.token) LIMIT 1) c;
    END IF;

    -- When the first held stream is due; NULL if none is held.
    SELECT coalesce(h.retry_at, 'infinity') INTO moment FROM eventloom.held_streams h
    WHERE (h.tenant, h.name, h.version) = (tenant, name, version) ORDER BY h.retry_at LIMIT 1;
    kind := 's';
    passed := coalesce(passed, start);
    RETURN NEXT;
END
$$;

-- Ends a claim whose lease has run out by then, unless its worker is using it just now. Returns an empty row if it
-- has, and the first open event of each stream, but for those that were on their last attempt: these are parked.
CREATE OR REPLACE FUNCTION eventloom._take_over(tenant text, name text, version integer, token bigint, expired_by timestamptz)
    RETURNS TABLE (stream text, stream_version bigint, tenant_offset bigint, attempts integer)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claim eventloom.group_claims;
BEGIN
    SELECT * INTO claim FROM eventloom.group_claims c
    WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token) AND c.lease_until <= expired_by
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM eventloom.group_claims c WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token);
    RETURN NEXT;

    FOR stream, stream_version, tenant_offset, attempts IN
        SELECT DISTINCT ON (e.stream) *
        FROM unnest(claim.streams, claim.versions, claim.offsets, claim.attempts) e (stream, stream_version, tenant_offset, attempts)
        WHERE e.attempts > 0 ORDER BY e.stream, e.stream_version
    LOOP
        IF attempts >= eventloom._max_attempts() THEN
            PERFORM eventloom._hold_stream(tenant, name, version, stream, stream_version, tenant_offset, attempts, NULL, NULL,
                                           'the lease expired');
        ELSE
            -- If the stream is held, it is from a later event, which the lane will come to.
            PERFORM eventloom._advance_held(tenant, name, version, stream, NULL, NULL);
            RETURN NEXT;
        END IF;
    END LOOP;
END
$$;

-- Removes and returns held streams that are due.
CREATE OR REPLACE FUNCTION eventloom._release_held(tenant text, name text, version integer, most integer)
    RETURNS TABLE (stream text, stream_version bigint, tenant_offset bigint, attempts integer)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    due_by timestamptz := clock_timestamp();
BEGIN
    FOR stream, stream_version, tenant_offset, attempts IN
        SELECT h.stream, h.stream_version, h.tenant_offset, h.attempts FROM eventloom.held_streams h
        WHERE (h.tenant, h.name, h.version) = (tenant, name, version) AND h.retry_at <= due_by
        ORDER BY h.retry_at LIMIT most FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM eventloom._advance_held(tenant, name, version, stream, NULL, NULL);
        RETURN NEXT;
    END LOOP;
END
$$;

-- Replaces the state, and stores the new claim if it has events.
CREATE OR REPLACE FUNCTION eventloom._save_group(
    tenant text, name text, version integer, old_token bigint, token bigint, passed bigint, claims bigint[],
    lane_streams text[], lane_versions bigint[], lane_offsets bigint[], lane_attempts integer[],
    lease interval, streams text[], versions bigint[], offsets bigint[], attempts integer[]
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    -- Either write fails a later claim whose snapshot is older than this one.
    IF old_token = 0 THEN
        UPDATE eventloom.checkpoints c SET claimed_at = clock_timestamp() WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    ELSE
        DELETE FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version, s.token) = (tenant, name, version, old_token);
    END IF;
    INSERT INTO eventloom.group_states
    VALUES (tenant, name, version, token, passed, claims, lane_streams, lane_versions, lane_offsets, lane_attempts);
    IF cardinality(offsets) > 0 THEN
        INSERT INTO eventloom.group_claims
        VALUES (tenant, name, version, token, lease, clock_timestamp() + lease, streams, versions, offsets, attempts);
    END IF;
END
$$;

-- Returns a claim, locked.
CREATE OR REPLACE FUNCTION eventloom._lock_claim(tenant text, name text, version integer, token bigint) RETURNS eventloom.group_claims
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claim eventloom.group_claims;
BEGIN
    SELECT * INTO claim FROM eventloom.group_claims c WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token)
    FOR UPDATE;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'LM008' USING
            MESSAGE = format('the claim of group "%s" version %s has ended, or is not in tenant "%s"', name, version, tenant),
            DETAIL = 'It was acknowledged, or taken over after its lease, or the group was replayed.',
            HINT = 'Leave its events, and claim again.';
    END IF;
    RETURN claim;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._require_claimed(claim eventloom.group_claims, offsets bigint[], argument text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT unnest(offsets) EXCEPT SELECT unnest(claim.offsets)) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('argument "%s" names an event that is not in this claim', argument);
    END IF;
END
$$;

-- Keeps what is open of a claim, with a new lease.
CREATE OR REPLACE FUNCTION eventloom._renew_claim(claim eventloom.group_claims, attempts integer[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    UPDATE eventloom.group_claims c SET attempts = attempts, lease_until = clock_timestamp() + c.lease
    WHERE (c.tenant, c.name, c.version, c.token) = (claim.tenant, claim.name, claim.version, claim.token);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._ack(tenant text, name text, version integer, token bigint, offsets bigint[]) RETURNS integer
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claim eventloom.group_claims;
    before integer[];
    after integer[];
BEGIN
    IF offsets IS NOT NULL THEN
        claim := eventloom._lock_claim(tenant, name, version, token);
        PERFORM eventloom._require_claimed(claim, offsets, 'offsets');
        after := ARRAY(SELECT CASE WHEN e.tenant_offset IN (SELECT unnest(offsets)) THEN 0 ELSE e.attempts END
                       FROM unnest(claim.offsets, claim.attempts) e (tenant_offset, attempts));
        IF 0 <> ANY (after) THEN
            PERFORM eventloom._renew_claim(claim, after);
            RETURN cardinality(array_remove(claim.attempts, 0)) - cardinality(array_remove(after, 0));
        END IF;
    END IF;
    DELETE FROM eventloom.group_claims c WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token)
    RETURNING c.attempts INTO before;
    IF NOT FOUND THEN
        PERFORM eventloom._lock_claim(tenant, name, version, token);
    END IF;
    RETURN cardinality(array_remove(before, 0));
END
$$;

-- The claim stays even if nothing is left of it, so that the worker's usual last acknowledgement succeeds.
CREATE OR REPLACE FUNCTION eventloom._nack(
    tenant text, name text, version integer, token bigint, tenant_offset bigint, error text, retry_at timestamptz
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claim eventloom.group_claims := eventloom._lock_claim(tenant, name, version, token);
    place integer := array_position(claim.offsets, tenant_offset);
    made integer := claim.attempts[place];
BEGIN
    IF place IS NULL THEN
        PERFORM eventloom._require_claimed(claim, ARRAY[tenant_offset], 'tenant_offset');
    ELSIF made = 0 THEN
        RETURN;
    END IF;
    PERFORM eventloom._hold_stream(tenant, name, version, claim.streams[place], claim.versions[place], tenant_offset, made,
        CASE WHEN made < eventloom._max_attempts() THEN coalesce(retry_at, eventloom._retry_time(made, NULL)) END,
        NULL, eventloom._text_of_failure(tenant, tenant_offset, error, was_erased => false));
    PERFORM eventloom._renew_claim(claim, ARRAY(
        SELECT CASE WHEN e.stream = claim.streams[place] AND e.tenant_offset >= tenant_offset THEN 0 ELSE e.attempts END
        FROM unnest(claim.streams, claim.offsets, claim.attempts) e (stream, tenant_offset, attempts)));
END
$$;
