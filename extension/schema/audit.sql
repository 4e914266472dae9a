-- The record of administrative acts.

-- C code writes it by column number: see storage/catalog.c.
CREATE TABLE eventloom.audit (
    acted_at timestamptz NOT NULL,
    actor    text NOT NULL,
    action   text NOT NULL,
    tenant   text COLLATE "C",
    detail   jsonb NOT NULL
);
COMMENT ON TABLE eventloom.audit IS 'Every administrative act: when, by whom, on which tenant. Append-only.';
SELECT pg_extension_config_dump('eventloom.audit', '');

-- The action is the public function's name. The actor is the role outside any SECURITY DEFINER function.
CREATE FUNCTION eventloom._audit(action text, tenant text, detail jsonb DEFAULT '{}') RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_audit';

CREATE FUNCTION eventloom._actor() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_actor';

CREATE FUNCTION eventloom._refuse_audit_change() RETURNS trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE insufficient_privilege USING MESSAGE = 'eventloom.audit is append-only';
END
$$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON eventloom.audit
    EXECUTE FUNCTION eventloom._refuse_audit_change();
