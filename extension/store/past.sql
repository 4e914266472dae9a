-- What has left eventloom.events: the archive, and the record of what has been removed. store/past.c reads these.
-- A tenant's rows change only under _lock_past, in a transaction that has the tenant's lock when it commits.

CREATE TABLE eventloom.log_starts (
    tenant           text COLLATE "C" PRIMARY KEY,
    archived_through bigint NOT NULL DEFAULT 0,  -- eventloom.events has only later offsets
    last_removed     bigint NOT NULL DEFAULT 0,  -- the highest offset that has been removed
    removed_events   bigint NOT NULL DEFAULT 0,
    removed_types    text[] COLLATE "C" DEFAULT '{}'  -- NULL: too many to list
);
COMMENT ON TABLE eventloom.log_starts IS 'For each tenant with archived or removed events, how far those reach.';
SELECT pg_extension_config_dump('eventloom.log_starts', '');

CREATE TABLE eventloom.removed_streams (
    tenant         text COLLATE "C" NOT NULL,
    stream         text COLLATE "C" NOT NULL,
    stream_version bigint NOT NULL,
    tenant_offset  bigint NOT NULL,
    type           text COLLATE "C" NOT NULL,  -- $closed or $erased; for any other, $truncated
    recorded_at    timestamptz NOT NULL,
    event_id       uuid NOT NULL,
    PRIMARY KEY (tenant, stream)
) WITH (fillfactor = 80);
COMMENT ON TABLE eventloom.removed_streams IS 'The last event that has been removed from each stream, without its contents.';
SELECT pg_extension_config_dump('eventloom.removed_streams', '');

-- It begins as removed_streams does, with the stream's last archived event.
CREATE TABLE eventloom.archived_streams (
    tenant         text COLLATE "C" NOT NULL,
    stream         text COLLATE "C" NOT NULL,
    stream_version bigint NOT NULL,
    tenant_offset  bigint NOT NULL,
    type           text COLLATE "C" NOT NULL,
    recorded_at    timestamptz NOT NULL,
    first_offset   bigint NOT NULL,       -- of its first archived event, for expiry
    first_at       timestamptz NOT NULL,  -- -infinity until expiry has seen that event
    PRIMARY KEY (tenant, stream)
) WITH (fillfactor = 90);
CREATE INDEX archived_streams_by_start ON eventloom.archived_streams (tenant, first_offset);
COMMENT ON TABLE eventloom.archived_streams IS 'The streams that have events in the archive.';
SELECT pg_extension_config_dump('eventloom.archived_streams', '');

CREATE TABLE eventloom.archive_segments (
    tenant       text COLLATE "C" NOT NULL,
    last_offset  bigint NOT NULL,
    first_offset bigint NOT NULL,
    events       integer NOT NULL,
    bytes        integer NOT NULL,  -- before compression
    format       integer NOT NULL,
    checksum     bigint NOT NULL,
    body         bytea NOT NULL,
    PRIMARY KEY (tenant, last_offset)
);
ALTER TABLE eventloom.archive_segments ALTER body SET STORAGE EXTERNAL;
COMMENT ON TABLE eventloom.archive_segments IS 'Consecutive events of one tenant, compressed. Read all_events instead.';
SELECT pg_extension_config_dump('eventloom.archive_segments', '');

CREATE TABLE eventloom.archive_keys (
    tenant  text COLLATE "C" NOT NULL,
    bound   bytea NOT NULL,
    entries bytea NOT NULL,
    PRIMARY KEY (tenant, bound)
) WITH (fillfactor = 70);
COMMENT ON TABLE eventloom.archive_keys IS 'The archive''s index of streams, tags and append ids.';
SELECT pg_extension_config_dump('eventloom.archive_keys', '');

-- A row of eventloom.events, wherever it is kept.
CREATE TYPE eventloom._stored_event AS (
    tenant text COLLATE "C", stream text COLLATE "C", stream_version bigint, tenant_offset bigint, event_id uuid,
    type text COLLATE "C", data jsonb, metadata jsonb, tags text[] COLLATE "C", append_id text COLLATE "C",
    recorded_at timestamptz, append_position integer
);

CREATE OR REPLACE FUNCTION eventloom._lock_past(tenant text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_past';

-- Puts a removal of events before or after a transaction that comes to need them: one that sets a hold, moves a
-- checkpoint back, or with a NULL tenant creates a projection. Both take it before the tenant's lock.
CREATE OR REPLACE FUNCTION eventloom._lock_removals(tenant text, removing boolean) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_lock_removals';

-- Whether the tenant has a row in log_starts, by the latest commits. The row stays for as long as the tenant's log does.
CREATE OR REPLACE FUNCTION eventloom._has_past(tenant text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_has_past';

-- The segment that has an offset, or else the next.
CREATE OR REPLACE FUNCTION eventloom._segment_at(tenant text, tenant_offset bigint, OUT first_offset bigint, OUT last_offset bigint)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    SELECT s.first_offset, s.last_offset INTO first_offset, last_offset FROM eventloom.archive_segments s
    WHERE s.tenant = _segment_at.tenant AND s.last_offset >= tenant_offset ORDER BY s.last_offset LIMIT 1;
END
$$;

-- The offset of an archived event, from the keys alone.
CREATE OR REPLACE FUNCTION eventloom._archived_offset(tenant text, stream text, stream_version bigint) RETURNS bigint
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'eventloom_archived_offset';

-- Puts these events in the place of the segment that ends at an offset, and keeps the keys in step.
-- With NULL it adds a segment, and with no events it removes one.
CREATE OR REPLACE FUNCTION eventloom._replace_segment(tenant text, last_offset bigint, events eventloom._stored_event[]) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_replace_segment';

-- Its writes. A row of keys without entries is deleted.
CREATE OR REPLACE FUNCTION eventloom._write_segment(
    tenant text, replaced bigint, last_offset bigint, first_offset bigint, events integer, bytes integer, format integer,
    checksum bigint, body bytea, bounds bytea[], entries bytea[]
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    emptied bytea[] := ARRAY(SELECT k.bound FROM unnest(bounds, entries) k (bound, packed) WHERE k.packed IS NULL);
BEGIN
    PERFORM eventloom._check_triggers('eventloom.archive_segments', 'INSERT, DELETE'),
            eventloom._check_triggers('eventloom.archive_keys', 'INSERT, UPDATE, DELETE');
    DELETE FROM eventloom.archive_segments s WHERE (s.tenant, s.last_offset) = (tenant, replaced);
    INSERT INTO eventloom.archive_segments SELECT tenant, last_offset, first_offset, events, bytes, format, checksum, body WHERE events > 0;
    DELETE FROM eventloom.archive_keys k WHERE k.tenant = tenant AND k.bound = ANY (emptied);
    INSERT INTO eventloom.archive_keys SELECT tenant, k.bound, k.packed FROM unnest(bounds, entries) k (bound, packed) WHERE k.packed IS NOT NULL
    ON CONFLICT ON CONSTRAINT archive_keys_pkey DO UPDATE SET entries = excluded.entries;
END
$$;
