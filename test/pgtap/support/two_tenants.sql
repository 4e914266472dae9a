-- Tenants a and b; alice may write in a, app in any, and boss administers.
\ir outcome.sql
SET search_path = eventloom, public;
SET client_min_messages = error;
CREATE ROLE alice IN ROLE eventloom_writer;
CREATE ROLE app IN ROLE eventloom_writer, eventloom_service;
CREATE ROLE boss IN ROLE eventloom_admin;
GRANT CREATE ON SCHEMA public TO boss;
ALTER DEFAULT PRIVILEGES FOR ROLE boss GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO alice, app;
DO $$ BEGIN
    PERFORM enable_multi_tenancy(), create_tenant('a'), create_tenant('b');
    PERFORM grant_tenant('a', 'alice');
END $$;

-- Appends events of these types to a stream.
CREATE PROCEDURE public.put(tenant text, stream text, VARIADIC types text[]) LANGUAGE sql AS $$
    SELECT eventloom.append(eventloom.set_tenant(tenant), stream, 'any', NULL,
                            (SELECT jsonb_agg(jsonb_build_object('type', t)) FROM unnest(types) t))
$$;
