-- A tag never makes a query much dearer, and however a query is run it finds the same events.
SELECT no_plan();
\ir support/two_tenants.sql
\ir support/buffers.sql
CALL put('b', 's', 'Rare');
SET ROLE alice;
SET eventloom.tenant = 'a';
SELECT is(count(*), 12000::bigint, 'a log with tags of every frequency') FROM append('s', 0, NULL, (
    SELECT jsonb_agg(jsonb_build_object('type', CASE WHEN n % 4000 = 0 THEN 'Rare' ELSE 'Usual' END, 'tags', ARRAY(
        SELECT 'every' || step FROM unnest('{1,2,30,100,170,1000}'::int[]) step WHERE n % step = 0
        UNION ALL SELECT 'also' UNION ALL SELECT 'runs' WHERE n / 700 % 2 = 0)) ORDER BY n)
    FROM generate_series(1, 12000) n));

CREATE TEMP TABLE pairs (name text, query jsonb, plain jsonb);
INSERT INTO pairs
SELECT 'a rare type with ' || tags::text, jsonb_build_object('types', '{Rare}'::text[], 'tags', tags), '{"types": ["Rare"]}'
FROM unnest('{"[\"every1\"]", "[\"every2\"]", "[\"every30\"]", "[\"every100\"]", "[\"every170\"]", "[\"runs\"]",
              "[\"every1\", \"also\"]"}'::jsonb[]) tags;
INSERT INTO pairs VALUES
    ('a rare tag with common ones', '{"tags": ["every1", "every170", "also"]}', '{"tags": ["every170"]}'),
    ('a type, or a rare type with a common tag', '[{"types": ["None"]}, {"types": ["Rare"], "tags": ["also"]}]',
     '{"types": ["None", "Rare"]}'),
    ('many types, each with the common tag',
     (SELECT jsonb_agg(jsonb_build_object('types', ARRAY['T' || n], 'tags', '{also}'::text[])) FROM generate_series(1, 200) n),
     '{"types": ["None"]}');
SELECT cmp_ok(buffers(format('SELECT FROM read_query(%L)', query)), '<=',
              2 * buffers(format('SELECT FROM read_query(%L)', plain)), name) FROM pairs;
SELECT cmp_ok(buffers($$SELECT FROM read_log(types => '{Rare}', tags => '{also}')$$), '<=',
              2 * buffers($$SELECT FROM read_log(types => '{Rare}')$$), 'read_log');
SELECT cmp_ok(buffers($$SELECT FROM append_if('c', '{"query": {"types": ["None"], "tags": ["also"]}}', NULL, '{"type": "C"}')$$), '<=',
              2 * buffers($$SELECT FROM append_if('c', '{"query": {"types": ["None"]}}', NULL, '{"type": "C"}')$$), 'a condition');
SELECT cmp_ok(buffers($$SELECT FROM read_query('{"tags": ["every1000"]}')$$), '<=', 80::bigint, 'a rare tag still spares the log');

INSERT INTO pairs (name, query) VALUES
    ('runs of a tag', '{"tags": ["runs", "every1"]}'),
    ('overlapping items', '[{"tags": ["every30"]}, {"tags": ["every100", "runs"]}, {"tags": ["absent"]}, {"types": ["C"]}]'),
    ('items with one tag', '[{"tags": ["every2"], "types": ["Rare"]}, {"tags": ["every1000"], "types": ["Rare"]}, {"tags": ["every1000"]}]');
RESET ROLE;
DELETE FROM events WHERE tenant = 'a' AND tenant_offset BETWEEN 5000 AND 5400;
SET ROLE alice;
SELECT is(ARRAY(SELECT tenant_offset FROM read_query(query)), ARRAY(
    WITH item AS MATERIALIZED (
        SELECT * FROM jsonb_to_recordset(jsonb_path_query_array(query, 'lax $[*]')) AS i (types text[], tags text[]))
    SELECT DISTINCT e.tenant_offset FROM events e JOIN item
        ON coalesce(e.type = ANY (item.types), true) AND coalesce(e.tags @> item.tags COLLATE "C", true)
    ORDER BY 1), name || ': the events that SQL finds') FROM pairs WHERE name NOT LIKE 'many%';

RESET ROLE;
ANALYZE events, event_tags;
SELECT is(count(*), 40::bigint, 'two short streams with a common tag')
FROM unnest('{first,second}'::text[]) name,
     append(name, 0, NULL, (SELECT jsonb_agg('{"type": "A", "tags": ["also"]}'::jsonb) FROM generate_series(1, 20)));
SELECT is(outcome('alice', 'a', $$SELECT append('second', 20, NULL,
    (SELECT jsonb_agg('{"type": "A"}'::jsonb) FROM generate_series(1, 12000))) IS NULL$$, keep => false), 'false', 'an aborted append');
SELECT is(erase_stream('a', 'first', 'asked'), 20::bigint, 'an erasure');
SELECT cmp_ok(buffers($$SELECT erase_stream('a', 'second', 'asked')$$), '<=', 700::bigint,
              'another reads neither the tenant''s tags nor the aborted events');

SELECT * FROM finish();
