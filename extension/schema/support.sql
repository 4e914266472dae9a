-- Internals that the other topics share.

CREATE FUNCTION eventloom._check_name(value text, argument text, max_bytes integer) RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_name';

-- The role that called into a SECURITY DEFINER function.
CREATE FUNCTION eventloom._caller() RETURNS regrole
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_caller';

CREATE FUNCTION eventloom._counters() RETURNS TABLE (name text, value bigint)
    LANGUAGE c PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_counters';

CREATE FUNCTION eventloom._invalidate() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_invalidate';

-- For work that must see everything committed before it got a lock.
CREATE FUNCTION eventloom._require_read_committed(action text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        RAISE invalid_transaction_state USING
            MESSAGE = format('%s needs the READ COMMITTED isolation level', action),
            DETAIL = 'This transaction''s snapshot would hide what others commit meanwhile.';
    END IF;
END
$$;
