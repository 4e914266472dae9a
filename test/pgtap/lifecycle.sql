-- States, retention, deletion, the audit, metrics and shard readiness.
SELECT no_plan();
\ir support/two_tenants.sql
\set append '$$SELECT tenant_offset FROM append(''s'', ''any'', NULL, ''{"type": "T"}'')$$'

SELECT create_tenant('c', activate => false);
SELECT is(ARRAY[outcome('app', 'c', :append), outcome('app', 'c', 'SELECT head_offset()')], '{LM005,LM005}', 'provisioning: closed');
SELECT activate_tenant('c'), activate_tenant('c');
SELECT is(outcome('app', 'c', :append), '1', 'active: open');
SELECT suspend_tenant('c');
SELECT is(ARRAY[outcome('app', 'c', :append), outcome('app', 'c', 'SELECT head_offset()')], '{LM005,1}', 'suspended: read-only');
SELECT is(outcome('boss', NULL, statement), wanted, statement) FROM (VALUES
    ($$SELECT create_tenant('a')$$, '23505'), ($$SELECT create_tenant('')$$, '22023'), ($$SELECT create_tenant(NULL)$$, '22004'),
    ($$SELECT create_tenant(repeat('x', 129))$$, '54000'), ($$SELECT suspend_tenant('nobody')$$, 'LM005'),
    ($$SELECT activate_tenant('nobody')$$, 'LM005'), ($$SELECT decide_retention('a', 'maybe', 'why')$$, '22023'),
    ($$SELECT decide_retention('a', 'delete', NULL)$$, '22004'), ($$SELECT shard_readiness(0)$$, '22023')) v (statement, wanted);

-- No change to one tenant touches another: a and b get the same names,
-- and a goes through everything that changes data.
SET ROLE boss;
CREATE TABLE public.lines (tenant text, id int, basket int, PRIMARY KEY (tenant, id));
CREATE TABLE public.baskets (tenant text, id int, first_line int, PRIMARY KEY (tenant, id),
                             FOREIGN KEY (tenant, first_line) REFERENCES lines);
ALTER TABLE lines ADD FOREIGN KEY (tenant, basket) REFERENCES baskets;
CREATE TABLE public.counts (tenant text, n bigint);
CREATE TABLE public.by_uuid (tenant uuid);
CREATE TABLE public.deleters (who text);
CREATE FUNCTION public.note_deleter() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN INSERT INTO public.deleters VALUES (current_user); RETURN NULL; END $$;
CREATE TRIGGER note AFTER DELETE ON counts EXECUTE FUNCTION note_deleter();
CREATE FUNCTION public.count_event(e envelope) RETURNS void LANGUAGE sql AS 'INSERT INTO counts (n) VALUES (1 / length(ltrim(e.type, ''X'')))';
CREATE VIEW public.history AS SELECT 1 AS position, 'old' AS stream, 'T' AS type, '{}'::jsonb AS data;
CREATE VIEW public.more_history AS SELECT position + 1 AS position, stream, type, data FROM history;
SELECT protect_table(t) FROM unnest('{lines, baskets, counts, by_uuid}'::regclass[]) t;
SELECT capture_table('baskets', 'basket-'), create_projection('count', 1, 'count_event'), create_projection('out', 1, mode => 'external');
RESET ROLE;

CREATE PROCEDURE public.use(tenant text) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_tenant(tenant), import_events(tenant, 'history');
    PERFORM append('s', 0, 'id-1', '[{"type": "T", "tags": ["t"]}, {"type": "X"}]');
    PERFORM save_snapshot('s', 1, '1'), save_checkpoint('out', 1, 0, 1);
    INSERT INTO lines (id) SELECT generate_series(1, 25000);
    INSERT INTO baskets (id, first_line) VALUES (1, 1);
    UPDATE lines l SET basket = 1 WHERE l.tenant = use.tenant AND id = 25000;
END $$;
CALL use('a');
CALL use('b');
SET eventloom.projection_attempts = 1;
CALL run_projections();

