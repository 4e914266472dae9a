-- New objects and privileges: projections.

GRANT EXECUTE ON ROUTINE eventloom.create_inline_projection, eventloom.adopt_projection, eventloom.lock_projection
    TO eventloom_admin;
GRANT EXECUTE ON FUNCTION eventloom._status_scope TO eventloom_reader, eventloom_admin;
GRANT SELECT ON eventloom._status_tenants TO eventloom_reader, eventloom_admin;

-- What follows must run after the privileges are set.

-- Pins the registrants of 0.1.0. The server records a script's grants as the extension's own, and
-- every later dump would name those roles, even once they are gone. So that record is put back.
DO $$
DECLARE
    pin pg_catalog.oid := 'eventloom._registered_a_projection()'::pg_catalog.regprocedure;
    initial pg_catalog.aclitem[] := (SELECT p.proacl FROM pg_catalog.pg_proc p WHERE p.oid = pin);
BEGIN
    PERFORM eventloom._pin(p.owner) FROM eventloom.projections p WHERE p.owner IS NOT NULL;
    IF FOUND THEN
        UPDATE pg_catalog.pg_init_privs i SET initprivs = initial
        WHERE (i.classoid, i.objoid) = ('pg_catalog.pg_proc'::pg_catalog.regclass::pg_catalog.oid, pin);
        DELETE FROM pg_catalog.pg_shdepend d USING pg_catalog.pg_database b
        WHERE b.datname = pg_catalog.current_database() AND d.deptype = 'i'
          AND (d.dbid, d.classid, d.objid) = (b.oid, 'pg_catalog.pg_proc'::pg_catalog.regclass::pg_catalog.oid, pin);
    END IF;
END
$$;

CREATE EVENT TRIGGER eventloom_keep_registrants ON ddl_command_start WHEN TAG IN ('DROP OWNED')
    EXECUTE FUNCTION eventloom._keep_registrants();
CREATE EVENT TRIGGER eventloom_pin_registrants ON ddl_command_end WHEN TAG IN ('REVOKE')
    EXECUTE FUNCTION eventloom._pin_registrants();
ALTER EVENT TRIGGER eventloom_keep_registrants ENABLE ALWAYS;
ALTER EVENT TRIGGER eventloom_pin_registrants ENABLE ALWAYS;

CREATE TRIGGER pin_registrant AFTER INSERT OR UPDATE OF owner OR DELETE ON eventloom.projections
    FOR EACH ROW EXECUTE FUNCTION eventloom._pin_registrant();
ALTER TABLE eventloom.projections ENABLE ALWAYS TRIGGER pin_registrant;
