-- Every privilege that the extension gives. A name stands for all its overloads.

SELECT eventloom._set_privileges('eventloom', jsonb_build_object(
    -- Policies, defaults, casts and triggers run as the querying role, whichever that is.
    'public', '{
        eventloom, current_tenant, set_tenant, set_metadata, _current_tenant_uuid, _as_uuid, _current_tenant_bigint, _as_bigint,
        _durable, _writable, _pin_scope, _note_writer,
        _expected_from, _expected_in, _expected_out, _expected_recv, _expected_send
    }'::name[],

    'eventloom_reader', '{
        read_stream, read_log, read_query, read_append, stream_version, head_offset, list_streams, imported_offset, load_stream,
        offset_at, first_version, event_types, all_events, _all_events, _stored_events,
        _read_log_0_1, _read_query_0_1, _wait_for_events_0_1,
        checkpoint, save_checkpoint, claim_tenant, release_claim, wait_for_events, wait_for_projection,
        projection_status, _projection_status, _status_scope, _status_tenants, _claim_among,
        claim_events, _claim_events_among, ack_events, nack_event, parked_events,
        pending_timers, failed_timers, _visible_timers, _view_scope
    }' || ARRAY(SELECT name FROM eventloom._tables WHERE kind IN ('events', 'scoped') AND NOT hidden),

    'eventloom_writer', '{
        append, append_on_commit, append_many, append_if, close_stream, save_snapshot, schedule_append, cancel_scheduled
    }'::name[],

    'pg_monitor', '{metrics, _metrics}'::name[],

    'eventloom_admin', '{
        enable_multi_tenancy, create_tenant, grant_tenant, revoke_tenant, activate_tenant, suspend_tenant,
        decide_retention, delete_tenant,
        protect_table, unprotect_table, declare_global_key, undeclare_global_key, validate_tenancy, run_as_owner,
        define_event_type, undefine_event_type, require_event_types, create_upcaster, drop_upcaster, event_types,
        erase_stream, redact_events, import_events, export_tenant, import_tenant, restore_tenant,
        create_projection, create_inline_projection, adopt_projection, drop_projection, run_projections,
        alter_projection, rebuild_projection, apply_projections, pause_projection, resume_projection, skip_event,
        lock_projection, replay_projection, retry_parked, skip_parked,
        parked_events, projection_failures, pending_timers, failed_timers,
        capture_table, uncapture_table,
        set_expiry, drop_expiry, truncate_stream, set_archiving, archive_log, unarchive_log, run_maintenance, maintenance_rules, expiry_status,
        metrics, tenant_stats, blockers, projection_status, move_status, shard_readiness
    }' || ARRAY(SELECT name FROM eventloom._tables WHERE kind IN ('administrative', 'shared'))
    -- What their views, and their routines that are not SECURITY DEFINER, use in turn.
    || '{
        _check_name, _check_given,
        _manifest, _check_own_table, _check_root_table, _table_tree, _tenant_column,
        _add_protection, _remove_protection, _has_tenant_policy, _protected_root, _drop_scope_default,
        _capture, _capture_truncate, _capture_definition,
        _begin_deletion, _delete_batch,
        _verify_export, _record_kinds, _digest, _refuse_export,
        _metrics, _tenant_size, _blockers, _move_status, _projection_status, _status_scope, _status_tenants,
        _visible_timers, _view_scope, _stored_events, _expiry_status
    }'
));
