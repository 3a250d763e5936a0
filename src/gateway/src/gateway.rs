//! What all sessions share.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicU64},
};

use mq_actors::Broker;
use mq_model::limits::MIB;
use parking_lot::Mutex;

use crate::{Budget, Secrets, Settings};

/// For all request bodies that are being received or committed.
const REQUEST_BUDGET_BYTES: u64 = 128 * MIB;
/// For all pages that are waiting for their readers.
const RESPONSE_BUDGET_BYTES: u64 = 64 * MIB;

/// The requests of one kind, or with `error` those parts of them that failed so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestCount {
    pub metric: &'static str,
    pub api: &'static str,
    pub error: Option<i16>,
}

#[derive(Debug, Default)]
pub struct Counters {
    pub connections: AtomicU64,
    pub failed_handshakes: AtomicU64,
    pub read_records: AtomicU64,
    /// Of the protocols that have numbered error codes.
    pub requests: Mutex<BTreeMap<RequestCount, u64>>,
}

pub struct Gateway {
    pub broker: Broker,
    pub settings: Settings,
    pub secrets: Arc<Secrets>,
    pub counters: Arc<Counters>,
    pub requests: Budget,
    pub responses: Budget,
}

impl Gateway {
    pub fn new(
        broker: Broker,
        settings: Settings,
        secrets: Arc<Secrets>,
        counters: Arc<Counters>,
    ) -> Self {
        Self {
            broker,
            settings,
            secrets,
            counters,
            requests: Budget::new(REQUEST_BUDGET_BYTES),
            responses: Budget::new(RESPONSE_BUDGET_BYTES),
        }
    }
}
