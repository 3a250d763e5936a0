# Alert rules for a broker that is scraped as the job "mq". See docs/monitoring.md.
# Put the address at which you publish the docs before each runbook_url.
groups:
  - name: mq
    rules:
      - alert: MqDown
        expr: up{job="mq"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The broker does not answer scrapes."
          runbook_url: "docs/runbooks.md#start-up-and-health"
      - alert: MqShardStopped
        expr: mq_stopped_shards > 0
        labels: {severity: critical}
        annotations:
          summary: "A shard has stopped after a disk error. Check the disk, then restart the broker."
          runbook_url: "docs/runbooks.md#start-up-and-health"
      - alert: MqNeedsAttention
        expr: mq_concern{severity="critical"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Records are being lost or don't get through at {{ $labels.target }}: {{ $labels.kind }}."
          runbook_url: "docs/runbooks.md#records-do-not-get-through"
      - alert: MqDiskFull
        expr: mq_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: "Publishes are refused for lack of disk space. Free some, or lower a retention."
          runbook_url: "docs/runbooks.md#a-full-disk"
      - alert: MqDiskFillsSoon
        expr: mq_disk_time_until_full_seconds < 4 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At this pace publishes will be refused within four hours."
          runbook_url: "docs/runbooks.md#a-full-disk"
      - alert: MqDataDamaged
        expr: mq_damaged_files > 0
        labels: {severity: critical}
        annotations:
          summary: "Stored data is damaged. `mq cli health` names the files."
          runbook_url: "docs/runbooks.md#storage-inspection"
      - alert: MqSyncsSlow
        expr: histogram_quantile(0.99, rate(mq_log_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs of shard {{ $labels.shard }} are slow, and every publish waits for one."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqActorParked
        expr: mq_parked_actors > 0
        labels: {severity: critical}
        annotations:
          summary: "An actor kept crashing and has been parked. See the log, then `mq cli control restart` it."
          runbook_url: "docs/runbooks.md#start-up-and-health"
      - alert: MqActorRestarted
        expr: increase(mq_actor_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An actor crashed and was restarted. The log has the cause."
          runbook_url: "docs/runbooks.md#support-hand-off"
      - alert: MqServerErrors
        expr: sum by (instance) (rate(mq_requests_total{outcome="error"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests are failing with a status of 500 or above."
          runbook_url: "docs/runbooks.md#diagnostics"
      - alert: MqMailboxFilling
        expr: mq_mailbox_depth_bytes > 30 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} actor is close to refusing work."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqMemoryBudgetSpent
        expr: increase(mq_memory_refusals_total[5m]) + increase(mq_memory_evictions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests are refused, or slow clients closed, for lack of memory."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqFewDescriptorsLeft
        expr: process_open_fds{job="mq"} / process_max_fds{job="mq"} > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The broker is close to its limit on open files."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqConsumerFallingBehind
        expr: mq_consumer_lag > 10000 and deriv(mq_consumer_lag[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} of {{ $labels.stream }} keeps falling behind."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqQueueWithoutConsumer
        expr: mq_queue_without_consumer == 1 and mq_queue_depth > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Records wait in {{ $labels.stream }}/{{ $labels.subscription }}, and nobody asks for them."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqQueueStale
        expr: mq_queue_oldest_age_seconds > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.subscription }} has an unsettled record that is over an hour old."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqDeadLetters
        expr: increase(mq_dead_lettered_records_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.subscription }} gave up on records. `mq cli dead-letter list` says why."
          runbook_url: "docs/runbooks.md#a-poison-message"
      - alert: MqDeadLettersNearLimit
        expr: mq_dead_letter_retention_ratio >= 0.5
        labels: {severity: warning}
        annotations:
          summary: "The dead letters of {{ $labels.stream }}/{{ $labels.subscription }} are over halfway to their {{ $labels.limit }}."
          runbook_url: "docs/runbooks.md#held-records"
      - alert: MqRecordsHeld
        expr: mq_held_ratio >= 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.holder }} holds over half of the size limit of {{ $labels.stream }}, at which publishers are refused."
          runbook_url: "docs/runbooks.md#held-records"
      - alert: MqStreamNearlyFull
        expr: mq_stream_full_ratio >= 0.8
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream }} is close to its size limit, at which publishers are refused."
          runbook_url: "docs/runbooks.md#held-records"
      - alert: MqErasureUnfinished
        expr: mq_erasure_oldest_age_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "An erasure in {{ $labels.stream }} began over an hour ago. `mq cli erasure list` says what it waits for."
          runbook_url: "docs/runbooks.md#an-erasure"
      - alert: MqQueueLostRecords
        expr: increase(mq_lost_records_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Records were removed or damaged before {{ $labels.stream }}/{{ $labels.subscription }} had settled them."
          runbook_url: "docs/runbooks.md#storage-inspection"
      - alert: MqGroupLostRecords
        expr: increase(mq_group_lost_records_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Retention removed records that group {{ $labels.group }} of {{ $labels.stream }} had not committed."
          runbook_url: "docs/runbooks.md#storage-inspection"
      - alert: MqRouterHeld
        expr: mq_router_held == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.router }} is held back. `mq cli router show` says why."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqProbeFailing
        expr: mq_probe_ok == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Probe {{ $labels.probe }} fails. `mq cli probe show` says how far its record got."
          runbook_url: "docs/runbooks.md#start-up-and-health"
      - alert: MqSelfProbeFailing
        expr: mq_self_probe_ok == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The broker cannot write and read back its own test message."
          runbook_url: "docs/runbooks.md#start-up-and-health"
      - alert: MqQuotaRejections
        expr: rate(mq_quota_rejections_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} keeps running into {{ $labels.quota }}."
          runbook_url: "docs/runbooks.md#quota-rejection"
      - alert: MqStorageQuotaNearlyUsed
        expr: mq_quota_used{quota="stored_bytes"} / mq_quota_limit > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} has used nine tenths of its stored_bytes."
          runbook_url: "docs/runbooks.md#quota-rejection"
      - alert: MqCertificateExpiresSoon
        expr: mq_tls_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The broker's certificate expires within two weeks."
          runbook_url: "docs/runbooks.md#start-up-and-health"
      - alert: MqSecurityFileUnusable
        expr: mq_security_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A certificate, trust or key file has changed and cannot be used. See the log."
          runbook_url: "docs/runbooks.md#start-up-and-health"
      - alert: MqSeriesLeftOut
        expr: mq_unlisted > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Some of kind {{ $labels.kind }} have no metrics, and so no alerts. Raise --metrics-limit."
          runbook_url: "docs/runbooks.md#metrics"
      - alert: MqArchiveFailing
        expr: mq_archive_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The archive cannot be used. Archived records are out of reach, and the local disk is not freed."
          runbook_url: "docs/runbooks.md#storage-inspection"
      - alert: MqReplicationFailing
        expr: mq_replication_failing == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Binding {{ $labels.binding }} ships nothing. `mq cli replication status` says why."
          runbook_url: "docs/runbooks.md#replication-status"
      - alert: MqReplicationBehind
        expr: mq_replication_lag_seconds > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The replica of binding {{ $labels.binding }} is more than five minutes behind."
          runbook_url: "docs/runbooks.md#replication-status"
      - alert: MqReplicationLostRecords
        expr: increase(mq_replication_lost_records_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Records were purged or damaged before binding {{ $labels.binding }} had shipped them."
          runbook_url: "docs/runbooks.md#replication-status"
      - alert: MqShardLeaderless
        expr: mq_cluster_leaderless_shards > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "This node finds no leader for some shards, and refuses what needs them."
          runbook_url: "docs/runbooks.md#a-node-is-down"
      - alert: MqShardStalled
        expr: mq_cluster_stalled_shards > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Some shards have work and commit nothing, and no other node can take them over."
          runbook_url: "docs/runbooks.md#a-node-is-down"
      - alert: MqUnderReplicated
        expr: mq_cluster_under_replicated_shards > 0 or mq_cluster_node_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A node is down or a shard is short of a replica, so one more failure may stop it."
          runbook_url: "docs/runbooks.md#a-node-is-down"
      - alert: MqFrequentElections
        expr: increase(mq_cluster_elections_total[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} keeps changing its leader. Check the network and the disks."
          runbook_url: "docs/runbooks.md#a-node-is-down"
