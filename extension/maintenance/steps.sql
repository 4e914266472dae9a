-- The procedures of maintenance, and the steps that pass.c takes for them, one in each transaction.
--
-- A step does its work without the tenant's lock, and takes that only for its commit, so that an append never sees
-- events in transit. Whoever has the tenant's lock may be waiting for the step meanwhile, so a step waits only briefly.

CREATE OR REPLACE FUNCTION eventloom._offset_at(tenant text, moment timestamptz) RETURNS bigint
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'eventloom_unchecked_offset_at';

-- The tenants with rules, after a name. Rules that are newer than `set_by` leave time to think again.
CREATE OR REPLACE FUNCTION eventloom._next_maintained(after text, set_by timestamptz) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_sort = off SET jit = off AS $$
BEGIN
    IF EXISTS (SELECT FROM eventloom.default_rules d WHERE d.set_at > set_by) THEN
        RETURN NULL;
    ELSIF EXISTS (SELECT FROM eventloom.default_rules) THEN
        RETURN (SELECT t.tenant FROM eventloom.tenants t
                WHERE t.tenant > after AND t.state = ANY (eventloom._states('erase'))
                  AND NOT EXISTS (SELECT FROM eventloom.tenant_rules r WHERE r.tenant = t.tenant AND r.set_at > set_by)
                ORDER BY t.tenant LIMIT 1);
    END IF;
    RETURN (SELECT r.tenant FROM eventloom.tenant_rules r
            WHERE r.tenant > after AND (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = r.tenant) = ANY (eventloom._states('erase'))
            GROUP BY r.tenant HAVING max(r.set_at) <= set_by ORDER BY r.tenant LIMIT 1);
END
$$;

-- One step of a tenant's work. `task` and `place` say where that stands, and the task is NULL at its end. The rules'
-- work begins with the task 'rules'. The place of 'archive' and 'unarchive' is the offset at which they end.
CREATE OR REPLACE FUNCTION eventloom._maintenance_step(tenant text, INOUT task text, INOUT place text, OUT archived bigint, OUT removed bigint)
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $$
#variable_conflict use_variable
BEGIN
    archived := 0;
    removed := 0;
    PERFORM eventloom._require_state(tenant, eventloom._states('erase'));
    IF task = 'rules' THEN
        task := CASE WHEN eventloom._rules_of(tenant, 'expire') = '{}' THEN 'find old' ELSE 'expire archived' END;
    END IF;
    PERFORM eventloom._lock_removals(tenant, removing => true) WHERE task IN ('expire archived', 'expire');
    PERFORM eventloom._lock_past(tenant);
    IF task = 'expire archived' THEN
        SELECT * INTO place, removed FROM eventloom._expire_archived_step(tenant, place);
        task := CASE WHEN place IS NULL THEN 'expire' ELSE task END;
    END IF;
    IF task = 'expire' THEN
        SELECT * INTO place, removed FROM eventloom._expire_step(tenant, place);
        task := CASE WHEN place IS NULL THEN 'find old' ELSE task END;
    END IF;
    IF task = 'find old' AND removed = 0 THEN
        place := eventloom._offset_at(tenant, now() - ((eventloom._rules_of(tenant, 'archive'))[1]).max_age)::text;
        task := CASE WHEN place IS NOT NULL THEN 'archive' END;
    END IF;
    IF task IN ('archive', 'unarchive') THEN
        archived := CASE task WHEN 'archive' THEN eventloom._archive_step(tenant, place::bigint)
                              ELSE eventloom._unarchive_step(tenant, place::bigint) END;
        task := CASE WHEN archived IS NOT NULL THEN task END;
        archived := coalesce(archived, 0);
    END IF;
END
$$;

-- The end of a step that has changed something. A crash may undo the step, so its commit need not wait for the disk.
CREATE OR REPLACE FUNCTION eventloom._confirm_step(tenant text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $$
BEGIN
    PERFORM eventloom._lock_appends(tenant);
    PERFORM eventloom._require_state(tenant, eventloom._states('erase'));
END
$$;

-- Checks a call of archive_log or unarchive_log, and returns the place for its steps.
CREATE OR REPLACE FUNCTION eventloom._begin_archiving(task text, tenant text, tenant_offset bigint) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._require_state(tenant, eventloom._states('erase'));
    IF task = 'archive' THEN
        PERFORM eventloom._require_archivable();
        tenant_offset := least(tenant_offset, eventloom._head(tenant));
    ELSIF eventloom._rules_of(tenant, 'archive') <> '{}' THEN
        RAISE WARNING 'a rule will archive the old events of tenant "%" again', tenant USING HINT = 'Call eventloom.set_archiving().';
    END IF;
    PERFORM eventloom._audit(task || '_log', tenant, jsonb_build_object(CASE task WHEN 'archive' THEN 'up_to' ELSE 'after_offset' END, tenant_offset));
    RETURN tenant_offset::text;
END
$$;

CREATE OR REPLACE PROCEDURE eventloom.archive_log(tenant text, up_to bigint)
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_archive_log';
COMMENT ON PROCEDURE eventloom.archive_log IS 'Moves a tenant''s events up to an offset into the compressed archive, committing in batches.';

CREATE OR REPLACE PROCEDURE eventloom.unarchive_log(tenant text, after_offset bigint DEFAULT 0)
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_unarchive_log';
COMMENT ON PROCEDURE eventloom.unarchive_log IS 'Brings the archived events after an offset back into eventloom.events, committing in batches.';

CREATE OR REPLACE PROCEDURE eventloom.run_maintenance()
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_run_maintenance';
COMMENT ON PROCEDURE eventloom.run_maintenance IS 'Applies the rules of set_expiry and set_archiving in all tenants, committing in batches.';

-- As _needs_worker. Rules are at home wherever timers would be.
CREATE OR REPLACE FUNCTION eventloom._needs_maintenance(signalled boolean) RETURNS boolean
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN eventloom._has_rules() THEN eventloom._timers_are_home(adopt => signalled) ELSE false END
$$;
