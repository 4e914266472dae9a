-- Redaction, in one session.
SELECT no_plan();
\ir support/two_tenants.sql

\set ann '[{"type": "Joined", "data": {"email": "ann@x", "plan": 1}, "metadata": {"ip": "10.0.0.1"}, "tags": ["ann", "kept"]}, {"type": "Paid", "data": {"plan": 2}, "tags": ["ann"]}]'
SELECT (SELECT count(*) FROM append(set_tenant(t), 'ann', 0, 'join', :'ann')), save_snapshot('ann', 2, '"ann@x"'),
       (SELECT count(*) FROM append(t, 'bob', 0, NULL, '{"type": "Joined", "data": {"email": "bob@x"}}')), save_snapshot('bob', 1, '"bob@x"'),
       schedule_append('remind', '3000-01-01', 'ann', 'any', '{"type": "Reminded", "data": {"email": "ann@x"}, "tags": ["ann"]}')
FROM unnest('{a, b}'::text[]) t;
CREATE TEMP TABLE original AS TABLE events;
CREATE TABLE public.backup AS SELECT export_tenant('a');

-- The tables in which a tenant's rows have this text.
CREATE FUNCTION public.holders(tenant text, needle text) RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(relname, ' ' ORDER BY relname) FILTER (WHERE query_to_xml(format(
        'SELECT 1 AS hit FROM %s t WHERE tenant = %L AND t::text ~ %L', c.oid::regclass, tenant, needle), true, false, '')::text ~ '<hit>'), '')
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attname = 'tenant'
    WHERE relnamespace = 'eventloom'::regnamespace AND relkind = 'r'
$$;

SELECT is(outcome(role, 'a', format('SELECT redact_events(%s)', arguments)), wanted, arguments) FROM (VALUES
    ('alice', $$'a', '{"tags": ["ann"]}', '{/data}', 'why'$$, '42501'),
    ('app', $$'a', '{"tags": ["ann"]}', '{/data}', 'why'$$, '42501'),
    ('boss', $$'absent', '{"tags": ["ann"]}', '{/data}', 'why'$$, 'LM005'),
    ('boss', $$NULL, '{"tags": ["ann"]}', '{/data}', 'why'$$, '22004'),
    ('boss', $$'a', '{"tags": ["ann"]}', '{/data}', NULL$$, '22004'),
    ('boss', $$'a', '{}', '{/data}', 'why'$$, '22023'),
    ('boss', $$'a', '[]', '{/data}', 'why'$$, '22023'),
    ('boss', $$'a', NULL, '{/data}', 'why'$$, '22023'),
    ('boss', $$'a', '[{"tags": ["ann"]}, {}]', '{/data}', 'why'$$, '22023'),
    ('boss', $$'a', '{"tags": ["ann"]}', '{}', 'why'$$, '22023'),
    ('boss', $$'a', '{"tags": ["ann"]}', '{NULL}', 'why'$$, '22004'),
    ('boss', $$'a', '{"tags": ["ann"]}', '{email}', 'why'$$, '22023'),
    ('boss', $$'a', '{"tags": ["ann"]}', '{/type}', 'why'$$, '22023'),
    ('boss', $$'a', '{"tags": ["ann"]}', '{/metadata}', 'why'$$, '22023'),
    ('boss', $$'a', '{"tags": ["ann"]}', '{/data/a~2}', 'why'$$, '22023'),
    ('boss', $$'a', '{"tags": ["nobody"]}', '{/data}', 'why'$$, '0')
) t (role, arguments, wanted);
SELECT set_eq('TABLE events', 'TABLE original', 'none of that has changed an event');

