-- Defined types and their rules, for every way in which an event is stored.
SELECT no_plan();
\ir support/two_tenants.sql
\ir support/told.sql

CREATE FUNCTION public.paid(amount int) RETURNS jsonb RETURN jsonb_build_object('type', 'Paid', 'data', jsonb_build_object('amount', amount));
CREATE FUNCTION public.send(event jsonb, id text = NULL) RETURNS boolean LANGUAGE sql AS $$
    SELECT bool_and(was_idempotent_replay) FROM eventloom.append('s', 'any', id, event)
$$;
CREATE FUNCTION public.both_streams(event jsonb) RETURNS jsonb RETURN jsonb_build_array(
    jsonb_build_object('stream', 'one', 'expected', 'any', 'events', paid(1)),
    jsonb_build_object('stream', 'two', 'expected', 'any', 'events', event));

-- In order: each statement finds what the ones before it left.
SELECT is(outcome(role, scope, 'SELECT ' || call), wanted, call) FROM (VALUES
    ('alice', NULL, $$send(paid(0), 'early')$$, 'false'),
    ('alice', NULL, $$define_event_type('Paid')$$, '42501'),
    ('app', 'a', $$undefine_event_type('Paid')$$, '42501'),
    ('app', 'a', $$require_event_types(true)$$, '42501'),
    ('boss', NULL, $$define_event_type('Paid', '$.amount')$$, '22023'),
    ('boss', NULL, $$define_event_type('Paid', '$ ? (@.amount > 0)')$$, '22023'),
    ('boss', NULL, $$define_event_type('Paid', '($.amount > 0).type()')$$, '22023'),
    ('boss', NULL, $$define_event_type('Paid', format('$ == "%s"', repeat('x', 65536))::jsonpath)$$, '54000'),
    ('boss', NULL, $$define_event_type('$closed')$$, '22023'),
    ('boss', NULL, $$define_event_type('')$$, '22023'),
    ('boss', NULL, $$define_event_type(NULL)$$, '22004'),
    ('boss', NULL, $$require_event_types(NULL)$$, '22004'),
    ('boss', NULL, $$define_event_type('Paid', '$.amount > 0')$$, ''),
    ('boss', NULL, $$define_event_type('Paid', '$.amount>0')$$, ''),
    ('boss', NULL, $$count(*) FROM audit WHERE action = 'define_event_type'$$, '1'),
    ('alice', NULL, $$t::text FROM event_types t$$, '(Paid,t,"($.""amount"" > 0)",t,,)'),
    ('alice', NULL, $$count(*) FROM defined_types$$, '42501'),

    -- A rule that is unknown, or fails, is broken too.
    ('alice', NULL, $$send(paid(0))$$, 'LM010'),
    ('app', 'b', $$send(paid(0))$$, 'LM010'),
    ('alice', NULL, $$send(paid(NULL))$$, 'LM010'),
    ('alice', NULL, $$send('{"type": "Paid"}')$$, 'LM010'),
    ('alice', NULL, $$send('{"type": "Paid", "data": {"amount": "1"}}')$$, 'LM010'),
    ('alice', NULL, $$send('{"type": "Paid", "metadata": {"amount": 1}}')$$, 'LM010'),
    ('alice', NULL, $$send(jsonb_build_array(paid(1), paid(0)), 'mended')$$, 'LM010'),
    ('alice', NULL, $$count(*) FROM append_many(NULL, both_streams(paid(0)))$$, 'LM010'),
    ('alice', NULL, $$count(*) FROM append_if('s', '{"query": [{"tags": ["none"]}]}', NULL, paid(0))$$, 'LM010'),
    ('alice', NULL, $$append_on_commit('s', 'any', NULL, paid(0))$$, 'LM010'),
    ('alice', NULL, $$schedule_append('k', now(), 's', 'any', paid(0))$$, 'LM010'),
    ('alice', NULL, $$head_offset()$$, '1'),
    ('alice', NULL, $$send(jsonb_build_array(paid(1), paid(2)), 'mended')$$, 'false'),
    ('alice', NULL, $$count(*) FROM append_many(NULL, both_streams(paid(1)))$$, '2'),
    ('alice', NULL, $$count(*) FROM append_if('s', '{"query": [{"tags": ["none"]}]}', NULL, paid(1))$$, '1'),
    ('alice', NULL, $$send('{"type": "paid"}', 'undefined')$$, 'false'),

    -- What is stored stays readable, and can be retried.
    ('alice', NULL, $$data FROM read_stream('s')$$, '{"amount": 0}'),
    ('alice', NULL, $$send(paid(0), 'early')$$, 'true'),
    ('app', 'b', $$send(paid(0), 'early')$$, 'LM010'),

    ('boss', NULL, $$require_event_types(true)$$, ''),
    ('alice', NULL, $$send('{"type": "paid"}')$$, 'LM010'),
    ('app', 'b', $$append_on_commit('s', 'any', NULL, '{"type": "paid"}')$$, 'LM010'),
    ('alice', NULL, $$send('{"type": "paid"}', 'undefined')$$, 'true'),
    ('alice', NULL, $$type FROM close_stream('one', 1)$$, '$closed'),
    ('boss', NULL, $$erase_stream('a', 'two', 'asked')$$, '1'),
    ('boss', NULL, $$redact_events('a', '{"types": ["Paid"]}', '{/data/amount}', 'asked', 'one')$$, '1'),
    ('boss', NULL, $$define_event_type('Free')$$, ''),
    ('alice', NULL, $$send('{"type": "Free", "data": 1}')$$, 'false'),
    ('boss', NULL, $$undefine_event_type('Free')$$, 'true'),
    ('boss', NULL, $$undefine_event_type('Free')$$, 'false'),
    ('alice', NULL, $$send('{"type": "Free"}')$$, 'LM010'),
    ('boss', NULL, $$require_event_types(false)$$, ''),
    ('alice', NULL, $$send('{"type": "Free"}')$$, 'false')
) t (role, scope, call, wanted);

