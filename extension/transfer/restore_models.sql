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
