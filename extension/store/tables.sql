-- The events, their tag index and the audit.

CREATE TABLE eventloom.events (
    tenant          text COLLATE "C" NOT NULL,
    stream          text COLLATE "C" NOT NULL,
    stream_version  bigint NOT NULL,
    tenant_offset   bigint NOT NULL,
    event_id        uuid NOT NULL,
    type            text COLLATE "C" NOT NULL,
    data            jsonb,
    metadata        jsonb NOT NULL DEFAULT '{}',
    tags            text[] COLLATE "C" NOT NULL DEFAULT '{}',
    append_id       text COLLATE "C",
    recorded_at     timestamptz NOT NULL,
    append_position integer NOT NULL DEFAULT 1,
    CONSTRAINT events_pkey PRIMARY KEY (tenant, tenant_offset)
);
CREATE UNIQUE INDEX events_stream_key ON eventloom.events (tenant, stream, stream_version);
CREATE UNIQUE INDEX events_append_id_key ON eventloom.events (tenant, append_id)
    WHERE append_id IS NOT NULL AND append_position = 1;
COMMENT ON TABLE eventloom.events IS 'Every event. Read it freely; write it through eventloom.append.';
COMMENT ON COLUMN eventloom.events.data IS 'NULL only when the stream has been erased.';
COMMENT ON COLUMN eventloom.events.append_position IS 'The event''s place in its append, from 1.';
SELECT pg_extension_config_dump('eventloom.events', '');

-- A table, not a GIN index: array operators cannot use an index under row-level
-- security, and only a B-tree can start at an offset.
CREATE TABLE eventloom.event_tags (
    tenant        text COLLATE "C" NOT NULL,
    tag           text COLLATE "C" NOT NULL,
    tenant_offset bigint NOT NULL,
    CONSTRAINT event_tags_pkey PRIMARY KEY (tenant, tag, tenant_offset)
);
COMMENT ON TABLE eventloom.event_tags IS 'One row for each tag of each event.';
SELECT pg_extension_config_dump('eventloom.event_tags', '');

CREATE TABLE eventloom.audit (
    acted_at timestamptz NOT NULL,
    actor    text NOT NULL,
    action   text NOT NULL,
    tenant   text COLLATE "C",
    detail   jsonb NOT NULL
);
COMMENT ON TABLE eventloom.audit IS 'Every administrative act: when, by whom, on which tenant. Append-only.';
SELECT pg_extension_config_dump('eventloom.audit', '');
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON eventloom.audit
    EXECUTE FUNCTION eventloom._refuse_audit_change();
