//! Segment files, which hold the records, and the index beside each.
//!
//! ```text
//! segment := header(1024 bytes) batch*
//! header  := "MQs1" crc:u32 stream_id:u64 partition:u32 base_offset:u64 id_seed:u64
//!            generation:u32 source_id:u64 subscription_id:u64
//!            tenant_length:u8 tenant name_length:u8 name zeros
//! ```
//!
//! The header makes a file recognisable without the catalog. The last two ids are 0 unless the
//! file has a subscription's dead letters or journal. A *position* counts from its end.

pub mod index;
mod scan;
pub mod terms;
mod writer;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut, Bytes};
use mq_model::{
    IdSeed, Name, Offset, PartitionKey, PartitionSpec, Segment, StreamConfig, StreamId, StreamName,
    SubscriptionId, format::BatchHeader, limits, queue::QueueKey,
};
use serde::{Deserialize, Serialize};

pub use self::{
    scan::{Found, Medium, SegmentScan},
    writer::SegmentWriter,
};

use crate::files;

pub const HEADER_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SegmentId {
    pub key: PartitionKey,
    pub base_offset: Offset,
    pub generation: u32,
}

impl SegmentId {
    pub fn of(key: PartitionKey, segment: &Segment) -> Self {
        Self { key, base_offset: segment.base_offset, generation: segment.generation }
    }

    /// Its file's name, without the extension.
    pub fn stem(&self) -> String {
        let PartitionKey { stream, partition } = self.key;
        let generation =
            if self.generation == 0 { String::new() } else { format!("-{}", self.generation) };
        format!("{:010}-{partition:04}-{:020}{generation}", stream.0, self.base_offset.0)
    }

    pub fn parse_stem(stem: &str) -> Option<Self> {
        let mut numbers = stem.split('-');
        let key = PartitionKey {
            stream: StreamId(numbers.next()?.parse().ok()?),
            partition: numbers.next()?.parse().ok()?,
        };
        let base_offset = Offset(numbers.next()?.parse().ok()?);
        Some(Self {
            key,
            base_offset,
            generation: numbers.next().map_or(Some(0), |it| it.parse().ok())?,
        })
        .filter(|id| id.stem() == stem)
    }

    pub fn path(&self, directory: &Path) -> PathBuf {
        directory.join(self.stem() + ".seg")
    }

    pub fn index_path(&self, directory: &Path) -> PathBuf {
        self.path(directory).with_extension("idx")
    }

    pub fn terms_path(&self, directory: &Path) -> PathBuf {
        self.path(directory).with_extension(terms::EXTENSION)
    }

    pub fn header(&self, spec: &PartitionSpec) -> Vec<u8> {
        let mut bytes = b"MQs1\0\0\0\0".to_vec();
        bytes.put_u64_le(self.key.stream.0);
        bytes.put_u32_le(self.key.partition);
        bytes.put_u64_le(self.base_offset.0);
        bytes.put_u64_le(spec.id_seed.0);
        bytes.put_u32_le(self.generation);
        bytes.put_u64_le(spec.owner.map_or(0, |queue| queue.source.stream.0));
        bytes.put_u64_le(spec.owner.map_or(0, |queue| queue.subscription.0));
        for name in [&spec.stream.tenant, &spec.stream.name] {
            bytes.put_u8(name.as_str().len() as u8);
            bytes.put_slice(name.as_str().as_bytes());
        }
        bytes.resize(HEADER_BYTES as usize, 0);
        let crc = crc32fast::hash(&bytes[8..]);
        bytes[4..8].copy_from_slice(&crc.to_le_bytes());
        bytes
    }
}

/// What a file's header says, unless that is damaged. The settings are such that nothing is removed.
pub fn read_header(path: &Path) -> io::Result<Option<(SegmentId, PartitionSpec)>> {
    let Some(file) = files::if_present(File::open(path))? else { return Ok(None) };
    let bytes = files::read_at(&file, 0, HEADER_BYTES as usize)?;
    let parse = |mut fields: &[u8]| {
        let key =
            PartitionKey { stream: StreamId(fields.get_u64_le()), partition: fields.get_u32_le() };
        let (base_offset, id_seed, generation) =
            (Offset(fields.get_u64_le()), IdSeed(fields.get_u64_le()), fields.get_u32_le());
        let (source, subscription) =
            (StreamId(fields.get_u64_le()), SubscriptionId(fields.get_u64_le()));
        let mut name = || {
            let length = fields.get_u8().into();
            Name::new("stream", str::from_utf8(fields.split_off(..length)?).ok()?).ok()
        };
        let stream = StreamName { tenant: name()?, name: name()? };
        let owner = (source.0 > 0)
            .then_some(QueueKey { source: PartitionKey { stream: source, ..key }, subscription });
        let config = StreamConfig {
            max_age_ms: limits::CENTURY_MS,
            max_bytes: 1 << 50,
            ..StreamConfig::default()
        };
        let (id, spec) = (
            SegmentId { key, base_offset, generation },
            PartitionSpec { stream, id_seed, config, owner, is_paused: false, is_replica: false },
        );
        (id.header(&spec) == bytes && key.partition < limits::PARTITIONS).then_some((id, spec))
    };
    Ok(bytes.get(8..HEADER_BYTES as usize).and_then(parse))
}

/// A batch and its place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub segment: Offset,
    pub position: u64,
    pub header: BatchHeader,
    pub body: Bytes,
}

impl Batch {
    pub fn is_intact(&self) -> bool {
        self.body.len() == self.header.body_bytes as usize
            && crc32fast::hash(&self.body) == self.header.body_crc
    }
}

#[cfg(test)]
mod tests;
