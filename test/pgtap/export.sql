-- export_tenant and import_tenant.
SELECT no_plan();
\ir support/two_tenants.sql

CREATE VIEW public.history AS
SELECT i * 10 AS position, 'old' AS stream, 'T' AS type, to_jsonb(repeat('x', 900)) AS data FROM generate_series(1, 1500) i;
SELECT create_projection('out', 1, mode => 'external'), import_events('a', 'history');
CALL put('b', 's', 'Other');
DO $$ BEGIN
    PERFORM set_tenant('a');
    PERFORM append('s', 0, 'id-1', '[{"type": "A", "data": null, "tags": ["t", "u"]}, {"type": "B", "data": 1.50, "metadata": {"m": 1}}]');
    PERFORM append('gone', 0, 'id-2', '{"type": "A", "data": "private", "tags": ["t"]}'), append('shut', 0, NULL, '{"type": "A"}');
    PERFORM erase_stream('a', 'gone', 'asked to'), close_stream('shut', 1), save_snapshot('s', 1, 'null');
    PERFORM save_checkpoint('out', 1, 0, 60);
    PERFORM claim_tenant('out', 1, '1 day');
END $$;

SET ROLE boss;
SET timezone = 'Asia/Tokyo';
CREATE TABLE public.exported AS SELECT record, random() AS noise FROM export_tenant('a') record ORDER BY 2;
SET timezone = 'America/Lima';
SELECT is(import_tenant('copy', 'exported'), 1506::bigint, 'an export loads in any order');
RESET ROLE;
SELECT is(state, 'provisioning', 'the tenant waits to be activated') FROM tenants WHERE tenant = 'copy';
SELECT bag_eq(format($$SELECT to_jsonb(t) - 'tenant' AS r, %s FROM %s t WHERE tenant = 'copy'$$, extra, t),
              format($$SELECT to_jsonb(t) - 'tenant' AS r, %s FROM %s t WHERE tenant = 'a'$$, extra, t), t || ' are the same')
FROM (VALUES ('events', 'data::text'), ('event_tags', '0'), ('snapshots', '0'), ('checkpoints', '0'), ('imported_positions', '0')) v (t, extra);

SELECT activate_tenant('copy');
SELECT is(outcome('app', 'copy', 'SELECT ' || call), wanted, call) FROM (VALUES
    ($$bool_and(was_idempotent_replay) FROM append('s', 0, 'id-1', '[{"type": "A", "data": null, "tags": ["t", "u"]}, {"type": "B", "data": 1.5}]')$$, 'true'),
    ($$(stream_version, tenant_offset) FROM append('s', 2, NULL, '{"type": "C"}')$$, '(3,1507)'),
    ($$append('shut', 'any', NULL, '{"type": "C"}')$$, 'LM006'),
    ($$count(*) FROM read_log(tags => '{t}')$$, '1'), ('imported_offset(25)', '2')) v (call, wanted);

