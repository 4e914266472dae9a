-- The application's background work: a consumer group, timers, and projections with options. 0.1.0 has none of these.
-- Each function notes what eventloom told it in the same transaction, for work_invariants.py to compare.

SET ROLE shop;

-- The events that the couriers have claimed, and for each stream those that they have finished, in that order.
CREATE TABLE in_hand (tenant text, token bigint, tenant_offset bigint, stream text, PRIMARY KEY (tenant, token, tenant_offset));
CREATE TABLE deliveries (tenant text, stream text, offsets bigint[], PRIMARY KEY (tenant, stream));

-- Every timer that was scheduled, by its event's id. `fate` is "withdrawn" if it must not fire, and "replaced" if it may have.
CREATE TABLE alarms (tenant text, id uuid, due_at timestamptz, stream text, expected bigint, version_then bigint, fate text,
                     PRIMARY KEY (tenant, id));

-- The read models of "bulk" and of each version of "recent".
CREATE TABLE bulks (tenant text, version int, stream text, offsets bigint[], PRIMARY KEY (tenant, version, stream));
CREATE TABLE recents (LIKE bulks INCLUDING INDEXES);

SELECT eventloom.protect_table(t) FROM unnest('{in_hand, deliveries, alarms, bulks, recents}'::regclass[]) t;
GRANT SELECT, INSERT, UPDATE, DELETE ON in_hand, deliveries, alarms TO eventloom_reader;

