-- Consumer groups, in one session.
SELECT no_plan();
\ir support/two_tenants.sql

SET eventloom.projection_attempts = 3;
CREATE ROLE mail;
GRANT mail TO boss, app;
SELECT create_projection('g', 1, mode => 'group'), create_projection('rare', 1, mode => 'group', types => '{Rare}'),
       create_projection('out', 1, mode => 'external'), create_projection('own', 1, mode => 'group', run_as => 'mail'),
       create_projection('whole', 1, mode => 'group', skip_erased => true);
CALL put('a', 'x', 'A');
CALL put('a', 'y', 'A');
CALL put('a', 'x', 'A');
CALL put('a', 'y', 'Rare');
CALL put('a', 'z', 'A');
CALL put('b', 'x', 'A');

-- take() shows a claim as offset/attempts, and remembers its token under a label for token().
CREATE TABLE public.tokens (label text PRIMARY KEY, token bigint);
GRANT ALL ON tokens TO PUBLIC;
CREATE FUNCTION public.take(label text, most integer, lease interval = '1 h', name text = 'g') RETURNS text LANGUAGE sql AS $$
    WITH claim AS (SELECT * FROM eventloom.claim_events(name, 1, most, lease)),
         kept AS (INSERT INTO tokens SELECT DISTINCT label, token FROM claim)
    SELECT coalesce(string_agg(tenant || tenant_offset || '/' || attempts, ' '), 'none') FROM claim
$$;
CREATE FUNCTION public.token(label text) RETURNS bigint LANGUAGE sql AS 'SELECT token FROM tokens WHERE label = $1';
CREATE FUNCTION public.standing(name text = 'g') RETURNS text LANGUAGE sql AS $$
    SELECT concat_ws(' ', state, checkpoint, in_flight, parked) FROM eventloom.projection_status s WHERE (s.tenant, s.name) = ('a', $1)
$$;

