-- The changes to what 0.1.0 created. None may read or rewrite the events.

-- This waits for a running dump, so it comes before the locks that others would queue behind.
ALTER TABLE eventloom.migrations ADD statements text, ADD options jsonb;
COMMENT ON COLUMN eventloom.migrations.statements IS 'With options, what a lost router is rebuilt from. NULL if 0.1.0 recorded it.';

-- Three tables get an index, and the projections get columns. Appends that look at those wait for the commit.
SELECT eventloom._lock_for_update('eventloom', '{eventloom.tenants, eventloom.checkpoints, eventloom.audit}', '{eventloom.projections}');

ALTER TABLE eventloom.projections
    DROP CONSTRAINT projections_mode_check,
    ADD CONSTRAINT projections_mode_check CHECK (mode IN ('async', 'inline', 'external', 'group')),
    ADD started_at timestamptz, ADD continue_from integer, ADD tables text[], ADD on_error text, ADD skip_erased boolean,
    ADD trace boolean;

-- In steps, so that the catalog ends up as in a fresh install.
UPDATE eventloom.projections SET on_error = 'pause', skip_erased = false, trace = false;
ALTER TABLE eventloom.projections
    ALTER on_error SET NOT NULL, ALTER on_error SET DEFAULT 'pause', ALTER skip_erased SET NOT NULL,
    ALTER skip_erased SET DEFAULT false, ALTER trace SET NOT NULL, ALTER trace SET DEFAULT false;

-- This changes nothing, but makes open sessions read the storage format again.
ALTER TABLE eventloom.store RESET (fillfactor);

-- 0.1.0 let a registrant be dropped, and then left its projections out of dumps: the role would have been
-- dumped as a number, which in another cluster could be anyone. They now wait to be adopted.
DO $$
DECLARE
    orphan record;
BEGIN
    FOR orphan IN
        UPDATE eventloom.projections p SET owner = NULL
        WHERE p.owner::pg_catalog.oid NOT IN (SELECT r.oid FROM pg_catalog.pg_roles r) RETURNING p.name, p.version
    LOOP
        RAISE WARNING 'the role that registered projection "%" version % was dropped', orphan.name, orphan.version
            USING HINT = 'Have another role call eventloom.adopt_projection(), or drop the projection.';
    END LOOP;
END
$$;
SELECT pg_catalog.pg_extension_config_dump('eventloom.projections', '');

-- These have gained arguments: see log/read.sql.
ALTER FUNCTION eventloom.read_log RENAME TO _read_log_0_1;
ALTER FUNCTION eventloom.read_query RENAME TO _read_query_0_1;
ALTER FUNCTION eventloom.wait_for_events RENAME TO _wait_for_events_0_1;
