-- Moving in: history from another store.

-- One row a batch, so that the map costs the import almost nothing.
CREATE TABLE eventloom.imported_positions (
    tenant         text COLLATE "C" NOT NULL,
    first_position bigint NOT NULL,
    first_offset   bigint NOT NULL,
    positions      bigint[] NOT NULL,
    PRIMARY KEY (tenant, first_position)
);
COMMENT ON TABLE eventloom.imported_positions IS
    'The old positions of imported events: the nth of a row has offset first_offset + n - 1.';
SELECT pg_extension_config_dump('eventloom.imported_positions', '');

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE FUNCTION eventloom.import_events(tenant text, source regclass) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_import_events';
COMMENT ON FUNCTION eventloom.import_events IS
    'Appends another store''s history, after what earlier calls took. Returns the number of events.';

CREATE FUNCTION eventloom.imported_offset("position" bigint, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_imported_offset';
COMMENT ON FUNCTION eventloom.imported_offset IS
    'The offset of the last event imported from this position or an earlier one, or 0.';
