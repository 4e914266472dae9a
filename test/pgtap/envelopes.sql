-- Whatever the sizes and NULLs in an event, a read returns exactly what the table holds.
SET search_path = eventloom, public;
SELECT no_plan();
SELECT setseed(0.5);

CREATE FUNCTION public.noise(bytes integer) RETURNS text LANGUAGE sql AS $$
    SELECT left(string_agg(md5(random()::text), ''), bytes) FROM generate_series(0, bytes / 32)
$$;
SELECT count(*) FROM generate_series(1, 600) i,
    append(noise(1 + i % 200), 'any', CASE WHEN i % 3 > 0 THEN i || noise(i % 150) END, jsonb_build_object(
        'type', noise(1 + i * 7 % 256),
        'data', CASE i % 5 WHEN 0 THEN repeat('x', i * 100) WHEN 1 THEN noise(i * 20) ELSE noise(i) END,
        'metadata', jsonb_build_object('m', noise(i * 3 % 170)),
        'tags', (SELECT jsonb_agg(noise(40)) FROM generate_series(1, i % 7))));
SELECT count(erase_stream('default', stream, 'asked to')) FROM (SELECT stream FROM events WHERE tenant_offset % 11 = 0) s;

SELECT results_eq('SELECT * FROM read_log(max_count => NULL)',
                  'SELECT tenant, stream, stream_version, tenant_offset, event_id, type, data, metadata, tags, append_id,
                          recorded_at FROM events ORDER BY tenant_offset', 'every column of every event');
SELECT finish();
