-- A tenant's data as jsonb records, for exports and for the router's moves. Records do not
-- name the tenant. Callers pin TimeZone and IntervalStyle, so that the text of a record is fixed.

CREATE VIEW eventloom._event_records WITH (security_invoker) AS
SELECT e.tenant, e.tenant_offset,
       -- An erased event has no "data"; JSON null is a payload like any other.
       jsonb_build_object('kind', 'event', 'tenant_offset', e.tenant_offset, 'stream', e.stream,
           'stream_version', e.stream_version, 'event_id', e.event_id, 'type', e.type, 'metadata', e.metadata,
           'tags', e.tags, 'append_id', e.append_id, 'append_position', e.append_position, 'recorded_at', e.recorded_at,
           CASE WHEN e.data IS NULL THEN 'erased' ELSE 'data' END, coalesce(e.data, 'true')) AS record
FROM eventloom.events e
WHERE eventloom._durable(e.xmin);

CREATE VIEW eventloom._snapshot_records WITH (security_invoker) AS
SELECT s.tenant, s.stream, to_jsonb(s) - 'tenant' || '{"kind": "snapshot"}' AS record FROM eventloom.snapshots s;

CREATE VIEW eventloom._checkpoint_records WITH (security_invoker) AS
SELECT c.tenant, to_jsonb(c) - 'tenant' || '{"kind": "checkpoint"}' AS record FROM eventloom.checkpoints c;

-- As strings: a reader that takes numbers as doubles would round them.
CREATE VIEW eventloom._position_records WITH (security_invoker) AS
SELECT p.tenant, p.first_offset,
       jsonb_build_object('kind', 'positions', 'first_offset', p.first_offset, 'positions', p.positions::text[]) AS record
FROM eventloom.imported_positions p;

-- A checksum is the sum of these, so the order of the records does not matter.
CREATE FUNCTION eventloom._digest(record jsonb) RETURNS bigint
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ('x' || encode(substr(sha256(convert_to(record::text, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint;

-- Stores records in a tenant that nobody can append to. No projection runs.
CREATE FUNCTION eventloom._store_records(tenant text, records jsonb[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{provisioning, moved}');

    WITH stored AS (
        INSERT INTO eventloom.events AS e
        SELECT tenant, r ->> 'stream', (r ->> 'stream_version')::bigint, (r ->> 'tenant_offset')::bigint,
               (r ->> 'event_id')::uuid, r ->> 'type', r -> 'data', r -> 'metadata',
               CASE WHEN r -> 'tags' = '[]' THEN '{}' ELSE ARRAY(SELECT jsonb_array_elements_text(r -> 'tags')) END,
               r ->> 'append_id', (r ->> 'recorded_at')::timestamptz, (r ->> 'append_position')::integer
        FROM unnest(records) r WHERE r ->> 'kind' = 'event'
        RETURNING e.tenant_offset, e.tags)
    INSERT INTO eventloom.event_tags SELECT tenant, unnest(s.tags), s.tenant_offset FROM stored s;

    INSERT INTO eventloom.snapshots
    SELECT tenant, r ->> 'stream', (r ->> 'schema_version')::integer, (r ->> 'stream_version')::bigint, r -> 'state',
           (r ->> 'saved_at')::timestamptz
    FROM unnest(records) r WHERE r ->> 'kind' = 'snapshot'
    ON CONFLICT DO NOTHING;

    INSERT INTO eventloom.checkpoints
    SELECT c.* FROM unnest(records) r,
                    jsonb_populate_record(NULL::eventloom.checkpoints, r || jsonb_build_object('tenant', tenant)) c
    WHERE r ->> 'kind' = 'checkpoint';

    INSERT INTO eventloom.imported_positions
    SELECT tenant, (r -> 'positions' ->> 0)::bigint, (r ->> 'first_offset')::bigint,
           ARRAY(SELECT jsonb_array_elements_text(r -> 'positions')::bigint)
    FROM unnest(records) r WHERE r ->> 'kind' = 'positions';
END
$$;

-- Makes room for a copy, in the state given. A tombstone gives way only if its deletion is complete.
CREATE FUNCTION eventloom._receive_tenant(tenant text, state text, action text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was text;
BEGIN
    IF NOT EXISTS (SELECT FROM eventloom.tenants t WHERE t.tenant = tenant) THEN
        BEGIN
            PERFORM eventloom.create_tenant(tenant, activate => false);
        EXCEPTION WHEN unique_violation THEN
            NULL;  -- a rival was first; what it left is judged below
        END;
    END IF;
    was := eventloom._lock_tenant(tenant, '{provisioning, active, suspended, moved, deleted}');
    IF was IN ('active', 'suspended') OR was = 'moved' AND state <> 'moved'
       OR was <> 'moved' AND (eventloom._head(tenant) > 0
                              OR EXISTS (SELECT FROM eventloom.checkpoints c WHERE c.tenant = tenant)) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is here already: it is %s%s', tenant, was,
                             CASE WHEN eventloom._head(tenant) > 0 THEN ' and has events' END),
            HINT = 'Use another name, or finish eventloom.delete_tenant() first.';
    END IF;
    IF was = 'deleted' THEN
        DELETE FROM eventloom.retention_decisions d WHERE d.tenant = tenant;
    END IF;
    PERFORM eventloom._set_state(tenant, state, action);
END
$$;
