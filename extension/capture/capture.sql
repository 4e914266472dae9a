-- Captured tables: changes of rows as events. All that is known of a capture is in
-- its trigger's arguments, so it is dumped with the table.

-- Arguments: the stream prefix, the tenant column or '', and arrays of the key's columns and the excluded ones.
CREATE OR REPLACE FUNCTION eventloom._capture() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_capture';

-- The trigger's condition, which is tested when the row changes and not at the commit. The second does both.
CREATE OR REPLACE FUNCTION eventloom._note_writer() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_note_writer';
CREATE OR REPLACE FUNCTION eventloom._pin_scope() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_pin_scope';

CREATE OR REPLACE FUNCTION eventloom._capture_truncate() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_capture_truncate';

CREATE OR REPLACE FUNCTION eventloom._capture_ddl() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_capture_ddl';

CREATE OR REPLACE FUNCTION eventloom._record_capture(relation regclass) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    definition text := (SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t
                        WHERE t.tgrelid = relation AND t.tgname = 'eventloom_capture');
BEGIN
    PERFORM eventloom._audit(CASE WHEN definition IS NULL THEN 'uncapture_table' ELSE 'capture_table' END, NULL,
        jsonb_strip_nulls(jsonb_build_object('table', relation, 'trigger', definition)));
END
$$;

-- The captures, with those of partitions. The trigger's arguments each end with a zero byte.
CREATE OR REPLACE VIEW eventloom._captures WITH (security_invoker) AS
SELECT t.tgrelid AS relation, t.tgname, t.tgenabled, t.tgparentid <> 0 AS inherited,
       nullif(a.arguments[2], '') AS tenant_column, a.arguments[3]::text[] AS key, a.arguments[4]::text[] AS excluded
FROM pg_trigger t,
LATERAL (SELECT array_agg(convert_from(decode(m.hex[1], 'hex'), getdatabaseencoding()) ORDER BY m.n)
         FROM regexp_matches(encode(t.tgargs, 'hex'), '((?:(?!00)..)*)00', 'g') WITH ORDINALITY m (hex, n)) a (arguments)
WHERE t.tgfoid = 'eventloom._capture()'::regprocedure;

-- The captures that name a column or a primary key which their table no longer has.
CREATE OR REPLACE VIEW eventloom._outdated_captures (relation, problem) WITH (security_invoker) AS
SELECT k.relation,
       CASE WHEN gone.name IS NOT NULL THEN format('Its column "%s" is gone, so writes fail.', gone.name)
            ELSE format('Its streams are named by (%s), which is no longer the primary key, so rows can share a stream.',
                        array_to_string(k.key, ', ')) END
FROM eventloom._captures k,
LATERAL (SELECT min(c) FROM unnest(k.key || k.excluded || k.tenant_column) c
         WHERE NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = k.relation AND a.attname::text = c)) gone (name),
LATERAL (SELECT array_agg(a.attname::text) FROM pg_constraint c
         JOIN pg_attribute a ON a.attrelid = c.conrelid AND a.attnum = ANY (c.conkey)
         WHERE c.conrelid = k.relation AND c.contype = 'p') present (key)
WHERE NOT k.inherited
  AND (gone.name IS NOT NULL OR (present.key @> k.key AND present.key <@ (k.key || k.tenant_column)) IS NOT TRUE);

-- Checks the arguments of capture_table, and returns the statement that creates the trigger.
CREATE OR REPLACE FUNCTION eventloom._capture_definition("table" regclass, stream_prefix text, tenant_column name, exclude text[])
    RETURNS text
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key text[];
    unknown text[];
BEGIN
    PERFORM eventloom._check_root_table("table"), eventloom._check_name(stream_prefix, 'stream_prefix', 256);
    IF EXISTS (SELECT FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid
               WHERE i.inhparent = "table" AND NOT c.relispartition) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s has inheritance children, whose rows would not be captured', "table"),
            DETAIL = 'They share neither its triggers nor its primary key.', HINT = 'Partitions can be captured.';
    END IF;
    exclude := ARRAY(SELECT unnest(exclude));
    tenant_column := coalesce(tenant_column, (SELECT m.tenant_column FROM eventloom._manifest m WHERE m.relation = "table"));

    unknown := ARRAY(SELECT c FROM unnest(exclude || array_remove(ARRAY[tenant_column::text], NULL)) c
                     WHERE NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = "table" AND a.attnum > 0
                                       AND NOT a.attisdropped AND a.attname::text = c));
    IF unknown <> '{}' THEN
        RAISE undefined_column USING MESSAGE = format('%s has no column "%s"', "table", unknown[1]);
    END IF;

    -- Streams are per tenant, so their names need not repeat it.
    SELECT array_agg(a.attname ORDER BY k.n) INTO key
    FROM pg_constraint c, unnest(c.conkey) WITH ORDINALITY k (attnum, n), pg_attribute a
    WHERE c.conrelid = "table" AND c.contype = 'p' AND a.attrelid = "table" AND a.attnum = k.attnum
      AND (a.attname IS DISTINCT FROM tenant_column OR cardinality(c.conkey) = 1);
    IF key IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s has no primary key to name its streams by', "table");
    ELSIF key && exclude THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a column of the primary key cannot be excluded', DETAIL = 'It is part of the stream''s name.';
    END IF;

    RETURN format('CREATE CONSTRAINT TRIGGER eventloom_capture AFTER INSERT OR UPDATE OR DELETE ON %s
                   DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (eventloom.%s()) EXECUTE FUNCTION eventloom._capture(%L, %L, %L, %L)',
                  "table", CASE WHEN tenant_column IS NULL THEN '_pin_scope' ELSE '_note_writer' END,
                  stream_prefix, coalesce(tenant_column, ''), key, exclude);
END
$$;

CREATE OR REPLACE FUNCTION eventloom.capture_table(
    "table" regclass, stream_prefix text, tenant_column name DEFAULT NULL, exclude text[] DEFAULT '{}'
) RETURNS void
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_capture_table';
COMMENT ON FUNCTION eventloom.capture_table IS
    'Turns a table''s inserts, updates and deletes into events, in one stream for each primary key.';

CREATE OR REPLACE FUNCTION eventloom.uncapture_table("table" regclass) RETURNS void
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'eventloom_uncapture_table';
COMMENT ON FUNCTION eventloom.uncapture_table IS 'Undoes capture_table. The events stay.';

-- This watches for the commands that change a captured table's rows, or remove its trigger, without an event.
CREATE EVENT TRIGGER eventloom_capture_before ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'CREATE FOREIGN TABLE', 'ALTER TABLE', 'ALTER FOREIGN TABLE', 'DROP TABLE', 'DROP TRIGGER')
    EXECUTE FUNCTION eventloom._capture_ddl();

-- Each of these ALTER commands can rename a table's column. A rename that is missed could publish an excluded one.
CREATE EVENT TRIGGER eventloom_capture_after ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER TYPE')
    EXECUTE FUNCTION eventloom._capture_ddl();
ALTER EVENT TRIGGER eventloom_capture_after ENABLE ALWAYS;
