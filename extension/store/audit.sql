-- The record of administrative acts.

-- The action is the public function's name. The actor is the role outside any SECURITY DEFINER function.
CREATE OR REPLACE FUNCTION eventloom._audit(action text, tenant text, detail jsonb DEFAULT '{}') RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_audit';

CREATE OR REPLACE FUNCTION eventloom._actor() RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'eventloom_actor';

CREATE OR REPLACE FUNCTION eventloom._refuse_audit_change() RETURNS trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE insufficient_privilege USING MESSAGE = 'eventloom.audit is append-only';
END
$$;
