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
