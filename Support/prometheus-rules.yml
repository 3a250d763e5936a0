# Alert rules for a broker that is scraped as the job "mq". See docs/monitoring.md.
groups:
  - name: mq
    rules:
      - alert: MqDown
        expr: up{job="mq"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The broker does not answer scrapes."
      - alert: MqShardStopped
        expr: mq_stopped_shards > 0
        labels: {severity: critical}
        annotations:
          summary: "A shard has stopped after a disk error. Check the disk, then restart the broker."
      - alert: MqDiskFull
        expr: mq_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: "Publishes are refused for lack of disk space. Free some, or lower a retention."
      - alert: MqDiskFillsSoon
        expr: mq_disk_time_until_full_seconds < 4 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At this pace publishes will be refused within four hours."
      - alert: MqDataDamaged
        expr: mq_damaged_files > 0
        labels: {severity: critical}
        annotations:
          summary: "Stored data is damaged. `mq cli health` names the files."
      - alert: MqSyncsSlow
        expr: histogram_quantile(0.99, rate(mq_log_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs of shard {{ $labels.shard }} are slow, and every publish waits for one."
      - alert: MqActorParked
        expr: mq_parked_actors > 0
        labels: {severity: critical}
        annotations:
          summary: "An actor kept crashing and has been parked. See the log, then `mq cli control restart` it."
      - alert: MqActorRestarted
        expr: increase(mq_actor_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An actor crashed and was restarted. The log has the cause."
      - alert: MqServerErrors
        expr: sum by (instance) (rate(mq_requests_total{outcome="error"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests are failing with a status of 500 or above."
      - alert: MqMailboxFilling
        expr: mq_mailbox_depth_bytes > 30 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} actor is close to refusing work."
      - alert: MqFewDescriptorsLeft
        expr: process_open_fds{job="mq"} / process_max_fds{job="mq"} > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The broker is close to its limit on open files."
      - alert: MqConsumerFallingBehind
        expr: mq_consumer_lag > 10000 and deriv(mq_consumer_lag[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} of {{ $labels.stream }} keeps falling behind."
      - alert: MqQueueWithoutConsumer
        expr: mq_queue_without_consumer == 1 and mq_queue_depth > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Records wait in {{ $labels.stream }}/{{ $labels.subscription }}, and nobody asks for them."
      - alert: MqQueueStale
        expr: mq_queue_oldest_age_seconds > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.subscription }} has an unsettled record that is over an hour old."
      - alert: MqDeadLetters
        expr: increase(mq_dead_lettered_records_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.subscription }} gave up on records. `mq cli dead-letter list` says why."
      - alert: MqQueueLostRecords
        expr: increase(mq_lost_records_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Retention removed records that {{ $labels.stream }}/{{ $labels.subscription }} had not settled."
      - alert: MqGroupLostRecords
        expr: increase(mq_group_lost_records_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Retention removed records that group {{ $labels.group }} of {{ $labels.stream }} had not committed."
      - alert: MqRouterHeld
        expr: mq_router_held == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.router }} is held back. `mq cli router show` says why."
      - alert: MqProbeFailing
        expr: mq_probe_ok == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Probe {{ $labels.probe }} fails. `mq cli probe show` says how far its record got."
      - alert: MqSelfProbeFailing
        expr: mq_self_probe_ok == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The broker cannot write and read back its own test message."
      - alert: MqQuotaRejections
        expr: rate(mq_quota_rejections_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} keeps running into {{ $labels.quota }}."
      - alert: MqStorageQuotaNearlyUsed
        expr: mq_quota_used{quota="stored_bytes"} / mq_quota_limit > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} has used nine tenths of its stored_bytes."
      - alert: MqCertificateExpiresSoon
        expr: mq_tls_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The broker's certificate expires within two weeks."
      - alert: MqSecurityFileUnusable
        expr: mq_security_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A certificate, trust or key file has changed and cannot be used. See the log."
      - alert: MqSeriesLeftOut
        expr: mq_unlisted > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Some of kind {{ $labels.kind }} have no metrics, and so no alerts. Raise --metrics-limit."
