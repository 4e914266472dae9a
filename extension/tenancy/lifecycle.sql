-- Administration: the tenancy mode, the states of tenants, and who may use them.

CREATE OR REPLACE FUNCTION eventloom.enable_multi_tenancy() RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO eventloom.store (multi_tenant) VALUES (true) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM eventloom._audit('enable_multi_tenancy', NULL);
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.enable_multi_tenancy IS
    'Switches the database to many tenants, for good. The tenant "default" keeps its events.';

CREATE OR REPLACE FUNCTION eventloom.create_tenant(tenant text, activate boolean DEFAULT true) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_tenant';
COMMENT ON FUNCTION eventloom.create_tenant(text, boolean) IS 'Adds a tenant: one row, no DDL.';

CREATE OR REPLACE FUNCTION eventloom.create_tenant(
    tenant eventloom.identifier, activate boolean DEFAULT true, if_not_exists boolean DEFAULT false
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_tenant';
COMMENT ON FUNCTION eventloom.create_tenant(eventloom.identifier, boolean, boolean) IS
    'Adds a tenant or, with if_not_exists, leaves the one that is there.';

-- Whether this transaction wrote the row with that xmin.
CREATE OR REPLACE FUNCTION eventloom._is_uncommitted(writer xid) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_is_uncommitted';

-- Lets a deletion find this transaction, whatever the tenant's state.
CREATE OR REPLACE FUNCTION eventloom._intend_write(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_intend_write';

-- The states that allow an action. The table of them is in states.c.
CREATE OR REPLACE FUNCTION eventloom._states(action text) RETURNS text[]
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_states';

-- Returns the tenant's state, or raises LM005 if it is not one of these.
CREATE OR REPLACE FUNCTION eventloom._require_state(tenant text, states text[]) RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_require_state';

-- The same under the lock that appends take, so after those in flight.
CREATE OR REPLACE FUNCTION eventloom._lock_tenant(tenant text, states text[]) RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    LOCK eventloom.events IN ROW EXCLUSIVE MODE;  -- first, as an append does
    PERFORM FROM eventloom.tenants t WHERE t.tenant = _lock_tenant.tenant FOR NO KEY UPDATE;
    RETURN eventloom._require_state(tenant, states);
END
$$;

-- Sessions remember which tenants may read their protected tables: see fence.c.
CREATE OR REPLACE FUNCTION eventloom._announce_fence() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_announce_fence';

CREATE OR REPLACE FUNCTION eventloom._set_state(tenant text, state text, action text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_triggers('eventloom.tenants', 'UPDATE');
    UPDATE eventloom.tenants t SET state = _set_state.state
    WHERE t.tenant = _set_state.tenant AND t.state <> _set_state.state;
    IF FOUND THEN
        PERFORM eventloom._audit(action, tenant, jsonb_build_object('state', state)), eventloom._wake(tenant);
        IF state <> ALL (eventloom._states('write')) THEN
            PERFORM eventloom._announce_fence();
        END IF;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.suspend_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._lock_tenant(tenant, eventloom._states('suspend'));
    PERFORM eventloom._set_state(tenant, 'suspended', 'suspend_tenant');
END
$$;
COMMENT ON FUNCTION eventloom.suspend_tenant IS
    'Waits for the appends in flight and refuses later ones. Reads go on.';

CREATE OR REPLACE FUNCTION eventloom.grant_tenant(tenant text, role regrole) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(role, 'role'), eventloom._intend_write(eventloom._check_name(tenant, 'tenant', 128));
    PERFORM eventloom._require_state(tenant, eventloom._states('grant'));
    IF NOT EXISTS (SELECT FROM pg_roles r WHERE r.oid = role) THEN
        RAISE undefined_object USING MESSAGE = 'argument "role" names no role';
    END IF;
    PERFORM eventloom._check_triggers('eventloom.tenant_grants', 'INSERT');
    INSERT INTO eventloom.tenant_grants VALUES (tenant, role) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM eventloom._audit('grant_tenant', tenant, jsonb_build_object('role', role));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.grant_tenant IS 'Lets a role, and its members, scope to a tenant.';

CREATE OR REPLACE FUNCTION eventloom.revoke_tenant(tenant text, role regrole) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(role, 'role'), eventloom._check_name(tenant, 'tenant', 128);
    PERFORM eventloom._check_triggers('eventloom.tenant_grants', 'DELETE');
    DELETE FROM eventloom.tenant_grants g
    WHERE g.tenant = revoke_tenant.tenant AND g.role = revoke_tenant.role;
    IF FOUND THEN
        PERFORM eventloom._audit('revoke_tenant', tenant, jsonb_build_object('role', role));
    ELSE
        RAISE WARNING 'role % has no grant of its own for tenant "%"', role, tenant;
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.revoke_tenant IS 'Undoes grant_tenant, for open transactions too.';
