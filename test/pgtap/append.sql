-- Appending in a single-tenant store: envelopes, expectations, retries, and where it can be called.
SELECT no_plan();
SET search_path = eventloom, public;

SELECT results_eq(
    $$SELECT tenant, stream, stream_version, tenant_offset, type, data, metadata, tags, append_id, was_idempotent_replay
      FROM append('s', 'no_stream', 'first',
                  '[{"type": "A"}, {"type": "B", "data": [1], "metadata": {"m": 1}, "tags": ["x", "y", "x"]}]')$$,
    $$VALUES ('default' COLLATE "C", 's' COLLATE "C", 1::bigint, 1::bigint, 'A' COLLATE "C", '{}'::jsonb, '{}'::jsonb,
              '{}'::text[] COLLATE "C", 'first' COLLATE "C", false),
             ('default', 's', 2, 2, 'B', '[1]', '{"m": 1}', '{x,y}', 'first', false)$$,
    'the first append creates the tenant and returns envelopes');
SELECT ok(bool_and(event_id::text ~ '^.{8}-.{4}-7...-[89ab]'), 'event ids are UUIDv7') FROM events;
SELECT is(count(DISTINCT event_id), 2::bigint, 'and distinct') FROM events;
SELECT is(('x' || left(replace(event_id::text, '-', ''), 12))::bit(48)::bigint,
          floor(extract(epoch FROM recorded_at) * 1000)::bigint, 'and carry the time')
FROM events WHERE tenant_offset = 1;
SELECT is((data, metadata, tags)::text, '(null,{},{})', 'JSON null is data, but no metadata or tags')
FROM append(NULL, 'nulls', 0, NULL, '{"type": "A", "data": null, "metadata": null, "tags": null}');

-- The outcome of an expectation, rolled back.
CREATE FUNCTION pg_temp.outcome(stream text, expected expected_version) RETURNS text LANGUAGE plpgsql AS $$
DECLARE detail text;
BEGIN
    PERFORM append(stream, expected, NULL, '{"type": "A"}');
    RAISE SQLSTATE 'ZZ000';
EXCEPTION
    WHEN SQLSTATE 'ZZ000' THEN RETURN 'ok';
    WHEN SQLSTATE 'LM001' THEN GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL; RETURN detail;
END $$;
SELECT is(pg_temp.outcome(stream, expected), outcome, format('%s with %L', stream, expected))
FROM (VALUES ('s', 'any', 'ok'), ('new', 'any', 'ok'), ('s', '2', 'ok'), ('new', '0', 'ok'),
             ('s', 'stream_exists', 'ok'), ('new', 'stream_exists', 'expected=stream_exists actual=0'),
             ('new', 'no_stream', 'ok'), ('s', 'no_stream', 'expected=no_stream actual=2'),
             ('s', '0', 'expected=0 actual=2'), ('s', '1', 'expected=1 actual=2'),
             ('s', '3', 'expected=3 actual=2'), ('new', '1', 'expected=1 actual=0'),
             ('S', 'no_stream', 'ok'), ('s ', 'no_stream', 'ok'),
             ('new', ' NoStream ', 'ok'), ('s', 'StreamExists', 'ok'), ('s', E'\tANY\r\n', 'ok'), ('s', ' 2 ', 'ok')
     ) AS t (stream, expected, outcome);
SELECT is(ARRAY[pg_temp.outcome('s', 2::smallint), pg_temp.outcome('s', 2), pg_temp.outcome('s', 2::bigint),
                pg_temp.outcome('s', 2.0), pg_temp.outcome('s', '2'::varchar), pg_temp.outcome('s', stream_version('s'))],
          array_fill('ok'::text, ARRAY[6]), 'numbers and strings cast implicitly');
SELECT is(tenant_offset, 4::bigint, 'conflicts and rollbacks used up no offset')
FROM append('s', 2, NULL, '{"type": "C"}');

