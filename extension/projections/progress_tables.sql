-- What a projection keeps for a tenant beside its checkpoint.

CREATE INDEX checkpoints_due ON eventloom.checkpoints (name, version, retry_at) WHERE retry_at IS NOT NULL;
CREATE INDEX checkpoints_leased ON eventloom.checkpoints (name, version, lease_until) WHERE lease_until IS NOT NULL;

CREATE TABLE eventloom.starts (
    tenant        text COLLATE "C" NOT NULL,
    name          text COLLATE "C" NOT NULL,
    version       integer NOT NULL,
    tenant_offset bigint NOT NULL CHECK (tenant_offset >= 0),
    PRIMARY KEY (tenant, name, version)
);
COMMENT ON TABLE eventloom.starts IS 'The last offset that a projection leaves out, if it did not start at the beginning.';
SELECT pg_extension_config_dump('eventloom.starts', '');

-- Not in the checkpoint, which readers see.
CREATE TABLE eventloom.failures (
    tenant  text COLLATE "C" NOT NULL,
    name    text COLLATE "C" NOT NULL,
    version integer NOT NULL,
    stream  text COLLATE "C",
    error   text,
    PRIMARY KEY (tenant, name, version)
);
COMMENT ON TABLE eventloom.failures IS 'The text of a checkpoint''s failure. Read projection_failures instead.';
SELECT pg_extension_config_dump('eventloom.failures', '');

-- One row stands for an event and all the later ones of its stream.
CREATE TABLE eventloom.held_streams (
    tenant          text COLLATE "C" NOT NULL,
    name            text COLLATE "C" NOT NULL,
    version         integer NOT NULL,
    stream          text COLLATE "C" NOT NULL CHECK (octet_length(stream) BETWEEN 1 AND 512),
    stream_version  bigint NOT NULL CHECK (stream_version > 0),
    tenant_offset   bigint NOT NULL CHECK (tenant_offset > 0),  -- of that event, or a lower one if it has not failed
    attempts        integer NOT NULL CHECK (attempts BETWEEN 0 AND 1000000001),
    retry_at        timestamptz CHECK (isfinite(retry_at)),     -- NULL: it is parked
    failed_at       timestamptz,
    failed_sqlstate text,
    error           text,
    PRIMARY KEY (tenant, name, version, stream)
);
CREATE INDEX held_streams_due ON eventloom.held_streams (name, version, retry_at) WHERE retry_at IS NOT NULL;
CREATE INDEX held_streams_due_in_tenant ON eventloom.held_streams (tenant, name, version, retry_at);
COMMENT ON TABLE eventloom.held_streams IS 'The streams that a projection has set aside. Read parked_events instead.';
SELECT pg_extension_config_dump('eventloom.held_streams', '');

-- groups/README.md explains these two. Their arrays run side by side, and are mostly too short-lived to compress.
CREATE TABLE eventloom.group_states (
    tenant   text COLLATE "C" NOT NULL,
    name     text COLLATE "C" NOT NULL,
    version  integer NOT NULL,
    token    bigint NOT NULL,
    passed   bigint NOT NULL,
    claims   bigint[] NOT NULL,
    streams  text[] COLLATE "C" NOT NULL,
    versions bigint[] NOT NULL,
    offsets  bigint[] NOT NULL,
    attempts integer[] NOT NULL,
    PRIMARY KEY (tenant, name, version, token)
) WITH (toast_tuple_target = 8160);
ALTER TABLE eventloom.group_states
    ALTER streams SET STORAGE EXTERNAL, ALTER versions SET STORAGE EXTERNAL,
    ALTER offsets SET STORAGE EXTERNAL, ALTER attempts SET STORAGE EXTERNAL;
COMMENT ON TABLE eventloom.group_states IS 'How far a consumer group has come in a tenant, and the streams that it has to return to.';
SELECT pg_extension_config_dump('eventloom.group_states', '');

CREATE TABLE eventloom.group_claims (
    tenant      text COLLATE "C" NOT NULL,
    name        text COLLATE "C" NOT NULL,
    version     integer NOT NULL,
    token       bigint NOT NULL,
    lease       interval NOT NULL,
    lease_until timestamptz NOT NULL,
    streams     text[] COLLATE "C" NOT NULL,
    versions    bigint[] NOT NULL,
    offsets     bigint[] NOT NULL,
    attempts    integer[] NOT NULL,  -- 0 once the event is acknowledged or given back
    PRIMARY KEY (tenant, name, version, token)
) WITH (toast_tuple_target = 8160);
ALTER TABLE eventloom.group_claims
    ALTER streams SET STORAGE EXTERNAL, ALTER versions SET STORAGE EXTERNAL,
    ALTER offsets SET STORAGE EXTERNAL, ALTER attempts SET STORAGE EXTERNAL;
COMMENT ON TABLE eventloom.group_claims IS 'The events that a consumer group has in flight.';
SELECT pg_extension_config_dump('eventloom.group_claims', '');
