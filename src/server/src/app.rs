//! What every route has to work with.

use std::sync::Arc;

use mq_actors::Broker;
use mq_model::limits::MIB;

use crate::{
    access::Secrets,
    config::Config,
    http::{Budget, Front, SocketCounts},
    metrics::Metrics,
};

/// For all request bodies that are being received or committed.
const REQUEST_BUDGET_BYTES: u64 = 128 * MIB;
/// For all pages that are waiting for their readers.
const RESPONSE_BUDGET_BYTES: u64 = 64 * MIB;

pub struct App {
    pub(crate) config: Arc<Config>,
    pub broker: Broker,
    pub secrets: Arc<Secrets>,
    pub sockets: Arc<SocketCounts>,
    pub metrics: Metrics,
    pub requests: Budget,
    pub responses: Budget,
}

impl App {
    pub(crate) fn new(config: &Arc<Config>, front: &Front, broker: Broker) -> Arc<Self> {
        Arc::new(Self {
            config: Arc::clone(config),
            secrets: Arc::clone(&front.secrets),
            sockets: Arc::clone(&front.sockets),
            metrics: Metrics::new(),
            broker,
            requests: Budget::new(REQUEST_BUDGET_BYTES),
            responses: Budget::new(RESPONSE_BUDGET_BYTES),
        })
    }
}
