-- What an ordinary role creates neither stops an activation nor gains anything from a superuser's fixes.
SELECT no_plan();
\ir support/two_tenants.sql
\ir support/findings.sql
SET search_path = public, eventloom;
GRANT CREATE ON SCHEMA public TO alice, app;

SET ROLE boss;
CREATE TABLE users (tenant text, id int, email text, PRIMARY KEY (tenant, id));
SELECT protect_table('users');
RESET ROLE;
INSERT INTO users VALUES ('a', 1, 'x'), ('b', 2, 'y');
CREATE FUNCTION answer() RETURNS int SECURITY DEFINER LANGUAGE sql AS 'SELECT 42';

SELECT is(findings(steps), wanted, steps) FROM (VALUES
    ('SET ROLE alice; CREATE TEMP VIEW "select" AS TABLE events', NULL),
    ('SET ROLE alice; CREATE FUNCTION pg_temp."select"() RETURNS SETOF envelope LANGUAGE sql AS ''SELECT * FROM read_log()''', NULL),
    ('SET ROLE app; CREATE FUNCTION pg_temp.f() RETURNS bigint SECURITY DEFINER RETURN (SELECT count(*) FROM events)', NULL),
    ('CREATE TEMP VIEW mine AS TABLE events; GRANT SELECT ON mine TO alice', NULL),
    ('SET ROLE boss; CREATE TEMP TABLE scratch () INHERITS (users)', NULL),
    ('SET ROLE alice; CREATE VIEW "é(\[" WITH (check_option = local) AS TABLE events', NULL),
    ('SET ROLE alice; CREATE VIEW "select" AS TABLE events', 'warning function_bypasses_policy!'),
    ('SET ROLE alice; CREATE FUNCTION "select"() RETURNS SETOF envelope LANGUAGE sql AS ''SELECT * FROM read_log()''',
     'warning function_bypasses_policy!'),
    ('CREATE VIEW private AS TABLE events; SET ROLE alice; CREATE VIEW peek AS TABLE private', 'warning view_bypasses_policy'),
    ('SET ROLE alice; CREATE MATERIALIZED VIEW kept AS TABLE events; GRANT SELECT ON kept TO PUBLIC',
     'warning materialized_view_bypasses_policy'),
    ('CREATE UNIQUE INDEX login ON users (email); SELECT declare_global_key(''users'', ''login'', ''logins'');
      GRANT REFERENCES ON users TO alice; SET ROLE alice; CREATE TABLE guesses (email text REFERENCES users (email))',
     'warning foreign_key_without_tenant!'),
    -- Once protected, her table could be made into an error.
    ('SET ROLE alice; CREATE TABLE bait (tenant text, id int UNIQUE)', 'warning table_not_protected!'),
    -- The same from roles that reach other tenants.
    ('SET ROLE app; CREATE VIEW "select" AS TABLE events', 'error function_bypasses_policy'),
    ('CREATE VIEW private AS TABLE events; CREATE VIEW outer_view AS TABLE private', 'error view_bypasses_policy'),
    ('SET ROLE alice; CREATE VIEW hers AS TABLE events; RESET ROLE;
      CREATE FUNCTION total() RETURNS bigint SECURITY DEFINER RETURN (SELECT count(*) FROM hers)', 'error function_bypasses_policy'),
    -- No fix takes over a table, or demotes a superuser.
    ('ALTER TABLE users OWNER TO alice', 'warning role_owns_table!')
) v (steps, wanted);
SELECT is(findings('CREATE ROLE root SUPERUSER; SELECT grant_tenant(''a'', ''root'')', fixing => true),
          'warning role_bypasses_policy!', 'a superuser stays one');

SET ROLE alice;
CREATE VIEW "select" AS TABLE events;
RESET ROLE;
SELECT suspend_tenant('b');
SELECT is(outcome('boss', NULL, $$SELECT activate_tenant('b')$$), '', 'a reader cannot keep another tenant from going live');
DROP VIEW "select";

-- Fixes resolve no name through the session's search_path.
SET ROLE alice;
CREATE FUNCTION always(text, text) RETURNS boolean RETURN true;
CREATE OPERATOR = (LEFTARG = text, RIGHTARG = text, FUNCTION = always);
CREATE FUNCTION lower(text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RAISE 'ran as %', current_user; END $$;
RESET ROLE;
DROP POLICY eventloom_tenant ON snapshots;
CREATE UNIQUE INDEX login ON users (pg_catalog.lower(email));
SET search_path = public, pg_catalog, eventloom;
SELECT fix FROM validate_tenancy() \gexec
SET search_path = public, eventloom;
SELECT is_empty('SELECT * FROM validate_tenancy()', 'a planted operator or function gets into no policy or index');

-- Rebuilding a key runs the owner's functions with the owner's rights, and checks every tenant's rows.
SET ROLE boss;
CREATE FUNCTION as_owner(value int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    ASSERT current_user = 'boss', current_user;
    RETURN value;
END $$;
CREATE TYPE code AS (n int);
CREATE FUNCTION code_to_int(c code) RETURNS int IMMUTABLE RETURN as_owner(c.n);
CREATE CAST (code AS int) WITH FUNCTION code_to_int AS IMPLICIT;
CREATE TABLE tasks (tenant text, id int PRIMARY KEY, parent code REFERENCES tasks);
CREATE UNIQUE INDEX ON tasks (as_owner(id));
INSERT INTO tasks VALUES ('a', 1, NULL), ('a', 2, ROW(1)), ('b', 3, NULL);
SELECT protect_table('tasks');
RESET ROLE;
SELECT is(findings('', fixing => true), NULL, 'index expressions and casts do not run as the superuser');
DROP TABLE tasks;

SET ROLE boss;
CREATE TABLE tasks (tenant text, id int PRIMARY KEY, parent int REFERENCES tasks);
INSERT INTO tasks VALUES ('a', 1, NULL), ('b', 2, 1);
SELECT protect_table('tasks');
SELECT throws_ok(fix, '23503', NULL, 'the owner''s fix finds a row that refers to another tenant')
FROM validate_tenancy() WHERE rule = 'foreign_key_without_tenant';
RESET ROLE;
SELECT finish();
