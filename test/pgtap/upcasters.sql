-- Upcasters: every way to read agrees, and what is stored stays as it was.
SELECT no_plan();
\ir support/two_tenants.sql
\ir support/told.sql
\ir support/findings.sql

SET ROLE boss;
CREATE FUNCTION public.plus_one(data jsonb) RETURNS jsonb IMMUTABLE RETURN to_jsonb(data::int + 1);
CREATE FUNCTION public.times_ten(data jsonb) RETURNS jsonb IMMUTABLE RETURN to_jsonb(data::int * 10);
CREATE FUNCTION public.unstable(data jsonb) RETURNS jsonb STABLE RETURN data;
CREATE FUNCTION public.lose(data jsonb) RETURNS jsonb IMMUTABLE RETURN NULL::jsonb;
CREATE TABLE public.seen (tenant text, handler text, n bigint, event text, PRIMARY KEY (tenant, handler, n));
SELECT protect_table('seen');
CREATE FUNCTION public.see(e envelope) RETURNS void LANGUAGE sql AS $$
    INSERT INTO public.seen VALUES (e.tenant, 'async', e.tenant_offset, e.type || ':' || e.data) $$;
CREATE FUNCTION public.see_inline(e envelope) RETURNS void LANGUAGE sql AS $$
    INSERT INTO public.seen VALUES (e.tenant, 'inline', e.tenant_offset, e.type || ':' || e.data) $$;
CREATE FUNCTION public.see_all(events envelope[]) RETURNS void LANGUAGE sql AS $$
    INSERT INTO public.seen SELECT e.tenant, 'array', e.tenant_offset, e.type || ':' || e.data FROM unnest(events) e $$;
RESET ROLE;
CREATE FUNCTION public.private(data jsonb) RETURNS jsonb IMMUTABLE RETURN data;
REVOKE EXECUTE ON FUNCTION private FROM PUBLIC;
CREATE FUNCTION pg_temp.fleeting(data jsonb) RETURNS jsonb IMMUTABLE RETURN data;

