-- The moves that are under way here, or have left a part of their replication behind.

CREATE OR REPLACE FUNCTION eventloom._move_status() RETURNS TABLE (
    tenant text, move_id uuid, phase text, peer text, age interval, stalled boolean, slots name[], wal_bytes bigint
)
    LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH slots AS MATERIALIZED (
        SELECT s.slot_name, m.tenant, s.wal_status = 'lost' AS lost, wal.head - s.restart_lsn AS wal_bytes,
               -- A move's own slot is active even with nothing left to send. Its other slots last only while they copy.
               s.active AND (NOT s.slot_name ^@ 'eventloom_move_'
                             OR wal.head - s.confirmed_flush_lsn > pg_size_bytes('16 MB')) AS sending
        FROM pg_replication_slots s LEFT JOIN eventloom._move_slots m USING (slot_name),
             (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END) wal (head)
        WHERE s.database = current_database() AND (m.tenant IS NOT NULL OR s.slot_name ^@ 'eventloom_move_')
    ), held AS (
        SELECT s.tenant, array_agg(s.slot_name ORDER BY s.slot_name) AS slots, max(s.wal_bytes) AS wal_bytes,
               bool_or(s.lost) AS lost, bool_or(s.sending) AS sending
        FROM slots s GROUP BY s.tenant
    )
    SELECT m.tenant, m.move_id, m.phase, m.peer, greatest(statement_timestamp() - m.changed_at, '0'),
           h.lost IS TRUE OR m.changed_at < statement_timestamp() - interval '5 minutes' AND CASE m.phase
               WHEN 'sending' THEN h.sending IS NOT TRUE
               WHEN 'receiving' THEN NOT EXISTS (SELECT FROM pg_stat_subscription w WHERE w.subname = name AND w.pid IS NOT NULL)
               ELSE true END,
           coalesce(h.slots, '{}'), coalesce(h.wal_bytes, 0)::bigint
    FROM eventloom.tenant_moves m LEFT JOIN held h ON h.tenant = m.tenant, eventloom._replication_name(m.move_id) name
    WHERE m.phase IN ('sending', 'fenced', 'receiving', 'ready') OR h.tenant IS NOT NULL
       OR name IN (SELECT p.pubname FROM pg_publication p
                   UNION ALL
                   SELECT s.subname FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid WHERE d.datname = current_database())
    UNION ALL
    -- Slots whose move this database does not know, as after a restore.
    SELECT NULL, NULL, NULL, NULL, NULL, true, h.slots, coalesce(h.wal_bytes, 0)::bigint FROM held h WHERE h.tenant IS NULL
$$;

CREATE OR REPLACE VIEW eventloom.move_status WITH (security_invoker) AS SELECT * FROM eventloom._move_status();
COMMENT ON VIEW eventloom.move_status IS 'The unfinished moves from and to this database, and the WAL that their slots hold.';

-- The validator's rule. It is a warning, because one tenant's move must not hold up the others.
CREATE OR REPLACE VIEW eventloom._move_findings (severity, rule, object, problem, fix) WITH (security_invoker) AS
SELECT 'warning', 'move_stalled',
       CASE WHEN m.tenant IS NULL THEN 'slot ' || array_to_string(m.slots, ', ') ELSE format('tenant "%s"', m.tenant) END,
       concat(CASE WHEN m.tenant IS NULL THEN 'No move that is recorded here uses it.'
                   ELSE format('Its move with "%s" has stopped in phase %s.', m.peer, m.phase) END,
              CASE WHEN m.slots <> '{}' THEN format(' It holds %s of WAL.', pg_size_pretty(m.wal_bytes)) END),
       NULL::text
FROM eventloom._move_status() m WHERE m.stalled;
