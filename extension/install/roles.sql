-- Roles belong to the cluster: another database may have created them already.
DO $$
DECLARE
    role_name text;
BEGIN
    FOREACH role_name IN ARRAY
        ARRAY['eventloom_reader', 'eventloom_writer', 'eventloom_service', 'eventloom_admin']
    LOOP
        BEGIN
            IF to_regrole(role_name) IS NULL THEN
                EXECUTE format('CREATE ROLE %I NOLOGIN', role_name);
            END IF;
        EXCEPTION WHEN duplicate_object OR unique_violation THEN
            NULL;  -- a concurrent installation was first
        END;
    END LOOP;
    IF NOT pg_has_role('eventloom_writer', 'eventloom_reader', 'MEMBER') THEN
        GRANT eventloom_reader TO eventloom_writer;
    END IF;
END
$$;

COMMENT ON SCHEMA eventloom IS 'The eventloom event store. Names that start with "_" are internal.';
