-- The script of 0.1.0 could call, and bind, another role's overloads. The routines and views have been bound anew by
-- now. This repairs what those calls may have left out or got wrong.

SELECT pg_extension_config_dump('eventloom_router.servers', '');
SELECT pg_extension_config_dump('eventloom_router.databases', '');
SELECT pg_extension_config_dump('eventloom_router.placements', '');
SELECT pg_extension_config_dump('eventloom_router.moves', '');
SELECT pg_extension_config_dump('eventloom_router.old_copies', '');
SELECT pg_extension_config_dump('eventloom_router.migrations', '');
SELECT pg_extension_config_dump('eventloom_router.migration_results', '');

-- A cluster may have a wrong name or address. The others stay as they are, with PL/Proxy's wrapper.
DO $$
DECLARE
    wrong record;
BEGIN
    FOR wrong IN
        SELECT d.database, eventloom_router._cluster(d.database) AS cluster
        FROM eventloom_router.databases d
        CROSS JOIN eventloom_router._connection_option('dbname', d.dbname) ending
        LEFT JOIN pg_foreign_server s ON s.srvname = eventloom_router._cluster(d.database)
        WHERE d.prepared AND NOT EXISTS (SELECT FROM pg_options_to_table(s.srvoptions) o
                                         WHERE o.option_name = 'p0' AND right(o.option_value, length(ending)) = ending
                                           AND strpos(o.option_value, 'user=') = 0)
    LOOP
        PERFORM eventloom_router._define_cluster(wrong.database);
        -- What a script creates belongs to the extension, and would not be dumped.
        EXECUTE format('ALTER EXTENSION eventloom_router DROP SERVER %I', wrong.cluster);
    END LOOP;
END
$$;

SELECT eventloom._pass_on_privileges('eventloom_router');
