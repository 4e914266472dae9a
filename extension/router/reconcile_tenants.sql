-- Reconciling tenants: which copy is the tenant, which move is under way, and what is left over.

-- Makes the router's placement this one. The caller holds the lock on any that exists.
CREATE OR REPLACE FUNCTION eventloom_router._correct_placement(tenant text, database text, state text)
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was eventloom_router.placements := (SELECT p FROM eventloom_router.placements p WHERE p.tenant = tenant);
BEGIN
    IF was.tenant IS NULL THEN
        PERFORM eventloom_router._place_existing(tenant, database, state);
        RETURN NEXT ('placement'::text, tenant, 'added'::text, format('%s in "%s"', state, database));
    ELSIF (was.database, was.state) <> (database, state) THEN
        UPDATE eventloom_router.placements p SET (database, state) = (database, state) WHERE p.tenant = tenant;
        RETURN NEXT ('placement'::text, tenant, 'changed'::text, format('%s in "%s", not %s in "%s"', state, database, was.state, was.database));
    END IF;
END
$$;

-- Makes the router's move the one that the true copy is part of, if any.
CREATE OR REPLACE FUNCTION eventloom_router._correct_move(tenant text, home eventloom_router._copy, copies eventloom_router._copy[])
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was eventloom_router.moves := (SELECT m FROM eventloom_router.moves m WHERE m.tenant = tenant);
    phase text := CASE home.phase WHEN 'sending' THEN 'preparing' WHEN 'fenced' THEN 'switching' WHEN 'ready' THEN 'activating' END;
    peer text := coalesce((SELECT min(c.database) FROM unnest(copies) c WHERE c.move_id = home.move_id AND c.database <> home.database), home.peer);
    source text := CASE phase WHEN 'activating' THEN peer ELSE home.database END;
    target text := CASE phase WHEN 'activating' THEN home.database ELSE peer END;
BEGIN
    IF phase IS NULL THEN
        -- The databases have no record of a move that has only just begun, nor of one by 0.1.0.
        IF was.source = home.database AND (was.move_id IS NULL OR was.phase = 'preparing' AND was.move_id IS DISTINCT FROM home.move_id
                                           AND NOT EXISTS (SELECT FROM unnest(copies) c WHERE c.move_id = was.move_id AND c.phase <> 'receiving')) THEN
            RETURN NEXT ('move'::text, tenant, 'unfinished'::text, format('to "%s": call move_tenant() or abort_move()', was.target));
        ELSIF (was.phase, was.move_id, home.phase) = ('finishing', home.move_id, 'opened') THEN
            RETURN NEXT ('move'::text, tenant, 'unfinished'::text, format('to "%s": call move_tenant()', was.target));
        ELSIF was.tenant IS NOT NULL THEN
            DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
            RETURN NEXT ('move'::text, tenant, 'removed'::text, format('the move to "%s" is over', was.target));
        END IF;
    ELSIF NOT EXISTS (SELECT FROM eventloom_router.databases d WHERE d.database = peer) THEN
        RETURN NEXT ('move'::text, tenant, 'conflict'::text, format('its target "%s" was not found: keep_copy() ends it', peer));
    ELSE
        IF (was.move_id = home.move_id AND (was.phase = phase OR phase = 'preparing' AND was.phase NOT IN ('activating', 'finishing'))) IS NOT TRUE THEN
            DELETE FROM eventloom_router.moves m WHERE m.tenant = tenant;
            INSERT INTO eventloom_router.moves (tenant, source, target, move_id, phase) VALUES (tenant, source, target, home.move_id, phase);
            RETURN NEXT ('move'::text, tenant, CASE WHEN was.tenant IS NULL THEN 'added' ELSE 'changed' END,
                         format('%s, from "%s" to "%s"', phase, source, target));
        END IF;
        RETURN NEXT ('move'::text, tenant, 'unfinished'::text,
                     format('to "%s": call move_tenant()%s', target, CASE WHEN phase <> 'activating' THEN ' or abort_move()' END));
    END IF;
END
$$;

