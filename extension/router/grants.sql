-- Every privilege that the router gives. add_server and migrate are for superusers alone:
-- they decide where the credentials are sent, and what runs with them.

SELECT eventloom._set_privileges('eventloom_router', pg_catalog.jsonb_build_object(
    'eventloom_reader', '{eventloom_router}'
        || ARRAY(SELECT name FROM eventloom_router._data_functions WHERE routing IN ('read', 'checkpoint')),

    'eventloom_writer', ARRAY(SELECT name FROM eventloom_router._data_functions WHERE routing = 'write'),

    'eventloom_admin', '{
        eventloom_router, servers, databases, shards, placements, moves, old_copies, migrations, migration_results,
        add_shard, shard_readiness, create_tenant, provision_tenant, move_tenant, abort_move, spread_tenants,
        suspend_tenant, activate_tenant, resume_projection, skip_event, replay_projection, erase_stream, export_tenant,
        delete_old_copies, delete_tenant
    }'::name[]
    -- The steps that the procedures call.
    || '{
        _reserve_tenant, _finish_tenant, _begin_move, _move_step, _take_refusal, _planned_moves, _discard_step, _begin_deletion,
        _deletion_step
    }'
));
