-- Noticing that a restored database has again what was erased, redacted or deleted through the router.

-- Whether the router has deleted the tenant, and nobody has imported this copy since.
CREATE OR REPLACE FUNCTION eventloom_router._is_undeleted(copy eventloom_router._copy) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM eventloom.tenants t WHERE (t.tenant, t.state) = (copy.tenant, 'deleted')) THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM eventloom_router._query(copy.database, format(
        'SELECT action FROM eventloom.audit WHERE tenant = %L AND action IN (''import_tenant'', ''restore_tenant'') AND acted_at >= %L',
        copy.tenant,
        (SELECT to_jsonb(max(a.acted_at)) #>> '{}' FROM eventloom.audit a WHERE (a.tenant, a.action) = (copy.tenant, 'delete_tenant')))));
END
$$;

-- The streams that the router has erased and that can be read. One that began after the erasure is another stream.
CREATE OR REPLACE FUNCTION eventloom_router._undone_erasures(databases text[]) RETURNS SETOF eventloom_router.finding
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'erasure', q::jsonb ->> 'tenant', 'unfinished', format('stream "%s" can be read again: call erase_stream()', q::jsonb ->> 'stream')
    FROM (SELECT e.database, jsonb_agg(e) AS erasures
          FROM (SELECT p.database, e.*, row_number() OVER (PARTITION BY p.database) / 10000 AS piece
                FROM eventloom._erasures e JOIN eventloom_router.placements p USING (tenant)
                WHERE p.state = 'placed' AND p.database = ANY (databases)) e
          GROUP BY e.database, e.piece) known,
         eventloom_router._query(known.database, format($query$
             SELECT DISTINCT jsonb_build_object('tenant', x.tenant, 'stream', x.stream)
             FROM jsonb_to_recordset(%L) x (tenant text, stream text, erased_at timestamptz)
             CROSS JOIN LATERAL (%s) e
             WHERE e.data IS NOT NULL AND e.recorded_at <= x.erased_at$query$, known.erasures,
             -- The stream's first event that is left. If its start is gone, the time is that of the last event removed.
             CASE WHEN eventloom_router._has_archive(known.database) THEN $first$
                 SELECT e.data, least(e.recorded_at, r.recorded_at) AS recorded_at
                 FROM eventloom._stored_events(x.tenant, x.stream, 1, 9223372036854775807, 1) e
                 LEFT JOIN eventloom.removed_streams r ON (r.tenant, r.stream) = (x.tenant, x.stream)
                 WHERE NOT eventloom._is_erased(x.tenant, x.stream)$first$
             ELSE 'SELECT * FROM eventloom.events e WHERE (e.tenant, e.stream, e.stream_version) = (x.tenant, x.stream, 1)' END)) q
$$;

-- The router's redactions for which the tenant's database has audited neither the call nor a later one that covers it.
-- Only the audits are compared, so no log is scanned. A log that began after the redaction is another log, and the target
-- of a move has no audit of the tenant until it opens.
CREATE OR REPLACE FUNCTION eventloom_router._undone_redactions(databases text[]) RETURNS SETOF eventloom_router.finding
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'redaction', q::jsonb ->> 'tenant', 'unfinished',
           format('values can be read again: call redact_events() with %s', q::jsonb -> 'arguments')
    FROM (SELECT r.database, jsonb_agg(r) AS redactions
          FROM (SELECT p.database, p.tenant, (a.detail -> 'redaction') - 'redacted_at' AS arguments,
                       max((a.detail #>> '{redaction, redacted_at}')::timestamptz) AS redacted_at,
                       bool_or(a.detail -> 'timers' <> '0') AS changed_timers,
                       row_number() OVER (PARTITION BY p.database) / 1000 AS piece
                FROM eventloom.audit a JOIN eventloom_router.placements p USING (tenant)
                WHERE a.action = 'redact_events' AND a.detail ? 'redaction' AND p.state = 'placed' AND p.database = ANY (databases)
                  AND NOT EXISTS (SELECT FROM eventloom_router.moves m WHERE (m.tenant, m.target) = (p.tenant, p.database))
                GROUP BY 1, 2, 3) r
          GROUP BY r.database, r.piece) known,
         eventloom_router._query(known.database, format($query$
             SELECT jsonb_build_object('tenant', x.tenant, 'arguments', x.arguments)
             FROM jsonb_to_recordset(%L) x (tenant text, arguments jsonb, redacted_at timestamptz, changed_timers boolean)
             WHERE (x.changed_timers OR EXISTS (SELECT FROM %s AND e.recorded_at <= x.redacted_at))
               AND NOT EXISTS (
                   SELECT FROM eventloom.audit a
                   WHERE (a.tenant, a.action) = (x.tenant, 'redact_events')
                     AND a.detail #> '{redaction, query}' = x.arguments -> 'query' AND a.detail -> 'redaction' @> x.arguments
                     AND (a.detail #>> '{redaction, redacted_at}')::timestamptz >= x.redacted_at)$query$, known.redactions,
             CASE WHEN eventloom_router._has_archive(known.database)
                  THEN 'eventloom._stored_events(x.tenant, NULL, 1, 9223372036854775807, 1) e WHERE true'
                  ELSE 'eventloom.events e WHERE (e.tenant, e.tenant_offset) = (x.tenant, 1)' END)) q
$$;
