-- Every privilege that the router gives. add_server and migrate are for superusers alone:
-- they decide where the credentials are sent, and what runs with them.

SELECT eventloom._revoke_all('eventloom_router');

GRANT USAGE ON SCHEMA eventloom_router TO eventloom_reader, eventloom_admin;

GRANT EXECUTE ON FUNCTION
    eventloom_router.read_stream, eventloom_router.read_log, eventloom_router.read_query,
    eventloom_router.stream_version, eventloom_router.head_offset, eventloom_router.list_streams,
    eventloom_router.load_stream, eventloom_router.imported_offset, eventloom_router.checkpoint,
    eventloom_router.save_checkpoint, eventloom_router.wait_for_events, eventloom_router.wait_for_projection
TO eventloom_reader;

GRANT EXECUTE ON FUNCTION
    eventloom_router.append(text, text, eventloom.expected_version, anycompatible, jsonb),
    eventloom_router.append(text, eventloom.expected_version, anycompatible, jsonb),
    eventloom_router.append_many, eventloom_router.append_if, eventloom_router.close_stream,
    eventloom_router.save_snapshot
TO eventloom_writer;

GRANT SELECT ON ALL TABLES IN SCHEMA eventloom_router TO eventloom_admin;
GRANT EXECUTE ON ROUTINE
    eventloom_router.add_shard, eventloom_router.shard_readiness, eventloom_router.create_tenant,
    eventloom_router.provision_tenant, eventloom_router.move_tenant, eventloom_router.abort_move,
    eventloom_router.spread_tenants, eventloom_router.suspend_tenant, eventloom_router.activate_tenant,
    eventloom_router.resume_projection, eventloom_router.skip_event, eventloom_router.replay_projection,
    eventloom_router.erase_stream, eventloom_router.export_tenant, eventloom_router.delete_old_copies,
    eventloom_router.delete_tenant
TO eventloom_admin;

-- The steps that the procedures call.
GRANT EXECUTE ON FUNCTION
    eventloom_router._reserve_tenant, eventloom_router._finish_tenant, eventloom_router._begin_move,
    eventloom_router._move_step, eventloom_router._planned_moves, eventloom_router._discard_step,
    eventloom_router._begin_deletion, eventloom_router._deletion_step
TO eventloom_admin;
