-- Async and inline projections: rights, failures and versions.
SELECT no_plan();
\ir support/two_tenants.sql
SET eventloom.projection_retry_delay = '1ms';

SET ROLE boss;
CREATE TABLE public.handled (tenant text, projection text, tenant_offset bigint, role text DEFAULT current_user,
                             place bigint GENERATED ALWAYS AS IDENTITY);
CREATE TABLE public.poison (type text);
SELECT protect_table('handled');
CREATE FUNCTION public.note(projection text, e envelope) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO handled (projection, tenant_offset) VALUES (projection, e.tenant_offset);
    IF e.type IN (TABLE poison) THEN
        RAISE numeric_value_out_of_range USING MESSAGE = 'secret payload';
    END IF;
END $$;
CREATE FUNCTION public.first(e envelope) RETURNS void LANGUAGE sql AS $$ SELECT note('first', e) $$;
CREATE FUNCTION public."Second (v2)"(e envelope) RETURNS void LANGUAGE sql AS $$ SELECT note('second', e) $$;
CREATE FUNCTION public.inline(e envelope) RETURNS void LANGUAGE sql AS $$ SELECT note('inline', e) $$;
RESET ROLE;
CREATE FUNCTION public.offsets(tenant text, projection text) RETURNS bigint[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT tenant_offset FROM handled h WHERE (h.tenant, h.projection) = ($1, $2) ORDER BY place)
$$;
CREATE FUNCTION public.status(tenant text, version int) RETURNS text LANGUAGE sql AS $$
    SELECT concat_ws(' ', checkpoint, lag, state, nullif(attempts, 0), failed_offset, failed_sqlstate)
    FROM projection_status s WHERE (s.tenant, s.name, s.version) = ($1, 'p', $2)
$$;

SELECT is(outcome(role, NULL, format('SELECT create_projection(%s)', arguments)), wanted, arguments) FROM (VALUES
    ('boss', $$'p', 1, 'first'$$, ''), ('boss', $$'p', 1, ' Public.first(eventloom.envelope)', ' ASYNC'$$, ''),
    ('boss', $$'p', 1, 'inline'$$, '42710'), ('app', $$'q', 1, 'first'$$, '42501'), ('boss', $$'q', 1$$, '22023'),
    ('boss', $$'q', 1, 'first', 'external'$$, '22023'), ('boss', $$'q', 1, 'first', 'later'$$, '22023'),
    ('boss', $$'q', 1, 'missing'$$, '42883'), ('boss', $$'q', 1, 'first; SELECT 1'$$, '42602'),
    ('boss', $$'q', -1, 'first'$$, '22023'), ('boss', $$'q', NULL, 'first'$$, '22004'),
    ('boss', $$'q', 1, 'first', types => '{NULL}'$$, '22004')) v (role, arguments, wanted);

-- A migration can be run again.
SELECT is(outcome('boss', NULL, 'SELECT ' || call), wanted, call) FROM (VALUES
    ($$create_projection('q', 1, 'first', types => '{A, B}')$$, ''),
    ($$create_projection('q', 1, 'first', types => '{B, A, B}')$$, ''),
    ($$create_projection('q', 1, 'first', types => '{A}')$$, '42710'),
    ($$create_projection('q', 1, 'first', types => '{A, B, C}')$$, '42710'), ($$create_projection('q', 1, 'first')$$, '42710'),
    ($$drop_projection('q', 1, if_exists => true)$$, ''), ($$drop_projection('q', 1, if_exists => true)$$, ''),
    ($$drop_projection('q', 1, false)$$, '42704'), ($$drop_projection('q', 1, NULL)$$, '22004'),
    ($$drop_projection(NULL, 1, true)$$, '22004'), ($$adopt_projection('q', 1)$$, '42704'),
    ($$create_projection('x', 1, mode => 'external')$$, ''), ($$adopt_projection('x', 1)$$, '22023'),
    ($$drop_projection('x', 1)$$, ''),
    ($$lock_projection('a', 'q', 1)$$, '42704'), ($$lock_projection('nobody', 'p', 1)$$, 'LM005')) v (call, wanted);
SELECT is(outcome('app', 'a', statement), '42501', 'only for administrators: ' || statement) FROM unnest(ARRAY[
    $$SELECT adopt_projection('p', 1)$$, $$SELECT lock_projection('a', 'p', 1)$$, $$SELECT drop_projection('p', 1, true)$$,
    $$CALL create_inline_projection('q', 1, 'first')$$]) statement;
SELECT is(outcome('boss', NULL, $$CALL create_inline_projection('q', 1, 'first')$$), '2D000', 'a build in batches commits');

