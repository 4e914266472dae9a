-- outcome(role, scope, statement): the first value that the statement returns as text, 'done' if it
-- returns no rows, or its SQLSTATE. The scope is set as any client could set it; NULL leaves none.
CREATE FUNCTION public.outcome(role text, scope text, statement text, keep boolean DEFAULT true) RETURNS text
    LANGUAGE plpgsql AS $$
DECLARE
    result text := 'done';
BEGIN
    PERFORM set_config('eventloom.tenant', coalesce(scope, ''), true), set_config('role', coalesce(role, 'none'), true);
    IF statement ~* '^\s*(select|with|table)|returning' THEN
        EXECUTE statement INTO result;
    ELSE
        EXECUTE statement;
    END IF;
    SET CONSTRAINTS ALL IMMEDIATE;
    IF NOT keep THEN
        RAISE SQLSTATE 'T0000';
    END IF;
    PERFORM set_config('eventloom.tenant', '', true), set_config('role', 'none', true);
    RETURN result;
EXCEPTION
    WHEN SQLSTATE 'T0000' THEN RETURN result;
    WHEN OTHERS THEN RETURN SQLSTATE;
END
$$;
