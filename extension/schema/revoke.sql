-- Takes back what PUBLIC gets by default, and whatever the installer's default
-- privileges handed out, so that the grants that follow are the only ones.

CREATE FUNCTION eventloom._revoke_all(schema text) RETURNS void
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
