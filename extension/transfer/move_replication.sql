-- The publication, slots and subscription of a move.

CREATE OR REPLACE FUNCTION eventloom._replication_name(move_id uuid) RETURNS name
    LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT ('eventloom_move_' || replace(move_id::text, '-', ''))::name
$$;

-- The slots that each move has on this server.
CREATE OR REPLACE VIEW eventloom._move_slots WITH (security_invoker) AS
SELECT m.tenant, s.slot_name, s.active_pid, s.wal_status, s.restart_lsn, s.confirmed_flush_lsn
FROM pg_replication_slots s
JOIN eventloom.tenant_moves m ON s.slot_name = eventloom._replication_name(m.move_id) OR s.slot_name LIKE m.sync_slots
WHERE s.database = current_database();
