-- The rules for expiry and archiving. Those of one tenant move with it, but are no part of its export.

CREATE TABLE eventloom.default_rules (
    action        text NOT NULL CHECK (action IN ('expire', 'archive')),
    stream_prefix text COLLATE "C" NOT NULL,
    max_age       interval,
    max_count     bigint,
    set_at        timestamptz NOT NULL,
    PRIMARY KEY (action, stream_prefix)
);
COMMENT ON TABLE eventloom.default_rules IS 'The rules for all tenants. Read maintenance_rules instead.';
SELECT pg_extension_config_dump('eventloom.default_rules', '');

CREATE TABLE eventloom.tenant_rules (
    tenant        text COLLATE "C" NOT NULL,
    action        text NOT NULL CHECK (action IN ('expire', 'archive')),
    stream_prefix text COLLATE "C" NOT NULL,
    max_age       interval,
    max_count     bigint,
    set_at        timestamptz NOT NULL,
    PRIMARY KEY (tenant, action, stream_prefix)
);
COMMENT ON TABLE eventloom.tenant_rules IS 'The rules for one tenant. Read maintenance_rules instead.';
SELECT pg_extension_config_dump('eventloom.tenant_rules', '');

CREATE OR REPLACE VIEW eventloom.maintenance_rules WITH (security_barrier) AS
SELECT * FROM (SELECT NULL::text COLLATE "C" AS tenant, d.* FROM eventloom.default_rules d UNION ALL TABLE eventloom.tenant_rules) r
WHERE pg_has_role('eventloom_admin', 'USAGE') AND coalesce(r.tenant = (SELECT eventloom._view_scope()), true);
COMMENT ON VIEW eventloom.maintenance_rules IS 'For administrators: what set_expiry and set_archiving have set. A NULL tenant is all.';

-- Those in force in a tenant, the longest prefix first: a stream follows the first that it has.
CREATE OR REPLACE FUNCTION eventloom._rules_of(tenant text, action text) RETURNS eventloom.default_rules[]
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN ARRAY(SELECT DISTINCT ON (octet_length((r.rule).stream_prefix), (r.rule).stream_prefix) r.rule
                 FROM (SELECT (t.action, t.stream_prefix, t.max_age, t.max_count, t.set_at)::eventloom.default_rules, 1
                       FROM eventloom.tenant_rules t WHERE (t.tenant, t.action) = (tenant, action)
                       UNION ALL
                       SELECT d, 2 FROM eventloom.default_rules d WHERE d.action = action) r (rule, rank)
                 ORDER BY octet_length((r.rule).stream_prefix) DESC, (r.rule).stream_prefix, r.rank);
END
$$;

-- Retries need the marks of redactions, so no rule covers those.
CREATE OR REPLACE FUNCTION eventloom._rule_for(rules eventloom.default_rules[], stream text) RETURNS eventloom.default_rules
    LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    rule eventloom.default_rules;
BEGIN
    FOREACH rule IN ARRAY rules LOOP
        IF pg_catalog.starts_with(stream, rule.stream_prefix) AND stream OPERATOR(pg_catalog.<>) '$redactions' THEN
            RETURN rule;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- The streams of a rule that has been dropped follow a broader one, if there is any. For workers that is a new rule.
