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
