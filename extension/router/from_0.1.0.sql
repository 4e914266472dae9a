-- The changes to what eventloom_router 0.1.0 created.

SELECT eventloom._lock_for_update('eventloom_router');

ALTER TABLE eventloom_router.moves
    DROP CONSTRAINT moves_phase_check,
    ADD CONSTRAINT moves_phase_check CHECK (phase IN (
        'preparing', 'clearing', 'events', 'snapshots', 'catching_up', 'switching', 'activating',
        'publishing', 'subscribing', 'copying', 'finishing', 'refused')),
    ADD move_id uuid,
    ADD progress jsonb;
UPDATE eventloom_router.moves SET progress = '{}';
ALTER TABLE eventloom_router.moves ALTER progress SET DEFAULT '{}', ALTER progress SET NOT NULL;
COMMENT ON COLUMN eventloom_router.moves.move_id IS 'As in eventloom.tenant_moves of both databases. NULL if 0.1.0 began the move.';

ALTER TABLE eventloom_router.migrations ADD options jsonb;
UPDATE eventloom_router.migrations SET options = '{}';
ALTER TABLE eventloom_router.migrations ALTER options SET DEFAULT '{}', ALTER options SET NOT NULL;

-- As in eventloom, these have gained arguments.
ALTER FUNCTION eventloom_router.read_log RENAME TO _read_log_0_1;
ALTER FUNCTION eventloom_router.read_query RENAME TO _read_query_0_1;
ALTER FUNCTION eventloom_router.wait_for_events RENAME TO _wait_for_events_0_1;
