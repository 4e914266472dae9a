-- What runs async projections: the routines, and the queries of worker.c and batch.c.

CREATE OR REPLACE PROCEDURE eventloom.run_projections()
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_run_projections';
COMMENT ON PROCEDURE eventloom.run_projections IS
    'Brings the async projections up to date and fires the due timers, committing in batches.';

CREATE OR REPLACE FUNCTION eventloom.apply_projections() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_apply_projections';
COMMENT ON FUNCTION eventloom.apply_projections IS
    'For tests: does what run_projections does, in the caller''s transaction, and raises a handler''s error.';

-- Whether a background worker should stay. It must not run a copy, which may be half restored or
-- follow another database, until something `signalled` work there by appending or administering.
CREATE OR REPLACE FUNCTION eventloom._needs_worker(signalled boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := eventloom._installation();
    is_home boolean;
BEGIN
    IF signalled THEN
        UPDATE eventloom.projections p SET home = here
        WHERE (p.name, p.version) IN (SELECT p.name, p.version FROM eventloom.projections p WHERE p.home IS DISTINCT FROM here
                                      FOR NO KEY UPDATE SKIP LOCKED);
    END IF;
    is_home := EXISTS (SELECT FROM eventloom.projections p WHERE p.mode = 'async' AND p.home = here);

    -- Timers that a move or an import has brought were not scheduled here.
    IF (SELECT min(t.fire_at) FROM eventloom.timers t) IS NOT NULL THEN
        RETURN eventloom._timers_are_home(adopt => signalled OR is_home);
    END IF;
    RETURN is_home;
END
$$;

-- A checkpoint, and the held stream that is due first. `stuck`: the next retry is of a failure that should have passed by now.
CREATE OR REPLACE FUNCTION eventloom._batch_state(tenant text, name text, version integer)
    RETURNS TABLE (checkpoint bigint, attempts integer, retry_at timestamptz, stuck boolean, has_held boolean,
                   stream text, stream_version bigint, tenant_offset bigint, stream_retry_at timestamptz)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    own eventloom.checkpoints;
    held eventloom.held_streams;
BEGIN
    SELECT * INTO own FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    SELECT * INTO held FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version) = (tenant, name, version)
    ORDER BY h.retry_at LIMIT 1;
    has_held := FOUND;
    checkpoint := coalesce(own.tenant_offset, 0);
    attempts := coalesce(own.attempts, 0);
    retry_at := own.retry_at;
    stuck := CASE WHEN attempts > 0 THEN eventloom._passes(own.failed_sqlstate) AND attempts >= eventloom._max_attempts()
                  ELSE eventloom._passes(held.failed_sqlstate) AND held.attempts >= eventloom._max_attempts() END;
    stream := held.stream;
    stream_version := held.stream_version;
    tenant_offset := held.tenant_offset;
    stream_retry_at := held.retry_at;
    RETURN NEXT;
END
$$;

-- Returns the checkpoint, locked; NULL if another runner has it or it is not due.
CREATE OR REPLACE FUNCTION eventloom._begin_batch(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF NOT eventloom._share_projection(name, version, wait => false) THEN
        RETURN NULL;
    END IF;
    PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => false);
    RETURN (SELECT c.tenant_offset FROM eventloom.checkpoints c
            WHERE (c.tenant, c.name, c.version) = (tenant, name, version)
              AND (c.attempts = 0 OR c.retry_at <= clock_timestamp())
            FOR NO KEY UPDATE SKIP LOCKED);
END
$$;

-- Locks the row with the error's text that a retry will change: a held stream's, or the checkpoint's. False if an erasure has it.
CREATE OR REPLACE FUNCTION eventloom._begin_retry(tenant text, name text, version integer, stream text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF stream IS NOT NULL THEN
        PERFORM FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version, h.stream) = (tenant, name, version, stream)
        FOR UPDATE SKIP LOCKED;
        RETURN FOUND;
    END IF;
    PERFORM FROM eventloom.failures f WHERE (f.tenant, f.name, f.version) = (tenant, name, version) FOR UPDATE SKIP LOCKED;
    RETURN FOUND OR NOT EXISTS (SELECT FROM eventloom.failures f WHERE (f.tenant, f.name, f.version) = (tenant, name, version));
END
$$;

-- The event after `reached` has failed. Returns the state that this leads to: retrying, paused or parked.
CREATE OR REPLACE FUNCTION eventloom._fail_batch(
    tenant text, name text, version integer, reached bigint, tenant_offset bigint, event_id uuid, stream text,
    stream_version bigint, was_erased boolean, failure text, error text
) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    made integer;
    retry_at timestamptz;
BEGIN
    SELECT CASE WHEN c.failed_offset = tenant_offset THEN eventloom._count_attempt(c.attempts, c.failed_sqlstate, failure) ELSE 1 END
    INTO made FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    retry_at := eventloom._retry_time(made, failure);
    error := eventloom._text_of_failure(tenant, tenant_offset, error, was_erased);

    IF retry_at IS NULL AND stream IS NOT NULL AND (eventloom._projection(name, version)).on_error = 'park' THEN
        PERFORM eventloom._hold_stream(tenant, name, version, stream, stream_version, tenant_offset, made, NULL, failure, error),
                eventloom._set_checkpoint(tenant, name, version, tenant_offset);
        RETURN 'parked';
    END IF;
    UPDATE eventloom.checkpoints c
    SET tenant_offset = reached, attempts = made, failed_offset = tenant_offset, failed_event_id = event_id,
        failed_sqlstate = failure, retry_at = retry_at
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    INSERT INTO eventloom.failures VALUES (tenant, name, version, stream, error)
    ON CONFLICT ON CONSTRAINT failures_pkey DO UPDATE SET stream = stream, error = error;
    PERFORM eventloom._post(tenant, name, version);
    RETURN CASE WHEN retry_at IS NULL THEN 'paused' ELSE 'retrying' END;
END
$$;

-- The same for an event of a held stream.
CREATE OR REPLACE FUNCTION eventloom._fail_held(
    tenant text, name text, version integer, tenant_offset bigint, stream text, stream_version bigint, was_erased boolean,
    failure text, error text
) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    made integer;
    retry_at timestamptz;
BEGIN
    SELECT CASE WHEN h.tenant_offset = tenant_offset THEN eventloom._count_attempt(h.attempts, h.failed_sqlstate, failure) ELSE 1 END
    INTO made FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version, h.stream) = (tenant, name, version, stream);
    retry_at := eventloom._retry_time(made, failure);
    PERFORM eventloom._hold_stream(tenant, name, version, stream, stream_version, tenant_offset, made, retry_at, failure,
                                   eventloom._text_of_failure(tenant, tenant_offset, error, was_erased));
    RETURN CASE WHEN retry_at IS NULL THEN 'parked' ELSE 'retrying' END;
END
$$;

-- A held stream has been handled up to that event; or, if NULL, up to the checkpoint.
CREATE OR REPLACE FUNCTION eventloom._advance_held(
    tenant text, name text, version integer, stream text, stream_version bigint, tenant_offset bigint
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF stream_version IS NULL THEN
        DELETE FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version, h.stream) = (tenant, name, version, stream);
    ELSE
        PERFORM eventloom._hold_stream(tenant, name, version, stream, stream_version, tenant_offset, 0, clock_timestamp(), NULL, NULL);
    END IF;
END
$$;
