-- What runs async projections: the procedure, and the queries of the C code in runner.c and batch.c.

CREATE OR REPLACE PROCEDURE eventloom.run_projections()
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_run_projections';
COMMENT ON PROCEDURE eventloom.run_projections IS 'Brings the async projections up to date, committing in batches.';

-- Whether a background worker should stay. It must not run a copy, which may be half restored or
-- follow another database, until something `signalled` work there by appending or administering.
CREATE OR REPLACE FUNCTION eventloom._needs_worker(signalled boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := eventloom._installation();
BEGIN
    IF signalled THEN
        UPDATE eventloom.projections p SET home = here WHERE p.home IS DISTINCT FROM here;
    END IF;
    RETURN EXISTS (SELECT FROM eventloom.projections p WHERE p.mode = 'async' AND p.home = here);
END
$$;

-- In random order: a worker that has only short turns must not always begin with the same tenants.
CREATE OR REPLACE FUNCTION eventloom._lagging_tenants() RETURNS TABLE (tenant text, head bigint)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT p.tenant, p.head FROM eventloom._progress p WHERE p.mode = 'async' AND p.state IN ('behind', 'retrying')
    GROUP BY p.tenant, p.head ORDER BY random()
$$;

CREATE OR REPLACE FUNCTION eventloom._lagging_projections(tenant text, target bigint)
    RETURNS TABLE (name text, version integer, due boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
    SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT p.name, p.version, coalesce(p.retry_at <= clock_timestamp(), true) FROM eventloom._progress p
    WHERE p.tenant = _lagging_projections.tenant AND p.mode = 'async' AND p.state IN ('behind', 'retrying')
      AND p.checkpoint < target;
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

-- With an event id, the event after `reached` failed. Returns the attempts made on it.
CREATE OR REPLACE FUNCTION eventloom._end_batch(
    tenant text, name text, version integer, reached bigint, event_id uuid, failure text,
    max_attempts integer, first_delay_ms integer
) RETURNS integer
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    made integer := 0;
BEGIN
    IF event_id IS NOT NULL THEN
        SELECT CASE WHEN c.failed_offset = reached + 1 THEN c.attempts + 1 ELSE 1 END INTO made
        FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    END IF;
    UPDATE eventloom.checkpoints c
    SET tenant_offset = reached, attempts = made, failed_event_id = event_id, failed_sqlstate = failure,
        failed_offset = CASE WHEN made > 0 THEN reached + 1 END,
        retry_at = CASE WHEN made BETWEEN 1 AND max_attempts - 1
                        THEN clock_timestamp() + least(first_delay_ms * 2 ^ (made - 1), 3600000) * interval '1 ms' END
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    RETURN made;
END
$$;
