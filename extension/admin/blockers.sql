-- Who holds up whom.

-- The top-level transaction that holds the lock on a tenant's row, or NULL.
CREATE OR REPLACE FUNCTION eventloom._lock_holder(tenant text) RETURNS xid
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'eventloom_lock_holder';

-- The advisory locks that hold a tenant's write intents.
CREATE OR REPLACE FUNCTION eventloom._intent_locks(tenant text) RETURNS TABLE (classid oid, objid oid, objsubid smallint)
    LANGUAGE c STRICT ROWS 2 AS 'MODULE_PATHNAME', 'eventloom_intent_locks';

-- First the holders of tenants' locks; those who wait for a row queue on its tuple lock. Then the writers
-- that a deletion or a move has to wait for; it waits for their transactions.
CREATE OR REPLACE FUNCTION eventloom._blockers() RETURNS TABLE (
    tenant text, pid integer, prepared_gid text, role text, application_name text, state text,
    open_for interval, waiting_pids integer[], longest_wait interval
)
    LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH held AS MATERIALIZED (
        SELECT t.tenant, t.ctid AS location, eventloom._lock_holder(t.tenant) AS holder
        FROM eventloom.tenants t WHERE t.xmax <> 0
    ), locks AS MATERIALIZED (
        SELECT * FROM pg_locks
    ), intents AS MATERIALIZED (
        SELECT l.* FROM locks l JOIN pg_database d ON d.oid = l.database
        WHERE l.locktype = 'advisory' AND l.objsubid > 2 AND l.mode = 'ShareLock' AND d.datname = current_database()
    )
    SELECT h.tenant, a.pid, p.gid, coalesce(a.usename, p.owner), a.application_name, coalesce(a.state, 'prepared'),
           clock_timestamp() - coalesce(a.xact_start, p.prepared), coalesce(w.pids, '{}'), clock_timestamp() - w.since
    FROM held h
    LEFT JOIN pg_stat_activity a ON a.backend_xid = h.holder
    LEFT JOIN pg_prepared_xacts p ON p.transaction = h.holder
    LEFT JOIN (SELECT format('(%s,%s)', l.page, l.tuple)::tid AS location,
                      array_agg(l.pid ORDER BY l.pid) AS pids, min(waiting.waitstart) AS since
               FROM pg_locks l
               JOIN pg_locks waiting ON waiting.pid = l.pid AND NOT waiting.granted
               WHERE l.locktype = 'tuple' AND l.relation = 'eventloom.tenants'::regclass
                 AND l.database = (SELECT d.oid FROM pg_database d WHERE d.datname = current_database())
               GROUP BY l.page, l.tuple) w ON w.location = h.location
    WHERE h.holder IS NOT NULL
    UNION ALL
    SELECT i.tenant, a.pid, p.gid, coalesce(a.usename, p.owner), a.application_name, coalesce(a.state, 'prepared'),
           clock_timestamp() - coalesce(a.xact_start, p.prepared), coalesce(w.pids, '{}'), clock_timestamp() - w.since
    FROM (SELECT DISTINCT t.tenant, l.pid, l.virtualtransaction
          FROM eventloom.tenants t, eventloom._intent_locks(t.tenant) k JOIN intents l USING (classid, objid, objsubid)
          WHERE t.state <> ALL (eventloom._states('write')) AND EXISTS (TABLE intents)) i
    LEFT JOIN pg_stat_activity a ON a.pid = i.pid
    LEFT JOIN (locks x JOIN pg_prepared_xacts p ON p.transaction = x.transactionid)
           ON x.virtualtransaction = i.virtualtransaction AND x.pid IS NULL AND i.pid IS NULL
    CROSS JOIN LATERAL (SELECT array_agg(l.pid ORDER BY l.pid) AS pids, min(l.waitstart) AS since FROM locks l
                        WHERE NOT l.granted AND (l.virtualxid = i.virtualtransaction OR l.transactionid = p.transaction)) w
$$;

CREATE OR REPLACE VIEW eventloom.blockers WITH (security_invoker) AS SELECT * FROM eventloom._blockers();
COMMENT ON VIEW eventloom.blockers IS 'Who holds which tenant''s lock or holds up its deletion or move, how long that transaction has been open, and who waits.';
