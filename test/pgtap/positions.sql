-- Places in the log: by time, from its end, and checked by an event's id.
SELECT no_plan();
\ir support/two_tenants.sql

-- In a, two events a day. In b, times that do not rise.
CREATE FUNCTION public.day(n numeric) RETURNS timestamptz RETURN timestamptz '2001-01-01 00:00Z' + n * interval '24 h';
CREATE VIEW public.rising AS
SELECT n AS position, 's' || n % 2 AS stream, 'T' || n % 3 AS type, '{}'::jsonb AS data, day((n + 1) / 2) AS recorded_at,
       ARRAY['x' || n % 4, 'y' || n % 5] AS tags
FROM generate_series(1, 40) n;
CREATE VIEW public.jumbled AS SELECT position, stream, type, data, day(position * 7 % 11) AS recorded_at FROM rising;
SELECT import_events('a', 'rising'), import_events('b', 'jumbled'), create_tenant('empty');
CREATE FUNCTION public.id_at(n bigint) RETURNS uuid LANGUAGE sql AS 'SELECT event_id FROM eventloom.read_log(n - 1, 1)';
SELECT event_id AS foreign_id FROM events WHERE tenant = 'b' AND tenant_offset = 5 \gset
SELECT create_projection('mailer', 1, mode => 'external');
SELECT save_checkpoint('mailer', 1, 0, 5, tenant => set_tenant('a'));

SELECT is(outcome(role, scope, 'SELECT ' || call), wanted, call) FROM (VALUES
    ('alice', NULL, $$offset_at('-infinity')$$, '0'),
    ('alice', NULL, $$offset_at(day(1) - interval '1 us')$$, '0'),
    ('alice', NULL, $$offset_at(day(1))$$, '2'),
    ('alice', NULL, $$offset_at('infinity')$$, '40'),
    ('alice', NULL, $$bool_and(offset_at(day(n / 2.0)) = least(n / 2 * 2, 40)) FROM generate_series(0, 44) n$$, 'true'),
    ('app', 'empty', $$offset_at('infinity')$$, '0'),
    ('app', 'b', $$bool_and(NOT EXISTS (SELECT FROM events WHERE tenant_offset = o AND recorded_at > day(n)
                                                              OR tenant_offset = o + 1 AND recorded_at <= day(n)))
                   FROM generate_series(-1, 11) n, offset_at(day(n)) o$$, 'true'),
    ('alice', NULL, $$offset_at(NULL)$$, '22004'),
    ('alice', NULL, $$offset_at(now(), 'b')$$, 'LM004'),
    ('app', NULL, $$offset_at(now())$$, 'LM003'),

    ('alice', NULL, $$array_agg(tenant_offset) FROM read_log(max_count => 3, backward => true)$$, '{40,39,38}'),
    ('alice', NULL, $$array_agg(tenant_offset) FROM read_log(5, up_to => 8, backward => true)$$, '{8,7,6}'),
    ('alice', NULL, $$array_agg(tenant_offset) FROM read_query('{"tags": ["x0", "y0"]}', backward => true)$$, '{40,20}'),
    ('app', 'empty', $$count(*) FROM read_log(backward => true)$$, '0'),
    ('alice', NULL, $$count(*) FROM read_log(tenant => 'b', backward => true)$$, 'LM004'),
    ('alice', NULL, $$count(*) FROM read_query('[]', tenant => 'b', backward => true)$$, 'LM004'),
    ('alice', NULL, $$wait_for_events(0, tenant => 'b', after_event_id => NULL)$$, 'LM004')
) t (role, scope, call, wanted);

-- A backward read is a filter on the table, turned round.
SET ROLE alice;
SELECT is_empty(format($$
    SELECT after, top, most FROM unnest('{0, 7, 39, 40, 50}'::bigint[]) after, unnest('{NULL, 0, 7, 8, 30, 99}'::bigint[]) top, unnest('{NULL, 0, 1, 4}'::bigint[]) most
    WHERE ARRAY(SELECT tenant_offset FROM %s)
       <> ARRAY(SELECT tenant_offset FROM events WHERE (%s) AND tenant_offset > after AND tenant_offset <= coalesce(top, 99) ORDER BY 1 DESC LIMIT most)$$,
    format(source, 'after_offset => after, max_count => most, up_to => top, backward => true'), filter), source)
FROM (VALUES
    ($$read_log(%s)$$, 'true'),
    ($$read_log(%s, types => '{T0, T1}', stream_prefix => 's1')$$, $$type <> 'T2' AND stream = 's1'$$),
    ($$read_log(%s, tags => '{x0, y2}')$$, $$tags @> '{x0, y2}'$$),
    ($$read_query('[]', %s)$$, 'true'),
    ($$read_query('[{"tags": ["x1"]}, {"tags": ["y1"]}]', %s)$$, $$tags && '{x1, y1}'$$),
    ($$read_query('[{"tags": ["x1"], "types": ["T1"]}, {"types": ["T2"]}]', %s)$$, $$tags @> '{x1}' AND type = 'T1' OR type = 'T2'$$)
) t (source, filter);
RESET ROLE;

SELECT is(outcome('alice', NULL, 'SELECT ' || format(call, after, id)), CASE WHEN holds THEN wanted ELSE 'LM011' END, format(call, after, id))
FROM (VALUES
    ($$count(*) FROM read_log(%s, after_event_id => %s)$$, '35'),
    ($$count(*) FROM read_log(%s, 0, after_event_id => %s)$$, '0'),
    ($$count(*) FROM read_log(%s, types => '{None}', backward => true, after_event_id => %s)$$, '0'),
    ($$count(*) FROM read_query('{"tags": ["x0"]}', %s, after_event_id => %s)$$, '9'),
    ($$wait_for_events(%s, '1 ms', after_event_id => %s)$$, '40'),
    ($$wait_for_projection('mailer', 1, %s, '1 ms', after_event_id => %s)$$, 'true')
) calls (call, wanted), (VALUES
    (5, 'id_at(5)', true), (5, 'NULL', true), (5, 'id_at(6)', false), (41, 'id_at(40)', false), (5, quote_literal(:'foreign_id'), false)
) places (after, id, holds);

SELECT erase_stream('a', 's1', 'asked');
SELECT is(outcome('alice', NULL, 'SELECT count(*) FROM read_log(5, 1, after_event_id => id_at(5))'), '1', 'an erased event still marks its place');
SELECT is(outcome('alice', NULL, 'SELECT offset_at(day(3) + interval ''1 h'')'), '6', 'and keeps its time');

SELECT * FROM finish();