-- In order: each statement finds what the ones before it left.
SELECT is(outcome(role, scope, 'SELECT ' || call), wanted, call) FROM (VALUES
    ('alice', NULL, $$take('1', 1)$$, 'a1/1'),
    ('alice', NULL, $$take('2', 9)$$, 'a2/1 a4/1 a5/1'),
    ('alice', NULL, $$take('3', 9)$$, 'none'),
    ('alice', NULL, $$standing()$$, 'behind 0 4 0'),
    ('app', NULL, $$take('b', 9)$$, 'b1/1'),
    ('alice', NULL, $$ack_events('g', 1, token('b'))$$, 'LM008'),
    ('alice', NULL, $$ack_events('g', 1, token('b'), tenant => 'b')$$, 'LM004'),
    ('app', 'b', $$ack_events('g', 1, token('b'))$$, '1'),
    ('alice', NULL, $$ack_events('g', 1, token('1'), '{2}')$$, '22023'),
    ('alice', NULL, $$ack_events('g', 1, token('1'))$$, '1'),
    ('alice', NULL, $$ack_events('g', 1, token('1'))$$, 'LM008'),
    ('alice', NULL, $$nack_event('g', 1, token('1'), 1, 'late')$$, 'LM008'),
    ('alice', NULL, $$standing()$$, 'behind 1 3 0'),

    -- A failure gives back the later events of its stream, and no others.
    ('alice', NULL, $$nack_event('g', 1, token('2'), 2, 'busy', '0 s')$$, ''),
    ('alice', NULL, $$ack_events('g', 1, token('2'), '{}')$$, '0'),
    ('alice', NULL, $$ack_events('g', 1, token('2'))$$, '1'),
    ('alice', NULL, $$take('4', 9, '1 ms')$$, 'a2/2 a3/1 a4/1'),

    -- The lease runs out. An event's last attempt comes alone.
    (NULL, NULL, $$pg_sleep(0.002)$$, ''),
    ('alice', NULL, $$take('5', 9)$$, 'a2/3'),
    ('alice', NULL, $$ack_events('g', 1, token('4'))$$, 'LM008'),
    ('alice', NULL, $$nack_event('g', 1, token('5'), 2, 'card 4242 refused')$$, ''),
    ('alice', NULL, $$take('6', 9)$$, 'a3/2'),
    ('alice', NULL, $$ack_events('g', 1, token('6'), '{3, 3}')$$, '1'),
    ('alice', NULL, $$take('7', 9)$$, 'none'),
    ('alice', NULL, $$standing()$$, 'parked 5 0 1'),
    ('alice', NULL, $$(tenant_offset, attempts, error) FROM parked_events$$, '(2,3,)'),
    ('app', 'b', $$count(*) FROM parked_events$$, '0'),
    ('boss', NULL, $$error FROM parked_events$$, 'card 4242 refused'),
    ('boss', NULL, $$value FROM metrics WHERE name = 'events_parked'$$, '1'),
    ('alice', NULL, $$wait_for_projection('g', 1, 4, '1 min')$$, 'false'),
    ('alice', NULL, $$wait_for_projection('g', 1, 5, '1 min')$$, 'true'),
    ('alice', NULL, $$retry_parked('a', 'g', 1)$$, '42501'),
    ('boss', NULL, $$retry_parked('a', 'g', 1, 4)$$, 'LM009'),
    ('boss', NULL, $$retry_parked('b', 'g', 1)$$, '0'),
    ('boss', NULL, $$retry_parked('a', 'g', 1, 2)$$, '1'),

    ('boss', NULL, $$pause_projection('a', 'g', 1)$$, ''),
    ('alice', NULL, $$take('8', 9)$$, 'none'),
    ('boss', NULL, $$resume_projection('a', 'g', 1)$$, ''),
    ('alice', NULL, $$take('8', 9)$$, 'a2/1 a4/1'),
    ('boss', NULL, $$replay_projection('a', 'g', 1)$$, ''),
    ('alice', NULL, $$ack_events('g', 1, token('8'))$$, 'LM008'),
    ('app', NULL, $$take('9', 9)$$, 'a1/1 a2/1 a3/1 a4/1 a5/1'),
    ('alice', NULL, $$ack_events('g', 1, token('9'))$$, '5'),
    ('alice', NULL, $$standing()$$, 'current 5 0 0'),

    ('alice', NULL, $$take('r', 9, name => 'rare')$$, 'a4/1'),
    ('alice', NULL, $$ack_events('rare', 1, token('r'))$$, '1'),
    ('alice', NULL, $$standing('rare')$$, 'current 5 0 0'),
    ('app', NULL, $$take('s', 9, name => 'rare')$$, 'none'),
    ('app', 'b', $$checkpoint('rare', 1)$$, '1'),

    ('alice', NULL, $$take('o', 1, name => 'own')$$, '42501'),
    ('app', NULL, $$count(*) FROM claim_events('own', 1, 1)$$, '1'),
    ('alice', NULL, $$ack_events('own', 1, 1)$$, '42501'),

    ('boss', NULL, $$erase_stream('a', 'x', 'asked')$$, '2'),
    ('alice', NULL, $$take('w', 9, name => 'whole')$$, 'a2/1 a4/1 a5/1 a6/1'),

    ('alice', NULL, $$claim_events('out', 1)$$, '22023'),
    ('alice', NULL, $$claim_tenant('g', 1)$$, '22023'),
    ('alice', NULL, $$save_checkpoint('g', 1, 5, 6)$$, '22023'),
    ('alice', NULL, $$claim_events('typo', 1)$$, '42704'),
    ('alice', NULL, $$claim_events('g', 1, 0)$$, '22023'),
    ('alice', NULL, $$claim_events('g', 1, 10001)$$, '22023'),
    ('alice', NULL, $$claim_events('g', 1, lease => '0 s')$$, '22023'),
    ('alice', NULL, $$ack_events('g', 1, 1, '{NULL}')$$, '22004')
) t (role, scope, call, wanted);

SELECT is(outcome('alice', NULL, $$SELECT take('u', 9)$$, keep => false), 'a6/1', 'a claim that is rolled back');
SELECT is(outcome('app', NULL, $$SELECT take('u', 9)$$), 'a6/1', 'counts no attempt, and leaves its events to others');

SELECT drop_projection('g', 1), create_projection('g', 1, mode => 'group');
SELECT is(outcome('alice', NULL, $$SELECT take('v', 1)$$), 'a1/1', 'a group that is made again begins again');

SELECT pause_projection('a', 'g', 1), pause_projection('a', 'out', 1), create_projection('g', 2, mode => 'group', continue_from => 1);
SELECT is(outcome('alice', NULL, $$SELECT count(*) FROM claim_events('g', 2)$$), '0', 'a version that continues a paused one is paused');
SELECT is(outcome('alice', NULL, $$SELECT save_checkpoint('out', 1, 0, 1)$$), 'LM008', 'a pause stops a consumer without claims too');
SELECT is(outcome('app', 'b', $$SELECT save_checkpoint('out', 1, 0, 1)$$), '1', 'in that tenant');

SELECT finish();
