-- Snapshots of streams.

-- Whether this transaction may store what it has made from the tenant's events: not if a redaction overlaps it.
-- If so, a redaction that comes later waits in _lock_redaction, and then finds the copy.
CREATE OR REPLACE FUNCTION eventloom._may_keep_copy(tenant text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_may_keep_copy';
CREATE OR REPLACE FUNCTION eventloom._lock_redaction(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_redaction';

CREATE OR REPLACE FUNCTION eventloom._save_snapshot(
    tenant text, stream text, stream_version bigint, state jsonb, schema_version integer
) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    erased boolean;
BEGIN
    PERFORM eventloom._writable(tenant), eventloom._check_triggers('eventloom.snapshots', 'INSERT, UPDATE');
    IF NOT eventloom._may_keep_copy(tenant) THEN
        RETURN false;
    END IF;

    -- A lock puts this before or after an erasure, without holding up appends. It is the event's, unless that
    -- may leave the table: then an erasure takes the lock of a redaction.
    IF eventloom._has_past(tenant) THEN
        SELECT eventloom._is_erased(tenant, stream) INTO erased WHERE stream_version BETWEEN 1 AND eventloom._version(tenant, stream);
        IF NOT erased AND NOT EXISTS (SELECT FROM eventloom._stored_events(tenant, stream, stream_version, stream_version)) AND NOT EXISTS (
            SELECT FROM eventloom.removed_streams r WHERE (r.tenant, r.stream, r.stream_version) = (tenant, stream, stream_version))
        THEN
            RETURN false;  -- the events that are left could not follow it
        END IF;
    ELSE
        SELECT e.data IS NULL OR e.type = '$erased' INTO erased FROM eventloom.events e
        WHERE (e.tenant, e.stream, e.stream_version) = (tenant, stream, stream_version) AND eventloom._durable(e.xmin)
        FOR SHARE;
        IF NOT FOUND AND eventloom._has_past(tenant) THEN
            RETURN eventloom._save_snapshot(tenant, stream, stream_version, state, schema_version);
        END IF;
    END IF;
    IF erased IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('stream "%s" has no version %s to take a snapshot of', stream, stream_version);
    ELSIF erased THEN
        RAISE SQLSTATE 'LM006' USING MESSAGE = format('stream "%s" has been erased', stream);
    END IF;

    INSERT INTO eventloom.snapshots AS s VALUES (tenant, stream, schema_version, stream_version, state)
    ON CONFLICT ON CONSTRAINT snapshots_pkey DO UPDATE
    SET stream_version = excluded.stream_version, state = excluded.state, saved_at = excluded.saved_at
    WHERE s.stream_version <= excluded.stream_version;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.save_snapshot(
    stream text, stream_version bigint, state jsonb, schema_version integer DEFAULT 1, tenant text DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_save_snapshot';
COMMENT ON FUNCTION eventloom.save_snapshot IS
    'Keeps a stream''s state as of a version. False if a newer snapshot is there already, or a redaction overlaps.';

CREATE OR REPLACE FUNCTION eventloom.load_stream(stream text, schema_version integer DEFAULT 1, tenant text DEFAULT NULL)
    RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_load_stream';
COMMENT ON FUNCTION eventloom.load_stream IS
    'The newest usable snapshot, as an envelope of type $snapshot, then the events after it.';
