-- The matrix of role x mode x scope x function, against the rules as the manual states them.
SELECT no_plan();
\ir support/outcome.sql
SET search_path = eventloom, public;

CREATE TABLE public.roles (role text, reads boolean, writes boolean, tenants text[], implied text);
INSERT INTO roles VALUES
    ('stranger', false, false, '{}', NULL), ('only_admin', false, false, '{}', NULL),
    ('only_service', false, false, NULL, NULL), ('no_grant', true, true, '{}', NULL),
    ('reader_a', true, false, '{a}', 'a'), ('writer_a', true, true, '{a}', 'a'), ('heir_a', true, true, '{a}', 'a'),
    ('writer_ab', true, true, '{a,b}', NULL), ('service', true, true, NULL, NULL), ('postgres', true, true, NULL, NULL);
CREATE ROLE stranger;
CREATE ROLE only_admin IN ROLE eventloom_admin;
CREATE ROLE only_service IN ROLE eventloom_service;
CREATE ROLE no_grant IN ROLE eventloom_writer;
CREATE ROLE reader_a IN ROLE eventloom_reader;
CREATE ROLE writer_a IN ROLE eventloom_writer;
CREATE ROLE heir_a IN ROLE writer_a;
CREATE ROLE writer_ab IN ROLE eventloom_writer;
CREATE ROLE service IN ROLE eventloom_writer, eventloom_service;

-- Each call answers with its tenant's mark: `mark` events are in the stream s, and the checkpoint is at that offset.
CREATE TABLE public.marks (tenant text, mark bigint, token bigint);
INSERT INTO marks VALUES ('default', 1), ('a', 2), ('b', 3);
CREATE VIEW public.own_mark AS SELECT mark, token FROM marks WHERE tenant = (SELECT current_tenant());
GRANT SELECT ON own_mark TO PUBLIC;
CREATE TABLE public.calls (name text, writes boolean, statement text);
INSERT INTO calls VALUES
    ('append', true, $$SELECT tenant_offset - 1 FROM append(%L, 's', 'any', NULL, '{"type": "T"}')$$),
    ('append_on_commit', true, $$SELECT head_offset() FROM append_on_commit('s', 'any', NULL, '{"type": "T"}', %L)$$),
    ('read_append', false, $$SELECT head_offset() + count(*) FROM read_append('unused', %L)$$),
    ('append_many', true,
     $$SELECT tenant_offset - 1 FROM append_many(NULL, '{"stream": "s", "expected": "any", "events": {"type": "T"}}', %L)$$),
    ('append_if', true, $$SELECT tenant_offset - 1 FROM append_if('s', '{"after": 9, "query": []}', NULL, '{"type": "T"}', %L)$$),
    ('close_stream', true, $$SELECT tenant_offset - 1 FROM close_stream('s', 'any', %L)$$),
    ('save_snapshot', true, $$SELECT head_offset() WHERE save_snapshot('s', 1, '1', 2, %L)$$),
    ('read_stream', false, $$SELECT count(*) FROM read_stream('s', tenant => %L)$$),
    ('read_log', false, $$SELECT count(*) FROM read_log(tenant => %L)$$),
    ('read_query', false, $$SELECT count(*) FROM read_query('{"tags": ["t"]}', tenant => %L)$$),
    ('load_stream', false, $$SELECT data FROM load_stream('s', tenant => %L)$$),
    ('stream_version', false, $$SELECT stream_version('s', %L)$$),
    ('first_version', false, $$SELECT head_offset() FROM first_version('s', %L) v WHERE v = 1$$),
    ('head_offset', false, $$SELECT head_offset(%L)$$),
    ('offset_at', false, $$SELECT offset_at('infinity', %L)$$),
    ('list_streams', false, $$SELECT sum(stream_version) FROM list_streams(tenant => %L)$$),
    ('imported_offset', false, $$SELECT imported_offset(9, %L)$$),
    ('checkpoint', false, $$SELECT checkpoint('p', 1, %L)$$),
    ('save_checkpoint', false,
     $$SELECT save_checkpoint('p', 1, mark, mark, tenant => %L) FROM (SELECT coalesce(max(mark), 0) AS mark FROM own_mark) m$$),
    ('release_claim', false, $$SELECT head_offset() WHERE NOT release_claim('p', 1, 1, %L)$$),
    ('ack_events', false, $$SELECT ack_events('g', 1, (SELECT token FROM own_mark), tenant => %L)$$),
    ('nack_event', false,
     $$SELECT head_offset() FROM nack_event('g', 1, (SELECT token FROM own_mark), 1, 'failed', tenant => %L)$$),
    ('schedule_append', true, $$SELECT head_offset() FROM schedule_append('k', now(), 's', 'any', '{"type": "T"}', %L)$$),
    ('cancel_scheduled', true, $$SELECT head_offset() WHERE cancel_scheduled('1', %L)$$),
    ('wait_for_events', false, $$SELECT wait_for_events(0, tenant => %L)$$),
    ('wait_for_projection', false, $$SELECT head_offset() WHERE wait_for_projection('p', 1, 1, tenant => %L)$$);
