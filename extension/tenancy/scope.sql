-- The tenant in scope.

CREATE OR REPLACE FUNCTION eventloom.current_tenant() RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_current_tenant';
COMMENT ON FUNCTION eventloom.current_tenant IS
    'The tenant in scope. Raises LM003 if there is none, LM004 if the role may not use it.';

CREATE OR REPLACE FUNCTION eventloom.set_tenant(tenant text) RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_set_tenant';
COMMENT ON FUNCTION eventloom.set_tenant IS
    'Scopes the rest of the transaction to a tenant, and returns it.';

-- For views with their owner's rights: the tenant whose rows the current role sees, or NULL for all.
-- That is the scope for a reader, and for an administrator's handler.
CREATE OR REPLACE FUNCTION eventloom._view_scope() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_view_scope';

-- For writes that do not take the tenant's lock: raises LM005 unless the tenant
-- lives here, and lets _await_writers find this transaction.
CREATE OR REPLACE FUNCTION eventloom._writable(tenant text) RETURNS boolean
    LANGUAGE c STRICT COST 5 AS 'MODULE_PATHNAME', 'eventloom_writable';
CREATE OR REPLACE FUNCTION eventloom._await_writers(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_await_writers';
