-- Importing history from a table or view.
SELECT no_plan();
SET search_path = eventloom, public;
SET client_min_messages = warning;
CREATE ROLE mover IN ROLE eventloom_admin;
DO $$ BEGIN
    PERFORM eventloom.enable_multi_tenancy(), eventloom.create_tenant('a'), eventloom.create_tenant('b', false);
END $$;
SET eventloom.tenant = 'a';

CREATE TABLE public."Old Events" (
    position int, stream varchar, type text, data json, metadata text, tags text[], event_id text, recorded_at timestamptz);
INSERT INTO "Old Events"
SELECT i * 10, 's' || i % 7, 'T', json_build_object('i', i), CASE i % 3 WHEN 1 THEN '{"m": 1}' WHEN 2 THEN 'null' END,
       CASE WHEN i % 100 = 0 THEN '{round,round}'::text[] END, md5(i::text), '2020-01-01 UTC'::timestamptz + i * interval '1 s'
FROM generate_series(1, 2500) i ORDER BY md5(i::text);
SELECT is(tenant_offset, 1::bigint, 'the tenant has an event already') FROM append('s1', 0, NULL, '{"type": "Native"}');

SET ROLE mover;
SELECT throws_ok($$SELECT import_events('a', '"Old Events"')$$, '42501', NULL, 'the source is read with the caller''s rights');
RESET ROLE;
GRANT SELECT ON "Old Events" TO mover;
SET ROLE mover;
SELECT is(import_events('a', '"Old Events"'), 2500::bigint, 'an import');
SELECT is(import_events('a', '"Old Events"'), 0::bigint, 'repeated, takes nothing');
SELECT is(import_events('b', '"Old Events"'), 2500::bigint, 'a tenant in provisioning can import');
SELECT throws_ok($$SELECT import_events('c', '"Old Events"')$$, 'LM005', NULL, 'an unknown one cannot');
RESET ROLE;

SELECT results_eq(
    $$SELECT tenant_offset, stream::text COLLATE "default", stream_version, data, metadata, event_id, recorded_at
      FROM read_log(1, NULL)$$,
    $$SELECT 1 + rank() OVER (ORDER BY position), stream::text,
             (stream = 's1')::int + rank() OVER (PARTITION BY stream ORDER BY position),
             data::jsonb, coalesce(nullif(metadata, 'null'), '{}')::jsonb, event_id::uuid, recorded_at
      FROM "Old Events" ORDER BY position$$, 'events are in position order, with their ids and times');
SELECT is(count(*), 25::bigint, 'tags are indexed') FROM read_log(tags => '{round}');
SELECT is((actor, detail)::text, ('mover', '{"events": 2500, "source": "public.\"Old Events\""}'::jsonb)::text, 'it is audited')
FROM audit WHERE action = 'import_events' ORDER BY acted_at LIMIT 1;

INSERT INTO "Old Events" (position, stream, type) VALUES (30000, 's1', 'Late'), (30001, 'new', 'Late');
SELECT is(import_events('a', '"Old Events"'), 2::bigint, 'a later call takes only newer rows');
SELECT is(ARRAY(SELECT imported_offset(p) FROM unnest('{-5,9,10,19,10000,10009,10010,25000,29999,30001,99999}'::bigint[]) p),
          '{0,0,2,2,1001,1001,1002,2501,2501,2503,2503}', 'old positions translate to offsets');

