-- findings(steps, fixing): the validator's findings after these statements, which are then undone. A finding
-- with no fix is marked with "!". With `fixing`, the fixes are run first.
CREATE FUNCTION public.findings(steps text, fixing boolean DEFAULT false) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result text;
    fix text;
BEGIN
    EXECUTE steps;
    RESET ROLE;
    FOREACH fix IN ARRAY ARRAY(SELECT f.fix FROM eventloom.validate_tenancy() f WHERE fixing AND f.fix IS NOT NULL) LOOP
        EXECUTE fix;
    END LOOP;
    SELECT string_agg(DISTINCT f.severity || ' ' || f.rule || CASE WHEN f.fix IS NULL THEN '!' ELSE '' END, ', ')
    INTO result FROM eventloom.validate_tenancy() f;
    RAISE SQLSTATE 'T0000';
EXCEPTION WHEN SQLSTATE 'T0000' THEN
    RETURN result;
END
$$;
