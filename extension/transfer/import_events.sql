-- Moving in: history from another store.

-- Not SECURITY DEFINER: the source may be a view, which must run with the caller's rights.
CREATE OR REPLACE FUNCTION eventloom.import_events(tenant text, source regclass) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_import_events';
COMMENT ON FUNCTION eventloom.import_events IS
    'Appends another store''s history, after what earlier calls took. Returns the number of events.';

CREATE OR REPLACE FUNCTION eventloom.imported_offset("position" bigint, tenant text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_imported_offset';
COMMENT ON FUNCTION eventloom.imported_offset IS
    'The offset of the last event imported from this position or an earlier one, or 0.';
