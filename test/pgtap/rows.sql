-- A tenant's rows are read, cleared and written back whole, with their owner's rights and no more.
\ir support/two_tenants.sql
SELECT no_plan();
SELECT create_tenant('7'), create_tenant('00000000-0000-0000-0000-000000000007');

CREATE FUNCTION public.lines(tenant text, t regclass) RETURNS text[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT line FROM eventloom._row_tables r, eventloom._read_rows(tenant, t, r.columns) line
                 WHERE r.relation = t ORDER BY line COLLATE "C")
$$;
CREATE FUNCTION public.store(tenant text, t regclass, lines text[]) RETURNS bigint LANGUAGE sql AS $$
    SELECT eventloom._write_rows(tenant, t, r.columns, lines) FROM eventloom._row_tables r WHERE r.relation = t
$$;

-- Values, under settings that change their text.
SET ROLE boss;
CREATE TYPE public.mood AS ENUM ('sad', 'so, "so"');
CREATE TABLE public.kinds (
    tenant text, gone int, id int GENERATED ALWAYS AS IDENTITY, twice int GENERATED ALWAYS AS (id * 2) STORED, f float8, r real,
    d date, ts timestamptz, i interval, m money, b bytea, a text[], j json, x xml, e mood, c regclass, "Odd ""name""" char(3));
ALTER TABLE kinds DROP gone;
CREATE TABLE public.mirror (
    "Odd ""name""" char(3), c regclass, e mood, x xml, j json, a text[], b bytea, m money, i interval, ts timestamptz, d date,
    r real, f float8, id int GENERATED ALWAYS AS IDENTITY, twice int GENERATED ALWAYS AS (id * 2) STORED, tenant text);
SELECT protect_table('kinds'), protect_table('mirror');
CREATE POLICY hides ON kinds AS RESTRICTIVE USING (false);
CREATE POLICY hides ON mirror AS RESTRICTIVE USING (false);
RESET ROLE;
INSERT INTO kinds (tenant) VALUES ('b'), ('a');
INSERT INTO kinds VALUES ('a', DEFAULT, DEFAULT, 0.1::float8 + 0.2, 1 / 3.0, '2001-02-03', '1883-02-03 04:05:06.789012+00',
    '-1 day -2 hours', 1234.56, '\x005c22', ARRAY[NULL, 'NULL', '', E'a"\\,\n'], '{"a":  1, "a": 2}', 'text <b/>', 'so, "so"', 'kinds', '');
SELECT lines('a', 'kinds') AS plain \gset
SET extra_float_digits = -5; SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard; SET TimeZone = 'Asia/Kolkata';
SET bytea_output = escape; SET quote_all_identifiers = on;
SELECT is(lines('a', 'kinds'), :'plain', 'no setting changes the text of rows');
SELECT is((SELECT count(DISTINCT (columns, shape)) FROM _row_tables), 1::bigint, 'the order of columns is no part of a shape');
SET array_nulls = off; SET xmloption = document;
SELECT is(store('a', 'mirror', lines('a', 'kinds')), 2::bigint, 'the owner''s policies neither hide nor refuse a row');
RESET ALL;
SET search_path = eventloom, public;
SET client_min_messages = error;
SELECT set_eq('SELECT to_jsonb(mirror) || jsonb_build_object(''j'', j::text) FROM mirror',
              'SELECT to_jsonb(k) || jsonb_build_object(''j'', j::text) FROM kinds k WHERE tenant = ''a''', 'every value arrives');
SELECT is(_clear_rows('a', 'kinds'), 2::bigint, 'nor keep one from being cleared');
SELECT results_eq('SELECT tenant FROM kinds', $$VALUES ('b')$$, 'which leaves the other tenant');

