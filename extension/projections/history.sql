-- Whether a projection that starts again can have all of its events.

-- The tenants, or the one, in which events of its types have been removed after the place where it starts.
CREATE OR REPLACE FUNCTION eventloom._lacking_history(name text, version integer, only_tenant text) RETURNS SETOF text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT s.tenant COLLATE "default"
    FROM (SELECT * FROM eventloom.log_starts s WHERE s.tenant = only_tenant UNION ALL SELECT * FROM eventloom.log_starts WHERE only_tenant IS NULL) s
    JOIN eventloom.projections p ON (p.name, p.version) = ($1, $2)
    WHERE s.last_removed > eventloom._start_of(s.tenant, p.name, p.version)
      AND coalesce(s.removed_types && eventloom._type_names(p.types), true)
      AND (SELECT t.state FROM eventloom.tenants t WHERE t.tenant = s.tenant) = ANY (eventloom._states('write'))
    ORDER BY s.tenant
$$;

-- Raises LM009 if so, or only warns.
CREATE OR REPLACE FUNCTION eventloom._check_history(name text, version integer, only_tenant text, refuse boolean) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    message text := (
        SELECT format('history is missing: events for projection "%s" version %s have been removed from tenant "%s"%s', name, version,
                      min(t), CASE WHEN count(*) > 1 THEN format(' and %s more', count(*) - 1) END)
        FROM eventloom._lacking_history(name, version, only_tenant) t HAVING count(*) > 0);
BEGIN
    IF message IS NOT NULL AND refuse THEN
        RAISE SQLSTATE 'LM009' USING MESSAGE = message, HINT = 'To build it from the events that are left, pass partial => true.';
    ELSIF message IS NOT NULL THEN
        RAISE WARNING '%', message USING DETAIL = 'It gets only the events that are left.';
    END IF;
END
$$;
