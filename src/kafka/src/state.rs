//! What one connection remembers from request to request.

use std::collections::HashMap;

use mq_model::Name;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{fetch::FetchSession, share::ShareSession, unstored::Unstored};

/// Each map starts again at this size. That costs a client a retry or a lookup, and nothing else.
const MOST_ENTRIES: usize = 4096;

pub struct ConnectionState {
    /// A random number.
    pub id: u64,
    pub unstored: Unstored,
    /// By producer, the number of the transaction that the last answer was about.
    pub transactions: Recent<u64, u64>,
    pub topic_names: Recent<Uuid, Name>,
    pub fetch_session: Mutex<Option<FetchSession>>,
    pub share_session: tokio::sync::Mutex<Option<ShareSession>>,
}

impl ConnectionState {
    pub fn new() -> Self {
        Self {
            id: fastrand::u64(..),
            unstored: Unstored::default(),
            transactions: Recent(Mutex::default()),
            topic_names: Recent(Mutex::default()),
            fetch_session: Mutex::default(),
            share_session: Default::default(),
        }
    }
}

pub struct Recent<K, V>(Mutex<HashMap<K, V>>);

impl<K: Eq + std::hash::Hash, V: Clone> Recent<K, V> {
    pub fn get(&self, key: &K) -> Option<V> {
        self.0.lock().get(key).cloned()
    }

    pub fn set(&self, key: K, value: V) {
        let mut all = self.0.lock();
        if all.len() >= MOST_ENTRIES {
            all.clear();
        }
        all.insert(key, value);
    }
}
