-- The archive, in one session. Tenant b has the same events as a, and is never archived.
SELECT no_plan();
\ir support/two_tenants.sql
\ir support/past.sql
\ir support/told.sql

CREATE TABLE public.history AS
SELECT n AS position, 's' || n % 3 AS stream, 'T' || n % 2 AS type, jsonb_build_object('n', n, 'text', 'é\' || n, 'exact', 1.50) AS data,
       jsonb_build_object('trace', n % 7) AS metadata, ARRAY['k' || n % 5, 'own-' || n] AS tags, gen_random_uuid() AS event_id,
       timestamptz '2001-01-01 00:00Z' + n * interval '1 min' AS recorded_at
FROM generate_series(1, 1200) n;
\set batch '[{"type": "A", "data": null}, {"type": "B", "data": [1]}]'
SELECT import_events(set_tenant(t), 'history'), (SELECT count(*) FROM append(t, 'closed', 0, 'retried', :'batch')),
       (SELECT count(*) FROM close_stream('closed', 2, t)), save_snapshot('s1', 390, '1')
FROM unnest('{a, b}'::text[]) t;
CREATE TEMP TABLE original AS TABLE events;

-- The reads and refusals in which the two tenants differ, but for the ids and times of appends.
CREATE FUNCTION public.differences(batch text DEFAULT :'batch') RETURNS SETOF text LANGUAGE sql AS $$
    SELECT call || ': ' || a FROM unnest(ARRAY[
        'read_log(0, NULL)', 'read_log(0, NULL, backward => true)', 'read_log(995, 10)', 'read_log(types => ''{B}'')',
        'read_stream(''s1'')', 'read_stream(''s2'', 100, 350, 200, true)', 'load_stream(''s1'')', 'read_append(''retried'')',
        'read_query(''[{"tags": ["k1"], "types": ["T0"]}, {"tags": ["own-7"]}]'')', 'read_query(''{"tags": ["k2"]}'', backward => true)',
        'list_streams()', '(SELECT head_offset(), stream_version(''s0''), first_version(''s0''), offset_at(''2001-01-01 05:00Z''))',
        '(SELECT * FROM all_events ORDER BY tenant_offset)', format('append(''closed'', 0, ''retried'', %L)', batch),
        'append(''s0'', 400, NULL, ''{"type": "A"}'')', 'append(''s0'', 0, NULL, ''{"type": "A"}'')',
        'append(''closed'', ''any'', NULL, ''{"type": "A"}'')', 'append(''s0'', ''any'', ''retried'', ''{"type": "A"}'')',
        'append_if(''new'', ''{"query": [{"tags": ["own-3"]}]}'', NULL, ''{"type": "A"}'')']) call,
    format('SELECT md5(string_agg((to_jsonb(r) - ''{tenant, event_id, recorded_at, created_at, updated_at}''::text[])::text, '''')) FROM %s r', call) query,
    outcome('app', 'a', query, keep => false) a, outcome('app', 'b', query, keep => false) b
    WHERE a IS DISTINCT FROM b OR a !~ '^([0-9a-f]{32}|LM00[1267])$'
$$;
CREATE FUNCTION public.segments() RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(format('%s %s-%s', tenant, first_offset, last_offset), ', ' ORDER BY tenant, last_offset) FROM archive_segments
$$;
SELECT is_empty('SELECT differences()', 'the tenants begin alike');

SELECT is(outcome('app', 'a', call), '42501', 'only for administrators: ' || call)
FROM unnest(ARRAY[$$CALL archive_log('a', 1)$$, $$CALL unarchive_log('a')$$]) call;
SELECT is(outcome('boss', NULL, call), '2D000', 'not in a transaction: ' || call)
FROM unnest(ARRAY[$$CALL archive_log('a', 1)$$, $$CALL unarchive_log('a')$$, 'CALL run_maintenance()']) call;

CREATE TABLE public.fired (command text);
GRANT INSERT ON fired TO PUBLIC;
CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.fired VALUES (TG_OP); RETURN NULL; END';
CREATE TRIGGER note AFTER INSERT OR DELETE ON events FOR EACH ROW EXECUTE FUNCTION note();

SET ROLE boss;
CALL archive_log('a', 300);
CALL archive_log('a', 1100);
RESET ROLE;
SELECT is(segments(), 'a 1-1000, a 1001-1100', 'a short last segment is filled up');
SELECT results_eq($$SELECT min(tenant_offset), count(*) FROM events WHERE tenant = 'a'$$, 'VALUES (1101::bigint, 103::bigint)', 'the table has the rest');
SELECT is_empty('SELECT differences()', 'no call can tell');
SELECT is(detail, '{"up_to": 300}', 'it is audited') FROM audit WHERE action = 'archive_log' ORDER BY acted_at LIMIT 1;

CALL archive_log('a', 1000000);
SELECT is_empty($$SELECT FROM events WHERE tenant = 'a' UNION ALL SELECT FROM event_tags WHERE tenant = 'a'$$, 'the whole log can be archived');
SELECT is_empty('SELECT differences()', 'and still no call can tell');
SELECT set_eq('SELECT e::text FROM all_events e', 'SELECT e::text FROM original e', 'all_events has every column as it was');

SELECT is(outcome(role, scope, 'SELECT count(*) FROM ' || source), wanted, format('%s in %s: %s', role, scope, source)) FROM (VALUES
    ('alice', NULL, 'all_events', '1203'), ('alice', 'b', 'all_events', 'LM004'), ('app', NULL, 'all_events', 'LM003'),
    ('app', 'b', 'archive_segments', '0'), ('app', 'b', 'log_starts', '0'), ('app', 'b', $$all_events WHERE tenant = 'a'$$, '0'),
    ('alice', NULL, $$_stored_events('b', NULL, 1, 9)$$, 'LM004'), ('app', 'b', $$_stored_events('a', NULL, 1, 9)$$, 'LM004'),
    ('alice', NULL, 'archive_keys', '42501'), ('alice', NULL, 'archived_streams', '42501')) v (role, scope, source, wanted);
SELECT is(has_table_privilege(role, name, 'INSERT, UPDATE, DELETE, TRUNCATE'), false, format('%s cannot write to %s', role, name))
FROM unnest('{app, boss}'::text[]) role,
     unnest('{archive_segments, archive_keys, archived_streams, removed_streams, log_starts, tenant_rules, default_rules}'::text[]) name;

CALL unarchive_log('a', 500);
SELECT is(segments(), 'a 1-500', 'a part can be brought back');
SELECT is_empty('SELECT differences()', 'which no call can tell');
CALL unarchive_log('a');
SELECT set_eq('SELECT e::text FROM events e', 'SELECT e::text FROM original e', 'or all of it');
SELECT set_eq('SELECT tenant, tag, tenant_offset FROM event_tags', 'SELECT tenant, unnest(tags), tenant_offset FROM original', 'with the tags');
SELECT is_empty('SELECT tenant FROM archive_segments UNION SELECT tenant FROM archive_keys UNION SELECT tenant FROM archived_streams',
                'which leaves nothing in the archive');
SELECT is_empty('TABLE fired', 'no trigger has heard of any of this');
DROP TRIGGER note ON events;

-- Changes to archived events
CALL archive_log('a', 1203);
SELECT is(admin(format(call, 'a')), admin(format(call, 'b')), call) FROM unnest(ARRAY[
    $$truncate_stream(%L, 's0', 380, 'old')$$, $$erase_stream(%L, 's2', 'asked')$$,
    $$redact_events(%L, '{"tags": ["k1"]}', '{/data/text}', 'asked', remove_tags => '{own-1}')$$]) call;
SELECT results_eq($$SELECT count(*), count(data), count(data ->> 'text') FROM all_events WHERE tenant = 'a' AND type ~ '^T'$$,
                  'VALUES (821::bigint, 421::bigint, 337::bigint)', 'truncation, erasure and redaction reach them');
SELECT is_empty('SELECT differences()', 'with the same results as in the table');

-- What would not follow the events
CREATE UNIQUE INDEX by_id ON events (tenant, event_id);
SELECT is(admin($$set_archiving('1 day')$$), 'LM009', 'a unique index of the user''s');
DROP INDEX by_id;
CREATE TABLE public.notes (tenant text COLLATE "C", tenant_offset bigint, FOREIGN KEY (tenant, tenant_offset) REFERENCES events);
SELECT is(admin($$set_archiving('1 day')$$), 'LM009', 'a foreign key to the events');
DROP TABLE notes;

UPDATE archive_segments SET body = set_byte(body, 50, get_byte(body, 50) # 1) WHERE first_offset <= 1;
SELECT matches(told('alice', NULL, 'SELECT count(*) FROM read_log()'), '^XX001 .*segment', 'damage is reported');
SELECT is(outcome('alice', NULL, $$SELECT count(*) FROM read_stream('closed')$$), '3', 'and other segments can still be read');
SELECT finish();
