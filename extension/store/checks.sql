-- Checks that routines written in SQL begin with.

CREATE OR REPLACE FUNCTION eventloom._check_name(value text, argument text, max_bytes integer) RETURNS text
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_name';

CREATE OR REPLACE FUNCTION eventloom._check_given(value anyelement, argument text) RETURNS void
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_check_given';

-- Before a statement with our rights on one of our tables: refuses a trigger that would borrow them.
CREATE OR REPLACE FUNCTION eventloom._check_triggers("table" regclass, commands text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_check_triggers';

-- For work that must see everything committed before it got a lock.
CREATE OR REPLACE FUNCTION eventloom._require_read_committed(action text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        RAISE invalid_transaction_state USING
            MESSAGE = format('%s needs the READ COMMITTED isolation level', action),
            DETAIL = 'This transaction''s snapshot would hide what others commit meanwhile.';
    END IF;
END
$$;

-- Returns the one of these words that the value is, whatever its case and outer spaces.
CREATE OR REPLACE FUNCTION eventloom._check_word(value text, argument text, words text[]) RETURNS text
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
