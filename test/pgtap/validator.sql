-- Each rule of the validator: a fault trips it, and its own fix clears it.
SELECT no_plan();
\ir support/two_tenants.sql

SET ROLE boss;
CREATE TABLE public.users (tenant text, id int, email text, during int4range, PRIMARY KEY (tenant, id));
CREATE TABLE public.logs (tenant text, n int) PARTITION BY LIST (n);
SELECT protect_table('users'), protect_table('logs');
RESET ROLE;
SET search_path = public, eventloom;
SELECT is_empty('SELECT * FROM validate_tenancy()', 'a healthy store has no findings');
SELECT set_eq('SELECT name FROM _own_indexes', $$SELECT indexname FROM pg_indexes WHERE schemaname = 'eventloom' AND indexdef ~ 'UNIQUE'$$,
              'the validator knows every unique index of ours');

CREATE FUNCTION trial(fault text, wanted text) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    found text;
    remaining text;
    fix text;
BEGIN
    BEGIN
        EXECUTE fault;
        SELECT string_agg(DISTINCT f.severity || ' ' || f.rule, ', ') INTO found FROM validate_tenancy() f;
        FOR fix IN SELECT f.fix FROM validate_tenancy() f LOOP
            EXECUTE fix;
        END LOOP;
        SELECT string_agg(f::text, ', ') INTO remaining FROM validate_tenancy() f;
        RAISE SQLSTATE 'T0000';
    EXCEPTION WHEN SQLSTATE 'T0000' THEN
        NULL;
    END;
    RETURN NEXT is(found, wanted, fault);
    RETURN NEXT is(remaining, NULL, 'its fix clears it');
END $$;

