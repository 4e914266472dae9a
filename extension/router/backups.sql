-- Export and restore of a tenant, through the router.

-- A command that fails in a database whose schema is that of 0.1.0.
CREATE OR REPLACE FUNCTION eventloom_router._backup_check() RETURNS text
    LANGUAGE sql IMMUTABLE RETURN $command$DO $check$ BEGIN
        IF pg_catalog.to_regproc('eventloom.restore_tenant') IS NULL THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = pg_catalog.format('database "%s" can neither restore a tenant, nor export its rows and grants, nor redact',
                                            pg_catalog.current_database()),
                HINT = 'Run ALTER EXTENSION eventloom UPDATE there.';
        END IF;
    END $check$ $command$;

-- Returns the tenant's database. The audit there outlasts a rollback here, and the audit here outlasts that database.
CREATE OR REPLACE FUNCTION eventloom_router._begin_export(tenant text, options jsonb) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    database text := (eventloom_router._lock_placement(tenant)).database;
BEGIN
    PERFORM eventloom._audit('export_tenant', tenant, options || jsonb_build_object('database', database));
    RETURN database;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router.export_tenant(tenant text) RETURNS SETOF jsonb
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT record::jsonb
    FROM eventloom_router._query(eventloom_router._begin_export(tenant, '{}'),
                                 format('SELECT eventloom.export_tenant(%L)', tenant),
                                 after => ARRAY[eventloom_router._audit_command('export_tenant', tenant)]) record
$$;
COMMENT ON FUNCTION eventloom_router.export_tenant(text) IS 'Runs eventloom.export_tenant in the tenant''s database.';

-- Routed calls obey the grants of this database, which join the header as "router_grants".
CREATE OR REPLACE FUNCTION eventloom_router.export_tenant(
    tenant eventloom.identifier, protected_rows boolean DEFAULT false, grants boolean DEFAULT false
) RETURNS SETOF jsonb
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    record jsonb;
    change numeric;
BEGIN
    PERFORM eventloom._check_given(protected_rows, 'protected_rows'), eventloom._check_given(grants, 'grants');
    IF NOT (protected_rows OR grants) THEN
        RETURN QUERY SELECT * FROM eventloom_router.export_tenant(tenant::text);
        RETURN;
    END IF;
    FOR record IN
        SELECT r::jsonb FROM eventloom_router._query(
            eventloom_router._begin_export(tenant, jsonb_build_object('protected_rows', protected_rows, 'grants', grants)),
            format('SELECT eventloom.export_tenant(%L, %L, %L)', tenant, protected_rows, grants),
            after => ARRAY[eventloom_router._backup_check(), eventloom_router._audit_command('export_tenant', tenant)]) r
    LOOP
        IF grants AND record ->> 'kind' = 'header' THEN
            change := eventloom._digest(record);
            record := record || jsonb_build_object('router_grants', eventloom._grantees(tenant));
            change := eventloom._digest(record) - change;
        ELSIF grants AND record ->> 'kind' = 'trailer' THEN
            record := record || jsonb_build_object('checksum', ((record ->> 'checksum')::numeric + change)::text);
        END IF;
        RETURN NEXT record;
    END LOOP;
END
$$;
COMMENT ON FUNCTION eventloom_router.export_tenant(eventloom.identifier, boolean, boolean) IS
    'Runs eventloom.export_tenant in the tenant''s database. Its grants include those of the routing database.';