-- Lists as old copies those that are not the tenant and not part of its move, and ends what replication they have left.
CREATE OR REPLACE FUNCTION eventloom_router._correct_old_copies(tenant text, copies eventloom_router._copy[], unasked text[])
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom_router.moves := (SELECT m FROM eventloom_router.moves m WHERE m.tenant = tenant);
    in_use text[] := array_remove(ARRAY[move.source, move.target, (SELECT p.database FROM eventloom_router.placements p
                                                                   WHERE p.tenant = tenant AND p.state <> 'deleting')], NULL);
    old text[] := ARRAY(SELECT c.database FROM unnest(copies) c WHERE c.has_data AND c.database <> ALL (in_use));
    copy eventloom_router._copy;
BEGIN
    RETURN QUERY
    WITH added AS (
        INSERT INTO eventloom_router.old_copies AS o SELECT tenant, d FROM unnest(old) d ON CONFLICT DO NOTHING RETURNING o.database
    ), removed AS (
        DELETE FROM eventloom_router.old_copies o WHERE o.tenant = tenant AND o.database <> ALL (old || unasked) RETURNING o.database
    )
    SELECT 'old copy', tenant, r.outcome, format('in "%s"', r.database) COLLATE "default"
    FROM (SELECT 'added', a.database FROM added a UNION ALL SELECT 'removed', r.database FROM removed r) r (outcome, database);

    -- Subscriptions go first, as they keep their slots busy.
    FOR copy IN SELECT * FROM unnest(copies) c
                WHERE c.replicating AND c.phase NOT IN ('sending', 'fenced') AND c.move_id IS DISTINCT FROM move.move_id
                ORDER BY c.phase IN ('handed_over', 'kept') LOOP
        PERFORM eventloom_router._end_leftovers(copy);
        RETURN NEXT ('replication'::text, tenant, 'removed'::text, format('what a move had left in "%s"', copy.database));
    END LOOP;
END
$$;

-- `unasked` are the recorded databases that did not answer. Unless `complete`, there may also be others.
CREATE OR REPLACE FUNCTION eventloom_router._reconcile_tenant(tenant text, copies eventloom_router._copy[], unasked text[], complete boolean)
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements := (SELECT p FROM eventloom_router.placements p WHERE p.tenant = tenant);
    homes eventloom_router._copy[] := eventloom_router._true_copies(copies);
    home eventloom_router._copy := homes[1];
    longer eventloom_router._copy := (eventloom_router._longer_copies(home, copies))[1];
    tombstone text := (SELECT min(c.database) FROM unnest(copies) c WHERE c.state = 'deleted');
    leftovers text := (SELECT string_agg(format('"%s"', c.database), ', ') FROM unnest(copies) c WHERE c.has_data AND c.state IS NOT NULL);
