-- Several streams at once, append conditions, closing and erasing.
SELECT no_plan();
SET search_path = eventloom, public;

PREPARE transfer AS
SELECT string_agg(concat_ws(':', stream, stream_version, tenant_offset, was_idempotent_replay), ' ')
FROM append_many('t1', '[{"stream": "b", "expected": "no_stream", "events": [{"type": "In"}, {"type": "Fee"}]},
                         {"stream": "limits", "expected": 0},
                         {"stream": "a", "expected": "0", "events": {"type": "Out"}},
                         {"stream": "b", "expected": 2, "events": [{"type": "Note"}]}]');
SELECT results_eq('transfer', ARRAY['b:1:1:f b:2:2:f a:1:3:f b:3:4:f' COLLATE "C"], 'append_many keeps the order given');
SELECT results_eq('transfer', ARRAY['b:1:1:t b:2:2:t a:1:3:t b:3:4:t' COLLATE "C"], 'and replays');
SELECT throws_ok($$SELECT append('b', 'any', 't1', '[{"type": "In"}, {"type": "Fee"}]')$$, 'LM002', NULL,
                 'its first part is another command');
SELECT throws_ok($$SELECT append_many('t2', '[{"stream": "a", "expected": 1, "events": [{"type": "Out"}]},
                                              {"stream": "b", "expected": 1}]')$$,
                 'LM001', 'wrong expected version for stream "b"', 'an entry without events checks its stream');
SELECT is(head_offset(), 4::bigint, 'and then nothing is stored');
SELECT is_empty($$SELECT append_many('t2', '{"stream": "b", "expected": 3, "events": []}')$$, 'checks alone store nothing');

SELECT is(tenant_offset, 5::bigint, 'a condition that nothing matches')
FROM append_if('u1', '{"query": [{"tags": ["email:x"]}]}', 'u1', '{"type": "Registered", "tags": ["email:x", "user:1"]}');
SELECT ok(was_idempotent_replay, 'a retry is a replay, although its own event now matches')
FROM append_if('u1', '{"query": [{"tags": ["email:x"]}]}', 'u1', '{"type": "Registered", "tags": ["email:x", "user:1"]}');

