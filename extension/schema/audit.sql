-- The record of administrative acts.

CREATE TABLE eventloom.audit (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    acted_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    actor    text NOT NULL,
    action   text NOT NULL,
    tenant   text COLLATE "C",
    detail   jsonb NOT NULL
);
COMMENT ON TABLE eventloom.audit IS 'Every administrative act: when, by whom, on which tenant.';
SELECT pg_extension_config_dump('eventloom.audit', '');
SELECT pg_extension_config_dump('eventloom.audit_id_seq', '');

ALTER TABLE eventloom.audit ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY administrators ON eventloom.audit TO eventloom_admin USING (true) WITH CHECK (true);

-- For SECURITY DEFINER functions. The action is the public function's name.
CREATE FUNCTION eventloom._audit(action text, tenant text, detail jsonb DEFAULT '{}') RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO eventloom.audit (actor, action, tenant, detail)
    VALUES (pg_get_userbyid(eventloom._caller()), _audit.action, _audit.tenant, _audit.detail);
END
$$;
