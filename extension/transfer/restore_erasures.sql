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
