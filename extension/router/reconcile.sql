-- Rebuilding the router's records from the servers. Each part returns rows of the report.

CREATE TYPE eventloom_router.finding AS (kind text, name text, outcome text, detail text);
COMMENT ON TYPE eventloom_router.finding IS 'Something that reconcile changed, or had to leave.';

-- Takes the fleets and the unmarked databases that the operator names. An empty router also takes the one fleet that a
-- routing database of its own name has left.
CREATE OR REPLACE FUNCTION eventloom_router._adopt(adopt text[]) RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    empty boolean := NOT EXISTS (SELECT FROM eventloom_router.databases);
    places eventloom_router._server_database[];
    place eventloom_router._server_database;
    fleets text[];
    unknown text;
BEGIN
    IF adopt = '{}' AND NOT empty THEN
        RETURN;
    END IF;
    places := ARRAY(SELECT s FROM eventloom_router._server_databases() s);
    SELECT min(a) INTO unknown FROM unnest(adopt) a
    WHERE NOT EXISTS (SELECT FROM unnest(places) p WHERE a IN (p.fleet, p.server || '/' || p.dbname));
    IF unknown IS NOT NULL THEN
        RAISE undefined_object USING MESSAGE = format('no server that answers has a fleet or a router''s database "%s"', unknown),
            HINT = 'Pass names that reconcile() reports as unclaimed.';
    END IF;

    IF empty AND NOT EXISTS (SELECT FROM unnest(places) p WHERE p.standing = 'found') THEN
        fleets := ARRAY(SELECT DISTINCT p.fleet FROM unnest(places) p
                        WHERE p.router IS NOT NULL AND (p.fleet = ANY (adopt) OR adopt = '{}' AND p.router = current_database()));
        IF cardinality(fleets) = 1 THEN
            UPDATE eventloom_router.fleet SET id = fleets[1]::uuid;
            RETURN NEXT ('fleet'::text, fleets[1], 'added'::text, 'this router now serves it'::text);
        END IF;
    END IF;
    UPDATE eventloom_router.fleet SET predates_marks = true
    WHERE empty AND EXISTS (SELECT FROM unnest(places) p WHERE p.standing = 'foreign' AND p.fleet IS NULL);

    FOR place IN SELECT * FROM unnest(places) p
                 WHERE p.standing IN ('taken', 'unclaimed', 'foreign') AND ARRAY[p.fleet, p.server || '/' || p.dbname] && adopt LOOP
        IF place.fleet IS NULL AND eventloom_router._looks_dedicated(place.dbname) THEN
            SELECT min(c.tenant) INTO place.dedicated_to FROM eventloom_router._read_copies(place, NULL) c
            WHERE eventloom_router._dedicated_prefix(c.tenant) = left(place.dbname, -12);
            IF place.dedicated_to IS NULL THEN
                RETURN NEXT ('database'::text, place.database, 'conflict'::text, 'its tenant could not be read from it'::text);
                CONTINUE;
            END IF;
        END IF;
        PERFORM eventloom_router._mark_database(place.server, place.dbname, place.database, place.dedicated_to);
    END LOOP;
END
$$;

-- Records the databases that have our mark, and marks those that are recorded.
CREATE OR REPLACE FUNCTION eventloom_router._reconcile_databases(places eventloom_router._server_database[])
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id text := (SELECT f.id FROM eventloom_router.fleet f);
    place eventloom_router._server_database;
    finding eventloom_router.finding;
BEGIN
    FOR place IN SELECT * FROM unnest(places) p WHERE p.standing IN ('known', 'found') ORDER BY p.database LOOP
        finding := ('database', place.database, NULL, format('"%s" on server "%s"', place.dbname, place.server));
        IF place.standing = 'found' THEN
            INSERT INTO eventloom_router.databases AS d VALUES (place.database, place.server, place.dbname, place.dedicated_to)
            ON CONFLICT (database) DO UPDATE SET (server, dbname, prepared) = (excluded.server, excluded.dbname, false)
            WHERE (d.server, d.dbname) IN (SELECT p.server, p.dbname FROM unnest(places) p WHERE p.standing IN ('missing', 'released'));
            IF NOT FOUND THEN
                RETURN QUERY SELECT finding.kind, finding.name, 'conflict', finding.detail || ' has the name of another database'
                WHERE NOT EXISTS (SELECT FROM eventloom_router.databases d WHERE (d.server, d.dbname) = (place.server, place.dbname));
                CONTINUE;
            END IF;
            finding.outcome := 'added';
        END IF;

        -- One that has tenants was prepared once, so it has lost its rights.
        IF NOT place.prepared AND (EXISTS (SELECT FROM eventloom_router.databases d WHERE d.database = place.database AND d.prepared)
                                   OR EXISTS (SELECT FROM eventloom_router._read_copies(place, NULL) c WHERE c.state IS NOT NULL)) THEN
            PERFORM eventloom_router._command_server(place.server, array_to_string(eventloom_router._access_commands(place.database), '; '));
            place.prepared := true;
            finding.outcome := coalesce(finding.outcome, 'changed');
            finding.detail := finding.detail || ' has its rights to connect again';
        END IF;

        UPDATE eventloom_router.databases d SET prepared = true WHERE d.database = place.database AND place.prepared AND NOT d.prepared;
        IF FOUND THEN
            PERFORM eventloom_router._define_cluster(place.database);
            finding.outcome := coalesce(finding.outcome, 'changed');
        END IF;
        IF (place.fleet, place.router) IS DISTINCT FROM (id, current_database()::text) THEN
            PERFORM eventloom_router._mark_database(place.server, place.dbname, place.database, place.dedicated_to);
            IF finding.outcome IS NULL AND place.fleet IS DISTINCT FROM id THEN
                finding.outcome := 'changed';
                finding.detail := finding.detail || ' is now marked';
            END IF;
        END IF;
        IF finding.outcome IS NOT NULL THEN
            RETURN NEXT finding;
        END IF;
    END LOOP;

    RETURN QUERY
    SELECT CASE WHEN p.fleet IS NULL THEN 'database' ELSE 'fleet' END, coalesce(p.fleet, p.server || '/' || p.dbname), 'unclaimed',
           CASE WHEN p.fleet IS NULL THEN 'a router of version 0.1.0 made it'
                ELSE format('%s databases of the routing database "%s"', count(*), min(p.router)) END
    FROM unnest(places) p
    WHERE p.standing = 'unclaimed' OR p.standing = 'foreign' AND NOT EXISTS (SELECT FROM eventloom_router.databases)
    GROUP BY p.fleet, 2 ORDER BY 1, 2;