CALL put('a', 's', 'A', 'B', 'C', 'B');
CALL put('b', 's', 'A', 'C');
SELECT is(status('a', 1), '0 4 behind', 'a new projection is behind');
SELECT is(outcome(NULL, NULL, 'CALL run_projections()'), '2D000', 'the runner needs its own transactions');
SET search_path = pg_catalog;
SET default_transaction_isolation = serializable;
CREATE TEMP TABLE poison AS SELECT 'A' AS type;
CALL eventloom.run_projections();
CALL eventloom.run_projections();
DROP TABLE pg_temp.poison;
RESET default_transaction_isolation;
SET search_path = eventloom, public;
SELECT is(offsets('a', 'first') || offsets('b', 'first'), '{1,2,3,4,1,2}', 'each event is handled once, in its tenant');
SELECT set_eq('SELECT role FROM handled', ARRAY['boss'], 'with the rights of the role that registered the handler');
SELECT is(status('a', 1), '4 0 current', 'and the checkpoint follows');
SELECT is(outcome('alice', NULL, $$SELECT string_agg(tenant, ' ') FROM projection_status$$), 'a', 'a reader sees its own status');
SELECT is(outcome('alice', NULL, 'SELECT count(*) FROM ' || source), wanted, 'and no other: ' || source) FROM (VALUES
    ($$projection_status WHERE tenant = 'b'$$, '0'), ('_status_tenants', '1'), ($$_projection_status('b'::text)$$, 'LM004'),
    ('_projection_status(NULL::text)', '1')) v (source, wanted);
UPDATE checkpoints SET tenant_offset = 3 WHERE tenant = 'b';
SELECT is(status('b', 1), '3 -1 ahead', 'a checkpoint beyond the head is not current');
UPDATE checkpoints SET tenant_offset = 2 WHERE tenant = 'b';

-- A failure pauses one version in one tenant.
INSERT INTO poison VALUES ('B');
SELECT outcome('boss', NULL, $$SELECT create_projection('p', 2, '"Second (v2)"')$$) \gset
CALL put('a', 's', 'C');
CALL run_projections();
SELECT is(ARRAY[status('a', 2), status('b', 2), status('a', 1)], '{"1 4 paused 5 2 22003", "2 0 current", "5 0 current"}',
          'after five attempts it stops before the event, for that tenant and version alone');
SELECT is(offsets('a', 'second'), '{1}', 'nothing of the failing event remains');
SELECT is(failed_event_id, (SELECT event_id FROM events WHERE tenant = 'a' AND tenant_offset = 2), 'the record names the event')
FROM checkpoints c WHERE attempts > 0 AND c::text !~ 'secret';
SELECT is(outcome('alice', NULL, $$SELECT wait_for_projection('p', 2, 2, '5 min')$$), 'false', 'nobody waits for a paused projection');

SELECT is(outcome('boss', NULL, $$SELECT skip_event('a', 'p', 2)$$), '2', 'skip_event returns what it skipped');
CALL run_projections();
SELECT is((offsets('a', 'second'), status('a', 2))::text, '("{1,3}","3 2 paused 5 4 22003")', 'and skips only that');
DELETE FROM poison;
SELECT resume_projection('a', 'p', 2);
CALL run_projections();
SELECT is(offsets('a', 'second'), '{1,3,4,5}', 'resume_projection tries again');
SELECT is(outcome('boss', NULL, statement), wanted, statement) FROM (VALUES
    ($$SELECT skip_event('a', 'p', 2)$$, 'LM009'), ($$SELECT resume_projection('a', 'p', 3)$$, '42704'),
    ($$SELECT replay_projection('nobody', 'p', 1)$$, 'LM005'), ($$SELECT drop_projection('q', 1)$$, '42704')) v (statement, wanted);
SELECT replay_projection('b', 'p', 2);
CALL run_projections();
SELECT is(offsets('b', 'second'), '{1,2,1,2}', 'replay_projection starts from zero');
SELECT results_eq($$SELECT action, tenant::text COLLATE "default" FROM audit WHERE action ~ 'skip|resume|replay' ORDER BY 1$$,
                  $$VALUES ('replay_projection', 'b'), ('resume_projection', 'a'), ('skip_event', 'a')$$, 'all three are audited');
SELECT drop_projection('p', 1), drop_projection('p', 2);
SELECT is_empty('TABLE checkpoints', 'a drop takes the checkpoints with it');

