//! The diagnostics bundle: what someone needs to help with a broker, and nothing of its records.

mod catalog;
mod recent;

use std::path::Path;

use mq_actors::{AuditQuery, Broker, OpenError, StoreOptions, clock};
use mq_api::{AuditEvent, DiagnosticsQuery};
use mq_model::{AuditLog, PrincipalDef, Refusal, Timestamp};
use serde_json::{Value, json};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, layer::SubscriberExt, util::SubscriberInitExt};

pub use self::recent::RecentErrors;
use self::recent::recent_errors;
use crate::{
    DEFAULT_METRICS_LIMIT,
    app::App,
    json::to_time,
    metrics::{self, Viewer},
    redact::Redactor,
    routes,
};

const SCHEMA_VERSION: u32 = 1;
/// Of each audit log.
const RECENT_EVENTS: usize = 100;

pub fn check(query: &DiagnosticsQuery) -> Result<(), Refusal> {
    query.bundle_id.as_ref().map_or(Ok(()), |id| Refusal::check_label("bundle_id", id.as_bytes()))
}

/// Makes a bundle from the data directory of a broker that is stopped.
///
/// It recovers the directory as a start would. If that fails, the bundle says why.
pub async fn collect_offline(directory: &Path, query: &DiagnosticsQuery) -> Result<Value, String> {
    check(query).map_err(|refusal| refusal.to_string())?;
    if !directory.join("FORMAT").exists() {
        return Err(format!(
            "{directory:?} is not a data directory of mq; give the one that `mq serve` uses"
        ));
    }
    let _ =
        tracing_subscriber::registry().with(RecentErrors.with_filter(LevelFilter::WARN)).try_init();
    match Broker::inspect(StoreOptions::offline(directory)).await {
        Ok(broker) => {
            let bundle = collect(&broker, None, query).await;
            broker.shut_down().await.map(|()| bundle).map_err(|error| error.to_string())
        }
        Err(OpenError::Locked { holder, .. }) => Err(format!(
            "a broker{holder} is running on {directory:?}; leave --data-dir out, and give its address with --target"
        )),
        Err(error) => {
            let mut redactor = Redactor::new(query.anonymize == Some(true));
            let health = json!({"status": "failed", "cause": redactor.text(error)});
            Ok(finish(json!({"source": "data_directory", "health": health}), query, redactor))
        }
    }
}

/// Without `app`, the broker is not serving.
pub async fn collect(broker: &Broker, app: Option<&App>, query: &DiagnosticsQuery) -> Value {
    let mut redactor = Redactor::new(query.anonymize == Some(true));
    let viewer = Viewer { principal: &PrincipalDef::built_in("admin"), only: None };
    let metrics = metrics::render(
        broker,
        app,
        viewer,
        app.map_or(DEFAULT_METRICS_LIMIT, |app| app.settings.metrics_limit),
    )
    .await;
    let components: Vec<_> = broker
        .monitor()
        .components()
        .into_iter()
        .filter(|_| app.is_some())
        .map(|it| mq_actors::Component { target: redactor.target(&it.target).into(), ..it })
        .collect();
    let parts = json!({
        "source": if app.is_some() { "running_broker" } else { "data_directory" },
        "health": health(broker, app, &mut redactor).await,
        "config": app.map(|app| (app.settings.describe)(&mut redactor)),
        "metrics": redactor.metrics(&metrics),
        "catalog": catalog::describe(broker, &mut redactor).await,
        "components": components,
        "cluster": cluster(broker, &mut redactor),
        "replication": replication(broker, &mut redactor).await,
        "audit_events": audit_events(broker, &mut redactor).await,
    });
    finish(parts, query, redactor)
}

fn finish(mut bundle: Value, query: &DiagnosticsQuery, mut redactor: Redactor) -> Value {
    let errors = recent_errors().into_iter().map(|error| {
        let mut shown = json!(error);
        shown["message"] = redactor.text(error.message);
        shown
    });
    bundle["recent_errors"] = errors.collect();
    let now = to_time(clock::now());
    bundle["schema_version"] = SCHEMA_VERSION.into();
    bundle["bundle_id"] =
        query.bundle_id.clone().unwrap_or_else(|| format!("mq-{}", now.timestamp())).into();
    bundle["collected_at"] = json!(now);
    bundle["version"] = env!("CARGO_PKG_VERSION").into();
    bundle["redaction"] = redactor.summary();
    bundle
}

