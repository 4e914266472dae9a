-- The snapshots of streams.

CREATE TABLE eventloom.snapshots (
    tenant         text COLLATE "C" NOT NULL,
    stream         text COLLATE "C" NOT NULL,
    schema_version integer NOT NULL,
    stream_version bigint NOT NULL,
    state          jsonb NOT NULL,
    saved_at       timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, stream, schema_version)
);
COMMENT ON TABLE eventloom.snapshots IS 'The newest snapshot of a stream for each schema version.';
SELECT pg_extension_config_dump('eventloom.snapshots', '');
