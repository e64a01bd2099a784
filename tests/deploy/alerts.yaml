# For `promtool test rules`. Most cases compare all firing alerts, so an extra alert fails them.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy relay, its standby, a failover and a replaced pod fire no alert
    interval: 1m
    input_series:
      - {series: 'walpost_build_info{slot="s", instance="a"}', values: 1x10 stale}
      - {series: 'walpost_build_info{slot="s", instance="b"}', values: 1x60}
      - {series: 'up{job="walpost", instance="a"}', values: 1x10 0 stale}
      - {series: 'up{job="other"}', values: 0x60}
      - {series: 'walpost_state{slot="s", instance="a", state="streaming"}', values: 1x10 stale}
      - {series: 'walpost_state{slot="s", instance="b", state="streaming"}', values: 0x11 1x48}
      - {series: 'walpost_state{slot="s", instance="b", state="halted"}', values: 0x60}
      - {series: 'walpost_ready{slot="s", instance="b"}', values: 1x20 0 0 1x37}
      - {series: 'walpost_oldest_undelivered_age_seconds{slot="s"}', values: 0x20 60 120 0x37}
      - {series: 'walpost_slot_lag_bytes{slot="s"}', values: 0x20 2e9x5 0x33}
      - {series: 'walpost_slot_retained_bytes{slot="s"}', values: 3e8x60}
      - {series: 'walpost_slot_room_bytes{slot="s"}', values: 4e9x60}
      - {series: 'walpost_dead_letters_total{slot="s"}', values: 0x60}
      - {series: 'process_start_time_seconds{slot="s"}', values: 0x60}
      - {series: 'walpost_postgres_reconnects_total{slot="s"}', values: 0x20 2x39}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: the only relay exits
    interval: 1m
    input_series:
      - {series: 'walpost_build_info{job="walpost", slot="s"}', values: 1x5 stale}
      - {series: 'walpost_build_info{job="walpost", slot="other"}', values: 1x20}
      - {series: 'up{job="walpost"}', values: 1x5 0x14}
    promql_expr_test:
      - expr: &firing count by (alertname, slot) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="WalpostMissing", slot="s"}', value: 1}
          - {labels: '{alertname="WalpostDown"}', value: 1}

  - name: Kafka is down, even for a relay that has never delivered
    interval: 1m
    input_series:
      - {series: 'walpost_ready{slot="s"}', values: 0x10}
      - {series: 'walpost_oldest_undelivered_age_seconds{slot="s"}', values: 0+60x10}
      - {series: 'walpost_events_total{slot="s", topic="t"}', values: 7x10}
      - {series: 'walpost_oldest_undelivered_age_seconds{slot="new"}', values: 0+60x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="WalpostNotReady", slot="s"}', value: 1}
          - {labels: '{alertname="WalpostStalled", slot="s"}', value: 1}
          - {labels: '{alertname="WalpostStalled", slot="new"}', value: 1}

  - name: a long catch-up is not a stall
    interval: 1m
    input_series:
      - {series: 'walpost_oldest_undelivered_age_seconds{slot="s"}', values: 3600x20}
      - {series: 'walpost_events_total{slot="s", topic="t"}', values: 0+1000x20}
      - {series: 'walpost_slot_lag_bytes{slot="s"}', values: 2e10x20}
      - {series: 'walpost_slot_retained_bytes{slot="s"}', values: 2e10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="WalpostBehind", slot="s"}', value: 1}
          - {labels: '{alertname="WalpostLagHigh", slot="s"}', value: 1}
          - {labels: '{alertname="WalpostWalRetained", slot="s"}', value: 1}

  - name: a halted relay is not masked by another job's slot of the same name
    interval: 1m
    input_series:
      - {series: 'walpost_state{namespace="a", slot="s", state="halted"}', values: 1x10}
      - {series: 'walpost_state{namespace="a", slot="s", state="streaming"}', values: 0x10}
      - {series: 'walpost_state{namespace="b", slot="s", state="streaming"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="WalpostHalted", slot="s"}', value: 1}
          - {labels: '{alertname="WalpostNotStreaming", slot="s"}', value: 1}

  - name: the slot runs out of safe_wal_size
    interval: 1m
    input_series:
      - {series: 'walpost_slot_room_bytes{slot="s"}', values: 1000-100x9}
      - {series: 'walpost_slot_retained_bytes{slot="s"}', values: 0+100x9}
    alert_rule_test:
      - {alertname: WalpostWalRoomLow, eval_time: 7m}
      - alertname: WalpostWalRoomLow
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, slot: s}
            exp_annotations:
              summary: Slot s has 10% of its WAL limit left.
              description: At zero, Postgres invalidates the slot. Raise max_slot_wal_keep_size now; it needs no restart.

  - name: dead letters, also before the first scrape, and for a while only
    interval: 1m
    input_series:
      - {series: 'walpost_dead_letters_total{slot="s"}', values: 0x19 1x40}
      - {series: 'process_start_time_seconds{slot="s"}', values: 0x60}
      - {series: 'walpost_dead_letters_total{slot="new"}', values: _x20 1x40}
      - {series: 'process_start_time_seconds{slot="new"}', values: _x20 1190x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="WalpostDeadLetters", slot="s"}', value: 1}
          - {labels: '{alertname="WalpostDeadLetters", slot="new"}', value: 1}
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: the Postgres or Kafka connection flaps
    interval: 1m
    input_series:
      - {series: 'walpost_postgres_reconnects_total{slot="p"}', values: 0+1x20}
      - {series: 'walpost_kafka_recoveries_total{slot="k"}', values: 0+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WalpostReconnecting", slot="p"}', value: 1}
          - {labels: '{alertname="WalpostReconnecting", slot="k"}', value: 1}

  - name: only an outbox that is both large and growing
    interval: 5m
    input_series:
      - {series: 'walpost_outbox_table_bytes{slot="growing"}', values: 2e9+1e7x320}
      - {series: 'walpost_outbox_table_bytes{slot="steady"}', values: 5e9x320}
      - {series: 'walpost_outbox_table_bytes{slot="small"}', values: 1e6+1e5x320}
    promql_expr_test:
      - expr: *firing
        eval_time: 26h
        exp_samples:
          - {labels: '{alertname="WalpostOutboxGrowing", slot="growing"}', value: 1}
