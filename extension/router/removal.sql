-- Taking shards and servers out of the fleet. No database is dropped.

CREATE OR REPLACE FUNCTION eventloom_router._refuse_removal(what text, kind text, names text[], hint text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF names <> '{}' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('%s cannot be removed: it has %s %s', what, kind, eventloom_router._some_of(names)), HINT = hint;
    END IF;
END
$$;

-- Ends a move of which one side is lost. The tenant lives on if the other side has it, or has been handed it.
CREATE OR REPLACE FUNCTION eventloom_router._end_broken_move(move eventloom_router.moves, survivor text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    switched CONSTANT boolean := move.phase IN ('activating', 'finishing');
    copy eventloom_router._copy;
BEGIN
    SELECT c.* INTO copy FROM unnest(eventloom_router._all_copies(move.tenant, ARRAY[survivor])) c;
    IF survivor = move.source AND NOT switched AND (copy.move_id, copy.phase) IS DISTINCT FROM (move.move_id, 'handed_over') THEN
        PERFORM eventloom_router._roll_back(move);
        RETURN;
    ELSIF survivor = move.target AND move.phase = 'activating' THEN
        PERFORM eventloom_router._activate(move);
    ELSIF copy.live THEN
        UPDATE eventloom_router.placements p SET database = survivor WHERE p.tenant = move.tenant;
    ELSE
        -- A target that was ready is whole, so it is left for keep_copy to open.
        PERFORM eventloom_router._call(survivor, CASE copy.phase WHEN 'ready' THEN '_drop_replication' ELSE '_abandon_copy' END, move.tenant)
        WHERE copy.move_id IS NOT NULL;
        INSERT INTO eventloom_router.old_copies VALUES (move.tenant, survivor) ON CONFLICT DO NOTHING;
        -- A source may have handed over before the placement followed.
        UPDATE eventloom_router.placements p SET database = move.target WHERE p.tenant = move.tenant AND survivor = move.source;
    END IF;
    PERFORM eventloom_router._tidy(move, survivor) WHERE copy.move_id IS NOT NULL;
END
$$;

-- Forgets databases that cannot be asked, and returns the tenants that lived in them.
CREATE OR REPLACE FUNCTION eventloom_router._write_off(databases text[]) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    placement eventloom_router.placements;
BEGIN
    -- Rolling a move back then does not wait for its target.
    UPDATE eventloom_router.databases d SET prepared = false WHERE d.database = ANY (databases);
    PERFORM FROM eventloom_router.placements p
    WHERE p.database = ANY (databases) OR p.tenant IN (SELECT m.tenant FROM eventloom_router.moves m WHERE ARRAY[m.source, m.target] && databases)
    ORDER BY p.tenant FOR UPDATE;

    PERFORM eventloom_router._end_broken_move(m, CASE WHEN m.source = ANY (databases) THEN m.target ELSE m.source END)
    FROM eventloom_router.moves m WHERE (m.source = ANY (databases)) <> (m.target = ANY (databases));
    DELETE FROM eventloom_router.moves m WHERE ARRAY[m.source, m.target] && databases;

    FOR placement IN DELETE FROM eventloom_router.placements p WHERE p.database = ANY (databases) RETURNING * LOOP
        PERFORM eventloom._audit('lose_tenant', placement.tenant, jsonb_build_object('database', placement.database));
        RETURN NEXT placement.tenant;
    END LOOP;
    DELETE FROM eventloom_router.old_copies c WHERE c.database = ANY (databases);
    PERFORM eventloom_router._forget_database(d) FROM unnest(databases) d;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.remove_shard(shard text, lost boolean DEFAULT false) RETURNS TABLE (lost_tenant text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    what CONSTANT text := format('shard "%s"', shard);
    if_lost CONSTANT text := CASE WHEN lost THEN ' Its database is not lost.' ELSE ' If the database has been dropped, pass lost => true.' END;
    removed eventloom_router.databases;
    place eventloom_router._server_database;
    copies eventloom_router._copy[];
BEGIN
    PERFORM eventloom._check_given(lost, 'lost'), eventloom_router._require_shard(shard);
    PERFORM eventloom_router._lock_server(d.server) FROM eventloom_router.databases d WHERE d.database = shard;
    LOCK eventloom_router.migrations IN SHARE MODE;
    removed := eventloom_router._lock_shard(shard);

    SELECT s.* INTO place FROM eventloom_router._server_databases(ARRAY[removed.server]) s
    WHERE s.standing = 'unreachable' OR s.dbname = removed.dbname;
    IF place.standing = 'unreachable' THEN
        RAISE USING ERRCODE = place.error_code,
            MESSAGE = format('%s cannot be removed: server "%s" could not be asked: %s', what, removed.server, place.error),
            HINT = 'If the server is gone for good, a superuser can call eventloom_router.remove_server() with lost => true.';
    ELSIF place.standing = 'known' THEN
        copies := eventloom_router._all_copies(NULL, ARRAY[shard]);
    END IF;

    IF place.standing = 'known' OR NOT lost THEN
        PERFORM eventloom_router._refuse_removal(what, 'unfinished moves of',
            ARRAY(SELECT m.tenant FROM eventloom_router.moves m WHERE shard IN (m.source, m.target)
                  UNION SELECT c.tenant FROM unnest(copies) c WHERE c.phase IN ('sending', 'fenced', 'receiving', 'ready')),
            'Finish or abort them.' || if_lost);
        PERFORM eventloom_router._refuse_removal(what, 'the tenants',
            ARRAY(SELECT p.tenant FROM eventloom_router.placements p WHERE p.database = shard
                  UNION SELECT c.tenant FROM unnest(copies) c WHERE c.live),
            'Call eventloom_router.drain_shard().' || if_lost);
        PERFORM eventloom_router._refuse_removal(what, 'old copies of', ARRAY(SELECT c.tenant FROM unnest(copies) c WHERE c.has_data),
            'Call eventloom_router.delete_old_copies() for each, after reconcile() if the router does not list them.');
    END IF;

    PERFORM eventloom_router._warn_irreversible('remove_shard');
    PERFORM eventloom_router._drop_database(shard) WHERE place.standing = 'known';
    RETURN QUERY SELECT t FROM eventloom_router._write_off(ARRAY[shard]) t ORDER BY t COLLATE "C";
    PERFORM eventloom._audit('remove_shard', NULL, jsonb_build_object('shard', shard, 'server', removed.server, 'dbname', removed.dbname));
END
$$;
COMMENT ON FUNCTION eventloom_router.remove_shard IS
    'Takes an empty shard out of the fleet, and leaves its database. With lost, also one whose database no longer exists.';

CREATE OR REPLACE FUNCTION eventloom_router.remove_server(server text, lost boolean DEFAULT false) RETURNS TABLE (lost_tenant text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    what CONSTANT text := format('server "%s"', server);
    recorded text[];
    places eventloom_router._server_database[];
    unreachable boolean;
BEGIN
    PERFORM eventloom._check_given(lost, 'lost'), eventloom_router._lock_server(server);
    LOCK eventloom_router.migrations IN SHARE MODE;
    recorded := ARRAY(SELECT d.database FROM eventloom_router.databases d WHERE d.server = server ORDER BY 1 FOR UPDATE);
    places := ARRAY(SELECT s FROM eventloom_router._server_databases(ARRAY[server]) s);
    unreachable := (places[1].standing = 'unreachable') IS TRUE;

    IF unreachable AND NOT lost THEN
        RAISE USING ERRCODE = places[1].error_code,
            MESSAGE = format('%s cannot be removed: it could not be asked: %s', what, places[1].error),
            HINT = 'If it is gone for good, pass lost => true.';
    ELSIF NOT unreachable THEN
        -- A server that was set up anew answers, and has none of its databases.
        PERFORM eventloom_router._refuse_removal(what, 'the databases',
            ARRAY(SELECT p.database FROM unnest(places) p WHERE p.database = ANY (recorded) AND (p.standing = 'known' OR NOT lost)),
            'Move or delete their tenants, delete the old copies, and call eventloom_router.remove_shard() for each shard.');
        -- Another foreign server may lead to the same server, and have them recorded.
        PERFORM eventloom_router._refuse_removal(what, 'the unrecorded databases',
            ARRAY(SELECT p.dbname FROM unnest(places) p WHERE p.standing = 'found'
                  AND (p.database, p.dbname) NOT IN (SELECT d.database, d.dbname FROM eventloom_router.databases d)),
            'Call eventloom_router.reconcile().');
    END IF;

    PERFORM eventloom_router._warn_irreversible('remove_server') WHERE recorded <> '{}';
    RETURN QUERY SELECT t FROM eventloom_router._write_off(recorded) t ORDER BY t COLLATE "C";
    DELETE FROM eventloom_router.servers s WHERE s.server = server;
    PERFORM eventloom._audit('remove_server', NULL, jsonb_build_object('server', server, 'lost', recorded));
END
$$;
COMMENT ON FUNCTION eventloom_router.remove_server IS
    'Takes a server without databases out of the fleet. With lost, also one that is gone, and returns the tenants that it had.';
