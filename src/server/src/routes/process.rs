//! Health, readiness and metrics.

use axum::{Json, http::header, response::IntoResponse};
use mq_actors::{FindingKind, StoreError};
use mq_api::{
    ActorHealth, ErrorCode, Health, HealthStatus, Readiness, Release, SecurityHealth,
    StorageHealth, StorageProblem, build,
};

use super::{Answer, State};
use crate::{
    config::{Config, MetricsExposure},
    error::ApiError,
    http::NoQuery,
};

pub fn starting_health(config: &Config) -> Health {
    build!(Health {
        status: HealthStatus::Starting,
        service: "mq".to_owned(),
        node_id: config.node_id.clone(),
        site: config.site.clone(),
        storage: build!(StorageHealth { status: HealthStatus::Starting }),
        security: build!(SecurityHealth { auth_mode: config.auth_mode.as_str().to_owned() }),
        release: build!(Release { version: env!("CARGO_PKG_VERSION").to_owned() }),
    })
}

fn storage_health(health: &mq_actors::Health) -> StorageHealth {
    let problem =
        |kind: &str, file, message| build!(StorageProblem { kind: kind.to_owned(), file, message });
    let mut problems: Vec<_> =
        health.failures.iter().map(|cause| problem("shard_stopped", None, cause.clone())).collect();
    problems.extend(
        health.disk.is_full.then(|| problem("disk_full", None, StoreError::DiskFull.to_string())),
    );
    problems.extend(health.findings.iter().map(|finding| {
        let kind = match finding.kind {
            FindingKind::Damaged => "damaged",
            FindingKind::Repaired => "repaired",
            FindingKind::UnknownFile => "unknown_file",
        };
        problem(kind, Some(finding.file.display().to_string()), finding.detail.clone())
    }));
    let status = if !health.failures.is_empty() {
        HealthStatus::Failed
    } else if health.disk.is_full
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

/// Say how the node is doing.
///
/// It answers 200 for as long as the process runs; look at `status`.
#[utoipa::path(get, path = "/health", tag = "process", responses((status = 200, description = "The node's health", body = Health)))]
pub async fn health(app: State, _: NoQuery) -> Json<Health> {
    let (found, mut health) = (app.broker.health(), starting_health(&app.config));
    health.storage = storage_health(&found);
    health.status = match health.storage.status {
        HealthStatus::Ok if !found.parked.is_empty() => HealthStatus::Degraded,
        status => status,
    };
    health.actors = build!(ActorHealth { restarts: found.restarts, parked: found.parked });
    Json(health)
}

/// Say whether the node can serve.
///
/// It answers 503 while the node recovers, and after a shard has stopped.
#[utoipa::path(get, path = "/ready", tag = "process", responses((status = 200, description = "It can", body = Readiness)))]
pub async fn ready(app: State, _: NoQuery) -> Answer<Json<Readiness>> {
    match app.broker.health().failures.pop() {
        Some(cause) => Err(ApiError::new(ErrorCode::Unavailable, cause)),
        None => Ok(Json(build!(Readiness { ready: true }))),
    }
}

/// Give metrics for Prometheus.
#[utoipa::path(get, path = "/metrics", tag = "process", responses((status = 200, description = "Prometheus text", body = String)))]
pub async fn metrics(app: State, _: NoQuery) -> Answer {
    if app.config.metrics_exposure == MetricsExposure::None {
        return Err(ApiError::new(
            ErrorCode::MetricsDisabled,
            "metrics are not exposed; start mq with --metrics-exposure http",
        ));
    }
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], app.metrics.render())
        .into_response())
}
