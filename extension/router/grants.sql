-- Every privilege that the router gives. Servers and migrations are for superusers alone:
-- they decide where the credentials are sent, and what runs with them.

SELECT eventloom._set_privileges('eventloom_router', pg_catalog.jsonb_build_object(
    'eventloom_reader', '{eventloom_router, locate}'
        || ARRAY(SELECT name FROM eventloom_router._data_functions WHERE routing IN ('read', 'checkpoint', 'claim', 'group_claim')),

    'eventloom_writer', ARRAY(SELECT name FROM eventloom_router._data_functions WHERE routing IN ('write', 'refused')),

    'eventloom_admin', '{
        eventloom_router, servers, databases, shards, placements, moves, old_copies, migrations, migration_results,
        fleet, draining_shards, database_status, move_status,
        add_shard, drain_shard, cancel_drain, remove_shard, reconcile, keep_copy, decide_retention, restore_tenant,
        shard_readiness, create_tenant, provision_tenant, move_tenant, abort_move, spread_tenants,
        suspend_tenant, activate_tenant, resume_projection, skip_event, replay_projection, erase_stream, redact_events, export_tenant,
        truncate_stream, set_expiry, drop_expiry, set_archiving, delete_old_copies, delete_tenant
    }'::name[]
    -- What the views and the procedures call.
    || '{
        _reserve_tenant, _finish_tenant, _begin_move, _move_step, _take_refusal, _planned_moves, _discard_step, _begin_deletion,
        _deletion_step, _gather_decision, _await_holds, _begin_drain, _drain_step, _database_status, _move_status
    }'
));
