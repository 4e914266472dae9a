-- A database's part in a move by eventloom_router.
--
-- The state "moved" fences both copies of a moving tenant: the target until the source is
-- fenced, and the source from then on. No public function takes a tenant out of that state.

CREATE OR REPLACE FUNCTION eventloom._has_protected_rows(tenant text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT r.relation::text FROM eventloom._protected_rows r
    WHERE eventloom._execute_as_owner(r.relation, tenant, format('SELECT FROM %s WHERE %s LIMIT 1', r.relation, r.condition)) > 0
$$;

-- Removes a batch of a fenced copy. Returns false when it is empty.
CREATE OR REPLACE FUNCTION eventloom._discard_batch(tenant text, protected_rows boolean) RETURNS boolean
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
CREATE OR REPLACE FUNCTION eventloom._fence(tenant text) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    was text := eventloom._lock_tenant(tenant, eventloom._states('move') || '{moved}');
BEGIN
    PERFORM eventloom._set_state(tenant, 'moved', 'move_tenant');
    RETURN was;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._unfence(tenant text, state text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._lock_tenant(tenant, eventloom._states('move') || '{moved}') = 'moved' THEN
        PERFORM eventloom._set_state(tenant, state, 'move_tenant');
    END IF;
END
$$;

-- The tables whose rows may change at any time, and so are copied while the tenant is fenced.
CREATE OR REPLACE VIEW eventloom._copied_at_fence WITH (security_invoker) AS
SELECT t.relation, t.record_kind FROM eventloom._tables t WHERE t.record_kind NOT IN ('event', 'positions', 'snapshot');

-- The events after an offset, up to about 4 MB: {"after", "last", "head", "checksum", "records"}.
-- The final chunks of a move, taken behind the fence, also have the rows of every table that is not copied earlier.
CREATE OR REPLACE FUNCTION eventloom._log_chunk(tenant text, after bigint, final boolean) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET IntervalStyle = 'iso_8601' SET enable_sort = off SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    records jsonb[] := '{}'::jsonb[];
    record jsonb;
    kind text;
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
                                WHERE r.tenant = tenant AND r.first_offset > after AND r.first_offset <= last);
    FOR kind IN SELECT t.record_kind FROM eventloom._copied_at_fence t WHERE final AND last = head LOOP
        FOR record IN EXECUTE eventloom._record_query(kind) USING tenant LOOP
            records := records || record;
        END LOOP;
    END LOOP;
    RETURN jsonb_build_object('after', after, 'last', last, 'head', head, 'checksum', checksum, 'records', records);
END
$$;

-- Stores a chunk and verifies it by reading it back, if it starts at the head. Returns the head.
CREATE OR REPLACE FUNCTION eventloom._store_chunk(tenant text, chunk jsonb) RETURNS bigint
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off
    SET TimeZone = 'UTC' SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    after bigint := (chunk ->> 'after')::bigint;
    relation regclass;
BEGIN
    PERFORM eventloom._lock_tenant(tenant, '{moved}');
    IF eventloom._head(tenant) = after THEN
        FOR relation IN SELECT t.relation FROM eventloom._copied_at_fence t LOOP
            EXECUTE format('DELETE FROM %s WHERE tenant = $1', relation) USING tenant;
        END LOOP;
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
CREATE OR REPLACE FUNCTION eventloom._snapshot_chunk(tenant text, after text) RETURNS jsonb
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
