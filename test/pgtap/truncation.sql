-- truncate_stream, and what is left of a stream whose events have been removed.
SELECT no_plan();
\ir support/two_tenants.sql
\ir support/past.sql
\ir support/told.sql

\set first '[{"type": "Opened", "tags": ["early"]}, {"type": "Paid"}]'
SELECT (SELECT count(*) FROM append(set_tenant(t), 's', 0, 'first', :'first')),
       (SELECT count(*) FROM append(t, 's', 2, 'second', '[{"type": "Paid"}, {"type": "Sent", "tags": ["late"]}]')),
       (SELECT count(*) FROM append(t, 'closed', 0, NULL, '{"type": "Opened"}')), (SELECT count(*) FROM close_stream('closed', 1, t)),
       (SELECT count(*) FROM append(t, 'erased', 0, NULL, '{"type": "Opened"}')), erase_stream(t, 'erased', 'asked'),
       save_snapshot('s', 1, '"one"', 1), save_snapshot('s', 2, '"two"', 2)
FROM unnest('{a, b}'::text[]) t;
CREATE TEMP TABLE original AS TABLE events;

SELECT is(outcome(role, 'a', format('SELECT truncate_stream(%s)', arguments)), wanted, role || ': ' || arguments) FROM (VALUES
    ('alice', $$'a', 's', 2, 'why'$$, '42501'), ('app', $$'a', 's', 2, 'why'$$, '42501'),
    ('boss', $$'absent', 's', 2, 'why'$$, 'LM005'), ('boss', $$NULL, 's', 2, 'why'$$, '22004'),
    ('boss', $$'a', NULL, 2, 'why'$$, '22004'), ('boss', $$'a', 's', NULL, 'why'$$, '22004'), ('boss', $$'a', 's', 2, NULL$$, '22004'),
    ('boss', $$'a', 's', 2, ''$$, '22023'), ('boss', $$'a', 'absent', 1, 'why'$$, '22023'), ('boss', $$'a', 's', 0, 'why'$$, '22023'),
    ('boss', $$'a', 's', 6, 'why'$$, '22023'), ('boss', $$'a', 's', 1, 'why'$$, '0')) v (role, arguments, wanted);
SELECT is(outcome('boss', NULL, $$SELECT truncate_stream('a', 's', 5, 'why')$$, keep => false), '4', 'a truncation can be rolled back');
SELECT set_eq('TABLE events', 'TABLE original', 'none of that has removed an event');
SELECT is_empty('TABLE log_starts', 'or left a record of one');

SELECT is(admin($$truncate_stream('a', 's', 3, 'summed up')$$), '2', 'it counts the events that it removes');
SELECT is(admin($$truncate_stream('a', 's', 2, 'again')$$), '0', 'and not those that are gone');
SELECT is(detail, '{"stream": "s", "before_version": 3, "reason": "summed up", "events": 2}', 'it is audited')
FROM audit WHERE action = 'truncate_stream' AND detail ->> 'reason' = 'summed up';
SELECT is(admin($$truncate_stream('a', 'closed', 3, 'old') + truncate_stream('a', 'erased', 3, 'old')$$), '4', 'streams can be emptied');
SELECT set_eq('SELECT tenant, tenant_offset FROM (TABLE original EXCEPT TABLE events) e',
              $$SELECT 'a', unnest('{1, 2, 5, 6, 7, 8}'::bigint[])$$, 'no other event has gone, of either tenant');

-- Each is rolled back.
SELECT is(outcome('alice', NULL, 'SELECT ' || call, keep => false), wanted, call) FROM (VALUES
    ($$first_version('s')$$, '3'), ($$first_version('closed')$$, '3'), ($$first_version('absent')$$, '1'),
    ($$first_version('s', 'b')$$, 'LM004'), ($$first_version(NULL)$$, '22004'),
    ($$stream_version('closed')$$, '2'), ($$head_offset()$$, '8'),
    ($$array_agg(stream_version) FROM read_stream('s')$$, '{3,4}'),
    ($$array_agg(stream_version) FROM read_stream('s', backward => true)$$, '{4,3}'),
    ($$count(*) FROM read_stream('s', 1, 2)$$, '0'),
    ($$array_agg(tenant_offset) FROM read_log(0, 1)$$, '{3}'),
    ($$array_agg(tenant_offset) FROM read_log(max_count => 1, backward => true)$$, '{4}'),
    ($$count(*) FROM read_log(2, after_event_id => gen_random_uuid())$$, '2'),
    ($$count(*) FROM read_query('{"tags": ["early"]}')$$, '0'),
    ($$count(*) FROM read_append('first')$$, '0'),
    ($$string_agg(stream || ' ' || stream_version, ', ') FROM list_streams()$$, 'closed 2, erased 2, s 4'),
    ($$string_agg(type || ' ' || stream_version, ', ') FROM load_stream('s', 1)$$, '$truncated 2, Paid 3, Sent 4'),
    ($$string_agg(type || ' ' || stream_version, ', ') FROM load_stream('s', 2)$$, '$snapshot 2, Paid 3, Sent 4'),
    ($$array_agg(schema_version) FROM snapshots$$, '{2}'),
    ($$string_agg(tenant || ' ' || stream || ' ' || type, ', ' ORDER BY stream) FROM removed_streams$$,
     'a closed $closed, a erased $erased, a s $truncated'),
    ($$tenant_offset FROM append('s', 4, NULL, '{"type": "A"}')$$, '9'),
    ($$tenant_offset FROM append('s', 0, NULL, '{"type": "A"}')$$, 'LM001'),
    ($$tenant_offset FROM append('closed', 'any', NULL, '{"type": "A"}')$$, 'LM006'),
    ($$tenant_offset FROM append('erased', 'any', NULL, '{"type": "A"}')$$, 'LM006'),
    (format($$was_idempotent_replay FROM append('s', 'any', 'first', %L)$$, :'first'), 'false'),
    ($$tenant_offset FROM append_if('new', '{"query": [{"tags": ["early"]}]}', NULL, '{"type": "A"}')$$, '9'),
    ($$tenant_offset FROM append_if('new', '{"query": [{"tags": ["late"]}]}', NULL, '{"type": "A"}')$$, 'LM007'),
    ($$tenant_offset FROM append('new', 0, NULL, '{"type": "$truncated"}')$$, '22023')) v (call, wanted);
