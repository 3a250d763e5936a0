//! The queries that many parts of the broker use.

use bytes::Bytes;
use mq_model::{Offset, PartitionKey, Reader, Refusal, Target, Timestamp, Trim, format::BatchBody};
use mq_store::{Shard, StoreError, StoredRecord};
use serde::{Deserialize, Serialize};

use super::Query;
use crate::core::Core;

/// Where a partition starts and ends.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bounds {
    pub first_offset: Offset,
    pub end_offset: Offset,
    /// Where the first open transaction begins, or the end.
    pub stable_end: Offset,
    /// The first record that this site has on its own disks.
    pub first_local: Offset,
    /// As the first two, without the hidden records at either edge. Otherwise a consumer would wait for
    /// an end that it can't reach, or seem to have missed records that it can't see.
    pub visible: (Offset, Offset),
    pub(crate) keyed_end: Offset,
    pub(crate) records: u64,
    pub(crate) first_time: Timestamp,
    pub(crate) last_time: Timestamp,
}

impl Bounds {
    /// As `visible`, up to where `reader` has to stop.
    pub fn visible_to(&self, reader: Reader) -> (Offset, Offset) {
        let (first, end) = self.visible;
        (
            first,
            if reader == Reader::KafkaUncommitted {
                end
            } else {
                end.min(self.stable_end).max(first)
            },
        )
    }

    pub fn check_within(&self, offset: Offset) -> Result<(), Refusal> {
        let end = self.end_offset;
        if offset > end { Err(Refusal::OffsetOutOfRange { offset, end }) } else { Ok(()) }
    }
}

/// A body with its bytes, which a [`BatchBody`] leaves out when it is encoded.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Body(BatchBody, Bytes);

impl From<BatchBody> for Body {
    fn from(body: BatchBody) -> Self {
        let bytes = body.bytes.clone();
        Self(body, bytes)
    }
}

impl From<Body> for BatchBody {
    fn from(Body(body, bytes): Body) -> Self {
        Self { bytes, ..body }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GetBounds;

impl Query for GetBounds {
    type Key = PartitionKey;
    type Answer = Bounds;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let it = applied.state.partition(key)?;
        let archived = it.segments().partition_point(|it| it.is_archived());
        Ok(Bounds {
            first_offset: it.first_offset(),
            end_offset: it.end_offset(),
            stable_end: it.stable_end(),
            first_local: it
                .segments()
                .get(archived)
                .map_or(it.end_offset(), |it| it.base_offset)
                .max(it.first_offset()),
            visible: (it.visible_start(), it.visible_end().max(it.visible_start())),
            keyed_end: it.keyed_end(),
            records: it.records(),
            first_time: it.first_time(),
            last_time: it.last_time(),
        })
    }
}

/// As [`Shard::locate`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Locate;

impl Query for Locate {
    type Key = (PartitionKey, Target);
    type Answer = Trim;
    const BLOCKS: bool = true;

    fn run(
        &self,
        _: &Core,
        shard: &Shard,
        (key, target): Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        shard.locate(key, target)
    }
}

/// As [`Shard::fetch`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Fetch {
    pub offsets: Vec<Offset>,
    pub max_bytes: u64,
}

impl Query for Fetch {
    type Key = PartitionKey;
    type Answer = Vec<Option<StoredRecord>>;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        shard.fetch(key, &self.offsets, self.max_bytes)
    }
}

impl Fetch {
    pub fn one(offset: Offset) -> Self {
        Self { offsets: vec![offset], max_bytes: u64::MAX }
    }
}