-- A retry returns the stored events, and a different command cannot reuse its id.
SELECT results_eq(
    $$SELECT event_id, tenant_offset, metadata, recorded_at, was_idempotent_replay
      FROM append('s', 99, 'first',
                  '[{"type": "A", "data": {}}, {"tags": ["y", "x"], "data": [1.0], "type": "B", "metadata": {"m": 2}}]')$$,
    $$SELECT event_id, tenant_offset, metadata, recorded_at, true FROM events WHERE append_id = 'first' ORDER BY 2$$,
    'a retry with a stale version and new metadata returns the original envelopes');
SELECT throws_ok(format($$SELECT append(%L, 'any', 'first', %L)$$, stream, events), 'LM002', NULL, 'LM002: ' || what)
FROM (VALUES ('another stream', 't', '[{"type": "A"}, {"type": "B", "data": [1], "tags": ["x", "y"]}]'),
             ('another type', 's', '[{"type": "A"}, {"type": "b", "data": [1], "tags": ["x", "y"]}]'),
             ('other data', 's', '[{"type": "A"}, {"type": "B", "data": 1, "tags": ["x", "y"]}]'),
             ('other tags', 's', '[{"type": "A"}, {"type": "B", "data": [1], "tags": ["x", "z"]}]'),
             ('fewer tags', 's', '[{"type": "A"}, {"type": "B", "data": [1], "tags": ["x"]}]'),
             ('fewer events', 's', '[{"type": "A"}]'),
             ('more events', 's', '[{"type": "A"}, {"type": "B", "data": [1], "tags": ["x", "y"]}, {"type": "A"}]')
     ) AS t (what, stream, events);
SELECT is(append_id, '7', 'an integer id is stored as text') FROM append('ids', 0, 7, '{"type": "A"}');
SELECT ok(was_idempotent_replay, 'and equals its text') FROM append('ids', 0, '7'::varchar, '{"type": "A"}');
SELECT ok(was_idempotent_replay, 'and its bigint') FROM append('ids', 0, 7::bigint, '{"type": "A"}');
CREATE DOMAIN public.command_id AS uuid;
SELECT is(append_id, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'a uuid id is stored in its canonical form')
FROM append('ids', 1, 'A0EEBC999C0B4EF8BB6D6BB9BD380A11'::command_id, '{"type": "A"}');
SELECT is(count(*), 2::bigint, 'without an id nothing is a replay')
FROM generate_series(1, 2) i, append('ids', 1 + i, NULL, '{"type": "A"}') WHERE NOT was_idempotent_replay;

-- Large enough to be compressed, and to be stored out of line.
CREATE TEMP TABLE big AS
SELECT repeat('n', 512) AS stream,
       jsonb_build_object('type', repeat('t', 256), 'data', string_agg(md5(i::text), ''),
                          'tags', jsonb_agg(repeat('g', 250) || i) FILTER (WHERE i <= 64)) AS event
FROM generate_series(1, 5000) i;
SELECT is(stream_version, 1::bigint, 'names at their limits') FROM big, append(big.stream, 0, repeat('i', 256), event);
SELECT ok(was_idempotent_replay AND data = event->'data', 'a toasted event replays')
FROM big, append(big.stream, 0, repeat('i', 256), event);

-- Where it is called from.
SELECT is(stream_version, 1::bigint, 'LIMIT 1 returns one row')
FROM append('limit', 0, NULL, '[{"type": "A"}, {"type": "A"}, {"type": "A"}]') LIMIT 1;
SELECT is(stream_version('limit'), 3::bigint, 'but stores the batch');
SELECT is(array_agg(stream_version), ARRAY[1, 2, 3, 4, 5]::bigint[], 'appends in one statement see each other')
FROM generate_series(0, 4) i, append('many', i, 'many' || i, '{"type": "A"}');
SELECT is(array_agg(was_idempotent_replay), ARRAY[false, true, true], 'and each other''s ids')
FROM (SELECT (append('many', 'any', 'twice', '{"type": "A"}')).was_idempotent_replay FROM generate_series(1, 3)) t;

