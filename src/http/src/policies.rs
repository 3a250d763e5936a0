//! What each route needs of its caller. A route that is not listed here is refused to all.

use axum::http::Method;
use mq_gateway::{
    Kind::*,
    Need::*,
    Policy,
    operations::{self, ANY_GRANT as ANY, Operation, VIEW_GRANTS as LOOK},
};
use mq_model::Action::{Consume, Manage, Observe, Publish, Purge};

/// A row names one of the gateway's [`operations`], or spells out one that only HTTP has.
macro_rules! policies {
    (@row $shared:ident) => { operations::$shared };
    (@row $action:literal, $kind:ident, $need:expr) => { Operation { action: $action, kind: $kind, need: $need } };
    ($($first:tt $(, $kind:ident, $need:expr)? => $route:literal;)+) => {
        pub static POLICIES: &[Policy] = &[$(policies!(@row $first $(, $kind, $need)?).at($route)),+];
    };
}

policies! {
    "health", Look, Nothing => "GET /health";
    "ready", Look, Nothing => "GET /ready";
    "openapi", Look, Nothing => "GET /v1/openapi.json";
    "whoami", Look, Identity => "GET /v1/whoami";
    "metrics", Look, Somewhere(&[Observe]) => "GET /metrics";
    "diagnostics", Look, BrokerAdmin => "GET /v1/diagnostics";

    "stream.list", Look, Somewhere(ANY) => "GET /v1/streams";
    STREAM_SHOW => "GET /v1/streams/{stream}";
    STREAM_CREATE => "PUT /v1/streams/{stream}";
    STREAM_UPDATE => "PATCH /v1/streams/{stream}";
    STREAM_DELETE => "DELETE /v1/streams/{stream}";
    "records.publish", Traffic, OnPath(&[Publish]) => "POST /v1/streams/{stream}/records";
    PUBLISH_BATCH => "POST /v1/streams/{stream}/records/batch";
    "records.publish_session", Traffic, OnPath(&[Publish]) => "GET /v1/streams/{stream}/publish";
    READ => "GET /v1/streams/{stream}/records";
    "records.tail", Waiting, OnPath(&[Consume]) => "GET /v1/streams/{stream}/tail";

    "group.list", Look, OnPath(LOOK) => "GET /v1/streams/{stream}/groups";
    GROUP_SHOW => "GET /v1/streams/{stream}/groups/{group}";
    "group.put", Definition, OnPath(&[Consume, Manage]) => "PUT /v1/streams/{stream}/groups/{group}";
    GROUP_DELETE => "DELETE /v1/streams/{stream}/groups/{group}";
    "group.seek", Operation, OnPath(&[Consume, Manage]) => "POST /v1/streams/{stream}/groups/{group}/seek";
    GROUP_POLL => "POST /v1/streams/{stream}/groups/{group}/poll";
    GROUP_COMMIT => "POST /v1/streams/{stream}/groups/{group}/commit";
    "group.heartbeat", Traffic, OnPath(&[Consume]) => "POST /v1/streams/{stream}/groups/{group}/heartbeat";
    "group.leave", Traffic, OnPath(&[Consume]) => "POST /v1/streams/{stream}/groups/{group}/leave";

    "subscription.list", Look, OnPath(LOOK) => "GET /v1/streams/{stream}/subscriptions";
    SUBSCRIPTION_SHOW => "GET /v1/streams/{stream}/subscriptions/{subscription}";
    SUBSCRIPTION_PUT => "PUT /v1/streams/{stream}/subscriptions/{subscription}";
    SUBSCRIPTION_DELETE => "DELETE /v1/streams/{stream}/subscriptions/{subscription}";
    "subscription.seek", Operation, OnPath(&[Manage]) => "POST /v1/streams/{stream}/subscriptions/{subscription}/seek";
    "subscription.journal", Look, OnPath(&[Consume, Observe]) => "GET /v1/streams/{stream}/subscriptions/{subscription}/journal";
    "delivery.list", Look, OnPath(&[Consume, Observe]) => "GET /v1/streams/{stream}/subscriptions/{subscription}/deliveries";
    RECEIVE => "POST /v1/streams/{stream}/subscriptions/{subscription}/receive";
    "delivery.consume", Waiting, OnPath(&[Consume]) => "GET /v1/streams/{stream}/subscriptions/{subscription}/consume";
    SETTLE => "POST /v1/streams/{stream}/subscriptions/{subscription}/ack";
    "delivery.nack", Traffic, OnPath(&[Consume]) => "POST /v1/streams/{stream}/subscriptions/{subscription}/nack";
    "delivery.extend", Traffic, OnPath(&[Consume]) => "POST /v1/streams/{stream}/subscriptions/{subscription}/extend";
    "delivery.release", Traffic, OnPath(&[Consume]) => "POST /v1/streams/{stream}/subscriptions/{subscription}/release";
    "delivery.reject", Traffic, OnPath(&[Consume]) => "POST /v1/streams/{stream}/subscriptions/{subscription}/reject";
    "dead_letter.list", Traffic, OnPath(&[Consume]) => "GET /v1/streams/{stream}/subscriptions/{subscription}/dead-letters";
    "dead_letter.redrive", Operation, OnPath(&[Manage]) => "POST /v1/streams/{stream}/subscriptions/{subscription}/dead-letters/redrive";
    "dead_letter.discard", Operation, OnPath(&[Purge]) => "POST /v1/streams/{stream}/subscriptions/{subscription}/dead-letters/discard";

    "job.list", Look, OnPath(LOOK) => "GET /v1/streams/{stream}/jobs";
    "job.show", Look, OnPath(&[Observe, Publish, Consume, Manage]) => "GET /v1/streams/{stream}/jobs/{message}";
    "job.cancel", Traffic, OnPath(&[Publish, Manage]) => "POST /v1/streams/{stream}/jobs/{message}/cancel";
    "job.reschedule", Traffic, OnPath(&[Publish, Manage]) => "POST /v1/streams/{stream}/jobs/{message}/reschedule";

    "router.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/routers";
    "router.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/routers/{router}";
    "router.put", Definition, Somewhere(&[Manage]) => "PUT /v1/routers/{router}";
    "router.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/routers/{router}";
    "signal.send", Traffic, OnPath(&[Publish]) => "POST /v1/signals/{subject}";
    "signal.listen", Waiting, OnPath(&[Consume]) => "GET /v1/signals/{subject}";

    "exchange.list", Look, Somewhere(ANY) => "GET /v1/exchanges";
    "exchange.show", Look, Somewhere(ANY) => "GET /v1/exchanges/{exchange}";
    "exchange.declare", Definition, Somewhere(&[Manage]) => "PUT /v1/exchanges/{exchange}";
    "exchange.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/exchanges/{exchange}";
    "exchange.bindings", Look, Somewhere(ANY) => "GET /v1/exchanges/{exchange}/bindings";
    "exchange.bind", Definition, Somewhere(&[Manage]) => "POST /v1/exchanges/{exchange}/bind";
    "exchange.unbind", Definition, Somewhere(&[Manage]) => "POST /v1/exchanges/{exchange}/unbind";
    "queue.list", Look, Somewhere(ANY) => "GET /v1/queues";
    "queue.show", Look, Somewhere(ANY) => "GET /v1/queues/{queue}";
    "queue.declare", Definition, Somewhere(&[Manage]) => "PUT /v1/queues/{queue}";
    "queue.delete", Definition, Somewhere(&[Manage, Purge]) => "DELETE /v1/queues/{queue}";

    "tap.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/taps";
    "tap.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/taps/{tap}";
    "tap.put", Definition, Somewhere(&[Manage]) => "PUT /v1/taps/{tap}";
    "tap.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/taps/{tap}";
    "detour.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/detours";
    "detour.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/detours/{detour}";
    "detour.put", Definition, Somewhere(&[Manage]) => "PUT /v1/detours/{detour}";
    "detour.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/detours/{detour}";
    "proxy.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/proxies";
    "proxy.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/proxies/{proxy}";
    "proxy.put", Definition, Somewhere(&[Manage]) => "PUT /v1/proxies/{proxy}";
    "proxy.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/proxies/{proxy}";
    "schedule.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/schedules";
    "schedule.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/schedules/{schedule}";
    "schedule.put", Definition, Somewhere(&[Manage]) => "PUT /v1/schedules/{schedule}";
    "schedule.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/schedules/{schedule}";
    "bridge.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/bridges";
    "bridge.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/bridges/{bridge}";
    "bridge.put", Definition, Somewhere(&[Manage]) => "PUT /v1/bridges/{bridge}";
    "bridge.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/bridges/{bridge}";
    "probe.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/probes";
    "probe.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/probes/{probe}";
    "probe.put", Definition, Somewhere(&[Manage]) => "PUT /v1/probes/{probe}";
    "probe.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/probes/{probe}";
    "replay.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/replays";
    "replay.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/replays/{replay}";
    "replay.delete", Definition, Somewhere(&[Manage]) => "DELETE /v1/replays/{replay}";
    "replay.start", Definition, Somewhere(&[Manage]) => "POST /v1/replays";
    "replay.cancel", Definition, Somewhere(&[Manage]) => "POST /v1/replays/{replay}/cancel";
    "proxy.request", Waiting, Somewhere(&[Publish]) => "POST /v1/proxies/{proxy}/request";
    "test.send", Operation, Somewhere(&[Publish]) => "POST /v1/test-messages";
    "overview", Look, Somewhere(LOOK) => "GET /v1/overview";
    "attention", Look, Somewhere(LOOK) => "GET /v1/attention";
    "control.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/control/components";
    "control.command", Definition, Somewhere(&[Manage, Purge]) => "POST /v1/control/commands";
    "message.search", Traffic, Somewhere(&[Consume]) => "GET /v1/messages";
    "message.trace", Look, Somewhere(&[Consume, Observe]) => "GET /v1/messages/{message}/history";
    "message.find", Look, Somewhere(&[Consume, Observe]) => "GET /v1/trace";
    "message.add_step", Traffic, Somewhere(&[Publish, Consume]) => "POST /v1/messages/{message}/history";
    "storage.dry_run", Look, OnPath(LOOK) => "GET /v1/streams/{stream}/retention/dry-run";
    "storage.readiness", Look, OnPath(LOOK) => "GET /v1/streams/{stream}/tiering/readiness";
    "storage.catalog", Look, OnPath(LOOK) => "GET /v1/streams/{stream}/catalog";
    "storage.compact", Operation, OnPath(&[Manage]) => "POST /v1/streams/{stream}/compact";
    "backup.create", Operation, BrokerAdmin => "GET /v1/backup";
    "binding.list", Look, Somewhere(&[Observe, Manage]) => "GET /v1/replication/bindings";
    "binding.show", Look, Somewhere(&[Observe, Manage]) => "GET /v1/replication/bindings/{binding}";
    "binding.put", Definition, BrokerAdmin => "PUT /v1/replication/bindings/{binding}";
    "binding.delete", Definition, BrokerAdmin => "DELETE /v1/replication/bindings/{binding}";
    "replication.status", Look, Somewhere(&[Observe, Manage]) => "GET /v1/replication/status";
    "replication.poll", Operation, Somewhere(&[Manage]) => "POST /v1/replication/workers/poll";
    "replication.pause", Definition, Somewhere(&[Manage]) => "POST /v1/replication/workers/pause";
    "replication.resume", Definition, Somewhere(&[Manage]) => "POST /v1/replication/workers/resume";
    "replication.promote", Definition, Somewhere(&[Manage]) => "POST /v1/replication/promote";
    "replication.apply", Traffic, Somewhere(&[Manage]) => "POST /v1/replication/target/apply";
    "replication.session", Traffic, Somewhere(&[Manage]) => "GET /v1/replication/target/session";
    "quarantine.list", Look, OnPath(LOOK) => "GET /v1/streams/{stream}/quarantine";
    "quarantine.add", Operation, OnPath(&[Manage]) => "POST /v1/streams/{stream}/quarantine";
    "quarantine.release_at", Operation, OnPath(&[Manage]) => "DELETE /v1/streams/{stream}/quarantine";
    "quarantine.release", Operation, OnPath(&[Manage]) => "DELETE /v1/streams/{stream}/quarantine/{record}";
    "quarantine.discard", Operation, OnPath(&[Purge]) => "POST /v1/streams/{stream}/quarantine/{record}/discard";

    "transaction.commit", Traffic, Somewhere(&[Publish, Consume]) => "POST /v1/transactions";
    "transaction.list", Look, Somewhere(ANY) => "GET /v1/transactions";
    "transaction.show", Look, Somewhere(ANY) => "GET /v1/transactions/{transaction}";
    "transaction.abort", Operation, Somewhere(&[Manage]) => "POST /v1/transactions/{transaction}/abort";

    "erasure.start", Definition, OnPath(&[Purge]) => "POST /v1/streams/{stream}/erasures";
    "erasure.list", Look, OnPath(&[Observe, Manage, Purge]) => "GET /v1/streams/{stream}/erasures";
    "erasure.show", Look, OnPath(&[Observe, Manage, Purge]) => "GET /v1/streams/{stream}/erasures/{erasure}";
    "cluster.status", Look, BrokerAdmin => "GET /v1/cluster";
    "cluster.add", Definition, BrokerAdmin => "POST /v1/cluster/nodes";
    "cluster.remove", Definition, BrokerAdmin => "DELETE /v1/cluster/nodes/{node}";
    "cluster.cancel_removal", Definition, BrokerAdmin => "POST /v1/cluster/nodes/{node}/cancel-removal";
    "cluster.drain", Definition, BrokerAdmin => "POST /v1/cluster/nodes/{node}/drain";
    "cluster.rebalance", Definition, BrokerAdmin => "POST /v1/cluster/rebalance";
    "cluster.shards", Definition, BrokerAdmin => "PUT /v1/cluster/shards";

    "tenant.list", Look, Admin => "GET /v1/tenants";
    "tenant.show", Look, Admin => "GET /v1/tenants/{tenant}";
    "tenant.put", Definition, BrokerAdmin => "PUT /v1/tenants/{tenant}";
    "tenant.delete", Definition, BrokerAdmin => "DELETE /v1/tenants/{tenant}";
    "principal.list", Look, Admin => "GET /v1/principals";
    "principal.show", Look, Admin => "GET /v1/principals/{principal}";
    "principal.put", Definition, Admin => "PUT /v1/principals/{principal}";
    "principal.delete", Definition, Admin => "DELETE /v1/principals/{principal}";
    "key.list", Look, Admin => "GET /v1/principals/{principal}/keys";
    "key.create", Definition, Admin => "POST /v1/principals/{principal}/keys";
    "key.revoke", Definition, Admin => "DELETE /v1/principals/{principal}/keys/{key}";
    "audit.read", Look, Admin => "GET /v1/audit/events";
    "audit.export", Look, Admin => "GET /v1/audit/export";
}

/// Whether `--admin-listen` takes the route off the main port.
pub fn is_administrative(policy: &Policy) -> bool {
    let changes_a_flow =
        matches!(policy.kind, Definition | Operation) && !policy.route.contains("/v1/streams/");
    changes_a_flow
        || policy.destroys()
        || matches!(policy.need, Admin | BrokerAdmin)
        || matches!(policy.action, "metrics" | "control.list")
}

/// Gives its index in [`POLICIES`] too.
pub fn find(method: &Method, path: &str) -> Option<(usize, &'static Policy)> {
    let method = if method == Method::HEAD { "GET" } else { method.as_str() };
    let is_match = |route: &str| {
        route.len() == method.len() + 1 + path.len()
            && route.starts_with(method)
            && route.ends_with(path)
    };
    POLICIES.iter().enumerate().find(|(_, policy)| is_match(policy.route))
}
