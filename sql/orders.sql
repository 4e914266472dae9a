-- Two shops, acme and globex, keep their orders in one store.
\set VERBOSITY terse
SELECT eventloom.enable_multi_tenancy();
SELECT eventloom.create_tenant('acme'), eventloom.create_tenant('globex');

-- Each shop has a role that may write, in its own tenant only.
CREATE ROLE regress_acme IN ROLE eventloom_writer;
CREATE ROLE regress_globex IN ROLE eventloom_writer;
SELECT eventloom.grant_tenant('acme', 'regress_acme'), eventloom.grant_tenant('globex', 'regress_globex');

-- acme starts the stream order-1 with two events. 'place-1' names this command.
SET ROLE regress_acme;
SELECT stream, stream_version, tenant_offset, type
FROM eventloom.append('order-1', 'no_stream', 'place-1', '[
    {"type": "OrderPlaced", "data": {"customer": "c-7"}},
    {"type": "ItemAdded", "data": {"sku": "anvil", "price": 120}}]');

-- Two clerks have both read version 2. The first to append wins...
SELECT stream_version, tenant_offset, type
FROM eventloom.append('order-1', 2, 'pay-1', '{"type": "OrderPaid", "data": {"amount": 120}}');

-- ...and the second gets a conflict, so must read the order again.
SELECT stream_version, tenant_offset, type
FROM eventloom.append('order-1', 2, 'cancel-1', '{"type": "OrderCancelled"}');
\echo :SQLSTATE

-- The answer to 'pay-1' got lost. Sending it again is safe: it is a retry.
SELECT stream_version, tenant_offset, type, was_idempotent_replay
FROM eventloom.append('order-1', 2, 'pay-1', '{"type": "OrderPaid", "data": {"amount": 120}}');

-- The tenant's log holds all its streams, in commit order, without gaps.
SELECT tenant_offset FROM eventloom.append('order-2', 'no_stream', 'place-2', '{"type": "OrderPlaced"}');
SELECT tenant_offset, stream, stream_version, type, data FROM eventloom.read_log();

-- globex has an order-1, a 'place-1' and an offset 1 of its own.
SET ROLE regress_globex;
SELECT tenant, stream, stream_version, tenant_offset
FROM eventloom.append('order-1', 'no_stream', 'place-1', '{"type": "OrderPlaced"}');

-- Even a query with no WHERE sees only globex, and asking for acme is refused.
SELECT tenant, stream, type FROM eventloom.events;
SELECT * FROM eventloom.read_log(tenant => eventloom.set_tenant('acme'));
\echo :SQLSTATE

-- A read model is a table that a handler keeps up to date. This one holds each order's last event.
-- It belongs to an ordinary role, so that row-level security binds the handler.
RESET ROLE;
CREATE ROLE regress_owner IN ROLE eventloom_admin;
CREATE SCHEMA shop AUTHORIZATION regress_owner;
GRANT USAGE ON SCHEMA shop TO regress_acme, regress_globex;
SET search_path = shop;
SET ROLE regress_owner;
CREATE TABLE order_status (tenant text, stream text, status text, PRIMARY KEY (tenant, stream));
SELECT eventloom.protect_table('order_status');
GRANT SELECT ON order_status TO regress_acme, regress_globex;
CREATE FUNCTION track_order(e eventloom.envelope) RETURNS void LANGUAGE sql AS $$
    INSERT INTO order_status VALUES (e.tenant, e.stream, e.type)
    ON CONFLICT (tenant, stream) DO UPDATE SET status = excluded.status
$$;
SELECT eventloom.create_projection('order_status', 1, 'track_order');

-- Background workers do this by themselves when the library is preloaded.
CALL eventloom.run_projections();
SELECT tenant, checkpoint, lag, state FROM eventloom.projection_status ORDER BY tenant;

-- acme sees only its own part of it.
SET ROLE regress_acme;
SELECT * FROM order_status ORDER BY stream;

RESET ROLE;
SELECT eventloom.drop_projection('order_status', 1);
DROP OWNED BY regress_acme, regress_globex, regress_owner;
DROP ROLE regress_acme, regress_globex, regress_owner;
