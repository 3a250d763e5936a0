//! What the routes count, for the metrics.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use axum::http::StatusCode;
use mq_actors::Latencies;

use crate::policies::POLICIES;

pub const STATUS_CLASSES: [&str; 5] = ["ok", "invalid", "denied", "quota_exceeded", "error"];

#[derive(Default)]
pub struct RouteMetrics {
    pub latencies: Latencies,
    pub outcomes: [AtomicU64; STATUS_CLASSES.len()],
}

pub struct Metrics {
    /// In the order of [`POLICIES`].
    pub routes: Vec<RouteMetrics>,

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
