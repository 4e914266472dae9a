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
