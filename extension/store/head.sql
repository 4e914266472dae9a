-- The offset of a tenant's last event, or 0, with no check of role or scope.
CREATE OR REPLACE FUNCTION eventloom._head(tenant text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_head';
