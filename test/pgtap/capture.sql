-- Captured tables.
SELECT no_plan();
\ir support/two_tenants.sql

-- The tenant's events since the last call.
CREATE FUNCTION public.news(whose text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    seen bigint := checkpoint('seen', 1, set_tenant(whose));
BEGIN
    PERFORM save_checkpoint('seen', 1, seen, head_offset());
    RETURN (SELECT string_agg(concat_ws(' ', stream, type, data), E'\n' ORDER BY tenant_offset) FROM read_log(seen));
END $$;
SELECT create_projection('seen', 1, mode => 'external');

SET ROLE boss;
CREATE TABLE public.users (tenant text, id int, name text, secret text, PRIMARY KEY (tenant, id));
SELECT protect_table('users'), capture_table('users', 'old-'), capture_table('users', 'user-', exclude => '{secret}');
SET ROLE alice;
BEGIN;
INSERT INTO users VALUES (DEFAULT, 1, 'x', 'hush');
SELECT is(head_offset(), 0::bigint, 'events wait for the commit');
SAVEPOINT undone;
INSERT INTO users VALUES (DEFAULT, 9);
ROLLBACK TO undone;
UPDATE users SET name = 'y';
COMMIT;
UPDATE users SET secret = 'other';
UPDATE users SET id = 2;
DELETE FROM users;
RESET ROLE;
SELECT is(news('a'), $$user-1 RowInserted {"new": {"id": 1, "name": "x", "tenant": "a"}}
user-1 RowUpdated {"new": {"id": 1, "name": "y", "tenant": "a"}, "old": {"id": 1, "name": "x", "tenant": "a"}}
user-1 RowDeleted {"old": {"id": 1, "name": "y", "tenant": "a"}}
user-2 RowInserted {"new": {"id": 2, "name": "y", "tenant": "a"}}
user-2 RowDeleted {"old": {"id": 2, "name": "y", "tenant": "a"}}$$, 'each change is an event, without the excluded column');

ALTER TABLE users DROP secret;
SELECT is(outcome('alice', NULL, 'INSERT INTO users (id) VALUES (3)'), '42703', 'a column that is gone stops the writes');
SELECT outcome('boss', NULL, $$SELECT uncapture_table('users')$$) \gset
SELECT is(ARRAY[outcome('alice', NULL, 'INSERT INTO users (id) VALUES (3)'), news('a')], '{done,NULL}', 'the inverse ends it');

-- A tenant column without protection, a composite key, and a partition with its columns in another order.
SET ROLE boss;
CREATE TABLE public.readings (org text, sensor text, at timestamptz, PRIMARY KEY (sensor, at)) PARTITION BY RANGE (at);
CREATE TABLE public.recent (at timestamptz NOT NULL, sensor text NOT NULL, org text);
ALTER TABLE readings ATTACH PARTITION recent DEFAULT;
SELECT capture_table('readings', 'r', 'org', '{org}');
RESET ROLE;
SET timezone = 'Asia/Tokyo';
SELECT is(outcome(role, NULL, format($$INSERT INTO readings VALUES (%L, %L, '2026-01-01 09:00')$$, org, sensor)), wanted, why)
FROM (VALUES ('app', 'b', 's', 'done', 'the column names the tenant'), ('alice', 'b', 't', 'LM004', 'which the role must be allowed'),
             ('boss', 'b', 't', 'LM004', 'the owner too'), ('app', NULL, 't', '22004', 'it must be given'),
             ('app', 'nobody', 't', 'LM005', 'and active'), ('app', 'b', repeat('x', 600), '54000', 'the key must fit a stream name')
) v (role, org, sensor, wanted, why);
SELECT is(news('b'), 'r["s", "2026-01-01T00:00:00+00:00"] RowInserted {"new": {"at": "2026-01-01T00:00:00+00:00", "sensor": "s"}}',
          'a stream''s name does not depend on the session');
SELECT is(current_setting('timezone'), 'Asia/Tokyo', 'whose settings stay');
UPDATE readings SET org = 'a';
SELECT ok(news('b') ~ 'RowDeleted' AND news('a') !~ 'old', 'a row that changes tenant shows neither the other''s side');

-- No tenant column: the scope.
SET ROLE boss;
CREATE TABLE public.plain (id int PRIMARY KEY);
CREATE TABLE public.keyless (id int);
SELECT capture_table('plain', 'p');
RESET ROLE;
SELECT is(outcome('app', 'b', 'INSERT INTO plain VALUES (1)'), 'done', 'without a column, the scope names the tenant');
SELECT is(outcome('app', NULL, 'INSERT INTO plain VALUES (2)'), 'LM003', 'there must be one');
SELECT is(outcome('app', 'a', $$INSERT INTO plain VALUES (2); SET LOCAL eventloom.tenant = b$$), 'LM004', 'and it must not change');
SELECT is(ARRAY[news('a'), news('b')], ARRAY[NULL, 'p1 RowInserted {"new": {"id": 1}}'], 'so no event goes to the wrong tenant');
TRUNCATE plain;

-- Values that are not simply in the row: out of line, from a later default, or generated.
CREATE TABLE public.documents (id int PRIMARY KEY, tenant text DEFAULT 'a', body text);
ALTER TABLE documents ALTER body SET STORAGE EXTERNAL;
INSERT INTO documents VALUES (1, 'a', repeat('x', 100000));
ALTER TABLE documents ADD later int DEFAULT 7;
SELECT capture_table('documents', 'd', 'tenant');
DELETE FROM documents;
SELECT ok(news('a') = format('d1 RowDeleted {"old": {"id": 1, "body": "%s", "later": 7, "tenant": "a"}}', repeat('x', 100000)),
          'a deleted row is captured whole');
ALTER TABLE documents DROP body, ADD stored int GENERATED ALWAYS AS (id * 2) STORED;
SELECT current_setting('server_version_num')::int >= 180000 AS has_virtual_columns \gset
\if :has_virtual_columns
ALTER TABLE documents ADD computed int GENERATED ALWAYS AS (id * 3) VIRTUAL;
\endif
INSERT INTO documents VALUES (2);
SELECT is(news('a'), 'd2 RowInserted {"new": {"id": 2, "later": 7, "stored": 4, "tenant": "a"}}',
          'stored generated columns are captured; virtual ones are left out');

SELECT is(outcome(role, NULL, format('SELECT capture_table(%s)', arguments)), wanted, arguments) FROM (VALUES
    ('boss', $$'keyless', 'k'$$, '22023'), ('boss', $$'plain', ''$$, '22023'), ('boss', $$'plain', 'p', 'org'$$, '42703'),
    ('boss', $$'plain', 'p', exclude => '{typo}'$$, '42703'), ('boss', $$'plain', 'p', exclude => '{id}'$$, '22023'),
    ('boss', $$'recent', 'p'$$, '22023'), ('app', $$'plain', 'p'$$, '42501')) v (role, arguments, wanted);
SELECT finish();