CREATE FUNCTION public.contents(tenant text) RETURNS TABLE (relation text, digest text) LANGUAGE plpgsql AS $$
BEGIN
    FOR relation IN SELECT c.oid::regclass FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'tenant'
                    WHERE c.relkind = 'r' LOOP
        EXECUTE format('SELECT md5(string_agg(concat(ctid, xmin, t), '''' ORDER BY ctid)) FROM %s t WHERE tenant::text = $1', relation)
        INTO digest USING tenant;
        IF digest IS NOT NULL THEN
            RETURN NEXT;
        END IF;
    END LOOP;
END $$;
CREATE TABLE public.b_before AS SELECT * FROM contents('b');
SELECT cmp_ok(count(*), '>=', 10::bigint, 'the tenants have rows in many tables') FROM b_before;

SELECT is(outcome(role, 'a', statement) ~ '^[0-9A-Z]{5}$', false, statement) FROM (VALUES
    ('app', :append), ('app', $$SELECT append_many('id-2', '{"stream": "m", "expected": 0, "events": {"type": "T"}}')$$),
    ('app', $$SELECT append_if('i', '{"query": {"tags": ["u"]}}', 'id-3', '{"type": "T", "tags": ["u"]}')$$),
    ('app', $$SELECT close_stream('m', 1)$$), ('app', $$SELECT save_snapshot('s', 2, '2')$$),
    ('app', $$SELECT save_checkpoint('out', 1, 1, 2)$$), ('alice', $$SELECT claim_tenant('out', 1)$$),
    ('app', $$UPDATE baskets SET first_line = 2$$), ('boss', $$SELECT import_events('a', 'more_history')$$),
    ('boss', $$SELECT skip_event('a', 'count', 1)$$), ('boss', $$SELECT replay_projection('a', 'count', 1)$$),
    ('boss', $$SELECT erase_stream('a', 's', 'asked to')$$), ('app', $$SELECT save_snapshot('old', 1, '2')$$)) v (role, statement);

SET ROLE boss;
\set ON_ERROR_STOP off
\set delete 'CALL delete_tenant(''a''); SELECT is(:''LAST_ERROR_SQLSTATE'' || '' '' || :''LAST_ERROR_MESSAGE'', ''LM009 tenant "a" cannot be deleted: '' ||'
:delete 'it is active');
SELECT suspend_tenant('a');
:delete 'there is no retention decision');
SELECT decide_retention('a', 'retain', 'tax law');
:delete 'the decision is to retain it');
SELECT decide_retention('a', 'delete', 'left', hold_until => 'infinity');
:delete 'it is on hold until infinity');
\set ON_ERROR_STOP on
SELECT decide_retention('a', ' Delete ', 'left', hold_until => now() - interval '1 s');
SELECT is((decision, decided_by)::text, '(delete,boss)', 'a decision records who made it') FROM retention_decisions;
CALL delete_tenant('a');
CALL delete_tenant('a');
RESET ROLE;

SELECT set_eq($$SELECT relation FROM contents('a')$$, ARRAY['tenants', 'audit', 'retention_decisions'],
              'a deleted tenant leaves its tombstone and the record of its deletion');
SELECT set_eq($$SELECT * FROM contents('b')$$, 'TABLE b_before', 'the other tenant is unchanged, byte for byte');
SELECT set_eq('TABLE deleters', ARRAY['boss'], 'the triggers of a protected table run as its owner');
SELECT is(outcome('app', 'a', statement), 'LM005', 'a deleted tenant refuses: ' || statement) FROM (VALUES
    (:append), ('INSERT INTO counts (n) VALUES (1)'), ($$SELECT save_checkpoint('out', 1, 0, 0)$$)) v (statement);
SELECT is(outcome('boss', NULL, format('SELECT %s(''a'')', f)), 'LM005', f || ' does not bring it back')
FROM unnest('{create_tenant, activate_tenant, suspend_tenant}'::text[]) f;

SELECT set_has('SELECT action FROM audit', $$SELECT unnest('{enable_multi_tenancy, create_tenant, grant_tenant, activate_tenant,
    suspend_tenant, decide_retention, delete_tenant, protect_table, capture_table, create_projection, skip_event, replay_projection,
    erase_stream, import_events}'::text[])$$, 'administrative acts are audited');
SELECT is(outcome(NULL, NULL, statement), '42501', 'not even a superuser can ' || statement)
FROM unnest('{DELETE FROM audit, TRUNCATE audit, UPDATE audit SET actor = ''x''}'::text[]) statement;

-- Metrics
CREATE ROLE watcher IN ROLE pg_monitor;
CREATE TABLE public.earlier AS TABLE metrics;
SELECT count(create_tenant('t' || i)) FROM generate_series(1, 8) i \gset
SELECT count(outcome('app', 't1', format($$SELECT append('s', 0, %L, '[{"type": "T"}, {"type": "T"}]')$$, id)))
FROM unnest('{x, x, y}'::text[]) id \gset
SELECT results_eq($$SELECT name, m.value - e.value FROM metrics m FULL JOIN earlier e USING (name)
                    WHERE name IN ('appends', 'conflicts', 'events', 'replays', 'tenants_active', 'tenants_deleted')
                       OR m.value IS NULL OR e.value IS NULL ORDER BY 1$$,
    $$VALUES ('appends', 1::float8), ('conflicts', 1), ('events', 2), ('replays', 1), ('tenants_active', 8), ('tenants_deleted', 0)$$,
    'metrics count, and gain no rows with tenants');
SELECT is(outcome('watcher', NULL, $$SELECT value FROM metrics WHERE name = 'checkpoints_paused'$$), '1', 'pg_monitor reads them');
SELECT is(outcome('watcher', NULL, 'TABLE tenant_stats'), '42501', 'but not the tenants');
SELECT is(outcome('boss', NULL, $$SELECT (events, recent_events, estimated_bytes > 200) FROM tenant_stats WHERE tenant = 't1'$$),
          '(2,2,t)', 'administrators do');

-- Shard readiness
SELECT count(outcome('app', 't' || i, $$SELECT count(*) FROM append('s', 'any', NULL,
    (SELECT jsonb_agg('{"type": "T"}'::jsonb) FROM generate_series(1, 1000)))$$)) FROM generate_series(1, 8) i \gset
SELECT is((verdict, tenants, data_shares)::text, '(ready,10,"{0.250,0.250,0.250,0.250}")', 'even tenants are ready')
FROM shard_readiness(4);
SELECT is((shard_readiness(n)).verdict, verdict, format('%s shards: %s', n, verdict))
FROM (VALUES (7, 'uneven'), (11, 'too_few_tenants')) v (n, verdict);
CREATE VIEW public.old_history AS
SELECT i AS position, 's' AS stream, 'T' AS type, '{}'::jsonb AS data, now() - interval '1 year' AS recorded_at
FROM generate_series(1, 30000) i;
SELECT create_tenant('whale'), import_events('whale', 'old_history');
SELECT is((verdict, largest_tenant, round(largest_share, 1), advice ~ 'own database')::text,
          '(dominant_tenant,whale,0.8,t)', 'a dominant tenant is named')
FROM shard_readiness(2);
SELECT is(write_share, 0::float8, 'old events are no recent writes') FROM shard_plan WHERE tenant = 'whale';
SELECT is(array_agg(shards), '{2}', 'the last report is kept') FROM shard_report;
SELECT finish();
