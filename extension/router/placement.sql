-- Placing new tenants. A placement is committed before anything is made for it, so that a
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

-- On a shard, which is chosen if NULL; or, given a server, in a database of its own.
CREATE OR REPLACE FUNCTION eventloom_router._reserve_tenant(tenant text, dedicated boolean, place text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    placed eventloom_router.databases;
    home text;
    old text[] := ARRAY(SELECT o.database FROM eventloom_router.old_copies o WHERE o.tenant = tenant);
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
            place := coalesce(place, eventloom_router._default_shard(old));
            IF place = ANY (old) THEN
                RAISE SQLSTATE 'LM009' USING
                    MESSAGE = format('shard "%s" has an old copy of tenant "%s", which may be all that is left of it', place, tenant),
                    HINT = 'Open that with eventloom_router.keep_copy(), or choose another shard, or call provision_tenant().';
            END IF;
            PERFORM eventloom_router._check_spread(tenant, place), eventloom_router._place(tenant, place, 'provisioning');
        END IF;
    END IF;
    IF placed.database IS NULL AND home IS NULL AND old <> '{}' THEN
        RAISE WARNING 'tenant "%" starts empty, although it has old copies', tenant
            USING HINT = 'Restore its export with eventloom_router.restore_tenant(), or open an old copy with keep_copy().';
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
                        WHERE tenant = %1$L AND state = ''moved'' AND NOT EXISTS (SELECT FROM eventloom.events WHERE tenant = %1$L) %2$s',
                       tenant, CASE WHEN eventloom_router._has_archive(placement.database) THEN 'AND eventloom._head(tenant) = 0' END)]);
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
