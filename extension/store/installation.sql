-- Names this installation, by one of our tables. A copy made by a restore or by logical replication is another.
CREATE OR REPLACE FUNCTION eventloom._installation_of("table" regclass) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT concat_ws('/', s.system_identifier, d.oid, "table"::oid)
            FROM pg_control_system() s, pg_database d WHERE d.datname = current_database());
END
$$;
