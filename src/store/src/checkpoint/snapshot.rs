//! A shard's rows at one log index, with a digest that shows whether any is missing or changed.

use std::collections::BTreeMap;

use bytes::Bytes;
use mq_model::LogIndex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::dedup::DedupExtent;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub applied: LogIndex,
    /// The XOR of the hashes of all rows.
    pub digest: u64,
    pub dedup: DedupExtent,
}

/// Encoded keys, each with its new row or `None` if it is gone.
pub type RowUpdates = Vec<(Bytes, Option<Bytes>)>;

#[derive(Debug, Default)]
pub struct Snapshot {
    pub stamp: Stamp,
    rows: BTreeMap<Bytes, Bytes>,
    bytes: u64,
}

impl Snapshot {
    /// Changes rows and the digest. Doing the same twice changes nothing more.
    pub fn update(&mut self, updates: &[(Bytes, Option<Bytes>)]) {
        for (key, row) in updates {
            let old = match row {
                Some(row) => self.rows.insert(key.clone(), row.clone()),
                None => self.rows.remove(key),
            };
            for row in old.iter().chain(row) {
                self.stamp.digest ^= xxh3_64_with_seed(row, xxh3_64(key));
            }
            let size =
                |row: &Option<Bytes>| row.as_ref().map_or(0, |row| (key.len() + row.len()) as u64);
            self.bytes = self.bytes + size(row) - size(&old);
        }
    }

    /// Takes `stamp` if the rows are the ones that it describes.
    pub fn stamped(self, stamp: Stamp) -> Option<Self> {
        (self.stamp.digest == stamp.digest).then_some(Self { stamp, ..self })
    }

    pub fn has(&self, key: &Bytes) -> bool {
        self.rows.contains_key(key)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// In the order of their keys.
    pub fn rows(&self) -> impl Iterator<Item = &Bytes> {
        self.rows.values()
    }

    pub fn as_updates(&self) -> RowUpdates {
        self.rows.iter().map(|(key, row)| (key.clone(), Some(row.clone()))).collect()
    }
}
