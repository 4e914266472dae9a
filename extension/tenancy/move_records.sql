-- What a database remembers of moves. These records, not the router's, decide which copy of a tenant may be opened.
--
--   source:  sending   -> fenced -> handed_over      or, when the move is given up,  kept
--   target:  receiving -> ready  -> opened           or                              abandoned
--
-- The source hands over only once the target is ready, and cannot take that back. The target opens only after that.

CREATE TABLE eventloom.tenant_moves (
    tenant       text COLLATE "C" PRIMARY KEY,
    move_id      uuid NOT NULL,
    phase        text COLLATE "C" NOT NULL CHECK (phase IN (
                     'sending', 'fenced', 'handed_over', 'kept', 'receiving', 'ready', 'opened', 'abandoned')),
    peer         text COLLATE "C" NOT NULL,
    rows_left    boolean NOT NULL,
    tenant_state text COLLATE "C",
    fingerprint  text,
    sync_slots   text,
    changed_at   timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE eventloom.tenant_moves IS 'The last move of each tenant from or to this database.';
COMMENT ON COLUMN eventloom.tenant_moves.peer IS 'The router''s name for the other database.';
COMMENT ON COLUMN eventloom.tenant_moves.rows_left IS 'Whether the rows of protected tables stay in the source.';
COMMENT ON COLUMN eventloom.tenant_moves.tenant_state IS 'The state that the tenant had before the fence.';
COMMENT ON COLUMN eventloom.tenant_moves.fingerprint IS 'What must not change here during the copy.';
COMMENT ON COLUMN eventloom.tenant_moves.sync_slots IS 'A pattern for the slots of the target''s first copy.';
SELECT pg_extension_config_dump('eventloom.tenant_moves', '');

CREATE TABLE eventloom.move_markers (
    tenant text COLLATE "C" PRIMARY KEY,
    marker uuid NOT NULL
);
COMMENT ON TABLE eventloom.move_markers IS
    'Replicated with a moving tenant: a target that has a marker has all that the source committed before it.';
SELECT pg_extension_config_dump('eventloom.move_markers', '');

CREATE TABLE eventloom.widened_identities (
    relation regclass PRIMARY KEY,
    identity "char" NOT NULL,
    index    name
);
COMMENT ON TABLE eventloom.widened_identities IS 'The replica identities that moves have set to FULL, and will put back.';
SELECT pg_extension_config_dump('eventloom.widened_identities',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');

-- The tenant's record, if it is of that move and in one of these phases. The lock keeps it so.
CREATE OR REPLACE FUNCTION eventloom._lock_move(tenant text, move_id uuid, phases text[]) RETURNS eventloom.tenant_moves
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    move eventloom.tenant_moves;
BEGIN
    SELECT * INTO move FROM eventloom.tenant_moves m WHERE m.tenant = tenant FOR UPDATE;
    IF (move.move_id = move_id AND move.phase = ANY (phases)) IS NOT TRUE THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('the router''s record of the move of tenant "%s" is out of date', tenant),
            DETAIL = format('Database "%s" has %s.', current_database(),
                            CASE WHEN move.move_id = move_id THEN format('it in phase "%s"', move.phase) ELSE 'no such move' END),
            HINT = 'Call eventloom_router.reconcile().';
    END IF;
    RETURN move;
END
$$;

-- NULL if the tenant's record is of another move.
CREATE OR REPLACE FUNCTION eventloom._move_phase(tenant text, move_id uuid) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT m.phase FROM eventloom.tenant_moves m WHERE (m.tenant, m.move_id) = ($1, $2)
$$;

CREATE OR REPLACE FUNCTION eventloom._set_move_phase(tenant text, phase text) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE eventloom.tenant_moves m SET phase = $2, changed_at = clock_timestamp() WHERE m.tenant = $1
$$;

CREATE OR REPLACE FUNCTION eventloom._record_move(
    tenant text, move_id uuid, phase text, peer text, rows_left boolean, fingerprint text
) RETURNS void
    LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM eventloom.tenant_moves m WHERE m.tenant = $1;
    DELETE FROM eventloom.move_markers m WHERE m.tenant = $1;
    INSERT INTO eventloom.tenant_moves (tenant, move_id, phase, peer, rows_left, fingerprint) VALUES ($1, $2, $3, $4, $5, $6);
$$;

-- Between the fence and the opening, neither copy can be built into a new read model, and either may be the only one.
CREATE OR REPLACE FUNCTION eventloom._refuse_during_switch(action text, tenant text DEFAULT NULL) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    switching text := (SELECT min(m.tenant) FROM eventloom.tenant_moves m
                       WHERE m.phase IN ('fenced', 'ready') AND ($2 IS NULL OR m.tenant = $2));
BEGIN
    IF switching IS NOT NULL THEN
        RAISE SQLSTATE 'LM009' USING
            MESSAGE = format('%s while tenant "%s" is being switched to another database', action, switching),
            HINT = 'Try again. If that move was interrupted, finish it, or abort it and delete its old copies.';
    END IF;
END
$$;