CREATE TABLE public.things (id int);
CREATE FUNCTION public.on_thing() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM eventloom.append('things', 'any', NULL, jsonb_build_object('type', TG_OP, 'data', NEW.id));
    RETURN NEW;
END $$;
CREATE TRIGGER t BEFORE INSERT ON things FOR EACH ROW EXECUTE FUNCTION on_thing();
INSERT INTO things VALUES (5), (6), (7);
SELECT is(jsonb_agg(data), '[5, 6, 7]', 'from a row trigger') FROM read_stream('things');

CREATE PROCEDURE public.work() LANGUAGE plpgsql AS $$
BEGIN
    FOR i IN 1..4 LOOP
        PERFORM eventloom.append('work', 'any', NULL, jsonb_build_object('type', 'A', 'data', i));
        IF i % 2 = 0 THEN COMMIT; ELSE ROLLBACK; END IF;
    END LOOP;
END $$;
CALL work();
SELECT is(jsonb_agg(data), '[2, 4]', 'from a procedure that commits and rolls back') FROM read_stream('work');

BEGIN;
SELECT is(stream_version, 1::bigint, 'before a savepoint') FROM append('save', 0, NULL, '{"type": "Kept"}');
SAVEPOINT p;
DO $$ BEGIN PERFORM eventloom.append('save', 1, 'undone', '{"type": "Undone"}'); END $$;
ROLLBACK TO p;
SELECT is((stream_version, was_idempotent_replay)::text, '(2,f)', 'a savepoint gives back version and append id')
FROM append('save', 1, 'undone', '{"type": "Other"}');
COMMIT;

BEGIN READ ONLY;
DO $$ BEGIN
    PERFORM eventloom.append('s', 'any', NULL, '{"type": "InReadOnly"}');
EXCEPTION WHEN read_only_sql_transaction THEN NULL;
END $$;
COMMIT;
SELECT is(count(*), 0::bigint, 'a read-only transaction gets 25006') FROM events WHERE type = 'InReadOnly';

SELECT is(count(*), max(tenant_offset), 'offsets are gapless') FROM events;

-- Versions and offsets stay exact at large numbers. The log is moved up by hand.
CREATE FUNCTION pg_temp.jump(to_number bigint) RETURNS void LANGUAGE sql AS $$
    INSERT INTO eventloom.events (tenant, stream, stream_version, tenant_offset, event_id, type, data, recorded_at)
    VALUES ('default', 'far', to_number, to_number, gen_random_uuid(), 'A', '{}', now()) $$;
CREATE FUNCTION pg_temp.cross_over(edge bigint) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_temp.jump(edge - 2);
    RETURN NEXT is(array_agg(stream_version || '/' || tenant_offset),
                   ARRAY(SELECT i || '/' || i FROM generate_series(edge - 1, edge + 1) i), 'appending across ' || edge)
        FROM append('far', edge - 2, edge, '[{"type": "A"}, {"type": "A"}, {"type": "A", "tags": ["far"]}]');
    RETURN NEXT is(ARRAY[head_offset(), stream_version('far'), (SELECT stream_version FROM list_streams('far')),
                         (SELECT min(tenant_offset) FROM read_log(edge, tags => '{far}')),
                         (SELECT max(stream_version) FROM read_stream('far', edge))],
                   array_fill(edge + 1, ARRAY[5]), 'reading across ' || edge);
END $$;
SELECT pg_temp.cross_over(2147483648);
SELECT pg_temp.cross_over(4294967296);
DO $$ BEGIN PERFORM pg_temp.jump(9223372036854775806); END $$;
SELECT throws_ok($$SELECT append('far', 'any', NULL, '{"type": "A"}')$$, '54000', NULL, 'offsets do not wrap');

SELECT * FROM finish();
