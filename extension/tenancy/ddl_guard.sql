-- The event triggers that watch DDL on protected tables.
--
-- They fire for every role, so they are SECURITY DEFINER, use only catalogs and the manifest, and run nobody's code.
-- They are written in PL/pgSQL so that DDL still works in a session whose library lacks the entry points below.

-- See extension_drop.c, foreign_keys.c and protect.c.
CREATE OR REPLACE FUNCTION eventloom._begin_drop() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_begin_drop';
CREATE OR REPLACE FUNCTION eventloom._begin_alter_table() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_begin_alter_table';
CREATE OR REPLACE FUNCTION eventloom._end_alter_table(shrunk regclass) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_end_alter_table';
CREATE OR REPLACE FUNCTION eventloom._detaches_partition(command pg_ddl_command) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_detaches_partition';
CREATE OR REPLACE FUNCTION eventloom._is_protecting() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_is_protecting';

-- The setting eventloom.refuse_exposure. Any client can replace its value as it connects, before the library has
-- said that only superusers may. The server then falls back to the default, so this looks up what was configured.
CREATE OR REPLACE FUNCTION eventloom._refuses_exposure() RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(
        (SELECT s.setting FROM pg_settings s WHERE s.name = 'eventloom.refuse_exposure' AND s.source <> 'default'),
        (SELECT split_part(item, '=', 2) FROM pg_db_role_setting s, unnest(s.setconfig) item
         WHERE lower(item) ^@ 'eventloom.refuse_exposure='
           AND s.setdatabase IN (0, (SELECT d.oid FROM pg_database d WHERE d.datname = current_database()))
           AND s.setrole IN (0, (SELECT r.oid FROM pg_roles r WHERE r.rolname = session_user))
         ORDER BY s.setrole DESC, s.setdatabase DESC LIMIT 1),
        (SELECT f.setting FROM pg_file_settings f WHERE lower(f.name) = 'eventloom.refuse_exposure'
         ORDER BY f.seqno DESC LIMIT 1),
        'off')::boolean
$$;

-- Which of these tables, and of the partitions and children that they have just gained, are protected but exposed.
CREATE OR REPLACE FUNCTION eventloom._exposures(tables regclass[])
    RETURNS TABLE (relation regclass, tenant_column name, reason text)
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
    WITH touched (relation) AS (
        SELECT unnest(tables)
        UNION
        SELECT eventloom._table_tree(i.inhrelid) FROM pg_inherits i
        WHERE i.inhparent = ANY (tables::oid[]) AND age(i.xmin) <= 0
    ), judged AS (
        SELECT t.relation, m.tenant_column,
               CASE WHEN NOT c.relrowsecurity THEN 'row-level security is disabled'
                    WHEN NOT c.relforcerowsecurity THEN 'row-level security is not forced'
                    WHEN NOT eventloom._has_tenant_policy(t.relation, m.tenant_column) THEN
                        'its policy eventloom_tenant is missing or changed'
                    ELSE (SELECT format('its parent %s is not protected', min(i.inhparent)::regclass)
                          FROM pg_inherits i
                          WHERE i.inhrelid = t.relation AND eventloom._protected_root(i.inhparent) IS NULL
                          HAVING count(*) > 0) END AS reason
        FROM touched t
        JOIN pg_class c ON c.oid = t.relation
        CROSS JOIN eventloom._protected_root(t.relation) root
        -- OFFSET keeps this a look-up of one table, where a join could read the whole manifest.
        CROSS JOIN LATERAL (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = root OFFSET 0) m)
    SELECT * FROM judged WHERE reason IS NOT NULL ORDER BY relation
$$;