CREATE FUNCTION public.refusal(records text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE TEMP VIEW source AS %s', records);
    PERFORM import_tenant('refused', 'source');
    RAISE invalid_parameter_value USING MESSAGE = 'accepted';
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN SQLERRM;
END $$;
-- As an edit that also corrects the trailer would leave it.
CREATE FUNCTION public.resealed(change text, kind text DEFAULT 'event', at int DEFAULT 7, without text DEFAULT '') RETURNS text LANGUAGE sql AS $$
    SELECT format($query$
        WITH body AS (SELECT CASE WHEN record ->> 'kind' = %1$L AND (%1$L <> 'event' OR record -> 'tenant_offset' = '%3$s')
                                  THEN (record || %2$L) - %4$L ELSE record END AS r FROM exported WHERE record ->> 'kind' <> 'trailer')
        TABLE body UNION ALL SELECT record || jsonb_build_object('checksum', (SELECT sum(_digest(r))::text FROM body))
        FROM exported WHERE record ->> 'kind' = 'trailer'$query$, kind, change, at, without)
$$;
CREATE SEQUENCE public.passes;
SELECT matches(refusal(records), cause, cause) FROM (VALUES
    ($$SELECT record FROM exported WHERE false$$, 'no header'),
    ($$SELECT record FROM exported WHERE record ->> 'kind' <> 'trailer'$$, 'no trailer, so it is truncated'),
    ($$SELECT record FROM exported WHERE record ->> 'type' IS DISTINCT FROM 'B'$$, '1505 event records.*1506.*truncated'),
    ($$SELECT record FROM exported, generate_series(1, 2)$$, 'repeated or mixed'),
    ($$SELECT record FROM exported UNION ALL SELECT record FROM exported WHERE record ? 'state'$$, 'snapshot.*partly repeated'),
    ($$SELECT replace(record::text, '1.50', '1.51')::jsonb FROM exported$$, 'edited'),
    ($$SELECT replace(record::text, '"format": 1', '"format": 3')::jsonb FROM exported$$, 'format is not 1'),
    ($$SELECT record FROM exported UNION ALL VALUES ('[1]'::jsonb)$$, 'not export records'),
    ($$SELECT record::text FROM exported$$, 'exactly one jsonb column'),
    (resealed('{"tenant_offset": 9999}'), 'gap'), (resealed('{"stream": "other"}'), 'gap'),
    (resealed('{"event_id": "?"}'), 'malformed'), (resealed('{"tenant_offset": 8}'), 'collides'),
    (resealed('{"stream": "late"}', 'snapshot'), 'snapshot beyond'), (resealed('{"tenant_offset": 9999}', 'checkpoint'), 'checkpoint'),
    ($$SELECT replace(record::text, '1.50', CASE WHEN (SELECT nextval('passes')) = 1 THEN '1.50' ELSE '1.51' END)::jsonb
       FROM exported$$, 'changed while it was being read')) v (records, cause);

-- What no append could have stored. The tenant "small" has these offsets:
-- 1 and 2, one append to s; 3, erased; 4, in shut; 5, the $erased of 3; 6, the $closed of 4; 7, imported.
ALTER TABLE exported RENAME TO large;
CREATE VIEW public.one_event AS SELECT 1 AS position, 'old' AS stream, 'T' AS type, '{}'::jsonb AS data;
DO $$ BEGIN
    PERFORM create_tenant('small'), set_tenant('small');
    PERFORM append('s', 0, 'id-1', '[{"type": "A"}, {"type": "B"}]'), append('gone', 0, NULL, '{"type": "A"}');
    PERFORM append('shut', 0, NULL, '{"type": "A"}'), erase_stream('small', 'gone', 'asked to'), close_stream('shut', 1);
    PERFORM import_events('small', 'one_event'), save_snapshot('s', 1, '1'), save_checkpoint('out', 1, 0, 1);
END $$;
SET ROLE boss;
CREATE TABLE public.exported AS SELECT export_tenant('small') AS record;
SELECT matches(refusal(resealed(change, 'event', at, without)), 'export is refused', format('%s at %s, less "%s"', change, at, without))
FROM (VALUES
    ('{"type": "$snapshot"}', 7, ''), ('{"type": 5}', 7, ''), ('{"stream": ""}', 7, ''), ('{"metadata": null}', 7, ''),
    ('{"tags": [""]}', 7, ''), ('{"tags": ["t", "t"]}', 7, ''), ('{"tags": [1]}', 7, ''),
    (jsonb_build_object('tags', ARRAY[repeat('t', 257)])::text, 7, ''),
    ('{"recorded_at": "infinity"}', 7, ''), ('{"recorded_at": "now"}', 7, ''), ('{"surprise": 1}', 7, ''),
    ('{"append_id": ""}', 7, ''), ('{"append_id": "id-1"}', 7, ''), ('{"append_id": "other"}', 2, ''),
    ('{"append_position": 0}', 7, ''), ('{"append_position": 3}', 7, ''), ('{"append_position": 2}', 1, ''),
    ('{"type": "$closed"}', 2, ''), ('{"type": "$closed"}', 4, ''), ('{"type": "$erased"}', 6, ''), ('{"type": "$erased"}', 7, ''),
    ('{"type": "A"}', 5, ''), ('{}', 7, 'data'), ('{"erased": true}', 7, 'data'), ('{"erased": true}', 7, ''),
    ('{"data": "back"}', 3, 'erased'), ('{"metadata": {"ip": 1}}', 3, ''), ('{"tags": ["t"]}', 3, '')) v (change, at, without);
SELECT matches(refusal(resealed(change, kind)), 'export is refused', kind || change) FROM (VALUES
    ('snapshot', '{"stream": "gone"}'), ('snapshot', '{"saved_at": "infinity"}'), ('checkpoint', '{"name": ""}'),
    ('checkpoint', '{"attempts": -1}'), ('checkpoint', '{"failed_offset": 99}'), ('checkpoint', '{"lease_until": "infinity"}'),
    ('positions', '{"first_offset": 8}'), ('positions', '{"first_offset": 1, "positions": ["2", "1"]}'),
    ('positions', '{"first_offset": 1, "positions": ["1", null]}')) v (kind, change);
SELECT is(import_tenant('sound', 'exported'), 7::bigint, 'unchanged, it loads');
RESET ROLE;
DROP TABLE exported;
ALTER TABLE large RENAME TO exported;

SELECT create_tenant('empty', false);
SELECT is(outcome('boss', NULL, 'SELECT ' || call), '42501', call) FROM (VALUES
    ($$_store_records('empty', ARRAY(SELECT record FROM exported WHERE record -> 'tenant_offset' = '9'))$$),
    ($$_begin_import('empty')$$), ($$_end_import('empty', '{}')$$)) v (call);
SELECT throws_ok($$SELECT _store_records('empty', ARRAY(SELECT record || '{"type": "$snapshot"}' FROM exported
                                                        WHERE record -> 'tenant_offset' = '1'))$$,
                 '22023', NULL, 'the events of a move are checked too');
SELECT is_empty($$SELECT tenant FROM tenants WHERE tenant = 'refused' UNION ALL SELECT tenant FROM events WHERE tenant = 'refused'$$,
                'a refused export leaves nothing');

SELECT import_tenant('twice', 'exported');
SELECT is(outcome('boss', NULL, format($$SELECT import_tenant(%L, 'exported')$$, t)), 'LM009', t || ' is not imported over')
FROM unnest('{twice, a, b}'::text[]) t;
CREATE TABLE public.private AS SELECT record FROM exported;
SELECT is(outcome('boss', NULL, $$SELECT import_tenant('c', 'private')$$), '42501', 'the source is read with the caller''s rights');
SELECT is(outcome('app', 'a', $$SELECT export_tenant('a')$$), '42501', 'exports are for administrators');

UPDATE tenants SET state = 'moved' WHERE tenant = 'b';
SELECT is(outcome('boss', NULL, $$SELECT export_tenant('b')$$), 'LM005', 'the copy that a move leaves is not exported');

-- Importing over a deleted tenant
SET ROLE boss;
CREATE TABLE public.handled (tenant text, mode text);
CREATE FUNCTION public.note_inline(e envelope) RETURNS void LANGUAGE sql AS $$INSERT INTO handled (mode) VALUES ('inline')$$;
CREATE FUNCTION public.note_async(e envelope) RETURNS void LANGUAGE sql AS $$INSERT INTO handled (mode) VALUES ('async')$$;
SELECT protect_table('handled');
SELECT create_projection(mode, 1, 'note_' || mode, mode, '{B}') FROM unnest('{inline, async}'::text[]) mode;
RESET ROLE;
SELECT suspend_tenant('a'), decide_retention('a', 'delete', 'restore');
CALL delete_tenant('a');
SELECT is(outcome('boss', NULL, $$SELECT export_tenant('a')$$), 'LM005', 'a deleted tenant has nothing to export');
SELECT import_tenant('a', 'exported');
SELECT is_empty($$SELECT FROM handled WHERE tenant = 'a'$$, 'an import runs no projection');
SELECT outcome('boss', NULL, $$SELECT count(replay_projection('a', name, version)) FROM projections WHERE mode <> 'external'$$) \gset
SELECT activate_tenant('a');
CALL run_projections();
SELECT bag_eq($$SELECT mode FROM handled WHERE tenant = 'a'$$, ARRAY['inline', 'async'], 'a replay rebuilds the read models');
SELECT is(outcome('app', 'a', 'SELECT head_offset()'), '1506', 'the tenant is back');
SELECT is_empty('TABLE retention_decisions', 'without the decision that deleted it');

SELECT suspend_tenant('small'), decide_retention('small', 'delete', 'restore');
CALL delete_tenant('small');
SELECT decide_retention('small', 'retain', 'a lawsuit'), import_tenant('small', 'exported');
SELECT results_eq('SELECT reason FROM retention_decisions', ARRAY['a lawsuit'], 'but a later decision to retain it stays');
SELECT finish();
