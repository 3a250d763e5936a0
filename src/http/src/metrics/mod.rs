//! Prometheus metrics. Each scrape is put together for its viewer, from figures that are kept anyway.

mod flows;
mod node;
mod page;
mod tenants;

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use axum::http::StatusCode;
use mq_actors::{Broker, Latencies};
use mq_model::{Action, Name, PrincipalDef, Scope};

use self::page::Page;
use crate::{app::App, policies::POLICIES};

const STATUS_CLASSES: [&str; 5] = ["ok", "invalid", "denied", "quota_exceeded", "error"];

#[derive(Default)]
struct RouteMetrics {
    latencies: Latencies,
    outcomes: [AtomicU64; STATUS_CLASSES.len()],
}

pub struct Metrics {
    /// In the order of [`POLICIES`].
    routes: Vec<RouteMetrics>,

    pub signals: AtomicU64,
    pub failed_tests: AtomicU64,
    pub slow_listeners: AtomicU64,
}

impl Metrics {
    pub fn new() -> Self {
        let routes = POLICIES.iter().map(|_| RouteMetrics::default()).collect();
        Self { routes, signals: 0.into(), failed_tests: 0.into(), slow_listeners: 0.into() }
    }

    pub fn count_request(&self, policy: usize, status: StatusCode, took: Duration) {
        let class = match status.as_u16() {
            ..400 => 0,
            401 | 403 => 2,
            429 => 3,
            400..500 => 1,
            _ => 4,
        };
        self.routes[policy].latencies.add(took);
        self.routes[policy].outcomes[class].fetch_add(1, Relaxed);
    }
}

/// What a principal may see.
pub struct Viewer<'a> {
    pub principal: &'a PrincipalDef,
    /// Only this tenant, even if it may see more.
    pub only: Option<&'a Name>,
}

impl Viewer<'_> {
    fn sees_all_tenants(&self) -> bool {
        self.principal.is_broker_admin()
            || self.principal.grants.iter().any(|grant| grant.all_tenants)
    }

    fn sees_stream(&self, tenant: &Name, stream: &Name) -> bool {
        let is_own = *tenant == self.principal.tenant
            && self.principal.may(&[Action::Observe], stream.as_str());
        self.only.is_none_or(|only| only == tenant) && (is_own || self.sees_all_tenants())
    }

    fn sees_tenant(&self, tenant: &Name) -> bool {
        let has_whole = self
            .principal
            .grants
            .iter()
            .any(|it| it.allows(&[Action::Observe]) && it.scope == Scope::All);
        self.only.is_none_or(|only| only == tenant)
            && (has_whole && *tenant == self.principal.tenant || self.sees_all_tenants())
    }
}

/// `limit` bounds how many things of each kind have series. Without `app`, the broker is not serving.
pub async fn render(
    broker: &Broker,
    app: Option<&App>,
    viewer: Viewer<'_>,
    limit: usize,
) -> String {
    let mut page = Page::default();
    if viewer.sees_tenant(&Name::default_tenant()) {
        node::add_storage(&mut page, broker);
        node::add_cluster(&mut page, broker);
        if let Some(app) = app {
            node::add_process(&mut page, app);
            node::add_requests(&mut page, app);
        }
    }
    tenants::add(&mut page, broker, &viewer, limit).await;
    page.finish()
}
