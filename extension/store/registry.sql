-- The registry of our tables. Policies, grants, the validator, deletion, exports and moves all follow it.
--
-- kind:        "events" and "scoped" tables hold a tenant's data, which its readers see; "events" also pass the
--              read barrier. "administrative" tables name tenants, and a policy shows them to administrators only.
--              "shared" tables name none.
-- key:         the primary key.
-- deleted:     whether a tenant's rows go when it is deleted. They go in the order of `position`.
-- record_kind: what a row is called in an export or a move. NULL for a table that is derived, or stays behind.
--              The archive is exported as events.
-- hidden:      readers see it only through views, if at all: it has error texts, or only makes sense to our code.
CREATE OR REPLACE VIEW eventloom._tables WITH (security_invoker) AS
SELECT ('eventloom.' || t.name)::regclass AS relation, t.name::name COLLATE "C" AS name, t.kind, t.key, t.deleted, t.record_kind,
       row_number() OVER () AS position,
       t.name IN ('timers', 'failures', 'held_streams', 'group_states', 'group_claims', 'starts', 'tenant_rules',
                  'archive_keys', 'archived_streams') AS hidden
FROM (VALUES
    ('snapshots',           'scoped',         '(tenant, stream, schema_version)', true,  'snapshot'),
    ('checkpoints',         'scoped',         '(tenant, name, version)',          true,  'checkpoint'),
    ('starts',              'scoped',         '(tenant, name, version)',          true,  'start'),
    ('failures',            'scoped',         '(tenant, name, version)',          true,  NULL),
    ('group_claims',        'scoped',         '(tenant, name, version, token)',   true,  'group_claim'),
    ('group_states',        'scoped',         '(tenant, name, version, token)',   true,  'group_state'),
    ('held_streams',        'scoped',         '(tenant, name, version, stream)',  true,  'held_stream'),
    ('timers',              'scoped',         '(tenant, key)',                    true,  'timer'),
    ('imported_positions',  'scoped',         '(tenant, first_position)',         true,  'positions'),
    ('tenant_rules',        'scoped',         '(tenant, action, stream_prefix)',  true,  NULL),
    ('archive_keys',        'scoped',         '(tenant, bound)',                  true,  NULL),
    ('archive_segments',    'events',         '(tenant, last_offset)',            true,  NULL),
    ('archived_streams',    'scoped',         '(tenant, stream)',                 true,  NULL),
    ('removed_streams',     'scoped',         '(tenant, stream)',                 true,  'removed_stream'),
    ('log_starts',          'scoped',         '(tenant)',                         true,  'log_start'),
    ('event_tags',          'events',         '(tenant, tag, tenant_offset)',     true,  NULL),
    ('events',              'events',         '(tenant, tenant_offset)',          true,  'event'),
    ('tenants',             'administrative', '(tenant)',                         false, NULL),
    ('tenant_grants',       'administrative', '(tenant, role)',                   true,  NULL),
    ('retention_decisions', 'administrative', '(tenant)',                         false, NULL),
    ('audit',               'administrative', NULL,                               false, NULL),
    ('tenant_moves',        'administrative', '(tenant)',                         false, NULL),
    ('move_markers',        'administrative', '(tenant)',                         true,  NULL),
    ('shard_plan',          'administrative', '(tenant)',                         true,  NULL),
    ('shard_report',        'administrative', '(shards)',                         false, NULL),
    ('store',               'shared',         '(singleton)',                      false, NULL),
    ('protected_tables',    'shared',         '(relation)',                       false, NULL),
    ('global_keys',         'shared',         '(relation, key)',                  false, NULL),
    ('projections',         'shared',         '(name, version)',                  false, NULL),
    ('defined_types',       'shared',         '(type)',                           false, NULL),
    ('types_required',      'shared',         '(singleton)',                      false, NULL),
    ('upcasters',           'shared',         '(from_type)',                      false, NULL),
    ('default_rules',       'shared',         '(action, stream_prefix)',          false, NULL),
    ('timer_homes',         'shared',         NULL,                               false, NULL),
    ('widened_identities',  'shared',         '(relation)',                       false, NULL),
    ('migrations',          'shared',         '(name)',                           false, NULL)
) t (name, kind, key, deleted, record_kind);

-- Those under row-level security.
CREATE OR REPLACE VIEW eventloom._own_tables WITH (security_invoker) AS
SELECT t.relation, t.kind FROM eventloom._tables t WHERE t.kind <> 'shared';

-- The unique indexes that they must have.
CREATE OR REPLACE VIEW eventloom._own_indexes (relation, name, key) WITH (security_invoker) AS
SELECT t.relation, t.name::text || '_pkey' COLLATE "default", t.key FROM eventloom._tables t WHERE t.key IS NOT NULL
UNION ALL
VALUES ('eventloom.events'::regclass, 'events_stream_key', '(tenant, stream, stream_version)'),
       ('eventloom.events', 'events_append_id_key',
        '(tenant, append_id) WHERE ((append_id IS NOT NULL) AND (append_position = 1))');
