# Prometheus alert rules for the series of sql_exporter.yml. Name this file under rule_files.
#
# An alert has the labels host and database. Its runbook is a section of eventloom's manual.
# Fit the thresholds of lag, lock waits and WAL to your load and your disks.
groups:
  - name: eventloom
    rules:
      - alert: EventloomProjectionPaused
        expr: sql_eventloom_projections{name="checkpoints_paused"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A projection in {{ $labels.database }} has stopped for some tenant.
          runbook: docs/runbook.md#a-paused-projection

      - alert: EventloomProjectionRetrying
        expr: sql_eventloom_projections{name="checkpoints_retrying"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Handlers in {{ $labels.database }} have been failing for 15 minutes.
          runbook: docs/monitoring.md#failing-or-lagging-projections

      # The lowest recent lag against the highest earlier one: no alert for a burst, or a rebuild that catches up.
      - alert: EventloomLagGrowing
        expr: |
          min_over_time(sql_eventloom_projections{name="projection_lag"}[10m]) > 1000
          and min_over_time(sql_eventloom_projections{name="projection_lag"}[10m])
            > max_over_time(sql_eventloom_projections{name="projection_lag"}[10m] offset 20m)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Projections in {{ $labels.database }} are over {{ $value | humanize }} events behind, and losing ground.
          runbook: docs/monitoring.md#failing-or-lagging-projections

      - alert: EventloomEventsParked
        expr: sql_eventloom_groups{name="events_parked"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Parked events in {{ $labels.database }} hold back their streams.
          runbook: docs/monitoring.md#parked-events

      - alert: EventloomTimersOverdue
        expr: sql_eventloom_timers{name="timers_overdue"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Timers in {{ $labels.database }} are due and have not fired.
          runbook: docs/monitoring.md#overdue-or-failed-timers

      - alert: EventloomTimersFailed
        expr: sql_eventloom_timers{name="timers_failed"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Timers in {{ $labels.database }} could not append their events.
          runbook: docs/monitoring.md#overdue-or-failed-timers

      - alert: EventloomMoveStalled
        expr: sql_eventloom_moves{name="moves_stalled"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A tenant's move from or to {{ $labels.database }} has stalled.
          runbook: docs/moving-tenants.md#an-interrupted-move

      - alert: EventloomMoveHoldsWal
        expr: sql_eventloom_moves{name="move_wal_bytes_held"} > 4 * 1024 ^ 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A move from {{ $labels.database }} keeps {{ $value | humanize1024 }}B of WAL on disk.
          runbook: docs/moving-tenants.md#an-interrupted-move

      # Seconds waited per second: the mean number of appends that wait.
      - alert: EventloomLockWaits
        expr: rate(sql_eventloom_lock_wait_seconds_total[5m]) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: On average {{ $value | humanize }} appends in {{ $labels.database }} wait for a tenant's lock.
          runbook: docs/runbook.md#a-blocked-tenant

      - alert: EventloomMetricsStale
        expr: time() - sql_eventloom_read_timestamp_seconds > 180
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The exporter last read {{ $labels.database }} {{ $value | humanizeDuration }} ago, and serves old values.
          runbook: docs/monitoring.md#stale-or-missing-metrics

      # Names each database that was seen in the last day. With none to name, it fires without those labels.
      - alert: EventloomMetricsMissing
        expr: |
          (group by (host, database) (last_over_time(sql_eventloom_read_timestamp_seconds[1d]))
            unless on (host, database) sql_eventloom_read_timestamp_seconds)
          or on () absent(sql_eventloom_read_timestamp_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus gets no eventloom metrics from {{ or $labels.database "any database" }}.
          runbook: docs/monitoring.md#stale-or-missing-metrics
