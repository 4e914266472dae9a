-- A tour of eventloom_router; `make demo-router` runs it. It needs two more servers, in the psql variables
-- east_host, east_port, west_host and west_port. Each has a login role "router" and a role "shop_owner".
\set SHOW_CONTEXT never
CREATE EXTENSION eventloom_router CASCADE;

-- Each server has an address and two user mappings: one for administration, one for routed calls.
CREATE SERVER east FOREIGN DATA WRAPPER dblink_fdw OPTIONS (host :'east_host', port :'east_port', dbname 'postgres');
CREATE USER MAPPING FOR eventloom_admin SERVER east OPTIONS (user 'postgres');
CREATE USER MAPPING FOR eventloom_service SERVER east OPTIONS (user 'router');
CREATE SERVER west FOREIGN DATA WRAPPER dblink_fdw OPTIONS (host :'west_host', port :'west_port', dbname 'postgres');
CREATE USER MAPPING FOR eventloom_admin SERVER west OPTIONS (user 'postgres');
CREATE USER MAPPING FOR eventloom_service SERVER west OPTIONS (user 'router');
SELECT eventloom_router.add_server('east'), eventloom_router.add_server('west', max_databases => 2);

-- Two tenants share tables on east. A third has a database of its own on west.
SELECT eventloom_router.add_shard('shared', 'east');
CALL eventloom_router.create_tenant('acme');
CALL eventloom_router.create_tenant('globex');
CALL eventloom_router.provision_tenant('initech', 'west');

-- The calls are eventloom's own, in another schema.
SELECT tenant, stream, tenant_offset
FROM eventloom_router.append(eventloom.set_tenant('acme'), 'order-1', 'no_stream', 'place-1', '{"type": "OrderPlaced"}');

-- One migration reaches every database, and those that are created later. Without a role it runs as a superuser.
SELECT tenant, database, outcome FROM eventloom_router.migrate('owner', $$
    GRANT eventloom_admin TO shop_owner;
    GRANT CREATE ON SCHEMA public TO shop_owner$$);

-- A handler runs as the role that registered it, and only an ordinary role is confined to the tenant.
SELECT tenant, database, outcome FROM eventloom_router.migrate('orders', role => 'shop_owner', statements => $$
    CREATE TABLE orders (tenant text, id text, PRIMARY KEY (tenant, id));
    SELECT eventloom.protect_table('orders');
    CREATE FUNCTION add_order(e eventloom.envelope) RETURNS void
        BEGIN ATOMIC INSERT INTO orders VALUES (e.tenant, e.stream); END;
    SELECT eventloom.create_projection('orders', 1, 'add_order', types => '{OrderPlaced}')$$);

-- acme moves to a database of its own. Its writers need not stop, and its read models go with it.
CALL eventloom_router.move_tenant('acme', server => 'west');
SELECT server, dbname FROM eventloom_router.locate('acme');

-- Its append ids moved with it: this retry returns the original event.
SELECT tenant_offset, was_idempotent_replay
FROM eventloom_router.append(eventloom.set_tenant('acme'), 'order-1', 'no_stream', 'place-1', '{"type": "OrderPlaced"}');

-- West's budget is spent, so this is refused.
CALL eventloom_router.provision_tenant('umbrella', 'west');
