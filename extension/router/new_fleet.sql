-- The shards that are being emptied, and the privileges for running a fleet.

CREATE TABLE eventloom_router.draining_shards (
    shard text COLLATE "C" PRIMARY KEY
);
COMMENT ON TABLE eventloom_router.draining_shards IS 'The shards that take no more tenants.';
SELECT pg_extension_config_dump('eventloom_router.draining_shards', '');

GRANT SELECT ON eventloom_router.draining_shards TO eventloom_admin;
GRANT SELECT ON eventloom_router.database_status, eventloom_router.move_status TO eventloom_admin;
GRANT EXECUTE ON FUNCTION eventloom_router._database_status, eventloom_router._move_status TO eventloom_admin;
GRANT EXECUTE ON FUNCTION eventloom_router.locate TO eventloom_reader;
GRANT EXECUTE ON ROUTINE eventloom_router.drain_shard, eventloom_router._begin_drain, eventloom_router._drain_step,
    eventloom_router.cancel_drain TO eventloom_admin;
