//! Tracks the first batch that each idempotent producer on a connection has not got stored yet.
//!
//! A partition that may have forgotten a producer accepts any sequence number from it. That must
//! not apply to a batch sent after a refused one, since clients take the later batch's success to
//! mean that both were stored.

use std::{collections::HashMap, sync::Arc};

use mq_model::Name;
use parking_lot::Mutex;

/// Only producers whose last batch failed stay in it.
const MOST: usize = 10_000;

/// A topic, a partition, a producer and its epoch.
type Key = (Name, i32, u64, u16);

#[derive(Clone, Default)]
pub struct Unstored(Arc<Mutex<HashMap<Key, u32>>>);

/// A batch that has been noted.
pub struct Noted {
    all: Unstored,
    key: Key,
    /// Whether a batch that may not be stored is ahead of it.
    pub follows_another: bool,
}

impl Unstored {
    /// To be called before anything can refuse the batch, whose producer, epoch and first number it takes.
    pub fn note(
        &self,
        (topic, partition): (&str, i32),
        (producer, epoch, first): (u64, u16, u32),
    ) -> Option<Noted> {
        let (key, mut all) =
            ((Name::new("topic", topic).ok()?, partition, producer, epoch), self.0.lock());
        // One for which there is no room may follow any other.
        let has_room = all.len() < MOST || all.contains_key(&key);
        let follows_another = !has_room || *all.entry(key.clone()).or_insert(first) != first;
        Some(Noted { all: self.clone(), key, follows_another })
    }
}

impl Noted {
    pub fn is_stored(&self) {
        self.all.0.lock().remove(&self.key);
    }
}
