-- Where the tenants are. This database holds no events: it has each tenant in eventloom.tenants
-- as "moved", so that grants, retention decisions and the audit work here as they do anywhere.

CREATE TABLE eventloom_router.servers (
    server                   text COLLATE "C" PRIMARY KEY,
    pooler                   text COLLATE "C",
    max_databases            integer NOT NULL,
    connections_per_database integer NOT NULL,
    timeout_seconds          integer NOT NULL
);
COMMENT ON TABLE eventloom_router.servers IS 'The foreign servers that may hold tenants, and their budgets.';
SELECT pg_extension_config_dump('eventloom_router.servers', '');

CREATE TABLE eventloom_router.databases (
    database     text COLLATE "C" PRIMARY KEY,
    server       text COLLATE "C" NOT NULL,
    dbname       text NOT NULL,
    dedicated_to text COLLATE "C",
    prepared     boolean NOT NULL DEFAULT false,
    UNIQUE (server, dbname)
);
COMMENT ON TABLE eventloom_router.databases IS 'The shards, and the databases that are dedicated to one tenant.';
SELECT pg_extension_config_dump('eventloom_router.databases', '');

CREATE TABLE eventloom_router.placements (
    tenant   text COLLATE "C" PRIMARY KEY,
    database text COLLATE "C" NOT NULL,
    state    text NOT NULL CHECK (state IN ('provisioning', 'placed', 'deleting'))
);
CREATE INDEX placements_database_idx ON eventloom_router.placements (database);
COMMENT ON TABLE eventloom_router.placements IS 'The database that each tenant''s calls go to.';
SELECT pg_extension_config_dump('eventloom_router.placements', '');

-- Sessions cache what these two tables say.
CREATE TRIGGER invalidate AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON eventloom_router.servers
    EXECUTE FUNCTION eventloom._invalidate();
CREATE TRIGGER invalidate AFTER UPDATE OR DELETE OR TRUNCATE ON eventloom_router.placements
    EXECUTE FUNCTION eventloom._invalidate();

CREATE TABLE eventloom_router.moves (
    tenant               text COLLATE "C" PRIMARY KEY,
    source               text COLLATE "C" NOT NULL,
    target               text COLLATE "C" NOT NULL,
    phase                text NOT NULL DEFAULT 'preparing' CHECK (phase IN (
                             'preparing', 'clearing', 'events', 'snapshots', 'catching_up', 'switching', 'activating',
                             'publishing', 'subscribing', 'copying', 'finishing', 'refused')),
    copied               bigint NOT NULL DEFAULT 0,
    lag                  bigint,
    last_snapshot        text COLLATE "C" NOT NULL DEFAULT '',
    tenant_state         text,
    started_at           timestamptz NOT NULL DEFAULT now(),
    move_id              uuid,
    progress             jsonb NOT NULL DEFAULT '{}'
);
COMMENT ON TABLE eventloom_router.moves IS 'The moves that are under way or were interrupted.';
COMMENT ON COLUMN eventloom_router.moves.move_id IS 'As in eventloom.tenant_moves of both databases. NULL if 0.1.0 began the move.';
SELECT pg_extension_config_dump('eventloom_router.moves', '');

CREATE TABLE eventloom_router.old_copies (
    tenant   text COLLATE "C" NOT NULL,
    database text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, database)
);
COMMENT ON TABLE eventloom_router.old_copies IS 'The fenced copies that finished and aborted moves left behind.';
SELECT pg_extension_config_dump('eventloom_router.old_copies', '');

CREATE TABLE eventloom_router.migrations (
    name       text COLLATE "C" PRIMARY KEY,
    position   integer NOT NULL UNIQUE,
    statements text NOT NULL,
    options    jsonb NOT NULL DEFAULT '{}'
);
COMMENT ON TABLE eventloom_router.migrations IS 'The migrations, in the order in which every database gets them.';
SELECT pg_extension_config_dump('eventloom_router.migrations', '');

CREATE TABLE eventloom_router.migration_results (
    migration   text COLLATE "C" NOT NULL,
    database    text COLLATE "C" NOT NULL,
    outcome     text NOT NULL CHECK (outcome IN ('applied', 'already applied', 'failed')),
    sqlstate    text,
    message     text,
    duration    interval NOT NULL,
    finished_at timestamptz NOT NULL,
    PRIMARY KEY (database, migration)
);
COMMENT ON TABLE eventloom_router.migration_results IS 'The last attempt at each migration in each database.';
SELECT pg_extension_config_dump('eventloom_router.migration_results', '');
