-- admin(call): the outcome of a SELECT as boss.
CREATE FUNCTION public.admin(call text) RETURNS text LANGUAGE sql AS $$ SELECT outcome('boss', NULL, 'SELECT ' || call) $$;

-- versions(tenant): the first and last version that each stream has left, in the table or the archive.
CREATE FUNCTION public.versions(tenant text) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(format('%s %s-%s', stream, first, last), ', ' ORDER BY stream)
    FROM (SELECT stream, min(stream_version) AS first, max(stream_version) AS last FROM all_events e WHERE e.tenant = $1 GROUP BY stream) s
$$;
