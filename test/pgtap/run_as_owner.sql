-- run_as_owner reaches all tenants with the owner's rights and no more; create_tenant can be rerun.
\ir support/two_tenants.sql
SELECT no_plan();

CREATE ROLE clerk IN ROLE eventloom_admin;
SET ROLE boss;
CREATE TABLE public.orders (tenant text, id integer, who text, PRIMARY KEY (tenant, id));
CREATE TABLE public.notes (tenant text, id integer);
SELECT protect_table('orders'), protect_table('notes');
RESET ROLE;
INSERT INTO orders VALUES ('a', 1), ('b', 1);
INSERT INTO notes VALUES ('a', 1), ('b', 2);

SELECT run_as_owner('orders', $$UPDATE public.orders SET who = current_user; UPDATE public.orders SET who = who || '!';$$);
SELECT results_eq('SELECT who FROM orders', $$VALUES ('boss!'), ('boss!')$$, 'a superuser''s statements run as the owner, on all tenants');
SELECT is((SELECT detail ->> 'table' FROM audit WHERE action = 'run_as_owner'), 'public.orders', 'and are audited');

SELECT is(outcome(role, scope, format('SELECT run_as_owner(%L, %L)', 'notes', statement)), wanted, what) FROM (VALUES
    ('clerk', NULL, 'SELECT', '42501', 'an administrator needs the owner''s rights'),
    ('app', NULL, 'SELECT', '42501', 'and an application cannot call it'),
    ('boss', 'a', 'ALTER TABLE public.notes ADD FOREIGN KEY (tenant, id) REFERENCES public.orders', '23503',
     'a key is checked for all tenants, whatever the scope'),
    (NULL, NULL, 'RESET ROLE', '42501', 'the statement cannot get the caller''s rights back'),
    (NULL, NULL, 'CREATE TEMP TABLE left_behind ()', '42501', 'nor leave anything for it'),
    ('boss', NULL, 'TABLE notes', '42P01', 'the caller''s search_path is not used'),
    ('boss', NULL, 'COMMIT', '0A000', 'it cannot commit'),
    ('boss', NULL, '', '22023', 'nor be empty')) v (role, scope, statement, wanted, what);

CREATE FUNCTION public.drop_notes() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN DELETE FROM public.notes WHERE id = OLD.id; RETURN NULL; END $$;
CREATE TRIGGER t AFTER DELETE ON orders FOR EACH ROW EXECUTE FUNCTION drop_notes();
SELECT is(outcome('boss', NULL, format('SELECT run_as_owner(%L, %L)', 'orders', statement)), wanted,
          'a trigger that relies on the policy does not reach all tenants: ' || statement)
FROM (VALUES ('DELETE FROM public.orders WHERE tenant = ''b''', 'LM003'),
             ('DO ''BEGIN DELETE FROM public.orders; END''', 'LM009')) v (statement, wanted);

SELECT is(outcome('boss', NULL, statement), wanted, statement) FROM (VALUES
    ($$SELECT create_tenant('a')$$, '23505'),
    ($$SELECT create_tenant('a', if_not_exists => false)$$, '23505'),
    ($$SELECT create_tenant('a', false, true)$$, ''),
    ($$SELECT create_tenant('c', if_not_exists => true, activate => false)$$, ''),
    ($$SELECT create_tenant('d', if_not_exists => NULL)$$, '22004')) v (statement, wanted);
SELECT set_eq('SELECT tenant, state FROM tenants', $$VALUES ('a', 'active'), ('b', 'active'), ('c', 'provisioning')$$,
              'if_not_exists leaves a tenant as it is, and adds one that is missing');

SELECT finish();
