-- The checks and roles that everything else builds on.

\echo Use "CREATE EXTENSION eventloom" to load this file. \quit

-- CREATE EXTENSION adopts an existing schema. Its owner, or anyone who has put an object into
-- it, could have our code call theirs. A function of this name there makes the script fail.
CREATE FUNCTION eventloom._check_schema(schema pg_catalog.text) RETURNS pg_catalog.void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT (SELECT r.rolsuper FROM pg_namespace n JOIN pg_roles r ON r.oid = n.nspowner WHERE n.nspname = schema)
       OR EXISTS (SELECT FROM pg_depend d
                  WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = schema::regnamespace
                    AND d.classid <> ALL ('{pg_extension, pg_default_acl, pg_publication_namespace}'::regclass[])
                    AND (d.classid, d.objid) <> ('pg_proc'::regclass, 'eventloom._check_schema(text)'::regprocedure))
    THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('schema "%s" exists, and is not empty or not owned by a superuser', schema),
            HINT = 'Drop or rename the schema.';
    END IF;
END
$$;
SELECT eventloom._check_schema('eventloom'::pg_catalog.text);

-- Roles belong to the cluster: another database may have created them already.
DO $$
DECLARE
    role_name text;
BEGIN
    FOREACH role_name IN ARRAY
        ARRAY['eventloom_reader', 'eventloom_writer', 'eventloom_service', 'eventloom_admin']
    LOOP
        BEGIN
            IF to_regrole(role_name) IS NULL THEN
                EXECUTE format('CREATE ROLE %I NOLOGIN', role_name);
            END IF;
        EXCEPTION WHEN duplicate_object OR unique_violation THEN
            NULL;  -- a concurrent installation was first
        END;
    END LOOP;
    IF NOT pg_has_role('eventloom_writer', 'eventloom_reader', 'MEMBER') THEN
        GRANT eventloom_reader TO eventloom_writer;
    END IF;
END
$$;

COMMENT ON SCHEMA eventloom IS 'The eventloom event store. Names that start with "_" are internal.';
-- The types in the signatures of the data functions.

CREATE TYPE eventloom.expected_version;

CREATE FUNCTION eventloom._expected_in(cstring) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_in';
CREATE FUNCTION eventloom._expected_out(eventloom.expected_version) RETURNS cstring
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_out';
CREATE FUNCTION eventloom._expected_recv(internal) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_recv';
CREATE FUNCTION eventloom._expected_send(eventloom.expected_version) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_send';

CREATE TYPE eventloom.expected_version (
    INPUT = eventloom._expected_in,
    OUTPUT = eventloom._expected_out,
    RECEIVE = eventloom._expected_recv,
    SEND = eventloom._expected_send,
    LIKE = bigint
);
COMMENT ON TYPE eventloom.expected_version IS
    'What a writer expects of a stream: no_stream, stream_exists, any, or an exact version.';

CREATE FUNCTION eventloom._expected_from(smallint) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_int2';
CREATE FUNCTION eventloom._expected_from(integer) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_int4';
CREATE FUNCTION eventloom._expected_from(bigint) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_int8';
CREATE FUNCTION eventloom._expected_from(numeric) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_numeric';
CREATE FUNCTION eventloom._expected_from(text) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_text';