CREATE FUNCTION pg_temp.passes(condition jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM append_if('u2', condition, NULL, '{"type": "Probe"}');
    RAISE SQLSTATE 'ZZ000';
EXCEPTION WHEN SQLSTATE 'ZZ000' THEN RETURN true; WHEN SQLSTATE 'LM007' THEN RETURN false;
END $$;
SELECT is(pg_temp.passes(condition::jsonb), passes, condition)
FROM (VALUES ('{"query": [{"tags": ["email:x"]}]}', false), ('{"query": [{"tags": ["email:y"]}]}', true),
             ('{"query": [{"tags": ["email:x"]}], "after": 4}', false),
             ('{"query": [{"tags": ["email:x"]}], "after": 5}', true),
             ('{"query": [{"tags": ["email:x"]}], "after": "5"}', true),
             ('{"query": [{"tags": ["email:x"]}], "after": null}', false),
             ('{"query": [{"tags": ["email:x", "user:1"]}]}', false),
             ('{"query": [{"tags": ["email:x", "user:2"]}]}', true),
             ('{"query": [{"tags": ["email:x"], "types": ["Left"]}]}', true),
             ('{"query": [{"tags": ["email:x"], "types": ["Left", "Registered"]}]}', false),
             ('{"query": [{"tags": ["user:2"]}, {"types": ["Fee"]}]}', false),
             ('{"query": [{"tags": ["user:2"]}, {"types": ["Fee"]}], "after": 2}', true),
             ('{"query": [], "after": 4}', false), ('{"query": [], "after": 5}', true)) c (condition, passes);
SELECT is(count(*), 2::bigint, 'only tags have rows in the tag index') FROM event_tags;

SELECT throws_ok($$SELECT close_stream('a', 7)$$, 'LM001', NULL, 'closing checks the version');
SELECT is((type, stream_version)::text, '($closed,2)', 'close_stream appends $closed') FROM close_stream('a', 1);
SELECT throws_ok(call, 'LM006', 'stream "a" is closed', call)
FROM (VALUES ($$SELECT append('a', 'any', NULL, '{"type": "A"}')$$), ($$SELECT append('a', 1, NULL, '{"type": "A"}')$$),
             ($$SELECT close_stream('a', 'any')$$),
             ($$SELECT append_if('a', '{"query": {"tags": ["z"]}}', NULL, '{"type": "A"}')$$),
             ($$SELECT append_many(NULL, '{"stream": "a", "expected": 2, "events": {"type": "A"}}')$$)) c (call);
SELECT lives_ok($$SELECT append_many(NULL, '{"stream": "a", "expected": 2}')$$, 'a closed stream can be checked');
SELECT results_eq('transfer', ARRAY['b:1:1:t b:2:2:t a:1:3:t b:3:4:t' COLLATE "C"], 'an earlier append still replays');

PREPARE secret AS
SELECT (data, metadata, tags, was_idempotent_replay)::text
FROM append('u1', 1, 'u1-2', '{"type": "Moved", "data": "Elm St", "metadata": {"ip": "x"}, "tags": ["user:1", "city"]}');
SELECT results_ne('secret', ARRAY['(,{},{},t)'], 'an event with personal data');
SELECT is(tenant_offset, 8::bigint, 'and one in another stream') FROM append('u3', 0, NULL, '{"type": "A", "tags": ["city"]}');
INSERT INTO snapshots (tenant, stream, schema_version, stream_version, state)
VALUES ('default', 'u1', 1, 2, '"Elm St"'), ('default', 'u3', 1, 1, '{}');
CREATE TEMP TABLE before AS SELECT * FROM events;

CREATE ROLE officer IN ROLE eventloom_admin;
CREATE ROLE writer IN ROLE eventloom_writer;
SET ROLE writer;
SELECT throws_ok($$SELECT erase_stream('default', 'u1', 'r')$$, '42501', NULL, 'a writer cannot erase');
SET ROLE officer;
SELECT throws_ok($$SELECT erase_stream('default', 'typo', 'r')$$, '22023', NULL, 'an unknown stream is an error');
SELECT throws_ok($$SELECT erase_stream('typo', 'u1', 'r')$$, 'LM005', NULL, 'so is an unknown tenant');
SELECT throws_ok($$SELECT erase_stream('default', 'u1', NULL)$$, '22004', NULL, 'a reason is required');
BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT throws_ok($$SELECT erase_stream('default', 'u1', 'r')$$, '25000', NULL, 'an old snapshot could miss events');
COMMIT;
SELECT is(erase_stream('default', 'u1', 'request 12'), 2::bigint, 'an administrator erases two events');
SELECT is(erase_stream('default', 'u1', 'again'), 0::bigint, 'once');
SELECT is(erase_stream('default', 'a', 'closed'), 2::bigint, 'a closed stream can be erased');
RESET ROLE;

SELECT is(string_agg(concat_ws(' ', stream_version, type, coalesce(data::text, 'NULL'), metadata, tags), ', '),
          '1 Registered NULL {} {}, 2 Moved NULL {} {}, 3 $erased {} {} {}', 'bare envelopes remain') FROM read_stream('u1');
SELECT set_has('SELECT stream, stream_version, tenant_offset, event_id, append_id, recorded_at FROM events',
               'SELECT stream, stream_version, tenant_offset, event_id, append_id, recorded_at FROM before', 'unchanged');
SELECT set_has('SELECT * FROM events', $$SELECT * FROM before WHERE stream NOT IN ('u1', 'a')$$, 'as are other streams');
SELECT is(array_agg(tag || tenant_offset), '{city8}', 'its tags are gone') FROM event_tags;
SELECT is(array_agg(stream), '{u3}', 'and its snapshots') FROM snapshots;
SELECT results_eq('secret', ARRAY['(,{},{},t)'], 'a retry replays without the data');
SELECT throws_ok($$SELECT append('u1', 'any', NULL, '{"type": "A"}')$$, 'LM006', NULL, 'the stream is closed');
SELECT ok(pg_temp.passes('{"query": [{"tags": ["email:x"]}]}'), 'the address is free again');
SELECT is((actor, tenant, detail->>'stream', detail->>'reason')::text, '(officer,default,u1,"request 12")', 'it is audited')
FROM audit WHERE action = 'erase_stream' ORDER BY acted_at LIMIT 1;
SELECT is(count(*), max(tenant_offset), 'offsets are gapless') FROM events;

SELECT * FROM finish();
