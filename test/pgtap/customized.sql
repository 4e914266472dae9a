-- A user's own indexes, constraints and triggers on eventloom.events.
SELECT no_plan();
SET search_path = eventloom, public;
CREATE EXTENSION amcheck SCHEMA public;
CREATE ROLE writer IN ROLE eventloom_writer;
CREATE FUNCTION public.put(event text) RETURNS jsonb LANGUAGE sql
    AS $$SELECT jsonb_agg(metadata) FROM eventloom.append('s', 'any', gen_random_uuid(), event::jsonb)$$;
SELECT is(put('{"type": "A", "data": {"email": "a"}}'), '[{}]', 'an append before any change');

CREATE UNIQUE INDEX by_email ON events (tenant, (data->>'email')) WHERE type = 'A';
CREATE INDEX by_data ON events USING gin (data);
CREATE INDEX tags_by_offset ON event_tags (tenant, tenant_offset);
SELECT lives_ok($$SELECT put('[{"type": "A", "data": {"email": "b"}, "tags": ["t"]}, {"type": "B", "data": {"email": "b"}}]')$$,
                'with added indexes');
SELECT throws_ok($$SELECT put('{"type": "A", "data": {"email": "b"}}')$$, '23505', NULL, 'a unique index is enforced');
SET enable_seqscan = off;
SELECT is(count(*), 2::bigint, 'a GIN index is maintained') FROM events WHERE data @> '{"email": "b"}';
RESET enable_seqscan;
SELECT lives_ok(format('SELECT bt_index_parent_check(%L, true)', name), name || ' has every row')
FROM unnest('{by_email,tags_by_offset,events_pkey,events_stream_key,events_append_id_key,event_tags_pkey}'::text[]) name;
DROP INDEX by_email, by_data, tags_by_offset;

ALTER TABLE events ADD CONSTRAINT no_c CHECK (type <> 'C');
SELECT throws_ok($$SELECT put('[{"type": "A"}, {"type": "C"}]')$$, '23514', NULL, 'a check constraint is enforced');
ALTER TABLE events DROP CONSTRAINT no_c;

CREATE TABLE public.known_types (type text COLLATE "C" PRIMARY KEY);
INSERT INTO known_types VALUES ('A'), ('B');
ALTER TABLE events ADD CONSTRAINT known FOREIGN KEY (type) REFERENCES known_types;
SELECT throws_ok($$SELECT put('{"type": "C"}')$$, '23503', NULL, 'a foreign key is enforced');
ALTER TABLE events DROP CONSTRAINT known;

CREATE TABLE public.fired (id serial, what text);
GRANT ALL ON fired, fired_id_seq TO writer;
CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_WHEN = 'AFTER' AND TG_LEVEL = 'STATEMENT' THEN
        INSERT INTO fired (what) SELECT count(*) || ' new' FROM added;
    ELSE
        INSERT INTO fired (what) VALUES (concat_ws(' ', TG_WHEN, NEW.type, current_user));
    END IF;
    IF TG_WHEN = 'BEFORE' AND TG_LEVEL = 'ROW' THEN
        NEW.metadata := '{"stamped": true}';
        CASE NEW.type
            WHEN 'Skip' THEN RETURN NULL;
            WHEN 'Move' THEN NEW.tenant := 'other';
            WHEN 'Jump' THEN NEW.tenant_offset := NEW.tenant_offset + 1;
            WHEN 'Redact' THEN NEW.data := '"redacted"';
            ELSE NULL;
        END CASE;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER a BEFORE INSERT ON events EXECUTE FUNCTION note();
CREATE TRIGGER b BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION note();
CREATE TRIGGER c AFTER INSERT ON events FOR EACH ROW WHEN (NEW.type <> 'B') EXECUTE FUNCTION note();
CREATE TRIGGER d AFTER INSERT ON events REFERENCING NEW TABLE AS added EXECUTE FUNCTION note();
SET ROLE writer;
SELECT is(put('[{"type": "A"}, {"type": "B"}]'), '[{"stamped": true}, {"stamped": true}]',
          'the envelope is what a BEFORE trigger left');
SELECT is(array_agg(what ORDER BY id), ARRAY['BEFORE writer', 'BEFORE A writer', 'BEFORE B writer', 'AFTER A writer', '2 new'],
          'triggers fire as for an INSERT by the caller') FROM fired;
SELECT is(data, '"redacted"', 'a trigger may replace data') FROM append('s', 'any', NULL, '{"type": "Redact"}');
SELECT throws_ok(format($$SELECT put('{"type": "%s"}')$$, type), '09000', NULL, 'a trigger may not ' || type)
FROM unnest('{Skip,Move,Jump}'::text[]) type;
RESET ROLE;
DROP FUNCTION note CASCADE;

ALTER TABLE events ADD COLUMN extra int;
SELECT throws_ok($$SELECT put('{"type": "A"}')$$, '55000', 'table eventloom.events has been altered', 'an added column is refused');
ALTER TABLE events DROP COLUMN extra;
SELECT lives_ok($$SELECT put('{"type": "A"}')$$, 'until it is dropped');

REINDEX TABLE CONCURRENTLY events;
VACUUM FULL events, tenants;
SELECT lives_ok($$SELECT put('{"type": "A"}')$$, 'after REINDEX CONCURRENTLY and VACUUM FULL');
SELECT is(count(*), max(tenant_offset), 'no refusal left a gap') FROM events;

DROP INDEX events_append_id_key;
SELECT throws_ok($$SELECT put('{"type": "A"}')$$, '55000', NULL, 'without one of our indexes nothing is written');

DROP EXTENSION eventloom CASCADE;
CREATE EXTENSION eventloom;
SELECT is(tenant_offset, 1::bigint, 'a session survives a new installation') FROM append('s', 0, NULL, '{"type": "A"}');

SELECT * FROM finish();
