//! Health, readiness, metrics and diagnostics.

use axum::{Extension, Json, http::header, response::IntoResponse};
use mq_actors::{Broker, FindingKind, StoreError, Warning};
use mq_api::{
    ActorHealth, DiagnosticsQuery, ErrorCode, Health, HealthStatus, Readiness, Release,
    SecurityHealth, StorageHealth, StorageProblem, build,
};
use mq_gateway::Caller;

use super::{Answer, State};
use crate::{
    Settings,
    app::App,
    error::ApiError,
    extract::{NoQuery, Query},
    guard::SeesDetails,
    metrics::{Viewer, render},
};

const DETAILS_HIDDEN: &str =
    "ask with the credential of an administrator of the broker to see more";

pub fn starting_health(settings: &Settings) -> Health {
    build!(Health {
        status: HealthStatus::Starting,
        service: "mq".to_owned(),
        node_id: settings.node_id.clone(),
        site: settings.site.clone(),
        storage: build!(StorageHealth { status: HealthStatus::Starting }),
        security: build!(SecurityHealth {
            auth_mode: settings.auth_mode.as_str().to_owned(),
            tls: settings.has_tls
        }),
        release: build!(Release { version: env!("CARGO_PKG_VERSION").to_owned() }),
    })
}

fn storage_health(health: &mq_actors::Health, warnings: &[Warning]) -> StorageHealth {
    let problem =
        |kind: &str, file, message| build!(StorageProblem { kind: kind.to_owned(), file, message });
    let mut problems: Vec<_> =
        health.failures.iter().map(|cause| problem("shard_stopped", None, cause.clone())).collect();
    problems.extend(
        health.disk.is_full.then(|| problem("disk_full", None, StoreError::DiskFull.to_string())),
    );
    problems.extend(
        health.archive_failure.clone().map(|cause| problem("archive_unavailable", None, cause)),
    );
    problems.extend(health.findings.iter().map(|it| {
        problem(it.kind.as_str(), Some(it.file.display().to_string()), it.detail.clone())
    }));
    problems.extend(health.stuck_for.map(|time| {
        let message = format!("a write has waited {} s for the disk, and all that need its shard wait too; check the disk", time.as_secs());
        problem("disk_stuck", None, message)
    }));
    problems.extend(warnings.iter().map(|it| problem(it.kind, None, it.message.clone())));
    let status = if !health.failures.is_empty() {
        HealthStatus::Failed
    } else if health.disk.is_full
        || health.stuck_for.is_some()
        || health.archive_failure.is_some()
        || !warnings.is_empty()
        || health.findings.iter().any(|finding| finding.kind == FindingKind::Damaged)
    {
        HealthStatus::Degraded
    } else {
        HealthStatus::Ok
    };
    build!(StorageHealth {
        status,
        accepts_publishes: !health.disk.is_full && health.failures.is_empty(),
        free_bytes: health.disk.free_bytes,
        min_free_bytes: health.disk.min_free_bytes,
        problems,
    })
}

/// Without `app`, the broker is not serving.
pub async fn describe_health(broker: &Broker, app: Option<&App>) -> Health {
    let (found, mut health) = (
        broker.monitor().health(),
        app.map(|app| starting_health(&app.settings)).unwrap_or_default(),
    );
    health.storage = storage_health(&found, &broker.monitor().warnings().await);
    health.security.reload_failed = app.is_some_and(|app| app.gateway.secrets.has_reload_failed());
    health.probes = super::probes::health(broker);
    health.cluster = super::cluster::health(broker);
    let is_short = health.cluster.as_ref().is_some_and(|it| it.is_degraded());
    health.status = match health.storage.status {
        HealthStatus::Ok
            if is_short
                || !found.parked.is_empty()
                || !health.probes.failing.is_empty()
                || health.security.reload_failed =>
        {
            HealthStatus::Degraded
        }
        status => status,
    };
    health.actors = build!(ActorHealth { restarts: found.restarts, parked: found.parked });
    health
}

/// Say how the node is doing.
///
/// It answers 200 for as long as the process runs; look at `status`.
#[utoipa::path(get, path = "/health", tag = "process", responses((status = 200, description = "The node's health", body = Health)))]
pub async fn health(
    app: State,
    Extension(SeesDetails(sees_details)): Extension<SeesDetails>,
    _: NoQuery,
) -> Json<Health> {
    let mut health = describe_health(&app.broker, Some(&app)).await;
    if !sees_details {
        hide_details(&mut health);
    }
    Json(health)
}

/// For whoever does not administer the broker.
pub fn hide_details(health: &mut Health) {
    for text in &mut health.probes.failing {
        *text = text.split([':', ',']).nth(1).unwrap_or_default().trim().to_owned();
    }
    for problem in &mut health.storage.problems {
        (problem.file, problem.message) = (None, DETAILS_HIDDEN.to_owned());
    }
    // One problem of each kind is shown, since their number would reveal other tenants' streams.
    health.storage.problems.sort_by(|first, second| first.kind.cmp(&second.kind));
    health.storage.problems.dedup_by(|first, second| first.kind == second.kind);
    for target in &mut health.actors.parked {
        target.truncate(target.find(':').unwrap_or(target.len()));
    }
}

/// Say whether the node can serve.
///
/// It answers 503 while the node recovers, after a shard has stopped, while it can reach no majority of its cluster, and while it can't serve a shard that another node can.
#[utoipa::path(get, path = "/ready", tag = "process", responses((status = 200, description = "It can", body = Readiness)))]
pub async fn ready(app: State, _: NoQuery) -> Answer<Json<Readiness>> {
    match app.broker.monitor().health().failures.pop().or(app
        .broker
        .cluster()
        .unreadiness()
        .map(|error| error.to_string()))
    {
        Some(cause) => Err(ApiError::new(ErrorCode::Unavailable, cause)),
        None => Ok(Json(build!(Readiness { ready: true, node_id: app.settings.node_id.clone() }))),
    }
}

/// Give metrics for Prometheus, of the streams that the caller may observe.
///
/// A tenant's own series need `observe` on `*`, and the node's need that in the tenant `default`. A scrape reads
/// the backlog of each subscription that has a filter, in order to count it. A session counts once in
/// `mq_requests_total`.
#[utoipa::path(get, path = "/metrics", tag = "process", responses((status = 200, description = "Prometheus text", body = String)))]
pub async fn metrics(app: State, caller: Caller, _: NoQuery) -> Answer {
    if !app.settings.exposes_metrics {
        return Err(ApiError::new(
            ErrorCode::MetricsDisabled,
            "metrics are not exposed; start mq with --metrics-exposure http",
        ));
    }
    let viewer = Viewer { principal: caller.principal(), only: caller.named_tenant.as_ref() };
    let text = render(&app.broker, Some(&app), viewer, app.settings.metrics_limit).await;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

/// Collect a diagnostics bundle, which holds no payload and no secret.
///
/// It has the last 100 events of each audit log, and the last 100 warnings and errors. Filters, addresses, reasons
/// and the paths of secrets are left out.
#[utoipa::path(get, path = "/v1/diagnostics", tag = "process", params(DiagnosticsQuery),
    responses((status = 200, description = "The bundle, with `schema_version`, `bundle_id` and `redaction`", body = Object)))]
pub async fn diagnostics(
    app: State,
    Query(query): Query<DiagnosticsQuery>,
) -> Answer<Json<serde_json::Value>> {
    crate::diagnostics::check(&query)?;
    Ok(Json(crate::diagnostics::collect(&app.broker, Some(&app), &query).await))
}