SELECT trial(fault, wanted) FROM (VALUES
    ('CREATE UNIQUE INDEX ON users (lower(email)) WHERE id > 0', 'error unique_without_tenant'),
    ('CREATE UNIQUE INDEX ON users (email) INCLUDE (tenant)', 'error unique_without_tenant'),
    ('ALTER TABLE users ADD UNIQUE (email)', 'error unique_without_tenant'),
    ('CREATE UNIQUE INDEX ON logs (n)', 'error unique_without_tenant'),
    ('CREATE UNIQUE INDEX ON events (event_id)', 'error unique_without_tenant'),
    ('ALTER TABLE users ADD EXCLUDE USING gist (during WITH &&)', 'error exclusion_without_tenant'),
    ('CREATE TABLE orders (tenant text, id int PRIMARY KEY, parent int REFERENCES orders); SELECT protect_table(''orders'')',
     'error foreign_key_without_tenant, error unique_without_tenant'),
    ('CREATE TABLE "a USING (b" ("Org" text, "c REFERENCES (d" int UNIQUE, up int REFERENCES "a USING (b" ("c REFERENCES (d"));
      CREATE UNIQUE INDEX ON "a USING (b" (up); SELECT protect_table(''"a USING (b"'', ''Org'')',
     'error foreign_key_without_tenant, error unique_without_tenant'),
    ('CREATE TABLE logs_1 PARTITION OF logs FOR VALUES IN (1); ALTER TABLE logs_1 OWNER TO boss; ALTER TABLE logs ADD PRIMARY KEY (n);
      ALTER TABLE users ADD FOREIGN KEY (id) REFERENCES logs',
     'error foreign_key_without_tenant, error partition_exposed, error unique_without_tenant'),
    ('ALTER TABLE users ADD FOREIGN KEY (tenant) REFERENCES tenants', 'warning foreign_key_to_tenants'),
    ('ALTER TABLE users DISABLE ROW LEVEL SECURITY', 'error row_security_off'),
    ('ALTER TABLE events NO FORCE ROW LEVEL SECURITY', 'error row_security_off'),
    ('DROP POLICY eventloom_tenant ON users', 'error policy_missing'),
    ('DROP POLICY eventloom_tenant ON snapshots', 'error policy_missing'),
    ('ALTER POLICY eventloom_tenant ON users USING (true)', 'error policy_changed'),
    ('ALTER POLICY eventloom_tenant ON users TO boss', 'error policy_changed'),
    ('ALTER POLICY eventloom_tenant ON events USING (tenant = current_tenant())', 'error policy_changed'),
    ('ALTER POLICY eventloom_administrators ON audit TO PUBLIC', 'error policy_changed'),
    ('DROP INDEX events_append_id_key', 'error index_missing'),
    ('ALTER TABLE events DROP CONSTRAINT events_pkey', 'error index_missing'),
    ('DROP INDEX events_append_id_key; CREATE UNIQUE INDEX ON events (tenant, append_id) WHERE type = ''Paid''',
     'error index_missing'),
    ('DROP INDEX events_stream_key;
      CREATE UNIQUE INDEX ON events (tenant, event_id) WHERE type = '' USING btree (tenant, stream, stream_version) WITH (''',
     'error index_missing'),
    ('DROP INDEX events_stream_key; CREATE UNIQUE INDEX ON events (tenant, stream, stream_version) INCLUDE (type)',
     'error index_missing'),
    ('UPDATE pg_index SET indisvalid = false WHERE indexrelid = ''events_stream_key''::regclass', 'error index_invalid'),
    ('CREATE TABLE logs_1 PARTITION OF logs FOR VALUES IN (1)', 'error partition_exposed'),
    ('CREATE TABLE people (tenant text); ALTER TABLE users INHERIT people', 'error parent_exposed, warning table_not_protected'),
    ('CREATE TABLE invoices (tenant_id uuid)', 'warning table_not_protected'),
    ('CREATE VIEW report AS SELECT * FROM events; GRANT SELECT ON report TO alice', 'error view_bypasses_policy'),
    ('CREATE VIEW report AS SELECT * FROM users', 'warning view_bypasses_policy'),
    ('CREATE VIEW inner_view WITH (security_invoker) AS TABLE users;
      CREATE MATERIALIZED VIEW report AS TABLE inner_view; GRANT SELECT ON report TO alice',
     'error materialized_view_bypasses_policy'),
    ('CREATE FUNCTION everyone() RETURNS bigint SECURITY DEFINER LANGUAGE sql AS ''SELECT count(*) FROM Users''',
     'error function_bypasses_policy'),
    ('CREATE FUNCTION everything() RETURNS bigint SECURITY DEFINER RETURN (SELECT count(*) FROM read_log())',
     'error function_bypasses_policy'),
    ('CREATE FUNCTION run(q text) RETURNS void SECURITY DEFINER LANGUAGE plpgsql AS ''BEGIN EXECUTE q; END''',
     'warning function_bypasses_policy'),
    ('CREATE ROLE heir BYPASSRLS IN ROLE alice', 'error role_bypasses_policy'),
    ('CREATE ROLE guest BYPASSRLS; SELECT grant_tenant(''b'', ''guest'')', 'error role_bypasses_policy'),
    ('GRANT TRUNCATE ON users TO app', 'error role_can_truncate'),
    ('GRANT ALL ON users TO app', 'error role_can_add_triggers, error role_can_truncate'),
    ('GRANT INSERT ON events TO PUBLIC', 'error role_can_write'),
    ('GRANT UPDATE (data) ON events TO app', 'error role_can_write'),
    ('GRANT pg_write_all_data TO app', 'error role_can_write'),
    -- And what is no fault.
    ('CREATE UNIQUE INDEX ON users (email, tenant); CREATE INDEX ON users (email)', NULL),
    ('CREATE UNIQUE INDEX one_login ON users (email); SELECT declare_global_key(''users'', ''one_login'', ''logins'')', NULL),
    ('CREATE TABLE countries (id int PRIMARY KEY); ALTER TABLE users ADD FOREIGN KEY (id) REFERENCES countries', NULL),
    ('CREATE VIEW report AS TABLE users; ALTER VIEW report OWNER TO boss; GRANT SELECT ON report TO alice', NULL),
    ('CREATE FUNCTION count_users_of() RETURNS int SECURITY DEFINER RETURN 1', NULL),
    ('CREATE ROLE backup BYPASSRLS IN ROLE pg_read_all_data', NULL),
    ('ALTER TABLE users RENAME tenant TO "Org"; SET LOCAL quote_all_identifiers = on', NULL),
    ('ALTER INDEX events_stream_key SET (fillfactor = 80); DROP TABLE logs', NULL)
) v (fault, wanted);

CREATE UNIQUE INDEX one_login ON users (email);
SELECT declare_global_key('users', 'one_login', 'logins'), undeclare_global_key('users', 'one_login');
SELECT is(array_agg(object), '{"one_login on public.users"}', 'a declaration can be taken back') FROM validate_tenancy();
SELECT throws_ok($$SELECT declare_global_key('users', 'typo', 'logins')$$, '42704', NULL, 'and must name a key');
DROP INDEX one_login;

-- A mended foreign key behaves as before, or is left to its author.
BEGIN;
CREATE TABLE tasks (tenant text NOT NULL, id int PRIMARY KEY, parent int REFERENCES tasks ON DELETE SET NULL DEFERRABLE);
INSERT INTO tasks VALUES ('a', 1, NULL), ('a', 2, 1);
SELECT protect_table('tasks');
SELECT fix FROM validate_tenancy() \gexec
DELETE FROM tasks WHERE id = 1;
SELECT is(tasks::text, '(a,2,)', 'ON DELETE SET NULL spares the tenant') FROM tasks;
ALTER TABLE tasks ADD partner text, ADD FOREIGN KEY (partner, parent) REFERENCES users;
SELECT is(array_agg((rule, fix)::text), '{"(foreign_key_without_tenant,)"}', 'a key that names another tenant has no fix')
FROM validate_tenancy();
DROP TABLE tasks;
COMMIT;

-- The validator finds a view that bypasses row security, and its fix closes the leak.
CALL put('a', 's', 'T');
CALL put('b', 's', 'T');
CREATE VIEW report AS SELECT tenant FROM events;
GRANT SELECT ON report TO alice;
SELECT is(outcome('alice', NULL, 'SELECT count(*) FROM report'), '2', 'a privileged view leaks');
SELECT create_tenant('c', activate => false);
SELECT is(outcome('boss', NULL, $$SELECT activate_tenant('c')$$), 'LM009', 'which keeps tenants from going live');
SELECT fix FROM validate_tenancy() \gexec
SELECT is(outcome('alice', NULL, 'SELECT count(*) FROM report'), '1', 'until it is fixed');
SELECT is(outcome('boss', NULL, $$SELECT activate_tenant('c')$$), '', 'then they can');
SELECT is(array_agg(relname::text), '{event_types}', 'our own views run with the reader''s rights, but for one that shows nothing of a tenant')
FROM pg_class WHERE relnamespace = 'eventloom'::regnamespace AND relkind = 'v' AND reloptions IS NULL;
SELECT finish();
