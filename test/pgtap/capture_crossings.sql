-- Captured tables where they meet other things: pending changes, triggers, erasure and deletion.
SELECT no_plan();
\ir support/two_tenants.sql
GRANT eventloom_writer, eventloom_service TO boss;
CALL put('b', 't1', 'Bystander');

SET ROLE boss;
CREATE TABLE public.t (tenant text DEFAULT 'a', id int, v int, note text, PRIMARY KEY (tenant, id) DEFERRABLE);
INSERT INTO t VALUES ('a', 8, 0), ('a', 9, 0);
SELECT capture_table('t', 't', 'tenant', '{note}');
INSERT INTO t VALUES ('a', 1, 1), ('a', 2, 2);
CREATE TABLE public.parted (tenant text DEFAULT 'a', id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE public.low PARTITION OF parted FOR VALUES FROM (0) TO (10);
CREATE TABLE public.high PARTITION OF parted DEFAULT;
SELECT capture_table('parted', 'p', 'tenant');
CREATE FUNCTION public.run(statement text) RETURNS int LANGUAGE plpgsql AS $$BEGIN EXECUTE statement; RETURN 0; END$$;
CREATE FUNCTION public.runs() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN EXECUTE TG_ARGV[0]; RETURN coalesce(NEW, OLD); END$$;
RESET ROLE;

-- 'rebuilds' if the last event of each stream is its row, or else the SQLSTATE. Nothing is kept.
CREATE FUNCTION public.replayed(statements text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result text;
BEGIN
    result := outcome('boss', 'a', statements);
    IF result = 'done' THEN
        SELECT CASE WHEN bool_and(e.image IS NOT DISTINCT FROM to_jsonb(t) - 'note') THEN 'rebuilds' ELSE 'differs' END INTO result
        FROM (SELECT DISTINCT ON (stream) stream, data -> 'new' AS image FROM events WHERE tenant = 'a' AND stream LIKE 't%'
              ORDER BY stream, stream_version DESC) e LEFT JOIN t ON 't' || t.id = e.stream;
    END IF;
    RAISE SQLSTATE 'T0000';
EXCEPTION WHEN SQLSTATE 'T0000' THEN RETURN result;
END $$;

SELECT is(replayed(statements), wanted, why) FROM (VALUES
    ($$INSERT INTO t VALUES ('a', 3); SELECT capture_table('t', 't', 'tenant', '{note}')$$, '55006', 'capturing again with a change pending'),
    ($$DELETE FROM t; SELECT uncapture_table('t')$$, '55006', 'ending the capture with one'),
    ($$INSERT INTO low VALUES ('a', 1); SELECT uncapture_table('parted')$$, '55006', 'or with one in a partition'),
    ($$DELETE FROM t; DROP TRIGGER eventloom_capture ON t$$, '55006', 'or by hand'),
    ($$DELETE FROM t; SET CONSTRAINTS ALL IMMEDIATE; SELECT uncapture_table('t')$$, 'rebuilds', 'once its event is stored, it may end'),
    ($$CREATE TABLE public.up (id int PRIMARY KEY); CREATE TABLE public.down () INHERITS (up); SELECT capture_table('up', 'u')$$,
     '22023', 'a table with inheritance children'),

    ($$UPDATE t SET id = 3 - id WHERE id < 3$$, '27000', 'a swap of keys'),
    ($$UPDATE t SET id = id + 1 WHERE id > 7$$, '27000', 'a shift of equal rows that have no events yet'),
    ($$SET CONSTRAINTS ALL DEFERRED; UPDATE t SET id = 2 WHERE v = 1; UPDATE t SET id = 5 WHERE v = 1$$, '27000',
     'a row that passes through the key of another'),
    ($$UPDATE t SET id = id - 1$$, 'rebuilds', 'a shift in which each key is free first'),
    ($$UPDATE t SET id = 5 WHERE v = 1; UPDATE t SET id = 1 WHERE v = 2; UPDATE t SET id = 2 WHERE v = 1$$, 'rebuilds',
     'a swap by way of a free key'),
    ($$INSERT INTO t VALUES ('a', 3, 0), ('a', 4, run('UPDATE t SET v = 7 WHERE id = 3'))$$, '27000',
     'a function that updates a row which its caller has just inserted'),
    ($$INSERT INTO t VALUES ('a', 3, 0), ('a', 4, run('DELETE FROM t WHERE id = 3'))$$, '27000', 'or deletes it'),
    ($$INSERT INTO t VALUES ('a', 3, 0), ('a', 4, run('UPDATE t SET note = 7 WHERE id = 3'))$$, 'rebuilds',
     'but it may change an excluded column'),
    ($$CREATE TRIGGER a AFTER UPDATE ON t FOR EACH ROW WHEN (NEW.v = 5) EXECUTE FUNCTION runs('UPDATE t SET v = 1 WHERE v = 5');
       SET CONSTRAINTS ALL DEFERRED; UPDATE t SET v = 5 WHERE id = 1$$, 'rebuilds', 'an AFTER trigger that changes the row back'),
    ($$CREATE TRIGGER a AFTER UPDATE ON t FOR EACH ROW WHEN (NEW.v = 5) EXECUTE FUNCTION runs('UPDATE t SET v = 1 WHERE v = 5');
       SET CONSTRAINTS ALL IMMEDIATE; UPDATE t SET v = 5 WHERE id = 1$$, '27000', 'the same ahead of an immediate capture'),
    ($$CREATE TRIGGER a BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION runs('DELETE FROM t WHERE id = 1');
       INSERT INTO t VALUES ('a', 1, 7)$$, 'rebuilds', 'a BEFORE trigger that makes room for the row'),
    ($$CREATE TABLE public.kinds (v int PRIMARY KEY); INSERT INTO kinds VALUES (0), (1), (2);
       ALTER TABLE t ADD FOREIGN KEY (v) REFERENCES kinds ON DELETE SET NULL;
       CREATE TRIGGER z AFTER DELETE ON kinds FOR EACH ROW EXECUTE FUNCTION runs('UPDATE t SET v = 0 WHERE v IS NULL');
       DELETE FROM kinds WHERE v = 1$$, '27000', 'a trigger that overtakes a cascade'),
    ($$INSERT INTO t VALUES ('a', 3); UPDATE t SET v = 1; DELETE FROM t; INSERT INTO t VALUES ('a', 3), ('a', 1)$$, 'rebuilds',
     'many changes of one key'),
    ($$INSERT INTO t VALUES ('a', 3); DO 'BEGIN SET CONSTRAINTS ALL IMMEDIATE; RAISE EXCEPTION ''undo''; EXCEPTION WHEN raise_exception THEN END'$$,
     'rebuilds', 'events that a savepoint undid are appended again'),
    ($$SET CONSTRAINTS ALL IMMEDIATE; UPDATE t SET v = 3; TRUNCATE t; INSERT INTO t (id) VALUES (1), (2), (8), (9)$$, 'rebuilds',
     'a reload after TRUNCATE')
) v (statements, wanted, why);

SELECT outcome('app', NULL, $$INSERT INTO parted VALUES ('a', 1); UPDATE parted SET id = 11$$) \gset
SELECT is(array_agg(stream || type ORDER BY tenant_offset), '{p1RowInserted,p1RowDeleted,p11RowInserted}',
          'a row moves between partitions') FROM events WHERE stream LIKE 'p%';

-- The audit
SELECT count(*) AS audited FROM audit \gset
SELECT is(outcome('boss', NULL, $$SELECT _record_capture('pg_class')$$), '42501', 'the audit cannot be written directly');
SELECT outcome('boss', NULL, $$CREATE TABLE public.never (id int); SELECT uncapture_table('never')$$) \gset
SELECT is(count(*), :audited::bigint, 'nor by ending a capture that never was') FROM audit;

-- Erased and closed streams
SELECT erase_stream('a', 't1', 'asked to'), outcome('app', 'a', $$SELECT close_stream('t2', 'any')$$) \gset
SELECT _head('a') AS head \gset
SELECT is(outcome('alice', NULL, statement), wanted, why) FROM (VALUES
    ('UPDATE t SET v = NULL WHERE id < 3', 'done', 'a row whose stream has ended can be anonymized'),
    ('DELETE FROM t WHERE id < 3', 'done', 'and deleted'),
    ($$INSERT INTO t VALUES ('a', 1)$$, 'LM006', 'its key cannot be used again')) v (statement, wanted, why);
SELECT is(_head('a'), :head::bigint, 'and none of that is published');

-- An excluded column
SET ROLE boss;
CREATE TYPE public.mood AS ENUM ('calm');
CREATE FUNCTION public.explodes(mood) RETURNS json LANGUAGE sql AS 'SELECT to_json(1 / (random() * 0)::int)';
CREATE CAST (mood AS json) WITH FUNCTION explodes(mood);
CREATE TABLE public.files (org int, id int PRIMARY KEY, m mood, body bytea COMPRESSION pglz);
SELECT create_tenant('7'), capture_table('files', 'f', 'org', '{m, body}');
RESET ROLE;
SELECT is(outcome('app', NULL, $$INSERT INTO files VALUES (7, 1, 'calm'); DELETE FROM files$$), 'done', 'is not converted');
SELECT is(count(*), 2::bigint, 'an integer names its tenant') FROM events WHERE tenant = '7';

-- A deletion whose cascades and triggers update and insert captured rows
SET ROLE boss;
CREATE TABLE public.pets (tenant text, id int PRIMARY KEY, owner int);
CREATE TABLE public.farewells (tenant text DEFAULT current_tenant(), id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
CREATE TABLE public.owners (tenant text, id int PRIMARY KEY);
ALTER TABLE pets ADD FOREIGN KEY (owner) REFERENCES owners ON DELETE SET NULL;
CREATE TRIGGER bye AFTER DELETE ON owners FOR EACH ROW EXECUTE FUNCTION runs('INSERT INTO public.farewells DEFAULT VALUES');
SELECT protect_table('owners'), protect_table('pets'), capture_table('owners', 'o'), capture_table('pets', 'pet'),
       capture_table('farewells', 'bye', 'tenant'), create_tenant('leaving'), create_tenant('moving');
RESET ROLE;
SELECT outcome('app', t, format('INSERT INTO owners (id) VALUES (%1$s); INSERT INTO pets (id, owner) VALUES (%1$s, %1$s)', n))
FROM unnest('{leaving, moving}'::text[]) WITH ORDINALITY u (t, n);
SELECT _set_state('moving', 'moved', 'move_tenant');
SELECT is(outcome('app', 'moving', 'DELETE FROM pets'), 'LM005', 'the rows of a moving tenant cannot change');
SELECT lives_ok($$DO 'BEGIN WHILE _discard_batch(''moving'', true) LOOP END LOOP; END'$$, 'but its old copy can be discarded');
SET ROLE boss;
SELECT suspend_tenant('leaving'), decide_retention('leaving', 'delete', 'asked to');
CALL delete_tenant('leaving');
RESET ROLE;
SELECT is_empty($$SELECT tenant FROM events WHERE tenant IN ('leaving', 'moving') UNION ALL SELECT tenant FROM pets$$,
                'a deletion leaves no event and no row');
SELECT is(outcome('app', 'leaving', 'INSERT INTO farewells DEFAULT VALUES'), 'LM005', 'and the tenant takes no new row');
SELECT is(array_agg(type), '{Bystander}', 'the other tenant is untouched') FROM events WHERE tenant = 'b';
SELECT finish();
