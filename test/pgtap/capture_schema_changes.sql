-- Captured tables whose columns, keys and triggers change.
SELECT no_plan();
\ir support/two_tenants.sql
CALL put('b', 'u1', 'Bystander');

SET ROLE boss;
CREATE TABLE public.u (org text DEFAULT 'a', id int, v text DEFAULT 'open', pw text DEFAULT 'hush', PRIMARY KEY (org, id));
CREATE TABLE public.parted (LIKE u INCLUDING ALL) PARTITION BY RANGE (id);
CREATE TABLE public.low PARTITION OF parted FOR VALUES FROM (0) TO (10) PARTITION BY RANGE (id);
CREATE TABLE public.lowest PARTITION OF low DEFAULT;
CREATE TABLE public.high PARTITION OF parted FOR VALUES FROM (10) TO (20);
CREATE TYPE public.shape AS (org text, id int, v text, pw text);
CREATE TABLE public.typed OF shape (PRIMARY KEY (id));
SELECT capture_table('u', 'u', 'org', '{pw}'), capture_table('parted', 'p', 'org', '{pw}'), capture_table('typed', 't', 'org', '{pw}');
RESET ROLE;

-- After the owner's DDL and a service's write: the last event, or the write's SQLSTATE. Nothing is kept.
CREATE FUNCTION public.published(ddl text, change text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result text;
BEGIN
    SET LOCAL ROLE boss;
    EXECUTE ddl;
    RESET ROLE;
    result := outcome('app', NULL, change);
    IF result = 'done' THEN
        SELECT stream || ' ' || (data -> 'new')::text INTO result FROM events WHERE tenant = 'a' ORDER BY tenant_offset DESC;
    END IF;
    RAISE SQLSTATE 'T0000';
EXCEPTION WHEN SQLSTATE 'T0000' THEN RETURN result;
END $$;

SELECT is(published(ddl, format($$INSERT INTO %s VALUES ('a', 1, 'open', 'hush')$$, relation)), wanted, why) FROM (VALUES
    ('ALTER TABLE u RENAME pw TO old; ALTER TABLE u ADD pw text', 'u', 'u1 {"v": "open", "id": 1, "pw": null, "org": "a"}',
     'an exclusion follows its column when the name is used again'),
    ('ALTER TABLE u RENAME pw TO x; ALTER TABLE u RENAME v TO pw; ALTER TABLE u RENAME x TO v', 'u',
     'u1 {"id": 1, "pw": "open", "org": "a"}', 'and in a swap'),
    ('ALTER TABLE u RENAME pw TO "a,""b\ {"', 'u', 'u1 {"v": "open", "id": 1, "org": "a"}', 'and to any name'),
    ('ALTER TABLE u RENAME org TO x; ALTER TABLE u RENAME id TO org; ALTER TABLE u RENAME x TO id', 'u',
     'u1 {"v": "open", "id": "a", "org": 1}', 'so do the key and the tenant'),
    ('ALTER TABLE parted RENAME pw TO old; ALTER TABLE parted ADD pw text', 'parted',
     'p1 {"v": "open", "id": 1, "pw": null, "org": "a"}', 'in partitions'),
    ('ALTER TABLE parted RENAME pw TO old; CREATE TABLE public.one PARTITION OF low FOR VALUES FROM (1) TO (2)', 'parted',
     'p1 {"v": "open", "id": 1, "org": "a"}', 'and in later ones'),
    ('ALTER TYPE shape RENAME ATTRIBUTE pw TO old CASCADE', 'typed', 't1 {"v": "open", "id": 1, "org": "a"}', 'in a typed table'),
    ('ALTER VIEW u RENAME pw TO old', 'u', 'u1 {"v": "open", "id": 1, "org": "a"}', 'whatever the command calls the table'),
    ($$RESET ROLE; SET LOCAL session_replication_role = replica; ALTER TABLE u RENAME pw TO old; RESET session_replication_role$$,
     'u', 'u1 {"v": "open", "id": 1, "org": "a"}', 'and in a session that acts as a replica'),
    ($$SET ROLE app; SET CONSTRAINTS ALL DEFERRED; INSERT INTO u VALUES ('a', 2); SET ROLE boss;
       ALTER TABLE u RENAME pw TO old$$, 'u',
     'u1 {"v": "open", "id": 1, "org": "a"}', 'with a change pending')
) v (ddl, relation, wanted, why);

-- The validator's findings on captures after the owner's DDL. Nothing is kept.
CREATE FUNCTION public.reported(ddl text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result text;
BEGIN
    SET LOCAL ROLE boss;
    SET LOCAL client_min_messages = error;
    EXECUTE ddl;
    SELECT string_agg(concat_ws(' ', severity, rule, object), ', ') INTO result FROM validate_tenancy() WHERE rule LIKE 'capture%';
    RAISE SQLSTATE 'T0000';
EXCEPTION WHEN SQLSTATE 'T0000' THEN RETURN result;
END $$;

SELECT is(reported(ddl), wanted, ddl) FROM (VALUES
    ('ALTER TABLE u DROP CONSTRAINT u_pkey, ADD PRIMARY KEY (org, id, v)', 'warning capture_outdated public.u'),
    ($$ALTER TABLE u DROP CONSTRAINT u_pkey, ADD PRIMARY KEY (org, id, v); SELECT capture_table('u', 'u', 'org', '{pw}')$$, NULL),
    ('ALTER TABLE u DROP CONSTRAINT u_pkey, ADD PRIMARY KEY (id)', NULL),
    ('ALTER TABLE u DROP CONSTRAINT u_pkey', 'warning capture_outdated public.u'),
    ('ALTER TABLE u DROP org', 'warning capture_outdated public.u'),
    ('ALTER TABLE parted DROP pw', 'warning capture_outdated public.parted'),
    ('ALTER TABLE u RENAME id TO n', NULL),
    ('DROP TRIGGER eventloom_capture ON parted', 'warning capture_dropped public.parted'),
    ($$DROP TRIGGER eventloom_capture ON parted; SELECT uncapture_table('parted')$$, NULL),
    ('ALTER TABLE parted DETACH PARTITION low', NULL)
) v (ddl, wanted);

-- An erased row cannot take its values to another stream.
SELECT outcome('app', NULL, $$INSERT INTO u VALUES ('a', 2); INSERT INTO parted VALUES ('a', 2)$$) \gset
SELECT erase_stream('a', 'u2', 'asked to'), erase_stream('a', 'p2', 'asked to') \gset
SELECT is(outcome('app', NULL, statement), wanted, statement) FROM (VALUES
    ('UPDATE u SET id = 20', 'LM006'), ($$UPDATE u SET org = 'b'$$, 'LM006'), ('UPDATE parted SET id = 12', 'LM006'),
    ('DELETE FROM parted', 'done')) v (statement, wanted);

-- The manual's way to write without events, on a protected and partitioned table.
SET ROLE boss;
CREATE TABLE public.filled (tenant text, id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE public.filled_rest PARTITION OF filled DEFAULT;
SELECT protect_table('filled'), capture_table('filled', 'f'), create_tenant('paused'), suspend_tenant('paused');
CREATE TEMP TABLE backup AS SELECT * FROM export_tenant('paused');
SELECT import_tenant('restored', 'backup'), grant_tenant('restored', 'boss'), grant_tenant('paused', 'boss');
RESET ROLE;
SELECT is(outcome('boss', NULL, format($$SELECT run_as_owner('filled', 'SELECT eventloom.set_tenant(''%s'');
    ALTER TABLE public.filled DISABLE TRIGGER eventloom_capture; INSERT INTO public.filled (id) VALUES (%s);
    ALTER TABLE public.filled ENABLE TRIGGER eventloom_capture')$$, tenant, id)), '', 'a fill for tenant ' || tenant)
FROM (VALUES ('paused', 1), ('restored', 2)) v (tenant, id);
SELECT is(ARRAY[(SELECT count(*) FROM filled), (SELECT count(*) FROM events WHERE stream LIKE 'f%')], '{2,0}', 'makes rows and no events');

-- A deletion does not need the capture to work.
SET ROLE boss;
CREATE TABLE public.no_secret (tenant text, id int PRIMARY KEY, pw text, org text DEFAULT current_tenant());
CREATE TABLE public.no_key (LIKE no_secret INCLUDING ALL);
CREATE TABLE public.no_tenant (LIKE no_secret INCLUDING ALL);
SELECT create_tenant('leaving');
SELECT protect_table(t), capture_table(t, t::text, 'org', '{pw}') FROM unnest('{no_secret, no_key, no_tenant}'::regclass[]) t;
RESET ROLE;
SELECT outcome('app', 'leaving', format('INSERT INTO %s (id) VALUES (1)', t)) FROM unnest('{no_secret, no_key, no_tenant}'::text[]) t;
SET ROLE boss;
ALTER TABLE no_secret DROP pw;
ALTER TABLE no_key DROP id;
ALTER TABLE no_tenant DROP org;
RESET ROLE;
SELECT is(outcome('app', 'leaving', 'DELETE FROM no_secret'), '42703', 'a capture that lacks a column refuses writes');
SET ROLE boss;
SELECT suspend_tenant('leaving'), decide_retention('leaving', 'delete', 'asked to');
CALL delete_tenant('leaving');
RESET ROLE;
SELECT is_empty('SELECT tenant FROM no_secret UNION SELECT tenant FROM no_key UNION SELECT tenant FROM no_tenant', 'but no deletion');
SELECT is(array_agg(type), '{Bystander}', 'the other tenant is untouched') FROM events WHERE tenant = 'b';
SELECT finish();
