//! Each partition's newest batches, which are in the log but not yet in a segment file.
//!
//! Readers find them here. So segments can be written in large pieces and off the commit path, and
//! a full disk can delay that without losing or hiding anything.

use std::collections::{BTreeSet, HashMap};

use mq_model::{
    Offset, PartitionKey,
    limits::{KIB, MIB},
};

use crate::segment::Batch;

/// A tail is written out at this size, and all of them once they are [`ALL_DUE_BYTES`] together.
const DUE_BYTES: u64 = 256 * KIB;
const ALL_DUE_BYTES: u64 = 6 * MIB;
/// At this size, commits wait for the writing to catch up.
const FULL_BYTES: u64 = 12 * MIB;

#[derive(Debug, Default)]
struct Tail {
    batches: Vec<Batch>,
    bytes: u64,
}

#[derive(Debug, Default)]
pub struct Tails {
    tails: HashMap<PartitionKey, Tail>,
    long: BTreeSet<PartitionKey>,
    bytes: u64,
}

fn memory_bytes(batch: &Batch) -> u64 {
    (size_of::<Batch>() + batch.body.len()) as u64
}

impl Tails {
    pub fn of(&self, key: PartitionKey) -> &[Batch] {
        self.tails.get(&key).map_or(&[], |tail| &tail.batches)
    }

    pub fn push(&mut self, key: PartitionKey, batch: Batch) {
        let tail = self.tails.entry(key).or_default();
        tail.bytes += memory_bytes(&batch);
        self.bytes += memory_bytes(&batch);
        tail.batches.push(batch);
        if tail.bytes >= DUE_BYTES {
            self.long.insert(key);
        }
    }

    /// Lets go of the oldest batches for as long as `is_done` with their segment and base offset.
    pub fn release(&mut self, key: PartitionKey, is_done: impl Fn(Offset, Offset) -> bool) {
        let Some(tail) = self.tails.get_mut(&key) else { return };
        let count = tail.batches.partition_point(|it| is_done(it.segment, it.header.base_offset));
        let bytes: u64 = tail.batches.drain(..count).map(|batch| memory_bytes(&batch)).sum();
        tail.bytes -= bytes;
        self.bytes -= bytes;
        if tail.bytes < DUE_BYTES {
            self.long.remove(&key);
        }
        if tail.batches.is_empty() {
            self.tails.remove(&key);
        }
    }

    pub fn all(&self) -> Vec<PartitionKey> {
        self.tails.keys().copied().collect()
    }

    pub fn due(&self) -> Vec<PartitionKey> {
        if self.bytes >= ALL_DUE_BYTES { self.all() } else { self.long.iter().copied().collect() }
    }

    pub fn is_any_due(&self) -> bool {
        self.bytes >= ALL_DUE_BYTES || !self.long.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= FULL_BYTES
    }
}
