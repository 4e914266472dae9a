-- What SQL needs of commit handling.

-- The read barrier. Its cost makes the planner test the tenant first.
CREATE OR REPLACE FUNCTION eventloom._durable(writer xid) RETURNS boolean
    LANGUAGE c STABLE STRICT PARALLEL SAFE COST 5 AS 'MODULE_PATHNAME', 'eventloom_durable';

CREATE OR REPLACE FUNCTION eventloom._counters() RETURNS TABLE (name text, value bigint)
    LANGUAGE c PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_counters';

-- Has runners and consumers look at a tenant, or at all if NULL, once this transaction has ended.
CREATE OR REPLACE FUNCTION eventloom._wake(tenant text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_wake';

-- The same for one projection. It starts no worker.
CREATE OR REPLACE FUNCTION eventloom._post(tenant text, name text, version integer) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_post';