SELECT is(outcome('app', 'b', $$SELECT first_version('s') || ' ' || count(*) FROM snapshots$$), '1 2', 'the other tenant''s stream is whole');

SELECT admin($$truncate_stream('a', 's', 5, 'old')$$);
SELECT is(outcome('alice', NULL, $$SELECT head_offset() || ' ' || count(*) FROM read_log()$$), '8 0', 'an empty log keeps its head');
SELECT is(outcome('alice', NULL, $$SELECT count(*) FROM append('s', 'no_stream', NULL, '{"type": "A"}')$$), 'LM001', 'an emptied stream still exists');
SELECT is(outcome('alice', NULL, $$SELECT stream_version || ' ' || tenant_offset FROM append('s', 'stream_exists', NULL, '{"type": "A"}')$$),
          '5 9', 'and goes on from its last version');

-- What keeps events. In b, the stream s has the offsets 1 to 4, and closed has 5 and 6.
SET ROLE boss;
CREATE TABLE public.model (tenant text);
CREATE FUNCTION public.ignore(envelope) RETURNS void LANGUAGE sql AS '';
CREATE FUNCTION public.fail(e envelope) RETURNS int RETURN 1 / (e.tenant_offset - 2);
SELECT protect_table('model'), create_projection('at_once', 1, 'ignore', 'inline', start => 'now');
RESET ROLE;
CREATE FUNCTION public.try(stream text, before_version bigint) RETURNS text LANGUAGE sql AS $$
    SELECT outcome('boss', NULL, format('SELECT truncate_stream(''b'', %L, %s, ''old'')', stream, before_version), keep => false)
$$;
SELECT is(try('s', 5), '4', 'an inline projection keeps nothing');
SELECT admin($$create_projection('mailer', 1, mode => 'external')$$), outcome('app', 'b', $$SELECT save_checkpoint('mailer', 1, 0, 2)$$);
SELECT is(try('s', 3) || ' ' || try('s', 4), '2 LM009', 'a consumer keeps what is after its checkpoint');
SELECT matches(told('boss', NULL, $$SELECT truncate_stream('b', 's', 4, 'old')$$), 'kept back by projection "mailer" version 1', 'and is named');
SELECT admin($$drop_projection('mailer', 1), create_projection('parking', 1, 'fail', on_error => 'park')$$);
SET eventloom.projection_attempts = 1;
CALL run_projections();
SELECT is(try('s', 2) || ' ' || try('s', 3) || ' ' || try('closed', 3), '1 LM009 2', 'a parked event is kept, but holds up no other stream');
SELECT admin($$drop_projection('parking', 1), decide_retention('b', 'retain', 'a lawsuit', '2999-01-01')$$);
SELECT is(try('s', 2), 'LM009', 'a hold keeps all');
SELECT admin($$decide_retention('b', 'retain', 'settled', now()), redact_events('b', NULL, '{/data}', 'asked', 's', '{late}')$$);
SELECT is(try('s', 2) || ' ' || try('$redactions', 2), '1 22023', 'without it, only the record of redactions is kept');

-- Missing history
SELECT admin($$create_projection('sent', 1, 'ignore', types => '{Sent}', tables => '{model}')$$);
SELECT admin($$create_projection('other', 1, 'ignore', types => '{Other}')$$);
SELECT is(string_agg(format('%s in %s', name, t), ', '), 'sent in a', 'a projection lacks history only if events of its types are gone, after its start')
FROM projections, _lacking_history(name, version, NULL) t;
SELECT finish();