SELECT is(told('alice', NULL, $$SELECT send(jsonb_build_array(paid(1), paid(-12345)))$$),
          'LM010 event 2 breaks the rule of its type "Paid": ($."amount" > 0)', 'the error names the event and the rule, and no value');

SELECT outcome('boss', NULL, $$SELECT define_event_type('Free', 'false')$$, keep => false);
SELECT is(outcome('alice', NULL, $$SELECT send('{"type": "Free"}')$$), 'false', 'a definition that was rolled back binds nothing');

-- A queued append
SELECT head_offset(set_tenant('a')) AS head \gset
BEGIN;
SELECT append_on_commit('s', 'any', NULL, '{"type": "Free"}', set_tenant('a'));
SELECT define_event_type('Free', 'false');
\set ON_ERROR_STOP off
COMMIT;
\set ON_ERROR_STOP on
SELECT is(:'LAST_ERROR_SQLSTATE'::text, 'LM010', 'a queued append is checked again at the commit');
SELECT is(head_offset(set_tenant('a')), :head::bigint, 'and is not stored');

-- Timers
SELECT outcome('alice', NULL, $$SELECT schedule_append('small', now(), 'timed', 'any', paid(1)), schedule_append('large', now(), 'timed', 'any', paid(9))$$);
SELECT define_event_type('Paid', '$.amount > 5');
CALL run_projections();
SELECT is(outcome('alice', NULL, $$SELECT string_agg(key || ' ' || failed_sqlstate, ', ') FROM failed_timers$$), 'small LM010',
          'a timer is checked again when it fires');
SELECT is(outcome('alice', NULL, $$SELECT jsonb_agg(data) FROM read_stream('timed')$$), '[{"amount": 9}]', 'and holds back no other');

-- Handlers
CREATE FUNCTION public.react(e envelope) RETURNS void LANGUAGE sql AS $$
    SELECT FROM eventloom.append('reactions', 'any', NULL, public.paid(e.data::int))
$$;
SELECT create_projection('react', 1, 'react', types => '{Asked}');
SELECT outcome('alice', NULL, $$SELECT send('{"type": "Asked", "data": 1}')$$), outcome('app', 'b', $$SELECT send('{"type": "Asked", "data": 6}')$$);
SET eventloom.projection_attempts = 1;
CALL run_projections();
SELECT is(outcome('boss', NULL, $$SELECT string_agg(tenant || ' ' || state, ', ' ORDER BY tenant) FROM projection_status WHERE tenant IN ('a', 'b')$$),
          'a paused, b current', 'a handler''s append is bound');
SELECT is(outcome('app', 'b', $$SELECT stream_version('reactions')$$), '1', 'and stored if it keeps the rule');
SELECT drop_projection('react', 1);

-- Captured tables
CREATE TABLE public.items (tenant text, id int, PRIMARY KEY (tenant, id));
GRANT ALL ON items TO alice;
SELECT protect_table('items'), capture_table('items', 'item-'), require_event_types(true);
SET ROLE alice;
INSERT INTO items (id) VALUES (1);
SELECT is((SELECT type FROM read_stream('item-1')), 'RowInserted', 'the types of captured changes need no definition');
RESET ROLE;
SELECT define_event_type('RowInserted', '!exists($.** ? (@ == 13))');
SET ROLE alice;
INSERT INTO items (id) VALUES (2);
\set ON_ERROR_STOP off
SELECT 1 / 0;
INSERT INTO items (id) VALUES (13);
\set ON_ERROR_STOP on
SELECT is(:'LAST_ERROR_SQLSTATE'::text, 'LM010', 'but a rule on one applies');
SELECT is((SELECT array_agg(id ORDER BY id) FROM items), '{1,2}', 'and refuses the row with its event');
SELECT is(outcome('alice', NULL, $$SELECT send('{"type": "RowUpdated"}')$$), 'LM010', 'an append cannot pass for a captured change');
RESET ROLE;

-- History from elsewhere
CREATE TABLE public.history AS SELECT * FROM (VALUES (1, 'h', 'Paid', '{}'::jsonb), (2, 'h', 'Unknown', '{}')) v (position, stream, type, data);
CREATE TABLE public.exported AS SELECT export_tenant('b');
SELECT create_tenant('c');
SELECT is(import_events('c', 'history'), 2::bigint, 'imported events are not checked');
SELECT import_tenant('d', 'exported');
SELECT is((SELECT array_agg(type ORDER BY tenant_offset) FROM events WHERE tenant = 'd'), '{Asked,Paid}', 'nor is an imported tenant');

SELECT * FROM finish();
