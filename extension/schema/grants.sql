-- Every privilege that the extension gives.

-- Policies run as the querying role, whichever that is.
GRANT USAGE ON SCHEMA eventloom TO PUBLIC;
GRANT EXECUTE ON FUNCTION
    eventloom.current_tenant, eventloom.set_tenant, eventloom._durable, eventloom._check_name,
    eventloom._require_read_committed,
    eventloom._expected_from(smallint), eventloom._expected_from(integer),
    eventloom._expected_from(bigint), eventloom._expected_from(numeric), eventloom._expected_from(text),
    eventloom._expected_in, eventloom._expected_out, eventloom._expected_recv, eventloom._expected_send
TO PUBLIC;

GRANT SELECT ON eventloom.events, eventloom.event_tags, eventloom.imported_positions TO eventloom_reader;
GRANT EXECUTE ON FUNCTION
    eventloom.read_stream, eventloom.read_log, eventloom.read_query, eventloom.stream_version,
    eventloom.head_offset, eventloom.list_streams, eventloom.imported_offset
TO eventloom_reader;

GRANT EXECUTE ON FUNCTION
    eventloom.append(text, text, eventloom.expected_version, anycompatible, jsonb),
    eventloom.append(text, eventloom.expected_version, anycompatible, jsonb),
    eventloom.append_many, eventloom.append_if, eventloom.close_stream
TO eventloom_writer;

GRANT SELECT ON eventloom.store, eventloom.tenants, eventloom.tenant_grants, eventloom.audit TO eventloom_admin;
GRANT EXECUTE ON FUNCTION
    eventloom.enable_multi_tenancy, eventloom.create_tenant, eventloom.grant_tenant, eventloom.revoke_tenant,
    eventloom.erase_stream, eventloom.import_events
TO eventloom_admin;