-- Tenant columns, in a superuser's tables.
CREATE DOMAIN public.code AS varchar(40);
CREATE TABLE public.by_uuid (org uuid);
CREATE TABLE public.by_number (org smallint);
CREATE TABLE public.by_domain (org code);
SELECT protect_table(t, 'org') FROM unnest('{by_uuid, by_number, by_domain}'::regclass[]) t;
SELECT is(ARRAY[store(own, t, ARRAY['(' || own || ')'])::text, store(other, t, ARRAY['(' || other || ')'])::text,
                outcome(NULL, NULL, format('SELECT store(%L, %L, %L)', own, t, ARRAY['(' || other || ')'])),
                outcome(NULL, NULL, format('SELECT store(%L, %L, %L)', own, t, ARRAY['()'])),
                lines(own, t)::text, lines('b', t)::text, _clear_rows('b', t)::text, _clear_rows(own, t)::text, lines(other, t)::text],
          ARRAY['1', '1', 'LM004', 'LM004', '{(' || own || ')}', '{}', '0', '1', '{(' || other || ')}'], 'one tenant only in ' || t)
FROM (VALUES ('by_uuid'::regclass, '00000000-0000-0000-0000-000000000007', '00000000-0000-0000-0000-000000000008'),
             ('by_number', '7', '8'), ('by_domain', 'a', 'A')) v (t, own, other);

-- Partitions and children.
SET ROLE boss;
CREATE TABLE public.parts (tenant text, n int) PARTITION BY LIST (n);
CREATE TABLE public.part_1 PARTITION OF parts FOR VALUES IN (1);
CREATE TABLE public.part_2 (n int, tenant text);
ALTER TABLE parts ATTACH PARTITION part_2 DEFAULT;
CREATE TABLE public.elder (tenant text, n int);
CREATE TABLE public.heir (more int) INHERITS (elder);
SELECT protect_table('parts'), protect_table('elder');
RESET ROLE;
SELECT set_eq($$SELECT name FROM _row_tables WHERE name ~ 'part|elder|heir'$$, '{public.parts, public.elder, public.heir}'::text[],
              'a child is a table of its own, and a partition is not');
SELECT store('a', 'parts', '{"(1,a)", "(2,a)"}'), store('a', 'elder', '{"(1,a)"}'), store('a', 'heir', '{"(9,2,a)"}');
SELECT is(lines('a', 'parts') || lines('a', 'elder'), '{"(1,a)", "(2,a)", "(1,a)"}', 'partitions are read, and children are not');
SELECT is(ARRAY[_clear_rows('a', 'parts'), _clear_rows('a', 'elder'), _clear_rows('a', 'heir')], '{2, 1, 1}', 'and so cleared');
ALTER TABLE parts OWNER TO CURRENT_USER;
SELECT throws_ok($$SELECT store('a', 'parts', '{"(1,a)"}')$$, 'LM009', NULL, 'a partition''s code does not get a superuser''s rights');
ALTER TABLE parts OWNER TO boss;

