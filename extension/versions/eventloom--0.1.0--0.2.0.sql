-- The update of eventloom from 0.1.0. The Makefile joins it from this folder's files, and from
-- every source that only replaces routines and views or adds what 0.1.0 lacks.

\echo Use "ALTER EXTENSION eventloom UPDATE" to load this file. \quit
-- Installation and update both come here before they name anything without its schema. The server's own path for a
-- script includes schema eventloom, where an overload would beat a built-in. It restores the caller's path at the end.
SET LOCAL search_path = pg_catalog, pg_temp;

-- Refuses a session that still has the library of 0.1.0, which lacks this entry point.
DO $$
BEGIN
    CREATE FUNCTION eventloom._states(action text) RETURNS text[] LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_states';
EXCEPTION WHEN undefined_function THEN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'this session has the library of eventloom 0.1.0',
        HINT = 'Reconnect. If the library is in shared_preload_libraries, restart the server first.';
END
$$;
-- For update scripts: takes the exclusive locks that they will need, all at once.
--
-- A script that took them one by one could deadlock with a client, and while it waited for one, clients would
-- queue behind it. This waits only for moments, and lets go of everything between its tries. It locks every view in
-- the schema, as those are all replaced, and stops writes to `tables` and all use of `altered`.
-- The caller's lock_timeout bounds it.
CREATE OR REPLACE FUNCTION eventloom._lock_for_update(
    schema regnamespace, tables regclass[] DEFAULT '{}', altered regclass[] DEFAULT '{}'
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    patience text := current_setting('lock_timeout');
    deadline timestamptz := clock_timestamp() + nullif(patience::interval, '0');
    statement text;
    blockers text;
    reported text;
BEGIN
    LOOP
        BEGIN
            SET LOCAL lock_timeout = '40ms';
            FOR statement IN
                -- LOCK on a view would lock the tables below it too.
                SELECT format('ALTER VIEW %s OWNER TO %s', c.oid::regclass, c.relowner::regrole)
                FROM pg_class c WHERE c.relnamespace = schema AND c.relkind = 'v'
                UNION ALL
                SELECT format('LOCK %s IN SHARE ROW EXCLUSIVE MODE', t) FROM unnest(tables) t
                UNION ALL
                SELECT format('LOCK %s', t) FROM unnest(altered) t
            LOOP
                EXECUTE statement;
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > deadline THEN
                RAISE;
            END IF;
            SELECT string_agg(DISTINCT coalesce('process ' || l.pid, 'a prepared transaction'), ', ') INTO blockers
            FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_database d ON d.oid = l.database
            LEFT JOIN pg_stat_activity a ON a.pid = l.pid
            WHERE d.datname = current_database()
              AND (c.relnamespace = schema AND c.relkind = 'v' OR c.oid = ANY (tables || altered))
              AND l.pid IS DISTINCT FROM pg_backend_pid() AND (a.xact_start > clock_timestamp() - interval '1 s') IS NOT TRUE;
            IF blockers <> coalesce(reported, '') THEN
                -- The server shows nothing below a warning while a script runs.
                RAISE WARNING 'the update is waiting for %', blockers
                    USING DETAIL = format('An open transaction has used a view or table in schema %s.', schema);
                reported := blockers;
            END IF;
            PERFORM pg_stat_clear_snapshot(), pg_sleep(0.1 + random() * 0.2);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', patience, true);
END
$$;
-- The changes to what 0.1.0 created. None may read or rewrite the events.

-- This waits for a running dump, so it comes before the locks that others would queue behind.
ALTER TABLE eventloom.migrations ADD statements text, ADD options jsonb;
COMMENT ON COLUMN eventloom.migrations.statements IS 'With options, what a lost router is rebuilt from. NULL if 0.1.0 recorded it.';

-- Three tables get an index, and the projections get columns. Appends that look at those wait for the commit.
SELECT eventloom._lock_for_update('eventloom', '{eventloom.tenants, eventloom.checkpoints, eventloom.audit}', '{eventloom.projections}');

ALTER TABLE eventloom.projections
    DROP CONSTRAINT projections_mode_check,
    ADD CONSTRAINT projections_mode_check CHECK (mode IN ('async', 'inline', 'external', 'group')),
    ADD started_at timestamptz, ADD continue_from integer, ADD tables text[], ADD on_error text, ADD skip_erased boolean,
    ADD trace boolean;

-- In steps, so that the catalog ends up as in a fresh install.
UPDATE eventloom.projections SET on_error = 'pause', skip_erased = false, trace = false;
ALTER TABLE eventloom.projections
    ALTER on_error SET NOT NULL, ALTER on_error SET DEFAULT 'pause', ALTER skip_erased SET NOT NULL,
    ALTER skip_erased SET DEFAULT false, ALTER trace SET NOT NULL, ALTER trace SET DEFAULT false;

-- This changes nothing, but makes open sessions read the storage format again.
ALTER TABLE eventloom.store RESET (fillfactor);

-- 0.1.0 let a registrant be dropped, and then left its projections out of dumps: the role would have been
-- dumped as a number, which in another cluster could be anyone. They now wait to be adopted.
DO $$
DECLARE
    orphan record;
BEGIN
    FOR orphan IN
        UPDATE eventloom.projections p SET owner = NULL
        WHERE p.owner::pg_catalog.oid NOT IN (SELECT r.oid FROM pg_catalog.pg_roles r) RETURNING p.name, p.version
    LOOP
        RAISE WARNING 'the role that registered projection "%" version % was dropped', orphan.name, orphan.version
            USING HINT = 'Have another role call eventloom.adopt_projection(), or drop the projection.';
    END LOOP;
END
$$;
SELECT pg_catalog.pg_extension_config_dump('eventloom.projections', '');

-- These have gained arguments: see log/read.sql.
ALTER FUNCTION eventloom.read_log RENAME TO _read_log_0_1;
ALTER FUNCTION eventloom.read_query RENAME TO _read_query_0_1;
ALTER FUNCTION eventloom.wait_for_events RENAME TO _wait_for_events_0_1;
-- Brings the privileges in a schema to what a script states, on installation and on update.

CREATE OR REPLACE FUNCTION eventloom._grantee(role oid) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END
$$;

-- The schema itself, and the routines, tables and views in it that belong to an extension.
CREATE OR REPLACE FUNCTION eventloom._schema_members(schema regnamespace)
    RETURNS TABLE (class oid, id oid, name name, identity text, privilege text, owner oid, acl aclitem[])
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM (SELECT p.tableoid, p.oid, p.proname, 'ROUTINE ' || p.oid::regprocedure, 'EXECUTE', p.proowner, p.proacl
                   FROM pg_proc p WHERE p.pronamespace = schema
                   UNION ALL
                   SELECT c.tableoid, c.oid, c.relname, 'TABLE ' || c.oid::regclass, 'SELECT', c.relowner, c.relacl
                   FROM pg_class c WHERE c.relnamespace = schema AND c.relkind IN ('r', 'v')) m (class, id)
    WHERE EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, d.deptype) = (m.class, m.id, 'e'))
    UNION ALL
    SELECT n.tableoid, n.oid, n.nspname, 'SCHEMA ' || schema, 'USAGE', n.nspowner, n.nspacl
    FROM pg_namespace n WHERE n.oid = schema
$$;

-- `grants` maps each role, or "public", to the names that it may execute, select from or use.
--
-- The server remembers what scripts have granted, in pg_init_privs, and dumps only what differs from that.
-- This grants and revokes only where the list differs from it too, so users' own changes stay.
-- A new object first loses what PUBLIC and the installer's default privileges would have.
CREATE OR REPLACE FUNCTION eventloom._set_privileges(schema regnamespace, grants jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    member record;
    wanted oid[];
    given oid[];
    grantee oid;
    unknown text;
BEGIN
    SELECT min(n.name) INTO unknown
    FROM jsonb_each(grants) g, jsonb_array_elements_text(g.value) n (name)
    WHERE n.name NOT IN (SELECT m.name FROM eventloom._schema_members(schema) m);
    IF unknown IS NOT NULL THEN
        RAISE undefined_object USING MESSAGE = format('schema %s has no "%s" to grant', schema, unknown);
    END IF;

    FOR member IN
        SELECT m.*, i.initprivs FROM eventloom._schema_members(schema) m
        LEFT JOIN pg_init_privs i ON (i.classoid, i.objoid, i.objsubid) = (m.class, m.id, 0)
    LOOP
        wanted := ARRAY(SELECT CASE g.key WHEN 'public' THEN 0 ELSE g.key::regrole::oid END
                        FROM jsonb_each(grants) g WHERE g.value ? member.name ORDER BY g.key COLLATE "C");
        given := ARRAY(SELECT a.grantee FROM aclexplode(member.initprivs) a WHERE a.grantee <> member.owner);
        CONTINUE WHEN member.initprivs IS NOT NULL AND wanted @> given AND given @> wanted;

        FOR grantee IN
            SELECT g FROM unnest(given) g WHERE g <> ALL (wanted)
            UNION
            SELECT a.grantee FROM aclexplode(member.acl || makeaclitem(0, member.owner, 'USAGE', false)) a
            WHERE member.initprivs IS NULL AND a.grantee <> member.owner
        LOOP
            EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', member.identity, eventloom._grantee(grantee));
        END LOOP;
        FOR grantee IN SELECT w FROM unnest(wanted) w WHERE w <> ALL (given) LOOP
            EXECUTE format('GRANT %s ON %s TO %s', member.privilege, member.identity, eventloom._grantee(grantee));
        END LOOP;

        -- The server has just recorded the users' changes as the script's, and would no longer dump them.
        IF member.initprivs IS NOT NULL THEN
            UPDATE pg_init_privs i
            SET initprivs = ARRAY(SELECT item FROM unnest(member.initprivs) item
                                  WHERE EXISTS (SELECT FROM aclexplode(ARRAY[item]) a WHERE a.grantee = member.owner))
                            || ARRAY(SELECT makeaclitem(w, member.owner, member.privilege, false) FROM unnest(wanted) w)
            WHERE (i.classoid, i.objoid, i.objsubid) = (member.class, member.id, 0);
            DELETE FROM pg_shdepend d USING pg_database b
            WHERE b.datname = current_database() AND (d.dbid, d.classid, d.objid, d.objsubid) = (b.oid, member.class, member.id, 0)
              AND d.deptype = 'i' AND d.refobjid <> ALL (wanted || member.owner);
        END IF;
    END LOOP;
END
$$;

-- For an update that has renamed a function to _NAME_0_1: what users have granted and revoked on it passes to the
-- function that now has its signature. As above, the record of the script's own grants is then put back.
CREATE OR REPLACE FUNCTION eventloom._pass_on_privileges(schema regnamespace) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    pair record;
    statement text;
BEGIN
    FOR pair IN
        SELECT o.oid AS old, n.oid AS new, o.proacl AS theirs, n.proacl AS ours, o.proowner AS old_owner, n.proowner AS new_owner
        FROM pg_proc o JOIN pg_proc n ON (n.pronamespace, '_' || n.proname || '_0_1', n.proargtypes) = (o.pronamespace, o.proname, o.proargtypes)
        WHERE o.pronamespace = schema
    LOOP
        FOR statement IN
            WITH wanted (id, owner, present, acl, acl_owner) AS (
                VALUES (pair.new, pair.new_owner, pair.ours, pair.theirs, pair.old_owner),
                       (pair.old, pair.old_owner, pair.theirs, pair.ours, pair.new_owner))
            SELECT s.statement FROM (
                SELECT 1, format('REVOKE ALL ON FUNCTION %s FROM %s CASCADE', w.id::regprocedure, eventloom._grantee(a.grantee))
                FROM wanted w, aclexplode(w.present) a WHERE a.grantee <> w.owner
                UNION ALL
                SELECT 2, format('GRANT EXECUTE ON FUNCTION %s TO %s%s', w.id::regprocedure, eventloom._grantee(a.grantee),
                                 CASE WHEN a.is_grantable THEN ' WITH GRANT OPTION' END)
                FROM wanted w, aclexplode(w.acl) a WHERE a.grantee <> w.acl_owner) s (step, statement)
            ORDER BY s.step
        LOOP
            EXECUTE statement;
        END LOOP;
        UPDATE pg_init_privs i SET initprivs = pair.ours WHERE (i.classoid, i.objoid) = ('pg_proc'::regclass, pair.new);
        DELETE FROM pg_shdepend d USING pg_database b
        WHERE b.datname = current_database() AND (d.dbid, d.classid, d.objid) = (b.oid, 'pg_proc'::regclass, pair.new)
          AND d.deptype = 'i' AND d.refobjid NOT IN (SELECT a.grantee FROM aclexplode(pair.ours) a);
    END LOOP;
END
$$;
-- The first argument of a function's second signature has this type, so that the server
-- prefers the first signature, whose argument is text, for every call that fits both.
CREATE DOMAIN eventloom.identifier AS text;
COMMENT ON DOMAIN eventloom.identifier IS 'Text, as the first argument of a function that has gained arguments.';
-- When work that has failed is tried again. attempts.c has the two settings.

-- Whether a failure is likely to pass by itself: a conflict, a lack of resources, a missing table, a stopped tenant.
CREATE OR REPLACE FUNCTION eventloom._passes(failure text) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN coalesce(failure IN ('40001', '40P01', '55P03', '42P01', 'LM005') OR starts_with(failure, '53'), false);

-- The attempts made, counting one more that has failed. Those that failed in passing use up none of the others.
CREATE OR REPLACE FUNCTION eventloom._count_attempt(made integer, last_failure text, failure text) RETURNS integer
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN eventloom._passes(last_failure) = eventloom._passes(failure) THEN least(made, 1000000000) + 1 ELSE 1 END;

CREATE OR REPLACE FUNCTION eventloom._max_attempts() RETURNS integer
    LANGUAGE sql STABLE PARALLEL SAFE RETURN current_setting('eventloom.projection_attempts')::integer;

-- When to try again after that many attempts; NULL after the last.
CREATE OR REPLACE FUNCTION eventloom._retry_time(made integer, failure text) RETURNS timestamptz
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    first interval := current_setting('eventloom.projection_retry_delay')::interval;
    delay interval := first * 2 ^ least(made - 1, 22);
BEGIN
    IF eventloom._passes(failure) THEN
        RETURN clock_timestamp() + least(delay, greatest(first, '30 s'));
    END IF;
    RETURN CASE WHEN made < eventloom._max_attempts() THEN clock_timestamp() + least(delay, '1 hour') END;
END
$$;

-- What is kept of an error's text.
CREATE OR REPLACE FUNCTION eventloom._error_text(error text) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN left(error, 4096);
-- The storage format, which the library compares instead of the release: see store/catalog.h.
CREATE OR REPLACE FUNCTION eventloom._storage_format() RETURNS integer LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT 2';

-- The trigger of tables whose rows sessions cache.
CREATE OR REPLACE FUNCTION eventloom._invalidate() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_invalidate';

-- Row triggers, enabled always, because logical replication fires no others.
CREATE OR REPLACE FUNCTION eventloom._add_invalidation(relation regclass) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE ON %1$s FOR EACH ROW EXECUTE FUNCTION eventloom._invalidate();
                    CREATE TRIGGER invalidate_all AFTER TRUNCATE ON %1$s EXECUTE FUNCTION eventloom._invalidate();
                    ALTER TABLE %1$s ENABLE ALWAYS TRIGGER invalidate, ENABLE ALWAYS TRIGGER invalidate_all', relation);
END
$$;
-- Checks that routines written in SQL begin with.

CREATE OR REPLACE FUNCTION eventloom._check_name(value text, argument text, max_bytes integer) RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_name';

CREATE OR REPLACE FUNCTION eventloom._check_given(value anyelement, argument text) RETURNS void
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_given';

-- Before a statement with our rights on one of our tables: refuses a trigger that would borrow them.
CREATE OR REPLACE FUNCTION eventloom._check_triggers("table" regclass, commands text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_check_triggers';

-- For work that must see everything committed before it got a lock.
CREATE OR REPLACE FUNCTION eventloom._require_read_committed(action text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        RAISE invalid_transaction_state USING
            MESSAGE = format('%s needs the READ COMMITTED isolation level', action),
            DETAIL = 'This transaction''s snapshot would hide what others commit meanwhile.';
    END IF;
END
$$;

-- Returns the one of these words that the value is, whatever its case and outer spaces.
CREATE OR REPLACE FUNCTION eventloom._check_word(value text, argument text, words text[]) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    word text := lower(btrim(eventloom._check_name(value, argument, 256)) COLLATE "C");
BEGIN
    IF word <> ALL (words) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "%s" must be one of: %s', argument, array_to_string(words, ', '));
    END IF;
    RETURN word;
END
$$;
-- The record of administrative acts.

-- The action is the public function's name. The actor is the role outside any SECURITY DEFINER function.
CREATE OR REPLACE FUNCTION eventloom._audit(action text, tenant text, detail jsonb DEFAULT '{}') RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_audit';

CREATE OR REPLACE FUNCTION eventloom._actor() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_actor';

CREATE OR REPLACE FUNCTION eventloom._refuse_audit_change() RETURNS trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE insufficient_privilege USING MESSAGE = 'eventloom.audit is append-only';
END
$$;
-- What has left eventloom.events: the archive, and the record of what has been removed. store/past.c reads these.
-- A tenant's rows change only under _lock_past, in a transaction that has the tenant's lock when it commits.

CREATE TABLE eventloom.log_starts (
    tenant           text COLLATE "C" PRIMARY KEY,
    archived_through bigint NOT NULL DEFAULT 0,  -- eventloom.events has only later offsets
    last_removed     bigint NOT NULL DEFAULT 0,  -- the highest offset that has been removed
    removed_events   bigint NOT NULL DEFAULT 0,
    removed_types    text[] COLLATE "C" DEFAULT '{}'  -- NULL: too many to list
);
COMMENT ON TABLE eventloom.log_starts IS 'For each tenant with archived or removed events, how far those reach.';
SELECT pg_extension_config_dump('eventloom.log_starts', '');

CREATE TABLE eventloom.removed_streams (
    tenant         text COLLATE "C" NOT NULL,
    stream         text COLLATE "C" NOT NULL,
    stream_version bigint NOT NULL,
    tenant_offset  bigint NOT NULL,
    type           text COLLATE "C" NOT NULL,  -- $closed or $erased; for any other, $truncated
    recorded_at    timestamptz NOT NULL,
    event_id       uuid NOT NULL,
    PRIMARY KEY (tenant, stream)
) WITH (fillfactor = 80);
COMMENT ON TABLE eventloom.removed_streams IS 'The last event that has been removed from each stream, without its contents.';
SELECT pg_extension_config_dump('eventloom.removed_streams', '');

-- It begins as removed_streams does, with the stream's last archived event.
CREATE TABLE eventloom.archived_streams (
    tenant         text COLLATE "C" NOT NULL,
    stream         text COLLATE "C" NOT NULL,
    stream_version bigint NOT NULL,
    tenant_offset  bigint NOT NULL,
    type           text COLLATE "C" NOT NULL,
    recorded_at    timestamptz NOT NULL,
    first_offset   bigint NOT NULL,       -- of its first archived event, for expiry
    first_at       timestamptz NOT NULL,  -- -infinity until expiry has seen that event
    PRIMARY KEY (tenant, stream)
) WITH (fillfactor = 90);
CREATE INDEX archived_streams_by_start ON eventloom.archived_streams (tenant, first_offset);
COMMENT ON TABLE eventloom.archived_streams IS 'The streams that have events in the archive.';
SELECT pg_extension_config_dump('eventloom.archived_streams', '');

CREATE TABLE eventloom.archive_segments (
    tenant       text COLLATE "C" NOT NULL,
    last_offset  bigint NOT NULL,
    first_offset bigint NOT NULL,
    events       integer NOT NULL,
    bytes        integer NOT NULL,  -- before compression
    format       integer NOT NULL,
    checksum     bigint NOT NULL,
    body         bytea NOT NULL,
    PRIMARY KEY (tenant, last_offset)
);
ALTER TABLE eventloom.archive_segments ALTER body SET STORAGE EXTERNAL;
COMMENT ON TABLE eventloom.archive_segments IS 'Consecutive events of one tenant, compressed. Read all_events instead.';
SELECT pg_extension_config_dump('eventloom.archive_segments', '');

CREATE TABLE eventloom.archive_keys (
    tenant  text COLLATE "C" NOT NULL,
    bound   bytea NOT NULL,
    entries bytea NOT NULL,
    PRIMARY KEY (tenant, bound)
) WITH (fillfactor = 70);
COMMENT ON TABLE eventloom.archive_keys IS 'The archive''s index of streams, tags and append ids.';
SELECT pg_extension_config_dump('eventloom.archive_keys', '');

-- A row of eventloom.events, wherever it is kept.
CREATE TYPE eventloom._stored_event AS (
    tenant text COLLATE "C", stream text COLLATE "C", stream_version bigint, tenant_offset bigint, event_id uuid,
    type text COLLATE "C", data jsonb, metadata jsonb, tags text[] COLLATE "C", append_id text COLLATE "C",
    recorded_at timestamptz, append_position integer
);

CREATE OR REPLACE FUNCTION eventloom._lock_past(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_past';

-- Puts a removal of events before or after a transaction that comes to need them: one that sets a hold, moves a
-- checkpoint back, or with a NULL tenant creates a projection. Both take it before the tenant's lock.
CREATE OR REPLACE FUNCTION eventloom._lock_removals(tenant text, removing boolean) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_lock_removals';

-- Whether the tenant has a row in log_starts, by the latest commits. The row stays for as long as the tenant's log does.
CREATE OR REPLACE FUNCTION eventloom._has_past(tenant text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_has_past';

-- The segment that has an offset, or else the next.
CREATE OR REPLACE FUNCTION eventloom._segment_at(tenant text, tenant_offset bigint, OUT first_offset bigint, OUT last_offset bigint)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    SELECT s.first_offset, s.last_offset INTO first_offset, last_offset FROM eventloom.archive_segments s
    WHERE s.tenant = _segment_at.tenant AND s.last_offset >= tenant_offset ORDER BY s.last_offset LIMIT 1;
END
$$;

-- The offset of an archived event, from the keys alone.
CREATE OR REPLACE FUNCTION eventloom._archived_offset(tenant text, stream text, stream_version bigint) RETURNS bigint
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'eventloom_archived_offset';

-- Puts these events in the place of the segment that ends at an offset, and keeps the keys in step.
-- With NULL it adds a segment, and with no events it removes one.
CREATE OR REPLACE FUNCTION eventloom._replace_segment(tenant text, last_offset bigint, events eventloom._stored_event[]) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_replace_segment';

-- Its writes. A row of keys without entries is deleted.
CREATE OR REPLACE FUNCTION eventloom._write_segment(
    tenant text, replaced bigint, last_offset bigint, first_offset bigint, events integer, bytes integer, format integer,
    checksum bigint, body bytea, bounds bytea[], entries bytea[]
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    emptied bytea[] := ARRAY(SELECT k.bound FROM unnest(bounds, entries) k (bound, packed) WHERE k.packed IS NULL);
BEGIN
    PERFORM eventloom._check_triggers('eventloom.archive_segments', 'INSERT, DELETE'),
            eventloom._check_triggers('eventloom.archive_keys', 'INSERT, UPDATE, DELETE');
    DELETE FROM eventloom.archive_segments s WHERE (s.tenant, s.last_offset) = (tenant, replaced);
    INSERT INTO eventloom.archive_segments SELECT tenant, last_offset, first_offset, events, bytes, format, checksum, body WHERE events > 0;
    DELETE FROM eventloom.archive_keys k WHERE k.tenant = tenant AND k.bound = ANY (emptied);
    INSERT INTO eventloom.archive_keys SELECT tenant, k.bound, k.packed FROM unnest(bounds, entries) k (bound, packed) WHERE k.packed IS NOT NULL
    ON CONFLICT ON CONSTRAINT archive_keys_pkey DO UPDATE SET entries = excluded.entries;
END
$$;
-- Autovacuum for tables that mostly grow. By default it comes when a table has grown by a fifth, and freezes only rows
-- that are 50 million transactions old, so a large log gets rare, long passes that write each page a second time.
-- These bring short passes that freeze new pages at once, and reclaim soon what expiry and archiving leave.
-- A setting that the table has already is the user's, and stays.
DO $$
DECLARE
    change text;
BEGIN
    FOR change IN
        SELECT pg_catalog.format('ALTER TABLE %s SET (%s)', c.oid::pg_catalog.regclass,
                                 pg_catalog.string_agg(s.name || ' = ' || s.value, ', ' ORDER BY s.name))
        FROM pg_catalog.pg_class c,
             (VALUES ('autovacuum_vacuum_insert_threshold', '100000'), ('autovacuum_vacuum_insert_scale_factor', '0.01'),
                     ('autovacuum_vacuum_scale_factor', '0.02'), ('autovacuum_analyze_scale_factor', '0.02'),
                     ('autovacuum_freeze_min_age', '0')) s (name, value)
        WHERE c.oid = ANY ('{eventloom.events, eventloom.event_tags, eventloom.archive_segments}'::pg_catalog.regclass[])
          AND s.name NOT IN (SELECT o.option_name FROM pg_catalog.pg_options_to_table(c.reloptions) o)
        GROUP BY c.oid
    LOOP
        EXECUTE change;
    END LOOP;
END
$$;
-- The registry of our tables. Policies, grants, the validator, deletion, exports and moves all follow it.
--
-- kind:        "events" and "scoped" tables hold a tenant's data, which its readers see; "events" also pass the
--              read barrier. "administrative" tables name tenants, and a policy shows them to administrators only.
--              "shared" tables name none.
-- key:         the primary key.
-- deleted:     whether a tenant's rows go when it is deleted. They go in the order of `position`.
-- record_kind: what a row is called in an export or a move. NULL for a table that is derived, or stays behind.
--              The archive is exported as events.
-- hidden:      readers see it only through views, if at all: it has error texts, or only makes sense to our code.
CREATE OR REPLACE VIEW eventloom._tables WITH (security_invoker) AS
SELECT ('eventloom.' || t.name)::regclass AS relation, t.name::name COLLATE "C" AS name, t.kind, t.key, t.deleted, t.record_kind,
       row_number() OVER () AS position,
       t.name IN ('timers', 'failures', 'held_streams', 'group_states', 'group_claims', 'starts', 'tenant_rules',
                  'archive_keys', 'archived_streams') AS hidden
FROM (VALUES
    ('snapshots',           'scoped',         '(tenant, stream, schema_version)', true,  'snapshot'),
    ('checkpoints',         'scoped',         '(tenant, name, version)',          true,  'checkpoint'),
    ('starts',              'scoped',         '(tenant, name, version)',          true,  'start'),
    ('failures',            'scoped',         '(tenant, name, version)',          true,  NULL),
    ('group_claims',        'scoped',         '(tenant, name, version, token)',   true,  'group_claim'),
    ('group_states',        'scoped',         '(tenant, name, version, token)',   true,  'group_state'),
    ('held_streams',        'scoped',         '(tenant, name, version, stream)',  true,  'held_stream'),
    ('timers',              'scoped',         '(tenant, key)',                    true,  'timer'),
    ('imported_positions',  'scoped',         '(tenant, first_position)',         true,  'positions'),
    ('tenant_rules',        'scoped',         '(tenant, action, stream_prefix)',  true,  NULL),
    ('archive_keys',        'scoped',         '(tenant, bound)',                  true,  NULL),
    ('archive_segments',    'events',         '(tenant, last_offset)',            true,  NULL),
    ('archived_streams',    'scoped',         '(tenant, stream)',                 true,  NULL),
    ('removed_streams',     'scoped',         '(tenant, stream)',                 true,  'removed_stream'),
    ('log_starts',          'scoped',         '(tenant)',                         true,  'log_start'),
    ('event_tags',          'events',         '(tenant, tag, tenant_offset)',     true,  NULL),
    ('events',              'events',         '(tenant, tenant_offset)',          true,  'event'),
    ('tenants',             'administrative', '(tenant)',                         false, NULL),
    ('tenant_grants',       'administrative', '(tenant, role)',                   true,  NULL),
    ('retention_decisions', 'administrative', '(tenant)',                         false, NULL),
    ('audit',               'administrative', NULL,                               false, NULL),
    ('tenant_moves',        'administrative', '(tenant)',                         false, NULL),
    ('move_markers',        'administrative', '(tenant)',                         true,  NULL),
    ('shard_plan',          'administrative', '(tenant)',                         true,  NULL),
    ('shard_report',        'administrative', '(shards)',                         false, NULL),
    ('store',               'shared',         '(singleton)',                      false, NULL),
    ('protected_tables',    'shared',         '(relation)',                       false, NULL),
    ('global_keys',         'shared',         '(relation, key)',                  false, NULL),
    ('projections',         'shared',         '(name, version)',                  false, NULL),
    ('defined_types',       'shared',         '(type)',                           false, NULL),
    ('types_required',      'shared',         '(singleton)',                      false, NULL),
    ('upcasters',           'shared',         '(from_type)',                      false, NULL),
    ('default_rules',       'shared',         '(action, stream_prefix)',          false, NULL),
    ('timer_homes',         'shared',         NULL,                               false, NULL),
    ('widened_identities',  'shared',         '(relation)',                       false, NULL),
    ('migrations',          'shared',         '(name)',                           false, NULL)
) t (name, kind, key, deleted, record_kind);

-- Those under row-level security.
CREATE OR REPLACE VIEW eventloom._own_tables WITH (security_invoker) AS
SELECT t.relation, t.kind FROM eventloom._tables t WHERE t.kind <> 'shared';

-- The unique indexes that they must have.
CREATE OR REPLACE VIEW eventloom._own_indexes (relation, name, key) WITH (security_invoker) AS
SELECT t.relation, t.name::text || '_pkey' COLLATE "default", t.key FROM eventloom._tables t WHERE t.key IS NOT NULL
UNION ALL
VALUES ('eventloom.events'::regclass, 'events_stream_key', '(tenant, stream, stream_version)'),
       ('eventloom.events', 'events_append_id_key',
        '(tenant, append_id) WHERE ((append_id IS NOT NULL) AND (append_position = 1))');
-- Names this installation, by one of our tables. A copy made by a restore or by logical replication is another.
CREATE OR REPLACE FUNCTION eventloom._installation_of("table" regclass) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT concat_ws('/', s.system_identifier, d.oid, "table"::oid)
            FROM pg_control_system() s, pg_database d WHERE d.datname = current_database());
END
$$;
-- The offset of a tenant's last event, or 0, with no check of role or scope.
CREATE OR REPLACE FUNCTION eventloom._head(tenant text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_head';

-- The version of a stream's last event, or 0, likewise.
CREATE OR REPLACE FUNCTION eventloom._version(tenant text, stream text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_stream_end';
-- What SQL needs of commit handling.

-- The read barrier. Its cost makes the planner test the tenant first.
CREATE OR REPLACE FUNCTION eventloom._durable(writer xid) RETURNS boolean
    LANGUAGE c STABLE STRICT PARALLEL SAFE COST 5 AS 'MODULE_PATHNAME', 'eventloom_durable';

CREATE OR REPLACE FUNCTION eventloom._counters() RETURNS TABLE (name text, value bigint)
    LANGUAGE c PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_counters';

-- Has runners and consumers look at a tenant, or at all if NULL, once this transaction has ended.
CREATE OR REPLACE FUNCTION eventloom._wake(tenant text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wake';

-- The same for one projection. It starts no worker.
CREATE OR REPLACE FUNCTION eventloom._post(tenant text, name text, version integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_post';
-- The tenant in scope.

CREATE OR REPLACE FUNCTION eventloom.current_tenant() RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant';
COMMENT ON FUNCTION eventloom.current_tenant IS
    'The tenant in scope. Raises LM003 if there is none, LM004 if the role may not use it.';

CREATE OR REPLACE FUNCTION eventloom.set_tenant(tenant text) RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_set_tenant';
COMMENT ON FUNCTION eventloom.set_tenant IS
    'Scopes the rest of the transaction to a tenant, and returns it.';

-- For views with their owner's rights: the tenant whose rows the current role sees, or NULL for all.
-- That is the scope for a reader, and for an administrator's handler.
CREATE OR REPLACE FUNCTION eventloom._view_scope() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_view_scope';

-- For writes that do not take the tenant's lock: raises LM005 unless the tenant
-- lives here, and lets _await_writers find this transaction.
CREATE OR REPLACE FUNCTION eventloom._writable(tenant text) RETURNS boolean
    LANGUAGE c STRICT COST 5 AS 'MODULE_PATHNAME', 'eventloom_writable';
CREATE OR REPLACE FUNCTION eventloom._await_writers(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_await_writers';
-- Running statements as the owner of an application's table: see as_owner.c.

CREATE OR REPLACE FUNCTION eventloom.run_as_owner("table" regclass, statement text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_run_as_owner';
COMMENT ON FUNCTION eventloom.run_as_owner IS
    'Runs statements as a table''s owner, on the rows of all tenants. The caller must have the owner''s rights.';

-- Runs a query confined to the tenant, which is $1, and returns its row count. The query must name every operator
-- and function with its schema. A foreign key's action may change only the protected tables that are `unfinished`:
-- in any other, this tenant has no rows left.
CREATE OR REPLACE FUNCTION eventloom._execute_as_owner("table" regclass, tenant text, statement text, unfinished regclass[])
    RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_execute_as_owner';

CREATE OR REPLACE FUNCTION eventloom._execute_as_owner("table" regclass, tenant text, statement text) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_execute_as_owner';

CREATE OR REPLACE FUNCTION eventloom._make_constraints_immediate() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_make_constraints_immediate';

-- Whether someone who lacks a role's rights can create objects in a schema.
CREATE OR REPLACE FUNCTION eventloom._is_open_to_others(schema oid, role oid) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT bool_or(creator = 0 OR NOT pg_has_role(creator, role, 'USAGE'))
    FROM pg_namespace n, pg_database d,
    LATERAL (SELECT n.nspowner UNION SELECT a.grantee FROM aclexplode(n.nspacl) a WHERE a.privilege_type = 'CREATE') g (grantee),
    LATERAL (SELECT CASE WHEN grantee = 'pg_database_owner'::regrole THEN d.datdba ELSE grantee END) c (creator)
    WHERE n.oid = schema AND d.datname = current_database()
$$;
-- Administration: the tenancy mode, the states of tenants, and who may use them.

CREATE OR REPLACE FUNCTION eventloom.enable_multi_tenancy() RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO eventloom.store (multi_tenant) VALUES (true) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM eventloom._audit('enable_multi_tenancy', NULL);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.enable_multi_tenancy IS
    'Switches the database to many tenants, for good. The tenant "default" keeps its events.';

CREATE OR REPLACE FUNCTION eventloom.create_tenant(tenant text, activate boolean DEFAULT true) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_tenant';
COMMENT ON FUNCTION eventloom.create_tenant(text, boolean) IS 'Adds a tenant: one row, no DDL.';

CREATE OR REPLACE FUNCTION eventloom.create_tenant(
    tenant eventloom.identifier, activate boolean DEFAULT true, if_not_exists boolean DEFAULT false
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_tenant';
COMMENT ON FUNCTION eventloom.create_tenant(eventloom.identifier, boolean, boolean) IS
    'Adds a tenant or, with if_not_exists, leaves the one that is there.';

-- Whether this transaction wrote the row with that xmin.
CREATE OR REPLACE FUNCTION eventloom._is_uncommitted(writer xid) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_is_uncommitted';

-- Lets a deletion find this transaction, whatever the tenant's state.
CREATE OR REPLACE FUNCTION eventloom._intend_write(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_intend_write';

-- The states that allow an action. The table of them is in states.c.
CREATE OR REPLACE FUNCTION eventloom._states(action text) RETURNS text[]
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_states';

-- Returns the tenant's state, or raises LM005 if it is not one of these.
CREATE OR REPLACE FUNCTION eventloom._require_state(tenant text, states text[]) RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_require_state';

-- The same under the lock that appends take, so after those in flight.
CREATE OR REPLACE FUNCTION eventloom._lock_tenant(tenant text, states text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    LOCK eventloom.events IN ROW EXCLUSIVE MODE;  -- first, as an append does
    PERFORM FROM eventloom.tenants t WHERE t.tenant = _lock_tenant.tenant FOR NO KEY UPDATE;
    RETURN eventloom._require_state(tenant, states);
END
$$;

-- Sessions remember which tenants may read their protected tables: see fence.c.
CREATE OR REPLACE FUNCTION eventloom._announce_fence() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_announce_fence';

CREATE OR REPLACE FUNCTION eventloom._set_state(tenant text, state text, action text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_triggers('eventloom.tenants', 'UPDATE');
    UPDATE eventloom.tenants t SET state = _set_state.state
    WHERE t.tenant = _set_state.tenant AND t.state <> _set_state.state;
    IF FOUND THEN
        PERFORM eventloom._audit(action, tenant, jsonb_build_object('state', state)), eventloom._wake(tenant);
        IF state <> ALL (eventloom._states('write')) THEN
            PERFORM eventloom._announce_fence();
        END IF;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.suspend_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('suspend'));
    PERFORM eventloom._set_state(tenant, 'suspended', 'suspend_tenant');
END
$$;
COMMENT ON FUNCTION eventloom.suspend_tenant IS
    'Waits for the appends in flight and refuses later ones. Reads go on.';

CREATE OR REPLACE FUNCTION eventloom.grant_tenant(tenant text, role regrole) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(role, 'role'), eventloom._intend_write(eventloom._check_name(tenant, 'tenant', 128));
    PERFORM eventloom._require_state(tenant, eventloom._states('grant'));
    IF NOT EXISTS (SELECT FROM pg_roles r WHERE r.oid = role) THEN
        RAISE undefined_object USING MESSAGE = 'argument "role" names no role';
    END IF;
    PERFORM eventloom._check_triggers('eventloom.tenant_grants', 'INSERT');
    INSERT INTO eventloom.tenant_grants VALUES (tenant, role) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM eventloom._audit('grant_tenant', tenant, jsonb_build_object('role', role));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.grant_tenant IS 'Lets a role, and its members, scope to a tenant.';

CREATE OR REPLACE FUNCTION eventloom.revoke_tenant(tenant text, role regrole) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(role, 'role'), eventloom._check_name(tenant, 'tenant', 128);
    PERFORM eventloom._check_triggers('eventloom.tenant_grants', 'DELETE');
    DELETE FROM eventloom.tenant_grants g
    WHERE g.tenant = revoke_tenant.tenant AND g.role = revoke_tenant.role;
    IF FOUND THEN
        PERFORM eventloom._audit('revoke_tenant', tenant, jsonb_build_object('role', role));
    ELSE
        RAISE WARNING 'role % has no grant of its own for tenant "%"', role, tenant;
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.revoke_tenant IS 'Undoes grant_tenant, for open transactions too.';
-- What a database remembers of moves. These records, not the router's, decide which copy of a tenant may be opened.
--
--   source:  sending   -> fenced -> handed_over      or, when the move is given up,  kept
--   target:  receiving -> ready  -> opened           or                              abandoned
--
-- The source hands over only once the target is ready, and cannot take that back. The target opens only after that.

CREATE TABLE eventloom.tenant_moves (
    tenant       text COLLATE "C" PRIMARY KEY,
    move_id      uuid NOT NULL,
    phase        text COLLATE "C" NOT NULL CHECK (phase IN (
                     'sending', 'fenced', 'handed_over', 'kept', 'receiving', 'ready', 'opened', 'abandoned')),
    peer         text COLLATE "C" NOT NULL,
    rows_left    boolean NOT NULL,
    tenant_state text COLLATE "C",
    fingerprint  text,
    sync_slots   text,
    changed_at   timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE eventloom.tenant_moves IS 'The last move of each tenant from or to this database.';
COMMENT ON COLUMN eventloom.tenant_moves.peer IS 'The router''s name for the other database.';
COMMENT ON COLUMN eventloom.tenant_moves.rows_left IS 'Whether the rows of protected tables stay in the source.';
COMMENT ON COLUMN eventloom.tenant_moves.tenant_state IS 'The state that the tenant had before the fence.';
COMMENT ON COLUMN eventloom.tenant_moves.fingerprint IS 'What must not change here during the copy.';
COMMENT ON COLUMN eventloom.tenant_moves.sync_slots IS 'A pattern for the slots of the target''s first copy.';
SELECT pg_extension_config_dump('eventloom.tenant_moves', '');

CREATE TABLE eventloom.move_markers (
    tenant text COLLATE "C" PRIMARY KEY,
    marker uuid NOT NULL
);
COMMENT ON TABLE eventloom.move_markers IS
    'Replicated with a moving tenant: a target that has a marker has all that the source committed before it.';
SELECT pg_extension_config_dump('eventloom.move_markers', '');

CREATE TABLE eventloom.widened_identities (
    relation regclass PRIMARY KEY,
    identity "char" NOT NULL,
    index    name
);
COMMENT ON TABLE eventloom.widened_identities IS 'The replica identities that moves have set to FULL, and will put back.';
SELECT pg_extension_config_dump('eventloom.widened_identities',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');

-- The tenant's record, if it is of that move and in one of these phases. The lock keeps it so.
CREATE OR REPLACE FUNCTION eventloom._lock_move(tenant text, move_id uuid, phases text[]) RETURNS eventloom.tenant_moves
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom.tenant_moves;
BEGIN
    SELECT * INTO move FROM eventloom.tenant_moves m WHERE m.tenant = tenant FOR UPDATE;
    IF (move.move_id = move_id AND move.phase = ANY (phases)) IS NOT TRUE THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the router''s record of the move of tenant "%s" is out of date', tenant),
            DETAIL = format('Database "%s" has %s.', current_database(),
                            CASE WHEN move.move_id = move_id THEN format('it in phase "%s"', move.phase) ELSE 'no such move' END),
            HINT = 'Call eventloom_router.reconcile().';
    END IF;
    RETURN move;
END
$$;

-- NULL if the tenant's record is of another move.
CREATE OR REPLACE FUNCTION eventloom._move_phase(tenant text, move_id uuid) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT m.phase FROM eventloom.tenant_moves m WHERE (m.tenant, m.move_id) = ($1, $2)
$$;

CREATE OR REPLACE FUNCTION eventloom._set_move_phase(tenant text, phase text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE eventloom.tenant_moves m SET phase = $2, changed_at = clock_timestamp() WHERE m.tenant = $1
$$;

CREATE OR REPLACE FUNCTION eventloom._record_move(
    tenant text, move_id uuid, phase text, peer text, rows_left boolean, fingerprint text
) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM eventloom.tenant_moves m WHERE m.tenant = $1;
    DELETE FROM eventloom.move_markers m WHERE m.tenant = $1;
    INSERT INTO eventloom.tenant_moves (tenant, move_id, phase, peer, rows_left, fingerprint) VALUES ($1, $2, $3, $4, $5, $6);
$$;

-- Between the fence and the opening, neither copy can be built into a new read model, and either may be the only one.
CREATE OR REPLACE FUNCTION eventloom._refuse_during_switch(action text, tenant text DEFAULT NULL) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    switching text := (SELECT min(m.tenant) FROM eventloom.tenant_moves m
                       WHERE m.phase IN ('fenced', 'ready') AND ($2 IS NULL OR m.tenant = $2));
BEGIN
    IF switching IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('%s while tenant "%s" is being switched to another database', action, switching),
            HINT = 'Try again. If that move was interrupted, finish it, or abort it and delete its old copies.';
    END IF;
END
$$;
-- The decision whether a tenant's data is to be deleted, which is the gate of every deletion.

CREATE OR REPLACE FUNCTION eventloom.decide_retention(
    tenant text, decision text, reason text, hold_until timestamptz DEFAULT NULL
) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    state text := eventloom._require_state(tenant, eventloom._states('decide'));
BEGIN
    PERFORM eventloom._check_name(reason, 'reason', 4096);
    decision := eventloom._check_word(decision, 'decision', '{delete, retain}');

    PERFORM eventloom._lock_removals(tenant, removing => false) WHERE decision = 'retain' OR hold_until IS NOT NULL;
    -- A deletion's next batch could overtake a wait for the row, but not one for this lock.
    PERFORM eventloom._lock_past(tenant) WHERE state = 'deleted';
    PERFORM eventloom._check_triggers('eventloom.retention_decisions', 'INSERT, UPDATE');
    INSERT INTO eventloom.retention_decisions
    VALUES (tenant, decision, reason, hold_until, eventloom._actor(), clock_timestamp())
    ON CONFLICT ON CONSTRAINT retention_decisions_pkey DO UPDATE
    SET (decision, reason, hold_until, decided_by, decided_at)
      = (excluded.decision, excluded.reason, excluded.hold_until, excluded.decided_by, excluded.decided_at);
    PERFORM eventloom._audit('decide_retention', tenant,
        jsonb_build_object('decision', decision, 'reason', reason, 'hold_until', hold_until));
END
$$;
COMMENT ON FUNCTION eventloom.decide_retention IS
    'Records whether a tenant''s data is to be deleted or retained, and any hold. It replaces the last decision.';

CREATE OR REPLACE FUNCTION eventloom._require_decision_to_delete(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    decided eventloom.retention_decisions;
BEGIN
    SELECT * INTO decided FROM eventloom.retention_decisions d
    WHERE d.tenant = _require_decision_to_delete.tenant FOR SHARE;
    IF decided.decision IS DISTINCT FROM 'delete' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: %s', tenant,
                             CASE WHEN FOUND THEN 'the decision is to retain it' ELSE 'there is no retention decision' END),
            HINT = 'Record a decision to delete with decide_retention().';
    ELSIF decided.hold_until > clock_timestamp() THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is on hold until %s', tenant, decided.hold_until),
            HINT = 'Wait, or lift the hold with a new decision.';
    END IF;
END
$$;
-- The policies that our tables must have. Scripts make them from this list, and the validator compares with it.

-- The tenant's policy is restrictive, so that no permissive policy can widen it.
-- Expressions are written as the server prints them.
CREATE OR REPLACE VIEW eventloom._own_policies WITH (security_invoker) AS
SELECT t.relation, p.name, p.permissive, p.grantee, p.visible, p.writable,
       format('CREATE POLICY %I ON %s AS %s TO %s USING (%s) WITH CHECK (%s)', p.name, t.relation,
              CASE WHEN p.permissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END, p.grantee, p.visible, p.writable)
           AS definition
FROM eventloom._own_tables t
JOIN (VALUES
    ('{events, scoped}'::text[], 'eventloom_rows', true, 'public', 'true', 'true'),
    ('{events}', 'eventloom_tenant', false, 'public',
     '((tenant = eventloom.current_tenant()) AND eventloom._durable(xmin))', '(tenant = eventloom.current_tenant())'),
    ('{scoped}', 'eventloom_tenant', false, 'public',
     '(tenant = eventloom.current_tenant())', '(tenant = eventloom.current_tenant())'),
    ('{administrative}', 'eventloom_administrators', true, 'eventloom_admin', 'true', 'true')
) p (kinds, name, permissive, grantee, visible, writable) ON t.kind = ANY (p.kinds);

-- Makes the policies that are missing. A table that has its own is not touched, so an update does not lock it.
CREATE OR REPLACE FUNCTION eventloom._set_policies() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', t.relation)
        FROM eventloom._own_tables t JOIN pg_class c ON c.oid = t.relation
        WHERE NOT (c.relrowsecurity AND c.relforcerowsecurity)
        UNION ALL
        SELECT o.definition FROM eventloom._own_policies o
        WHERE NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = o.relation AND p.polname = o.name)
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
-- Protected tables: the application's tables that are isolated as events are.

-- NULL unless the name is a uuid as PostgreSQL prints it: two spellings would share their rows.
CREATE OR REPLACE FUNCTION eventloom._as_uuid(tenant text) RETURNS uuid
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_as_uuid';

CREATE OR REPLACE FUNCTION eventloom._current_tenant_uuid() RETURNS uuid
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant_uuid';

-- The same for integers.
CREATE OR REPLACE FUNCTION eventloom._as_bigint(tenant text) RETURNS bigint
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_as_bigint';

CREATE OR REPLACE FUNCTION eventloom._current_tenant_bigint() RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant_bigint';

-- The table, and its partitions and children at every level.
CREATE OR REPLACE FUNCTION eventloom._table_tree(root regclass) RETURNS SETOF regclass
    LANGUAGE sql STABLE ROWS 3 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE tree (relation) AS (
        SELECT root::oid
        UNION
        SELECT i.inhrelid FROM pg_inherits i JOIN tree ON i.inhparent = tree.relation)
    SELECT relation::regclass FROM tree
$$;

-- What a tenant column is compared with, and as which type. No row if it cannot hold a tenant.
CREATE OR REPLACE FUNCTION eventloom._tenant_column(relation regclass, column_name name)
    RETURNS TABLE (base_type regtype, scope text, comparison text)
    LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
    SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT k.base_type, k.scope,
           format(CASE WHEN a.atttypid = k.base_type THEN '(%1$I = %3$s)' ELSE '((%I)::%s = %s)' END,
                  a.attname, k.base_type, k.scope)
    FROM pg_attribute a
    JOIN pg_type t ON t.oid = a.atttypid
    JOIN (VALUES ('text'::regtype, 'text'::regtype, 'eventloom.current_tenant()'),
                 ('varchar', 'text', 'eventloom.current_tenant()'),
                 ('uuid', 'uuid', 'eventloom._current_tenant_uuid()'),
                 ('smallint', 'smallint', 'eventloom._current_tenant_bigint()'),
                 ('integer', 'integer', 'eventloom._current_tenant_bigint()'),
                 ('bigint', 'bigint', 'eventloom._current_tenant_bigint()')) k (type, base_type, scope)
      ON k.type IN (t.oid, t.typbasetype)
    WHERE a.attrelid = relation AND a.attname = column_name
      AND NOT EXISTS (SELECT FROM pg_collation c WHERE c.oid = a.attcollation AND NOT c.collisdeterministic);
END
$$;

-- A condition that selects the rows of the tenant named $1, and none if the column cannot hold that name.
-- An index on the column serves it, and it means the same under any search_path.
CREATE OR REPLACE FUNCTION eventloom._tenant_condition(relation regclass, column_name name) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    base_type name := (SELECT t.typname FROM eventloom._tenant_column(relation, column_name) c
                       JOIN pg_type t ON t.oid = c.base_type);
BEGIN
    IF base_type IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('%s has no column "%s" that can hold a tenant', relation, column_name),
            HINT = 'Call eventloom.protect_table() with its tenant column, or eventloom.unprotect_table().';
    END IF;
    RETURN format('%I::pg_catalog.%I OPERATOR(pg_catalog.=) %s', column_name, base_type,
                  CASE base_type WHEN 'text' THEN '$1' WHEN 'uuid' THEN 'eventloom._as_uuid($1)'
                                 ELSE 'eventloom._as_bigint($1)' END);
END
$$;

-- Whether the table's policy is as protect_table makes it.
-- This and _tenant_column run once for each table, so they are in PL/pgSQL, which keeps their plans.
CREATE OR REPLACE FUNCTION eventloom._has_tenant_policy(relation regclass, tenant_column name) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
    SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM pg_policy p, eventloom._tenant_column(relation, tenant_column) c
        WHERE p.polrelid = relation AND p.polname = 'eventloom_tenant'
          AND p.polcmd = '*' AND NOT p.polpermissive AND p.polroles = '{0}'
          AND pg_get_expr(p.polqual, relation) = c.comparison
          AND pg_get_expr(p.polwithcheck, relation)
              = format('(%s AND eventloom._writable(eventloom.current_tenant()))', c.comparison));
END
$$;

-- The topmost protected table that a table is, or is part of. NULL if there is none.
--
-- A partial restore or NO INHERIT leaves a table with its policy but not listed, so an intact policy counts too.
-- Any role can write one, and the owner of a protected table can stop activations and deletions. So it counts only
-- if the owner could have called protect_table. That is tested first, because reading a policy waits for the table's lock.
CREATE OR REPLACE FUNCTION eventloom._protected_root(member regclass) RETURNS regclass
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE lineage (relation, height) AS (
        SELECT member::oid, 0
        UNION
        SELECT i.inhparent, l.height + 1 FROM pg_inherits i JOIN lineage l ON i.inhrelid = l.relation)
    SELECT l.relation::regclass FROM (SELECT * FROM lineage ORDER BY height DESC OFFSET 0) l
    WHERE CASE WHEN (SELECT true FROM eventloom.protected_tables m WHERE m.relation = l.relation::regclass) THEN true
               WHEN (SELECT c.relpersistence <> 't' AND c.relnamespace <> 'eventloom'::regnamespace
                            AND pg_has_role(c.relowner, 'eventloom_admin', 'USAGE')
                     FROM pg_class c WHERE c.oid = l.relation)
               THEN (SELECT eventloom._has_tenant_policy(p.polrelid, a.attname)
                     FROM pg_policy p
                     JOIN pg_depend d ON d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                     JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
                     WHERE p.polrelid = l.relation AND p.polname = 'eventloom_tenant' LIMIT 1) END
    ORDER BY l.height DESC LIMIT 1
$$;

-- The listed tables that still exist, and the topmost protected tables that are not listed.
-- The column of those, and a renamed one, is found through the policy.
CREATE OR REPLACE VIEW eventloom._manifest WITH (security_invoker) AS
SELECT m.relation,
       coalesce((SELECT a.attname FROM pg_attribute a WHERE a.attrelid = m.relation AND a.attname = m.tenant_column),
                (SELECT min(a.attname::text)::name
                 FROM pg_policy p
                 JOIN pg_depend d ON d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                 JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
                 WHERE p.polrelid = m.relation AND p.polname = 'eventloom_tenant'),
                m.tenant_column) AS tenant_column
FROM (SELECT l.relation, l.tenant_column FROM eventloom.protected_tables l
      UNION ALL
      SELECT p.polrelid::regclass, NULL FROM pg_policy p
      WHERE p.polname = 'eventloom_tenant'
        AND CASE WHEN (SELECT true FROM eventloom.protected_tables l WHERE l.relation = p.polrelid::regclass) IS NULL
                 THEN eventloom._protected_root(p.polrelid) = p.polrelid::regclass END) m
JOIN pg_class c ON c.oid = m.relation;

-- Lists a table, or with a NULL column unlists it. Only protect.c calls it, once the owner has altered the table.
CREATE OR REPLACE FUNCTION eventloom._list_table("table" regclass, column_name name, altered boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM eventloom.protected_tables m
    WHERE m.relation IN (SELECT eventloom._table_tree("table")) AND (m.relation <> "table" OR column_name IS NULL)
       OR NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = m.relation);
    IF column_name IS NULL THEN
        PERFORM eventloom._audit('unprotect_table', NULL, jsonb_build_object('table', "table"));
    ELSIF altered OR ("table", column_name) NOT IN (TABLE eventloom.protected_tables) THEN
        INSERT INTO eventloom.protected_tables VALUES ("table", column_name)
        ON CONFLICT (relation) DO UPDATE SET tenant_column = excluded.tenant_column;
        PERFORM eventloom._audit('protect_table', NULL, jsonb_build_object('table', "table", 'tenant_column', column_name));
    END IF;
END
$$;

-- The argument "table" of a function that alters an application's table.
CREATE OR REPLACE FUNCTION eventloom._check_own_table(relation regclass) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    class pg_class;
BEGIN
    PERFORM eventloom._check_name(relation::text, 'table', 512);
    SELECT * INTO class FROM pg_class c WHERE c.oid = relation;
    IF NOT FOUND THEN
        RAISE undefined_table USING MESSAGE = 'argument "table" names no table';
    ELSIF class.relkind NOT IN ('r', 'p') OR class.relpersistence = 't'
          OR class.relnamespace::regnamespace::text IN ('eventloom', 'pg_catalog', 'information_schema') THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is not a permanent table of the application', relation);
    ELSIF NOT pg_has_role(class.relowner, 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of table %s', relation);
    END IF;
END
$$;

-- A query on a parent ignores the policies of its partitions and children.
CREATE OR REPLACE FUNCTION eventloom._check_root_table(relation regclass) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parent regclass := (SELECT min(i.inhparent) FROM pg_inherits i WHERE i.inhrelid = relation);
BEGIN
    PERFORM eventloom._check_own_table(relation);
    IF parent IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is part of %s', relation, parent),
            HINT = 'Name the topmost table; its partitions are included.';
    END IF;
END
$$;

-- The next three run as the caller: an administrator may alter only the tables that it owns.
CREATE OR REPLACE FUNCTION eventloom._drop_scope_default(member regclass, column_name name) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_attrdef d JOIN pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum
               WHERE d.adrelid = member AND a.attname = column_name AND pg_get_expr(d.adbin, d.adrelid) ~ 'current_tenant') THEN
        EXECUTE format('ALTER TABLE ONLY %s ALTER %I DROP DEFAULT', member, column_name);
    END IF;
END
$$;

-- Returns whether anything was missing. A table that lacks nothing is not locked, so a rerun waits for no client.
CREATE OR REPLACE FUNCTION eventloom._add_protection("table" regclass, tenant_column name) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
DECLARE
    member record;
    tenant record;
    former_column name;
    message_level text := current_setting('client_min_messages');
    replaced text[] := ARRAY[]::text[];
    altered boolean := false;
BEGIN
    PERFORM eventloom._check_root_table("table"), eventloom._check_given(tenant_column, 'tenant_column');
    SELECT m.tenant_column INTO former_column FROM eventloom._manifest m WHERE m.relation = "table";
    SELECT * INTO tenant FROM eventloom._tenant_column("table", tenant_column);
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s has no column "%s" that can hold a tenant', "table", tenant_column),
            HINT = CASE WHEN EXISTS (SELECT FROM eventloom._tenant_column("table", former_column))
                THEN format('It is protected by the column "%s". Pass that as tenant_column.', former_column)
                ELSE 'Pass as tenant_column a uuid or integer column, or a text column with a deterministic collation.' END;
    END IF;

    FOR member IN
        SELECT t.relation, k.takes_default, e.old_default
        FROM eventloom._table_tree("table") WITH ORDINALITY t (relation, n)
        JOIN pg_class c ON c.oid = t.relation
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = tenant_column
        LEFT JOIN pg_attrdef d ON d.adrelid = c.oid AND d.adnum = a.attnum,
        pg_get_expr(d.adbin, d.adrelid) e (old_default),
        LATERAL (SELECT a.attidentity = '' AND a.attgenerated = ''
                        AND (tenant.base_type IN ('smallint', 'integer', 'bigint')
                             AND e.old_default ^@ 'nextval(') IS NOT TRUE) k (takes_default)
        WHERE (c.relrowsecurity AND c.relforcerowsecurity AND eventloom._has_tenant_policy(c.oid, tenant_column)
               AND (NOT k.takes_default OR e.old_default = tenant.scope)
               AND (SELECT bool_or(p.polpermissive) AND bool_and(p.polname <> 'eventloom_dropped')
                    FROM pg_policy p WHERE p.polrelid = c.oid)) IS NOT TRUE
        ORDER BY t.n
    LOOP
        -- This comes first for its lock, behind which a concurrent call finds the policies made.
        EXECUTE format('ALTER TABLE ONLY %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', member.relation);
        -- Rows need one permissive policy. Beside the application's own, ours would widen them.
        IF NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = member.relation AND p.polpermissive) THEN
            EXECUTE format('CREATE POLICY eventloom_rows ON %s USING (true) WITH CHECK (true)', member.relation);
        END IF;
        SET LOCAL client_min_messages = warning;
        EXECUTE format('DROP POLICY IF EXISTS eventloom_tenant ON %1$s; DROP POLICY IF EXISTS eventloom_dropped ON %1$s',
                       member.relation);
        PERFORM set_config('client_min_messages', message_level, true);
        EXECUTE format('CREATE POLICY eventloom_tenant ON %1$s AS RESTRICTIVE USING (%2$s)
                        WITH CHECK (%2$s AND eventloom._writable(eventloom.current_tenant()))',
                       member.relation, tenant.comparison);
        PERFORM eventloom._drop_scope_default(member.relation, former_column);
        IF member.takes_default THEN
            EXECUTE format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s', member.relation, tenant_column, tenant.scope);
            IF member.old_default <> tenant.scope AND member.old_default <> ALL (replaced) THEN
                RAISE NOTICE 'the scope replaces the default % of column "%" of %', member.old_default, tenant_column, member.relation
                    USING DETAIL = 'eventloom.unprotect_table() does not bring it back.';
                replaced := replaced || member.old_default;
            END IF;
        END IF;
        altered := true;
    END LOOP;
    RETURN altered;
END
$$;

-- Returns whether the table was protected.
CREATE OR REPLACE FUNCTION eventloom._remove_protection("table" regclass) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    member regclass;
    tenant_column name := (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = "table");
BEGIN
    PERFORM eventloom._check_own_table("table");
    IF tenant_column IS NULL THEN
        RAISE WARNING '% is not in eventloom.protected_tables', "table";
        RETURN false;
    ELSIF eventloom._protected_root("table") <> "table" THEN
        PERFORM eventloom._check_root_table("table");
    END IF;

    FOR member IN SELECT eventloom._table_tree("table") LOOP
        EXECUTE format('DROP POLICY IF EXISTS eventloom_tenant ON %s', member);
        IF NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = member AND p.polname <> 'eventloom_rows') THEN
            EXECUTE format('DROP POLICY IF EXISTS eventloom_rows ON %s', member);
            EXECUTE format('ALTER TABLE ONLY %s DISABLE ROW LEVEL SECURITY, NO FORCE ROW LEVEL SECURITY', member);
        END IF;
        PERFORM eventloom._drop_scope_default(member, tenant_column);
    END LOOP;
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.protect_table("table" regclass, tenant_column name DEFAULT 'tenant') RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_protect_table';
COMMENT ON FUNCTION eventloom.protect_table IS
    'Isolates a table and its partitions by tenant, as events are. Repeat it after adding a partition.';

CREATE OR REPLACE FUNCTION eventloom.unprotect_table("table" regclass) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_unprotect_table';
COMMENT ON FUNCTION eventloom.unprotect_table IS 'Undoes protect_table. The table''s own policies stay in force.';
-- Keys that leave out the tenant on purpose.

CREATE OR REPLACE FUNCTION eventloom.declare_global_key("table" regclass, key name, reason text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given("table", 'table'), eventloom._check_given(key, 'key'),
            eventloom._check_name(reason, 'reason', 4096);
    IF NOT EXISTS (SELECT FROM pg_constraint c WHERE c.conrelid = "table" AND c.conname = key)
       AND NOT EXISTS (SELECT FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
                       WHERE i.indrelid = "table" AND c.relname = key) THEN
        RAISE undefined_object USING MESSAGE = format('%s has no index or constraint "%s"', "table", key);
    ELSIF (SELECT c.relpersistence FROM pg_class c WHERE c.oid = "table") = 't' THEN
        -- A dump would name the table, and its restore would fail.
        RAISE invalid_parameter_value USING MESSAGE = format('%s is a temporary table', "table");
    END IF;
    DELETE FROM eventloom.global_keys g WHERE NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = g.relation);
    INSERT INTO eventloom.global_keys AS g VALUES ("table", key, reason)
    ON CONFLICT ON CONSTRAINT global_keys_pkey DO UPDATE SET reason = excluded.reason WHERE g.reason <> excluded.reason;
    IF FOUND THEN
        PERFORM eventloom._audit('declare_global_key', NULL,
            jsonb_build_object('table', "table", 'key', key, 'reason', reason));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.declare_global_key IS
    'Tells the validator that an index or constraint leaves out the tenant on purpose.';

CREATE OR REPLACE FUNCTION eventloom.undeclare_global_key("table" regclass, key name) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given("table", 'table'), eventloom._check_given(key, 'key');
    DELETE FROM eventloom.global_keys g WHERE g.relation = "table" AND g.key = undeclare_global_key.key;
    IF FOUND THEN
        PERFORM eventloom._audit('undeclare_global_key', NULL, jsonb_build_object('table', "table", 'key', key));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.undeclare_global_key IS 'Undoes declare_global_key.';
-- The types of events that the database knows, and the rules for their data.

CREATE TABLE eventloom.defined_types (
    type text COLLATE "C" PRIMARY KEY,
    rule jsonpath
);
COMMENT ON TABLE eventloom.defined_types IS 'What define_event_type has defined. Read event_types instead.';
SELECT pg_extension_config_dump('eventloom.defined_types', '');
SELECT eventloom._add_invalidation('eventloom.defined_types');

CREATE TABLE eventloom.types_required (singleton boolean PRIMARY KEY CHECK (singleton));
COMMENT ON TABLE eventloom.types_required IS 'It has a row while new events must have a defined type.';
SELECT pg_extension_config_dump('eventloom.types_required', '');
SELECT eventloom._add_invalidation('eventloom.types_required');

CREATE OR REPLACE FUNCTION eventloom._is_predicate(rule jsonpath) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_is_predicate';

CREATE OR REPLACE FUNCTION eventloom._check_type(type text, argument text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF starts_with(eventloom._check_name(type, argument, 256), '$') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('argument "%s" must not start with "$", which is reserved', argument);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.define_event_type(type text, rule jsonpath DEFAULT NULL) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_type(type, 'type'), eventloom._check_triggers('eventloom.defined_types', 'INSERT, UPDATE');
    IF octet_length(rule::text) > 65536 THEN
        RAISE program_limit_exceeded USING MESSAGE = 'argument "rule" is longer than 65536 bytes';
    ELSIF NOT eventloom._is_predicate(rule) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'argument "rule" must be a predicate, and this path selects values',
            HINT = 'Compare, as in $.amount > 0, or write exists($.amount).';
    ELSIF strpos(regexp_replace(rule::text, E'"(\\\\.|[^"\\\\])*"', '""', 'g'), '$""') > 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "rule" has a variable, which nothing would give a value';
    END IF;
    INSERT INTO eventloom.defined_types AS d VALUES (type, rule)
    ON CONFLICT ON CONSTRAINT defined_types_pkey DO UPDATE SET rule = rule WHERE d.rule::text IS DISTINCT FROM rule::text;
    IF FOUND THEN
        PERFORM eventloom._audit('define_event_type', NULL, jsonb_build_object('type', type, 'rule', rule));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.define_event_type IS
    'Defines a type in all tenants, with a predicate that the data of its new events must meet. It replaces an earlier rule.';

CREATE OR REPLACE FUNCTION eventloom.undefine_event_type(type text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_name(type, 'type', 256), eventloom._check_triggers('eventloom.defined_types', 'DELETE');
    DELETE FROM eventloom.defined_types d WHERE d.type = type;
    PERFORM eventloom._audit('undefine_event_type', NULL, jsonb_build_object('type', type)) WHERE FOUND;
    RETURN FOUND;
END
$$;
COMMENT ON FUNCTION eventloom.undefine_event_type IS 'Removes a type''s definition and rule. False if it has none.';

CREATE OR REPLACE FUNCTION eventloom.require_event_types(required boolean) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(required, 'required'), eventloom._check_triggers('eventloom.types_required', 'INSERT, DELETE');
    IF required THEN
        INSERT INTO eventloom.types_required VALUES (true) ON CONFLICT DO NOTHING;
    ELSE
        DELETE FROM eventloom.types_required;
    END IF;
    PERFORM eventloom._audit('require_event_types', NULL, jsonb_build_object('required', required)) WHERE FOUND;
END
$$;
COMMENT ON FUNCTION eventloom.require_event_types IS 'Sets whether appends refuse the types that are not defined.';
-- Upcasters: how stored events of an old type are read.

CREATE TABLE eventloom.upcasters (
    from_type   text COLLATE "C" PRIMARY KEY,
    to_type     text COLLATE "C" NOT NULL,
    function    text,     -- a name and not an OID, so that it can be dropped and made again
    owner       regrole,  -- whom it runs as
    search_path text
);
COMMENT ON TABLE eventloom.upcasters IS 'What create_upcaster has registered.';
SELECT pg_extension_config_dump('eventloom.upcasters', '');
SELECT eventloom._add_invalidation('eventloom.upcasters');

-- The types, with the others that a filter on them matches.
CREATE OR REPLACE FUNCTION eventloom._type_names(types text[]) RETURNS text[]
    LANGUAGE c STABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_type_names';

-- False if it is there already. The public function is in projections/, whose checkpoints it concerns.
CREATE OR REPLACE FUNCTION eventloom._add_upcaster(from_type text, to_type text, function text, owner regrole, search_path text)
    RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    existing eventloom.upcasters;
BEGIN
    PERFORM eventloom._check_type(from_type, 'from_type'), eventloom._check_type(to_type, 'to_type'),
            eventloom._require_read_committed('create_upcaster'), eventloom._check_triggers('eventloom.upcasters', 'INSERT, UPDATE');

    -- Two at once could close a cycle.
    LOCK eventloom.upcasters IN SHARE ROW EXCLUSIVE MODE;
    SELECT * INTO existing FROM eventloom.upcasters u WHERE u.from_type = from_type;
    IF existing.to_type <> to_type THEN
        RAISE duplicate_object USING
            MESSAGE = format('type "%s" has an upcaster already, to "%s"', from_type, existing.to_type),
            HINT = 'Give that type an upcaster in turn, or call eventloom.drop_upcaster() first.';
    ELSIF from_type IN (WITH RECURSIVE chain (type) AS (
                            SELECT to_type COLLATE "C" UNION SELECT u.to_type FROM chain c JOIN eventloom.upcasters u ON u.from_type = c.type)
                        SELECT c.type FROM chain c) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('an upcaster from "%s" to "%s" would make a cycle', from_type, to_type),
            HINT = 'Give each shape of the data a name of its own.';
    ELSIF existing IS NOT DISTINCT FROM ROW(from_type, to_type, function, owner, search_path)::eventloom.upcasters THEN
        RETURN false;
    END IF;

    INSERT INTO eventloom.upcasters VALUES (from_type, to_type, function, owner, search_path)
    ON CONFLICT ON CONSTRAINT upcasters_pkey DO UPDATE SET (function, owner, search_path) = (function, owner, search_path);
    IF cardinality(eventloom._type_names(ARRAY[to_type])) > 1000 THEN
        RAISE program_limit_exceeded USING MESSAGE = format('type "%s" would have more than 1000 names', to_type);
    END IF;
    PERFORM eventloom._audit('create_upcaster', NULL,
        jsonb_build_object('from_type', from_type, 'to_type', to_type, 'function', function, 'owner', owner));
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.drop_upcaster(from_type text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_name(from_type, 'from_type', 256), eventloom._check_triggers('eventloom.upcasters', 'DELETE');
    DELETE FROM eventloom.upcasters u WHERE u.from_type = from_type;
    PERFORM eventloom._audit('drop_upcaster', NULL, jsonb_build_object('from_type', from_type)) WHERE FOUND;
    RETURN FOUND;
END
$$;
COMMENT ON FUNCTION eventloom.drop_upcaster IS 'Has events of a type read as they were stored again. False if it has no upcaster.';

-- It has its owner's rights: definitions are the same for all tenants.
CREATE OR REPLACE VIEW eventloom.event_types AS
SELECT coalesce(d.type, u.from_type) AS type, d.type IS NOT NULL AS defined, d.rule,
       d.type IS NOT NULL OR NOT EXISTS (SELECT FROM eventloom.types_required) AS accepted,
       u.to_type AS upcast_to, u.function AS upcaster
FROM eventloom.defined_types d FULL JOIN eventloom.upcasters u ON u.from_type = d.type;
COMMENT ON VIEW eventloom.event_types IS 'Each type that is defined or has an upcaster, and whether appends accept it.';
-- The functions that append. None is STRICT: a NULL must be an error, not a silent no-op.

CREATE OR REPLACE FUNCTION eventloom.append(
    tenant text, stream text, expected eventloom.expected_version, append_id anycompatible, events jsonb
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append';
COMMENT ON FUNCTION eventloom.append(text, text, eventloom.expected_version, anycompatible, jsonb) IS
    'Appends events to a stream if it is as expected. Repeating an append id returns the original events.';

CREATE OR REPLACE FUNCTION eventloom.append(
    stream text, expected eventloom.expected_version, append_id anycompatible, events jsonb
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append';
COMMENT ON FUNCTION eventloom.append(text, eventloom.expected_version, anycompatible, jsonb) IS
    'Appends events to a stream of the tenant in scope.';

CREATE OR REPLACE FUNCTION eventloom.append_on_commit(
    stream text, expected eventloom.expected_version, append_id anycompatible, events jsonb, tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_append_on_commit';
COMMENT ON FUNCTION eventloom.append_on_commit IS
    'Queues an append for the commit, which then takes the tenant''s lock and checks the stream again.';

CREATE OR REPLACE FUNCTION eventloom._store_queued(tenant text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_store_queued';

CREATE OR REPLACE FUNCTION eventloom.set_metadata(metadata jsonb) RETURNS jsonb
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_set_metadata';
COMMENT ON FUNCTION eventloom.set_metadata IS
    'Adds these keys to the metadata of every event that the rest of the transaction appends or captures.';

CREATE OR REPLACE FUNCTION eventloom.append_many(append_id anycompatible, appends jsonb, tenant text DEFAULT NULL)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'eventloom_append_many';
COMMENT ON FUNCTION eventloom.append_many IS
    'Checks and appends to several streams, all or nothing, under one append id.';

CREATE OR REPLACE FUNCTION eventloom.append_if(
    stream text, condition jsonb, append_id anycompatible, events jsonb, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_if';
COMMENT ON FUNCTION eventloom.append_if IS
    'Appends only if no event after the condition''s offset matches its query.';

CREATE OR REPLACE FUNCTION eventloom.close_stream(
    stream text, expected eventloom.expected_version, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_close_stream';
COMMENT ON FUNCTION eventloom.close_stream IS
    'Appends a $closed event, after which the stream takes no more.';
-- The functions that read.

CREATE OR REPLACE FUNCTION eventloom.read_stream(
    stream text, from_version bigint DEFAULT NULL, to_version bigint DEFAULT NULL,
    max_count bigint DEFAULT NULL, backward boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_stream';
COMMENT ON FUNCTION eventloom.read_stream IS
    'A stream''s events by version, bounds inclusive; all of them by default.';

-- Beside the signatures of 0.1.0, with their defaults, a longer one would make calls ambiguous. So each has become three:
--   _NAME_0_1   the old function itself, renamed by the update, for the views that depend on it
--   NAME        with the old arguments and no defaults, for the grants that name it. They bind all three: see base/signatures.h.
--   NAME        with all arguments. Its tenant is anycompatible, so that a call that fits both goes to the other.
CREATE OR REPLACE FUNCTION eventloom._read_log_0_1(
    after_offset bigint DEFAULT 0, max_count bigint DEFAULT 1000, up_to bigint DEFAULT NULL,
    types text[] DEFAULT NULL, tags text[] DEFAULT NULL, stream_prefix text DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_read_log';
COMMENT ON FUNCTION eventloom._read_log_0_1 IS 'read_log, for views that were made with 0.1.0.';

CREATE OR REPLACE FUNCTION eventloom.read_log(
    after_offset bigint, max_count bigint, up_to bigint, types text[], tags text[], stream_prefix text, tenant text
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_read_log';
COMMENT ON FUNCTION eventloom.read_log(bigint, bigint, bigint, text[], text[], text, text) IS
    'A page of the tenant''s events by offset: any of the types, all of the tags.';

CREATE OR REPLACE FUNCTION eventloom.read_log(
    after_offset bigint DEFAULT 0, max_count bigint DEFAULT 1000, up_to bigint DEFAULT NULL,
    types text[] DEFAULT NULL, tags text[] DEFAULT NULL, stream_prefix text DEFAULT NULL,
    tenant anycompatible DEFAULT NULL::text, backward boolean DEFAULT false, after_event_id uuid DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_read_log';
COMMENT ON FUNCTION eventloom.read_log(bigint, bigint, bigint, text[], text[], text, anycompatible, boolean, uuid) IS
    'A page of the tenant''s events by offset, from either end: any of the types, all of the tags.';

CREATE OR REPLACE FUNCTION eventloom._read_query_0_1(
    query jsonb, after_offset bigint DEFAULT 0, max_count bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_query';
COMMENT ON FUNCTION eventloom._read_query_0_1 IS 'read_query, for views that were made with 0.1.0.';

CREATE OR REPLACE FUNCTION eventloom.read_query(query jsonb, after_offset bigint, max_count bigint, tenant text)
    RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_query';
COMMENT ON FUNCTION eventloom.read_query(jsonb, bigint, bigint, text) IS 'The events that match a query of types and tags, by offset.';

CREATE OR REPLACE FUNCTION eventloom.read_query(
    query jsonb, after_offset bigint DEFAULT 0, max_count bigint DEFAULT NULL, tenant anycompatible DEFAULT NULL::text,
    backward boolean DEFAULT false, after_event_id uuid DEFAULT NULL, up_to bigint DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_query';
COMMENT ON FUNCTION eventloom.read_query(jsonb, bigint, bigint, anycompatible, boolean, uuid, bigint) IS
    'The events that match a query of types and tags, by offset, from either end; all of them by default.';

CREATE OR REPLACE FUNCTION eventloom.read_append(append_id anycompatible, tenant text DEFAULT NULL)
    RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_read_append';
COMMENT ON FUNCTION eventloom.read_append IS 'The events that were stored under an append id, if any.';

CREATE OR REPLACE FUNCTION eventloom.stream_version(stream text, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'eventloom_stream_version';
COMMENT ON FUNCTION eventloom.stream_version IS 'The version of a stream''s last event, or 0.';

CREATE OR REPLACE FUNCTION eventloom.first_version(stream text, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'eventloom_first_version';
COMMENT ON FUNCTION eventloom.first_version IS 'The version with which a stream begins: 1, unless events have been removed from it.';

CREATE OR REPLACE FUNCTION eventloom.head_offset(tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'eventloom_head_offset';
COMMENT ON FUNCTION eventloom.head_offset IS 'The offset of the tenant''s last event, or 0.';

CREATE OR REPLACE FUNCTION eventloom.offset_at(moment timestamptz, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 500 AS 'MODULE_PATHNAME', 'eventloom_offset_at';
COMMENT ON FUNCTION eventloom.offset_at IS 'The last offset that was recorded at or before a moment, or 0.';

CREATE OR REPLACE FUNCTION eventloom.list_streams(
    prefix text DEFAULT NULL, after text DEFAULT NULL, max_count bigint DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS TABLE (stream text, stream_version bigint)
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_list_streams';
COMMENT ON FUNCTION eventloom.list_streams IS 'The tenant''s streams and their versions, in byte order.';
-- Events as they are stored, in the table or in the archive.

-- Those of a range of offsets or, with a stream, of versions. A NULL bound gives none. It checks its caller.
CREATE OR REPLACE FUNCTION eventloom._stored_events(
    tenant text, stream text, first bigint, last bigint, max_count bigint DEFAULT NULL, types text[] DEFAULT NULL,
    with_data boolean DEFAULT false
) RETURNS SETOF eventloom._stored_event
    LANGUAGE c STABLE PARALLEL SAFE ROWS 100 AS 'MODULE_PATHNAME', 'eventloom_stored_events';

-- By the latest commits, at any isolation level.
CREATE OR REPLACE FUNCTION eventloom._is_erased(tenant text, stream text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_is_erased';

-- A condition on `archived` leaves one branch, which can then be read in order: by `segment`, or by offset.
CREATE OR REPLACE VIEW eventloom._all_events WITH (security_invoker) AS
SELECT s.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, e.data, e.metadata, e.tags, e.append_id,
       e.recorded_at, e.append_position, true AS archived, s.last_offset AS segment, s.xmin AS writer
FROM eventloom.archive_segments s, eventloom._stored_events(s.tenant, NULL, s.first_offset, s.last_offset) e
UNION ALL
SELECT e.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, e.data, e.metadata, e.tags, e.append_id,
       e.recorded_at, e.append_position, false, NULL, e.xmin
FROM eventloom.events e;

CREATE OR REPLACE VIEW eventloom.all_events WITH (security_invoker) AS
SELECT e.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, e.data, e.metadata, e.tags, e.append_id,
       e.recorded_at, e.append_position
FROM eventloom._all_events e;
COMMENT ON VIEW eventloom.all_events IS
    'The rows of eventloom.events and of the archive. A query on it unpacks all of a tenant''s segments; the read functions do not.';

-- The streams that are erased, whether or not their marks have expired.
CREATE OR REPLACE VIEW eventloom._erased_streams WITH (security_invoker) AS
SELECT e.tenant, e.stream, e.recorded_at FROM eventloom.events e WHERE e.type = '$erased'
UNION ALL
SELECT a.tenant, a.stream, a.recorded_at FROM eventloom.archived_streams a WHERE a.type = '$erased'
UNION ALL
SELECT r.tenant, r.stream, r.recorded_at FROM eventloom.removed_streams r WHERE r.type = '$erased';

-- The segments that have events of a stream, up to a version.
CREATE OR REPLACE FUNCTION eventloom._segments_of(tenant text, stream text, last_version bigint)
    RETURNS TABLE (first_offset bigint, last_offset bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    archived bigint := (SELECT least(a.stream_version, last_version) FROM eventloom.archived_streams a
                        WHERE (a.tenant, a.stream) = (tenant, stream));
    version bigint := 0;
BEGIN
    LOOP
        SELECT s.* INTO first_offset, last_offset
        FROM eventloom._stored_events(tenant, stream, version + 1, archived, 1) e, eventloom._segment_at(tenant, e.tenant_offset) s;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
        SELECT max(e.stream_version) INTO version
        FROM eventloom._stored_events(tenant, NULL, first_offset, last_offset) e WHERE e.stream = stream;
    END LOOP;
END
$$;
-- Snapshots of streams.

-- Whether this transaction may store what it has made from the tenant's events: not if a redaction overlaps it.
-- If so, a redaction that comes later waits in _lock_redaction, and then finds the copy.
CREATE OR REPLACE FUNCTION eventloom._may_keep_copy(tenant text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_may_keep_copy';
CREATE OR REPLACE FUNCTION eventloom._lock_redaction(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_redaction';

CREATE OR REPLACE FUNCTION eventloom._save_snapshot(
    tenant text, stream text, stream_version bigint, state jsonb, schema_version integer
) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    erased boolean;
BEGIN
    PERFORM eventloom._writable(tenant), eventloom._check_triggers('eventloom.snapshots', 'INSERT, UPDATE');
    IF NOT eventloom._may_keep_copy(tenant) THEN
        RETURN false;
    END IF;

    -- A lock puts this before or after an erasure, without holding up appends. It is the event's, unless that
    -- may leave the table: then an erasure takes the lock of a redaction.
    IF eventloom._has_past(tenant) THEN
        SELECT eventloom._is_erased(tenant, stream) INTO erased WHERE stream_version BETWEEN 1 AND eventloom._version(tenant, stream);
        IF NOT erased AND NOT EXISTS (SELECT FROM eventloom._stored_events(tenant, stream, stream_version, stream_version)) AND NOT EXISTS (
            SELECT FROM eventloom.removed_streams r WHERE (r.tenant, r.stream, r.stream_version) = (tenant, stream, stream_version))
        THEN
            RETURN false;  -- the events that are left could not follow it
        END IF;
    ELSE
        SELECT e.data IS NULL OR e.type = '$erased' INTO erased FROM eventloom.events e
        WHERE (e.tenant, e.stream, e.stream_version) = (tenant, stream, stream_version) AND eventloom._durable(e.xmin)
        FOR SHARE;
        IF NOT FOUND AND eventloom._has_past(tenant) THEN
            RETURN eventloom._save_snapshot(tenant, stream, stream_version, state, schema_version);
        END IF;
    END IF;
    IF erased IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('stream "%s" has no version %s to take a snapshot of', stream, stream_version);
    ELSIF erased THEN
        RAISE SQLSTATE 'LM006' USING MESSAGE = format('stream "%s" has been erased', stream);
    END IF;

    INSERT INTO eventloom.snapshots AS s VALUES (tenant, stream, schema_version, stream_version, state)
    ON CONFLICT ON CONSTRAINT snapshots_pkey DO UPDATE
    SET stream_version = excluded.stream_version, state = excluded.state, saved_at = excluded.saved_at
    WHERE s.stream_version <= excluded.stream_version;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.save_snapshot(
    stream text, stream_version bigint, state jsonb, schema_version integer DEFAULT 1, tenant text DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_save_snapshot';
COMMENT ON FUNCTION eventloom.save_snapshot IS
    'Keeps a stream''s state as of a version. False if a newer snapshot is there already, or a redaction overlaps.';

CREATE OR REPLACE FUNCTION eventloom.load_stream(stream text, schema_version integer DEFAULT 1, tenant text DEFAULT NULL)
    RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_load_stream';
COMMENT ON FUNCTION eventloom.load_stream IS
    'The newest usable snapshot, as an envelope of type $snapshot, then the events after it.';
-- Appends that wait for a time, and the record of those that failed.

CREATE TABLE eventloom.timers (
    tenant          text COLLATE "C" NOT NULL,
    key             text COLLATE "C" NOT NULL CHECK (octet_length(key) BETWEEN 1 AND 256),
    due_at          timestamptz NOT NULL CHECK (isfinite(due_at)),
    stream          text COLLATE "C" NOT NULL CHECK (octet_length(stream) BETWEEN 1 AND 512),
    expected        eventloom.expected_version NOT NULL,
    events          jsonb NOT NULL,
    metadata        jsonb NOT NULL,  -- of the transaction that scheduled it
    scheduled_at    timestamptz NOT NULL,
    fire_at         timestamptz CHECK (fire_at >= due_at AND isfinite(fire_at)),  -- the next attempt; NULL after the last
    attempts        integer NOT NULL DEFAULT 0 CHECK (attempts >= 0),
    failed_at       timestamptz,
    failed_sqlstate text,
    error           text,
    PRIMARY KEY (tenant, key)
);
CREATE INDEX timers_due ON eventloom.timers (fire_at);
CREATE INDEX timers_of_stream ON eventloom.timers (tenant, stream);
CREATE INDEX timers_due_in_tenant ON eventloom.timers (tenant, fire_at, scheduled_at);
COMMENT ON TABLE eventloom.timers IS 'What schedule_append has scheduled. Read pending_timers and failed_timers instead.';
SELECT pg_extension_config_dump('eventloom.timers', '');

-- No key, for which one tenant's first timer would wait for another's.
CREATE TABLE eventloom.timer_homes (home text NOT NULL);
COMMENT ON TABLE eventloom.timer_homes IS 'The installations in which background workers may fire the timers.';
SELECT pg_extension_config_dump('eventloom.timer_homes', '');

-- Whether timers belong here, and not just to the database that this is a copy of. `adopt` makes it so.
CREATE OR REPLACE FUNCTION eventloom._timers_are_home(adopt boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := eventloom._installation_of('eventloom.timers');
    known boolean := EXISTS (SELECT FROM eventloom.timer_homes h WHERE h.home = here);
BEGIN
    IF adopt AND NOT known THEN
        INSERT INTO eventloom.timer_homes VALUES (here);
    END IF;
    RETURN adopt OR known;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._schedule(
    tenant text, key text, due_at timestamptz, stream text, expected text, events jsonb, metadata text
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_triggers('eventloom.timers', 'INSERT, UPDATE'), eventloom._timers_are_home(adopt => true);

    -- A redaction that begins from now on waits for this transaction, and finds the timer.
    PERFORM eventloom._may_keep_copy(tenant);
    INSERT INTO eventloom.timers
    VALUES (tenant, key, due_at, stream, expected, events, coalesce(nullif(metadata, ''), '{}')::jsonb, clock_timestamp(), due_at)
    ON CONFLICT ON CONSTRAINT timers_pkey DO UPDATE
    SET (due_at, stream, expected, events, metadata, scheduled_at, fire_at)
        = (due_at, stream, excluded.expected, events, excluded.metadata, excluded.scheduled_at, due_at),
        attempts = 0, failed_at = NULL, failed_sqlstate = NULL, error = NULL;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.schedule_append(
    key text, due_at timestamptz, stream text, expected eventloom.expected_version, events jsonb, tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_schedule_append';
COMMENT ON FUNCTION eventloom.schedule_append IS
    'Has events appended at a later time, if the stream is then as expected. It replaces a timer with that key.';

CREATE OR REPLACE FUNCTION eventloom._cancel(tenant text, key text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_triggers('eventloom.timers', 'DELETE');
    DELETE FROM eventloom.timers t WHERE (t.tenant, t.key) = (tenant, key);
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.cancel_scheduled(key text, tenant text DEFAULT NULL) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_cancel_scheduled';
COMMENT ON FUNCTION eventloom.cancel_scheduled IS 'Removes a pending or failed timer. False if there is none with that key.';

-- It has its owner's rights, and checks its caller itself. Two branches let a reader's tenant reach an index.
CREATE OR REPLACE VIEW eventloom._visible_timers WITH (security_barrier) AS
SELECT t.tenant, t.key, t.due_at, t.stream, t.expected, t.events, t.metadata, t.scheduled_at, t.fire_at, t.attempts,
       t.failed_at, t.failed_sqlstate, CASE WHEN pg_has_role('eventloom_admin', 'USAGE') THEN t.error END AS error
FROM (SELECT * FROM eventloom.timers t WHERE (SELECT eventloom._view_scope()) IS NULL
      UNION ALL
      SELECT * FROM eventloom.timers t WHERE t.tenant = (SELECT eventloom._view_scope())) t;

CREATE OR REPLACE VIEW eventloom.pending_timers WITH (security_invoker) AS
SELECT t.tenant, t.key, t.due_at, t.stream, t.expected, t.events, t.scheduled_at, t.attempts, t.failed_sqlstate, t.error
FROM eventloom._visible_timers t WHERE t.fire_at IS NOT NULL;
COMMENT ON VIEW eventloom.pending_timers IS 'The timers that have yet to fire: in all tenants for administrators, in the scope for readers.';

CREATE OR REPLACE VIEW eventloom.failed_timers WITH (security_invoker) AS
SELECT t.tenant, t.key, t.due_at, t.stream, t.expected, t.events, t.failed_at, t.failed_sqlstate, t.error
FROM eventloom._visible_timers t WHERE t.fire_at IS NULL;
COMMENT ON VIEW eventloom.failed_timers IS 'The timers whose append failed, until they are scheduled again or cancelled.';
-- The queries of fire.c, and those that find the tenants with timers to fire.

-- Whether the tenant has a timer that was both scheduled and due by then.
CREATE OR REPLACE FUNCTION eventloom._has_due_timer(tenant text, due_by timestamptz, scheduled_by timestamptz) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM FROM eventloom.timers t WHERE t.tenant = tenant AND t.fire_at <= due_by AND t.scheduled_at <= scheduled_by
    ORDER BY t.fire_at, t.scheduled_at LIMIT 1;
    RETURN FOUND;
END
$$;

-- Locks the first due timer that nobody is changing, and returns its key.
CREATE OR REPLACE FUNCTION eventloom._lock_timer(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    due_by timestamptz := clock_timestamp();
BEGIN
    RETURN (SELECT t.key FROM eventloom.timers t WHERE t.tenant = tenant AND t.fire_at <= due_by
            ORDER BY t.fire_at, t.scheduled_at LIMIT 1 FOR UPDATE SKIP LOCKED);
END
$$;

-- Removes that timer, and returns it.
CREATE OR REPLACE FUNCTION eventloom._take_timer(tenant text)
    RETURNS TABLE (key text, stream text, expected eventloom.expected_version, events jsonb, metadata text)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    first text := eventloom._lock_timer(tenant);
BEGIN
    RETURN QUERY DELETE FROM eventloom.timers t WHERE (t.tenant, t.key) = (tenant, first)
                 RETURNING t.key COLLATE "default", t.stream COLLATE "default", t.expected, t.events,
                           coalesce(nullif(t.metadata, '{}')::text, '');
END
$$;

-- Records the failure of the first due timer, if it is still the one that failed. A NULL key stands for any.
-- A refusal is final. A cancel, or the end of the process, may not be the timer's fault. Returns true if it was final.
CREATE OR REPLACE FUNCTION eventloom._fail_timer(tenant text, key text, failure text, error text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    first text := eventloom._lock_timer(tenant);
    final boolean;
BEGIN
    UPDATE eventloom.timers t
    SET (attempts, fire_at) = (
            SELECT made, CASE WHEN eventloom._passes(failure) OR starts_with(failure, '57')
                              THEN eventloom._retry_time(made, failure) END
            FROM eventloom._count_attempt(t.attempts, t.failed_sqlstate, failure) made),
        failed_at = clock_timestamp(), failed_sqlstate = failure, error = eventloom._error_text(error)
    WHERE (t.tenant, t.key) = (tenant, first) AND first = coalesce(key, first)
    RETURNING t.fire_at IS NULL INTO final;
    RETURN coalesce(final, false);
END
$$;

-- The tenants with a timer that became due in a span of time. A last row, without a tenant, has the next such time.
CREATE OR REPLACE FUNCTION eventloom._due_timers(after timestamptz, up_to timestamptz) RETURNS TABLE (tenant text, due_at timestamptz)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT t.tenant COLLATE "default", up_to
    FROM (SELECT DISTINCT t.tenant FROM (SELECT t.tenant FROM eventloom.timers t WHERE t.fire_at > after AND t.fire_at <= up_to
                                         ORDER BY t.fire_at OFFSET 0) t) t
    WHERE (SELECT s.state FROM eventloom.tenants s WHERE s.tenant = t.tenant) = ANY (eventloom._states('append'))
    UNION ALL
    (SELECT NULL, t.fire_at FROM eventloom.timers t WHERE t.fire_at > up_to ORDER BY t.fire_at LIMIT 1);
END
$$;
-- What a projection keeps for a tenant beside its checkpoint.

CREATE INDEX checkpoints_due ON eventloom.checkpoints (name, version, retry_at) WHERE retry_at IS NOT NULL;
CREATE INDEX checkpoints_leased ON eventloom.checkpoints (name, version, lease_until) WHERE lease_until IS NOT NULL;

CREATE TABLE eventloom.starts (
    tenant        text COLLATE "C" NOT NULL,
    name          text COLLATE "C" NOT NULL,
    version       integer NOT NULL,
    tenant_offset bigint NOT NULL CHECK (tenant_offset >= 0),
    PRIMARY KEY (tenant, name, version)
);
COMMENT ON TABLE eventloom.starts IS 'The last offset that a projection leaves out, if it did not start at the beginning.';
SELECT pg_extension_config_dump('eventloom.starts', '');

-- Not in the checkpoint, which readers see.
CREATE TABLE eventloom.failures (
    tenant  text COLLATE "C" NOT NULL,
    name    text COLLATE "C" NOT NULL,
    version integer NOT NULL,
    stream  text COLLATE "C",
    error   text,
    PRIMARY KEY (tenant, name, version)
);
COMMENT ON TABLE eventloom.failures IS 'The text of a checkpoint''s failure. Read projection_failures instead.';
SELECT pg_extension_config_dump('eventloom.failures', '');

-- One row stands for an event and all the later ones of its stream.
CREATE TABLE eventloom.held_streams (
    tenant          text COLLATE "C" NOT NULL,
    name            text COLLATE "C" NOT NULL,
    version         integer NOT NULL,
    stream          text COLLATE "C" NOT NULL CHECK (octet_length(stream) BETWEEN 1 AND 512),
    stream_version  bigint NOT NULL CHECK (stream_version > 0),
    tenant_offset   bigint NOT NULL CHECK (tenant_offset > 0),  -- of that event, or a lower one if it has not failed
    attempts        integer NOT NULL CHECK (attempts BETWEEN 0 AND 1000000001),
    retry_at        timestamptz CHECK (isfinite(retry_at)),     -- NULL: it is parked
    failed_at       timestamptz,
    failed_sqlstate text,
    error           text,
    PRIMARY KEY (tenant, name, version, stream)
);
CREATE INDEX held_streams_due ON eventloom.held_streams (name, version, retry_at) WHERE retry_at IS NOT NULL;
CREATE INDEX held_streams_due_in_tenant ON eventloom.held_streams (tenant, name, version, retry_at);
COMMENT ON TABLE eventloom.held_streams IS 'The streams that a projection has set aside. Read parked_events instead.';
SELECT pg_extension_config_dump('eventloom.held_streams', '');

-- groups/README.md explains these two. Their arrays run side by side, and are mostly too short-lived to compress.
CREATE TABLE eventloom.group_states (
    tenant   text COLLATE "C" NOT NULL,
    name     text COLLATE "C" NOT NULL,
    version  integer NOT NULL,
    token    bigint NOT NULL,
    passed   bigint NOT NULL,
    claims   bigint[] NOT NULL,
    streams  text[] COLLATE "C" NOT NULL,
    versions bigint[] NOT NULL,
    offsets  bigint[] NOT NULL,
    attempts integer[] NOT NULL,
    PRIMARY KEY (tenant, name, version, token)
) WITH (toast_tuple_target = 8160);
ALTER TABLE eventloom.group_states
    ALTER streams SET STORAGE EXTERNAL, ALTER versions SET STORAGE EXTERNAL,
    ALTER offsets SET STORAGE EXTERNAL, ALTER attempts SET STORAGE EXTERNAL;
COMMENT ON TABLE eventloom.group_states IS 'How far a consumer group has come in a tenant, and the streams that it has to return to.';
SELECT pg_extension_config_dump('eventloom.group_states', '');

CREATE TABLE eventloom.group_claims (
    tenant      text COLLATE "C" NOT NULL,
    name        text COLLATE "C" NOT NULL,
    version     integer NOT NULL,
    token       bigint NOT NULL,
    lease       interval NOT NULL,
    lease_until timestamptz NOT NULL,
    streams     text[] COLLATE "C" NOT NULL,
    versions    bigint[] NOT NULL,
    offsets     bigint[] NOT NULL,
    attempts    integer[] NOT NULL,  -- 0 once the event is acknowledged or given back
    PRIMARY KEY (tenant, name, version, token)
) WITH (toast_tuple_target = 8160);
ALTER TABLE eventloom.group_claims
    ALTER streams SET STORAGE EXTERNAL, ALTER versions SET STORAGE EXTERNAL,
    ALTER offsets SET STORAGE EXTERNAL, ALTER attempts SET STORAGE EXTERNAL;
COMMENT ON TABLE eventloom.group_claims IS 'The events that a consumer group has in flight.';
SELECT pg_extension_config_dump('eventloom.group_claims', '');
-- Finding a projection, and creating and locking its checkpoint in a tenant.

CREATE OR REPLACE FUNCTION eventloom._projection(name text, version integer) RETURNS eventloom.projections
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    projection eventloom.projections;
BEGIN
    PERFORM eventloom._check_name(name, 'name', 256), eventloom._check_given(version, 'version');
    SELECT * INTO projection FROM eventloom.projections p
    WHERE (p.name, p.version) = (_projection.name, _projection.version);
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('projection "%s" has no version %s', name, version),
            HINT = 'An administrator can add it with eventloom.create_projection().';
    END IF;
    RETURN projection;
END
$$;

-- Held until the transaction ends. Without `wait`, false if it is not to be had at once.
CREATE OR REPLACE FUNCTION eventloom._projection_lock(key text, exclusive boolean, wait boolean) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_projection_lock';

-- Whoever locks or creates a checkpoint first shares its projection. Whoever removes all its checkpoints
-- first takes it alone, and so cannot deadlock with a transaction that goes from one tenant to the next.
CREATE OR REPLACE FUNCTION eventloom._share_projection(name text, version integer, wait boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN eventloom._projection_lock(version::text || ' ' || name, false, wait);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._take_projection(name text, version integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._projection_lock(version::text || ' ' || name, true, true);
END
$$;

-- The row lock fails a transaction whose snapshot is older than a drop, or than a switch to inline.
CREATE OR REPLACE FUNCTION eventloom._insert_checkpoint(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.checkpoints (tenant, name, version)
    SELECT tenant, p.name, p.version FROM eventloom.projections p
    WHERE (p.name, p.version) = (name, version) AND p.mode <> 'inline'
    FOR KEY SHARE
    ON CONFLICT DO NOTHING;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._create_checkpoint(tenant text, name text, version integer, wait boolean) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_create_checkpoint';

-- Without `wait`, it leaves the row to whoever is creating it: SKIP LOCKED for an INSERT.
CREATE OR REPLACE FUNCTION eventloom._ensure_checkpoint(tenant text, name text, version integer, wait boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF NOT EXISTS (SELECT FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version)) THEN
        PERFORM eventloom._create_checkpoint(tenant, name, version, wait);
    END IF;
END
$$;

-- Waits for a batch in progress, and returns the checkpoint locked.
CREATE OR REPLACE FUNCTION eventloom._take_checkpoint(tenant text, name text, version integer) RETURNS eventloom.checkpoints
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    checkpoint eventloom.checkpoints;
BEGIN
    PERFORM eventloom._writable(eventloom._check_name(tenant, 'tenant', 128)), eventloom._share_projection(name, version, wait => true);
    IF (eventloom._projection(name, version)).mode <> 'inline' THEN
        PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => true);
    END IF;
    SELECT * INTO checkpoint FROM eventloom.checkpoints c
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version) FOR NO KEY UPDATE;
    RETURN checkpoint;
END
$$;
-- Streams that a projection has set aside: for a retry, or parked.

-- The first of them, for held.c.
CREATE OR REPLACE FUNCTION eventloom._some_held(tenant text, name text, version integer, most integer)
    RETURNS TABLE (stream text, tenant_offset bigint)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY SELECT h.stream COLLATE "default", h.tenant_offset FROM eventloom.held_streams h
                 WHERE (h.tenant, h.name, h.version) = (tenant, name, version) LIMIT most;
END
$$;

-- The offset from which a stream is held, or NULL.
CREATE OR REPLACE FUNCTION eventloom._held_from(tenant text, name text, version integer, stream text) RETURNS bigint
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT h.tenant_offset FROM eventloom.held_streams h
            WHERE (h.tenant, h.name, h.version) = (tenant, name, version) AND h.stream BETWEEN stream AND stream ORDER BY h.stream);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._is_held(tenant text, name text, version integer, tenant_offset bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN EXISTS (SELECT FROM eventloom._stored_events(tenant, NULL, tenant_offset, tenant_offset) e
                   WHERE eventloom._held_from(tenant, name, version, e.stream) <= tenant_offset);
END
$$;

-- The text to keep of an event's failure. It may quote the payload, and so must not outlive an erasure or a
-- redaction: these locks make one that comes later wait, and then find the text. `was_erased`: whoever failed never had the payload.
CREATE OR REPLACE FUNCTION eventloom._text_of_failure(tenant text, tenant_offset bigint, error text, was_erased boolean) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF NOT was_erased AND eventloom._has_past(tenant) THEN
        PERFORM FROM eventloom._stored_events(tenant, NULL, tenant_offset, tenant_offset) e
        WHERE CASE WHEN eventloom._may_keep_copy(tenant) THEN NOT eventloom._is_erased(tenant, e.stream) END;
    ELSIF NOT was_erased THEN
        PERFORM FROM eventloom.events e WHERE (e.tenant, e.tenant_offset) = (tenant, tenant_offset) AND e.data IS NOT NULL
        FOR SHARE SKIP LOCKED;
    END IF;
    RETURN CASE WHEN was_erased OR FOUND AND eventloom._may_keep_copy(tenant) THEN eventloom._error_text(error) END;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._hold_stream(
    tenant text, name text, version integer, stream text, stream_version bigint, tenant_offset bigint,
    attempts integer, retry_at timestamptz, failure text, error text
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.held_streams
    VALUES (tenant, name, version, stream, stream_version, tenant_offset, attempts, retry_at,
            CASE WHEN attempts > 0 THEN clock_timestamp() END, failure, error)
    ON CONFLICT ON CONSTRAINT held_streams_pkey DO UPDATE
    SET (stream_version, tenant_offset, attempts, retry_at, failed_at, failed_sqlstate, error)
        = (stream_version, tenant_offset, attempts, retry_at, excluded.failed_at, failure, error);
    PERFORM eventloom._post(tenant, name, version);
END
$$;

-- Makes parked events due, or with `skip` the events after them. Returns how many.
CREATE OR REPLACE FUNCTION eventloom._unpark(action text, tenant text, name text, version integer, tenant_offset bigint, skip integer)
    RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    events bigint;
BEGIN
    PERFORM eventloom._take_checkpoint(tenant, name, version), eventloom._check_triggers('eventloom.held_streams', 'UPDATE');
    UPDATE eventloom.held_streams h
    SET stream_version = h.stream_version + skip, tenant_offset = h.tenant_offset + skip, attempts = 0,
        retry_at = clock_timestamp(), failed_at = NULL, failed_sqlstate = NULL, error = NULL
    WHERE (h.tenant, h.name, h.version) = (tenant, name, version) AND h.retry_at IS NULL
      AND h.tenant_offset = coalesce(tenant_offset, h.tenant_offset);
    GET DIAGNOSTICS events = ROW_COUNT;
    IF events = 0 AND tenant_offset IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('projection "%s" version %s has not parked offset %s of tenant "%s"', name, version, tenant_offset, tenant),
            HINT = 'eventloom.parked_events shows those that are.';
    ELSIF events > 0 THEN
        PERFORM eventloom._wake(tenant), eventloom._audit(action, tenant,
            jsonb_build_object('name', name, 'version', version, 'tenant_offset', tenant_offset, 'events', events));
    END IF;
    RETURN events;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.retry_parked(tenant text, name text, version integer, tenant_offset bigint DEFAULT NULL)
    RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN eventloom._unpark('retry_parked', tenant, name, version, tenant_offset, skip => 0);
END
$$;
COMMENT ON FUNCTION eventloom.retry_parked IS
    'Gives a parked event, or all of the tenant''s, a new count of attempts. Returns how many.';

CREATE OR REPLACE FUNCTION eventloom.skip_parked(tenant text, name text, version integer, tenant_offset bigint) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(tenant_offset, 'tenant_offset');
    PERFORM eventloom._unpark('skip_parked', tenant, name, version, tenant_offset, skip => 1);
END
$$;
COMMENT ON FUNCTION eventloom.skip_parked IS 'Gives up a parked event, so that the rest of its stream follows.';

-- These two have their owner's rights, and check their caller themselves.
CREATE OR REPLACE VIEW eventloom.parked_events WITH (security_barrier) AS
SELECT h.tenant, h.name, h.version, h.tenant_offset, h.stream, h.stream_version, e.event_id, e.type, h.attempts,
       h.failed_at AS parked_at, h.failed_sqlstate, CASE WHEN pg_has_role('eventloom_admin', 'USAGE') THEN h.error END AS error
FROM (SELECT * FROM eventloom.held_streams h WHERE (SELECT eventloom._view_scope()) IS NULL
      UNION ALL
      SELECT * FROM eventloom.held_streams h WHERE h.tenant = (SELECT eventloom._view_scope())) h
LEFT JOIN eventloom._stored_events(h.tenant, NULL, h.tenant_offset, h.tenant_offset, 1) e ON true
WHERE h.retry_at IS NULL;
COMMENT ON VIEW eventloom.parked_events IS
    'The events that hold back their streams: in all tenants for administrators, in the scope and without the error for readers.';

CREATE OR REPLACE VIEW eventloom.projection_failures WITH (security_barrier) AS
SELECT f.*, e.stream, e.stream_version, e.event_id, e.type, e.data, e.metadata, e.tags, e.recorded_at
FROM (SELECT c.tenant, c.name, c.version, CASE WHEN c.retry_at IS NULL THEN 'paused' ELSE 'retrying' END AS state,
             c.attempts, c.retry_at, c.failed_sqlstate, f.error, c.failed_offset AS tenant_offset
      FROM eventloom.checkpoints c LEFT JOIN eventloom.failures f USING (tenant, name, version)
      WHERE c.failed_offset IS NOT NULL
      UNION ALL
      SELECT h.tenant, h.name, h.version, CASE WHEN h.retry_at IS NULL THEN 'parked' ELSE 'retrying' END,
             h.attempts, h.retry_at, h.failed_sqlstate, h.error, h.tenant_offset
      FROM eventloom.held_streams h WHERE h.attempts > 0) f
LEFT JOIN eventloom._stored_events(f.tenant, NULL, f.tenant_offset, f.tenant_offset, 1) e ON true
WHERE pg_has_role('eventloom_admin', 'USAGE') AND f.tenant = coalesce((SELECT eventloom._view_scope()), f.tenant)
  AND (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = f.tenant) = ANY ('{active, suspended}');
COMMENT ON VIEW eventloom.projection_failures IS 'For administrators: each event that a projection fails on, with the error''s text.';
-- A projection's place in a tenant's log, beyond the checkpoint's row: where it started, and what it has left open.

CREATE OR REPLACE FUNCTION eventloom._start_of(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN coalesce((SELECT s.tenant_offset FROM eventloom.starts s WHERE (s.tenant, s.name, s.version) = (tenant, name, version)), 0);
END
$$;

-- Has a projection leave out a tenant's log up to an offset.
CREATE OR REPLACE FUNCTION eventloom._start_after(tenant text, projection eventloom.projections, after bigint) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO eventloom.starts VALUES (tenant, projection.name, projection.version, after)
    ON CONFLICT ON CONSTRAINT starts_pkey DO UPDATE SET tenant_offset = after;
    INSERT INTO eventloom.checkpoints AS c (tenant, name, version, tenant_offset)
    SELECT tenant, projection.name, projection.version, after WHERE projection.mode <> 'inline'
    ON CONFLICT ON CONSTRAINT checkpoints_pkey DO UPDATE SET tenant_offset = greatest(c.tenant_offset, after);
END
$$;

-- The offset that a group has passed, or NULL before its first claim.
CREATE OR REPLACE FUNCTION eventloom._passed(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT s.passed FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version) = (tenant, name, version)
            ORDER BY s.token DESC LIMIT 1);
END
$$;

-- What a group has passed and not finished, but for held streams: the first event of each lane, and each one in flight.
-- `attempts` are those that have ended.
CREATE OR REPLACE FUNCTION eventloom._open_events(tenant text, name text, version integer)
    RETURNS TABLE (stream text, stream_version bigint, tenant_offset bigint, attempts integer, in_flight boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    projection eventloom.projections;
    state eventloom.group_states;
BEGIN
    SELECT * INTO projection FROM eventloom.projections p WHERE (p.name, p.version) = (name, version);
    projection.types := eventloom._type_names(projection.types);
    SELECT * INTO state FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version) = (tenant, name, version)
    ORDER BY s.token DESC LIMIT 1;
    RETURN QUERY
    SELECT l.stream COLLATE "default", e.stream_version, e.tenant_offset,
           CASE e.stream_version WHEN l.stream_version THEN l.attempts ELSE 0 END, false
    FROM unnest(state.streams, state.versions, state.attempts) l (stream, stream_version, attempts),
    eventloom._stored_events(tenant, l.stream, l.stream_version, 9223372036854775807, 1, projection.types, projection.skip_erased) e
    WHERE e.tenant_offset <= state.passed AND eventloom._held_from(tenant, name, version, l.stream) IS NULL
    UNION ALL
    SELECT e.stream COLLATE "default", e.stream_version, e.tenant_offset, e.attempts - 1, true
    FROM unnest(state.claims) k (token),
    LATERAL (SELECT * FROM eventloom.group_claims c
             WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, k.token) LIMIT 1) c,
    unnest(c.streams, c.versions, c.offsets, c.attempts) e (stream, stream_version, tenant_offset, attempts)
    WHERE e.attempts > 0;
END
$$;

-- Every stream that a projection has yet to return to, in the form of a held one.
CREATE OR REPLACE FUNCTION eventloom._open_streams(tenant text, name text, version integer) RETURNS eventloom.held_streams[]
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT ARRAY(SELECT DISTINCT ON ((s.held).stream) s.held
                 FROM (SELECT h FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version) = ($1, $2, $3)
                       UNION ALL
                       SELECT ($1, $2, $3, e.stream, e.stream_version, e.tenant_offset, e.attempts, clock_timestamp(),
                               NULL, NULL, NULL)::eventloom.held_streams
                       FROM eventloom._open_events($1, $2, $3) e) s (held)
                 ORDER BY (s.held).stream, (s.held).stream_version)
$$;

-- Puts a projection at an offset, with those of the open streams that begin before it. Its failure is forgotten,
-- and its claims end. The caller has its checkpoint.
CREATE OR REPLACE FUNCTION eventloom._set_place(tenant text, name text, version integer, passed bigint, open eventloom.held_streams[])
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    -- The claims go first: whoever has one may be holding a stream.
    DELETE FROM eventloom.group_claims c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    DELETE FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version) = (tenant, name, version);
    DELETE FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version) = (tenant, name, version);
    INSERT INTO eventloom.held_streams
    SELECT tenant, name, version, h.stream, h.stream_version, h.tenant_offset, h.attempts, h.retry_at, h.failed_at,
           h.failed_sqlstate, h.error
    FROM unnest(open) h WHERE h.tenant_offset <= passed;
    PERFORM eventloom._set_checkpoint(tenant, name, version, passed);
END
$$;

-- The part of that which is the checkpoint's own.
CREATE OR REPLACE FUNCTION eventloom._set_checkpoint(tenant text, name text, version integer, after bigint) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    UPDATE eventloom.checkpoints c
    SET tenant_offset = after, attempts = 0, failed_offset = NULL, failed_event_id = NULL, failed_sqlstate = NULL,
        retry_at = NULL, lease_until = NULL
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    DELETE FROM eventloom.failures f WHERE (f.tenant, f.name, f.version) = (tenant, name, version);
END
$$;

-- Gives a new version the places of another. The caller has taken both projections.
CREATE OR REPLACE FUNCTION eventloom._continue(projection eventloom.projections, earlier eventloom.projections) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    place record;
BEGIN
    FOR place IN
        SELECT t.tenant, eventloom._start_of(t.tenant, earlier.name, earlier.version) AS start,
               eventloom._open_streams(t.tenant, earlier.name, earlier.version) AS open,
               CASE earlier.mode WHEN 'inline' THEN eventloom._head(t.tenant)
                    ELSE coalesce(eventloom._passed(t.tenant, earlier.name, earlier.version), c.tenant_offset, 0) END AS passed
        FROM eventloom.tenants t
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, earlier.name, earlier.version)
        WHERE t.state = ANY (eventloom._states('write'))
    LOOP
        CONTINUE WHEN place.passed = 0;
        IF cardinality(place.open) > 0 AND projection.mode NOT IN ('async', 'group') THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('version %s has events parked or in flight in tenant "%s", which an %s projection cannot take over',
                                 earlier.version, place.tenant, projection.mode),
                HINT = 'Let it finish them, or skip them.';
        END IF;
        IF place.start > 0 THEN
            PERFORM eventloom._start_after(place.tenant, projection, place.start);
        END IF;
        IF projection.mode = 'inline' THEN
            PERFORM eventloom._build_inline(place.tenant, projection.name, projection.version, place.passed);
        ELSE
            PERFORM eventloom._insert_checkpoint(place.tenant, projection.name, projection.version);
            PERFORM eventloom._set_place(place.tenant, projection.name, projection.version, place.passed, place.open);
        END IF;
    END LOOP;

    -- A pause that was made by hand.
    PERFORM eventloom.pause_projection(c.tenant, projection.name, projection.version)
    FROM eventloom.checkpoints c JOIN eventloom.tenants t USING (tenant)
    WHERE (c.name, c.version) = (earlier.name, earlier.version) AND c.attempts > 0 AND c.failed_offset IS NULL
      AND t.state = ANY (eventloom._states('write'));

    -- The tenants in which the earlier version had handled nothing.
    PERFORM eventloom._build_inline(t.tenant, projection.name, projection.version)
    FROM eventloom.tenants t
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, earlier.name, earlier.version)
    WHERE projection.mode = 'inline' AND earlier.mode <> 'inline' AND t.state = ANY (eventloom._states('write'))
      AND coalesce(eventloom._passed(t.tenant, earlier.name, earlier.version), c.tenant_offset, 0) = 0
      AND eventloom._head(t.tenant) > 0;
END
$$;

-- Removes what a projection keeps in all tenants, once it has been taken.
CREATE OR REPLACE FUNCTION eventloom._forget_places(name text, version integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    DELETE FROM eventloom.checkpoints c WHERE (c.name, c.version) = (name, version);
    DELETE FROM eventloom.failures f WHERE (f.name, f.version) = (name, version);
    DELETE FROM eventloom.group_claims c WHERE (c.name, c.version) = (name, version);
    DELETE FROM eventloom.group_states s WHERE (s.name, s.version) = (name, version);
    DELETE FROM eventloom.held_streams h WHERE (h.name, h.version) = (name, version);
END
$$;
-- The progress of each projection in each tenant.

-- The head, once it has passed the read barrier.
CREATE OR REPLACE FUNCTION eventloom._durable_head(tenant text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_durable_head';

-- A checkpoint, less what has been passed and not finished. Parked events do not hold it back.
CREATE OR REPLACE FUNCTION eventloom._unfinished(
    tenant text, name text, version integer, stored bigint,
    OUT checkpoint bigint, OUT in_flight bigint, OUT parked bigint, OUT retrying boolean
)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    passed bigint := eventloom._passed(tenant, name, version);
BEGIN
    SELECT least(coalesce(passed, stored), min(h.tenant_offset - 1) FILTER (WHERE h.retry_at IS NOT NULL)), 0,
           count(*) FILTER (WHERE h.retry_at IS NULL), coalesce(bool_or(h.retry_at IS NOT NULL AND h.attempts > 0), false)
    INTO checkpoint, in_flight, parked, retrying
    FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version) = (tenant, name, version);
    IF passed IS NOT NULL THEN
        SELECT least(checkpoint, min(e.tenant_offset - 1)), count(*) FILTER (WHERE e.in_flight) INTO checkpoint, in_flight
        FROM eventloom._open_events(tenant, name, version) e;
    END IF;
END
$$;

-- Every pair of a readable tenant and a projection. An inline projection is always at the head.
-- A checkpoint that was paused by hand has an attempt, and no failed offset.
CREATE OR REPLACE VIEW eventloom._progress WITH (security_invoker) AS
SELECT t.tenant, p.name, p.version, p.mode, x.checkpoint, head, head - x.checkpoint AS lag,
       CASE WHEN c.attempts > 0 THEN CASE WHEN c.retry_at IS NULL THEN 'paused' ELSE 'retrying' END
            WHEN u.retrying THEN 'retrying' WHEN x.checkpoint < head THEN 'behind' WHEN x.checkpoint > head THEN 'ahead'
            WHEN u.parked > 0 THEN 'parked' ELSE 'current' END AS state,
       CASE WHEN c.failed_offset IS NULL THEN 0 ELSE c.attempts END AS attempts,
       c.failed_offset, c.failed_event_id, c.failed_sqlstate, c.retry_at, c.lease_until,
       coalesce(u.in_flight, 0) AS in_flight, coalesce(u.parked, 0) AS parked
FROM eventloom.tenants t
CROSS JOIN LATERAL eventloom._head(t.tenant) head
CROSS JOIN eventloom.projections p
LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, p.name, p.version)
LEFT JOIN LATERAL (SELECT * FROM eventloom._unfinished(t.tenant, p.name, p.version, c.tenant_offset)
                   WHERE c.tenant IS NOT NULL
                     AND (p.mode = 'group' OR EXISTS (SELECT FROM eventloom.held_streams h
                                                      WHERE (h.tenant, h.name, h.version) = (t.tenant, p.name, p.version)))
                   OFFSET 0) u ON true
CROSS JOIN LATERAL (SELECT CASE p.mode WHEN 'inline' THEN head ELSE coalesce(u.checkpoint, c.tenant_offset, 0) END) x (checkpoint)
WHERE t.state = ANY (eventloom._states('read'));

-- Of one tenant, or of all if NULL.
CREATE OR REPLACE FUNCTION eventloom._progress_of(tenant text) RETURNS SETOF eventloom._progress
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
    SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF tenant IS NULL THEN
        RETURN QUERY SELECT * FROM eventloom._progress;
    ELSE
        RETURN QUERY SELECT * FROM eventloom._progress p WHERE p.tenant = _progress_of.tenant COLLATE "C";
    END IF;
END
$$;

-- Of all the tenants that the current role sees, or of one. Both check the role and the scope.
CREATE OR REPLACE FUNCTION eventloom._projection_status() RETURNS TABLE (
    tenant text, name text, version integer, mode text, checkpoint bigint, head bigint, lag bigint, state text,
    attempts integer, failed_offset bigint, failed_event_id uuid, failed_sqlstate text, retry_at timestamptz,
    lease_until timestamptz
) LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_projection_status';
CREATE OR REPLACE FUNCTION eventloom._projection_status(of_tenant text) RETURNS TABLE (
    tenant text, name text, version integer, mode text, checkpoint bigint, head bigint, lag bigint, state text,
    attempts integer, failed_offset bigint, failed_event_id uuid, failed_sqlstate text, retry_at timestamptz,
    lease_until timestamptz, in_flight bigint, parked bigint
) LANGUAGE c ROWS 3 AS 'MODULE_PATHNAME', 'eventloom_projection_status';

-- A reader's scope, or NULL for an administrator.
CREATE OR REPLACE FUNCTION eventloom._status_scope() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_status_scope';

-- The tenants that the current role sees, in a form that lets a condition on the name reach an index. It has its
-- owner's rights because the server checks them for both branches, and a reader has none on the table.
CREATE OR REPLACE VIEW eventloom._status_tenants WITH (security_barrier) AS
SELECT t.tenant COLLATE "default" AS tenant FROM eventloom.tenants t WHERE (SELECT eventloom._status_scope()) IS NULL
UNION ALL
SELECT scope FROM eventloom._status_scope() scope WHERE scope IS NOT NULL;

-- The view's column has the default collation, which the primary key cannot serve.
-- Unlike a B-tree, this does not depend on the operating system's sort order.
CREATE INDEX IF NOT EXISTS tenants_by_name ON eventloom.tenants USING hash (tenant COLLATE "default");

CREATE OR REPLACE VIEW eventloom.projection_status WITH (security_invoker) AS
SELECT t.tenant, s.name, s.version, s.mode, s.checkpoint, s.head, s.lag, s.state, s.attempts, s.failed_offset,
       s.failed_event_id, s.failed_sqlstate, s.retry_at, s.lease_until, s.in_flight, s.parked
FROM eventloom._status_tenants t, eventloom._projection_status(t.tenant) s;
COMMENT ON VIEW eventloom.projection_status IS
    'Checkpoint, lag and state of each projection: in all tenants for administrators, in the scope for readers.';
-- Whether a projection that starts again can have all of its events.

-- The tenants, or the one, in which events of its types have been removed after the place where it starts.
CREATE OR REPLACE FUNCTION eventloom._lacking_history(name text, version integer, only_tenant text) RETURNS SETOF text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT s.tenant COLLATE "default"
    FROM (SELECT * FROM eventloom.log_starts s WHERE s.tenant = only_tenant UNION ALL SELECT * FROM eventloom.log_starts WHERE only_tenant IS NULL) s
    JOIN eventloom.projections p ON (p.name, p.version) = ($1, $2)
    WHERE s.last_removed > eventloom._start_of(s.tenant, p.name, p.version)
      AND coalesce(s.removed_types && eventloom._type_names(p.types), true)
      AND (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = s.tenant) = ANY (eventloom._states('write'))
    ORDER BY s.tenant
$$;

-- Raises LM009 if so, or only warns.
CREATE OR REPLACE FUNCTION eventloom._check_history(name text, version integer, only_tenant text, refuse boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    message text := (
        SELECT format('history is missing: events for projection "%s" version %s have been removed from tenant "%s"%s', name, version,
                      min(t), CASE WHEN count(*) > 1 THEN format(' and %s more', count(*) - 1) END)
        FROM eventloom._lacking_history(name, version, only_tenant) t HAVING count(*) > 0);
BEGIN
    IF message IS NOT NULL AND refuse THEN
        RAISE SQLSTATE 'LM009' USING MESSAGE = message, HINT = 'To build it from the events that are left, pass partial => true.';
    ELSIF message IS NOT NULL THEN
        RAISE WARNING '%', message USING DETAIL = 'It gets only the events that are left.';
    END IF;
END
$$;
-- Keeps a role from being dropped while handlers or upcasters run as it.
--
-- The server does not look into a regrole column, but it refuses DROP ROLE for a role that holds a privilege.
-- So each registrant is pinned: it is granted a function that does nothing. The pins follow eventloom.projections
-- through a trigger, which also fires in a restore and on a subscriber.

CREATE OR REPLACE FUNCTION eventloom._registered_a_projection() RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS '';

-- An owner needs no grant, and so cannot be pinned. The bootstrap superuser cannot be dropped.
DO $$ BEGIN
    EXECUTE pg_catalog.format('ALTER FUNCTION eventloom._registered_a_projection() OWNER TO %s',
                              '10'::pg_catalog.regrole);
END $$;

CREATE OR REPLACE FUNCTION eventloom._registrants() RETURNS SETOF regrole
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT p.owner FROM eventloom.projections p WHERE p.owner IS NOT NULL
    UNION
    SELECT u.owner FROM eventloom.upcasters u WHERE u.owner IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION eventloom._lacks_pin(role oid) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM pg_roles r, pg_proc p
                   WHERE r.oid = role AND p.oid = 'eventloom._registered_a_projection()'::regprocedure
                     AND r.oid <> p.proowner AND r.oid NOT IN (SELECT a.grantee FROM aclexplode(p.proacl) a))
$$;

CREATE OR REPLACE FUNCTION eventloom._pin(role regrole) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- No pin is removed while this transaction's row is invisible to the remover.
    PERFORM eventloom._projection_lock('pins', exclusive => false, wait => true);
    IF eventloom._lacks_pin(role) THEN
        -- Of two concurrent grants on one object, the server fails the second.
        PERFORM eventloom._projection_lock('new pins', exclusive => true, wait => true);
        EXECUTE format('GRANT EXECUTE ON FUNCTION eventloom._registered_a_projection() TO %s', role);
    END IF;
END
$$;

-- It never waits. A pin that it has to leave is removed by DROP OWNED.
CREATE OR REPLACE FUNCTION eventloom._unpin(role regrole) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF role::oid = 10 OR NOT EXISTS (SELECT FROM pg_roles r WHERE r.oid = role)
       OR role IN (SELECT eventloom._registrants()) THEN
        RETURN;
    END IF;
    IF eventloom._projection_lock('pins', exclusive => true, wait => false) THEN
        IF role NOT IN (SELECT eventloom._registrants()) THEN
            EXECUTE format('REVOKE ALL ON FUNCTION eventloom._registered_a_projection() FROM %s', role);
        END IF;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._pin_registrant() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NEW.owner IS NOT NULL THEN
        PERFORM eventloom._pin(NEW.owner);
    END IF;
    IF OLD.owner IS NOT NULL THEN
        PERFORM eventloom._unpin(OLD.owner);
    END IF;
    RETURN NULL;
END
$$;

-- Puts back what a REVOKE on all the schema's functions has taken.
CREATE OR REPLACE FUNCTION eventloom._pin_registrants() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_event_trigger_ddl_commands() c WHERE c.object_type IN ('FUNCTION', 'ROUTINE')) THEN
        PERFORM eventloom._pin(r) FROM eventloom._registrants() r WHERE eventloom._lacks_pin(r);
    END IF;
END
$$;

-- DROP OWNED would take the pin, with the handler or the rights that it needs.
CREATE OR REPLACE FUNCTION eventloom._keep_registrants() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_keep_registrants';

CREATE EVENT TRIGGER eventloom_keep_registrants ON ddl_command_start WHEN TAG IN ('DROP OWNED')
    EXECUTE FUNCTION eventloom._keep_registrants();
CREATE EVENT TRIGGER eventloom_pin_registrants ON ddl_command_end WHEN TAG IN ('REVOKE')
    EXECUTE FUNCTION eventloom._pin_registrants();
ALTER EVENT TRIGGER eventloom_keep_registrants ENABLE ALWAYS;
ALTER EVENT TRIGGER eventloom_pin_registrants ENABLE ALWAYS;

CREATE TRIGGER pin_registrant AFTER INSERT OR UPDATE OF owner OR DELETE ON eventloom.projections
    FOR EACH ROW EXECUTE FUNCTION eventloom._pin_registrant();
ALTER TABLE eventloom.projections ENABLE ALWAYS TRIGGER pin_registrant;
-- Creating and altering projections. registration.c has looked up the handler and checked the role as the caller.

-- Checks the options of a row that is about to be stored.
CREATE OR REPLACE FUNCTION eventloom._check_options(projection eventloom.projections) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    kind text := CASE projection.mode WHEN 'group' THEN 'a consumer group' ELSE format('an %s projection', projection.mode) END;
    misplaced text := CASE
        WHEN projection.handler IS NULL AND projection.tables IS NOT NULL THEN 'tables'
        WHEN projection.handler IS NULL AND projection.trace THEN 'trace'
        WHEN projection.mode IN ('inline', 'external') AND projection.on_error = 'park' THEN 'on_error'
        WHEN projection.mode = 'external' AND projection.skip_erased THEN 'skip_erased' END;
BEGIN
    IF projection.version < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "version" must not be negative';
    ELSIF (projection.mode IN ('external', 'group')) <> (projection.handler IS NULL) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s %s handler', kind, CASE WHEN projection.handler IS NULL THEN 'needs a' ELSE 'takes no' END),
            HINT = 'Pass a handler, or mode => ''external'' for a projection that a program consumes.';
    ELSIF misplaced IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('argument "%s" does not apply to %s', misplaced, kind);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._same_types(a text[], b text[]) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN coalesce(a @> b AND a <@ b, a IS NULL AND b IS NULL);

-- Stores a new row, and gives it its place in each tenant. False if another transaction was first.
CREATE OR REPLACE FUNCTION eventloom._add_projection(projection eventloom.projections) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    earlier eventloom.projections;
    history numeric;
BEGIN
    -- The locks come before the row, for which another creation would wait.
    PERFORM eventloom._lock_removals(NULL, removing => false);
    IF projection.owner IS NOT NULL THEN
        PERFORM eventloom._pin(projection.owner);
    END IF;
    IF projection.continue_from IS NOT NULL THEN
        PERFORM eventloom._require_read_committed('continue_from'), eventloom._take_projection(projection.name, projection.continue_from);
        earlier := eventloom._projection(projection.name, projection.continue_from);
        projection.started_at := earlier.started_at;
    ELSIF projection.started_at IS NOT NULL THEN
        PERFORM eventloom._require_read_committed('start => ''now''');
    ELSIF projection.mode = 'inline' THEN
        SELECT sum(eventloom._head(t.tenant)) INTO history FROM eventloom.tenants t WHERE t.state = ANY (eventloom._states('write'));
        IF history >= 10000 THEN
            RAISE NOTICE 'all appends wait while projection "%" is built from % events', projection.name, history
                USING HINT = 'CALL eventloom.create_inline_projection() builds in batches, while appends go on.';
        END IF;
    END IF;
    IF 'inline' IN (projection.mode, earlier.mode) THEN
        PERFORM eventloom._stop_appends();
    END IF;

    INSERT INTO eventloom.projections VALUES (projection.*) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF projection.handler IS NOT NULL THEN
        PERFORM eventloom._warn_of_lent_rights(projection.handler, projection.owner, projection.search_path);
    END IF;

    IF projection.continue_from IS NOT NULL THEN
        PERFORM eventloom._continue(projection, earlier);
    ELSIF projection.started_at IS NOT NULL OR projection.mode = 'inline' THEN
        PERFORM CASE WHEN projection.started_at IS NOT NULL THEN eventloom._start_after(t.tenant, projection, head)
                     ELSE eventloom._build_inline(t.tenant, projection.name, projection.version) END
        FROM eventloom.tenants t, eventloom._head(t.tenant) head WHERE t.state = ANY (eventloom._states('write')) AND head > 0;
    END IF;
    PERFORM eventloom._check_history(projection.name, projection.version, NULL, refuse => false) WHERE projection.continue_from IS NULL;
    RETURN true;
END
$$;

-- The rest of create_projection. `owner` is run_as if `has_run_as`, and otherwise the caller.
CREATE OR REPLACE FUNCTION eventloom._register_projection(
    name text, version integer, handler text, mode text, types text[], owner regrole, search_path text,
    start text, continue_from integer, tables regclass[], has_run_as boolean, on_error text, skip_erased boolean, trace boolean
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    from_now boolean := eventloom._check_word(start, 'start', '{beginning, now}') = 'now';
    wanted eventloom.projections := (
        name, version, eventloom._check_word(mode, 'mode', '{async, inline, external, group}'), handler, nullif(types, '{}'),
        CASE WHEN handler IS NOT NULL OR has_run_as THEN owner END, CASE WHEN handler IS NOT NULL THEN search_path END,
        eventloom._installation(), CASE WHEN from_now THEN clock_timestamp() END, continue_from, eventloom._model_names(tables),
        eventloom._check_word(on_error, 'on_error', '{pause, park}'), skip_erased, trace);
    existing eventloom.projections;
BEGIN
    PERFORM eventloom._check_given(skip_erased, 'skip_erased'), eventloom._check_given(trace, 'trace'), eventloom._check_options(wanted);
    IF continue_from = version OR continue_from IS NOT NULL AND from_now THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'argument "continue_from" must name another version, and cannot be combined with start => ''now''';
    END IF;
    IF wanted.mode = 'group' THEN
        wanted.on_error := 'park';
    END IF;

    -- A repeated call takes no lock.
    IF NOT EXISTS (SELECT FROM eventloom.projections p WHERE (p.name, p.version) = (name, version)) THEN
        IF eventloom._add_projection(wanted) THEN
            PERFORM eventloom._wake(NULL), eventloom._audit('create_projection', NULL,
                jsonb_build_object('name', name, 'version', version, 'mode', wanted.mode, 'handler', handler)
                || jsonb_strip_nulls(jsonb_build_object('start', CASE WHEN from_now THEN 'now' END, 'continue_from', continue_from,
                                                        'run_as', CASE WHEN has_run_as THEN owner END)));
            RETURN;
        END IF;
    END IF;

    existing := eventloom._projection(name, version);
    IF (existing.mode, existing.handler, existing.continue_from, existing.tables, existing.on_error, existing.skip_erased,
        existing.trace, existing.started_at IS NOT NULL AND existing.continue_from IS NULL)
       IS DISTINCT FROM (wanted.mode, handler, continue_from, wanted.tables, wanted.on_error, skip_erased, trace, from_now)
       OR NOT eventloom._same_types(existing.types, wanted.types) OR has_run_as AND existing.owner IS DISTINCT FROM owner THEN
        RAISE duplicate_object USING
            MESSAGE = format('projection "%s" already has a different version %s', name, version),
            HINT = 'Create a new version, which builds from zero beside the old one.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._register_projection(
    name text, version integer, handler text, mode text, types text[], owner regrole, search_path text
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._register_projection(name, version, handler, mode, types, owner, search_path,
                                           'beginning', NULL, NULL, false, 'pause', false, false);
END
$$;

CREATE OR REPLACE FUNCTION eventloom.create_projection(
    name text, version integer, handler text DEFAULT NULL, mode text DEFAULT 'async', types text[] DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_projection';
COMMENT ON FUNCTION eventloom.create_projection(text, integer, text, text, text[]) IS
    'Registers a projection version, which builds from zero. Its handler will run with the caller''s rights.';

CREATE OR REPLACE FUNCTION eventloom.create_projection(
    name eventloom.identifier, version integer, handler text DEFAULT NULL, mode text DEFAULT 'async', types text[] DEFAULT NULL,
    start text DEFAULT 'beginning', continue_from integer DEFAULT NULL, tables regclass[] DEFAULT NULL, run_as regrole DEFAULT NULL,
    on_error text DEFAULT 'pause', skip_erased boolean DEFAULT false, trace boolean DEFAULT false
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_projection';
COMMENT ON FUNCTION eventloom.create_projection(
    eventloom.identifier, integer, text, text, text[], text, integer, regclass[], regrole, text, boolean, boolean
) IS 'Registers a projection version, with where it starts, whom it runs as and what a failure does.';

-- Takes a projection for a change, and returns the role that it runs as.
CREATE OR REPLACE FUNCTION eventloom._begin_alteration(name text, version integer) RETURNS oid
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._projection(name, version), eventloom._require_read_committed('alter_projection');
    PERFORM eventloom._take_projection(name, version);
    RETURN (eventloom._projection(name, version)).owner;
END
$$;

-- NULL leaves an option as it is. Returns the handler.
CREATE OR REPLACE FUNCTION eventloom._alter_projection(
    name text, version integer, handler text, types text[], run_as regrole, search_path text, tables regclass[],
    on_error text, skip_erased boolean, trace boolean
) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    before eventloom.projections := eventloom._projection(name, version);
    after eventloom.projections := before;
BEGIN
    after.handler := coalesce(handler, before.handler);
    after.types := nullif(coalesce(types, before.types), '{}');
    after.owner := coalesce(run_as, before.owner);
    after.skip_erased := coalesce(skip_erased, before.skip_erased);
    after.trace := coalesce(trace, before.trace);
    IF tables IS NOT NULL THEN
        after.tables := eventloom._model_names(tables);
    END IF;
    IF on_error IS NOT NULL THEN
        after.on_error := eventloom._check_word(on_error, 'on_error', CASE before.mode WHEN 'group' THEN '{park}' ELSE '{pause, park}' END::text[]);
    END IF;
    IF handler IS NOT NULL THEN
        after.search_path := search_path;
    END IF;
    PERFORM eventloom._check_options(after);
    IF after IS NOT DISTINCT FROM before THEN
        RETURN after.handler;
    END IF;

    UPDATE eventloom.projections p
    SET (handler, types, owner, search_path, tables, on_error, skip_erased, trace)
        = (after.handler, after.types, after.owner, after.search_path, after.tables, after.on_error, after.skip_erased, after.trace)
    WHERE (p.name, p.version) = (name, version);
    IF after.handler IS NOT NULL AND (after.handler, after.owner) IS DISTINCT FROM (before.handler, before.owner) THEN
        PERFORM eventloom._warn_of_lent_rights(after.handler, after.owner, after.search_path);
    END IF;
    IF NOT eventloom._same_types(before.types, after.types) THEN
        RAISE NOTICE 'the new types of projection "%" version % count from its checkpoints on', name, version
            USING HINT = 'Rebuild or replay it if they are to count for earlier events too.';
    END IF;
    PERFORM eventloom._wake(NULL), eventloom._audit('alter_projection', NULL, jsonb_build_object('name', name, 'version', version)
        || (SELECT jsonb_object_agg(a.key, a.value) FROM jsonb_each(to_jsonb(after)) a WHERE a.value <> to_jsonb(before) -> a.key));
    RETURN after.handler;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.alter_projection(
    name text, version integer, handler text DEFAULT NULL, types text[] DEFAULT NULL, run_as regrole DEFAULT NULL,
    tables regclass[] DEFAULT NULL, on_error text DEFAULT NULL, skip_erased boolean DEFAULT NULL, trace boolean DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_alter_projection';
COMMENT ON FUNCTION eventloom.alter_projection IS 'Changes the options that are given, and keeps the checkpoints.';
-- Building inline projections, and adopting and dropping projections.

-- Runs an inline projection over a tenant's whole log, or the part after an offset, under the tenant's lock.
CREATE OR REPLACE FUNCTION eventloom._build_inline(tenant text, name text, version integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_build_inline';
CREATE OR REPLACE FUNCTION eventloom._build_inline(tenant text, name text, version integer, after bigint) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_build_inline';

-- Takes the tenant's lock as an append does, even before a single-tenant store's first.
CREATE OR REPLACE FUNCTION eventloom._lock_appends(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_appends';

-- As for CREATE INDEX: no append may fall between the history and the first that runs a new inline projection.
-- A build goes on to lock the events for writing, so two that shared this lock would deadlock.
CREATE OR REPLACE FUNCTION eventloom._stop_appends() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._require_read_committed('creating an inline projection');
    LOCK eventloom.events IN SHARE ROW EXCLUSIVE MODE;
    PERFORM eventloom._refuse_during_switch('an inline projection cannot be built');
END
$$;

-- Warns of rights that a registrant lends: to its handler, and to the roles that can choose what the handler runs.
CREATE OR REPLACE FUNCTION eventloom._warn_of_lent_rights(handler text, registrant regrole, path text, kind text DEFAULT 'handler')
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routine pg_proc;
    shared record;
BEGIN
    IF (SELECT r.rolsuper OR r.rolbypassrls FROM pg_roles r WHERE r.oid = registrant) THEN
        RAISE WARNING '% % will run as a role that bypasses row-level security', kind, handler USING
            DETAIL = 'Its statements reach the rows of every tenant.',
            HINT = format('Have an ordinary role call eventloom.%s().', CASE kind WHEN 'handler' THEN 'adopt_projection' ELSE 'create_upcaster' END);
    END IF;

    SELECT * INTO routine FROM pg_proc p
    WHERE p.oid = CASE kind WHEN 'upcaster' THEN to_regprocedure(handler || '(jsonb)')
                  ELSE coalesce(to_regprocedure(handler || '(eventloom.envelope)'), to_regprocedure(handler || '(eventloom.envelope[])')) END;
    IF NOT pg_has_role(routine.proowner, registrant, 'MEMBER') THEN
        RAISE WARNING 'role % can replace % %, which will run as %', routine.proowner::regrole, kind, handler, registrant
            USING HINT = 'Make the registrant the function''s owner.';
    END IF;

    IF NOT EXISTS (SELECT FROM unnest(routine.proconfig) c WHERE starts_with(c, 'search_path=')) THEN
        FOR shared IN
            SELECT n.oid::regnamespace AS schema, min(r.oid)::regrole AS role FROM pg_namespace n, pg_roles r
            WHERE strpos(', ' || path, ', ' || quote_ident(n.nspname) || ', ') > 0 AND NOT starts_with(r.rolname, 'pg_')
              AND (has_schema_privilege(r.oid, n.oid, 'CREATE') OR pg_has_role(r.oid, n.nspowner, 'MEMBER'))
              AND NOT pg_has_role(r.oid, registrant, 'MEMBER')
            GROUP BY n.oid
        LOOP
            RAISE WARNING 'role % can create objects in schema %, which % % searches', shared.role, shared.schema, kind, handler
                USING DETAIL = format('A function or operator there could run as %s.', registrant),
                      HINT = 'Revoke that right, or give the function a search_path of its own.';
        END LOOP;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._installation() RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._installation_of('eventloom.projections')
$$;

-- The first step of create_inline_projection: registers it in this mode. One that is there with the same handler and
-- types keeps its other options. Returns whether there is anything to build.
CREATE OR REPLACE FUNCTION eventloom._begin_inline(
    name text, version integer, handler text, mode text, types text[], owner regrole, search_path text
) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    existing eventloom.projections;
BEGIN
    SELECT * INTO existing FROM eventloom.projections p
    WHERE (p.name, p.version, p.handler) = (name, version, handler) AND eventloom._same_types(p.types, nullif(types, '{}'));
    IF NOT FOUND THEN
        PERFORM eventloom._register_projection(name, version, handler, mode, types, owner, search_path);
    END IF;
    RETURN existing.mode IS DISTINCT FROM 'inline';
END
$$;

-- Its last step: switches an async projection to inline, and handles what follows each checkpoint.
CREATE OR REPLACE FUNCTION eventloom._finish_inline(name text, version integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    paused text;
BEGIN
    PERFORM eventloom._take_projection(name, version);
    IF (eventloom._projection(name, version)).mode <> 'async' THEN
        RETURN;
    END IF;
    SELECT min(p.tenant) INTO paused FROM eventloom._progress p WHERE (p.name, p.version, p.state) = (name, version, 'paused');
    IF paused IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('projection "%s" version %s is paused in tenant "%s", so it stays async', name, version, paused),
            HINT = 'Resume it or skip the event, and call create_inline_projection() again.';
    END IF;
    SELECT min(h.tenant) INTO paused FROM eventloom.held_streams h WHERE (h.name, h.version) = (name, version);
    IF paused IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('projection "%s" version %s has parked events in tenant "%s", so it stays async', name, version, paused),
            HINT = 'Retry or skip them, and call create_inline_projection() again.';
    END IF;

    -- An update alone would not conflict with the row lock of _insert_checkpoint.
    PERFORM FROM eventloom.projections p WHERE (p.name, p.version) = (name, version) FOR UPDATE;
    PERFORM eventloom._stop_appends();
    UPDATE eventloom.projections p SET mode = 'inline', on_error = 'pause' WHERE (p.name, p.version) = (name, version);
    PERFORM eventloom._build_inline(t.tenant, name, version, coalesce(c.tenant_offset, 0))
    FROM eventloom.tenants t
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, name, version)
    WHERE t.state = ANY (eventloom._states('write')) AND eventloom._head(t.tenant) > coalesce(c.tenant_offset, 0);
    PERFORM eventloom._forget_places(name, version), eventloom._audit('create_inline_projection', NULL, jsonb_build_object('name', name, 'version', version));
END
$$;

CREATE OR REPLACE PROCEDURE eventloom.create_inline_projection(name text, version integer, handler text, types text[] DEFAULT NULL)
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_inline_projection';
COMMENT ON PROCEDURE eventloom.create_inline_projection IS
    'Creates an inline projection in committed batches, and stops appends only for the last events.';

-- The rest of adopt_projection.
CREATE OR REPLACE FUNCTION eventloom._adopt_projection(name text, version integer, owner regrole, search_path text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    handler text := (eventloom._projection(name, version)).handler;
BEGIN
    PERFORM eventloom._require_read_committed('adopt_projection');
    IF handler IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('projection "%s" version %s has no handler to run as a role', name, version),
            HINT = 'eventloom.alter_projection() changes a consumer''s run_as.';
    END IF;
    UPDATE eventloom.projections p SET owner = owner, search_path = search_path WHERE (p.name, p.version) = (name, version);
    PERFORM eventloom._warn_of_lent_rights(handler, owner, search_path),
            eventloom._audit('adopt_projection', NULL, jsonb_build_object('name', name, 'version', version, 'role', owner));
END
$$;

CREATE OR REPLACE FUNCTION eventloom.adopt_projection(name text, version integer) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_adopt_projection';
COMMENT ON FUNCTION eventloom.adopt_projection IS
    'Has a projection''s handler run with the caller''s rights and search_path from now on.';

CREATE OR REPLACE FUNCTION eventloom.drop_projection(name text, version integer, if_exists boolean) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_name(name, 'name', 256), eventloom._check_given(version, 'version'),
            eventloom._check_given(if_exists, 'if_exists');
    IF NOT if_exists THEN
        PERFORM eventloom._projection(name, version);
    END IF;
    PERFORM eventloom._require_read_committed('drop_projection');
    PERFORM eventloom._take_projection(name, version);
    DELETE FROM eventloom.projections p WHERE (p.name, p.version) = (name, version);
    IF FOUND THEN
        PERFORM eventloom._forget_places(name, version);
        DELETE FROM eventloom.starts s WHERE (s.name, s.version) = (name, version);
        PERFORM eventloom._audit('drop_projection', NULL, jsonb_build_object('name', name, 'version', version));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.drop_projection(text, integer, boolean) IS
    'Removes a projection version and its checkpoints. With if_exists, a missing one is no error.';

CREATE OR REPLACE FUNCTION eventloom.drop_projection(name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom.drop_projection(name, version, false);
END
$$;
COMMENT ON FUNCTION eventloom.drop_projection(text, integer) IS 'Removes a projection version and its checkpoints, not its tables.';
-- create_upcaster. It pins its registrant as a projection does, and it changes which events projections get.

CREATE TRIGGER pin_registrant AFTER INSERT OR UPDATE OF owner OR DELETE ON eventloom.upcasters
    FOR EACH ROW EXECUTE FUNCTION eventloom._pin_registrant();
ALTER TABLE eventloom.upcasters ENABLE ALWAYS TRIGGER pin_registrant;

CREATE OR REPLACE FUNCTION eventloom._create_upcaster(from_type text, to_type text, function text, owner regrole, search_path text)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    old_names text[] := eventloom._type_names(ARRAY[from_type]);
    widened text;
BEGIN
    IF NOT eventloom._add_upcaster(from_type, to_type, function, owner, search_path) THEN
        RETURN;
    END IF;
    PERFORM eventloom._warn_of_lent_rights(function, owner, search_path, 'upcaster') WHERE function IS NOT NULL;

    -- One that lists only one of the two names has passed over the events of the other.
    SELECT string_agg(format('"%s" version %s', p.name, p.version), ', ' ORDER BY p.name, p.version) INTO widened
    FROM eventloom.projections p
    WHERE to_type <> ALL (old_names) AND eventloom._type_names(p.types) @> ARRAY[from_type, to_type]
      AND NOT p.types @> ARRAY[from_type, to_type];
    IF widened IS NOT NULL THEN
        RAISE NOTICE 'from their checkpoints on, these projections get both "%" and "%": %', from_type, to_type, widened
            USING HINT = 'Rebuild or replay those that have passed over such events.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.create_upcaster(from_type text, to_type text, function text DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_upcaster';
COMMENT ON FUNCTION eventloom.create_upcaster IS
    'Has events of one type read as another, with their data passed through an IMMUTABLE function from jsonb to jsonb.';
-- Steering a projection in one tenant.

-- Moves a checkpoint for an administrator: its failure is forgotten and its claim ends.
CREATE OR REPLACE FUNCTION eventloom._restart_projection(action text, tenant text, name text, version integer, after bigint)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._set_checkpoint(tenant, name, version, after);
    PERFORM eventloom._wake(tenant),
            eventloom._audit(action, tenant, jsonb_build_object('name', name, 'version', version, 'checkpoint', after));
END
$$;

CREATE OR REPLACE FUNCTION eventloom.pause_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('projection "%s" version %s is inline, and so cannot fall behind the log', name, version),
            HINT = 'eventloom.suspend_tenant() stops the appends.';
    END IF;
    UPDATE eventloom.checkpoints c SET attempts = greatest(c.attempts, 1), retry_at = NULL
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version) AND (c.attempts = 0 OR c.retry_at IS NOT NULL);
    IF FOUND THEN
        PERFORM eventloom._post(tenant, name, version),
                eventloom._audit('pause_projection', tenant, jsonb_build_object('name', name, 'version', version));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.pause_projection IS
    'Waits for a batch in progress, and gives a projection no more events in the tenant until it is resumed.';

CREATE OR REPLACE FUNCTION eventloom.resume_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    checkpoint eventloom.checkpoints := eventloom._take_checkpoint(tenant, name, version);
BEGIN
    IF checkpoint.attempts > 0 THEN
        PERFORM eventloom._restart_projection('resume_projection', tenant, name, version, checkpoint.tenant_offset);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.resume_projection IS 'Has a paused projection go on, with its failing event if it has one.';

CREATE OR REPLACE FUNCTION eventloom.skip_event(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    checkpoint eventloom.checkpoints := eventloom._take_checkpoint(tenant, name, version);
BEGIN
    IF checkpoint.failed_offset IS NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('projection "%s" version %s has no failing event in tenant "%s"', name, version, tenant),
            HINT = 'eventloom.projection_status shows the failures.';
    END IF;
    PERFORM eventloom._restart_projection('skip_event', tenant, name, version, checkpoint.failed_offset);
    RETURN checkpoint.failed_offset;
END
$$;
COMMENT ON FUNCTION eventloom.skip_event IS 'Resumes a projection after its failing event, and returns that offset.';

CREATE OR REPLACE FUNCTION eventloom.lock_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => false);
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        PERFORM eventloom._lock_appends(tenant);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.lock_projection IS
    'Keeps others from running a projection in a tenant until the transaction ends.';

CREATE OR REPLACE FUNCTION eventloom.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    start bigint;
BEGIN
    PERFORM eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => false);
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    PERFORM eventloom._check_history(name, version, tenant, refuse => false);
    start := eventloom._start_of(tenant, name, version);
    PERFORM eventloom._set_place(tenant, name, version, start, NULL);
    PERFORM eventloom._restart_projection('replay_projection', tenant, name, version, start);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        PERFORM eventloom._build_inline(tenant, name, version, start);
        -- By this new row version, visibility.c tells that an append's snapshot is older than the replay.
        UPDATE eventloom.tenants t SET state = t.state WHERE t.tenant = replay_projection.tenant;
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.replay_projection IS
    'Has a projection handle a tenant''s log again from where it started. It clears no table.';
-- Rebuilding a read model: the steps of rebuild.c.

-- The tables that a projection names, as it keeps them.
CREATE OR REPLACE FUNCTION eventloom._model_names(tables regclass[]) RETURNS text[]
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
BEGIN
    IF cardinality(tables) > 1000 THEN
        RAISE program_limit_exceeded USING MESSAGE = 'argument "tables" has more than 1000 elements';
    ELSIF EXISTS (SELECT FROM unnest(tables) t LEFT JOIN pg_class c ON c.oid = t
                  WHERE (c.relkind IN ('r', 'p') AND c.relpersistence <> 't'
                         AND c.relnamespace NOT IN ('eventloom'::regnamespace, 'pg_catalog'::regnamespace)) IS NOT TRUE) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "tables" must name permanent tables of the application';
    END IF;
    RETURN nullif(ARRAY(SELECT DISTINCT format('%I.%I', n.nspname, c.relname) COLLATE "C"
                        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = ANY (tables) ORDER BY 1), '{}');
END
$$;

-- The statement that removes the rows of tenant $1 from a projection's tables. One statement, so that a foreign key
-- between two of them is checked when both are empty.
CREATE OR REPLACE FUNCTION eventloom._model_deletion(name text, version integer) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    projection eventloom.projections := eventloom._projection(name, version);
    deletions text[];
    model text;
    tenant_column name;
    other eventloom.projections;
BEGIN
    IF projection.tables IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('projection "%s" version %s names no tables, so it cannot be rebuilt', name, version),
            HINT = CASE WHEN projection.handler IS NULL THEN 'eventloom.replay_projection() has a consumer start again.'
                        ELSE 'Give them to eventloom.alter_projection().' END;
    END IF;
    FOREACH model IN ARRAY projection.tables LOOP
        SELECT * INTO other FROM eventloom.projections p WHERE model = ANY (p.tables) AND (p.name, p.version) <> (name, version);
        IF FOUND THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('%s also belongs to projection "%s" version %s, whose rows a rebuild would lose',
                                 model, other.name, other.version),
                HINT = 'Drop that one, or clear and replay both by hand, under eventloom.lock_projection().';
        END IF;
        tenant_column := (SELECT m.tenant_column FROM eventloom._manifest m
                          WHERE m.relation = (SELECT eventloom._protected_root(model::regclass)));
        IF tenant_column IS NULL AND EXISTS (SELECT FROM eventloom.store s WHERE s.multi_tenant) THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('%s is not protected, so one tenant''s rows cannot be told from another''s', model),
                HINT = 'Call eventloom.protect_table().';
        END IF;
        deletions := deletions || format('d%s AS (DELETE FROM %s WHERE %s)', coalesce(cardinality(deletions), 0), model::regclass,
            CASE WHEN tenant_column IS NULL THEN 'true' ELSE eventloom._tenant_condition(model::regclass, tenant_column) END);
    END LOOP;
    RETURN format('WITH %s SELECT', array_to_string(deletions, ', '));
END
$$;

-- The tenants to rebuild, after a check of what can be checked first.
CREATE OR REPLACE FUNCTION eventloom._begin_rebuild(name text, version integer, only_tenant text) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._model_deletion(name, version);
    IF only_tenant IS NOT NULL AND (only_tenant <> 'default' OR EXISTS (SELECT FROM eventloom.store s WHERE s.multi_tenant)) THEN
        PERFORM eventloom._require_state(only_tenant, eventloom._states('write'));
    END IF;
    PERFORM eventloom._audit('rebuild_projection', only_tenant, jsonb_build_object('name', name, 'version', version));
    RETURN QUERY SELECT t.tenant COLLATE "default" FROM eventloom.tenants t
                 WHERE t.state = ANY (eventloom._states('write')) AND t.tenant = coalesce(only_tenant, t.tenant) ORDER BY t.tenant;
END
$$;

-- How many events the tenants have, and in how many of them the projection has stopped or parked one.
CREATE OR REPLACE FUNCTION eventloom._rebuild_totals(name text, version integer, only_tenant text)
    RETURNS TABLE (events bigint, failing bigint)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce(sum(p.head), 0)::bigint, count(*) FILTER (WHERE p.state IN ('paused', 'retrying') OR p.parked > 0)
    FROM eventloom._progress_of(only_tenant) p WHERE (p.name, p.version) = ($1, $2)
$$;

CREATE OR REPLACE PROCEDURE eventloom.rebuild_projection(name text, version integer, tenant text DEFAULT NULL, partial boolean DEFAULT false)
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_rebuild_projection';
COMMENT ON PROCEDURE eventloom.rebuild_projection IS
    'Clears a read model and builds it again from the log, in one tenant or in all, while appends go on.';
-- The queries of finder.c: which tenants a projection has work in.

-- All of them. In random order: a list that cannot hold them all must not always get the same.
CREATE OR REPLACE FUNCTION eventloom._tenants_with_work(name text, version integer, due_by timestamptz) RETURNS SETOF text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    SELECT t.tenant COLLATE "default"
    FROM eventloom.tenants t
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, name, version)
    LEFT JOIN eventloom.group_states s ON (s.tenant, s.name, s.version) = (t.tenant, name, version)
    WHERE t.state = ANY (eventloom._states('read')) AND (coalesce(c.attempts, 0) = 0 OR c.retry_at <= due_by)
      AND coalesce(c.lease_until <= due_by, true)
      AND (c.attempts > 0 OR eventloom._head(t.tenant) > coalesce(s.passed, c.tenant_offset, 0)
           OR t.tenant IN (SELECT h.tenant FROM eventloom.held_streams h
                           WHERE (h.name, h.version) = (name, version) AND h.retry_at <= due_by)
           OR CASE WHEN s.streams <> '{}' OR s.claims <> '{}'
                   THEN EXISTS (SELECT FROM eventloom._open_events(t.tenant, name, version)) END)
    ORDER BY random();
END
$$;

-- Those with a retry that became due in a span of time. Rows without a tenant have the next such times.
CREATE OR REPLACE FUNCTION eventloom._due_retries(after timestamptz, up_to timestamptz, name text, version integer)
    RETURNS TABLE (tenant text, due_at timestamptz)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    (SELECT c.tenant COLLATE "default", c.retry_at FROM eventloom.checkpoints c
     WHERE (c.name, c.version) = (name, version) AND c.retry_at > after AND c.retry_at <= up_to ORDER BY c.retry_at)
    UNION ALL
    (SELECT h.tenant COLLATE "default", h.retry_at FROM eventloom.held_streams h
     WHERE (h.name, h.version) = (name, version) AND h.retry_at > after AND h.retry_at <= up_to ORDER BY h.retry_at)
    UNION ALL
    (SELECT NULL, c.retry_at FROM eventloom.checkpoints c
     WHERE (c.name, c.version) = (name, version) AND c.retry_at > up_to ORDER BY c.retry_at LIMIT 1)
    UNION ALL
    (SELECT NULL, h.retry_at FROM eventloom.held_streams h
     WHERE (h.name, h.version) = (name, version) AND h.retry_at > up_to ORDER BY h.retry_at LIMIT 1);
END
$$;

-- The same for the ends of an external consumer's leases.
CREATE OR REPLACE FUNCTION eventloom._due_leases(after timestamptz, up_to timestamptz, name text, version integer)
    RETURNS TABLE (tenant text, due_at timestamptz)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    (SELECT c.tenant COLLATE "default", c.lease_until FROM eventloom.checkpoints c
     WHERE (c.name, c.version) = (name, version) AND c.lease_until > after AND c.lease_until <= up_to ORDER BY c.lease_until)
    UNION ALL
    (SELECT NULL, c.lease_until FROM eventloom.checkpoints c
     WHERE (c.name, c.version) = (name, version) AND c.lease_until > up_to ORDER BY c.lease_until LIMIT 1);
END
$$;
-- What runs async projections: the routines, and the queries of worker.c and batch.c.

CREATE OR REPLACE PROCEDURE eventloom.run_projections()
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_run_projections';
COMMENT ON PROCEDURE eventloom.run_projections IS
    'Brings the async projections up to date and fires the due timers, committing in batches.';

CREATE OR REPLACE FUNCTION eventloom.apply_projections() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_apply_projections';
COMMENT ON FUNCTION eventloom.apply_projections IS
    'For tests: does what run_projections does, in the caller''s transaction, and raises a handler''s error.';

-- Whether a background worker should stay. It must not run a copy, which may be half restored or
-- follow another database, until something `signalled` work there by appending or administering.
CREATE OR REPLACE FUNCTION eventloom._needs_worker(signalled boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := eventloom._installation();
    is_home boolean;
BEGIN
    IF signalled THEN
        UPDATE eventloom.projections p SET home = here
        WHERE (p.name, p.version) IN (SELECT p.name, p.version FROM eventloom.projections p WHERE p.home IS DISTINCT FROM here
                                      FOR NO KEY UPDATE SKIP LOCKED);
    END IF;
    is_home := EXISTS (SELECT FROM eventloom.projections p WHERE p.mode = 'async' AND p.home = here);

    -- Timers that a move or an import has brought were not scheduled here.
    IF (SELECT min(t.fire_at) FROM eventloom.timers t) IS NOT NULL THEN
        RETURN eventloom._timers_are_home(adopt => signalled OR is_home);
    END IF;
    RETURN is_home;
END
$$;

-- A checkpoint, and the held stream that is due first. `stuck`: the next retry is of a failure that should have passed by now.
CREATE OR REPLACE FUNCTION eventloom._batch_state(tenant text, name text, version integer)
    RETURNS TABLE (checkpoint bigint, attempts integer, retry_at timestamptz, stuck boolean, has_held boolean,
                   stream text, stream_version bigint, tenant_offset bigint, stream_retry_at timestamptz)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    own eventloom.checkpoints;
    held eventloom.held_streams;
BEGIN
    SELECT * INTO own FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    SELECT * INTO held FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version) = (tenant, name, version)
    ORDER BY h.retry_at LIMIT 1;
    has_held := FOUND;
    checkpoint := coalesce(own.tenant_offset, 0);
    attempts := coalesce(own.attempts, 0);
    retry_at := own.retry_at;
    stuck := CASE WHEN attempts > 0 THEN eventloom._passes(own.failed_sqlstate) AND attempts >= eventloom._max_attempts()
                  ELSE eventloom._passes(held.failed_sqlstate) AND held.attempts >= eventloom._max_attempts() END;
    stream := held.stream;
    stream_version := held.stream_version;
    tenant_offset := held.tenant_offset;
    stream_retry_at := held.retry_at;
    RETURN NEXT;
END
$$;

-- Returns the checkpoint, locked; NULL if another runner has it or it is not due.
CREATE OR REPLACE FUNCTION eventloom._begin_batch(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF NOT eventloom._share_projection(name, version, wait => false) THEN
        RETURN NULL;
    END IF;
    PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => false);
    RETURN (SELECT c.tenant_offset FROM eventloom.checkpoints c
            WHERE (c.tenant, c.name, c.version) = (tenant, name, version)
              AND (c.attempts = 0 OR c.retry_at <= clock_timestamp())
            FOR NO KEY UPDATE SKIP LOCKED);
END
$$;

-- Locks the row with the error's text that a retry will change: a held stream's, or the checkpoint's. False if an erasure has it.
CREATE OR REPLACE FUNCTION eventloom._begin_retry(tenant text, name text, version integer, stream text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF stream IS NOT NULL THEN
        PERFORM FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version, h.stream) = (tenant, name, version, stream)
        FOR UPDATE SKIP LOCKED;
        RETURN FOUND;
    END IF;
    PERFORM FROM eventloom.failures f WHERE (f.tenant, f.name, f.version) = (tenant, name, version) FOR UPDATE SKIP LOCKED;
    RETURN FOUND OR NOT EXISTS (SELECT FROM eventloom.failures f WHERE (f.tenant, f.name, f.version) = (tenant, name, version));
END
$$;

-- The event after `reached` has failed. Returns the state that this leads to: retrying, paused or parked.
CREATE OR REPLACE FUNCTION eventloom._fail_batch(
    tenant text, name text, version integer, reached bigint, tenant_offset bigint, event_id uuid, stream text,
    stream_version bigint, was_erased boolean, failure text, error text
) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    made integer;
    retry_at timestamptz;
BEGIN
    SELECT CASE WHEN c.failed_offset = tenant_offset THEN eventloom._count_attempt(c.attempts, c.failed_sqlstate, failure) ELSE 1 END
    INTO made FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    retry_at := eventloom._retry_time(made, failure);
    error := eventloom._text_of_failure(tenant, tenant_offset, error, was_erased);

    IF retry_at IS NULL AND stream IS NOT NULL AND (eventloom._projection(name, version)).on_error = 'park' THEN
        PERFORM eventloom._hold_stream(tenant, name, version, stream, stream_version, tenant_offset, made, NULL, failure, error),
                eventloom._set_checkpoint(tenant, name, version, tenant_offset);
        RETURN 'parked';
    END IF;
    UPDATE eventloom.checkpoints c
    SET tenant_offset = reached, attempts = made, failed_offset = tenant_offset, failed_event_id = event_id,
        failed_sqlstate = failure, retry_at = retry_at
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    INSERT INTO eventloom.failures VALUES (tenant, name, version, stream, error)
    ON CONFLICT ON CONSTRAINT failures_pkey DO UPDATE SET stream = stream, error = error;
    PERFORM eventloom._post(tenant, name, version);
    RETURN CASE WHEN retry_at IS NULL THEN 'paused' ELSE 'retrying' END;
END
$$;

-- The same for an event of a held stream.
CREATE OR REPLACE FUNCTION eventloom._fail_held(
    tenant text, name text, version integer, tenant_offset bigint, stream text, stream_version bigint, was_erased boolean,
    failure text, error text
) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    made integer;
    retry_at timestamptz;
BEGIN
    SELECT CASE WHEN h.tenant_offset = tenant_offset THEN eventloom._count_attempt(h.attempts, h.failed_sqlstate, failure) ELSE 1 END
    INTO made FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version, h.stream) = (tenant, name, version, stream);
    retry_at := eventloom._retry_time(made, failure);
    PERFORM eventloom._hold_stream(tenant, name, version, stream, stream_version, tenant_offset, made, retry_at, failure,
                                   eventloom._text_of_failure(tenant, tenant_offset, error, was_erased));
    RETURN CASE WHEN retry_at IS NULL THEN 'parked' ELSE 'retrying' END;
END
$$;

-- A held stream has been handled up to that event; or, if NULL, up to the checkpoint.
CREATE OR REPLACE FUNCTION eventloom._advance_held(
    tenant text, name text, version integer, stream text, stream_version bigint, tenant_offset bigint
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF stream_version IS NULL THEN
        DELETE FROM eventloom.held_streams h WHERE (h.tenant, h.name, h.version, h.stream) = (tenant, name, version, stream);
    ELSE
        PERFORM eventloom._hold_stream(tenant, name, version, stream, stream_version, tenant_offset, 0, clock_timestamp(), NULL, NULL);
    END IF;
END
$$;
-- External consumers: checkpoints and waits. The public functions check role
-- and scope in C, then call the internal ones with the extension's rights.

CREATE OR REPLACE FUNCTION eventloom._progress_in(tenant text, name text, version integer)
    RETURNS TABLE (checkpoint bigint, paused boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        RETURN QUERY SELECT eventloom._durable_head(tenant), false;
    ELSE
        RETURN QUERY SELECT (eventloom._unfinished(tenant, name, version, coalesce(max(c.tenant_offset), 0))).checkpoint,
                            coalesce(bool_or(c.attempts > 0 AND c.retry_at IS NULL), false)
                     FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.checkpoint(name text, version integer, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_checkpoint';
COMMENT ON FUNCTION eventloom.checkpoint IS 'The last offset that a projection version has handled, or 0.';

CREATE OR REPLACE FUNCTION eventloom._external_projection(name text, version integer) RETURNS eventloom.projections
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    projection eventloom.projections := eventloom._projection(name, version);
BEGIN
    IF projection.mode <> 'external' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('projection "%s" version %s is %s, not external', name, version, projection.mode),
            DETAIL = CASE projection.mode WHEN 'group' THEN 'Only claim_events() and ack_events() move its checkpoint.'
                                          ELSE 'Only its handler moves its checkpoint.' END;
    END IF;
    RETURN projection;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._save_checkpoint(
    tenant text, name text, version integer, from_offset bigint, to_offset bigint, token bigint
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    stored eventloom.checkpoints;
    refusal text;
BEGIN
    PERFORM eventloom._external_projection(name, version);
    IF to_offset < from_offset THEN
        PERFORM eventloom._lock_removals(tenant, removing => false);
    END IF;
    stored := eventloom._take_checkpoint(tenant, name, version);
    refusal := CASE
        WHEN token <> stored.token OR token IS NOT NULL AND stored.lease_until IS NULL THEN 'the claim has ended'
        WHEN token IS NULL AND stored.lease_until > clock_timestamp() THEN 'a worker has claimed this tenant'
        WHEN token IS NULL AND stored.attempts > 0 THEN 'it is paused'
        WHEN stored.tenant_offset IS DISTINCT FROM from_offset THEN 'the checkpoint has moved'
        WHEN to_offset > eventloom._head(tenant) THEN 'the new offset is beyond the head' END;
    IF refusal IS NOT NULL THEN
        RAISE SQLSTATE 'LM008' USING
            MESSAGE = format('checkpoint of projection "%s" version %s refused: %s', name, version, refusal),
            DETAIL = format('expected=%s actual=%s', from_offset, stored.tenant_offset),
            HINT = 'Read the checkpoint, or claim the tenant, again.';
    END IF;

    UPDATE eventloom.checkpoints c
    SET tenant_offset = to_offset, lease_until = CASE WHEN token IS NOT NULL THEN clock_timestamp() + c.lease END
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    RETURN to_offset;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.save_checkpoint(
    name text, version integer, from_offset bigint, to_offset bigint, token bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_save_checkpoint';
COMMENT ON FUNCTION eventloom.save_checkpoint IS
    'Moves an external projection''s checkpoint if it is still at from_offset. With a token, it renews the lease.';

-- log/read.sql says why there are three.
CREATE OR REPLACE FUNCTION eventloom._wait_for_events_0_1(after_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL)
    RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_events';
COMMENT ON FUNCTION eventloom._wait_for_events_0_1 IS 'wait_for_events, for views that were made with 0.1.0.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_events(after_offset bigint, timeout interval, tenant text) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_events';
COMMENT ON FUNCTION eventloom.wait_for_events(bigint, interval, text) IS 'Returns the head once it is past the offset, or at the timeout.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_events(
    after_offset bigint, timeout interval DEFAULT '10 s', tenant anycompatible DEFAULT NULL::text, after_event_id uuid DEFAULT NULL
) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_events';
COMMENT ON FUNCTION eventloom.wait_for_events(bigint, interval, anycompatible, uuid) IS
    'Returns the head once it is past the offset, or at the timeout. LM011 if the offset does not have that event.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_projection(
    name text, version integer, tenant_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_projection';
COMMENT ON FUNCTION eventloom.wait_for_projection(text, integer, bigint, interval, text) IS
    'True once the projection has handled the offset; false at the timeout, or if it is paused before it.';

CREATE OR REPLACE FUNCTION eventloom.wait_for_projection(
    name eventloom.identifier, version integer, tenant_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL,
    after_event_id uuid DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_projection';
COMMENT ON FUNCTION eventloom.wait_for_projection(eventloom.identifier, integer, bigint, interval, text, uuid) IS
    'True once the projection has handled the offset. LM011 if the offset does not have that event.';
-- External consumers that share the tenants: the queries of claims.c.

-- Whether an event of these types, or with NULL of any, follows an offset that is before the head.
CREATE OR REPLACE FUNCTION eventloom._has_event_of(tenant text, after bigint, types text[]) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM eventloom._stored_events(tenant, NULL, after + 1, 9223372036854775807, 1, eventloom._type_names(types)));
END
$$;

CREATE OR REPLACE FUNCTION eventloom._in_transaction_block() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_in_transaction_block';

-- As _writable, but false for a tenant that was deleted or moved since the claim's snapshot.
CREATE OR REPLACE FUNCTION eventloom._claimable(tenant text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_claimable';

-- NULL if the tenant has no unread event, or is paused; otherwise when its lease ends, which may be long ago.
CREATE OR REPLACE FUNCTION eventloom._claimable_from(tenant text, name text, version integer) RETURNS timestamptz
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    stored eventloom.checkpoints;
BEGIN
    SELECT * INTO stored FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    RETURN CASE WHEN coalesce(stored.attempts, 0) = 0 AND eventloom._head(tenant) > coalesce(stored.tenant_offset, 0)
                THEN coalesce(stored.lease_until, '-infinity') END;
END
$$;

-- Locks a checkpoint that is before `head` and not claimed, and returns its offset. It never waits: else NULL.
CREATE OR REPLACE FUNCTION eventloom._try_checkpoint(tenant text, name text, version integer, head bigint) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF NOT eventloom._claimable(tenant) THEN
        RETURN NULL;
    END IF;
    PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => false);
    RETURN (SELECT c.tenant_offset FROM eventloom.checkpoints c
            WHERE (c.tenant, c.name, c.version) = (tenant, name, version) AND c.tenant_offset < head AND c.attempts = 0
              AND (c.lease_until > clock_timestamp()) IS NOT TRUE
            FOR NO KEY UPDATE SKIP LOCKED);
END
$$;

-- Moves a checkpoint over a stretch that has nothing of the projection's types, so that the next claim need not read it.
CREATE OR REPLACE FUNCTION eventloom._pass_stretch(tenant text, name text, version integer, after bigint, head bigint)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF eventloom._try_checkpoint(tenant, name, version, head) >= after THEN
        UPDATE eventloom.checkpoints c SET tenant_offset = head, lease_until = NULL
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
        PERFORM eventloom._post(tenant, name, version);
    END IF;
END
$$;

-- Claims one of these tenants, the longest unclaimed first. Unless it is `final`, more tenants follow if it finds none.
CREATE OR REPLACE FUNCTION eventloom._claim_listed(name text, version integer, lease interval, listed text[], final boolean)
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    types text[] := (eventloom._external_projection(name, version)).types;
    head bigint;
    -- The stretches to pass, by tenant.
    tenants text[] := ARRAY[]::text[];
    afters bigint[] := ARRAY[]::bigint[];
    heads bigint[] := ARRAY[]::bigint[];
    claimed boolean := false;
BEGIN
    IF NOT eventloom._share_projection(name, version, wait => false) THEN
        RETURN;
    END IF;

    FOR tenant, checkpoint IN
        SELECT t.tenant, coalesce(c.tenant_offset, 0)
        FROM unnest(listed) t (tenant)
        LEFT JOIN LATERAL (SELECT * FROM eventloom.checkpoints c
                           WHERE (c.tenant, c.name, c.version) = (t.tenant, name, version) LIMIT 1) c ON true
        ORDER BY c.claimed_at NULLS FIRST, t.tenant COLLATE "C"
    LOOP
        head := eventloom._head(tenant);
        CONTINUE WHEN head <= checkpoint;

        IF (types IS NOT NULL OR eventloom._has_past(tenant)) AND NOT eventloom._has_event_of(tenant, checkpoint, types) THEN
            tenants := array_append(tenants, tenant);
            afters := array_append(afters, checkpoint);
            heads := array_append(heads, head);
            CONTINUE;
        END IF;

        -- Another worker may have moved the checkpoint since the loop's query.
        checkpoint := eventloom._try_checkpoint(tenant, name, version, head);
        CONTINUE WHEN checkpoint IS NULL OR types IS NOT NULL AND NOT eventloom._has_event_of(tenant, checkpoint, types);

        PERFORM eventloom._durable_head(tenant), eventloom._post(tenant, name, version);
        UPDATE eventloom.checkpoints c
        SET token = c.token + 1, claimed_at = clock_timestamp(), lease = lease, lease_until = clock_timestamp() + lease
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version)
        RETURNING c.token, c.lease_until INTO token, lease_until;
        RETURN NEXT;
        claimed := true;
        EXIT;
    END LOOP;

    -- A transaction that stays open to work on its claim must hold no other tenant's checkpoint.
    IF NOT eventloom._in_transaction_block() OR final AND NOT claimed THEN
        PERFORM eventloom._pass_stretch(s.tenant, name, version, s.after, s.head)
        FROM unnest(tenants, afters, heads) s (tenant, after, head);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.claim_tenant(name text, version integer, lease interval DEFAULT '30 s')
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_claim_tenant';
COMMENT ON FUNCTION eventloom.claim_tenant IS
    'Leases one tenant that has unread events, of those the role may use. No row if there is none.';

-- The router's role may use every tenant here, so it names those of its own caller.
CREATE OR REPLACE FUNCTION eventloom._claim_among(name text, version integer, lease interval, tenants text[])
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_claim_tenant';

CREATE OR REPLACE FUNCTION eventloom._release_claim(tenant text, name text, version integer, token bigint) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._share_projection(name, version, wait => true);
    PERFORM eventloom._external_projection(name, version);
    UPDATE eventloom.checkpoints c SET lease_until = NULL
    WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token) AND c.lease_until IS NOT NULL;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.release_claim(name text, version integer, token bigint, tenant text DEFAULT NULL)
    RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_release_claim';
COMMENT ON FUNCTION eventloom.release_claim IS 'Ends a claim before its lease does. False if it had ended already.';
-- Released functions that the library calls only in the schema of 0.1.0, if at all. See install/retired.sql.

CREATE OR REPLACE FUNCTION eventloom._refuse_old_library() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'this internal function served the library of eventloom 0.1.0', HINT = 'Reconnect.';
END
$$;

-- With these, that library found work and recorded it.
CREATE OR REPLACE FUNCTION eventloom._lagging_tenants() RETURNS TABLE (tenant text, head bigint)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS 'SELECT NULL::text, NULL::bigint FROM eventloom._refuse_old_library()';

CREATE OR REPLACE FUNCTION eventloom._lagging_projections(tenant text, target bigint)
    RETURNS TABLE (name text, version integer, due boolean)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp
    AS 'SELECT NULL::text, NULL::integer, NULL::boolean FROM eventloom._refuse_old_library()';

CREATE OR REPLACE FUNCTION eventloom._end_batch(
    tenant text, name text, version integer, reached bigint, event_id uuid, failure text,
    max_attempts integer, first_delay_ms integer
) RETURNS integer
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS 'SELECT NULL::integer FROM eventloom._refuse_old_library()';

CREATE OR REPLACE FUNCTION eventloom._claim_tenant(name text, version integer, lease interval, role oid, only_tenant text)
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp
    AS 'SELECT NULL::text, NULL::bigint, NULL::bigint, NULL::timestamptz FROM eventloom._refuse_old_library()';
-- Consumer groups: the public functions, which check role and scope in C, and their queries. README.md has the method.

CREATE OR REPLACE FUNCTION eventloom.claim_events(
    name text, version integer, max_count integer DEFAULT 100, lease interval DEFAULT '30 s', wait interval DEFAULT '0 s'
) RETURNS TABLE (
    tenant text, stream text, stream_version bigint, tenant_offset bigint, event_id uuid, type text, data jsonb, metadata jsonb,
    tags text[], append_id text, recorded_at timestamptz, attempts integer, token bigint
) LANGUAGE c ROWS 100 AS 'MODULE_PATHNAME', 'eventloom_claim_events';
COMMENT ON FUNCTION eventloom.claim_events IS
    'Leases the oldest events of one tenant whose streams no other worker of the group has. No row if there are none.';

-- The router's role may use every tenant here, so it names those of its own caller.
CREATE OR REPLACE FUNCTION eventloom._claim_events_among(
    name text, version integer, max_count integer, lease interval, wait interval, tenants text[]
) RETURNS TABLE (
    tenant text, stream text, stream_version bigint, tenant_offset bigint, event_id uuid, type text, data jsonb, metadata jsonb,
    tags text[], append_id text, recorded_at timestamptz, attempts integer, token bigint
) LANGUAGE c ROWS 100 AS 'MODULE_PATHNAME', 'eventloom_claim_events';

CREATE OR REPLACE FUNCTION eventloom.ack_events(
    name text, version integer, token bigint, offsets bigint[] DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS integer
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_ack_events';
COMMENT ON FUNCTION eventloom.ack_events IS
    'Marks a claim''s events as done, all or the given ones, and returns how many. It renews the lease of the rest.';

CREATE OR REPLACE FUNCTION eventloom.nack_event(
    name text, version integer, token bigint, tenant_offset bigint, error text, retry_after interval DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_nack_event';
COMMENT ON FUNCTION eventloom.nack_event IS
    'Gives back an event that failed, with the later ones of its stream. After its last attempt it is parked.';

-- Locks the checkpoint, and returns the claims and then the state. `kind` is c or s; a lone p if the group is
-- paused in the tenant; and there is no row if someone else has the checkpoint. The state comes last because its
-- facts about held streams must be no older than the claims.
CREATE OR REPLACE FUNCTION eventloom._open_group(tenant text, name text, version integer)
    RETURNS TABLE (kind "char", token bigint, passed bigint, moment timestamptz, streams text[], versions bigint[],
                   offsets bigint[], attempts integer[])
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claims bigint[];
    start bigint;
    paused boolean;
BEGIN
    FOR try IN 1..2 LOOP
        SELECT c.tenant_offset, c.attempts > 0 INTO start, paused FROM eventloom.checkpoints c
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version) FOR NO KEY UPDATE SKIP LOCKED;
        EXIT WHEN FOUND OR try = 2;
        PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => false);
    END LOOP;
    IF paused IS NULL THEN
        RETURN;
    ELSIF paused THEN
        kind := 'p';
        RETURN NEXT;
        RETURN;
    END IF;

    SELECT s.token, s.passed, s.claims, s.streams, s.versions, s.offsets, s.attempts
    INTO token, passed, claims, streams, versions, offsets, attempts
    FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version) = (tenant, name, version) ORDER BY s.token DESC LIMIT 1;
    IF claims <> '{}' THEN
        RETURN QUERY
        SELECT 'c'::"char", c.token, 0::bigint, c.lease_until, c.streams COLLATE "default", c.versions, c.offsets, c.attempts
        FROM unnest(claims) k (token),  -- as a filter, = ANY would read the dead claims too
        LATERAL (SELECT * FROM eventloom.group_claims c
                 WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, k.token) LIMIT 1) c;
    END IF;

    -- When the first held stream is due; NULL if none is held.
    SELECT coalesce(h.retry_at, 'infinity') INTO moment FROM eventloom.held_streams h
    WHERE (h.tenant, h.name, h.version) = (tenant, name, version) ORDER BY h.retry_at LIMIT 1;
    kind := 's';
    passed := coalesce(passed, start);
    RETURN NEXT;
END
$$;

-- Ends a claim whose lease has run out by then, unless its worker is using it just now. Returns an empty row if it
-- has, and the first open event of each stream, but for those that were on their last attempt: these are parked.
CREATE OR REPLACE FUNCTION eventloom._take_over(tenant text, name text, version integer, token bigint, expired_by timestamptz)
    RETURNS TABLE (stream text, stream_version bigint, tenant_offset bigint, attempts integer)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claim eventloom.group_claims;
BEGIN
    SELECT * INTO claim FROM eventloom.group_claims c
    WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token) AND c.lease_until <= expired_by
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM eventloom.group_claims c WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token);
    RETURN NEXT;

    FOR stream, stream_version, tenant_offset, attempts IN
        SELECT DISTINCT ON (e.stream) *
        FROM unnest(claim.streams, claim.versions, claim.offsets, claim.attempts) e (stream, stream_version, tenant_offset, attempts)
        WHERE e.attempts > 0 ORDER BY e.stream, e.stream_version
    LOOP
        IF attempts >= eventloom._max_attempts() THEN
            PERFORM eventloom._hold_stream(tenant, name, version, stream, stream_version, tenant_offset, attempts, NULL, NULL,
                                           'the lease expired');
        ELSE
            -- If the stream is held, it is from a later event, which the lane will come to.
            PERFORM eventloom._advance_held(tenant, name, version, stream, NULL, NULL);
            RETURN NEXT;
        END IF;
    END LOOP;
END
$$;

-- Removes and returns held streams that are due.
CREATE OR REPLACE FUNCTION eventloom._release_held(tenant text, name text, version integer, most integer)
    RETURNS TABLE (stream text, stream_version bigint, tenant_offset bigint, attempts integer)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    due_by timestamptz := clock_timestamp();
BEGIN
    FOR stream, stream_version, tenant_offset, attempts IN
        SELECT h.stream, h.stream_version, h.tenant_offset, h.attempts FROM eventloom.held_streams h
        WHERE (h.tenant, h.name, h.version) = (tenant, name, version) AND h.retry_at <= due_by
        ORDER BY h.retry_at LIMIT most FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM eventloom._advance_held(tenant, name, version, stream, NULL, NULL);
        RETURN NEXT;
    END LOOP;
END
$$;

-- Replaces the state, and stores the new claim if it has events.
CREATE OR REPLACE FUNCTION eventloom._save_group(
    tenant text, name text, version integer, old_token bigint, token bigint, passed bigint, claims bigint[],
    lane_streams text[], lane_versions bigint[], lane_offsets bigint[], lane_attempts integer[],
    lease interval, streams text[], versions bigint[], offsets bigint[], attempts integer[]
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    -- Either write fails a later claim whose snapshot is older than this one.
    IF old_token = 0 THEN
        UPDATE eventloom.checkpoints c SET claimed_at = clock_timestamp() WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    ELSE
        DELETE FROM eventloom.group_states s WHERE (s.tenant, s.name, s.version, s.token) = (tenant, name, version, old_token);
    END IF;
    INSERT INTO eventloom.group_states
    VALUES (tenant, name, version, token, passed, claims, lane_streams, lane_versions, lane_offsets, lane_attempts);
    IF cardinality(offsets) > 0 THEN
        INSERT INTO eventloom.group_claims
        VALUES (tenant, name, version, token, lease, clock_timestamp() + lease, streams, versions, offsets, attempts);
    END IF;
END
$$;

-- Returns a claim, locked.
CREATE OR REPLACE FUNCTION eventloom._lock_claim(tenant text, name text, version integer, token bigint) RETURNS eventloom.group_claims
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claim eventloom.group_claims;
BEGIN
    SELECT * INTO claim FROM eventloom.group_claims c WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token)
    FOR UPDATE;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'LM008' USING
            MESSAGE = format('the claim of group "%s" version %s has ended, or is not in tenant "%s"', name, version, tenant),
            DETAIL = 'It was acknowledged, or taken over after its lease, or the group was replayed.',
            HINT = 'Leave its events, and claim again.';
    END IF;
    RETURN claim;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._require_claimed(claim eventloom.group_claims, offsets bigint[], argument text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT unnest(offsets) EXCEPT SELECT unnest(claim.offsets)) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('argument "%s" names an event that is not in this claim', argument);
    END IF;
END
$$;

-- Keeps what is open of a claim, with a new lease.
CREATE OR REPLACE FUNCTION eventloom._renew_claim(claim eventloom.group_claims, attempts integer[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    UPDATE eventloom.group_claims c SET attempts = attempts, lease_until = clock_timestamp() + c.lease
    WHERE (c.tenant, c.name, c.version, c.token) = (claim.tenant, claim.name, claim.version, claim.token);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._ack(tenant text, name text, version integer, token bigint, offsets bigint[]) RETURNS integer
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claim eventloom.group_claims;
    before integer[];
    after integer[];
BEGIN
    IF offsets IS NOT NULL THEN
        claim := eventloom._lock_claim(tenant, name, version, token);
        PERFORM eventloom._require_claimed(claim, offsets, 'offsets');
        after := ARRAY(SELECT CASE WHEN e.tenant_offset IN (SELECT unnest(offsets)) THEN 0 ELSE e.attempts END
                       FROM unnest(claim.offsets, claim.attempts) e (tenant_offset, attempts));
        IF 0 <> ANY (after) THEN
            PERFORM eventloom._renew_claim(claim, after);
            RETURN cardinality(array_remove(claim.attempts, 0)) - cardinality(array_remove(after, 0));
        END IF;
    END IF;
    DELETE FROM eventloom.group_claims c WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token)
    RETURNING c.attempts INTO before;
    IF NOT FOUND THEN
        PERFORM eventloom._lock_claim(tenant, name, version, token);
    END IF;
    RETURN cardinality(array_remove(before, 0));
END
$$;

-- The claim stays even if nothing is left of it, so that the worker's usual last acknowledgement succeeds.
CREATE OR REPLACE FUNCTION eventloom._nack(
    tenant text, name text, version integer, token bigint, tenant_offset bigint, error text, retry_at timestamptz
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    claim eventloom.group_claims := eventloom._lock_claim(tenant, name, version, token);
    place integer := array_position(claim.offsets, tenant_offset);
    made integer := claim.attempts[place];
BEGIN
    IF place IS NULL THEN
        PERFORM eventloom._require_claimed(claim, ARRAY[tenant_offset], 'tenant_offset');
    ELSIF made = 0 THEN
        RETURN;
    END IF;
    PERFORM eventloom._hold_stream(tenant, name, version, claim.streams[place], claim.versions[place], tenant_offset, made,
        CASE WHEN made < eventloom._max_attempts() THEN coalesce(retry_at, eventloom._retry_time(made, NULL)) END,
        NULL, eventloom._text_of_failure(tenant, tenant_offset, error, was_erased => false));
    PERFORM eventloom._renew_claim(claim, ARRAY(
        SELECT CASE WHEN e.stream = claim.streams[place] AND e.tenant_offset >= tenant_offset THEN 0 ELSE e.attempts END
        FROM unnest(claim.streams, claim.offsets, claim.attempts) e (stream, tenant_offset, attempts)));
END
$$;
-- Captured tables: changes of rows as events. All that is known of a capture is in
-- its trigger's arguments, so it is dumped with the table.

-- Arguments: the stream prefix, the tenant column or '', and arrays of the key's columns and the excluded ones.
CREATE OR REPLACE FUNCTION eventloom._capture() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_capture';

-- The trigger's condition, which is tested when the row changes and not at the commit. The second does both.
CREATE OR REPLACE FUNCTION eventloom._note_writer() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_note_writer';
CREATE OR REPLACE FUNCTION eventloom._pin_scope() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_pin_scope';

CREATE OR REPLACE FUNCTION eventloom._capture_truncate() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_capture_truncate';

CREATE OR REPLACE FUNCTION eventloom._capture_ddl() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_capture_ddl';

CREATE OR REPLACE FUNCTION eventloom._record_capture(relation regclass) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    definition text := (SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t
                        WHERE t.tgrelid = relation AND t.tgname = 'eventloom_capture');
BEGIN
    PERFORM eventloom._audit(CASE WHEN definition IS NULL THEN 'uncapture_table' ELSE 'capture_table' END, NULL,
        jsonb_strip_nulls(jsonb_build_object('table', relation, 'trigger', definition)));
END
$$;

-- The captures, with those of partitions. The trigger's arguments each end with a zero byte.
CREATE OR REPLACE VIEW eventloom._captures WITH (security_invoker) AS
SELECT t.tgrelid AS relation, t.tgname, t.tgenabled, t.tgparentid <> 0 AS inherited,
       nullif(a.arguments[2], '') AS tenant_column, a.arguments[3]::text[] AS key, a.arguments[4]::text[] AS excluded
FROM pg_trigger t,
LATERAL (SELECT array_agg(convert_from(decode(m.hex[1], 'hex'), getdatabaseencoding()) ORDER BY m.n)
         FROM regexp_matches(encode(t.tgargs, 'hex'), '((?:(?!00)..)*)00', 'g') WITH ORDINALITY m (hex, n)) a (arguments)
WHERE t.tgfoid = 'eventloom._capture()'::regprocedure;

-- The captures that name a column or a primary key which their table no longer has.
CREATE OR REPLACE VIEW eventloom._outdated_captures (relation, problem) WITH (security_invoker) AS
SELECT k.relation,
       CASE WHEN gone.name IS NOT NULL THEN format('Its column "%s" is gone, so writes fail.', gone.name)
            ELSE format('Its streams are named by (%s), which is no longer the primary key, so rows can share a stream.',
                        array_to_string(k.key, ', ')) END
FROM eventloom._captures k,
LATERAL (SELECT min(c) FROM unnest(k.key || k.excluded || k.tenant_column) c
         WHERE NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = k.relation AND a.attname::text = c)) gone (name),
LATERAL (SELECT array_agg(a.attname::text) FROM pg_constraint c
         JOIN pg_attribute a ON a.attrelid = c.conrelid AND a.attnum = ANY (c.conkey)
         WHERE c.conrelid = k.relation AND c.contype = 'p') present (key)
WHERE NOT k.inherited
  AND (gone.name IS NOT NULL OR (present.key @> k.key AND present.key <@ (k.key || k.tenant_column)) IS NOT TRUE);

-- Checks the arguments of capture_table, and returns the statement that creates the trigger.
CREATE OR REPLACE FUNCTION eventloom._capture_definition("table" regclass, stream_prefix text, tenant_column name, exclude text[])
    RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key text[];
    unknown text[];
BEGIN
    PERFORM eventloom._check_root_table("table"), eventloom._check_name(stream_prefix, 'stream_prefix', 256);
    IF EXISTS (SELECT FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid
               WHERE i.inhparent = "table" AND NOT c.relispartition) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s has inheritance children, whose rows would not be captured', "table"),
            DETAIL = 'They share neither its triggers nor its primary key.', HINT = 'Partitions can be captured.';
    END IF;
    exclude := ARRAY(SELECT unnest(exclude));
    tenant_column := coalesce(tenant_column, (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = "table"));

    unknown := ARRAY(SELECT c FROM unnest(exclude || array_remove(ARRAY[tenant_column::text], NULL)) c
                     WHERE NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = "table" AND a.attnum > 0
                                       AND NOT a.attisdropped AND a.attname::text = c));
    IF unknown <> '{}' THEN
        RAISE undefined_column USING MESSAGE = format('%s has no column "%s"', "table", unknown[1]);
    END IF;

    -- Streams are per tenant, so their names need not repeat it.
    SELECT array_agg(a.attname ORDER BY k.n) INTO key
    FROM pg_constraint c, unnest(c.conkey) WITH ORDINALITY k (attnum, n), pg_attribute a
    WHERE c.conrelid = "table" AND c.contype = 'p' AND a.attrelid = "table" AND a.attnum = k.attnum
      AND (a.attname IS DISTINCT FROM tenant_column OR cardinality(c.conkey) = 1);
    IF key IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s has no primary key to name its streams by', "table");
    ELSIF key && exclude THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a column of the primary key cannot be excluded', DETAIL = 'It is part of the stream''s name.';
    END IF;

    RETURN format('CREATE CONSTRAINT TRIGGER eventloom_capture AFTER INSERT OR UPDATE OR DELETE ON %s
                   DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (eventloom.%s()) EXECUTE FUNCTION eventloom._capture(%L, %L, %L, %L)',
                  "table", CASE WHEN tenant_column IS NULL THEN '_pin_scope' ELSE '_note_writer' END,
                  stream_prefix, coalesce(tenant_column, ''), key, exclude);
END
$$;

CREATE OR REPLACE FUNCTION eventloom.capture_table(
    "table" regclass, stream_prefix text, tenant_column name DEFAULT NULL, exclude text[] DEFAULT '{}'
) RETURNS void
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_capture_table';
COMMENT ON FUNCTION eventloom.capture_table IS
    'Turns a table''s inserts, updates and deletes into events, in one stream for each primary key.';

CREATE OR REPLACE FUNCTION eventloom.uncapture_table("table" regclass) RETURNS void
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_uncapture_table';
COMMENT ON FUNCTION eventloom.uncapture_table IS 'Undoes capture_table. The events stay.';

-- This watches for the commands that change a captured table's rows, or remove its trigger, without an event.
CREATE EVENT TRIGGER eventloom_capture_before ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'CREATE FOREIGN TABLE', 'ALTER TABLE', 'ALTER FOREIGN TABLE', 'DROP TABLE', 'DROP TRIGGER')
    EXECUTE FUNCTION eventloom._capture_ddl();

-- Each of these ALTER commands can rename a table's column. A rename that is missed could publish an excluded one.
CREATE EVENT TRIGGER eventloom_capture_after ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER TYPE')
    EXECUTE FUNCTION eventloom._capture_ddl();
ALTER EVENT TRIGGER eventloom_capture_after ENABLE ALWAYS;
-- Erasure of a stream's contents.

CREATE OR REPLACE FUNCTION eventloom._append_erased(tenant text, stream text)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_erased';

-- Returns the number of events. The caller holds the tenant's lock.
CREATE OR REPLACE FUNCTION eventloom._blank_stream(tenant text, stream text) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    -- As a bound, it keeps the scans from what aborted appends have left.
    last_version bigint := eventloom._version(tenant, stream);
    erased bigint;
    segment record;
BEGIN
    PERFORM eventloom._lock_past(tenant);
    PERFORM eventloom._check_triggers('eventloom.events', 'UPDATE'),
            eventloom._check_triggers('eventloom.event_tags', 'DELETE'),
            eventloom._check_triggers('eventloom.snapshots', 'DELETE'), eventloom._check_triggers('eventloom.timers', 'DELETE'),
            eventloom._check_triggers('eventloom.failures', 'UPDATE'), eventloom._check_triggers('eventloom.held_streams', 'UPDATE');

    -- One look-up a tag. A join could be planned as a pass over all of the tenant's.
    DELETE FROM eventloom.event_tags d WHERE d.ctid = ANY (ARRAY(
        SELECT (SELECT g.ctid FROM eventloom.event_tags g
                WHERE (g.tenant, g.tag, g.tenant_offset) = (e.tenant, t.tag, e.tenant_offset))
        FROM eventloom.events e, unnest(e.tags) AS t (tag)
        WHERE e.tenant = _blank_stream.tenant AND e.stream = _blank_stream.stream AND e.stream_version <= last_version));

    UPDATE eventloom.events e SET data = NULL, metadata = '{}', tags = '{}'
    WHERE e.tenant = _blank_stream.tenant AND e.stream = _blank_stream.stream AND e.stream_version <= last_version
      AND e.type <> '$erased';
    GET DIAGNOSTICS erased = ROW_COUNT;

    FOR segment IN SELECT * FROM eventloom._segments_of(tenant, stream, last_version) LOOP
        erased := erased + (SELECT count(*) FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e
                            WHERE e.stream = _blank_stream.stream AND e.type <> '$erased');
        PERFORM eventloom._replace_segment(tenant, segment.last_offset, ARRAY(
            SELECT CASE WHEN e.stream <> _blank_stream.stream OR e.type = '$erased' THEN e
                        ELSE (e.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, NULL, '{}', '{}', e.append_id,
                              e.recorded_at, e.append_position)::eventloom._stored_event END
            FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e));
    END LOOP;

    -- Only now: the update has waited for every snapshot that was being saved.
    DELETE FROM eventloom.snapshots s WHERE s.tenant = _blank_stream.tenant AND s.stream = _blank_stream.stream;

    -- Timers have events for the stream, and an error's text may quote one.
    DELETE FROM eventloom.timers t WHERE t.tenant = _blank_stream.tenant AND t.stream = _blank_stream.stream;
    UPDATE eventloom.failures f SET error = NULL WHERE f.tenant = _blank_stream.tenant AND f.stream = _blank_stream.stream;
    UPDATE eventloom.held_streams h SET error = NULL WHERE h.tenant = _blank_stream.tenant AND h.stream = _blank_stream.stream;

    -- What was parked is gone, and the mark of the erasure must not wait behind it.
    UPDATE eventloom.held_streams h SET attempts = 0, retry_at = clock_timestamp(), failed_at = NULL, failed_sqlstate = NULL
    WHERE h.tenant = _blank_stream.tenant AND h.stream = _blank_stream.stream AND h.retry_at IS NULL;
    PERFORM eventloom._wake(tenant) WHERE FOUND;
    RETURN erased;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.erase_stream(tenant text, stream text, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    erased bigint := 0;
    refusing_schema text;
    refusing_table text;
    refusing_constraint text;
BEGIN
    PERFORM eventloom._check_name(stream, 'stream', 512), eventloom._check_name(reason, 'reason', 4096),
            eventloom._require_read_committed('erase_stream');

    -- For _save_snapshot. It should come before the tenant's lock, but only under that is the answer final.
    PERFORM eventloom._lock_redaction(tenant) WHERE eventloom._has_past(tenant);
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('erase')), eventloom._store_queued(tenant);
    PERFORM eventloom._lock_redaction(tenant) WHERE eventloom._has_past(tenant);
    IF eventloom._version(tenant, stream) = 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('tenant "%s" has no stream "%s"', tenant, stream);
    END IF;

    IF NOT eventloom._is_erased(tenant, stream) THEN
        BEGIN
            erased := eventloom._blank_stream(tenant, stream);
            PERFORM eventloom._append_erased(tenant, stream);
        EXCEPTION WHEN check_violation OR not_null_violation THEN
            GET STACKED DIAGNOSTICS
                refusing_schema = SCHEMA_NAME, refusing_table = TABLE_NAME, refusing_constraint = CONSTRAINT_NAME;
            IF (refusing_schema, refusing_table) <> ('eventloom', 'events') THEN
                RAISE;
            END IF;
            RAISE USING ERRCODE = SQLSTATE, MESSAGE = SQLERRM,
                SCHEMA = refusing_schema, TABLE = refusing_table, CONSTRAINT = refusing_constraint,
                DETAIL = 'Erasure sets data to NULL, empties metadata and tags, and appends a $erased event with no append id.',
                HINT = 'Let the constraint pass both: CHECK (data IS NULL OR type = ''$erased'' OR ...).';
        END;
    ELSE
        -- Those that were being scheduled during the first erasure.
        PERFORM eventloom._check_triggers('eventloom.timers', 'DELETE');
        DELETE FROM eventloom.timers t WHERE t.tenant = erase_stream.tenant AND t.stream = erase_stream.stream;
    END IF;

    PERFORM eventloom._audit('erase_stream', tenant,
        jsonb_build_object('stream', stream, 'reason', reason, 'events', erased));
    RETURN erased;
END
$$;
COMMENT ON FUNCTION eventloom.erase_stream IS
    'Removes a stream''s data, metadata, tags and snapshots, and closes it. Returns the number of events.';
-- Redaction of values in the events that match a query.

CREATE OR REPLACE FUNCTION eventloom._check_redaction(query jsonb, paths text[], stream text, remove_tags text[]) RETURNS void
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_check_redaction';

CREATE OR REPLACE FUNCTION eventloom._redact_log(query jsonb, paths text[], stream text, remove_tags text[], tenant text, until timestamptz)
    RETURNS TABLE (offsets bigint[])
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_redact_log';

-- Those of a timer's events that match, as they are to be, each with the timer's own metadata.
CREATE OR REPLACE FUNCTION eventloom._redact_scheduled(
    query jsonb, paths text[], stream text, remove_tags text[], events jsonb, shared jsonb
) RETURNS TABLE (place integer, data jsonb, metadata jsonb, timer_metadata jsonb)
    LANGUAGE c STABLE ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_redact_scheduled';

CREATE OR REPLACE FUNCTION eventloom._append_redacted(tenant text, data jsonb) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_redacted';

CREATE OR REPLACE FUNCTION eventloom._without_tags(tags text[], unwanted text[]) RETURNS text[]
    LANGUAGE sql IMMUTABLE
    RETURN ARRAY(SELECT t.tag FROM unnest(tags) WITH ORDINALITY t (tag, place) WHERE t.tag <> ALL (unwanted) ORDER BY t.place);

-- Stores a batch of redact.c, and removes what was made from its streams: a repetition finds a copy that has come back.
CREATE OR REPLACE FUNCTION eventloom._rewrite_events(
    tenant text, streams text[], offsets bigint[], data jsonb[], metadata jsonb[], remove_tags text[]
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_hashjoin = off
    SET enable_mergejoin = off SET plan_cache_mode = force_custom_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    archived bigint := (SELECT s.archived_through FROM eventloom.log_starts s WHERE s.tenant = tenant);
    segment record;
BEGIN
    PERFORM eventloom._check_triggers('eventloom.events', 'UPDATE'), eventloom._check_triggers('eventloom.event_tags', 'DELETE'),
            eventloom._check_triggers('eventloom.snapshots', 'DELETE'), eventloom._check_triggers('eventloom.failures', 'UPDATE'),
            eventloom._check_triggers('eventloom.held_streams', 'UPDATE');
    UPDATE eventloom.events e
    SET data = n.new_data, metadata = n.new_metadata, tags = eventloom._without_tags(e.tags, remove_tags)
    FROM unnest(offsets, data, metadata) n (tenant_offset, new_data, new_metadata)
    WHERE e.tenant = tenant AND e.tenant_offset = ANY (ARRAY[n.tenant_offset]);

    FOR segment IN SELECT DISTINCT s.* FROM unnest(offsets) o, eventloom._segment_at(tenant, o) s WHERE o <= archived LOOP
        PERFORM eventloom._replace_segment(tenant, segment.last_offset, ARRAY(
            SELECT CASE WHEN n IS NULL THEN e
                        ELSE (e.tenant, e.stream, e.stream_version, e.tenant_offset, e.event_id, e.type, data[n], metadata[n],
                              eventloom._without_tags(e.tags, remove_tags), e.append_id, e.recorded_at, e.append_position)::eventloom._stored_event END
            FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e, array_position(offsets, e.tenant_offset) n));
    END LOOP;

    DELETE FROM eventloom.event_tags g WHERE g.tenant = tenant AND g.tag = ANY (remove_tags) AND g.tenant_offset = ANY (offsets);
    DELETE FROM eventloom.snapshots s WHERE s.tenant = tenant AND s.stream = ANY (streams)
      AND NOT EXISTS (SELECT FROM eventloom.removed_streams r
                      WHERE (r.tenant, r.stream) = (tenant, s.stream) AND r.stream_version <= s.stream_version);
    UPDATE eventloom.failures f SET error = NULL WHERE f.tenant = tenant AND f.stream = ANY (streams);
    UPDATE eventloom.held_streams h SET error = NULL WHERE h.tenant = tenant AND h.stream = ANY (streams) AND h.error IS NOT NULL;
END
$$;

-- A snapshot that stands for removed events cannot be made again, so it stays. Nor can a query find what those had.
CREATE OR REPLACE FUNCTION eventloom._warn_of_kept_snapshots(tenant text, stream text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    streams bigint;
    first text;
BEGIN
    SELECT count(DISTINCT s.stream), min(s.stream) INTO streams, first
    FROM eventloom.removed_streams r JOIN eventloom.snapshots s ON (s.tenant, s.stream) = (r.tenant, r.stream)
    WHERE r.tenant = tenant AND r.stream = coalesce(stream, r.stream) AND s.stream_version >= r.stream_version;
    IF streams > 0 THEN
        RAISE WARNING 'snapshots that stand for removed events are kept, and may have the values: those of stream "%"%',
                      first, CASE WHEN streams > 1 THEN format(' and %s more', streams - 1) ELSE '' END
            USING HINT = 'Save corrected ones over them, or erase the streams.';
    END IF;
END
$$;

-- Returns how many have changed. `until` is as for _redact_log.
CREATE OR REPLACE FUNCTION eventloom._redact_timers(
    query jsonb, paths text[], stream text, remove_tags text[], tenant text, until timestamptz
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    timers bigint;
BEGIN
    PERFORM eventloom._check_triggers('eventloom.timers', 'UPDATE');
    UPDATE eventloom.timers t
    SET error = NULL, (events, metadata) = (
        SELECT jsonb_agg(CASE WHEN r.place IS NULL THEN e.event ELSE e.event || jsonb_build_object(
                   'data', r.data, 'metadata', r.metadata,
                   'tags', coalesce(nullif(e.event -> 'tags', 'null'), '[]') - coalesce(remove_tags, '{}')) END ORDER BY e.place),
               (array_agg(r.timer_metadata) FILTER (WHERE r.place IS NOT NULL))[1]
        FROM jsonb_array_elements('[]' || t.events) WITH ORDINALITY e (event, place)
        LEFT JOIN eventloom._redact_scheduled(query, paths, stream, remove_tags, t.events, t.metadata) r USING (place))
    WHERE t.tenant = tenant AND t.stream = coalesce(stream, t.stream) AND t.scheduled_at <= coalesce(until, 'infinity')
      AND EXISTS (SELECT FROM eventloom._redact_scheduled(query, paths, stream, remove_tags, t.events, t.metadata));
    GET DIAGNOSTICS timers = ROW_COUNT;
    RETURN timers;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._tag_digest(tag text) RETURNS text
    LANGUAGE sql STABLE STRICT RETURN 'sha256:' || encode(sha256(convert_to(tag, 'UTF8')), 'hex');

-- A query with all the names that its types have now. redact.c adds none, so a repetition matches what this did,
-- whatever has become of the upcasters.
CREATE OR REPLACE FUNCTION eventloom._with_type_names(query jsonb) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(ARRAY(
        SELECT item || (SELECT CASE WHEN count(*) > 0 THEN jsonb_build_object('types', eventloom._type_names(array_agg(type))) ELSE '{}' END
                        FROM jsonb_array_elements_text(nullif(item -> 'types', 'null')) type)
        FROM jsonb_array_elements('[]' || query) item))
$$;

-- A query with some of its tags replaced, as an object says.
CREATE OR REPLACE FUNCTION eventloom._replace_tags(query jsonb, replacements jsonb) RETURNS jsonb
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(ARRAY(
        SELECT item || jsonb_build_object('tags', ARRAY(
            SELECT coalesce(replacements ->> tag, tag) FROM jsonb_array_elements_text(nullif(item -> 'tags', 'null')) tag))
        FROM jsonb_array_elements('[]' || query) item))
$$;

-- What the audit keeps of a redaction, which is enough to repeat it. A tag that is removed is there only as a digest.
CREATE OR REPLACE FUNCTION eventloom._describe_redaction(query jsonb, paths text[], stream text, remove_tags text[]) RETURNS jsonb
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
    SELECT jsonb_build_object('query', eventloom._replace_tags(query, jsonb_object_agg(tag, eventloom._tag_digest(tag))),
                              'paths', paths, 'stream', stream, 'redacted_at', clock_timestamp(),
                              'remove_tags', coalesce(jsonb_agg(eventloom._tag_digest(tag)), '[]'))
    FROM unnest(remove_tags) tag
$$;

-- Returns what it has audited.
CREATE OR REPLACE FUNCTION eventloom._redact_events(tenant text, query jsonb, paths text[], reason text, stream text, remove_tags text[])
    RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    redaction jsonb;
    offsets bigint[];
    events bigint := 0;
    timers bigint;
    detail jsonb;
BEGIN
    query := coalesce(query, '[]');
    paths := coalesce(paths, '{}');
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_redaction(query, paths, stream, remove_tags),
            eventloom._check_name(reason, 'reason', 4096), eventloom._require_read_committed('redact_events');
    PERFORM eventloom._lock_redaction(tenant);
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('erase')), eventloom._store_queued(tenant), eventloom._lock_past(tenant);
    paths := ARRAY(SELECT unnest(paths));
    query := eventloom._with_type_names(query);
    redaction := eventloom._describe_redaction(query, paths, stream, remove_tags);
    timers := eventloom._redact_timers(query, paths, stream, remove_tags, tenant, NULL);

    -- All batches are stored before the first mark, so that an inline handler finds no value that is yet to go.
    FOR offsets IN SELECT r.offsets FROM eventloom._redact_log(query, paths, stream, remove_tags, tenant, NULL) r LOOP
        PERFORM eventloom._append_redacted(tenant, jsonb_build_object('offsets', offsets, 'paths', paths));
        events := events + cardinality(offsets);
    END LOOP;
    detail := jsonb_build_object('reason', reason, 'events', events, 'timers', timers, 'redaction', redaction);
    PERFORM eventloom._warn_of_kept_snapshots(tenant, stream) WHERE eventloom._has_past(tenant);
    PERFORM eventloom._audit('redact_events', tenant, detail);
    RETURN detail;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.redact_events(
    tenant text, query jsonb, paths text[], reason text, stream text DEFAULT NULL, remove_tags text[] DEFAULT NULL
) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT (eventloom._redact_events(tenant, query, paths, reason, stream, remove_tags) -> 'events')::bigint
$$;
COMMENT ON FUNCTION eventloom.redact_events IS
    'Sets the values at JSON Pointers to null in the events that match a query, and removes tags. Returns how many have changed.';
-- The rules for expiry and archiving. Those of one tenant move with it, but are no part of its export.

CREATE TABLE eventloom.default_rules (
    action        text NOT NULL CHECK (action IN ('expire', 'archive')),
    stream_prefix text COLLATE "C" NOT NULL,
    max_age       interval,
    max_count     bigint,
    set_at        timestamptz NOT NULL,
    PRIMARY KEY (action, stream_prefix)
);
COMMENT ON TABLE eventloom.default_rules IS 'The rules for all tenants. Read maintenance_rules instead.';
SELECT pg_extension_config_dump('eventloom.default_rules', '');

CREATE TABLE eventloom.tenant_rules (
    tenant        text COLLATE "C" NOT NULL,
    action        text NOT NULL CHECK (action IN ('expire', 'archive')),
    stream_prefix text COLLATE "C" NOT NULL,
    max_age       interval,
    max_count     bigint,
    set_at        timestamptz NOT NULL,
    PRIMARY KEY (tenant, action, stream_prefix)
);
COMMENT ON TABLE eventloom.tenant_rules IS 'The rules for one tenant. Read maintenance_rules instead.';
SELECT pg_extension_config_dump('eventloom.tenant_rules', '');

CREATE OR REPLACE VIEW eventloom.maintenance_rules WITH (security_barrier) AS
SELECT * FROM (SELECT NULL::text COLLATE "C" AS tenant, d.* FROM eventloom.default_rules d UNION ALL TABLE eventloom.tenant_rules) r
WHERE pg_has_role('eventloom_admin', 'USAGE') AND coalesce(r.tenant = (SELECT eventloom._view_scope()), true);
COMMENT ON VIEW eventloom.maintenance_rules IS 'For administrators: what set_expiry and set_archiving have set. A NULL tenant is all.';

-- Those in force in a tenant, the longest prefix first: a stream follows the first that it has.
CREATE OR REPLACE FUNCTION eventloom._rules_of(tenant text, action text) RETURNS eventloom.default_rules[]
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN ARRAY(SELECT DISTINCT ON (octet_length((r.rule).stream_prefix), (r.rule).stream_prefix) r.rule
                 FROM (SELECT (t.action, t.stream_prefix, t.max_age, t.max_count, t.set_at)::eventloom.default_rules, 1
                       FROM eventloom.tenant_rules t WHERE (t.tenant, t.action) = (tenant, action)
                       UNION ALL
                       SELECT d, 2 FROM eventloom.default_rules d WHERE d.action = action) r (rule, rank)
                 ORDER BY octet_length((r.rule).stream_prefix) DESC, (r.rule).stream_prefix, r.rank);
END
$$;

-- Retries need the marks of redactions, so no rule covers those.
CREATE OR REPLACE FUNCTION eventloom._rule_for(rules eventloom.default_rules[], stream text) RETURNS eventloom.default_rules
    LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    rule eventloom.default_rules;
BEGIN
    FOREACH rule IN ARRAY rules LOOP
        IF pg_catalog.starts_with(stream, rule.stream_prefix) AND stream OPERATOR(pg_catalog.<>) '$redactions' THEN
            RETURN rule;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- The streams of a rule that has been dropped follow a broader one, if there is any. For workers that is a new rule.
CREATE OR REPLACE FUNCTION eventloom._hand_over_streams(tenant text, stream_prefix text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    heir text;
BEGIN
    PERFORM eventloom._check_triggers('eventloom.default_rules', 'UPDATE'), eventloom._check_triggers('eventloom.tenant_rules', 'UPDATE');
    WITH defaults AS (
        UPDATE eventloom.default_rules r SET set_at = clock_timestamp()
        WHERE r.action = 'expire' AND starts_with(stream_prefix, r.stream_prefix) RETURNING r.stream_prefix
    ), own AS (
        UPDATE eventloom.tenant_rules r SET set_at = clock_timestamp()
        WHERE r.tenant = coalesce(tenant, r.tenant) AND r.action = 'expire' AND starts_with(stream_prefix, r.stream_prefix)
          AND (tenant IS NOT NULL OR r.stream_prefix <> stream_prefix)
        RETURNING r.stream_prefix
    )
    SELECT max(r.stream_prefix) INTO heir FROM (TABLE defaults UNION ALL TABLE own) r;
    IF heir IS NOT NULL THEN
        RAISE WARNING 'the streams that begin with "%" now follow the rule for "%"', stream_prefix, heir;
    END IF;
END
$$;

-- Sets a rule or, with neither an age nor a count, removes it. Returns whether that has changed anything.
CREATE OR REPLACE FUNCTION eventloom._set_rule(
    function text, action text, tenant text, stream_prefix text, max_age interval, max_count bigint
) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    removes boolean := max_age IS NULL AND max_count IS NULL;
BEGIN
    PERFORM eventloom._check_given(stream_prefix, 'stream_prefix');
    PERFORM eventloom._check_name(stream_prefix, 'stream_prefix', 512) WHERE stream_prefix <> '';

    -- Intervals compare with months of 30 days, so mixed signs could pass for positive and reach into the future.
    IF max_age NOT BETWEEN '0' AND '5000 years' OR date_trunc('month', max_age) < '0' OR max_age - date_trunc('month', max_age) < '0' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "%s" must be between 0 and 5000 years, with no negative part', CASE action WHEN 'expire' THEN 'max_age' ELSE 'older_than' END);
    ELSIF max_count < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "max_count" must not be negative';
    END IF;
    IF tenant = 'default' AND NOT EXISTS (SELECT FROM eventloom.store s WHERE s.multi_tenant) THEN
        PERFORM eventloom._lock_appends(tenant);  -- which makes the tenant, as the first append would
    END IF;
    PERFORM eventloom._require_state(tenant, eventloom._states('write')), eventloom._writable(tenant) WHERE tenant IS NOT NULL;
    PERFORM eventloom._check_triggers(CASE WHEN tenant IS NULL THEN 'eventloom.default_rules' ELSE 'eventloom.tenant_rules' END::regclass,
                                      'INSERT, UPDATE, DELETE');

    IF removes AND tenant IS NULL THEN
        DELETE FROM eventloom.default_rules r WHERE (r.action, r.stream_prefix) = (action, stream_prefix);
    ELSIF removes THEN
        DELETE FROM eventloom.tenant_rules r WHERE (r.tenant, r.action, r.stream_prefix) = (tenant, action, stream_prefix);
    ELSIF tenant IS NULL THEN
        INSERT INTO eventloom.default_rules AS r VALUES (action, stream_prefix, max_age, max_count, clock_timestamp())
        ON CONFLICT ON CONSTRAINT default_rules_pkey DO UPDATE SET (max_age, max_count, set_at) = (max_age, max_count, excluded.set_at)
        WHERE (r.max_age::text, r.max_count) IS DISTINCT FROM (max_age::text, max_count);
    ELSE
        INSERT INTO eventloom.tenant_rules AS r VALUES (tenant, action, stream_prefix, max_age, max_count, clock_timestamp())
        ON CONFLICT ON CONSTRAINT tenant_rules_pkey DO UPDATE SET (max_age, max_count, set_at) = (max_age, max_count, excluded.set_at)
        WHERE (r.max_age::text, r.max_count) IS DISTINCT FROM (max_age::text, max_count);
    END IF;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM eventloom._hand_over_streams(tenant, stream_prefix) WHERE removes AND action = 'expire';
    PERFORM eventloom._timers_are_home(adopt => true), eventloom._wake(tenant) WHERE NOT removes;
    PERFORM eventloom._audit(function, tenant, jsonb_strip_nulls(jsonb_build_object(
        'stream_prefix', CASE action WHEN 'expire' THEN stream_prefix END,
        CASE action WHEN 'expire' THEN 'max_age' ELSE 'older_than' END, max_age, 'max_count', max_count)));
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.set_expiry(
    stream_prefix text, max_age interval DEFAULT NULL, max_count bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF max_age IS NULL AND max_count IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a rule needs the argument "max_age" or "max_count"', HINT = 'eventloom.drop_expiry() removes a rule.';
    END IF;
    PERFORM eventloom._set_rule('set_expiry', 'expire', tenant, stream_prefix, max_age, max_count);
END
$$;
COMMENT ON FUNCTION eventloom.set_expiry IS
    'Has maintenance remove the events of streams with this prefix once they are too old or too many. A NULL tenant is all.';

CREATE OR REPLACE FUNCTION eventloom.drop_expiry(stream_prefix text, tenant text DEFAULT NULL) RETURNS boolean
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._set_rule('drop_expiry', 'expire', tenant, stream_prefix, NULL, NULL)
$$;
COMMENT ON FUNCTION eventloom.drop_expiry IS 'Removes a rule of set_expiry. False if there is none.';

CREATE OR REPLACE FUNCTION eventloom.set_archiving(older_than interval, tenant text DEFAULT NULL) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._require_archivable() WHERE older_than IS NOT NULL;
    PERFORM eventloom._set_rule('set_archiving', 'archive', tenant, '', older_than, NULL);
END
$$;
COMMENT ON FUNCTION eventloom.set_archiving IS 'Has maintenance archive the events of this age. NULL removes the rule; a NULL tenant is all.';

CREATE OR REPLACE FUNCTION eventloom._has_rules() RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM eventloom.default_rules) OR EXISTS (SELECT FROM eventloom.tenant_rules)
$$;
-- Removing the oldest events of streams, for expiry and for truncate_stream. The caller has _lock_removals and _lock_past.

-- What the record of a stream's last event keeps of its type.
CREATE OR REPLACE FUNCTION eventloom._ending(type text) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN CASE WHEN type IN ('$closed', '$erased') THEN type ELSE '$truncated' END;

-- The last offset that may be removed from a stream, or from any if that is NULL, and who says so.
CREATE OR REPLACE FUNCTION eventloom._removal_limits(tenant text) RETURNS TABLE (stream text, last_offset bigint, keeper text)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    SELECT NULL::text, 0::bigint, coalesce('a hold until ' || d.hold_until::text, 'the decision to retain the tenant')
    FROM eventloom.retention_decisions d WHERE d.tenant = tenant AND coalesce(d.hold_until > clock_timestamp(), d.decision = 'retain')
    UNION ALL
    SELECT NULL, (eventloom._unfinished(tenant, p.name, p.version, coalesce(c.tenant_offset, 0))).checkpoint,
           format('projection "%s" version %s', p.name, p.version) COLLATE "default"
    FROM eventloom.projections p LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
    WHERE p.mode <> 'inline'
    UNION ALL
    SELECT h.stream COLLATE "default", h.tenant_offset - 1,
           format('an event that projection "%s" version %s has parked', h.name, h.version) COLLATE "default"
    FROM eventloom.held_streams h JOIN eventloom.projections p USING (name, version) WHERE h.tenant = tenant AND h.retry_at IS NULL;
END
$$;

-- The same as an object: the limit of any stream is under the key '', which is no stream's name.
CREATE OR REPLACE FUNCTION eventloom._limits_by_stream(tenant text) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT jsonb_object_agg(l.stream, l.last_offset)
    FROM (SELECT coalesce(l.stream, ''), min(l.last_offset)
          FROM (SELECT l.stream, l.last_offset FROM eventloom._removal_limits(tenant) l UNION ALL SELECT NULL, eventloom._head(tenant)) l
          GROUP BY 1) l (stream, last_offset)
$$;

CREATE OR REPLACE FUNCTION eventloom._limit_of(limits jsonb, stream text) RETURNS bigint
    LANGUAGE sql IMMUTABLE RETURN least((limits -> '')::bigint, (limits -> stream)::bigint);

-- Records events that have just been removed. A snapshot stays if the events that are left can follow it.
CREATE OR REPLACE FUNCTION eventloom._note_removal(tenant text, events eventloom._stored_event[]) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_hashjoin = off
    SET enable_mergejoin = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_triggers('eventloom.log_starts', 'INSERT, UPDATE'),
            eventloom._check_triggers('eventloom.removed_streams', 'INSERT, UPDATE'), eventloom._check_triggers('eventloom.snapshots', 'DELETE');
    INSERT INTO eventloom.log_starts VALUES (tenant) ON CONFLICT DO NOTHING;
    UPDATE eventloom.log_starts s
    SET removed_events = s.removed_events + cardinality(events),
        last_removed = greatest(s.last_removed, (SELECT max(e.tenant_offset) FROM unnest(events) e)),
        removed_types = (SELECT array_agg(t ORDER BY t) FROM (SELECT unnest(s.removed_types) UNION SELECT e.type FROM unnest(events) e) u (t)
                         HAVING s.removed_types IS NOT NULL AND count(*) <= 1000)
    WHERE s.tenant = tenant;

    WITH ends AS (
        INSERT INTO eventloom.removed_streams AS r
        SELECT DISTINCT ON (e.stream) tenant, e.stream, e.stream_version, e.tenant_offset, eventloom._ending(e.type), e.recorded_at, e.event_id
        FROM unnest(events) e ORDER BY e.stream, e.stream_version DESC
        ON CONFLICT ON CONSTRAINT removed_streams_pkey DO UPDATE
        SET (stream_version, tenant_offset, type, recorded_at, event_id)
            = (excluded.stream_version, excluded.tenant_offset, excluded.type, excluded.recorded_at, excluded.event_id)
        RETURNING r.stream, r.stream_version
    )
    DELETE FROM eventloom.snapshots d WHERE d.ctid = ANY (ARRAY(
        SELECT unnest(ARRAY(SELECT s.ctid FROM eventloom.snapshots s
                            WHERE (s.tenant, s.stream) = (tenant, e.stream) AND s.stream_version < e.stream_version))
        FROM ends e));
    RETURN cardinality(events);
END
$$;

-- These two return how many they have removed. In each stream, the offsets must be the first that it has left.
CREATE OR REPLACE FUNCTION eventloom._remove_from_table(tenant text, offsets bigint[]) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF offsets = '{}' THEN
        RETURN 0;
    END IF;
    PERFORM eventloom._check_triggers('eventloom.events', 'DELETE'), eventloom._check_triggers('eventloom.event_tags', 'DELETE');
    RETURN eventloom._note_removal(tenant, eventloom._take_events(tenant, offsets));
END
$$;

CREATE OR REPLACE FUNCTION eventloom._remove_from_segment(tenant text, first_offset bigint, last_offset bigint, offsets bigint[])
    RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    gone eventloom._stored_event[];
    staying eventloom._stored_event[];
    stream record;
BEGIN
    SELECT array_agg(e) FILTER (WHERE o IS NOT NULL), array_agg(e) FILTER (WHERE o IS NULL) INTO gone, staying
    FROM eventloom._stored_events(tenant, NULL, first_offset, last_offset) e LEFT JOIN unnest(offsets) o ON o = e.tenant_offset;
    IF gone IS NULL THEN
        RETURN 0;
    END IF;
    PERFORM eventloom._check_triggers('eventloom.archived_streams', 'UPDATE, DELETE');
    PERFORM eventloom._replace_segment(tenant, last_offset, staying);
    FOR stream IN SELECT e.stream AS name, max(e.stream_version) AS version FROM unnest(gone) e GROUP BY e.stream LOOP
        DELETE FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, stream.name) AND a.stream_version = stream.version;
        UPDATE eventloom.archived_streams a
        SET first_offset = eventloom._archived_offset(tenant, stream.name, stream.version + 1), first_at = '-infinity'
        WHERE (a.tenant, a.stream) = (tenant, stream.name);
    END LOOP;
    RETURN eventloom._note_removal(tenant, gone);
END
$$;

CREATE OR REPLACE FUNCTION eventloom.truncate_stream(tenant text, stream text, before_version bigint, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    version bigint;
    keeper text;
    segment record;
    batch bigint;
    events bigint := 0;
BEGIN
    PERFORM eventloom._check_name(stream, 'stream', 512), eventloom._check_given(before_version, 'before_version'),
            eventloom._check_name(reason, 'reason', 4096), eventloom._require_read_committed('truncate_stream');
    PERFORM eventloom._lock_removals(eventloom._check_name(tenant, 'tenant', 128), removing => true);
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('erase')), eventloom._store_queued(tenant), eventloom._lock_past(tenant);
    version := eventloom._version(tenant, stream);
    IF version = 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('tenant "%s" has no stream "%s"', tenant, stream);
    ELSIF stream = '$redactions' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "stream" names the record of redactions, which cannot be truncated';
    ELSIF before_version NOT BETWEEN 1 AND version + 1 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "before_version" must be between 1 and %s, as the stream is at version %s', version + 1, version);
    END IF;

    SELECT l.keeper INTO keeper
    FROM eventloom._stored_events(tenant, stream, before_version - 1, before_version - 1) e, eventloom._removal_limits(tenant) l
    WHERE coalesce(l.stream, stream) = stream AND l.last_offset < e.tenant_offset ORDER BY l.last_offset, l.keeper LIMIT 1;
    IF FOUND THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('stream "%s" cannot be truncated before version %s: it is kept back by %s', stream, before_version, keeper),
            HINT = 'No event is removed from a tenant on hold, or before every projection and consumer has handled it.';
    END IF;

    FOR segment IN SELECT * FROM eventloom._segments_of(tenant, stream, before_version - 1) LOOP
        events := events + eventloom._remove_from_segment(tenant, segment.first_offset, segment.last_offset, ARRAY(
            SELECT e.tenant_offset FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e
            WHERE e.stream = stream AND e.stream_version < before_version));
    END LOOP;
    LOOP
        batch := eventloom._remove_from_table(tenant, (eventloom._first_offsets(tenant, stream, 1000, NULL, before_version - 1, NULL)).offsets);
        EXIT WHEN batch = 0;
        events := events + batch;
    END LOOP;
    PERFORM eventloom._audit('truncate_stream', tenant,
        jsonb_build_object('stream', stream, 'before_version', before_version, 'reason', reason, 'events', events));
    RETURN events;
END
$$;
COMMENT ON FUNCTION eventloom.truncate_stream IS 'Removes a stream''s events before a version. Returns how many.';

-- The offsets with which a stream begins in the table, for as long as each event is old enough or of an early enough
-- version, and within the limit. They end after 8 MB of payloads, which _take_events holds in memory uncompressed.
CREATE OR REPLACE FUNCTION eventloom._first_offsets(
    tenant text, stream text, most integer, recorded_before timestamptz, last_version bigint, last_offset bigint,
    OUT offsets bigint[], OUT bytes bigint
)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_sort = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    removed bigint := coalesce((SELECT r.stream_version FROM eventloom.removed_streams r WHERE (r.tenant, r.stream) = (tenant, stream)), 0);
    event record;
BEGIN
    offsets := ARRAY[]::bigint[];
    bytes := 0;
    FOR event IN SELECT e.stream_version, e.tenant_offset, e.recorded_at,
                        coalesce(eventloom._raw_size(e.data), 0) + eventloom._raw_size(e.metadata) AS bytes FROM eventloom.events e
                 WHERE (e.tenant, e.stream) = (tenant, stream) AND e.stream_version > removed ORDER BY e.stream_version LIMIT most
    LOOP
        EXIT WHEN (event.recorded_at < recorded_before OR event.stream_version <= last_version) IS NOT TRUE
                  OR event.tenant_offset > last_offset OR bytes > 8 * 1024 * 1024;
        offsets := offsets || event.tenant_offset;
        bytes := bytes + event.bytes;
    END LOOP;
END
$$;
-- Moving the start of a tenant's log into the archive, and back. Each step is one segment; see steps.sql.

CREATE OR REPLACE FUNCTION eventloom._raw_size(value jsonb) RETURNS bigint
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_raw_size';

-- What users have added to the table would not follow the events.
CREATE OR REPLACE FUNCTION eventloom._require_archivable() RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    obstacle text := (
        SELECT format('constraint "%s" of %s refers to eventloom.events', k.conname, k.conrelid::regclass) FROM pg_constraint k
        WHERE k.confrelid = ANY ('{eventloom.events, eventloom.event_tags}'::regclass[])
        UNION ALL
        SELECT format('index %s would no longer keep out what the archive has', i.indexrelid::regclass)
        FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
        WHERE i.indrelid = 'eventloom.events'::regclass AND (i.indisunique OR i.indisexclusion) AND i.indisvalid
          AND c.relname !~ '^events_(pkey|stream_key|append_id_key)'
        LIMIT 1);
BEGIN
    IF obstacle IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING MESSAGE = format('events cannot be archived: %s', obstacle), HINT = 'Drop it first.';
    END IF;
END
$$;

-- No event comes or goes, so users' triggers must not hear of it. The setting lasts for the step's transaction.
CREATE OR REPLACE FUNCTION eventloom._silence_triggers(commands text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._check_triggers('eventloom.events', commands), eventloom._check_triggers('eventloom.event_tags', commands);
    SELECT set_config('session_replication_role', 'replica', true) FROM pg_class c
    WHERE c.oid = ANY ('{eventloom.events, eventloom.event_tags}'::regclass[]) AND c.relhastriggers;
$$;

-- Deletes events from the table, with their tags, and returns them.
CREATE OR REPLACE FUNCTION eventloom._take_events(tenant text, offsets bigint[]) RETURNS eventloom._stored_event[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    -- One look-up a row. A join could be planned as a pass over all of the tenant's.
    places tid[] := ARRAY(
        SELECT (SELECT e.ctid FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset BETWEEN o AND o ORDER BY e.tenant_offset)
        FROM unnest(offsets) o);
    taken eventloom._stored_event[];
BEGIN
    WITH gone AS (
        DELETE FROM eventloom.events d WHERE d.ctid = ANY (places)
        RETURNING (d.tenant, d.stream, d.stream_version, d.tenant_offset, d.event_id, d.type, d.data, d.metadata, d.tags, d.append_id,
                   d.recorded_at, d.append_position)::eventloom._stored_event AS event
    )
    SELECT array_agg(g.event) INTO taken FROM gone g;
    IF coalesce(cardinality(taken), 0) <> cardinality(offsets) THEN
        IF EXISTS (SELECT FROM eventloom.events e WHERE e.ctid = ANY (places)) THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('a trigger on eventloom.events keeps events of tenant "%s" from being deleted', tenant),
                HINT = 'A BEFORE DELETE trigger must return OLD.';
        END IF;
        RAISE serialization_failure USING MESSAGE = format('events of tenant "%s" were changed while they were being taken', tenant);
    END IF;
    DELETE FROM eventloom.event_tags d WHERE d.ctid = ANY (ARRAY(
        SELECT (SELECT g.ctid FROM eventloom.event_tags g WHERE (g.tenant, g.tag, g.tenant_offset) = (tenant, t.tag, e.tenant_offset))
        FROM unnest(taken) e, unnest(e.tags) AS t (tag)));
    RETURN taken;
END
$$;

-- Archives the next events up to an offset. Returns how many, or NULL if there are none.
CREATE OR REPLACE FUNCTION eventloom._archive_step(tenant text, up_to bigint) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    most_events CONSTANT integer := 1000;
    most_bytes CONSTANT integer := 4 * 1024 * 1024;
    through bigint := coalesce((SELECT s.archived_through FROM eventloom.log_starts s WHERE s.tenant = tenant), 0);
    short record;
    offsets bigint[];
    taken eventloom._stored_event[];
BEGIN
    -- A last segment that is less than half full is filled up, so that frequent runs leave no trail of small ones.
    SELECT * INTO short
    FROM (SELECT s.first_offset, s.last_offset, s.events, s.bytes FROM eventloom.archive_segments s
          WHERE s.tenant = tenant ORDER BY s.last_offset DESC LIMIT 1) s
    WHERE s.events < most_events / 2 AND s.bytes < most_bytes / 2;

    offsets := ARRAY(
        SELECT e.tenant_offset
        FROM (SELECT e.tenant_offset, sum(e.bytes) OVER (ORDER BY e.tenant_offset) - e.bytes AS bytes_before
              FROM (SELECT e.tenant_offset, coalesce(eventloom._raw_size(e.data), 0) + eventloom._raw_size(e.metadata) AS bytes
                    FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > through AND e.tenant_offset <= up_to
                    ORDER BY e.tenant_offset LIMIT most_events - coalesce(short.events, 0)) e) e
        WHERE e.bytes_before < most_bytes - coalesce(short.bytes, 0));
    IF offsets = '{}' THEN
        RETURN NULL;
    END IF;

    PERFORM eventloom._silence_triggers('DELETE'), eventloom._check_triggers('eventloom.log_starts', 'INSERT, UPDATE'),
            eventloom._check_triggers('eventloom.archived_streams', 'INSERT, UPDATE');
    PERFORM eventloom._require_archivable();
    INSERT INTO eventloom.log_starts VALUES (tenant) ON CONFLICT DO NOTHING;
    taken := eventloom._take_events(tenant, offsets);
    PERFORM eventloom._replace_segment(tenant, short.last_offset, taken || ARRAY(
        SELECT e FROM eventloom._stored_events(tenant, NULL, short.first_offset, short.last_offset) e));

    INSERT INTO eventloom.archived_streams AS a
    SELECT DISTINCT ON (e.stream) tenant, e.stream, e.stream_version, e.tenant_offset, eventloom._ending(e.type), e.recorded_at,
           first_value(e.tenant_offset) OVER stream, first_value(e.recorded_at) OVER stream
    FROM unnest(taken) e WINDOW stream AS (PARTITION BY e.stream ORDER BY e.stream_version)
    ORDER BY e.stream, e.stream_version DESC
    ON CONFLICT ON CONSTRAINT archived_streams_pkey DO UPDATE
    SET (stream_version, tenant_offset, type, recorded_at) = (excluded.stream_version, excluded.tenant_offset, excluded.type, excluded.recorded_at);
    UPDATE eventloom.log_starts s SET archived_through = offsets[cardinality(offsets)] WHERE s.tenant = tenant;
    RETURN cardinality(offsets);
END
$$;

-- Brings the last archived events after an offset back into the table. Returns how many, or NULL if there are none.
CREATE OR REPLACE FUNCTION eventloom._unarchive_step(tenant text, after_offset bigint) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET plan_cache_mode = force_generic_plan
    SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    through bigint := (SELECT s.archived_through FROM eventloom.log_starts s WHERE s.tenant = tenant);
    segment record;
    events eventloom._stored_event[];
    stream record;
BEGIN
    SELECT s.first_offset, s.last_offset INTO segment FROM eventloom.archive_segments s
    WHERE s.tenant = tenant AND s.last_offset > after_offset ORDER BY s.last_offset DESC LIMIT 1;

    -- These reads find nothing, but fail if a neighbouring segment is missing. The step would wipe out the sign of that.
    IF through > after_offset THEN
        PERFORM FROM eventloom._stored_events(tenant, NULL, coalesce(segment.last_offset, after_offset) + 1, through);
    END IF;
    IF segment IS NULL THEN
        RETURN NULL;
    END IF;
    PERFORM FROM eventloom._stored_events(tenant, NULL, 1 + coalesce((
        SELECT max(s.last_offset) FROM eventloom.archive_segments s WHERE s.tenant = tenant AND s.last_offset < segment.first_offset), 0),
        segment.first_offset - 1);
    PERFORM eventloom._silence_triggers('INSERT'), eventloom._check_triggers('eventloom.log_starts', 'UPDATE'),
            eventloom._check_triggers('eventloom.archived_streams', 'UPDATE, DELETE');

    events := ARRAY(SELECT e FROM eventloom._stored_events(tenant, NULL, greatest(segment.first_offset, after_offset + 1), segment.last_offset) e);
    PERFORM eventloom._replace_segment(tenant, segment.last_offset, ARRAY(
        SELECT e FROM eventloom._stored_events(tenant, NULL, segment.first_offset, after_offset) e));
    INSERT INTO eventloom.events SELECT * FROM unnest(events);
    INSERT INTO eventloom.event_tags SELECT tenant, t.tag, e.tenant_offset FROM unnest(events) e, unnest(e.tags) t (tag);

    -- A stream's end is now in the table, so only the version of its last archived event matters.
    FOR stream IN SELECT e.stream AS name, min(e.stream_version) AS version, min(e.tenant_offset) AS tenant_offset
                  FROM unnest(events) e GROUP BY e.stream LOOP
        DELETE FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, stream.name) AND a.first_offset + 0 >= stream.tenant_offset;
        UPDATE eventloom.archived_streams a SET stream_version = stream.version - 1, type = '$truncated'
        WHERE (a.tenant, a.stream) = (tenant, stream.name);
    END LOOP;
    UPDATE eventloom.log_starts s
    SET archived_through = coalesce((SELECT max(g.last_offset) FROM eventloom.archive_segments g WHERE g.tenant = tenant), 0)
    WHERE s.tenant = tenant;
    RETURN cardinality(events);
END
$$;
-- Applying the rules of expiry. A pass goes through a tenant's streams, so it costs by their number and by what it removes.
-- Each step takes a `place` from the one before, and returns a NULL one at the end.

-- The archive comes first, and in the order of the log, so that a segment is rewritten once for all its streams.
CREATE OR REPLACE FUNCTION eventloom._expire_archived_step(tenant text, INOUT place text, OUT events bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    rules eventloom.default_rules[] := eventloom._rules_of(tenant, 'expire');
    limits jsonb := eventloom._limits_by_stream(tenant);
    stream eventloom.archived_streams;
    rule eventloom.default_rules;
    seen integer := 0;
    is_due boolean := false;
    segment record;
BEGIN
    events := 0;
    FOR stream IN SELECT * FROM eventloom.archived_streams a
                  WHERE a.tenant = tenant AND a.first_offset > coalesce(place::bigint, 0) AND a.first_offset <= (limits -> '')::bigint
                  ORDER BY a.first_offset LIMIT 5000
    LOOP
        seen := seen + 1;
        place := stream.first_offset::text;
        rule := eventloom._rule_for(rules, stream.stream);
        is_due := stream.first_offset <= eventloom._limit_of(limits, stream.stream) AND (stream.first_at < now() - rule.max_age);
        IF rule.max_count IS NOT NULL AND is_due IS NOT TRUE THEN
            is_due := stream.first_offset <= eventloom._limit_of(limits, stream.stream)
                      AND eventloom._version(tenant, stream.stream) - rule.max_count
                          > coalesce((SELECT r.stream_version FROM eventloom.removed_streams r
                                      WHERE (r.tenant, r.stream) = (tenant, stream.stream)), 0);
        END IF;
        EXIT WHEN is_due;
    END LOOP;
    IF is_due IS NOT TRUE THEN
        place := CASE WHEN seen = 5000 THEN place END;
        RETURN;
    END IF;

    SELECT * INTO segment FROM eventloom._segment_at(tenant, stream.first_offset);
    place := segment.last_offset::text;
    events := eventloom._remove_from_segment(tenant, segment.first_offset, segment.last_offset, ARRAY(
        WITH streams AS MATERIALIZED (
            SELECT a.stream, now() - r.max_age AS recorded_before, eventloom._limit_of(limits, a.stream) AS last_offset,
                   CASE WHEN r.max_count IS NOT NULL THEN eventloom._version(tenant, a.stream) - r.max_count END AS last_version
            FROM eventloom.archived_streams a, eventloom._rule_for(rules, a.stream) r
            WHERE a.tenant = tenant AND a.first_offset BETWEEN segment.first_offset AND segment.last_offset
        )
        SELECT e.tenant_offset
        FROM (SELECT e.tenant_offset,
                     bool_and((e.recorded_at < s.recorded_before OR e.stream_version <= s.last_version) IS TRUE AND e.tenant_offset <= s.last_offset)
                         OVER (PARTITION BY e.stream ORDER BY e.stream_version) AS is_due
              FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e JOIN streams s USING (stream)) e
        WHERE e.is_due));

    -- The next pass need not look into this segment to know when these are due.
    PERFORM eventloom._check_triggers('eventloom.archived_streams', 'UPDATE');
    WITH times AS MATERIALIZED (
        SELECT jsonb_object_agg(e.tenant_offset, extract(epoch FROM e.recorded_at)) AS by_offset
        FROM eventloom._stored_events(tenant, NULL, segment.first_offset, segment.last_offset) e
    )
    UPDATE eventloom.archived_streams a SET first_at = to_timestamp(floor((t.by_offset -> a.first_offset::text)::numeric)) FROM times t
    WHERE a.tenant = tenant AND a.first_offset BETWEEN segment.first_offset AND segment.last_offset AND a.first_at = '-infinity';
END
$$;

-- Then the table, by the names of the streams. One that still has archived events begins with those, and is passed over.
CREATE OR REPLACE FUNCTION eventloom._expire_step(tenant text, INOUT place text, OUT events bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_sort = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    most_events CONSTANT integer := 1000;
    rules eventloom.default_rules[] := eventloom._rules_of(tenant, 'expire');
    limits jsonb := eventloom._limits_by_stream(tenant);
    offsets bigint[] := ARRAY[]::bigint[];
    bytes bigint := 0;
    first record;
    rule eventloom.default_rules;
    last_version bigint;
    more record;
BEGIN
    place := coalesce(place, '');
    FOR seen IN 1 .. 2000 LOOP
        SELECT e.stream, e.stream_version, e.recorded_at INTO first FROM eventloom.events e
        WHERE e.tenant = tenant AND e.stream >= place ORDER BY e.stream, e.stream_version LIMIT 1;
        rule := eventloom._rule_for(rules, first.stream);
        IF rule.action IS NULL THEN
            place := CASE WHEN first.stream = '$redactions' THEN first.stream || E'\x01'
                          ELSE (SELECT min(r.stream_prefix) FROM unnest(rules) r WHERE r.stream_prefix > first.stream) END;
            EXIT WHEN place IS NULL;
            CONTINUE;
        END IF;

        -- No name comes between a stream's and this one.
        place := first.stream || E'\x01';
        last_version := CASE WHEN rule.max_count IS NOT NULL THEN eventloom._version(tenant, first.stream) - rule.max_count END;
        CONTINUE WHEN (first.recorded_at < now() - rule.max_age OR first.stream_version <= last_version) IS NOT TRUE;
        CONTINUE WHEN EXISTS (SELECT FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, first.stream));
        more := eventloom._first_offsets(tenant, first.stream, most_events - cardinality(offsets), now() - rule.max_age, last_version,
                                         eventloom._limit_of(limits, first.stream));
        offsets := offsets || more.offsets;
        bytes := bytes + more.bytes;
        IF cardinality(offsets) >= most_events OR bytes > 4 * 1024 * 1024 THEN
            place := first.stream;
            EXIT;
        END IF;
    END LOOP;
    events := eventloom._remove_from_table(tenant, offsets);
END
$$;

-- It reads all of the tenant's events.
CREATE OR REPLACE FUNCTION eventloom._expiry_status(tenant text)
    RETURNS TABLE (stream_prefix text, max_age interval, max_count bigint, due_events bigint, removable_events bigint, kept_by text)
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    rules eventloom.default_rules[] := eventloom._rules_of(tenant, 'expire');
    limits jsonb;
BEGIN
    IF rules = '{}' OR tenant <> eventloom._view_scope() THEN
        RETURN;
    END IF;
    limits := eventloom._limits_by_stream(tenant);
    RETURN QUERY
    WITH ruled AS (
        SELECT e.stream, e.stream_version, e.tenant_offset, e.recorded_at, max(e.stream_version) OVER (PARTITION BY e.stream) AS version,
               eventloom._rule_for(rules, e.stream) AS rule
        FROM eventloom.all_events e
        WHERE e.tenant = tenant AND EXISTS (SELECT FROM unnest(rules) r WHERE starts_with(e.stream, r.stream_prefix))
    ), streams AS MATERIALIZED (
        SELECT e.prefix, e.stream, count(*) AS due, max(e.tenant_offset) AS last_due,
               count(*) FILTER (WHERE e.tenant_offset <= eventloom._limit_of(limits, e.stream)) AS removable
        FROM (SELECT (e.rule).stream_prefix AS prefix, e.stream, e.tenant_offset,
                     bool_and((e.recorded_at < now() - (e.rule).max_age OR e.stream_version <= e.version - (e.rule).max_count) IS TRUE)
                         OVER (PARTITION BY e.stream ORDER BY e.stream_version) AS is_due
              FROM ruled e) e
        WHERE e.is_due GROUP BY e.prefix, e.stream
    ), keepers AS MATERIALIZED (SELECT * FROM eventloom._removal_limits(tenant))
    SELECT r.stream_prefix COLLATE "default", r.max_age, r.max_count, coalesce(sum(s.due), 0)::bigint, coalesce(sum(s.removable), 0)::bigint,
           (SELECT string_agg(k.keeper, ', ' ORDER BY k.keeper)
            FROM (SELECT k.keeper FROM keepers k JOIN streams h ON h.stream = k.stream COLLATE "C"
                  WHERE h.prefix = r.stream_prefix AND k.last_offset < h.last_due
                  UNION
                  SELECT k.keeper FROM keepers k
                  WHERE k.stream IS NULL AND k.last_offset < (SELECT max(h.last_due) FROM streams h WHERE h.prefix = r.stream_prefix)) k)
    FROM unnest(rules) r LEFT JOIN streams s ON s.prefix = r.stream_prefix GROUP BY r.stream_prefix, r.max_age, r.max_count;
END
$$;

CREATE OR REPLACE VIEW eventloom.expiry_status WITH (security_invoker) AS
SELECT t.tenant, s.* FROM eventloom.tenants t, eventloom._expiry_status(t.tenant) s
WHERE t.state IN ('active', 'suspended') AND coalesce(t.tenant = (SELECT eventloom._view_scope()), true);
COMMENT ON VIEW eventloom.expiry_status IS
    'For each tenant and rule: the events that are due, those of them that maintenance would remove now, and what keeps the rest.';
-- The procedures of maintenance, and the steps that pass.c takes for them, one in each transaction.
--
-- A step does its work without the tenant's lock, and takes that only for its commit, so that an append never sees
-- events in transit. Whoever has the tenant's lock may be waiting for the step meanwhile, so a step waits only briefly.

CREATE OR REPLACE FUNCTION eventloom._offset_at(tenant text, moment timestamptz) RETURNS bigint
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'eventloom_unchecked_offset_at';

-- The tenants with rules, after a name. Rules that are newer than `set_by` leave time to think again.
CREATE OR REPLACE FUNCTION eventloom._next_maintained(after text, set_by timestamptz) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_sort = off SET jit = off AS $$
BEGIN
    IF EXISTS (SELECT FROM eventloom.default_rules d WHERE d.set_at > set_by) THEN
        RETURN NULL;
    ELSIF EXISTS (SELECT FROM eventloom.default_rules) THEN
        RETURN (SELECT t.tenant FROM eventloom.tenants t
                WHERE t.tenant > after AND t.state = ANY (eventloom._states('erase'))
                  AND NOT EXISTS (SELECT FROM eventloom.tenant_rules r WHERE r.tenant = t.tenant AND r.set_at > set_by)
                ORDER BY t.tenant LIMIT 1);
    END IF;
    RETURN (SELECT r.tenant FROM eventloom.tenant_rules r
            WHERE r.tenant > after AND (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = r.tenant) = ANY (eventloom._states('erase'))
            GROUP BY r.tenant HAVING max(r.set_at) <= set_by ORDER BY r.tenant LIMIT 1);
END
$$;

-- One step of a tenant's work. `task` and `place` say where that stands, and the task is NULL at its end. The rules'
-- work begins with the task 'rules'. The place of 'archive' and 'unarchive' is the offset at which they end.
CREATE OR REPLACE FUNCTION eventloom._maintenance_step(tenant text, INOUT task text, INOUT place text, OUT archived bigint, OUT removed bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $$
#variable_conflict use_variable
BEGIN
    archived := 0;
    removed := 0;
    PERFORM eventloom._require_state(tenant, eventloom._states('erase'));
    IF task = 'rules' THEN
        task := CASE WHEN eventloom._rules_of(tenant, 'expire') = '{}' THEN 'find old' ELSE 'expire archived' END;
    END IF;
    PERFORM eventloom._lock_removals(tenant, removing => true) WHERE task IN ('expire archived', 'expire');
    PERFORM eventloom._lock_past(tenant);
    IF task = 'expire archived' THEN
        SELECT * INTO place, removed FROM eventloom._expire_archived_step(tenant, place);
        task := CASE WHEN place IS NULL THEN 'expire' ELSE task END;
    END IF;
    IF task = 'expire' THEN
        SELECT * INTO place, removed FROM eventloom._expire_step(tenant, place);
        task := CASE WHEN place IS NULL THEN 'find old' ELSE task END;
    END IF;
    IF task = 'find old' AND removed = 0 THEN
        place := eventloom._offset_at(tenant, now() - ((eventloom._rules_of(tenant, 'archive'))[1]).max_age)::text;
        task := CASE WHEN place IS NOT NULL THEN 'archive' END;
    END IF;
    IF task IN ('archive', 'unarchive') THEN
        archived := CASE task WHEN 'archive' THEN eventloom._archive_step(tenant, place::bigint)
                              ELSE eventloom._unarchive_step(tenant, place::bigint) END;
        task := CASE WHEN archived IS NOT NULL THEN task END;
        archived := coalesce(archived, 0);
    END IF;
END
$$;

-- The end of a step that has changed something. A crash may undo the step, so its commit need not wait for the disk.
CREATE OR REPLACE FUNCTION eventloom._confirm_step(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $$
BEGIN
    PERFORM eventloom._lock_appends(tenant);
    PERFORM eventloom._require_state(tenant, eventloom._states('erase'));
END
$$;

-- Checks a call of archive_log or unarchive_log, and returns the place for its steps.
CREATE OR REPLACE FUNCTION eventloom._begin_archiving(task text, tenant text, tenant_offset bigint) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._require_state(tenant, eventloom._states('erase'));
    IF task = 'archive' THEN
        PERFORM eventloom._require_archivable();
        tenant_offset := least(tenant_offset, eventloom._head(tenant));
    ELSIF eventloom._rules_of(tenant, 'archive') <> '{}' THEN
        RAISE WARNING 'a rule will archive the old events of tenant "%" again', tenant USING HINT = 'Call eventloom.set_archiving().';
    END IF;
    PERFORM eventloom._audit(task || '_log', tenant, jsonb_build_object(CASE task WHEN 'archive' THEN 'up_to' ELSE 'after_offset' END, tenant_offset));
    RETURN tenant_offset::text;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom.archive_log(tenant text, up_to bigint)
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_archive_log';
COMMENT ON PROCEDURE eventloom.archive_log IS 'Moves a tenant''s events up to an offset into the compressed archive, committing in batches.';

CREATE OR REPLACE PROCEDURE eventloom.unarchive_log(tenant text, after_offset bigint DEFAULT 0)
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_unarchive_log';
COMMENT ON PROCEDURE eventloom.unarchive_log IS 'Brings the archived events after an offset back into eventloom.events, committing in batches.';

CREATE OR REPLACE PROCEDURE eventloom.run_maintenance()
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_run_maintenance';
COMMENT ON PROCEDURE eventloom.run_maintenance IS 'Applies the rules of set_expiry and set_archiving in all tenants, committing in batches.';

-- As _needs_worker. Rules are at home wherever timers would be.
CREATE OR REPLACE FUNCTION eventloom._needs_maintenance(signalled boolean) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN eventloom._has_rules() THEN eventloom._timers_are_home(adopt => signalled) ELSE false END
$$;
-- Moving in: history from another store.

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE FUNCTION eventloom.import_events(tenant text, source regclass) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_import_events';
COMMENT ON FUNCTION eventloom.import_events IS
    'Appends another store''s history, after what earlier calls took. Returns the number of events.';

CREATE OR REPLACE FUNCTION eventloom.imported_offset("position" bigint, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_imported_offset';
COMMENT ON FUNCTION eventloom.imported_offset IS
    'The offset of the last event imported from this position or an earlier one, or 0.';
-- Deleting a tenant, once its retention decision allows it.

-- The tombstone comes first, so that nothing is added while the rest goes.
CREATE OR REPLACE FUNCTION eventloom._begin_deletion(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    state text;
BEGIN
    PERFORM eventloom._require_read_committed('delete_tenant');
    state := eventloom._lock_tenant(tenant, eventloom._states('decide'));
    IF state <> ALL (eventloom._states('delete')) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is %s', tenant, state),
            HINT = 'Call eventloom.suspend_tenant() first.';
    END IF;
    PERFORM eventloom._require_decision_to_delete(tenant), eventloom._refuse_during_switch('it cannot be deleted', tenant);
    PERFORM eventloom._set_state(tenant, 'deleted', 'delete_tenant');
END
$$;

-- Deletes up to that many of the rows that meet a condition. A ctid is not unique
-- across partitions, so the condition is repeated, in a form that no index serves.
CREATE OR REPLACE FUNCTION eventloom._batch_deletion(relation regclass, condition text, max_rows bigint) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DELETE FROM %1$s WHERE (%2$s) IS TRUE
                   AND ctid OPERATOR(pg_catalog.=) ANY (ARRAY(SELECT ctid FROM %1$s WHERE %2$s LIMIT %3$s))',
                  relation, condition, max_rows)
$$;

-- For each protected table, the condition that selects the rows of tenant $1.
CREATE OR REPLACE VIEW eventloom._protected_rows WITH (security_invoker) AS
SELECT m.relation, eventloom._tenant_condition(m.relation, m.tenant_column) COLLATE "C" AS condition FROM eventloom._manifest m;

-- The protected tables in groups, each after those that refer to it, so that a foreign key finds nothing to act on.
-- A group has several tables if they refer to each other. `members` adds their partitions and children.
CREATE OR REPLACE FUNCTION eventloom._deletion_order()
    RETURNS TABLE (relations regclass[], conditions text[], members regclass[])
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = on SET jit = off AS $$
    WITH RECURSIVE protected AS MATERIALIZED (
        SELECT r.relation::oid, r.condition, ARRAY(SELECT eventloom._table_tree(r.relation)::oid) AS tree
        FROM eventloom._protected_rows r
    ), roots AS MATERIALIZED (
        SELECT unnest(p.tree) AS member, p.relation AS root FROM protected p
    ), keys AS MATERIALIZED (
        SELECT DISTINCT coalesce(child.root, k.conrelid) AS child, coalesce(parent.root, k.confrelid) AS parent
        FROM pg_constraint k
        LEFT JOIN roots child ON child.member = k.conrelid
        LEFT JOIN roots parent ON parent.member = k.confrelid
        WHERE k.contype = 'f'
    ), referring (relation, referrer) AS (
        SELECT p.relation, p.relation FROM protected p
        UNION
        SELECT r.relation, k.child FROM referring r JOIN keys k ON k.parent = r.referrer
    ), ranked AS (
        SELECT r.relation, array_agg(r.referrer ORDER BY r.referrer) AS referrers FROM referring r GROUP BY r.relation
    )
    SELECT array_agg(p.relation ORDER BY p.relation DESC) FILTER (WHERE m.member = p.relation)::regclass[],
           array_agg(p.condition ORDER BY p.relation DESC) FILTER (WHERE m.member = p.relation),
           array_agg(m.member)::regclass[]
    FROM ranked r JOIN protected p USING (relation), unnest(p.tree) m (member)
    GROUP BY r.referrers ORDER BY cardinality(r.referrers), max(p.relation) DESC
$$;

-- Deletes up to that many rows from one protected table. Fewer means that none are left.
CREATE OR REPLACE FUNCTION eventloom._delete_from_table(
    tenant text, relation regclass, condition text, members regclass[], max_rows bigint
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deleted bigint := 0;
    batch bigint;
BEGIN
    WHILE deleted < max_rows AND eventloom._execute_as_owner(relation, tenant,
                                     format('SELECT FROM %s WHERE %s LIMIT 1', relation, condition), members) > 0 LOOP
        batch := eventloom._execute_as_owner(relation, tenant,
                     eventloom._batch_deletion(relation, condition, max_rows - deleted), members);
        IF batch = 0 THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('tenant "%s" cannot be deleted: its rows in %s survive a DELETE', tenant, relation),
                HINT = 'Disable the trigger or rule that keeps them, and call again.';
        END IF;
        deleted := deleted + batch;
    END LOOP;
    RETURN deleted;
END
$$;

-- The same for a group. Rows that refer to each other cannot go one table or batch at a time, and go in one statement.
CREATE OR REPLACE FUNCTION eventloom._delete_from_group(
    tenant text, relations regclass[], conditions text[], members regclass[], max_rows bigint
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deleted bigint := 0;
BEGIN
    BEGIN
        FOR i IN 1 .. cardinality(relations) LOOP
            deleted := deleted + eventloom._delete_from_table(tenant, relations[i], conditions[i], members, max_rows - deleted);
        END LOOP;
        RETURN deleted;
    EXCEPTION WHEN foreign_key_violation OR restrict_violation THEN
        deleted := eventloom._execute_as_owner(relations[1], tenant,
            (SELECT format('WITH %s %s',
                           string_agg(format('d%s AS (DELETE FROM %s WHERE %s RETURNING 1)', i, relations[i], conditions[i]), ', '),
                           string_agg('TABLE d' || i, ' UNION ALL '))
             FROM generate_subscripts(relations, 1) i), members);
    END;
    IF deleted = 0 THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: its rows in %s survive a DELETE', tenant, relations);
    END IF;
    RETURN deleted;
END
$$;

-- One batch from the protected tables, with a notice for each that it took from. `source` is the last of those.
CREATE OR REPLACE FUNCTION eventloom._delete_protected_rows(tenant text, OUT source text, OUT deleted bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    batch_rows CONSTANT bigint := 20000;
    next record;
    taken bigint;
BEGIN
    deleted := 0;
    PERFORM eventloom._make_constraints_immediate();
    FOR next IN SELECT * FROM eventloom._deletion_order() LOOP
        taken := eventloom._delete_from_group(tenant, next.relations, next.conditions, next.members, batch_rows - deleted);
        CONTINUE WHEN taken = 0;
        source := array_to_string(next.relations, ', ');
        deleted := deleted + taken;
        RAISE NOTICE 'deleted % rows from %', taken, source;
        EXIT WHEN deleted >= batch_rows;
    END LOOP;
END
$$;

-- One batch from our tables of tenant data.
CREATE OR REPLACE FUNCTION eventloom._delete_own_rows(tenant text, OUT source text, OUT deleted bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    own regclass;
BEGIN
    FOR own IN SELECT t.relation FROM eventloom._tables t WHERE t.deleted AND t.kind IN ('events', 'scoped') ORDER BY t.position LOOP
        source := own;
        PERFORM eventloom._check_triggers(own, 'DELETE');
        EXECUTE eventloom._batch_deletion(own, 'tenant = $1', 20000) USING tenant;
        GET DIAGNOSTICS deleted = ROW_COUNT;
        IF deleted > 0 THEN
            RAISE NOTICE 'deleted % rows from %', deleted, source;
            RETURN;
        END IF;
    END LOOP;
END
$$;

-- Returns false when nothing is left. The gate is checked each time, so a new hold stops the work.
CREATE OR REPLACE FUNCTION eventloom._delete_batch(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own regclass;
BEGIN
    PERFORM eventloom._require_read_committed('delete_tenant'), eventloom._require_state(tenant, '{deleted}');
    IF (SELECT eventloom._is_uncommitted(t.xmin) FROM eventloom.tenants t WHERE t.tenant = _delete_batch.tenant) THEN
        RAISE invalid_transaction_state USING
            MESSAGE = format('the tombstone of tenant "%s" is not committed, so others can still write to it', tenant);
    END IF;
    PERFORM eventloom._await_writers(tenant);
    PERFORM eventloom._lock_tenant(tenant, '{deleted}'), eventloom._lock_past(tenant), eventloom._require_decision_to_delete(tenant);

    IF (eventloom._delete_protected_rows(tenant)).deleted > 0 THEN
        RETURN true;
    ELSIF (eventloom._delete_own_rows(tenant)).deleted > 0 THEN
        RETURN true;
    END IF;

    FOR own IN SELECT t.relation FROM eventloom._tables t WHERE t.deleted AND t.kind = 'administrative' ORDER BY t.position LOOP
        PERFORM eventloom._check_triggers(own, 'DELETE');
        EXECUTE format('DELETE FROM %s WHERE tenant = $1', own) USING tenant;
    END LOOP;
    PERFORM eventloom._audit('delete_tenant', tenant, '{"complete": true}');
    RETURN false;
END
$$;

-- A procedure that commits can neither be SECURITY DEFINER nor pin search_path.
CREATE OR REPLACE PROCEDURE eventloom.delete_tenant(tenant text)
    LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- whatever the session's default
    PERFORM eventloom._begin_deletion(tenant);
    COMMIT AND CHAIN;
    WHILE eventloom._delete_batch(tenant) LOOP
        COMMIT AND CHAIN;
    END LOOP;
END
$$;
COMMENT ON PROCEDURE eventloom.delete_tenant IS
    'Removes a suspended tenant''s data in committed batches and leaves a tombstone. It can be run again.';
-- One tenant's rows of any table, for moves and backups: see rows.c. All of it needs a superuser's rights.

-- The tables that hold tenants' rows. A partitioned table stands for its partitions; any other for itself ONLY.
CREATE OR REPLACE VIEW eventloom._row_holders WITH (security_invoker) AS
SELECT DISTINCT ON (t.relation) t.relation, m.tenant_column
FROM eventloom._manifest m, eventloom._table_tree(m.relation) t (relation)
WHERE CASE WHEN (SELECT c.relispartition FROM pg_class c WHERE c.oid = t.relation)
           THEN t.relation = m.relation AND eventloom._protected_root(t.relation) = t.relation ELSE true END
ORDER BY t.relation, m.tenant_column;

-- The name of a table, with its schema, whatever the session's settings.
CREATE OR REPLACE FUNCTION eventloom._row_table_name(relation regclass) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT format('%I.%I', n.nspname, c.relname) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = relation
$$;

-- The same as a FROM item.
CREATE OR REPLACE FUNCTION eventloom._row_source(relation regclass) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE c.relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || eventloom._row_table_name(relation)
    FROM pg_class c WHERE c.oid = relation
$$;

-- Each column's type, and the expression of a generated one. Two databases can compare it.
CREATE OR REPLACE FUNCTION eventloom._row_shape(relation regclass) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET DateStyle = 'ISO, YMD'
    SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3 SET lc_monetary = 'C' SET bytea_output = hex
    SET standard_conforming_strings = on AS $$
    SELECT jsonb_object_agg(a.attname, format_type(a.atttypid, a.atttypmod)
                                       || coalesce(' GENERATED AS ' || pg_get_expr(d.adbin, d.adrelid), ''))
    FROM pg_attribute a
    LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum AND a.attgenerated <> ''
    WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped
$$;

-- `columns` are those that are copied: all but the generated ones.
CREATE OR REPLACE VIEW eventloom._row_tables WITH (security_invoker) AS
SELECT h.relation, eventloom._row_table_name(h.relation) AS name, h.tenant_column,
       ARRAY(SELECT a.attname FROM pg_attribute a
             WHERE a.attrelid = h.relation AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
             ORDER BY a.attname) AS columns,
       eventloom._row_shape(h.relation) AS shape
FROM eventloom._row_holders h;

-- The condition that selects the rows of tenant $1, in a protected table, a part of one, or a table of ours.
CREATE OR REPLACE FUNCTION eventloom._row_condition(relation regclass) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    root regclass;
BEGIN
    IF relation IN (SELECT t.relation FROM eventloom._own_tables t) THEN
        RETURN eventloom._tenant_condition(relation, 'tenant');
    END IF;
    root := eventloom._protected_root(relation);
    IF root IS NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format('%s is not a protected table', relation);
    END IF;
    RETURN eventloom._tenant_condition(relation, (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = root));
END
$$;

-- Each row as the text of ROW(columns), in no order, under the calling statement's snapshot.
CREATE OR REPLACE FUNCTION eventloom._read_rows(tenant text, relation regclass, columns name[]) RETURNS SETOF text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_read_rows';

-- The same for an expression, which may be an aggregate. It is SQL, and runs as the table's owner.
CREATE OR REPLACE FUNCTION eventloom._select_rows(tenant text, relation regclass, expression text) RETURNS SETOF text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_select_rows';

-- These two work as logical replication does: only ALWAYS and REPLICA triggers fire, and nothing is captured.
-- Foreign keys and deferrable keys are left to _check_references. Another tenant's row is LM004.
CREATE OR REPLACE FUNCTION eventloom._write_rows(tenant text, relation regclass, columns name[], rows text[]) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_write_rows';
CREATE OR REPLACE FUNCTION eventloom._clear_rows(tenant text, relation regclass) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_clear_rows';
-- Checks the keys of a tenant's rows, which are copied and cleared without the server's triggers.

-- Whether the query `probe` finds a row. It runs as the owner of `other`, and its table "keys" is the result of
-- the query `keys`, which runs as the owner of `relation`. So neither owner needs a right to the other's table.
CREATE OR REPLACE FUNCTION eventloom._probe_rows(tenant text, relation regclass, keys text, other regclass, probe text)
    RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_probe_rows';

-- A comparison by exactly that operator and collation.
CREATE OR REPLACE FUNCTION eventloom._comparison(left_side text, operator_id oid, right_side text, collation_id oid) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('(%s)::%s OPERATOR(%s.%s) (%s)::%s%s', left_side, format_type(o.oprleft, -1), o.oprnamespace::regnamespace,
                  o.oprname, right_side, format_type(o.oprright, -1), ' COLLATE ' || nullif(collation_id, 0)::regcollation)
    FROM pg_operator o WHERE o.oid = operator_id
$$;

-- Whether a row of the tenant refers to nothing. Rows that others could delete meanwhile are locked, as the server does.
CREATE OR REPLACE FUNCTION eventloom._breaks_foreign_key(tenant text, key pg_constraint) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._probe_rows(tenant, key.conrelid,
        format('SELECT DISTINCT %s FROM %s WHERE %s AND num_nulls(%s) < %s',
               string_agg(format('%I AS k%s', own.attname, k.n), ', '), eventloom._row_source(key.conrelid),
               eventloom._row_condition(key.conrelid), string_agg(quote_ident(own.attname), ', '),
               CASE key.confmatchtype WHEN 'f' THEN count(*) ELSE 1 END),
        key.confrelid,
        format('SELECT FROM keys WHERE NOT EXISTS (SELECT FROM %s other WHERE %s %s) LIMIT 1',
               eventloom._row_source(key.confrelid),
               string_agg(eventloom._comparison(format('other.%I', other.attname), k.operator_id, 'keys.k' || k.n,
                                                other.attcollation), ' AND '),
               CASE WHEN bool_or(own.attname = own_root.tenant_column AND other.attname = other_root.tenant_column) IS NOT TRUE
                    THEN 'FOR KEY SHARE' END))
    FROM unnest(key.conkey, key.confkey, key.conpfeqop) WITH ORDINALITY k (own, other, operator_id, n)
    JOIN pg_attribute own ON own.attrelid = key.conrelid AND own.attnum = k.own
    JOIN pg_attribute other ON other.attrelid = key.confrelid AND other.attnum = k.other
    LEFT JOIN eventloom.protected_tables own_root ON own_root.relation = key.conrelid::regclass
    LEFT JOIN eventloom.protected_tables other_root ON other_root.relation = key.confrelid::regclass
$$;

-- Whether a row of the tenant conflicts with any other, under a unique or exclusion constraint of a table with storage.
CREATE OR REPLACE FUNCTION eventloom._breaks_deferrable_key(tenant text, key pg_constraint) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET extra_float_digits = 3 SET DateStyle = 'ISO, YMD'
    SET IntervalStyle = postgres SET lc_monetary = 'C' AS $$
    SELECT eventloom._probe_rows(tenant, key.conrelid,
        format('SELECT ctid AS eventloom_row, %s FROM %s WHERE %s AND %s',
               string_agg(format('%s AS eventloom_%s', e.expression, n), ', '), eventloom._row_source(key.conrelid),
               eventloom._row_condition(key.conrelid), p.predicate),
        key.conrelid,
        format('SELECT FROM keys WHERE EXISTS (SELECT FROM %s WHERE ctid <> keys.eventloom_row AND %s AND %s) LIMIT 1',
               eventloom._row_source(key.conrelid), p.predicate,
               string_agg(format(CASE WHEN i.indnullsnotdistinct THEN '(%s OR %s IS NULL AND keys.eventloom_%s IS NULL)' ELSE '%s' END,
                                 eventloom._comparison(e.expression, coalesce(key.conexclop[n], equal.amopopr),
                                                       'keys.eventloom_' || n, i.indcollation[n - 1]),
                                 e.expression, n), ' AND ')))
    FROM pg_index i
    CROSS JOIN generate_series(1, i.indnkeyatts) n
    CROSS JOIN pg_get_indexdef(i.indexrelid, n, false) e (expression)
    CROSS JOIN coalesce(pg_get_expr(i.indpred, i.indrelid), 'true') p (predicate)
    JOIN pg_opclass c ON c.oid = i.indclass[n - 1]
    LEFT JOIN pg_amop equal ON (equal.amopfamily, equal.amoplefttype, equal.amoprighttype, equal.amopstrategy)
                               = (c.opcfamily, c.opcintype, c.opcintype, 3)
    WHERE i.indexrelid = key.conindid
    GROUP BY p.predicate
$$;

-- Checks for the tenant's rows what the server checks with triggers, which neither _write_rows nor logical replication
-- fires: foreign keys (23503), and deferrable unique (23505) and exclusion (23P01) constraints. NOT VALID keys are skipped.
CREATE OR REPLACE FUNCTION eventloom._check_references(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    key pg_constraint;
BEGIN
    FOR key IN
        SELECT k.* FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid
        WHERE k.conrelid IN (SELECT eventloom._table_tree(m.relation) FROM eventloom._manifest m)
          AND CASE WHEN k.contype = 'f'
                   THEN k.convalidated AND NOT EXISTS (
                       SELECT FROM pg_constraint whole
                       WHERE whole.oid = k.conparentid
                         AND whole.conrelid IN (SELECT eventloom._table_tree(m.relation) FROM eventloom._manifest m))
                   ELSE k.contype IN ('p', 'u', 'x') AND k.condeferrable AND c.relkind = 'r' END
        ORDER BY k.contype DESC, k.conrelid, k.conname
    LOOP
        IF (CASE key.contype WHEN 'f' THEN eventloom._breaks_foreign_key(tenant, key)
                             ELSE eventloom._breaks_deferrable_key(tenant, key) END) THEN
            RAISE USING ERRCODE = CASE key.contype WHEN 'f' THEN '23503' WHEN 'x' THEN '23P01' ELSE '23505' END,
                MESSAGE = format('a row of tenant "%s" in %s violates constraint "%s"', tenant, key.conrelid::regclass, key.conname),
                DETAIL = format('The constraint is %s.', pg_get_constraintdef(key.oid)),
                CONSTRAINT = key.conname;
        END IF;
    END LOOP;
END
$$;

-- The same as _probe_rows, but both queries have the calling statement's snapshot, and neither may lock.
CREATE OR REPLACE FUNCTION eventloom._compare_rows(tenant text, relation regclass, keys text, other regclass, probe text)
    RETURNS boolean
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_probe_rows';

-- The column that holds the tenant in a protected table, a part of one, or a table of ours. Otherwise NULL.
CREATE OR REPLACE FUNCTION eventloom._holder_column(relation regclass) RETURNS name
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT CASE WHEN relation IN (SELECT t.relation FROM eventloom._tables t WHERE t.kind IN ('events', 'scoped')) THEN 'tenant'
                ELSE (SELECT m.tenant_column FROM eventloom._manifest m
                      WHERE m.relation = (SELECT eventloom._protected_root(_holder_column.relation))) END
$$;

-- The foreign keys to tenants' rows that _check_references does not cover: those of unprotected tables, those that can
-- lead from one tenant to another, and those that are NOT VALID.
CREATE OR REPLACE FUNCTION eventloom._inward_keys() RETURNS SETOF pg_constraint
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH holders AS MATERIALIZED (
        SELECT eventloom._table_tree(m.relation) AS relation, m.tenant_column FROM eventloom._manifest m
        UNION SELECT t.relation, 'tenant' FROM eventloom._tables t WHERE t.kind IN ('events', 'scoped')
    ), columns AS MATERIALIZED (
        SELECT a.attrelid, a.attnum FROM holders h JOIN pg_attribute a ON a.attrelid = h.relation AND a.attname = h.tenant_column
    )
    SELECT k.* FROM pg_constraint k JOIN columns parent ON parent.attrelid = k.confrelid
    LEFT JOIN columns child ON child.attrelid = k.conrelid
    WHERE k.contype = 'f' AND k.conparentid = 0
      AND (k.convalidated AND k.conkey[array_position(k.confkey, parent.attnum)] = child.attnum) IS NOT TRUE
    ORDER BY k.conrelid, k.conname
$$;

-- Whether anyone's row refers to nothing through such a key. If the key has the tenant, only this tenant's keys count.
CREATE OR REPLACE FUNCTION eventloom._has_orphans(tenant text, key pg_constraint) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET enable_seqscan = on AS $$
    SELECT eventloom._compare_rows(tenant, key.conrelid,
        format('SELECT DISTINCT %s FROM %s WHERE num_nulls(%s) = 0 AND %s',
               string_agg(format('%I AS k%s', own.attname, k.n), ', '), eventloom._row_source(key.conrelid),
               string_agg(quote_ident(own.attname), ', '),
               coalesce(min(eventloom._tenant_condition(key.conrelid, own.attname))
                            FILTER (WHERE other.attname = eventloom._holder_column(key.confrelid) AND own.atttypid = other.atttypid),
                        'true')),
        key.confrelid,
        format('SELECT FROM keys WHERE NOT EXISTS (SELECT FROM %s other WHERE %s) LIMIT 1', eventloom._row_source(key.confrelid),
               string_agg(eventloom._comparison(format('other.%I', other.attname), k.operator_id, 'keys.k' || k.n,
                                                other.attcollation), ' AND ')))
    FROM unnest(key.conkey, key.confkey, key.conpfeqop) WITH ORDINALITY k (own, other, operator_id, n)
    JOIN pg_attribute own ON own.attrelid = key.conrelid AND own.attnum = k.own
    JOIN pg_attribute other ON other.attrelid = key.confrelid AND other.attnum = k.other
$$;

-- After a tenant's rows were cleared, nothing may refer to one that has not come back. `broken` keys were so before.
CREATE OR REPLACE FUNCTION eventloom._check_inward_keys(tenant text, broken oid[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    key pg_constraint;
BEGIN
    FOR key IN SELECT * FROM eventloom._inward_keys() k WHERE k.oid <> ALL (broken) LOOP
        IF eventloom._has_orphans(tenant, key) THEN
            RAISE foreign_key_violation USING CONSTRAINT = key.conname,
                MESSAGE = format('a row of %s would violate constraint "%s": tenant "%s" loses the row of %s that it refers to',
                                 key.conrelid::regclass, key.conname, tenant, key.confrelid::regclass),
                DETAIL = format('The constraint is %s.', pg_get_constraintdef(key.oid)),
                HINT = 'Delete or change the rows that refer to what is newer than the export, and call again.';
        END IF;
    END LOOP;
END
$$;
-- Keeps sequences ahead of the keys in a tenant's copied rows.

-- The sequences behind defaults and identities, in a table, its partitions or a column's domain.
-- A column is `global` if it is in a unique key that leaves out the tenant.
CREATE OR REPLACE VIEW eventloom._row_sequences WITH (security_invoker) AS
SELECT eventloom._row_table_name(h.relation) AS name, a.attname AS column_name, s.seqrelid::regclass AS sequence,
       bool_or(EXISTS (
           SELECT FROM eventloom._table_tree(t.member) part (relation)
           JOIN pg_index i ON i.indrelid = part.relation AND (i.indisunique OR i.indisexclusion),
           LATERAL (SELECT array_agg(k.attname) FROM pg_attribute k
                    WHERE k.attrelid = i.indrelid AND k.attnum = ANY ((i.indkey::smallint[])[0:i.indnkeyatts - 1])) k (names)
           WHERE a.attname = ANY (k.names) AND h.tenant_column <> ALL (k.names))) AS global,
       h.relation
FROM eventloom._row_holders h
CROSS JOIN eventloom._table_tree(h.relation) t (member)
JOIN pg_class c ON c.oid = t.member AND (c.relispartition OR c.oid = h.relation)
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
CROSS JOIN LATERAL (
    SELECT d.refobjid FROM pg_attrdef f
    JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = f.oid AND d.refclassid = 'pg_class'::regclass
    WHERE f.adrelid = c.oid AND f.adnum = a.attnum
    UNION
    SELECT d.objid FROM pg_depend d
    WHERE (d.refclassid, d.refobjid, d.refobjsubid, d.classid, d.deptype) = ('pg_class'::regclass, c.oid, a.attnum, 'pg_class'::regclass, 'i')
    UNION
    SELECT d.refobjid FROM pg_depend d
    WHERE (d.classid, d.objid, d.refclassid) = ('pg_type'::regclass, a.atttypid, 'pg_class'::regclass) AND NOT a.atthasdef
) used (id)
JOIN pg_sequence s ON s.seqrelid = used.id
GROUP BY h.relation, a.attname, s.seqrelid;

-- Returns whether `past` is in the sequence's range: see sequences.c.
CREATE OR REPLACE FUNCTION eventloom._skip_values(sequence regclass, past bigint) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_skip_values';

-- Afterwards nextval gives nothing up to `past`. The sequence never goes backwards, and keeps to the values that its
-- increment reaches. A value that is NULL or outside its range changes nothing.
CREATE OR REPLACE FUNCTION eventloom._advance_sequence(sequence regclass, past bigint) RETURNS void
    LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    cache bigint := (SELECT s.seqcache FROM pg_sequence s WHERE s.seqrelid = sequence);
BEGIN
    -- Only this makes other sessions drop the values that they have cached. They wait for our commit.
    IF eventloom._skip_values(sequence, past) AND cache > 1 THEN
        EXECUTE format('ALTER SEQUENCE %s CACHE %s', sequence, cache);
    END IF;
END
$$;

-- The same for the tenant's stored keys. A column that is no number, such as 'INV-' || nextval(...), tells nothing.
CREATE OR REPLACE FUNCTION eventloom._advance_sequences(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    used record;
BEGIN
    FOR used IN
        SELECT r.relation, r.sequence,
               format('(%s(%2$I) FILTER (WHERE %2$I BETWEEN %3$s AND %4$s))::bigint',
                      CASE WHEN s.seqincrement > 0 THEN 'max' ELSE 'min' END, r.column_name, s.seqmin, s.seqmax) AS furthest
        FROM eventloom._row_sequences r
        JOIN pg_sequence s ON s.seqrelid = r.sequence
        JOIN pg_attribute a ON a.attrelid = r.relation AND a.attname = r.column_name
        JOIN pg_type t ON t.oid = a.atttypid
        WHERE t.typoutput = ANY ('{int2out, int4out, int8out, numeric_out}'::regproc[])
        ORDER BY r.sequence
    LOOP
        PERFORM eventloom._advance_sequence(used.sequence, past::bigint)
        FROM eventloom._select_rows(tenant, used.relation, used.furthest) past;
    END LOOP;
END
$$;
-- The redactions that a restore repeats. As for erasures, the audit is their record. Exports carry it along.

-- Every export looks here.
CREATE INDEX audit_of_removals ON eventloom.audit (tenant) WHERE action IN ('erase_stream', 'redact_events');

-- Each is what _describe_redaction gave. As in _erasures, the view names no column that it would pin.
CREATE OR REPLACE VIEW eventloom._redactions WITH (security_invoker) AS
SELECT a.tenant, d.redaction FROM eventloom.audit a, LATERAL (SELECT to_jsonb(a) -> 'detail' -> 'redaction') d (redaction)
WHERE a.action = 'redact_events' AND d.redaction IS NOT NULL;

-- An array, or NULL if there are none.
CREATE OR REPLACE FUNCTION eventloom._redactions_of(tenant text) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    SELECT jsonb_agg(DISTINCT r.redaction) FROM eventloom._redactions r WHERE r.tenant = $1
$$;

-- Adds those that are known from elsewhere.
CREATE OR REPLACE FUNCTION eventloom._learn_redactions(tenant text, redactions jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    redaction jsonb;
BEGIN
    FOR redaction IN SELECT jsonb_array_elements(redactions) EXCEPT SELECT jsonb_array_elements(eventloom._redactions_of(tenant)) LOOP
        -- An edited export must not leave one behind that fails every later restore.
        PERFORM eventloom._check_redaction(redaction -> 'query', ARRAY(SELECT jsonb_array_elements_text(redaction -> 'paths')),
                                           redaction ->> 'stream', ARRAY(SELECT jsonb_array_elements_text(redaction -> 'remove_tags'))),
                eventloom._check_given((redaction ->> 'redacted_at')::timestamptz, 'redacted_at');
        PERFORM eventloom._audit('redact_events', tenant,
                                 jsonb_build_object('reason', 'noted from another copy', 'events', 0, 'redaction', redaction));
    END LOOP;
END
$$;

-- Applies them to the loaded log and timers, in their order, but for those that the export has had. Returns the data
-- of the marks, which must wait until the read models are there.
CREATE OR REPLACE FUNCTION eventloom._repeat_redactions(tenant text, header jsonb) RETURNS SETOF jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    owed jsonb[] := ARRAY(SELECT jsonb_array_elements(eventloom._redactions_of(tenant))
                          EXCEPT SELECT jsonb_array_elements(header -> 'redactions'));
    digests text[] := ARRAY(SELECT jsonb_array_elements_text(r -> 'remove_tags') FROM unnest(owed) r);
    tags jsonb;
    redaction record;
BEGIN
    IF digests <> '{}' THEN
        SELECT jsonb_object_agg(d.digest, t.tag) INTO tags
        FROM (SELECT g.tag FROM eventloom.event_tags g WHERE g.tenant = tenant
              UNION
              SELECT jsonb_path_query(m.events, '$[*].tags[*]') #>> '{}' FROM eventloom.timers m WHERE m.tenant = tenant) t
        JOIN unnest(digests) d (digest) ON d.digest = eventloom._tag_digest(t.tag);
    END IF;

    FOR redaction IN
        SELECT eventloom._replace_tags(r.query, tags) AS query, r.paths, r.stream, r.redacted_at,
               ARRAY(SELECT coalesce(tags ->> d, d) FROM unnest(r.remove_tags) d) AS remove_tags
        FROM jsonb_to_recordset(to_jsonb(owed)) r (query jsonb, paths text[], stream text, remove_tags text[], redacted_at timestamptz)
        ORDER BY r.redacted_at
    LOOP
        PERFORM eventloom._redact_timers(redaction.query, redaction.paths, redaction.stream, redaction.remove_tags, tenant,
                                         redaction.redacted_at);
        RETURN QUERY SELECT jsonb_build_object('offsets', r.offsets, 'paths', redaction.paths)
                     FROM eventloom._redact_log(redaction.query, redaction.paths, redaction.stream, redaction.remove_tags, tenant,
                                                redaction.redacted_at) r;
    END LOOP;
END
$$;

-- Returns warnings.
CREATE OR REPLACE FUNCTION eventloom._mark_redactions(tenant text, header jsonb, marks jsonb[]) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    PERFORM eventloom._append_redacted(tenant, m) FROM unnest(marks) m;
    IF marks <> '{}' AND header ? 'tables' THEN
        PERFORM eventloom._hand_out_marks(tenant, '$redacted');
        RETURN NEXT format('redactions were repeated in tenant "%s": remove again what the application itself had removed for them', tenant);
    END IF;
END
$$;
-- A tenant's data as jsonb records, for exports and for the router's moves. Records do not
-- name the tenant. Callers pin TimeZone and IntervalStyle, so that the text of a record is fixed.

CREATE OR REPLACE VIEW eventloom._event_records WITH (security_invoker) AS
SELECT e.tenant, e.tenant_offset,
       -- An erased event has no "data"; JSON null is a payload like any other.
       jsonb_build_object('kind', 'event', 'tenant_offset', e.tenant_offset, 'stream', e.stream,
           'stream_version', e.stream_version, 'event_id', e.event_id, 'type', e.type, 'metadata', e.metadata,
           'tags', e.tags, 'append_id', e.append_id, 'append_position', e.append_position, 'recorded_at', e.recorded_at,
           CASE WHEN e.data IS NULL THEN 'erased' ELSE 'data' END, coalesce(e.data, 'true')) AS record,
       e.archived, e.segment
FROM eventloom._all_events e
WHERE eventloom._durable(e.writer);

CREATE OR REPLACE VIEW eventloom._snapshot_records WITH (security_invoker) AS
SELECT s.tenant, s.stream, to_jsonb(s) - 'tenant' || '{"kind": "snapshot"}' AS record FROM eventloom.snapshots s;

-- As strings: a reader that takes numbers as doubles would round them.
CREATE OR REPLACE VIEW eventloom._position_records WITH (security_invoker) AS
SELECT p.tenant, p.first_offset,
       jsonb_build_object('kind', 'positions', 'first_offset', p.first_offset, 'positions', p.positions::text[]) AS record
FROM eventloom.imported_positions p;

-- The kinds of record that carry rows, events first. Those of a later table join in through the registry.
CREATE OR REPLACE FUNCTION eventloom._record_kinds() RETURNS text[]
    LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(t.record_kind ORDER BY t.record_kind <> 'event', t.position) FROM eventloom._tables t
    WHERE t.record_kind IS NOT NULL
$$;

-- Format 1 has no other kinds. A trailer counts the others only if there are any.
CREATE OR REPLACE FUNCTION eventloom._is_first_kind(kind text) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN kind IN ('event', 'snapshot', 'checkpoint', 'positions');

-- The lowest format that holds the tenant's rows in our tables.
CREATE OR REPLACE FUNCTION eventloom._least_format(tenant text) RETURNS integer
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    relation regclass;
    has_rows boolean := false;
BEGIN
    IF eventloom._redactions_of(tenant) IS NOT NULL THEN
        RETURN 2;
    END IF;
    FOR relation IN SELECT t.relation FROM eventloom._tables t WHERE NOT eventloom._is_first_kind(t.record_kind) AND t.name <> 'log_starts' LOOP
        EXECUTE format('SELECT EXISTS (SELECT FROM %s WHERE tenant = $1)', relation) INTO has_rows USING tenant;
        EXIT WHEN has_rows;
    END LOOP;
    RETURN CASE WHEN has_rows THEN 2 ELSE 1 END;
END
$$;

-- The query for the records of tenant $1. Unless it has a view above, a record is a row's columns and its kind.
CREATE OR REPLACE FUNCTION eventloom._record_query(kind text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE t.record_kind
        WHEN 'event' THEN '(SELECT record FROM eventloom._event_records WHERE tenant = $1 AND archived ORDER BY segment) UNION ALL
                           (SELECT record FROM eventloom._event_records WHERE tenant = $1 AND NOT archived ORDER BY tenant_offset)'
        WHEN 'log_start' THEN $query$SELECT to_jsonb(t) - 'tenant' || '{"kind": "log_start", "archived_through": 0}'
                                     FROM eventloom.log_starts t WHERE tenant = $1 AND removed_events > 0$query$
        WHEN 'positions' THEN 'SELECT record FROM eventloom._position_records WHERE tenant = $1'
        ELSE format('SELECT to_jsonb(t) - ''tenant'' || %L FROM %s t WHERE tenant = $1',
                    jsonb_build_object('kind', t.record_kind), t.relation) END
    FROM eventloom._tables t WHERE t.record_kind = _record_query.kind
$$;

-- The inverse for those plain records: inserts the ones of a kind in array $2 for tenant $1.
-- Where a jsonb column cannot be NULL, a null in the record is the JSON value.
CREATE OR REPLACE FUNCTION eventloom._record_insertion(kind text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('INSERT INTO %1$s SELECT %2$s FROM unnest($2) r, jsonb_populate_record(NULL::%1$s, r) t
                   WHERE r ->> ''kind'' = %3$L', t.relation,
                  string_agg(CASE WHEN a.attname = 'tenant' THEN '$1'
                                  WHEN a.atttypid = 'jsonb'::regtype AND a.attnotnull THEN format('r -> %L', a.attname)
                                  ELSE format('t.%I', a.attname) END, ', ' ORDER BY a.attnum), t.record_kind)
    FROM eventloom._tables t JOIN pg_attribute a ON a.attrelid = t.relation AND a.attnum > 0 AND NOT a.attisdropped
    WHERE t.record_kind = _record_insertion.kind
    GROUP BY t.relation, t.record_kind
$$;

-- A checksum is the sum of these, so the order of the records does not matter.
CREATE OR REPLACE FUNCTION eventloom._digest(record jsonb) RETURNS bigint
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ('x' || encode(substr(sha256(convert_to(record::text, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint;

-- Validates and stores the events among the records, as an append would.
CREATE OR REPLACE FUNCTION eventloom._store_events(tenant text, records jsonb[]) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_store_events';

-- Stores records in a tenant that nobody can append to. No projection runs. It cannot tell whether
-- they are the whole of a log, so it is only for import_tenant and for a router's superuser.
CREATE OR REPLACE FUNCTION eventloom._store_records(tenant text, records jsonb[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    state text := eventloom._lock_tenant(tenant, eventloom._states('load'));
    kind text;
BEGIN
    PERFORM eventloom._store_events(tenant, coalesce(records, '{}'));

    FOR kind IN SELECT DISTINCT r ->> 'kind' FROM unnest(records) r
                WHERE r ->> 'kind' IN (SELECT t.record_kind FROM eventloom._tables t)
                  AND r ->> 'kind' NOT IN ('event', 'positions')
    LOOP
        -- A move that was interrupted sends its last chunk again.
        EXECUTE eventloom._record_insertion(kind) || CASE state WHEN 'moved' THEN ' ON CONFLICT DO NOTHING' ELSE '' END
        USING tenant, records;
    END LOOP;

    INSERT INTO eventloom.imported_positions
    SELECT tenant, (r -> 'positions' ->> 0)::bigint, (r ->> 'first_offset')::bigint,
           ARRAY(SELECT jsonb_array_elements_text(r -> 'positions')::bigint)
    FROM unnest(records) r WHERE r ->> 'kind' = 'positions';
END
$$;

CREATE OR REPLACE FUNCTION eventloom._has_own_rows(tenant text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    relation regclass;
    has_rows boolean := false;
BEGIN
    FOR relation IN SELECT t.relation FROM eventloom._tables t WHERE t.kind IN ('events', 'scoped') AND t.name <> 'tenant_rules' LOOP
        EXECUTE format('SELECT EXISTS (SELECT FROM %s WHERE tenant = $1)', relation) INTO has_rows USING tenant;
        EXIT WHEN has_rows;
    END LOOP;
    RETURN has_rows;
END
$$;

-- Makes room for a copy, in the state given. A tombstone gives way only if its deletion is complete.
CREATE OR REPLACE FUNCTION eventloom._receive_tenant(tenant text, state text, action text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was text;
BEGIN
    IF NOT EXISTS (SELECT FROM eventloom.tenants t WHERE t.tenant = tenant) THEN
        BEGIN
            PERFORM eventloom.create_tenant(tenant, activate => false);
        EXCEPTION WHEN unique_violation THEN
            NULL;  -- a rival was first; what it left is judged below
        END;
    END IF;
    was := eventloom._lock_tenant(tenant, eventloom._states('decide'));
    IF was IN ('active', 'suspended') OR was = 'moved' AND state <> 'moved'
       OR was <> 'moved' AND eventloom._has_own_rows(tenant) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is here already: it is %s%s', tenant, was,
                             CASE WHEN eventloom._head(tenant) > 0 THEN ' and has events' END),
            HINT = 'Use another name, or finish eventloom.delete_tenant() first.';
    END IF;
    IF was = 'deleted' THEN
        -- The decision that deleted it has been carried out. One to retain it, or a hold, still stands.
        DELETE FROM eventloom.retention_decisions d
        WHERE d.tenant = tenant AND d.decision = 'delete' AND (d.hold_until > clock_timestamp()) IS NOT TRUE;
    END IF;
    PERFORM eventloom._set_state(tenant, state, action);
END
$$;
-- One tenant as a stream of records. docs/export.md describes the format.

CREATE OR REPLACE FUNCTION eventloom._export_header(tenant text, least_format integer) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object('kind', 'header', 'tenant', tenant, 'exported_at', now(),
                              'format', greatest(least_format, eventloom._least_format(tenant)))
           || CASE WHEN r IS NULL THEN '{}' ELSE jsonb_build_object('redactions', r) END
           || coalesce((SELECT jsonb_build_object('removed_events', s.removed_events) FROM eventloom.log_starts s
                        WHERE s.tenant = $1 AND s.removed_events > 0), '{}')
    FROM eventloom._redactions_of(tenant) r
$$;

CREATE OR REPLACE FUNCTION eventloom.export_tenant(tenant text) RETURNS SETOF jsonb
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET IntervalStyle = 'iso_8601' SET enable_sort = off AS $$
#variable_conflict use_variable
DECLARE
    record jsonb := eventloom._export_header(tenant, 1);
    checksum numeric := eventloom._digest(record);
    counts jsonb := '{}'::jsonb;
    kind text;
    kind_count bigint;
BEGIN
    -- What a move has left here is stale, and may be partly discarded.
    PERFORM eventloom._require_state(tenant, eventloom._states('export'));
    RETURN NEXT record;

    -- A STABLE function reads everything with one snapshot.
    FOREACH kind IN ARRAY eventloom._record_kinds() LOOP
        kind_count := 0;
        FOR record IN EXECUTE eventloom._record_query(kind) USING tenant LOOP
            checksum := checksum + eventloom._digest(record);
            kind_count := kind_count + 1;
            RETURN NEXT record;
        END LOOP;
        IF kind_count > 0 OR eventloom._is_first_kind(kind) THEN
            counts := counts || jsonb_build_object(kind, kind_count);
        END IF;
    END LOOP;

    RETURN NEXT jsonb_build_object('kind', 'trailer', 'counts', counts, 'checksum', checksum::text);
    PERFORM eventloom._audit_export(tenant, counts);
END
$$;
COMMENT ON FUNCTION eventloom.export_tenant(text) IS
    'A tenant''s events, snapshots, checkpoints and timers as of one moment, as records for import_tenant.';

-- What a header says of an export's rows: their tables, and the projections that may have written them.
-- Rows leave out the tenant, so that they load under any name. The position of a sequence covers keys whose rows are gone.
CREATE OR REPLACE FUNCTION eventloom._describe_rows() RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH sequences AS MATERIALIZED (
        SELECT s.name, jsonb_object_agg(s.column_name, pg_sequence_last_value(s.sequence)::text) AS positions
        FROM eventloom._row_sequences s JOIN pg_class c ON c.oid = s.sequence AND c.relpersistence = 'p' GROUP BY s.name
    )
    SELECT jsonb_build_object(
        'tables', (SELECT coalesce(jsonb_object_agg(t.name, jsonb_build_object(
                              'columns', array_remove(t.columns, t.tenant_column), 'types', t.shape - t.tenant_column::text,
                              'sequences', coalesce(s.positions, '{}'))), '{}')
                   FROM eventloom._row_tables t LEFT JOIN sequences s USING (name)),
        'projections', (SELECT coalesce(jsonb_agg(jsonb_build_object('name', p.name, 'version', p.version, 'mode', p.mode)
                                                  ORDER BY p.name, p.version), '[]')
                        FROM eventloom.projections p WHERE p.handler IS NOT NULL))
$$;

CREATE OR REPLACE FUNCTION eventloom._grantees(tenant text) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(ARRAY(SELECT r.rolname FROM eventloom.tenant_grants g JOIN pg_roles r ON r.oid = g.role
                          WHERE g.tenant = _grantees.tenant ORDER BY 1))
$$;

-- TRUNCATE, or an ALTER TABLE that rewrites, leaves a table that looks empty to an earlier snapshot.
CREATE OR REPLACE FUNCTION eventloom._require_same_storage(relation regclass) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM eventloom._table_tree(relation) t (member) JOIN pg_class c ON c.oid = t.member
               WHERE nullif(c.relfilenode, 0) IS DISTINCT FROM pg_relation_filenode(c.oid)) THEN
        RAISE serialization_failure USING
            MESSAGE = format('%s was rewritten after the export''s snapshot was taken', relation), HINT = 'Export again.';
    END IF;
END
$$;

-- The first signature does not call this one, which would spool the export twice.
CREATE OR REPLACE FUNCTION eventloom.export_tenant(
    tenant eventloom.identifier, protected_rows boolean DEFAULT false, grants boolean DEFAULT false
) RETURNS SETOF jsonb
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET IntervalStyle = 'iso_8601' SET enable_sort = off SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    record jsonb := eventloom._export_header(tenant, CASE WHEN protected_rows OR grants THEN 2 END);
    checksum numeric;
    counts jsonb := '{}'::jsonb;
    kind text;
    kind_count bigint := 0;
    source pg_catalog.record;
BEGIN
    PERFORM eventloom._check_given(protected_rows, 'protected_rows'), eventloom._check_given(grants, 'grants'),
            eventloom._require_state(tenant, eventloom._states('export'));
    IF protected_rows THEN
        record := record || eventloom._describe_rows();
    END IF;
    IF grants THEN
        record := record || jsonb_build_object('grants', eventloom._grantees(tenant));
    END IF;
    checksum := eventloom._digest(record);
    RETURN NEXT record;

    IF protected_rows THEN
        FOR source IN SELECT t.relation, t.name, t.tenant_column, array_remove(t.columns, t.tenant_column) AS columns
                      FROM eventloom._row_tables t ORDER BY t.name LOOP
            FOR record IN
                SELECT jsonb_build_object('kind', 'row', 'table', source.name,
                                          'values', CASE source.columns WHEN '{}' THEN '()' ELSE r END)
                FROM eventloom._read_rows(tenant, source.relation,
                                          coalesce(nullif(source.columns, '{}'), ARRAY[source.tenant_column])) r
            LOOP
                checksum := checksum + eventloom._digest(record);
                kind_count := kind_count + 1;
                RETURN NEXT record;
            END LOOP;
            PERFORM eventloom._require_same_storage(source.relation);
        END LOOP;
        counts := jsonb_build_object('row', kind_count);
    END IF;

    FOREACH kind IN ARRAY eventloom._record_kinds() LOOP
        kind_count := 0;
        FOR record IN EXECUTE eventloom._record_query(kind) USING tenant::text LOOP
            checksum := checksum + eventloom._digest(record);
            kind_count := kind_count + 1;
            RETURN NEXT record;
        END LOOP;
        IF kind_count > 0 OR eventloom._is_first_kind(kind) THEN
            counts := counts || jsonb_build_object(kind, kind_count);
        END IF;
    END LOOP;

    RETURN NEXT jsonb_build_object('kind', 'trailer', 'counts', counts, 'checksum', checksum::text);
    PERFORM eventloom._audit_export(tenant, counts);
END
$$;
COMMENT ON FUNCTION eventloom.export_tenant(eventloom.identifier, boolean, boolean) IS
    'A tenant as of one moment, if asked with its rows in protected tables and its grants.';

-- A standby, or a read-only transaction, can export but not record it.
CREATE OR REPLACE FUNCTION eventloom._audit_export(tenant text, counts jsonb) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._audit('export_tenant', tenant, counts) WHERE NOT current_setting('transaction_read_only')::boolean
$$;
-- Which tables a handler writes. Nothing declares them, so the handler is given events in trials that are rolled back.

CREATE OR REPLACE FUNCTION eventloom._run_handler(
    tenant text, name text, version integer, after bigint, up_to bigint, keep_appends boolean
) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_run_handler';

-- The application's tables that this transaction has locked for writing. A rolled-back trial leaves no lock.
CREATE OR REPLACE FUNCTION eventloom._written_tables() RETURNS regclass[]
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT DISTINCT coalesce(pg_partition_root(c.oid), c.oid::regclass)
                 FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
                 WHERE l.pid = pg_backend_pid() AND l.mode = 'RowExclusiveLock' AND c.relkind IN ('r', 'p', 'f')
                   AND c.relpersistence <> 't' AND c.relnamespace NOT IN ('eventloom'::regnamespace, 'pg_catalog'::regnamespace))
$$;

-- The session's count of changed rows, by table. Unlike a lock, it shows a second write, and one that failed.
CREATE OR REPLACE FUNCTION eventloom._write_counts() RETURNS jsonb
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(jsonb_object_agg(c.oid, n), '{}')
    FROM pg_class c, LATERAL (SELECT pg_stat_get_xact_tuples_inserted(c.oid) + pg_stat_get_xact_tuples_updated(c.oid)
                                     + pg_stat_get_xact_tuples_deleted(c.oid)) changed (n)
    WHERE c.relkind = 'r' AND c.relpersistence <> 't' AND n > 0
      AND c.relnamespace NOT IN ('eventloom'::regnamespace, 'pg_catalog'::regnamespace)
$$;

-- Gives a handler a stretch of the log, in batches that are each rolled back. It passes over up to 100 events that fail.
CREATE OR REPLACE FUNCTION eventloom._try_handler(
    tenant text, name text, version integer, after bigint, up_to bigint, OUT written regclass[], OUT failures integer
)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = on SET track_counts = on
    SET client_min_messages = error AS $$
DECLARE
    held regclass[] := eventloom._written_tables();
    counts jsonb := eventloom._write_counts();
    step integer := 1024;
BEGIN
    failures := 0;
    WHILE after < up_to AND failures < 100 LOOP
        BEGIN
            PERFORM eventloom._run_handler(tenant, name, version, after, least(after + step, up_to), false);
            written := ARRAY(SELECT unnest(written || eventloom._written_tables()) EXCEPT SELECT unnest(held));
            RAISE SQLSTATE 'P0U00';
        EXCEPTION WHEN SQLSTATE 'P0U00' THEN
            after := after + step;
            step := least(step * 2, 1024);
        WHEN transaction_rollback OR lock_not_available THEN
            RAISE;
        WHEN OTHERS THEN
            IF step = 1 THEN
                after := after + 1;
                failures := failures + 1;
            END IF;
            step := 1;
        END;
    END LOOP;
    written := written || ARRAY(SELECT coalesce(pg_partition_root(c.key::oid), c.key::oid::regclass)
                                FROM jsonb_each(eventloom._write_counts()) c WHERE c.value IS DISTINCT FROM counts -> c.key);
END
$$;

-- The tables that a handler writes for a stretch of an active tenant's log. Nothing is changed.
CREATE OR REPLACE FUNCTION eventloom._handler_writes(tenant text, name text, version integer, after bigint, up_to bigint)
    RETURNS regclass[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    written regclass[];
    failures integer;
BEGIN
    IF after >= up_to THEN
        RETURN '{}'::regclass[];
    END IF;
    SELECT * INTO written, failures FROM eventloom._try_handler(tenant, name, version, after, up_to);

    -- A handler may stop at the row that it made for the event the first time, before it reaches its other tables.
    IF failures > 0 THEN
        BEGIN
            PERFORM eventloom._clear_rows(tenant, t.relation) FROM eventloom._row_holders t WHERE t.relation = ANY (written);
            written := written || (eventloom._try_handler(tenant, name, version, after, up_to)).written;
            RAISE SQLSTATE 'P0U00';
        EXCEPTION WHEN SQLSTATE 'P0U00' THEN
            NULL;
        END;
    END IF;

    -- A partition may be protected by itself, and then stands for the table that the trial names.
    RETURN ARRAY(SELECT DISTINCT coalesce(h.relation, t) FROM unnest(written) t
                 LEFT JOIN eventloom._row_holders h ON pg_partition_root(h.relation) = t ORDER BY 1);
END
$$;

-- The projections with handlers, and how far each has come in a tenant's log.
CREATE OR REPLACE FUNCTION eventloom._handled(tenant text) RETURNS TABLE (name text, version integer, types text[], reached bigint)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT p.name, p.version, p.types,
           CASE p.mode WHEN 'inline' THEN eventloom._head(_handled.tenant) ELSE coalesce(c.tenant_offset, 0) END
    FROM eventloom.projections p
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (_handled.tenant, p.name, p.version)
    WHERE p.handler IS NOT NULL ORDER BY p.name, p.version
$$;
-- The places of projections and consumers, and the timers, in a tenant that has been loaded from an export.

CREATE OR REPLACE FUNCTION eventloom._marks_are_sound(
    tenant text, streams text[], versions bigint[], offsets bigint[], attempts integer[], passed bigint
) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT NOT EXISTS (
        SELECT FROM unnest(streams, versions, offsets, attempts) m (stream, stream_version, tenant_offset, made)
        WHERE (octet_length(m.stream) BETWEEN 1 AND 512 AND m.stream_version BETWEEN 1 AND eventloom._version(tenant, m.stream) + 1
               AND m.tenant_offset BETWEEN 1 AND passed + 1 AND m.made BETWEEN 0 AND 1000000001) IS NOT TRUE)
$$;

-- What is wrong with the places, or NULL.
CREATE OR REPLACE FUNCTION eventloom._place_fault(tenant text, head bigint) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF EXISTS (SELECT FROM eventloom.starts s WHERE s.tenant = tenant AND s.tenant_offset > head) THEN
        RETURN 'a projection starts beyond its events';
    ELSIF EXISTS (SELECT FROM eventloom.held_streams h
                  WHERE h.tenant = tenant
                    AND (h.tenant_offset > head + 1 OR h.stream_version > eventloom._version(tenant, h.stream) + 1
                         OR NOT isfinite(h.failed_at))) THEN
        RETURN 'it has a parked event that is malformed, or beyond its events';
    ELSIF EXISTS (SELECT FROM eventloom.group_states s WHERE s.tenant = tenant GROUP BY s.name, s.version
                  HAVING count(*) > 1 OR NOT bool_and(
                      s.passed BETWEEN 0 AND head AND s.token BETWEEN 1 AND 2 ^ 62
                      AND eventloom._marks_are_sound(tenant, s.streams, s.versions, s.offsets, s.attempts, head)))
          OR EXISTS (SELECT FROM eventloom.group_claims c
                     LEFT JOIN eventloom.group_states s ON (s.tenant, s.name, s.version) = (tenant, c.name, c.version)
                     WHERE c.tenant = tenant
                       AND (c.token = ANY (s.claims) AND c.token <= s.token AND isfinite(c.lease_until)
                            AND c.lease BETWEEN '1 ms' AND '1 day'
                            AND eventloom._marks_are_sound(tenant, c.streams, c.versions, c.offsets, c.attempts, head)) IS NOT TRUE) THEN
        RETURN 'the place of a consumer group is malformed, or beyond its events';
    END IF;
    RETURN NULL;
END
$$;

-- Their events are checked when they fire, as any append's are.
CREATE OR REPLACE FUNCTION eventloom._timer_fault(tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'it has a malformed timer' FROM eventloom.timers t
    WHERE t.tenant = $1 AND (jsonb_typeof(t.metadata) <> 'object' OR NOT isfinite(t.scheduled_at) OR NOT isfinite(t.failed_at)) LIMIT 1
$$;

-- A version that continues another, and of which the export knows nothing, takes the place of the last version before it
-- that the export has. Starting anew, it would repeat all that those have done.
CREATE OR REPLACE FUNCTION eventloom._continue_late_projections(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    projection eventloom.projections;
    earlier record;
BEGIN
    FOR projection IN
        SELECT p.* FROM eventloom.projections p
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
        WHERE p.continue_from IS NOT NULL AND p.mode <> 'inline' AND eventloom._exported_mode(header, p.name, p.version) IS NULL
          AND coalesce(eventloom._passed(tenant, p.name, p.version), c.tenant_offset, 0) = 0
    LOOP
        SELECT v.*, eventloom._start_of(tenant, projection.name, v.version) AS start,
               eventloom._open_streams(tenant, projection.name, v.version) AS open INTO earlier
        FROM (SELECT c.version, coalesce(eventloom._passed(tenant, c.name, c.version), c.tenant_offset) AS passed
              FROM eventloom.checkpoints c WHERE (c.tenant, c.name) = (tenant, projection.name)
              UNION ALL
              SELECT (p ->> 'version')::integer, eventloom._head(tenant) FROM jsonb_array_elements(header -> 'projections') p
              WHERE p @> jsonb_build_object('name', projection.name, 'mode', 'inline')) v
        WHERE v.version <= projection.continue_from AND v.version <> projection.version AND v.passed > 0
        ORDER BY v.version DESC, v.passed DESC LIMIT 1;
        CONTINUE WHEN NOT FOUND;

        PERFORM eventloom._check_triggers('eventloom.checkpoints', 'INSERT, UPDATE'), eventloom._check_triggers('eventloom.starts', 'INSERT'),
                eventloom._check_triggers('eventloom.held_streams', 'INSERT');
        IF projection.mode = 'external' THEN
            earlier.passed := (SELECT least(earlier.passed, min(h.tenant_offset - 1)) FROM unnest(earlier.open) h);
        END IF;
        PERFORM eventloom._start_after(tenant, projection, earlier.start) WHERE earlier.start > 0;
        PERFORM eventloom._insert_checkpoint(tenant, projection.name, projection.version);
        PERFORM eventloom._set_place(tenant, projection.name, projection.version, earlier.passed, earlier.open);
    END LOOP;
END
$$;

-- A projection that started "now", and of which the export knows nothing, must not get the events from before then.
CREATE OR REPLACE FUNCTION eventloom._start_late_projections(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    projection eventloom.projections;
    after bigint;
BEGIN
    FOR projection IN
        SELECT p.* FROM eventloom.projections p
        LEFT JOIN eventloom.starts s ON (s.tenant, s.name, s.version) = (tenant, p.name, p.version)
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
        WHERE p.started_at IS NOT NULL AND s.tenant IS NULL AND eventloom._exported_mode(header, p.name, p.version) IS NULL
          AND coalesce(eventloom._passed(tenant, p.name, p.version), c.tenant_offset, 0) = 0
    LOOP
        after := (SELECT e.tenant_offset FROM eventloom.events e WHERE e.tenant = tenant AND e.recorded_at <= projection.started_at
                  ORDER BY e.tenant_offset DESC LIMIT 1);
        CONTINUE WHEN after IS NULL;
        PERFORM eventloom._check_triggers('eventloom.checkpoints', 'INSERT, UPDATE'), eventloom._check_triggers('eventloom.starts', 'INSERT');
        PERFORM eventloom._start_after(tenant, projection, after);
    END LOOP;
END
$$;

-- A consumer's effects are outside the database, and stay. So in a restore it keeps its place among the events that both
-- logs have. A group's exported claims end. `before` is what _begin_restore returned. Returns warnings.
CREATE OR REPLACE FUNCTION eventloom._keep_consumers(tenant text, before jsonb) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    consumer record;
    open eventloom.held_streams[];
BEGIN
    FOR consumer IN
        SELECT p.name, p.version, coalesce(eventloom._passed(tenant, p.name, p.version), c.tenant_offset) AS exported,
               was.tenant_offset AS passed, was.open, e.tenant IS NOT NULL AS same_log
        FROM eventloom.projections p
        JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
        LEFT JOIN jsonb_to_recordset(before -> 'passed')
                  was (name text, version integer, tenant_offset bigint, event_id uuid, open eventloom.held_streams[])
               ON (was.name, was.version) = (p.name, p.version)
        LEFT JOIN eventloom.events e ON (e.tenant, e.tenant_offset, e.event_id) = (tenant, was.tenant_offset, was.event_id)
        WHERE p.handler IS NULL ORDER BY p.name, p.version
    LOOP
        IF consumer.same_log AND consumer.passed >= consumer.exported THEN
            PERFORM eventloom._set_place(tenant, consumer.name, consumer.version, consumer.passed, consumer.open);
            CONTINUE;
        END IF;
        open := eventloom._open_streams(tenant, consumer.name, consumer.version);
        PERFORM eventloom._set_place(tenant, consumer.name, consumer.version, consumer.exported, open);
        IF NOT consumer.same_log AND (consumer.passed IS NOT NULL OR before -> 'head' = '0')
           AND (consumer.exported < eventloom._head(tenant) OR cardinality(open) > 0) THEN
            RETURN NEXT format('consumer "%s" version %s goes on after offset %s of tenant "%s", and may have handled later events',
                               consumer.name, consumer.version,
                               (SELECT least(consumer.exported, min(h.tenant_offset - 1)) FROM unnest(open) h), tenant);
        END IF;
    END LOOP;
END
$$;
-- Loading an export into a new tenant.

CREATE OR REPLACE FUNCTION eventloom._refuse_export(cause text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE invalid_parameter_value USING
        MESSAGE = format('the export is refused: %s', cause), HINT = 'Load the whole of one export, unchanged, into an empty table.';
END
$$;

-- Compares an export with its own trailer, and returns its header with the trailer's
-- counts and checksum. The query selects its records.
CREATE OR REPLACE FUNCTION eventloom._verify_export(query text) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    counts jsonb;
    total bigint;
    checksum numeric;
    header jsonb;
    trailer jsonb;
    kind text;
    stated jsonb;
BEGIN
    -- No GROUP BY: the planner cannot know that there are few kinds, and may sort the whole export.
    EXECUTE format($query$
        SELECT jsonb_build_object(%s),
               count(*), sum(eventloom._digest(r)) FILTER (WHERE kind <> 'trailer'),
               min(r::text) FILTER (WHERE kind = 'header'), min(r::text) FILTER (WHERE kind = 'trailer')
        FROM (SELECT r, r ->> 'kind' AS kind FROM (%s) s (r) OFFSET 0) records$query$,
        (SELECT string_agg(format('%1$L, count(*) FILTER (WHERE kind = %1$L)', k), ', ')
         FROM unnest('{header, trailer, row}' || eventloom._record_kinds()) k), query)
    INTO counts, total, checksum, header, trailer;

    IF header IS NULL THEN
        PERFORM eventloom._refuse_export('it has no header');
    ELSIF (header -> 'format' IN ('1', '2')) IS NOT TRUE THEN
        PERFORM eventloom._refuse_export('its format is not 1 or 2, the ones that this release knows');
    ELSIF header -> 'format' = '1' AND header ?| '{tables, projections, grants, router_grants, redactions}'
          OR jsonb_typeof(header -> 'tables') <> 'object' OR (header ? 'tables') <> (header ? 'projections')
          OR EXISTS (SELECT FROM unnest('{projections, grants, router_grants, redactions}'::text[]) k
                     WHERE jsonb_typeof(header -> k) <> 'array') THEN
        PERFORM eventloom._refuse_export('its header is malformed');
    ELSIF trailer IS NULL THEN
        PERFORM eventloom._refuse_export('it has no trailer, so it is truncated');
    ELSIF counts -> 'header' <> '1' OR counts -> 'trailer' <> '1' THEN
        PERFORM eventloom._refuse_export('it has several headers or trailers, so it is repeated or mixed with another');
    ELSIF total > (SELECT sum(c.value::bigint) FROM jsonb_each(counts) c) OR counts -> 'row' <> '0' AND NOT header ? 'tables' THEN
        PERFORM eventloom._refuse_export('it has rows that are not export records');
    END IF;
    FOREACH kind IN ARRAY eventloom._record_kinds() || '{row}' LOOP
        -- An earlier release's trailer does not count the kinds that it did not know.
        stated := coalesce(trailer -> 'counts' -> kind, '0');
        IF stated IS DISTINCT FROM counts -> kind THEN
            PERFORM eventloom._refuse_export(format('it has %s %s records and its trailer counts %s, so it is %s',
                counts -> kind, kind, left(stated::text, 20),
                CASE WHEN counts -> kind > stated THEN 'partly repeated' ELSE 'truncated' END));
        END IF;
    END LOOP;
    IF trailer ->> 'checksum' IS DISTINCT FROM checksum::text THEN
        PERFORM eventloom._refuse_export('its checksum does not match, so it has been edited');
    END IF;
    RETURN header || jsonb_build_object('counts', trailer -> 'counts', 'checksum', checksum::text);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._begin_import(tenant text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._require_read_committed('import_tenant');
    SELECT eventloom._receive_tenant(tenant, 'provisioning', 'import_tenant')
$$;

-- What is wrong with the log that an import has stored, or NULL. Each event by itself has been validated.
CREATE OR REPLACE FUNCTION eventloom._log_fault(tenant text, events jsonb) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    start eventloom.log_starts := (SELECT s FROM eventloom.log_starts s WHERE s.tenant = tenant);
    stored bigint;
    sound boolean;
BEGIN
    IF start.archived_through <> 0 OR start.removed_events NOT BETWEEN 1 AND start.last_removed OR array_position(start.removed_types, NULL) > 0
       OR start.last_removed > 2 ^ 62 OR EXISTS (SELECT FROM eventloom.events e WHERE (e.tenant, e.tenant_offset) = (tenant, start.last_removed))
       OR (SELECT (sum(r.stream_version), max(r.tenant_offset)) IS DISTINCT FROM (start.removed_events, start.last_removed)
                  OR NOT bool_and(r.stream_version BETWEEN 1 AND r.tenant_offset AND octet_length(r.stream) BETWEEN 1 AND 512
                                  AND r.type = eventloom._ending(r.type) AND isfinite(r.recorded_at))
           FROM eventloom.removed_streams r WHERE r.tenant = tenant) THEN
        RETURN 'its record of removed events is malformed';
    END IF;

    SELECT count(*), bool_and(e.sound) INTO stored, sound
    FROM (SELECT e.append_position = 1 OR e.tenant_offset - 1 > lag(e.tenant_offset, 1, 0) OVER log
                 OR e.append_position - 1 = lag(e.append_position, 1, 0) OVER log
                    AND e.append_id IS NOT DISTINCT FROM lag(e.append_id) OVER log AS sound
          FROM eventloom.events e WHERE e.tenant = tenant WINDOW log AS (ORDER BY e.tenant_offset)) e;
    IF stored + coalesce(start.removed_events, 0) <> eventloom._head(tenant) OR to_jsonb(stored) <> events THEN
        RETURN 'its offsets have a gap';
    ELSIF NOT sound THEN
        RETURN 'the positions or ids of an append are malformed';
    END IF;

    RETURN (SELECT e.fault FROM (
        SELECT CASE
            WHEN e.stream_version <> coalesce(r.stream_version, 0) + row_number() OVER stream
                 OR e.tenant_offset <= lag(e.tenant_offset, 1, r.tenant_offset) OVER stream
                THEN 'a stream''s versions have a gap, or are not in the order of their offsets'
            WHEN r.type = '$erased' OR r.type = '$closed' AND e.type <> '$erased' OR e.type = '$closed' AND lead(e.type) OVER stream <> '$erased'
                 OR e.type = '$erased' AND (e.stream_version = 1 OR lead(e.type) OVER stream IS NOT NULL)
                THEN 'the end of a stream is malformed'
            WHEN (e.data IS NULL) <> lead(e.data IS NULL OR e.type = '$erased', 1, false) OVER stream
                THEN 'the erasure of a stream is malformed'
            END AS fault
        FROM eventloom.events e LEFT JOIN eventloom.removed_streams r ON (r.tenant, r.stream) = (tenant, e.stream) WHERE e.tenant = tenant
        WINDOW stream AS (PARTITION BY e.stream ORDER BY e.stream_version)) e
    WHERE e.fault IS NOT NULL LIMIT 1);
END
$$;

-- The same for the rows that refer to the log.
CREATE OR REPLACE FUNCTION eventloom._reference_fault(tenant text, head bigint) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF EXISTS (SELECT FROM eventloom.checkpoints c
               WHERE c.tenant = tenant
                 AND (c.tenant_offset NOT BETWEEN 0 AND head OR c.failed_offset NOT BETWEEN 1 AND head
                      OR octet_length(c.name) NOT BETWEEN 1 AND 256 OR least(c.version, c.attempts, c.token) < 0
                      OR NOT isfinite(c.claimed_at) OR NOT isfinite(c.lease_until))) THEN
        RETURN 'it has a malformed checkpoint, or one beyond its events';
    ELSIF EXISTS (SELECT FROM eventloom.snapshots s
                  WHERE s.tenant = tenant AND (s.stream_version NOT BETWEEN 1 AND eventloom._version(tenant, s.stream)
                                               OR eventloom._is_erased(tenant, s.stream) OR NOT isfinite(s.saved_at))) THEN
        RETURN 'it has a snapshot beyond its events, of an erased stream, or with a malformed time';
    ELSIF EXISTS (SELECT FROM (SELECT p.*, lag(p.positions[cardinality(p.positions)]) OVER batches AS position_before,
                                      lag(p.first_offset::numeric + cardinality(p.positions), 1, 1) OVER batches AS free_offset
                               FROM eventloom.imported_positions p WHERE p.tenant = tenant
                               WINDOW batches AS (ORDER BY p.first_position)) p
                  WHERE p.first_offset NOT BETWEEN p.free_offset AND head - cardinality(p.positions) + 1
                     OR p.first_position <= p.position_before
                     OR p.positions <> ARRAY(SELECT DISTINCT n FROM unnest(p.positions) n WHERE n IS NOT NULL ORDER BY n)) THEN
        RETURN 'its old positions are malformed, or beyond its events';
    END IF;
    RETURN NULL;
END
$$;

-- Whether every value of one type, named as by format_type, reads as the same value of another.
CREATE OR REPLACE FUNCTION eventloom._type_fits(was text, is_now text) RETURNS boolean
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT was = is_now
        OR array_position(integers, was) < array_position(integers, is_now)
        OR was ~ '^(text|character varying(\(\d+\))?)$' AND is_now IN ('text', 'character varying')
        OR old[1] = new[1] AND new[2]::integer - coalesce(new[3]::integer, 0) >= old[2]::integer - coalesce(old[3]::integer, 0)
           AND coalesce(new[3]::integer >= old[3]::integer, true)
        OR old[1] = 'numeric' AND is_now = 'numeric'
    FROM (VALUES ('{smallint, integer, bigint, numeric}'::text[], '^(character varying|numeric)\((\d{1,8})(?:,(\d{1,4}))?\)$'))
         v (integers, sized), regexp_match(was, sized) old, regexp_match(is_now, sized) new
$$;

-- Stores row records. A table may have gained columns since the export; they get their defaults.
CREATE OR REPLACE FUNCTION eventloom._load_rows(tenant text, header jsonb, records jsonb[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    batch record;
    target record;
    columns name[];
    difference text;
    key text;
    detail text;
BEGIN
    FOR batch IN SELECT r ->> 'table' AS name, header -> 'tables' -> (r ->> 'table') AS described, array_agg(r ->> 'values') AS rows,
                        bool_and(coalesce(starts_with(r ->> 'values', '('), false)) AS sound
                 FROM unnest(records) r GROUP BY r ->> 'table'
    LOOP
        IF NOT batch.sound OR jsonb_typeof(batch.described -> 'columns') IS DISTINCT FROM 'array' THEN
            PERFORM eventloom._refuse_export('a row is malformed, or of a table that the header does not describe');
        END IF;
        columns := ARRAY(SELECT jsonb_array_elements_text(batch.described -> 'columns'));
        SELECT * INTO target FROM eventloom._row_tables t WHERE t.name = batch.name;
        IF NOT FOUND THEN
            difference := 'there is no such protected table';
        ELSE
            SELECT min(CASE WHEN c = target.tenant_column THEN format('"%s" is its tenant column', c)
                            ELSE format('its column "%s" is %s, and was %s', c, coalesce(target.shape ->> c, 'missing'),
                                        batch.described -> 'types' ->> c) END)
            INTO difference FROM unnest(columns) c
            WHERE c = target.tenant_column OR eventloom._type_fits(batch.described -> 'types' ->> c, target.shape ->> c) IS NOT TRUE;
        END IF;
        IF difference IS NOT NULL THEN
            RAISE SQLSTATE 'LM009' USING
                MESSAGE = format('the export''s rows of %s do not fit this database: %s', batch.name, difference),
                HINT = 'Load the export into a database that has the schema of its time, migrate that, and export again.';
        END IF;

        IF target.tenant_column = ANY (target.columns) THEN
            batch.rows := ARRAY(SELECT left(ROW(tenant)::text, -1) || CASE columns WHEN '{}' THEN '' ELSE ',' END || substr(r, 2)
                                FROM unnest(batch.rows) r);
            columns := target.tenant_column || columns;
        END IF;
        BEGIN
            PERFORM eventloom._write_rows(tenant, target.relation, columns, batch.rows);
        EXCEPTION WHEN data_exception OR integrity_constraint_violation THEN
            GET STACKED DIAGNOSTICS key = CONSTRAINT_NAME, detail = PG_EXCEPTION_DETAIL;
            RAISE USING ERRCODE = SQLSTATE, CONSTRAINT = key, DETAIL = detail,
                MESSAGE = format('the export''s rows of %s cannot be loaded: %s', batch.name, SQLERRM),
                HINT = CASE WHEN SQLSTATE IN ('23505', '23P01')
                            THEN 'If the key leaves out the tenant, another tenant may hold the value. Use another database, or free it.'
                            ELSE 'Give the table the labels, partitions and constraints that it had at the export, and call again.' END;
        END;
    END LOOP;
END
$$;

-- The protected tables in which the tenant has rows.
CREATE OR REPLACE FUNCTION eventloom._row_counts(tenant text, tables regclass[]) RETURNS TABLE (relation regclass, rows bigint)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT t, n::bigint FROM unnest(tables) t, eventloom._select_rows(tenant, t, 'count(*)') n WHERE n <> '0'
$$;

CREATE OR REPLACE FUNCTION eventloom._exported_tables(header jsonb) RETURNS regclass[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT ARRAY(SELECT t.relation FROM eventloom._row_tables t WHERE header -> 'tables' ? t.name ORDER BY t.name)
$$;

-- The mode that a projection had at the export, if that has its read model; else NULL.
CREATE OR REPLACE FUNCTION eventloom._exported_mode(header jsonb, name text, version integer) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT min(p ->> 'mode') FROM jsonb_array_elements(header -> 'projections') p
    WHERE p @> jsonb_build_object('name', name, 'version', version)
$$;

-- A tenant may write rows while it is provisioning, and an export's must not be mixed with those.
CREATE OR REPLACE FUNCTION eventloom._require_no_rows(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    tables text := (SELECT string_agg(c.relation::text, ', ') FROM eventloom._row_counts(tenant, eventloom._exported_tables(header)) c);
BEGIN
    IF tables IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is here already: it has rows in %s', tenant, tables),
            HINT = 'Use another name, or call eventloom.restore_tenant().';
    END IF;
END
$$;

-- Grants the tenant to the roles of these names and, if `replacing`, to no others. Returns warnings.
CREATE OR REPLACE FUNCTION eventloom._load_grants(tenant text, roles jsonb, replacing boolean) RETURNS SETOF text
    LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    had jsonb := eventloom._grantees(tenant);
BEGIN
    PERFORM eventloom.revoke_tenant(tenant, r.oid::regrole) FROM pg_roles r WHERE replacing AND had ? r.rolname AND NOT roles ? r.rolname;
    PERFORM eventloom.grant_tenant(tenant, r.oid::regrole) FROM pg_roles r WHERE roles ? r.rolname;
    RETURN QUERY
    SELECT format(CASE WHEN r.oid IS NULL THEN 'role "%s" does not exist here, and gets no grant for tenant "%s"'
                       WHEN replacing THEN 'role "%s" has a grant for tenant "%s" again'
                       ELSE 'role "%s" gets a grant for tenant "%s" from the export, ' || g.concern END, n, tenant)
    FROM jsonb_array_elements_text(roles) n LEFT JOIN pg_roles r ON r.rolname = n,
    LATERAL (SELECT nullif(concat_ws(', ',
        (SELECT 'though one was revoked from it' FROM eventloom.audit a
         WHERE a.action = 'revoke_tenant' AND a.detail -> 'role' = to_jsonb(r.oid::regrole) LIMIT 1),
        (SELECT 'and now has several tenants, so it must name one' FROM eventloom.tenant_grants o
         WHERE o.role = r.oid AND o.tenant <> tenant LIMIT 1)), '')) g (concern)
    WHERE r.oid IS NULL OR NOT had ? n AND (replacing OR g.concern IS NOT NULL);
END
$$;

-- Anyone can compute a checksum, so what was stored is held to the store's promises too.
CREATE OR REPLACE FUNCTION eventloom._end_load(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    head bigint := eventloom._head(tenant);
    fault text := coalesce(eventloom._log_fault(tenant, header -> 'counts' -> 'event'), eventloom._reference_fault(tenant, head),
                           eventloom._place_fault(tenant, head), eventloom._timer_fault(tenant),
                           CASE WHEN header -> 'removed_events' IS DISTINCT FROM
                                     (SELECT to_jsonb(s.removed_events) FROM eventloom.log_starts s WHERE s.tenant = tenant)
                                THEN 'its header miscounts the removed events' END);
BEGIN
    IF fault IS NOT NULL THEN
        PERFORM eventloom._refuse_export(fault);
    END IF;
    PERFORM eventloom._learn_redactions(tenant, header -> 'redactions');
    PERFORM eventloom._continue_late_projections(tenant, header);
    PERFORM eventloom._start_late_projections(tenant, header);
    IF NOT header ? 'tables' THEN
        RETURN;
    END IF;
    PERFORM eventloom._check_references(tenant);
    PERFORM eventloom._advance_sequences(tenant);
    PERFORM eventloom._advance_sequence(s.sequence, (header -> 'tables' -> s.name -> 'sequences' ->> s.column_name)::bigint)
    FROM eventloom._row_sequences s;

    -- The model of a projection that was inline has every event.
    PERFORM eventloom._check_triggers('eventloom.checkpoints', 'INSERT, UPDATE');
    INSERT INTO eventloom.checkpoints (tenant, name, version, tenant_offset)
    SELECT tenant, p.name, p.version, head FROM eventloom.projections p
    WHERE p.mode = 'async' AND eventloom._exported_mode(header, p.name, p.version) = 'inline'
    ON CONFLICT ON CONSTRAINT checkpoints_pkey DO UPDATE SET tenant_offset = head;
END
$$;

-- What the audit keeps of a header.
CREATE OR REPLACE FUNCTION eventloom._export_summary(header jsonb) RETURNS jsonb
    LANGUAGE sql IMMUTABLE RETURN header - '{kind, tables, projections, redactions}'::text[];

-- Warnings for the handlers whose tables an export with rows does not match. Each is tried on its last 1,000 events.
CREATE OR REPLACE FUNCTION eventloom._unmatched_models(tenant text, header jsonb) RETURNS text[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    exported regclass[] := eventloom._exported_tables(header);
    warnings text[] := '{}'::text[];
    model record;
    tables text;
BEGIN
    -- Handlers may append only to an active tenant.
    PERFORM eventloom._pass_through_state(tenant, 'active');
    FOR model IN SELECT h.name, h.version, eventloom._type_names(h.types) AS types, m.mode,
                        CASE WHEN m.mode IS NULL THEN eventloom._head(tenant) ELSE h.reached END AS up_to
                 FROM eventloom._handled(tenant) h, eventloom._exported_mode(header, h.name, h.version) m (mode)
    LOOP
        SELECT string_agg(t::text, ', ') INTO tables
        FROM unnest(eventloom._handler_writes(tenant, model.name, model.version, coalesce((
            SELECT e.tenant_offset FROM eventloom.events e
            WHERE e.tenant = tenant AND e.tenant_offset <= model.up_to AND coalesce(e.type = ANY (model.types), true)
            ORDER BY e.tenant_offset DESC OFFSET 1000 LIMIT 1), 0), model.up_to)) t
        WHERE CASE WHEN model.mode IS NOT NULL THEN t <> ALL (exported)
                   WHEN t = ANY (exported) THEN EXISTS (SELECT FROM eventloom._row_counts(tenant, ARRAY[t])) END;
        IF tables IS NOT NULL THEN
            warnings := warnings || format('projection "%s" version %s writes to %s, %s: rebuild that for tenant "%s"',
                model.name, model.version, tables,
                CASE WHEN model.mode IS NULL THEN 'whose exported rows it did not make' ELSE 'which the export lacks' END, tenant);
        END IF;
    END LOOP;
    RAISE SQLSTATE 'P0U00';
EXCEPTION WHEN SQLSTATE 'P0U00' THEN
    RETURN warnings;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._end_import(tenant text, header jsonb) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head bigint := eventloom._head(tenant);
    unbuilt text;
    warning text;
BEGIN
    PERFORM eventloom._end_load(tenant, header);
    SELECT string_agg(format('"%s" version %s', p.name, p.version), ', ' ORDER BY p.name, p.version) INTO unbuilt
    FROM eventloom.projections p
    WHERE p.mode = 'inline' AND eventloom._exported_mode(header, p.name, p.version) IS DISTINCT FROM 'inline';
    IF head > 0 AND NOT header ? 'tables' AND EXISTS (SELECT FROM eventloom.projections p WHERE p.handler IS NOT NULL) THEN
        RAISE WARNING 'an import fills no read model: replay the projections of tenant "%"', tenant;
    ELSIF head > 0 AND unbuilt IS NOT NULL THEN
        RAISE WARNING 'the export lacks the read models of %: rebuild them for tenant "%"', unbuilt, tenant;
    END IF;
    FOR warning IN SELECT unnest(eventloom._unmatched_models(tenant, header)) WHERE head > 0 AND header ? 'tables'
                   UNION ALL
                   SELECT eventloom._load_grants(tenant, header -> 'grants', replacing => false)
    LOOP
        RAISE WARNING '%', warning;
    END LOOP;
    PERFORM eventloom._audit('import_tenant', tenant, eventloom._export_summary(header));
    RETURN head;
END
$$;

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE FUNCTION eventloom.import_tenant(tenant text, source regclass) RETURNS bigint
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_import_tenant';
COMMENT ON FUNCTION eventloom.import_tenant IS
    'Loads an export into a new tenant, which stays in provisioning. Returns the number of events.';
-- The erasures that a restore repeats. The audit is their record, because it outlasts the log.

-- It reads the detail through the whole row, because a view would bar every change to a column that it names.
CREATE OR REPLACE VIEW eventloom._erasures WITH (security_invoker) AS
SELECT a.tenant, (d.detail ->> 'stream') COLLATE "C" AS stream, coalesce((d.detail ->> 'erased_at')::timestamptz, a.acted_at) AS erased_at
FROM eventloom.audit a, LATERAL (SELECT to_jsonb(a) -> 'detail') d (detail) WHERE a.action = 'erase_stream' AND d.detail ? 'stream';

-- Adds erasures that are known from elsewhere: an array of {"stream", "erased_at"}.
CREATE OR REPLACE FUNCTION eventloom._learn_erasures(tenant text, erasures jsonb) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET jit = off AS $$
    SELECT eventloom._audit('erase_stream', tenant, to_jsonb(new) || '{"reason": "noted by restore_tenant", "events": 0}')
    FROM (SELECT e.stream, max(e.erased_at) AS erased_at
          FROM jsonb_to_recordset(erasures) e (stream text, erased_at timestamptz) GROUP BY e.stream) new
    LEFT JOIN (SELECT e.stream, max(e.erased_at) AS erased_at FROM eventloom._erasures e
               WHERE e.tenant = _learn_erasures.tenant GROUP BY e.stream) known USING (stream)
    WHERE (known.erased_at >= new.erased_at) IS NOT TRUE
$$;

-- An imported log has erasures that were audited elsewhere. Those of the exported tenant apply under any name.
CREATE OR REPLACE FUNCTION eventloom._note_erasures(tenant text, exported text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT eventloom._learn_erasures(_note_erasures.tenant, jsonb_agg(e))
    FROM (SELECT e.stream, e.recorded_at AS erased_at FROM eventloom._erased_streams e
          WHERE e.tenant = ANY (ARRAY[_note_erasures.tenant, exported])
          UNION ALL
          SELECT e.stream, e.erased_at FROM eventloom._erasures e WHERE e.tenant = exported AND exported <> _note_erasures.tenant) e
$$;

-- The streams of the loaded log that have been erased, but not in it. The time of the export cannot decide that alone:
-- an erasure may have begun before it and committed after. Only one that also precedes the stream was of another stream.
CREATE OR REPLACE FUNCTION eventloom._erasures_to_repeat(tenant text, exported_at timestamptz) RETURNS text[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT ARRAY(SELECT DISTINCT x.stream FROM eventloom._erasures x
                 LEFT JOIN eventloom.events e ON (e.tenant, e.stream, e.stream_version) = (x.tenant, x.stream, 1)
                 LEFT JOIN eventloom.removed_streams r ON (r.tenant, r.stream) = (x.tenant, x.stream)
                 WHERE x.tenant = _erasures_to_repeat.tenant AND coalesce(e.recorded_at, r.recorded_at) IS NOT NULL
                   AND x.erased_at >= least(exported_at, e.recorded_at, r.recorded_at) AND NOT eventloom._is_erased(x.tenant, x.stream)
                 ORDER BY 1)
$$;

-- An exported timer may be for a stream that has since been begun and erased, and so is not in the loaded log.
CREATE OR REPLACE FUNCTION eventloom._drop_erased_timers(tenant text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    DELETE FROM eventloom.timers t USING eventloom._erasures x
    WHERE (t.tenant, x.tenant, x.stream) = ($1, $1, t.stream) AND x.erased_at >= t.scheduled_at
$$;

-- For each captured table, the expression that names a row's stream as capture.c does.
CREATE OR REPLACE VIEW eventloom._captured_streams WITH (security_invoker) AS
SELECT k.relation::regclass AS relation, p.prefix,
       format(CASE cardinality(k.key) WHEN 1 THEN '(%L || (to_jsonb(%s) #>> ''{}''))' ELSE '(%L || jsonb_build_array(%s)::text)' END,
              p.prefix, (SELECT string_agg(quote_ident(c), ', ' ORDER BY n) FROM unnest(k.key) WITH ORDINALITY list (c, n))) AS stream
FROM eventloom._captures k JOIN pg_trigger t ON (t.tgrelid, t.tgname) = (k.relation, k.tgname),
LATERAL (SELECT convert_from(substr(t.tgargs, 1, position('\x00'::bytea IN t.tgargs) - 1), getdatabaseencoding())) p (prefix)
WHERE NOT k.inherited;

-- After an erasure, a captured row is anonymized or deleted without an event, so only the table knows.
-- Returns the erased streams of the captured tables that the export replaces, and their present rows by table.
CREATE OR REPLACE FUNCTION eventloom._erased_rows(tenant text, header jsonb) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT jsonb_object_agg(t.name, jsonb_build_object('streams', erased.streams, 'rows', ARRAY(
        SELECT r::jsonb FROM eventloom._select_rows(tenant, t.relation, format(
            'CASE WHEN %1$s = ANY (%2$L::text[]) THEN jsonb_build_array(%1$s, ROW(%3$s)::text) END', c.stream, erased.streams,
            (SELECT string_agg(quote_ident(name), ', ' ORDER BY n) FROM unnest(t.columns) WITH ORDINALITY list (name, n)))) r
        WHERE r IS NOT NULL)))
    FROM eventloom._captured_streams c JOIN eventloom._row_tables t USING (relation),
    LATERAL (SELECT array_agg(e.stream) FROM eventloom._erased_streams e
             WHERE e.tenant = _erased_rows.tenant AND starts_with(e.stream, c.prefix)) erased (streams)
    WHERE header -> 'tables' ? t.name AND erased.streams IS NOT NULL
$$;

-- A row that is older than its table's capture may be in the export without an event. If its stream has been erased
-- since, this gives the stream one blank event, so that it can be erased again. Returns those streams.
CREATE OR REPLACE FUNCTION eventloom._open_erased_streams(tenant text, header jsonb, present jsonb) RETURNS text[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    head bigint := eventloom._head(tenant);
    streams text[] := ARRAY(
        SELECT DISTINCT s FROM eventloom._captured_streams c JOIN eventloom._row_tables t USING (relation),
        LATERAL (SELECT array_agg(x.stream) FROM eventloom._erasures x
                 WHERE x.tenant = tenant AND starts_with(x.stream, c.prefix)
                   AND (x.erased_at >= (header ->> 'exported_at')::timestamptz OR present -> t.name -> 'streams' ? x.stream)
                   AND eventloom._version(tenant, x.stream) = 0
                 HAVING count(*) > 0 AND header -> 'tables' ? t.name) erased (streams),
        eventloom._select_rows(tenant, t.relation, format('CASE WHEN %1$s = ANY (%2$L::text[]) THEN %1$s END', c.stream, erased.streams)) s
        WHERE s IS NOT NULL ORDER BY s);
BEGIN
    IF streams <> '{}' THEN
        PERFORM eventloom._pass_through_state(tenant, 'provisioning');
        PERFORM eventloom._store_records(tenant, ARRAY(
            SELECT jsonb_build_object('kind', 'event', 'tenant_offset', head + n, 'stream', s, 'stream_version', 1,
                                      'event_id', gen_random_uuid(), 'type', 'RowUpdated', 'erased', true, 'metadata', '{}'::jsonb,
                                      'tags', '[]'::jsonb, 'append_id', NULL, 'append_position', 1, 'recorded_at', clock_timestamp())
            FROM unnest(streams) WITH ORDINALITY list (s, n)));
        PERFORM eventloom._pass_through_state(tenant, 'active');
    END IF;
    RETURN streams;
END
$$;

-- Deletes the rows of these streams from a captured table, with all that a deletion sets off, or as a replica would.
CREATE OR REPLACE FUNCTION eventloom._delete_captured(tenant text, relation regclass, streams text[], quietly boolean) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET session_replication_role = origin SET client_min_messages = error
    SET TimeZone = 'UTC' SET DateStyle = 'ISO' SET IntervalStyle = postgres SET extra_float_digits = 1 SET bytea_output = hex AS $$
BEGIN
    PERFORM set_config('session_replication_role', 'replica', true) WHERE quietly;
    RETURN eventloom._execute_as_owner(relation, tenant, format('DELETE FROM %s WHERE %s AND %s = ANY (%L::text[])',
        eventloom._row_source(relation), eventloom._row_condition(relation),
        (SELECT c.stream FROM eventloom._captured_streams c WHERE c.relation = _delete_captured.relation), streams));
END
$$;

-- The same with its cascades. If a foreign key forbids it, the error names the stream.
CREATE OR REPLACE FUNCTION eventloom._delete_erased(tenant text, relation regclass, streams text[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    half integer := cardinality(streams) / 2;
    key text;
BEGIN
    PERFORM eventloom._delete_captured(tenant, relation, streams,
                                       quietly => NOT EXISTS (SELECT FROM pg_constraint k WHERE k.confrelid = relation));
EXCEPTION WHEN foreign_key_violation OR restrict_violation THEN
    IF half > 0 THEN
        PERFORM eventloom._delete_erased(tenant, relation, streams[:half]), eventloom._delete_erased(tenant, relation, streams[half + 1:]);
        RETURN;
    END IF;
    GET STACKED DIAGNOSTICS key = CONSTRAINT_NAME;
    RAISE foreign_key_violation USING CONSTRAINT = key, DETAIL = SQLERRM,
        MESSAGE = format('tenant "%s" cannot be restored: the row of erased stream "%s" must leave %s, and constraint "%s" keeps it',
                         tenant, streams[1], relation, key),
        HINT = 'Say what becomes of the rows that refer to it: give the key ON DELETE CASCADE or SET NULL for the restore.';
END
$$;

-- Makes the captured rows of erased streams what they were before the restore. Where that is not known, they go.
CREATE OR REPLACE FUNCTION eventloom._erase_captured_rows(tenant text, header jsonb, repeated text[], present jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    captured record;
    streams text[];
    kept text[];
    rows text[];
BEGIN
    FOR captured IN SELECT t.relation, t.name, t.columns, c.prefix
                    FROM eventloom._captured_streams c JOIN eventloom._row_tables t USING (relation)
                    WHERE header -> 'tables' ? t.name ORDER BY t.name
    LOOP
        streams := ARRAY(SELECT s FROM unnest(repeated) s WHERE starts_with(s, captured.prefix)
                         UNION
                         SELECT s FROM jsonb_array_elements_text(present -> captured.name -> 'streams') s
                         WHERE eventloom._is_erased(tenant, s));
        CONTINUE WHEN streams = '{}';

        -- A present row takes the place of the exported one, so what refers to that stays.
        SELECT array_agg(r ->> 0), array_agg(r ->> 1) INTO kept, rows
        FROM jsonb_array_elements(present -> captured.name -> 'rows') r JOIN unnest(streams) s ON s = r ->> 0;
        IF kept IS NOT NULL THEN
            PERFORM eventloom._delete_captured(tenant, captured.relation, kept, quietly => true);
            PERFORM eventloom._write_rows(tenant, captured.relation, captured.columns, rows);
        END IF;
        PERFORM eventloom._make_constraints_immediate();
        PERFORM eventloom._delete_erased(tenant, captured.relation, ARRAY(SELECT unnest(streams) EXCEPT SELECT unnest(kept)));
    END LOOP;
END
$$;

-- The exported models have the removed values until their handlers hear of it, which must be before anyone can look.
CREATE OR REPLACE FUNCTION eventloom._hand_out_marks(tenant text, type text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    model record;
    head bigint;
BEGIN
    FOR model IN SELECT p.name, p.version, c.tenant_offset FROM eventloom.projections p
                 JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
                 WHERE p.mode = 'async' AND coalesce(type = ANY (p.types), true) AND c.tenant_offset > 0
                 ORDER BY p.name, p.version
    LOOP
        head := eventloom._head(tenant);
        PERFORM eventloom._rerun(tenant, model.name, model.version, model.tenant_offset, head, keep_appends => true);
        UPDATE eventloom.checkpoints c SET tenant_offset = head WHERE (c.tenant, c.name, c.version) = (tenant, model.name, model.version);
    END LOOP;
END
$$;

-- Returns warnings.
CREATE OR REPLACE FUNCTION eventloom._repeat_erasures(tenant text, header jsonb, streams text[], present jsonb) RETURNS SETOF text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    PERFORM eventloom.erase_stream(tenant, s, 'repeated by restore_tenant') FROM unnest(streams) s;
    PERFORM eventloom._erase_captured_rows(tenant, header, streams, present);
    IF streams <> '{}' AND header ? 'tables' THEN
        PERFORM eventloom._hand_out_marks(tenant, '$erased');
        RETURN NEXT format('%s erasures were repeated in tenant "%s": remove again what the application itself had removed for them',
                           cardinality(streams), tenant);
    END IF;
END
$$;
-- The read models that a restore must rebuild, because the export lacks them.
--
-- Nothing declares which tables a handler writes. So a trial, which is rolled back, empties the tables that the export
-- lacks and runs the handlers over the present log. A table that gets its rows back is a read model. One that gets none
-- is the application's, and is left alone. Anything else would lose rows or invent them, and is refused.

-- Takes back what a handler has just appended: the log has its answers to these events already.
CREATE OR REPLACE FUNCTION eventloom._cut_log(tenant text, head bigint) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF eventloom._head(tenant) > head THEN
        DELETE FROM eventloom.snapshots s USING eventloom.events e
        WHERE (s.tenant, s.stream, s.stream_version) = (tenant, e.stream, e.stream_version) AND e.tenant = tenant AND e.tenant_offset > head;
        DELETE FROM eventloom.event_tags t WHERE t.tenant = tenant AND t.tenant_offset > head;
        DELETE FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > head;
    END IF;
END
$$;

-- Gives a handler a stretch of the log. An event that an administrator has skipped may fail again.
-- The setting undoes the restore's own, which is not for the handler's plans.
CREATE OR REPLACE FUNCTION eventloom._rerun(
    tenant text, name text, version integer, after bigint, up_to bigint, keep_appends boolean
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
    SET enable_seqscan = on AS $$
#variable_conflict use_variable
DECLARE
    skipped bigint;
    context text;
BEGIN
    PERFORM eventloom._make_constraints_immediate();
    BEGIN
        FOR skipped IN SELECT DISTINCT coalesce(a.detail ->> 'checkpoint', a.detail ->> 'tenant_offset')::bigint FROM eventloom.audit a
                       WHERE a.tenant = tenant AND a.action IN ('skip_event', 'skip_parked')
                         AND a.detail @> jsonb_build_object('name', name, 'version', version) ORDER BY 1
        LOOP
            CONTINUE WHEN skipped <= after OR skipped > up_to;
            PERFORM eventloom._run_handler(tenant, name, version, after, skipped - 1, keep_appends);
            after := skipped;
            BEGIN
                PERFORM eventloom._run_handler(tenant, name, version, skipped - 1, skipped, keep_appends);
            EXCEPTION WHEN transaction_rollback OR lock_not_available THEN
                RAISE;
            WHEN OTHERS THEN
                NULL;
            END;
        END LOOP;
        PERFORM eventloom._run_handler(tenant, name, version, after, up_to, keep_appends);
    EXCEPTION WHEN transaction_rollback OR lock_not_available THEN
        RAISE;
    WHEN OTHERS THEN
        GET STACKED DIAGNOSTICS context = PG_EXCEPTION_CONTEXT;
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be restored: projection "%s" version %s fails with SQLSTATE %s%s', tenant, name,
                             version, SQLSTATE, substring(context FROM ', at offsets? \d+(?: to \d+)?')),
            DETAIL = SQLERRM, HINT = 'Correct its handler, or drop the projection.';
    END;
END
$$;

-- Runs the handlers whose models the export lacks, as far as their checkpoints.
CREATE OR REPLACE FUNCTION eventloom._rerun_unexported(tenant text, header jsonb) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._rerun(_rerun_unexported.tenant, p.name, p.version, 0,
                            CASE p.mode WHEN 'inline' THEN eventloom._head(_rerun_unexported.tenant) ELSE c.tenant_offset END, false)
    FROM eventloom.projections p
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (_rerun_unexported.tenant, p.name, p.version)
    WHERE p.handler IS NOT NULL AND eventloom._exported_mode(header, p.name, p.version) IS NULL
    ORDER BY p.mode DESC, p.name, p.version
$$;

CREATE OR REPLACE FUNCTION eventloom._refuse_writes(tenant text, tables regclass[]) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._refuse_restore(tenant,
               format('a handler writes to %s, whose rows neither the export nor the log can bring back', array_to_string(tables, ', ')),
               'If the table is unprotected, protect it, so that it can be rebuilt. Or drop the projection, restore, and build its tables again.')
    WHERE tables <> '{}'
$$;

-- A table that was not emptied would get the effects of old events a second time.
CREATE OR REPLACE FUNCTION eventloom._require_writes_within(tenant text, writable regclass[]) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._refuse_writes(tenant, ARRAY(SELECT t FROM unnest(eventloom._written_tables()) t WHERE t <> ALL (writable)))
$$;

-- An export's rows and projections count only together. Returns the header without the projections that write a table
-- which it lacks, and without the tables that a projection writes which it lacks, so that all of these are rebuilt.
-- The two logs are taken to be the same up to offset `shared`.
CREATE OR REPLACE FUNCTION eventloom._usable_header(tenant text, header jsonb, shared bigint) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    writes jsonb := '{}'::jsonb;  -- by projection, and the start of its trial
    previous jsonb;
    model record;
    is_exported boolean;
    after bigint;
    trial text;
    written regclass[];
BEGIN
    WHILE header IS DISTINCT FROM previous LOOP
        previous := header;
        FOR model IN SELECT * FROM eventloom._handled(tenant) LOOP
            is_exported := eventloom._exported_mode(header, model.name, model.version) IS NOT NULL;
            after := CASE WHEN is_exported THEN shared ELSE 0 END;
            trial := ROW(model.name, model.version, after)::text;
            IF NOT writes ? trial THEN
                writes := writes || jsonb_build_object(
                    trial, eventloom._handler_writes(tenant, model.name, model.version, after, model.reached)::oid[]);
            END IF;
            written := ARRAY(SELECT jsonb_array_elements_text(writes -> trial)::oid);
            PERFORM eventloom._refuse_writes(tenant, ARRAY(SELECT unnest(written) EXCEPT SELECT h.relation FROM eventloom._row_holders h));
            IF is_exported AND NOT written <@ eventloom._exported_tables(header) THEN
                header := jsonb_set(header, '{projections}', to_jsonb(ARRAY(
                    SELECT p FROM jsonb_array_elements(header -> 'projections') p
                    WHERE NOT p @> jsonb_build_object('name', model.name, 'version', model.version))));
            ELSIF NOT is_exported AND header ? 'tables' THEN
                header := jsonb_set(header, '{tables}',
                                    (header -> 'tables') - ARRAY(SELECT eventloom._row_table_name(t) FROM unnest(written) t));
            END IF;
        END LOOP;
    END LOOP;
    RETURN header;
END
$$;

-- The same question for the events of the loaded log that _usable_header has not tried. It is too late to rebuild.
-- `handled` is what _handled gave before the restore.
CREATE OR REPLACE FUNCTION eventloom._require_matching_models(tenant text, header jsonb, shared bigint, handled jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    exported regclass[] := eventloom._exported_tables(header);
    model record;
    written regclass[];
    filled text;
BEGIN
    FOR model IN SELECT h.name, h.version, h.reached, least(coalesce(was.reached, 0), shared) AS had,
                        eventloom._exported_mode(header, h.name, h.version) IS NOT NULL AS is_exported,
                        -- It had not begun at the export, whose rows are those of a version that is gone.
                        h.reached = 0 AND EXISTS (
                            SELECT p -> 'version' FROM jsonb_array_elements(header -> 'projections') p WHERE p ->> 'name' = h.name
                            EXCEPT SELECT to_jsonb(p.version) FROM eventloom.projections p WHERE p.name = h.name) AS took_over
                 FROM eventloom._handled(tenant) h
                 LEFT JOIN jsonb_to_recordset(handled) was (name text, version integer, reached bigint) USING (name, version)
    LOOP
        IF model.is_exported THEN
            written := eventloom._handler_writes(tenant, model.name, model.version,
                                                 least(model.had, model.reached), greatest(model.had, model.reached));
            PERFORM eventloom._refuse_writes(tenant, ARRAY(SELECT unnest(written) EXCEPT SELECT unnest(exported)));
        END IF;
        CONTINUE WHEN exported = '{}' OR model.is_exported AND NOT model.took_over;

        written := eventloom._handler_writes(tenant, model.name, model.version,
                                             CASE WHEN model.is_exported THEN 0 ELSE model.had END, eventloom._head(tenant));
        SELECT string_agg(c.relation::text, ', ') INTO filled
        FROM eventloom._row_counts(tenant, ARRAY(SELECT unnest(written) INTERSECT SELECT unnest(exported))) c;
        IF filled IS NOT NULL THEN
            PERFORM eventloom._refuse_restore(tenant,
                format('projection "%s" version %s would handle events again on top of the exported rows of %s',
                       model.name, model.version, filled),
                'Let the projection catch up, and call again. Or drop it, restore, and build its tables again.');
        END IF;
    END LOOP;
END
$$;

-- Until a handler has had an erasure or a redaction, its model has rows that the blanked log no longer gives.
CREATE OR REPLACE FUNCTION eventloom._handle_erasures(tenant text, header jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    erased bigint := (SELECT max(e.tenant_offset) FROM eventloom.all_events e WHERE e.tenant = tenant AND e.type IN ('$erased', '$redacted'));
    model record;
BEGIN
    FOR model IN SELECT * FROM eventloom._handled(tenant) h
                 WHERE h.reached BETWEEN 1 AND erased - 1 AND eventloom._exported_mode(header, h.name, h.version) IS NULL
    LOOP
        BEGIN
            PERFORM eventloom._rerun(tenant, model.name, model.version, model.reached, erased, false);
            UPDATE eventloom.checkpoints c SET tenant_offset = erased
            WHERE (c.tenant, c.name, c.version) = (tenant, model.name, model.version);
        EXCEPTION WHEN SQLSTATE 'LM009' THEN
            NULL;  -- a paused projection is compared as it stands
        END;
    END LOOP;
END
$$;

-- Returns the tables to empty, apart from the exported ones. What an interrupted deletion has left goes too.
CREATE OR REPLACE FUNCTION eventloom._find_read_models(tenant text, header jsonb, deleted boolean, writable regclass[])
    RETURNS regclass[]
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    exported regclass[] := eventloom._exported_tables(header);
    models regclass[] := ARRAY(SELECT t.relation FROM eventloom._row_tables t WHERE t.relation <> ALL (exported) ORDER BY t.name);
    present jsonb;
    rebuilt jsonb;
    unwritten regclass[];
    difference text;
    erasures boolean;
    -- The present log cannot show what these are, but their projections have named them.
    declared regclass[] := ARRAY(SELECT t.relation FROM eventloom.projections p, eventloom._lacking_history(p.name, p.version, tenant),
                                                        eventloom._row_tables t
                                 WHERE t.relation IN (SELECT to_regclass(n) FROM unnest(p.tables) n));
BEGIN
    IF deleted THEN
        RETURN models;
    ELSIF NOT EXISTS (SELECT FROM eventloom.projections p
                      WHERE p.handler IS NOT NULL AND eventloom._exported_mode(header, p.name, p.version) IS NULL) THEN
        RETURN '{}'::regclass[];
    END IF;
    SELECT coalesce(jsonb_object_agg(c.relation, c.rows), '{}') INTO present FROM eventloom._row_counts(tenant, models) c;
    IF eventloom._head(tenant) = 0 OR models = '{}' THEN
        RETURN ARRAY(SELECT t FROM unnest(models) t WHERE NOT present ? t::text);
    END IF;

    -- A handler may read the application's tables, so the last trial has those.
    LOOP
        BEGIN
            PERFORM eventloom._handle_erasures(tenant, header);
            SELECT coalesce(jsonb_object_agg(c.relation, c.rows), '{}') INTO present FROM eventloom._row_counts(tenant, models) c;
            PERFORM eventloom._clear_rows(tenant, t) FROM unnest(models || exported) t;
            PERFORM eventloom._rerun_unexported(tenant, header);
            PERFORM eventloom._require_writes_within(tenant, writable || models || exported);
            SELECT coalesce(jsonb_object_agg(c.relation, c.rows), '{}') INTO rebuilt FROM eventloom._row_counts(tenant, models) c;
            RAISE SQLSTATE 'P0U00';
        EXCEPTION WHEN SQLSTATE 'P0U00' THEN
            unwritten := ARRAY(SELECT t FROM unnest(models) t WHERE present ? t::text AND NOT rebuilt ? t::text AND t <> ALL (declared));
        END;
        EXIT WHEN unwritten = '{}';
        models := ARRAY(SELECT t FROM unnest(models) t WHERE t <> ALL (unwritten));
    END LOOP;

    SELECT string_agg(format('%s has %s rows of it, and its log gives %s', r.key, coalesce(present -> r.key, '0'), r.value), '; ')
    INTO difference FROM jsonb_each(rebuilt) r WHERE r.value IS DISTINCT FROM present -> r.key AND r.key <> ALL (declared::text[]);
    IF difference IS NOT NULL THEN
        erasures := EXISTS (SELECT FROM eventloom._erased_streams e WHERE e.tenant = _find_read_models.tenant);
        PERFORM eventloom._refuse_restore(tenant,
            format('the export lacks rows that handlers cannot rebuild%s: %s',
                   CASE WHEN erasures THEN ', perhaps those that are kept for erased streams'
                        WHEN EXISTS (SELECT FROM eventloom.removed_streams r WHERE r.tenant = _find_read_models.tenant)
                            THEN ', perhaps because history is missing' END, difference),
            concat(CASE WHEN erasures THEN 'Delete the rows of erased streams from those tables, and call again. ' END,
                   CASE WHEN eventloom._has_past(tenant) THEN 'If handlers alone write them, give them to alter_projection(). ' END,
                   'An export made with protected_rows => true has the tables and projections of its time. '
                   'To give up all of the tenant''s rows, delete it first.'));
    END IF;
    RETURN models;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._rebuild_read_models(tenant text, header jsonb, writable regclass[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    locked regclass[] := eventloom._written_tables();
    head bigint := eventloom._head(tenant);
BEGIN
    PERFORM eventloom._refuse_restore(tenant,
        format('projection "%s" version %s had parked events at the export, and is inline now', p.name, p.version),
        'Drop the projection, restore, and build its tables again.')
    FROM eventloom.projections p JOIN eventloom.held_streams h ON (h.tenant, h.name, h.version) = (tenant, p.name, p.version)
    WHERE p.mode = 'inline' AND eventloom._exported_mode(header, p.name, p.version) IS NOT NULL;
    DELETE FROM eventloom.held_streams h USING eventloom.projections p
    WHERE (h.tenant, h.name, h.version) = (tenant, p.name, p.version) AND p.mode = 'inline';

    PERFORM eventloom._rerun_unexported(tenant, header);
    PERFORM eventloom._require_writes_within(tenant, writable || locked);

    -- A projection that has become inline has yet to handle what follows its checkpoint.
    PERFORM eventloom._rerun(tenant, p.name, p.version, coalesce(c.tenant_offset, 0), head, true)
    FROM eventloom.projections p
    LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (tenant, p.name, p.version)
    WHERE p.mode = 'inline' AND eventloom._exported_mode(header, p.name, p.version) = 'async' ORDER BY p.name, p.version;
    DELETE FROM eventloom.checkpoints c USING eventloom.projections p
    WHERE (c.tenant, c.name, c.version) = (tenant, p.name, p.version) AND p.mode = 'inline';
END
$$;
-- Replacing a tenant with an export of it. restore_tenant.c verifies the export, calls _begin_restore, loads the
-- records and calls _end_restore. It is all one transaction, so a refusal or a crash leaves the tenant as it was,
-- and the states that the tenant passes through are seen by nobody else.

CREATE OR REPLACE FUNCTION eventloom._refuse_restore(tenant text, cause text, hint text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE SQLSTATE 'LM009' USING MESSAGE = format('tenant "%s" cannot be restored: %s', tenant, cause), HINT = hint;
END
$$;

-- A restore destroys what has happened since the export. Unlike a deletion, it needs no decision.
CREATE OR REPLACE FUNCTION eventloom._require_replaceable(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    decided eventloom.retention_decisions;
BEGIN
    SELECT * INTO decided FROM eventloom.retention_decisions d WHERE d.tenant = _require_replaceable.tenant FOR SHARE;
    IF decided.hold_until > clock_timestamp() THEN
        PERFORM eventloom._refuse_restore(tenant, format('it is on hold until %s', decided.hold_until),
                                          'Wait, lift the hold with a new decision, or import the export under another name.');
    ELSIF decided.decision = 'retain' THEN
        PERFORM eventloom._refuse_restore(tenant, 'the decision is to retain it',
                                          'Record another decision, or import the export under another name.');
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._require_unmoved(tenant text, state text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._refuse_restore(tenant, 'it is being moved, or lives in another database',
                                     'Finish or abort the move, and restore it through the router.')
    WHERE state = 'moved'
       OR EXISTS (SELECT FROM eventloom.tenant_moves m
                  WHERE m.tenant = _require_unmoved.tenant AND m.phase IN ('sending', 'fenced', 'receiving', 'ready'))
$$;

-- Not audited: only the state at the commit counts.
CREATE OR REPLACE FUNCTION eventloom._pass_through_state(tenant text, state text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._check_triggers('eventloom.tenants', 'UPDATE');
    UPDATE eventloom.tenants t SET state = _pass_through_state.state WHERE t.tenant = _pass_through_state.tenant;
$$;

-- Keeps runners, consumers and appends out of the tenant, which is made if need be. Returns the state that it had.
CREATE OR REPLACE FUNCTION eventloom._seize_tenant(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    state text := (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = tenant);
BEGIN
    PERFORM eventloom._require_unmoved(tenant, state);
    IF state IS NULL THEN
        PERFORM eventloom._receive_tenant(tenant, 'provisioning', 'restore_tenant');
    ELSIF state <> 'deleted' THEN
        PERFORM eventloom._take_checkpoint(tenant, p.name, p.version) FROM eventloom.projections p ORDER BY p.name, p.version;
    END IF;
    state := eventloom._lock_tenant(tenant, eventloom._states('decide'));
    PERFORM eventloom._require_unmoved(tenant, state);

    -- Handlers may append only to an active tenant. The tenant may also have come to life while this waited.
    PERFORM eventloom._pass_through_state(tenant, 'active');
    PERFORM eventloom._take_checkpoint(tenant, p.name, p.version) FROM eventloom.projections p ORDER BY p.name, p.version;
    RETURN state;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._projection_list() RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(ARRAY(SELECT jsonb_build_array(p.name, p.version, p.mode) FROM eventloom.projections p ORDER BY p.name, p.version))
$$;

-- For each captured table whose rows the export does not replace, a digest of the tenant's events about it.
CREATE OR REPLACE FUNCTION eventloom._capture_digests(tenant text, header jsonb) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH unexported AS MATERIALIZED (
        SELECT c.relation, c.prefix FROM eventloom._captured_streams c
        WHERE c.relation NOT IN (SELECT unnest(eventloom._exported_tables(header)))
    ), digests AS (
        SELECT c.relation, sum(uuid_hash_extended(e.event_id, 0)) AS digest
        FROM eventloom.all_events e JOIN unexported c ON starts_with(e.stream, c.prefix)
        WHERE e.tenant = _capture_digests.tenant AND e.type IN ('RowInserted', 'RowUpdated', 'RowDeleted') GROUP BY c.relation
    )
    SELECT jsonb_object_agg(c.relation::text, coalesce(d.digest, 0)) FROM unexported c LEFT JOIN digests d USING (relation)
$$;

-- Empties the tenant. Returns what _end_restore must know of it as it was.
CREATE OR REPLACE FUNCTION eventloom._begin_restore(tenant text, header jsonb) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    projections jsonb := eventloom._projection_list();
    writable regclass[] := eventloom._written_tables();
    exported_head bigint := coalesce((header -> 'counts' ->> 'event')::numeric, 0) + coalesce((header ->> 'removed_events')::numeric, 0);
    loaded regclass[] := eventloom._exported_tables(header);
    exported regclass[];
    shared record;
    state text;
    has_data boolean;
    models regclass[];
    before jsonb;
BEGIN
    PERFORM eventloom._require_read_committed('restore_tenant');
    IF jsonb_typeof(header -> 'tenant') IS DISTINCT FROM 'string' OR (header ->> 'exported_at' ~ '^\d{4}-') IS NOT TRUE THEN
        PERFORM eventloom._refuse_export('its header is malformed');
    END IF;
    state := eventloom._seize_tenant(tenant);
    PERFORM eventloom._lock_past(tenant);

    has_data := eventloom._head(tenant) > 0
                OR EXISTS (SELECT FROM eventloom._row_counts(tenant, ARRAY(SELECT t.relation FROM eventloom._row_tables t)));
    IF has_data THEN
        PERFORM eventloom._require_replaceable(tenant);
        IF header ->> 'tenant' <> tenant THEN
            PERFORM eventloom._refuse_restore(tenant, format('it has data, and the export is of tenant "%s"', header ->> 'tenant'),
                                              'Check both names. To put one tenant in another''s place, delete that first.');
        END IF;
    END IF;
    PERFORM eventloom._note_erasures(tenant, header ->> 'tenant'),
            eventloom._learn_redactions(tenant, eventloom._redactions_of(header ->> 'tenant'));

    -- The last event that the export may have too. _end_restore sees whether it has.
    SELECT e.tenant_offset, e.event_id INTO shared FROM eventloom.all_events e
    WHERE e.tenant = tenant AND e.tenant_offset <= exported_head AND e.recorded_at <= (header ->> 'exported_at')::timestamptz
    ORDER BY e.tenant_offset DESC LIMIT 1;
    IF state <> 'deleted' THEN
        header := eventloom._usable_header(tenant, header, coalesce(shared.tenant_offset, 0));
    END IF;
    exported := eventloom._exported_tables(header);
    models := eventloom._find_read_models(tenant, header, state = 'deleted', writable);
    PERFORM eventloom._refuse_writes(tenant, ARRAY(SELECT unnest(loaded) EXCEPT SELECT unnest(models || exported)));

    before := jsonb_build_object(
        'header', header, 'shared', to_jsonb(shared), 'handled', ARRAY(SELECT to_jsonb(h) FROM eventloom._handled(tenant) h),
        'broken_keys', ARRAY(SELECT k.oid FROM eventloom._inward_keys() k
                             WHERE CASE WHEN has_data AND NOT k.convalidated THEN eventloom._has_orphans(tenant, k) END),
        'state', state, 'head', eventloom._head(tenant), 'has_data', has_data, 'projections', projections,
        'writable', (writable || models || exported)::oid[],
        'kept', ARRAY(SELECT c.relation::text FROM eventloom._row_counts(tenant,
                          ARRAY(SELECT t.relation FROM eventloom._row_tables t
                                WHERE t.relation <> ALL (models || exported) ORDER BY t.name)) c),
        'paused', ARRAY(SELECT jsonb_build_array(c.name, c.version) FROM eventloom.checkpoints c
                        WHERE c.tenant = tenant AND c.attempts > 0 AND c.failed_offset IS NULL),
        'captures', eventloom._capture_digests(tenant, header),
        'erased', CASE WHEN state <> 'deleted' THEN eventloom._erased_rows(tenant, header) END,
        -- For each checkpoint, the last event that it has passed and the export may have too.
        'passed', ARRAY(SELECT jsonb_build_object('name', c.name, 'version', c.version, 'tenant_offset', reached,
                                                  'event_id', e.event_id, 'open', eventloom._open_streams(tenant, c.name, c.version))
                        FROM eventloom.checkpoints c
                        CROSS JOIN LATERAL least(coalesce(eventloom._passed(tenant, c.name, c.version), c.tenant_offset), exported_head) reached
                        LEFT JOIN eventloom._stored_events(tenant, NULL, reached, reached) e ON true
                        WHERE c.tenant = tenant AND reached > 0),
        'rebuilt', models::text[]);

    PERFORM eventloom._clear_rows(tenant, t) FROM unnest(models || exported) t;
    PERFORM eventloom._check_triggers(t.relation, 'DELETE'), eventloom._clear_rows(tenant, t.relation) FROM eventloom._tables t
    WHERE t.kind IN ('events', 'scoped') AND t.name NOT IN ('checkpoints', 'tenant_rules') ORDER BY t.position;

    -- Checkpoints keep their rows, for which others may be waiting, and their tokens, so that no old one counts again.
    PERFORM eventloom._check_triggers('eventloom.checkpoints', 'UPDATE');
    UPDATE eventloom.checkpoints c
    SET tenant_offset = 0, attempts = 0, failed_offset = NULL, failed_event_id = NULL, failed_sqlstate = NULL, retry_at = NULL,
        lease_until = NULL
    WHERE c.tenant = tenant;
    PERFORM eventloom._pass_through_state(tenant, 'provisioning');
    RETURN before;
END
$$;

-- As _store_records, beside the checkpoints that are there. Claims and failures do not come back.
CREATE OR REPLACE FUNCTION eventloom._restore_records(tenant text, records jsonb[]) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._store_records(tenant, ARRAY(SELECT r FROM unnest(records) r WHERE r ->> 'kind' <> 'checkpoint')),
           eventloom._check_triggers('eventloom.checkpoints', 'INSERT, UPDATE');
    INSERT INTO eventloom.checkpoints AS c (tenant, name, version, tenant_offset, token)
    SELECT DISTINCT ON (e.name, e.version) _restore_records.tenant, e.name, e.version, e.tenant_offset, e.token
    FROM unnest(records) r, jsonb_populate_record(NULL::eventloom.checkpoints, r) e WHERE r ->> 'kind' = 'checkpoint'
    ON CONFLICT ON CONSTRAINT checkpoints_pkey DO UPDATE
    SET tenant_offset = excluded.tenant_offset, token = greatest(c.token, excluded.token);
$$;

CREATE OR REPLACE FUNCTION eventloom._end_restore(tenant text, header jsonb, before jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    state text := replace(before ->> 'state', 'deleted', 'provisioning');
    warnings text[];
    warning text;
    stale text;
    streams text[];
    marks jsonb[];
    superseded regclass[] := ARRAY(SELECT unnest(eventloom._exported_tables(header))
                                   EXCEPT SELECT unnest(eventloom._exported_tables(before -> 'header')));
    shared bigint := (SELECT coalesce(max(e.tenant_offset), 0) FROM eventloom.events e
                      WHERE (e.tenant, e.tenant_offset, e.event_id)
                            = (tenant, (before -> 'shared' ->> 'tenant_offset')::bigint, (before -> 'shared' ->> 'event_id')::uuid));
BEGIN
    PERFORM eventloom._end_load(tenant, header || ((before -> 'header') - 'tables'));
    header := before -> 'header';
    PERFORM eventloom._clear_rows(tenant, t) FROM unnest(superseded) t;
    SELECT string_agg(d.key, ', ' ORDER BY d.key) INTO stale
    FROM jsonb_each(eventloom._capture_digests(tenant, header)) d WHERE d.value IS DISTINCT FROM before -> 'captures' -> d.key;
    IF stale IS NOT NULL THEN
        PERFORM eventloom._refuse_restore(tenant, format('the export lacks the rows of captured %s, which would differ from the log', stale),
            'Restore an export made with protected_rows => true while the table was protected, or uncapture the table.');
    END IF;
    warnings := ARRAY(SELECT eventloom._keep_consumers(tenant, before));
    PERFORM eventloom._pass_through_state(tenant, 'active');
    PERFORM eventloom._require_matching_models(tenant, header, shared, before -> 'handled');

    -- A model that is rebuilt would lack what the removed events had given it.
    SELECT string_agg(format('"%s" version %s', p.name, p.version), ', ' ORDER BY p.name, p.version) INTO stale
    FROM eventloom.projections p, eventloom._lacking_history(p.name, p.version, tenant)
    WHERE p.handler IS NOT NULL AND eventloom._exported_mode(header, p.name, p.version) IS NULL
      AND EXISTS (SELECT FROM eventloom._row_tables t WHERE before -> 'rebuilt' ? t.relation::text);
    IF stale IS NOT NULL AND before -> 'has_data' = 'true' THEN
        PERFORM eventloom._refuse_restore(tenant, format('history is missing, so the read models of %s cannot be rebuilt', stale),
            'Restore an export made with protected_rows => true. To give up all of the tenant''s rows, delete it first.');
    ELSIF stale IS NOT NULL THEN
        warnings := warnings || format('history is missing, so the read models of %s have only the events that are left', stale);
    END IF;

    -- Payloads go first, so that no model is rebuilt from them.
    streams := eventloom._erasures_to_repeat(tenant, (header ->> 'exported_at')::timestamptz);
    streams := streams || eventloom._open_erased_streams(tenant, header, before -> 'erased');
    PERFORM eventloom._blank_stream(tenant, s) FROM unnest(streams) s;
    PERFORM eventloom._drop_erased_timers(tenant);
    marks := ARRAY(SELECT eventloom._repeat_redactions(tenant, header));
    PERFORM eventloom._rebuild_read_models(tenant, header, ARRAY(SELECT jsonb_array_elements_text(before -> 'writable')::oid));
    warnings := warnings || ARRAY(SELECT eventloom._repeat_erasures(tenant, header, streams, before -> 'erased'));
    warnings := warnings || ARRAY(SELECT eventloom._mark_redactions(tenant, header, marks));
    IF before -> 'has_data' = 'true' THEN
        PERFORM eventloom._check_references(tenant), eventloom._require_replaceable(tenant);
        PERFORM eventloom._check_inward_keys(tenant, ARRAY(SELECT jsonb_array_elements_text(before -> 'broken_keys')::oid));
    END IF;

    warnings := warnings || ARRAY(SELECT eventloom._load_grants(tenant, header -> 'grants', state <> 'provisioning'))
        || ARRAY(SELECT format('the export lacks the rows of %s, so tenant "%s" keeps those that it has', string_agg(t, ', '), tenant)
                 FROM jsonb_array_elements_text(before -> 'kept') t HAVING count(*) > 0)
        || ARRAY(SELECT format('the handlers of %s have changed since the export, so tenant "%s" gets those rows from its log',
                               array_to_string(superseded, ', '), tenant) WHERE superseded <> '{}')
        || ARRAY(SELECT format('tenant "%s" was restored from an export of tenant "%s"', tenant, header ->> 'tenant')
                 WHERE header ->> 'tenant' <> tenant)
        || ARRAY(SELECT format('tenant "%s" is provisioning: activate it where it is to go live', tenant) WHERE state = 'provisioning');
    IF before ->> 'state' = 'deleted' THEN
        -- The decision that deleted it has been carried out. One to retain it, or a hold, still stands.
        PERFORM eventloom._check_triggers('eventloom.retention_decisions', 'DELETE');
        DELETE FROM eventloom.retention_decisions d
        WHERE d.tenant = tenant AND d.decision = 'delete' AND (d.hold_until > clock_timestamp()) IS NOT TRUE;
    END IF;
    UPDATE eventloom.checkpoints c SET attempts = 1, retry_at = NULL FROM jsonb_array_elements(before -> 'paused') p
    WHERE c.tenant = tenant AND jsonb_build_array(c.name, c.version) = p;
    PERFORM eventloom._pass_through_state(tenant, state), eventloom._wake(tenant);
    PERFORM eventloom._audit('restore_tenant', tenant, eventloom._export_summary(header) || jsonb_build_object(
        'state', state, 'replaced_head', before -> 'head', 'erasures', cardinality(streams), 'warnings', warnings));
    FOREACH warning IN ARRAY warnings LOOP
        RAISE WARNING '%', warning;
    END LOOP;

    -- Its checkpoint was not locked, so a runner may have given it events of the old log.
    IF EXISTS (SELECT jsonb_array_elements(eventloom._projection_list()) EXCEPT SELECT jsonb_array_elements(before -> 'projections')) THEN
        RAISE serialization_failure USING
            MESSAGE = format('a projection was created while tenant "%s" was being restored', tenant), HINT = 'Call again.';
    END IF;
END
$$;

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE PROCEDURE eventloom.restore_tenant(tenant text, source regclass)
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_restore_tenant';
COMMENT ON PROCEDURE eventloom.restore_tenant IS
    'Replaces a tenant with an export of it, in one transaction. It rebuilds read models and repeats later erasures and redactions.';
-- What eventloom_router asks of a database that holds tenants, apart from moves. It connects as a superuser.

-- The internal functions that a router calls are its protocol. This is the range of protocols that are served here;
-- 0.1.0 lacks the function and serves 1. Add a number when routers start to need something new.
CREATE OR REPLACE FUNCTION eventloom._router_protocols() RETURNS int4range
    LANGUAGE sql IMMUTABLE RETURN int4range(1, 2, '[]');

-- Runs a query of one value with the caller's rights. dblink passes on no warnings, so each is a row, before the answer's.
CREATE OR REPLACE FUNCTION eventloom._with_warnings(query text)
    RETURNS TABLE (answer text, code text, message text, detail text, hint text)
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_with_warnings';

-- Line endings and a closing semicolon do not make it another migration.
CREATE OR REPLACE FUNCTION eventloom._migration_digest(statements text) RETURNS bytea
    LANGUAGE sql STABLE STRICT
    RETURN sha256(convert_to(btrim(replace(statements, E'\r', ''), E' \n\t;'), 'UTF8'));

-- False if it had been applied. The statements run with the caller's search_path, so this cannot pin it.
CREATE OR REPLACE FUNCTION eventloom._apply_migration(name text, statements text) RETURNS boolean
    LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO eventloom.migrations VALUES (name, eventloom._migration_digest(statements)) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        EXECUTE statements;
        RETURN true;
    ELSIF EXISTS (SELECT FROM eventloom.migrations m
                  WHERE m.name OPERATOR(pg_catalog.=) _apply_migration.name
                    AND m.digest OPERATOR(pg_catalog.<>) eventloom._migration_digest(_apply_migration.statements)) THEN
        RAISE duplicate_object USING MESSAGE = pg_catalog.format('migration "%s" has been applied with other statements', name);
    END IF;
    RETURN false;
END
$$;

-- Runs a migration's statements as a role that they cannot leave.
CREATE OR REPLACE FUNCTION eventloom._run_migration(role text, search_path text, statements text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_run_migration';

-- Gives the role that routed calls arrive as what they need: the router has checked its callers.
CREATE OR REPLACE FUNCTION eventloom._enrol_router(role name) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    IF NOT (pg_has_role(role, 'eventloom_writer', 'USAGE') AND pg_has_role(role, 'eventloom_service', 'USAGE')) THEN
        EXECUTE format('GRANT eventloom_writer, eventloom_service TO %I', role);
    END IF;
    IF NOT has_parameter_privilege(role, 'eventloom_router.caller_roles', 'SET') THEN
        EXECUTE format('GRANT SET ON PARAMETER eventloom_router.caller_roles TO %I', role);
    END IF;
END
$$;
-- The tables that a move copies: what must be alike on both sides, and which of them logical replication can carry.

CREATE OR REPLACE VIEW eventloom._moved_tables WITH (security_invoker) AS
SELECT t.relation, format('eventloom.%I', t.name) COLLATE "C" AS name, 'tenant'::name AS tenant_column, true AS own
FROM eventloom._tables t WHERE t.kind IN ('events', 'scoped') OR t.name = 'move_markers'
UNION ALL
SELECT t.relation, t.name COLLATE "C", t.tenant_column, false FROM eventloom._row_tables t;

-- The table and its partitions. An inheritance child is moved as a table of its own.
CREATE OR REPLACE FUNCTION eventloom._with_partitions(relation regclass) RETURNS oid[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT relation::oid UNION SELECT t.relid::oid FROM pg_partition_tree(relation) t)
$$;

CREATE OR REPLACE FUNCTION eventloom._stored_columns(relation regclass) RETURNS name[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(a.attname ORDER BY a.attname) FROM pg_attribute a
    WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
$$;

-- What both sides of a move must agree on, as an object of names and values that an error can show.
CREATE OR REPLACE FUNCTION eventloom._describe_store(rows_left boolean) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH moved AS MATERIALIZED (SELECT * FROM eventloom._moved_tables t WHERE t.own OR NOT rows_left)
    SELECT jsonb_object_agg(item, value) FROM (
        SELECT 'the version of eventloom' COLLATE "C", e.extversion COLLATE "C" FROM pg_extension e WHERE e.extname = 'eventloom'
        UNION ALL
        SELECT 'the encoding', getdatabaseencoding()::text
        UNION ALL
        SELECT format('projection "%s" version %s', p.name, p.version),
               concat_ws(' ', p.mode, 'with the handler ' || p.handler,
                         'for the types ' || (SELECT array_agg(t ORDER BY t) FROM unnest(p.types) t)::text,
                         CASE WHEN p.skip_erased THEN 'skipping erased events' END, CASE WHEN p.trace THEN 'traced' END)
        FROM eventloom.projections p
        UNION ALL
        SELECT format('event type "%s"', t.type),
               concat_ws(', ', CASE WHEN t.defined THEN 'defined' END, 'with the rule ' || t.rule::text,
                         'upcast to "' || t.upcast_to || '"', 'by ' || t.upcaster)
        FROM eventloom.event_types t
        UNION ALL
        SELECT format('the rule to %s "%s"', r.action, r.stream_prefix),
               concat_ws(', ', 'after ' || trim_scale(extract(epoch FROM r.max_age)) || ' s', 'beyond ' || r.max_count || ' events')
        FROM eventloom.default_rules r
        UNION ALL
        SELECT 'the requirement of defined types', 'in force' FROM eventloom.types_required
        UNION ALL
        SELECT 'table ' || t.name,
               concat_ws(', ', format('protected by %I', t.tenant_column),
                   (SELECT pg_get_constraintdef(k.oid) FROM pg_constraint k WHERE k.conrelid = t.relation AND k.contype = 'p'),
                   (SELECT 'captured' FROM pg_trigger g
                    WHERE g.tgrelid = t.relation AND g.tgfoid = 'eventloom._capture'::regproc LIMIT 1))
        FROM moved t
        UNION ALL
        SELECT format('column %s.%I', t.name, a.attname),
               format_type(a.atttypid, a.atttypmod) || CASE WHEN a.attgenerated <> '' THEN ', generated' ELSE '' END
        FROM moved t JOIN pg_attribute a ON a.attrelid = t.relation AND a.attnum > 0 AND NOT a.attisdropped
    ) facts (item, value)
$$;

-- Changes when something happens that replication does not carry: DDL, a TRUNCATE or a rewrite, a migration, or a
-- failover, after which a target may lack what it had confirmed.
CREATE OR REPLACE FUNCTION eventloom._move_fingerprint(rows_left boolean) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT encode(sha256(convert_to(jsonb_build_array(
        eventloom._describe_store(rows_left),
        ARRAY(SELECT ARRAY[c.oid, c.relfilenode] FROM pg_class c
              WHERE c.oid = ANY (ARRAY(SELECT unnest(eventloom._with_partitions(t.relation))
                                       FROM eventloom._moved_tables t WHERE t.own OR NOT rows_left))
              ORDER BY c.oid),
        ARRAY(SELECT m.name FROM eventloom.migrations m ORDER BY 1),
        left(pg_walfile_name(pg_current_wal_lsn()), 8))::text, 'UTF8')), 'hex')
$$;

-- The columns by which replication names a row of one table or partition: all for FULL, and NULL if it has no way.
CREATE OR REPLACE FUNCTION eventloom._identity_columns(member oid) RETURNS name[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(a.attname ORDER BY a.attname)
    FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    WHERE c.oid = member AND (c.relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index i
        WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])
          AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END))
$$;

-- If this is false of a table that is published for one tenant, the UPDATE and DELETE of every tenant fail.
CREATE OR REPLACE FUNCTION eventloom._identity_has_tenant(relation regclass, tenant_column name) RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT bool_and((tenant_column = ANY (columns) AND columns = eventloom._identity_columns(relation)) IS TRUE)
    FROM unnest(eventloom._with_partitions(relation)) member, eventloom._identity_columns(member) columns
$$;

-- Whether reading or writing the table's rows can run code that an ordinary role chose. Replication would run it as
-- a superuser. Only immutable functions of superusers, and the server's own for comparisons and times, are trusted.
CREATE OR REPLACE FUNCTION eventloom._runs_others_code(relation regclass) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    members CONSTANT oid[] := eventloom._with_partitions(relation);
    type_pattern CONSTANT text := ':(?:resulttype|consttype|row_typeid) (\d+)';
    expressions text;
    functions oid[];
BEGIN
    SELECT concat(string_agg(tree, ' ')) INTO expressions FROM (
        SELECT k.conbin::text FROM pg_constraint k WHERE k.conrelid = ANY (members)
        UNION ALL SELECT concat(i.indexprs, i.indpred) FROM pg_index i WHERE i.indrelid = ANY (members)
        UNION ALL SELECT p.partexprs::text FROM pg_partitioned_table p WHERE p.partrelid = ANY (members)
        UNION ALL SELECT s.stxexprs::text FROM pg_statistic_ext s WHERE s.stxrelid = ANY (members)
        UNION ALL SELECT d.adbin::text FROM pg_attrdef d JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.adrelid, d.adnum)
                  WHERE d.adrelid = ANY (members) AND a.attgenerated <> '') trees (tree);

    WITH RECURSIVE used (type) AS (
        SELECT a.atttypid FROM pg_attribute a WHERE a.attrelid = relation AND a.attnum > 0
        UNION
        SELECT m[1]::oid FROM regexp_matches(expressions, type_pattern, 'g') m
        UNION
        SELECT part FROM used JOIN pg_type t ON t.oid = used.type, LATERAL (
            VALUES (t.typbasetype), (t.typelem)
            UNION ALL SELECT a.atttypid FROM pg_attribute a WHERE a.attrelid = t.typrelid AND a.attnum > 0
            UNION ALL SELECT unnest(ARRAY[r.rngsubtype, r.rngtypid]) FROM pg_range r WHERE t.oid IN (r.rngtypid, r.rngmultitypid)
            UNION ALL SELECT m[1]::oid FROM pg_constraint k, regexp_matches(k.conbin::text, type_pattern, 'g') m
                      WHERE k.contypid = t.oid) parts (part))
    SELECT concat(expressions, (SELECT string_agg(k.conbin::text, ' ') FROM pg_constraint k JOIN used ON k.contypid = used.type
                                WHERE used.type <> 0)),
           ARRAY(SELECT r.rngsubdiff::oid FROM pg_range r JOIN used ON r.rngtypid = used.type)
    INTO expressions, functions;

    functions := functions || ARRAY(SELECT m[1]::oid FROM regexp_matches(expressions, ':(?:op)?funcid (\d+)', 'g') m)
        || ARRAY(SELECT o.oprcode::oid FROM regexp_matches(expressions, ':opnos \(o ([\d ]+)\)', 'g') m
                 JOIN pg_operator o ON o.oid = ANY (string_to_array(m[1], ' ')::oid[]));
    RETURN EXISTS (SELECT FROM pg_trigger g WHERE g.tgrelid = ANY (members) AND g.tgenabled IN ('A', 'R'))
        OR EXISTS (SELECT FROM pg_proc p JOIN pg_roles r ON r.oid = p.proowner
                   WHERE p.oid = ANY (functions) AND NOT (r.rolsuper AND (
                       p.provolatile = 'i'
                       OR p.provolatile = 's' AND p.pronamespace = 'pg_catalog'::regnamespace
                          AND p.prorettype = ANY ('{boolean, date, timestamp, timestamptz, interval}'::regtype[]))));
END
$$;

-- Why replication cannot carry a table, which is then copied behind the fence. NULL if it can.
CREATE OR REPLACE FUNCTION eventloom._replication_obstacle(relation regclass, tenant_column name) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    first_user_oid CONSTANT oid := 16384;
    keyless CONSTANT boolean := NOT EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = relation AND i.indimmediate AND (i.indisprimary OR i.indisreplident));
BEGIN
    IF EXISTS (SELECT FROM pg_class c WHERE c.oid = ANY (eventloom._with_partitions(relation)) AND c.relpersistence <> 'p') THEN
        RETURN 'it is unlogged';
    ELSIF EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = relation AND a.attname = tenant_column
                  AND (greatest(a.atttypid, a.attcollation) >= first_user_oid OR a.attgenerated <> '')) THEN
        RETURN 'a publication cannot filter on its tenant column, which is generated or has a domain or a collation of its own';
    ELSIF (keyless OR current_setting('server_version_num')::integer >= 180000) AND EXISTS (
        SELECT FROM pg_attribute a WHERE a.attrelid = relation AND a.attgenerated <> '' AND NOT a.attisdropped
          AND (a.attname = ANY (eventloom._identity_columns(relation))
               OR NOT eventloom._identity_has_tenant(relation, tenant_column))) THEN
        RETURN 'its replica identity would have a generated column';
    ELSIF eventloom._runs_others_code(relation) THEN
        RETURN 'its constraints, indexes, types or triggers have code that must not run as a superuser';
    ELSIF keyless THEN
        -- The target finds such rows by comparing every column.
        EXECUTE format('SELECT DISTINCT * FROM unnest(NULL::%s[])', relation);
    END IF;
    RETURN NULL;
EXCEPTION WHEN undefined_function THEN
    RETURN 'it has no primary key, and a column that cannot be compared';
END
$$;

-- The same for this database as the source of a move, or as its target.
CREATE OR REPLACE FUNCTION eventloom._server_obstacle(is_source boolean) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    -- A move needs one of each for itself, and one for the table that is being copied.
    SELECT CASE
        WHEN NOT is_source THEN
            CASE WHEN least(current_setting('max_logical_replication_workers')::integer,
                            current_setting('max_replication_slots')::integer,
                            current_setting('max_sync_workers_per_subscription')::integer + 1) < 2
                 THEN 'the target''s settings allow too few replication workers or slots' END
        WHEN current_setting('wal_level') <> 'logical' THEN 'the source''s wal_level is not logical'
        WHEN least(current_setting('max_replication_slots')::integer - (SELECT count(*) FROM pg_replication_slots),
                   current_setting('max_wal_senders')::integer - (SELECT count(*) FROM pg_stat_replication)) < 3
            THEN 'the source has fewer than three replication slots or WAL senders free'
        WHEN EXISTS (SELECT FROM pg_db_role_setting s JOIN pg_database d ON d.oid = s.setdatabase, unnest(s.setconfig) item
                     WHERE d.datname = current_database() AND s.setrole = 0 AND item ^@ 'role=')
            THEN 'the source database sets a role for every connection, from which policies could hide rows'
    END
$$;

-- One side's answer to a router that plans a move.
CREATE OR REPLACE FUNCTION eventloom._move_offer(rows_left boolean, is_source boolean) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT jsonb_build_object(
        'store', eventloom._describe_store(rows_left),
        'obstacle', eventloom._server_obstacle(is_source),
        'tables', jsonb_object_agg(t.name, eventloom._replication_obstacle(t.relation, t.tenant_column)))
    FROM eventloom._moved_tables t WHERE t.own OR NOT rows_left
$$;

-- The unprotected tables that are captured, or that a function with a handler's name and argument is seen to write.
-- It reads the code and runs none, because the tenant is live. So it misses a write in a function that the handler calls.
CREATE OR REPLACE FUNCTION eventloom._unprotected_models() RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT string_agg(eventloom._row_table_name(c.oid), ', ' ORDER BY c.relname)
    FROM pg_class c
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT c.relispartition
      AND c.relnamespace NOT IN ('eventloom'::regnamespace, 'pg_catalog'::regnamespace)
      AND c.oid NOT IN (SELECT h.relation FROM eventloom._row_holders h)
      AND (c.oid IN (SELECT k.relation FROM eventloom._captures k) OR lower(c.relname) IN (
          SELECT lower(written[1])
          FROM (SELECT f.oid FROM eventloom.projections p, parse_ident(p.handler, false) path, pg_proc f
                WHERE f.proname = path[cardinality(path)] AND f.prokind = 'f'
                  AND f.proargtypes[0] IN ('eventloom.envelope'::regtype, 'eventloom.envelope[]'::regtype)
                OFFSET 0) f,
               regexp_matches(pg_get_functiondef(f.oid), '\m(?:into|update|delete\s+from)\s+(?:[^\s.]+\.)?"?(\w+)', 'gi') written))
$$;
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
-- The copies that moves leave behind.
--
-- The state "moved" fences both copies of a moving tenant: the target until the source has
-- handed over, and the source from its fence on. No public function takes a tenant out of that state.

CREATE OR REPLACE FUNCTION eventloom._has_protected_rows(tenant text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT r.relation::text FROM eventloom._protected_rows r
    WHERE eventloom._execute_as_owner(r.relation, tenant, format('SELECT FROM %s WHERE %s LIMIT 1', r.relation, r.condition)) > 0
$$;

-- Makes sure that a copy will never be opened, and ends its replication. The caller knows of a live one elsewhere.
CREATE OR REPLACE FUNCTION eventloom._abandon_copy(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    phase text;
BEGIN
    SELECT m.phase INTO phase FROM eventloom.tenant_moves m WHERE m.tenant = tenant FOR UPDATE;
    PERFORM eventloom._lock_tenant(tenant, '{moved, deleted}') FROM eventloom.tenants t WHERE t.tenant = tenant;
    IF phase = 'fenced' THEN
        PERFORM eventloom._refuse_during_switch('this copy cannot be given up', tenant);
    ELSIF phase IN ('receiving', 'ready', 'sending') THEN
        PERFORM eventloom._set_move_phase(tenant, CASE phase WHEN 'sending' THEN 'kept' ELSE 'abandoned' END);
    END IF;
    PERFORM eventloom._drop_replication(tenant);
END
$$;

-- Removes a batch of a fenced copy. Returns false when it is empty.
CREATE OR REPLACE FUNCTION eventloom._discard_rows(tenant text, protected_rows boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{moved}');
    IF EXISTS (SELECT FROM eventloom._move_subscriptions s WHERE s.tenant = tenant) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the copy of tenant "%s" cannot be discarded: a move is filling it', tenant),
            HINT = 'Call eventloom_router.move_tenant() or abort_move() for it.';
    END IF;
    -- Rows that a move brought fired no trigger and may be incomplete, so they go the same way.
    IF EXISTS (SELECT FROM eventloom.tenant_moves m WHERE m.tenant = tenant AND m.phase IN ('receiving', 'abandoned')) THEN
        SET LOCAL session_replication_role = replica;
    END IF;
    IF protected_rows THEN
        IF (eventloom._delete_protected_rows(tenant)).deleted > 0 THEN
            RETURN true;
        END IF;
    END IF;
    RETURN (eventloom._delete_own_rows(tenant)).deleted > 0;
END
$$;

-- The same, unless the copy may be the only one.
CREATE OR REPLACE FUNCTION eventloom._discard_batch(tenant text, protected_rows boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{moved}'), eventloom._refuse_during_switch('this copy cannot be discarded', tenant);
    RETURN eventloom._discard_rows(tenant, protected_rows);
END
$$;

-- Opens a copy that a move of 0.1.0 fenced. Those kept no record here, so a copy that has one is not theirs.
CREATE OR REPLACE FUNCTION eventloom._unfence(tenant text, state text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._lock_tenant(tenant, eventloom._states('move') || '{moved}') = 'moved' THEN
        IF EXISTS (SELECT FROM eventloom.tenant_moves m WHERE m.tenant = _unfence.tenant) THEN
            PERFORM eventloom._lock_move(tenant, NULL, '{}');
        END IF;
        PERFORM eventloom._set_state(tenant, state, 'move_tenant');
    END IF;
END
$$;
-- The source's part in a move. eventloom_router calls these as a superuser.

-- Starts a move, or starts it again. Returns this side's offer.
CREATE OR REPLACE FUNCTION eventloom._begin_sending(tenant text, move_id uuid, peer text, rows_left boolean) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    -- Taken first: what changes from here on must show as a change.
    fingerprint CONSTANT text := eventloom._move_fingerprint(rows_left);
BEGIN
    PERFORM FROM eventloom.tenant_moves m WHERE m.tenant = tenant AND m.phase IN ('sending', 'fenced') FOR UPDATE;
    IF FOUND THEN
        PERFORM eventloom._lock_move(tenant, move_id, '{sending, fenced}'), eventloom._lift_fence(tenant, move_id);
    END IF;
    PERFORM eventloom._require_state(tenant, eventloom._states('move')), eventloom._drop_replication(tenant);
    PERFORM eventloom._record_move(tenant, move_id, 'sending', peer, rows_left, fingerprint);
    RETURN eventloom._move_offer(rows_left, true) || jsonb_build_object('unprotected', eventloom._unprotected_models());
END
$$;

CREATE OR REPLACE FUNCTION eventloom._note_sync_slots(tenant text, move_id uuid, pattern text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._lock_move(tenant, move_id, '{sending}');
    UPDATE eventloom.tenant_moves m SET sync_slots = pattern WHERE m.tenant = $1;
$$;

-- Why the copy so far cannot be trusted, or NULL. `published` is the number of tables that replication is to carry.
CREATE OR REPLACE FUNCTION eventloom._sending_fault(tenant text, move_id uuid, published integer) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN m.fingerprint <> eventloom._move_fingerprint(m.rows_left)
             OR published <> (SELECT count(*) FROM eventloom._published_tables p WHERE p.pubname = slot)
            THEN 'the source was altered, migrated or failed over'
        WHEN published > 0 AND NOT EXISTS (SELECT FROM pg_replication_slots s WHERE s.slot_name = slot AND s.wal_status <> 'lost')
            THEN 'the source has lost the replication slot' END
    FROM eventloom._lock_move(tenant, move_id, '{sending, fenced}') m, eventloom._replication_name($2) slot
$$;

CREATE OR REPLACE FUNCTION eventloom._send_marker(tenant text, move_id uuid) RETURNS uuid
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._set_move_phase(tenant, (eventloom._lock_move(tenant, move_id, '{sending, fenced}')).phase);
    INSERT INTO eventloom.move_markers VALUES (tenant, gen_random_uuid())
    ON CONFLICT ON CONSTRAINT move_markers_pkey DO UPDATE SET marker = excluded.marker RETURNING marker;
$$;

-- Waits for the appends in flight, and stops the tenant's writes.
CREATE OR REPLACE FUNCTION eventloom._raise_fence(tenant text, move_id uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    was text;
BEGIN
    IF (eventloom._lock_move(tenant, move_id, '{sending, fenced}')).phase = 'sending' THEN
        was := eventloom._lock_tenant(tenant, eventloom._states('move'));
        UPDATE eventloom.tenant_moves m SET tenant_state = was WHERE m.tenant = tenant;
        PERFORM eventloom._set_move_phase(tenant, 'fenced'), eventloom._set_state(tenant, 'moved', 'move_tenant');
    END IF;
END
$$;

-- Lets the tenant write again, unless it has been handed over. Returns the phase, or NULL for a move unknown here.
CREATE OR REPLACE FUNCTION eventloom._lift_fence(tenant text, move_id uuid) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom.tenant_moves;
BEGIN
    SELECT * INTO move FROM eventloom.tenant_moves m WHERE (m.tenant, m.move_id) = (tenant, move_id) FOR UPDATE;
    IF move.phase = 'fenced' THEN
        PERFORM eventloom._lock_tenant(tenant, '{moved}');
        PERFORM eventloom._set_state(tenant, move.tenant_state, 'move_tenant'), eventloom._set_move_phase(tenant, 'sending');
        RETURN 'sending';
    END IF;
    RETURN move.phase;
END
$$;

-- Once the fence is committed: waits for the last writers, and returns what the target needs beside the rows.
CREATE OR REPLACE FUNCTION eventloom._seal_move(tenant text, move_id uuid, published integer) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET TimeZone = 'UTC' AS $$
#variable_conflict use_variable
DECLARE
    move eventloom.tenant_moves;
BEGIN
    PERFORM eventloom._await_writers(tenant);
    move := eventloom._lock_move(tenant, move_id, '{fenced}');
    RETURN jsonb_build_object(
        'fault', eventloom._sending_fault(tenant, move_id, published),
        'marker', eventloom._send_marker(tenant, move_id),
        'state', move.tenant_state,
        'head', eventloom._head(tenant),
        'sequences', CASE WHEN move.rows_left THEN '[]' ELSE eventloom._sequence_positions() END,
        'grants', ARRAY(SELECT r.rolname FROM eventloom.tenant_grants g JOIN pg_roles r ON r.oid = g.role WHERE g.tenant = tenant),
        'decisions', ARRAY(SELECT d FROM eventloom.retention_decisions d WHERE d.tenant = tenant),
        'erasures', ARRAY(SELECT a FROM eventloom.audit a WHERE a.tenant = tenant AND a.action IN ('erase_stream', 'redact_events')));
END
$$;

-- Replication carries no sequence.
CREATE OR REPLACE FUNCTION eventloom._sequence_positions() RETURNS jsonb
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_object('name', s.name, 'column_name', s.column_name, 'last_value', last_value)), '[]')
    FROM eventloom._row_sequences s, pg_sequence_last_value(s.sequence) last_value WHERE last_value IS NOT NULL
$$;

-- The tenant's rows of the named tables, each after its table's place among the names and a colon.
CREATE OR REPLACE FUNCTION eventloom._send_rows(tenant text, names text[]) RETURNS SETOF text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT n.place || ':' || r
    FROM (SELECT u.place, t.relation FROM unnest(names) WITH ORDINALITY u (name, place)
          JOIN eventloom._moved_tables t ON t.name = u.name COLLATE "C" OFFSET 0) n,
         eventloom._read_rows(tenant, n.relation, eventloom._stored_columns(n.relation)) r
$$;

-- The point of no return. The marker shows that the target is ready for this fence, and not for one that was lifted.
CREATE OR REPLACE FUNCTION eventloom._hand_over(tenant text, move_id uuid, marker uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._lock_move(tenant, move_id, '{fenced}'), eventloom._require_state(tenant, '{moved}');
    IF NOT EXISTS (SELECT FROM eventloom.move_markers m WHERE (m.tenant, m.marker) = (tenant, marker)) THEN
        RAISE SQLSTATE 'LM009' USING MESSAGE = format('another router is moving tenant "%s" too', tenant);
    END IF;
    PERFORM eventloom._set_move_phase(tenant, 'handed_over');
    -- Whatever becomes of this copy must not reach the other.
    EXECUTE format('DROP PUBLICATION IF EXISTS %I', eventloom._replication_name(move_id));
END
$$;

-- Gives a move up. Returns "kept" if the tenant lives here, "handed_over" if it is too late, and otherwise NULL.
CREATE OR REPLACE FUNCTION eventloom._keep_tenant(tenant text, move_id uuid) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    CASE eventloom._lift_fence(tenant, move_id)
    WHEN 'handed_over' THEN
        RETURN 'handed_over';
    WHEN 'sending' THEN
        PERFORM eventloom._set_move_phase(tenant, 'kept');
    ELSE
        NULL;
    END CASE;
    RETURN (SELECT 'kept' FROM eventloom.tenants t WHERE t.tenant = tenant AND t.state <> 'moved');
END
$$;
-- The target's part in a move. eventloom_router calls these as a superuser.

-- Makes a fenced copy of the tenant, or takes over an old one, which must then be discarded.
CREATE OR REPLACE FUNCTION eventloom._begin_receiving(tenant text, move_id uuid, peer text, rows_left boolean, fingerprint text)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    last eventloom.tenant_moves;
BEGIN
    SELECT * INTO last FROM eventloom.tenant_moves m WHERE m.tenant = tenant FOR UPDATE;
    IF last.phase = 'fenced' THEN
        PERFORM eventloom._refuse_during_switch('this database cannot receive it', tenant);
    END IF;
    PERFORM eventloom._receive_tenant(tenant, 'moved', 'move_tenant');
    IF NOT rows_left AND last.rows_left IS NOT FALSE AND EXISTS (SELECT FROM eventloom._has_protected_rows(tenant)) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('an earlier move left rows of tenant "%s" in the target, and they may be the only ones', tenant),
            DETAIL = format('They are in %s.', (SELECT string_agg(t, ', ') FROM eventloom._has_protected_rows(tenant) t)),
            HINT = 'Copy what you need of them, and call eventloom_router.delete_old_copies().';
    END IF;
    PERFORM eventloom._drop_replication(tenant), eventloom._record_move(tenant, move_id, 'receiving', peer, rows_left, fingerprint);
END
$$;

-- Removes batches of what an earlier copy left, for a moment. Returns false when nothing is left.
CREATE OR REPLACE FUNCTION eventloom._clear_copy(tenant text, move_id uuid) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline CONSTANT timestamptz := clock_timestamp() + '500 ms';
    move CONSTANT eventloom.tenant_moves := eventloom._lock_move(tenant, move_id, '{receiving, abandoned}');
BEGIN
    WHILE eventloom._discard_rows(tenant, NOT move.rows_left) LOOP
        IF clock_timestamp() > deadline THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- Moves the sequences past the source's. With `room`, those of global keys go further: the moving tenant draws keys
-- there until the fence, and a tenant here must not draw one that has just arrived.
CREATE OR REPLACE FUNCTION eventloom._follow_sequences(positions jsonb, room boolean) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT count(eventloom._advance_sequence(s.sequence, p.last_value + CASE
        WHEN NOT room THEN 0
        WHEN q.seqincrement > 0 THEN least(1e6 * q.seqincrement, greatest(q.seqmax::numeric - p.last_value, 0) / 1000)::bigint
        ELSE greatest(1e6 * q.seqincrement, least(q.seqmin::numeric - p.last_value, 0) / 1000)::bigint END))
    FROM jsonb_to_recordset(positions) p (name text, column_name name, last_value bigint)
    JOIN eventloom._row_sequences s ON s.name = p.name COLLATE "C" AND s.column_name = p.column_name AND (s.global OR NOT room)
    JOIN pg_sequence q ON q.seqrelid = s.sequence
$$;

-- The pattern of the slots that the subscription will make on the source for its first copy. NULL without a subscription.
CREATE OR REPLACE FUNCTION eventloom._sync_slots(tenant text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('pg\_%s\_sync\_%%\_%s', s.oid, (c.system_identifier::numeric + 2::numeric ^ 64)::numeric(21) % (2::numeric ^ 64)::numeric(21))
    FROM eventloom._move_subscriptions s, pg_control_system() c WHERE s.tenant = $1
$$;

-- Lets the subscription run, also after it has stopped for an error or at a fence that was lifted.
CREATE OR REPLACE FUNCTION eventloom._follow_source(tenant text, move_id uuid) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._lock_move(tenant, move_id, '{receiving, ready}'), eventloom._set_move_phase(tenant, 'receiving');
    IF EXISTS (SELECT FROM eventloom._move_subscriptions s WHERE s.tenant = tenant AND NOT s.subenabled) THEN
        EXECUTE format('ALTER SUBSCRIPTION %I ENABLE', eventloom._replication_name(move_id));
    END IF;
END
$$;

-- Why the copy so far cannot be trusted, or NULL. `subscribed` is the number of tables that replication is to carry.
CREATE OR REPLACE FUNCTION eventloom._receiving_fault(tenant text, move_id uuid, subscribed integer) RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN (m.move_id = $2 AND m.phase IN ('receiving', 'ready')) IS NOT TRUE THEN 'the target has lost its copy'
        WHEN m.fingerprint <> eventloom._move_fingerprint(m.rows_left) THEN 'the target was altered, migrated or failed over'
        WHEN subscribed <> (SELECT count(*) FROM eventloom._move_subscriptions s JOIN pg_subscription_rel r ON r.srsubid = s.oid
                            WHERE s.tenant = $1) THEN 'the target''s subscription is gone or lacks tables' END
    FROM (SELECT) always LEFT JOIN eventloom.tenant_moves m ON m.tenant = $1
$$;

-- Waits until all tables are copied and the marker is here. The state is "arrived", "waiting", "idle" if the
-- subscription has no worker, or "stopped". It writes nothing, so that a new slot on this server does not wait for it.
CREATE OR REPLACE FUNCTION eventloom._await_marker(tenant text, marker uuid, patience interval) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    started CONSTANT timestamptz := clock_timestamp();
    subscription record;
    pending text[];
    state text;
BEGIN
    LOOP
        SELECT * INTO subscription FROM eventloom._move_subscriptions s WHERE s.tenant = tenant;
        pending := ARRAY(SELECT r.srrelid::regclass::text FROM pg_subscription_rel r
                         WHERE r.srsubid = subscription.oid AND r.srsubstate NOT IN ('s', 'r') ORDER BY 1);
        IF subscription.subenabled IS NOT TRUE THEN
            state := 'stopped';
        ELSIF pending = '{}' AND EXISTS (SELECT FROM eventloom.move_markers m WHERE (m.tenant, m.marker) = (tenant, marker)) THEN
            state := 'arrived';
        ELSIF clock_timestamp() - started > patience THEN
            state := CASE WHEN (SELECT count(w.pid) FROM pg_stat_subscription w WHERE w.subid = subscription.oid)
                               > (pending <> '{}')::integer THEN 'waiting' ELSE 'idle' END;
        END IF;
        EXIT WHEN state IS NOT NULL;
        PERFORM pg_sleep(least(0.001 + extract(epoch FROM clock_timestamp() - started) / 20, 0.02));
    END LOOP;
    -- Until the copy of the events commits, looking for the head would read all of them and find none.
    RETURN jsonb_build_object('state', state, 'pending', pending, 'head', CASE
        WHEN 'eventloom.events' <> ALL (pending) THEN eventloom._head(tenant)
        ELSE (SELECT coalesce(max(c.tuples_processed), 0) FROM pg_stat_subscription w JOIN pg_stat_progress_copy c USING (pid)
              WHERE w.subid = subscription.oid AND w.relid = 'eventloom.events'::regclass) END);
END
$$;

-- Stores what _send_rows returned for these names. `first` removes the tenant's rows from those tables beforehand.
CREATE OR REPLACE FUNCTION eventloom._receive_rows(tenant text, move_id uuid, names text[], first boolean, rows text[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    relations CONSTANT regclass[] := ARRAY(
        SELECT t.relation FROM unnest(names) WITH ORDINALITY u (name, place)
        LEFT JOIN eventloom._moved_tables t ON t.name = u.name COLLATE "C" ORDER BY u.place);
BEGIN
    PERFORM eventloom._lock_move(tenant, move_id, '{receiving, ready}'), eventloom._set_move_phase(tenant, 'receiving');
    PERFORM eventloom._clear_rows(tenant, r) FROM unnest(relations) r WHERE first;
    PERFORM eventloom._write_rows(tenant, relations[g.place], eventloom._stored_columns(relations[g.place]), g.rows)
    FROM (SELECT split_part(r, ':', 1)::integer AS place, array_agg(substr(r, strpos(r, ':') + 1)) AS rows
          FROM unnest(_receive_rows.rows) r GROUP BY 1) g;
END
$$;

-- Checks what copying does not: foreign keys, and deferrable keys. It reads all of the tenant's protected rows.
CREATE OR REPLACE FUNCTION eventloom._check_copy(tenant text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._check_references(tenant);
    SELECT eventloom._advance_sequences(tenant);
$$;

-- Replication lets a collision in a deferrable global key through, up to the fence. This reads only tables that have one.
CREATE OR REPLACE FUNCTION eventloom._has_deferred_collision(tenant text) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce(bool_or(eventloom._breaks_deferrable_key(tenant, k)), false)
    FROM eventloom.global_keys g
    JOIN pg_constraint declared ON declared.conrelid = g.relation AND declared.conname = g.key AND declared.condeferrable
    JOIN pg_constraint k ON k.conindid = ANY (eventloom._with_partitions(declared.conindid)) AND k.contype = declared.contype
    JOIN pg_class c ON c.oid = k.conrelid AND c.relkind = 'r'
    WHERE declared.contype <> 'f' AND eventloom._protected_root(g.relation) IS NOT NULL
$$;

-- Takes what _seal_move returned, and waits for its marker. The result has the state of _await_marker, and then the
-- fault that kept this copy from getting ready, or the roles that had a grant and do not exist on this server.
CREATE OR REPLACE FUNCTION eventloom._get_ready(
    tenant text, move_id uuid, subscribed integer, check_rows boolean, seal jsonb, patience interval
) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    report jsonb := '{"state": "arrived"}'::jsonb;
    fault text;
BEGIN
    IF subscribed > 0 THEN
        report := eventloom._await_marker(tenant, (seal ->> 'marker')::uuid, patience);
        IF report ->> 'state' <> 'arrived' THEN
            RETURN report;
        END IF;
    END IF;
    PERFORM eventloom._lock_move(tenant, move_id, '{receiving, ready}'), eventloom._lock_tenant(tenant, '{moved}');
    fault := coalesce(eventloom._receiving_fault(tenant, move_id, subscribed),
                      CASE WHEN eventloom._head(tenant) <> (seal ->> 'head')::bigint THEN 'the two logs end differently' END);
    IF fault IS NOT NULL THEN
        RETURN report || jsonb_build_object('fault', fault);
    ELSIF subscribed > 0 THEN
        EXECUTE format('ALTER SUBSCRIPTION %I DISABLE', eventloom._replication_name(move_id));
    END IF;
    PERFORM eventloom._check_copy(tenant) WHERE check_rows OR eventloom._has_deferred_collision(tenant);
    PERFORM eventloom._follow_sequences(seal -> 'sequences', false);

    PERFORM eventloom._check_triggers(t, operation)
    FROM unnest('{eventloom.tenant_grants, eventloom.retention_decisions, eventloom.audit}'::regclass[]) t,
         unnest('{INSERT, DELETE}'::text[]) operation;
    DELETE FROM eventloom.tenant_grants g WHERE g.tenant = tenant;
    INSERT INTO eventloom.tenant_grants SELECT tenant, r.oid FROM pg_roles r WHERE seal -> 'grants' ? r.rolname;
    DELETE FROM eventloom.retention_decisions d
    WHERE d.tenant = tenant AND d.decided_at < (seal -> 'decisions' -> 0 ->> 'decided_at')::timestamptz;
    INSERT INTO eventloom.retention_decisions
    SELECT * FROM jsonb_populate_recordset(NULL::eventloom.retention_decisions, seal -> 'decisions') ON CONFLICT DO NOTHING;
    IF seal -> 'erasures' <> '[]' THEN
        INSERT INTO eventloom.audit
        SELECT * FROM jsonb_populate_recordset(NULL::eventloom.audit, seal -> 'erasures')
        EXCEPT SELECT * FROM eventloom.audit a WHERE a.tenant = tenant;
    END IF;

    UPDATE eventloom.tenant_moves m SET tenant_state = seal ->> 'state' WHERE m.tenant = tenant;
    PERFORM eventloom._set_move_phase(tenant, 'ready');
    RETURN report || jsonb_build_object('missing_roles', (seal -> 'grants') - ARRAY(SELECT r.rolname::text FROM pg_roles r));
END
$$;

-- Call it only once the source has handed over. Returns the head.
CREATE OR REPLACE FUNCTION eventloom._open_tenant(tenant text, move_id uuid) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    move eventloom.tenant_moves := eventloom._lock_move(tenant, move_id, '{ready, opened}');
BEGIN
    IF move.phase = 'ready' THEN
        PERFORM eventloom._lock_tenant(tenant, '{moved}');
        PERFORM eventloom._set_state(tenant, move.tenant_state, 'move_tenant'), eventloom._set_move_phase(tenant, 'opened');
    END IF;
    RETURN eventloom._head(tenant);
END
$$;

-- Call it only once the source has kept the tenant. Returns whether this database has a copy from that move.
CREATE OR REPLACE FUNCTION eventloom._abandon_move(tenant text, move_id uuid) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._move_phase(tenant, move_id) IN ('receiving', 'ready', 'abandoned') THEN
        PERFORM eventloom._abandon_copy(tenant);
        RETURN true;
    END IF;
    RETURN false;
END
$$;
-- The moves that are under way here, or have left a part of their replication behind.

CREATE OR REPLACE FUNCTION eventloom._move_status() RETURNS TABLE (
    tenant text, move_id uuid, phase text, peer text, age interval, stalled boolean, slots name[], wal_bytes bigint
)
    LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH slots AS MATERIALIZED (
        SELECT s.slot_name, m.tenant, s.wal_status = 'lost' AS lost, wal.head - s.restart_lsn AS wal_bytes,
               -- A move's own slot is active even with nothing left to send. Its other slots last only while they copy.
               s.active AND (NOT s.slot_name ^@ 'eventloom_move_'
                             OR wal.head - s.confirmed_flush_lsn > pg_size_bytes('16 MB')) AS sending
        FROM pg_replication_slots s LEFT JOIN eventloom._move_slots m USING (slot_name),
             (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END) wal (head)
        WHERE s.database = current_database() AND (m.tenant IS NOT NULL OR s.slot_name ^@ 'eventloom_move_')
    ), held AS (
        SELECT s.tenant, array_agg(s.slot_name ORDER BY s.slot_name) AS slots, max(s.wal_bytes) AS wal_bytes,
               bool_or(s.lost) AS lost, bool_or(s.sending) AS sending
        FROM slots s GROUP BY s.tenant
    )
    SELECT m.tenant, m.move_id, m.phase, m.peer, greatest(statement_timestamp() - m.changed_at, '0'),
           h.lost IS TRUE OR m.changed_at < statement_timestamp() - interval '5 minutes' AND CASE m.phase
               WHEN 'sending' THEN h.sending IS NOT TRUE
               WHEN 'receiving' THEN NOT EXISTS (SELECT FROM pg_stat_subscription w WHERE w.subname = name AND w.pid IS NOT NULL)
               ELSE true END,
           coalesce(h.slots, '{}'), coalesce(h.wal_bytes, 0)::bigint
    FROM eventloom.tenant_moves m LEFT JOIN held h ON h.tenant = m.tenant, eventloom._replication_name(m.move_id) name
    WHERE m.phase IN ('sending', 'fenced', 'receiving', 'ready') OR h.tenant IS NOT NULL
       OR name IN (SELECT p.pubname FROM pg_publication p
                   UNION ALL
                   SELECT s.subname FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid WHERE d.datname = current_database())
    UNION ALL
    -- Slots whose move this database does not know, as after a restore.
    SELECT NULL, NULL, NULL, NULL, NULL, true, h.slots, coalesce(h.wal_bytes, 0)::bigint FROM held h WHERE h.tenant IS NULL
$$;

CREATE OR REPLACE VIEW eventloom.move_status WITH (security_invoker) AS SELECT * FROM eventloom._move_status();
COMMENT ON VIEW eventloom.move_status IS 'The unfinished moves from and to this database, and the WAL that their slots hold.';

-- The validator's rule. It is a warning, because one tenant's move must not hold up the others.
CREATE OR REPLACE VIEW eventloom._move_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', 'move_stalled',
       CASE WHEN m.tenant IS NULL THEN 'slot ' || array_to_string(m.slots, ', ') ELSE format('tenant "%s"', m.tenant) END,
       concat(CASE WHEN m.tenant IS NULL THEN 'No move that is recorded here uses it.'
                   ELSE format('Its move with "%s" has stopped in phase %s.', m.peer, m.phase) END,
              CASE WHEN m.slots <> '{}' THEN format(' It holds %s of WAL.', pg_size_pretty(m.wal_bytes)) END),
       NULL::text
FROM eventloom._move_status() m WHERE m.stalled;
-- What operators watch: totals for anyone who monitors, tenants for administrators.

CREATE OR REPLACE FUNCTION eventloom._metrics() RETURNS TABLE (name text, value double precision)
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT replace(c.name, 'microseconds', 'seconds'),
           c.value / CASE WHEN c.name LIKE '%microseconds' THEN 1e6 ELSE 1 END::float8
    FROM eventloom._counters() c
    UNION ALL
    VALUES ('events_bytes', pg_table_size('eventloom.events')),
           ('events_index_bytes', pg_indexes_size('eventloom.events')),
           ('tags_bytes', pg_total_relation_size('eventloom.event_tags')),
           ('snapshots_bytes', pg_total_relation_size('eventloom.snapshots')),
           ('archive_bytes', pg_total_relation_size('eventloom.archive_segments') + pg_total_relation_size('eventloom.archive_keys')
                             + pg_total_relation_size('eventloom.archived_streams')),
           ('removed_streams_bytes', pg_total_relation_size('eventloom.removed_streams'))
    UNION ALL
    SELECT 'tenants_' || s.state, count(t.tenant)
    FROM unnest('{provisioning, active, suspended, moved, deleted}'::text[]) s (state)
    LEFT JOIN eventloom.tenants t ON t.state = s.state
    GROUP BY s.state
    UNION ALL
    SELECT 'projections', count(*) FROM eventloom.projections
    UNION ALL
    SELECT m.*
    FROM (SELECT count(*) FILTER (WHERE p.state = 'paused') AS paused,
                 count(*) FILTER (WHERE p.state = 'retrying') AS retrying,
                 coalesce(sum(p.lag), 0) AS lag, coalesce(max(p.lag), 0) AS max_lag,
                 coalesce(sum(p.in_flight), 0) AS in_flight, coalesce(sum(p.parked), 0) AS parked
          FROM eventloom._progress p) totals,
    LATERAL (VALUES ('checkpoints_paused', paused), ('checkpoints_retrying', retrying),
                    ('projection_lag', lag), ('projection_max_lag', max_lag),
                    ('events_in_flight', in_flight), ('events_parked', parked)) m
    UNION ALL
    SELECT m.*
    FROM (SELECT count(t.fire_at) AS pending, count(*) - count(t.fire_at) AS failed,
                 count(*) FILTER (WHERE t.fire_at IS NOT NULL AND t.due_at < now() - interval '1 minute'
                                    AND s.state = ANY (eventloom._states('append'))) AS overdue
          FROM eventloom.timers t JOIN eventloom.tenants s USING (tenant)
          WHERE s.state = ANY (eventloom._states('read'))) totals,
    LATERAL (VALUES ('timers_pending', pending), ('timers_overdue', overdue), ('timers_failed', failed)) m
    UNION ALL
    -- Slots share the WAL, so the one that is furthest behind decides.
    SELECT m.*
    FROM (SELECT count(*) FILTER (WHERE s.stalled) AS stalled, coalesce(max(s.wal_bytes), 0) AS held
          FROM eventloom._move_status() s) totals,
    LATERAL (VALUES ('moves_stalled', stalled), ('move_wal_bytes_held', held)) m
$$;

CREATE OR REPLACE VIEW eventloom.metrics WITH (security_invoker) AS SELECT * FROM eventloom._metrics();
COMMENT ON VIEW eventloom.metrics IS 'Totals for this database. It never names a tenant or a stream.';

-- The first event from an offset on that is still stored. A segment that cannot be read is the validator's to report;
-- here it counts as old.
CREATE OR REPLACE FUNCTION eventloom._next_stored(
    tenant text, first bigint, last bigint, archived_through bigint, OUT tenant_offset bigint, OUT recorded_at timestamptz
)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF first > archived_through THEN
        SELECT e.tenant_offset, e.recorded_at INTO tenant_offset, recorded_at FROM eventloom.events e
        WHERE e.tenant = tenant AND e.tenant_offset BETWEEN first AND last ORDER BY e.tenant_offset LIMIT 1;
        RETURN;
    END IF;
    BEGIN
        SELECT e.tenant_offset, e.recorded_at INTO tenant_offset, recorded_at FROM eventloom._stored_events(tenant, NULL, first, last, 1) e;
    EXCEPTION WHEN data_corrupted OR feature_not_supported OR data_exception THEN
        tenant_offset := first;
    END;
END
$$;

-- How many offsets lie from the first stored event of a period to the head. It bisects, as times rise with offsets.
-- The first two probes, on either side of the archive's end, usually spare the archive.
CREATE OR REPLACE FUNCTION eventloom._events_since(tenant text, since timestamptz, head bigint, archived_through bigint) RETURNS bigint
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    low bigint := 1;
    high bigint := head;
    first_recent bigint := head + 1;
    middle bigint := least(archived_through + 1, head);
    event record;
BEGIN
    WHILE low <= high LOOP
        event := eventloom._next_stored(tenant, middle, high, archived_through);
        IF event.tenant_offset IS NULL OR event.recorded_at >= since THEN
            first_recent := coalesce(event.tenant_offset, first_recent);
            high := middle - 1;
        ELSE
            low := event.tenant_offset + 1;
        END IF;
        middle := CASE WHEN high = archived_through THEN high ELSE (low + high) / 2 END;
    END LOOP;
    RETURN head + 1 - first_recent;
END
$$;

-- The size of the archive's keys and of its list of streams, from samples. Keys are in the order of a 48-bit hash, so the
-- first rows stand for all by the share of hashes that they span. A name that fills many rows costs a few bytes an event.
CREATE OR REPLACE FUNCTION eventloom._archive_index_bytes(tenant text, archived_through bigint, archived_events bigint) RETURNS float8
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    most CONSTANT integer := 256;
    keys float8;
    streams float8;
BEGIN
    SELECT CASE WHEN count(*) < most THEN sum(k.bytes)
                ELSE greatest(avg(k.bytes) * least(count(DISTINCT k.hash) * 2 ^ 48 / (max(k.hash) + 1), archived_events), 5 * archived_events) END
    INTO keys
    FROM (SELECT ('x' || encode(substr(k.bound, 3, 6), 'hex'))::bit(48)::bigint AS hash,
                 1.45 * (octet_length(k.entries) + 100 + 2 * octet_length(tenant)) AS bytes
          FROM eventloom.archive_keys k WHERE k.tenant = tenant ORDER BY k.bound LIMIT most) k;

    SELECT sum(a.bytes) * archived_through / sum(o.high - o.low + 1) INTO streams
    FROM eventloom._sampled_offsets(archived_through) o,
    LATERAL (SELECT sum(160 + 4 * octet_length(tenant) + 2.6 * octet_length(a.stream)) FROM eventloom.archived_streams a
             WHERE a.tenant = tenant AND a.first_offset BETWEEN o.low AND o.high) a (bytes);
    RETURN coalesce(keys, 0) + coalesce(streams, 0);
END
$$;

-- The formulas are those of docs/sizing.md. The table's events count as the mean of the last 100; that scan starts at the
-- head, below whatever rolled-back appends have left in the index. The archive costs a row for each segment, and samples.
CREATE OR REPLACE FUNCTION eventloom._tenant_size(
    tenant text, recent interval, OUT events bigint, OUT estimated_bytes bigint, OUT recent_events bigint, OUT last_event_at timestamptz,
    OUT archived_events bigint, OUT removed_events bigint, OUT archive_bytes bigint
)
    LANGUAGE plpgsql STABLE STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
    SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    slack CONSTANT float8 := 1.5;  -- an index's pages are about two thirds full
    name integer := octet_length(tenant);
    through bigint := 0;
    last_archived bigint;
    segments bigint;
    each_event float8;
BEGIN
    SELECT eventloom._head(tenant), 0, 0, 0 INTO events, archived_events, removed_events, archive_bytes;
    SELECT coalesce(max(s.archived_through), 0), coalesce(max(s.removed_events), 0) INTO through, removed_events
    FROM eventloom.log_starts s WHERE s.tenant = tenant;

    SELECT max(e.recorded_at), avg(
               80 + name + e.stream + e.contents + coalesce(e.append_id, 0) + CASE WHEN e.tags > 0 THEN 24 + 6 * e.tags + e.tag_bytes ELSE 13 END
               + slack * (49 + 2 * name + e.stream + CASE WHEN e.append_position = 1 THEN coalesce(18 + name + e.append_id, 0) ELSE 0 END)
               + e.tags * (41 + name) + e.tag_bytes + slack * (e.tags * (25 + name) + e.tag_bytes))
    INTO last_event_at, each_event
    FROM (SELECT e.recorded_at, e.append_position, octet_length(e.stream) AS stream, octet_length(e.append_id) AS append_id,
                 octet_length(e.type) + coalesce(pg_column_size(e.data), 0) + pg_column_size(e.metadata) AS contents,
                 cardinality(e.tags) AS tags, octet_length(array_to_string(e.tags, '')) AS tag_bytes
          FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > through AND e.tenant_offset <= events
          ORDER BY e.tenant_offset DESC LIMIT 100) e;

    IF through > 0 THEN
        SELECT count(*), coalesce(sum(s.events), 0), coalesce(sum(150 + 1.05 * octet_length(s.body)), 0), max(s.last_offset)
        INTO segments, archived_events, archive_bytes, last_archived FROM eventloom.archive_segments s WHERE s.tenant = tenant;
        archive_bytes := archive_bytes + eventloom._archive_index_bytes(tenant, through, archived_events);
        IF last_event_at IS NULL AND segments > 0 THEN
            last_event_at := (eventloom._next_stored(tenant, last_archived, last_archived, through)).recorded_at;
        END IF;
    END IF;
    estimated_bytes := archive_bytes + greatest(events - archived_events - removed_events, 0) * coalesce(each_event, 0);
    recent_events := eventloom._events_since(tenant, now() - recent, events, through);
END
$$;

CREATE OR REPLACE FUNCTION eventloom._tenant_size(
    tenant text, OUT events bigint, OUT estimated_bytes bigint, OUT recent_events bigint, OUT last_event_at timestamptz
)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.events, s.estimated_bytes, s.recent_events, s.last_event_at FROM eventloom._tenant_size(tenant, '24 hours') s
$$;

CREATE OR REPLACE VIEW eventloom.tenant_stats WITH (security_invoker) AS
SELECT t.tenant, t.state, t.created_at, s.* FROM eventloom.tenants t, eventloom._tenant_size(t.tenant, '24 hours') s;
COMMENT ON VIEW eventloom.tenant_stats IS 'Each tenant''s state and size, and its events of the last 24 hours.';
-- Who holds up whom.

-- The top-level transaction that holds the lock on a tenant's row, or NULL.
CREATE OR REPLACE FUNCTION eventloom._lock_holder(tenant text) RETURNS xid
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_holder';

-- The advisory locks that hold a tenant's write intents.
CREATE OR REPLACE FUNCTION eventloom._intent_locks(tenant text) RETURNS TABLE (classid oid, objid oid, objsubid smallint)
    LANGUAGE c STRICT ROWS 2 AS 'MODULE_PATHNAME', 'eventloom_intent_locks';

-- First the holders of tenants' locks; those who wait for a row queue on its tuple lock. Then the writers
-- that a deletion or a move has to wait for; it waits for their transactions.
CREATE OR REPLACE FUNCTION eventloom._blockers() RETURNS TABLE (
    tenant text, pid integer, prepared_gid text, role text, application_name text, state text,
    open_for interval, waiting_pids integer[], longest_wait interval
)
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH held AS MATERIALIZED (
        SELECT t.tenant, t.ctid AS location, eventloom._lock_holder(t.tenant) AS holder
        FROM eventloom.tenants t WHERE t.xmax <> 0
    ), locks AS MATERIALIZED (
        SELECT * FROM pg_locks
    ), intents AS MATERIALIZED (
        SELECT l.* FROM locks l JOIN pg_database d ON d.oid = l.database
        WHERE l.locktype = 'advisory' AND l.objsubid > 2 AND l.mode = 'ShareLock' AND d.datname = current_database()
    )
    SELECT h.tenant, a.pid, p.gid, coalesce(a.usename, p.owner), a.application_name, coalesce(a.state, 'prepared'),
           clock_timestamp() - coalesce(a.xact_start, p.prepared), coalesce(w.pids, '{}'), clock_timestamp() - w.since
    FROM held h
    LEFT JOIN pg_stat_activity a ON a.backend_xid = h.holder
    LEFT JOIN pg_prepared_xacts p ON p.transaction = h.holder
    LEFT JOIN (SELECT format('(%s,%s)', l.page, l.tuple)::tid AS location,
                      array_agg(l.pid ORDER BY l.pid) AS pids, min(waiting.waitstart) AS since
               FROM pg_locks l
               JOIN pg_locks waiting ON waiting.pid = l.pid AND NOT waiting.granted
               WHERE l.locktype = 'tuple' AND l.relation = 'eventloom.tenants'::regclass
                 AND l.database = (SELECT d.oid FROM pg_database d WHERE d.datname = current_database())
               GROUP BY l.page, l.tuple) w ON w.location = h.location
    WHERE h.holder IS NOT NULL
    UNION ALL
    SELECT i.tenant, a.pid, p.gid, coalesce(a.usename, p.owner), a.application_name, coalesce(a.state, 'prepared'),
           clock_timestamp() - coalesce(a.xact_start, p.prepared), coalesce(w.pids, '{}'), clock_timestamp() - w.since
    FROM (SELECT DISTINCT t.tenant, l.pid, l.virtualtransaction
          FROM eventloom.tenants t, eventloom._intent_locks(t.tenant) k JOIN intents l USING (classid, objid, objsubid)
          WHERE t.state <> ALL (eventloom._states('write')) AND EXISTS (TABLE intents)) i
    LEFT JOIN pg_stat_activity a ON a.pid = i.pid
    LEFT JOIN (locks x JOIN pg_prepared_xacts p ON p.transaction = x.transactionid)
           ON x.virtualtransaction = i.virtualtransaction AND x.pid IS NULL AND i.pid IS NULL
    CROSS JOIN LATERAL (SELECT array_agg(l.pid ORDER BY l.pid) AS pids, min(l.waitstart) AS since FROM locks l
                        WHERE NOT l.granted AND (l.virtualxid = i.virtualtransaction OR l.transactionid = p.transaction)) w
$$;

CREATE OR REPLACE VIEW eventloom.blockers WITH (security_invoker) AS SELECT * FROM eventloom._blockers();
COMMENT ON VIEW eventloom.blockers IS 'Who holds which tenant''s lock or holds up its deletion or move, how long that transaction has been open, and who waits.';
-- Whether this database's tenants could be spread evenly over several.

-- Largest tenant first, each onto the shard where it adds least to the sum of the squared loads.
-- Data and writes count separately, so that an archive is paired with a busy tenant.
CREATE OR REPLACE FUNCTION eventloom._plan_shards(shards integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    data_loads float8[] := array_fill(0, ARRAY[shards]);
    write_loads float8[] := data_loads;
    members integer[] := array_fill(0, ARRAY[shards]);
    lightest integer;
    next record;
BEGIN
    DELETE FROM eventloom.shard_plan;
    FOR next IN
        SELECT * FROM (SELECT s.tenant, s.estimated_bytes / greatest(sum(s.estimated_bytes) OVER (), 1) AS data_share,
                              s.recent_events / greatest(sum(s.recent_events) OVER (), 1) AS write_share
                       FROM eventloom.tenant_stats s WHERE s.state = ANY (eventloom._states('write'))) shares
        ORDER BY data_share + write_share DESC, tenant
    LOOP
        SELECT s.shard INTO lightest
        FROM unnest(data_loads, write_loads, members) WITH ORDINALITY s (data, writes, tenants, shard)
        ORDER BY s.data * next.data_share + s.writes * next.write_share, s.tenants, s.shard LIMIT 1;
        data_loads[lightest] := data_loads[lightest] + next.data_share;
        write_loads[lightest] := write_loads[lightest] + next.write_share;
        members[lightest] := members[lightest] + 1;
        -- The conflict can only be with a plan that the snapshot hides, which this turns into 40001.
        INSERT INTO eventloom.shard_plan VALUES (next.tenant, lightest, next.data_share, next.write_share) ON CONFLICT DO NOTHING;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.shard_readiness(shards integer) RETURNS eventloom.shard_report
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tolerance CONSTANT numeric := 1.25;  -- times an even share
    report eventloom.shard_report;
    heaviest numeric;
BEGIN
    PERFORM eventloom._check_given(shards, 'shards');
    IF shards NOT BETWEEN 1 AND 256 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "shards" must be from 1 to 256';
    END IF;
    LOCK eventloom.shard_report IN SHARE ROW EXCLUSIVE MODE;
    PERFORM eventloom._plan_shards(shards);

    report.shards := shards;
    report.reported_at := clock_timestamp();
    SELECT array_agg(round(s.data, 3) ORDER BY s.shard), array_agg(round(s.writes, 3) ORDER BY s.shard),
           max(greatest(s.data, s.writes)), sum(s.tenants)
    INTO report.data_shares, report.write_shares, heaviest, report.tenants
    FROM (SELECT n AS shard, count(p.tenant) AS tenants, coalesce(sum(p.data_share), 0)::numeric AS data,
                 coalesce(sum(p.write_share), 0)::numeric AS writes
          FROM generate_series(1, shards) n LEFT JOIN eventloom.shard_plan p ON p.shard = n GROUP BY n) s;
    SELECT p.tenant, round(greatest(p.data_share, p.write_share)::numeric, 3) INTO report.largest_tenant, report.largest_share
    FROM eventloom.shard_plan p ORDER BY greatest(p.data_share, p.write_share) DESC, p.tenant LIMIT 1;
    report.largest_share := coalesce(report.largest_share, 0);

    IF report.largest_share * least(shards, greatest(report.tenants, 2)) > tolerance THEN
        report.verdict := 'dominant_tenant';
        report.advice := format('Tenant "%s" has %s%% of the data or of the writes. No split by tenant can balance that: '
                                'give it its own database, then ask again.',
                                report.largest_tenant, round(100 * report.largest_share));
    ELSIF report.tenants < shards THEN
        report.verdict := 'too_few_tenants';
        report.advice := 'Some shards would stay empty. Use fewer, unless more tenants are coming.';
    ELSIF heaviest * shards > tolerance THEN
        report.verdict := 'uneven';
        report.advice := format('The heaviest shard would have %s times an even share. Try another number of shards.',
                                round(heaviest * shards, 2));
    ELSE
        report.verdict := 'ready';
        report.advice := 'The tenants spread evenly; eventloom.shard_plan says how.';
    END IF;

    DELETE FROM eventloom.shard_report;
    INSERT INTO eventloom.shard_report SELECT report.* ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('shard_readiness', NULL, jsonb_build_object('shards', shards, 'verdict', report.verdict));
    RETURN report;
END
$$;
COMMENT ON FUNCTION eventloom.shard_readiness IS
    'Reports how the tenants'' data and recent writes would spread over that many shards, and keeps the report.';
-- What the validator's rules have in common.

-- Every table with tenants' rows. `root` is the protected table that it is, or is part of.
-- Materialized, or a nested loop would walk all the trees again for each of its rows.
CREATE OR REPLACE VIEW eventloom._guarded_tables WITH (security_invoker) AS
WITH guarded AS MATERIALIZED (
    SELECT g.*, (SELECT a.attnum FROM pg_attribute a WHERE a.attrelid = g.relation AND a.attname = g.tenant_column) AS tenant_number
    FROM (SELECT t.relation, NULL::regclass AS root, 'tenant'::name AS tenant_column, t.kind <> 'administrative' AS scoped
          FROM eventloom._own_tables t
          UNION ALL
          SELECT member, m.relation, m.tenant_column, true
          FROM eventloom._manifest m, eventloom._table_tree(m.relation) member
          WHERE (SELECT c.relpersistence <> 't' FROM pg_class c WHERE c.oid = member)) g
)
TABLE guarded;

-- The roles that can reach any tenant's rows. Only what they have made can be an error: an error stops
-- every activation, which a role confined to its own tenants must not be able to do.
CREATE OR REPLACE VIEW eventloom._trusted_roles (role) WITH (security_invoker) AS
SELECT r.oid FROM pg_roles r
WHERE r.rolbypassrls OR pg_has_role(r.oid, 'eventloom_service', 'USAGE') OR pg_has_role(r.oid, 'eventloom_admin', 'USAGE')
UNION
SELECT c.relowner FROM eventloom.protected_tables m JOIN pg_class c ON c.oid = m.relation;

-- A fix that alters a table. A superuser may run it, so it must not take rights or a search_path from its session:
-- rebuilding a key calls the functions and casts that the table's owner chose.
CREATE OR REPLACE FUNCTION eventloom._fix_as_owner(relation regclass, statement text) RETURNS text
    LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('SELECT eventloom.run_as_owner(%L, %L);', relation, statement)
$$;
-- The validator's rules on keys.

-- Puts text at the start of the first parenthesis that follows a marker, outside quoted names.
CREATE OR REPLACE FUNCTION eventloom._lead_with(definition text, marker text, addition text) RETURNS text
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT overlay(definition PLACING addition || ', ' FROM length(head) + 1 FOR 0)
    FROM substring(definition, '^(?:"[^"]*"|[^"])*?' || marker || '(?:"[^"]*"|[^"(])*\(') head
$$;

-- A foreign key's definition with the tenant added to both sides. NULL if one has it already, or if
-- the key would then treat NULLs differently: the tenant is never NULL, and must not be set to it.
CREATE OR REPLACE FUNCTION eventloom._foreign_key_with_tenant(key oid, child_column name, parent_column name) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN k.confdeltype IN ('n', 'd') AND k.confdelsetcols IS NULL
                THEN overlay(widened PLACING format(' (%s)', own.list)
                             FROM length(substring(widened, '^.* ON DELETE SET (?:NULL|DEFAULT)')) + 1 FOR 0)
                ELSE widened END
    FROM pg_constraint k,
    LATERAL (SELECT string_agg(quote_ident(a.attname), ', ') AS list, bool_or(a.attname = child_column) AS has_tenant
             FROM pg_attribute a WHERE a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)) own,
    eventloom._lead_with(eventloom._lead_with(pg_get_constraintdef(k.oid), 'FOREIGN KEY', quote_ident(child_column)),
                         ' REFERENCES ', quote_ident(parent_column)) widened
    WHERE k.oid = key AND NOT own.has_tenant AND k.confmatchtype <> 'f' AND k.confupdtype NOT IN ('n', 'd')
      AND NOT EXISTS (SELECT FROM pg_attribute a
                      WHERE a.attrelid = k.confrelid AND a.attnum = ANY (k.confkey) AND a.attname = parent_column)
$$;

CREATE OR REPLACE VIEW eventloom._key_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH global AS (
    SELECT g.relation::oid, g.key FROM eventloom.global_keys g
)
SELECT CASE WHEN child.relation IS NOT NULL
              OR (SELECT c.relowner FROM pg_class c WHERE c.oid = k.conrelid) IN (TABLE eventloom._trusted_roles)
            THEN 'error' ELSE 'warning' END,
       'foreign_key_without_tenant', format('%I on %s', k.conname, k.conrelid::regclass),
       format('It lets a row refer to, and so discover, another tenant''s row in %s.', parent.relation),
       CASE WHEN child.scoped AND widened IS NOT NULL THEN
           concat_ws(' ',
               CASE WHEN parent.root IS NOT NULL THEN eventloom._fix_as_owner(parent.relation,
                   format('CREATE UNIQUE INDEX ON %s (%I, %s)', parent.relation, parent.tenant_column,
                          (SELECT string_agg(quote_ident(a.attname), ', ') FROM pg_attribute a
                           WHERE a.attrelid = k.confrelid AND a.attnum = ANY (k.confkey)))) END,
               eventloom._fix_as_owner(child.relation,
                   format('ALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %2$I %s', child.relation, k.conname, widened))) END
FROM pg_constraint k
JOIN eventloom._guarded_tables parent ON parent.relation = k.confrelid AND parent.scoped
LEFT JOIN eventloom._guarded_tables child ON child.relation = k.conrelid
CROSS JOIN eventloom._foreign_key_with_tenant(k.oid, child.tenant_column, parent.tenant_column) widened
WHERE k.contype = 'f' AND k.conparentid = 0 AND (k.conrelid, k.conname) NOT IN (TABLE global)
  AND NOT EXISTS (SELECT FROM unnest(k.conkey, k.confkey) AS pair (own, foreign_column)
                  WHERE pair.foreign_column = parent.tenant_number
                    AND pair.own = coalesce(child.tenant_number, pair.own))
UNION ALL
SELECT 'warning', 'foreign_key_to_tenants', format('%I on %s', k.conname, k.conrelid::regclass),
       'Its share locks on the tenant''s row slow every append down.',
       eventloom._fix_as_owner(k.conrelid, format('ALTER TABLE %s DROP CONSTRAINT %I', k.conrelid::regclass, k.conname))
FROM pg_constraint k
WHERE k.confrelid = 'eventloom.tenants'::regclass AND k.conparentid = 0
UNION ALL
SELECT 'error', CASE WHEN i.indisexclusion THEN 'exclusion_without_tenant' ELSE 'unique_without_tenant' END,
       format('%I on %s', c.relname, g.relation),
       'It lets one tenant''s value block, and so reveal, another''s. If that is meant, call declare_global_key().',
       CASE WHEN i.indisexclusion THEN 'CREATE EXTENSION IF NOT EXISTS btree_gist; ' ELSE '' END ||
       eventloom._fix_as_owner(g.relation, CASE
            WHEN k.oid IS NULL THEN
                format('DROP INDEX %s; %s', c.oid::regclass,
                       replace(eventloom._lead_with(pg_get_indexdef(c.oid), ' USING ', quote_ident(g.tenant_column)),
                               ' ON ONLY ', ' ON '))
            ELSE format('ALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %2$I %s', g.relation, k.conname,
                     eventloom._lead_with(pg_get_constraintdef(k.oid), ' ',
                         quote_ident(g.tenant_column) || CASE WHEN i.indisexclusion THEN ' WITH =' ELSE '' END)) END)
FROM eventloom._guarded_tables g
JOIN pg_index i ON i.indrelid = g.relation AND (i.indisunique OR i.indisexclusion)
JOIN pg_class c ON c.oid = i.indexrelid AND NOT c.relispartition
LEFT JOIN pg_constraint k ON k.conindid = c.oid AND k.contype IN ('p', 'u', 'x')
WHERE g.scoped AND (i.indrelid, c.relname) NOT IN (TABLE global)
  AND NOT EXISTS (SELECT FROM generate_series(1, i.indnkeyatts) n
                  WHERE i.indkey[n - 1] = g.tenant_number
                    AND coalesce((SELECT o.oprname FROM pg_operator o WHERE o.oid = k.conexclop[n]), '=') = '=');
-- The validator's rules on policies and indexes.

-- Each index that we need, and what the table has of exactly that definition, under any name and storage options.
-- `valid` is NULL if it has none.
CREATE OR REPLACE VIEW eventloom._index_states WITH (security_invoker) AS
SELECT x.relation, x.name, x.key, found.valid, found.index
FROM eventloom._own_indexes x,
LATERAL (SELECT bool_or(i.indisvalid) AS valid, min(i.indexrelid)::regclass AS index
         FROM pg_index i
         WHERE i.indrelid = x.relation AND i.indimmediate AND i.indnatts = i.indnkeyatts
           AND starts_with(pg_get_indexdef(i.indexrelid),
                           format('CREATE UNIQUE INDEX %I ON %s USING btree %s',
                                  (SELECT c.relname FROM pg_class c WHERE c.oid = i.indexrelid),
                                  x.relation, split_part(x.key, ' WHERE ', 1)))
           AND coalesce(pg_get_expr(i.indpred, i.indrelid), '') = split_part(x.key, ' WHERE ', 2)) found;

-- The tables that seem to hold tenants' rows and are neither listed nor part of a protected table. The column is the
-- one in the policy, or else one whose default is the scope, as in a copy made with LIKE, or else one with a telling name.
-- Printing a default without its table takes no lock; only a generated column's needs the table.
CREATE OR REPLACE VIEW eventloom._unlisted_tables WITH (security_invoker) AS
WITH signs (relation, tenant_column, rank) AS (
    SELECT p.polrelid, a.attname, 1
    FROM pg_policy p
    LEFT JOIN pg_depend d ON d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                         AND d.refobjid = p.polrelid AND d.refobjsubid > 0
    LEFT JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
    WHERE p.polname = 'eventloom_tenant'
    UNION ALL
    SELECT a.attrelid, a.attname, 2
    FROM pg_attrdef d JOIN pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum
    WHERE CASE WHEN a.attgenerated = '' THEN pg_get_expr(d.adbin, 0) END
          IN ('eventloom.current_tenant()', 'eventloom._current_tenant_uuid()', 'eventloom._current_tenant_bigint()')
    UNION ALL
    SELECT a.attrelid, a.attname, 3 FROM pg_attribute a WHERE a.attname IN ('tenant', 'tenant_id'))
SELECT DISTINCT ON (c.oid) c.oid::regclass AS relation, c.relowner AS owner, s.tenant_column, s.rank = 1 AS has_policy,
       c.oid IN (SELECT relation FROM eventloom._manifest) AS guarded
FROM signs s JOIN pg_class c ON c.oid = s.relation
WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT c.relispartition
  AND c.relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'eventloom', 'eventloom_router')
  AND c.oid NOT IN (SELECT relation FROM eventloom.protected_tables)
  AND c.oid NOT IN (SELECT relation FROM eventloom._guarded_tables WHERE relation <> root)
ORDER BY c.oid, s.rank, s.tenant_column;

-- protect_table needs an administrator, so no fix calls it as the owner. It evaluates nothing that the owner wrote.
CREATE OR REPLACE VIEW eventloom._table_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH expected AS (
    SELECT p.relation, NULL::regclass AS root, p.name, p.permissive, p.grantee, p.visible, p.writable,
           eventloom._fix_as_owner(p.relation, format('DROP POLICY IF EXISTS %I ON %s; %s', p.name, p.relation, p.definition)) AS fix
    FROM eventloom._own_policies p
    UNION ALL
    SELECT g.relation, g.root, 'eventloom_tenant', false, 'public', c.comparison,
           format('(%s AND eventloom._writable(eventloom.current_tenant()))', c.comparison),
           format('SELECT eventloom.protect_table(%L, %L);', g.root, g.tenant_column)
    FROM eventloom._guarded_tables g
    LEFT JOIN LATERAL eventloom._tenant_column(g.relation, g.tenant_column) c ON true
    WHERE g.root IS NOT NULL
), checked AS (
    SELECT e.*, c.relrowsecurity AND c.relforcerowsecurity AS enforced, p.oid IS NULL AS missing,
           (p.polcmd = '*' AND p.polpermissive = e.permissive
            AND p.polroles = ARRAY[CASE WHEN e.grantee = 'public' THEN 0 ELSE to_regrole(e.grantee)::oid END]
            AND pg_get_expr(p.polqual, p.polrelid) = e.visible
            AND pg_get_expr(p.polwithcheck, p.polrelid) = e.writable) IS TRUE AS intact
    FROM expected e
    JOIN pg_class c ON c.oid = e.relation
    LEFT JOIN pg_policy p ON p.polrelid = e.relation AND p.polname = e.name
)
SELECT DISTINCT 'error', 'row_security_off', relation::text, 'Row-level security is not enabled and forced.',
       eventloom._fix_as_owner(relation, format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', relation))
FROM checked WHERE NOT enforced AND relation = coalesce(root, relation)
UNION ALL
SELECT 'error', CASE WHEN missing THEN 'policy_missing' ELSE 'policy_changed' END, relation::text,
       format('Its policy %s is %s.', name, CASE WHEN missing THEN 'missing' ELSE 'not as eventloom made it' END), fix
FROM checked WHERE NOT intact AND relation = coalesce(root, relation)
UNION ALL
SELECT 'error', 'partition_exposed', relation::text, format('It can be read around the policy of %s.', root), fix
FROM checked WHERE NOT (enforced AND intact) AND relation <> root
UNION ALL
SELECT 'error', 'parent_exposed', i.inhparent::regclass::text,
       format('A query on it reads around the policy of %s.', g.relation),
       format('SELECT eventloom.protect_table(%L, %L);', i.inhparent::regclass, g.tenant_column)
FROM eventloom._guarded_tables g
JOIN pg_inherits i ON i.inhrelid = g.relation
WHERE i.inhparent NOT IN (SELECT relation FROM eventloom._guarded_tables)
UNION ALL
SELECT 'error', CASE WHEN x.valid IS NULL THEN 'index_missing' ELSE 'index_invalid' END, 'eventloom.' || x.name,
       format('%s needs a valid unique index on %s.', x.relation, x.key),
       eventloom._fix_as_owner(x.relation, CASE
           WHEN NOT x.valid THEN format('REINDEX INDEX %s', x.index)
           WHEN x.name LIKE '%pkey' THEN
               format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I, ADD CONSTRAINT %2$I PRIMARY KEY %s', x.relation, x.name, x.key)
           ELSE format('DROP INDEX IF EXISTS eventloom.%I; CREATE UNIQUE INDEX %1$I ON %s %s', x.name, x.relation, x.key)
       END)
FROM eventloom._index_states x
WHERE x.valid IS NOT TRUE
UNION ALL
-- The owner of a protected table can stop activations and deletions, so no fix makes an ordinary role one.
SELECT 'warning', CASE WHEN t.has_policy THEN 'table_not_listed' ELSE 'table_not_protected' END, t.relation::text,
       CASE WHEN NOT t.has_policy THEN format('It has the column %I, but no isolation.', t.tenant_column)
            WHEN t.guarded THEN 'It has the policy eventloom_tenant, but is not in eventloom.protected_tables.'
            ELSE 'It has a policy eventloom_tenant, but is not in eventloom.protected_tables, and delete_tenant skips it.' END,
       CASE WHEN t.owner IN (TABLE eventloom._trusted_roles) AND t.tenant_column IS NOT NULL
                 AND NOT (t.has_policy AND EXISTS (SELECT FROM pg_inherits i WHERE i.inhrelid = t.relation))
            THEN format('SELECT eventloom.protect_table(%L, %L);', t.relation, t.tenant_column) END
FROM eventloom._unlisted_tables t;
-- The validator's rules on views and functions that go around a policy.

-- A view or function that nobody but its owner can use is only a warning. Temporary ones are ignored.
CREATE OR REPLACE VIEW eventloom._detour_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE reads AS (
    SELECT DISTINCT r.ev_class AS reader, c.relowner AS owner, r.rulename, d.refclassid, d.refobjid
    FROM pg_rewrite r
    JOIN pg_class c ON c.oid = r.ev_class AND c.relpersistence <> 't'
    JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid AND d.refobjid <> r.ev_class
), routines AS NOT MATERIALIZED (
    SELECT p.* FROM pg_proc p
    WHERE p.pronamespace <> pg_my_temp_schema() AND NOT pg_is_other_temp_schema(p.pronamespace)
), sources (class, id) AS (
    SELECT 'pg_class'::regclass::oid, g.relation::oid FROM eventloom._guarded_tables g WHERE g.scoped
    UNION
    SELECT 'pg_proc'::regclass, p.oid FROM routines p WHERE p.prorettype = 'eventloom.envelope'::regtype AND p.proretset
    UNION
    SELECT 'pg_class'::regclass, r.reader FROM reads r JOIN sources s ON (s.class, s.id) = (r.refclassid, r.refobjid)
), source_names AS MATERIALIZED (
    SELECT s.*, lower(coalesce(c.relname, q.proname)) AS name,
           coalesce(c.relowner, q.proowner) IN (TABLE eventloom._trusted_roles) AS trusted
    FROM sources s
    LEFT JOIN pg_class c ON s.class = 'pg_class'::regclass AND c.oid = s.id
    LEFT JOIN pg_proc q ON s.class = 'pg_proc'::regclass AND q.oid = s.id
), shared AS (
    -- Anyone can define a view on top of another, but it works only if its owner may use that one.
    SELECT c.*, CASE WHEN c.relowner IN (TABLE eventloom._trusted_roles)
                      AND (EXISTS (SELECT FROM aclexplode(c.relacl) a WHERE a.grantee <> c.relowner)
                           OR EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attacl IS NOT NULL)
                           OR c.oid IN (SELECT refobjid FROM reads
                                        WHERE refclassid = 'pg_class'::regclass
                                          AND has_table_privilege(owner, refobjid, 'SELECT, INSERT, UPDATE, DELETE')))
                     THEN 'error' ELSE 'warning' END AS severity
    FROM pg_class c WHERE c.oid IN (SELECT reader FROM reads)
), definers AS MATERIALIZED (
    -- Printing a body locks the tables in it, so the others' are not printed.
    SELECT p.oid, p.proowner, lower(coalesce(pg_get_function_sqlbody(p.oid), p.prosrc)) AS body,
           p.prorettype = 'trigger'::regtype OR p.proacl IS NULL
               OR EXISTS (SELECT FROM aclexplode(p.proacl) a WHERE a.grantee <> p.proowner) AS callable
    FROM routines p
    JOIN pg_roles o ON o.oid = p.proowner
    WHERE p.prosecdef AND (o.rolbypassrls OR pg_has_role(o.oid, 'eventloom_service', 'USAGE'))
      AND NOT EXISTS (SELECT FROM pg_depend d
                      WHERE d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e')
)
SELECT DISTINCT v.severity, 'view_bypasses_policy', v.oid::regclass::text,
       format('It reads tenants'' rows with the rights of %s, which the policy does not bind.', v.relowner::regrole),
       eventloom._fix_as_owner(v.oid, CASE
           WHEN r.rulename = '_RETURN' THEN format('ALTER VIEW %s SET (security_invoker = true)', v.oid::regclass)
           ELSE format('DROP RULE %I ON %s', r.rulename, v.oid::regclass) END)
FROM shared v
JOIN reads r ON r.reader = v.oid AND r.refclassid = 'pg_class'::regclass
JOIN eventloom._guarded_tables g ON g.relation = r.refobjid
JOIN pg_roles o ON o.oid = v.relowner
WHERE v.relkind <> 'm'
  -- These check their caller themselves.
  AND NOT (v.relnamespace = 'eventloom'::regnamespace
           AND v.relname IN ('_status_tenants', '_visible_timers', 'parked_events', 'projection_failures', 'maintenance_rules'))
  AND (o.rolsuper OR o.rolbypassrls OR NOT g.scoped AND pg_has_role(o.oid, 'eventloom_admin', 'USAGE'))
  AND (r.rulename <> '_RETURN'
       OR NOT EXISTS (SELECT FROM pg_options_to_table(v.reloptions)
                      WHERE CASE WHEN option_name = 'security_invoker' THEN option_value::boolean END))
UNION ALL
SELECT v.severity, 'materialized_view_bypasses_policy', v.oid::regclass::text,
       'It keeps tenants'' rows where no policy can apply. Use a projection into a protected table.',
       eventloom._fix_as_owner(v.oid, format('DROP MATERIALIZED VIEW %s', v.oid::regclass))
FROM shared v
WHERE v.relkind = 'm' AND ('pg_class'::regclass::oid, v.oid) IN (TABLE sources)
UNION ALL
-- A reader can name a view after any word of a body, so such a match alone is no error and has no fix.
SELECT CASE WHEN f.uses_source AND p.callable THEN 'error' ELSE 'warning' END, 'function_bypasses_policy',
       p.oid::regprocedure::text,
       format('It %s with the rights of %s, which reach every tenant.',
              CASE WHEN f.uses_source THEN 'uses tenants'' rows' WHEN f.dynamic THEN 'runs dynamic SQL'
                   ELSE format('may use %I, which gives tenants'' rows,', f.mentioned) END, p.proowner::regrole),
       CASE WHEN f.uses_source OR f.dynamic THEN format('ALTER ROUTINE %s SECURITY INVOKER;', p.oid::regprocedure) END
FROM definers p,
LATERAL (SELECT min(s.name) COLLATE "default" AS mentioned, p.body ~ '\mexecute\M' AS dynamic,
                bool_or(s.trusted OR EXISTS (SELECT FROM pg_depend d
                                             WHERE (d.classid, d.objid, d.refclassid, d.refobjid)
                                                 = ('pg_proc'::regclass, p.oid, s.class, s.id))) AS uses_source
         FROM source_names s
         WHERE CASE WHEN strpos(p.body, s.name) > 0
                    THEN p.body ~ format('(?<!\w)%s(?!\w)', regexp_replace(s.name, '[[:punct:]]', '\\\&', 'g')) END) f
WHERE f.mentioned IS NOT NULL OR f.dynamic;
-- The validator's rules on roles and their privileges.

-- What others than the owner may do to our tables and the protected ones.
CREATE OR REPLACE VIEW eventloom._table_privileges WITH (security_invoker) AS
SELECT c.oid::regclass AS relation, c.relnamespace = 'eventloom'::regnamespace AS ours, a.grantee, a.privilege_type
FROM pg_class c,
LATERAL (SELECT c.relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) l (acl),
aclexplode(l.acl) a
WHERE a.grantee <> c.relowner AND c.relkind IN ('r', 'p')
  AND (c.relnamespace = 'eventloom'::regnamespace OR c.oid IN (SELECT relation FROM eventloom._guarded_tables));

-- Those of these roles that are application roles. The tenants' grants are as many as the tenants,
-- so the rules name their few suspects first, and the grants are read only if that leaves a doubt.
CREATE OR REPLACE FUNCTION eventloom._application_roles(suspects oid[]) RETURNS SETOF oid
    LANGUAGE sql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE memberships (suspect, role) AS (
        SELECT s, s FROM unnest(suspects) s
        UNION
        SELECT k.suspect, m.roleid FROM memberships k JOIN pg_auth_members m ON m.member = k.role
    )
    SELECT k.suspect FROM memberships k
    GROUP BY k.suspect
    HAVING CASE WHEN bool_or(k.role IN ('eventloom_reader'::regrole, 'eventloom_service'::regrole)
                             OR k.role IN (SELECT p.grantee FROM eventloom._table_privileges p WHERE NOT p.ours)) THEN true
                ELSE EXISTS (SELECT FROM eventloom.tenant_grants g WHERE g.role::oid = ANY (array_agg(k.role))) END
$$;

CREATE OR REPLACE VIEW eventloom._role_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'error', 'role_bypasses_policy', role::regrole::text, 'It is an application role, and no policy binds it.',
       format('ALTER ROLE %s NOBYPASSRLS;', role::regrole)
FROM eventloom._application_roles(ARRAY(SELECT r.oid FROM pg_roles r WHERE r.rolbypassrls AND NOT r.rolsuper)) role
UNION ALL
SELECT 'warning', 'role_bypasses_policy', role::regrole::text,
       'It is an application role and a superuser, so no policy binds it. Give the application a role of its own.', NULL
FROM eventloom._application_roles(ARRAY(SELECT r.oid FROM pg_roles r WHERE r.rolsuper)) role
UNION ALL
SELECT DISTINCT 'error', CASE p.privilege_type WHEN 'TRUNCATE' THEN 'role_can_truncate'
                                               WHEN 'TRIGGER' THEN 'role_can_add_triggers' ELSE 'role_can_write' END,
       g.name, format('It has %s on %s, which goes around eventloom''s checks.', p.privilege_type, p.relation),
       eventloom._fix_as_owner(p.relation, format('REVOKE %s ON %s FROM %s CASCADE', p.privilege_type, p.relation, g.name))
FROM eventloom._table_privileges p,
LATERAL (SELECT CASE WHEN p.grantee = 0 THEN 'PUBLIC' ELSE p.grantee::regrole::text END AS name) g
WHERE p.privilege_type IN ('TRUNCATE', 'TRIGGER') OR p.ours AND p.privilege_type IN ('INSERT', 'UPDATE', 'DELETE')
UNION ALL
SELECT 'error', 'role_can_write', role::regrole::text, 'As a member of pg_write_all_data it can write events directly.',
       CASE WHEN EXISTS (SELECT FROM pg_auth_members m WHERE m.member = role AND m.roleid = to_regrole('pg_write_all_data'))
            THEN format('REVOKE pg_write_all_data FROM %s;', role::regrole) END
FROM eventloom._application_roles(ARRAY(
    SELECT r.oid FROM pg_roles r
    WHERE NOT r.rolsuper AND r.rolname <> 'pg_write_all_data' AND pg_has_role(r.oid, 'pg_write_all_data', 'USAGE'))) role
UNION ALL
-- No fix: the table's triggers and index expressions would run with the new owner's rights.
SELECT 'warning', 'role_owns_table', c.relowner::regrole::text,
       format('It is an application role, and as the owner of %s can truncate it or lift its policy. '
              'Review the table''s triggers, rules and indexes, then give it another owner.', m.relation), NULL
FROM eventloom.protected_tables m
JOIN pg_class c ON c.oid = m.relation
WHERE c.relowner IN (SELECT eventloom._application_roles(ARRAY(
    SELECT DISTINCT o.relowner FROM eventloom.protected_tables t JOIN pg_class o ON o.oid = t.relation
    WHERE NOT pg_has_role(o.relowner, 'eventloom_admin', 'USAGE'))));
-- The validator's rules on handlers and triggers. None has a fix: dropping a projection loses its checkpoints,
-- and giving a handler a new owner vouches for the old one's code.
CREATE OR REPLACE VIEW eventloom._handler_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', x.rule, format('projection "%s" version %s', p.name, p.version), x.problem, NULL::text
FROM eventloom.projections p
LEFT JOIN pg_roles r ON r.oid = p.owner
CROSS JOIN parse_ident(p.handler, false) path
LEFT JOIN pg_namespace n ON n.nspname = path[1]::name
LEFT JOIN LATERAL (SELECT * FROM pg_proc f
                   WHERE f.pronamespace = n.oid AND f.proname = path[2]::name AND f.prokind = 'f' AND NOT f.proretset
                     AND f.pronargs = 1 AND f.proargtypes[0] IN ('eventloom.envelope'::regtype, 'eventloom.envelope[]'::regtype)
                   ORDER BY f.proargtypes[0] <> 'eventloom.envelope'::regtype LIMIT 1) f ON true,
LATERAL (SELECT CASE p.mode WHEN 'inline' THEN 'Appends of its events fail' ELSE 'It cannot advance' END) e (effect),
LATERAL (VALUES
    (r.oid IS NULL, 'handler_role_missing',
     format('The role that it runs as has been dropped. %s. Call adopt_projection() as an ordinary role.', e.effect)),
    (f.oid IS NULL, 'handler_missing',
     format('Its handler %s(eventloom.envelope) does not exist. %s.', p.handler, e.effect)),
    (NOT (has_function_privilege(r.oid, f.oid, 'EXECUTE') AND has_schema_privilege(r.oid, f.pronamespace, 'USAGE')),
     'handler_missing', format('It runs as %s, which may not call its handler %s. %s.', p.owner, p.handler, e.effect)),
    (r.rolsuper OR r.rolbypassrls, 'handler_bypasses_policy',
     format('It runs as %s, which no policy binds, so it can change every tenant''s rows. '
            'Call adopt_projection() as an ordinary role.', p.owner)),
    (NOT pg_has_role(f.proowner, r.oid, 'USAGE'), 'handler_has_other_owner',
     format('%s owns its handler %s, and so can run any code as %s.', f.proowner::regrole, p.handler, p.owner))
) x (applies, rule, problem)
WHERE p.handler IS NOT NULL AND x.applies
UNION ALL
SELECT 'warning', 'model_table_missing', format('projection "%s" version %s', p.name, p.version),
       format('Its table %s does not exist, so it cannot be rebuilt. Give alter_projection() its tables.', t), NULL
FROM eventloom.projections p, unnest(p.tables) t, parse_ident(t) path
WHERE NOT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                  WHERE (n.nspname, c.relname) = (path[1]::name, path[2]::name))
UNION ALL
-- Only a superuser can add such a trigger, and may not have meant to vouch for the function's owner.
SELECT 'warning', 'trigger_borrows_rights', format('%I on %s', g.tgname, t.relation),
       format('%s owns its function %s, which administration or a consumer''s call can run as a superuser. '
              'Make the function SECURITY DEFINER.', f.proowner::regrole, f.oid::regprocedure), NULL
FROM eventloom._tables t
JOIN pg_trigger g ON g.tgrelid = t.relation AND g.tgenabled <> 'D'
JOIN pg_proc f ON f.oid = g.tgfoid AND NOT f.prosecdef
JOIN pg_roles o ON o.oid = f.proowner AND NOT o.rolsuper
-- C code inserts into these as the acting role, and the rest is refused by _check_triggers.
WHERE t.name NOT IN ('events', 'event_tags', 'snapshots', 'audit');
-- The validator's rules on upcasters. As with handlers, none has a fix.
CREATE OR REPLACE VIEW eventloom._upcaster_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', x.rule, format('upcaster of type "%s"', u.from_type), x.problem, NULL::text
FROM eventloom.upcasters u
LEFT JOIN pg_roles r ON r.oid = u.owner
CROSS JOIN parse_ident(u.function, false) path
LEFT JOIN pg_namespace n ON n.nspname = path[1]::name
LEFT JOIN pg_proc f ON f.pronamespace = n.oid AND f.proname = path[2]::name AND f.prokind = 'f' AND NOT f.proretset
                   AND f.pronargs = 1 AND f.proargtypes[0] = 'jsonb'::regtype AND f.prorettype = 'jsonb'::regtype AND f.provolatile = 'i',
LATERAL (VALUES
    (r.oid IS NULL, 'upcaster_broken',
     'The role that it runs as has been dropped, so reads of its events fail. Call create_upcaster() as an ordinary role.'),
    (f.oid IS NULL, 'upcaster_broken',
     format('There is no IMMUTABLE function %s(jsonb) that returns jsonb, so reads of its events fail.', u.function)),
    (NOT (has_function_privilege(r.oid, f.oid, 'EXECUTE') AND has_schema_privilege(r.oid, f.pronamespace, 'USAGE')), 'upcaster_broken',
     format('It runs as %s, which may not call %s, so reads of its events fail.', u.owner, u.function)),
    (r.rolsuper OR r.rolbypassrls, 'upcaster_bypasses_policy',
     format('It runs as %s, which no policy binds, so it can read every tenant''s rows. Call create_upcaster() as an ordinary role.', u.owner)),
    (NOT pg_has_role(f.proowner, r.oid, 'USAGE'), 'upcaster_has_other_owner',
     format('%s owns its function %s, and so can run any code as %s.', f.proowner::regrole, u.function, u.owner))
) x (applies, rule, problem)
WHERE u.function IS NOT NULL AND x.applies;
-- The validator's rules on captured tables.
CREATE OR REPLACE VIEW eventloom._capture_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE captured AS MATERIALIZED (
    SELECT k.relation::regclass, c.relowner AS owner, k.tgname, k.tgenabled, k.excluded
    FROM eventloom._captures k JOIN pg_class c ON c.oid = k.relation AND c.relpersistence <> 't'
), column_types (relation, owner, name, type) AS (
    -- With the types inside domains, arrays and rows, as a conversion to JSON looks into those.
    SELECT k.relation, k.owner, a.attname, a.atttypid
    FROM captured k
    JOIN pg_attribute a ON a.attrelid = k.relation AND a.attnum > 0 AND a.attname::text <> ALL (k.excluded)
    UNION
    SELECT k.relation, k.owner, k.name, part.type
    FROM column_types k
    JOIN pg_type t ON t.oid = k.type,
    LATERAL (VALUES (t.typbasetype), (t.typelem)
             UNION ALL
             SELECT a.atttypid FROM pg_attribute a WHERE a.attrelid = t.typrelid AND a.attnum > 0) part (type)
    WHERE part.type <> 0
)
SELECT 'warning', 'capture_disabled', k.relation::text,
       'Its changes make no events. Those made meanwhile stay missing when the trigger is enabled again.',
       eventloom._fix_as_owner(k.relation, format('ALTER TABLE ONLY %s ENABLE TRIGGER %I', k.relation, k.tgname))
FROM captured k WHERE k.tgenabled IN ('D', 'R')
UNION ALL
SELECT 'warning', 'capture_outdated', k.relation::regclass::text, k.problem || ' Call capture_table again.', NULL
FROM eventloom._outdated_captures k WHERE k.relation IN (SELECT relation FROM captured)
UNION ALL
SELECT 'warning', 'capture_dropped', c.oid::regclass::text,
       'Its capture trigger was dropped, so its changes make no events. Call capture_table or uncapture_table.', NULL
FROM pg_trigger t
JOIN pg_class c ON c.oid = t.tgrelid AND c.relpersistence <> 't' AND NOT c.relispartition
WHERE t.tgfoid = 'eventloom._capture_truncate()'::regprocedure AND c.oid NOT IN (SELECT relation FROM captured)
UNION ALL
SELECT 'warning', 'child_not_captured', c.oid::regclass::text,
       format('Its rows are part of the captured table %s, but their changes make no events.', k.relation), NULL
FROM captured k
JOIN pg_inherits i ON i.inhparent = k.relation
JOIN pg_class c ON c.oid = i.inhrelid AND c.relpersistence <> 't'
WHERE c.oid NOT IN (SELECT relation FROM captured)
UNION ALL
SELECT 'warning', 'capture_runs_cast', format('%I on %s', k.name, k.relation),
       format('%s owns %s, which casts %s to %s, and so can run any code as whoever writes the table. '
              'Drop the cast or exclude the column.',
              f.proowner::regrole, f.oid::regprocedure, k.type::regtype, x.casttarget::regtype), NULL
FROM column_types k
JOIN pg_cast x ON x.castsource = k.type AND x.casttarget IN ('json'::regtype, 'jsonb'::regtype)
JOIN pg_proc f ON f.oid = x.castfunc
WHERE NOT pg_has_role(f.proowner, k.owner, 'USAGE');
-- The validator's rules on logs that were changed by hand or restored in part.

-- Up to 32 runs of 16 offsets, spread evenly from a log's first to its last. They cover a log of 512 events.
CREATE OR REPLACE FUNCTION eventloom._sampled_offsets(head bigint) RETURNS TABLE (low bigint, high bigint)
    LANGUAGE sql IMMUTABLE ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.skipped + 1, least(s.skipped + 16, head)
    FROM least(32, ceil(head / 16.0)) runs, generate_series(0, runs - 1) n,
    LATERAL (SELECT div(n * (head - 16), greatest(runs - 1, 1))::bigint) s (skipped)
$$;

-- Whether a stream's event is in the table, or is recorded as archived or removed. It unpacks no segment.
CREATE OR REPLACE FUNCTION eventloom._has_had(tenant text, stream text, stream_version bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
BEGIN
    RETURN EXISTS (SELECT FROM eventloom.events e WHERE (e.tenant, e.stream, e.stream_version) = (tenant, stream, stream_version))
        OR EXISTS (SELECT FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, stream) AND a.stream_version >= stream_version)
        OR EXISTS (SELECT FROM eventloom.removed_streams r WHERE (r.tenant, r.stream) = (tenant, stream) AND r.stream_version >= stream_version);
END
$$;

-- What is wrong with a segment, or with the keys of its first event. NULL if nothing is.
CREATE OR REPLACE FUNCTION eventloom._segment_damage(tenant text, first_offset bigint, last_offset bigint) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT format('the archive''s index lacks the event at offset %s', e.tenant_offset)
            FROM eventloom._stored_events(tenant, NULL, first_offset, last_offset, 1) e
            WHERE eventloom._archived_offset(tenant, e.stream, e.stream_version) IS DISTINCT FROM e.tenant_offset
               OR NOT EXISTS (SELECT FROM eventloom.archived_streams a WHERE (a.tenant, a.stream) = (tenant, e.stream)));
EXCEPTION WHEN data_corrupted OR feature_not_supported OR data_exception THEN
    RETURN SQLERRM;
END
$$;

-- The part of a log that archiving or removal has reached. A gap there proves nothing, so its events are counted
-- if they are few. Otherwise each sampled event must follow its stream's previous one.
CREATE OR REPLACE FUNCTION eventloom._past_damage(tenant text, archived_through bigint, last_removed bigint, removed_events bigint)
    RETURNS TABLE (rule text, problem text)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    most CONSTANT integer := 512;
    reach bigint := greatest(archived_through, last_removed);
    lacking bigint;
    place bigint;
BEGIN
    SELECT reach - removed_events - s.events - e.events INTO lacking
    FROM (SELECT count(*), coalesce(sum(s.events), 0)
          FROM (SELECT s.events FROM eventloom.archive_segments s WHERE s.tenant = tenant ORDER BY s.last_offset LIMIT most + 1) s) s (segments, events),
         (SELECT count(*)
          FROM (SELECT FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > archived_through AND e.tenant_offset <= reach
                ORDER BY e.tenant_offset LIMIT most + 1) e) e (events)
    WHERE s.segments <= most AND e.events <= most;

    IF lacking > 0 THEN
        RETURN QUERY SELECT 'events_missing', format(
            'Its log lacks %s events up to offset %s that were not removed, so versions, retries and rebuilds are wrong.', lacking, reach);
    ELSIF lacking IS NULL THEN
        SELECT min(missing.tenant_offset) INTO place FROM (
            -- An offset that no removal has reached, or the start of an archived stream, must be in a segment.
            SELECT wanted.tenant_offset
            FROM eventloom._sampled_offsets(archived_through) o,
            LATERAL (SELECT o.low WHERE o.low > last_removed UNION ALL SELECT o.high WHERE o.high > last_removed UNION ALL
                     (SELECT a.first_offset FROM eventloom.archived_streams a WHERE a.tenant = tenant AND a.first_offset >= o.low
                      ORDER BY a.first_offset LIMIT 1)) wanted (tenant_offset)
            WHERE ((eventloom._segment_at(tenant, wanted.tenant_offset)).first_offset <= wanted.tenant_offset) IS NOT TRUE
            UNION ALL
            SELECT e.tenant_offset - 1
            FROM eventloom._sampled_offsets(reach - archived_through) o,
            LATERAL (SELECT e.stream, e.stream_version, e.tenant_offset FROM eventloom.events e
                     WHERE e.tenant = tenant AND e.tenant_offset >= archived_through + o.low ORDER BY e.tenant_offset LIMIT 16) e
            WHERE e.stream_version > 1 AND NOT eventloom._has_had(tenant, e.stream, e.stream_version - 1)) missing;
        RETURN QUERY SELECT 'events_missing', format(
            'Its log lacks events at or before offset %s that were not removed, so versions, retries and rebuilds are wrong.', place)
        WHERE place IS NOT NULL;
    END IF;

    -- The first segment, the last, and two between them.
    RETURN QUERY
    SELECT 'archive_damaged', format('Reads of its archive fail or miss events: %s.', damage) COLLATE "default"
    FROM (SELECT DISTINCT s.* FROM generate_series(0, 3) n, eventloom._segment_at(tenant, div(n * archived_through::numeric, 3)::bigint) s
          WHERE s.last_offset IS NOT NULL
          UNION
          (SELECT s.first_offset, s.last_offset FROM eventloom.archive_segments s WHERE s.tenant = tenant ORDER BY s.last_offset DESC LIMIT 1)) s,
         eventloom._segment_damage(tenant, s.first_offset, s.last_offset) damage
    WHERE damage IS NOT NULL ORDER BY s.last_offset LIMIT 1;
END
$$;

-- Every look at the events is a short range of an index, whatever the statistics say. The head is the
-- last row that is there, since a damaged log need not have the order that appends rely on.
CREATE OR REPLACE FUNCTION eventloom._log_damage() RETURNS TABLE (rule text, tenant text, problem text)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
    WITH RECURSIVE logs (tenant, head) AS (
        (SELECT e.tenant, e.tenant_offset FROM eventloom.events e ORDER BY e.tenant DESC, e.tenant_offset DESC LIMIT 1)
        UNION ALL
        SELECT previous.* FROM logs l,
        LATERAL (SELECT e.tenant, e.tenant_offset FROM eventloom.events e WHERE e.tenant < l.tenant
                 ORDER BY e.tenant DESC, e.tenant_offset DESC LIMIT 1) previous
    ), live AS MATERIALIZED (
        -- The others are being loaded or removed.
        SELECT t.tenant, greatest(l.head, s.archived_through, s.last_removed, 0) AS head, s.removed_events,
               coalesce(s.archived_through, 0) AS archived_through, s.last_removed,
               greatest(s.archived_through, s.last_removed, 0) AS reach
        FROM eventloom.tenants t LEFT JOIN logs l ON l.tenant = t.tenant LEFT JOIN eventloom.log_starts s ON s.tenant = t.tenant
        WHERE t.state = ANY (eventloom._states('read'))
    ), samples AS MATERIALIZED (
        -- The table has every offset beyond the reach of archiving and removal. Before that, only the tags are checked here.
        SELECT l.tenant, o.low, o.high, s.complete OR o.high <= l.reach AS complete, s.tagged
        FROM live l,
        LATERAL (SELECT l.reach + o.low, l.reach + o.high FROM eventloom._sampled_offsets(l.head - l.reach) o
                 UNION ALL
                 SELECT l.archived_through + o.low, l.archived_through + o.high
                 FROM eventloom._sampled_offsets(l.reach - l.archived_through) o WHERE l.reach > l.archived_through) o (low, high),
        LATERAL (SELECT count(*) > o.high - o.low AS complete, min(e.tenant_offset) FILTER (WHERE e.tags <> '{}') AS tagged
                 FROM (SELECT e.tenant_offset, e.tags FROM eventloom.events e
                       WHERE e.tenant = l.tenant AND e.tenant_offset BETWEEN o.low AND o.high ORDER BY e.tenant_offset) e) s
    )
    SELECT 'tenant_missing', l.tenant, 'It has events, but no row in eventloom.tenants.'
    FROM (SELECT l.tenant FROM logs l UNION SELECT s.tenant FROM eventloom.log_starts s) l
    WHERE NOT EXISTS (SELECT FROM eventloom.tenants t WHERE t.tenant = l.tenant)
    UNION ALL
    SELECT d.rule, l.tenant, d.problem
    FROM live l, eventloom._past_damage(l.tenant, l.archived_through, l.last_removed, l.removed_events) d WHERE l.reach > 0
    UNION ALL
    SELECT 'archive_damaged', l.tenant, 'eventloom.log_starts does not record all that was archived or removed, so reads and appends miss it.'
    FROM live l
    WHERE (SELECT true FROM eventloom.archive_segments s WHERE s.tenant = l.tenant AND s.last_offset > l.archived_through LIMIT 1)
       OR (SELECT r.tenant_offset > coalesce(l.last_removed, 0) FROM eventloom.removed_streams r WHERE r.tenant = l.tenant LIMIT 1)
    UNION ALL
    SELECT 'events_missing', s.tenant,
           format('Its log lacks events between offsets %s and %s, so versions, retries and rebuilds are wrong.',
                  min(s.low), max(s.high))
    FROM samples s WHERE NOT s.complete GROUP BY s.tenant
    UNION ALL
    SELECT 'tags_missing', s.tenant,
           format('eventloom.event_tags lacks a tag of the event at offset %s, so queries and conditions miss events.', min(s.tagged))
    FROM samples s
    WHERE s.tagged IS NOT NULL
      AND (SELECT true FROM eventloom.event_tags g
           WHERE g.tenant = s.tenant AND g.tenant_offset = s.tagged
             AND g.tag = (SELECT e.tags[1] FROM eventloom.events e WHERE e.tenant = s.tenant AND e.tenant_offset = s.tagged)) IS NULL
    GROUP BY s.tenant
    UNION ALL
    SELECT 'checkpoint_beyond_head', l.tenant,
           format('Projection "%s" version %s is at offset %s and the log ends at %s, so it would skip new events.',
                  c.name, c.version, c.tenant_offset, l.head)
    FROM live l JOIN eventloom.checkpoints c ON c.tenant = l.tenant AND c.tenant_offset > l.head
    UNION ALL
    SELECT 'snapshot_without_event', l.tenant,
           format('Snapshots are of versions that its log lacks: %s in all, one of stream "%s".', count(*), min(s.stream))
    FROM live l JOIN eventloom.snapshots s ON s.tenant = l.tenant
    WHERE NOT eventloom._has_had(s.tenant, s.stream, s.stream_version)
    GROUP BY l.tenant
$$;

-- Warnings, because one tenant's damage must not hold up the others. Without our indexes
-- each look would read a whole table, so these rules wait until those are repaired.
CREATE OR REPLACE VIEW eventloom._log_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', d.rule, format('tenant "%s"', d.tenant), d.problem, NULL::text
FROM eventloom._log_damage() d
WHERE NOT EXISTS (SELECT FROM eventloom._index_states x WHERE x.valid IS NOT TRUE);
-- validate_tenancy. Each group of its rules is a view with the same columns;
-- they print names and expressions, so they need the settings that the function pins.

-- The groups in which a finding can be an error. They read the catalog, and none of the tenants' data.
-- A condition on the severity spares the work for warnings. Where the severity is computed it would only make
-- the planner expect single rows and choose nested loops, so OFFSET keeps it out.
CREATE OR REPLACE VIEW eventloom._isolation_findings WITH (security_invoker) AS
(TABLE eventloom._key_findings OFFSET 0)
UNION ALL TABLE eventloom._table_findings
UNION ALL (TABLE eventloom._detour_findings OFFSET 0)
UNION ALL TABLE eventloom._role_findings;

-- Sorted so that the fixes can be run in order: foreign keys before the keys that they need.
CREATE OR REPLACE FUNCTION eventloom.validate_tenancy()
    RETURNS TABLE (severity text, rule text, object text, problem text, fix text)
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    SELECT * FROM (TABLE eventloom._isolation_findings
                   UNION ALL TABLE eventloom._handler_findings
                   UNION ALL TABLE eventloom._upcaster_findings
                   UNION ALL TABLE eventloom._capture_findings
                   UNION ALL TABLE eventloom._log_findings
                   UNION ALL TABLE eventloom._move_findings) findings
    ORDER BY severity, rule, object, problem
$$;
COMMENT ON FUNCTION eventloom.validate_tenancy IS
    'Finds ways from one tenant to another''s data, and broken projections, upcasters, captures and logs. No rows on a healthy store.';
-- Taking a tenant live, or in from another database, which the validator must allow.

CREATE OR REPLACE FUNCTION eventloom._require_valid(refusal text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
DECLARE
    errors text[] := ARRAY(SELECT format('%s: %s', f.rule, f.object)
                           FROM eventloom._isolation_findings f WHERE f.severity = 'error' ORDER BY 1);
BEGIN
    IF errors <> '{}' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('%s while the validator reports errors', refusal),
            DETAIL = array_to_string(errors[:10], E'\n'),
            HINT = 'Run the fixes that eventloom.validate_tenancy() lists.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.activate_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._require_state(tenant, eventloom._states('activate')) <> 'active' THEN
        PERFORM eventloom._require_valid(format('tenant "%s" cannot be activated', tenant));
        PERFORM eventloom._lock_tenant(tenant, eventloom._states('activate'));
        PERFORM eventloom._set_state(tenant, 'active', 'activate_tenant');
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.activate_tenant IS
    'Takes a provisioning or suspended tenant live, unless validate_tenancy reports an error.';

-- The answer to a router that plans a move to this database.
CREATE OR REPLACE FUNCTION eventloom._offer_to_receive(tenant text, rows_left boolean) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fingerprint CONSTANT text := eventloom._move_fingerprint(rows_left);
BEGIN
    PERFORM eventloom._require_valid(format('tenant "%s" cannot move there', tenant));
    RETURN eventloom._move_offer(rows_left, false) || jsonb_build_object('fingerprint', fingerprint);
END
$$;
-- The event triggers that watch DDL on protected tables.
--
-- They fire for every role, so they are SECURITY DEFINER, use only catalogs and the manifest, and run nobody's code.
-- They are written in PL/pgSQL so that DDL still works in a session whose library lacks the entry points below.

-- See extension_drop.c, foreign_keys.c and protect.c.
CREATE OR REPLACE FUNCTION eventloom._begin_drop() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_begin_drop';
CREATE OR REPLACE FUNCTION eventloom._begin_alter_table() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_begin_alter_table';
CREATE OR REPLACE FUNCTION eventloom._end_alter_table(shrunk regclass) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_end_alter_table';
CREATE OR REPLACE FUNCTION eventloom._detaches_partition(command pg_ddl_command) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_detaches_partition';
CREATE OR REPLACE FUNCTION eventloom._is_protecting() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_is_protecting';

-- The setting eventloom.refuse_exposure. Any client can replace its value as it connects, before the library has
-- said that only superusers may. The server then falls back to the default, so this looks up what was configured.
CREATE OR REPLACE FUNCTION eventloom._refuses_exposure() RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(
        (SELECT s.setting FROM pg_settings s WHERE s.name = 'eventloom.refuse_exposure' AND s.source <> 'default'),
        (SELECT split_part(item, '=', 2) FROM pg_db_role_setting s, unnest(s.setconfig) item
         WHERE lower(item) ^@ 'eventloom.refuse_exposure='
           AND s.setdatabase IN (0, (SELECT d.oid FROM pg_database d WHERE d.datname = current_database()))
           AND s.setrole IN (0, (SELECT r.oid FROM pg_roles r WHERE r.rolname = session_user))
         ORDER BY s.setrole DESC, s.setdatabase DESC LIMIT 1),
        (SELECT f.setting FROM pg_file_settings f WHERE lower(f.name) = 'eventloom.refuse_exposure'
         ORDER BY f.seqno DESC LIMIT 1),
        'off')::boolean
$$;

-- Which of these tables, and of the partitions and children that they have just gained, are protected but exposed.
CREATE OR REPLACE FUNCTION eventloom._exposures(tables regclass[])
    RETURNS TABLE (relation regclass, tenant_column name, reason text)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
    WITH touched (relation) AS (
        SELECT unnest(tables)
        UNION
        SELECT eventloom._table_tree(i.inhrelid) FROM pg_inherits i
        WHERE i.inhparent = ANY (tables::oid[]) AND age(i.xmin) <= 0
    ), judged AS (
        SELECT t.relation, m.tenant_column,
               CASE WHEN NOT c.relrowsecurity THEN 'row-level security is disabled'
                    WHEN NOT c.relforcerowsecurity THEN 'row-level security is not forced'
                    WHEN NOT eventloom._has_tenant_policy(t.relation, m.tenant_column) THEN
                        'its policy eventloom_tenant is missing or changed'
                    ELSE (SELECT format('its parent %s is not protected', min(i.inhparent)::regclass)
                          FROM pg_inherits i
                          WHERE i.inhrelid = t.relation AND eventloom._protected_root(i.inhparent) IS NULL
                          HAVING count(*) > 0) END AS reason
        FROM touched t
        JOIN pg_class c ON c.oid = t.relation
        CROSS JOIN eventloom._protected_root(t.relation) root
        -- OFFSET keeps this a look-up of one table, where a join could read the whole manifest.
        CROSS JOIN LATERAL (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = root OFFSET 0) m)
    SELECT * FROM judged WHERE reason IS NOT NULL ORDER BY relation
$$;

CREATE OR REPLACE FUNCTION eventloom._report_exposures(tables regclass[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    exposed record;
    message text;
BEGIN
    -- A restore builds a table's protection step by step. It runs as a superuser, with row_security off.
    IF current_setting('is_superuser')::boolean AND NOT current_setting('row_security')::boolean
       OR to_regclass('eventloom.protected_tables') IS NULL THEN
        RETURN;
    END IF;
    IF NOT EXISTS (SELECT FROM eventloom.protected_tables m WHERE m.relation = ANY (tables))
       AND NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = ANY (tables::oid[]) AND p.polname = 'eventloom_tenant')
       AND NOT EXISTS (SELECT FROM pg_inherits i WHERE i.inhrelid = ANY (tables::oid[]) OR i.inhparent = ANY (tables::oid[])) THEN
        RETURN;
    END IF;
    BEGIN
        IF eventloom._is_protecting() THEN
            RETURN;
        END IF;
    EXCEPTION WHEN undefined_function OR undefined_file THEN
        NULL;
    END;

    FOR exposed IN SELECT * FROM eventloom._exposures(tables) LOOP
        message := format('protected table %s is exposed: %s', exposed.relation, exposed.reason);
        IF eventloom._refuses_exposure() THEN
            RAISE insufficient_privilege USING MESSAGE = message, DETAIL = 'eventloom.refuse_exposure is on.',
                HINT = 'Call eventloom.protect_table() on a new partition, child or parent before joining it to this one. '
                       'To lift the protection, call eventloom.unprotect_table().';
        END IF;
        RAISE WARNING USING MESSAGE = message, DETAIL = 'One tenant may now reach the rows of another.',
            HINT = format('Call eventloom.protect_table() on the topmost table, with the column %I.', exposed.tenant_column);
    END LOOP;
END
$$;

-- A partition that has just been detached keeps its policy and its rows, so it is listed in its own right, whoever owns it.
CREATE OR REPLACE FUNCTION eventloom._list_detached(parent regclass) RETURNS void
    LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    INSERT INTO eventloom.protected_tables
    SELECT c.oid, m.tenant_column
    FROM eventloom._manifest m, pg_policy p JOIN pg_class c ON c.oid = p.polrelid
    WHERE m.relation = eventloom._protected_root(parent) AND p.polname = 'eventloom_tenant'
      AND CASE WHEN eventloom._is_uncommitted(c.xmin) AND NOT c.relispartition AND c.relpersistence <> 't'
                    AND c.relnamespace <> 'eventloom'::regnamespace
               THEN coalesce(eventloom._protected_root(c.oid)::oid, c.oid) = c.oid
                    AND eventloom._has_tenant_policy(c.oid, m.tenant_column) END
    ON CONFLICT DO NOTHING
$$;

CREATE OR REPLACE FUNCTION eventloom._before_ddl() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF tg_tag = 'ALTER TABLE' THEN
        PERFORM eventloom._begin_alter_table();
    ELSE
        PERFORM eventloom._begin_drop();
    END IF;
EXCEPTION WHEN undefined_function OR undefined_file THEN
    IF tg_tag = 'DROP EXTENSION' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'this session lacks the library of eventloom that would keep protected tables closed',
            HINT = 'Reconnect. If the library is gone, disable the event trigger eventloom_before_ddl.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._after_ddl() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF tg_tag = 'ALTER TABLE' THEN
        BEGIN
            PERFORM eventloom._end_alter_table(min(c.objid)), eventloom._list_detached(min(c.objid))
            FROM pg_event_trigger_ddl_commands() c WHERE eventloom._detaches_partition(c.command);
        EXCEPTION WHEN undefined_function OR undefined_file THEN
            NULL;
        END;
    END IF;
    PERFORM eventloom._report_exposures(array_agg(coalesce(
        (SELECT p.polrelid FROM pg_policy p WHERE c.classid = p.tableoid AND p.oid = c.objid), c.objid)::regclass))
    FROM pg_event_trigger_ddl_commands() c WHERE c.classid IN ('pg_class'::regclass, 'pg_policy'::regclass);
END
$$;

-- A tool that rebuilds a table copies the rows that it can see, and under a scope those are one tenant's.
-- So this is for a transaction that has both created a table and dropped a protected one.
CREATE OR REPLACE FUNCTION eventloom._report_scoped_drop(tables text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    message CONSTANT text := format('dropping %s while a tenant is in scope removes the rows of all tenants', tables);
    hint CONSTANT text := 'A copy made in this scope has one tenant''s rows. To drop the table, first SET LOCAL eventloom.tenant = ''''.';
BEGIN
    IF eventloom._refuses_exposure() THEN
        RAISE insufficient_privilege USING MESSAGE = message, DETAIL = 'eventloom.refuse_exposure is on.', HINT = hint;
    END IF;
    RAISE WARNING USING MESSAGE = message, HINT = hint;
END
$$;

-- A table that went with its policy has no name any more. ALTER TABLE is reported at its end.
CREATE OR REPLACE FUNCTION eventloom._after_drop() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables regclass[] := ARRAY(SELECT d.objid FROM pg_event_trigger_dropped_objects() d
                               WHERE d.object_type = 'table' AND NOT d.is_temporary);
BEGIN
    -- Another table could get a dropped one's number.
    IF tables <> '{}' AND to_regclass('eventloom.protected_tables') IS NOT NULL THEN
        IF EXISTS (SELECT FROM eventloom.protected_tables m WHERE m.relation = ANY (tables)) THEN
            PERFORM eventloom._report_scoped_drop(string_agg(d.object_identity, ', '))
            FROM pg_event_trigger_dropped_objects() d JOIN eventloom.protected_tables m ON m.relation = d.objid
            WHERE d.object_type = 'table'
            HAVING CASE WHEN current_setting('eventloom.tenant', true) <> '' THEN EXISTS (
                SELECT FROM pg_class c JOIN pg_type made ON made.oid = c.reltype
                WHERE c.relkind IN ('r', 'p') AND eventloom._is_uncommitted(made.xmin)) END;
            DELETE FROM eventloom.protected_tables m WHERE m.relation = ANY (tables);
        END IF;
    END IF;
    IF tg_tag <> 'ALTER TABLE' THEN
        PERFORM eventloom._report_exposures(array_agg(to_regclass(format('%I.%I', d.address_names[1], d.address_names[2]))))
        FROM pg_event_trigger_dropped_objects() d
        WHERE d.object_type = 'policy' AND d.address_names[3] = 'eventloom_tenant'
        HAVING count(*) > 0;
    END IF;
END
$$;

CREATE EVENT TRIGGER eventloom_before_ddl ON ddl_command_start
    WHEN tag IN ('ALTER TABLE', 'DROP EXTENSION', 'DROP OWNED', 'DROP SCHEMA')
    EXECUTE FUNCTION eventloom._before_ddl();
CREATE EVENT TRIGGER eventloom_after_ddl ON ddl_command_end
    WHEN tag IN ('ALTER FOREIGN TABLE', 'ALTER POLICY', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA', 'CREATE TABLE')
    EXECUTE FUNCTION eventloom._after_ddl();
CREATE EVENT TRIGGER eventloom_after_drop ON sql_drop EXECUTE FUNCTION eventloom._after_drop();
ALTER EVENT TRIGGER eventloom_before_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER eventloom_after_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER eventloom_after_drop ENABLE ALWAYS;
-- What 0.1.0 had and nothing uses any more. A user's views and grants, and so a dump, may name any
-- function or view of a release, internal ones too. Hence none is ever dropped.

CREATE OR REPLACE FUNCTION eventloom._revoke_all(schema text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC'
        UNION
        SELECT a.grantee::regrole::text
        FROM pg_default_acl d, aclexplode(d.defaclacl) a
        WHERE a.grantee NOT IN (0, d.defaclrole) AND a.grantee <> to_regrole(quote_ident(current_user))
        UNION
        SELECT a.grantee::regrole::text
        FROM pg_namespace n, aclexplode(n.nspacl) a
        WHERE n.nspname = schema AND a.grantee NOT IN (0, n.nspowner)
          AND a.grantee <> to_regrole(quote_ident(current_user))
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA %I FROM %s', schema, grantee);
        EXECUTE format('REVOKE ALL ON ALL TABLES IN SCHEMA %I FROM %s', schema, grantee);
        EXECUTE format('REVOKE ALL ON ALL SEQUENCES IN SCHEMA %I FROM %s', schema, grantee);
        EXECUTE format('REVOKE ALL ON ALL ROUTINES IN SCHEMA %I FROM %s', schema, grantee);
    END LOOP;
END
$$;

CREATE OR REPLACE VIEW eventloom._checkpoint_records WITH (security_invoker) AS
SELECT c.tenant, to_jsonb(c) - 'tenant' || '{"kind": "checkpoint"}' AS record FROM eventloom.checkpoints c;

CREATE OR REPLACE FUNCTION eventloom._batch_deletion(relation regclass, condition text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._batch_deletion(relation, condition, 20000)
$$;

CREATE OR REPLACE FUNCTION eventloom._announce_checkpoint(tenant text, name text, version integer) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_announce_checkpoint';

CREATE OR REPLACE FUNCTION eventloom._record_protection(relation regclass, tenant_column name) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE insufficient_privilege USING
        MESSAGE = format('the protection of %s by column "%s" cannot be recorded directly', relation, tenant_column),
        HINT = 'Call eventloom.protect_table() or eventloom.unprotect_table().';
END
$$;

-- With these, a router of 0.1.0 copied a tenant's events, and left its other rows behind.
CREATE OR REPLACE FUNCTION eventloom._refuse_old_move() RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('database "%s" takes part only in the moves of eventloom_router 0.2.0 or later', current_database()),
        HINT = 'Update the router, or call eventloom_router.abort_move().';
END
$$;

CREATE OR REPLACE FUNCTION eventloom._fence(tenant text) RETURNS text
    LANGUAGE sql RETURN eventloom._refuse_old_move();

CREATE OR REPLACE FUNCTION eventloom._log_chunk(tenant text, after bigint, final boolean) RETURNS jsonb
    LANGUAGE sql RETURN eventloom._refuse_old_move()::jsonb;

CREATE OR REPLACE FUNCTION eventloom._store_chunk(tenant text, chunk jsonb) RETURNS bigint
    LANGUAGE sql RETURN eventloom._refuse_old_move()::bigint;

CREATE OR REPLACE FUNCTION eventloom._snapshot_chunk(tenant text, after text) RETURNS jsonb
    LANGUAGE sql RETURN eventloom._refuse_old_move()::jsonb;
-- Row-level security on our tables, once all of them exist.

SELECT eventloom._set_policies();
-- Every privilege that the extension gives. A name stands for all its overloads.

SELECT eventloom._set_privileges('eventloom', jsonb_build_object(
    -- Policies, defaults, casts and triggers run as the querying role, whichever that is.
    'public', '{
        eventloom, current_tenant, set_tenant, set_metadata, _current_tenant_uuid, _as_uuid, _current_tenant_bigint, _as_bigint,
        _durable, _writable, _pin_scope, _note_writer,
        _expected_from, _expected_in, _expected_out, _expected_recv, _expected_send
    }'::name[],

    'eventloom_reader', '{
        read_stream, read_log, read_query, read_append, stream_version, head_offset, list_streams, imported_offset, load_stream,
        offset_at, first_version, event_types, all_events, _all_events, _stored_events,
        _read_log_0_1, _read_query_0_1, _wait_for_events_0_1,
        checkpoint, save_checkpoint, claim_tenant, release_claim, wait_for_events, wait_for_projection,
        projection_status, _projection_status, _status_scope, _status_tenants, _claim_among,
        claim_events, _claim_events_among, ack_events, nack_event, parked_events,
        pending_timers, failed_timers, _visible_timers, _view_scope
    }' || ARRAY(SELECT name FROM eventloom._tables WHERE kind IN ('events', 'scoped') AND NOT hidden),

    'eventloom_writer', '{
        append, append_on_commit, append_many, append_if, close_stream, save_snapshot, schedule_append, cancel_scheduled
    }'::name[],

    'pg_monitor', '{metrics, _metrics}'::name[],

    'eventloom_admin', '{
        enable_multi_tenancy, create_tenant, grant_tenant, revoke_tenant, activate_tenant, suspend_tenant,
        decide_retention, delete_tenant,
        protect_table, unprotect_table, declare_global_key, undeclare_global_key, validate_tenancy, run_as_owner,
        define_event_type, undefine_event_type, require_event_types, create_upcaster, drop_upcaster, event_types,
        erase_stream, redact_events, import_events, export_tenant, import_tenant, restore_tenant,
        create_projection, create_inline_projection, adopt_projection, drop_projection, run_projections,
        alter_projection, rebuild_projection, apply_projections, pause_projection, resume_projection, skip_event,
        lock_projection, replay_projection, retry_parked, skip_parked,
        parked_events, projection_failures, pending_timers, failed_timers,
        capture_table, uncapture_table,
        set_expiry, drop_expiry, truncate_stream, set_archiving, archive_log, unarchive_log, run_maintenance, maintenance_rules, expiry_status,
        metrics, tenant_stats, blockers, projection_status, move_status, shard_readiness
    }' || ARRAY(SELECT name FROM eventloom._tables WHERE kind IN ('administrative', 'shared'))
    -- What their views, and their routines that are not SECURITY DEFINER, use in turn.
    || '{
        _check_name, _check_given,
        _manifest, _check_own_table, _check_root_table, _table_tree, _tenant_column,
        _add_protection, _remove_protection, _has_tenant_policy, _protected_root, _drop_scope_default,
        _capture, _capture_truncate, _capture_definition,
        _begin_deletion, _delete_batch,
        _verify_export, _record_kinds, _digest, _refuse_export,
        _metrics, _tenant_size, _blockers, _move_status, _projection_status, _status_scope, _status_tenants,
        _visible_timers, _view_scope, _stored_events, _expiry_status
    }'
));
-- Pins the registrants of 0.1.0, once the privileges are set. The server records a script's grants as the
-- extension's own, and every later dump would name those roles, even once they are gone. So that record is put back.
DO $$
DECLARE
    pin pg_catalog.oid := 'eventloom._registered_a_projection()'::pg_catalog.regprocedure;
    initial pg_catalog.aclitem[] := (SELECT ARRAY[pg_catalog.makeaclitem(p.proowner, p.proowner, 'EXECUTE', false)]
                                     FROM pg_catalog.pg_proc p WHERE p.oid = pin);
BEGIN
    PERFORM eventloom._pin(p.owner) FROM eventloom.projections p WHERE p.owner IS NOT NULL;
    IF FOUND THEN
        UPDATE pg_catalog.pg_init_privs i SET initprivs = initial
        WHERE (i.classoid, i.objoid) = ('pg_catalog.pg_proc'::pg_catalog.regclass::pg_catalog.oid, pin);
        DELETE FROM pg_catalog.pg_shdepend d USING pg_catalog.pg_database b
        WHERE b.datname = pg_catalog.current_database() AND d.deptype = 'i'
          AND (d.dbid, d.classid, d.objid) = (b.oid, 'pg_catalog.pg_proc'::pg_catalog.regclass::pg_catalog.oid, pin);
    END IF;
END
$$;

SELECT eventloom._pass_on_privileges('eventloom');
