-- What the databases say of a tenant. Nothing is dropped, opened or created without asking them.

-- For administration that commits elsewhere. Call it outside any block with an exception handler.
CREATE OR REPLACE FUNCTION eventloom_router._warn_irreversible(what text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_warn_irreversible';

-- A row of _server_databases(), which explains the standings.
CREATE TYPE eventloom_router._server_database AS (
    server       text COLLATE "C",
    dbname       text,
    database     text COLLATE "C",
    dedicated_to text COLLATE "C",
    standing     text,
    fleet        text,
    router       text,
    encoding     text,
    prepared     boolean,
    error_code   text,
    error        text
);

-- A tenant in one database; or, with an error and no tenant, a database or a server that could not be asked.
CREATE TYPE eventloom_router._copy AS (
    tenant      text COLLATE "C",
    server      text COLLATE "C",
    database    text COLLATE "C",
    standing    text,
    state       text,     -- NULL in a dedicated database that does not have its tenant yet
    live        boolean,
    head        bigint,
    has_data    boolean,  -- whether anything is left to delete
    move_id     uuid,
    phase       text,
    peer        text COLLATE "C",
    replicating boolean,
    decision    jsonb,
    error_code  text,
    error       text
);

-- A remote command that leaves the copies in a setting. The database may have 0.1.0's schema, or no eventloom yet.
CREATE OR REPLACE FUNCTION eventloom_router._copies_command(tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DO %L', format($command$
        DECLARE
            copies json[];
            moves jsonb;
            heads jsonb;
        BEGIN
            SET LOCAL jit = off;
            IF to_regclass('eventloom.tenant_moves') IS NOT NULL THEN
                SELECT jsonb_object_agg(t.tenant, jsonb_build_object('move_id', t.move_id, 'phase', t.phase, 'peer', t.peer, 'replicating',
                           t.tenant IN (SELECT s.tenant FROM eventloom._move_slots s)
                           OR name IN (SELECT p.pubname FROM pg_publication p)
                           OR name IN (SELECT s.subname FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
                                       WHERE d.datname = current_database())))
                INTO moves FROM eventloom.tenant_moves t, eventloom._replication_name(t.move_id) name WHERE %1$s;
            END IF;
            IF to_regclass('eventloom.log_starts') IS NOT NULL THEN
                SELECT jsonb_object_agg(t.tenant, eventloom._head(t.tenant)) INTO heads FROM eventloom.tenants t WHERE %1$s;
            END IF;
            IF to_regclass('eventloom.tenants') IS NOT NULL THEN
                copies := ARRAY(
                    SELECT to_json(coalesce(moves -> t.tenant, '{"replicating": false}') || jsonb_build_object(
                        'tenant', t.tenant, 'state', t.state, 'live', live, 'head', head, 'decision', to_jsonb(d),
                        'has_data', CASE WHEN live OR head > 0 OR moves -> t.tenant ->> 'phase' IN ('receiving', 'ready') THEN true
                                         ELSE EXISTS (SELECT FROM eventloom.checkpoints c WHERE c.tenant = t.tenant)
                                           OR EXISTS (SELECT FROM eventloom._has_protected_rows(t.tenant)) END))
                    FROM eventloom.tenants t
                    CROSS JOIN LATERAL (SELECT t.state IN ('provisioning', 'active', 'suspended')) l (live)
                    CROSS JOIN LATERAL (SELECT coalesce((heads -> t.tenant)::bigint, (
                        SELECT e.tenant_offset FROM eventloom.events e WHERE e.tenant = t.tenant ORDER BY e.tenant_offset DESC LIMIT 1), 0)
                        OFFSET 0) h (head)
                    LEFT JOIN eventloom.retention_decisions d ON d.tenant = t.tenant
                    WHERE %1$s);
            END IF;
            PERFORM set_config('eventloom_router.report', to_json(coalesce(copies, '{}'))::text, true);
        END$command$, CASE WHEN tenant IS NULL THEN 'true' ELSE format('t.tenant = %L', tenant) END))
