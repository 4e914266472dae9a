-- What bad input is told. Each call shows its SQLSTATE, message, detail and hint.
\pset format unaligned
\pset tuples_only on
SET search_path = eventloom;
CREATE FUNCTION pg_temp.try(call text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE detail text; hint text;
BEGIN
    EXECUTE 'SELECT ' || call;
    RETURN 'accepted';
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
    RETURN concat_ws(E'\n      ', SQLSTATE || ' ' || SQLERRM, nullif(detail, ''), nullif(hint, ''));
END $$;
CREATE FUNCTION pg_temp.events(events jsonb) RETURNS text LANGUAGE sql
    AS $$SELECT pg_temp.try(format($q$append('s', 'any', 'id', %L)$q$, events))$$;
BEGIN;

-- Arguments
SELECT pg_temp.try($$append(NULL, 'any', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('', 'any', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append(repeat('s', 513), 'any', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('', 's', 'any', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append(repeat('t', 129), 's', 'any', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('acme', 's', 'any', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', NULL, 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', -1, 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', 1.5, 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', 'NaN'::numeric, 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', 'undefined', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', '', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', '99999999999999999999', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', 'any', '', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', 'any', repeat('i', 257), '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', 'any', now(), '{"type": "A"}')$$);

-- Events
SELECT pg_temp.events(NULL);
SELECT pg_temp.events('[]');
SELECT pg_temp.events('null');
SELECT pg_temp.events('"[{\"type\": \"A\"}]"');
SELECT pg_temp.events('[{"type": "A"}, [{"type": "A"}]]');
SELECT pg_temp.events('[{"type": "A"}, {"data": {}}]');
SELECT pg_temp.events('[{"Type": "A"}]');
SELECT pg_temp.events('{"type": "A", "payload": "secret"}');
SELECT pg_temp.events('{"type": 7}');
SELECT pg_temp.events('{"type": ""}');
SELECT pg_temp.events('{"type": "$closed"}');
SELECT pg_temp.events(jsonb_build_object('type', repeat('t', 257)));
SELECT pg_temp.events('{"type": "A", "metadata": "secret"}');
SELECT pg_temp.events('{"type": "A", "tags": "x"}');
SELECT pg_temp.events('{"type": "A", "tags": ["x", null]}');
SELECT pg_temp.events('{"type": "A", "tags": [""]}');
SELECT pg_temp.events(jsonb_build_object('type', 'A', 'tags', jsonb_agg(i::text))) FROM generate_series(1, 65) i;
SELECT pg_temp.events(jsonb_agg(0)) FROM generate_series(1, 100001);
SELECT pg_temp.try($$append('s', 'any', 'id', jsonb_build_object('type', 'A', 'data', repeat('x', 67108864)))$$);

-- jsonb itself refuses a NUL, before eventloom sees the batch.
SELECT left(pg_temp.try($$append('s', 'any', 'id', '[{"type": "A"}, {"type": "A", "data": "\u0000"}]')$$), 5);

-- Several streams, and conditions
SELECT pg_temp.try($$append_many('id', '[]')$$);
SELECT pg_temp.try($$append_many('id', '[{"stream": "s", "events": [{"type": "A"}]}]')$$);
SELECT pg_temp.try($$append_many('id', '[{"stream": "s", "expected": -1}]')$$);
SELECT pg_temp.try($$append_many('id', '[{"stream": "s", "expected": "soon"}]')$$);
SELECT pg_temp.try($$append_many('id', '[{"stream": "s", "expected": 0}, {"stream": "t", "expected": 0, "events": [{}]}]')$$);
SELECT pg_temp.try($$append_many('id', (SELECT jsonb_agg(0) FROM generate_series(1, 100001)))$$);
SELECT pg_temp.try($$append_if('s', NULL, 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append_if('s', '{"after": 3}', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append_if('s', '{"query": [], "after": "x"}', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$append_if('s', '{"query": [{"tag": "x"}]}', 'id', '{"type": "A"}')$$);
SELECT pg_temp.try($$read_query((SELECT jsonb_agg(0) FROM generate_series(1, 1001)))$$);

-- Reads
SELECT pg_temp.try($$read_stream(NULL)$$);
SELECT pg_temp.try($$read_stream('s', max_count => -1)$$);
SELECT pg_temp.try($$read_log(NULL)$$);
SELECT pg_temp.try($$read_log(types => '{A,NULL}')$$);

-- None of that used up an offset or the append id.
SELECT tenant_offset, was_idempotent_replay FROM append('s', 'no_stream', 'id', '{"type": "B", "tags": ["x"]}');

-- Refusals
SELECT pg_temp.try($$append('s', 0, 'other', '{"type": "A"}')$$);
SELECT pg_temp.try($$append('s', 0, 'id', '{"type": "B", "data": "secret"}')$$);
SELECT pg_temp.try($$append_if('s', '{"query": [{"tags": ["x"]}]}', 'other', '{"type": "A"}')$$);
SELECT type FROM close_stream('s', 1);
SELECT pg_temp.try($$append('s', 2, 'other', '{"type": "A"}')$$);
SELECT enable_multi_tenancy();
SELECT pg_temp.try($$head_offset()$$);
SELECT pg_temp.try($$head_offset(set_tenant('acme'))$$);
SELECT set_tenant('default');
SELECT pg_temp.try($$head_offset('acme')$$);
ROLLBACK;
