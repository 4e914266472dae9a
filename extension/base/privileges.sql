-- Brings the privileges in a schema to what a script states, on installation and on update.

CREATE OR REPLACE FUNCTION eventloom._grantee(role oid) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END
$$;

-- The schema itself, and the routines, tables and views in it that belong to an extension.
CREATE OR REPLACE FUNCTION eventloom._schema_members(schema regnamespace)
    RETURNS TABLE (class oid, id oid, name name, identity text, privilege text, owner oid, acl aclitem[])
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM (SELECT p.tableoid, p.oid, p.proname, 'ROUTINE ' || p.oid::regprocedure, 'EXECUTE', p.proowner, p.proacl
                   FROM pg_proc p WHERE p.pronamespace = schema
                   UNION ALL
                   SELECT c.tableoid, c.oid, c.relname, 'TABLE ' || c.oid::regclass, 'SELECT', c.relowner, c.relacl
                   FROM pg_class c WHERE c.relnamespace = schema AND c.relkind IN ('r', 'v')) m (class, id)
    WHERE EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, d.deptype) = (m.class, m.id, 'e'))
    UNION ALL
    SELECT n.tableoid, n.oid, n.nspname, 'SCHEMA ' || schema, 'USAGE', n.nspowner, n.nspacl
    FROM pg_namespace n WHERE n.oid = schema
$$;

-- `grants` maps each role, or "public", to the names that it may execute, select from or use.
--
-- The server remembers what scripts have granted, in pg_init_privs, and dumps only what differs from that.
-- This grants and revokes only where the list differs from it too, so users' own changes stay.
-- A new object first loses what PUBLIC and the installer's default privileges would have.
CREATE OR REPLACE FUNCTION eventloom._set_privileges(schema regnamespace, grants jsonb) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    member record;
    wanted oid[];
    given oid[];
    grantee oid;
    unknown text;
BEGIN
    SELECT min(n.name) INTO unknown
    FROM jsonb_each(grants) g, jsonb_array_elements_text(g.value) n (name)
    WHERE n.name NOT IN (SELECT m.name FROM eventloom._schema_members(schema) m);
    IF unknown IS NOT NULL THEN
        RAISE undefined_object USING MESSAGE = format('schema %s has no "%s" to grant', schema, unknown);
    END IF;

    FOR member IN
        SELECT m.*, i.initprivs FROM eventloom._schema_members(schema) m
        LEFT JOIN pg_init_privs i ON (i.classoid, i.objoid, i.objsubid) = (m.class, m.id, 0)
    LOOP
        wanted := ARRAY(SELECT CASE g.key WHEN 'public' THEN 0 ELSE g.key::regrole::oid END
                        FROM jsonb_each(grants) g WHERE g.value ? member.name ORDER BY g.key COLLATE "C");
        given := ARRAY(SELECT a.grantee FROM aclexplode(member.initprivs) a WHERE a.grantee <> member.owner);
        CONTINUE WHEN member.initprivs IS NOT NULL AND wanted @> given AND given @> wanted;

        FOR grantee IN
            SELECT g FROM unnest(given) g WHERE g <> ALL (wanted)
            UNION
            SELECT a.grantee FROM aclexplode(member.acl || makeaclitem(0, member.owner, 'USAGE', false)) a
            WHERE member.initprivs IS NULL AND a.grantee <> member.owner
        LOOP
            EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', member.identity, eventloom._grantee(grantee));
        END LOOP;
        FOR grantee IN SELECT w FROM unnest(wanted) w WHERE w <> ALL (given) LOOP
            EXECUTE format('GRANT %s ON %s TO %s', member.privilege, member.identity, eventloom._grantee(grantee));
        END LOOP;

        -- The server has just recorded the users' changes as the script's, and would no longer dump them.
        IF member.initprivs IS NOT NULL THEN
            UPDATE pg_init_privs i
            SET initprivs = ARRAY(SELECT item FROM unnest(member.initprivs) item
                                  WHERE EXISTS (SELECT FROM aclexplode(ARRAY[item]) a WHERE a.grantee = member.owner))
                            || ARRAY(SELECT makeaclitem(w, member.owner, member.privilege, false) FROM unnest(wanted) w)
            WHERE (i.classoid, i.objoid, i.objsubid) = (member.class, member.id, 0);
            DELETE FROM pg_shdepend d USING pg_database b
            WHERE b.datname = current_database() AND (d.dbid, d.classid, d.objid, d.objsubid) = (b.oid, member.class, member.id, 0)
              AND d.deptype = 'i' AND d.refobjid <> ALL (wanted || member.owner);
        END IF;
    END LOOP;
END
$$;

-- For an update that has renamed a function to _NAME_0_1: what users have granted and revoked on it passes to the
-- function that now has its signature. As above, the record of the script's own grants is then put back.
CREATE OR REPLACE FUNCTION eventloom._pass_on_privileges(schema regnamespace) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    pair record;
    statement text;
BEGIN
    FOR pair IN
        SELECT o.oid AS old, n.oid AS new, o.proacl AS theirs, n.proacl AS ours, o.proowner AS old_owner, n.proowner AS new_owner
        FROM pg_proc o JOIN pg_proc n ON (n.pronamespace, '_' || n.proname || '_0_1', n.proargtypes) = (o.pronamespace, o.proname, o.proargtypes)
        WHERE o.pronamespace = schema
    LOOP
        FOR statement IN
            WITH wanted (id, owner, present, acl, acl_owner) AS (
                VALUES (pair.new, pair.new_owner, pair.ours, pair.theirs, pair.old_owner),
                       (pair.old, pair.old_owner, pair.theirs, pair.ours, pair.new_owner))
            SELECT s.statement FROM (
                SELECT 1, format('REVOKE ALL ON FUNCTION %s FROM %s CASCADE', w.id::regprocedure, eventloom._grantee(a.grantee))
                FROM wanted w, aclexplode(w.present) a WHERE a.grantee <> w.owner
                UNION ALL
                SELECT 2, format('GRANT EXECUTE ON FUNCTION %s TO %s%s', w.id::regprocedure, eventloom._grantee(a.grantee),
                                 CASE WHEN a.is_grantable THEN ' WITH GRANT OPTION' END)
                FROM wanted w, aclexplode(w.acl) a WHERE a.grantee <> w.acl_owner) s (step, statement)
            ORDER BY s.step
        LOOP
            EXECUTE statement;
        END LOOP;
        UPDATE pg_init_privs i SET initprivs = pair.ours WHERE (i.classoid, i.objoid) = ('pg_proc'::regclass, pair.new);
        DELETE FROM pg_shdepend d USING pg_database b
        WHERE b.datname = current_database() AND (d.dbid, d.classid, d.objid) = (b.oid, 'pg_proc'::regclass, pair.new)
          AND d.deptype = 'i' AND d.refobjid NOT IN (SELECT a.grantee FROM aclexplode(pair.ours) a);
    END LOOP;
END
$$;
