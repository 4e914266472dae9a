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
