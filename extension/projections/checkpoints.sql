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

-- False if another open transaction has announced that it creates this checkpoint.
CREATE OR REPLACE FUNCTION eventloom._announce_checkpoint(tenant text, name text, version integer) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_announce_checkpoint';

-- Without `wait`, it leaves the row to whoever is creating it: SKIP LOCKED for an INSERT.
CREATE OR REPLACE FUNCTION eventloom._ensure_checkpoint(tenant text, name text, version integer, wait boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    first boolean;
BEGIN
    IF EXISTS (SELECT FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version)) THEN
        RETURN;
    END IF;
    first := eventloom._announce_checkpoint(tenant, name, version);
    IF first OR wait THEN
        -- The lock on the projection keeps a drop from missing the new row.
        INSERT INTO eventloom.checkpoints (tenant, name, version)
        SELECT tenant, p.name, p.version FROM eventloom.projections p WHERE (p.name, p.version) = (name, version)
        FOR KEY SHARE
        ON CONFLICT DO NOTHING;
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
    PERFORM eventloom._writable(eventloom._check_name(tenant, 'tenant', 128));
    IF (eventloom._projection(name, version)).mode <> 'inline' THEN
        PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => true);
    END IF;
    SELECT * INTO checkpoint FROM eventloom.checkpoints c
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version) FOR NO KEY UPDATE;
    RETURN checkpoint;
END
$$;
