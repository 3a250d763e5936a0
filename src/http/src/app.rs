//! What every route has to work with.

use std::{ops::Deref, sync::Arc};

use mq_actors::Broker;
use mq_gateway::{AuthMode, Gateway};
use serde_json::Value;

use crate::{counters::Metrics, redact::Redactor};

pub const DEFAULT_SITE: &str = "local";
pub const DEFAULT_METRICS_LIMIT: usize = 1000;

pub struct Settings {
    pub node_id: String,
    pub site: String,
    pub auth_mode: AuthMode,
    pub has_tls: bool,
    pub cors_origins: Vec<String>,
    pub exposes_metrics: bool,
    pub metrics_limit: usize,
    /// Gives all of the broker's settings, for a diagnostics bundle.
    pub describe: Box<dyn Fn(&mut Redactor) -> Value + Send + Sync>,
}

#[derive(Clone)]
pub struct App(Arc<Shared>);

pub struct Shared {
    pub settings: Arc<Settings>,
    pub gateway: Arc<Gateway>,
    pub broker: Broker,
    pub metrics: Metrics,
}

impl App {
    pub fn new(settings: &Arc<Settings>, gateway: &Arc<Gateway>) -> Self {
        Self(Arc::new(Shared {
            settings: Arc::clone(settings),
            gateway: Arc::clone(gateway),
            broker: gateway.broker.clone(),
            metrics: Metrics::new(),
        }))
    }
}

impl Deref for App {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}