CREATE FUNCTION public.shown(source text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result text;
BEGIN
    EXECUTE format($q$SELECT string_agg(concat(type, ':', data), ' ') FROM %s$q$, source) INTO result;
    RETURN coalesce(result, '');
END $$;
\set batch '[{"type": "V1", "data": 1, "tags": ["t"]}, {"type": "V2", "data": 5, "tags": ["t"]}, {"type": "V3", "data": 7, "tags": ["t"]}, {"type": "Twin", "data": 8, "tags": ["t"]}]'
\set as_read 'V3:20 V3:50 V3:7 V3:8'
\set as_stored 'V1:1 V2:5 V3:7 Twin:8'
SELECT count(*) FROM append(set_tenant('a'), 's', 0, 'first', :'batch');
SELECT count(*) FROM append(set_tenant('b'), 's', 0, NULL, '{"type": "V1", "data": 3}');

-- In order: each statement finds what the ones before it left.
SELECT is(outcome(role, NULL, 'SELECT ' || call), wanted, call) FROM (VALUES
    ('alice', $$create_upcaster('V1', 'V2')$$, '42501'),
    ('app', $$drop_upcaster('V1')$$, '42501'),
    ('boss', $$create_upcaster('V1', 'V1')$$, '22023'),
    ('boss', $$create_upcaster('$erased', 'V1')$$, '22023'),
    ('boss', $$create_upcaster('V1', '$closed')$$, '22023'),
    ('boss', $$create_upcaster('V1', NULL)$$, '22004'),
    ('boss', $$create_upcaster('V1', 'V2', 'absent')$$, '42883'),
    ('boss', $$create_upcaster('V1', 'V2', 'unstable')$$, '22023'),
    ('boss', $$create_upcaster('V1', 'V2', 'jsonb_typeof')$$, '22023'),
    ('boss', $$create_upcaster('V1', 'V2', 'jsonb_array_elements')$$, '22023'),
    ('boss', $$create_upcaster('V1', 'V2', 'private')$$, '42501'),
    (NULL, $$create_upcaster('V1', 'V2', 'pg_temp.fleeting')$$, '22023'),
    ('boss', $$create_upcaster('V1', 'V2', 'times_ten')$$, ''),
    ('alice', $$shown('read_log(0, 1)')$$, 'V2:10'),
    ('boss', $$create_upcaster('V1', 'V2', 'plus_one')$$, ''),
    ('boss', $$create_upcaster('V1', 'V2', 'plus_one')$$, ''),
    ('boss', $$count(*) FROM audit WHERE action = 'create_upcaster'$$, '2'),
    ('boss', $$create_upcaster('V1', 'V3')$$, '42710'),
    ('boss', $$create_upcaster('V2', 'V3', 'times_ten'), create_upcaster('Twin', 'V3')$$, ''),
    ('boss', $$create_upcaster('V3', 'V1')$$, '22023'),
    ('alice', $$t::text FROM event_types t WHERE type = 'V1'$$, '(V1,f,,t,V2,public.plus_one)')
) t (role, call, wanted);

SELECT is(outcome('alice', NULL, format('SELECT shown(%L)', source)), wanted, source) FROM (VALUES
    ($$read_stream('s')$$, :'as_read'),
    ($$read_log()$$, :'as_read'),
    ($$read_log(tags => '{t}')$$, :'as_read'),
    ($$read_query('{"tags": ["t"]}')$$, :'as_read'),
    ($$read_append('first')$$, :'as_read'),
    ($$load_stream('s')$$, :'as_read'),
    ($$read_stream('s', backward => true)$$, 'V3:8 V3:7 V3:50 V3:20'),
    ($$read_log(backward => true)$$, 'V3:8 V3:7 V3:50 V3:20'),
    ($$(SELECT * FROM events ORDER BY tenant_offset) e$$, :'as_stored'),
    (format($$append('s', 0, 'first', %L) WHERE was_idempotent_replay$$, :'batch'), :'as_stored'),

    -- Two names that only share a target do not match each other.
    ($$read_log(types => '{V3}')$$, :'as_read'),
    ($$read_log(types => '{V2}')$$, 'V3:20 V3:50 V3:7'),
    ($$read_log(types => '{V1, V2}')$$, 'V3:20 V3:50 V3:7'),
    ($$read_log(types => '{Twin}')$$, 'V3:7 V3:8'),
    ($$read_query('{"types": ["V1"], "tags": ["t"]}')$$, 'V3:20 V3:50 V3:7'),
    ($$read_query('[{"types": ["Twin"]}, {"types": ["V1"]}]')$$, :'as_read')
) t (source, wanted);
SELECT is(outcome('app', 'b', $$SELECT shown('read_log()')$$), 'V3:40', 'they apply in every tenant');
SELECT alike((SELECT string_agg(r::text, '') FROM export_tenant('b') r), '%"V1"%', 'an export is as stored');

SELECT is(outcome('app', 'b', format($$SELECT type || data FROM append_if('x', '{"query": [{"types": ["%s"]}]}', NULL, '{"type": "V1", "data": 1}')$$, type), false),
          wanted, 'a condition on ' || type)
FROM (VALUES ('V1', 'LM007'), ('V2', 'LM007'), ('V3', 'LM007'), ('Twin', 'V11')) t (type, wanted);

SELECT outcome('alice', NULL, $$SELECT save_snapshot('s', 1, '100')$$);
SELECT alike(outcome('alice', NULL, $$SELECT shown('load_stream(''s'')')$$), '%:100 V3:50 V3:7 V3:8', 'a snapshot is left alone, and its tail is upcast');

-- Handlers and groups
SET ROLE boss;
SELECT create_projection('async', 1, 'see', types => '{V3}'), create_projection('array', 1, 'see_all'),
       create_projection('inline', 1, 'see_inline', 'inline', '{V3}'), create_projection('group', 1, mode => 'group', types => '{V3}');
RESET ROLE;
SELECT outcome('alice', NULL, $$SELECT count(*) FROM append('s', 4, NULL, '{"type": "V1", "data": 2}')$$);
SELECT outcome('alice', NULL, $$SELECT append_on_commit('s', 5, NULL, '{"type": "V2", "data": 6}')$$);
CALL run_projections();
SELECT is((SELECT string_agg(event, ' ' ORDER BY n) FROM seen WHERE tenant = 'a' AND handler = h), :'as_read' || ' V3:30 V3:60', 'an ' || h || ' handler')
FROM unnest('{async, array, inline}'::text[]) h;
SELECT is(outcome('alice', NULL, $$SELECT shown('claim_events(''group'', 1)')$$), :'as_read' || ' V3:30 V3:60', 'a claim');

-- Failures
SELECT drop_projection(name, 1) FROM projections;
SELECT count(*) FROM append(set_tenant('b'), 'odd', 0, NULL, '{"type": "V1", "data": "text"}');
SELECT alike(told('app', 'b', 'SELECT read_log()'), '22023 the upcaster of type "V1" failed at offset 2: %', 'a failure keeps its SQLSTATE, and names the offset');
SELECT is(outcome('app', 'b', $$SELECT shown('read_stream(''s'')')$$), 'V3:40', 'other events are still read');
SELECT erase_stream('b', 'odd', 'asked');
SELECT is(outcome('app', 'b', $$SELECT shown('read_stream(''odd'', 1, 1)')$$), 'V3:', 'an erased event is only renamed');
SELECT outcome('boss', NULL, $$SELECT create_upcaster('Twin', 'V3', 'lose')$$);
SELECT is(told('alice', NULL, 'SELECT read_log()'), '22004 the upcaster of type "Twin" failed at offset 4: its function returned NULL', 'NULL is a failure');

-- Whom the function runs as
CREATE ROLE registrar IN ROLE eventloom_admin, eventloom_reader, eventloom_service;
GRANT SELECT ON seen TO registrar;
CREATE FUNCTION public.look(data jsonb) RETURNS jsonb IMMUTABLE LANGUAGE sql AS $$
    SELECT to_jsonb(current_user || '/' || string_agg(DISTINCT tenant, ',')) FROM public.seen $$;
CREATE FUNCTION public.stray(data jsonb) RETURNS jsonb IMMUTABLE LANGUAGE sql AS $$
    SELECT to_jsonb(eventloom.head_offset(eventloom.set_tenant('b'))) $$;
CREATE FUNCTION public.recur(data jsonb) RETURNS jsonb IMMUTABLE LANGUAGE sql AS $$
    SELECT e.data FROM eventloom.read_log(3, 1) e $$;
SELECT outcome('registrar', NULL, $$SELECT create_upcaster('Twin', 'V3', 'stray')$$);
SELECT is(outcome('alice', NULL, 'SELECT data FROM read_log(3, 1)'), 'LM004', 'it cannot leave the event''s tenant');
SELECT outcome('registrar', NULL, $$SELECT create_upcaster('Twin', 'V3', 'recur')$$);
SELECT is(outcome('alice', NULL, 'SELECT data FROM read_log(3, 1)'), '42P19', 'nor read what needs it');
SELECT outcome('registrar', NULL, $$SELECT create_upcaster('Twin', 'V3', 'look')$$);
SELECT is(outcome(role, 'a', $$SELECT data || to_jsonb(current_user) FROM read_log(3, 1)$$), format('["registrar/a", "%s"]', role),
          'it runs as its registrant for ' || role)
FROM unnest(ARRAY['alice', current_user::text]) role;
REVOKE ALL ON seen FROM registrar;
SELECT throws_ok('DROP ROLE registrar', '2BP01', NULL, 'which cannot be dropped');
SELECT is(outcome('boss', NULL, $$SELECT drop_upcaster('Twin') || ' ' || drop_upcaster('Twin')$$), 'true false', 'until the upcaster is');
SELECT lives_ok('DROP ROLE registrar');
SELECT is(outcome('alice', NULL, $$SELECT shown('read_log(3, 1)')$$), 'Twin:8', 'and then its events are read as stored');

SELECT is(findings(steps), wanted, steps) FROM (VALUES
    ('SELECT', NULL),
    ('DROP FUNCTION plus_one', 'warning upcaster_broken!'),
    ('ALTER FUNCTION plus_one VOLATILE', 'warning upcaster_broken!'),
    ('REVOKE ALL ON FUNCTION plus_one FROM PUBLIC, boss', 'warning upcaster_broken!'),
    ('ALTER FUNCTION plus_one OWNER TO alice', 'warning upcaster_has_other_owner!'),
    ($$SELECT create_upcaster('Twin', 'V3', 'private')$$, 'warning upcaster_bypasses_policy!')
) t (steps, wanted);
BEGIN;
SELECT is(outcome('alice', NULL, $$SELECT shown('read_log(0, 1)')$$), 'V3:20', 'a function in use');
CREATE OR REPLACE FUNCTION public.plus_one(data jsonb) RETURNS jsonb IMMUTABLE RETURN '9'::jsonb;
SELECT is(outcome('alice', NULL, $$SELECT shown('read_log(0, 1)')$$), 'V3:90', 'can be replaced');
DROP FUNCTION plus_one;
SELECT is(outcome('alice', NULL, $$SELECT shown('read_log(0, 1)')$$), '42883', 'and without it the read fails');
COMMIT;

SELECT * FROM finish();
