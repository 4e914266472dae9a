-- Keys that leave out the tenant on purpose.

CREATE OR REPLACE FUNCTION eventloom.declare_global_key("table" regclass, key name, reason text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given("table", 'table'), eventloom._check_given(key, 'key'),
            eventloom._check_name(reason, 'reason', 4096);
    IF NOT EXISTS (SELECT FROM pg_constraint c WHERE c.conrelid = "table" AND c.conname = key)
       AND NOT EXISTS (SELECT FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
                       WHERE i.indrelid = "table" AND c.relname = key) THEN
        RAISE undefined_object USING MESSAGE = format('%s has no index or constraint "%s"', "table", key);
    ELSIF (SELECT c.relpersistence FROM pg_class c WHERE c.oid = "table") = 't' THEN
        -- A dump would name the table, and its restore would fail.
        RAISE invalid_parameter_value USING MESSAGE = format('%s is a temporary table', "table");
    END IF;
    DELETE FROM eventloom.global_keys g WHERE NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = g.relation);
    INSERT INTO eventloom.global_keys AS g VALUES ("table", key, reason)
    ON CONFLICT ON CONSTRAINT global_keys_pkey DO UPDATE SET reason = excluded.reason WHERE g.reason <> excluded.reason;
    IF FOUND THEN
        PERFORM eventloom._audit('declare_global_key', NULL,
            jsonb_build_object('table', "table", 'key', key, 'reason', reason));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.declare_global_key IS
    'Tells the validator that an index or constraint leaves out the tenant on purpose.';

CREATE OR REPLACE FUNCTION eventloom.undeclare_global_key("table" regclass, key name) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._check_given("table", 'table'), eventloom._check_given(key, 'key');
    DELETE FROM eventloom.global_keys g WHERE g.relation = "table" AND g.key = undeclare_global_key.key;
    IF FOUND THEN
        PERFORM eventloom._audit('undeclare_global_key', NULL, jsonb_build_object('table', "table", 'key', key));
    END IF;
END
$$;
COMMENT ON FUNCTION eventloom.undeclare_global_key IS 'Undoes declare_global_key.';