-- A deleted tenant returns to a shard that has its tombstone, and any other is placed as a new one is. Its tombstones and
-- old copies may know of erasures that the router does not.
CREATE OR REPLACE FUNCTION eventloom_router._place_restored(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
#variable_conflict use_variable
DECLARE
    copies eventloom_router._copy[] := eventloom_router._all_copies(tenant);
    shard text;
BEGIN
    PERFORM eventloom_router._check_absent(tenant, copies, '{}');
    shard := coalesce(
        (SELECT min(s.shard) FROM unnest(copies) c JOIN eventloom_router.shards s ON s.shard = c.database
         WHERE c.standing = 'known' AND c.state = 'deleted' AND NOT eventloom_router._is_draining(s.shard)),
        eventloom_router._default_shard(ARRAY(SELECT c.database FROM unnest(copies) c WHERE c.has_data)));
    PERFORM eventloom._refuse_restore(tenant, 'each shard that could take it has an old copy, which may be all that is left of it',
                                      'Call eventloom_router.provision_tenant() or add a shard first, or open the copy with keep_copy().')
    FROM unnest(copies) c WHERE c.database = shard AND c.state = 'moved' AND c.has_data;
    PERFORM eventloom_router._check_spread(tenant, shard), eventloom_router._place_existing(tenant, shard, 'placed');
    PERFORM eventloom._learn_erasures(tenant, erasures::jsonb)
    FROM (SELECT c.database FROM unnest(copies) c WHERE c.standing = 'known' AND c.state IS NOT NULL AND c.database <> shard OFFSET 0) c,
         eventloom_router._query(c.database, format($query$
             SELECT jsonb_agg(jsonb_build_object('stream', detail -> 'stream', 'erased_at', coalesce(detail -> 'erased_at', to_jsonb(acted_at))))
             FROM eventloom.audit WHERE tenant = %L AND action = 'erase_stream' AND detail ? 'stream'$query$, tenant)) erasures;
    PERFORM eventloom._learn_redactions(tenant, redactions::jsonb)
    FROM (SELECT c.database FROM unnest(copies) c WHERE c.standing = 'known' AND c.state IS NOT NULL AND c.database <> shard OFFSET 0) c,
         eventloom_router._query(c.database, format($query$
             SELECT jsonb_agg(detail -> 'redaction')
             FROM eventloom.audit WHERE tenant = %L AND action = 'redact_events' AND detail ? 'redaction'$query$, tenant)) redactions;
    RETURN shard;
END
$$;

-- The steps of restore_tenant, which restore.c calls in this order. They are granted to nobody.

-- Returns the tenant's database.
CREATE OR REPLACE FUNCTION eventloom_router._begin_restore(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placement eventloom_router.placements;
    copies eventloom_router._copy[];
BEGIN
    PERFORM eventloom._require_read_committed('restore_tenant');
    IF NOT EXISTS (SELECT FROM eventloom_router.placements p WHERE p.tenant = tenant) THEN
        placement.database := eventloom_router._place_restored(tenant);
    ELSE
        placement := eventloom_router._lock_placement(tenant);
        IF EXISTS (SELECT FROM eventloom_router.moves m WHERE m.tenant = tenant) THEN
            PERFORM eventloom._refuse_restore(tenant, 'it is being moved', 'Finish the move, or call eventloom_router.abort_move().');
        END IF;
        copies := eventloom_router._all_copies(tenant);
        PERFORM eventloom_router._require_no_rival(placement, copies, 'restored');
        PERFORM eventloom_router._share_decision(tenant, copies);
        PERFORM eventloom._require_replaceable(tenant);
    END IF;
    PERFORM eventloom_router._warn_irreversible('restore_tenant');
    RETURN placement.database;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._open_restore(database text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom_router._converse(d.server, eventloom_router._administrative_address(d.server, d.dbname, false),
        ARRAY[eventloom_router._protocol_check(), eventloom_router._backup_check(), 'BEGIN ISOLATION LEVEL READ COMMITTED',
              'CREATE TEMP TABLE incoming (record jsonb)'], NULL)
    FROM eventloom_router.databases d WHERE d.database = _open_restore.database;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._send_records(records jsonb[]) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM eventloom_router._exchange(format('INSERT INTO pg_temp.incoming SELECT unnest(%L::jsonb[])', records))
$$;

-- Returns what the tenant's database has audited of the restore.
CREATE OR REPLACE FUNCTION eventloom_router._run_restore(tenant text, header jsonb) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
#variable_conflict use_variable
DECLARE
    detail jsonb;
BEGIN
    -- In a place that it has just been given, what is left of a discarded copy is used again.
    PERFORM eventloom_router._exchange(format(
        'SELECT eventloom._pass_through_state(tenant, ''deleted'') FROM eventloom.tenants
         WHERE tenant = %L AND state = ''moved'' AND NOT eventloom._has_own_rows(tenant)', tenant))
    FROM eventloom_router.placements p WHERE p.tenant = tenant AND eventloom._is_uncommitted(p.xmin);

    PERFORM eventloom_router._exchange(eventloom_router._audit_command('restore_tenant', tenant));
    PERFORM FROM (SELECT jsonb_agg(e) FROM (SELECT e.stream, e.erased_at, row_number() OVER () / 10000 AS piece FROM eventloom._erasures e
                                            WHERE e.tenant IN (tenant, header ->> 'tenant')) e GROUP BY e.piece) p (erasures),
                 eventloom_router._exchange(format('SELECT eventloom._learn_erasures(%L, %L)', tenant, p.erasures));
    PERFORM eventloom_router._exchange(format('SELECT eventloom._learn_redactions(%L, %L)', tenant, r))
    FROM unnest(ARRAY[tenant, header ->> 'tenant']) t, eventloom._redactions_of(t) r WHERE r IS NOT NULL;
    PERFORM eventloom_router._exchange(format('CALL eventloom.restore_tenant(%L, ''pg_temp.incoming'')', tenant));
    SELECT d::jsonb INTO detail FROM eventloom_router._exchange(format(
        'SELECT detail FROM eventloom.audit WHERE tenant = %L AND action = ''restore_tenant'' AND eventloom._is_uncommitted(xmin)',
        tenant)) d;
    PERFORM eventloom_router._exchange('COMMIT');
    RETURN detail;
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._end_restore(tenant text, database text, detail jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    warning text;
BEGIN
    PERFORM eventloom._audit('restore_tenant', tenant, detail || jsonb_build_object('database', database));
    FOR warning IN SELECT jsonb_array_elements_text(detail -> 'warnings')
                   UNION ALL
                   SELECT eventloom._load_grants(tenant, detail -> 'router_grants', detail ->> 'state' <> 'provisioning')
    LOOP
        RAISE WARNING '%', warning;
    END LOOP;
END
$$;

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE PROCEDURE eventloom_router.restore_tenant(tenant text, source regclass)
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_routed_restore';
COMMENT ON PROCEDURE eventloom_router.restore_tenant IS
    'Sends an export from a table of this database to the tenant''s, and runs eventloom.restore_tenant there.';