BEGIN
    IF cardinality(homes) > 1 THEN
        RETURN QUERY SELECT 'placement', tenant, 'conflict',
            format('it is live in %s: choose with keep_copy()', string_agg(format('"%s"', h.database), ' and ')) COLLATE "default" FROM unnest(homes) h;
        RETURN;
    ELSIF EXISTS (SELECT FROM unnest(copies) c WHERE c.standing <> 'known') THEN
        RETURN NEXT ('placement'::text, tenant, 'conflict'::text, 'it has a copy in a database that could not be recorded'::text);
        RETURN;
    ELSIF longer.tenant IS NOT NULL THEN
        RETURN NEXT ('placement'::text, tenant, 'conflict'::text,
                     format('it has %s events in "%s", and its fenced copy in "%s" has %s: choose with keep_copy()',
                            home.head, home.database, longer.database, longer.head));
        RETURN;
    ELSIF placement.database = ANY (unasked) OR home.tenant IS NULL AND NOT complete THEN
        RETURN;
    ELSIF home.tenant IS NOT NULL AND placement.tenant IS NULL AND eventloom_router._is_undeleted(home) THEN
        RETURN NEXT ('placement'::text, tenant, 'conflict'::text,
                     format('it was deleted, and is live in "%s" again: keep_copy() places it, to use it or to delete it again', home.database));
        RETURN;
    ELSIF home.tenant IS NOT NULL THEN
        RETURN QUERY SELECT * FROM eventloom_router._correct_placement(tenant, home.database,
            CASE WHEN (home.state, placement.state, placement.database) = ('provisioning', 'provisioning', home.database) THEN 'provisioning' ELSE 'placed' END);
    ELSIF placement.state = 'deleting' OR tombstone IS NOT NULL AND EXISTS (SELECT FROM unnest(copies) c WHERE c.has_data) THEN
        RETURN QUERY SELECT * FROM eventloom_router._correct_placement(tenant, coalesce(tombstone, placement.database), 'deleting')
                     WHERE placement.state IS DISTINCT FROM 'deleting';
        RETURN NEXT ('placement'::text, tenant, 'unfinished'::text, 'its deletion: call delete_tenant()'::text);
    ELSIF tombstone IS NOT NULL THEN
        INSERT INTO eventloom.tenants VALUES (tenant, 'moved') ON CONFLICT DO NOTHING;
        IF eventloom_router._bury(tenant) THEN
            RETURN NEXT ('placement'::text, tenant, 'removed'::text, format('it has been deleted in "%s"', tombstone));
        END IF;
    ELSIF placement.state = 'provisioning' AND leftovers IS NULL OR placement.tenant IS NULL AND leftovers IS NULL AND (copies[1]).has_data THEN
        RETURN QUERY SELECT * FROM eventloom_router._correct_placement(tenant, coalesce(placement.database, (copies[1]).database), 'provisioning');
        RETURN NEXT ('placement'::text, tenant, 'unfinished'::text, 'its creation: call create_tenant() or provision_tenant()'::text);
    ELSE
        RETURN QUERY SELECT 'placement', tenant, 'conflict',
            coalesce('it has no live copy: keep_copy() can open the one in ' || leftovers, 'no database has it: restore its database, or call delete_tenant()')
        WHERE placement.tenant IS NOT NULL OR leftovers IS NOT NULL;
        RETURN;
    END IF;

    RETURN QUERY SELECT * FROM eventloom_router._correct_move(tenant, home, copies);
    RETURN QUERY SELECT * FROM eventloom_router._correct_old_copies(tenant, copies, unasked);
    IF eventloom_router._share_decision(tenant, copies) THEN
        RETURN NEXT ('decision'::text, tenant, 'changed'::text, 'the router and the copies now have the same'::text);
    END IF;
END
$$;

-- The tenants whose records are not simply right, each with its copies.
CREATE OR REPLACE FUNCTION eventloom_router._doubtful_tenants(survey eventloom_router._copy[])
    RETURNS TABLE (tenant text, copies eventloom_router._copy[])
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH held AS (
        SELECT c.tenant, array_agg(c ORDER BY c.has_data DESC, c.database) AS copies,
               array_agg(c.database) FILTER (WHERE c.live) AS live,
               array_agg(c.database ORDER BY c.database) FILTER (WHERE c.has_data AND NOT c.live) AS old,
               bool_or(c.state = 'deleted') AS deleted,
               max(c.head) FILTER (WHERE c.state = 'moved') > min(c.head) FILTER (WHERE c.live) AS overtaken,
               bool_or(c.replicating OR c.phase IN ('sending', 'fenced') OR c.standing <> 'known'
                       OR (c.has_data OR c.state = 'deleted') AND c.state IS NOT NULL AND (c.phase IN ('receiving', 'ready')) IS NOT TRUE
                          AND (c.decision ->> 'decided_at')::timestamptz IS DISTINCT FROM d.decided_at) AS unsettled
        FROM unnest(survey) c LEFT JOIN eventloom.retention_decisions d USING (tenant)
        WHERE c.error IS NULL AND c.standing <> 'unclaimed' GROUP BY c.tenant
    )
    SELECT tenant, coalesce(h.copies, '{}')
    FROM held h
    FULL JOIN eventloom_router.placements p USING (tenant)
    LEFT JOIN eventloom.tenants t USING (tenant)
    LEFT JOIN eventloom_router.moves m USING (tenant)
    LEFT JOIN (SELECT o.tenant, array_agg(o.database ORDER BY o.database) AS old FROM eventloom_router.old_copies o GROUP BY 1) o USING (tenant)
    WHERE h.unsettled OR h.overtaken OR m.source IS NOT NULL OR h.old IS DISTINCT FROM o.old
       OR CASE WHEN p.state IS NULL THEN h.live IS NOT NULL OR h.deleted AND t.state IS DISTINCT FROM 'deleted'
               ELSE p.state <> 'placed' OR h.live IS DISTINCT FROM ARRAY[p.database] END
