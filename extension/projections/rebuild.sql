-- Rebuilding a read model: the steps of rebuild.c.

-- The tables that a projection names, as it keeps them.
CREATE OR REPLACE FUNCTION eventloom._model_names(tables regclass[]) RETURNS text[]
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
BEGIN
    IF cardinality(tables) > 1000 THEN
        RAISE program_limit_exceeded USING MESSAGE = 'argument "tables" has more than 1000 elements';
    ELSIF EXISTS (SELECT FROM unnest(tables) t LEFT JOIN pg_class c ON c.oid = t
                  WHERE (c.relkind IN ('r', 'p') AND c.relpersistence <> 't'
                         AND c.relnamespace NOT IN ('eventloom'::regnamespace, 'pg_catalog'::regnamespace)) IS NOT TRUE) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "tables" must name permanent tables of the application';
    END IF;
    RETURN nullif(ARRAY(SELECT DISTINCT format('%I.%I', n.nspname, c.relname) COLLATE "C"
                        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = ANY (tables) ORDER BY 1), '{}');
END
$$;

-- The statement that removes the rows of tenant $1 from a projection's tables. One statement, so that a foreign key
-- between two of them is checked when both are empty.
CREATE OR REPLACE FUNCTION eventloom._model_deletion(name text, version integer) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    projection eventloom.projections := eventloom._projection(name, version);
    deletions text[];
    model text;
    tenant_column name;
    other eventloom.projections;
BEGIN
    IF projection.tables IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('projection "%s" version %s names no tables, so it cannot be rebuilt', name, version),
            HINT = CASE WHEN projection.handler IS NULL THEN 'eventloom.replay_projection() has a consumer start again.'
                        ELSE 'Give them to eventloom.alter_projection().' END;
    END IF;
    FOREACH model IN ARRAY projection.tables LOOP
        SELECT * INTO other FROM eventloom.projections p WHERE model = ANY (p.tables) AND (p.name, p.version) <> (name, version);
        IF FOUND THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('%s also belongs to projection "%s" version %s, whose rows a rebuild would lose',
                                 model, other.name, other.version),
                HINT = 'Drop that one, or clear and replay both by hand, under eventloom.lock_projection().';
        END IF;
        tenant_column := (SELECT m.tenant_column FROM eventloom._manifest m
                          WHERE m.relation = (SELECT eventloom._protected_root(model::regclass)));
        IF tenant_column IS NULL AND EXISTS (SELECT FROM eventloom.store s WHERE s.multi_tenant) THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('%s is not protected, so one tenant''s rows cannot be told from another''s', model),
                HINT = 'Call eventloom.protect_table().';
        END IF;
        deletions := deletions || format('d%s AS (DELETE FROM %s WHERE %s)', coalesce(cardinality(deletions), 0), model::regclass,
            CASE WHEN tenant_column IS NULL THEN 'true' ELSE eventloom._tenant_condition(model::regclass, tenant_column) END);
    END LOOP;
    RETURN format('WITH %s SELECT', array_to_string(deletions, ', '));
END
$$;

-- The tenants to rebuild, after a check of what can be checked first.
CREATE OR REPLACE FUNCTION eventloom._begin_rebuild(name text, version integer, only_tenant text) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._model_deletion(name, version);
    IF only_tenant IS NOT NULL AND (only_tenant <> 'default' OR EXISTS (SELECT FROM eventloom.store s WHERE s.multi_tenant)) THEN
        PERFORM eventloom._require_state(only_tenant, eventloom._states('write'));
    END IF;
    PERFORM eventloom._audit('rebuild_projection', only_tenant, jsonb_build_object('name', name, 'version', version));
    RETURN QUERY SELECT t.tenant COLLATE "default" FROM eventloom.tenants t
                 WHERE t.state = ANY (eventloom._states('write')) AND t.tenant = coalesce(only_tenant, t.tenant) ORDER BY t.tenant;
END
$$;

-- How many events the tenants have, and in how many of them the projection has stopped or parked one.
CREATE OR REPLACE FUNCTION eventloom._rebuild_totals(name text, version integer, only_tenant text)
    RETURNS TABLE (events bigint, failing bigint)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce(sum(p.head), 0)::bigint, count(*) FILTER (WHERE p.state IN ('paused', 'retrying') OR p.parked > 0)
    FROM eventloom._progress_of(only_tenant) p WHERE (p.name, p.version) = ($1, $2)
$$;

CREATE OR REPLACE PROCEDURE eventloom.rebuild_projection(name text, version integer, tenant text DEFAULT NULL, partial boolean DEFAULT false)
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_rebuild_projection';
COMMENT ON PROCEDURE eventloom.rebuild_projection IS
    'Clears a read model and builds it again from the log, in one tenant or in all, while appends go on.';
