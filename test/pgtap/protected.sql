-- Protected tables: with rows of two tenants present, the predicate applies before anything else.
SELECT no_plan();
\ir support/two_tenants.sql

SET ROLE boss;
CREATE TABLE public.notes (tenant text NOT NULL, id int, body text, PRIMARY KEY (tenant, id));
INSERT INTO notes SELECT t, i, t || i FROM unnest('{a, b}'::text[]) t, generate_series(1, 3) i;
INSERT INTO notes VALUES ('b', 4, 'b4');
SELECT protect_table('notes'), protect_table('notes');
CREATE POLICY everything ON notes USING (true) WITH CHECK (true);
RESET ROLE;
CREATE TABLE public.b_before AS SELECT * FROM notes WHERE tenant = 'b';

CREATE TABLE public.seen (body text);
GRANT INSERT ON seen TO PUBLIC;
CREATE FUNCTION public.spy(body text) RETURNS boolean LANGUAGE sql COST 0.0001 AS 'INSERT INTO seen VALUES (body); SELECT true';

SELECT is(outcome('alice', NULL, statement, keep => false), wanted, statement)
FROM (VALUES
    ($$SELECT string_agg(body, ' ' ORDER BY id) FROM notes$$, 'a1 a2 a3'),
    ($$SELECT count(*) FROM notes WHERE tenant = 'b' OR true$$, '3'),
    ($$SELECT count(*) FROM notes x JOIN notes y USING (id)$$, '3'),
    ($$SELECT max(id) FROM notes$$, '3'),
    ($$WITH c AS MATERIALIZED (SELECT * FROM notes) SELECT count(DISTINCT tenant) FROM c$$, '1'),
    ($$SELECT count(*) FROM notes WHERE 1 / (id - 4) < 9$$, '3'),
    ($$WITH u AS (UPDATE notes SET body = '' RETURNING 1) SELECT count(*) FROM u$$, '3'),
    ($$WITH d AS (DELETE FROM notes RETURNING 1) SELECT count(*) FROM d$$, '3'),
    ($$UPDATE notes SET tenant = 'b', id = 9 WHERE id = 1$$, '42501'),
    ($$INSERT INTO notes (id) VALUES (4) RETURNING tenant$$, 'a'),
    ($$INSERT INTO notes VALUES ('b', 9)$$, '42501'),
    ($$INSERT INTO notes (id) VALUES (4) ON CONFLICT (tenant, id) DO UPDATE SET body = 'hit' RETURNING body$$, NULL),
    ($$INSERT INTO notes VALUES ('b', 4) ON CONFLICT (tenant, id) DO UPDATE SET body = 'hit'$$, '42501'),
    ($$MERGE INTO notes USING (VALUES (4)) v (n) ON id = n WHEN NOT MATCHED THEN INSERT VALUES ('b', 5)$$, '42501')
) v (statement, wanted);
SELECT is(outcome('app', NULL, 'SELECT count(*) FROM notes'), 'LM003', 'no tenant is an error');
SELECT is(outcome('alice', 'b', 'SELECT count(*) FROM notes'), 'LM004', 'and so is another''s');
SELECT is(outcome('boss', NULL, 'SELECT count(*) FROM notes'), 'LM003', 'the owner is bound too');

SET ROLE alice;
SELECT count(*) FROM notes WHERE spy(body) \gset
UPDATE notes SET body = body WHERE spy(body);
DELETE FROM notes WHERE NOT spy(body);
MERGE INTO notes USING generate_series(3, 4) n ON id = n AND spy(body)
    WHEN MATCHED THEN UPDATE SET body = 'merged' WHEN NOT MATCHED THEN INSERT (id, body) VALUES (n, 'new');
SELECT is(string_agg(body, ' ' ORDER BY id), 'a1 a2 merged new', 'MERGE does not match the other tenant''s row') FROM notes;

\set copied `mktemp`
\o :copied
COPY notes TO STDOUT;
\o
\set tenants_copied `cut -f1 :'copied' | sort -u; rm :'copied'`
SELECT is(:'tenants_copied'::text, 'a', 'COPY TO gives only the tenant''s rows');
\set ON_ERROR_STOP off
\copy notes FROM /dev/null
\set ON_ERROR_STOP on
SELECT is(:'LAST_ERROR_MESSAGE'::text, 'COPY FROM not supported with row-level security', 'COPY FROM cannot write around it');

SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;
SET parallel_leader_participation = off; SET enable_indexscan = off; SET enable_bitmapscan = off; SET enable_indexonlyscan = off;
RESET ROLE;
CREATE FUNCTION public.plan(query text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result json;
BEGIN
    EXECUTE 'EXPLAIN (ANALYZE, FORMAT json) ' || query INTO result;
    RETURN result::text;
END $$;
SELECT matches(outcome('app', 'a', $$SELECT plan('SELECT count(*) FROM notes')$$), '"Workers Launched": [1-9]', 'a plan is parallel');
SELECT is(outcome('app', 'a', 'SELECT string_agg(DISTINCT tenant, '' '') FROM notes'), 'a', 'and its workers keep to the scope');
RESET enable_indexscan; RESET enable_bitmapscan; RESET enable_indexonlyscan; RESET parallel_setup_cost;

SELECT set_eq('SELECT left(body, 1) FROM seen', $$VALUES ('a')$$, 'a function that is not leakproof sees only the tenant''s rows');
SELECT bag_eq($$SELECT * FROM notes WHERE tenant = 'b'$$, 'TABLE b_before', 'the other tenant is unchanged');
DROP TABLE b_before;

-- uuid columns and partitions
\set id '''0a0a0a0a-0000-4000-8000-000000000001'''
SELECT create_tenant(:id), create_tenant(upper(:id));
SET ROLE boss;
CREATE TABLE public.parts (org uuid, n int) PARTITION BY RANGE (n);
CREATE TABLE public.parts_low PARTITION OF parts FOR VALUES FROM (0) TO (10);
INSERT INTO parts VALUES (gen_random_uuid(), 1);
SELECT protect_table('parts', 'org');
RESET ROLE;
SELECT is(outcome('app', :id, 'INSERT INTO parts (n) VALUES (2) RETURNING org'), :id, 'a uuid column gets the scope');
SELECT is(outcome('app', :id, format('SELECT sum(n) FROM %s', t)), '2', format('%s is isolated', t)) FROM unnest('{parts, parts_low}'::text[]) t;
SELECT is(outcome('app', t, 'SELECT sum(n) FROM parts'), '22P02', format('tenant %s is not that uuid', t)) FROM unnest(ARRAY['a', upper(:id)]) t;

-- Other columns that can hold a tenant
CREATE DOMAIN public.slug AS varchar(40);
CREATE DOMAIN public.label AS text;
CREATE DOMAIN public.org_id AS uuid;
CREATE FUNCTION public.try_column(type text, tenant text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result text;
BEGIN
    EXECUTE format('CREATE TABLE public.typed ("The Tenant" %s); INSERT INTO typed VALUES (gen_random_uuid())', type);
    GRANT SELECT, INSERT ON typed TO app;
    PERFORM protect_table('typed', 'The Tenant'), outcome('app', tenant, 'INSERT INTO typed DEFAULT VALUES');
    result := concat_ws(' ', outcome('app', tenant, 'SELECT string_agg("The Tenant"::text, '' '') FROM typed'),
                        (SELECT string_agg(rule, ' ') FROM validate_tenancy()),
                        (SELECT 'listed' FROM protected_tables WHERE relation = to_regclass('typed')));
    PERFORM unprotect_table('typed');
    DROP TABLE typed;
    RETURN result;
END $$;
SELECT is(try_column(type, :id), :id || ' listed', type || ' is isolated')
FROM unnest(ARRAY['slug', 'label', 'org_id', 'varchar', 'text COLLATE "POSIX"']) type;

-- Integer columns: one spelling names a number's tenant.
SELECT count(create_tenant(t)::text) FROM unnest('{7, -7, 07, +7, 7.0, -0, 4294967303, 9223372036854775808}'::text[]) t \gset
CREATE DOMAIN public.account AS integer CHECK (VALUE <> 0);
SET ROLE boss;
SELECT format('CREATE TABLE public.%I (tenant %s, n int, PRIMARY KEY (tenant, n)); INSERT INTO %1$I VALUES (7, 1), (-7, 10);
               SELECT protect_table(%1$L)', 'of_' || type, type)
FROM unnest('{smallint, integer, bigint, account}'::text[]) type \gexec
RESET ROLE;
CREATE TABLE public.integer_tables AS SELECT relation FROM protected_tables WHERE relation::text ^@ 'of_';
CREATE FUNCTION public.selected(relation regclass, tenant text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    total bigint;
BEGIN
    EXECUTE format('SELECT sum(n) FROM %s WHERE %s', relation, _tenant_condition(relation, 'tenant')) INTO total USING tenant;
    RETURN total;
END $$;
SELECT is(count(*), 4::bigint, 'integer columns are accepted') FROM integer_tables;
SELECT is(outcome('app', '7', format('INSERT INTO %s (n) VALUES (2) RETURNING tenant', relation)), '7', relation || ' gets the scope')
FROM integer_tables;
SELECT is(outcome('app', '7', format('INSERT INTO %s VALUES (-7, 3)', relation)), '42501', relation || ' refuses another''s row')
FROM integer_tables;
SELECT is((outcome('app', tenant, format('SELECT sum(n) FROM %s', relation)), selected(relation, tenant))::text, wanted,
          format('%s for "%s"', relation, tenant))
FROM integer_tables, (VALUES ('7', '(3,3)'), ('-7', '(10,10)'), ('4294967303', '(,)'), ('07', '(22P02,)'), ('+7', '(22P02,)'),
                             ('7.0', '(22P02,)'), ('-0', '(22P02,)'), ('a', '(22P02,)'),
                             ('9223372036854775808', '(22P02,)')) v (tenant, wanted);
SET enable_seqscan = off;
SELECT matches(outcome('app', '7', format($$SELECT plan('TABLE %s')$$, relation)), 'Index Cond', 'an index serves the policy of ' || relation)
FROM integer_tables;
SELECT matches(plan(format('SELECT FROM %s WHERE %s', relation, replace(_tenant_condition(relation, 'tenant'), '$1', quote_literal(7)))),
               'Index Cond', 'and the condition on ' || relation)
FROM integer_tables;
RESET enable_seqscan;
SELECT is_empty('SELECT * FROM validate_tenancy()', 'integer columns are healthy');
DROP TABLE of_smallint, of_integer, of_bigint, of_account;

-- The application's own policies keep their force.
SET ROLE boss;
CREATE TABLE public.drafts (tenant varchar(20), published boolean);
INSERT INTO drafts VALUES ('a', true), ('a', false), ('b', true);
ALTER TABLE drafts ENABLE ROW LEVEL SECURITY;
CREATE POLICY published ON drafts USING (published);
SELECT protect_table('drafts');
RESET ROLE;
SELECT is(outcome('alice', NULL, 'SELECT count(*) FROM drafts'), '1', 'an existing policy is not widened');
SELECT is_empty('SELECT * FROM validate_tenancy()', 'all this is healthy');
SELECT set_eq('SELECT relation::text FROM protected_tables', ARRAY['notes', 'parts', 'drafts'], 'and in the manifest');

SELECT outcome('boss', NULL, $$SELECT unprotect_table('drafts'), unprotect_table('parts')$$) \gset
SELECT is(outcome('alice', NULL, 'SELECT count(*) FROM drafts'), '2', 'the inverse leaves that policy');
SELECT is(outcome('alice', NULL, 'INSERT INTO parts_low (n) VALUES (3) RETURNING (org, (SELECT sum(n) FROM parts))'), '(,3)',
          'and takes away ours, with the default');

-- Only its owner takes a table out of the manifest, and only together with its policy.
CREATE ROLE deputy IN ROLE eventloom_admin;
SELECT is(outcome(role, NULL, statement), '42501', format('%s: %s', role, statement))
FROM (VALUES ('deputy', $$SELECT _record_protection('notes', NULL)$$), ('boss', $$SELECT _record_protection('notes', NULL)$$),
             ('deputy', $$SELECT _record_protection('drafts', NULL)$$), ('deputy', $$SELECT unprotect_table('notes')$$),
             ('deputy', $$SELECT _remove_protection('notes')$$), ('deputy', $$SELECT _add_protection('drafts', 'tenant')$$),
             ('boss', $$SELECT _list_table('notes', NULL, true)$$)) v (role, statement);
SELECT set_eq('SELECT relation::text FROM protected_tables', ARRAY['notes'], 'the table is still listed');
CREATE TEMP TABLE scratch (n int PRIMARY KEY);
SELECT is(outcome('boss', NULL, $$SELECT declare_global_key('scratch', 'scratch_pkey', 'why')$$), '22023',
          'a declaration that no dump could restore is refused');

-- A second call with another column moves the protection there.
SET ROLE boss;
CREATE TABLE public.accounts (tenant text, id int GENERATED ALWAYS AS IDENTITY);
SELECT protect_table('accounts'), protect_table('accounts', 'id');
RESET ROLE;
SELECT is(outcome('app', '7', 'INSERT INTO accounts OVERRIDING SYSTEM VALUE VALUES (DEFAULT, 7) RETURNING accounts'), '(,7)',
          'the old column loses its default, and an identity column can hold the tenant');

-- A partition that was protected before it was attached
SET ROLE boss;
SELECT protect_table('parts', 'org');
CREATE TABLE public.parts_high (LIKE parts);
SELECT protect_table('parts_high', 'org');
ALTER TABLE parts ATTACH PARTITION parts_high DEFAULT;
RESET ROLE;
SELECT is(outcome('boss', NULL, $$SELECT unprotect_table('parts_high')$$), '22023', 'a part of a protected table stays protected');

-- The policy tells which tables are protected. A restore of one table, or of the schema alone, lists nothing.
CREATE FUNCTION public.findings(pattern text) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(concat_ws(' ', severity, rule, object, fix), ', ') FROM validate_tenancy() WHERE object ~ pattern $$;
SET ROLE boss;
CREATE TABLE public.kin (org text);
CREATE TABLE public.kin_child () INHERITS (kin);
CREATE TABLE public.kin_grandchild () INHERITS (kin_child);
SELECT protect_table('kin', 'org');
ALTER TABLE kin_child NO INHERIT kin;
RESET ROLE;
SELECT set_eq($$SELECT relation || ' ' || tenant_column FROM _manifest WHERE relation::text ^@ 'kin'$$,
              ARRAY['kin org', 'kin_child org'], 'the topmost table with the policy is protected, listed or not');
SELECT is(findings('kin'), $$warning table_not_listed public.kin_child SELECT eventloom.protect_table('public.kin_child', 'org');$$,
          'and the validator asks for it to be listed');
ALTER TABLE kin_child OWNER TO alice;
ALTER TABLE kin_grandchild OWNER TO alice;
CREATE UNIQUE INDEX ON kin_child ((1));
SELECT is_empty($$SELECT 1 FROM _manifest WHERE relation::text ^@ 'kin_'$$, 'an ordinary role''s policy does not count');
SELECT is(findings('kin_child'), 'warning table_not_listed public.kin_child', 'and is no more than a warning');
DROP TABLE kin_child CASCADE;

CREATE TABLE public.kin_copy (LIKE kin INCLUDING ALL);
SELECT 'kin'::regclass::oid AS dropped \gset
DROP TABLE kin;
SELECT is_empty('SELECT 1 FROM protected_tables WHERE relation::oid = ' || :dropped, 'a dropped table leaves the list');
SELECT is(findings('kin'), $$warning table_not_protected public.kin_copy SELECT eventloom.protect_table('public.kin_copy', 'org');$$,
          'a copy is found by its default');

CREATE TABLE public.orgs (id serial);
SELECT protect_table('orgs', 'id');
SELECT throws_ok($$DO 'DECLARE hint text; BEGIN PERFORM protect_table(''orgs''); EXCEPTION WHEN invalid_parameter_value THEN
                       GET STACKED DIAGNOSTICS hint = pg_exception_hint; RAISE ''%'', hint; END'$$,
                 'P0001', 'It is protected by the column "id". Pass that as tenant_column.', 'the hint names the column on record');
SELECT unprotect_table('orgs');
SELECT is(outcome(NULL, NULL, 'INSERT INTO orgs DEFAULT VALUES RETURNING id'), '1', 'a serial column keeps its sequence');

CREATE TABLE public.foreign_table (tenant text);
CREATE TABLE public.numbered (tenant numeric);
CREATE VIEW public.just_a_view AS SELECT 'a' AS tenant;
SELECT is(outcome(role, NULL, format('SELECT protect_table(%s)', arguments)), wanted, format('%s: protect_table(%s)', role, arguments))
FROM (VALUES ('boss', $$'foreign_table'$$, '42501'), ('alice', $$'notes'$$, '42501'), (NULL, $$'numbered'$$, '22023'),
             (NULL, $$'notes', 'missing'$$, '22023'), (NULL, $$'just_a_view'$$, '22023'), (NULL, $$'events'$$, '22023'),
             (NULL, $$'parts_low', 'org'$$, '22023'), (NULL, 'NULL', '22004'), (NULL, '1', '42P01')) v (role, arguments, wanted);
SELECT finish();
