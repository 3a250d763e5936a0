//! Segment files, which hold the records, and the index beside each.
//!
//! ```text
//! segment := header(1024 bytes) batch*
//! header  := "MQs1" crc:u32 stream_id:u64 partition:u32 base_offset:u64 id_seed:u64
//!            tenant_length:u8 tenant name_length:u8 name zeros
//! ```
//!
//! The header makes a file recognisable without the catalog. A *position* counts from its end.

mod index;
mod scan;
pub mod terms;
mod writer;

use std::path::{Path, PathBuf};

use bytes::{BufMut, Bytes};
use mq_model::{Offset, PartitionKey, PartitionSpec, format::BatchHeader};

pub use self::{
    scan::{Found, SegmentScan},
    writer::SegmentWriter,
};

pub const HEADER_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId {
    pub key: PartitionKey,
    pub base_offset: Offset,
}

impl SegmentId {
    pub fn path(&self, directory: &Path) -> PathBuf {
        let PartitionKey { stream, partition } = self.key;
        directory.join(format!("{:010}-{partition:04}-{:020}.seg", stream.0, self.base_offset.0))
    }

    pub fn index_path(&self, directory: &Path) -> PathBuf {
        self.path(directory).with_extension("idx")
    }

    pub fn terms_path(&self, directory: &Path) -> PathBuf {
        self.path(directory).with_extension(terms::EXTENSION)
    }

    fn header(&self, spec: &PartitionSpec) -> Vec<u8> {
        let mut bytes = b"MQs1\0\0\0\0".to_vec();
        bytes.put_u64_le(self.key.stream.0);
        bytes.put_u32_le(self.key.partition);
        bytes.put_u64_le(self.base_offset.0);
        bytes.put_u64_le(spec.id_seed.0);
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

/// A batch and its place.
#[derive(Clone, Debug)]
pub struct Batch {
    pub segment: Offset,
    pub position: u64,
    pub header: BatchHeader,
    pub body: Bytes,
}
