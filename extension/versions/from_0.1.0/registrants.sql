-- Pins the registrants of 0.1.0, once the privileges are set. The server records a script's grants as the
-- extension's own, and every later dump would name those roles, even once they are gone. So that record is put back.
DO $$
DECLARE
    pin pg_catalog.oid := 'eventloom._registered_a_projection()'::pg_catalog.regprocedure;
    initial pg_catalog.aclitem[] := (SELECT ARRAY[pg_catalog.makeaclitem(p.proowner, p.proowner, 'EXECUTE', false)]
                                     FROM pg_catalog.pg_proc p WHERE p.oid = pin);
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

SELECT eventloom._pass_on_privileges('eventloom');
