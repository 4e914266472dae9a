-- Every table is in the registry, and one row there is all that a new table needs.
\ir support/two_tenants.sql
SELECT no_plan();

CREATE VIEW public.unregistered AS
SELECT c.relname FROM pg_class c
WHERE c.relnamespace = 'eventloom'::regnamespace AND c.relkind IN ('r', 'p')
  AND c.oid NOT IN (SELECT relation FROM eventloom._tables);

SELECT is_empty('TABLE unregistered', 'every table is in the registry');
SELECT is_empty($$SELECT name FROM _tables WHERE relation <> ALL (
                      (SELECT extconfig FROM pg_extension WHERE extname = 'eventloom')::oid[])$$, 'and is dumped');
SELECT is_empty($$SELECT name FROM _tables t JOIN pg_attribute a ON a.attrelid = t.relation
                  WHERE a.attname = 'tenant' AND t.kind = 'shared'$$, 'none that names a tenant lacks a policy');
SELECT is_empty($$SELECT name FROM _tables WHERE kind IN ('events', 'scoped') AND NOT deleted$$,
                'all of a tenant''s data is deleted with it');

CREATE TABLE eventloom.notes (tenant text COLLATE "C", id integer, gone integer, body jsonb NOT NULL, PRIMARY KEY (tenant, id));
ALTER TABLE eventloom.notes DROP gone;
SELECT results_eq('TABLE unregistered', $$VALUES ('notes'::name)$$, 'a new table is noticed');

DO $$ BEGIN
    EXECUTE 'CREATE OR REPLACE VIEW eventloom._tables WITH (security_invoker) AS ' || rtrim(pg_get_viewdef('_tables'), ';')
        || $row$ UNION ALL SELECT 'eventloom.notes', 'notes', 'scoped', '(tenant, id)', true, 'note', 99, false$row$;
END $$;
SELECT set_eq($$SELECT rule FROM validate_tenancy() WHERE object = 'eventloom.notes'$$, '{row_security_off, policy_missing}'::text[],
              'the validator follows the registry');
SELECT _set_policies();
SELECT is_empty($$SELECT * FROM validate_tenancy() WHERE severity = 'error'$$, 'and so do the policies');

INSERT INTO notes VALUES ('a', 1, '{"x": 1}'), ('a', 2, 'null'), ('b', 1, '"of b"');
GRANT SELECT ON notes TO eventloom_reader;
SELECT is(outcome('app', 'b', 'SELECT string_agg(tenant, '','') FROM notes'), 'b', 'which keep tenants apart');

CALL put('a', 's', 'A');
CREATE TABLE public.exported AS SELECT export_tenant('a');
GRANT SELECT ON exported TO boss;
SELECT is(outcome('boss', NULL, $$SELECT import_tenant('copy', 'exported')$$), '1', 'an export loads');
SELECT set_eq($$SELECT id, body FROM notes WHERE tenant = 'copy'$$, $$SELECT id, body FROM notes WHERE tenant = 'a'$$,
              'with the new table''s rows');

DELETE FROM notes WHERE (tenant, id) = ('a', 1);
INSERT INTO notes VALUES ('a', 3, '"later"');
CALL restore_tenant('a', 'exported');
SELECT set_eq($$SELECT id FROM notes WHERE tenant = 'a'$$, '{1, 2}'::integer[], 'a restore replaces them');

SELECT suspend_tenant('a'), decide_retention('a', 'delete', 'asked to');
CALL delete_tenant('a');
SELECT set_eq('SELECT tenant FROM notes', '{b, copy}'::text[], 'and a deletion removes them');

SELECT finish();
