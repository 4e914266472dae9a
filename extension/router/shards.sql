-- Adding shards, and the gate before one more is put in use.

-- Refuses a database that the servers know as something else than this shard. An empty router joins the database's fleet.
CREATE OR REPLACE FUNCTION eventloom_router._check_new_shard(shard text, server text, dbname text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    place eventloom_router._server_database;
    same boolean;
BEGIN
    PERFORM eventloom_router._found_fleet();
    FOR place IN SELECT * FROM eventloom_router._server_databases(CASE WHEN eventloom_router._is_current() THEN ARRAY[server] END) LOOP
        same := (place.server, place.dbname) = (server, dbname);
        IF place.standing = 'unreachable' THEN
            RAISE USING ERRCODE = place.error_code, MESSAGE = format('server "%s" could not be asked: %s', place.server, place.error);
        ELSIF same AND place.dedicated_to IS NOT NULL OR NOT same AND place.standing = 'found' AND place.database = shard THEN
            RAISE unique_violation USING
                MESSAGE = format('database "%s" on server "%s" is in use already, as "%s"', place.dbname, place.server, place.database),
                HINT = 'If the router does not list it, call eventloom_router.reconcile().';
        ELSIF same AND place.standing = 'missing' AND EXISTS (SELECT FROM eventloom_router.placements p WHERE p.database = shard) THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('the database of shard "%s" is gone, and an empty one would not have its tenants', shard),
                HINT = 'Restore it, or call eventloom_router.reconcile().';
        ELSIF same AND place.standing IN ('taken', 'unclaimed', 'foreign') AND place.router IS NOT NULL THEN
            IF NOT EXISTS (SELECT FROM eventloom_router.databases) THEN
                UPDATE eventloom_router.fleet SET id = place.fleet::uuid, incarnation = NULL;
            ELSIF place.router <> current_database() THEN
                RAISE SQLSTATE 'LM009' USING
                    MESSAGE = format('database "%s" belongs to the router in database "%s"', dbname, place.router),
                    HINT = format('If that router is gone, call eventloom_router.reconcile(%L).', ARRAY[place.fleet]);
            END IF;
        END IF;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.add_shard(shard text, server text, dbname text DEFAULT NULL) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    newcomers text[];
    rival eventloom_router._copy;
BEGIN
    dbname := eventloom._check_name(coalesce(dbname, eventloom._check_name(shard, 'shard', 63)), 'dbname', 63);
    PERFORM eventloom._check_name(shard, 'shard', 63), eventloom_router._lock_server(server);
    PERFORM eventloom_router._check_new_shard(shard, server, dbname);
    INSERT INTO eventloom_router.databases VALUES (shard, server, dbname) ON CONFLICT DO NOTHING;
    IF NOT EXISTS (SELECT FROM eventloom_router.databases d
                   WHERE (d.database, d.server, d.dbname) = (shard, server, dbname) AND d.dedicated_to IS NULL) THEN
        RAISE unique_violation USING MESSAGE = format('the name "%s", or that database, is in use already', shard);
    END IF;

    -- Before a store is changed or marked, so that one which is refused stays as it was.
    newcomers := ARRAY(SELECT c.tenant FROM eventloom_router._copies(NULL, ARRAY[shard]) c
                       WHERE c.live AND NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE (p.tenant, p.database) = (c.tenant, shard)));
    IF newcomers <> '{}' THEN
        SELECT c.* INTO rival FROM unnest(eventloom_router._all_copies(NULL)) c
        WHERE c.tenant IN (SELECT unnest(newcomers)) AND c.standing <> 'unclaimed' AND c.database <> shard AND (c.live OR c.phase = 'fenced')
        LIMIT 1;
        rival.tenant := coalesce(rival.tenant, (SELECT min(p.tenant) FROM eventloom_router.placements p WHERE p.tenant IN (SELECT unnest(newcomers))));
        IF rival.tenant IS NOT NULL THEN
            PERFORM eventloom_router._refuse_stale(format('tenant "%s" exists already in another database', rival.tenant),
                                                   ARRAY(SELECT c FROM eventloom_router._copies(rival.tenant) c WHERE c.error IS NULL), '23505');
        END IF;
    END IF;

    PERFORM eventloom_router._warn_irreversible('add_shard'), eventloom_router._prepare_database(shard);
    PERFORM eventloom._audit('add_shard', NULL, jsonb_build_object('shard', shard, 'server', server, 'dbname', dbname));
    RETURN (SELECT count(*)
            FROM eventloom_router._query(shard,
                format('SELECT tenant FROM eventloom.tenants WHERE state = ANY (%L)', eventloom._states('write'))) t (name),
                LATERAL (SELECT eventloom_router._place_existing(t.name, shard, 'placed')
                         WHERE NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE (p.tenant, p.database) = (t.name, shard))) placed);