-- Each bad row follows a batch and a half of good ones.
INSERT INTO "Old Events" (position, stream, type) SELECT i, 'more', 'T' FROM generate_series(40000, 41500) i;
SELECT is(type, '$closed', 'one stream is closed') FROM close_stream('new', 1);
CREATE FUNCTION pg_temp.import_with(bad_row text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE 'INSERT INTO "Old Events" VALUES (' || bad_row || ')';
    RETURN 'imported ' || import_events('a', '"Old Events"');
EXCEPTION WHEN OTHERS THEN RETURN SQLSTATE || ' ' || SQLERRM;
END $$;
SELECT is(pg_temp.import_with(bad_row), error, error)
FROM (VALUES
    ($$50000, NULL, 'T'$$, '22004 "stream" of the row at position 50000 must not be NULL'),
    ($$50000, '', 'T'$$, '22023 "stream" of the row at position 50000 must not be empty'),
    ($$50000, 'new', 'T'$$, 'LM006 "stream" of the row at position 50000 is closed'),
    ($$50000, 's', repeat('t', 257)$$, '54000 "type" of the row at position 50000 is longer than 256 bytes'),
    ($$50000, 's', '$closed'$$, '22023 "type" of the row at position 50000 must not start with "$", which is reserved'),
    ($$50000, 's', 'T', '"\u0000"'$$, '22P05 "data" of the row at position 50000 is not valid as jsonb'),
    ($$50000, 's', 'T', NULL, '{secret'$$, '22P02 "metadata" of the row at position 50000 is not valid as jsonb'),
    ($$50000, 's', 'T', NULL, '[]'$$, '22023 "metadata" of the row at position 50000 must be an object'),
    ($$50000, 's', 'T', NULL, NULL, '{a,NULL}'$$, '22004 element 2 of "tags" of the row at position 50000 must not be NULL'),
    ($$50000, 's', 'T', NULL, NULL, NULL, 'x'$$, '22P02 "event_id" of the row at position 50000 is not valid as uuid'),
    ($$50000, 's', 'T', NULL, NULL, NULL, NULL, 'infinity'$$, '22023 "recorded_at" of the row at position 50000 must be finite'),
    ($$41500, 's', 'T'$$, '22023 the row at position 41500 has the same position as another'),
    ($$NULL, 's', 'T'$$, '22004 a row of public."Old Events" has a NULL position'),
    ($$15, 's', 'T'$$, '22023 the source has gained rows at or below position 30001, which an earlier import passed')
) t (bad_row, error);
SELECT is(head_offset(), 2504::bigint, 'none of them stored anything');

DELETE FROM "Old Events" WHERE position = 10;
SELECT matches(pg_temp.import_with(bad_row), '^22023 the source has gained', why) FROM (VALUES
    ($$15, 's', 'T'$$, 'a late row is noticed though another is gone'), ($$20, 's', 'T'$$, 'also at a position that is taken')
) t (bad_row, why);

CREATE TABLE public.versioned (position int, stream text, type text DEFAULT 'T', data jsonb, source_version int, stream_closed boolean);
GRANT SELECT, UPDATE ON versioned TO mover;
INSERT INTO versioned (position, stream, source_version) VALUES (1, 'x', 1), (2, 'y', NULL), (3, 'x', 3);
SET ROLE mover;
SELECT create_tenant('v', false);
SELECT throws_ok($$SELECT import_events('v', 'versioned')$$, '22023',
                 '"source_version" of the row at position 3 is 3, but the event would get version 2', 'versions are checked');
UPDATE versioned SET source_version = 2 WHERE position = 3;
SELECT import_events('v', 'versioned');
UPDATE versioned SET stream_closed = stream = 'x';
SELECT import_events('v', 'versioned') FROM generate_series(1, 2);
RESET ROLE;
SELECT is(array_agg(stream || stream_version || type ORDER BY tenant_offset), '{x1T,y1T,x2T,x3$closed}',
          'a stream that the source has closed since is closed once') FROM events WHERE tenant = 'v';

CREATE VIEW public.no_data AS SELECT 1 AS position, 's' AS stream, 'T' AS type;
SELECT throws_ok($$SELECT import_events('a', 'no_data')$$, '22023', 'public.no_data has no column "data"', 'a missing column');
CREATE VIEW public.no_zone AS SELECT *, '{}'::jsonb AS data, localtimestamp AS recorded_at FROM no_data;
SELECT throws_like($$SELECT import_events('a', 'no_zone')$$, '%must be timestamp with time zone%', 'a time without a zone');

-- More streams than the version cache holds, each visited twice.
CREATE VIEW public.wide AS
SELECT i AS position, repeat('x', 500) || i % 12000 AS stream, 'T' AS type, '{}'::jsonb AS data
FROM generate_series(100001, 124000) i;
SELECT is(import_events('a', 'wide'), 24000::bigint, 'many streams');
SELECT is(array_agg(DISTINCT stream_version), '{2}', 'all get their versions') FROM list_streams('xxx');

SELECT * FROM finish();
