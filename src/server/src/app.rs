//! What every route has to work with.

use std::sync::Arc;

use mq_actors::Broker;
use mq_model::limits::MIB;

use crate::{config::Config, http::Budget, metrics::Metrics};

/// For all request bodies that are being received or committed.
const REQUEST_BUDGET_BYTES: u64 = 128 * MIB;
/// For all pages that are waiting for their readers.
const RESPONSE_BUDGET_BYTES: u64 = 64 * MIB;

pub struct App {
    pub config: Arc<Config>,
    pub broker: Broker,
    pub metrics: Metrics,
    pub requests: Budget,
    pub responses: Budget,
}

impl App {
    pub fn new(config: &Arc<Config>, broker: Broker) -> Arc<Self> {
        Arc::new(Self {
            config: Arc::clone(config),
            metrics: Metrics::new(broker.clone()),
            broker,
            requests: Budget::new(REQUEST_BUDGET_BYTES),
            responses: Budget::new(RESPONSE_BUDGET_BYTES),
        })
    }
}
