-- External consumers: checkpoints and waits. The public functions check role
-- and scope in C, then call the internal ones with the extension's rights.

CREATE OR REPLACE FUNCTION eventloom._progress_in(tenant text, name text, version integer)
    RETURNS TABLE (checkpoint bigint, paused boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        RETURN QUERY SELECT eventloom._durable_head(tenant), false;
    ELSE
        RETURN QUERY SELECT (eventloom._unfinished(tenant, name, version, coalesce(max(c.tenant_offset), 0))).checkpoint,
                            coalesce(bool_or(c.attempts > 0 AND c.retry_at IS NULL), false)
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
            DETAIL = CASE projection.mode WHEN 'group' THEN 'Only claim_events() and ack_events() move its checkpoint.'
                                          ELSE 'Only its handler moves its checkpoint.' END;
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
    IF to_offset < from_offset THEN
        PERFORM eventloom._lock_removals(tenant, removing => false);
    END IF;
    stored := eventloom._take_checkpoint(tenant, name, version);
    refusal := CASE
        WHEN token <> stored.token OR token IS NOT NULL AND stored.lease_until IS NULL THEN 'the claim has ended'
        WHEN token IS NULL AND stored.lease_until > clock_timestamp() THEN 'a worker has claimed this tenant'
        WHEN token IS NULL AND stored.attempts > 0 THEN 'it is paused'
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

-- log/read.sql says why there are three.
CREATE OR REPLACE FUNCTION eventloom._wait_for_events_0_1(after_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL)
    RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_events';
COMMENT ON FUNCTION eventloom._wait_for_events_0_1 IS 'wait_for_events, for views that were made with 0.1.0.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_events(after_offset bigint, timeout interval, tenant text) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_events';
COMMENT ON FUNCTION eventloom.wait_for_events(bigint, interval, text) IS 'Returns the head once it is past the offset, or at the timeout.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_events(
    after_offset bigint, timeout interval DEFAULT '10 s', tenant anycompatible DEFAULT NULL::text, after_event_id uuid DEFAULT NULL
) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_events';
COMMENT ON FUNCTION eventloom.wait_for_events(bigint, interval, anycompatible, uuid) IS
    'Returns the head once it is past the offset, or at the timeout. LM011 if the offset does not have that event.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_projection(
    name text, version integer, tenant_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_projection';
COMMENT ON FUNCTION eventloom.wait_for_projection(text, integer, bigint, interval, text) IS
    'True once the projection has handled the offset; false at the timeout, or if it is paused before it.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_projection(
    name eventloom.identifier, version integer, tenant_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL,
    after_event_id uuid DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_projection';
COMMENT ON FUNCTION eventloom.wait_for_projection(eventloom.identifier, integer, bigint, interval, text, uuid) IS
    'True once the projection has handled the offset. LM011 if the offset does not have that event.';