-- Implicit, because function lookup ignores assignment casts.
CREATE CAST (smallint AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(smallint) AS IMPLICIT;
CREATE CAST (integer AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(integer) AS IMPLICIT;
CREATE CAST (bigint AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(bigint) AS IMPLICIT;
CREATE CAST (numeric AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(numeric) AS IMPLICIT;
CREATE CAST (text AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(text) AS IMPLICIT;
CREATE CAST (varchar AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(text) AS IMPLICIT;

CREATE TYPE eventloom.envelope AS (
    tenant         text COLLATE "C",
    stream         text COLLATE "C",
    stream_version bigint,
    tenant_offset  bigint,
    event_id       uuid,
    type           text COLLATE "C",
    data           jsonb,
    metadata       jsonb,
    tags           text[] COLLATE "C",
    append_id      text COLLATE "C",
    recorded_at    timestamptz
);
COMMENT ON TYPE eventloom.envelope IS 'One event, as every read returns it.';

CREATE TYPE eventloom.append_result AS (
    tenant                text COLLATE "C",
    stream                text COLLATE "C",
    stream_version        bigint,
    tenant_offset         bigint,
    event_id              uuid,
    type                  text COLLATE "C",
    data                  jsonb,
    metadata              jsonb,
    tags                  text[] COLLATE "C",
    append_id             text COLLATE "C",
    recorded_at           timestamptz,
    was_idempotent_replay boolean
);
COMMENT ON TYPE eventloom.append_result IS
    'One event, as an append returns it: the envelope, and whether it had been stored before.';
-- Internals that the other topics share.

CREATE FUNCTION eventloom._check_name(value text, argument text, max_bytes integer) RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_name';

CREATE FUNCTION eventloom._check_given(value anyelement, argument text) RETURNS void
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_given';

-- Runs a statement on an application's table as its owner, whose triggers must not get our
-- rights, past its policies and confined to the tenant, which is $1. Returns the row count.
CREATE FUNCTION eventloom._execute_as_owner("table" regclass, tenant text, statement text) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_execute_as_owner';

CREATE FUNCTION eventloom._counters() RETURNS TABLE (name text, value bigint)
    LANGUAGE c PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_counters';

CREATE FUNCTION eventloom._invalidate() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_invalidate';

-- For work that must see everything committed before it got a lock.
CREATE FUNCTION eventloom._require_read_committed(action text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        RAISE invalid_transaction_state USING
            MESSAGE = format('%s needs the READ COMMITTED isolation level', action),
            DETAIL = 'This transaction''s snapshot would hide what others commit meanwhile.';
    END IF;
END
$$;

-- The argument "table" of a function that alters an application's table.
CREATE FUNCTION eventloom._check_own_table(relation regclass) RETURNS void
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

-- Returns the one of these words that the value is, whatever its case and outer spaces.
CREATE FUNCTION eventloom._check_word(value text, argument text, words text[]) RETURNS text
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
-- The tenant in scope, and the tables that decide it.

CREATE FUNCTION eventloom.current_tenant() RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant';
COMMENT ON FUNCTION eventloom.current_tenant IS
    'The tenant in scope. Raises LM003 if there is none, LM004 if the role may not use it.';

CREATE FUNCTION eventloom.set_tenant(tenant text) RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_set_tenant';
COMMENT ON FUNCTION eventloom.set_tenant IS
    'Scopes the rest of the transaction to a tenant, and returns it.';

-- For writes that do not take the tenant's lock: raises LM005 unless the tenant
-- lives here, and lets _await_writers find this transaction.
CREATE FUNCTION eventloom._writable(tenant text) RETURNS boolean
    LANGUAGE c STRICT COST 5 AS 'MODULE_PATHNAME', 'eventloom_writable';
CREATE FUNCTION eventloom._await_writers(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_await_writers';

-- C code reads the next three tables by column number: see storage/catalog.c.

-- Empty until multi-tenancy is enabled, as a row made here would collide with a restore.
CREATE TABLE eventloom.store (
    singleton    boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    multi_tenant boolean NOT NULL
);
COMMENT ON TABLE eventloom.store IS 'The tenancy mode of this database.';
SELECT pg_extension_config_dump('eventloom.store', '');

-- No foreign key may point here: its share locks would make each append a multixact.
CREATE TABLE eventloom.tenants (
    tenant     text COLLATE "C" PRIMARY KEY,
    state      text COLLATE "C" NOT NULL
               CHECK (state IN ('provisioning', 'active', 'suspended', 'moved', 'deleted')),
    created_at timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE eventloom.tenants IS 'One row a tenant. Appends lock it until their transaction ends.';
SELECT pg_extension_config_dump('eventloom.tenants', '');

CREATE TABLE eventloom.tenant_grants (
    tenant text COLLATE "C" NOT NULL,
    role   regrole NOT NULL,
    PRIMARY KEY (tenant, role)
);
COMMENT ON TABLE eventloom.tenant_grants IS 'Which roles may scope to which tenants.';

-- A dropped role would be dumped as a number, which in another cluster could be anyone.
SELECT pg_extension_config_dump('eventloom.tenant_grants',
    'WHERE role::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_roles)');

-- Row triggers, enabled always, because logical replication fires no others.
CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE ON eventloom.store
    FOR EACH ROW EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate_all AFTER TRUNCATE ON eventloom.store
    EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE ON eventloom.tenant_grants
    FOR EACH ROW EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate_all AFTER TRUNCATE ON eventloom.tenant_grants
    EXECUTE FUNCTION eventloom._invalidate();
ALTER TABLE eventloom.store
    ENABLE ALWAYS TRIGGER invalidate, ENABLE ALWAYS TRIGGER invalidate_all;
ALTER TABLE eventloom.tenant_grants
    ENABLE ALWAYS TRIGGER invalidate, ENABLE ALWAYS TRIGGER invalidate_all;
-- The events and their tag index. C code writes both by column number: see storage/catalog.c.

CREATE TABLE eventloom.events (
    tenant          text COLLATE "C" NOT NULL,
    stream          text COLLATE "C" NOT NULL,
    stream_version  bigint NOT NULL,
    tenant_offset   bigint NOT NULL,
    event_id        uuid NOT NULL,
    type            text COLLATE "C" NOT NULL,
    data            jsonb,
    metadata        jsonb NOT NULL DEFAULT '{}',
    tags            text[] COLLATE "C" NOT NULL DEFAULT '{}',
    append_id       text COLLATE "C",
    recorded_at     timestamptz NOT NULL,
    append_position integer NOT NULL DEFAULT 1,
    CONSTRAINT events_pkey PRIMARY KEY (tenant, tenant_offset)
);
CREATE UNIQUE INDEX events_stream_key ON eventloom.events (tenant, stream, stream_version);
CREATE UNIQUE INDEX events_append_id_key ON eventloom.events (tenant, append_id)
    WHERE append_id IS NOT NULL AND append_position = 1;
COMMENT ON TABLE eventloom.events IS 'Every event. Read it freely; write it through eventloom.append.';
COMMENT ON COLUMN eventloom.events.data IS 'NULL only when the stream has been erased.';
COMMENT ON COLUMN eventloom.events.append_position IS 'The event''s place in its append, from 1.';
SELECT pg_extension_config_dump('eventloom.events', '');

-- A table, not a GIN index: array operators cannot use an index under row-level
-- security, and only a B-tree can start at an offset.
CREATE TABLE eventloom.event_tags (
    tenant        text COLLATE "C" NOT NULL,
    tag           text COLLATE "C" NOT NULL,
    tenant_offset bigint NOT NULL,
    CONSTRAINT event_tags_pkey PRIMARY KEY (tenant, tag, tenant_offset)
);
COMMENT ON TABLE eventloom.event_tags IS 'One row for each tag of each event.';
SELECT pg_extension_config_dump('eventloom.event_tags', '');

-- The read barrier. Its cost makes the planner test the tenant first.
CREATE FUNCTION eventloom._durable(writer xid) RETURNS boolean
    LANGUAGE c STABLE STRICT PARALLEL SAFE COST 5 AS 'MODULE_PATHNAME', 'eventloom_durable';
-- The functions that append. None is STRICT: a NULL must be an error, not a silent no-op.

CREATE FUNCTION eventloom.append(
    tenant text, stream text, expected eventloom.expected_version, append_id anycompatible, events jsonb
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append';
COMMENT ON FUNCTION eventloom.append(text, text, eventloom.expected_version, anycompatible, jsonb) IS
    'Appends events to a stream if it is as expected. Repeating an append id returns the original events.';

CREATE FUNCTION eventloom.append(
    stream text, expected eventloom.expected_version, append_id anycompatible, events jsonb
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append';
COMMENT ON FUNCTION eventloom.append(text, eventloom.expected_version, anycompatible, jsonb) IS
    'Appends events to a stream of the tenant in scope.';

CREATE FUNCTION eventloom.append_many(append_id anycompatible, appends jsonb, tenant text DEFAULT NULL)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'eventloom_append_many';
COMMENT ON FUNCTION eventloom.append_many IS
    'Checks and appends to several streams, all or nothing, under one append id.';

CREATE FUNCTION eventloom.append_if(
    stream text, condition jsonb, append_id anycompatible, events jsonb, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_if';
COMMENT ON FUNCTION eventloom.append_if IS
    'Appends only if no event after the condition''s offset matches its query.';

CREATE FUNCTION eventloom.close_stream(
    stream text, expected eventloom.expected_version, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_close_stream';
COMMENT ON FUNCTION eventloom.close_stream IS
    'Appends a $closed event, after which the stream takes no more.';
-- The functions that read.

CREATE FUNCTION eventloom.read_stream(
    stream text, from_version bigint DEFAULT NULL, to_version bigint DEFAULT NULL,
    max_count bigint DEFAULT NULL, backward boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_stream';
COMMENT ON FUNCTION eventloom.read_stream IS
    'A stream''s events by version, bounds inclusive; all of them by default.';

CREATE FUNCTION eventloom.read_log(
    after_offset bigint DEFAULT 0, max_count bigint DEFAULT 1000, up_to bigint DEFAULT NULL,
    types text[] DEFAULT NULL, tags text[] DEFAULT NULL, stream_prefix text DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_read_log';
COMMENT ON FUNCTION eventloom.read_log IS
    'A page of the tenant''s events by offset: any of the types, all of the tags.';

CREATE FUNCTION eventloom.read_query(
    query jsonb, after_offset bigint DEFAULT 0, max_count bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_read_query';
COMMENT ON FUNCTION eventloom.read_query IS
    'The events that match a query of types and tags, by offset; all of them by default.';

CREATE FUNCTION eventloom.stream_version(stream text, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'eventloom_stream_version';
COMMENT ON FUNCTION eventloom.stream_version IS 'The version of a stream''s last event, or 0.';

CREATE FUNCTION eventloom.head_offset(tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'eventloom_head_offset';
COMMENT ON FUNCTION eventloom.head_offset IS 'The offset of the tenant''s last event, or 0.';

CREATE FUNCTION eventloom.list_streams(
    prefix text DEFAULT NULL, after text DEFAULT NULL, max_count bigint DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS TABLE (stream text, stream_version bigint)
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_list_streams';
COMMENT ON FUNCTION eventloom.list_streams IS 'The tenant''s streams and their versions, in byte order.';
-- Snapshots of streams. C code reads them by column number: see storage/catalog.c.

CREATE TABLE eventloom.snapshots (
    tenant         text COLLATE "C" NOT NULL,
    stream         text COLLATE "C" NOT NULL,
    schema_version integer NOT NULL,
    stream_version bigint NOT NULL,
    state          jsonb NOT NULL,
    saved_at       timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, stream, schema_version)
);
COMMENT ON TABLE eventloom.snapshots IS 'The newest snapshot of a stream for each schema version.';
SELECT pg_extension_config_dump('eventloom.snapshots', '');

CREATE FUNCTION eventloom._save_snapshot(
    tenant text, stream text, stream_version bigint, state jsonb, schema_version integer
) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    erased boolean;
BEGIN
    PERFORM eventloom._writable(tenant);

    -- The lock puts this before or after an erasure, without holding up appends.
    SELECT e.data IS NULL OR e.type = '$erased' INTO erased FROM eventloom.events e
    WHERE (e.tenant, e.stream, e.stream_version) = (tenant, stream, stream_version) AND eventloom._durable(e.xmin)
    FOR SHARE;
    IF NOT FOUND THEN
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

CREATE FUNCTION eventloom.save_snapshot(
    stream text, stream_version bigint, state jsonb, schema_version integer DEFAULT 1, tenant text DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_save_snapshot';
COMMENT ON FUNCTION eventloom.save_snapshot IS
    'Keeps a stream''s state as of a version. False if a newer snapshot is there already.';

CREATE FUNCTION eventloom.load_stream(stream text, schema_version integer DEFAULT 1, tenant text DEFAULT NULL)
    RETURNS SETOF eventloom.envelope
    LANGUAGE c STABLE PARALLEL SAFE ROWS 20 AS 'MODULE_PATHNAME', 'eventloom_load_stream';
COMMENT ON FUNCTION eventloom.load_stream IS
    'The newest usable snapshot, as an envelope of type $snapshot, then the events after it.';
-- Erasure of a stream's contents.

CREATE FUNCTION eventloom._append_erased(tenant text, stream text)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_erased';

-- Returns the number of events. The caller holds the tenant's lock.
CREATE FUNCTION eventloom._blank_stream(tenant text, stream text) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    erased bigint;
BEGIN
    DELETE FROM eventloom.event_tags g
    USING eventloom.events e, unnest(e.tags) AS t (tag)
    WHERE e.tenant = _blank_stream.tenant AND e.stream = _blank_stream.stream
      AND g.tenant = _blank_stream.tenant AND g.tag = t.tag AND g.tenant_offset = e.tenant_offset;

    UPDATE eventloom.events e SET data = NULL, metadata = '{}', tags = '{}'
    WHERE e.tenant = _blank_stream.tenant AND e.stream = _blank_stream.stream AND e.type <> '$erased';
    GET DIAGNOSTICS erased = ROW_COUNT;

    -- Only now: the update has waited for every snapshot that was being saved.
    DELETE FROM eventloom.snapshots s WHERE s.tenant = _blank_stream.tenant AND s.stream = _blank_stream.stream;
    RETURN erased;
END
$$;

CREATE FUNCTION eventloom.erase_stream(tenant text, stream text, reason text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    last_type text;
    erased bigint := 0;
BEGIN
    PERFORM eventloom._check_name(stream, 'stream', 512), eventloom._check_name(reason, 'reason', 4096),
            eventloom._require_read_committed('erase_stream');
    PERFORM eventloom._lock_tenant(tenant, '{active, suspended}');

    SELECT e.type INTO last_type
    FROM eventloom.events e WHERE e.tenant = erase_stream.tenant AND e.stream = erase_stream.stream
    ORDER BY e.stream_version DESC LIMIT 1;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('tenant "%s" has no stream "%s"', tenant, stream);
    END IF;

    IF last_type <> '$erased' THEN
        erased := eventloom._blank_stream(tenant, stream);
        PERFORM eventloom._append_erased(tenant, stream);
    END IF;

    PERFORM eventloom._audit('erase_stream', tenant,
        jsonb_build_object('stream', stream, 'reason', reason, 'events', erased));
    RETURN erased;
END
$$;
COMMENT ON FUNCTION eventloom.erase_stream IS
    'Removes a stream''s data, metadata, tags and snapshots, and closes it. Returns the number of events.';
-- Moving in: history from another store.

-- One row a batch, so that the map costs the import almost nothing.
CREATE TABLE eventloom.imported_positions (
    tenant         text COLLATE "C" NOT NULL,
    first_position bigint NOT NULL,
    first_offset   bigint NOT NULL,
    positions      bigint[] NOT NULL,
    PRIMARY KEY (tenant, first_position)
);
COMMENT ON TABLE eventloom.imported_positions IS
    'The old positions of imported events: the nth of a row has offset first_offset + n - 1.';
SELECT pg_extension_config_dump('eventloom.imported_positions', '');

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE FUNCTION eventloom.import_events(tenant text, source regclass) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_import_events';
COMMENT ON FUNCTION eventloom.import_events IS
    'Appends another store''s history, after what earlier calls took. Returns the number of events.';

CREATE FUNCTION eventloom.imported_offset("position" bigint, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_imported_offset';
COMMENT ON FUNCTION eventloom.imported_offset IS
    'The offset of the last event imported from this position or an earlier one, or 0.';
-- The record of administrative acts.

-- C code writes it by column number: see storage/catalog.c.
CREATE TABLE eventloom.audit (
    acted_at timestamptz NOT NULL,
    actor    text NOT NULL,
    action   text NOT NULL,
    tenant   text COLLATE "C",
    detail   jsonb NOT NULL
);
COMMENT ON TABLE eventloom.audit IS 'Every administrative act: when, by whom, on which tenant. Append-only.';
SELECT pg_extension_config_dump('eventloom.audit', '');

-- The action is the public function's name. The actor is the role outside any SECURITY DEFINER function.
CREATE FUNCTION eventloom._audit(action text, tenant text, detail jsonb DEFAULT '{}') RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_audit';

CREATE FUNCTION eventloom._actor() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_actor';

CREATE FUNCTION eventloom._refuse_audit_change() RETURNS trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE insufficient_privilege USING MESSAGE = 'eventloom.audit is append-only';
END
$$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON eventloom.audit
    EXECUTE FUNCTION eventloom._refuse_audit_change();
-- Administration: the tenancy mode, the states of tenants, and who may use them.

CREATE FUNCTION eventloom.enable_multi_tenancy() RETURNS void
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

CREATE FUNCTION eventloom.create_tenant(tenant text, activate boolean DEFAULT true) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_tenant';
COMMENT ON FUNCTION eventloom.create_tenant IS 'Adds a tenant: one row, no DDL.';

-- Returns the tenant's state, or raises LM005 if it is not one of these.
CREATE FUNCTION eventloom._require_state(tenant text, states text[]) RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_require_state';

-- The same under the lock that appends take, so after those in flight.
CREATE FUNCTION eventloom._lock_tenant(tenant text, states text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    PERFORM FROM eventloom.tenants t WHERE t.tenant = _lock_tenant.tenant FOR NO KEY UPDATE;
    RETURN eventloom._require_state(tenant, states);
END
$$;

CREATE FUNCTION eventloom._set_state(tenant text, state text, action text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE eventloom.tenants t SET state = _set_state.state
    WHERE t.tenant = _set_state.tenant AND t.state <> _set_state.state;
    IF FOUND THEN
        PERFORM eventloom._audit(action, tenant, jsonb_build_object('state', state)), eventloom._wake(tenant);
    END IF;
END
$$;

CREATE FUNCTION eventloom.activate_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._require_state(tenant, '{provisioning, suspended, active}') <> 'active' THEN
        PERFORM eventloom._require_valid(format('tenant "%s" cannot be activated', tenant));
        PERFORM eventloom._lock_tenant(tenant, '{provisioning, suspended, active}');
        PERFORM eventloom._set_state(tenant, 'active', 'activate_tenant');
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.activate_tenant IS
    'Takes a provisioning or suspended tenant live, unless validate_tenancy reports an error.';

CREATE FUNCTION eventloom.suspend_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{provisioning, active, suspended}');
    PERFORM eventloom._set_state(tenant, 'suspended', 'suspend_tenant');
END
$$;
COMMENT ON FUNCTION eventloom.suspend_tenant IS
    'Waits for the appends in flight and refuses later ones. Reads go on.';

CREATE FUNCTION eventloom.grant_tenant(tenant text, role regrole) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(role, 'role'),
            eventloom._require_state(tenant, '{provisioning, active, suspended, moved}');
    IF NOT EXISTS (SELECT FROM pg_roles r WHERE r.oid = role) THEN
        RAISE undefined_object USING MESSAGE = 'argument "role" names no role';
    END IF;
    INSERT INTO eventloom.tenant_grants VALUES (tenant, role) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM eventloom._audit('grant_tenant', tenant, jsonb_build_object('role', role));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.grant_tenant IS 'Lets a role, and its members, scope to a tenant.';

CREATE FUNCTION eventloom.revoke_tenant(tenant text, role regrole) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(role, 'role'), eventloom._check_name(tenant, 'tenant', 128);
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
-- Projections: their registry, their progress in each tenant, and their administration.

-- C code reads it by column number: see storage/catalog.c.
CREATE TABLE eventloom.projections (
    name        text COLLATE "C" NOT NULL,
    version     integer NOT NULL,
    mode        text NOT NULL CHECK (mode IN ('async', 'inline', 'external')),
    handler     text,
    types       text[] COLLATE "C",
    owner       regrole,
    search_path text,
    home        text,
    PRIMARY KEY (name, version)
);
COMMENT ON TABLE eventloom.projections IS 'The projections, and the role and search_path that each handler runs with.';
COMMENT ON COLUMN eventloom.projections.home IS 'The installation in which background workers may run it.';

-- A dropped role would be dumped as a number, which in another cluster could be anyone.
SELECT pg_extension_config_dump('eventloom.projections',
    'WHERE owner IS NULL OR owner::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_roles)');

CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE ON eventloom.projections
    FOR EACH ROW EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate_all AFTER TRUNCATE ON eventloom.projections
    EXECUTE FUNCTION eventloom._invalidate();
ALTER TABLE eventloom.projections ENABLE ALWAYS TRIGGER invalidate, ENABLE ALWAYS TRIGGER invalidate_all;

-- No foreign key: an imported tenant's checkpoints may arrive before their projections.
CREATE TABLE eventloom.checkpoints (
    tenant          text COLLATE "C" NOT NULL,
    name            text COLLATE "C" NOT NULL,
    version         integer NOT NULL,
    tenant_offset   bigint NOT NULL DEFAULT 0,
    attempts        integer NOT NULL DEFAULT 0,
    failed_offset   bigint,
    failed_event_id uuid,
    failed_sqlstate text,
    retry_at        timestamptz,
    token           bigint NOT NULL DEFAULT 0,
    claimed_at      timestamptz,
    lease           interval,
    lease_until     timestamptz,
    PRIMARY KEY (tenant, name, version)
) WITH (fillfactor = 70);
COMMENT ON TABLE eventloom.checkpoints IS
    'The last offset that a projection version has handled in a tenant, with its failure and its claim.';
COMMENT ON COLUMN eventloom.checkpoints.retry_at IS 'NULL after a failure means paused.';
SELECT pg_extension_config_dump('eventloom.checkpoints', '');

-- Has the runners look at a tenant, or at all if NULL, once this transaction has committed.
CREATE FUNCTION eventloom._wake(tenant text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wake';

CREATE FUNCTION eventloom._head(tenant text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_head';

-- Every pair of a readable tenant and a projection. An inline projection is always at the head.
CREATE VIEW eventloom._progress WITH (security_invoker) AS
SELECT t.tenant, p.name, p.version, p.mode, x.checkpoint, head, head - x.checkpoint AS lag,
       CASE WHEN c.attempts > 0 THEN CASE WHEN c.retry_at IS NULL THEN 'paused' ELSE 'retrying' END
            WHEN x.checkpoint < head THEN 'behind' ELSE 'current' END AS state,
       coalesce(c.attempts, 0) AS attempts, c.failed_offset, c.failed_event_id, c.failed_sqlstate, c.retry_at,
       c.lease_until
FROM eventloom.tenants t
CROSS JOIN LATERAL eventloom._head(t.tenant) head
CROSS JOIN eventloom.projections p
LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, p.name, p.version)
CROSS JOIN LATERAL (SELECT CASE p.mode WHEN 'inline' THEN head ELSE coalesce(c.tenant_offset, 0) END) x (checkpoint)
WHERE t.state IN ('active', 'suspended');

-- Of one tenant, or of all if NULL.
CREATE FUNCTION eventloom._progress_of(tenant text) RETURNS SETOF eventloom._progress
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT * FROM eventloom._progress p WHERE p.tenant = _progress_of.tenant
    UNION ALL
    SELECT * FROM eventloom._progress WHERE _progress_of.tenant IS NULL
$$;

CREATE FUNCTION eventloom._projection_status() RETURNS TABLE (
    tenant text, name text, version integer, mode text, checkpoint bigint, head bigint, lag bigint, state text,
    attempts integer, failed_offset bigint, failed_event_id uuid, failed_sqlstate text, retry_at timestamptz,
    lease_until timestamptz
) LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_projection_status';

CREATE VIEW eventloom.projection_status WITH (security_invoker) AS SELECT * FROM eventloom._projection_status();
COMMENT ON VIEW eventloom.projection_status IS
    'Checkpoint, lag and state of each projection: in all tenants for administrators, in the scope for readers.';

CREATE FUNCTION eventloom._projection(name text, version integer) RETURNS eventloom.projections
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

-- False if another open transaction has announced that it creates this checkpoint.
CREATE FUNCTION eventloom._announce_checkpoint(tenant text, name text, version integer) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_announce_checkpoint';

-- Without `wait`, it leaves the row to whoever is creating it: SKIP LOCKED for an INSERT.
CREATE FUNCTION eventloom._ensure_checkpoint(tenant text, name text, version integer, wait boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    first boolean;
BEGIN
    IF EXISTS (SELECT FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version)) THEN
        RETURN;
    END IF;
    first := eventloom._announce_checkpoint(tenant, name, version);
    IF first OR wait THEN
        -- The lock on the projection keeps a drop from missing the new row.
        INSERT INTO eventloom.checkpoints (tenant, name, version)
        SELECT tenant, p.name, p.version FROM eventloom.projections p WHERE (p.name, p.version) = (name, version)
        FOR KEY SHARE
        ON CONFLICT DO NOTHING;
    END IF;
END
$$;

-- Runs an inline projection over a tenant's whole log, under the tenant's lock.
CREATE FUNCTION eventloom._build_inline(tenant text, name text, version integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_build_inline';

-- A copy made by a restore or by logical replication is another installation.
CREATE FUNCTION eventloom._installation() RETURNS text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws('/', s.system_identifier, d.oid, 'eventloom.projections'::regclass::oid)
    FROM pg_control_system() s, pg_database d WHERE d.datname = current_database()
$$;

-- The rest of create_projection, which has looked up the handler as its caller.
CREATE FUNCTION eventloom._register_projection(
    name text, version integer, handler text, mode text, types text[], owner regrole, search_path text
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    existing eventloom.projections;
BEGIN
    mode := eventloom._check_word(mode, 'mode', '{async, inline, external}');
    types := nullif(types, '{}');
    IF version < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "version" must not be negative';
    ELSIF (mode = 'external') <> (handler IS NULL) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('an %s projection %s handler', mode, CASE WHEN handler IS NULL THEN 'needs a' ELSE 'takes no' END),
            HINT = 'Pass a handler, or mode => ''external'' for a projection that a program consumes.';
    END IF;

    INSERT INTO eventloom.projections
    VALUES (name, version, mode, handler, types, CASE WHEN handler IS NOT NULL THEN owner END,
            CASE WHEN handler IS NOT NULL THEN search_path END, eventloom._installation())
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        existing := eventloom._projection(name, version);
        IF (existing.mode, existing.handler, existing.types) IS DISTINCT FROM (mode, handler, types) THEN
            RAISE duplicate_object USING
                MESSAGE = format('projection "%s" already has a different version %s', name, version),
                HINT = 'Create a new version, which builds from zero beside the old one.';
        END IF;
        RETURN;
    END IF;

    IF mode = 'inline' THEN
        -- As for CREATE INDEX: no append may fall between the history and the first that runs it.
        PERFORM eventloom._require_read_committed('creating an inline projection');
        LOCK eventloom.events IN SHARE MODE;
        PERFORM eventloom._build_inline(t.tenant, name, version)
        FROM eventloom.tenants t WHERE t.state IN ('provisioning', 'active', 'suspended') AND eventloom._head(t.tenant) > 0;
    END IF;
    PERFORM eventloom._wake(NULL), eventloom._audit('create_projection', NULL,
        jsonb_build_object('name', name, 'version', version, 'mode', mode, 'handler', handler));
END
$$;

CREATE FUNCTION eventloom.create_projection(
    name text, version integer, handler text DEFAULT NULL, mode text DEFAULT 'async', types text[] DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_projection';
COMMENT ON FUNCTION eventloom.create_projection IS
    'Registers a projection version, which builds from zero. Its handler will run with the caller''s rights.';

CREATE FUNCTION eventloom.drop_projection(name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._projection(name, version), eventloom._require_read_committed('drop_projection');
    DELETE FROM eventloom.projections p WHERE (p.name, p.version) = (name, version);
    DELETE FROM eventloom.checkpoints c WHERE (c.name, c.version) = (name, version);
    PERFORM eventloom._audit('drop_projection', NULL, jsonb_build_object('name', name, 'version', version));
END
$$;
COMMENT ON FUNCTION eventloom.drop_projection IS 'Removes a projection version and its checkpoints, not its tables.';

-- Waits for a batch in progress, and returns the checkpoint locked.
CREATE FUNCTION eventloom._take_checkpoint(tenant text, name text, version integer) RETURNS eventloom.checkpoints
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    checkpoint eventloom.checkpoints;
BEGIN
    PERFORM eventloom._writable(eventloom._check_name(tenant, 'tenant', 128));
    IF (eventloom._projection(name, version)).mode <> 'inline' THEN
        PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => true);
    END IF;
    SELECT * INTO checkpoint FROM eventloom.checkpoints c
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version) FOR NO KEY UPDATE;
    RETURN checkpoint;
END
$$;

-- Moves a checkpoint for an administrator: its failure is forgotten and its claim ends.
CREATE FUNCTION eventloom._restart_projection(action text, tenant text, name text, version integer, after bigint)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    UPDATE eventloom.checkpoints c
    SET tenant_offset = after, attempts = 0, failed_offset = NULL, failed_event_id = NULL, failed_sqlstate = NULL,
        retry_at = NULL, lease_until = NULL
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    PERFORM eventloom._wake(tenant),
            eventloom._audit(action, tenant, jsonb_build_object('name', name, 'version', version, 'checkpoint', after));
END
$$;

CREATE FUNCTION eventloom.resume_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    checkpoint eventloom.checkpoints := eventloom._take_checkpoint(tenant, name, version);
BEGIN
    IF checkpoint.attempts > 0 THEN
        PERFORM eventloom._restart_projection('resume_projection', tenant, name, version, checkpoint.tenant_offset);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.resume_projection IS 'Has a paused projection try its failing event again.';

CREATE FUNCTION eventloom.skip_event(tenant text, name text, version integer) RETURNS bigint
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

CREATE FUNCTION eventloom.replay_projection(tenant text, name text, version integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._take_checkpoint(tenant, name, version);
    PERFORM eventloom._restart_projection('replay_projection', tenant, name, version, 0);
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        PERFORM eventloom._build_inline(tenant, name, version);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.replay_projection IS
    'Has a projection handle a tenant''s log again from the start. It clears no table.';
-- What runs async projections: the procedure, and the queries of the C code in rules/runner.c and batch.c.

CREATE PROCEDURE eventloom.run_projections()
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_run_projections';
COMMENT ON PROCEDURE eventloom.run_projections IS 'Brings the async projections up to date, committing in batches.';

-- Whether a background worker should stay. It must not run a copy, which may be half restored or
-- follow another database, until something `signalled` work there by appending or administering.
CREATE FUNCTION eventloom._needs_worker(signalled boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := eventloom._installation();
BEGIN
    IF signalled THEN
        UPDATE eventloom.projections p SET home = here WHERE p.home IS DISTINCT FROM here;
    END IF;
    RETURN EXISTS (SELECT FROM eventloom.projections p WHERE p.mode = 'async' AND p.home = here);
END
$$;

-- In random order: a worker that has only short turns must not always begin with the same tenants.
CREATE FUNCTION eventloom._lagging_tenants() RETURNS TABLE (tenant text, head bigint)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT p.tenant, p.head FROM eventloom._progress p WHERE p.mode = 'async' AND p.state IN ('behind', 'retrying')
    GROUP BY p.tenant, p.head ORDER BY random()
$$;

CREATE FUNCTION eventloom._lagging_projections(tenant text, target bigint)
    RETURNS TABLE (name text, version integer, due boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
    SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT p.name, p.version, coalesce(p.retry_at <= clock_timestamp(), true) FROM eventloom._progress p
    WHERE p.tenant = _lagging_projections.tenant AND p.mode = 'async' AND p.state IN ('behind', 'retrying')
      AND p.checkpoint < target;
END
$$;

-- Returns the checkpoint, locked; NULL if another runner has it or it is not due.
CREATE FUNCTION eventloom._begin_batch(tenant text, name text, version integer) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    -- At the commit, a handler's deferred triggers would run with the runner's rights.
    SET CONSTRAINTS ALL IMMEDIATE;
    PERFORM eventloom._ensure_checkpoint(tenant, name, version, wait => false);
    RETURN (SELECT c.tenant_offset FROM eventloom.checkpoints c
            WHERE (c.tenant, c.name, c.version) = (tenant, name, version)
              AND (c.attempts = 0 OR c.retry_at <= clock_timestamp())
            FOR NO KEY UPDATE SKIP LOCKED);
END
$$;

-- With an event id, the event after `reached` failed. Returns the attempts made on it.
CREATE FUNCTION eventloom._end_batch(
    tenant text, name text, version integer, reached bigint, event_id uuid, failure text,
    max_attempts integer, first_delay_ms integer
) RETURNS integer
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    made integer := 0;
BEGIN
    IF event_id IS NOT NULL THEN
        SELECT CASE WHEN c.failed_offset = reached + 1 THEN c.attempts + 1 ELSE 1 END INTO made
        FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    END IF;
    UPDATE eventloom.checkpoints c
    SET tenant_offset = reached, attempts = made, failed_event_id = event_id, failed_sqlstate = failure,
        failed_offset = CASE WHEN made > 0 THEN reached + 1 END,
        retry_at = CASE WHEN made BETWEEN 1 AND max_attempts - 1
                        THEN clock_timestamp() + least(first_delay_ms * 2 ^ (made - 1), 3600000) * interval '1 ms' END
    WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    RETURN made;
END
$$;
-- External consumers: checkpoints, claims and waits. The public functions check role
-- and scope in C, then call the internal ones with the extension's rights.

CREATE FUNCTION eventloom._progress_in(tenant text, name text, version integer)
    RETURNS TABLE (checkpoint bigint, paused boolean)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    IF (eventloom._projection(name, version)).mode = 'inline' THEN
        RETURN QUERY SELECT eventloom._head(tenant), false;
    ELSE
        RETURN QUERY SELECT coalesce(max(c.tenant_offset), 0), coalesce(bool_or(c.attempts > 0 AND c.retry_at IS NULL), false)
                     FROM eventloom.checkpoints c WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    END IF;
END
$$;

CREATE FUNCTION eventloom.checkpoint(name text, version integer, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_checkpoint';
COMMENT ON FUNCTION eventloom.checkpoint IS 'The last offset that a projection version has handled, or 0.';

CREATE FUNCTION eventloom._external_projection(name text, version integer) RETURNS eventloom.projections
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    projection eventloom.projections := eventloom._projection(name, version);
BEGIN
    IF projection.mode <> 'external' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('projection "%s" version %s is %s, not external', name, version, projection.mode),
            DETAIL = 'Only its handler moves its checkpoint.';
    END IF;
    RETURN projection;
END
$$;

CREATE FUNCTION eventloom._save_checkpoint(
    tenant text, name text, version integer, from_offset bigint, to_offset bigint, token bigint
) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    stored eventloom.checkpoints;
    refusal text;
BEGIN
    PERFORM eventloom._external_projection(name, version);
    stored := eventloom._take_checkpoint(tenant, name, version);
    refusal := CASE
        WHEN token <> stored.token OR token IS NOT NULL AND stored.lease_until IS NULL THEN 'the claim has ended'
        WHEN token IS NULL AND stored.lease_until > clock_timestamp() THEN 'a worker has claimed this tenant'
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

CREATE FUNCTION eventloom.save_checkpoint(
    name text, version integer, from_offset bigint, to_offset bigint, token bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_save_checkpoint';
COMMENT ON FUNCTION eventloom.save_checkpoint IS
    'Moves an external projection''s checkpoint if it is still at from_offset. With a token, it renews the lease.';

-- Left to itself the planner expects an early match, and scans the table or the whole tenant for it.
CREATE FUNCTION eventloom._has_event_of(tenant text, after bigint, types text[]) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off
    SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM FROM eventloom.events e WHERE e.tenant = tenant AND e.tenant_offset > after AND e.type = ANY (types)
    ORDER BY e.tenant_offset LIMIT 1;
    RETURN FOUND;
END
$$;

-- Among the tenants granted to a role; or all if that is NULL; or only one. Longest unclaimed first.
CREATE FUNCTION eventloom._claim_tenant(name text, version integer, lease interval, role oid, only_tenant text)
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    types text[] := (eventloom._external_projection(name, version)).types;
    head bigint;
BEGIN
    FOR tenant, checkpoint IN
        SELECT t.tenant, coalesce(c.tenant_offset, 0)
        FROM eventloom.tenants t
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = (t.tenant, name, version)
        WHERE t.state IN ('active', 'suspended') AND t.tenant = coalesce(only_tenant, t.tenant)
          AND (c.lease_until > clock_timestamp()) IS NOT TRUE
          AND (role IS NULL OR t.tenant IN (SELECT g.tenant FROM eventloom.tenant_grants g
                                            JOIN pg_roles r ON r.oid = g.role WHERE pg_has_role(role, r.oid, 'USAGE')))
        ORDER BY c.claimed_at NULLS FIRST, t.tenant
    LOOP
        head := eventloom._head(tenant);
        CONTINUE WHEN head <= checkpoint;

        PERFORM eventloom._writable(tenant), eventloom._ensure_checkpoint(tenant, name, version, wait => false);
        SELECT c.tenant_offset INTO checkpoint FROM eventloom.checkpoints c
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version) AND c.tenant_offset < head
          AND (c.lease_until > clock_timestamp()) IS NOT TRUE
        FOR NO KEY UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;

        IF types IS NULL OR eventloom._has_event_of(tenant, checkpoint, types) THEN
            UPDATE eventloom.checkpoints c
            SET token = c.token + 1, claimed_at = clock_timestamp(), lease = lease, lease_until = clock_timestamp() + lease
            WHERE (c.tenant, c.name, c.version) = (tenant, name, version)
            RETURNING c.token, c.lease_until INTO token, lease_until;
            RETURN NEXT;
            RETURN;
        END IF;

        -- Nothing of its types: pass the stretch, so that the next claim need not read it.
        UPDATE eventloom.checkpoints c SET tenant_offset = head, lease_until = NULL
        WHERE (c.tenant, c.name, c.version) = (tenant, name, version);
    END LOOP;
END
$$;

CREATE FUNCTION eventloom.claim_tenant(name text, version integer, lease interval DEFAULT '30 s')
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_claim_tenant';
COMMENT ON FUNCTION eventloom.claim_tenant IS
    'Leases one tenant that has unread events, of those the role may use. No row if there is none.';

CREATE FUNCTION eventloom._release_claim(tenant text, name text, version integer, token bigint) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._external_projection(name, version);
    UPDATE eventloom.checkpoints c SET lease_until = NULL
    WHERE (c.tenant, c.name, c.version, c.token) = (tenant, name, version, token) AND c.lease_until IS NOT NULL;
    RETURN FOUND;
END
$$;

CREATE FUNCTION eventloom.release_claim(name text, version integer, token bigint, tenant text DEFAULT NULL)
    RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_release_claim';
COMMENT ON FUNCTION eventloom.release_claim IS 'Ends a claim before its lease does. False if it had ended already.';

CREATE FUNCTION eventloom.wait_for_events(after_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL)
    RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_events';
COMMENT ON FUNCTION eventloom.wait_for_events IS 'Returns the head once it is past the offset, or at the timeout.';

CREATE FUNCTION eventloom.wait_for_projection(
    name text, version integer, tenant_offset bigint, timeout interval DEFAULT '10 s', tenant text DEFAULT NULL
) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wait_for_projection';
COMMENT ON FUNCTION eventloom.wait_for_projection IS
    'True once the projection has handled the offset; false at the timeout, or if it is paused before it.';
-- Protected tables: the application's tables that are isolated as events are.

CREATE TABLE eventloom.protected_tables (
    relation      regclass PRIMARY KEY,
    tenant_column name NOT NULL
);
COMMENT ON TABLE eventloom.protected_tables IS 'The manifest: the tables given to protect_table.';

CREATE TABLE eventloom.global_keys (
    relation regclass NOT NULL,
    key      name NOT NULL,
    reason   text NOT NULL,
    PRIMARY KEY (relation, key)
);
COMMENT ON TABLE eventloom.global_keys IS 'The indexes and constraints that leave out the tenant on purpose.';

-- A dropped table would be dumped as a number, which in another database could be any table.
SELECT pg_extension_config_dump('eventloom.protected_tables',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');
SELECT pg_extension_config_dump('eventloom.global_keys',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');

-- NULL unless the name is a uuid as PostgreSQL prints it: two spellings would share their rows.
CREATE FUNCTION eventloom._as_uuid(tenant text) RETURNS uuid
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_as_uuid';

CREATE FUNCTION eventloom._current_tenant_uuid() RETURNS uuid
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant_uuid';

-- The table, and its partitions and children at every level.
CREATE FUNCTION eventloom._table_tree(root regclass) RETURNS SETOF regclass
    LANGUAGE sql STABLE ROWS 3 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE tree (relation) AS (
        SELECT root::oid
        UNION
        SELECT i.inhrelid FROM pg_inherits i JOIN tree ON i.inhparent = tree.relation)
    SELECT relation::regclass FROM tree
$$;

-- What a tenant column is compared with, and as which type. No row if it cannot hold a tenant.
CREATE FUNCTION eventloom._tenant_column(relation regclass, column_name name)
    RETURNS TABLE (base_type regtype, scope text, comparison text)
    LANGUAGE sql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT k.base_type, k.scope,
           format(CASE WHEN a.atttypid = k.base_type THEN '(%1$I = %3$s)' ELSE '((%I)::%s = %s)' END,
                  a.attname, k.base_type, k.scope)
    FROM pg_attribute a
    JOIN pg_type t ON t.oid = a.atttypid
    JOIN (VALUES ('text'::regtype, 'text'::regtype, 'eventloom.current_tenant()'),
                 ('varchar', 'text', 'eventloom.current_tenant()'),
                 ('uuid', 'uuid', 'eventloom._current_tenant_uuid()')) k (type, base_type, scope)
      ON k.type IN (t.oid, t.typbasetype)
    WHERE a.attrelid = relation AND a.attname = column_name
      AND NOT EXISTS (SELECT FROM pg_collation c WHERE c.oid = a.attcollation AND NOT c.collisdeterministic)
$$;

-- The manifest's tables that still exist. A renamed column is found through the policy.
CREATE VIEW eventloom._manifest WITH (security_invoker) AS
SELECT m.relation,
       coalesce((SELECT a.attname FROM pg_attribute a WHERE a.attrelid = m.relation AND a.attname = m.tenant_column),
                (SELECT min(a.attname::text)::name
                 FROM pg_policy p
                 JOIN pg_depend d ON d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                 JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
                 WHERE p.polrelid = m.relation AND p.polname = 'eventloom_tenant'),
                m.tenant_column) AS tenant_column
FROM eventloom.protected_tables m
JOIN pg_class c ON c.oid = m.relation;

-- Makes the manifest follow the table's policy, which only the table's owner can have changed.
CREATE FUNCTION eventloom._record_protection(relation regclass, tenant_column name) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
BEGIN
    DELETE FROM eventloom.protected_tables m
    WHERE m.relation IN (SELECT eventloom._table_tree(_record_protection.relation))
       OR NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = m.relation);
    INSERT INTO eventloom.protected_tables
    SELECT relation, tenant_column
    FROM pg_policy p, eventloom._tenant_column(relation, tenant_column) c
    WHERE p.polrelid = relation AND p.polname = 'eventloom_tenant' AND pg_get_expr(p.polqual, p.polrelid) = c.comparison;
    PERFORM eventloom._audit(CASE WHEN FOUND THEN 'protect_table' ELSE 'unprotect_table' END, NULL,
        jsonb_strip_nulls(jsonb_build_object('table', relation, 'tenant_column', tenant_column)));
END
$$;

-- A query on a parent ignores the policies of its partitions and children.
CREATE FUNCTION eventloom._check_root_table(relation regclass) RETURNS void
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

-- Not SECURITY DEFINER: an administrator may alter only the tables that it owns.
CREATE FUNCTION eventloom.protect_table("table" regclass, tenant_column name DEFAULT 'tenant') RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    member regclass;
    tenant record;
BEGIN
    PERFORM eventloom._check_root_table("table"), eventloom._check_given(tenant_column, 'tenant_column');
    SELECT * INTO tenant FROM eventloom._tenant_column("table", tenant_column);
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s has no column "%s" that can hold a tenant', "table", tenant_column),
            HINT = 'Pass as tenant_column a uuid column, or a text column with a deterministic collation.';
    END IF;

    FOR member IN SELECT eventloom._table_tree("table") LOOP
        -- Rows need one permissive policy. Beside the application's own, ours would widen them.
        IF NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = member AND p.polpermissive) THEN
            EXECUTE format('CREATE POLICY eventloom_rows ON %s USING (true) WITH CHECK (true)', member);
        END IF;
        EXECUTE format('DROP POLICY IF EXISTS eventloom_tenant ON %s', member);
        EXECUTE format('CREATE POLICY eventloom_tenant ON %1$s AS RESTRICTIVE USING (%2$s)
                        WITH CHECK (%2$s AND eventloom._writable(eventloom.current_tenant()))',
                       member, tenant.comparison);
        EXECUTE format('ALTER TABLE ONLY %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY,
                        ALTER %I SET DEFAULT %s', member, tenant_column, tenant.scope);
    END LOOP;
    PERFORM eventloom._record_protection("table", tenant_column);
END
$$;
COMMENT ON FUNCTION eventloom.protect_table IS
    'Isolates a table and its partitions by tenant, as events are. Repeat it after adding a partition.';

CREATE FUNCTION eventloom.unprotect_table("table" regclass) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    member regclass;
    tenant_column name := (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = "table");
BEGIN
    PERFORM eventloom._check_own_table("table");
    IF tenant_column IS NULL THEN
        RAISE WARNING '% is not in eventloom.protected_tables', "table";
        RETURN;
    END IF;

    FOR member IN SELECT eventloom._table_tree("table") LOOP
        EXECUTE format('DROP POLICY IF EXISTS eventloom_tenant ON %s', member);
        IF NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = member AND p.polname <> 'eventloom_rows') THEN
            EXECUTE format('DROP POLICY IF EXISTS eventloom_rows ON %s', member);
            EXECUTE format('ALTER TABLE ONLY %s DISABLE ROW LEVEL SECURITY, NO FORCE ROW LEVEL SECURITY', member);
        END IF;
        IF EXISTS (SELECT FROM pg_attrdef d JOIN pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum
                   WHERE d.adrelid = member AND a.attname = tenant_column
                     AND pg_get_expr(d.adbin, d.adrelid) ~ 'current_tenant') THEN
            EXECUTE format('ALTER TABLE ONLY %s ALTER %I DROP DEFAULT', member, tenant_column);
        END IF;
    END LOOP;
    PERFORM eventloom._record_protection("table", NULL);
END
$$;
COMMENT ON FUNCTION eventloom.unprotect_table IS 'Undoes protect_table. The table''s own policies stay in force.';

CREATE FUNCTION eventloom.declare_global_key("table" regclass, key name, reason text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given("table", 'table'), eventloom._check_given(key, 'key'),
            eventloom._check_name(reason, 'reason', 4096);
    IF NOT EXISTS (SELECT FROM pg_constraint c WHERE c.conrelid = "table" AND c.conname = key)
       AND NOT EXISTS (SELECT FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
                       WHERE i.indrelid = "table" AND c.relname = key) THEN
        RAISE undefined_object USING MESSAGE = format('%s has no index or constraint "%s"', "table", key);
    END IF;
    INSERT INTO eventloom.global_keys VALUES ("table", key, reason)
    ON CONFLICT ON CONSTRAINT global_keys_pkey DO UPDATE SET reason = excluded.reason;
    PERFORM eventloom._audit('declare_global_key', NULL,
        jsonb_build_object('table', "table", 'key', key, 'reason', reason));
END
$$;
COMMENT ON FUNCTION eventloom.declare_global_key IS
    'Tells the validator that an index or constraint leaves out the tenant on purpose.';

CREATE FUNCTION eventloom.undeclare_global_key("table" regclass, key name) RETURNS void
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
-- Captured tables: changes of rows as events. All that is known of a capture is in
-- its trigger's arguments, so it is dumped with the table.

-- Arguments: the stream prefix, the tenant column or '', and arrays of the key's columns and the excluded ones.
CREATE FUNCTION eventloom._capture() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_capture';

-- The trigger's condition, which is tested when the row changes and not at the commit.
CREATE FUNCTION eventloom._pin_scope() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_pin_scope';

CREATE FUNCTION eventloom._capture_truncate() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_capture_truncate';

CREATE FUNCTION eventloom._record_capture(relation regclass) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    definition text := (SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t
                        WHERE t.tgrelid = relation AND t.tgname = 'eventloom_capture');
BEGIN
    PERFORM eventloom._audit(CASE WHEN definition IS NULL THEN 'uncapture_table' ELSE 'capture_table' END, NULL,
        jsonb_strip_nulls(jsonb_build_object('table', relation, 'trigger', definition)));
END
$$;

CREATE FUNCTION eventloom.capture_table(
    "table" regclass, stream_prefix text, tenant_column name DEFAULT NULL, exclude text[] DEFAULT '{}'
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    key text[];
    unknown text[];
BEGIN
    PERFORM eventloom._check_root_table("table"), eventloom._check_name(stream_prefix, 'stream_prefix', 256);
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

    EXECUTE format('DROP TRIGGER IF EXISTS eventloom_capture ON %s', "table");
    EXECUTE format('CREATE CONSTRAINT TRIGGER eventloom_capture AFTER INSERT OR UPDATE OR DELETE ON %s
                    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW %s EXECUTE FUNCTION eventloom._capture(%L, %L, %L, %L)',
                   "table", CASE WHEN tenant_column IS NULL THEN 'WHEN (eventloom._pin_scope())' END,
                   stream_prefix, coalesce(tenant_column, ''), key, exclude);
    EXECUTE format('CREATE OR REPLACE TRIGGER eventloom_capture_truncate AFTER TRUNCATE ON %s
                    EXECUTE FUNCTION eventloom._capture_truncate()', "table");
    PERFORM eventloom._record_capture("table");
END
$$;
COMMENT ON FUNCTION eventloom.capture_table IS
    'Turns a table''s inserts, updates and deletes into events, in one stream for each primary key.';

CREATE FUNCTION eventloom.uncapture_table("table" regclass) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    PERFORM eventloom._check_own_table("table");
    EXECUTE format('DROP TRIGGER IF EXISTS eventloom_capture ON %s', "table");
    EXECUTE format('DROP TRIGGER IF EXISTS eventloom_capture_truncate ON %s', "table");
    PERFORM eventloom._record_capture("table");
END
$$;
COMMENT ON FUNCTION eventloom.uncapture_table IS 'Undoes capture_table. The events stay.';
-- What operators watch: totals for anyone who monitors, tenants for administrators.

CREATE FUNCTION eventloom._metrics() RETURNS TABLE (name text, value double precision)
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT replace(c.name, 'microseconds', 'seconds'),
           c.value / CASE WHEN c.name LIKE '%microseconds' THEN 1e6 ELSE 1 END::float8
    FROM eventloom._counters() c
    UNION ALL
    VALUES ('events_bytes', pg_table_size('eventloom.events')),
           ('events_index_bytes', pg_indexes_size('eventloom.events')),
           ('tags_bytes', pg_total_relation_size('eventloom.event_tags')),
           ('snapshots_bytes', pg_total_relation_size('eventloom.snapshots'))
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
                 coalesce(sum(p.lag), 0) AS lag, coalesce(max(p.lag), 0) AS max_lag
          FROM eventloom._progress p) totals,
    LATERAL (VALUES ('checkpoints_paused', paused), ('checkpoints_retrying', retrying),
                    ('projection_lag', lag), ('projection_max_lag', max_lag)) m
$$;

CREATE VIEW eventloom.metrics WITH (security_invoker) AS SELECT * FROM eventloom._metrics();
COMMENT ON VIEW eventloom.metrics IS 'Totals for this database. It never names a tenant or a stream.';

-- The size is the number of events times the mean of the last 100. The recent events are found by
-- bisection, as times rise with offsets, so the cost hardly depends on the tenant's size.
CREATE FUNCTION eventloom._tenant_size(
    tenant text, OUT events bigint, OUT estimated_bytes bigint, OUT recent_events bigint, OUT last_event_at timestamptz
)
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
    SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    last_old bigint := 0;
    first_recent bigint;
    middle bigint := 1;
BEGIN
    SELECT coalesce(max(e.tenant_offset), 0), coalesce(max(e.tenant_offset) * avg(e.bytes), 0), max(e.recorded_at)
    INTO events, estimated_bytes, last_event_at
    FROM (SELECT e.tenant_offset, e.recorded_at,
                 100 + coalesce(pg_column_size(e.data), 0) + pg_column_size(e.metadata) + pg_column_size(e.stream) AS bytes
          FROM eventloom.events e WHERE e.tenant = _tenant_size.tenant ORDER BY e.tenant_offset DESC LIMIT 100) e;

    first_recent := events + 1;
    WHILE first_recent - last_old > 1 LOOP
        IF (SELECT e.recorded_at >= now() - interval '24 hours' FROM eventloom.events e
            WHERE e.tenant = _tenant_size.tenant AND e.tenant_offset = middle) THEN
            first_recent := middle;
        ELSE
            last_old := middle;
        END IF;
        middle := (last_old + first_recent) / 2;
    END LOOP;
    recent_events := events - last_old;
END
$$;

CREATE VIEW eventloom.tenant_stats WITH (security_invoker) AS
SELECT t.tenant, t.state, t.created_at, s.* FROM eventloom.tenants t, eventloom._tenant_size(t.tenant) s;
COMMENT ON VIEW eventloom.tenant_stats IS 'Each tenant''s state and size, and its events of the last 24 hours.';

-- The top-level transaction that holds the lock on a tenant's row, or NULL.
CREATE FUNCTION eventloom._lock_holder(tenant text) RETURNS xid
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_holder';

-- Those who wait for a row queue on its tuple lock.
CREATE FUNCTION eventloom._blockers() RETURNS TABLE (
    tenant text, pid integer, prepared_gid text, role text, application_name text, state text,
    open_for interval, waiting_pids integer[], longest_wait interval
)
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    WITH held AS MATERIALIZED (
        SELECT t.tenant, t.ctid AS location, eventloom._lock_holder(t.tenant) AS holder
        FROM eventloom.tenants t WHERE t.xmax <> 0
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
$$;

CREATE VIEW eventloom.blockers WITH (security_invoker) AS SELECT * FROM eventloom._blockers();
COMMENT ON VIEW eventloom.blockers IS 'Who holds which tenant''s lock, how long that transaction has been open, and who waits.';
-- Whether this database's tenants could be spread evenly over several.

CREATE TABLE eventloom.shard_report (
    shards         integer PRIMARY KEY,
    verdict        text NOT NULL,
    advice         text NOT NULL,
    tenants        bigint NOT NULL,
    largest_tenant text COLLATE "C",
    largest_share  numeric NOT NULL,
    data_shares    numeric[] NOT NULL,
    write_shares   numeric[] NOT NULL,
    reported_at    timestamptz NOT NULL
);
COMMENT ON TABLE eventloom.shard_report IS 'The last report of shard_readiness.';
SELECT pg_extension_config_dump('eventloom.shard_report', '');

CREATE TABLE eventloom.shard_plan (
    tenant      text COLLATE "C" PRIMARY KEY,
    shard       integer NOT NULL,
    data_share  double precision NOT NULL,
    write_share double precision NOT NULL
);
COMMENT ON TABLE eventloom.shard_plan IS 'The shard, from 1, that the last report gave each tenant.';
SELECT pg_extension_config_dump('eventloom.shard_plan', '');

-- Largest tenant first, each onto the shard where it adds least to the sum of the squared loads.
-- Data and writes count separately, so that an archive is paired with a busy tenant.
CREATE FUNCTION eventloom._plan_shards(shards integer) RETURNS void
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
                       FROM eventloom.tenant_stats s WHERE s.state IN ('provisioning', 'active', 'suspended')) shares
        ORDER BY data_share + write_share DESC, tenant
    LOOP
        SELECT s.shard INTO lightest
        FROM unnest(data_loads, write_loads, members) WITH ORDINALITY s (data, writes, tenants, shard)
        ORDER BY s.data * next.data_share + s.writes * next.write_share, s.tenants, s.shard LIMIT 1;
        data_loads[lightest] := data_loads[lightest] + next.data_share;
        write_loads[lightest] := write_loads[lightest] + next.write_share;
        members[lightest] := members[lightest] + 1;
        INSERT INTO eventloom.shard_plan VALUES (next.tenant, lightest, next.data_share, next.write_share);
    END LOOP;
END
$$;

CREATE FUNCTION eventloom.shard_readiness(shards integer) RETURNS eventloom.shard_report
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
    INSERT INTO eventloom.shard_report SELECT report.*;
    PERFORM eventloom._audit('shard_readiness', NULL, jsonb_build_object('shards', shards, 'verdict', report.verdict));
    RETURN report;
END
$$;
COMMENT ON FUNCTION eventloom.shard_readiness IS
    'Reports how the tenants'' data and recent writes would spread over that many shards, and keeps the report.';
-- How a tenant leaves: the retention decision, and the deletion that it allows.

CREATE TABLE eventloom.retention_decisions (
    tenant     text COLLATE "C" PRIMARY KEY,
    decision   text NOT NULL CHECK (decision IN ('delete', 'retain')),
    reason     text NOT NULL,
    hold_until timestamptz,
    decided_by text NOT NULL,
    decided_at timestamptz NOT NULL
);
COMMENT ON TABLE eventloom.retention_decisions IS 'The decision in force for a tenant. Earlier ones are in the audit.';
SELECT pg_extension_config_dump('eventloom.retention_decisions', '');

CREATE FUNCTION eventloom.decide_retention(
    tenant text, decision text, reason text, hold_until timestamptz DEFAULT NULL
) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._require_state(tenant, '{provisioning, active, suspended, moved, deleted}'),
            eventloom._check_name(reason, 'reason', 4096);
    decision := eventloom._check_word(decision, 'decision', '{delete, retain}');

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

CREATE FUNCTION eventloom._require_decision_to_delete(tenant text) RETURNS void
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

-- The tombstone comes first, so that nothing is added while the rest goes.
CREATE FUNCTION eventloom._begin_deletion(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    state text;
BEGIN
    PERFORM eventloom._require_read_committed('delete_tenant');
    state := eventloom._lock_tenant(tenant, '{provisioning, active, suspended, moved, deleted}');
    IF state IN ('provisioning', 'active') THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" cannot be deleted: it is %s', tenant, state),
            HINT = 'Call eventloom.suspend_tenant() first.';
    END IF;
    PERFORM eventloom._require_decision_to_delete(tenant);
    PERFORM eventloom._set_state(tenant, 'deleted', 'delete_tenant');
END
$$;

-- Deletes up to 20,000 of the rows that meet a condition. A ctid is not unique
-- across partitions, so the condition is repeated, in a form that no index serves.
CREATE FUNCTION eventloom._batch_deletion(relation regclass, condition text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('DELETE FROM %1$s WHERE (%2$s) IS TRUE
                   AND ctid = ANY (ARRAY(SELECT ctid FROM %1$s WHERE %2$s LIMIT 20000))', relation, condition)
$$;

-- For each protected table, the condition that selects the rows of tenant $1.
CREATE VIEW eventloom._protected_rows WITH (security_invoker) AS
SELECT m.relation,
       format(CASE WHEN c.base_type = 'uuid'::regtype THEN '%I = eventloom._as_uuid($1)' ELSE '%I = $1' END,
              m.tenant_column) AS condition
FROM eventloom._manifest m
LEFT JOIN LATERAL eventloom._tenant_column(m.relation, m.tenant_column) c ON true;

-- One batch from a protected table. Foreign keys decide the order: a table whose rows are
-- still referred to is passed over, and those that refer to each other go in one statement.
CREATE FUNCTION eventloom._delete_protected_rows(tenant text, OUT source text, OUT deleted bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    protected record;
    entangled regclass[];
    deletions text[];
BEGIN
    SET CONSTRAINTS ALL IMMEDIATE;
    FOR protected IN SELECT * FROM eventloom._protected_rows r ORDER BY r.relation::oid DESC LOOP
        BEGIN
            source := protected.relation;
            deleted := eventloom._execute_as_owner(protected.relation, tenant,
                eventloom._batch_deletion(protected.relation, protected.condition));
            IF deleted > 0 THEN
                RETURN;
            ELSIF eventloom._execute_as_owner(protected.relation, tenant,
                      format('SELECT FROM %s WHERE %s LIMIT 1', protected.relation, protected.condition)) > 0 THEN
                RAISE SQLSTATE 'LM009' USING
                    MESSAGE = format('tenant "%s" cannot be deleted: its rows in %s survive a DELETE', tenant, source),
                    HINT = 'Disable the trigger or rule that keeps them, and call again.';
            END IF;
        EXCEPTION WHEN foreign_key_violation OR restrict_violation THEN
            entangled := entangled || protected.relation;
            deletions := deletions || format('d%s AS (DELETE FROM %s WHERE %s RETURNING 1)',
                                             cardinality(entangled), protected.relation, protected.condition);
        END;
    END LOOP;

    source := array_to_string(entangled, ', ');
    deleted := coalesce(eventloom._execute_as_owner(entangled[1], tenant,
        format('WITH %s %s', array_to_string(deletions, ', '),
               (SELECT string_agg('TABLE d' || n, ' UNION ALL ') FROM generate_subscripts(entangled, 1) n))), 0);
END
$$;

-- One batch from our tables of tenant data.
CREATE FUNCTION eventloom._delete_own_rows(tenant text, OUT source text, OUT deleted bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    own regclass;
BEGIN
    FOR own IN SELECT t.relation FROM eventloom._own_tables t WHERE t.kind IN ('events', 'scoped') LOOP
        source := own;
        EXECUTE eventloom._batch_deletion(own, 'tenant = $1') USING tenant;
        GET DIAGNOSTICS deleted = ROW_COUNT;
        EXIT WHEN deleted > 0;
    END LOOP;
END
$$;

-- Returns false when nothing is left. The gate is checked each time, so a new hold stops the work.
CREATE FUNCTION eventloom._delete_batch(tenant text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch record;
BEGIN
    PERFORM eventloom._require_read_committed('delete_tenant'), eventloom._await_writers(tenant);
    PERFORM eventloom._lock_tenant(tenant, '{deleted}'), eventloom._require_decision_to_delete(tenant);

    SELECT * INTO batch FROM eventloom._delete_protected_rows(tenant);
    IF batch.deleted = 0 THEN
        SELECT * INTO batch FROM eventloom._delete_own_rows(tenant);
    END IF;
    IF batch.deleted > 0 THEN
        RAISE NOTICE 'deleted % rows from %', batch.deleted, batch.source;
        RETURN true;
    END IF;

    DELETE FROM eventloom.tenant_grants g WHERE g.tenant = _delete_batch.tenant;
    DELETE FROM eventloom.shard_plan p WHERE p.tenant = _delete_batch.tenant;
    PERFORM eventloom._audit('delete_tenant', tenant, '{"complete": true}');
    RETURN false;
END
$$;

-- A procedure that commits can neither be SECURITY DEFINER nor pin search_path.
CREATE PROCEDURE eventloom.delete_tenant(tenant text)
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
-- A tenant's data as jsonb records, for exports and for the router's moves. Records do not
-- name the tenant. Callers pin TimeZone and IntervalStyle, so that the text of a record is fixed.

CREATE VIEW eventloom._event_records WITH (security_invoker) AS
SELECT e.tenant, e.tenant_offset,
       -- An erased event has no "data"; JSON null is a payload like any other.
       jsonb_build_object('kind', 'event', 'tenant_offset', e.tenant_offset, 'stream', e.stream,
           'stream_version', e.stream_version, 'event_id', e.event_id, 'type', e.type, 'metadata', e.metadata,
           'tags', e.tags, 'append_id', e.append_id, 'append_position', e.append_position, 'recorded_at', e.recorded_at,
           CASE WHEN e.data IS NULL THEN 'erased' ELSE 'data' END, coalesce(e.data, 'true')) AS record
FROM eventloom.events e
WHERE eventloom._durable(e.xmin);

CREATE VIEW eventloom._snapshot_records WITH (security_invoker) AS
SELECT s.tenant, s.stream, to_jsonb(s) - 'tenant' || '{"kind": "snapshot"}' AS record FROM eventloom.snapshots s;

CREATE VIEW eventloom._checkpoint_records WITH (security_invoker) AS
SELECT c.tenant, to_jsonb(c) - 'tenant' || '{"kind": "checkpoint"}' AS record FROM eventloom.checkpoints c;

-- As strings: a reader that takes numbers as doubles would round them.
CREATE VIEW eventloom._position_records WITH (security_invoker) AS
SELECT p.tenant, p.first_offset,
       jsonb_build_object('kind', 'positions', 'first_offset', p.first_offset, 'positions', p.positions::text[]) AS record
FROM eventloom.imported_positions p;

-- A checksum is the sum of these, so the order of the records does not matter.
CREATE FUNCTION eventloom._digest(record jsonb) RETURNS bigint
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ('x' || encode(substr(sha256(convert_to(record::text, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint;

-- Stores records in a tenant that nobody can append to. No projection runs.
CREATE FUNCTION eventloom._store_records(tenant text, records jsonb[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{provisioning, moved}');

    WITH stored AS (
        INSERT INTO eventloom.events AS e
        SELECT tenant, r ->> 'stream', (r ->> 'stream_version')::bigint, (r ->> 'tenant_offset')::bigint,
               (r ->> 'event_id')::uuid, r ->> 'type', r -> 'data', r -> 'metadata',
               CASE WHEN r -> 'tags' = '[]' THEN '{}' ELSE ARRAY(SELECT jsonb_array_elements_text(r -> 'tags')) END,
               r ->> 'append_id', (r ->> 'recorded_at')::timestamptz, (r ->> 'append_position')::integer
        FROM unnest(records) r WHERE r ->> 'kind' = 'event'
        RETURNING e.tenant_offset, e.tags)
    INSERT INTO eventloom.event_tags SELECT tenant, unnest(s.tags), s.tenant_offset FROM stored s;

    INSERT INTO eventloom.snapshots
    SELECT tenant, r ->> 'stream', (r ->> 'schema_version')::integer, (r ->> 'stream_version')::bigint, r -> 'state',
           (r ->> 'saved_at')::timestamptz
    FROM unnest(records) r WHERE r ->> 'kind' = 'snapshot'
    ON CONFLICT DO NOTHING;

    INSERT INTO eventloom.checkpoints
    SELECT c.* FROM unnest(records) r,
                    jsonb_populate_record(NULL::eventloom.checkpoints, r || jsonb_build_object('tenant', tenant)) c
    WHERE r ->> 'kind' = 'checkpoint';

    INSERT INTO eventloom.imported_positions
    SELECT tenant, (r -> 'positions' ->> 0)::bigint, (r ->> 'first_offset')::bigint,
           ARRAY(SELECT jsonb_array_elements_text(r -> 'positions')::bigint)
    FROM unnest(records) r WHERE r ->> 'kind' = 'positions';
END
$$;

-- Makes room for a copy, in the state given. A tombstone gives way only if its deletion is complete.
CREATE FUNCTION eventloom._receive_tenant(tenant text, state text, action text) RETURNS void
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
    was := eventloom._lock_tenant(tenant, '{provisioning, active, suspended, moved, deleted}');
    IF was IN ('active', 'suspended') OR was = 'moved' AND state <> 'moved'
       OR was <> 'moved' AND (eventloom._head(tenant) > 0
                              OR EXISTS (SELECT FROM eventloom.checkpoints c WHERE c.tenant = tenant)) THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('tenant "%s" is here already: it is %s%s', tenant, was,
                             CASE WHEN eventloom._head(tenant) > 0 THEN ' and has events' END),
            HINT = 'Use another name, or finish eventloom.delete_tenant() first.';
    END IF;
    IF was = 'deleted' THEN
        DELETE FROM eventloom.retention_decisions d WHERE d.tenant = tenant;
    END IF;
    PERFORM eventloom._set_state(tenant, state, action);
END
$$;
-- One tenant as a stream of records, and back. docs/export.md describes the format.

CREATE FUNCTION eventloom.export_tenant(tenant text) RETURNS SETOF jsonb
    LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET IntervalStyle = 'iso_8601' SET enable_sort = off AS $$
#variable_conflict use_variable
DECLARE
    record jsonb := jsonb_build_object('kind', 'header', 'format', 1, 'tenant', tenant, 'exported_at', now());
    checksum numeric := eventloom._digest(record);
    counts jsonb := '{}'::jsonb;
    part text[];
    part_count bigint;
BEGIN
    -- What a move has left here is stale, and may be partly discarded.
    PERFORM eventloom._require_state(tenant, '{provisioning, active, suspended}');
    RETURN NEXT record;

    -- A STABLE function reads everything with one snapshot.
    FOREACH part SLICE 1 IN ARRAY ARRAY[
        ['event', 'SELECT record FROM eventloom._event_records WHERE tenant = $1 ORDER BY tenant_offset'],
        ['snapshot', 'SELECT record FROM eventloom._snapshot_records WHERE tenant = $1'],
        ['checkpoint', 'SELECT record FROM eventloom._checkpoint_records WHERE tenant = $1'],
        ['positions', 'SELECT record FROM eventloom._position_records WHERE tenant = $1']]
    LOOP
        part_count := 0;
        FOR record IN EXECUTE part[2] USING tenant LOOP
            checksum := checksum + eventloom._digest(record);
            part_count := part_count + 1;
            RETURN NEXT record;
        END LOOP;
        counts := counts || jsonb_build_object(part[1], part_count);
    END LOOP;

    RETURN NEXT jsonb_build_object('kind', 'trailer', 'counts', counts, 'checksum', checksum::text);
    PERFORM eventloom._audit_export(tenant, counts);
END
$$;
COMMENT ON FUNCTION eventloom.export_tenant IS
    'A tenant''s events, snapshots and checkpoints as of one moment, as records for import_tenant.';

-- A standby, or a read-only transaction, can export but not record it.
CREATE FUNCTION eventloom._audit_export(tenant text, counts jsonb) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._audit('export_tenant', tenant, counts) WHERE NOT current_setting('transaction_read_only')::boolean
$$;

CREATE FUNCTION eventloom._refuse_export(cause text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE invalid_parameter_value USING
        MESSAGE = format('the export is refused: %s', cause), HINT = 'Load the whole of one export, unchanged, into an empty table.';
END
$$;

-- Compares an export with its own trailer, and returns its header with the trailer's
-- counts and checksum. The query selects its records.
CREATE FUNCTION eventloom._verify_export(query text) RETURNS jsonb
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
        SELECT jsonb_build_object(
                   'header', count(*) FILTER (WHERE kind = 'header'), 'trailer', count(*) FILTER (WHERE kind = 'trailer'),
                   'event', count(*) FILTER (WHERE kind = 'event'), 'snapshot', count(*) FILTER (WHERE kind = 'snapshot'),
                   'checkpoint', count(*) FILTER (WHERE kind = 'checkpoint'),
                   'positions', count(*) FILTER (WHERE kind = 'positions')),
               count(*), sum(eventloom._digest(r)) FILTER (WHERE kind <> 'trailer'),
               min(r::text) FILTER (WHERE kind = 'header'), min(r::text) FILTER (WHERE kind = 'trailer')
        FROM (SELECT r, r ->> 'kind' AS kind FROM (%s) s (r) OFFSET 0) records$query$, query)
    INTO counts, total, checksum, header, trailer;

    IF header IS NULL THEN
        PERFORM eventloom._refuse_export('it has no header');
    ELSIF header -> 'format' IS DISTINCT FROM '1' THEN
        PERFORM eventloom._refuse_export('its format is not 1, the only one that this release knows');
    ELSIF trailer IS NULL THEN
        PERFORM eventloom._refuse_export('it has no trailer, so it is truncated');
    ELSIF counts -> 'header' <> '1' OR counts -> 'trailer' <> '1' THEN
        PERFORM eventloom._refuse_export('it has several headers or trailers, so it is repeated or mixed with another');
    ELSIF total > (SELECT sum(c.value::bigint) FROM jsonb_each(counts) c) THEN
        PERFORM eventloom._refuse_export('it has rows that are not export records');
    END IF;
    FOREACH kind IN ARRAY '{event, snapshot, checkpoint, positions}'::text[] LOOP
        stated := trailer -> 'counts' -> kind;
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

CREATE FUNCTION eventloom._begin_import(tenant text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._require_read_committed('import_tenant');
    SELECT eventloom._receive_tenant(tenant, 'provisioning', 'import_tenant')
$$;

-- Anyone can compute a checksum, so what was stored is held to the store's promises too.
CREATE FUNCTION eventloom._end_import(tenant text, header jsonb) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    head bigint := eventloom._head(tenant);
    events bigint;
    faults bigint;
BEGIN
    SELECT count(*), count(*) FILTER (WHERE NOT e.sound) INTO events, faults
    FROM (SELECT e.stream_version = row_number() OVER stream AND e.tenant_offset > lag(e.tenant_offset, 1, 0::bigint) OVER stream
                 AND octet_length(e.stream) BETWEEN 1 AND 512 AND octet_length(e.type) BETWEEN 1 AND 256
                 AND cardinality(e.tags) <= 64 AND jsonb_typeof(e.metadata) = 'object' AS sound
          FROM eventloom.events e WHERE e.tenant = tenant
          WINDOW stream AS (PARTITION BY e.stream ORDER BY e.stream_version)) e;
    IF events <> head OR to_jsonb(events) <> header -> 'counts' -> 'event' OR faults > 0
       OR EXISTS (SELECT FROM eventloom.checkpoints c WHERE c.tenant = tenant AND c.tenant_offset NOT BETWEEN 0 AND head)
       OR EXISTS (SELECT FROM eventloom.snapshots s
                  WHERE s.tenant = tenant
                    AND NOT EXISTS (SELECT FROM eventloom.events e
                                    WHERE (e.tenant, e.stream, e.stream_version) = (tenant, s.stream, s.stream_version))) THEN
        PERFORM eventloom._refuse_export('it has a gap, a malformed event, or a checkpoint or snapshot beyond its events');
    END IF;
    PERFORM eventloom._audit('import_tenant', tenant, header - 'kind');
    RETURN events;
END
$$;

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE FUNCTION eventloom.import_tenant(tenant text, source regclass) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    columns name[] := ARRAY(SELECT a.attname FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
                            WHERE c.oid = source AND c.relkind IN ('r', 'p', 'v', 'm', 'f') AND a.atttypid = 'jsonb'::regtype);
    query text;
    header jsonb;
    record jsonb;
    batch jsonb[] := '{}'::jsonb[];
    batch_bytes bigint := 0;
    checksum numeric := 0;
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128), eventloom._check_given(source, 'source');
    IF cardinality(columns) <> 1 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s must be a table or view with exactly one jsonb column', source);
    END IF;
    query := format('SELECT %1$I FROM %2$s WHERE %1$I IS NOT NULL', columns[1], source);

    PERFORM eventloom._begin_import(tenant);
    header := eventloom._verify_export(query);
    IF header ->> 'tenant' <> tenant THEN
        RAISE NOTICE 'importing the export of tenant "%" as "%"', header ->> 'tenant', tenant;
    END IF;

    BEGIN
        -- Concatenation unpacks a compressed record, so that its true size counts.
        FOR record IN EXECUTE format('SELECT r || ''{}'' FROM (%s) s (r)', query) LOOP
            CONTINUE WHEN record ->> 'kind' = 'trailer';
            checksum := checksum + eventloom._digest(record);
            batch := batch || record;
            batch_bytes := batch_bytes + pg_column_size(record);
            IF batch_bytes > 1000000 THEN
                PERFORM eventloom._store_records(tenant, batch);
                batch := '{}';
                batch_bytes := 0;
            END IF;
        END LOOP;
        PERFORM eventloom._store_records(tenant, batch);
    EXCEPTION WHEN data_exception OR not_null_violation OR unique_violation THEN
        PERFORM eventloom._refuse_export(format('a record is malformed or collides with another (SQLSTATE %s)', SQLSTATE));
    END;
    IF checksum::text <> header ->> 'checksum' THEN
        PERFORM eventloom._refuse_export('its source changed while it was being read');
    END IF;
    RETURN eventloom._end_import(tenant, header);
END
$$;
COMMENT ON FUNCTION eventloom.import_tenant IS
    'Loads an export into a new tenant, which stays in provisioning. Returns the number of events.';
-- What eventloom_router asks of a database that holds tenants. It connects as a superuser.
--
-- The state "moved" fences both copies of a moving tenant: the target until the source is
-- fenced, and the source from then on. No public function takes a tenant out of that state.

CREATE TABLE eventloom.migrations (
    name       text COLLATE "C" PRIMARY KEY,
    digest     bytea,
    applied_at timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE eventloom.migrations IS 'The migrations that eventloom_router has applied to this database.';
SELECT pg_extension_config_dump('eventloom.migrations', '');

-- Line endings and a closing semicolon do not make it another migration.
CREATE FUNCTION eventloom._migration_digest(statements text) RETURNS bytea
    LANGUAGE sql STABLE STRICT
    RETURN sha256(convert_to(btrim(replace(statements, E'\r', ''), E' \n\t;'), 'UTF8'));

-- False if it had been applied. The migration runs with the database's own search_path.
CREATE FUNCTION eventloom._apply_migration(name text, statements text) RETURNS boolean
    LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO eventloom.migrations VALUES (name, eventloom._migration_digest(statements)) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        EXECUTE statements;
        RETURN true;
    ELSIF EXISTS (SELECT FROM eventloom.migrations m
                  WHERE m.name = _apply_migration.name AND m.digest <> eventloom._migration_digest(statements)) THEN
        RAISE duplicate_object USING MESSAGE = pg_catalog.format('migration "%s" has been applied with other statements', name);
    END IF;
    RETURN false;
END
$$;

-- Gives the role that routed calls arrive as what they need: the router has checked its callers.
CREATE FUNCTION eventloom._enrol_router(role name) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    IF NOT (pg_has_role(role, 'eventloom_writer', 'USAGE') AND pg_has_role(role, 'eventloom_service', 'USAGE')) THEN
        EXECUTE format('GRANT eventloom_writer, eventloom_service TO %I', role);
    END IF;
END
$$;

CREATE FUNCTION eventloom._has_protected_rows(tenant text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT r.relation::text FROM eventloom._protected_rows r
    WHERE eventloom._execute_as_owner(r.relation, tenant, format('SELECT FROM %s WHERE %s LIMIT 1', r.relation, r.condition)) > 0
$$;

-- Removes a batch of a fenced copy. Returns false when it is empty.
CREATE FUNCTION eventloom._discard_batch(tenant text, protected_rows boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{moved}');
    IF protected_rows THEN
        IF (eventloom._delete_protected_rows(tenant)).deleted > 0 THEN
            RETURN true;
        END IF;
    END IF;
    RETURN (eventloom._delete_own_rows(tenant)).deleted > 0;
END
$$;

-- Waits for the appends in flight. Returns the state before.
CREATE FUNCTION eventloom._fence(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    was text := eventloom._lock_tenant(tenant, '{active, suspended, moved}');
BEGIN
    PERFORM eventloom._set_state(tenant, 'moved', 'move_tenant');
    RETURN was;
END
$$;

CREATE FUNCTION eventloom._unfence(tenant text, state text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._lock_tenant(tenant, '{active, suspended, moved}') = 'moved' THEN
        PERFORM eventloom._set_state(tenant, state, 'move_tenant');
    END IF;
END
$$;

-- The events after an offset, up to about 4 MB: {"after", "last", "head", "checksum", "records"}.
-- The final chunks of a move, taken behind the fence, also have the checkpoints.
CREATE FUNCTION eventloom._log_chunk(tenant text, after bigint, final boolean) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET IntervalStyle = 'iso_8601' SET enable_sort = off SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    records jsonb[] := '{}'::jsonb[];
    record jsonb;
    last bigint := after;
    head bigint;
    bytes bigint := 0;
    checksum numeric := 0;
BEGIN
    IF final THEN
        PERFORM eventloom._require_state(tenant, '{moved}'), eventloom._await_writers(tenant);
    END IF;
    head := eventloom._head(tenant);
    FOR record IN SELECT r.record FROM eventloom._event_records r
                  WHERE r.tenant = tenant AND r.tenant_offset > after AND r.tenant_offset <= head ORDER BY r.tenant_offset
    LOOP
        records := records || record;
        checksum := checksum + eventloom._digest(record);
        last := last + 1;
        bytes := bytes + pg_column_size(record);
        EXIT WHEN bytes > 4000000;
    END LOOP;

    records := records || ARRAY(SELECT r.record FROM eventloom._position_records r
                                WHERE r.tenant = tenant AND r.first_offset > after AND r.first_offset <= last)
                       || ARRAY(SELECT r.record FROM eventloom._checkpoint_records r
                                WHERE r.tenant = tenant AND final AND last = head);
    RETURN jsonb_build_object('after', after, 'last', last, 'head', head, 'checksum', checksum, 'records', records);
END
$$;

-- Stores a chunk and verifies it by reading it back, if it starts at the head. Returns the head.
CREATE FUNCTION eventloom._store_chunk(tenant text, chunk jsonb) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    after bigint := (chunk ->> 'after')::bigint;
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{moved}');
    IF eventloom._head(tenant) = after THEN
        DELETE FROM eventloom.checkpoints c WHERE c.tenant = tenant;
        PERFORM eventloom._store_records(tenant, ARRAY(SELECT jsonb_array_elements(chunk -> 'records')));
        IF (SELECT coalesce(sum(eventloom._digest(r.record)), 0) FROM eventloom._event_records r
            WHERE r.tenant = tenant AND r.tenant_offset > after) <> (chunk ->> 'checksum')::numeric THEN
            RAISE data_corrupted USING
                MESSAGE = format('the events after offset %s differ from the source once stored', after),
                HINT = 'A trigger on eventloom.events of the target may be changing them.';
        END IF;

        -- A stream may have been erased after its earlier events were copied.
        PERFORM eventloom._blank_stream(tenant, e.stream) FROM eventloom.events e
        WHERE e.tenant = tenant AND e.tenant_offset > after AND e.type = '$erased';
    END IF;
    RETURN eventloom._head(tenant);
END
$$;

-- The snapshots of the next streams, up to about 4 MB: {"last", "records"}.
CREATE FUNCTION eventloom._snapshot_chunk(tenant text, after text) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET TimeZone = 'UTC' SET enable_sort = off AS $$
#variable_conflict use_variable
DECLARE
    records jsonb[] := '{}'::jsonb[];
    next record;
    last text;
    bytes bigint := 0;
BEGIN
    FOR next IN SELECT * FROM eventloom._snapshot_records r WHERE r.tenant = tenant AND r.stream > after ORDER BY r.stream LOOP
        EXIT WHEN bytes > 4000000 AND next.stream <> last;
        records := records || next.record;
        last := next.stream;
        bytes := bytes + pg_column_size(next.record);
    END LOOP;
    RETURN jsonb_build_object('last', last, 'records', records);
END
$$;
-- The policies and indexes that our tables must have. The script creates the
-- policies from these lists, and the validator compares the catalog with them.

-- "events" are scoped and behind the read barrier; "administrative" tables are for eventloom_admin.
CREATE VIEW eventloom._own_tables (relation, kind) WITH (security_invoker) AS
VALUES ('eventloom.snapshots'::regclass, 'scoped'),
       ('eventloom.checkpoints', 'scoped'),
       ('eventloom.imported_positions', 'scoped'),
       ('eventloom.event_tags', 'events'),
       ('eventloom.events', 'events'),
       ('eventloom.tenants', 'administrative'),
       ('eventloom.tenant_grants', 'administrative'),
       ('eventloom.retention_decisions', 'administrative'),
       ('eventloom.audit', 'administrative'),
       ('eventloom.shard_plan', 'administrative'),
       ('eventloom.shard_report', 'administrative');

-- The tenant's policy is restrictive, so that no permissive policy can widen it.
-- Expressions are written as the server prints them.
CREATE VIEW eventloom._own_policies WITH (security_invoker) AS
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

CREATE VIEW eventloom._own_indexes (relation, name, key) WITH (security_invoker) AS
VALUES ('eventloom.events'::regclass, 'events_pkey', '(tenant, tenant_offset)'),
       ('eventloom.events', 'events_stream_key', '(tenant, stream, stream_version)'),
       ('eventloom.events', 'events_append_id_key',
        '(tenant, append_id) WHERE ((append_id IS NOT NULL) AND (append_position = 1))'),
       ('eventloom.event_tags', 'event_tags_pkey', '(tenant, tag, tenant_offset)'),
       ('eventloom.snapshots', 'snapshots_pkey', '(tenant, stream, schema_version)'),
       ('eventloom.checkpoints', 'checkpoints_pkey', '(tenant, name, version)'),
       ('eventloom.imported_positions', 'imported_positions_pkey', '(tenant, first_position)'),
       ('eventloom.store', 'store_pkey', '(singleton)'),
       ('eventloom.tenants', 'tenants_pkey', '(tenant)'),
       ('eventloom.tenant_grants', 'tenant_grants_pkey', '(tenant, role)'),
       ('eventloom.retention_decisions', 'retention_decisions_pkey', '(tenant)'),
       ('eventloom.protected_tables', 'protected_tables_pkey', '(relation)'),
       ('eventloom.global_keys', 'global_keys_pkey', '(relation, key)'),
       ('eventloom.projections', 'projections_pkey', '(name, version)'),
       ('eventloom.migrations', 'migrations_pkey', '(name)'),
       ('eventloom.shard_plan', 'shard_plan_pkey', '(tenant)'),
       ('eventloom.shard_report', 'shard_report_pkey', '(shards)');

DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', relation)
        FROM eventloom._own_tables
        UNION ALL
        SELECT definition FROM eventloom._own_policies
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
-- validate_tenancy and its rules. Each group of rules is a view with the same columns;
-- they print names and expressions, so they need the settings that the function pins.

-- Every table with tenants' rows. `root` is the protected table that it is, or is part of.
CREATE VIEW eventloom._guarded_tables WITH (security_invoker) AS
SELECT g.*, a.attnum AS tenant_number
FROM (SELECT t.relation, NULL::regclass AS root, 'tenant'::name AS tenant_column, t.kind <> 'administrative' AS scoped
      FROM eventloom._own_tables t
      UNION ALL
      SELECT member, m.relation, m.tenant_column, true
      FROM eventloom._manifest m, eventloom._table_tree(m.relation) member) g
LEFT JOIN pg_attribute a ON a.attrelid = g.relation AND a.attname = g.tenant_column;

-- Puts text at the start of the first parenthesis that follows a marker, outside quoted names.
CREATE FUNCTION eventloom._lead_with(definition text, marker text, addition text) RETURNS text
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT overlay(definition PLACING addition || ', ' FROM length(head) + 1 FOR 0)
    FROM substring(definition, '^(?:"[^"]*"|[^"])*?' || marker || '(?:"[^"]*"|[^"(])*\(') head
$$;

-- A foreign key's definition with the tenant added to both sides. NULL if one has it already, or if
-- the key would then treat NULLs differently: the tenant is never NULL, and must not be set to it.
CREATE FUNCTION eventloom._foreign_key_with_tenant(key oid, child_column name, parent_column name) RETURNS text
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

CREATE VIEW eventloom._key_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH global AS (
    SELECT g.relation::oid, g.key FROM eventloom.global_keys g
)
SELECT 'error', 'foreign_key_without_tenant', format('%I on %s', k.conname, k.conrelid::regclass),
       format('It lets a row refer to, and so discover, another tenant''s row in %s.', parent.relation),
       CASE WHEN child.scoped AND widened IS NOT NULL THEN
           format('%sALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %3$I %s;',
               CASE WHEN parent.root IS NOT NULL THEN
                   format('CREATE UNIQUE INDEX ON %s (%I, %s); ', parent.relation, parent.tenant_column,
                          (SELECT string_agg(quote_ident(a.attname), ', ') FROM pg_attribute a
                           WHERE a.attrelid = k.confrelid AND a.attnum = ANY (k.confkey))) END,
               child.relation, k.conname, widened) END
FROM pg_constraint k
JOIN eventloom._guarded_tables parent ON parent.relation = k.confrelid AND parent.scoped
LEFT JOIN eventloom._guarded_tables child ON child.relation = k.conrelid
CROSS JOIN eventloom._foreign_key_with_tenant(k.oid, child.tenant_column, parent.tenant_column) widened
WHERE k.conparentid = 0 AND (k.conrelid, k.conname) NOT IN (TABLE global)
  AND NOT EXISTS (SELECT FROM unnest(k.conkey, k.confkey) AS pair (own, foreign_column)
                  WHERE pair.foreign_column = parent.tenant_number
                    AND pair.own = coalesce(child.tenant_number, pair.own))
UNION ALL
SELECT 'warning', 'foreign_key_to_tenants', format('%I on %s', k.conname, k.conrelid::regclass),
       'Its share locks on the tenant''s row slow every append down.',
       format('ALTER TABLE %s DROP CONSTRAINT %I;', k.conrelid::regclass, k.conname)
FROM pg_constraint k
WHERE k.confrelid = 'eventloom.tenants'::regclass AND k.conparentid = 0
UNION ALL
SELECT 'error', CASE WHEN i.indisexclusion THEN 'exclusion_without_tenant' ELSE 'unique_without_tenant' END,
       format('%I on %s', c.relname, g.relation),
       'It lets one tenant''s value block, and so reveal, another''s. If that is meant, call declare_global_key().',
       CASE WHEN k.oid IS NULL THEN
                format('DROP INDEX %s; %s;', c.oid::regclass,
                       replace(eventloom._lead_with(pg_get_indexdef(c.oid), ' USING ', quote_ident(g.tenant_column)),
                               ' ON ONLY ', ' ON '))
            ELSE format('%sALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %3$I %s;',
                     CASE WHEN i.indisexclusion THEN 'CREATE EXTENSION IF NOT EXISTS btree_gist; ' END,
                     g.relation, k.conname,
                     eventloom._lead_with(pg_get_constraintdef(k.oid), ' ',
                         quote_ident(g.tenant_column) || CASE WHEN i.indisexclusion THEN ' WITH =' ELSE '' END)) END
FROM eventloom._guarded_tables g
JOIN pg_index i ON i.indrelid = g.relation AND (i.indisunique OR i.indisexclusion)
JOIN pg_class c ON c.oid = i.indexrelid AND NOT c.relispartition
LEFT JOIN pg_constraint k ON k.conindid = c.oid AND k.contype IN ('p', 'u', 'x')
WHERE g.scoped AND (i.indrelid, c.relname) NOT IN (TABLE global)
  AND NOT EXISTS (SELECT FROM generate_series(1, i.indnkeyatts) n
                  WHERE i.indkey[n - 1] = g.tenant_number
                    AND coalesce((SELECT o.oprname FROM pg_operator o WHERE o.oid = k.conexclop[n]), '=') = '=');

CREATE VIEW eventloom._table_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH expected AS (
    SELECT p.relation, NULL::regclass AS root, p.name, p.permissive, p.grantee, p.visible, p.writable,
           format('DROP POLICY IF EXISTS %I ON %s; %s;', p.name, p.relation, p.definition) AS fix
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
       format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;', relation)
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
SELECT 'error', CASE WHEN found.valid IS NULL THEN 'index_missing' ELSE 'index_invalid' END, 'eventloom.' || x.name,
       format('%s needs a valid unique index on %s.', x.relation, x.key),
       CASE WHEN NOT found.valid THEN format('REINDEX INDEX %s;', found.name)
            WHEN x.name LIKE '%pkey' THEN
                format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I, ADD CONSTRAINT %2$I PRIMARY KEY %s;',
                       x.relation, x.name, x.key)
            ELSE format('DROP INDEX IF EXISTS eventloom.%I; CREATE UNIQUE INDEX %1$I ON %s %s;', x.name, x.relation, x.key)
       END
FROM eventloom._own_indexes x,
LATERAL (SELECT bool_or(i.indisvalid) AS valid, min(i.indexrelid)::regclass AS name
         FROM pg_index i
         WHERE i.indrelid = x.relation AND i.indisunique AND i.indimmediate
           AND regexp_replace(pg_get_indexdef(i.indexrelid), '^.* USING btree | WITH \([^)]*\)', '', 'g') = x.key) found
WHERE found.valid IS NOT TRUE
UNION ALL
SELECT 'warning', 'table_not_protected', c.oid::regclass::text,
       format('It has the column %I, but no isolation.', a.attname),
       format('SELECT eventloom.protect_table(%L, %L);', c.oid::regclass, a.attname)
FROM pg_class c
JOIN pg_attribute a ON a.attrelid = c.oid
WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT c.relispartition
  AND c.relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'eventloom', 'eventloom_router')
  AND a.attname IN ('tenant', 'tenant_id')
  AND c.oid NOT IN (SELECT relation FROM eventloom._guarded_tables);

-- A view or function that nobody but its owner can use is only a warning.
CREATE VIEW eventloom._detour_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE reads AS (
    SELECT DISTINCT r.ev_class AS reader, r.rulename, d.refclassid, d.refobjid
    FROM pg_rewrite r
    JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid AND d.refobjid <> r.ev_class
), sources (class, id) AS (
    SELECT 'pg_class'::regclass::oid, g.relation::oid FROM eventloom._guarded_tables g WHERE g.scoped
    UNION
    SELECT 'pg_proc'::regclass, p.oid FROM pg_proc p WHERE p.prorettype = 'eventloom.envelope'::regtype AND p.proretset
    UNION
    SELECT 'pg_class'::regclass, r.reader FROM reads r JOIN sources s ON (s.class, s.id) = (r.refclassid, r.refobjid)
), shared AS (
    SELECT c.*, CASE WHEN EXISTS (SELECT FROM aclexplode(c.relacl) a WHERE a.grantee <> c.relowner)
                       OR EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attacl IS NOT NULL)
                       OR c.oid IN (SELECT refobjid FROM reads WHERE refclassid = 'pg_class'::regclass)
                     THEN 'error' ELSE 'warning' END AS severity
    FROM pg_class c WHERE c.oid IN (SELECT reader FROM reads)
)
SELECT DISTINCT v.severity, 'view_bypasses_policy', v.oid::regclass::text,
       format('It reads tenants'' rows with the rights of %s, which the policy does not bind.', v.relowner::regrole),
       CASE WHEN r.rulename = '_RETURN' THEN format('ALTER VIEW %s SET (security_invoker = true);', v.oid::regclass)
            ELSE format('DROP RULE %I ON %s;', r.rulename, v.oid::regclass) END
FROM shared v
JOIN reads r ON r.reader = v.oid AND r.refclassid = 'pg_class'::regclass
JOIN eventloom._guarded_tables g ON g.relation = r.refobjid
JOIN pg_roles o ON o.oid = v.relowner
WHERE v.relkind <> 'm'
  AND (o.rolsuper OR o.rolbypassrls OR NOT g.scoped AND pg_has_role(o.oid, 'eventloom_admin', 'USAGE'))
  AND (r.rulename <> '_RETURN' OR NOT EXISTS (SELECT FROM pg_options_to_table(v.reloptions)
                                              WHERE option_name = 'security_invoker' AND option_value::boolean))
UNION ALL
SELECT v.severity, 'materialized_view_bypasses_policy', v.oid::regclass::text,
       'It keeps tenants'' rows where no policy can apply. Use a projection into a protected table.',
       format('DROP MATERIALIZED VIEW %s;', v.oid::regclass)
FROM shared v
WHERE v.relkind = 'm' AND ('pg_class'::regclass::oid, v.oid) IN (TABLE sources)
UNION ALL
SELECT CASE WHEN f.names_source AND f.callable THEN 'error' ELSE 'warning' END, 'function_bypasses_policy',
       p.oid::regprocedure::text,
       format('It %s with the rights of %s, which reach every tenant.',
              CASE WHEN f.names_source THEN 'uses tenants'' rows' ELSE 'runs dynamic SQL' END, p.proowner::regrole),
       format('ALTER ROUTINE %s SECURITY INVOKER;', p.oid::regprocedure)
FROM pg_proc p
JOIN pg_roles o ON o.oid = p.proowner,
LATERAL (SELECT lower(coalesce(pg_get_function_sqlbody(p.oid), p.prosrc)) AS body) b,
LATERAL (SELECT EXISTS (SELECT FROM sources s
                        LEFT JOIN pg_class c ON s.class = 'pg_class'::regclass AND c.oid = s.id
                        LEFT JOIN pg_proc q ON s.class = 'pg_proc'::regclass AND q.oid = s.id
                        WHERE b.body ~ format('(?<!\w)%s(?!\w)',
                            regexp_replace(lower(coalesce(c.relname, q.proname)), '\W', '\\\&', 'g'))) AS names_source,
                p.prorettype = 'trigger'::regtype OR p.proacl IS NULL
                    OR EXISTS (SELECT FROM aclexplode(p.proacl) a WHERE a.grantee <> p.proowner) AS callable) f
WHERE p.prosecdef AND (o.rolbypassrls OR pg_has_role(o.oid, 'eventloom_service', 'USAGE'))
  AND NOT EXISTS (SELECT FROM pg_depend d
                  WHERE d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e')
  AND (f.names_source OR b.body ~ '\mexecute\M');

CREATE VIEW eventloom._role_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
WITH RECURSIVE privileges AS (
    SELECT c.oid::regclass AS relation, c.relnamespace = 'eventloom'::regnamespace AS ours, a.grantee, a.privilege_type
    FROM pg_class c,
    LATERAL (SELECT c.relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) l (acl),
    aclexplode(l.acl) a
    WHERE a.grantee <> c.relowner AND c.relkind IN ('r', 'p')
      AND (c.relnamespace = 'eventloom'::regnamespace OR c.oid IN (SELECT relation FROM eventloom._guarded_tables))
), application (role) AS (
    SELECT r.oid FROM pg_roles r WHERE r.rolname IN ('eventloom_reader', 'eventloom_service')
    UNION
    SELECT g.role FROM eventloom.tenant_grants g
    UNION
    SELECT p.grantee FROM privileges p WHERE NOT p.ours
    UNION
    SELECT m.member FROM pg_auth_members m JOIN application a ON m.roleid = a.role
)
SELECT CASE WHEN r.rolsuper THEN 'warning' ELSE 'error' END, 'role_bypasses_policy', r.oid::regrole::text,
       'It is an application role, and no policy binds it.',
       format('ALTER ROLE %s %sNOBYPASSRLS;', r.oid::regrole, CASE WHEN r.rolsuper THEN 'NOSUPERUSER ' END)
FROM pg_roles r
WHERE r.oid IN (TABLE application) AND (r.rolsuper OR r.rolbypassrls)
UNION ALL
SELECT DISTINCT 'error', CASE p.privilege_type WHEN 'TRUNCATE' THEN 'role_can_truncate'
                                               WHEN 'TRIGGER' THEN 'role_can_add_triggers' ELSE 'role_can_write' END,
       g.name, format('It has %s on %s, which goes around eventloom''s checks.', p.privilege_type, p.relation),
       format('REVOKE %s ON %s FROM %s CASCADE;', p.privilege_type, p.relation, g.name)
FROM privileges p,
LATERAL (SELECT CASE WHEN p.grantee = 0 THEN 'PUBLIC' ELSE p.grantee::regrole::text END AS name) g
WHERE p.privilege_type IN ('TRUNCATE', 'TRIGGER') OR p.ours AND p.privilege_type IN ('INSERT', 'UPDATE', 'DELETE')
UNION ALL
SELECT 'error', 'role_can_write', r.oid::regrole::text, 'As a member of pg_write_all_data it can write events directly.',
       CASE WHEN EXISTS (SELECT FROM pg_auth_members m WHERE m.member = r.oid AND m.roleid = to_regrole('pg_write_all_data'))
            THEN format('REVOKE pg_write_all_data FROM %s;', r.oid::regrole) END
FROM pg_roles r
WHERE r.oid IN (TABLE application) AND NOT r.rolsuper AND pg_has_role(r.oid, 'pg_write_all_data', 'USAGE')
UNION ALL
SELECT 'warning', 'role_owns_table', c.relowner::regrole::text,
       format('It is an application role, and as the owner of %s can truncate it or lift its policy.', m.relation),
       format('ALTER TABLE %s OWNER TO CURRENT_USER;', m.relation)
FROM eventloom._manifest m
JOIN pg_class c ON c.oid = m.relation
WHERE c.relowner IN (TABLE application) AND NOT pg_has_role(c.relowner, 'eventloom_admin', 'USAGE');

-- Sorted so that the fixes can be run in order: foreign keys before the keys that they need.
CREATE FUNCTION eventloom.validate_tenancy()
    RETURNS TABLE (severity text, rule text, object text, problem text, fix text)
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    SELECT * FROM (TABLE eventloom._key_findings
                   UNION ALL TABLE eventloom._table_findings
                   UNION ALL TABLE eventloom._detour_findings
                   UNION ALL TABLE eventloom._role_findings) findings
    ORDER BY severity, rule, object, problem
$$;
COMMENT ON FUNCTION eventloom.validate_tenancy IS
    'Finds the ways in which one tenant could reach another''s data, each with a fix. No rows on a healthy store.';

CREATE FUNCTION eventloom._require_valid(refusal text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    errors text[] := ARRAY(SELECT format('%s: %s', f.rule, f.object)
                           FROM eventloom.validate_tenancy() f WHERE f.severity = 'error');
BEGIN
    IF errors <> '{}' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('%s while the validator reports errors', refusal),
            DETAIL = array_to_string(errors[:10], E'\n'),
            HINT = 'Run the fixes that eventloom.validate_tenancy() lists.';
    END IF;
END
$$;
-- Takes back what PUBLIC gets by default, and whatever the installer's default
-- privileges handed out, so that the grants that follow are the only ones.

CREATE FUNCTION eventloom._revoke_all(schema text) RETURNS void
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
-- Every privilege that the extension gives.

SELECT eventloom._revoke_all('eventloom');

-- Policies, defaults, casts and triggers run as the querying role, whichever that is.
GRANT USAGE ON SCHEMA eventloom TO PUBLIC;
GRANT EXECUTE ON FUNCTION
    eventloom.current_tenant, eventloom.set_tenant, eventloom._current_tenant_uuid, eventloom._as_uuid,
    eventloom._durable, eventloom._writable, eventloom._pin_scope,
    eventloom._expected_from(smallint), eventloom._expected_from(integer),
    eventloom._expected_from(bigint), eventloom._expected_from(numeric), eventloom._expected_from(text),
    eventloom._expected_in, eventloom._expected_out, eventloom._expected_recv, eventloom._expected_send
TO PUBLIC;

GRANT SELECT ON
    eventloom.events, eventloom.event_tags, eventloom.imported_positions, eventloom.snapshots,
    eventloom.checkpoints, eventloom.projection_status
TO eventloom_reader;
GRANT EXECUTE ON FUNCTION
    eventloom.read_stream, eventloom.read_log, eventloom.read_query, eventloom.stream_version,
    eventloom.head_offset, eventloom.list_streams, eventloom.imported_offset, eventloom.load_stream,
    eventloom.checkpoint, eventloom.save_checkpoint, eventloom.claim_tenant, eventloom.release_claim,
    eventloom.wait_for_events, eventloom.wait_for_projection, eventloom._projection_status
TO eventloom_reader;

GRANT EXECUTE ON FUNCTION
    eventloom.append(text, text, eventloom.expected_version, anycompatible, jsonb),
    eventloom.append(text, eventloom.expected_version, anycompatible, jsonb),
    eventloom.append_many, eventloom.append_if, eventloom.close_stream, eventloom.save_snapshot
TO eventloom_writer;

GRANT SELECT ON eventloom.metrics TO pg_monitor, eventloom_admin;
GRANT EXECUTE ON FUNCTION eventloom._metrics TO pg_monitor, eventloom_admin;

GRANT SELECT ON
    eventloom.store, eventloom.tenants, eventloom.tenant_grants, eventloom.audit, eventloom.retention_decisions,
    eventloom.protected_tables, eventloom.global_keys, eventloom.shard_report, eventloom.shard_plan,
    eventloom.tenant_stats, eventloom.blockers, eventloom.projections, eventloom.projection_status,
    eventloom.migrations
TO eventloom_admin;
GRANT EXECUTE ON ROUTINE
    eventloom.enable_multi_tenancy, eventloom.create_tenant, eventloom.grant_tenant, eventloom.revoke_tenant,
    eventloom.activate_tenant, eventloom.suspend_tenant, eventloom.decide_retention, eventloom.delete_tenant,
    eventloom.protect_table, eventloom.unprotect_table, eventloom.declare_global_key, eventloom.undeclare_global_key,
    eventloom.validate_tenancy, eventloom.shard_readiness, eventloom.erase_stream, eventloom.import_events,
    eventloom.create_projection, eventloom.drop_projection, eventloom.run_projections, eventloom.resume_projection,
    eventloom.skip_event, eventloom.replay_projection, eventloom.capture_table, eventloom.uncapture_table,
    eventloom.export_tenant, eventloom.import_tenant
TO eventloom_admin;

-- What the administrators' views, and their functions that are not SECURITY DEFINER, call in turn.
GRANT SELECT ON eventloom._manifest TO eventloom_admin;
GRANT EXECUTE ON FUNCTION
    eventloom._check_name, eventloom._check_given, eventloom._check_own_table, eventloom._check_root_table,
    eventloom._table_tree, eventloom._tenant_column, eventloom._record_protection,
    eventloom._capture, eventloom._capture_truncate, eventloom._record_capture,
    eventloom._begin_deletion, eventloom._delete_batch, eventloom._begin_import, eventloom._verify_export,
    eventloom._digest, eventloom._refuse_export, eventloom._store_records, eventloom._end_import,
    eventloom._tenant_size, eventloom._blockers, eventloom._projection_status
TO eventloom_admin;