$$;

-- The copies of one tenant, or of all, in a database that the router need not know.
CREATE OR REPLACE FUNCTION eventloom_router._read_copies(place eventloom_router._server_database, tenant text)
    RETURNS SETOF eventloom_router._copy
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    blank eventloom_router._copy;
BEGIN
    SELECT place.server, place.database, place.standing, false, 0, false, false
    INTO blank.server, blank.database, blank.standing, blank.live, blank.head, blank.has_data, blank.replicating;
    BEGIN
        RETURN QUERY
        SELECT c.* FROM eventloom_router._remote(place.server, eventloom_router._administrative_address(place.server, place.dbname, false),
                ARRAY[eventloom_router._protocol_check(), eventloom_router._copies_command(tenant)],
                'SELECT json_array_elements(current_setting(''eventloom_router.report'')::json)') q,
            jsonb_populate_record(blank, q::jsonb || CASE WHEN place.dedicated_to IS NULL THEN '{}' ELSE '{"has_data": true}' END::jsonb) c;
        IF NOT FOUND AND place.dedicated_to = tenant THEN
            blank.tenant := tenant;
            blank.has_data := true;
            RETURN NEXT blank;
        END IF;
    EXCEPTION WHEN OTHERS THEN
        -- A database whose encoding cannot spell the tenant does not have it.
        IF SQLSTATE <> '22P05' OR tenant IS NULL THEN
            GET STACKED DIAGNOSTICS blank.error = PG_EXCEPTION_DETAIL;
            blank.error := concat_ws(': ', SQLERRM, nullif(blank.error, ''));
            blank.error_code := SQLSTATE;
            RETURN NEXT blank;
        END IF;
    END;
END
$$;

-- The copies of one tenant, or of all, in the whole fleet or among some databases. For one tenant that is a query to each
-- server and each shard: the marks say whose the dedicated databases are, and so do the names that 0.1.0 gave them.
CREATE OR REPLACE FUNCTION eventloom_router._copies(tenant text, among text[] DEFAULT NULL) RETURNS SETOF eventloom_router._copy
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    place eventloom_router._server_database;
    failure eventloom_router._copy;
BEGIN
    FOR place IN
        SELECT * FROM eventloom_router._server_databases(CASE WHEN among IS NOT NULL THEN
            ARRAY(SELECT d.server FROM eventloom_router.databases d WHERE d.database = ANY (among)) END) s
        WHERE s.standing = 'unreachable'
           OR s.standing IN ('known', 'taken', 'found', 'unclaimed') AND (s.dedicated_to = tenant) IS NOT FALSE
              AND (among IS NULL OR s.database = ANY (among) AND s.standing IN ('known', 'taken'))
        ORDER BY s.server, s.database
    LOOP
        IF place.standing IN ('unreachable', 'taken') THEN
            SELECT place.server, place.database, place.standing, coalesce(place.error_code, 'LM009'),
                   coalesce(place.error, format('it is marked as part of the fleet %s', place.fleet))
            INTO failure.server, failure.database, failure.standing, failure.error_code, failure.error;
            RETURN NEXT failure;
        ELSIF place.standing <> 'unclaimed' OR NOT eventloom_router._looks_dedicated(place.dbname)
              OR left(place.dbname, -12) = eventloom_router._dedicated_prefix(tenant) THEN
            RETURN QUERY SELECT * FROM eventloom_router._read_copies(place, coalesce(tenant, place.dedicated_to));
        END IF;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._describe(copy eventloom_router._copy) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat('database "' || copy.database || '" on ', format('server "%s"', copy.server))
$$;

