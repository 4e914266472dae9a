-- The shards that are being emptied.

CREATE TABLE eventloom_router.draining_shards (
    shard text COLLATE "C" PRIMARY KEY
);
COMMENT ON TABLE eventloom_router.draining_shards IS 'The shards that take no more tenants.';
SELECT pg_extension_config_dump('eventloom_router.draining_shards', '');
