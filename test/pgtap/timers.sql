-- Timers, in one session.
SELECT no_plan();
\ir support/two_tenants.sql

CREATE ROLE rita IN ROLE eventloom_reader;
SELECT grant_tenant('a', 'rita');
CREATE FUNCTION public.set_timer(key text, due interval, stream text, expected text = 'any', type text = 'Due') RETURNS void
    LANGUAGE sql AS $$
    SELECT eventloom.schedule_append(key, now() + due, stream, expected::eventloom.expected_version,
                                     jsonb_build_object('type', type, 'data', key))
$$;
CREATE FUNCTION public.log() RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(stream || ':' || type, ' '), '') FROM eventloom.read_log()
$$;
CREATE FUNCTION public.pending() RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(tenant || ':' || key, ' ' ORDER BY tenant, key), '') FROM eventloom.pending_timers
$$;
CALL put('a', 'paid', 'Placed', 'Paid');

-- In order: each statement finds what the ones before it left.
SELECT is(outcome(role, scope, 'SELECT ' || call), wanted, call) FROM (VALUES
    ('alice', NULL, $$set_timer('later', '1 h', 'x')$$, ''),
    ('alice', NULL, $$set_timer('second', '-1 s', 'x', type => 'Replaced')$$, ''),
    ('alice', NULL, $$set_timer('second', '-1 s', 'x', type => 'Second')$$, ''),
    ('alice', NULL, $$set_timer('first', '-2 s', 'x', type => 'First')$$, ''),
    ('alice', NULL, $$set_timer('lapses', '-1 s', 'paid', '1')$$, ''),
    ('alice', NULL, $$set_timer('cancelled', '-1 s', 'x')$$, ''),
    ('app', 'b', $$set_timer('cancelled', '-1 s', 'x')$$, ''),
    ('alice', NULL, $$cancel_scheduled('cancelled')$$, 'true'),
    ('alice', NULL, $$cancel_scheduled('cancelled')$$, 'false'),
    ('rita', NULL, $$pending()$$, 'a:first a:lapses a:later a:second'),
    ('app', 'b', $$pending()$$, 'b:cancelled'),
    ('boss', NULL, $$count(*) FROM pending_timers$$, '5'),
    ('rita', NULL, $$set_timer('k', '1 s', 'x')$$, '42501'),
    ('rita', NULL, $$cancel_scheduled('later')$$, '42501'),
    ('alice', NULL, $$count(*) FROM timers$$, '42501'),
    ('alice', NULL, $$cancel_scheduled('cancelled', 'b')$$, 'LM004'),
    ('alice', NULL, $$set_timer('k', '1 s', 'x', type => '$closed')$$, '22023'),
    ('alice', NULL, $$set_timer('', '1 s', 'x')$$, '22023'),
    ('alice', NULL, $$schedule_append('k', 'infinity', 'x', 'any', '{"type": "A"}')$$, '22023'),
    ('alice', NULL, $$schedule_append('k', NULL, 'x', 'any', '{"type": "A"}')$$, '22004'),
    ('alice', NULL, $$log()$$, 'paid:Placed paid:Paid'),
    ('boss', NULL, $$suspend_tenant('b')$$, ''),
    ('app', 'b', $$set_timer('k', '1 s', 'x')$$, 'LM005')
) t (role, scope, call, wanted);
SELECT is(outcome('alice', NULL, $$SELECT set_timer('undone', '-1 s', 'x')$$, keep => false), '', 'one that is rolled back');

CALL run_projections();
CALL run_projections();
SELECT is(outcome('alice', NULL, 'SELECT log()'), 'paid:Placed paid:Paid x:First x:Second', 'due timers fire once, in the order of their times');
SELECT is(outcome('boss', NULL, 'SELECT pending()'), 'a:later b:cancelled', 'the others wait, as does a suspended tenant''s');
SELECT is((SELECT count(*) FROM failed_timers), 0::bigint, 'a lapse is no failure');
SELECT activate_tenant('b');
CALL run_projections();
SELECT is(outcome('app', 'b', 'SELECT log()'), 'x:Due', 'until that is active again');

SELECT outcome('alice', NULL, $$SELECT set_metadata('{"user": "ann"}'), set_timer('told', '0 s', 'told')$$);
CALL run_projections();
SELECT is(outcome('alice', NULL, $$SELECT metadata FROM read_stream('told')$$), '{"user": "ann"}',
          'events get the metadata of the transaction that scheduled them');

-- A failure is recorded, and holds back no other timer.
CREATE FUNCTION public.refuse(e envelope) RETURNS void LANGUAGE plpgsql AS $$BEGIN RAISE 'cannot take %', e.data; END$$;
SELECT create_projection('strict', 1, 'refuse', 'inline', '{Bad}');
SELECT outcome('alice', NULL, $$SELECT set_timer('before', '-3 s', 'y'), set_timer('bad', '-2 s', 'z', type => 'Bad'), set_timer('after', '-1 s', 'y'),
                                       close_stream('told', 1), set_timer('closed', '-1 s', 'told')$$);
CALL run_projections();
SELECT is(outcome('alice', NULL, $$SELECT stream_version('y')$$), '2', 'timers around a failing one fire');
SELECT is(outcome('alice', NULL, $$SELECT string_agg((key, failed_sqlstate, error)::text, ' ' ORDER BY key) FROM failed_timers$$),
          '(bad,P0001,) (closed,LM006,)', 'readers see which have failed');
SELECT is(outcome('boss', NULL, $$SELECT error FROM failed_timers WHERE key = 'bad'$$), 'cannot take "bad"', 'and administrators why');
SELECT is(outcome('app', 'b', 'SELECT count(*) FROM failed_timers'), '0', 'another tenant sees none');
SELECT outcome('alice', NULL, $$SELECT set_timer('bad', '0 s', 'z'), cancel_scheduled('closed')$$);
CALL run_projections();
SELECT is(outcome('alice', NULL, $$SELECT (stream_version('z'), count(*)) FROM failed_timers$$), '(1,0)',
          'scheduling again and cancelling clear the record');

CREATE TABLE public.orders (tenant text, id int, PRIMARY KEY (tenant, id));
CREATE FUNCTION public.remind(e envelope) RETURNS void RETURN set_timer('reminder', '0 s', 'reminders');
SELECT protect_table('orders'), capture_table('orders', 'order-'), create_projection('remind', 1, 'remind', types => '{RowInserted}');
BEGIN;
SELECT set_tenant('a');
INSERT INTO orders (id) VALUES (1);
SELECT apply_projections();
SELECT stream_version('reminders') AS reminded \gset
ROLLBACK;
SELECT is(:reminded, 1, 'apply_projections goes from a captured row through a handler to its timer');

SELECT erase_stream('a', 'x', 'asked');
SELECT is(outcome('boss', NULL, 'SELECT pending()'), '', 'an erasure removes the stream''s timers');

SELECT outcome('app', 'b', $$SELECT set_timer('left', '1 h', 'x')$$), suspend_tenant('b'), decide_retention('b', 'delete', 'left');
CALL delete_tenant('b');
SELECT is((SELECT count(*) FROM timers), 0::bigint, 'and a deletion the tenant''s');

SELECT finish();