END
$$;
COMMENT ON FUNCTION eventloom_router.add_shard IS
    'Creates or adopts a database with shared tables. Returns how many tenants it found there and placed.';

CREATE OR REPLACE VIEW eventloom_router.shards WITH (security_invoker) AS
SELECT d.database AS shard, d.server, d.dbname,
       (SELECT count(*) FROM eventloom_router.placements p WHERE p.database = d.database) AS tenants
FROM eventloom_router.databases d WHERE d.dedicated_to IS NULL;
COMMENT ON VIEW eventloom_router.shards IS 'The databases with shared tables, and how many tenants each has.';

CREATE OR REPLACE FUNCTION eventloom_router._require_shard(shard text) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(shard, 'shard', 63);
    IF NOT EXISTS (SELECT FROM eventloom_router.shards s WHERE s.shard = _require_shard.shard) THEN
        RAISE undefined_object USING
            MESSAGE = format('there is no shard "%s"', shard), HINT = 'Call eventloom_router.add_shard().';
    END IF;
    RETURN shard;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.shard_readiness(shard text, shards integer) RETURNS eventloom.shard_report
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_populate_record(NULL::eventloom.shard_report, report::jsonb)
    FROM eventloom_router._query(eventloom_router._require_shard(shard),
                                 format('SELECT pg_catalog.to_jsonb(eventloom.shard_readiness(%L))', shards)) report
$$;
COMMENT ON FUNCTION eventloom_router.shard_readiness IS 'Runs eventloom.shard_readiness on a shard.';

-- Returns the verdict of a report on the shard that is from the last 24 hours and for enough shards.
CREATE OR REPLACE FUNCTION eventloom_router._require_report(shard text, shards bigint) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report jsonb := (SELECT q::jsonb FROM eventloom_router._query(shard, format(
        'SELECT pg_catalog.to_jsonb(r) FROM eventloom.shard_report r
         WHERE shards >= %L AND reported_at > pg_catalog.now() - interval ''24 hours''', shards)) q);
BEGIN
    IF report IS NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('spreading tenants over %s shards needs a current readiness report on shard "%s"', shards, shard),
            HINT = format('Run and read eventloom_router.shard_readiness(%L, %s). It is good for 24 hours.', shard, shards);
    END IF;
    RETURN report;
END
$$;

-- The gate for a tenant that goes to a shard, perhaps from another: it applies if that puts one more in use.
CREATE OR REPLACE FUNCTION eventloom_router._check_spread(tenant text, shard text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    source text := (SELECT p.database FROM eventloom_router.placements p WHERE p.tenant = tenant);
    in_use text[];
BEGIN
    PERFORM eventloom_router._require_open_shard(shard);
    IF NOT eventloom_router._is_draining(source) AND NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE p.database = shard) THEN
        in_use := ARRAY(SELECT s.shard FROM eventloom_router.shards s
                        WHERE s.tenants > (s.shard IS NOT DISTINCT FROM source)::int AND NOT eventloom_router._is_draining(s.shard)
                        ORDER BY s.shard IS DISTINCT FROM source, s.tenants DESC, s.shard);
        IF in_use <> '{}' THEN
            PERFORM eventloom_router._require_report(in_use[1], cardinality(in_use) + 1);
        END IF;
    END IF;
END
$$;

-- The least filled of the shards in use. Those in `avoid` come last.
CREATE OR REPLACE FUNCTION eventloom_router._default_shard(avoid text[] DEFAULT '{}') RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_shard(coalesce(
        (SELECT s.shard FROM eventloom_router.shards s
         ORDER BY eventloom_router._is_draining(s.shard), s.shard = ANY (avoid), s.tenants = 0, s.tenants, s.shard LIMIT 1), '?'))
$$;