CREATE FUNCTION bulk(batch eventloom.envelope[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bulks AS b (version, stream, offsets)
    SELECT 1, stream, array_agg(tenant_offset ORDER BY ordinality) FROM unnest(batch) WITH ORDINALITY GROUP BY stream
    ON CONFLICT (tenant, version, stream) DO UPDATE SET offsets = b.offsets || excluded.offsets;
    IF EXISTS (SELECT FROM unnest(batch) WHERE type = 'Poison') THEN
        RAISE 'refused';
    END IF;
END $$;
CREATE FUNCTION bulk_singly(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$ BEGIN PERFORM bulk(ARRAY[e]); END $$;

CREATE FUNCTION recent(e eventloom.envelope, model int) RETURNS void LANGUAGE sql AS $$
    INSERT INTO recents AS r (version, stream, offsets) VALUES (model, e.stream, ARRAY[e.tenant_offset])
    ON CONFLICT (tenant, version, stream) DO UPDATE SET offsets = r.offsets || excluded.offsets
$$;

SELECT eventloom.create_projection('bulk', 1, 'bulk', tables => '{bulks}', on_error => 'park'),
       eventloom.create_projection('courier', 1, mode => 'group');

CREATE FUNCTION deliver(stream text, offsets bigint[]) RETURNS void LANGUAGE sql AS $$
    INSERT INTO deliveries AS d (stream, offsets) VALUES ($1, $2)
    ON CONFLICT (tenant, stream) DO UPDATE SET offsets = d.offsets || excluded.offsets
$$;

-- Returns the token, and leaves the claim's tenant as the scope. An expired lease parks an event after that many attempts.
CREATE FUNCTION pick_up(most int, lease interval, attempts int) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    usual text := current_setting('eventloom.projection_attempts');
    e record;
    claim bigint;
BEGIN
    PERFORM set_config('eventloom.projection_attempts', attempts::text, true);
    FOR e IN SELECT * FROM eventloom.claim_events('courier', 1, most, lease) LOOP
        ASSERT e.type NOT IN ('Billed', 'Charged') AND e.data -> 'cents' IS NULL, 'a claim was not upcast';
        claim := e.token;
        INSERT INTO in_hand VALUES (eventloom.set_tenant(e.tenant), e.token, e.tenant_offset, e.stream);
    END LOOP;
    PERFORM set_config('eventloom.projection_attempts', usual, true);
    RETURN claim;
END $$;

-- One of the scope's claims, which may have ended.
CREATE FUNCTION some_claim(nth int) RETURNS bigint LANGUAGE sql AS $$
    SELECT (array_agg(DISTINCT token ORDER BY token))[nth % nullif(count(DISTINCT token), 0) + 1] FROM in_hand
$$;

-- Acknowledges the first events of a claim, or with 0 all.
CREATE FUNCTION hand_over(claim bigint, most int) RETURNS void STRICT LANGUAGE plpgsql AS $$
DECLARE
    done bigint[] := ARRAY(SELECT tenant_offset FROM in_hand WHERE token = claim ORDER BY 1 LIMIT nullif(most, 0));
    counted int := 0;
BEGIN
    BEGIN
        counted := eventloom.ack_events('courier', 1, claim, CASE WHEN most > 0 THEN done END);
    EXCEPTION WHEN SQLSTATE 'LM008' THEN
        DELETE FROM in_hand WHERE token = claim;
        RETURN;
    END;
    ASSERT counted = cardinality(done), format('%s acknowledged of %s', counted, done);
    PERFORM deliver(stream, array_agg(tenant_offset ORDER BY tenant_offset))
    FROM in_hand WHERE token = claim AND tenant_offset = ANY (done) GROUP BY stream ORDER BY stream;
    DELETE FROM in_hand WHERE token = claim AND tenant_offset = ANY (done);
END $$;

-- Fails one event of a claim. Without a delay it is parked.
CREATE FUNCTION give_back(claim bigint, nth int, delay interval) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    usual text := current_setting('eventloom.projection_attempts');
    e in_hand := (SELECT (array_agg(h ORDER BY tenant_offset))[nth % nullif(count(*), 0) + 1] FROM in_hand h WHERE token = claim);
BEGIN
    IF e.token IS NOT NULL THEN
        PERFORM set_config('eventloom.projection_attempts', CASE WHEN delay IS NULL THEN '1' ELSE '100' END, true);
        PERFORM eventloom.nack_event('courier', 1, claim, e.tenant_offset, 'nobody home', delay);
        PERFORM set_config('eventloom.projection_attempts', usual, true);
        DELETE FROM in_hand WHERE token = claim AND stream = e.stream AND tenant_offset >= e.tenant_offset;
    END IF;
EXCEPTION WHEN SQLSTATE 'LM008' THEN
    DELETE FROM in_hand WHERE token = claim;
END $$;

CREATE FUNCTION restart_couriers() RETURNS void LANGUAGE sql AS $$
    SELECT eventloom.replay_projection(eventloom.current_tenant(), 'courier', 1);
    DELETE FROM deliveries;
$$;

CREATE VIEW own_timers WITH (security_invoker) AS
SELECT key, due_at, stream, expected, (jsonb_path_query_first(events, '$[*].event_id') #>> '{}')::uuid AS id
FROM (SELECT tenant, key, due_at, stream, expected, events FROM eventloom.pending_timers
      UNION ALL SELECT tenant, key, due_at, stream, expected, events FROM eventloom.failed_timers) t
WHERE tenant = (SELECT eventloom.current_tenant());
GRANT SELECT ON own_timers TO eventloom_reader;

-- With `ahead`, the timer expects the stream to have that many more events than now.
CREATE FUNCTION set_alarm(key text, id uuid, due_at timestamptz, stream text, ahead int) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    old uuid := (SELECT t.id FROM own_timers t WHERE t.key = key);
    version bigint := eventloom.stream_version(stream);
BEGIN
    PERFORM eventloom.schedule_append(key, due_at, stream, coalesce((version + ahead)::text, 'any')::eventloom.expected_version,
                                      jsonb_build_object('event_id', id)
                                      || '{"type": "Paid", "data": {"amount": 1, "email": "person-1"}, "tags": ["person-1"]}');
    UPDATE alarms a SET fate = CASE WHEN a.due_at > clock_timestamp() THEN 'withdrawn' ELSE 'replaced' END WHERE a.id = old;
    INSERT INTO alarms VALUES (DEFAULT, id, due_at, stream, version + ahead, version);
END $$;

CREATE FUNCTION cancel_alarm(key text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old uuid := (SELECT t.id FROM own_timers t WHERE t.key = cancel_alarm.key);
BEGIN
    IF eventloom.cancel_scheduled(key) THEN
        UPDATE alarms SET fate = 'withdrawn' WHERE id = old;
    END IF;
END $$;

-- After a log has come without the application's rows.
CREATE FUNCTION take_stock() RETURNS void LANGUAGE sql AS $$
    SELECT restart_couriers();
    DELETE FROM alarms;
    INSERT INTO alarms (id, due_at, stream, expected)
    SELECT id, due_at, stream, nullif(expected::text, 'any')::bigint FROM own_timers;
$$;

RESET ROLE;
