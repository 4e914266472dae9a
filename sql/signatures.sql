-- The public interface. A change here is a change for users.
\pset format unaligned
\pset tuples_only on
SET search_path = eventloom;
SET intervalstyle = postgres;

-- Functions and procedures, with the least roles that may call them
SELECT format(E'%s %s(%s)%s\n    for %s', CASE prokind WHEN 'p' THEN 'procedure' ELSE 'function' END, proname,
              pg_get_function_arguments(p.oid), E'\n    returns ' || pg_get_function_result(p.oid),
              (SELECT string_agg(coalesce(r.rolname, 'everyone'), ', ' ORDER BY r.rolname)
               FROM aclexplode(proacl) a LEFT JOIN pg_roles r ON r.oid = a.grantee WHERE a.grantee <> proowner))
FROM pg_proc p WHERE pronamespace = 'eventloom'::regnamespace AND proname !~ '^_'
ORDER BY proname, pronargs;

-- Tables, views and row types, with the roles that may read them
SELECT format(E'%s %s%s\n%s', CASE relkind WHEN 'r' THEN 'table' WHEN 'v' THEN 'view' ELSE 'type' END, relname,
              (SELECT ' for ' || string_agg(r.rolname, ', ' ORDER BY r.rolname)
               FROM aclexplode(relacl) a JOIN pg_roles r ON r.oid = a.grantee WHERE a.grantee <> relowner),
              (SELECT string_agg(format('    %s %s', attname, format_type(atttypid, atttypmod)), E'\n' ORDER BY attnum)
               FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0))
FROM pg_class c WHERE relnamespace = 'eventloom'::regnamespace AND relkind IN ('r', 'v', 'c') AND relname !~ '^_'
ORDER BY relname;

-- Casts
SELECT format('%s to %s, %s', castsource::regtype, casttarget::regtype,
              CASE castcontext WHEN 'i' THEN 'implicit' WHEN 'a' THEN 'assignment' ELSE 'explicit' END) COLLATE "C"
FROM pg_cast WHERE 'expected_version'::regtype IN (castsource, casttarget) ORDER BY 1;

-- Settings, which exist once a function has loaded the library
SELECT 'any'::expected_version;
SELECT format('%s %s = %L%s, set by %s', name, vartype, boot_val || coalesce(unit, ''),
              coalesce(' of ' || enumvals::text, ' from ' || min_val || ' to ' || max_val), context)
FROM pg_settings WHERE name LIKE 'eventloom.%' ORDER BY name COLLATE "C";

-- Metrics
SELECT name FROM metrics ORDER BY name COLLATE "C";
