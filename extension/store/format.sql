-- The storage format, which the library compares instead of the release: see store/catalog.h.
CREATE OR REPLACE FUNCTION eventloom._storage_format() RETURNS integer LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT 2';

-- The trigger of tables whose rows sessions cache.
CREATE OR REPLACE FUNCTION eventloom._invalidate() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_invalidate';

-- Row triggers, enabled always, because logical replication fires no others.
CREATE OR REPLACE FUNCTION eventloom._add_invalidation(relation regclass) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE ON %1$s FOR EACH ROW EXECUTE FUNCTION eventloom._invalidate();
                    CREATE TRIGGER invalidate_all AFTER TRUNCATE ON %1$s EXECUTE FUNCTION eventloom._invalidate();
                    ALTER TABLE %1$s ENABLE ALWAYS TRIGGER invalidate, ENABLE ALWAYS TRIGGER invalidate_all', relation);
END
$$;
