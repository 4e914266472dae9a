-- The storage format, which the library compares instead of the release: see store/catalog.h.
CREATE OR REPLACE FUNCTION eventloom._storage_format() RETURNS integer LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT 2';

-- The trigger of tables whose rows sessions cache.
CREATE OR REPLACE FUNCTION eventloom._invalidate() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_invalidate';
