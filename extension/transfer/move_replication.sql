-- The publication, slots and subscription of a move.

CREATE OR REPLACE FUNCTION eventloom._replication_name(move_id uuid) RETURNS name
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT ('eventloom_move_' || replace(move_id::text, '-', ''))::name
$$;

-- The slots that each move has on this server.
CREATE OR REPLACE VIEW eventloom._move_slots WITH (security_invoker) AS
SELECT m.tenant, s.slot_name, s.active_pid, s.wal_status, s.restart_lsn, s.confirmed_flush_lsn
FROM pg_replication_slots s
JOIN eventloom.tenant_moves m ON s.slot_name = eventloom._replication_name(m.move_id) OR s.slot_name LIKE m.sync_slots
WHERE s.database = current_database();

CREATE OR REPLACE VIEW eventloom._move_subscriptions WITH (security_invoker) AS
SELECT m.tenant, s.oid, s.subname, s.subenabled
FROM pg_subscription s JOIN eventloom.tenant_moves m ON s.subname = eventloom._replication_name(m.move_id)
WHERE s.subdbid = (SELECT d.oid FROM pg_database d WHERE d.datname = current_database());

CREATE OR REPLACE VIEW eventloom._published_tables WITH (security_invoker) AS
SELECT p.pubname, r.prrelid::regclass AS relation
FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid WHERE p.pubname ~ '^eventloom_move_[0-9a-f]{32}$';

-- Takes a table's exclusive lock, or returns false. It waits only for moments, because other tenants queue behind it.
CREATE OR REPLACE FUNCTION eventloom._try_exclusive_lock(relation regclass, patience interval) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
    -- The shorter one makes autovacuum give way, and makes this the side that loses a deadlock.
    SET lock_timeout = '40ms' SET deadlock_timeout = '10ms' AS $$
DECLARE
    deadline CONSTANT timestamptz := clock_timestamp() + patience;
BEGIN
    LOOP
        BEGIN
            EXECUTE format('LOCK %s', relation);
            RETURN true;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            EXIT WHEN clock_timestamp() > deadline;
        END;
        PERFORM pg_sleep(0.1 + random() * 0.2);
    END LOOP;
    RETURN false;
END
$$;

-- Sets the replica identity of a table and its partitions to FULL, and remembers what it was.
CREATE OR REPLACE FUNCTION eventloom._widen_identity(relation regclass, patience interval) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    member record;
BEGIN
    IF NOT eventloom._try_exclusive_lock(relation, patience) THEN
        RAISE lock_not_available USING
            MESSAGE = format('the move needs a moment alone with %s, which an open transaction has used', relation),
            DETAIL = 'Its replica identity lacks the tenant, and must be FULL while a tenant moves.',
            HINT = 'Call eventloom_router.move_tenant() again when that transaction has ended.';
    END IF;
    FOR member IN
        SELECT c.oid::regclass AS relation, c.relreplident,
               (SELECT x.relname FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
                WHERE i.indrelid = c.oid AND i.indisreplident) AS index
        FROM pg_class c WHERE c.oid = ANY (eventloom._with_partitions(relation)) AND c.relreplident <> 'f'
    LOOP
        DELETE FROM eventloom.widened_identities w WHERE w.relation = member.relation;
        INSERT INTO eventloom.widened_identities VALUES (member.relation, member.relreplident, member.index);
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', member.relation);
    END LOOP;
END
$$;

-- Puts back one replica identity that no move needs any more. Returns false if there is none, or none is to be had.
CREATE OR REPLACE FUNCTION eventloom._narrow_identity() RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    widened record;
BEGIN
    DELETE FROM eventloom.widened_identities w
    WHERE NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = w.relation AND c.relreplident = 'f');
    FOR widened IN SELECT w.*, coalesce(pg_partition_root(w.relation), w.relation) AS root FROM eventloom.widened_identities w LOOP
        CONTINUE WHEN EXISTS (SELECT FROM eventloom._published_tables p WHERE p.relation = widened.root);
        CONTINUE WHEN NOT eventloom._try_exclusive_lock(widened.root, '1 s');
        -- Another move may have published it meanwhile.
        IF NOT EXISTS (SELECT FROM eventloom._published_tables p WHERE p.relation = widened.root) THEN
            DELETE FROM eventloom.widened_identities w WHERE w.relation = widened.relation;
            EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', widened.relation, CASE
                WHEN widened.identity = 'n' THEN 'NOTHING'
                WHEN EXISTS (SELECT FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
                             WHERE i.indrelid = widened.relation AND x.relname = widened.index)
                THEN format('USING INDEX %I', widened.index) ELSE 'DEFAULT' END);
        END IF;
        RETURN true;
    END LOOP;
    RETURN false;
END
$$;

-- Adds the named tables to the move's publication. It returns true as soon as it holds a table's exclusive lock:
-- commit, and call again. TRUNCATE is not published, because it would empty the target's table for all its tenants.
CREATE OR REPLACE FUNCTION eventloom._publish_tables(tenant text, move_id uuid, names text[], patience interval) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication CONSTANT name := eventloom._replication_name(move_id);
    next record;
    widened boolean := false;
