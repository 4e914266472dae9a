-- The last report of shard_readiness.

CREATE TABLE eventloom.shard_report (
    shards         integer PRIMARY KEY,
    verdict        text NOT NULL,
    advice         text NOT NULL,
    tenants        bigint NOT NULL,
    largest_tenant text COLLATE "C",
    largest_share  numeric NOT NULL,
    data_shares    numeric[] NOT NULL,
    write_shares   numeric[] NOT NULL,
    reported_at    timestamptz NOT NULL
);
COMMENT ON TABLE eventloom.shard_report IS 'The last report of shard_readiness.';
SELECT pg_extension_config_dump('eventloom.shard_report', '');

CREATE TABLE eventloom.shard_plan (
    tenant      text COLLATE "C" PRIMARY KEY,
    shard       integer NOT NULL,
    data_share  double precision NOT NULL,
    write_share double precision NOT NULL
);
COMMENT ON TABLE eventloom.shard_plan IS 'The shard, from 1, that the last report gave each tenant.';
SELECT pg_extension_config_dump('eventloom.shard_plan', '');
