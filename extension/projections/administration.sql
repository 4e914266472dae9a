-- Building inline projections, and adopting and dropping projections.

-- Runs an inline projection over a tenant's whole log, or the part after an offset, under the tenant's lock.
CREATE OR REPLACE FUNCTION eventloom._build_inline(tenant text, name text, version integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_build_inline';
CREATE OR REPLACE FUNCTION eventloom._build_inline(tenant text, name text, version integer, after bigint) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_build_inline';

-- Takes the tenant's lock as an append does, even before a single-tenant store's first.
CREATE OR REPLACE FUNCTION eventloom._lock_appends(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_appends';

-- As for CREATE INDEX: no append may fall between the history and the first that runs a new inline projection.
-- A build goes on to lock the events for writing, so two that shared this lock would deadlock.
CREATE OR REPLACE FUNCTION eventloom._stop_appends() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._require_read_committed('creating an inline projection');
    LOCK eventloom.events IN SHARE ROW EXCLUSIVE MODE;
    PERFORM eventloom._refuse_during_switch('an inline projection cannot be built');
END
$$;

-- Warns of rights that a registrant lends: to its handler, and to the roles that can choose what the handler runs.
CREATE OR REPLACE FUNCTION eventloom._warn_of_lent_rights(handler text, registrant regrole, path text, kind text DEFAULT 'handler')
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routine pg_proc;
    shared record;
BEGIN
    IF (SELECT r.rolsuper OR r.rolbypassrls FROM pg_roles r WHERE r.oid = registrant) THEN
        RAISE WARNING '% % will run as a role that bypasses row-level security', kind, handler USING
            DETAIL = 'Its statements reach the rows of every tenant.',
            HINT = format('Have an ordinary role call eventloom.%s().', CASE kind WHEN 'handler' THEN 'adopt_projection' ELSE 'create_upcaster' END);
    END IF;

    SELECT * INTO routine FROM pg_proc p
    WHERE p.oid = CASE kind WHEN 'upcaster' THEN to_regprocedure(handler || '(jsonb)')
                  ELSE coalesce(to_regprocedure(handler || '(eventloom.envelope)'), to_regprocedure(handler || '(eventloom.envelope[])')) END;
    IF NOT pg_has_role(routine.proowner, registrant, 'MEMBER') THEN
        RAISE WARNING 'role % can replace % %, which will run as %', routine.proowner::regrole, kind, handler, registrant
            USING HINT = 'Make the registrant the function''s owner.';
    END IF;

    IF NOT EXISTS (SELECT FROM unnest(routine.proconfig) c WHERE starts_with(c, 'search_path=')) THEN
        FOR shared IN
            SELECT n.oid::regnamespace AS schema, min(r.oid)::regrole AS role FROM pg_namespace n, pg_roles r
            WHERE strpos(', ' || path, ', ' || quote_ident(n.nspname) || ', ') > 0 AND NOT starts_with(r.rolname, 'pg_')
              AND (has_schema_privilege(r.oid, n.oid, 'CREATE') OR pg_has_role(r.oid, n.nspowner, 'MEMBER'))
              AND NOT pg_has_role(r.oid, registrant, 'MEMBER')
            GROUP BY n.oid
        LOOP
            RAISE WARNING 'role % can create objects in schema %, which % % searches', shared.role, shared.schema, kind, handler
                USING DETAIL = format('A function or operator there could run as %s.', registrant),
                      HINT = 'Revoke that right, or give the function a search_path of its own.';
        END LOOP;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._installation() RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._installation_of('eventloom.projections')
$$;

-- The first step of create_inline_projection: registers it in this mode. One that is there with the same handler and
-- types keeps its other options. Returns whether there is anything to build.
CREATE OR REPLACE FUNCTION eventloom._begin_inline(
    name text, version integer, handler text, mode text, types text[], owner regrole, search_path text
) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    existing eventloom.projections;
BEGIN
    SELECT * INTO existing FROM eventloom.projections p
    WHERE (p.name, p.version, p.handler) = (name, version, handler) AND eventloom._same_types(p.types, nullif(types, '{}'));
    IF NOT FOUND THEN
        PERFORM eventloom._register_projection(name, version, handler, mode, types, owner, search_path);
    END IF;
    RETURN existing.mode IS DISTINCT FROM 'inline';
END
$$;

-- Its last step: switches an async projection to inline, and handles what follows each checkpoint.
CREATE OR REPLACE FUNCTION eventloom._finish_inline(name text, version integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    paused text;
BEGIN
    PERFORM eventloom._take_projection(name, version);
    IF (eventloom._projection(name, version)).mode <> 'async' THEN
        RETURN;
    END IF;
    SELECT min(p.tenant) INTO paused FROM eventloom._progress p WHERE (p.name, p.version, p.state) = (name, version, 'paused');
    IF paused IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('projection "%s" version %s is paused in tenant "%s", so it stays async', name, version, paused),
            HINT = 'Resume it or skip the event, and call create_inline_projection() again.';
    END IF;
    SELECT min(h.tenant) INTO paused FROM eventloom.held_streams h WHERE (h.name, h.version) = (name, version);
    IF paused IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('projection "%s" version %s has parked events in tenant "%s", so it stays async', name, version, paused),
            HINT = 'Retry or skip them, and call create_inline_projection() again.';
    END IF;

    -- An update alone would not conflict with the row lock of _insert_checkpoint.
    PERFORM FROM eventloom.projections p WHERE (p.name, p.version) = (name, version) FOR UPDATE;
    PERFORM eventloom._stop_appends();
    UPDATE eventloom.projections p SET mode = 'inline', on_error = 'pause' WHERE (p.name, p.version) = (name, version);
    PERFORM eventloom._build_inline(t.tenant, name, version, coalesce(c.tenant_offset, 0))
    FROM eventloom.tenants t
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, name, version)
    WHERE t.state = ANY (eventloom._states('write')) AND eventloom._head(t.tenant) > coalesce(c.tenant_offset, 0);
    PERFORM eventloom._forget_places(name, version), eventloom._audit('create_inline_projection', NULL, jsonb_build_object('name', name, 'version', version));
END
$$;

CREATE OR REPLACE PROCEDURE eventloom.create_inline_projection(name text, version integer, handler text, types text[] DEFAULT NULL)
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_inline_projection';
COMMENT ON PROCEDURE eventloom.create_inline_projection IS
    'Creates an inline projection in committed batches, and stops appends only for the last events.';

-- The rest of adopt_projection.
CREATE OR REPLACE FUNCTION eventloom._adopt_projection(name text, version integer, owner regrole, search_path text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    handler text := (eventloom._projection(name, version)).handler;
BEGIN
    PERFORM eventloom._require_read_committed('adopt_projection');
    IF handler IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('projection "%s" version %s has no handler to run as a role', name, version),
            HINT = 'eventloom.alter_projection() changes a consumer''s run_as.';
    END IF;
    UPDATE eventloom.projections p SET owner = owner, search_path = search_path WHERE (p.name, p.version) = (name, version);
    PERFORM eventloom._warn_of_lent_rights(handler, owner, search_path),
            eventloom._audit('adopt_projection', NULL, jsonb_build_object('name', name, 'version', version, 'role', owner));
END
$$;

CREATE OR REPLACE FUNCTION eventloom.adopt_projection(name text, version integer) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_adopt_projection';
COMMENT ON FUNCTION eventloom.adopt_projection IS
    'Has a projection''s handler run with the caller''s rights and search_path from now on.';

CREATE OR REPLACE FUNCTION eventloom.drop_projection(name text, version integer, if_exists boolean) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_name(name, 'name', 256), eventloom._check_given(version, 'version'),
            eventloom._check_given(if_exists, 'if_exists');
    IF NOT if_exists THEN
        PERFORM eventloom._projection(name, version);
    END IF;
    PERFORM eventloom._require_read_committed('drop_projection');
    PERFORM eventloom._take_projection(name, version);
    DELETE FROM eventloom.projections p WHERE (p.name, p.version) = (name, version);
    IF FOUND THEN
        PERFORM eventloom._forget_places(name, version);
        DELETE FROM eventloom.starts s WHERE (s.name, s.version) = (name, version);
        PERFORM eventloom._audit('drop_projection', NULL, jsonb_build_object('name', name, 'version', version));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.drop_projection(text, integer, boolean) IS
    'Removes a projection version and its checkpoints. With if_exists, a missing one is no error.';

CREATE OR REPLACE FUNCTION eventloom.drop_projection(name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom.drop_projection(name, version, false);
END
$$;
COMMENT ON FUNCTION eventloom.drop_projection(text, integer) IS 'Removes a projection version and its checkpoints, not its tables.';
