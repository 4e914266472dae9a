-- New shards and tenants. A placement is committed before anything is made for it, so that a
-- rerun finds it. Procedures that commit can be neither SECURITY DEFINER nor pin search_path.

-- A step acts in another database, where a rollback here undoes nothing, so what it acts on must be committed.
-- The procedures see to that with COMMIT. Administrators can call the steps without them.
CREATE OR REPLACE FUNCTION eventloom_router._require_own_transaction() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        RAISE active_sql_transaction USING
            MESSAGE = 'a step of the router''s administration cannot follow a write in the same transaction',
            HINT = 'Call the public procedure, outside a transaction block.';
    END IF;
END
$$;

-- Raises LM005 unless the tenant is placed. The lock keeps other administration of the tenant waiting.
CREATE OR REPLACE FUNCTION eventloom_router._lock_placement(tenant text, states text[] DEFAULT '{placed}')
    RETURNS eventloom_router.placements
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._require_read_committed('the router''s administration');
    SELECT * INTO placement FROM eventloom_router.placements p WHERE p.tenant = _lock_placement.tenant FOR UPDATE;
    IF (placement.state = ANY (states)) IS NOT TRUE THEN
        PERFORM eventloom_router._refuse_unplaced(tenant, placement.state);
    END IF;
    RETURN placement;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._refuse_unplaced(tenant text, state text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE SQLSTATE 'LM005' USING
        MESSAGE = format('tenant "%s" is not active: it is %s', tenant, coalesce(state, 'not placed in any database')),
        HINT = CASE state WHEN 'deleting' THEN 'An administrator can finish that with eventloom_router.delete_tenant().'
                          ELSE 'An administrator can call eventloom_router.create_tenant() or provision_tenant().' END;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._place(tenant text, database text, state text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.tenants VALUES (tenant, 'moved') ON CONFLICT DO NOTHING;
    PERFORM eventloom._require_state(tenant, eventloom._states('grant'));
    INSERT INTO eventloom_router.placements SELECT tenant, database, state
    WHERE EXISTS (SELECT FROM eventloom.tenants t WHERE t.tenant = tenant AND t.state = 'moved')
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RAISE unique_violation USING MESSAGE = format('tenant "%s" exists already in another database', tenant);
    END IF;
    PERFORM eventloom._audit('place_tenant', tenant, jsonb_build_object('database', database));
END
$$;

-- For a tenant that lives in the database. The router may have deleted it since, and it was imported again.
CREATE OR REPLACE FUNCTION eventloom_router._place_existing(tenant text, database text, state text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._receive_tenant(t.tenant, 'moved', 'place_tenant') FROM eventloom.tenants t
    WHERE t.tenant = _place_existing.tenant AND t.state = 'deleted';
    SELECT eventloom_router._place(tenant, database, state);
$$;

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

-- Refuses to place a tenant that any database has. Only a live copy in `allowed`, which are recorded databases, is no
-- obstacle: that database is returned. Nor is a tombstone, or an old copy that the router knows of.
CREATE OR REPLACE FUNCTION eventloom_router._check_absent(tenant text, copies eventloom_router._copy[], allowed text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    homes eventloom_router._copy[] := eventloom_router._true_copies(copies);
    home eventloom_router._copy := homes[1];
BEGIN
    IF cardinality(homes) = 1 AND home.live AND home.standing = 'known' AND home.database = ANY (allowed) THEN
        RETURN home.database;
    ELSIF cardinality(homes) > 0 OR EXISTS (
        SELECT FROM unnest(copies) c
        WHERE c.has_data AND c.state IS NOT NULL
          AND NOT EXISTS (SELECT FROM eventloom_router.old_copies o WHERE (o.tenant, o.database) = (tenant, c.database)))
    THEN
        PERFORM eventloom_router._refuse_stale(format('tenant "%s" exists already', tenant), copies, '23505');
    END IF;
    RETURN NULL;
END
$$;

-- The same for a tenant that is to be created, which a tombstone forbids too.
CREATE OR REPLACE FUNCTION eventloom_router._check_new_tenant(tenant text, allowed text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    copies eventloom_router._copy[] := eventloom_router._all_copies(tenant);
BEGIN
    IF eventloom_router._true_copies(copies) = '{}' AND EXISTS (SELECT FROM unnest(copies) c WHERE c.state = 'deleted') THEN
        RAISE SQLSTATE 'LM005' USING MESSAGE = format('tenant "%s" is not active: it is deleted', tenant);
    END IF;
    RETURN eventloom_router._check_absent(tenant, copies, allowed);
END
$$;

-- The least filled of the shards in use. Those in `avoid` come last.
CREATE OR REPLACE FUNCTION eventloom_router._default_shard(avoid text[] DEFAULT '{}') RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom_router._require_shard(coalesce(
        (SELECT s.shard FROM eventloom_router.shards s
         ORDER BY eventloom_router._is_draining(s.shard), s.shard = ANY (avoid), s.tenants = 0, s.tenants, s.shard LIMIT 1), '?'))
$$;

-- On a shard, which is chosen if NULL; or, given a server, in a database of its own.
CREATE OR REPLACE FUNCTION eventloom_router._reserve_tenant(tenant text, dedicated boolean, place text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placed eventloom_router.databases;
    home text;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_given(dedicated, 'dedicated');
    SELECT d.* INTO placed FROM eventloom_router.placements p JOIN eventloom_router.databases d USING (database)
    WHERE p.tenant = tenant;
    IF FOUND THEN
        IF (placed.dedicated_to IS NOT NULL) <> dedicated
           OR place <> (CASE WHEN dedicated THEN placed.server ELSE placed.database END) THEN
            RAISE unique_violation USING
                MESSAGE = format('tenant "%s" exists already, in database "%s"', tenant, placed.database),
                HINT = 'eventloom_router.move_tenant() changes its place.';
        END IF;
        PERFORM eventloom_router._check_new_tenant(tenant, ARRAY[placed.database])
        FROM eventloom_router.placements p WHERE p.tenant = tenant AND p.state = 'provisioning';
    ELSIF dedicated THEN
        PERFORM eventloom._check_name(place, 'server', 63), eventloom_router._check_new_tenant(tenant, '{}');
        PERFORM eventloom_router._place(tenant, eventloom_router._reserve_database(tenant, place), 'provisioning');
    ELSE
        PERFORM eventloom_router._require_shard(place) WHERE place IS NOT NULL;
        home := eventloom_router._check_new_tenant(tenant, ARRAY(
            SELECT d.database FROM eventloom_router.databases d WHERE d.dedicated_to IS NULL AND (d.database = place) IS NOT FALSE));
        IF home IS NOT NULL THEN
            PERFORM eventloom_router._place_existing(tenant, home, 'provisioning');
        ELSE
            place := coalesce(place, eventloom_router._default_shard());
            PERFORM eventloom_router._check_spread(tenant, place), eventloom_router._place(tenant, place, 'provisioning');
        END IF;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._finish_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements;
BEGIN
    PERFORM eventloom_router._require_own_transaction();
    placement := eventloom_router._lock_placement(tenant, '{provisioning, placed}');
    IF placement.state = 'provisioning' THEN
        -- The databases were asked when it was reserved, but that may have been before a dump.
        PERFORM eventloom_router._check_new_tenant(tenant, ARRAY[placement.database]) WHERE NOT eventloom_router._is_current();
        PERFORM eventloom_router._prepare_database(d.database)
        FROM eventloom_router.databases d WHERE d.database = placement.database AND NOT d.prepared;
        -- A tenant that has been suspended there stays so. What is left of a discarded copy is used again.
        PERFORM eventloom_router._query(placement.database,
            format('SELECT eventloom.activate_tenant(tenant) FROM eventloom.tenants WHERE tenant = %L AND state <> ''suspended''', tenant),
            after => ARRAY[
                format('SELECT eventloom.create_tenant(%1$L) WHERE NOT EXISTS (SELECT FROM eventloom.tenants WHERE tenant = %1$L)', tenant),
                format('SELECT eventloom._set_state(tenant, ''provisioning'', ''create_tenant'') FROM eventloom.tenants
                        WHERE tenant = %1$L AND state = ''moved'' AND NOT EXISTS (SELECT FROM eventloom.events WHERE tenant = %1$L)', tenant)]);
        UPDATE eventloom_router.placements p SET state = 'placed' WHERE p.tenant = tenant;
    END IF;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom_router.create_tenant(tenant text, shard text DEFAULT NULL)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom_router._reserve_tenant(tenant, false, shard);
    COMMIT;
    PERFORM eventloom_router._finish_tenant(tenant);
END
$$;
COMMENT ON PROCEDURE eventloom_router.create_tenant IS
    'Adds a tenant in shared tables, by default on the least filled of the shards in use. It can be run again.';

CREATE OR REPLACE PROCEDURE eventloom_router.provision_tenant(tenant text, server text)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom_router._reserve_tenant(tenant, true, server);
    COMMIT;
    PERFORM eventloom_router._finish_tenant(tenant);
END
$$;
COMMENT ON PROCEDURE eventloom_router.provision_tenant IS
    'Adds a tenant in a new database of its own: creates, migrates, validates, activates. It can be run again.';
