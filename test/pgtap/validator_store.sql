-- The validator's rules on projections, captured tables and logs.
SELECT no_plan();
\ir support/two_tenants.sql
\ir support/findings.sql
SET search_path = public, eventloom;
GRANT CREATE ON SCHEMA public TO alice;

SET ROLE boss;
CREATE FUNCTION "On Event"(e envelope) RETURNS void LANGUAGE sql AS '';
SELECT create_projection('copy', 1, '"On Event"'), create_projection('mailer', 1, mode => 'external');
CREATE TABLE orders (tenant text, id int, PRIMARY KEY (tenant, id));
CREATE TABLE parted (tenant text, id int, PRIMARY KEY (tenant, id)) PARTITION BY LIST (id);
CREATE TABLE parted_1 PARTITION OF parted DEFAULT;
SELECT protect_table('orders'), capture_table('orders', 'order-'), protect_table('parted'), capture_table('parted', 'part-');
SET ROLE alice;
CREATE TYPE mood AS ENUM ('fine');
CREATE TYPE moods AS (history mood[]);
CREATE DOMAIN diary AS moods;
CREATE FUNCTION mood_json(mood) RETURNS json RETURN '1'::json;
CREATE CAST (mood AS json) WITH FUNCTION mood_json;
RESET ROLE;

CALL put('a', 's', VARIADIC array_fill('T'::text, '{40}'));
SELECT count(*) FROM append(set_tenant('b'), 't', 'any', NULL, to_jsonb(array_fill('{"type": "T", "tags": ["x"]}'::jsonb, '{1500}'))) \gset
SELECT set_tenant('a'), save_snapshot('s', 40, '{}'), save_checkpoint('mailer', 1, 0, 39) \gset
SELECT is(findings(''), NULL, 'a healthy store');

SELECT is(findings(steps), wanted, steps) FROM (VALUES
    ('DROP FUNCTION "On Event"', 'warning handler_missing!'),
    ('DROP FUNCTION "On Event"; CREATE FUNCTION "On Event"(text) RETURNS int RETURN 1', 'warning handler_missing!'),
    ('ALTER FUNCTION "On Event" OWNER TO CURRENT_USER; REVOKE ALL ON FUNCTION "On Event" FROM PUBLIC', 'warning handler_missing!'),
    ('UPDATE projections SET owner = 4000000000 WHERE name = ''copy''', 'warning handler_role_missing!'),
    ('UPDATE projections SET owner = NULL', 'warning handler_role_missing!'),
    ('ALTER FUNCTION "On Event" OWNER TO alice', 'warning handler_has_other_owner!'),
    ('ALTER FUNCTION "On Event" OWNER TO CURRENT_USER', NULL),
    ('CREATE ROLE deputy IN ROLE boss; ALTER FUNCTION "On Event" OWNER TO deputy', NULL),
    ('SELECT create_projection(''copy'', 2, ''"On Event"'')', 'warning handler_bypasses_policy!, warning handler_has_other_owner!'),
    ('CREATE ROLE loader BYPASSRLS IN ROLE eventloom_admin; ALTER FUNCTION "On Event" OWNER TO CURRENT_USER;
      SET ROLE loader; SELECT create_projection(''copy'', 2, ''"On Event"'')', 'warning handler_bypasses_policy!'),

    ('ALTER TABLE orders DISABLE TRIGGER eventloom_capture', 'warning capture_disabled'),
    ('ALTER TABLE orders ENABLE REPLICA TRIGGER eventloom_capture', 'warning capture_disabled'),
    ('ALTER TABLE parted_1 DISABLE TRIGGER eventloom_capture', 'warning capture_disabled'),
    ('ALTER TABLE orders ENABLE ALWAYS TRIGGER eventloom_capture', NULL),
    ('CREATE TABLE old_orders () INHERITS (orders); SELECT protect_table(''orders'')', 'warning child_not_captured!'),
    ('ALTER TABLE orders ADD feeling mood', 'warning capture_runs_cast!'),
    ('ALTER TABLE orders ADD feelings diary', 'warning capture_runs_cast!'),
    ('ALTER TABLE orders ADD feeling mood; ALTER FUNCTION mood_json OWNER TO boss', NULL),
    ('ALTER TABLE orders ADD "\000" mood; SELECT capture_table(''orders'', ''\000'', exclude => ARRAY[''\000''])', NULL),

    ('DELETE FROM events WHERE tenant = ''a'' AND tenant_offset = 1', 'warning events_missing!'),
    ('DELETE FROM events WHERE tenant = ''a'' AND tenant_offset = 23', 'warning events_missing!'),
    ('DELETE FROM events WHERE tenant = ''b'' AND tenant_offset = 1', 'warning events_missing!'),
    ('DELETE FROM events WHERE tenant = ''b'' AND tenant_offset = 1499', 'warning events_missing!'),
    ('DELETE FROM events WHERE tenant = ''b'' AND tenant_offset BETWEEN 1234 AND 1333', 'warning events_missing!'),
    ('DELETE FROM events WHERE tenant = ''a'' AND tenant_offset = 40', 'warning snapshot_without_event!'),
    ('DELETE FROM events WHERE tenant = ''a''', 'warning checkpoint_beyond_head!, warning snapshot_without_event!'),
    ('DELETE FROM event_tags', 'warning tags_missing!'),
    ('DELETE FROM tenants WHERE tenant = ''b''', 'warning tenant_missing!'),
    ('SELECT erase_stream(''b'', ''t'', ''asked'')', NULL),
    ('UPDATE tenants SET state = ''deleted'' WHERE tenant = ''b''; DELETE FROM events WHERE tenant = ''b'' AND tenant_offset < 9', NULL)
) v (steps, wanted);

SELECT is(findings('ALTER TABLE orders DISABLE TRIGGER USER; ALTER TABLE parted DISABLE TRIGGER USER', fixing => true), NULL,
          'a disabled capture has a fix');

DELETE FROM events WHERE tenant = 'a' AND tenant_offset < 5;
SELECT is(array_agg(object), '{"tenant \"a\""}', 'a finding names the damaged tenant alone') FROM validate_tenancy();
SELECT suspend_tenant('b');
SELECT is(outcome('boss', NULL, $$SELECT activate_tenant('b')$$), '', 'and does not hold up another');
SELECT finish();
