-- The positions that imported events had in their old store, and the migrations applied here.

-- One row a batch, so that the map costs the import almost nothing.
CREATE TABLE eventloom.imported_positions (
    tenant         text COLLATE "C" NOT NULL,
    first_position bigint NOT NULL,
    first_offset   bigint NOT NULL,
    positions      bigint[] NOT NULL,
    PRIMARY KEY (tenant, first_position)
);
COMMENT ON TABLE eventloom.imported_positions IS
    'The old positions of imported events: the nth of a row has offset first_offset + n - 1.';
SELECT pg_extension_config_dump('eventloom.imported_positions', '');

CREATE TABLE eventloom.migrations (
    name       text COLLATE "C" PRIMARY KEY,
    digest     bytea,
    applied_at timestamptz NOT NULL DEFAULT now(),
    statements text,
    options    jsonb
);
COMMENT ON TABLE eventloom.migrations IS 'The migrations that eventloom_router has applied to this database.';
COMMENT ON COLUMN eventloom.migrations.statements IS 'With options, what a lost router is rebuilt from. NULL if 0.1.0 recorded it.';
SELECT pg_extension_config_dump('eventloom.migrations', '');
