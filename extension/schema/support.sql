-- Internals that the other topics share.

CREATE FUNCTION eventloom._check_name(value text, argument text, max_bytes integer) RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_name';

CREATE FUNCTION eventloom._check_given(value anyelement, argument text) RETURNS void
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_given';

-- Runs a statement on an application's table as its owner, whose triggers must not get our
-- rights, past its policies and confined to the tenant, which is $1. Returns the row count.
CREATE FUNCTION eventloom._execute_as_owner("table" regclass, tenant text, statement text) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_execute_as_owner';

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

-- The argument "table" of a function that alters an application's table.
CREATE FUNCTION eventloom._check_own_table(relation regclass) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    class pg_class;
BEGIN
    PERFORM eventloom._check_name(relation::text, 'table', 512);
    SELECT * INTO class FROM pg_class c WHERE c.oid = relation;
    IF NOT FOUND THEN
        RAISE undefined_table USING MESSAGE = 'argument "table" names no table';
    ELSIF class.relkind NOT IN ('r', 'p') OR class.relpersistence = 't'
          OR class.relnamespace::regnamespace::text IN ('eventloom', 'pg_catalog', 'information_schema') THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is not a permanent table of the application', relation);
    ELSIF NOT pg_has_role(class.relowner, 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of table %s', relation);
    END IF;
END
$$;

-- Returns the one of these words that the value is, whatever its case and outer spaces.
CREATE FUNCTION eventloom._check_word(value text, argument text, words text[]) RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    word text := lower(btrim(eventloom._check_name(value, argument, 256)) COLLATE "C");
BEGIN
    IF word <> ALL (words) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "%s" must be one of: %s', argument, array_to_string(words, ', '));
    END IF;
    RETURN word;
END
$$;