CREATE OR REPLACE FUNCTION eventloom._hand_over_streams(tenant text, stream_prefix text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    heir text;
BEGIN
    PERFORM eventloom._check_triggers('eventloom.default_rules', 'UPDATE'), eventloom._check_triggers('eventloom.tenant_rules', 'UPDATE');
    WITH defaults AS (
        UPDATE eventloom.default_rules r SET set_at = clock_timestamp()
        WHERE r.action = 'expire' AND starts_with(stream_prefix, r.stream_prefix) RETURNING r.stream_prefix
    ), own AS (
        UPDATE eventloom.tenant_rules r SET set_at = clock_timestamp()
        WHERE r.tenant = coalesce(tenant, r.tenant) AND r.action = 'expire' AND starts_with(stream_prefix, r.stream_prefix)
          AND (tenant IS NOT NULL OR r.stream_prefix <> stream_prefix)
        RETURNING r.stream_prefix
    )
    SELECT max(r.stream_prefix) INTO heir FROM (TABLE defaults UNION ALL TABLE own) r;
    IF heir IS NOT NULL THEN
        RAISE WARNING 'the streams that begin with "%" now follow the rule for "%"', stream_prefix, heir;
    END IF;
END
$$;

-- Sets a rule or, with neither an age nor a count, removes it. Returns whether that has changed anything.
CREATE OR REPLACE FUNCTION eventloom._set_rule(
    function text, action text, tenant text, stream_prefix text, max_age interval, max_count bigint
) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    removes boolean := max_age IS NULL AND max_count IS NULL;
BEGIN
    PERFORM eventloom._check_given(stream_prefix, 'stream_prefix');
    PERFORM eventloom._check_name(stream_prefix, 'stream_prefix', 512) WHERE stream_prefix <> '';

    -- Intervals compare with months of 30 days, so mixed signs could pass for positive and reach into the future.
    IF max_age NOT BETWEEN '0' AND '5000 years' OR date_trunc('month', max_age) < '0' OR max_age - date_trunc('month', max_age) < '0' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "%s" must be between 0 and 5000 years, with no negative part', CASE action WHEN 'expire' THEN 'max_age' ELSE 'older_than' END);
    ELSIF max_count < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "max_count" must not be negative';
    END IF;
    IF tenant = 'default' AND NOT EXISTS (SELECT FROM eventloom.store s WHERE s.multi_tenant) THEN
        PERFORM eventloom._lock_appends(tenant);  -- which makes the tenant, as the first append would
    END IF;
    PERFORM eventloom._require_state(tenant, eventloom._states('write')), eventloom._writable(tenant) WHERE tenant IS NOT NULL;
    PERFORM eventloom._check_triggers(CASE WHEN tenant IS NULL THEN 'eventloom.default_rules' ELSE 'eventloom.tenant_rules' END::regclass,
                                      'INSERT, UPDATE, DELETE');

    IF removes AND tenant IS NULL THEN
        DELETE FROM eventloom.default_rules r WHERE (r.action, r.stream_prefix) = (action, stream_prefix);
    ELSIF removes THEN
        DELETE FROM eventloom.tenant_rules r WHERE (r.tenant, r.action, r.stream_prefix) = (tenant, action, stream_prefix);
    ELSIF tenant IS NULL THEN
        INSERT INTO eventloom.default_rules AS r VALUES (action, stream_prefix, max_age, max_count, clock_timestamp())
        ON CONFLICT ON CONSTRAINT default_rules_pkey DO UPDATE SET (max_age, max_count, set_at) = (max_age, max_count, excluded.set_at)
        WHERE (r.max_age::text, r.max_count) IS DISTINCT FROM (max_age::text, max_count);
    ELSE
        INSERT INTO eventloom.tenant_rules AS r VALUES (tenant, action, stream_prefix, max_age, max_count, clock_timestamp())
        ON CONFLICT ON CONSTRAINT tenant_rules_pkey DO UPDATE SET (max_age, max_count, set_at) = (max_age, max_count, excluded.set_at)
        WHERE (r.max_age::text, r.max_count) IS DISTINCT FROM (max_age::text, max_count);
    END IF;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM eventloom._hand_over_streams(tenant, stream_prefix) WHERE removes AND action = 'expire';
    PERFORM eventloom._timers_are_home(adopt => true), eventloom._wake(tenant) WHERE NOT removes;
    PERFORM eventloom._audit(function, tenant, jsonb_strip_nulls(jsonb_build_object(
        'stream_prefix', CASE action WHEN 'expire' THEN stream_prefix END,
        CASE action WHEN 'expire' THEN 'max_age' ELSE 'older_than' END, max_age, 'max_count', max_count)));
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.set_expiry(
    stream_prefix text, max_age interval DEFAULT NULL, max_count bigint DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF max_age IS NULL AND max_count IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a rule needs the argument "max_age" or "max_count"', HINT = 'eventloom.drop_expiry() removes a rule.';
    END IF;
    PERFORM eventloom._set_rule('set_expiry', 'expire', tenant, stream_prefix, max_age, max_count);
END
$$;
COMMENT ON FUNCTION eventloom.set_expiry IS
    'Has maintenance remove the events of streams with this prefix once they are too old or too many. A NULL tenant is all.';

CREATE OR REPLACE FUNCTION eventloom.drop_expiry(stream_prefix text, tenant text DEFAULT NULL) RETURNS boolean
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._set_rule('drop_expiry', 'expire', tenant, stream_prefix, NULL, NULL)
$$;
COMMENT ON FUNCTION eventloom.drop_expiry IS 'Removes a rule of set_expiry. False if there is none.';

CREATE OR REPLACE FUNCTION eventloom.set_archiving(older_than interval, tenant text DEFAULT NULL) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM eventloom._require_archivable() WHERE older_than IS NOT NULL;
    PERFORM eventloom._set_rule('set_archiving', 'archive', tenant, '', older_than, NULL);
END
$$;
COMMENT ON FUNCTION eventloom.set_archiving IS 'Has maintenance archive the events of this age. NULL removes the rule; a NULL tenant is all.';

CREATE OR REPLACE FUNCTION eventloom._has_rules() RETURNS boolean
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM eventloom.default_rules) OR EXISTS (SELECT FROM eventloom.tenant_rules)
$$;
