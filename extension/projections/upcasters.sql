-- create_upcaster. It pins its registrant as a projection does, and it changes which events projections get.

CREATE TRIGGER pin_registrant AFTER INSERT OR UPDATE OF owner OR DELETE ON eventloom.upcasters
    FOR EACH ROW EXECUTE FUNCTION eventloom._pin_registrant();
ALTER TABLE eventloom.upcasters ENABLE ALWAYS TRIGGER pin_registrant;

CREATE OR REPLACE FUNCTION eventloom._create_upcaster(from_type text, to_type text, function text, owner regrole, search_path text)
    RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    old_names text[] := eventloom._type_names(ARRAY[from_type]);
    widened text;
BEGIN
    IF NOT eventloom._add_upcaster(from_type, to_type, function, owner, search_path) THEN
        RETURN;
    END IF;
    PERFORM eventloom._warn_of_lent_rights(function, owner, search_path, 'upcaster') WHERE function IS NOT NULL;

    -- One that lists only one of the two names has passed over the events of the other.
    SELECT string_agg(format('"%s" version %s', p.name, p.version), ', ' ORDER BY p.name, p.version) INTO widened
    FROM eventloom.projections p
    WHERE to_type <> ALL (old_names) AND eventloom._type_names(p.types) @> ARRAY[from_type, to_type]
      AND NOT p.types @> ARRAY[from_type, to_type];
    IF widened IS NOT NULL THEN
        RAISE NOTICE 'from their checkpoints on, these projections get both "%" and "%": %', from_type, to_type, widened
            USING HINT = 'Rebuild or replay those that have passed over such events.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.create_upcaster(from_type text, to_type text, function text DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_create_upcaster';
COMMENT ON FUNCTION eventloom.create_upcaster IS
    'Has events of one type read as another, with their data passed through an IMMUTABLE function from jsonb to jsonb.';
