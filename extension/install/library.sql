-- Installation and update both come here before they name anything without its schema. The server's own path for a
-- script includes schema eventloom, where an overload would beat a built-in. It restores the caller's path at the end.
SET LOCAL search_path = pg_catalog, pg_temp;

-- Refuses a session that still has the library of 0.1.0, which lacks this entry point.
DO $$
BEGIN
    CREATE FUNCTION eventloom._states(action text) RETURNS text[] LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_states';
EXCEPTION WHEN undefined_function THEN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'this session has the library of eventloom 0.1.0',
        HINT = 'Reconnect. If the library is in shared_preload_libraries, restart the server first.';
END
$$;
