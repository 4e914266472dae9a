-- The row types that events are returned as.

CREATE TYPE eventloom.envelope AS (
    tenant         text COLLATE "C",
    stream         text COLLATE "C",
    stream_version bigint,
    tenant_offset  bigint,
    event_id       uuid,
    type           text COLLATE "C",
    data           jsonb,
    metadata       jsonb,
    tags           text[] COLLATE "C",
    append_id      text COLLATE "C",
    recorded_at    timestamptz
);
COMMENT ON TYPE eventloom.envelope IS 'One event, as every read returns it.';

CREATE TYPE eventloom.append_result AS (
    tenant                text COLLATE "C",
    stream                text COLLATE "C",
    stream_version        bigint,
    tenant_offset         bigint,
    event_id              uuid,
    type                  text COLLATE "C",
    data                  jsonb,
    metadata              jsonb,
    tags                  text[] COLLATE "C",
    append_id             text COLLATE "C",
    recorded_at           timestamptz,
    was_idempotent_replay boolean
);
COMMENT ON TYPE eventloom.append_result IS
    'One event, as an append returns it: the envelope, and whether it had been stored before.';
