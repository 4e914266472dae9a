-- Checkpoints, claims and snapshots.
SELECT no_plan();
\ir support/two_tenants.sql

CREATE FUNCTION public.ignore(e envelope) RETURNS void LANGUAGE sql AS '';
SELECT create_projection('out', 1, mode => 'external'), create_projection('rare', 1, mode => 'external', types => '{Rare}'),
       create_projection('async', 1, 'ignore');
CALL put('a', 's', 'A', 'A', 'A');
CALL put('b', 's', 'A', 'Rare');

-- In order: each statement finds what the ones before it left.
SELECT is(outcome(role, scope, 'SELECT ' || call), wanted, call) FROM (VALUES
    ('alice', NULL, $$checkpoint('out', 1)$$, '0'),
    ('alice', NULL, $$save_checkpoint('out', 1, 0, 2)$$, '2'),
    ('alice', NULL, $$save_checkpoint('out', 1, 0, 3)$$, 'LM008'),
    ('alice', NULL, $$save_checkpoint('out', 1, 2, 4)$$, 'LM008'),
    ('alice', NULL, $$save_checkpoint('out', 1, 2, NULL)$$, '22004'),
    ('alice', NULL, $$save_checkpoint('async', 1, 0, 1)$$, '22023'),
    ('alice', NULL, $$checkpoint('typo', 1)$$, '42704'),
    ('app', 'b', $$checkpoint('out', 1)$$, '0'),

    ('alice', NULL, $$(tenant, checkpoint, token) FROM claim_tenant('out', 1)$$, '(a,2,1)'),
    ('alice', NULL, $$count(*) FROM claim_tenant('out', 1)$$, '0'),
    ('app', NULL, $$tenant FROM claim_tenant('out', 1, '1 ms')$$, 'b'),
    ('alice', NULL, $$save_checkpoint('out', 1, 2, 3)$$, 'LM008'),
    (NULL, NULL, $$pg_sleep(0.002)$$, ''),
    ('app', NULL, $$(tenant, token) FROM claim_tenant('out', 1)$$, '(b,2)'),
    ('app', 'b', $$save_checkpoint('out', 1, 0, 1, token => 1)$$, 'LM008'),
    ('app', 'b', $$release_claim('out', 1, 1)$$, 'false'),
    ('app', 'b', $$save_checkpoint('out', 1, 0, 1, token => 2)$$, '1'),
    ('app', 'b', $$release_claim('out', 1, 2)$$, 'true'),
    ('app', 'b', $$save_checkpoint('out', 1, 1, 2, token => 2)$$, 'LM008'),
    ('alice', NULL, $$release_claim('out', 1, 1)$$, 'true'),
    ('app', NULL, $$tenant FROM claim_tenant('out', 1)$$, 'a'),
    ('boss', NULL, $$replay_projection('a', 'out', 1)$$, ''),
    ('alice', NULL, $$save_checkpoint('out', 1, 0, 1, token => 2)$$, 'LM008'),
    ('app', NULL, $$tenant FROM claim_tenant('rare', 1)$$, 'b'),
    ('app', NULL, $$count(*) FROM claim_tenant('rare', 1)$$, '0'),
    ('alice', NULL, $$checkpoint('rare', 1)$$, '3'),
    ('app', NULL, $$claim_tenant('out', 1, '0')$$, '22023'),
    ('app', NULL, $$claim_tenant('out', 1, '1 year')$$, '54000'),
    ('boss', NULL, $$claim_tenant('out', 1)$$, '42501'),

    ('alice', NULL, $$wait_for_events(2)$$, '3'),
    ('alice', NULL, $$wait_for_events(3, '5 ms')$$, '3'),
    ('alice', NULL, $$wait_for_events(3, '1 h')$$, '54000'),
    ('alice', NULL, $$wait_for_events(3, '-1 s')$$, '22023'),
    ('alice', NULL, $$wait_for_events(3, NULL)$$, '22004'),
    ('alice', NULL, $$wait_for_projection('rare', 1, 3)$$, 'true'),
    ('alice', NULL, $$wait_for_projection('async', 1, 3, '5 ms')$$, 'false'),
    ('alice', NULL, $$wait_for_projection('async', 1, tenant_offset) FROM append('s', 3, NULL, '{"type": "A"}')$$, '25000')
) v (role, scope, call, wanted);

BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT is(outcome('alice', NULL, 'SELECT wait_for_events(2)'), '3', 'REPEATABLE READ returns what needs no wait');
SELECT throws_like($$SELECT wait_for_events(3, tenant => set_tenant('a'))$$, '%pointless%isolation level%', 'and says why it will not wait');
COMMIT;

\set load 'string_agg(concat(stream_version, type, data), '' '') FROM load_stream'
SELECT is(outcome('alice', NULL, 'SELECT ' || call), wanted, call) FROM (VALUES
    (:'load' || $$('s')$$, '1A{} 2A{} 3A{}'),
    ($$save_snapshot('s', 2, '"two"')$$, 'true'),
    (:'load' || $$('s')$$, '2$snapshot"two" 3A{}'),
    (:'load' || $$('s', 2)$$, '1A{} 2A{} 3A{}'),
    ($$save_snapshot('s', 1, '"one"')$$, 'false'),
    ($$save_snapshot('s', 3, 'null', 2)$$, 'true'),
    (:'load' || $$('s', 2)$$, '3$snapshotnull'),
    (:'load' || $$('s')$$, '2$snapshot"two" 3A{}'),
    (:'load' || $$('none')$$, NULL),
    ($$save_snapshot('s', 4, '1')$$, '22023'),
    ($$save_snapshot('s', 0, '1')$$, '22023'),
    ($$save_snapshot('s', 3, NULL)$$, '22004')) v (call, wanted);
UPDATE snapshots SET stream_version = 9 WHERE schema_version = 2;
SELECT is(outcome('alice', NULL, 'SELECT ' || :'load' || $$('s', 2)$$), '1A{} 2A{} 3A{}', 'a snapshot ahead of its stream is not used');
SELECT erase_stream('a', 's', 'asked to');
SELECT is(outcome('alice', NULL, format($$SELECT save_snapshot('s', %s, '1')$$, v)), 'LM006', 'an erased stream takes no snapshot')
FROM generate_series(3, 4) v;
SELECT is_empty('TABLE snapshots', 'and keeps none');
SELECT finish();
