-- What 0.1.0 had and nothing uses any more. A user's views and grants, and so a dump, may name any
-- function or view of a release, internal ones too. Hence none is ever dropped.

CREATE OR REPLACE FUNCTION eventloom._revoke_all(schema text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC'
        UNION
        SELECT a.grantee::regrole::text
        FROM pg_default_acl d, aclexplode(d.defaclacl) a
        WHERE a.grantee NOT IN (0, d.defaclrole) AND a.grantee <> to_regrole(quote_ident(current_user))
        UNION
        SELECT a.grantee::regrole::text
        FROM pg_namespace n, aclexplode(n.nspacl) a
        WHERE n.nspname = schema AND a.grantee NOT IN (0, n.nspowner)
          AND a.grantee <> to_regrole(quote_ident(current_user))
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA %I FROM %s', schema, grantee);
        EXECUTE format('REVOKE ALL ON ALL TABLES IN SCHEMA %I FROM %s', schema, grantee);
        EXECUTE format('REVOKE ALL ON ALL SEQUENCES IN SCHEMA %I FROM %s', schema, grantee);
        EXECUTE format('REVOKE ALL ON ALL ROUTINES IN SCHEMA %I FROM %s', schema, grantee);
    END LOOP;
END
$$;

CREATE OR REPLACE VIEW eventloom._checkpoint_records WITH (security_invoker) AS
SELECT c.tenant, to_jsonb(c) - 'tenant' || '{"kind": "checkpoint"}' AS record FROM eventloom.checkpoints c;

CREATE OR REPLACE FUNCTION eventloom._batch_deletion(relation regclass, condition text) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT eventloom._batch_deletion(relation, condition, 20000)
$$;

CREATE OR REPLACE FUNCTION eventloom._announce_checkpoint(tenant text, name text, version integer) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_announce_checkpoint';

CREATE OR REPLACE FUNCTION eventloom._record_protection(relation regclass, tenant_column name) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE insufficient_privilege USING
        MESSAGE = format('the protection of %s by column "%s" cannot be recorded directly', relation, tenant_column),
        HINT = 'Call eventloom.protect_table() or eventloom.unprotect_table().';
END
$$;

-- With these, a router of 0.1.0 copied a tenant's events, and left its other rows behind.
CREATE OR REPLACE FUNCTION eventloom._refuse_old_move() RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('database "%s" takes part only in the moves of eventloom_router 0.2.0 or later', current_database()),
        HINT = 'Update the router, or call eventloom_router.abort_move().';
END
$$;

CREATE OR REPLACE FUNCTION eventloom._fence(tenant text) RETURNS text
    LANGUAGE sql RETURN eventloom._refuse_old_move();

CREATE OR REPLACE FUNCTION eventloom._log_chunk(tenant text, after bigint, final boolean) RETURNS jsonb
    LANGUAGE sql RETURN eventloom._refuse_old_move()::jsonb;

CREATE OR REPLACE FUNCTION eventloom._store_chunk(tenant text, chunk jsonb) RETURNS bigint
    LANGUAGE sql RETURN eventloom._refuse_old_move()::bigint;

CREATE OR REPLACE FUNCTION eventloom._snapshot_chunk(tenant text, after text) RETURNS jsonb
    LANGUAGE sql RETURN eventloom._refuse_old_move()::jsonb;