END
$$;

-- Forgets the databases that are gone, once no tenant needs them.
CREATE OR REPLACE FUNCTION eventloom_router._reconcile_missing(places eventloom_router._server_database[])
    RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gone text;
BEGIN
    FOR gone IN
        SELECT d.database FROM eventloom_router.databases d JOIN unnest(places) p USING (database, server, dbname)
        WHERE p.standing IN ('missing', 'released') ORDER BY 1 FOR UPDATE OF d SKIP LOCKED
    LOOP
        CONTINUE WHEN gone IN (SELECT p.database FROM eventloom_router.placements p WHERE p.database = gone
                               UNION ALL SELECT o.database FROM eventloom_router.old_copies o
                               UNION ALL SELECT unnest(ARRAY[m.source, m.target]) FROM eventloom_router.moves m);
        PERFORM eventloom_router._forget_database(gone);
        RETURN NEXT ('database'::text, gone, 'removed'::text, 'it has been dropped or taken out of the fleet'::text);
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.reconcile(adopt text[] DEFAULT '{}') RETURNS SETOF eventloom_router.finding
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    places eventloom_router._server_database[];
    findings eventloom_router.finding[];
    settled text[];
    answering text[];
BEGIN
    PERFORM eventloom._check_given(adopt, 'adopt'), eventloom._require_read_committed('reconcile');
    PERFORM eventloom._check_name(a, 'adopt', 128) FROM unnest(adopt) a;
    PERFORM eventloom_router._warn_irreversible('reconcile'), eventloom_router._found_fleet();
    PERFORM FROM eventloom_router.fleet FOR UPDATE;

    findings := ARRAY(SELECT f FROM eventloom_router._adopt(adopt) f);
    -- A database that is being prepared has its row locked. It is left alone, as is one that is recorded after this.
    settled := ARRAY(SELECT d.database FROM eventloom_router.databases d WHERE NOT d.prepared FOR NO KEY UPDATE SKIP LOCKED)
               || ARRAY(SELECT d.database FROM eventloom_router.databases d WHERE d.prepared);
    places := ARRAY(SELECT s FROM eventloom_router._server_databases() s
                    WHERE s.standing NOT IN ('known', 'missing') OR s.database IN (SELECT unnest(settled)));
    findings := findings || ARRAY(SELECT f FROM eventloom_router._reconcile_databases(places) f);
    findings := findings || ARRAY(SELECT f FROM eventloom_router._reconcile_migrations(ARRAY(
        SELECT d.database FROM eventloom_router.databases d JOIN unnest(places) p USING (server, dbname)
        WHERE d.prepared AND p.standing IN ('known', 'found'))) f);
    findings := findings || ARRAY(SELECT f FROM eventloom_router._reconcile_tenants() f);
    findings := findings || ARRAY(SELECT f FROM eventloom_router._reconcile_missing(places) f);
    answering := ARRAY(SELECT p.database FROM unnest(places) p WHERE p.standing IN ('known', 'found')
                       EXCEPT SELECT f.name FROM unnest(findings) f WHERE f.kind = 'database' AND f.outcome IN ('unreachable', 'conflict'));
    findings := findings || ARRAY(SELECT f FROM eventloom_router._undone_erasures(answering) f)
                         || ARRAY(SELECT f FROM eventloom_router._undone_redactions(answering) f);

    PERFORM eventloom._audit('reconcile', CASE WHEN f.kind IN ('placement', 'move', 'old copy', 'decision', 'replication') THEN f.name END, to_jsonb(f))
    FROM unnest(findings) f WHERE f.outcome IN ('added', 'changed', 'removed');
    UPDATE eventloom_router.fleet SET incarnation = eventloom_router._incarnation(), reconciled_at = clock_timestamp()
    WHERE NOT EXISTS (SELECT FROM unnest(findings) f
                      WHERE f.kind <> 'migration' AND f.outcome IN ('unreachable', 'conflict', 'busy')
                         OR f.outcome = 'unclaimed' AND (f.kind = 'database' OR NOT EXISTS (SELECT FROM eventloom_router.databases)));
    RETURN QUERY SELECT * FROM unnest(findings);
END
$$;
COMMENT ON FUNCTION eventloom_router.reconcile IS
    'Rebuilds the router''s records from the servers. Returns what it changed, and what it had to leave. It can be run again.';
