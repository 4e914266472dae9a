-- validate_tenancy. Each group of its rules is a view with the same columns;
-- they print names and expressions, so they need the settings that the function pins.

-- The groups in which a finding can be an error. They read the catalog, and none of the tenants' data.
-- A condition on the severity spares the work for warnings. Where the severity is computed it would only make
-- the planner expect single rows and choose nested loops, so OFFSET keeps it out.
CREATE OR REPLACE VIEW eventloom._isolation_findings WITH (security_invoker) AS
(TABLE eventloom._key_findings OFFSET 0)
UNION ALL TABLE eventloom._table_findings
UNION ALL (TABLE eventloom._detour_findings OFFSET 0)
UNION ALL TABLE eventloom._role_findings;

-- Sorted so that the fixes can be run in order: foreign keys before the keys that they need.
CREATE OR REPLACE FUNCTION eventloom.validate_tenancy()
    RETURNS TABLE (severity text, rule text, object text, problem text, fix text)
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    SELECT * FROM (TABLE eventloom._isolation_findings
                   UNION ALL TABLE eventloom._handler_findings
                   UNION ALL TABLE eventloom._upcaster_findings
                   UNION ALL TABLE eventloom._capture_findings
                   UNION ALL TABLE eventloom._log_findings
                   UNION ALL TABLE eventloom._move_findings) findings
    ORDER BY severity, rule, object, problem
$$;
COMMENT ON FUNCTION eventloom.validate_tenancy IS
    'Finds ways from one tenant to another''s data, and broken projections, upcasters, captures and logs. No rows on a healthy store.';