async fn health(broker: &Broker, app: Option<&App>, redactor: &mut Redactor) -> Value {
    let mut health = routes::describe_health(broker, app).await;
    // Those about a file have only ids.
    let problems = health.storage.problems.iter_mut().filter(|it| it.file.is_none());
    problems
        .map(|it| &mut it.message)
        .chain(&mut health.probes.failing)
        .for_each(|it| *it = redactor.text(&it).as_str().unwrap_or_default().to_owned());
    health.actors.parked.iter_mut().for_each(|target| *target = redactor.target(target));
    [&mut health.node_id, &mut health.site]
        .into_iter()
        .filter(|name| !name.is_empty())
        .for_each(|name| *name = redactor.name(&name));
    json!(health)
}

fn cluster(broker: &Broker, redactor: &mut Redactor) -> Value {
    let Some(mut status) = routes::describe_cluster(broker) else { return Value::Null };
    let nodes: Vec<_> = std::mem::take(&mut status.nodes)
        .into_iter()
        .map(|it| {
            json!({
                "node_id": redactor.name(it.node_id), "state": it.state,
                "address": redactor.hide("addresses", true),
                "rack": it.rack.map(|rack| redactor.name(rack)),
                "replicas": it.replicas, "leads": it.leads,
                // It may name an address.
                "problem": redactor.hide("addresses", it.problem.is_some()),
            })
        })
        .collect();
    for shard in &mut status.shards {
        let replicas = shard.replicas.iter_mut().map(|it| &mut it.node_id);
        let leaders = shard.leader.iter_mut().chain(&mut shard.preferred_leader);
        replicas.chain(leaders).for_each(|name| *name = redactor.name(&name));
    }
    json!({"settled": status.settled, "nodes": nodes, "shards": status.shards})
}

async fn replication(broker: &Broker, redactor: &mut Redactor) -> Value {
    let (defs, mut workers): (Vec<_>, _) = (
        broker.with_catalog(|catalog| {
            catalog.flows().filter(|it| it.binding().is_some()).cloned().collect()
        }),
        Vec::new(),
    );
    for def in defs {
        let Ok(status) = broker.flows().status(&def).await else {
            workers.push(json!({"binding": redactor.name(&def.name), "state": "unavailable"}));
            continue;
        };
        let it = crate::replication::describe(broker, &def, &status).await;
        // A message may name the target's address.
        let last_error = it.last_error.map(|error| json!({"at": error.at, "code": error.code}));
        workers.push(json!({
            "binding": redactor.name(it.name), "stream": redactor.name(it.stream),
            "source_site": redactor.name(it.source_site), "target_site": redactor.name(it.target_site),
            "target_url": redactor.hide("addresses", true), "state": it.state,
            "lag_records": it.lag_records, "lag_seconds": it.lag_seconds, "lost": it.lost,
            "last_success_at": it.last_success_at, "last_error": last_error,
        }));
    }
    json!({"configured": !workers.is_empty(), "workers": workers})
}

async fn audit_events(broker: &Broker, redactor: &mut Redactor) -> Vec<Value> {
    let (mut events, mut problems) = (Vec::<AuditEvent>::new(), Vec::new());
    for log in AuditLog::ALL {
        let query = AuditQuery {
            is_newest_first: false,
            filter: Default::default(),
            is_own_view: false,
            start_offset: None,
            max_records: RECENT_EVENTS,
            log: Some(log),
            tenant: None,
            not_before: Timestamp(0),
        };
        let page = broker.audit().events(query).await.ok();
        if page.as_ref().is_none_or(|page| page.damage.is_some()) {
            problems
                .push(json!({"log": log.as_str(), "error": "some of its events cannot be read"}));
        }
        events.extend(
            page.iter()
                .flat_map(|page| &page.events)
                .filter_map(|(_, line)| serde_json::from_slice(line).ok()),
        );
    }
    events.sort_by_key(|event| event.offset);
    let show = |it: AuditEvent| {
        json!({
            "offset": it.offset, "log": it.log, "at": it.at, "action": it.action, "route": it.route,
            "outcome": it.outcome, "code": it.code, "requests": it.requests, "records": it.records, "bytes": it.bytes,
            "principal": it.principal.map(|name| redactor.name(name)),
            "tenant": it.tenant.map(|name| redactor.name(name)),
            "target": redactor.target(&it.target),
            "address": redactor.hide("addresses", it.address.is_some()),
            "reason": redactor.hide("audit_reasons", it.reason.is_some()),
        })
    };
    events.into_iter().map(show).chain(problems).collect()
}
