-- Captured tables: the commands that change their rows, or lose their trigger, without an event.

CREATE EVENT TRIGGER eventloom_capture_before ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'CREATE FOREIGN TABLE', 'ALTER TABLE', 'ALTER FOREIGN TABLE', 'DROP TABLE', 'DROP TRIGGER')
    EXECUTE FUNCTION eventloom._capture_ddl();
CREATE EVENT TRIGGER eventloom_capture_after ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE')
    EXECUTE FUNCTION eventloom._capture_ddl();

GRANT EXECUTE ON FUNCTION eventloom._capture_definition TO eventloom_admin;
REVOKE ALL ON FUNCTION eventloom._record_capture, eventloom._begin_import, eventloom._store_records, eventloom._end_import
    FROM eventloom_admin;