CREATE OR REPLACE FUNCTION eventloom._report_exposures(tables regclass[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    exposed record;
    message text;
BEGIN
    -- A restore builds a table's protection step by step. It runs as a superuser, with row_security off.
    IF current_setting('is_superuser')::boolean AND NOT current_setting('row_security')::boolean
       OR to_regclass('eventloom.protected_tables') IS NULL THEN
        RETURN;
    END IF;
    IF NOT EXISTS (SELECT FROM eventloom.protected_tables m WHERE m.relation = ANY (tables))
       AND NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = ANY (tables::oid[]) AND p.polname = 'eventloom_tenant')
       AND NOT EXISTS (SELECT FROM pg_inherits i WHERE i.inhrelid = ANY (tables::oid[]) OR i.inhparent = ANY (tables::oid[])) THEN
        RETURN;
    END IF;
    BEGIN
        IF eventloom._is_protecting() THEN
            RETURN;
        END IF;
    EXCEPTION WHEN undefined_function OR undefined_file THEN
        NULL;
    END;

    FOR exposed IN SELECT * FROM eventloom._exposures(tables) LOOP
        message := format('protected table %s is exposed: %s', exposed.relation, exposed.reason);
        IF eventloom._refuses_exposure() THEN
            RAISE insufficient_privilege USING MESSAGE = message, DETAIL = 'eventloom.refuse_exposure is on.',
                HINT = 'Call eventloom.protect_table() on a new partition, child or parent before joining it to this one. '
                       'To lift the protection, call eventloom.unprotect_table().';
        END IF;
        RAISE WARNING USING MESSAGE = message, DETAIL = 'One tenant may now reach the rows of another.',
            HINT = format('Call eventloom.protect_table() on the topmost table, with the column %I.', exposed.tenant_column);
    END LOOP;
END
$$;

-- A partition that has just been detached keeps its policy and its rows, so it is listed in its own right, whoever owns it.
CREATE OR REPLACE FUNCTION eventloom._list_detached(parent regclass) RETURNS void
    LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    INSERT INTO eventloom.protected_tables
    SELECT c.oid, m.tenant_column
    FROM eventloom._manifest m, pg_policy p JOIN pg_class c ON c.oid = p.polrelid
    WHERE m.relation = eventloom._protected_root(parent) AND p.polname = 'eventloom_tenant'
      AND CASE WHEN eventloom._is_uncommitted(c.xmin) AND NOT c.relispartition AND c.relpersistence <> 't'
                    AND c.relnamespace <> 'eventloom'::regnamespace
               THEN coalesce(eventloom._protected_root(c.oid)::oid, c.oid) = c.oid
                    AND eventloom._has_tenant_policy(c.oid, m.tenant_column) END
    ON CONFLICT DO NOTHING
$$;

CREATE OR REPLACE FUNCTION eventloom._before_ddl() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF tg_tag = 'ALTER TABLE' THEN
        PERFORM eventloom._begin_alter_table();
    ELSE
        PERFORM eventloom._begin_drop();
    END IF;
EXCEPTION WHEN undefined_function OR undefined_file THEN
    IF tg_tag = 'DROP EXTENSION' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'this session lacks the library of eventloom that would keep protected tables closed',
            HINT = 'Reconnect. If the library is gone, disable the event trigger eventloom_before_ddl.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._after_ddl() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF tg_tag = 'ALTER TABLE' THEN
        BEGIN
            PERFORM eventloom._end_alter_table(min(c.objid)), eventloom._list_detached(min(c.objid))
            FROM pg_event_trigger_ddl_commands() c WHERE eventloom._detaches_partition(c.command);
        EXCEPTION WHEN undefined_function OR undefined_file THEN
            NULL;
        END;
    END IF;
    PERFORM eventloom._report_exposures(array_agg(coalesce(
        (SELECT p.polrelid FROM pg_policy p WHERE c.classid = p.tableoid AND p.oid = c.objid), c.objid)::regclass))
    FROM pg_event_trigger_ddl_commands() c WHERE c.classid IN ('pg_class'::regclass, 'pg_policy'::regclass);
END
$$;

-- A tool that rebuilds a table copies the rows that it can see, and under a scope those are one tenant's.
-- So this is for a transaction that has both created a table and dropped a protected one.
CREATE OR REPLACE FUNCTION eventloom._report_scoped_drop(tables text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    message CONSTANT text := format('dropping %s while a tenant is in scope removes the rows of all tenants', tables);
    hint CONSTANT text := 'A copy made in this scope has one tenant''s rows. To drop the table, first SET LOCAL eventloom.tenant = ''''.';
BEGIN
    IF eventloom._refuses_exposure() THEN
        RAISE insufficient_privilege USING MESSAGE = message, DETAIL = 'eventloom.refuse_exposure is on.', HINT = hint;
    END IF;
    RAISE WARNING USING MESSAGE = message, HINT = hint;
END
$$;

-- A table that went with its policy has no name any more. ALTER TABLE is reported at its end.
CREATE OR REPLACE FUNCTION eventloom._after_drop() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables regclass[] := ARRAY(SELECT d.objid FROM pg_event_trigger_dropped_objects() d
                               WHERE d.object_type = 'table' AND NOT d.is_temporary);
BEGIN
    -- Another table could get a dropped one's number.
    IF tables <> '{}' AND to_regclass('eventloom.protected_tables') IS NOT NULL THEN
        IF EXISTS (SELECT FROM eventloom.protected_tables m WHERE m.relation = ANY (tables)) THEN
            PERFORM eventloom._report_scoped_drop(string_agg(d.object_identity, ', '))
            FROM pg_event_trigger_dropped_objects() d JOIN eventloom.protected_tables m ON m.relation = d.objid
            WHERE d.object_type = 'table'
            HAVING CASE WHEN current_setting('eventloom.tenant', true) <> '' THEN EXISTS (
                SELECT FROM pg_class c JOIN pg_type made ON made.oid = c.reltype
                WHERE c.relkind IN ('r', 'p') AND eventloom._is_uncommitted(made.xmin)) END;
            DELETE FROM eventloom.protected_tables m WHERE m.relation = ANY (tables);
        END IF;
    END IF;
    IF tg_tag <> 'ALTER TABLE' THEN
        PERFORM eventloom._report_exposures(array_agg(to_regclass(format('%I.%I', d.address_names[1], d.address_names[2]))))
        FROM pg_event_trigger_dropped_objects() d
        WHERE d.object_type = 'policy' AND d.address_names[3] = 'eventloom_tenant'
        HAVING count(*) > 0;
    END IF;
END
$$;

CREATE EVENT TRIGGER eventloom_before_ddl ON ddl_command_start
    WHEN tag IN ('ALTER TABLE', 'DROP EXTENSION', 'DROP OWNED', 'DROP SCHEMA')
    EXECUTE FUNCTION eventloom._before_ddl();
CREATE EVENT TRIGGER eventloom_after_ddl ON ddl_command_end
    WHEN tag IN ('ALTER FOREIGN TABLE', 'ALTER POLICY', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA', 'CREATE TABLE')
    EXECUTE FUNCTION eventloom._after_ddl();
CREATE EVENT TRIGGER eventloom_after_drop ON sql_drop EXECUTE FUNCTION eventloom._after_drop();
ALTER EVENT TRIGGER eventloom_before_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER eventloom_after_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER eventloom_after_drop ENABLE ALWAYS;