$$;

-- Whether the copies are as the router's record of a move expects them, so that move_tenant can carry it on.
CREATE OR REPLACE FUNCTION eventloom_router._is_moving(tenant text, copies eventloom_router._copy[]) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (
        SELECT FROM eventloom_router.moves m, eventloom_router._true_copies(copies) homes, unnest(homes) h
        WHERE m.tenant = _is_moving.tenant AND cardinality(homes) = 1 AND eventloom_router._longer_copies(h, copies) = '{}'
          AND CASE h.database
              WHEN m.source THEN m.phase NOT IN ('activating', 'finishing')
                                 AND (h.move_id = m.move_id OR (h.phase IN ('sending', 'fenced')) IS NOT TRUE)
              WHEN m.target THEN m.phase IN ('switching', 'activating', 'finishing') AND h.move_id IS NOT DISTINCT FROM m.move_id END)
$$;

-- The first survey finds the tenants to look at. The second is taken under their locks, so no administration of them is
-- half done. It waits for no lock, and takes none from a move that a router which has missed nothing is running.
CREATE OR REPLACE FUNCTION eventloom_router._reconcile_tenants() RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    survey eventloom_router._copy[] := ARRAY(SELECT c FROM eventloom_router._copies(NULL) c);
    is_current boolean := eventloom_router._is_current();
    moving text[];
    doubtful text[];
    locked text[];
    unasked text[];
    complete boolean;
    next record;
BEGIN
    SELECT array_agg(d.tenant) FILTER (WHERE d.running), array_agg(d.tenant) FILTER (WHERE NOT d.running) INTO moving, doubtful
    FROM (SELECT d.tenant, is_current AND eventloom_router._is_moving(d.tenant, d.copies) AS running
          FROM eventloom_router._doubtful_tenants(survey) d) d;
    RETURN QUERY SELECT 'move', m, 'unfinished', 'if nothing is running it, call move_tenant() or abort_move()' FROM unnest(moving) m;

    IF doubtful IS NOT NULL THEN
        locked := ARRAY(SELECT p.tenant FROM eventloom_router.placements p WHERE p.tenant IN (SELECT unnest(doubtful)) FOR UPDATE SKIP LOCKED);
        survey := ARRAY(SELECT c FROM eventloom_router._copies(NULL) c);
        complete := NOT EXISTS (SELECT FROM unnest(survey) c WHERE c.error IS NOT NULL);
        unasked := ARRAY(SELECT d.database FROM eventloom_router.databases d JOIN unnest(survey) c USING (server)
                         WHERE c.error IS NOT NULL AND (c.database = d.database) IS NOT FALSE);
        FOR next IN
            SELECT d.*, p.tenant IS NOT NULL AND l.tenant IS NULL AS busy
            FROM eventloom_router._doubtful_tenants(survey) d
            JOIN unnest(doubtful) first (tenant) USING (tenant)
            LEFT JOIN unnest(locked) l (tenant) USING (tenant)
            LEFT JOIN eventloom_router.placements p ON p.tenant = d.tenant
            ORDER BY d.tenant
        LOOP
            IF next.busy THEN
                RETURN NEXT ('placement'::text, next.tenant, 'busy'::text, 'other administration has it: call again'::text);
            ELSE
                RETURN QUERY SELECT * FROM eventloom_router._reconcile_tenant(next.tenant, next.copies, unasked, complete);
            END IF;
        END LOOP;
    END IF;

    RETURN QUERY SELECT CASE WHEN c.database IS NULL THEN 'server' ELSE 'database' END, coalesce(c.database, c.server) COLLATE "default",
                        CASE c.standing WHEN 'taken' THEN 'conflict' ELSE 'unreachable' END, c.error
                 FROM unnest(survey) c WHERE c.error IS NOT NULL;
END
$$;