CREATE TABLE public.selects (name text, statement text);
INSERT INTO selects VALUES
    ('events', 'SELECT count(*) FROM events'), ('event_tags', 'SELECT count(*) FROM event_tags'),
    ('all_events', 'SELECT count(*) FROM all_events'),
    ('snapshots', 'SELECT sum(stream_version) FROM snapshots'),
    ('checkpoints', $$SELECT sum(tenant_offset) FROM checkpoints WHERE name = 'p'$$),
    ('parked_events', 'SELECT sum(tenant_offset) FROM parked_events'), ('pending_timers', 'SELECT count(*) FROM pending_timers'),
    ('failed_timers', 'SELECT count(*) FROM failed_timers'),
    ('imported_positions', 'SELECT sum(cardinality(positions)) FROM imported_positions'),
    ('projection_status', $$SELECT sum(checkpoint) FROM projection_status WHERE name = 'p'$$);

SELECT set_eq($$SELECT proname::text FROM pg_proc WHERE pronamespace = 'eventloom'::regnamespace AND proname !~ '^_'
                AND has_function_privilege('eventloom_writer', oid, 'EXECUTE')$$,
              $$SELECT name FROM calls
                UNION VALUES ('claim_tenant'), ('claim_events'), ('set_tenant'), ('set_metadata'), ('current_tenant')$$,
              'the matrix has every data function that takes a tenant');

CREATE PROCEDURE public.fill(tenant text) LANGUAGE plpgsql AS $$
DECLARE
    mark bigint := (SELECT m.mark FROM marks m WHERE m.tenant = fill.tenant);
    claim bigint;
BEGIN
    CREATE TEMP TABLE source ON COMMIT DROP AS
    SELECT i AS position, 's' AS stream, 'T' AS type, '{}'::jsonb AS data, '{t}'::text[] AS tags FROM generate_series(1, mark) i;
    PERFORM import_events(tenant, 'source'), set_tenant(tenant);
    PERFORM save_snapshot('s', mark, to_jsonb(mark)), save_checkpoint('p', 1, 0, mark);

    -- One group has all the events in flight, and another has parked the last. `mark` timers wait, and as many have failed.
    UPDATE marks m SET token = (SELECT min(c.token) FROM claim_events('g', 1, lease => '1 hour') c) WHERE m.tenant = fill.tenant;
    claim := (SELECT min(c.token) FROM claim_events('parking', 1) c);
    SET LOCAL eventloom.projection_attempts = 1;
    PERFORM nack_event('parking', 1, claim, mark, 'failed'), ack_events('parking', 1, claim);
    PERFORM schedule_append(i::text, '3000-01-01', 's', 'any', '{"type": "T"}') FROM generate_series(1, 2 * mark) i;
    UPDATE timers t SET fire_at = NULL WHERE t.tenant = fill.tenant AND t.key::bigint > mark;
END $$;

CREATE FUNCTION public.expected(r roles, multi boolean, scope text, argument text, writes boolean) RETURNS text
    LANGUAGE sql AS $$
    SELECT CASE WHEN NOT r.reads OR writes AND NOT r.writes THEN '42501'
                WHEN tenant IS NULL THEN 'LM003'
                WHEN tenant <> ALL (CASE WHEN multi THEN r.tenants ELSE '{default}' END) OR argument <> tenant THEN 'LM004'
                ELSE coalesce((SELECT mark::text FROM marks m WHERE m.tenant = s.tenant), 'LM005') END
    FROM coalesce(scope, CASE WHEN multi THEN r.implied ELSE 'default' END) s (tenant)
$$;

-- The planner evaluates the policy's function before privileges are checked, so a role that may not
-- read can be refused for its scope instead. Either is a refusal.
CREATE FUNCTION public.refused_alike(r roles, got text) RETURNS text
    RETURN CASE WHEN NOT r.reads AND got IN ('LM003', 'LM004') THEN '42501' ELSE got END;

