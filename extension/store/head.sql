-- The offset of a tenant's last event, or 0, with no check of role or scope.
CREATE OR REPLACE FUNCTION eventloom._head(tenant text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_head';

-- The version of a stream's last event, or 0, likewise.
CREATE OR REPLACE FUNCTION eventloom._version(tenant text, stream text) RETURNS bigint
    LANGUAGE c STABLE STRICT COST 50 AS 'MODULE_PATHNAME', 'eventloom_stream_end';
