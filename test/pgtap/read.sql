-- The read functions. Filters are compared with the same question asked in plain SQL.
SELECT no_plan();
SET search_path = eventloom, public;

SELECT is(ARRAY[head_offset(), stream_version('s'), (SELECT count(*) FROM read_log()),
                (SELECT count(*) FROM read_stream('s')), (SELECT count(*) FROM list_streams())],
          '{0,0,0,0,0}', 'a new store is empty');

DO $$ BEGIN
    PERFORM eventloom.append('long', 0, NULL, jsonb_agg('{"type": "L"}'::jsonb)) FROM generate_series(1, 1005);
    PERFORM setseed(0.5);
    FOR i IN 1..3000 LOOP
        PERFORM eventloom.append((ARRAY['a', 'a-1', 'a-2', 'a%', 'B', 'é', 'b-1'])[1 + i % 7], 'any', NULL,
            jsonb_build_object('type', 'T' || floor(random() * 4), 'tags',
                (SELECT jsonb_agg(tag) FROM (VALUES ('common', 0.9), ('half', 0.5), ('some', 0.1), ('rare', 0.005)) t (tag, p)
                 WHERE random() < p AND i > 0)));
    END LOOP;
END $$;

SELECT is(count(*), 1005::bigint, 'a long stream is read whole by default') FROM read_stream('long');
SELECT is(ARRAY(SELECT stream_version FROM read_stream('long', f, t, n, b)), versions::bigint[],
          format('read_stream(%L, %L, %L, %L)', f, t, n, b))
FROM (VALUES (3, 5, NULL, false, '{3,4,5}'), (3, 5, NULL, true, '{5,4,3}'), (3, NULL, 2, false, '{3,4}'),
             (NULL, NULL, 2, true, '{1005,1004}'), (0, 1, NULL, false, '{1}'), (5, 3, NULL, false, '{}'),
             (1006, NULL, NULL, false, '{}'), (1, 9, 0, false, '{}')) AS v (f, t, n, b, versions);
SELECT results_eq($$SELECT * FROM read_stream('é')$$,
    $$SELECT tenant, stream, stream_version, tenant_offset, event_id, type, data, metadata, tags, append_id, recorded_at
      FROM events WHERE stream = 'é' ORDER BY stream_version$$, 'an envelope is the table''s row');

SELECT is((min(tenant_offset), max(tenant_offset))::text, '(1,1000)', 'read_log returns 1,000 from the start') FROM read_log();
SELECT is(count(*), 4005::bigint, 'or, with no limit, everything') FROM read_log(max_count => NULL);
SELECT is(count(*), 0::bigint, 'and nothing after the largest offset') FROM read_log(9223372036854775807);

SELECT is(count(*) FILTER (WHERE got <> wanted), 0::bigint, format('%s filtered pages equal plain SQL', count(*))),
       ok(count(*) FILTER (WHERE wanted <> '{}') > 150, 'and many have events')
FROM (VALUES (0, NULL), (1500, 2500), (3990, 5000)) o (after, up_to),
     (VALUES (7), (5000)) m (max_count),
     (VALUES (NULL::text[]), ('{}'), ('{T1}'), ('{T0,T3,T0}'), ('{none}')) ty (types),
     (VALUES (NULL::text[]), ('{half}'), ('{rare}'), ('{common,rare}'), ('{some,half,common}'), ('{none,common}')) tg (tags),
     (VALUES (NULL), ('a-'), ('a%')) p (prefix),
     LATERAL (SELECT ARRAY(SELECT tenant_offset FROM read_log(after, max_count, up_to, types, tags, prefix)) AS got,
                     ARRAY(SELECT e.tenant_offset FROM events e
                           WHERE e.tenant = 'default' AND e.tenant_offset > after
                             AND e.tenant_offset <= coalesce(up_to, 9999)
                             AND (coalesce(types, '{}') = '{}' OR e.type = ANY (types))
                             AND e.tags @> coalesce(tg.tags, '{}') AND starts_with(e.stream, coalesce(prefix, ''))
                           ORDER BY 1 LIMIT max_count) AS wanted OFFSET 0) r \g (format=unaligned fieldsep='\n')

SELECT is(ARRAY(SELECT tenant_offset FROM read_query(query::jsonb, 1200)),
          ARRAY(SELECT tenant_offset FROM events e
                WHERE tenant_offset > 1200 AND EXISTS (
                    SELECT FROM jsonb_to_recordset(query::jsonb) i (types text[], tags text[])
                    WHERE (i.types IS NULL OR e.type = ANY (i.types)) AND e.tags @> coalesce(i.tags, '{}'))
                ORDER BY 1), 'read_query ' || query)
FROM (VALUES ('[{"tags": ["rare"]}, {"tags": ["some", "half"], "types": ["T2"]}]'),
             ('[{"tags": ["half"], "types": ["T0"]}, {"tags": ["half"], "types": ["T1"]}, {"tags": ["none"]}]'),
             ('[{"types": ["T3"]}, {"tags": ["some", "common"]}]'), ('[{}]')) q (query);
SELECT is(count(*), 4005::bigint, 'an empty query matches everything, uncut') FROM read_query('[]');
SELECT is(count(*), 3::bigint, 'one item needs no array') FROM read_query('{"tags": ["half"]}', max_count => 3);

SELECT results_eq($$SELECT stream COLLATE "C", stream_version FROM list_streams()$$,
    $$SELECT stream, max(stream_version) FROM events GROUP BY 1 ORDER BY 1$$, 'list_streams, in byte order');
SELECT is(ARRAY(SELECT stream FROM list_streams(prefix, after, n)), streams::text[],
          format('list_streams(%L, %L, %L)', prefix, after, n))
FROM (VALUES ('a', NULL, NULL, '{a,a%,a-1,a-2}'), ('a', 'a', 2, '{a%,a-1}'), ('a-', 'B', NULL, '{a-1,a-2}'),
             ('a-', 'a-2', NULL, '{}'), ('', 'b', NULL, '{b-1,long,é}'), ('z', '', NULL, '{}'), (NULL, NULL, 0, '{}')
     ) AS v (prefix, after, n, streams);

-- Cost is counted in buffer accesses, which do not depend on the machine.
CREATE FUNCTION pg_temp.buffers(query text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE plan jsonb;
BEGIN
    EXECUTE query;
    EXECUTE 'EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) ' || query INTO plan;
    RETURN (plan->0->'Plan'->>'Shared Hit Blocks')::bigint + (plan->0->'Plan'->>'Shared Read Blocks')::bigint;
END $$;
DO $$ BEGIN
    PERFORM eventloom.append('long', 'any', NULL, jsonb_agg('{"type": "L", "tags": ["common"]}'::jsonb))
    FROM generate_series(1, 50000);
END $$;
CREATE ROLE reader IN ROLE eventloom_reader;
SET ROLE reader;
SELECT cmp_ok(pg_temp.buffers('SELECT FROM read_log(max_count => NULL)'), '>', 500::bigint, 'the log is long');
SELECT cmp_ok(pg_temp.buffers('SELECT FROM list_streams()'), '<', 100::bigint, 'list_streams does not read it');
SELECT cmp_ok(pg_temp.buffers($$SELECT FROM read_log(tags => '{common,rare}')$$), '<', 300::bigint,
              'nor does a tag filter, under row-level security');
RESET ROLE;

CREATE TABLE kept AS SELECT * FROM read_log();
ALTER TABLE kept ADD COLUMN added int;
SELECT is((SELECT count(added) FROM kept), 0::bigint, 'a copied envelope has nothing behind its last column');

SELECT * FROM finish();
