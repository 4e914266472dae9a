-- Runs a statement on an application's table as its owner, whose triggers must not get our
-- rights, past its policies and confined to the tenant, which is $1. Returns the row count.
CREATE OR REPLACE FUNCTION eventloom._execute_as_owner("table" regclass, tenant text, statement text) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_execute_as_owner';
