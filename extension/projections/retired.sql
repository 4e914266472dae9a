-- Released functions that the library calls only in the schema of 0.1.0, if at all. See install/retired.sql.

CREATE OR REPLACE FUNCTION eventloom._refuse_old_library() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'this internal function served the library of eventloom 0.1.0', HINT = 'Reconnect.';
END
$$;

-- With these, that library found work and recorded it.
CREATE OR REPLACE FUNCTION eventloom._lagging_tenants() RETURNS TABLE (tenant text, head bigint)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS 'SELECT NULL::text, NULL::bigint FROM eventloom._refuse_old_library()';

CREATE OR REPLACE FUNCTION eventloom._lagging_projections(tenant text, target bigint)
    RETURNS TABLE (name text, version integer, due boolean)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp
    AS 'SELECT NULL::text, NULL::integer, NULL::boolean FROM eventloom._refuse_old_library()';

CREATE OR REPLACE FUNCTION eventloom._end_batch(
    tenant text, name text, version integer, reached bigint, event_id uuid, failure text,
    max_attempts integer, first_delay_ms integer
) RETURNS integer
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS 'SELECT NULL::integer FROM eventloom._refuse_old_library()';

CREATE OR REPLACE FUNCTION eventloom._claim_tenant(name text, version integer, lease interval, role oid, only_tenant text)
    RETURNS TABLE (tenant text, checkpoint bigint, token bigint, lease_until timestamptz)
    LANGUAGE sql SET search_path = pg_catalog, pg_temp
    AS 'SELECT NULL::text, NULL::bigint, NULL::bigint, NULL::timestamptz FROM eventloom._refuse_old_library()';
