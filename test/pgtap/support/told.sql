-- told(role, scope, statement): as outcome(), but an error comes with its message.
CREATE FUNCTION public.message_of(statement text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE statement;
    RETURN 'no error';
EXCEPTION WHEN OTHERS THEN
    RETURN SQLSTATE || ' ' || SQLERRM;
END
$$;
CREATE FUNCTION public.told(role text, scope text, statement text) RETURNS text LANGUAGE sql AS $$
    SELECT public.outcome(role, scope, format('SELECT public.message_of(%L)', statement))
$$;
