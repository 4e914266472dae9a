-- The changes to what 0.1.0 created. None may read or rewrite the events.

SELECT eventloom._lock_for_update('eventloom');

-- This changes nothing, but makes open sessions read the storage format again.
ALTER TABLE eventloom.store RESET (fillfactor);
