-- Keeps a role from being dropped while handlers or upcasters run as it.
--
-- The server does not look into a regrole column, but it refuses DROP ROLE for a role that holds a privilege.
-- So each registrant is pinned: it is granted a function that does nothing. The pins follow eventloom.projections
-- through a trigger, which also fires in a restore and on a subscriber.

CREATE OR REPLACE FUNCTION eventloom._registered_a_projection() RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS '';

-- An owner needs no grant, and so cannot be pinned. The bootstrap superuser cannot be dropped.
DO $$ BEGIN
    EXECUTE pg_catalog.format('ALTER FUNCTION eventloom._registered_a_projection() OWNER TO %s',
                              '10'::pg_catalog.regrole);
END $$;

CREATE OR REPLACE FUNCTION eventloom._registrants() RETURNS SETOF regrole
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT p.owner FROM eventloom.projections p WHERE p.owner IS NOT NULL
    UNION
    SELECT u.owner FROM eventloom.upcasters u WHERE u.owner IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION eventloom._lacks_pin(role oid) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM pg_roles r, pg_proc p
                   WHERE r.oid = role AND p.oid = 'eventloom._registered_a_projection()'::regprocedure
                     AND r.oid <> p.proowner AND r.oid NOT IN (SELECT a.grantee FROM aclexplode(p.proacl) a))
$$;

CREATE OR REPLACE FUNCTION eventloom._pin(role regrole) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- No pin is removed while this transaction's row is invisible to the remover.
    PERFORM eventloom._projection_lock('pins', exclusive => false, wait => true);
    IF eventloom._lacks_pin(role) THEN
        -- Of two concurrent grants on one object, the server fails the second.
        PERFORM eventloom._projection_lock('new pins', exclusive => true, wait => true);
        EXECUTE format('GRANT EXECUTE ON FUNCTION eventloom._registered_a_projection() TO %s', role);
    END IF;
END
$$;

-- It never waits. A pin that it has to leave is removed by DROP OWNED.
CREATE OR REPLACE FUNCTION eventloom._unpin(role regrole) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF role::oid = 10 OR NOT EXISTS (SELECT FROM pg_roles r WHERE r.oid = role)
       OR role IN (SELECT eventloom._registrants()) THEN
        RETURN;
    END IF;
    IF eventloom._projection_lock('pins', exclusive => true, wait => false) THEN
        IF role NOT IN (SELECT eventloom._registrants()) THEN
            EXECUTE format('REVOKE ALL ON FUNCTION eventloom._registered_a_projection() FROM %s', role);
        END IF;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._pin_registrant() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NEW.owner IS NOT NULL THEN
        PERFORM eventloom._pin(NEW.owner);
    END IF;
    IF OLD.owner IS NOT NULL THEN
        PERFORM eventloom._unpin(OLD.owner);
    END IF;
    RETURN NULL;
END
$$;

-- Puts back what a REVOKE on all the schema's functions has taken.
CREATE OR REPLACE FUNCTION eventloom._pin_registrants() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_event_trigger_ddl_commands() c WHERE c.object_type IN ('FUNCTION', 'ROUTINE')) THEN
        PERFORM eventloom._pin(r) FROM eventloom._registrants() r WHERE eventloom._lacks_pin(r);
    END IF;
END
$$;

-- DROP OWNED would take the pin, with the handler or the rights that it needs.
CREATE OR REPLACE FUNCTION eventloom._keep_registrants() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_keep_registrants';

CREATE EVENT TRIGGER eventloom_keep_registrants ON ddl_command_start WHEN TAG IN ('DROP OWNED')
    EXECUTE FUNCTION eventloom._keep_registrants();
CREATE EVENT TRIGGER eventloom_pin_registrants ON ddl_command_end WHEN TAG IN ('REVOKE')
    EXECUTE FUNCTION eventloom._pin_registrants();
ALTER EVENT TRIGGER eventloom_keep_registrants ENABLE ALWAYS;
ALTER EVENT TRIGGER eventloom_pin_registrants ENABLE ALWAYS;

CREATE TRIGGER pin_registrant AFTER INSERT OR UPDATE OF owner OR DELETE ON eventloom.projections
    FOR EACH ROW EXECUTE FUNCTION eventloom._pin_registrant();
ALTER TABLE eventloom.projections ENABLE ALWAYS TRIGGER pin_registrant;
