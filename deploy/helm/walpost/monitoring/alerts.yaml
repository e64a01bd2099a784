# Prometheus rules for walpost. A relay and its standbys are identified by their
# cluster, namespace, job and slot labels.
groups:
  - name: walpost
    rules:
      - alert: WalpostMissing
        expr: |
          count by (cluster, namespace, job, slot) (last_over_time(walpost_build_info[1d]))
          unless count by (cluster, namespace, job, slot) (walpost_build_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No walpost is running for slot {{ $labels.slot }}.
          description: Events are not delivered and WAL accumulates. Read the log's last line. If the relay was decommissioned, run `walpost drop`.

      - alert: WalpostDown
        expr: up{job=~".*walpost.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: walpost at {{ $labels.instance }} does not answer.
          description: Read the log's last line. Exit codes 64, 65, 66 and 78 need operator action.

      - alert: WalpostHalted
        expr: walpost_state{state="halted"} == 1
        labels: {severity: critical}
        annotations:
          summary: Events of slot {{ $labels.slot }} may be missing.
          description: Read /readyz or the log before any restart, which would erase the evidence.

      - alert: WalpostNotStreaming
        expr: max by (cluster, namespace, job, slot) (walpost_state{state="streaming"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No walpost is streaming slot {{ $labels.slot }}.
          description: /readyz gives the reason. If all are standbys, `walpost status` names the process that is using the slot.

      - alert: WalpostNotReady
        expr: walpost_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: walpost at {{ $labels.instance }} cannot deliver.
          description: /readyz gives the reason, and `walpost check` the fix.

      - alert: WalpostStalled
        expr: |
          max by (cluster, namespace, job, slot) (walpost_oldest_undelivered_age_seconds) > 120
          unless sum by (cluster, namespace, job, slot) (rate(walpost_events_total[3m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Events of slot {{ $labels.slot }} wait and none is delivered.
          description: They are safe until the slot exceeds max_slot_wal_keep_size. /readyz gives the reason.

      - alert: WalpostBehind
        expr: max by (cluster, namespace, job, slot) (walpost_oldest_undelivered_age_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Events of slot {{ $labels.slot }} are {{ $value | humanizeDuration }} late.
          description: A full buffer means that Kafka is the bottleneck. An empty buffer means that Postgres is.

      - alert: WalpostLagHigh
        expr: max by (cluster, namespace, job, slot) (walpost_slot_lag_bytes) > 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Slot {{ $labels.slot }} is {{ $value | humanize1024 }}B of WAL behind.
          description: Postgres writes WAL faster than the slot's confirmed_flush_lsn advances. See `walpost status`.

      - alert: WalpostWalRetained
        expr: max by (cluster, namespace, job, slot) (walpost_slot_retained_bytes) > 10 * 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Slot {{ $labels.slot }} retains {{ $value | humanize1024 }}B of WAL.
          description: Watch the database's disk. If the lag is small, look for a long open transaction.

      - alert: WalpostWalRoomLow
        expr: |
          min by (cluster, namespace, job, slot) (
            walpost_slot_room_bytes / (walpost_slot_room_bytes + walpost_slot_retained_bytes)
          ) < 0.25
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Slot {{ $labels.slot }} has {{ $value | humanizePercentage }} of its WAL limit left.
          description: At zero, Postgres invalidates the slot. Raise max_slot_wal_keep_size now; it needs no restart.

      # The second half is for dead letters that a new process sent before its first scrape.
      - alert: WalpostDeadLetters
        expr: |
          sum by (cluster, namespace, job, slot) (
            increase(walpost_dead_letters_total[15m]) > 0
            or (walpost_dead_letters_total > 0 and time() - process_start_time_seconds < 900)
          )
        labels: {severity: warning}
        annotations:
          summary: Events of slot {{ $labels.slot }} went to the dead-letter topic.
          description: See `walpost dead-letters list`, fix the cause, then requeue them.

      - alert: WalpostReconnecting
        expr: |
          increase(walpost_postgres_reconnects_total[15m]) > 10
          or increase(walpost_kafka_recoveries_total[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: walpost at {{ $labels.instance }} keeps reconnecting.
          description: The log gives the reason for each reconnect.

      - alert: WalpostOutboxGrowing
        expr: |
          max by (cluster, namespace, job, slot) (walpost_outbox_table_bytes) > 2^30
          > 1.1 * max by (cluster, namespace, job, slot) (walpost_outbox_table_bytes offset 1d)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The outbox of slot {{ $labels.slot }} has grown to {{ $value | humanize1024 }}B.
          description: Remove delivered rows, with `--after-publish delete` or by dropping old partitions.
