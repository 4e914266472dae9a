-- What the databases say of a tenant. Nothing is dropped, opened or created without asking them.

-- For administration that commits elsewhere. Call it outside any block with an exception handler.
CREATE OR REPLACE FUNCTION eventloom_router._warn_irreversible(what text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_warn_irreversible';
