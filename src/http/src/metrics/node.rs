//! The metrics of the node as a whole. They name no tenant and no stream.

use std::{collections::BTreeMap, fs, sync::atomic::Ordering::Relaxed};

use mq_actors::{Broker, FindingKind};
use mq_api::{NodeState, ShardState};
use mq_gateway::RequestCount;
use rustix::process::{Resource, getrlimit};

use super::page::{Page, number};
use crate::{app::App, counters::STATUS_CLASSES, policies::POLICIES};

pub fn add_storage(page: &mut Page, broker: &Broker) {
    let health = broker.monitor().health();
    let damaged =
        health.findings.iter().filter(|finding| finding.kind == FindingKind::Damaged).count();
    for (name, help, value) in [
        ("mq_disk_free_bytes", "Free space on the data volume.", health.disk.free_bytes),
        ("mq_disk_size_bytes", "Size of the data volume.", health.disk.total_bytes),
        (
            "mq_disk_full",
            "1 while publishes are refused for lack of space.",
            health.disk.is_full.into(),
        ),
        ("mq_damaged_files", "Files in which damage has been found.", damaged as u64),
        (
            "mq_stopped_shards",
            "Shards that have stopped after a failure.",
            health.failures.len() as u64,
        ),
        (
            "mq_archive_failing",
            "1 while the archive cannot be used.",
            health.archive_failure.is_some().into(),
        ),
        ("mq_parked_actors", "Actors that kept crashing.", health.parked.len() as u64),
        ("mq_actor_restarts_total", "Actors restarted after a crash.", health.restarts),
    ] {
        page.add(name, help, &[], value);
    }
    let help = "Time until publishes are refused, at the pace of the last 10 minutes.";
    page.add(
        "mq_disk_time_until_full_seconds",
        help,
        &[],
        number(health.seconds_until_full.round()),
    );
    if let Some(result) = broker.monitor().self_test() {
        page.add(
            "mq_self_probe_ok",
            "1 if the built-in probe last passed.",
            &[],
            u8::from(result.status == mq_model::TestStatus::Ok),
        );
    }
    for shard in broker.monitor().shard_figures() {
        let labels = [("shard", &*shard.shard.to_string())];
        page.add_histogram(
            "mq_log_sync_seconds",
            "Time to write and sync the command log.",
            &labels,
            &shard.stats.syncs,
        );
        for (name, help, value) in [
            ("mq_commands_total", "Commands committed.", shard.commands),
            ("mq_log_syncs_total", "Syncs of the command log.", shard.stats.syncs.count()),
            ("mq_checkpoints_total", "Checkpoints saved.", shard.checkpoints),
            (
                "mq_compacted_records_total",
                "Records that compaction has removed.",
                shard.compacted_records,
            ),
            (
                "mq_scrubbed_bytes_total",
                "Bytes that the scrubber has checked.",
                shard.scrubbed_bytes,
            ),
            ("mq_dedup_entries", "Dedup entries in memory.", shard.dedup_entries),
            ("mq_dedup_evicted_total", "Dedup entries moved to disk.", shard.dedup_evicted),
            (
                "mq_dedup_disk_bytes",
                "The size of the dedup entries on disk.",
                shard.dedup_disk_bytes,
            ),
        ] {
            page.add(name, help, &labels, value);
        }
    }
}

pub fn add_cluster(page: &mut Page, broker: &Broker) {
    let Some(cluster) = crate::routes::describe_cluster(broker) else { return };
    let count = |state| cluster.shards.iter().filter(|it| it.state == state).count() as u64;
    for (name, help, value) in [
        (
            "mq_cluster_under_replicated_partitions",
            "Partitions with too few whole replicas.",
            cluster.under_replicated_partitions,
        ),
        (
            "mq_cluster_leaderless_partitions",
            "Partitions that have no leader.",
            cluster.leaderless_partitions,
        ),
        (
            "mq_cluster_under_replicated_shards",
            "Shards with too few whole replicas.",
            count(ShardState::UnderReplicated),
        ),
        (
            "mq_cluster_leaderless_shards",
            "Shards that have no leader.",
            count(ShardState::Leaderless),
        ),
        ("mq_cluster_shards", "Shards, the catalog's included.", cluster.shards.len() as u64),
        (
            "mq_cluster_stalled_shards",
            "Shards that have work and commit nothing.",
            count(ShardState::Stalled),
        ),
    ] {
        page.add(name, help, &[], value);
    }
    for node in cluster.nodes.iter().filter(|it| it.state != NodeState::Leaving) {
        let labels = [("node", &*node.node_id)];
        page.add(
            "mq_cluster_node_up",
            "1 while this node reaches that one.",
            &labels,
            u8::from(node.state != NodeState::Down),
        );
        page.add("mq_cluster_node_leads", "Shards that the node leads.", &labels, node.leads);
        page.add("mq_cluster_node_replicas", "Shards that the node keeps.", &labels, node.replicas);
    }
    for shard in &cluster.shards {
        page.add(
            "mq_cluster_elections_total",
            "New leaders that this node has seen.",
            &[("shard", &shard.shard.to_string())],
            shard.elections,
        );
    }
}

