-- Finding a projection, and creating and locking its checkpoint in a tenant.

CREATE OR REPLACE FUNCTION eventloom._projection(name text, version integer) RETURNS eventloom.projections
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    projection eventloom.projections;
BEGIN
    PERFORM eventloom._check_name(name, 'name', 256), eventloom._check_given(version, 'version');
    SELECT * INTO projection FROM eventloom.projections p
    WHERE (p.name, p.version) = (_projection.name, _projection.version);
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('projection "%s" has no version %s', name, version),
            HINT = 'An administrator can add it with eventloom.create_projection().';
    END IF;
    RETURN projection;
END
$$;

-- Held until the transaction ends. Without `wait`, false if it is not to be had at once.
CREATE OR REPLACE FUNCTION eventloom._projection_lock(key text, exclusive boolean, wait boolean) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_projection_lock';

-- Whoever locks or creates a checkpoint first shares its projection. Whoever removes all its checkpoints
-- first takes it alone, and so cannot deadlock with a transaction that goes from one tenant to the next.
CREATE OR REPLACE FUNCTION eventloom._share_projection(name text, version integer, wait boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN eventloom._projection_lock(version::text || ' ' || name, false, wait);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._take_projection(name text, version integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._projection_lock(version::text || ' ' || name, true, true);
END
$$;

-- The row lock fails a transaction whose snapshot is older than a drop, or than a switch to inline.
CREATE OR REPLACE FUNCTION eventloom._insert_checkpoint(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.checkpoints (tenant, name, version)
    SELECT tenant, p.name, p.version FROM eventloom.projections p
    WHERE (p.name, p.version) = (name, version) AND p.mode <> 'inline'
    FOR KEY SHARE
    ON CONFLICT DO NOTHING;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._create_checkpoint(tenant text, name text, version integer, wait boolean) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_create_checkpoint';

-- Without `wait`, it leaves the row to whoever is creating it: SKIP LOCKED for an INSERT.
CREATE OR REPLACE FUNCTION eventloom._ensure_checkpoint(tenant text, name text, version integer, wait boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF NOT EXISTS (SELECT FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version)) THEN
        PERFORM eventloom._create_checkpoint(tenant, name, version, wait);
    END IF;
END
$$;

-- Waits for a batch in progress, and returns the checkpoint locked.
CREATE OR REPLACE FUNCTION eventloom._take_checkpoint(tenant text, name text, version integer) RETURNS eventloom.checkpoints
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    checkpoint eventloom.checkpoints;
BEGIN
    PERFORM eventloom._writable(eventloom._check_name(tenant, 'tenant', 128)), eventloom._share_projection(name, version, wait => true);
    IF (eventloom._projection(name, version)).mode <> 'inline' THEN
        PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => true);
    END IF;
    SELECT * INTO checkpoint FROM eventloom.checkpoints c
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version) FOR NO KEY UPDATE;
    RETURN checkpoint;
END
$$;
