-- The application. Its two owners are shop and depot.

SET ROLE shop;
SELECT eventloom.enable_multi_tenancy();

CREATE TABLE notes (tenant text, order_id int, body text, PRIMARY KEY (tenant, order_id));
CREATE TABLE orders (tenant text, id int, total int, code uuid DEFAULT gen_random_uuid(), PRIMARY KEY (tenant, id),
                     CONSTRAINT one_code UNIQUE (code));

-- Only the policy keeps this to one tenant.
CREATE FUNCTION drop_notes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM public.notes WHERE order_id = OLD.id;
    RETURN NULL;
END $$;
CREATE TRIGGER drop_notes AFTER DELETE ON orders FOR EACH ROW EXECUTE FUNCTION drop_notes();

CREATE TABLE carts (tenant text, id int, coupon_id int, PRIMARY KEY (tenant, id));
CREATE TABLE accounts (tenant text, id int, balance int, secret text, PRIMARY KEY (tenant, id));

-- The read models: for each version of the projection "tally", the offsets that it was given, in that order.
CREATE TABLE tallies (tenant text, version int, stream text, offsets bigint[], amount bigint,
                      PRIMARY KEY (tenant, version, stream));

-- The head of an imported log. The rows that it had captured until then did not come with it.
CREATE TABLE imports (tenant text PRIMARY KEY, head bigint);
GRANT REFERENCES ON orders, carts, accounts TO depot;

SET ROLE depot;
CREATE TABLE parcels (tenant text, order_id int, PRIMARY KEY (tenant, order_id),
                      FOREIGN KEY (tenant, order_id) REFERENCES orders ON DELETE CASCADE ON UPDATE CASCADE);
CREATE TABLE coupons (tenant text, id int, cart_id int, PRIMARY KEY (tenant, id),
                      FOREIGN KEY (tenant, cart_id) REFERENCES carts);
CREATE TABLE devices (tenant text, id int, account_id int, PRIMARY KEY (tenant, id),
                      FOREIGN KEY (tenant, account_id) REFERENCES accounts ON DELETE CASCADE ON UPDATE CASCADE);
GRANT REFERENCES ON coupons TO shop;

SET ROLE shop;
ALTER TABLE carts ADD FOREIGN KEY (tenant, coupon_id) REFERENCES coupons DEFERRABLE INITIALLY DEFERRED;

SELECT eventloom.protect_table(t) FROM unnest('{notes, orders, carts, accounts, tallies, imports}'::regclass[]) t;
SELECT eventloom.declare_global_key('orders', 'one_code', 'it is random');
SELECT eventloom.capture_table('accounts', 'accounts-', exclude => '{secret}');

SET ROLE depot;
SELECT eventloom.protect_table(t) FROM unnest('{parcels, coupons, devices}'::regclass[]) t;
SELECT eventloom.capture_table('devices', 'devices-');

SET ROLE shop;

-- A stream's first version, and how many events the scope has lost. past.sql replaces both.
CREATE FUNCTION first_left(stream text) RETURNS bigint STABLE RETURN 1;
CREATE FUNCTION count_removed() RETURNS bigint STABLE RETURN 0;

-- Only a stream's first event makes its row, so a handler that cannot see the row loses the event in silence.
-- A projection with a list of types may not be given the first event, and so makes the row when it is missing.
CREATE FUNCTION tally(e eventloom.envelope, model int, refused text, has_types boolean DEFAULT false) RETURNS void
    LANGUAGE plpgsql AS $$
DECLARE
    added bigint := coalesce((e.data ->> 'amount')::bigint, 0);
BEGIN
    IF e.type = refused THEN
        RAISE 'refused';
    END IF;
    UPDATE tallies SET offsets = offsets || e.tenant_offset,
                       amount = CASE e.type WHEN '$erased' THEN 0 ELSE amount + added END
    WHERE version = model AND stream = e.stream;
    IF NOT FOUND AND (e.stream_version = first_left(e.stream) OR has_types) THEN
        INSERT INTO tallies VALUES (e.tenant, model, e.stream, ARRAY[e.tenant_offset], added);
    END IF;
END $$;

CREATE FUNCTION tally_1(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS
    $$ BEGIN PERFORM tally(e, 1, 'Vetoed'); END $$;
CREATE FUNCTION tally_2(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS
    $$ BEGIN PERFORM tally(e, 2, 'Poison', true); END $$;
CREATE FUNCTION answer(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS
    $$ BEGIN PERFORM eventloom.append('answers', 'any', NULL, '{"type": "Answered", "data": {"amount": 1}}'); END $$;

SELECT eventloom.create_projection('tally', 1, 'tally_1', 'inline'),
       eventloom.create_projection('tally', 2, 'tally_2', 'async', '{Placed, Paid, Poison, RowInserted, $erased}'),
       eventloom.create_projection('answer', 1, 'answer', 'inline', '{Asked}'),
       eventloom.create_projection('answer', 2, 'answer', 'async', '{Wondered}'),
       eventloom.create_projection('mailer', 1, mode => 'external'),
       eventloom.create_projection('mailer', 2, mode => 'external', types => '{Paid}'),
       eventloom.create_projection('indexer', 1, mode => 'external');

-- Sources for imports and restores: two exports, each tenant's last backup, and the first n events of another store.
CREATE TABLE export_1 (record jsonb);
CREATE TABLE export_2 (record jsonb);
CREATE TABLE backups (owner text, step int, record jsonb);
CREATE VIEW backup AS SELECT record FROM backups
WHERE step = (SELECT max(step) FROM backups WHERE owner = current_setting('backup.of'));
CREATE VIEW old_events AS
SELECT n * 10 AS position, 's' || n % 3 + 1 AS stream, (ARRAY['Placed', 'Paid'])[n % 2 + 1] AS type,
       jsonb_build_object('amount', n) AS data, ARRAY['red'] AS tags
FROM generate_series(1, current_setting('old.events')::int) n;

RESET ROLE;
GRANT SELECT, INSERT, UPDATE, DELETE ON notes, orders, carts, accounts, parcels, coupons, devices TO eventloom_writer;
GRANT SELECT, INSERT, DELETE ON export_1, export_2, backups, backup, old_events TO eventloom_admin;
