//! A shard's state as small keyed rows, which is how checkpoints store it.
//!
//! Rows are MessagePack, and may change only as commands may; see [`crate::Command`].

use serde::{Deserialize, Serialize};

use crate::{
    Cursor, GroupDef, GroupId, Offset, PartitionKey, Segment, StreamDef, StreamId,
    format::Malformed, partition::PartitionHead, shard::ShardSettings,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowKey {
    Settings,
    CatalogCounter,
    Stream(StreamId),
    Group(StreamId, GroupId),
    Partition(PartitionKey),
    Segment(PartitionKey, Offset),
    Cursor(PartitionKey, GroupId),
}

impl RowKey {
    /// A tag and big-endian numbers, so that keys sort with each row after the one that owns it.
    pub fn encode(self) -> Vec<u8> {
        let (tag, numbers): (u8, &[u64]) = match self {
            Self::Settings => (1, &[]),
            Self::CatalogCounter => (2, &[]),
            Self::Stream(stream) => (3, &[stream.0]),
            Self::Group(stream, group) => (4, &[stream.0, group.0]),
            Self::Partition(key) => (5, &[key.stream.0, key.partition.into()]),
            Self::Segment(key, base) => (6, &[key.stream.0, key.partition.into(), base.0]),
            Self::Cursor(key, group) => (7, &[key.stream.0, key.partition.into(), group.0]),
        };
        [tag].into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
    }
}

/// A row holds all that is needed to restore it, so keys are never decoded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Row {
    Settings(ShardSettings),
    CatalogCounter(u64),
    Stream(StreamDef),
    Group(StreamId, GroupDef),
    Partition(PartitionKey, PartitionHead),
    Segment(PartitionKey, Segment),
    Cursor(PartitionKey, GroupId, Cursor),
}

impl Row {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode_into(self, &mut bytes);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        rmp_serde::from_slice(bytes).map_err(|_| Malformed)
    }
}

/// A row's new value, or `None` if it is gone.
pub type RowChange = (RowKey, Option<Row>);

pub(crate) fn encode_into(value: &impl Serialize, out: &mut Vec<u8>) {
    rmp_serde::encode::write(out, value).expect("plain data encodes into memory");
}