CREATE FUNCTION public.matrix(multi boolean) RETURNS SETOF text LANGUAGE sql AS $$
    WITH scopes (scope) AS (VALUES (NULL), ('default'), ('a'), ('b'), ('unknown')),
    cases AS MATERIALIZED (
        SELECT c.name, r.role, scope, argument, expected(r, multi, scope, argument, c.writes) AS wanted,
               outcome(r.role, scope, format(c.statement, argument), keep => false) AS got
        FROM calls c, roles r, scopes, (VALUES (NULL), ('default'), ('a')) a (argument)
        UNION ALL
        -- Superusers bypass policies, and administrators see the status of all. An unknown tenant has no rows.
        SELECT s.name, r.role, scope, NULL, expected(r, multi, scope, NULL, false),
               refused_alike(r, outcome(r.role, scope, s.statement))
        FROM selects s, roles r, scopes
        WHERE r.role NOT IN ('postgres', 'only_admin') AND expected(r, multi, scope, NULL, false) <> 'LM005')
    SELECT is(array_agg(format('%s in %L with %L: %s, not %s', role, scope, argument, got, wanted))
                  FILTER (WHERE got IS DISTINCT FROM wanted), NULL,
              format('%s, %s cases, multi-tenant: %s', name, count(*), multi))
    FROM cases GROUP BY name
$$;

SELECT create_projection('p', 1, mode => 'external'), create_projection('g', 1, mode => 'group'),
       create_projection('parking', 1, mode => 'group');
CALL fill('default');
SELECT matrix(false);
SELECT is(outcome(NULL, NULL, $$SELECT create_tenant('a')$$), 'LM004', 'a single-tenant store takes no other tenant');

SELECT enable_multi_tenancy(), create_tenant('a'), create_tenant('b');
SELECT grant_tenant('a', 'reader_a'), grant_tenant('a', 'writer_a'), grant_tenant('a', 'writer_ab'), grant_tenant('b', 'writer_ab');
CALL fill('a');
CALL fill('b');
SELECT matrix(true);

-- Administration
SELECT is(array_agg(p.oid::regprocedure::text), NULL, 'writers can call no administrative or privileged function')
FROM pg_proc p WHERE pronamespace = 'eventloom'::regnamespace AND prosecdef AND has_function_privilege('service', p.oid, 'EXECUTE');
SELECT is(array_agg(p.oid::regprocedure::text), NULL, 'every SECURITY DEFINER function pins its search_path')
FROM pg_proc p WHERE pronamespace = 'eventloom'::regnamespace AND prosecdef
  AND NOT coalesce(proconfig @> '{"search_path=pg_catalog, pg_temp"}', false);
SELECT is(array_agg(format('%s %s', r.role, c.relname)), NULL, 'no role can write a table of ours')
FROM roles r, pg_class c WHERE c.relnamespace = 'eventloom'::regnamespace AND c.relkind = 'r' AND r.role <> 'postgres'
  AND has_table_privilege(r.role, c.oid, 'INSERT, UPDATE, DELETE, TRUNCATE, REFERENCES, TRIGGER');
SELECT is(array_agg(c.relname::text), NULL, 'every table with a tenant has forced row-level security')
FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'tenant'
WHERE c.relnamespace = 'eventloom'::regnamespace AND c.relkind = 'r' AND NOT (c.relrowsecurity AND c.relforcerowsecurity);
SELECT is(outcome('service', 'a', format('SELECT count(*) FROM %s', name)), '42501', format('a writer cannot read %s', name))
FROM unnest('{tenants, tenant_grants, audit, tenant_stats, blockers, metrics, shard_report, retention_decisions, projection_failures}'::text[]) name;
SELECT is(array_agg(format('%s %s', r.role, t.name)), NULL, 'no role can read a hidden table')
FROM roles r, _tables t WHERE t.hidden AND r.role <> 'postgres' AND has_any_column_privilege(r.role, t.relation, 'SELECT');
SELECT is(outcome('service', 'a', 'SELECT count(error) FROM parked_events'), '0', 'a reader is not shown an error''s text');
SELECT is(outcome('only_admin', NULL, 'SELECT count(error) FROM parked_events'), '3', 'but an administrator is');

-- A cached plan keeps no tenant: one prepared statement runs as a, with no tenant, as b.
SET ROLE service;
SET plan_cache_mode = force_generic_plan;
PREPARE mine AS SELECT min(tenant), count(*) FROM events;
SET eventloom.tenant = a;
SELECT results_eq('mine', $$VALUES ('a' COLLATE "C", 2::bigint)$$, 'a prepared statement returns a''s rows');
RESET eventloom.tenant;
SELECT throws_ok('mine', 'LM003', NULL, 'then no tenant');
SET eventloom.tenant = b;
SELECT results_eq('mine', $$VALUES ('b' COLLATE "C", 3::bigint)$$, 'then b''s rows');
RESET ALL;
RESET ROLE;
SET search_path = eventloom, public;

SELECT set_tenant('a') \gset
SELECT throws_ok('SELECT current_tenant()', 'LM003', NULL, 'set_tenant ends with its transaction');
SELECT revoke_tenant('a', 'writer_a');
SELECT is(outcome('heir_a', 'a', 'SELECT head_offset()'), 'LM004', 'a revocation reaches the members of the role');
SELECT is(outcome('only_admin', NULL, $$SELECT grant_tenant('nobody', 'writer_a')$$), 'LM005', 'a grant needs a tenant');
SELECT finish();
