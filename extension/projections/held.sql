-- Streams that a projection has set aside: for a retry, or parked.

-- The first of them, for held.c.
CREATE OR REPLACE FUNCTION eventloom._some_held(tenant text, name text, version integer, most integer)
    RETURNS TABLE (stream text, tenant_offset bigint)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY SELECT h.stream COLLATE "default", h.tenant_offset FROM eventloom.held_streams h
                 WHERE (h.tenant, h.name, h.version) = (tenant, name, version) LIMIT most;
END
$$;

-- The offset from which a stream is held, or NULL.
CREATE OR REPLACE FUNCTION eventloom._held_from(tenant text, name text, version integer, stream text) RETURNS bigint
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT h.tenant_offset FROM eventloom.held_streams h
            WHERE (h.tenant, h.name, h.version) = (tenant, name, version) AND h.stream BETWEEN stream AND stream ORDER BY h.stream);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._is_held(tenant text, name text, version integer, tenant_offset bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN EXISTS (SELECT FROM eventloom._stored_events(tenant, NULL, tenant_offset, tenant_offset) e
                   WHERE eventloom._held_from(tenant, name, version, e.stream) <= tenant_offset);
END
$$;

-- The text to keep of an event's failure. It may quote the payload, and so must not outlive an erasure or a
-- redaction: these locks make one that comes later wait, and then find the text. `was_erased`: whoever failed never had the payload.
CREATE OR REPLACE FUNCTION eventloom._text_of_failure(tenant text, tenant_offset bigint, error text, was_erased boolean) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF NOT was_erased AND eventloom._has_past(tenant) THEN
        PERFORM FROM eventloom._stored_events(tenant, NULL, tenant_offset, tenant_offset) e
        WHERE CASE WHEN eventloom._may_keep_copy(tenant) THEN NOT eventloom._is_erased(tenant, e.stream) END;
    ELSIF NOT was_erased THEN
        PERFORM FROM eventloom.events e WHERE (e.tenant, e.tenant_offset) = (tenant, tenant_offset) AND e.data IS NOT NULL
        FOR SHARE SKIP LOCKED;
    END IF;
    RETURN CASE WHEN was_erased OR FOUND AND eventloom._may_keep_copy(tenant) THEN eventloom._error_text(error) END;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._hold_stream(
    tenant text, name text, version integer, stream text, stream_version bigint, tenant_offset bigint,
    attempts integer, retry_at timestamptz, failure text, error text
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.held_streams
    VALUES (tenant, name, version, stream, stream_version, tenant_offset, attempts, retry_at,
            CASE WHEN attempts > 0 THEN clock_timestamp() END, failure, error)
    ON CONFLICT ON CONSTRAINT held_streams_pkey DO UPDATE
    SET (stream_version, tenant_offset, attempts, retry_at, failed_at, failed_sqlstate, error)
        = (stream_version, tenant_offset, attempts, retry_at, excluded.failed_at, failure, error);
    PERFORM eventloom._post(tenant, name, version);
END
$$;

-- Makes parked events due, or with `skip` the events after them. Returns how many.
CREATE OR REPLACE FUNCTION eventloom._unpark(action text, tenant text, name text, version integer, tenant_offset bigint, skip integer)
    RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    events bigint;
BEGIN
    PERFORM eventloom._take_checkpoint(tenant, name, version), eventloom._check_triggers('eventloom.held_streams', 'UPDATE');
    UPDATE eventloom.held_streams h
    SET stream_version = h.stream_version + skip, tenant_offset = h.tenant_offset + skip, attempts = 0,
        retry_at = clock_timestamp(), failed_at = NULL, failed_sqlstate = NULL, error = NULL
    WHERE (h.tenant, h.name, h.version) = (tenant, name, version) AND h.retry_at IS NULL
      AND h.tenant_offset = coalesce(tenant_offset, h.tenant_offset);
    GET DIAGNOSTICS events = ROW_COUNT;
    IF events = 0 AND tenant_offset IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('projection "%s" version %s has not parked offset %s of tenant "%s"', name, version, tenant_offset, tenant),
            HINT = 'eventloom.parked_events shows those that are.';
    ELSIF events > 0 THEN
        PERFORM eventloom._wake(tenant), eventloom._audit(action, tenant,
            jsonb_build_object('name', name, 'version', version, 'tenant_offset', tenant_offset, 'events', events));
    END IF;
    RETURN events;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.retry_parked(tenant text, name text, version integer, tenant_offset bigint DEFAULT NULL)
    RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN eventloom._unpark('retry_parked', tenant, name, version, tenant_offset, skip => 0);
END
$$;
COMMENT ON FUNCTION eventloom.retry_parked IS
    'Gives a parked event, or all of the tenant''s, a new count of attempts. Returns how many.';

CREATE OR REPLACE FUNCTION eventloom.skip_parked(tenant text, name text, version integer, tenant_offset bigint) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(tenant_offset, 'tenant_offset');
    PERFORM eventloom._unpark('skip_parked', tenant, name, version, tenant_offset, skip => 1);
END
$$;
COMMENT ON FUNCTION eventloom.skip_parked IS 'Gives up a parked event, so that the rest of its stream follows.';

-- These two have their owner's rights, and check their caller themselves.
CREATE OR REPLACE VIEW eventloom.parked_events WITH (security_barrier) AS
SELECT h.tenant, h.name, h.version, h.tenant_offset, h.stream, h.stream_version, e.event_id, e.type, h.attempts,
       h.failed_at AS parked_at, h.failed_sqlstate, CASE WHEN pg_has_role('eventloom_admin', 'USAGE') THEN h.error END AS error
FROM (SELECT * FROM eventloom.held_streams h WHERE (SELECT eventloom._view_scope()) IS NULL
      UNION ALL
      SELECT * FROM eventloom.held_streams h WHERE h.tenant = (SELECT eventloom._view_scope())) h
LEFT JOIN eventloom._stored_events(h.tenant, NULL, h.tenant_offset, h.tenant_offset, 1) e ON true
WHERE h.retry_at IS NULL;
COMMENT ON VIEW eventloom.parked_events IS
    'The events that hold back their streams: in all tenants for administrators, in the scope and without the error for readers.';

CREATE OR REPLACE VIEW eventloom.projection_failures WITH (security_barrier) AS
SELECT f.*, e.stream, e.stream_version, e.event_id, e.type, e.data, e.metadata, e.tags, e.recorded_at
FROM (SELECT c.tenant, c.name, c.version, CASE WHEN c.retry_at IS NULL THEN 'paused' ELSE 'retrying' END AS state,
             c.attempts, c.retry_at, c.failed_sqlstate, f.error, c.failed_offset AS tenant_offset
      FROM eventloom.checkpoints c LEFT JOIN eventloom.failures f USING (tenant, name, version)
      WHERE c.failed_offset IS NOT NULL
      UNION ALL
      SELECT h.tenant, h.name, h.version, CASE WHEN h.retry_at IS NULL THEN 'parked' ELSE 'retrying' END,
             h.attempts, h.retry_at, h.failed_sqlstate, h.error, h.tenant_offset
      FROM eventloom.held_streams h WHERE h.attempts > 0) f
LEFT JOIN eventloom._stored_events(f.tenant, NULL, f.tenant_offset, f.tenant_offset, 1) e ON true
WHERE pg_has_role('eventloom_admin', 'USAGE') AND f.tenant = coalesce((SELECT eventloom._view_scope()), f.tenant)
  AND (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = f.tenant) = ANY ('{active, suspended}');
COMMENT ON VIEW eventloom.projection_failures IS 'For administrators: each event that a projection fails on, with the error''s text.';