BEGIN
    PERFORM eventloom._lock_move(tenant, move_id, '{sending}');
    IF NOT EXISTS (SELECT FROM pg_publication p WHERE p.pubname = publication) THEN
        EXECUTE format('CREATE PUBLICATION %I WITH (publish = ''insert, update, delete'', publish_via_partition_root)', publication);
    END IF;
    FOR next IN
        SELECT t.relation, t.tenant_column, c.base_type
        FROM eventloom._moved_tables t, eventloom._tenant_column(t.relation, t.tenant_column) c
        WHERE t.name = ANY (names)
          AND t.relation NOT IN (SELECT p.relation FROM eventloom._published_tables p WHERE p.pubname = publication)
    LOOP
        -- This lock keeps DDL away, and no reader or writer.
        EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', next.relation);
        CONTINUE WHEN eventloom._replication_obstacle(next.relation, next.tenant_column) IS NOT NULL;
        IF NOT eventloom._identity_has_tenant(next.relation, next.tenant_column) THEN
            PERFORM eventloom._widen_identity(next.relation, patience);
            widened := true;
        END IF;
        EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s WHERE (%I = %s)', publication, next.relation, next.tenant_column,
            CASE next.base_type WHEN 'text'::regtype THEN format('%L::text', tenant)
                                WHEN 'uuid'::regtype THEN format('%L::uuid', eventloom._as_uuid(tenant))
                                ELSE format('%L::bigint', eventloom._as_bigint(tenant)) END);
        EXIT WHEN widened;
    END LOOP;
    RETURN widened;
END
$$;

-- It waits for every transaction on the server that has written, so it must hold no lock and have written nothing.
CREATE OR REPLACE FUNCTION eventloom._create_move_slot(tenant text, move_id uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    slot CONSTANT name := eventloom._replication_name(move_id);
BEGIN
    IF eventloom._move_phase(tenant, move_id) = 'sending' AND NOT EXISTS (SELECT FROM pg_replication_slots s WHERE s.slot_name = slot) THEN
        PERFORM pg_create_logical_replication_slot(slot, 'pgoutput');
        -- Whoever gave the move up meanwhile could not see the slot.
        IF eventloom._move_phase(tenant, move_id) IS DISTINCT FROM 'sending' THEN
            PERFORM pg_drop_replication_slot(slot);
        END IF;
    END IF;
END
$$;

-- Removes what the tenant's last move has in this database.
CREATE OR REPLACE FUNCTION eventloom._drop_replication(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
#variable_conflict use_variable
DECLARE
    object name;
    slot record;
BEGIN
    -- Parted from its slot, a subscription can be dropped in a transaction, and while its source is down.
    FOR object IN SELECT s.subname FROM eventloom._move_subscriptions s WHERE s.tenant = tenant LOOP
        EXECUTE format('ALTER SUBSCRIPTION %1$I DISABLE; ALTER SUBSCRIPTION %1$I SET (slot_name = NONE); DROP SUBSCRIPTION %1$I', object);
    END LOOP;
    FOR object IN SELECT eventloom._replication_name(m.move_id) FROM eventloom.tenant_moves m WHERE m.tenant = tenant LOOP
        EXECUTE format('DROP PUBLICATION IF EXISTS %I', object);
    END LOOP;
    LOOP
        SELECT * INTO slot FROM eventloom._move_slots s WHERE s.tenant = tenant LIMIT 1;
        EXIT WHEN NOT FOUND;
        BEGIN
            PERFORM pg_terminate_backend(slot.active_pid), pg_drop_replication_slot(slot.slot_name);
        EXCEPTION WHEN object_in_use OR undefined_object THEN
            PERFORM pg_sleep(0.005);
        END;
    END LOOP;
    DELETE FROM eventloom.move_markers m WHERE m.tenant = tenant;
END
$$;

-- The same, unless that move is under way here.
CREATE OR REPLACE FUNCTION eventloom._end_replication(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM eventloom.tenant_moves m
    WHERE m.tenant = _end_replication.tenant AND m.phase IN ('handed_over', 'kept', 'opened', 'abandoned') FOR UPDATE;
    IF FOUND THEN
        PERFORM eventloom._drop_replication(tenant);
    END IF;
END
$$;

-- Keeps DDL from turning a move against the other tenants. A published table that would now fail their writes leaves
-- the publication, and the move starts again. A subscribed one may not gain code that its worker would run.
CREATE OR REPLACE FUNCTION eventloom._guard_moves() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    moving record;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_publication p WHERE p.pubname ^@ 'eventloom_move_')
       AND NOT EXISTS (SELECT FROM pg_subscription_rel) OR tg_tag ~ 'PUBLICATION|SUBSCRIPTION|EXTENSION' THEN
        RETURN;
    ELSIF (SELECT bool_and(c.schema_name IS NOT DISTINCT FROM 'pg_temp') FROM pg_event_trigger_ddl_commands() c) THEN
        RETURN;
    END IF;

    FOR moving IN SELECT p.*, t.tenant_column FROM eventloom._published_tables p LEFT JOIN eventloom._moved_tables t USING (relation) LOOP
        IF moving.tenant_column IS NULL OR NOT eventloom._identity_has_tenant(moving.relation, moving.tenant_column)
           OR eventloom._replication_obstacle(moving.relation, moving.tenant_column) IS NOT NULL THEN
            EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', moving.pubname, moving.relation);
        END IF;
    END LOOP;
    FOR moving IN SELECT DISTINCT r.srrelid::regclass AS relation
                  FROM eventloom._move_subscriptions s JOIN pg_subscription_rel r ON r.srsubid = s.oid LOOP
        IF eventloom._runs_others_code(moving.relation) THEN
            RAISE object_in_use USING
                MESSAGE = format('%s cannot be given code of its own while a tenant is moving into it', moving.relation),
                HINT = 'Repeat this when the move has finished.';
        END IF;
    END LOOP;
END
$$;
CREATE EVENT TRIGGER eventloom_guard_moves ON ddl_command_end EXECUTE FUNCTION eventloom._guard_moves();
ALTER EVENT TRIGGER eventloom_guard_moves ENABLE ALWAYS;
