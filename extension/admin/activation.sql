-- Taking a tenant live, or in from another database, which the validator must allow.

CREATE OR REPLACE FUNCTION eventloom._require_valid(refusal text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
DECLARE
    errors text[] := ARRAY(SELECT format('%s: %s', f.rule, f.object)
                           FROM eventloom._isolation_findings f WHERE f.severity = 'error' ORDER BY 1);
BEGIN
    IF errors <> '{}' THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('%s while the validator reports errors', refusal),
            DETAIL = array_to_string(errors[:10], E'\n'),
            HINT = 'Run the fixes that eventloom.validate_tenancy() lists.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.activate_tenant(tenant text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF eventloom._require_state(tenant, eventloom._states('activate')) <> 'active' THEN
        PERFORM eventloom._require_valid(format('tenant "%s" cannot be activated', tenant));
        PERFORM eventloom._lock_tenant(tenant, eventloom._states('activate'));
        PERFORM eventloom._set_state(tenant, 'active', 'activate_tenant');
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.activate_tenant IS
    'Takes a provisioning or suspended tenant live, unless validate_tenancy reports an error.';

-- The answer to a router that plans a move to this database.
CREATE OR REPLACE FUNCTION eventloom._offer_to_receive(tenant text, rows_left boolean) RETURNS jsonb
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fingerprint CONSTANT text := eventloom._move_fingerprint(rows_left);
BEGIN
    PERFORM eventloom._require_valid(format('tenant "%s" cannot move there', tenant));
    RETURN eventloom._move_offer(rows_left, false) || jsonb_build_object('fingerprint', fingerprint);
END
$$;
