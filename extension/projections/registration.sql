-- Creating and altering projections. registration.c has looked up the handler and checked the role as the caller.

-- Checks the options of a row that is about to be stored.
CREATE OR REPLACE FUNCTION eventloom._check_options(projection eventloom.projections) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    kind text := CASE projection.mode WHEN 'group' THEN 'a consumer group' ELSE format('an %s projection', projection.mode) END;
    misplaced text := CASE
        WHEN projection.handler IS NULL AND projection.tables IS NOT NULL THEN 'tables'
        WHEN projection.handler IS NULL AND projection.trace THEN 'trace'
        WHEN projection.mode IN ('inline', 'external') AND projection.on_error = 'park' THEN 'on_error'
        WHEN projection.mode = 'external' AND projection.skip_erased THEN 'skip_erased' END;
BEGIN
    IF projection.version < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "version" must not be negative';
    ELSIF (projection.mode IN ('external', 'group')) <> (projection.handler IS NULL) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s %s handler', kind, CASE WHEN projection.handler IS NULL THEN 'needs a' ELSE 'takes no' END),
            HINT = 'Pass a handler, or mode => ''external'' for a projection that a program consumes.';
    ELSIF misplaced IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('argument "%s" does not apply to %s', misplaced, kind);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._same_types(a text[], b text[]) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN coalesce(a @> b AND a <@ b, a IS NULL AND b IS NULL);

-- Stores a new row, and gives it its place in each tenant. False if another transaction was first.
CREATE OR REPLACE FUNCTION eventloom._add_projection(projection eventloom.projections) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    earlier eventloom.projections;
    history numeric;
BEGIN
    -- The locks come before the row, for which another creation would wait.
    PERFORM eventloom._lock_removals(NULL, removing => false);
    IF projection.owner IS NOT NULL THEN
        PERFORM eventloom._pin(projection.owner);
    END IF;
    IF projection.continue_from IS NOT NULL THEN
        PERFORM eventloom._require_read_committed('continue_from'), eventloom._take_projection(projection.name, projection.continue_from);
        earlier := eventloom._projection(projection.name, projection.continue_from);
        projection.started_at := earlier.started_at;
    ELSIF projection.started_at IS NOT NULL THEN
        PERFORM eventloom._require_read_committed('start => ''now''');
    ELSIF projection.mode = 'inline' THEN
        SELECT sum(eventloom._head(t.tenant)) INTO history FROM eventloom.tenants t WHERE t.state = ANY (eventloom._states('write'));
        IF history >= 10000 THEN
            RAISE NOTICE 'all appends wait while projection "%" is built from % events', projection.name, history
                USING HINT = 'CALL eventloom.create_inline_projection() builds in batches, while appends go on.';
        END IF;
    END IF;
    IF 'inline' IN (projection.mode, earlier.mode) THEN
        PERFORM eventloom._stop_appends();
    END IF;

    INSERT INTO eventloom.projections VALUES (projection.*) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF projection.handler IS NOT NULL THEN
        PERFORM eventloom._warn_of_lent_rights(projection.handler, projection.owner, projection.search_path);
    END IF;

    IF projection.continue_from IS NOT NULL THEN
        PERFORM eventloom._continue(projection, earlier);
    ELSIF projection.started_at IS NOT NULL OR projection.mode = 'inline' THEN
        PERFORM CASE WHEN projection.started_at IS NOT NULL THEN eventloom._start_after(t.tenant, projection, head)
                     ELSE eventloom._build_inline(t.tenant, projection.name, projection.version) END
        FROM eventloom.tenants t, eventloom._head(t.tenant) head WHERE t.state = ANY (eventloom._states('write')) AND head > 0;
    END IF;
    PERFORM eventloom._check_history(projection.name, projection.version, NULL, refuse => false) WHERE projection.continue_from IS NULL;
    RETURN true;
END
$$;

