-- Appends that wait for a time, and the record of those that failed.

CREATE TABLE eventloom.timers (
    tenant          text COLLATE "C" NOT NULL,
    key             text COLLATE "C" NOT NULL CHECK (octet_length(key) BETWEEN 1 AND 256),
    due_at          timestamptz NOT NULL CHECK (isfinite(due_at)),
    stream          text COLLATE "C" NOT NULL CHECK (octet_length(stream) BETWEEN 1 AND 512),
    expected        eventloom.expected_version NOT NULL,
    events          jsonb NOT NULL,
    metadata        jsonb NOT NULL,  -- of the transaction that scheduled it
    scheduled_at    timestamptz NOT NULL,
    fire_at         timestamptz CHECK (fire_at >= due_at AND isfinite(fire_at)),  -- the next attempt; NULL after the last
    attempts        integer NOT NULL DEFAULT 0 CHECK (attempts >= 0),
    failed_at       timestamptz,
    failed_sqlstate text,
    error           text,
    PRIMARY KEY (tenant, key)
);
CREATE INDEX timers_due ON eventloom.timers (fire_at);
CREATE INDEX timers_of_stream ON eventloom.timers (tenant, stream);
CREATE INDEX timers_due_in_tenant ON eventloom.timers (tenant, fire_at, scheduled_at);
COMMENT ON TABLE eventloom.timers IS 'What schedule_append has scheduled. Read pending_timers and failed_timers instead.';
SELECT pg_extension_config_dump('eventloom.timers', '');

-- No key, for which one tenant's first timer would wait for another's.
CREATE TABLE eventloom.timer_homes (home text NOT NULL);
COMMENT ON TABLE eventloom.timer_homes IS 'The installations in which background workers may fire the timers.';
SELECT pg_extension_config_dump('eventloom.timer_homes', '');

-- Whether timers belong here, and not just to the database that this is a copy of. `adopt` makes it so.
CREATE OR REPLACE FUNCTION eventloom._timers_are_home(adopt boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := eventloom._installation_of('eventloom.timers');
    known boolean := EXISTS (SELECT FROM eventloom.timer_homes h WHERE h.home = here);
BEGIN
    IF adopt AND NOT known THEN
        INSERT INTO eventloom.timer_homes VALUES (here);
    END IF;
    RETURN adopt OR known;
END
$$;

CREATE OR REPLACE FUNCTION eventloom._schedule(
    tenant text, key text, due_at timestamptz, stream text, expected text, events jsonb, metadata text
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_triggers('eventloom.timers', 'INSERT, UPDATE'), eventloom._timers_are_home(adopt => true);

    -- A redaction that begins from now on waits for this transaction, and finds the timer.
    PERFORM eventloom._may_keep_copy(tenant);
    INSERT INTO eventloom.timers
    VALUES (tenant, key, due_at, stream, expected, events, coalesce(nullif(metadata, ''), '{}')::jsonb, clock_timestamp(), due_at)
    ON CONFLICT ON CONSTRAINT timers_pkey DO UPDATE
    SET (due_at, stream, expected, events, metadata, scheduled_at, fire_at)
        = (due_at, stream, excluded.expected, events, excluded.metadata, excluded.scheduled_at, due_at),
        attempts = 0, failed_at = NULL, failed_sqlstate = NULL, error = NULL;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.schedule_append(
    key text, due_at timestamptz, stream text, expected eventloom.expected_version, events jsonb, tenant text DEFAULT NULL
) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_schedule_append';
COMMENT ON FUNCTION eventloom.schedule_append IS
    'Has events appended at a later time, if the stream is then as expected. It replaces a timer with that key.';

CREATE OR REPLACE FUNCTION eventloom._cancel(tenant text, key text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM eventloom._check_triggers('eventloom.timers', 'DELETE');
    DELETE FROM eventloom.timers t WHERE (t.tenant, t.key) = (tenant, key);
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.cancel_scheduled(key text, tenant text DEFAULT NULL) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'eventloom_cancel_scheduled';
COMMENT ON FUNCTION eventloom.cancel_scheduled IS 'Removes a pending or failed timer. False if there is none with that key.';

-- It has its owner's rights, and checks its caller itself. Two branches let a reader's tenant reach an index.
CREATE OR REPLACE VIEW eventloom._visible_timers WITH (security_barrier) AS
SELECT t.tenant, t.key, t.due_at, t.stream, t.expected, t.events, t.metadata, t.scheduled_at, t.fire_at, t.attempts,
       t.failed_at, t.failed_sqlstate, CASE WHEN pg_has_role('eventloom_admin', 'USAGE') THEN t.error END AS error
FROM (SELECT * FROM eventloom.timers t WHERE (SELECT eventloom._view_scope()) IS NULL
      UNION ALL
      SELECT * FROM eventloom.timers t WHERE t.tenant = (SELECT eventloom._view_scope())) t;

CREATE OR REPLACE VIEW eventloom.pending_timers WITH (security_invoker) AS
SELECT t.tenant, t.key, t.due_at, t.stream, t.expected, t.events, t.scheduled_at, t.attempts, t.failed_sqlstate, t.error
FROM eventloom._visible_timers t WHERE t.fire_at IS NOT NULL;
COMMENT ON VIEW eventloom.pending_timers IS 'The timers that have yet to fire: in all tenants for administrators, in the scope for readers.';

CREATE OR REPLACE VIEW eventloom.failed_timers WITH (security_invoker) AS
SELECT t.tenant, t.key, t.due_at, t.stream, t.expected, t.events, t.failed_at, t.failed_sqlstate, t.error
FROM eventloom._visible_timers t WHERE t.fire_at IS NULL;
COMMENT ON VIEW eventloom.failed_timers IS 'The timers whose append failed, until they are scheduled again or cancelled.';
