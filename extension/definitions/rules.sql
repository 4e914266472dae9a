-- The types of events that the database knows, and the rules for their data.

CREATE TABLE eventloom.defined_types (
    type text COLLATE "C" PRIMARY KEY,
    rule jsonpath
);
COMMENT ON TABLE eventloom.defined_types IS 'What define_event_type has defined. Read event_types instead.';
SELECT pg_extension_config_dump('eventloom.defined_types', '');
SELECT eventloom._add_invalidation('eventloom.defined_types');

CREATE TABLE eventloom.types_required (singleton boolean PRIMARY KEY CHECK (singleton));
COMMENT ON TABLE eventloom.types_required IS 'It has a row while new events must have a defined type.';
SELECT pg_extension_config_dump('eventloom.types_required', '');
SELECT eventloom._add_invalidation('eventloom.types_required');

CREATE OR REPLACE FUNCTION eventloom._is_predicate(rule jsonpath) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_is_predicate';

CREATE OR REPLACE FUNCTION eventloom._check_type(type text, argument text) RETURNS void
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF starts_with(eventloom._check_name(type, argument, 256), '$') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('argument "%s" must not start with "$", which is reserved', argument);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.define_event_type(type text, rule jsonpath DEFAULT NULL) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_type(type, 'type'), eventloom._check_triggers('eventloom.defined_types', 'INSERT, UPDATE');
    IF octet_length(rule::text) > 65536 THEN
        RAISE program_limit_exceeded USING MESSAGE = 'argument "rule" is longer than 65536 bytes';
    ELSIF NOT eventloom._is_predicate(rule) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'argument "rule" must be a predicate, and this path selects values',
            HINT = 'Compare, as in $.amount > 0, or write exists($.amount).';
    ELSIF strpos(regexp_replace(rule::text, E'"(\\\\.|[^"\\\\])*"', '""', 'g'), '$""') > 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "rule" has a variable, which nothing would give a value';
    END IF;
    INSERT INTO eventloom.defined_types AS d VALUES (type, rule)
    ON CONFLICT ON CONSTRAINT defined_types_pkey DO UPDATE SET rule = rule WHERE d.rule::text IS DISTINCT FROM rule::text;
    IF FOUND THEN
        PERFORM eventloom._audit('define_event_type', NULL, jsonb_build_object('type', type, 'rule', rule));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.define_event_type IS
    'Defines a type in all tenants, with a predicate that the data of its new events must meet. It replaces an earlier rule.';

CREATE OR REPLACE FUNCTION eventloom.undefine_event_type(type text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_name(type, 'type', 256), eventloom._check_triggers('eventloom.defined_types', 'DELETE');
    DELETE FROM eventloom.defined_types d WHERE d.type = type;
    PERFORM eventloom._audit('undefine_event_type', NULL, jsonb_build_object('type', type)) WHERE FOUND;
    RETURN FOUND;
END
$$;
COMMENT ON FUNCTION eventloom.undefine_event_type IS 'Removes a type''s definition and rule. False if it has none.';

CREATE OR REPLACE FUNCTION eventloom.require_event_types(required boolean) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given(required, 'required'), eventloom._check_triggers('eventloom.types_required', 'INSERT, DELETE');
    IF required THEN
        INSERT INTO eventloom.types_required VALUES (true) ON CONFLICT DO NOTHING;
    ELSE
        DELETE FROM eventloom.types_required;
    END IF;
    PERFORM eventloom._audit('require_event_types', NULL, jsonb_build_object('required', required)) WHERE FOUND;
END
$$;
COMMENT ON FUNCTION eventloom.require_event_types IS 'Sets whether appends refuse the types that are not defined.';