SELECT is(holders('a', 'ann@x|10\.0\.0\.1'), 'events snapshots timers', 'where the values are');
\set redact 'SELECT redact_events(''a'', ''{"tags": ["ann"]}'', ''{/data/email, /metadata/ip}'', ''asked'')'
SELECT is(outcome('boss', NULL, :'redact'), '1', 'only events that change are counted');
SELECT is(holders('a', 'ann@x|10\.0\.0\.1'), '', 'no table has the values any more');
SELECT is(holders('b', 'ann@x'), 'events snapshots timers', 'another tenant keeps its own');
SELECT set_eq($$SELECT tenant, tenant_offset FROM (TABLE original EXCEPT TABLE events) e$$, $$VALUES ('a', 1::bigint)$$, 'no other event has changed');
SELECT set_eq('SELECT tenant, stream, stream_version, tenant_offset, event_id, type, tags, append_id, recorded_at FROM events WHERE type !~ ''^\$''',
              'SELECT tenant, stream, stream_version, tenant_offset, event_id, type, tags, append_id, recorded_at FROM original', 'nor any other column');
SELECT is(outcome('boss', NULL, :'redact'), '0', 'a repetition finds nothing');

-- In order: each statement finds what the ones before it left.
SELECT is(outcome(role, NULL, 'SELECT ' || call), wanted, call) FROM (VALUES
    ('alice', $$data || metadata FROM read_stream('ann')$$, '{"ip": null, "plan": 1, "email": null}'),
    ('alice', $$string_agg(type || data, ' ') FROM read_stream('$redactions')$$, '$redacted{"paths": ["/data/email", "/metadata/ip"], "offsets": [1]}'),
    ('alice', $$string_agg(stream, ' ') FROM snapshots$$, 'bob'),
    ('alice', format($$data || to_jsonb(was_idempotent_replay) FROM append('ann', 0, 'join', %L)$$, :'ann'), '[{"plan": 1, "email": null}, true]'),
    ('alice', format($$count(*) FROM append('ann', 0, 'join', %L)$$, replace(:'ann', '"plan": 2', '"plan": 3')), 'LM002'),
    ('alice', $$stream_version FROM append('ann', 2, NULL, '{"type": "Paid"}')$$, '3'),
    ('alice', $$count(*) FROM append('$redactions', 'any', NULL, '{"type": "$redacted"}')$$, '22023'),
    ('alice', $$count(*) FROM close_stream('$redactions', 'any')$$, '22023'),
    ('boss', $$erase_stream('a', '$redactions', 'why')$$, '22023'),
    ('boss', $$redact_events('a', '{"types": ["$redacted"]}', '{/data}', 'why')$$, '0'),
    ('boss', $$redact_events('a', '{"tags": ["ann"]}', NULL, 'asked', remove_tags => '{ann}')$$, '2'),
    ('alice', $$count(*) FROM read_query('{"tags": ["ann"]}')$$, '0'),
    ('alice', $$tags FROM read_query('{"tags": ["kept"]}')$$, '{kept}'),
    ('boss', $$detail::text ~ 'sha256:' AND detail::text !~ '"ann"' FROM audit WHERE detail -> 'events' = '2'$$, 'true'),
    ('alice', format($$bool_and(was_idempotent_replay) FROM append('ann', 0, 'join', %L)$$, :'ann'), 'true'),
    ('alice', $$count(*) FROM close_stream('bob', 1)$$, '1'),
    ('boss', $$suspend_tenant('a')$$, ''),
    ('boss', $$redact_events('a', NULL, '{/data}', 'asked', 'bob')$$, '1')
) t (role, call, wanted);
SELECT is(outcome('app', 'b', $$SELECT count(*) FROM read_query('{"tags": ["ann"]}')$$), '2', 'another tenant keeps its tags');

-- Backups
CALL restore_tenant('a', 'backup');
SELECT is(holders('a', '@x|10\.0\.0\.1'), '', 'a restore repeats the later redactions');
SELECT is((SELECT count(*) FROM event_tags WHERE tenant = 'a' AND tag = 'ann'), 0::bigint, 'those of tags too');
SELECT import_tenant('copy', 'backup');
SELECT alike(holders('copy', 'ann@x'), 'events%', 'an import repeats none');

