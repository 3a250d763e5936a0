//! What a segment's term index finds records by.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Offset, format::Record, queue::Event};

/// A journal is indexed by blocks of this many offsets, since its events are about runs of them.
const BLOCK_OFFSETS: u64 = 256;

/// A hash, so what it finds still has to be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term(pub u32);

impl Term {
    fn new(field: u64, value: &[u8]) -> Self {
        Self(xxh3_64_with_seed(value, field) as u32)
    }

    pub fn message_id(id: &str) -> Self {
        Self::new(1, id.as_bytes())
    }

    pub fn correlation_id(id: &str) -> Self {
        Self::new(2, id.as_bytes())
    }

    pub fn record_type(text: &str) -> Self {
        Self::new(3, text.as_bytes())
    }

    pub fn key(key: &[u8]) -> Self {
        Self::new(4, key)
    }

    /// For the journal records that may be about the stream's record at `offset`.
    pub fn event_about(offset: Offset) -> Self {
        Self::new(5, &(offset.0 / BLOCK_OFFSETS).to_le_bytes())
    }

    pub fn all_of(record: &Record<'_>, is_journal: bool, mut add: impl FnMut(Self)) {
        if is_journal {
            let events = Event::decode_all(record.payload.as_bytes());
            let mut blocks: Vec<_> = events
                .iter()
                .flat_map(|it| it.offsets.iter())
                .map(|it| it.0 / BLOCK_OFFSETS)
                .collect();
            blocks.dedup();
            return blocks
                .into_iter()
                .for_each(|block| add(Self::event_about(Offset(block * BLOCK_OFFSETS))));
        }
        let terms = [
            record.message_id.map(Self::message_id),
            record.correlation_id.map(Self::correlation_id),
            record.record_type.map(Self::record_type),
            record.key.map(Self::key),
        ];
        terms.into_iter().flatten().for_each(add);
    }
}
