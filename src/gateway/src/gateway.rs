//! What all sessions share.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicU64},
};

use mq_actors::{Broker, memory::Budget};
use parking_lot::Mutex;

use crate::{Secrets, Settings};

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
    pub publish_sessions: AtomicU64,
    pub consume_sessions: AtomicU64,
    pub amqp_connections: AtomicU64,
    pub amqp_blocked_connections: AtomicU64,
    pub unroutable_messages: AtomicU64,
    /// Of the protocols that have numbered error codes.
    pub requests: Mutex<BTreeMap<RequestCount, u64>>,
}

pub struct Gateway {
    pub broker: Broker,
    pub settings: Settings,
    pub secrets: Arc<Secrets>,
    pub counters: Arc<Counters>,
    pub memory: Arc<Budget>,
}