-- The rest of create_projection. `owner` is run_as if `has_run_as`, and otherwise the caller.
CREATE OR REPLACE FUNCTION eventloom._register_projection(
    name text, version integer, handler text, mode text, types text[], owner regrole, search_path text,
    start text, continue_from integer, tables regclass[], has_run_as boolean, on_error text, skip_erased boolean, trace boolean
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    from_now boolean := eventloom._check_word(start, 'start', '{beginning, now}') = 'now';
    wanted eventloom.projections := (
        name, version, eventloom._check_word(mode, 'mode', '{async, inline, external, group}'), handler, nullif(types, '{}'),
        CASE WHEN handler IS NOT NULL OR has_run_as THEN owner END, CASE WHEN handler IS NOT NULL THEN search_path END,
        eventloom._installation(), CASE WHEN from_now THEN clock_timestamp() END, continue_from, eventloom._model_names(tables),
        eventloom._check_word(on_error, 'on_error', '{pause, park}'), skip_erased, trace);
    existing eventloom.projections;
BEGIN
    PERFORM eventloom._check_given(skip_erased, 'skip_erased'), eventloom._check_given(trace, 'trace'), eventloom._check_options(wanted);
    IF continue_from = version OR continue_from IS NOT NULL AND from_now THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'argument "continue_from" must name another version, and cannot be combined with start => ''now''';
    END IF;
    IF wanted.mode = 'group' THEN
        wanted.on_error := 'park';
    END IF;

    -- A repeated call takes no lock.
    IF NOT EXISTS (SELECT FROM eventloom.projections p WHERE (p.name, p.version) = (name, version)) THEN
        IF eventloom._add_projection(wanted) THEN
            PERFORM eventloom._wake(NULL), eventloom._audit('create_projection', NULL,
                jsonb_build_object('name', name, 'version', version, 'mode', wanted.mode, 'handler', handler)
                || jsonb_strip_nulls(jsonb_build_object('start', CASE WHEN from_now THEN 'now' END, 'continue_from', continue_from,
                                                        'run_as', CASE WHEN has_run_as THEN owner END)));
            RETURN;
        END IF;
    END IF;

    existing := eventloom._projection(name, version);
    IF (existing.mode, existing.handler, existing.continue_from, existing.tables, existing.on_error, existing.skip_erased,
        existing.trace, existing.started_at IS NOT NULL AND existing.continue_from IS NULL)
       IS DISTINCT FROM (wanted.mode, handler, continue_from, wanted.tables, wanted.on_error, skip_erased, trace, from_now)
       OR NOT eventloom._same_types(existing.types, wanted.types) OR has_run_as AND existing.owner IS DISTINCT FROM owner THEN
        RAISE duplicate_object USING
            MESSAGE = format('projection "%s" already has a different version %s', name, version),
            HINT = 'Create a new version, which builds from zero beside the old one.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._register_projection(
    name text, version integer, handler text, mode text, types text[], owner regrole, search_path text
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._register_projection(name, version, handler, mode, types, owner, search_path,
                                           'beginning', NULL, NULL, false, 'pause', false, false);
END
$$;

CREATE OR REPLACE FUNCTION eventloom.create_projection(
    name text, version integer, handler text DEFAULT NULL, mode text DEFAULT 'async', types text[] DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_projection';
COMMENT ON FUNCTION eventloom.create_projection(text, integer, text, text, text[]) IS
    'Registers a projection version, which builds from zero. Its handler will run with the caller''s rights.';

CREATE OR REPLACE FUNCTION eventloom.create_projection(
    name eventloom.identifier, version integer, handler text DEFAULT NULL, mode text DEFAULT 'async', types text[] DEFAULT NULL,
    start text DEFAULT 'beginning', continue_from integer DEFAULT NULL, tables regclass[] DEFAULT NULL, run_as regrole DEFAULT NULL,
    on_error text DEFAULT 'pause', skip_erased boolean DEFAULT false, trace boolean DEFAULT false
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_projection';
COMMENT ON FUNCTION eventloom.create_projection(
    eventloom.identifier, integer, text, text, text[], text, integer, regclass[], regrole, text, boolean, boolean
) IS 'Registers a projection version, with where it starts, whom it runs as and what a failure does.';

-- Takes a projection for a change, and returns the role that it runs as.
CREATE OR REPLACE FUNCTION eventloom._begin_alteration(name text, version integer) RETURNS oid
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._projection(name, version), eventloom._require_read_committed('alter_projection');
    PERFORM eventloom._take_projection(name, version);
    RETURN (eventloom._projection(name, version)).owner;
END
$$;

-- NULL leaves an option as it is. Returns the handler.
CREATE OR REPLACE FUNCTION eventloom._alter_projection(
    name text, version integer, handler text, types text[], run_as regrole, search_path text, tables regclass[],
    on_error text, skip_erased boolean, trace boolean
) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    before eventloom.projections := eventloom._projection(name, version);
    after eventloom.projections := before;
BEGIN
    after.handler := coalesce(handler, before.handler);
    after.types := nullif(coalesce(types, before.types), '{}');
    after.owner := coalesce(run_as, before.owner);
    after.skip_erased := coalesce(skip_erased, before.skip_erased);
    after.trace := coalesce(trace, before.trace);
    IF tables IS NOT NULL THEN
        after.tables := eventloom._model_names(tables);
    END IF;
    IF on_error IS NOT NULL THEN
        after.on_error := eventloom._check_word(on_error, 'on_error', CASE before.mode WHEN 'group' THEN '{park}' ELSE '{pause, park}' END::text[]);
    END IF;
    IF handler IS NOT NULL THEN
        after.search_path := search_path;
    END IF;
    PERFORM eventloom._check_options(after);
    IF after IS NOT DISTINCT FROM before THEN
        RETURN after.handler;
    END IF;

    UPDATE eventloom.projections p
    SET (handler, types, owner, search_path, tables, on_error, skip_erased, trace)
        = (after.handler, after.types, after.owner, after.search_path, after.tables, after.on_error, after.skip_erased, after.trace)
    WHERE (p.name, p.version) = (name, version);
    IF after.handler IS NOT NULL AND (after.handler, after.owner) IS DISTINCT FROM (before.handler, before.owner) THEN
        PERFORM eventloom._warn_of_lent_rights(after.handler, after.owner, after.search_path);
    END IF;
    IF NOT eventloom._same_types(before.types, after.types) THEN
        RAISE NOTICE 'the new types of projection "%" version % count from its checkpoints on', name, version
            USING HINT = 'Rebuild or replay it if they are to count for earlier events too.';
    END IF;
    PERFORM eventloom._wake(NULL), eventloom._audit('alter_projection', NULL, jsonb_build_object('name', name, 'version', version)
        || (SELECT jsonb_object_agg(a.key, a.value) FROM jsonb_each(to_jsonb(after)) a WHERE a.value <> to_jsonb(before) -> a.key));
    RETURN after.handler;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.alter_projection(
    name text, version integer, handler text DEFAULT NULL, types text[] DEFAULT NULL, run_as regrole DEFAULT NULL,
    tables regclass[] DEFAULT NULL, on_error text DEFAULT NULL, skip_erased boolean DEFAULT NULL, trace boolean DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_alter_projection';
COMMENT ON FUNCTION eventloom.alter_projection IS 'Changes the options that are given, and keeps the checkpoints.';
