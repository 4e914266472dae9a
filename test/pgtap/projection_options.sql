-- The options of a projection, and the routines that steer one.
SELECT no_plan();
\ir support/two_tenants.sql
-- Each assertion of a row needs a line of its own.
\f '\n'
SET eventloom.projection_retry_delay = '1ms';
SET eventloom.projection_attempts = 2;
CREATE ROLE runner IN ROLE eventloom_writer, eventloom_service ROLE boss;
CREATE ROLE other_boss IN ROLE eventloom_admin;

SET ROLE boss;
CREATE TABLE public.handled (tenant text, tenant_offset bigint, role text DEFAULT current_user, call_size integer,
                             place bigint GENERATED ALWAYS AS IDENTITY);
CREATE TABLE public.poison (type text);
SELECT protect_table('handled');
GRANT ALL ON handled, poison TO runner;
CREATE FUNCTION public.many(events envelope[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO handled (tenant_offset, call_size) SELECT e.tenant_offset, cardinality(events) FROM unnest(events) e;
    IF EXISTS (SELECT FROM unnest(events) e JOIN poison USING (type)) THEN
        RAISE numeric_value_out_of_range USING MESSAGE = 'secret payload';
    END IF;
END $$;
CREATE FUNCTION public.one(e envelope) RETURNS void LANGUAGE sql AS $$ SELECT many(ARRAY[e]) $$;
CREATE FUNCTION public.answer(e envelope) RETURNS void LANGUAGE sql AS $$
    SELECT eventloom.append('answers', 'any', NULL, '{"type": "Answer"}')
$$;
CREATE FUNCTION public.answer_all(events envelope[]) RETURNS void LANGUAGE sql AS $$ SELECT answer(e) FROM unnest(events) e $$;
RESET ROLE;

-- The offsets that were handled in a and in b, in that order.
CREATE FUNCTION public.offsets() RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(ARRAY(SELECT tenant_offset FROM handled WHERE tenant = t ORDER BY place)::text, ' ' ORDER BY t)
    FROM unnest('{a, b}'::text[]) t
$$;
CREATE FUNCTION public.status(tenant text) RETURNS text LANGUAGE sql AS $$
    SELECT concat_ws(' ', checkpoint, state, nullif(attempts, 0), failed_offset) FROM projection_status s WHERE s.tenant = $1
$$;
CREATE FUNCTION public.admin(call text) RETURNS text LANGUAGE sql AS $$ SELECT outcome('boss', NULL, 'SELECT ' || call) $$;
CREATE PROCEDURE public.create_p(arguments text) LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL ROLE boss;
    EXECUTE format('SELECT create_projection(''p'', %s)', arguments);
    RESET ROLE;
END $$;

-- No projection, and logs of two events in a and one in b.
CREATE PROCEDURE public.start_over() LANGUAGE plpgsql AS $$
BEGIN
    PERFORM drop_projection(name, version) FROM projections;
    TRUNCATE handled, poison, eventloom.events, eventloom.event_tags;
    CALL put('a', 's', 'A', 'B');
    CALL put('b', 's', 'A');
END $$;
CALL start_over();

SELECT is(admin(format('create_projection(''p'', 1, %s)', arguments)), wanted, arguments) FROM (VALUES
    ($$'one', start => 'later'$$, '22023'), ($$'one', start => NULL$$, '22004'), ($$'one', on_error => 'skip'$$, '22023'),
    ($$'one', trace => NULL$$, '22004'), ($$'one', skip_erased => NULL$$, '22004'), ($$'one', continue_from => 1$$, '22023'),
    ($$'one', continue_from => 7$$, '42704'), ($$'one', continue_from => 7, start => 'now'$$, '22023'),
    ($$'one', tables => '{eventloom.events}'$$, '22023'), ($$'one', tables => '{pg_class}'$$, '22023'),
    ($$'one', tables => '{NULL}'$$, '22023'), ($$'one', 'inline', on_error => 'park'$$, '22023'),
    ($$mode => 'external', tables => '{handled}'$$, '22023'), ($$mode => 'group', trace => true$$, '22023'),
    ($$mode => 'external', skip_erased => true$$, '22023'), ($$'one', run_as => 'alice'$$, '42501'),
    ($$'one', run_as => 'postgres'$$, '42501'), ($$mode => 'group', run_as => 'app'$$, '42501')) v (arguments, wanted);
SELECT is(outcome('app', 'a', 'SELECT ' || call), '42501', 'only for administrators: ' || call) FROM unnest(ARRAY[
    $$create_projection('p', 1, 'one', start => 'now')$$, $$alter_projection('p', 1)$$, $$pause_projection('a', 'p', 1)$$,
    $$retry_parked('a', 'p', 1)$$, $$skip_parked('a', 'p', 1, 1)$$, 'apply_projections()']) call;

-- start
CALL create_p($$1, 'one', start => 'now', tables => '{handled}'$$);
CALL put('a', 's', 'C');
SELECT is(admin($$create_projection('p', 1, 'one', start => 'now', tables => '{handled}')$$), '', 'it can be repeated');
SELECT is(admin($$create_projection('p', 1, 'one', tables => '{handled}')$$), '42710', 'but not with another start');
SELECT create_tenant('c');
CALL put('c', 's', 'A');
CALL run_projections();
SELECT is(offsets(), '{3} {}', 'start => now leaves out the history');
SELECT is(status('c'), '1 current'), is(count(*), 1::bigint, 'and nothing of a later tenant') FROM handled WHERE tenant = 'c';
SET ROLE boss;
CALL rebuild_projection('p', 1);
RESET ROLE;
SELECT is(offsets(), '{3} {}', 'a rebuild keeps the start');

CALL start_over();
CALL create_p($$1, 'one', 'inline', start => 'now', tables => '{handled}'$$);
CALL put('a', 's', 'C');
CALL rebuild_projection('p', 1);
SELECT is(offsets(), '{3} {}', 'so it is for an inline projection');

-- continue_from
CALL start_over();
CALL create_p($$1, 'one'$$);
CALL run_projections();
CALL put('a', 's', 'C');
CALL create_p($$2, 'many', continue_from => 1$$);
SELECT admin($$drop_projection('p', 1)$$);
CALL run_projections();
SELECT is(offsets(), '{1,2,3} {1}', 'continue_from takes over the checkpoints');
CALL put('b', 's', 'B');
CALL create_p($$3, 'one', 'inline', continue_from => 2$$);
SELECT admin($$drop_projection('p', 2)$$);
SELECT is(offsets(), '{1,2,3} {1,2}', 'an inline version handles what was left');
CALL create_p($$4, 'one', continue_from => 3$$);
SELECT admin($$drop_projection('p', 3)$$);
CALL put('b', 's', 'C');
CALL run_projections();
SELECT is(offsets(), '{1,2,3} {1,2,3}', 'and its successor starts at the head');

-- run_as and alter_projection
CALL start_over();
CALL create_p($$1, 'one', types => '{A}', run_as => 'runner'$$);
CALL run_projections();
SELECT is(array_agg(DISTINCT role), '{runner}', 'a handler runs as run_as') FROM handled;
SELECT is(outcome('other_boss', NULL, format('SELECT alter_projection(''p'', 1, %s)', change)), '42501',
          'who cannot become the role cannot change ' || change)
FROM unnest(ARRAY[$$handler => 'many'$$, $$types => '{B}'$$, $$tables => '{handled}'$$, $$run_as => 'runner'$$]) change;
SELECT is(admin(format('alter_projection(''p'', %s)', arguments)), wanted, 'alter ' || arguments) FROM (VALUES
    ('2', '42704'), ('NULL', '22004'), ($$1, 'missing'$$, '42883'), ($$1, on_error => 'skip'$$, '22023'),
    ($$1, types => '{NULL}'$$, '22004'), ($$1, run_as => 'app'$$, '42501'), ('1', ''),
    ($$1, 'many', '{B, C}', 'boss'$$, '')) v (arguments, wanted);
CALL put('a', 's', 'A', 'B', 'C');
CALL run_projections();
SELECT is(offsets(), '{1,4,5} {1}', 'new types count from the checkpoint');
SELECT results_eq('SELECT role, call_size FROM handled WHERE tenant_offset = 5', $$VALUES ('boss', 2)$$, 'with the new handler and role');
SELECT admin($$alter_projection('p', 1, types => '{}')$$);
CALL put('b', 's', 'Z');
CALL run_projections();
SELECT is(offsets(), '{1,4,5} {1,2}', 'an empty list is every type');
SELECT is(count(*), 2::bigint, 'only changes are audited') FROM audit WHERE action = 'alter_projection';
REVOKE EXECUTE ON FUNCTION many FROM PUBLIC;
SELECT is(admin($$alter_projection('p', 1, run_as => 'runner')$$), '42501', 'the role must be able to call the handler');
GRANT EXECUTE ON FUNCTION many TO PUBLIC;

CALL start_over();
CALL create_p($$1, mode => 'external', run_as => 'runner'$$);
CALL create_p($$2, mode => 'group', run_as => 'runner'$$);
SELECT is(outcome(role, 'a', 'SELECT count(*) FROM ' || call, keep => false), wanted, role || ' calls ' || call)
FROM (VALUES ($$save_checkpoint('p', 1, 0, 1)$$), ($$claim_tenant('p', 1)$$), ($$claim_events('p', 2, 1)$$)) c (call),
     (VALUES ('app', '42501'), ('alice', '42501'), ('runner', '1')) r (role, wanted);

-- Arrays
CALL start_over();
CALL put('a', 's', VARIADIC array_fill('A'::text, '{20}') || '{Bad, A, Bad, A}');
INSERT INTO poison VALUES ('Bad');
SELECT is(admin($$create_projection('p', 1, 'many', 'inline')$$), '22003', 'an inline build fails with its handler');
CALL create_p($$1, 'many'$$);
CALL run_projections();
SELECT is(status('a'), '22 paused 2 23', 'a failing array is narrowed to its first bad event'), is(status('b'), '1 current');
SELECT is(array_agg(tenant_offset ORDER BY place), ARRAY(SELECT generate_series(1, 22)::bigint), 'those before it count once'),
       cmp_ok(max(call_size), '>', 10, 'and come in arrays') FROM handled WHERE tenant = 'a';
SELECT is(admin($$skip_event('a', 'p', 1)$$), '23');
CALL run_projections();
SELECT is(status('a'), '24 paused 2 25');

CALL start_over();
CALL create_p($$1, 'many', 'inline', '{A, Bad}'$$);
CALL put('a', 's', 'A', 'B', 'A');
SELECT is(offsets(), '{1,3,5} {1}'), is(call_size, 2, 'an inline handler gets an append as one array') FROM handled WHERE tenant_offset = 5;
INSERT INTO poison VALUES ('Bad');
SELECT is(outcome('alice', 'a', $$SELECT append('s', 'any', NULL, '[{"type": "A"}, {"type": "Bad"}]')$$), '22003', 'and fails it');
SELECT is(admin($$pause_projection('a', 'p', 1)$$), '22023', 'an inline projection cannot be paused');

-- projection_failures
CALL start_over();
CALL create_p($$1, 'one'$$);
INSERT INTO poison VALUES ('Bad');
SELECT outcome('app', t, $$SELECT append('x', 'any', NULL, '{"type": "Bad", "data": {"card": 7}}')$$) FROM unnest('{a, b}'::text[]) t;
CALL run_projections();
\set failure 'SELECT string_agg(concat_ws('' '', tenant, state, error, data), '', '' ORDER BY tenant) FROM projection_failures'
SELECT is(outcome('boss', NULL, :'failure'), 'a paused secret payload {"card": 7}, b paused secret payload {"card": 7}',
          'administrators see the text and the event');
SELECT is(outcome('alice', 'a', statement), '42501', 'readers do not: ' || statement)
FROM unnest(ARRAY[:'failure', 'TABLE failures', 'TABLE held_streams']) statement;
SELECT admin($$erase_stream('a', 'x', 'asked to')$$);
SELECT is(outcome('boss', NULL, :'failure'), 'a paused, b paused secret payload {"card": 7}', 'an erasure removes both');
SELECT admin($$resume_projection('a', 'p', 1)$$);
CALL run_projections();
SELECT is(status('a'), '2 paused 2 3', 'a handler gets an erased event');
SELECT admin($$alter_projection('p', 1, skip_erased => true)$$), admin($$resume_projection('a', 'p', 1)$$);
CALL run_projections();
SELECT is(status('a'), '4 current'), is(offsets(), '{1,2,4} {1}', 'with skip_erased, only the notice of the erasure');

-- on_error => 'park'
CALL start_over();
CALL create_p($$1, 'many', on_error => 'park'$$);
INSERT INTO poison VALUES ('Bad');
CALL put('a', 'x', 'Bad', 'A');
CALL put('a', 'y', 'Bad', 'A', 'Bad');
CALL put('a', 's', 'A');
CALL put('b', 'x', 'A', 'Bad');
CALL run_projections();
CALL put('a', 'x', 'A');
CALL run_projections();
SELECT is(offsets(), '{1,2,8} {1,2}', 'a parked event holds back its own stream only'), is(status('a'), '9 parked');
\set parked 'SELECT string_agg(concat_ws('' '', tenant, tenant_offset, attempts, error), '', '' ORDER BY tenant, tenant_offset) FROM parked_events'
SELECT is(outcome('boss', NULL, :'parked'), 'a 3 2 secret payload, a 5 2 secret payload, b 3 2 secret payload');
SELECT is(outcome('alice', 'a', :'parked'), 'a 3 2, a 5 2', 'readers see their tenant''s, without the text');
SELECT is(outcome('alice', 'b', :'parked'), 'LM004');
SET statement_timeout = '1 min';
SELECT is(outcome('alice', 'a', format('SELECT wait_for_projection(''p'', 1, %s, ''5 min'')', at)), wanted, 'a wait for ' || what)
FROM (VALUES (3, 'false', 'a parked event'), (9, 'false', 'one behind it'), (8, 'true', 'another stream')) v (at, wanted, what);
RESET statement_timeout;
SELECT is(admin(call), wanted, call) FROM (VALUES
    ($$retry_parked('a', 'p', 1, 4)$$, 'LM009'), ($$skip_parked('a', 'p', 1, NULL)$$, '22004'),
    ($$retry_parked('nobody', 'p', 1)$$, 'LM005'), ($$create_projection('p', 2, 'one', 'inline', continue_from => 1)$$, 'LM009'),
    ($$skip_parked('a', 'p', 1, 5)$$, ''), ($$retry_parked('a', 'p', 1, 3)$$, '1')) v (call, wanted);
CALL run_projections();
SELECT is(offsets(), '{1,2,8,6} {1,2}', 'after a skip the stream goes on');
SELECT admin($$erase_stream('b', 'x', 'asked to')$$);
SELECT is(outcome('boss', NULL, :'parked'), 'a 3 2 secret payload, a 7 2 secret payload', 'parked again; an erasure frees its stream');
CALL create_p($$2, 'one', continue_from => 1, on_error => 'park'$$);
SELECT admin($$drop_projection('p', 1)$$);
TRUNCATE poison;
SELECT is(admin($$retry_parked('a', 'p', 2, 7)$$), '1', 'a new version takes over the parked events');
CALL run_projections();
SELECT is(admin($$retry_parked('a', 'p', 2)$$), '1');
CALL run_projections();
SELECT is(offsets(), '{1,2,8,6,7,3,4,9} {1,2,3,4}', 'each comes once, in the order of its stream'),
       is(status('a'), '9 current'), is(status('b'), '4 current');

-- pause_projection
CALL start_over();
CALL create_p($$1, 'one'$$);
SELECT is(admin($$pause_projection('a', 'p', 1)$$), '') FROM generate_series(1, 2);
CALL run_projections();
SELECT admin('apply_projections()');
SELECT is(offsets(), '{} {1}', 'a pause is for one tenant'), is(status('a'), '0 paused');
SELECT is(count(*), 0::bigint, 'and is no failure') FROM projection_failures;
SELECT is(admin($$skip_event('a', 'p', 1)$$), 'LM009'), is(admin($$resume_projection('a', 'p', 1)$$), '');
CALL run_projections();
SELECT is(offsets(), '{1,2} {1}');

-- trace
CALL start_over();
CALL create_p($$1, 'answer_all', types => '{Ask}', run_as => 'runner', trace => true$$);
CALL create_p($$2, 'answer', 'inline', '{Ask inline}', run_as => 'runner', trace => true$$);
CALL create_p($$3, 'answer', types => '{Ask untraced}', run_as => 'runner'$$);
SELECT outcome('alice', 'a', $$SELECT append('asks', 'any', NULL, '[{"type": "Ask inline", "metadata": {"correlation_id": 1}},
    {"type": "Ask", "metadata": {"correlation_id": "two", "ip": 2}}, {"type": "Ask"}]')$$);
SELECT outcome('app', 'b', $$SELECT append('asks', 'any', NULL, '{"type": "Ask untraced", "metadata": {"correlation_id": 4}}')$$);
CALL run_projections();
SELECT results_eq($$SELECT cause.tenant_offset::integer, (e.metadata - 'causation_id')::text
                    FROM events e LEFT JOIN events cause ON cause.event_id::text = e.metadata ->> 'causation_id'
                    WHERE e.type = 'Answer' ORDER BY e.tenant, e.tenant_offset$$,
                  $$VALUES (3, '{"correlation_id": 1}'), (4, '{"correlation_id": "two"}'), (5, '{}'), (NULL, '{}')$$,
                  'traced events name their cause and inherit its correlation');

-- apply_projections
CALL start_over();
CALL create_p($$1, 'one'$$);
CALL create_p($$2, 'answer', types => '{Ask}', run_as => 'runner'$$);
BEGIN;
SET LOCAL ROLE boss;
SELECT set_tenant('a');
SELECT append_on_commit('q', 'any', NULL, '{"type": "Ask"}'),
       schedule_append('due', now(), 't', 'any', '{"type": "Ask"}'), schedule_append('later', now() + '1 h', 't', 'any', '{"type": "A"}');
SELECT apply_projections();
SELECT current_user || ' ' || current_tenant() AS session \gset
RESET ROLE;
SELECT offsets() AS applied \gset
ROLLBACK;
SELECT is(:'applied'::text, '{1,2,3,4,5,6} {1}', 'it takes the log, queued appends, due timers and what handlers append');
SELECT is(:'session'::text, 'boss a', 'and leaves the role and the scope');
SELECT is(offsets(), '{} {}', 'all of it rolls back'), is((SELECT count(*) FROM checkpoints), 0::bigint);
INSERT INTO poison VALUES ('B');
SELECT is(admin('apply_projections()'), '22003', 'a handler''s error is raised');
TRUNCATE poison;
SELECT is(admin('apply_projections()'), '');
CALL run_projections();
SELECT is(offsets(), '{1,2} {1}', 'what it has committed is not handled again');
CALL create_p($$3, 'answer', run_as => 'runner'$$);
SELECT is(admin('apply_projections()'), '54001', 'a handler that answers itself is stopped');
SELECT finish();
