-- Upcasters: how stored events of an old type are read.

CREATE TABLE eventloom.upcasters (
    from_type   text COLLATE "C" PRIMARY KEY,
    to_type     text COLLATE "C" NOT NULL,
    function    text,     -- a name and not an OID, so that it can be dropped and made again
    owner       regrole,  -- whom it runs as
    search_path text
);
COMMENT ON TABLE eventloom.upcasters IS 'What create_upcaster has registered.';
SELECT pg_extension_config_dump('eventloom.upcasters', '');
SELECT eventloom._add_invalidation('eventloom.upcasters');

-- The types, with the others that a filter on them matches.
CREATE OR REPLACE FUNCTION eventloom._type_names(types text[]) RETURNS text[]
    LANGUAGE c STABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_type_names';

-- False if it is there already. The public function is in projections/, whose checkpoints it concerns.
CREATE OR REPLACE FUNCTION eventloom._add_upcaster(from_type text, to_type text, function text, owner regrole, search_path text)
    RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    existing eventloom.upcasters;
BEGIN
    PERFORM eventloom._check_type(from_type, 'from_type'), eventloom._check_type(to_type, 'to_type'),
            eventloom._require_read_committed('create_upcaster'), eventloom._check_triggers('eventloom.upcasters', 'INSERT, UPDATE');

    -- Two at once could close a cycle.
    LOCK eventloom.upcasters IN SHARE ROW EXCLUSIVE MODE;
    SELECT * INTO existing FROM eventloom.upcasters u WHERE u.from_type = from_type;
    IF existing.to_type <> to_type THEN
        RAISE duplicate_object USING
            MESSAGE = format('type "%s" has an upcaster already, to "%s"', from_type, existing.to_type),
            HINT = 'Give that type an upcaster in turn, or call eventloom.drop_upcaster() first.';
    ELSIF from_type IN (WITH RECURSIVE chain (type) AS (
                            SELECT to_type COLLATE "C" UNION SELECT u.to_type FROM chain c JOIN eventloom.upcasters u ON u.from_type = c.type)
                        SELECT c.type FROM chain c) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('an upcaster from "%s" to "%s" would make a cycle', from_type, to_type),
            HINT = 'Give each shape of the data a name of its own.';
    ELSIF existing IS NOT DISTINCT FROM ROW(from_type, to_type, function, owner, search_path)::eventloom.upcasters THEN
        RETURN false;
    END IF;

    INSERT INTO eventloom.upcasters VALUES (from_type, to_type, function, owner, search_path)
    ON CONFLICT ON CONSTRAINT upcasters_pkey DO UPDATE SET (function, owner, search_path) = (function, owner, search_path);
    IF cardinality(eventloom._type_names(ARRAY[to_type])) > 1000 THEN
        RAISE program_limit_exceeded USING MESSAGE = format('type "%s" would have more than 1000 names', to_type);
    END IF;
    PERFORM eventloom._audit('create_upcaster', NULL,
        jsonb_build_object('from_type', from_type, 'to_type', to_type, 'function', function, 'owner', owner));
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.drop_upcaster(from_type text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_name(from_type, 'from_type', 256), eventloom._check_triggers('eventloom.upcasters', 'DELETE');
    DELETE FROM eventloom.upcasters u WHERE u.from_type = from_type;
    PERFORM eventloom._audit('drop_upcaster', NULL, jsonb_build_object('from_type', from_type)) WHERE FOUND;
    RETURN FOUND;
END
$$;
COMMENT ON FUNCTION eventloom.drop_upcaster IS 'Has events of a type read as they were stored again. False if it has no upcaster.';

-- It has its owner's rights: definitions are the same for all tenants.
CREATE OR REPLACE VIEW eventloom.event_types AS
SELECT coalesce(d.type, u.from_type) AS type, d.type IS NOT NULL AS defined, d.rule,
       d.type IS NOT NULL OR NOT EXISTS (SELECT FROM eventloom.types_required) AS accepted,
       u.to_type AS upcast_to, u.function AS upcaster
FROM eventloom.defined_types d FULL JOIN eventloom.upcasters u ON u.from_type = d.type;
COMMENT ON VIEW eventloom.event_types IS 'Each type that is defined or has an upcaster, and whether appends accept it.';
