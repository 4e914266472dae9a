-- Administration: the tenancy mode, new tenants, and who may use them.

CREATE FUNCTION eventloom.enable_multi_tenancy() RETURNS void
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

CREATE FUNCTION eventloom.create_tenant(tenant text, activate boolean DEFAULT true) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    IF NOT EXISTS (SELECT FROM eventloom.store s WHERE s.multi_tenant) THEN
        RAISE SQLSTATE 'LM004' USING
            MESSAGE = format('tenant "%s" cannot be created in a single-tenant store', tenant),
            HINT = 'Call eventloom.enable_multi_tenancy() first.';
    END IF;
    INSERT INTO eventloom.tenants (tenant, state)
    VALUES (create_tenant.tenant, CASE WHEN activate THEN 'active' ELSE 'provisioning' END);
    PERFORM eventloom._audit('create_tenant', tenant);
END
$$;
COMMENT ON FUNCTION eventloom.create_tenant IS 'Adds a tenant: one row, no DDL.';

CREATE FUNCTION eventloom.grant_tenant(tenant text, role regrole) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    INSERT INTO eventloom.tenant_grants VALUES (tenant, role) ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('grant_tenant', tenant, jsonb_build_object('role', role));
END
$$;
COMMENT ON FUNCTION eventloom.grant_tenant IS 'Lets a role, and its members, scope to a tenant.';

CREATE FUNCTION eventloom.revoke_tenant(tenant text, role regrole) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_name(tenant, 'tenant', 128);
    DELETE FROM eventloom.tenant_grants g
    WHERE g.tenant = revoke_tenant.tenant AND g.role = revoke_tenant.role;
    PERFORM eventloom._audit('revoke_tenant', tenant, jsonb_build_object('role', role));
END
$$;
COMMENT ON FUNCTION eventloom.revoke_tenant IS 'Undoes grant_tenant, for open transactions too.';
