-- validate_tenancy and its rules. Each group of rules is a view with the same columns;
-- they print names and expressions, so they need the settings that the function pins.

-- Sorted so that the fixes can be run in order: foreign keys before the keys that they need.
CREATE OR REPLACE FUNCTION eventloom.validate_tenancy()
    RETURNS TABLE (severity text, rule text, object text, problem text, fix text)
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    SELECT * FROM (TABLE eventloom._key_findings
                   UNION ALL TABLE eventloom._table_findings
                   UNION ALL TABLE eventloom._detour_findings
                   UNION ALL TABLE eventloom._role_findings) findings
    ORDER BY severity, rule, object, problem
$$;
COMMENT ON FUNCTION eventloom.validate_tenancy IS
    'Finds the ways in which one tenant could reach another''s data, each with a fix. No rows on a healthy store.';