-- What a handler cannot do, even in a superuser's session.
CREATE TABLE public.forbidden (n int);
SET ROLE boss;
CREATE TABLE public.deferred (n int);
CREATE FUNCTION public.escalate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO forbidden VALUES (1); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER later AFTER INSERT ON deferred INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION escalate();
CREATE FUNCTION public.try(e envelope) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE e.data ->> 0; END $$;
SELECT create_projection('try', 1, 'try', types => '{Try}'), create_projection('try', 2, 'try', 'inline', '{TryInline}');
RESET ROLE;
SET eventloom.projection_attempts = 1;
CREATE TABLE public.attempts AS SELECT 'try' || row_number() OVER () AS tenant_name, * FROM (VALUES
    ('INSERT INTO forbidden VALUES (1)', '42501'), ('SET ROLE NONE', '42501'), ('CREATE TEMP TABLE trap ()', '42501'),
    ('INSERT INTO deferred VALUES (1)', '42501'), ($$SELECT set_tenant('b')$$, 'LM004'),
    ($$SET LOCAL eventloom.tenant = b; TABLE handled$$, 'LM004'), ($$SET eventloom.confined_to = ''$$, '42501'),
    ('SET work_mem = 77', NULL)) v (statement, wanted);
SELECT count(create_tenant(tenant_name)) FROM attempts \gset
SELECT count(*) FROM attempts, append(set_tenant(tenant_name), 's', 0, NULL, jsonb_build_object('type', 'Try', 'data', ARRAY[statement])) \gset
CALL run_projections();
SELECT is(failed_sqlstate, wanted, 'async: ' || statement)
FROM attempts JOIN projection_status ON (tenant, name, version) = (tenant_name, 'try', 1);
SELECT is(outcome(NULL, tenant_name, format('SELECT NULL FROM append(''s'', 1, NULL, %L)',
              jsonb_build_object('type', 'TryInline', 'data', ARRAY[statement]))), wanted, 'inline: ' || statement) FROM attempts;
SELECT is((current_setting('work_mem'), (SELECT count(*) FROM forbidden))::text, '(4MB,0)', 'nothing is left in the session');
DROP FUNCTION try;
SELECT resume_projection('try1', 'try', 1);
CALL run_projections();
SELECT is(failed_sqlstate, '42883', 'a dropped handler is a failure like any other')
FROM projection_status WHERE (tenant, name, version) = ('try1', 'try', 1);
SELECT drop_projection('try', 1), drop_projection('try', 2);

-- Inline
SELECT outcome('boss', NULL, $$SELECT create_projection('p', 3, 'inline', 'inline', '{A, B, Echo}')$$) \gset
SELECT is(offsets('a', 'inline'), '{1,2,4}', 'an inline projection builds from zero when it is created');
\set append '$$SELECT count(*) FROM append(''s'', ''any'', ''once'', ''[{"type": "A"}, {"type": "B"}]'')$$'
INSERT INTO poison VALUES ('B');
SELECT is(outcome('app', 'b', :append), '22003', 'it can veto an append');
DELETE FROM poison;
SELECT is(ARRAY[outcome('app', 'b', :append), outcome('app', 'b', :append)], '{2,2}', 'which uses nothing up');
SELECT is((offsets('b', 'inline'), status('b', 3))::text, '("{1,3,4}","4 0 current")', 'it runs in the append, and not on a replay');
SELECT replay_projection('b', 'p', 3);
SELECT is(offsets('b', 'inline'), '{1,3,4,1,3,4}', 'replay_projection runs it at once');

CREATE FUNCTION public.echo(e envelope) RETURNS void LANGUAGE sql AS
    $$ SELECT FROM append('echoes', 'any', NULL, jsonb_build_object('type', CASE e.type WHEN 'Loop' THEN 'Loop' ELSE 'Echo' END)) $$;
SELECT create_tenant('c'), create_projection('echo', 1, 'echo', 'inline', '{Call, Loop}');
CALL put('c', 's', 'Call', 'A', 'Call');
SELECT is(offsets('c', 'inline'), '{2,4,5}', 'events that a handler appends are handled in order');
SELECT is(outcome(NULL, 'c', $$SELECT append('s', 'any', NULL, '{"type": "Loop"}')$$), '54001', 'but not for ever');
CALL put('c', 's', 'A');
SELECT is(offsets('c', 'inline'), '{2,4,5,6}', 'and the next append is unharmed');

SELECT drop_projection('echo', 1), create_tenant('d');
SELECT create_projection('echo', 2, 'echo', types => '{Ping}'), create_projection('p', 4, 'first');
CALL put('d', 's', 'Ping');
CALL run_projections();
SELECT is(offsets('d', 'first'), '{1,2}', 'catching up includes what async handlers append');

SELECT create_tenant('e'), drop_projection('p', 4), create_projection('p', 5, 'first', types => '{$erased}');
CALL put('e', 's', 'C', 'C');
SELECT erase_stream('e', 's', 'asked to'), suspend_tenant('e');
CALL run_projections();
SELECT is(offsets('e', 'first'), '{3}', 'a projection can ask for erasures, and runs in a suspended tenant');
SELECT finish();
