-- Administration of placed tenants.

-- A remote command that names our caller in the audit of the tenant's database, where the actor is the router's role.
CREATE OR REPLACE FUNCTION eventloom_router._audit_command(action text, tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('SELECT eventloom._audit(''route'', %L, %L)', tenant, jsonb_build_object('action', action, 'actor', eventloom._actor()))
$$;

-- Calls an administrative function, whose first argument is the tenant, in the tenant's database. The audit here has the
-- actor and the arguments, and outlasts that database.
CREATE OR REPLACE FUNCTION eventloom_router._administer(function name, VARIADIC arguments text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(arguments[1]);
    query text := format('SELECT eventloom.%I(%s)', function,
                         (SELECT string_agg(quote_nullable(a), ', ' ORDER BY n) FROM unnest(arguments) WITH ORDINALITY list (a, n)));
    audit text[] := ARRAY[eventloom_router._audit_command(function, placement.tenant)];
    named jsonb;
    answer text;
BEGIN
    PERFORM eventloom_router._warn_irreversible(function);
    IF eventloom_router._has_archive(placement.database) THEN
        answer := eventloom_router._query_aloud(placement.database, query, audit);
    ELSE
        SELECT q INTO answer FROM eventloom_router._query(placement.database, query, audit) q;
    END IF;

    SELECT jsonb_object_agg(p.proargnames[n], CASE WHEN p.proargtypes[n - 1] = 'integer'::regtype THEN to_jsonb(arguments[n]::integer)
                                                   ELSE to_jsonb(arguments[n]) END) INTO named
    FROM pg_proc p, generate_series(2, cardinality(arguments)) n
    WHERE (p.pronamespace, p.proname, p.pronargs) = ('eventloom'::regnamespace, function, cardinality(arguments));
    PERFORM eventloom._audit(function, placement.tenant, coalesce(named, '{}') || jsonb_build_object('database', placement.database));
    RETURN answer;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.suspend_tenant(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('suspend_tenant', tenant)
$$;
COMMENT ON FUNCTION eventloom_router.suspend_tenant IS 'Runs eventloom.suspend_tenant in the tenant''s database.';

-- The tenant's database opens only a live copy. That is evidence enough while some other server does not answer.
CREATE OR REPLACE FUNCTION eventloom_router.activate_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant);
BEGIN
    PERFORM eventloom_router._require_no_rival(placement, ARRAY(SELECT c FROM eventloom_router._copies(tenant) c), 'activated');
    PERFORM eventloom_router._administer('activate_tenant', tenant);
END
$$;
COMMENT ON FUNCTION eventloom_router.activate_tenant IS 'Runs eventloom.activate_tenant in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.resume_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('resume_projection', tenant, name, version::text)
$$;
COMMENT ON FUNCTION eventloom_router.resume_projection IS 'Runs eventloom.resume_projection in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.skip_event(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('skip_event', tenant, name, version::text)::bigint
$$;
COMMENT ON FUNCTION eventloom_router.skip_event IS 'Runs eventloom.skip_event in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._administer('replay_projection', tenant, name, version::text)
$$;
COMMENT ON FUNCTION eventloom_router.replay_projection IS 'Runs eventloom.replay_projection in the tenant''s database.';

CREATE OR REPLACE FUNCTION eventloom_router.erase_stream(tenant text, stream text, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    erased bigint := eventloom_router._administer('erase_stream', tenant, stream, reason)::bigint;
BEGIN
    IF EXISTS (SELECT FROM eventloom_router.old_copies c WHERE c.tenant = erase_stream.tenant) THEN
        RAISE WARNING 'old copies of tenant "%" may still have the stream', tenant
            USING HINT = 'Call eventloom_router.delete_old_copies().';
    END IF;
    RETURN erased;
END
$$;
COMMENT ON FUNCTION eventloom_router.erase_stream IS 'Runs eventloom.erase_stream in the tenant''s database.';

-- As _administer, but neither audit may keep a tag that is removed. The one here has what the tenant's database has noted.
CREATE OR REPLACE FUNCTION eventloom_router.redact_events(
    tenant text, query jsonb, paths text[], reason text, stream text DEFAULT NULL, remove_tags text[] DEFAULT NULL
) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant);
    detail jsonb;
BEGIN
    PERFORM eventloom_router._warn_irreversible('redact_events');
    detail := eventloom_router._query_aloud(placement.database,
        format('SELECT eventloom._redact_events(%L, %L, %L, %L, %L, %L)', tenant, query, paths, reason, stream, remove_tags),
        after => ARRAY[eventloom_router._backup_check(), eventloom_router._audit_command('redact_events', tenant)])::jsonb;
    PERFORM eventloom._audit('redact_events', tenant, detail || jsonb_build_object('database', placement.database));
    IF EXISTS (SELECT FROM eventloom_router.old_copies c WHERE c.tenant = redact_events.tenant) THEN
        RAISE WARNING 'old copies of tenant "%" may still have the values', tenant
            USING HINT = 'Call eventloom_router.delete_old_copies().';
    END IF;
    RETURN (detail -> 'events')::bigint;
END
$$;
COMMENT ON FUNCTION eventloom_router.redact_events IS 'Runs eventloom.redact_events in the tenant''s database.';

-- As _administer, for expiry and archiving. The arguments go by name. A caller with an interval pins IntervalStyle
-- to the one that the other database reads it in.
CREATE OR REPLACE FUNCTION eventloom_router._maintain(function name, tenant text, arguments jsonb) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements := eventloom_router._lock_placement(tenant);
    answer text;
BEGIN
    IF NOT eventloom_router._has_archive(placement.database) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('database "%s" can neither remove nor archive events', placement.database),
            HINT = 'Run ALTER EXTENSION eventloom UPDATE there.';
    END IF;
    PERFORM eventloom_router._warn_irreversible(function);
    answer := eventloom_router._query_aloud(placement.database,
        format('SELECT eventloom.%I(tenant => %L, %s)', function, tenant,
               (SELECT string_agg(format('%I => %L', a.key, a.value), ', ') FROM jsonb_each_text(arguments) a)),
        after => ARRAY[eventloom_router._audit_command(function, tenant)]);
    PERFORM eventloom._audit(function, tenant, jsonb_strip_nulls(arguments) || jsonb_build_object('database', placement.database));
    RETURN answer;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.truncate_stream(tenant text, stream text, before_version bigint, reason text) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._maintain('truncate_stream', tenant,
                                      jsonb_build_object('stream', stream, 'before_version', before_version, 'reason', reason))::bigint
$$;
COMMENT ON FUNCTION eventloom_router.truncate_stream IS 'Runs eventloom.truncate_stream in the tenant''s database.';

-- These three take eventloom's arguments, but need a tenant. A migration sets a rule for all.
CREATE OR REPLACE FUNCTION eventloom_router.set_expiry(
    stream_prefix text, max_age interval DEFAULT NULL, max_count bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
    SELECT eventloom_router._maintain('set_expiry', tenant,
                                      jsonb_build_object('stream_prefix', stream_prefix, 'max_age', max_age, 'max_count', max_count))
$$;
COMMENT ON FUNCTION eventloom_router.set_expiry IS 'Runs eventloom.set_expiry for one tenant, in its database.';

CREATE OR REPLACE FUNCTION eventloom_router.drop_expiry(stream_prefix text, tenant text) RETURNS boolean
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._maintain('drop_expiry', tenant, jsonb_build_object('stream_prefix', stream_prefix))::boolean
$$;
COMMENT ON FUNCTION eventloom_router.drop_expiry IS 'Runs eventloom.drop_expiry for one tenant, in its database.';

CREATE OR REPLACE FUNCTION eventloom_router.set_archiving(older_than interval, tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
    SELECT eventloom_router._maintain('set_archiving', tenant, jsonb_build_object('older_than', older_than))
$$;
COMMENT ON FUNCTION eventloom_router.set_archiving IS 'Runs eventloom.set_archiving for one tenant, in its database.';