-- The same, for an act that the tenant's having a copy elsewhere would forbid. What does not answer is passed over only if
-- the router has missed nothing, and records nothing of the tenant there.
CREATE OR REPLACE FUNCTION eventloom_router._all_copies(tenant text, among text[] DEFAULT NULL) RETURNS eventloom_router._copy[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    copies eventloom_router._copy[] := ARRAY(SELECT c FROM eventloom_router._copies(tenant, among) c);
    failure eventloom_router._copy;
BEGIN
    FOR failure IN SELECT * FROM unnest(copies) c WHERE c.error IS NOT NULL LOOP
        IF among IS NOT NULL OR NOT eventloom_router._is_current() OR EXISTS (
            SELECT FROM eventloom_router.databases d
            WHERE d.server = failure.server AND (d.database = failure.database) IS NOT FALSE
              AND d.database IN (SELECT p.database FROM eventloom_router.placements p WHERE p.tenant = tenant
                                 UNION ALL SELECT o.database FROM eventloom_router.old_copies o WHERE o.tenant = tenant))
        THEN
            RAISE USING ERRCODE = failure.error_code,
                MESSAGE = format('%s may hold %s, and could not be asked: %s', eventloom_router._describe(failure),
                                 coalesce('tenant "' || tenant || '"', 'the same tenants'), failure.error),
                HINT = 'Call again when it answers. After a restore or a failover, also call eventloom_router.reconcile().';
        END IF;
        RAISE WARNING '% could not be asked', eventloom_router._describe(failure) USING DETAIL = failure.error;
    END LOOP;
    RETURN ARRAY(SELECT c FROM unnest(copies) c WHERE c.error IS NULL);
END
$$;

-- The copies that claim to be the tenant: a live one, a move's fenced source, or its target once the source has handed
-- over. Several are a conflict.
CREATE OR REPLACE FUNCTION eventloom_router._true_copies(copies eventloom_router._copy[]) RETURNS eventloom_router._copy[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT c FROM unnest(copies) c
                 WHERE c.live OR c.state = 'moved' AND (c.phase = 'fenced' OR c.phase = 'ready' AND EXISTS (
                           SELECT FROM unnest(copies) s WHERE (s.move_id, s.phase) = (c.move_id, 'handed_over')))
                 ORDER BY c.database)
$$;

-- The fenced copies that have more events than the true one, which did not come from them. Its database may have been
-- restored from a backup. A move between the two, or keep_copy, gives both one move id; 0.1.0 recorded none.
CREATE OR REPLACE FUNCTION eventloom_router._longer_copies(home eventloom_router._copy, copies eventloom_router._copy[])
    RETURNS eventloom_router._copy[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT c FROM unnest(copies) c
                 WHERE c.state = 'moved' AND c.head > home.head
                   AND (c.move_id IS DISTINCT FROM home.move_id OR home.move_id IS NULL AND home.head = 0)
                 ORDER BY c.head DESC, c.database)
$$;

-- Raises an error that names the copies. `refusal` says what cannot be done.
CREATE OR REPLACE FUNCTION eventloom_router._refuse_stale(refusal text, copies eventloom_router._copy[], code text DEFAULT 'LM009')
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE USING ERRCODE = code, MESSAGE = refusal,
        DETAIL = coalesce((SELECT string_agg(format('In %s it is %s.', eventloom_router._describe(c), coalesce(c.state, 'absent')), ' ')
                           FROM unnest(copies) c), 'No database that was asked has it.'),
        HINT = 'The router''s records may be out of date. Call eventloom_router.reconcile().';
END
$$;

-- Refuses an act that would open the placed copy while the tenant lives elsewhere.
CREATE OR REPLACE FUNCTION eventloom_router._require_no_rival(
    placement eventloom_router.placements, copies eventloom_router._copy[], act text
) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._refuse_stale(format('tenant "%s" cannot be %s: it lives in another database', placement.tenant, act), homes)
    FROM eventloom_router._true_copies(ARRAY(SELECT c FROM unnest(copies) c WHERE c.standing <> 'unclaimed')) homes
    WHERE EXISTS (SELECT FROM unnest(homes) h WHERE h.database <> placement.database)
$$;