-- Pointers
CREATE FUNCTION public.redacted(data jsonb, path text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    stream text := gen_random_uuid();
BEGIN
    PERFORM append(set_tenant('b'), stream, 0, NULL, jsonb_build_object('type', 'A', 'data', data));
    PERFORM redact_events('b', NULL, ARRAY[path], 'why', stream);
    RETURN (SELECT e.data FROM read_stream(stream) e);
END $$;
SELECT is(redacted(data::jsonb, path), coalesce(wanted, data)::jsonb, path || ' in ' || data) FROM (VALUES
    ('{"a": 1}', '/data', 'null'),
    ('"text"', '/data', 'null'),
    ('"text"', '/data/0', NULL),
    ('{"a": {"b": [1]}, "c": {"a": 1}}', '/data/a', '{"a": null, "c": {"a": 1}}'),
    ('{"a": 1, "ab": 2}', '/data/a/b', NULL),
    ('{"a/b": 1, "~": 2}', '/data/a~1b', '{"a/b": null, "~": 2}'),
    ('{"~1": 1, "/": 2}', '/data/~01', '{"~1": null, "/": 2}'),
    ('{"": 1, "a": 2}', '/data/', '{"": null, "a": 2}'),
    ('[1, 2, 3]', '/data/1', '[1, null, 3]'),
    ('[1, 2, 3]', '/data/01', NULL),
    ('[1, 2, 3]', '/data/-1', NULL),
    ('[1, 2, 3]', '/data/3', NULL),
    ('[{"a": 1}, {"b": 2}, 3, {"a": 4}]', '/data/*/a', '[{"a": null}, {"b": 2}, 3, {"a": null}]'),
    ('{"*": 1, "a": 2}', '/data/*', '{"*": null, "a": 2}')
) t (data, path, wanted);

-- Upcasters
CREATE FUNCTION public.rename_key(data jsonb) RETURNS jsonb IMMUTABLE RETURN jsonb_build_object('email', data -> 'mail');
SELECT create_upcaster('Old', 'New', 'rename_key');
SELECT count(*) FROM append(set_tenant('b'), 'old', 0, NULL, '{"type": "Old", "data": {"mail": "cy@x"}}');
SELECT is(redact_events('b', '{"types": ["New"]}', '{/data/email}', 'why'), 0::bigint, 'paths are into the stored data');
SELECT is(redact_events('b', '{"types": ["New"]}', '{/data/mail}', 'why'), 1::bigint, 'and a query matches an event under any of its names');
SELECT is(outcome('app', 'b', $$SELECT data FROM read_stream('old')$$), '{"email": null}', 'which is then upcast');

-- Error texts
SET eventloom.projection_attempts = 1;
CREATE FUNCTION public.refuse(e envelope) RETURNS void LANGUAGE plpgsql AS $$BEGIN RAISE 'cannot take %', e.data; END$$;
SELECT create_tenant('c'), create_projection('pausing', 1, 'refuse', types => '{Bad}'),
       create_projection('parking', 1, 'refuse', types => '{Bad}', on_error => 'park');
SELECT count(*) FROM append(set_tenant('c'), 's', 0, NULL, '{"type": "Bad", "data": "di@x"}');
CALL run_projections();
SELECT is(holders('c', 'di@x'), 'events failures held_streams', 'handlers'' errors have quoted a value');
SELECT redact_events('c', NULL, '{/data}', 'why', 's');
SELECT is(holders('c', 'di@x'), '', 'and lose it');

-- Batches
SELECT count(*) FROM append(set_tenant('c'), 'many', 0, NULL, (SELECT jsonb_agg(jsonb_build_object('type', 'Many', 'data', n)) FROM generate_series(1, 2001) n));
SELECT is(redact_events('c', '{"types": ["Many"]}', '{/data}', 'why'), 2001::bigint, 'many events');
SELECT is(outcome('app', 'c', $$SELECT array_agg(jsonb_array_length(data -> 'offsets')) FROM read_stream('$redactions', 2)$$), '{1000,1000,1}', 'get a mark for each thousand');
SELECT is((SELECT count(*) FROM events WHERE stream = 'many' AND data = 'null'), 2001::bigint, 'and all are changed');

SELECT * FROM finish();
