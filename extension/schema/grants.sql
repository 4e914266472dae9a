-- Every privilege that the extension gives.

SELECT eventloom._revoke_all('eventloom');

-- Policies, defaults, casts and triggers run as the querying role, whichever that is.
GRANT USAGE ON SCHEMA eventloom TO PUBLIC;
GRANT EXECUTE ON FUNCTION
    eventloom.current_tenant, eventloom.set_tenant, eventloom._current_tenant_uuid, eventloom._as_uuid,
    eventloom._durable, eventloom._writable, eventloom._pin_scope,
    eventloom._expected_from(smallint), eventloom._expected_from(integer),
    eventloom._expected_from(bigint), eventloom._expected_from(numeric), eventloom._expected_from(text),
    eventloom._expected_in, eventloom._expected_out, eventloom._expected_recv, eventloom._expected_send
TO PUBLIC;

GRANT SELECT ON
    eventloom.events, eventloom.event_tags, eventloom.imported_positions, eventloom.snapshots,
    eventloom.checkpoints, eventloom.projection_status
TO eventloom_reader;
GRANT EXECUTE ON FUNCTION
    eventloom.read_stream, eventloom.read_log, eventloom.read_query, eventloom.stream_version,
    eventloom.head_offset, eventloom.list_streams, eventloom.imported_offset, eventloom.load_stream,
    eventloom.checkpoint, eventloom.save_checkpoint, eventloom.claim_tenant, eventloom.release_claim,
    eventloom.wait_for_events, eventloom.wait_for_projection, eventloom._projection_status
TO eventloom_reader;

GRANT EXECUTE ON FUNCTION
    eventloom.append(text, text, eventloom.expected_version, anycompatible, jsonb),
    eventloom.append(text, eventloom.expected_version, anycompatible, jsonb),
    eventloom.append_many, eventloom.append_if, eventloom.close_stream, eventloom.save_snapshot
TO eventloom_writer;

GRANT SELECT ON eventloom.metrics TO pg_monitor, eventloom_admin;
GRANT EXECUTE ON FUNCTION eventloom._metrics TO pg_monitor, eventloom_admin;

GRANT SELECT ON
    eventloom.store, eventloom.tenants, eventloom.tenant_grants, eventloom.audit, eventloom.retention_decisions,
    eventloom.protected_tables, eventloom.global_keys, eventloom.shard_report, eventloom.shard_plan,
    eventloom.tenant_stats, eventloom.blockers, eventloom.projections, eventloom.projection_status,
    eventloom.migrations
TO eventloom_admin;
GRANT EXECUTE ON ROUTINE
    eventloom.enable_multi_tenancy, eventloom.create_tenant, eventloom.grant_tenant, eventloom.revoke_tenant,
    eventloom.activate_tenant, eventloom.suspend_tenant, eventloom.decide_retention, eventloom.delete_tenant,
    eventloom.protect_table, eventloom.unprotect_table, eventloom.declare_global_key, eventloom.undeclare_global_key,
    eventloom.validate_tenancy, eventloom.shard_readiness, eventloom.erase_stream, eventloom.import_events,
    eventloom.create_projection, eventloom.drop_projection, eventloom.run_projections, eventloom.resume_projection,
    eventloom.skip_event, eventloom.replay_projection, eventloom.capture_table, eventloom.uncapture_table,
    eventloom.export_tenant, eventloom.import_tenant
TO eventloom_admin;

-- What the administrators' views, and their functions that are not SECURITY DEFINER, call in turn.
GRANT SELECT ON eventloom._manifest TO eventloom_admin;
GRANT EXECUTE ON FUNCTION
    eventloom._check_name, eventloom._check_given, eventloom._check_own_table, eventloom._check_root_table,
    eventloom._table_tree, eventloom._tenant_column, eventloom._record_protection,
    eventloom._capture, eventloom._capture_truncate, eventloom._record_capture,
    eventloom._begin_deletion, eventloom._delete_batch, eventloom._begin_import, eventloom._verify_export,
    eventloom._digest, eventloom._refuse_export, eventloom._store_records, eventloom._end_import,
    eventloom._tenant_size, eventloom._blockers, eventloom._projection_status
TO eventloom_admin;
