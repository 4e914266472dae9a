-- Takes back what PUBLIC gets by default, and whatever the installer's default
-- privileges handed out, so that the grants that follow are the only ones.

DO $$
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
        WHERE n.nspname = 'eventloom' AND a.grantee NOT IN (0, n.nspowner)
          AND a.grantee <> to_regrole(quote_ident(current_user))
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA eventloom FROM %s', grantee);
        EXECUTE format('REVOKE ALL ON ALL TABLES IN SCHEMA eventloom FROM %s', grantee);
        EXECUTE format('REVOKE ALL ON ALL SEQUENCES IN SCHEMA eventloom FROM %s', grantee);
        EXECUTE format('REVOKE ALL ON ALL ROUTINES IN SCHEMA eventloom FROM %s', grantee);
    END LOOP;
END
$$;