pub fn add_process(page: &mut Page, app: &App) {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident_kib = status.lines().find_map(|line| {
        line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse::<u64>().ok()
    });
    let descriptors = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
    let (metrics, counters) = (&app.metrics, &app.gateway.counters);
    let memory = app.gateway.memory.figures();
    for (name, help, value) in [
        (
            "mq_publish_sessions",
            "Open publishing sessions.",
            counters.publish_sessions.load(Relaxed),
        ),
        (
            "mq_consume_sessions",
            "Open sessions of workers.",
            counters.consume_sessions.load(Relaxed),
        ),
        ("mq_amqp_connections", "Open AMQP connections.", counters.amqp_connections.load(Relaxed)),
        (
            "mq_amqp_blocked_connections",
            "AMQP connections with messages that can't be stored yet.",
            counters.amqp_blocked_connections.load(Relaxed),
        ),
        (
            "mq_amqp_unroutable_messages_total",
            "Messages that no queue was bound for.",
            counters.unroutable_messages.load(Relaxed),
        ),
        ("mq_memory_budget_bytes", "What clients may make the broker hold.", memory.limit_bytes),
        ("mq_memory_used_bytes", "How much of the memory budget is in use.", memory.used_bytes),
        (
            "mq_memory_refusals_total",
            "Requests that found no room in the memory budget.",
            memory.refusals,
        ),
        ("mq_memory_evictions_total", "Slow connections closed to make room.", memory.evictions),
        ("process_resident_memory_bytes", "Resident memory.", 1024 * resident_kib.unwrap_or(0)),
        ("process_open_fds", "Open file descriptors.", descriptors),
        (
            "process_max_fds",
            "The limit on open file descriptors.",
            getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
        ),
        ("mq_connections", "Open connections.", counters.connections.load(Relaxed)),
        (
            "mq_tls_failed_handshakes_total",
            "Failed TLS handshakes.",
            counters.failed_handshakes.load(Relaxed),
        ),
        (
            "mq_security_reload_failed",
            "1 while a changed security file is unusable.",
            app.gateway.secrets.has_reload_failed().into(),
        ),
        (
            "mq_read_records_total",
            "Records and signals given out.",
            counters.read_records.load(Relaxed),
        ),
        (
            "mq_failed_test_messages_total",
            "Single test messages that failed.",
            metrics.failed_tests.load(Relaxed),
        ),
        ("mq_signals_total", "Signals sent.", metrics.signals.load(Relaxed)),
        (
            "mq_slow_listeners_total",
            "Signal listeners dropped.",
            metrics.slow_listeners.load(Relaxed),
        ),
    ] {
        page.add(name, help, &[], value);
    }
    if let Some(tls) = &app.gateway.secrets.current().tls {
        let help = "When the first certificate of the served chain expires.";
        page.add("mq_tls_expiry_timestamp_seconds", help, &[], tls.expires_at.0 / 1000);
    }
    let (components, mut kinds) =
        (app.broker.monitor().components(), BTreeMap::<_, (u64, u64)>::new());
    for component in &components {
        let (count, fullest) =
            kinds.entry(component.target.split(':').next().unwrap_or_default()).or_default();
        (*count, *fullest) = (*count + 1, component.mailbox_bytes.max(*fullest));
    }
    for (kind, (count, fullest)) in kinds {
        page.add("mq_actors", "Actors that exist.", &[("kind", kind)], count);
        page.add(
            "mq_mailbox_depth_bytes",
            "What waits in the fullest mailbox.",
            &[("kind", kind)],
            fullest,
        );
    }
}

pub fn add_requests(page: &mut Page, app: &App) {
    for (&RequestCount { metric, api, error }, count) in app.gateway.counters.requests.lock().iter()
    {
        match error {
            None => page.add(metric, "Requests taken.", &[("api", api)], count),
            Some(code) => page.add(
                metric,
                "Error codes given.",
                &[("api", api), ("code", &code.to_string())],
                count,
            ),
        }
    }
    for (policy, route) in
        POLICIES.iter().zip(&app.metrics.routes).filter(|(_, route)| route.latencies.count() > 0)
    {
        let (action, help) = (
            ("action", policy.action),
            "Time until the answer begins, with any wait that was asked for.",
        );
        page.add_histogram("mq_request_duration_seconds", help, &[action], &route.latencies);
        for (outcome, count) in STATUS_CLASSES.into_iter().zip(&route.outcomes) {
            page.add(
                "mq_requests_total",
                "Requests answered.",
                &[action, ("outcome", outcome)],
                count.load(Relaxed),
            );
        }
    }
}