-- The owner's code.
SET ROLE boss;
CREATE FUNCTION public.as_boss(n int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS
    $$ BEGIN IF current_user <> 'boss' THEN RAISE 'ran as %', current_user; END IF; RETURN n; END $$;
CREATE DOMAIN public.checked AS int CHECK (public.as_boss(VALUE) > 0);
CREATE TABLE public.coded (tenant text, n checked PRIMARY KEY CHECK (as_boss(n) > 0), g int GENERATED ALWAYS AS (as_boss(n)) STORED);
CREATE INDEX ON coded (as_boss(n)) WHERE n > as_boss(0);
CREATE TABLE public.seen (tenant text, what text);
CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO seen (what) SELECT concat_ws(' ', TG_NAME, TG_OP, current_user, count(*)) FROM coded;
    RETURN NULL;
END $$;
CREATE TRIGGER ordinary AFTER INSERT OR DELETE ON coded FOR EACH ROW EXECUTE FUNCTION note();
CREATE TRIGGER always AFTER INSERT OR DELETE ON coded FOR EACH ROW EXECUTE FUNCTION note();
CREATE RULE swallow AS ON INSERT TO coded DO INSTEAD NOTHING;
SELECT protect_table('coded'), protect_table('seen'), capture_table('coded', 'coded-', 'tenant');
RESET ROLE;
SELECT store('b', 'coded', '{"(5,b)"}');
ALTER TABLE coded ENABLE ALWAYS TRIGGER always;
UPDATE tenants SET state = 'moved' WHERE tenant = 'a';
SELECT is(ARRAY[store('a', 'coded', '{"(1,a)"}'), cardinality(lines('a', 'coded')), _clear_rows('a', 'coded')], '{1, 1, 1}',
          'checks, indexes and generated columns run as the owner, in a fenced copy too');
SELECT results_eq('SELECT what FROM seen ORDER BY 1', $$VALUES ('always DELETE boss 0'), ('always INSERT boss 1')$$,
                  'only ALWAYS triggers fire, as the owner, and see one tenant');
UPDATE tenants SET state = 'active' WHERE tenant = 'a';
SET CONSTRAINTS ALL IMMEDIATE;
SELECT is_empty('TABLE events', 'nothing is captured');
SELECT is(current_setting('session_replication_role'), 'origin', 'the session is left as it was');

CREATE FUNCTION public.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$;
CREATE TRIGGER refuse BEFORE INSERT OR DELETE ON seen FOR EACH ROW EXECUTE FUNCTION refuse();
ALTER TABLE seen ENABLE REPLICA TRIGGER refuse;
ALTER TABLE coded ENABLE ALWAYS RULE swallow;
CREATE TRIGGER borrowed AFTER INSERT ON by_domain EXECUTE FUNCTION note();
ALTER TABLE by_domain ENABLE ALWAYS TRIGGER borrowed;
CREATE TABLE public.unprotected (tenant text);
GRANT EXECUTE ON FUNCTION _read_rows, _skip_values TO boss;
SELECT is(outcome(role, NULL, 'SELECT ' || call), wanted, call) FROM (VALUES
    (NULL, $$store('a', 'seen', '{"(a,x)"}')$$, 'LM009'),
    (NULL, $$_clear_rows('a', 'seen')$$, 'LM009'),
    (NULL, $$store('a', 'coded', '{"(1,a)"}')$$, 'LM009'),
    (NULL, $$store('a', 'by_domain', '{(a)}')$$, 'LM009'),
    (NULL, $$store('a', 'elder', '{"(1,a,2)"}')$$, '22P02'),
    (NULL, $$store('a', 'elder', '{NULL}')$$, '22004'),
    (NULL, $$store('a', 'elder', '{}')$$, '0'),
    (NULL, $$_read_rows('a', 'elder', '{ctid}')$$, '42703'),
    (NULL, $$_read_rows('a', 'elder', '{}')$$, '22023'),
    (NULL, $$_clear_rows('a', 'unprotected')$$, '55000'),
    (NULL, $$_clear_rows(NULL, 'elder')$$, '22004'),
    (NULL, $$_advance_sequence('elder', 1)$$, '42809'),
    ('boss', $$_skip_values('kinds_id_seq', 1)$$, '42501'),
    ('boss', $$_read_rows('a', 'elder', '{n}')$$, '42501')) v (role, call, wanted);

-- Our own tables.
CALL put('a', 's', 'One', 'Two');
CALL put('b', 's', 'Other');
SELECT array_agg(attname) AS columns FROM pg_attribute WHERE attrelid = 'events'::regclass AND attnum > 0 \gset
SELECT ARRAY(SELECT _read_rows('a', 'events', :'columns')) AS log \gset
CREATE TEMP TABLE before AS TABLE events;
SELECT is(ARRAY[_clear_rows('a', 'events'), _write_rows('a', 'events', :'columns', :'log')], '{2, 2}', 'events are cleared and written');
SELECT set_eq('TABLE events', 'TABLE before', 'as they were');

-- The constraints that triggers enforce.
CREATE ROLE librarian;
CREATE TABLE public.countries (code varchar(2) COLLATE "C" PRIMARY KEY);
INSERT INTO countries VALUES ('fr');
ALTER TABLE countries OWNER TO librarian;
GRANT REFERENCES ON countries TO boss;
SET ROLE boss;
CREATE TABLE public.teams (tenant text, id bigint, PRIMARY KEY (tenant, id)) PARTITION BY HASH (id);
CREATE TABLE public.teams_0 PARTITION OF teams FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE public.teams_1 PARTITION OF teams FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE public.people (
    tenant text, team int, country text COLLATE "POSIX" CONSTRAINT lives REFERENCES countries, coach int,
    badge int CONSTRAINT badge UNIQUE DEFERRABLE, shift int, CONSTRAINT plays FOREIGN KEY (tenant, team) REFERENCES teams,
    CONSTRAINT shifts EXCLUDE USING gist (int4range(shift, shift + 2) WITH &&) WHERE (shift > 0) DEFERRABLE);
CREATE TABLE public.captains (tenant text, team int, CONSTRAINT leads FOREIGN KEY (tenant, team) REFERENCES teams MATCH FULL);
ALTER TABLE people ADD FOREIGN KEY (tenant, coach) REFERENCES teams NOT VALID;
SELECT protect_table('teams'), protect_table('people'), protect_table('captains');
RESET ROLE;
INSERT INTO teams VALUES ('a', 1), ('a', 2), ('a', 3), ('b', 4);
SELECT _write_rows('b', 'people', '{tenant, team, badge, shift}', '{"(b,99,1,10)"}');
CREATE FUNCTION public.broken(t regclass, columns name[], VARIADIC lines text[]) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    key text;
BEGIN
    PERFORM _write_rows('a', t, '{tenant}' || columns, lines);
    PERFORM _check_references('a');
    RAISE SQLSTATE 'T0000';
EXCEPTION WHEN SQLSTATE 'T0000' THEN RETURN 'none';
WHEN integrity_constraint_violation THEN
    GET STACKED DIAGNOSTICS key = CONSTRAINT_NAME;
    RETURN SQLSTATE || ' ' || key;
END $$;
SELECT is(got, wanted, what) FROM (VALUES
    (broken('people', '{team, country, coach, badge, shift}', '(a,1,fr,77,2,12)', '(a,2,,,,)', '(a,3,,,,)', '(a,,,,,)'), 'none',
     'NULLs, NOT VALID keys and another tenant''s faults pass'),
    (broken('people', '{team}', '(a,4)'), '23503 plays', 'a missing row is found'),
    (broken('people', '{country}', '(a,xx)'), '23503 lives', 'in another owner''s shared table too'),
    (broken('captains', '{team}', '(a,)'), '23503 leads', 'MATCH FULL allows no partial NULL'),
    (broken('people', '{badge}', '(a,1)'), '23505 badge', 'a deferrable key collides with another tenant''s row'),
    (broken('people', '{shift}', '(a,11)'), '23P01 shifts', 'so does an exclusion')) v (got, wanted, what);

-- Sequences.
CREATE SEQUENCE public.odd START 3 INCREMENT 10 MAXVALUE 1000;
CREATE SEQUENCE public.down INCREMENT -3;
CREATE SEQUENCE public.wide MINVALUE -9223372036854775808 INCREMENT 2;
CREATE SEQUENCE public.cached CACHE 50;
CREATE FUNCTION public.next_after(s regclass, past bigint) RETURNS bigint LANGUAGE sql AS
    'SELECT eventloom._advance_sequence(s, past); SELECT nextval(s)';
SELECT is(ARRAY[next_after('odd', 3), next_after('odd', 5), next_after('odd', 47), next_after('odd', 63), next_after('odd', 1001),
                next_after('down', -9), next_after('down', -2), next_after('wide', 9223372036854775801),
                nextval('cached'), next_after('cached', 20)],
          '{13, 23, 53, 73, 83, -10, -13, 9223372036854775802, 1, 51}', 'a sequence moves on in its own steps, and never back');
SET ROLE boss;
CREATE TABLE public.numbered (tenant text, id serial PRIMARY KEY, line int GENERATED ALWAYS AS IDENTITY (MAXVALUE 100),
                              label text DEFAULT 'n' || nextval('odd'), UNIQUE (tenant, line));
SELECT protect_table('numbered');
RESET ROLE;
SELECT set_eq($$SELECT column_name::text, sequence::text, global FROM _row_sequences WHERE name = 'public.numbered'$$,
              $$VALUES ('id', 'numbered_id_seq', true), ('line', 'numbered_line_seq', false), ('label', 'odd', false)$$,
              'defaults and identities name their sequences');
SELECT store('a', 'numbered', '{"(40,x,7,a)", "(41,x,500,a)"}'), store('b', 'numbered', '{"(90,x,90,b)"}');
SELECT _advance_sequences('a');
SELECT is(ARRAY[nextval('numbered_id_seq'), nextval('numbered_line_seq')], '{42, 8}', 'they pass the tenant''s keys that are in their range');

SELECT * FROM finish();
