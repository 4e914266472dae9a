-- What a user adds to our tables is told from our own, honoured, and run with no borrowed rights.
SELECT no_plan();
\ir support/two_tenants.sql
CALL put('b', 's', 'A');
CREATE FUNCTION public.as_alice(append_id text, event text DEFAULT '{"type": "A", "tags": ["t"]}') RETURNS text LANGUAGE sql AS $$
    SELECT outcome('alice', 'a', format('SELECT was_idempotent_replay FROM append(''s'', ''any'', %L::text, %L)', append_id, event))
$$;

SELECT is(as_alice('one'), 'false', 'an append');
CREATE UNIQUE INDEX paid_once ON events (tenant, append_id) WHERE type = 'Paid';
CREATE UNIQUE INDEX second_once ON events (tenant, append_id) WHERE append_id IS NOT NULL AND append_position = 2;
REINDEX INDEX CONCURRENTLY events_append_id_key;
SELECT is(as_alice('one'), 'true', 'an index that resembles ours is not taken for it');
DROP INDEX paid_once, second_once;

UPDATE events SET append_id = 'b' WHERE tenant = 'b';
ALTER TABLE events ALTER append_id SET NOT NULL;
SELECT is(as_alice(NULL), '23502', 'an added NOT NULL is enforced');
ALTER TABLE events ALTER append_id DROP NOT NULL;

ALTER TABLE tenants DROP CONSTRAINT tenants_state_check, ADD CHECK (tenant = lower(tenant));
SELECT is(outcome('boss', NULL, $$SELECT create_tenant('Upper')$$), '23514', 'so is a CHECK in the place of ours');

CREATE RULE discard AS ON INSERT TO events DO INSTEAD NOTHING;
SELECT is(as_alice(NULL), '55000', 'a rule on INSERT is refused, not ignored');
ALTER TABLE events DISABLE RULE discard;
SELECT is(as_alice(NULL), 'false', 'unless it is disabled');
DROP RULE discard ON events;

ALTER TABLE events ADD CONSTRAINT one_b EXCLUDE (tenant WITH =) WHERE (type = 'B') DEFERRABLE INITIALLY DEFERRED;
SELECT is(as_alice(NULL, '[{"type": "B"}, {"type": "B"}]'), '23P01', 'a deferred constraint is enforced');
ALTER TABLE events DROP CONSTRAINT one_b;

CREATE FUNCTION public.suppress() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE FUNCTION public.retag() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.tag := 'other'; RETURN NEW; END$$;
CREATE TRIGGER t BEFORE INSERT ON event_tags FOR EACH ROW EXECUTE FUNCTION suppress();
SELECT is(as_alice(NULL), '09000', 'a trigger may not hide a tag from conditions');
CREATE OR REPLACE TRIGGER t BEFORE INSERT ON event_tags FOR EACH ROW EXECUTE FUNCTION retag();
SELECT is(as_alice(NULL), '09000', 'nor change it');
CREATE TRIGGER t BEFORE INSERT ON audit FOR EACH ROW EXECUTE FUNCTION suppress();
SELECT is(outcome('boss', NULL, $$SELECT create_tenant('c')$$), '09000', 'nor keep an act out of the audit');
DROP FUNCTION suppress, retag CASCADE;

CREATE FUNCTION public.hint_of(statement text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    hint text;
BEGIN
    EXECUTE statement;
    RETURN NULL;
EXCEPTION WHEN check_violation THEN
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    RETURN hint;
END $$;
\set erase 'SELECT erase_stream(''a'', ''s'', ''asked'')'
ALTER TABLE events ADD CONSTRAINT has_data CHECK (data IS NOT NULL);
SELECT alike(outcome('boss', NULL, format('SELECT hint_of(%L)', :'erase')), '%data IS NULL%', 'a CHECK that forbids erasure gets a hint');
ALTER TABLE events DROP CONSTRAINT has_data, ADD CONSTRAINT has_data CHECK (type = 'A');
SELECT alike(outcome('boss', NULL, format('SELECT hint_of(%L)', :'erase')), '%$erased%', 'and one that forbids its mark');
ALTER TABLE events DROP CONSTRAINT has_data;

CREATE TABLE public.seen (what text, who name);
GRANT INSERT ON seen TO PUBLIC;
CREATE FUNCTION public.look() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO public.seen VALUES (TG_OP || ' ' || TG_TABLE_NAME, current_user);
    RETURN NULL;
END $$;
ALTER FUNCTION look OWNER TO alice;
CREATE TRIGGER look AFTER INSERT ON audit FOR EACH ROW EXECUTE FUNCTION look();
CREATE TRIGGER look AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION look();
SELECT is(outcome('boss', NULL, :'erase'), '2', 'an erasure');
SELECT set_eq('SELECT DISTINCT what || '' '' || who FROM seen', '{INSERT audit boss,INSERT events boss}'::text[],
              'fires INSERT triggers as the administrator');

CALL put('a', 's2', 'A');
\set erase 'SELECT erase_stream(''a'', ''s2'', ''asked'')'
CREATE TRIGGER look AFTER INSERT ON snapshots FOR EACH ROW EXECUTE FUNCTION look();
CREATE TRIGGER look_again AFTER UPDATE ON events FOR EACH ROW EXECUTE FUNCTION look();
TRUNCATE seen;
SELECT is(outcome('alice', 'a', $$SELECT save_snapshot('s2', 1, '{}')$$), '42501', 'an ordinary role''s code gets no superuser''s rights');
SELECT is(outcome('boss', NULL, :'erase'), '42501', 'in an erasure either');
ALTER FUNCTION look SECURITY DEFINER;
SELECT is(outcome('alice', 'a', $$SELECT save_snapshot('s2', 1, '{}')$$), 'true', 'it may run with its own');
SELECT is(outcome('boss', NULL, :'erase'), '1', 'in an erasure too');
SELECT set_eq('SELECT DISTINCT who::text FROM seen', '{alice}'::text[], 'and does');

SELECT * FROM finish();
