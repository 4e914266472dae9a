-- Erasure of a stream's contents.

CREATE FUNCTION eventloom._append_erased(tenant text, stream text)
    RETURNS SETOF eventloom.append_result
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'eventloom_append_erased';
