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
