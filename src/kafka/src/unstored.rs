//! The batch that each idempotent producer on a connection has still to get stored.
//!
//! A partition lets a producer that it may have forgotten start at any number. It must not let a
//! batch do so that was sent behind a refused one: clients take its success for that of both.

use std::{collections::HashMap, sync::Arc};

use mq_model::{Sequence, StreamId};
use parking_lot::Mutex;

/// Beyond this, it starts afresh. Only producers whose last batch failed stay in it.
const MOST: usize = 10_000;

/// A stream, a partition, a producer and its epoch.
type Key = (StreamId, u32, u64, u16);

#[derive(Clone, Default)]
pub struct Unstored(Arc<Mutex<HashMap<Key, u32>>>);

impl Unstored {
    /// Notes a batch, and marks it if another is ahead of it. Call what it gives once the batch is stored.
    pub fn note(
        &self,
        (stream, partition): (StreamId, u32),
        sequence: &mut Sequence,
    ) -> impl FnOnce() + use<> {
        let (key, mut all) =
            ((stream, partition, sequence.producer, sequence.epoch), self.0.lock());
        if all.len() >= MOST {
            all.clear();
        }
        sequence.follows_another = *all.entry(key).or_insert(sequence.first) != sequence.first;
        let all = Arc::clone(&self.0);
        move || _ = all.lock().remove(&key)
    }
}
