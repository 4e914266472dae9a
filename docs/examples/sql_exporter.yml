# eventloom's metrics for github.com/justwatchcom/sql_exporter (Debian: prometheus-sql-exporter).
# List each database under connections. The role needs only pg_monitor.
#
# A series is named sql_ plus the query's name, with the labels database, host and col.
jobs:
  - name: eventloom
    interval: 30s
    connections:
      - postgres://monitor@localhost/shop?sslmode=disable
    queries:
      - name: eventloom_activity_total
        help: Appends and their outcomes since the server started. Use rate().
        labels: [name]
        values: [value]
        query: |
          SELECT name, value FROM eventloom.metrics
          WHERE name IN ('appends', 'events', 'replays', 'conflicts', 'group_commits', 'projection_wakeups')

      - name: eventloom_lock_wait_seconds_total
        help: Time that appends have spent taking their tenant's lock. Use rate().
        values: [value]
        query: |
          SELECT value FROM eventloom.metrics WHERE name = 'lock_wait_seconds'

      - name: eventloom_size_bytes
        help: Disk space by part of the store.
        labels: [part]
        values: [value]
        query: |
          SELECT replace(name, '_bytes', '') AS part, value FROM eventloom.metrics WHERE name ~ '_bytes$'

      - name: eventloom_tenants
        help: Tenants by state.
        labels: [state]
        values: [value]
        query: |
          SELECT replace(name, 'tenants_', '') AS state, value FROM eventloom.metrics WHERE name ~ '^tenants_'

      - name: eventloom_projections
        help: Projection versions, their lag in events, and their failing checkpoints.
        labels: [name]
        values: [value]
        query: |
          SELECT name, value FROM eventloom.metrics
          WHERE name IN ('projections', 'projection_lag', 'projection_max_lag', 'checkpoints_paused', 'checkpoints_retrying')

      - name: eventloom_groups
        help: Events that consumer groups have claimed and not acknowledged, and parked events.
        labels: [name]
        values: [value]
        query: |
          SELECT name, value FROM eventloom.metrics WHERE name IN ('events_in_flight', 'events_parked')

      - name: eventloom_timers
        help: Timers that are pending, overdue or failed.
        labels: [name]
        values: [value]
        query: |
          SELECT name, value FROM eventloom.metrics WHERE name IN ('timers_pending', 'timers_overdue', 'timers_failed')

      - name: eventloom_moves
        help: Stalled moves, and the bytes of WAL that the slots of moves hold.
        labels: [name]
        values: [value]
        query: |
          SELECT name, value FROM eventloom.metrics WHERE name IN ('moves_stalled', 'move_wal_bytes_held')

      # The exporter goes on serving its last values when a query fails or hangs. This shows their age.
      - name: eventloom_read_timestamp_seconds
        help: When the metrics were last read, by the database's clock.
        values: [value]
        query: |
          SELECT extract(epoch FROM now())::float8 AS value FROM eventloom.metrics LIMIT 1
